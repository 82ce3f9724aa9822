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
    """One Hugging Face weight in the table of a `Family`.

    Fields:
        name: The weight's name, with `{layer}` and `{expert}` where it repeats. An expert's role with no
            `{expert}` in the name means that the experts are stacked on a leading axis.
        role: A `Role` or a `Custom`, or several that the tensor holds one after another.
        bias, when: Whether a bias goes with the weight, and whether the weight exists. Each is a bool, a
            config key, or a function of the config.
        transposed: Whether the matrix is stored as [in, out].
        interleaved: Whether the rows of several roles alternate. If it is a size, such as
            "num_attention_heads", the roles take that many turns, each with an equal part of its rows.
        kind: If given, only the layers of this kind have the weight.
        shape: A shape in place of the role's, in which each size is a number, a config key or a function of
            the config. Roles that are cut by heads or tokens cannot have one.
        cut: With `shape`, a `Split` that says how tensor parallelism cuts the tensor. Without one, every rank
            holds all of it.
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
        """The row's roles as a tuple, even if it has only one."""
        return self.role if isinstance(self.role, tuple) else (self.role,)

    @property
    def bias_name(self) -> str:
        """The name of the bias that goes with the weight."""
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
    """An architecture: the table of its weights, and what else a layout must know about it.

    Fields:
        model_type: The `model_type` in its config.
        architecture: The name of its class for causal language modelling.
        rows: A `Row` for each weight.
        defaults: The config class's defaults, for keys that a config.json leaves out. One that the class
            derives from other keys is a function of the config.
        keys: For a config key as Llama spells it, this family's spelling. Experts use `num_experts` and
            `moe_intermediate_size`.
        sparse: A function of the config and a layer's number that says whether the layer has experts.
        fused_experts: The rows that replace those of the same roles in the form that transformers 5 holds in
            memory, where it fuses the experts or renames a tensor. If one is a row of the same name
            transposed, the stored shapes tell the forms apart.
        derived: The endings of the names of stored buffers that the model recomputes. They are left out.
        traits: What the forward pass does that neither the roles nor the config show, so that a layout can
            set its trainer's flags or refuse: "layer_norm", "unit_offset_norm", "scaled_embedding",
            "sigmoid_router", "softmax_after_top_k", "router_scales_input", "clamped_swiglu",
            "interleaved_rope", "no_positions", "normalized_router", "unnormalized_router", "gelu_is_tanh",
            "qk_norm_after_rope".
        kind: A function of the config and a layer's number that names the layer's kind, in a model whose
            layers differ by more than their experts.
        harmless: Config keys of its own that leave the forward pass alone, or only repeat what other keys or
            the tensors say. Writing for Megatron warns of any other key that is set and that no flag
            expresses.
        order: The order of the class's parameters, for an optimizer whose state has numbers in place of
            names. It is `()` if the rows are in that order, or else lists the roles that trade places, as the
            class has them. With None the order is not known, and such state is refused.
        fused_order: The same for the form of `fused_experts`, if that differs.
        prediction: Where a checkpoint's multi-token prediction layers are, their kinds, and the names of each
            step's norms and projection. Its type, `neuronpar.models.table.Prediction`, is not public.
        per_layer: A function of the config and a layer's number that gives the settings in which the layer
            differs, for its rows' shapes and conditions.
        other_endings, parts: For the end of a row's name, what some checkpoints have in its place. With
            `{part}` in that, they store the tensor in `parts` runs of rows.
        released_as: The prefixes and endings of the released checkpoints' names, if those are not the
            table's. A checkpoint that has no names of its own is written in them. Its type, `Spelling`, is
            not public.
        unused: The endings of tensors that releases store in layers that have no row for them, and that
            transformers passes over.
        needs: In words, what the forward pass does that no trait names, for the warning of what a trainer's
            flags leave out.
        precise: The endings of tensors that the model computes with in float32 whatever its type. A cast
            spares them.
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
