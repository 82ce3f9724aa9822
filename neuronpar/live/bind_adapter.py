"""A live adapter as a model of its own, whose tensors have the names that PEFT saves."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, ClassVar

from neuronpar.errors import CheckpointError, LayoutError, listing, plain, warn
from neuronpar.layouts import Layout, Rank
from neuronpar.layouts.contents import Contents
from neuronpar.layouts.wrappers import PEFT
from neuronpar.live import aliasing, dtensor
from neuronpar.live.adapter import Adapter, rebasing, require_same_strength, strength, warn_of_other_bases
from neuronpar.live.bind import Binding
from neuronpar.live.state_dict import Home, State, model_of
from neuronpar.live.tensor import Part
from neuronpar.models import Model
from neuronpar.models.config import ConfigLike
from neuronpar.plan import Piece, Shape, Tensor, whole
from neuronpar.plan.compose import put

# For each of a layer's tensors: the base weight's axis that it follows, and its own axis that does so.
_FACTORS = {
    "lora_A.weight": (1, 1),
    "lora_B.weight": (0, 0),
    "lora_embedding_A": (0, 1),
    "lora_embedding_B": (1, 0),
}

Described = tuple[dict[str, object], dict[str, str], str | None]


class AdapterBinding(Binding):
    """The model that it is given is the base, which only a sharded layout needs. `offered` is a stored adapter."""

    offered: Model | None = None
    left_out: Sequence[str] = ()  # what is trained, but is not the adapter's

    def _match(
        self, state: State, found: dict[str, Home], problems: dict[str, list[str]]
    ) -> list[tuple[Tensor, Home]]:
        adapter = Adapter.of(state)
        if adapter is None:
            raise LayoutError("the model has no adapter any more")
        if self._written:
            adapter.require_unmerged()
        homes = adapter.saved("auto" if self._saving else False)
        if self.offered:
            with suppress(NotImplementedError):  # from a model that has no embedding
                homes |= {n: home for n, home in adapter.saved(True).items() if n in self.offered.shapes}
        self.left_out = [name for name in adapter.trained_besides(homes) if not self._ignored(name)]
        homes = {name: home for name, home in homes.items() if not self._ignored(name)}
        live = {name: tuple(home.tensor.shape) for name, home in homes.items()}
        config, shapes = adapter.config, live
        if self.layout.by_name:
            tensors = [whole(name, shape) for name, shape in live.items()]
        else:
            self.cut = Following(self.layout, self._given, live)
            tensors, shapes = self.cut.with_shapes(self.rank)
            config = _unfused(config, tensors)
            problems["unexpected"] += sorted(live.keys() - {tensor.name for tensor in tensors})
        if self.offered:
            require_same_strength(strength(self.offered.config), strength(config), "the stored adapter")
            warn_of_other_bases(rebasing(self.offered.config), rebasing(config), "the stored adapter")
            stored = self.offered.shapes
            problems["missing"] += [f"{name} (in the checkpoint)" for name in shapes if name not in stored]
            problems["misshapen"] += [
                f"{name} ({list(shape)}, not {list(stored[name])})"
                for name, shape in shapes.items()
                if stored.get(name, shape) != shape
            ]
        # One tensor may serve under several names: tied ones, and a fused layer's lora_A.
        self.twins, first, pairs = {}, dict[object, str](), []
        for tensor in tensors:
            home, name = homes[tensor.name], tensor.pieces[0].name
            if (own := first.setdefault(id(home.tensor), name)) != name:
                self.twins[name] = own
            if own == name or not self._written:
                pairs.append((tensor, home))
        self.mirrors = _mirrors(homes)
        held = {piece.name: shapes[piece.name] for tensor, _ in pairs for piece in tensor.pieces}
        self.model = Model(config, table=False).having(extras=held, library="peft", base=self._given.config)
        return pairs

    def warn_of_left_out(self) -> None:
        if self.left_out:
            warn(
                [
                    f"{listing(self.left_out)} are not frozen, but are no part of the adapter, so their training is "
                    "left out. Name their modules in modules_to_save"
                ]
            )


def _mirrors(homes: Mapping[str, Home]) -> dict[str, str]:
    """Each linear layer's factor that is the transpose of an embedding's, with that one."""
    factors = {
        n: Part(n, dtensor.local(home.tensor), ()) for n, home in homes.items() if "lora_embedding_" in n
    }
    turned = {aliasing.transposed(part): name for name, part in factors.items() if 0 not in part.shape}
    return {
        name: turned[key]
        for name, home in (homes.items() if turned else ())
        if name not in factors
        and (key := aliasing.identity(Part(name, dtensor.local(home.tensor), ()))) in turned
    }


@dataclass(frozen=True)
class Following(Layout):
    """An adapter's tensors, cut as the weights that they change are. `live` has the shapes on one rank."""

    layout: Layout
    base: Model
    live: Mapping[str, Shape]

    name: ClassVar[str] = "adapter"

    def __post_init__(self) -> None:
        pass

    def __str__(self) -> str:
        return str(self.layout)

    def ranks(self, model: Model) -> list[Rank]:
        return self.layout.ranks(self.base)

    def tensors(self, model: Model, rank: Rank) -> list[Tensor]:
        return self.with_shapes(rank)[0]

    def with_shapes(self, rank: Rank) -> tuple[list[Tensor], dict[str, Shape]]:
        """And those of the logical tensors. A live name comes once for each set of logical tensors that it is."""
        shapes: dict[str, Shape] = {}
        weights = self.layout.tensors(self.base, rank)
        return [tensor for weight in weights for tensor in self._following(weight, shapes)], shapes

    def _following(self, weight: Tensor, shapes: dict[str, Shape]) -> Iterator[Tensor]:
        module, _, leaf = (PEFT + weight.name).rpartition(".")
        kind = leaf.partition("_")[0]  # a layer for Q, K and V may have weight_q and so on
        for inner in ("", "base_layer.", *(["lora_B."] if kind == "bias" else [])):
            if (name := f"{module}.{inner}{leaf}") in self.live:
                pieces = [
                    one._replace(name=self._logical(weight, one, inner + kind)) for one in weight.pieces
                ]
                shapes.update(
                    (new.name, self.base.shapes[old.name])
                    for new, old in zip(pieces, weight.pieces, strict=True)
                )
                yield Tensor(name, weight.shape, pieces)
        for part, (axis, own) in _FACTORS.items() if kind == "weight" else ():
            name = f"{module}.lora_B.{leaf}" if part == "lora_B.weight" else f"{module}.{part}"
            if len(live := self.live.get(name, ())) != 2:
                continue
            first = weight.pieces[0]
            if part == "lora_embedding_A" and live[own] == self.base.shapes[first.name][axis]:
                # optimum-neuron keeps it whole on every rank.
                shapes[logical := self._logical(weight, first, part)] = live
                yield whole(logical, live)._replace(name=name)
                continue
            runs: dict[str, dict[Piece, None]] = {}
            for piece in weight.pieces:
                logical = self._logical(weight, piece, part)
                shapes[logical] = put(live, own, self.base.shapes[piece.name][axis])
                offset, at = (put((0, 0), own, values[axis]) for values in (piece.offset, piece.at))
                extent, steps = put(live, own, piece.extent[axis]), put((1, 1), own, piece.steps[axis])
                runs.setdefault("" if axis == 0 else logical, {})[
                    Piece(logical, offset, extent, at, (0, 1), steps)
                ] = None
            yield from (
                Tensor(name, put(live, own, weight.shape[axis]), list(some)) for some in runs.values()
            )

    def _logical(self, weight: Tensor, piece: Piece, ending: str) -> str:
        if piece.axes != tuple(range(len(weight.shape))) or not piece.name.endswith((".weight", ".bias")):
            raise LayoutError(
                f"transformers holds {plain(weight.name)} in another form than {self.layout} does, so an adapter on "
                "it has no names that PEFT would load. Merge it instead"
            )
        tied_head = self.base.tied_head and weight.name == "lm_head.weight"
        return f"{PEFT}{(weight.name if tied_head else piece.name).rpartition('.')[0]}.{ending}"


