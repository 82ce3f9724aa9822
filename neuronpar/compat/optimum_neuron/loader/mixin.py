"""The wrappers for `NeuronModelMixin`'s two loading methods."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

from neuronpar.compat.optimum_neuron.loader import shards, stored
from neuronpar.compat.optimum_neuron.loader.construction import untouched_weights
from neuronpar.compat.optimum_neuron.loader.cut import cut_of, require_plain
from neuronpar.compat.optimum_neuron.loader.handback import hand_back
from neuronpar.compat.optimum_neuron.loader.initializing import initialize
from neuronpar.compat.optimum_neuron.loader.matching import Match, match
from neuronpar.compat.optimum_neuron.loader.stack import nxd, training
from neuronpar.compat.optimum_neuron.loader.tying import later_copies
from neuronpar.errors import CheckpointError, listing, warn


class _Call(NamedTuple):
    """What `from_pretrained` tells the loader."""

    options: Mapping[str, Any]
    construction: ExitStack  # once closed, new layers initialize themselves again


_CALL: ContextVar[_Call | None] = ContextVar("call", default=None)


def from_pretrained(
    original: Callable[..., Any],
    cls: Any,
    /,
    pretrained_model_name_or_path: Any,
    trn_config: Any,
    *model_args: Any,
    **kwargs: Any,
) -> Any:
    mixin = training("modeling_utils").NeuronModelMixin
    if cls._load_pretrained_model.__func__ is not mixin._load_pretrained_model.__func__:
        # A subclass's own loader knows nothing of shards, or of layers that were left uninitialized.
        return original(cls, pretrained_model_name_or_path, trn_config, *model_args, **kwargs)
    with (
        shards.presented(pretrained_model_name_or_path, kwargs) as (path, options),
        ExitStack() as construction,
    ):
        construction.enter_context(untouched_weights())
        construction.callback(_CALL.reset, _CALL.set(_Call(options, construction)))
        return original(cls, path, trn_config, *model_args, **options)


def _load_pretrained_model(
    original: Callable[..., Any],
    cls: Any,
    /,
    model: Any,
    resolved_archive_file: Any,
    pretrained_model_name_or_path: Any,
    ignore_mismatched_sizes: bool = False,
    sharded_metadata: Any = None,
    _fast_init: bool = True,
    device_map: Any = None,
    dtype: Any = None,
    weights_only: bool = True,
) -> Any:
    if call := _CALL.get():
        call.construction.close()
    files = resolved_archive_file if isinstance(resolved_archive_file, list) else [resolved_archive_file]
    opened = shards.OPEN.get(pretrained_model_name_or_path)
    path = opened.path if opened else pretrained_model_name_or_path
    model.tie_weights()
    training("transformations_utils").specialize_transformation_specs_for_model(model)
    warn(_rounding_warning(model))
    try:
        require_plain(model)
        cut = cut_of(model, copies=later_copies(model, call.options, files[0]) if call else None)
        if opened:
            checkpoint = stored.Pretrained(opened.weights.source, opened.weights.dtypes, opened.weights)
        else:
            checkpoint = stored.of_files(files, (sharded_metadata or {}).get("weight_map", {}))
        matched = match(model, cut, checkpoint)
    except CheckpointError as error:
        if opened:
            raise CheckpointError(
                f"{cls.__name__} cannot load the shards in {path}: {error}. optimum-neuron's own loader needs "
                "Hugging Face's files, which `neuronpar consolidate` writes"
            ) from error
        warn([f"{path} is left to optimum-neuron's own, slower loader: {error}"])
        loop = partial(original, cls, model, resolved_archive_file, path, ignore_mismatched_sizes)
        return hand_back(model, partial(loop, sharded_metadata, _fast_init, device_map, dtype, weights_only))
    if matched.mismatched and not ignore_mismatched_sizes:  # on every stage, so that none waits for another
        raise RuntimeError(
            f"size mismatch between {path} and {cls.__name__}: {_mismatches(matched)}. Check the config, or "
            "pass ignore_mismatched_sizes=True to initialize these anew"
        )
    needed = cut.needed
    matched = matched._replace(mismatched={n: m for n, m in matched.mismatched.items() if n in needed})
    initialize(model, cut, needed - matched.found.keys())
    warnings = checkpoint.fill(cut.parts, matched.found)
    for module in model.modules():
        module._is_hf_initialized = True  # or transformers' init_weights() would overwrite it
    if opened:
        shards.restore_name(model, path)
        warnings += opened.weights.warnings
    warn([*warnings, *_key_warnings(model, path, matched)])
    return model, matched.missing, matched.unexpected, list(matched.mismatched.values()), []


def _rounding_warning(model: Any) -> Iterator[str]:
    embedding = nxd("parallel_layers.layers").ParallelEmbedding
    embeddings = [module for module in model.modules() if isinstance(module, embedding)]
    untyped = any(getattr(module, "dtype", True) is None for module in embeddings)
    if untyped and model.trn_config.tensor_parallel_size > 1:
        yield (
            "with TP above 1 and no dtype, NxD rounds the embedding's output to bfloat16, though the weights "
            "are float32. Pass dtype=torch.float32 or dtype=torch.bfloat16 to from_pretrained (torch_dtype "
            "before optimum-neuron 0.4.2)"
        )


def _mismatches(matched: Match) -> str:
    return listing(
        f"{key} is {list(has)}, not {list(wants)}" for key, has, wants in matched.mismatched.values()
    )


def _key_warnings(model: Any, path: str, matched: Match) -> Iterator[str]:
    name = type(model).__name__
    if matched.missing:
        yield f"{path} lacks tensors of {name}, which start untrained: {listing(matched.missing)}"
    if matched.mismatched:
        yield f"{path} has other shapes for tensors of {name}, which start untrained: {_mismatches(matched)}"
    headless = model.get_output_embeddings() is None
    if unused := [key for key in matched.unexpected if not (headless and key.startswith("lm_head."))]:
        yield f"{name} has no place for these tensors of {path}: {listing(unused)}"
