"""Saves and loads the live model with Megatron's own code: its training package's, or its core's alone."""

from __future__ import annotations

import os
from argparse import Namespace
from contextlib import ExitStack
from functools import partial
from typing import Any

from neuronpar import storage
from neuronpar.checkpoint.blueprint import Blueprint
from neuronpar.checkpoint.destination import Destination
from neuronpar.checkpoint.publish import publish
from neuronpar.compat.synchronizer import hf_files
from neuronpar.compat.synchronizer.base import BaseSynchronizer
from neuronpar.errors import CheckpointError, listing
from neuronpar.formats import jsonfile
from neuronpar.layouts import Megatron
from neuronpar.layouts.megatron.folder import BACKENDS, RELEASE, TRACKER
from neuronpar.models.config import CONFIG
from neuronpar.plan import Frame
from neuronpar.ranks.team import Team
from neuronpar.storage import side_files


def _iteration_folder(root: str, iteration: int) -> str:
    return storage.join(root, f"iter_{iteration:07d}")


def save(team: Team, sync: BaseSynchronizer, root: str) -> None:
    """Saves as `release`, from which training starts at step 0. Megatron writes it where it is staged."""
    iteration, folder = getattr(sync.args, "iteration", 1), os.fspath(sync.load_dir)
    files = {CONFIG: Frame(jsonfile.dumps(hf_files.config_of(folder))), TRACKER: Frame(RELEASE.encode())}
    blueprint = Blueprint(files, side_files.in_folder(folder), list(files), (), ())
    names = [*blueprint.copies, RELEASE, *files]
    parts = partial(Megatron.parts, adapter=False)
    destination = Destination(root, names, blueprint.markers, overwrite=True, flush=True, parts=parts)

    def begin() -> bool:
        cleanup.enter_context(destination.locked())
        cleanup.push(lambda failed, *_: destination.discard() if failed else None)
        destination.prepare(keep=False)
        return destination.is_in_place()

    def stage() -> None:
        destination.attach(in_place, patient=True)
        storage.makedirs(_iteration_folder(destination.staging, iteration))
        if sync._uses_megatron_training:
            _save_with_training(sync, destination.staging, iteration)
        else:
            _save_with_core(sync, _iteration_folder(destination.staging, iteration))

    def finish() -> None:
        storage.rename(_iteration_folder(destination.staging, iteration), destination.path(RELEASE))
        storage.remove(destination.path(TRACKER))  # Megatron's own names the iteration
        publish(blueprint, destination)

    with ExitStack() as cleanup:
        in_place = team.lead(begin)
        team.run(stage)
        team.lead(finish)


def _save_with_training(sync: BaseSynchronizer, root: str, iteration: int) -> None:
    from megatron.training.checkpointing import save_checkpoint

    place = {
        "pipeline_rank": sync.pp_rank,
        "pipeline_parallel": sync.pp_size > 1,
        "expert_rank": sync.ep_rank,
        "expert_parallel": sync.ep_size > 1,
        "tensor_rank": sync.tp_rank,
    }
    final, sync.args.save = sync.args.save, root
    try:
        save_checkpoint(iteration, [sync._mgmodel], None, None, 0, **place)
    finally:
        sync.args.save = final


def _is_plain(value: Any) -> bool:
    """Megatron unpickles only plain values and a few classes of its own."""
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    return type(value) in (type(None), bool, int, float, str)


def _save_with_core(sync: BaseSynchronizer, folder: str) -> None:
    from megatron.core import dist_checkpointing

    args = Namespace(**{name: value for name, value in vars(sync.args).items() if _is_plain(value)})
    state = {"model": sync._mgmodel.sharded_state_dict(), "args": args, "checkpoint_version": 3.0}
    dist_checkpointing.save(state, folder)


def load(sync: BaseSynchronizer) -> None:
    """Loads `args.load`. With the core alone and no such path, the model stays as its provider gave it."""
    if sync._uses_megatron_training:
        from megatron.training.checkpointing import load_checkpoint

        load_checkpoint([sync._mgmodel], None, None)
    elif getattr(sync.args, "load", None):
        _load_with_core(sync._mgmodel, str(sync.args.load))


def _load_with_core(model: Any, folder: str) -> None:
    from megatron.core import dist_checkpointing

    tracker = storage.join(folder, TRACKER)
    if storage.exists(tracker):
        text = storage.read_bytes(tracker, 64).decode(errors="replace").strip()
        folder = _iteration_folder(folder, int(text)) if text.isdecimal() else storage.inside(folder, text)
    if not storage.is_file(storage.join(folder, BACKENDS)):
        raise CheckpointError(
            f"{folder} is no torch_dist checkpoint, the only kind that megatron.core loads alone; "
            "neuronpar.convert reads the others"
        )
    # What `_extra_state` holds depends on the layer spec, and is no weight.
    wanted = {name: shard for name, shard in model.sharded_state_dict().items() if "_extra_state" not in name}
    loaded = dist_checkpointing.load({"model": wanted}, folder)["model"]
    missing = [name for name in model.load_state_dict(loaded, strict=False)[0] if "_extra_state" not in name]
    if missing:
        raise CheckpointError(f"{folder} has nothing for {listing(missing)}")