def to_checkpoint(
    contents: Contents, state: State, layout: Any, rank: Any, config: ConfigLike | None, **options: Any
) -> Binding:
    """For the tensors of `state` that a checkpoint is about, which may be a model or an adapter."""
    if not contents.model.is_adapter:
        return Binding(contents.weights.model, layout, rank, stored=True, **options)
    if not Adapter.of(state):
        raise CheckpointError(
            f"{contents.root} is a LoRA adapter, not a model. Wrap the model with PEFT, or merge the adapter first "
            "with convert's --merge-adapter"
        )
    binding = AdapterBinding(model_of(config, state), layout, rank, **options)
    binding.offered = contents.weights.model
    return binding


def described(binding: Binding | None) -> Described | None:
    """What a sync's other end must know of an adapter."""
    if binding is None:
        return None
    return strength(binding.model.config), binding.twins | binding.mirrors, rebasing(binding.model.config)


def require_alike(ends: Sequence[Sequence[Described | None]]) -> None:
    """Of each rank's source and target."""
    sources = [source for source, _ in ends if source]
    shared = {name: first for _, twins, _ in sources for name, first in twins.items()}
    for settings, twins, start in (target for _, target in ends if target):
        require_same_strength(sources[0][0], settings, "the source's adapter")
        warn_of_other_bases(sources[0][2], start, "the source's adapter")
        if apart := [n for n, first in twins.items() if shared.get(n, n) != shared.get(first, first)]:
            raise LayoutError(
                f"the target has one tensor for {plain(apart[0])} and {plain(twins[apart[0]])}, and the source has "
                "two. Sync to a model with no adapter, which gets the merged weights"
            )


def _unfused(config: dict[str, Any], tensors: list[Tensor]) -> dict[str, Any]:
    """Naming the modules that transformers has, where the trainer has fused them."""
    parts: dict[str, dict[str, None]] = {}
    for tensor in tensors:
        if ".lora_B." in tensor.name:
            fused, *own = (
                n.partition(".lora_B.")[0].rpartition(".")[2]
                for n in (tensor.name, *(p.name for p in tensor.pieces))
            )
            parts.setdefault(fused, {}).update(dict.fromkeys(own))

    def names(stated: str) -> list[str]:
        last = stated.rpartition(".")[2]
        return [stated.removesuffix(last) + part for part in parts.get(last, [last])]

    changed: dict[str, Any] = {
        key: {name: value for stated, value in config[key].items() for name in names(stated)}
        for key in ("rank_pattern", "alpha_pattern")
        if config.get(key)
    }
    if isinstance(targets := config.get("target_modules"), list):
        changed["target_modules"] = sorted(name for stated in targets for name in names(stated))
    elif targets:
        for fused, apart in parts.items():
            targets = targets.replace(fused, f"(?:{'|'.join(apart)})") if list(apart) != [fused] else targets
        changed["target_modules"] = targets
    return config | changed
