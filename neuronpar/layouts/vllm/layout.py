"""The layout as its users see it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

from neuronpar.layouts.base import Rank
from neuronpar.layouts.contents import Contents
from neuronpar.layouts.disk import EntriesOf, Hints, OnDisk, Output, Place
from neuronpar.layouts.vllm import cut, files, fit, running
from neuronpar.layouts.vllm.classes import class_of
from neuronpar.layouts.vllm.options import VLLMOptions
from neuronpar.models import Model
from neuronpar.plan import Tensor


@dataclass(frozen=True)
class VLLM(VLLMOptions, OnDisk):
    """The tensors of vLLM's workers after loading, and its sharded_state files.

    An engine shares each layer's experts among its tensor-parallel and data-parallel ranks together. A
    worker's `Rank` has as its `ep` or `etp` its data-parallel rank times `tp`, plus its own `tp`. With one
    data-parallel rank that can be left out.

    Fields:
        tp, pp: The tensor and pipeline parallel sizes.
        ep: With `enable_expert_parallel`, the number of ranks that share the experts. Each has whole experts.
        etp: Without it, the number of those ranks, of which each has a part of every expert. By default it is
            `tp`.
        layer_partition: The value of VLLM_PP_LAYER_PARTITION, if the engine has one.

    >>> shard = npar.load_shard("examples/tiny-llama", npar.VLLM(tp=2), npar.Rank(tp=1))
    >>> shard["model.layers.0.self_attn.qkv_proj.weight"].shape
    (24, 32)
    """

    owned: ClassVar[tuple[str, ...]] = files.PATTERNS
    holds_companions: ClassVar[bool] = False
    derived: ClassVar[tuple[str, ...]] = tuple(
        f"attn.{name}" for name in (*cut.SCALES, *running.LATENT_VIEWS)
    )

    def check(self, model: Model) -> None:
        fit.check(self, model)

    def tensors(self, model: Model, rank: Rank) -> list[Tensor]:
        fit.require_plain(model)
        return [tensor for names in cut.Cutter(self, model).held(self.located(rank)) for tensor in names]

    def check_live(self, model: Model, rank: Rank, modules: Iterable[Any]) -> None:
        fit.require_plain(model)
        paired = class_of(model).pairs_gate_up if self.tp > 1 else None
        running.require_as_loaded(modules, self.experts(model, rank), paired)

    def output(self, model: Model, entries_of: EntriesOf) -> Output:
        self.check(model)
        return files.output(self, model, entries_of)

    @classmethod
    def sizes(cls, model: Model) -> dict[str, list[int]]:
        return fit.sizes(cls(), model)

    @classmethod
    def locate(cls, path: str) -> list[Place]:
        return files.locate(path)

    @classmethod
    def read(cls, place: Place, hints: Hints) -> Contents:
        return files.read(cls, place.weights, hints.config)
