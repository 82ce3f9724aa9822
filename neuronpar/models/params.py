"""Repeating a table's rows over a config's layers and experts."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from neuronpar.errors import CheckpointError
from neuronpar.models.roles import AnyRole, Role, Split
from neuronpar.models.settings import Settings, Size
from neuronpar.models.table import LayerKind as LayerKind
from neuronpar.models.table import Row, holds
from neuronpar.plan.piece import Shape


class Form(NamedTuple):
    """What a tensor has in common with those of its row and role in other layers."""

    sizes: tuple[Size, ...]  # which give `shape`
    shape: Shape
    cut: Split | None
    sections: Shape  # of the axis that is cut


class Param(NamedTuple):
    """A logical tensor of a table. Matrices are [out, in].

    Its name is the Hugging Face tensor's. Where that tensor holds several logical ones, or holds one
    transposed, a suffix in brackets tells which: `qkv_proj.weight[k]`, `gate_up_proj[3,expert_up]`.
    """

    name: str
    shape: Shape
    role: AnyRole
    layer: int | None
    expert: int | None
    bias: bool
    form: Form

    @property
    def axis(self) -> int | None:
        """The axis that tensor parallelism cuts."""
        return self.form.cut.axis if self.form.cut else None


class Group(NamedTuple):
    """The logical tensors in one Hugging Face tensor: by expert first, then in the row's order of roles."""

    name: str
    row: Row
    params: Sequence[Param]
    turns: int = 1  # how often the roles take turns


class _Line(NamedTuple):
    """A row's weight or its bias."""

    name: str
    row: Row
    bias: bool


def groups(
    rows: Sequence[Row], settings: Settings, kinds: Sequence[LayerKind], experts: int, with_head: bool
) -> Iterator[Group]:
    """The Hugging Face tensors in the table's order. `kinds` has each layer's."""
    lines = list(_lines(rows, settings, with_head))
    yield from _repeated([line for line in lines if _scope(line) == "first"], settings, None, 0)
    by_kind = {kind: _of_kind(rows, settings, kind) for kind in dict.fromkeys(kinds)}
    for layer, kind in enumerate(kinds):
        yield from _repeated(*by_kind[kind], layer, experts)
    yield from _repeated([line for line in lines if _scope(line) == "last"], settings, None, 0)


def of_layer(
    rows: Sequence[Row], settings: Settings, layer: int, kind: LayerKind, experts: int
) -> Iterator[Group]:
    return _repeated(*_of_kind(rows, settings, kind), layer, experts)


def _lines(rows: Sequence[Row], settings: Settings, with_head: bool) -> Iterator[_Line]:
    for row in rows:
        if holds(row.when, settings):
            if with_head or row.role is not Role.HEAD:
                yield _Line(row.name, row, False)
            if holds(row.bias, settings):
                yield _Line(row.bias_name, row, True)


def _of_kind(rows: Sequence[Row], settings: Settings, kind: LayerKind) -> tuple[list[_Line], Settings]:
    scopes = ("layer", "sparse", "expert") if kind.sparse else ("layer", "dense")
    own = [row for row in rows if row.roles[0].scope in scopes and row.kind in (None, kind.name)]
    settings = settings.having(dict(kind.own))
    return list(_lines(own, settings, False)), settings


def _scope(line: _Line) -> str:
    return line.row.roles[0].scope


def _repeated(lines: Sequence[_Line], settings: Settings, layer: int | None, experts: int) -> Iterator[Group]:
    """Neighbouring lines with `{expert}` are repeated together, so that each expert's tensors are adjacent."""
    for one_by_one, run in groupby(lines, lambda line: "{expert}" in line.name):
        patterns = [_pattern(line, settings, layer, experts) for line in run]
        for expert in range(experts) if one_by_one else (None,):
            for name, row, params, turns in patterns:
                if one_by_one:
                    name = name.replace("{expert}", str(expert))
                own = [
                    Param(name + suffix, shape, role, layer, expert if one_by_one else held, bias, form)
                    for suffix, shape, role, _, held, bias, form in params
                ]
                yield Group(name, row, own, turns)


def _pattern(line: _Line, settings: Settings, layer: int | None, experts: int) -> Group:
    """Its name may still have `{expert}`, and those of its params are only their suffixes."""
    forms = [(role, _form(line, role, settings)) for role in line.row.roles]
    stacked = "{expert}" not in line.name and _scope(line) == "expert"
    params = []
    for held in range(experts) if stacked else (None,):
        for role, form in forms:
            suffix = ""
            if stacked:
                suffix = f"[{held},{role.name.lower()}]"
            elif len(forms) > 1 or (line.row.transposed and not line.bias):
                suffix = f"[{role.name.lower()}]"
            params.append(Param(suffix, form.shape, role, layer, held, line.bias, form))
    return Group(line.name.replace("{layer}", str(layer)), line.row, params, _turns(line, forms, settings))


def _turns(line: _Line, forms: Sequence[tuple[AnyRole, Form]], settings: Settings) -> int:
    if isinstance(line.row.interleaved, bool):
        return forms[0][1].shape[0] if line.row.interleaved else 1
    turns = settings.size(line.row.interleaved)
    if any(form.shape[0] % turns for _, form in forms):
        raise CheckpointError(
            f"the parts of {line.name} do not divide by the config's {settings.explain(line.row.interleaved)}"
        )
    return turns


def _form(line: _Line, role: AnyRole, settings: Settings) -> Form:
    sizes, cut = line.row.shape, line.row.cut
    if sizes is None:
        assert isinstance(role, Role)
        sizes, cut = role.shape, role.cut
    if line.bias:  # it has no input axis, so beside a weight that is cut along one it stays whole
        sizes, cut = sizes[:1], cut if cut and cut.axis == 0 else None
    shape = tuple(map(settings.size, sizes))
    if cut is None:
        return Form(tuple(sizes), shape, None, ())
    sections = tuple(map(settings.size, cut.sections)) or (shape[cut.axis],)
    if sum(sections) != shape[cut.axis] or any(size % settings.size(cut.unit) for size in sections):
        raise CheckpointError(
            f"{line.name} has {shape[cut.axis]} on axis {cut.axis}, but its row cuts that into sections of "
            f"{list(sections)} and units of {settings.size(cut.unit)}"
        )
    return Form(tuple(sizes), shape, cut, sections)
