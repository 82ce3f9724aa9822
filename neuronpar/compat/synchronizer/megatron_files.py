"""Saves and loads the live model with Megatron's own code: its training package's, or its core's alone."""

from __future__ import annotations

import os
from argparse import Namespace
from typing import TYPE_CHECKING, Any

from neuronpar import storage
from neuronpar.compat.synchronizer.hf_files import copy_side_files
from neuronpar.errors import CheckpointError, OutputError, listing
from neuronpar.ranks.team import Team

if TYPE_CHECKING:
    from neuronpar.compat.synchronizer.base import BaseSynchronizer

_TRACKER = "latest_checkpointed_iteration.txt"
_RELEASE = "release"
_MARKER = "metadata.json"  # the last file that a torch_dist save writes


def _iteration_folder(root: str, iteration: int) -> str:
    return storage.join(root, f"iter_{iteration:07d}")


def save(team: Team, sync: BaseSynchronizer, root: str) -> None:
    """Saves as `release`, from which training starts at step 0. The tracker file names it once it is whole."""
    iteration = getattr(sync.args, "iteration", 1)
    written, release = _iteration_folder(root, iteration), storage.join(root, _RELEASE)

    def prepare() -> None:
        if any(name.startswith((_MARKER, "mp_rank_")) for name in storage.listdir(written)):
            raise OutputError(
                f"a checkpoint exists in {written}, where this one is staged; move it or save elsewhere"
            )
        storage.remove(written)  # what an interrupted save left
        storage.makedirs(written)

    def publish() -> None:
        copy_side_files(os.fspath(sync.load_dir), root)
        replaced = release + ".replaced"
        storage.remove(replaced)
        if storage.exists(release):
            storage.rename(release, replaced)
        storage.rename(written, release)
        storage.write_bytes(storage.join(root, _TRACKER), _RELEASE.encode(), flush=True)
        storage.remove(replaced)

    team.lead(prepare)
    if sync._uses_megatron_training:
        team.run(lambda: _save_with_training(sync, iteration))
    else:
        team.run(lambda: _save_with_core(sync, written))
    team.lead(publish)


def _save_with_training(sync: BaseSynchronizer, iteration: int) -> None:
    from megatron.training.checkpointing import save_checkpoint

    place = {
        "pipeline_rank": sync.pp_rank,
        "pipeline_parallel": sync.pp_size > 1,
        "expert_rank": sync.ep_rank,
        "expert_parallel": sync.ep_size > 1,
        "tensor_rank": sync.tp_rank,
    }
    save_checkpoint(iteration, [sync._mgmodel], None, None, 0, **place)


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

    tracker = storage.join(folder, _TRACKER)
    if storage.exists(tracker):
        text = storage.read_bytes(tracker, 64).decode(errors="replace").strip()
        folder = _iteration_folder(folder, int(text)) if text.isdecimal() else storage.inside(folder, text)
    if not storage.is_file(storage.join(folder, _MARKER)):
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
