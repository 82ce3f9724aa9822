"""The keys, values and key norm of layers that take theirs from elsewhere. Megatron has them, and never uses them.

They hold the source's own unused tensors if it has any, or else a copy of the layer's keys, or else zeros.
"""

from __future__ import annotations

from neuronpar.models import AnyRole, Model, Role
from neuronpar.plan import Piece, Shape, Tensor, whole
from neuronpar.plan.compose import put

ROLES = {role.name: role for role in (Role.K, Role.V, Role.K_NORM)}


def lacking(model: Model, layer: int | None) -> list[Role]:
    if not model.family.unused or not model.find(Role.Q, layer):
        return []
    return [role for role in ROLES.values() if not model.find(role, layer)]


def tensor(model: Model, role: Role, layer: int | None, name: str | None = None) -> Tensor:
    """It is known by its role's name, until `located` finds what it holds."""
    return whole(role.name, tuple(map(model.settings_in(layer).size, role.shape)), name)


def located(model: Model, piece: Piece, role: AnyRole, layer: int | None, copying: bool) -> Piece:
    """Training leaves a copy behind, so it is written and not read."""
    assert isinstance(role, Role)
    name = _name(model, role, layer)
    if model.extras.get(name) == tensor(model, role, layer).shape:
        return piece._replace(name=name)
    if copying and role is Role.V and (keys := model.find(Role.K, layer)):
        return piece._replace(name=keys.name)
    beside = model.find(Role.Q_NORM if role is Role.K_NORM else Role.Q, layer)
    assert beside  # what lies past its end is padding
    return piece._replace(name=beside.name, offset=put(piece.offset, 0, piece.offset[0] + beside.shape[0]))


def among_extras(model: Model) -> list[str]:
    return [name for name, shape in _every(model, True).items() if model.extras.get(name) == shape]


def stored(model: Model, recorded: object) -> dict[str, Shape]:
    """The extras that are read: those `recorded` with our own output, or else those that releases have."""
    if not isinstance(recorded, list):
        return _every(model, False)
    return {name: shape for name, shape in _every(model, True).items() if name in recorded}


def _every(model: Model, with_copies: bool) -> dict[str, Shape]:
    return {
        _name(model, role, layer): tensor(model, role, layer).shape
        for layer in range(model.layers)
        for role in lacking(model, layer)
        if with_copies or not model.find(Role.K, layer)
    }


def _name(model: Model, role: Role, layer: int | None) -> str:
    return model.spelling.body + model.row(role).name.removeprefix(model.body).format(layer=layer)
