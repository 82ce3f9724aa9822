"""One rank's tensors to files."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace
from typing import Any
from weakref import WeakValueDictionary

from neuronpar import dtypes
from neuronpar.checkpoint.find import PathLike
from neuronpar.checkpoint.write import Target
from neuronpar.errors import LayoutError, listing, plain, require_choice, warn
from neuronpar.layouts import Layout, Neuron, Rank, as_layout, on_disk
from neuronpar.layouts.contents import NO_DRIFT, Drift, Policy
from neuronpar.live import less_one, own_model, small_state
from neuronpar.live import optimizer as live
from neuronpar.live.adapter import Adapter
from neuronpar.live.bind import Binding
from neuronpar.live.bind_adapter import AdapterBinding
from neuronpar.live.save_alone import save_alone
from neuronpar.live.save_together import save_together
from neuronpar.live.saving import Save, Saved
from neuronpar.live.state_dict import State, modules, own_config, own_position, trn_config
from neuronpar.live.tensor import snapshot
from neuronpar.live.trainers import known_drift
from neuronpar.models import Model
from neuronpar.models.companions import MOMENTS
from neuronpar.models.config import ConfigLike, load_config
from neuronpar.plan.budget import make_limits
from neuronpar.ranks.gloo import TIMEOUT, join
from neuronpar.ranks.team import Team
from neuronpar.storage import is_remote, side_files

_GENERATION = "generation_config.json"
# The last background save to each folder, until it ends. The next save there waits for it, and so wins.
_latest: WeakValueDictionary[str, Future[Saved]] = WeakValueDictionary()
os.register_at_fork(after_in_child=_latest.clear)


def save_shard(
    module_or_dict: State,
    dst: PathLike,
    layout: Layout | str | None = None,
    rank: Rank | None = None,
    config: ConfigLike | None = None,
    *,
    to: Layout | str | None = None,
    dtype: object = None,
    async_save: bool = False,
    overwrite: bool = False,
    fsync: bool = True,
    check_replicas: bool = True,
    replicas: Policy = None,
    ignore: Collection[str] = (),
    threads: int | None = None,
    collective: bool = True,
    group: Any = None,
    timeout: float = TIMEOUT,
    save_id: int | str | None = None,
    optimizer: Any = None,
    extra: Mapping[str, Any] | None = None,
    merge_adapter: bool = False,
) -> Saved | Future[Saved]:
    """Writes this rank's part of the checkpoint that `convert` would write, and returns a `Saved`.

    Every rank of the process group calls it. With no group, each rank of `layout` calls it once, in any order
    and in any process, and the last completes the checkpoint. Of a PEFT model it writes the active adapter.

    Arguments:
        dst: The folder or URL to write, which all ranks must see.
        config: The model's config, given as in `convert`. By default it is a transformers model's own. If it
            is a folder with a tokenizer, that is copied.
        to: The layout to write. By default it is `layout`.
        async_save: Return a Future of the report as soon as the tensors are copied to host memory.
        check_replicas: Compare the ranks' copies of each tensor. If false, the writing rank's copy is saved.
        replicas: Copies that differ are an error, except where an optimum-neuron model's trainer is known to
            let them drift. There, and anywhere with "first", rank 0's is saved. "strict" accepts no
            difference.
        collective: If false, the call behaves as if there were no process group.
        group: The torch.distributed group whose ranks make the call. By default it is the whole job.
        timeout: The seconds to wait for a rank that has gone silent.
        save_id: A number or text, such as the step, that keeps ranks with no group from joining an abandoned
            save.
        optimizer: A torch Adam or AdamW over these tensors, to save with them.
        extra: Small state to save with the optimizer, which must be alike on all ranks: a dict of plain
            values and of objects that have a `state_dict`, such as a scheduler.
        merge_adapter: Of a PEFT model, write the merged model in place of the adapter.
        module_or_dict, layout, rank, ignore: As in `load_into`.
        dtype, overwrite, fsync, threads: As in `convert`.

    >>> model, layout = "examples/tiny-llama", npar.Neuron(tp=2)
    >>> for rank in (npar.Rank(tp=0), npar.Rank(tp=1)):
    ...     shard = npar.load_shard(model, layout, rank)
    ...     print(npar.save_shard(shard, "saved", layout, rank, config=model, to="hf", save_id=0).complete)
    False
    True
    """

    def prepare() -> tuple[Binding, Save]:
        given = own_config(module_or_dict) if config is None else config
        values, folder = load_config({} if given is None else given)
        position = own_position(module_or_dict, layout, rank)
        whole = position[0] is None or as_layout(position[0]).by_name
        described = own_model.saved_config(values, module_or_dict, whole, given=config is not None)
        described, code = own_model.own_code(described, module_or_dict)
        model = Model(described)
        adapter = Adapter.of(module_or_dict)
        if merge_adapter and (not adapter or optimizer is not None):
            raise ValueError("merge_adapter= is for a PEFT model, and is saved without an optimizer")
        alone = adapter is not None and not merge_adapter
        if adapter and adapter.others:
            warn(
                [
                    f"only the active adapter, {plain(adapter.name)}, is saved, and not {listing(adapter.others)}"
                ]
            )
        if not alone and own_model.head_is_apart(model, module_or_dict, whole):
            model = own_model.untied(model)
            warn(["the model's head is no longer its embedding, so tie_word_embeddings is saved as false"])
        kind = AdapterBinding if alone else Binding
        binding = kind(model, *position, written=False, ignore=ignore, saving=True).bind(module_or_dict)
        if isinstance(binding, AdapterBinding):
            binding.warn_of_left_out()
        model, target = binding.model, on_disk(binding.layout if to is None else to)
        if binding.skipped:
            raise LayoutError(
                f"ignore= leaves out {listing(sorted(binding.skipped))}, which a checkpoint must have"
            )
        if not collective and save_id is None and len(binding.layout.ranks(model)) > 1:
            raise TypeError(
                "with collective=False, pass a save_id, such as the step; without one, a restarted job could "
                "complete an abandoned save with weights from two steps"
            )
        if not (alone and isinstance(target, Neuron)):  # which checks the base when it cuts an adapter
            target.check(model)
        if any(True for _ in modules(module_or_dict)):  # transformers fuses experts in memory, not in files
            model = model.having(spelling=model.spelling._replace(fused_experts=False))
        require_choice("replicas", replicas, (None, "first", "strict"))
        tolerated = NO_DRIFT
        if replicas == "first":
            tolerated = Drift(set(model.params or model.extras), "replicas='first' asks for that")
        elif replicas is None and check_replicas:
            tolerated = known_drift(trn_config(module_or_dict), model, binding.layout)
        parts, run = less_one.for_target(binding.parts, model, binding.layout, target), None
        if optimizer is not None:
            run = live.take(live.bound(optimizer, binding, bool(ignore)), binding)
            model = model.having(states=dict.fromkeys(MOMENTS, model.shapes))
            parts, tolerated = [*parts, *run.parts], tolerated.with_state()
        return binding, Save(
            model=model,
            layout=binding.cut,
            rank=binding.rank,
            parts=parts,
            empty=binding.empty,
            target=Target(
                path=os.fspath(dst),
                layout=target,
                overwrite=overwrite,
                fsync=fsync,
                limits=make_limits(threads),
            ),
            side_files=_tokenizer(folder) if alone else {**_side_files(module_or_dict, folder), **code},
            dtype=None if dtype is None else dtypes.parse(dtype),
            check_replicas=check_replicas or replicas is not None,
            replicas=replicas,
            tolerated=tolerated,
            save_id=save_id,
            groups=run.groups if run else (),
            steps=run.steps if run else {},
            kept=small_state.kept(extra) if extra else {},
        )

    if extra and optimizer is None:
        raise TypeError("extra= is saved with an optimizer; pass optimizer= too")
    if group is not None and not collective:
        raise ValueError("a save with collective=False uses no group; leave one of the two out")
    team = join(group, timeout) if collective else Team()
    try:
        binding, save = team.run(prepare)
        if merge_adapter:  # its factors may have to be gathered, which no rank begins unless all will
            team.run(binding.fetch)
        if async_save:
            save = team.run(lambda: replace(save, parts=snapshot(save.parts)))
    except BaseException:
        team.close()
        raise

    folder = (
        save.target.path.rstrip("/") if is_remote(save.target.path) else os.path.realpath(save.target.path)
    )
    earlier = [future for future in [_latest.get(folder)] if future]

    def finish() -> Saved:
        with team:
            wait(earlier)
            earlier.clear()
            apart = team.size == 1 and len(save.layout.ranks(save.model)) > 1
            return save_alone(save) if apart else save_together(save, team)

    if async_save:
        return _in_background(finish, folder)
    saved = finish()
    warn(saved.warnings)
    return saved


def _tokenizer(folder: str | None) -> dict[str, str | bytes]:
    """An adapter takes no more than that from its base's folder."""
    files = side_files.in_folder(folder) if folder else {}
    return {name: path for name, path in files.items() if side_files.is_tokenizer(name)}


def _side_files(state: State, folder: str | None) -> dict[str, str | bytes]:
    """The folder's, and a transformers model's generation config, with the tokens at which a chat model stops."""
    files: dict[str, str | bytes] = {**side_files.in_folder(folder)} if folder else {}
    module = next((one for one in modules(state) if hasattr(one, "generation_config")), None)
    if module is None or not hasattr(own := module.generation_config, "to_json_string"):
        return files
    # One that was only derived from the model's config knows less than the folder's.
    if _GENERATION not in files or own != own.from_model_config(module.config):
        files[_GENERATION] = own.to_json_string().encode()
    return files


def _in_background(finish: Callable[[], Saved], dst: str) -> Future[Saved]:
    """The interpreter waits for the thread before it exits."""

    def report(future: Future[Saved]) -> None:
        if error := future.exception():  # which nobody may ever ask for
            logging.getLogger(__package__).error("saving %s failed: %s", dst, error)
        else:
            warn(future.result().warnings)

    pool = ThreadPoolExecutor(1, "neuronpar-save")
    future = _latest[dst] = pool.submit(finish)
    future.add_done_callback(report)
    pool.shutdown(wait=False)
    return future
