"""The layout of optimum-neuron and neuronx-distributed (NxD)."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, ClassVar, Literal

from neuronpar import arithmetic
from neuronpar.arithmetic import KVOrder, choices, divisors
from neuronpar.errors import LayoutError
from neuronpar.layouts.base import (
    EntriesOf,
    Hints,
    Layout,
    Opened,
    Output,
    Place,
    Rank,
    require_choice,
    require_count,
)
from neuronpar.layouts.neuron import cut, folder, read, write
from neuronpar.models import Model, Role
from neuronpar.plan import Entry, Tensor

# optimum-neuron's Granite keeps the vocabulary whole on every rank and has no pipeline form.
_GRANITE = "granite"


@dataclass(frozen=True)
class Neuron(Layout):
    """Tensor-parallel and pipeline-parallel shards for AWS Trainium.

    `format` is "optimum" for `shards/` with optimum-neuron's metadata, or "nxd" for the bare `model/` of
    NxD's converter. KV heads are copied `kv_size_multiplier` times, by default as few as `tp` needs, in
    `kv_order`. `qkv_linear` asks for NxD's grouped-query layer even where no head is copied. As in
    optimum-neuron, `fuse_qkv` takes effect in that layer or with as many KV heads as query heads.

    `padded_vocab_size` adds rows of zeros to the vocabulary. Under Megatron-style `names`, `qkv_order` is
    "heads" for NxD Training's rows, head by head, or "parts" for NxD's converter's: a rank's Q, K, then V.
    """

    tp: int = 1
    pp: int = 1
    vpp: int = 1
    fuse_qkv: bool = False
    kv_size_multiplier: int | None = None
    kv_order: KVOrder = "tiled"
    xser: bool = True
    ep: int = 1
    format: Literal["optimum", "nxd"] = "optimum"
    names: Literal["hf", "megatron"] = "hf"
    qkv_linear: bool = False
    fuse_gate_up: bool = True
    parallelize_embeddings: bool | None = None
    padded_vocab_size: int | None = None
    qkv_order: Literal["heads", "parts"] = "heads"

    name: ClassVar[str] = "neuron"
    owned: ClassVar[tuple[str, ...]] = (folder.SHARDS, folder.OLD_SHARDS, folder.MODEL, folder.TRN_CONFIG)

    def __post_init__(self) -> None:
        for name in ("tp", "pp", "vpp", "ep"):
            require_count(name, getattr(self, name))
        for name in ("kv_size_multiplier", "padded_vocab_size"):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name))
        require_choice("qkv_order", self.qkv_order, ("heads", "parts"))
        require_choice("kv_order", self.kv_order, ("tiled", "blocked"))
        require_choice("format", self.format, ("optimum", "nxd"))
        require_choice("names", self.names, ("hf", "megatron"))
        if self.names == "megatron" and self.format != "nxd":
            raise LayoutError("optimum-neuron has no Megatron-style names; they need format nxd")

    def multiplier(self, model: Model) -> int:
        """How often each KV head is copied. optimum-neuron ignores the option where no copy is needed."""
        if model.kv_heads % self.tp == 0 and not self.qkv_linear:
            return 1
        return self.kv_size_multiplier or arithmetic.smallest_kv_multiplier(model.kv_heads, self.tp)

    def cuts_vocabulary(self, model: Model) -> bool:
        if self.parallelize_embeddings is None:
            return model.family.model_type != _GRANITE
        return self.parallelize_embeddings

    def vocab_rows(self, model: Model) -> int:
        return self.padded_vocab_size or model.vocab

    def check(self, model: Model) -> None:
        if self.vocab_rows(model) < model.vocab:
            raise LayoutError(
                f"padded_vocab_size={self.padded_vocab_size} is less than vocab_size={model.vocab}, and would "
                "lose tokens"
            )
        if foreign := _foreign(model):
            raise LayoutError(f"Neuron's layers have no place for {foreign} of {model.family.model_type}")
        if problem := self._tp_problem(model):
            works = replace(self, kv_size_multiplier=None)._working_tp(model)
            raise LayoutError(f"{problem}; tp can be {choices(works)}")
        if self.pp * self.vpp > 1 and self.format == "optimum" and model.family.model_type == _GRANITE:
            raise LayoutError("optimum-neuron cannot run granite as a pipeline; pp and vpp can be 1")
        arithmetic.neuron_stages(model.layers, self.pp, self.vpp)
        if self.ep > 1 and not model.experts:
            raise LayoutError(f"ep={self.ep} needs a model with experts; ep can be 1")
        arithmetic.local_experts(model.experts, self.ep, 0)

    def ranks(self, model: Model) -> list[Rank]:
        return [Rank(tp, pp, ep) for pp in range(self.pp) for ep in range(self.ep) for tp in range(self.tp)]

    def layers(self, model: Model, stage: int) -> list[int]:
        return list(chain(*arithmetic.neuron_stages(model.layers, self.pp, self.vpp)[stage]))

    def tensors(self, model: Model, rank: Rank) -> list[Tensor]:
        return cut.NeuronCutter(self, model).stage(rank, self.layers(model, rank.pp))

    def output(
        self, model: Model, typing: EntriesOf, extras: Sequence[Entry], recorded: Mapping[str, Any]
    ) -> Output:
        return write.output(self, model, typing)

    @classmethod
    def sizes(cls, model: Model) -> dict[str, list[int]]:
        if _foreign(model):
            return {}
        stages = 1 if model.family.model_type == _GRANITE else model.layers
        sizes = {"tp": cls()._working_tp(model), "pp": list(range(1, stages + 1))}
        return {**sizes, "ep": divisors(model.experts)} if model.experts else sizes

    @classmethod
    def locate(cls, path: str) -> Place | None:
        return folder.locate(path)

    @classmethod
    def read(cls, place: Place, hints: Hints) -> Opened:
        return read.read(cls, place, hints)

    def _is_stated(self, name: str) -> bool:
        # The order also tells an interrupted job from one that an earlier release began in the other.
        return super()._is_stated(name) or (name == "qkv_order" and self.names == "megatron")

    def _working_tp(self, model: Model) -> list[int]:
        return [tp for tp in divisors(model.heads) if not replace(self, tp=tp)._tp_problem(model)]

    def _tp_problem(self, model: Model) -> str | None:
        tp = self.tp
        if model.heads % tp:
            return f"{model.heads} attention heads (num_attention_heads) do not divide over tp={tp}"
        multipliers = arithmetic.kv_multipliers(model.heads, model.kv_heads, tp)
        asked = self.kv_size_multiplier or self.multiplier(model)
        if asked not in multipliers:
            return (
                f"kv_size_multiplier={asked} does not fit {model.heads} heads and {model.kv_heads} KV heads at "
                f"tp={tp}, where kv_size_multiplier can be {choices(multipliers)}"
            )
        for role, key in ((Role.UP, "intermediate_size"), (Role.EXPERT_UP, "moe_intermediate_size")):
            if role in model.roles and model.settings.size(key) % tp:
                return f"{model.settings.explain(key)} does not divide over tp={tp}"
        if self.cuts_vocabulary(model) and (rows := self.vocab_rows(model)) % tp:
            return (
                f"{'padded_vocab_size' if self.padded_vocab_size else 'vocab_size'}={rows} does not divide over "
                f"tp={tp}. Pad it with --padded-vocab-size {arithmetic.padded_vocab(rows, tp, 1)} "
                "(padded_vocab_size= in Python). As it is"
            )
        return None


def _foreign(model: Model) -> str:
    """What the model has that the layout cannot hold, in words."""
    names = sorted(role.name.lower() for role in model.roles - cut.ROLES)
    if any(param.bias and param.expert is not None for param in model.params.values()):
        names.append("expert bias")
    return f"the {', '.join(names)} tensors" if names else ""
