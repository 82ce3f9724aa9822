"""Fills a live Megatron model from a Hugging Face folder, each rank reading only its own share."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any

import torch
from torch import Tensor

from neuronpar.compat.synchronizer import hf_files, megatron_files
from neuronpar.compat.synchronizer.base import ParamType, logger
from neuronpar.compat.synchronizer.paired import PairedSynchronizer
from neuronpar.errors import CheckpointError, listing
from neuronpar.live.fill import fill_whole
from neuronpar.models import quantization
from neuronpar.ops.tensors import empty
from neuronpar.plan import Source
from neuronpar.plan.stores import View, sliced
from neuronpar.ranks.gloo import Connected


class HF2MGSynchronizer(PairedSynchronizer):
    """Fills a running Megatron-Core model from a Hugging Face folder. Its arguments are `BaseSynchronizer`'s.

    Call `sync_params()` to fill the model, and then `check_and_save(output_dir)` to save it.
    """

    def __init__(
        self,
        load_dir: str | os.PathLike[str],
        model_provider_func: Callable[[bool, bool], Any] | None = None,
        skip_hf_initialization: bool = False,
        *,
        args: Any = None,
    ) -> None:
        self._stored, self._single_file = hf_files.read(os.fspath(load_dir))
        self._key_to_file = {key: view.store.name for key, view in self._stored.items()}
        self._filled: set[Tensor] = set()
        super().__init__(load_dir, model_provider_func, skip_hf_initialization, args=args)
        if self.debug and not self.dryrun:
            for tensor in self._mg_names:
                if tensor.is_floating_point():
                    tensor.data.fill_(torch.nan)

    def build_hf_mapping(self) -> None:
        super().build_hf_mapping()
        self._visit = torch.zeros(self.hf_size, dtype=torch.int, device=self.device)
        self._views = hf_files.by_model_name(self._stored, self._hfmodel)
        self._aliases: dict[int, list[str]] = {}
        for key, number in self._hf_params_key_to_id.items():
            self._aliases.setdefault(number, []).append(key)

    def load_tensor(self, dummy_tensor: Tensor) -> Tensor:
        """All of the stored tensor behind a handle. If a subclass replaces this, `copy` reads through it."""
        view = self._view(dummy_tensor)
        tensor: Tensor = empty(view.shape, view.dtype, "torch")
        fill_whole([(self._names([dummy_tensor]), tensor, view)])
        return tensor.to(self.device)

    @property
    def _reads_by_itself(self) -> bool:
        return getattr(self.load_tensor, "__func__", None) is HF2MGSynchronizer.load_tensor

    def _view(self, handle: Tensor) -> View:
        if handle not in self._hf_params_to_id:
            raise ValueError(f"this {list(handle.shape)} tensor is not one of the Hugging Face model's")
        numbers = {self._hf_params_to_id[handle]}
        untied = getattr(self.args, "untie_embeddings_and_output_weights", True)
        if not untied and self._hf_params_to_key[handle].endswith("lm_head.weight"):
            numbers.add(self._hf_params_to_id[self._hfmodel.get_input_embeddings().weight])
        self._visit[list(numbers)] = 1
        keys = [key for number in sorted(numbers) for key in self._aliases[number]]
        found = [self._views[key] for key in keys if key in self._views]
        if not found:
            raise hf_files.MissingTensorError(f"{self.load_dir} has no tensor {' or '.join(keys)}")
        if quantization.scale_name(keys[0]) in self._stored:
            raise CheckpointError(
                f"{keys[0]} in {self.load_dir} is quantized; run `neuronpar convert --dtype bf16` on it first"
            )
        if any(_differ(found[0], other) for other in found[1:]):
            raise CheckpointError(
                f"{listing(keys)} differ in {self.load_dir}, but are tied; set tie_word_embeddings to false "
                "in its config and untie_embeddings_and_output_weights in args"
            )
        return found[0]

    def _pair(self, tensor: Any, handle: Any, param_type: ParamType) -> None:
        self.copy(handle, tensor, param_type=param_type)

    def _copy_impl(  # type: ignore[override]
        self, src_tensor: Any, dst_tensor: Any, param_type: ParamType = ParamType.UNIQUE
    ) -> None:
        if self.dryrun:
            return
        wholes = list(src_tensor) if isinstance(src_tensor, Sequence) else [src_tensor]
        if not all(whole.is_meta or whole in self._hf_params_to_id for whole in wholes):
            wholes, param_type = _as_matrices(wholes, param_type)
            views = {}
        elif self._reads_by_itself:
            views = {whole: self._checked_view(whole) for whole in wholes}
        else:
            self._visit[[self._hf_params_to_id[whole] for whole in wholes]] = 1
            wholes, views = [self.load_tensor(whole) for whole in wholes], {}

        parts = self._parts(dst_tensor, wholes, param_type)
        if sum(part.data.numel() for part in parts) < dst_tensor.numel():
            dst_tensor.data.zero_()  # the vocabulary's padding
        if views:
            fill_whole(
                [
                    (self._names([part.whole]), part.data, sliced(views[part.whole], part.box))
                    for part in parts
                ]
            )
        else:
            for part in parts:
                part.data.copy_(part.whole.detach()[part.box])
        self._filled.add(dst_tensor)

    def _checked_view(self, handle: Tensor) -> View:
        view = self._view(handle)
        if view.shape != handle.shape:
            raise CheckpointError(
                f"{self._names([handle])} is {list(view.shape)} in {view.store.name}, "
                f"but the config makes it {list(handle.shape)}"
            )
        return view

    def check_and_save(self, output_dir: str | os.PathLike[str]) -> None:
        """Reports what was left out on either side, and saves the model as Megatron's `release`."""
        self.args.save = os.fspath(output_dir)
        if not self.dryrun:
            with closing(Connected()) as team:
                self._check(team)
                megatron_files.save(team, self, self.args.save)

    def _check(self, team: Connected) -> None:
        weights = {tensor: name for tensor, name in self._mg_names.items() if "_extra_state" not in name}
        spoiled = [name for tensor, name in weights.items() if self.debug and tensor.isnan().any()]
        for rank, names in enumerate(team.gather(spoiled)):
            if names:
                raise SystemError(f"on rank {rank}, NaN remains in {listing(names)}")
        unfilled = [name for tensor, name in weights.items() if tensor.numel() and tensor not in self._filled]
        if unfilled:
            logger.warning("rank %d copied nothing into %s", self.rank, listing(unfilled))
        read = set().union(*team.gather(self._visit.nonzero().flatten().tolist()))
        unread = [key for number, key in self._id_to_hf_params_key.items() if number not in read]
        if unread and self.rank == 0 and (self.debug or self._reads_by_itself):
            logger.warning("no rank read %s", listing(unread))


def _differ(one: View, other: View) -> bool:
    return one.shape != other.shape or bool(Source.of({"": one}).compare(Source.of({"": other})))


def _as_matrices(loaded: list[Tensor], param_type: ParamType) -> tuple[list[Tensor], ParamType]:
    """Restates data that the caller has loaded and fused as plain rows, which are cut like any others."""
    match param_type:
        case ParamType.GATE_UP | ParamType.MOE_GATE_UP if len(loaded) == 1:  # [2, F, ...]
            return list(loaded[0]), param_type
        case ParamType.MERGED_LINEAR:  # each [groups, rows, ...]
            return [whole.flatten(0, 1) for whole in loaded], param_type
        case ParamType.QKV_W | ParamType.QGKV_W if len(loaded) == 1:  # [groups, ..., H]
            return [loaded[0].flatten(0, -2)], ParamType.COLUMN
        case ParamType.QKV_B if len(loaded) == 1:
            return [loaded[0].flatten()], ParamType.COLUMN
    return loaded, param_type
