"""An opened LoRA adapter."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from neuronpar.checkpoint.contents import Contents, renamed
from neuronpar.dtypes import DType
from neuronpar.errors import CheckpointError, LayoutError, listing
from neuronpar.layouts import HuggingFace, Layout, Neuron
from neuronpar.layouts.base import EntriesOf, Output
from neuronpar.layouts.huggingface import peft
from neuronpar.layouts.neuron import lora
from neuronpar.models import Model
from neuronpar.models.config import ConfigLike
from neuronpar.plan import Limits, Shape, Source, Tensor, whole


@dataclass(frozen=True, kw_only=True)
class AdapterWeights(Contents):
    settings: Mapping[str, Any]  # its adapter_config.json
    base_config: ConfigLike | None = None

    config_name: ClassVar[str] = peft.CONFIG

    @property
    def config(self) -> Mapping[str, Any]:
        return self.settings

    def config_after_cast(self, dtype: DType) -> Mapping[str, Any]:
        return self.settings

    @property
    def shapes(self) -> dict[str, Shape]:
        return self.extras

    def tensors(self) -> list[Tensor]:
        return [whole(name, shape) for name, shape in self.shapes.items()]

    def output(self, layout: Layout, typing: EntriesOf) -> Output:
        if isinstance(layout, HuggingFace):
            return peft.output(layout, [entry for tensor in self.tensors() for entry in typing(tensor)])
        if not isinstance(layout, Neuron):
            raise LayoutError(
                f"a {layout.name} checkpoint cannot hold an adapter; fold it into its base with --merge-adapter"
            )
        output = lora.output(layout, self._base(), self.shapes, typing, self._require_equal)
        return replace(output, config_folder=lora.DEFAULT + "/")

    def replaces(self, layout: Layout) -> Sequence[str]:
        return list(peft.FILES.values()) if isinstance(layout, HuggingFace) else [lora.DEFAULT]

    def _base(self) -> Model:
        if self.base_config is not None:
            return Model.from_config(self.base_config)
        # The adapter's base_model_name_or_path is not followed: nothing in a checkpoint may lead outside it.
        raise CheckpointError(
            "sharding an adapter needs the config of its base model, which the adapter calls "
            f"{self.settings.get('base_model_name_or_path')!r}; give it with --config"
        )

    def _require_equal(self, names: Sequence[str]) -> None:
        shape = self.shapes.get(names[0])
        alike = all(
            self.shapes.get(name) == shape and self.dtypes.get(name) is self.dtypes.get(names[0])
            for name in names
        )
        held = renamed((one for one in self.held if one.pieces[0].name in names), names[0])
        if shape is None or not alike or Source({names[0]: shape}, held).check_replicas(Limits()):
            raise LayoutError(
                f"Neuron fuses these into one layer with one lora_A, but they are not all there and equal: "
                f"{listing(names)}. Averaging them would change the adapter; fold it into its base with "
                "--merge-adapter instead"
            )
