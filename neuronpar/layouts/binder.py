"""Matching the tensors that a layout expects with those that a file has."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

from neuronpar.errors import CheckpointError, LayoutError, listing, plain
from neuronpar.layouts.base import Layout, Opened
from neuronpar.models import Model, fp8
from neuronpar.plan import Held, Scale, Tensor, View

_LAYER = re.compile(r"(?:^|\.)(?:layers|h)\.(\d{1,9})\.")
_PACKED = {
    "GPTQ or AWQ": (".qweight", ".qzeros"),
    "MXFP4": ("_blocks",),
    "bitsandbytes": (".absmax", ".quant_map", ".SCB"),
    "compressed-tensors": (".weight_packed",),
}


def layer_of(name: str) -> int | None:
    """The layer number in a stored tensor's name."""
    match = _LAYER.search(name)
    return int(match[1]) if match else None


def layer_count(names: Iterable[str], model: Model) -> str:
    """A remark for a message, if the stored names show another number of layers than the config has."""
    count = max((layer + 1 for name in names if (layer := layer_of(name)) is not None), default=0)
    return f"; the files have {count} layers" if count not in (0, model.layers) else ""


class NoConfig(CheckpointError):
    """The checkpoint does not say which model it holds."""


class Binder:
    """Collects a checkpoint's pieces file by file, and accounts for every tensor on both sides."""

    def __init__(self, model: Model, layout: Layout) -> None:
        self.opened = Opened(model, layout)
        self._model = model
        self._block = fp8.block_of(model.config)
        self._shapes = {name: param.shape for name, param in model.params.items()} if self._block else {}
        self._embedding: str | None = None
        self._missing: list[str] = []

    def bind(
        self, tensors: Iterable[Tensor], found: Mapping[str, View], where: str = "", optional: bool = False
    ) -> None:
        """Binds `tensors` to the views of the same names in the file `where`; the other views are unclaimed.

        The embedding must come before a tied head, which need not be stored. With `optional`, none need be.
        """
        rest = dict(found)
        suffix = f" in {where}" if where else ""
        for tensor in tensors:
            head_copy = self._is_head_copy(tensor)
            view = rest.pop(tensor.name, None)
            if view is None:
                if not (optional or head_copy):
                    self._missing.append(tensor.name + suffix)
                continue
            if view.shape != tensor.shape:
                raise self._misshapen(tensor, view, found)
            if view.dtype.name.startswith("float8") and (self._block or tensor.name + fp8.SUFFIX in rest):
                view = self._with_scales(tensor, view, rest.pop(tensor.name + fp8.SUFFIX, None), suffix)
            held = Held(tensor.name + suffix, view, tensor.pieces)
            (self.opened.head_copies if head_copy else self.opened.held).append(held)
        for name, view in rest.items():
            if name.endswith(self._model.family.derived):
                self.opened.left_out[name] = "the model recomputes it from the config"
            else:
                self.opened.unclaimed.setdefault(name, []).append(view)

    def finish(self) -> Opened:
        if self._missing:
            unclaimed = self.opened.unclaimed
            _refuse_packed(unclaimed)
            instead = f". Stored but not expected: {listing(unclaimed, 4)}" if unclaimed else ""
            settings = self._model.settings.explain(
                "num_hidden_layers" + " num_experts" * bool(self._model.experts)
            )
            logical = (piece.name for held in self.opened.held for piece in held.pieces)
            raise CheckpointError(
                f"missing from the checkpoint: {listing(self._missing)}. The config describes a "
                f"{self._model.family.model_type} model with {settings} and tie_word_embeddings="
                f"{self._model.tied}{layer_count(logical, self._model)}{instead}. Check that the config belongs "
                "to these weights and that the checkpoint is whole"
            )
        return self.opened

    def _is_head_copy(self, tensor: Tensor) -> bool:
        if tensor.pieces[0].name != self._model.embedding.name:
            return False
        self._embedding = self._embedding or tensor.name
        return tensor.name != self._embedding

    def _misshapen(self, tensor: Tensor, view: View, found: Iterable[str]) -> CheckpointError:
        _refuse_packed(found)
        return CheckpointError(
            f"{tensor.name} in {plain(view.store.name)} has the shape {list(view.shape)}, but the config "
            f"({self._model.explain(tensor.pieces[0].name)}) gives {list(tensor.shape)} in the layout "
            f"{self.opened.layout}. Check that the config belongs to these weights"
        )

    def _with_scales(self, tensor: Tensor, view: View, factors: View | None, suffix: str) -> View:
        if self._block is None:
            raise CheckpointError(
                f"{tensor.name} is FP8 with scales, but the config has no quantization_config to give their "
                "weight_block_size; pass the original config with --config"
            )
        if factors is None:
            raise CheckpointError(
                f"{tensor.name}{suffix} is {view.dtype}, but its scales, {tensor.name}{fp8.SUFFIX}, are missing"
            )
        try:
            expected = fp8.scales_of(tensor, self._shapes, self._block)
        except LayoutError as error:
            raise CheckpointError(str(error)) from None
        if factors.shape != expected.shape:
            raise CheckpointError(
                f"{expected.name}{suffix} has the shape {list(factors.shape)}, but a weight of {list(view.shape)} "
                f"with weight_block_size={list(self._block)} needs {list(expected.shape)}"
            )
        self.opened.held.append(Held(expected.name + suffix, factors, expected.pieces))
        rows, columns = (
            self._block if tensor.pieces[0].axes[0] < tensor.pieces[0].axes[1] else self._block[::-1]
        )
        return view._replace(scale=Scale(factors, (rows, columns)))


def _refuse_packed(names: Iterable[str]) -> None:
    for name in names:
        for method, endings in _PACKED.items():
            if name.endswith(endings):
                raise fp8.packed(f"{method} (it has {plain(name)})")


def require_config(config: Mapping[str, object] | None, root: str) -> Mapping[str, object]:
    if config is None:
        raise NoConfig(
            f"{root} has no config.json. Give the model's config with --config (config= in Python): the file, "
            "or a folder or Hub id that has it"
        )
    return config
