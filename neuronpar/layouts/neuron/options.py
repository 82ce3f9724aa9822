"""Neuron's options, and what follows from them by arithmetic."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import chain
from typing import ClassVar, Literal

from neuronpar import arithmetic
from neuronpar.arithmetic import KVOrder
from neuronpar.errors import LayoutError
from neuronpar.layouts.base import Layout, Rank, option
from neuronpar.models import Model

# optimum-neuron's Granite keeps the vocabulary whole on every rank and has no pipeline form.
GRANITE = "granite"


@dataclass(frozen=True)
class NeuronOptions(Layout):
    tp: int = option(1, "tensor-parallel size", least=1)
    pp: int = option(1, "pipeline-parallel size", least=1)
    vpp: int = option(1, "virtual pipeline chunks in each stage", least=1)
    fuse_qkv: bool = option(False, "store Q, K and V as one tensor where optimum-neuron would")
    kv_size_multiplier: int | None = option(
        None, "copies of each KV head (default: as few as --tp needs)", least=1
    )
    kv_order: KVOrder = option(
        "tiled", "of those copies; NxD on trn2 wants blocked", choices=("tiled", "blocked")
    )
    xser: bool = option(True, "one file per rank, not one per tensor")
    ep: int = option(1, "expert-parallel size", least=1)
    format: Literal["optimum", "nxd"] = option("optimum", "the folders", choices=("optimum", "nxd"))
    names: Literal["hf", "megatron"] = option(
        "hf", "megatron means NxD's Megatron-style names, with --format nxd", choices=("hf", "megatron")
    )
    qkv_linear: bool = option(False, "use NxD's grouped-query layer even if no KV head is copied")
    fuse_gate_up: bool = option(True, "store the MLP's gate and up projections apart")
    parallelize_embeddings: bool | None = option(
        None,
        "cut the embedding and the head over --tp, or keep them whole on every rank (default: cut, except for granite)",
    )
    padded_vocab_size: int | None = option(
        None, "add rows of zeros to the vocabulary (default: none)", least=1
    )
    qkv_order: Literal["heads", "parts"] = option(
        "heads",
        "of the rows under Megatron-style names: head by head as NxD Training computes, or all of Q, K, then V as "
        "NxD's converter writes",
        choices=("heads", "parts"),
    )
    dp: int | None = option(
        None, "with --optimizer, the data-parallel size (default: a Neuron source's, or else 1)", least=1
    )
    zero1: bool = option(True, "with --optimizer, write a plain optimizer's state, not ZeRO-1's")

    name: ClassVar[str] = "neuron"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.names == "megatron" and self.format != "nxd":
            raise LayoutError("optimum-neuron has no Megatron-style names; they need format nxd")

    def multiplier(self, model: Model) -> int:
        """How often each KV head is copied. optimum-neuron ignores the option where no copy is needed."""
        if model.kv_heads % self.tp == 0 and not self.qkv_linear:
            return 1
        return self.kv_size_multiplier or arithmetic.smallest_kv_multiplier(model.kv_heads, self.tp)

    def cuts_vocabulary(self, model: Model) -> bool:
        if self.parallelize_embeddings is None:
            return model.model_type != GRANITE
        return self.parallelize_embeddings

    def vocab_rows(self, model: Model) -> int:
        return self.padded_vocab_size or model.vocab

    def ranks(self, model: Model) -> list[Rank]:
        return [Rank(tp, pp, ep) for pp in range(self.pp) for ep in range(self.ep) for tp in range(self.tp)]

    def layers(self, model: Model, stage: int) -> list[int]:
        return list(chain(*arithmetic.neuron_stages(model.layers, self.pp, self.vpp)[stage]))

    def _is_stated(self, name: str) -> bool:
        # The order also tells an interrupted job from one that an earlier release began in the other.
        return super()._is_stated(name) or (name == "qkv_order" and self.names == "megatron")
