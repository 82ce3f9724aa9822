"""Megatron's options, and what follows from them by arithmetic."""

from __future__ import annotations

from dataclasses import dataclass
from math import lcm
from typing import ClassVar, Literal

from neuronpar import arithmetic
from neuronpar.layouts.base import Layout, Rank, option
from neuronpar.models import Model, Role

SPLIT_BY_BRIDGE = ("qwen3_5_text", "qwen3_5_moe_text", "glm_moe_dsa", "beam", "deepseek_v4")


@dataclass(frozen=True)
class MegatronOptions(Layout):
    tp: int = option(1, "tensor-parallel size", least=1)
    pp: int = option(1, "pipeline-parallel size", least=1)
    vpp: int = option(1, "virtual pipeline chunks in each stage", least=1)
    ep: int = option(1, "expert-parallel size", least=1)
    etp: int | None = option(None, "tensor-parallel size of the experts (default: --tp)", least=1)
    format: Literal["torch_dist", "torch", "bridge"] = option(
        "torch_dist", "the files", choices=("torch_dist", "torch", "bridge")
    )
    first_stage_layers: int | None = option(None, "layers in the first pipeline stage", least=0)
    last_stage_layers: int | None = option(None, "layers in the last pipeline stage", least=0)
    padded_vocab_size: int | None = option(
        None, "rows of the vocabulary (default: the next multiple of 128 times --tp)", least=1
    )
    spec: Literal["te", "local"] = option("te", "the layer spec that will load it", choices=("te", "local"))
    grouped_gemm: bool | None = option(None, "grouped or sequential experts (default: grouped with te)")
    global_batch_size: int | None = option(
        None, "with --optimizer, the samples in a step (default: the source's, if it says)", least=1
    )

    split_layers: bool | None = option(
        None,
        "a hybrid model's two layers for each mixer and its MLP (default: where --format bridge has them)",
    )
    prediction_layers: bool | None = option(
        None,
        "multi-token prediction layers as Megatron's own, and not kept beside (default: but for --format torch)",
    )

    name: ClassVar[str] = "megatron"
    less_one: ClassVar[bool] = True

    @property
    def expert_tp(self) -> int:
        return self.etp or self.tp

    @property
    def grouped(self) -> bool:
        return self.spec == "te" if self.grouped_gemm is None else self.grouped_gemm

    def vocab_rows(self, model: Model) -> int:
        usual = model.vocab if self.format == "bridge" else arithmetic.padded_vocab(model.vocab, self.tp)
        return self.padded_vocab_size or usual

    def splits(self, model: Model) -> bool:
        if self.split_layers is None:
            return self.format == "bridge" and model.model_type in SPLIT_BY_BRIDGE
        return self.split_layers

    def is_hybrid(self, model: Model) -> bool:
        """Whether Megatron builds it from a pattern of layers, and not as a GPTModel."""
        return self.splits(model) or Role.MAMBA_IN in model.roles

    def layer_count(self, model: Model) -> int:
        """As Megatron counts them."""
        return model.layers * (2 if self.splits(model) else 1)

    def stages(self, model: Model) -> list[list[range]]:
        """Megatron's layers in each stage's virtual chunks."""
        return arithmetic.megatron_stages(
            self.layer_count(model), self.pp, self.vpp, self.first_stage_layers, self.last_stage_layers
        )

    def ranks(self, model: Model) -> list[Rank]:
        """In the order of Megatron's global ranks, whose `tp` and `etp` both vary fastest."""
        etp = self.expert_tp if model.experts else self.tp
        return [
            Rank(i % self.tp, pp, i // etp % self.ep, None if self.tp % etp == 0 else i % etp)
            for pp in range(self.pp)
            for i in range(lcm(self.tp, etp * self.ep))
        ]
