"""Writes a live Megatron model as a Hugging Face folder."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from neuronpar.checkpoint.write import Target
from neuronpar.compat.synchronizer import hf_files, megatron_files
from neuronpar.compat.synchronizer.base import ParamType
from neuronpar.compat.synchronizer.paired import EXPERT_TYPES, PairedSynchronizer
from neuronpar.layouts import HuggingFace, Rank
from neuronpar.live.save_together import save_together
from neuronpar.live.saving import Save
from neuronpar.live.tensor import Part, await_devices
from neuronpar.models import Model
from neuronpar.plan.compose import box
from neuronpar.ranks.gloo import Connected
from neuronpar.storage import side_files


class MG2HFSynchronizer(PairedSynchronizer):
    """Exports a running Megatron-Core model to a Hugging Face folder. Its arguments are `BaseSynchronizer`'s.

    It first loads the checkpoint `args.load`, if there is one. `load_dir` supplies only the Hugging Face
    config and the small files, such as the tokenizer. Call `sync_params()` to pair the two models' tensors,
    and then `check_and_save(output_dir)`.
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
        """Checks that the ranks hold every tensor and agree on shared ones, then writes them."""
        names: dict[int, str] = {}
        for key, number in self._hf_params_key_to_id.items():
            names.setdefault(number, key)  # a tied head is stored as the embedding
        shapes = {names[number]: tuple(handle.shape) for handle, number in self._hf_params_to_id.items()}
        parts = []
        for (handle, offset, _), data in self._recorded.items():
            name = names[self._hf_params_to_id[handle]]
            parts.append(Part(name, data, box(name, offset, tuple(data.shape)).pieces))
        await_devices(parts)
        folder, layout = os.fspath(self.load_dir), HuggingFace(max_file_size=self.max_shard_size)
        save = Save(
            model=Model(hf_files.config_of(folder), table=False).having(extras=shapes),
            layout=layout,
            rank=Rank(),
            parts=parts,
            target=Target(
                path=os.fspath(output_dir),
                layout=layout,
                overwrite=True,
                keep_others=True,
                dry_run=self.dryrun,
            ),
            side_files=side_files.in_folder(folder),
            check_replicas=not self.dryrun,
            writers=self.num_savers,
        )
        with Connected() as team:
            save_together(save, team)
