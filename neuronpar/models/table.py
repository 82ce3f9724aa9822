"""The form in which an architecture is written down."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any, NamedTuple

from neuronpar.models.roles import BY_HEADS, BY_TOKENS, AnyRole, Custom, Role, Split
from neuronpar.models.settings import Settings, Size

Condition = bool | str | Callable[[Settings], Any]
SPAN = "attention_span"  # a layer's own setting, where its attention is one of several that differ in shape
_TOGETHER = (
    (Role.Q, Role.K, Role.V),
    (Role.UP, Role.DOWN),
    (Role.ROUTER, Role.EXPERT_UP, Role.EXPERT_DOWN),
    (Role.SHARED_UP, Role.SHARED_DOWN),
)


class Row(NamedTuple):
    """One Hugging Face weight, with `{layer}` and `{expert}` in its name where it repeats.

    Several roles mean that the tensor holds them one after another, or alternating row by row if `interleaved`.
    If that is a size, such as "num_attention_heads", they take that many turns, each with an equal part of its
    rows. An expert's role with no `{expert}` in the name means that the experts are stacked on a leading axis.
    `transposed` matrices are stored as [in, out]. `bias` says whether a bias goes with the weight, and
    `when` whether the weight exists; each is a bool, a config key, or a function of the settings.

    With a `kind`, only the layers of that kind have the weight. A row may have a `shape` in place of its role's:
    for each axis a number, a config key or a function of the settings. Then `cut` says how tensor parallelism
    cuts it, and without one every rank holds all of it.
    """

    name: str
    role: AnyRole | tuple[AnyRole, ...]
    bias: Condition = False
    when: Condition = True
    transposed: bool = False
    interleaved: bool | Size = False
    kind: str | None = None
    shape: tuple[Size, ...] | None = None
    cut: Split | None = None

    @property
    def roles(self) -> tuple[AnyRole, ...]:
        return self.role if isinstance(self.role, tuple) else (self.role,)

    @property
    def bias_name(self) -> str:
        return self.name.removesuffix("weight") + ("bias" if self.name.endswith("weight") else "_bias")


class LayerKind(NamedTuple):
    """Layers of one kind have the same tensors."""

    sparse: bool
    name: str | None = None
    own: tuple[tuple[str, Any], ...] = ()  # the settings in which they differ from the model


class Prediction(NamedTuple):
    """How a family stores multi-token prediction. Each step of it has four tensors of its own, and some layers.

    `layer` stands in for the start of the names of the table's layers. They are numbered from 0, or with `follows`
    after the model's last. `kinds` gives those of one step, whose numbers are `{first}` and `{last}` in the other
    names. `copies` are the step's names for the embedding and the head, which it shares with the model.
    `other_endings` are for the names of its layers' tensors. `others` are further tensors of a step, each with a shape
    and a Custom role, which may take the place of the `projection`.
    """

    layer: str
    kinds: Callable[[Settings], Sequence[LayerKind]]
    embedding_norm: str
    hidden_norm: str
    projection: str | None
    final_norm: str
    follows: bool = False
    copies: tuple[str, ...] = ()
    other_endings: Mapping[str, str] = {}
    others: Sequence[Row] = ()


class Spelling(NamedTuple):
    """The ways in which Hugging Face checkpoints of one table differ in naming."""

    body: str  # stands in for the first part of the table's names, "model." in most families
    head: str  # goes in front of the head's name
    fused_experts: bool = False
    endings: tuple[str, ...] = ()  # those that give way to the family's `other_endings`


@dataclass(frozen=True)
class Family:
    """An architecture.

    `defaults` are the config class's, for keys that a config.json may leave out; one that the class derives from
    other keys is a function of the settings. `keys` maps Llama's spelling of a config key to this family's.
    `sparse` tells which layers have experts. `fused_experts` are the rows that replace those of the same roles in
    the form that transformers 5 holds in memory. `derived` lists the endings of stored buffers that the model
    recomputes. `traits` names what the forward pass does that neither the roles nor the config show, so that a
    layout can set its trainer's flags or refuse: "layer_norm", "unit_offset_norm", "scaled_embedding",
    "sigmoid_router", "softmax_after_top_k", "router_scales_input", "clamped_swiglu", "interleaved_rope",
    "no_positions", "normalized_router", "unnormalized_router", "gelu_is_tanh", "qk_norm_after_rope". `kind`
    names a layer's kind, in a model whose layers differ by more than their experts.
    `harmless` lists the config keys of its own that a trainer need not be told of: they leave the forward pass
    alone, or only repeat what other keys or the tensors say. A layout warns of a key that is set and that it knows
    nothing about.

    An optimizer's state may have numbers for names, which follow the order of the class's parameters. `order` is
    empty if the rows are in that order, or lists the roles that trade places, as the class has them. With None it
    is not known. `fused_order` is for the form of `fused_experts`, if that differs.

    `prediction` describes the multi-token prediction layers that a checkpoint may have beside the model.

    `per_layer` gives the settings in which a layer differs from the config, for its rows' shapes and conditions.
    `other_endings` has, for the end of a row's name, what some checkpoints have in its place. With `{part}` in that,
    they store the tensor in as many runs of rows as the config key `parts` says. `released_as` is the spelling of a
    checkpoint that has no other, if that is not the table's. `unused` lists the endings of tensors that releases
    store in layers that have no row for them, and that transformers passes over. `needs` says in words what else
    the forward pass does that no trait names, for the warning of what a trainer's flags leave out. `precise` lists
    the endings of tensors that the model computes with in float32 whatever its type, and that a cast spares.
    """

    model_type: str
    architecture: str
    rows: Sequence[Row]
    defaults: Mapping[str, Any] = field(default_factory=dict)
    keys: Mapping[str, str] = field(default_factory=dict)
    sparse: Callable[[Settings, int], bool] = lambda settings, layer: False
    fused_experts: Sequence[Row] = ()
    derived: tuple[str, ...] = ("rotary_emb.inv_freq",)
    traits: frozenset[str] = frozenset()
    kind: Callable[[Settings, int], str] | None = None
    harmless: tuple[str, ...] = ()
    order: tuple[AnyRole, ...] | None = None
    fused_order: tuple[AnyRole, ...] | None = None
    prediction: Prediction | None = None
    per_layer: Callable[[Settings, int], Mapping[str, Any]] = lambda settings, layer: {}
    other_endings: Mapping[str, str] = field(default_factory=dict)
    parts: Size = 1
    released_as: Spelling | None = None
    unused: tuple[str, ...] = ()
    needs: tuple[str, ...] = ()
    precise: tuple[str, ...] = ()

    @property
    def turned(self) -> list[Row]:
        """The `fused_experts` that have the name of a row, and its matrices the other way round."""
        usual = {row.name: row.transposed for row in self.rows}
        return [row for row in self.fused_experts if usual.get(row.name, row.transposed) != row.transposed]

    def __post_init__(self) -> None:
        for row in (*self.rows, *self.fused_experts):
            _check_place(row)
            _check_shape(row)
            if row.kind and not self.kind:
                raise ValueError(
                    f"{row.name}: a row with a kind needs the family's `kind` to name each layer's"
                )
        for one, other in combinations(self.rows, 2):
            if one.kind and other.kind and one.kind != other.kind:
                continue
            if twice := sorted(role.name for role in one.roles if role in other.roles):
                raise ValueError(f"{self.model_type}: more than one row has the role {', '.join(twice)}")
        roles = [role for row in self.rows for role in row.roles]
        if Role.EMBEDDING not in roles or Role.HEAD not in roles:
            raise ValueError(f"{self.model_type}: a family needs rows for Role.EMBEDDING and Role.HEAD")
        for together in _TOGETHER:
            if 0 < len(absent := [role.name for role in together if role not in roles]) < len(together):
                raise ValueError(f"{self.model_type}: the table lacks a row for {', '.join(absent)}")


class _NoRows(Family):
    def __post_init__(self) -> None:
        """It lacks what every table has."""


NO_TABLE = _NoRows("", "", rows=(), derived=())


def _check_place(row: Row) -> None:
    if not all(isinstance(role, (Role, Custom)) for role in row.roles):
        raise TypeError(
            f"{row.name}: a role is a member of Role, such as Role.DOWN, or a Custom, not {row.role!r}"
        )
    scopes = {role.scope for role in row.roles}
    if len(scopes) != 1 or len(set(row.roles)) < len(row.roles):
        raise ValueError(f"{row.name}: the roles of one row must differ, and all occur in the same place")
    if ("{layer}" in row.name) == (scopes <= {"first", "last"}):
        raise ValueError(f"{row.name}: a name has {{layer}} exactly when its role belongs to a layer")
    if "{expert}" in row.name and scopes != {"expert"}:
        raise ValueError(f"{row.name}: only an expert's role can have {{expert}} in its name")


def _check_shape(row: Row) -> None:
    if row.shape is None:
        if row.cut or any(isinstance(role, Custom) for role in row.roles):
            raise ValueError(f"{row.name}: a row with a cut or a Custom role needs a shape")
    elif row.role in BY_HEADS | BY_TOKENS or (
        row.roles[1:] and any(isinstance(one, Role) for one in row.roles)
    ):
        raise ValueError(
            f"{row.name}: a row with a shape has one role, and not one that is cut by heads or tokens; use a Custom"
        )
    elif row.cut and row.cut.axis not in range(len(row.shape)):
        raise ValueError(f"{row.name}: the cut's axis can be 0 to {len(row.shape) - 1}, not {row.cut.axis}")


def holds(condition: Condition, settings: Settings) -> bool:
    if isinstance(condition, str):
        return bool(settings[condition])
    return bool(condition(settings)) if callable(condition) else condition
