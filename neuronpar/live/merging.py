"""A live PEFT model's weights with its LoRA adapter merged in, computed when they are read."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from neuronpar import dtypes
from neuronpar.checkpoint.lora.settings import require_plain
from neuronpar.checkpoint.lora.targets import Change, fitting_factors
from neuronpar.checkpoint.lora.update import Update
from neuronpar.errors import LayoutError, plain
from neuronpar.live import dtensor
from neuronpar.live.adapter import Adapter
from neuronpar.live.state_dict import Home
from neuronpar.live.tensor import Computed, Part, box_of, is_meta
from neuronpar.plan import Piece, crop, whole
from neuronpar.plan.boxes import Box, slices, split

_OF_EMBEDDINGS = ("lora_embedding_A", "lora_embedding_B", "trainable_tokens_delta")


class Merging:
    """What the model computes with now: no change from a layer that is disabled, or that PEFT has merged."""

    def __init__(self, adapter: Adapter, base: Mapping[str, Home]) -> None:
        # An initialization that changes the base, such as PiSSA, has changed the one in memory.
        require_plain(adapter.config | {"init_lora_weights": True}, "the model's adapter", adapter.homes)
        self._homes = adapter.homes
        self._factors: dict[str, Any] = {}
        self.changes: dict[str, Change] = {}
        self.replaced: dict[str, Home] = {}
        copies = adapter.copies()
        for path, layer in adapter.layers():
            module, merged = adapter.base_name(path), getattr(layer, "merged", False)
            if merged and layer.disable_adapters:
                adapter.require_unmerged()
            if merged or layer.disable_adapters:
                continue
            if hasattr(layer, "modules_to_save"):
                self.replaced |= {n: home for n, home in copies.items() if n.startswith(module) and n in base}
                continue
            for leaf, parts in self._parts(path, layer, adapter.name):
                if home := base.get(module + leaf):
                    self._add(module + leaf, home.tensor, parts, layer, adapter.name)
                elif leaf.startswith("bias") and any(name.startswith(module) for name in base):
                    raise LayoutError(
                        f"the adapter has a bias for {plain(module[:-1])}, which has none to add it to"
                    )

    def fetch(self) -> None:
        """Copies the factors to host memory. Every rank of a DTensor's mesh must call it."""
        for name in sorted({name for change in self.changes.values() for name in change.parts.values()}):
            tensor = self._homes[name].tensor.detach()
            entire = tensor.full_tensor() if dtensor.is_dtensor(tensor) else tensor
            self._factors[name] = entire.float().cpu().contiguous().numpy()

    def part(self, part: Part, tensor: Any) -> Part:
        """In place of this rank's part of a tensor."""
        if (change := self.changes.get(part.name)) is None:
            return part
        pieces = change.tensor.pieces
        own = dtensor.local_pieces(tensor, pieces) if dtensor.is_dtensor(tensor) else pieces
        if change.tensor.shape != tuple(tensor.shape):
            own = part.pieces
            if any(piece.offset[0] + piece.extent[0] > change.tensor.shape[0] for piece in own):
                raise ValueError("its adapter is for a smaller vocabulary")
        if "lora_magnitude_vector" in change.parts:
            inputs = [axis for axis in range(len(part.shape)) if axis != change.by_input]
            if any(piece.extent[i] < change.tensor.shape[i] for piece in own for i in inputs):
                raise ValueError("DoRA needs all the inputs of an output on one rank; merge a saved adapter")
        return Part(part.name, _Merged(part, own, change, self._factors), part.pieces)

    def _parts(self, path: str, layer: Any, name: str) -> Iterator[tuple[str, dict[str, str]]]:
        """For each of the base layer's tensors that changes, the adapter's tensors by what they are."""

        def having(**parts: str) -> dict[str, str]:
            return {part: path + own for part, own in parts.items() if path + own in self._homes}

        if parts := having(**{part: f"{part}.{name}" for part in _OF_EMBEDDINGS}):
            yield "weight", parts
        up = f"{path}lora_B.{name}."
        # A layer for Q, K and V may have a matrix for each.
        for leaf in layer.lora_B[name].state_dict() if name in getattr(layer, "lora_B", ()) else ():
            if up + leaf not in self._homes:  # it is another stage's
                continue
            if leaf.startswith("bias"):
                yield leaf, {"lora_bias": up + leaf}
                continue
            if not hasattr(layer.get_base_layer(), own := getattr(layer, "parameter_name", leaf)):
                raise LayoutError(
                    f"LoRA on {plain(path[:-1])}, a {type(layer).__name__}, cannot be merged here"
                )
            others = having(
                lora_A=f"lora_A.{name}.weight", lora_magnitude_vector=f"lora_magnitude_vector.{name}.weight"
            )
            yield own, {"lora_B": up + leaf, **others}

    def _add(self, name: str, weight: Any, parts: dict[str, str], layer: Any, adapter: str) -> None:
        shape, local = tuple(weight.shape), dtensor.local(weight)
        dtype = dtypes.parse(local.dtype)
        if not dtype.castable or dtype.size == 1 or hasattr(local, "quant_state"):
            raise LayoutError(
                f"{plain(name)} is quantized, so the adapter cannot be merged into it. Save the adapter, and merge "
                "that into the unquantized base with convert's --merge-adapter"
            )
        experts = shape[0] if hasattr(layer, "parameter_name") and len(shape) == 3 else 0
        if experts:
            by_input = not getattr(layer, "_did_swap_in_out_features", False)
        else:
            by_input = "lora_embedding_A" in parts or bool(getattr(layer, "fan_in_fan_out", False))
        shapes = {part: tuple(self._homes[own].tensor.shape) for part, own in parts.items()}
        if "lora_embedding_A" in parts:  # which may span the vocabulary, of which a rank has some rows
            shape = max(shape[0], shapes["lora_embedding_A"][-1]), *shape[1:]
        tokens = list(layer.token_indices[adapter]) if "trainable_tokens_delta" in parts else []
        if tokens or "lora_bias" in parts:
            fitting = (
                {"trainable_tokens_delta": (len(tokens), *shape[1:])} if tokens else {"lora_bias": shape}
            )
        else:
            fitting = fitting_factors(
                shape[bool(experts) :], shapes, by_input, "lora_magnitude_vector" in parts
            )
        if shapes != fitting or name in self.changes:
            raise LayoutError(f"the adapter has {shapes} for {plain(name)}, where {fitting} could be merged")
        if any(is_meta(dtensor.local(self._homes[own].tensor)) for own in parts.values()):
            raise LayoutError(
                f"the adapter's tensors for {plain(name)} are on the meta device, and have no values"
            )
        scale = 1.0 if tokens else float(layer.scaling[adapter])
        self.changes[name] = Change(whole(name, shape), parts, scale, experts, by_input, tokens)


class _Merged(Computed):
    """`pieces` say where the rank's tensor lies in the one that the change is for."""

    def __init__(
        self, base: Part, pieces: Sequence[Piece], change: Change, factors: Mapping[str, Any]
    ) -> None:
        super().__init__(base)
        self._pieces = pieces
        self._update = Update(change, factors.__getitem__, partial(_read, base, pieces))

    def write(self, box: Box, out: Any) -> None:
        for piece in crop(self._pieces, *box):
            self._update.write((piece.offset, piece.extent), out[slices((piece.at, piece.extent))])


def _read(base: Part, pieces: Sequence[Piece], box: Box) -> Any:
    inside = next(part for piece in pieces if (part := split(piece, *box)[0]))
    return box_of(base, (inside.at, inside.extent))
