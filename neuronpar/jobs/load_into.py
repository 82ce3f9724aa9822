"""Files to the tensors that one rank has."""

from __future__ import annotations

from collections.abc import Collection, MutableMapping
from functools import partial
from typing import Any

from neuronpar.checkpoint.find import PathLike
from neuronpar.checkpoint.open import open_contents
from neuronpar.errors import warn
from neuronpar.layouts import Layout, Rank
from neuronpar.layouts.contents import Policy
from neuronpar.live.adapter import Adapter
from neuronpar.live.dtensor import is_dtensor
from neuronpar.live.loading import Target, load
from neuronpar.live.share import share_of, share_of_dtensors
from neuronpar.live.state_dict import State, matcher, own_config, own_position, places
from neuronpar.models import quantization
from neuronpar.models.config import ConfigLike
from neuronpar.plan.budget import make_limits


def load_into(
    module_or_dict: State,
    src: PathLike,
    layout: Layout | str | None = None,
    rank: Rank | None = None,
    config: ConfigLike | None = None,
    *,
    device: Any = None,
    ignore: Collection[str] = (),
    threads: int | None = None,
    drop: Collection[str] = (),
    source_kv_order: str | None = None,
    replicas: Policy = None,
    check_crc: bool = False,
    optimizer: Any = None,
    extra: MutableMapping[str, Any] | None = None,
) -> None:
    """Fills one rank's tensors in place, in their own types, from a checkpoint in any layout.

    If a tensor is missing, unexpected or misshapen, one LayoutError lists all such tensors and nothing is
    written. Of a PEFT model, a model's checkpoint fills the base, and an adapter's fills the active adapter.
    One that has the factors among the weights fills both.

    Arguments:
        module_or_dict: A torch module, a dict of NumPy arrays or torch tensors, or a list of either for
            Megatron's virtual stages.
        src: The checkpoint, given as in `convert`.
        layout, rank: How the model is cut, and which `Rank` this is. A whole Hugging Face model, or one made
            of DTensors, needs neither.
        device: Where tensors on the meta device get their memory. By default it is the CPU, or a DTensor's
            mesh.
        ignore: Glob patterns of the model's tensors to leave alone.
        check_crc: Check the CRC of everything that a rank reads from in a torch file, which reads more. A
            load of the whole model always does.
        optimizer: A torch Adam or AdamW over these tensors. It gets its moments, step and settings, also if
            it has no state yet.
        extra: A dict of the small state that was saved with the optimizer. Each value is loaded with its
            `load_state_dict` if it has one, and is otherwise replaced in the dict.
        config, threads, drop, source_kv_order, replicas: As in `convert`.

    >>> shard = npar.load_shard("examples/tiny-llama", npar.Neuron(tp=2), npar.Rank(tp=0))
    >>> npar.load_into(shard, "examples/tiny-llama", npar.Neuron(tp=2), npar.Rank(tp=1))
    >>> embedding = npar.open_checkpoint("examples/tiny-llama")["model.embed_tokens.weight"]
    >>> np.array_equal(shard["model.embed_tokens.weight"], embedding[48:])
    True
    """
    if extra and optimizer is None:
        raise TypeError("extra= is loaded with an optimizer; pass optimizer= too")
    limits = make_limits(threads)
    layout, rank = own_position(module_or_dict, layout, rank)
    homes, share = places(module_or_dict, matcher(ignore), False), None
    if layout:
        share = partial(share_of, layout, rank)
    elif any(is_dtensor(home.tensor) for home in homes.values()):
        share = partial(share_of_dtensors, module_or_dict, ignore)
    adapter = Adapter.of(module_or_dict)
    opened = partial(
        open_contents,
        src,
        fallback_config=own_config(module_or_dict),
        drop=drop,
        source_kv_order=source_kv_order,
        replicas=replicas,
        dequantize=not any(map(quantization.is_of_quantized, homes)),
        share=share,
        wrapper=adapter.config if adapter else None,
    )
    target = Target(module_or_dict, layout, rank, config, ignore, device, limits, check_crc, optimizer, extra)
    contents = opened(config, optimizer=optimizer is not None and not adapter)
    # With an optimizer, shards are read as only their adapter.
    trained = opened(config, optimizer=True) if adapter and optimizer is not None else None
    if contents.adapter:
        factors = trained or contents.adapter
        # Factors that do not fit must leave the base as it is.
        target.binding(factors).bind(module_or_dict)
        warn([*load(contents, target), *load(factors, target)])
    else:
        warn(load(trained or contents, target))
