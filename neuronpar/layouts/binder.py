"""Matching the tensors that a layout expects with those that a file has."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

from neuronpar.dtypes import DType
from neuronpar.errors import CheckpointError, Incomplete, listing, plain
from neuronpar.layouts import diagnosis
from neuronpar.layouts.base import Layout
from neuronpar.layouts.contents import Contents
from neuronpar.layouts.share import Share
from neuronpar.models import Model, quantization
from neuronpar.models.companions import SplitBlock
from neuronpar.models.roles import BY_TOKENS
from neuronpar.plan import Held, Tensor, require_readable
from neuronpar.plan.chunked import Chunked, Stored, chunks_in, holding, is_widened

_LAYER = re.compile(r"(?:^|\.)(?:layers|h)\.(\d{1,9})\.")


def layer_of(name: str) -> int | None:
    """The layer number in a stored tensor's name."""
    match = _LAYER.search(name)
    return int(match[1]) if match else None


def layer_count(names: Iterable[str], model: Model) -> str:
    """A remark for a message, if the stored names show another number of layers than the config has."""
    count = max((layer + 1 for name in names if (layer := layer_of(name)) is not None), default=0)
    return f"; the files have {count} layers" if count not in (0, model.layers) else ""


class Binder:
    """Collects a checkpoint's pieces file by file, and accounts for every tensor on both sides.

    With a `share`, it does not look at the views of the tensors that have none of that.
    """

    def __init__(self, model: Model, layout: Layout, share: Share | None = None) -> None:
        self.model, self._layout, self._share = model, layout, share
        self.left_out: dict[str, str] = {}
        # Stored tensors that the table does not know, each with every copy. They become the model's extras.
        self.unclaimed: dict[str, list[Stored]] = {}
        self._held: list[Held] = []
        self._head_copies: list[Held] = []
        self._scales = quantization.block_scales(model.config) if model.has_table else None
        self._scaled: dict[str, None] = {}
        self._embedding: str | None = None
        self._missing: list[str] = []
        self._types: dict[str, DType] = {}

    def bind(self, tensors: Iterable[Tensor], found: Mapping[str, Stored], where: str = "") -> None:
        """Binds `tensors` to the views of the same names in the file `where`; the other views are unclaimed.

        The embedding must come before a tied head, which need not be stored.
        """
        rest = dict.fromkeys(found)
        suffix = f" in {where}" if where else ""

        def take(name: str) -> Stored | None:
            if name not in rest:
                return None
            del rest[name]
            return found[name]

        for tensor in tensors:
            head_copy = self._is_head_copy(tensor)
            if (
                self._share
                and tensor.pieces[0].name in self.model.params
                and not self._share.meets(tensor.pieces)
            ):
                rest.pop(tensor.name, None)
                rest.pop(quantization.scale_name(tensor.name), None)
                continue
            if (view := take(tensor.name)) is None:
                if not head_copy:
                    self._missing.append(tensor.name + suffix)
                continue
            require_readable(tensor.name, chunks_in(view)[0][1])
            if view.shape != tensor.shape:
                raise self._misshapen(tensor, view, found)
            if quantization.is_fp8(view.dtype):
                view = self._with_scales(tensor, view, take(quantization.scale_name(tensor.name)), suffix)
            held = holding(tensor.name + suffix, view, tensor.pieces)
            (self._head_copies if head_copy else self._held).extend(held)
            if is_widened(view) and not head_copy:
                self._types.update((piece.name, view.dtype) for piece in tensor.pieces)
        for name in rest:
            if name.endswith(self.model.family.derived):
                self.left_out[name] = "recomputed from the config by the model"
            else:
                self.unclaimed.setdefault(name, []).append(found[name])

    def finish(self) -> Contents:
        model, unclaimed = self.model, self.unclaimed
        if self._missing:
            diagnosis.refuse_what_is_known({name: views[0] for name, views in unclaimed.items()})
            instead = f". Stored but not expected: {listing(unclaimed, 4)}" if unclaimed else ""
            counts = ["num_hidden_layers", "num_experts"] if model.experts else ["num_hidden_layers"]
            logical = (piece.name for held in self._held for piece in held.pieces)
            error = Incomplete(
                f"missing from the checkpoint: {listing(self._missing)}. The config describes a "
                f"{model.model_type} model with {model.settings.explain(*counts)} and tie_word_embeddings="
                f"{model.tied}{layer_count(logical, model)}{instead}. Check that the config belongs "
                "to these weights and that the checkpoint is whole"
            )
            error.names = self._missing
            raise error
        if self._scales:
            model = model.accompanied(self._scales, self._scaled)
        extras = [held for name, views in unclaimed.items() for view in views for held in holding(name, view)]
        widened = {name: views[0].dtype for name, views in unclaimed.items() if is_widened(views[0])}
        return Contents(
            model=model.having(
                extras={**model.extras, **{name: views[0].shape for name, views in unclaimed.items()}}
            ),
            layout=self._layout,
            held=[*self._held, *extras],
            share=self._share,
            head_copies=self._head_copies,
            types={**self._types, **widened},
            left_out=self.left_out,
        )

    def _is_head_copy(self, tensor: Tensor) -> bool:
        if tensor.pieces[0].name != self.model.embedding.name:
            return False
        self._embedding = self._embedding or tensor.name
        return tensor.name != self._embedding

    def _misshapen(self, tensor: Tensor, view: Stored, found: Mapping[str, Stored]) -> CheckpointError:
        diagnosis.refuse_what_is_known(found)
        name, advice = tensor.pieces[0].name, "Check that the config belongs to these weights"
        if len(view.shape) == 1 < len(tensor.shape):
            advice = "It is flat, as when one rank of FSDP saves its own parameters without gathering them"
        elif (
            name in self.model.params
            and self.model.params[name].role in BY_TOKENS
            and view.shape[1:] == tensor.shape[1:]
            and self._layout.by_name
        ):
            advice = (
                f"If the vocabulary was resized in training, set vocab_size to {view.shape[0]} in the config"
            )
        return CheckpointError(
            f"{tensor.name} in {plain(view.store.name)} has the shape {list(view.shape)}, but the config "
            f"({self.model.explain(name)}) gives {list(tensor.shape)} in the layout {self._layout}. {advice}"
        )

    def _with_scales(self, tensor: Tensor, view: Stored, factors: Stored | None, suffix: str) -> Stored:
        if self._scales is None:
            if factors is None:
                return view
            quantization.scales_of(self.model.config)  # which refuses other kinds of scales by name
            raise CheckpointError(
                f"{tensor.name} is FP8 with scales, but the config has no quantization_config to give their "
                "weight_block_size; pass the original config with --config"
            )
        if isinstance(view, Chunked) or isinstance(factors, Chunked):
            raise CheckpointError(
                f"{tensor.name} is FP8 with scales and is cut over ranks, which is not supported; save it gathered"
            )
        try:
            expected = self._scales.follow(tensor, self.model.shapes)
        except SplitBlock as error:
            raise quantization.Straddled(str(error)) from None
        rows, columns = tensor.pieces[0].axes
        view = quantization.scaled(
            tensor.name, view, factors, self._scales.block[:: 1 if rows < columns else -1]
        )
        assert factors
        self._held.append(Held(expected.name + suffix, factors, expected.pieces))
        self._scaled.update(dict.fromkeys(piece.name for piece in tensor.pieces))
        return view
