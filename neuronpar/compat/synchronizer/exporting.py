"""Writes a live Megatron model as a Hugging Face folder."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from typing import Any

from torch import Tensor

from neuronpar import storage
from neuronpar.compat import transfer
from neuronpar.compat.synchronizer import gather, hf_files, megatron_files
from neuronpar.compat.synchronizer.base import ParamType
from neuronpar.compat.synchronizer.paired import EXPERT_TYPES, PairedSynchronizer
from neuronpar.layouts.huggingface import files
from neuronpar.plan import Entry, Frame, Held
from neuronpar.plan.piece import whole
from neuronpar.ranks.gloo import Connected
from neuronpar.units import parse_size


class MG2HFSynchronizer(PairedSynchronizer):
    """Loads `args.load`. Call `sync_params()` to pair its tensors, then `check_and_save(output_dir)`.

    `load_dir` supplies only the Hugging Face config and side files.
    """

    def __init__(
        self,
        load_dir: str | os.PathLike[str],
        model_provider_func: Callable[[bool, bool], Any] | None = None,
        skip_hf_initialization: bool = False,
        *,
        args: Any = None,
    ) -> None:
        super().__init__(load_dir, model_provider_func, skip_hf_initialization, args=args)
        self.num_savers = getattr(self.args, "num_hf_saver", None) or self.world_size
        self.max_shard_size = getattr(self.args, "max_shard_size", None) or "4GB"
        # Keyed by Megatron's name too, so that a second `sync_params` replaces the first's records while
        # two Megatron tensors for one box are both kept, and compared.
        self._recorded: dict[tuple[Tensor, tuple[int, ...], str | None], Tensor] = {}
        if not self.dryrun:
            megatron_files.load(self)

    def _pair(self, tensor: Any, handle: Any, param_type: ParamType) -> None:
        self.copy(tensor, handle, param_type=param_type)

    def _copy_impl(  # type: ignore[override]
        self, src_tensor: Any, dst_tensor: Any, param_type: ParamType = ParamType.UNIQUE
    ) -> None:
        handles = list(dst_tensor) if isinstance(dst_tensor, Sequence) else [dst_tensor]
        if not all(handle in self._hf_params_to_id for handle in handles):
            raise hf_files.MissingTensorError(
                "the destination is not one of the Hugging Face model's tensors"
            )
        parts = self._parts(src_tensor, handles, param_type)
        # A whole tensor may be an expert's, such as its output bias, or anyone else's.
        for_experts = self.edp_rank == 0 and param_type in (*EXPERT_TYPES, ParamType.UNIQUE)
        if for_experts or (self.dp_rank == 0 and param_type not in EXPERT_TYPES):
            for part in parts:
                self._recorded[part.whole, part.offset, self._mg_names.get(src_tensor)] = part.data

    def check_and_save(self, output_dir: str | os.PathLike[str]) -> None:
        """Checks that the ranks hold every tensor and agree on shared ones, then gathers and writes them."""
        names: dict[int, str] = {}
        for key, number in self._hf_params_key_to_id.items():
            names.setdefault(number, key)  # a tied head is stored as the embedding
        shapes = {names[number]: tuple(handle.shape) for handle, number in self._hf_params_to_id.items()}
        own = [
            (names[self._hf_params_to_id[handle]], offset, data)
            for (handle, offset, _), data in self._recorded.items()
        ]
        with closing(Connected()) as team:
            shards = gather.Shards(team, shapes, own, compare=not self.dryrun)
            entries = [
                Entry(name, shards.dtype(name), shape, whole(name, shape).pieces)
                for name, shape in shapes.items()
            ]
            single = files.SINGLE["safetensors"]
            frames, start = files.frames(entries, "safetensors", single, parse_size(self.max_shard_size))
            if not self.dryrun:
                self._save(team, os.fspath(output_dir), shards, frames, start)

    def _save(
        self, team: Connected, folder: str, shards: gather.Shards, frames: dict[str, Frame], start: str
    ) -> None:
        """Savers take one file each at a time. Rank 0 takes `start`, which makes the folder loadable."""
        savers = min(self.num_savers, team.size)
        order = [start, *(name for name in frames if name != start)]

        def write(batch: list[str], held: list[Held]) -> None:
            for name in batch[team.rank : team.rank + 1]:
                storage.makedirs(folder)
                transfer.write(hf_files.unfinished(folder, name), frames[name], shards.shapes, held)

        for first in range(0, len(order), savers):
            batch = order[first : first + savers]
            wanted = [[slot.entry.name for slot in frames[name].slots] for name in batch]
            team.run(partial(write, batch, shards.send_to(wanted)))
        mine = [name for at, name in enumerate(order) if at and at % savers == team.rank]
        team.lead(partial(hf_files.copy_side_files, os.fspath(self.load_dir), folder))
        team.lead(partial(hf_files.clear, folder))
        team.run(partial(hf_files.publish, folder, mine))
        team.lead(partial(hf_files.publish, folder, [start]))
