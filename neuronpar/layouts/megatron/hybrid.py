"""The patterns by which Megatron's hybrid model is told its layers, with a letter for each."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from neuronpar.models import AnyRole, Model, Role
from neuronpar.models.table import LayerKind

# Of attention whose roles are all the family's own, by the layer's kind.
_COMPRESSED = {
    "sliding_attention": "W",
    "compressed_sparse_attention": "C",
    "heavily_compressed_attention": "H",
}


def letters(model: Model, kinds: Iterable[LayerKind]) -> str:
    """Of layers of the model's table. One that has both a mixer and an MLP gives two."""
    kinds = list(kinds)
    known = {kind: _letters(kind, _roles(model, kind)) for kind in set(kinds)}
    return "".join(known[kind] for kind in kinds)


def _roles(model: Model, kind: LayerKind) -> set[AnyRole]:
    return {role for row in model.family.rows if row.kind in (None, kind.name) for role in row.roles}


def _letters(kind: LayerKind, roles: Collection[AnyRole]) -> str:
    mixers = {Role.MAMBA_IN: "M", Role.DELTA_Q: "G", Role.KV_UP: "D", Role.Q: "*"}
    mixer = next(
        (letter for role, letter in mixers.items() if role in roles), _COMPRESSED.get(kind.name or "", "")
    )
    return mixer + ("E" if kind.sparse else "-" if Role.UP in roles else "")
