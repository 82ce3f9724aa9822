"""LoRA factors that a trainer saved among the weights, folded in while the checkpoint is opened."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from neuronpar import storage
from neuronpar.layouts import HuggingFace
from neuronpar.layouts.contents import Contents, files_of
from neuronpar.layouts.sharded_adapter import config_in, saves_bias
from neuronpar.layouts.wrappers import PEFT
from neuronpar.models import Model
from neuronpar.models.config import ADAPTER_CONFIG
from neuronpar.plan.chunked import Chunk, Stored, assembled, holding, widened


class Folding:
    """Serves a reader as its `Fold`, and keeps what there is to report.

    `wrapper` is the config of an adapter that the caller has. The factors are then kept apart, as `adapter`.
    """

    def __init__(self, root: str, wrapper: Mapping[str, Any] | None) -> None:
        self._root, self._wrapper = root, wrapper
        self.files: dict[str, None] = {}  # that the computed tensors come from
        self.warnings: list[str] = []
        self.adapter: Contents | None = None
        self.folded: list[Contents] = []

    def __call__(
        self, weights: Mapping[str, Stored], factors: Mapping[str, Stored], config: Mapping[str, Any] | None
    ) -> dict[str, Stored]:
        if self._wrapper is not None:
            own = _biases(weights, factors, self._wrapper) | dict(factors)
            self.adapter = self._adapter(
                {PEFT + name.removeprefix(PEFT): one for name, one in own.items()}, config
            )
            return dict(weights)
        from neuronpar.checkpoint.lora.merge import merged  # only this needs NumPy

        base, adapter = self._contents(weights, Model({})), self._adapter(factors, config)
        self.files.update(dict.fromkeys(files_of((*base.held, *adapter.held))))
        self.folded.append(adapter)
        result = merged(base, adapter, None)
        self.warnings += result.warnings
        chunks: dict[str, list[Chunk]] = {}
        for one in result.held:
            chunks.setdefault(one.pieces[0].name, []).append((one.pieces[0].offset, one.view))
        return {
            name: widened(assembled(result.model.shapes[name], own), result.dtypes[name])
            for name, own in chunks.items()
        }

    def _adapter(self, factors: Mapping[str, Stored], config: Mapping[str, Any] | None) -> Contents:
        if config is None:
            config = config_in(self._root, self._wrapper)
            if config is not self._wrapper:
                self.files[storage.join(self._root, ADAPTER_CONFIG)] = None
        return self._contents(factors, Model(config, table=False).having(library="peft"))

    def _contents(self, views: Mapping[str, Stored], model: Model) -> Contents:
        model = model.having(extras={name: view.shape for name, view in views.items()})
        held = [one for name, view in views.items() for one in holding(name, view)]
        types = {name: view.dtype for name, view in views.items()}
        return Contents(model=model, layout=HuggingFace(), held=held, types=types, root=self._root)


def _biases(
    weights: Mapping[str, Stored], factors: Collection[str], config: Mapping[str, Any]
) -> dict[str, Stored]:
    """Those of the base that PEFT saves with such an adapter."""
    adapted = {name.removeprefix(PEFT).partition(".lora_")[0] + ".bias" for name in factors}
    wrapped = {
        name.removesuffix("bias") + "base_layer.bias" if name in adapted else name: one
        for name, one in weights.items()
    }
    return {name: one for name, one in wrapped.items() if saves_bias(name, config)}
