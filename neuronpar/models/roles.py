"""What a parameter does in a decoder. Its role gives its place, its usual shape and how trainers cut it."""

# ruff: noqa: PIE796
from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from neuronpar.models.settings import Size

SCOPES = ("first", "last", "layer", "dense", "sparse", "expert")


class Split(NamedTuple):
    """How tensor parallelism cuts a tensor whose `Row` gives its own shape.

    Fields:
        axis: The axis that is cut into equal blocks. A bias is cut with axis 0, and is otherwise whole.
        unit: A size that no cut may fall inside, such as a head's.
        sections: The sizes of the runs that make up the axis. Each run is cut by itself, and a rank holds its
            blocks of them one after another.
    """

    axis: int
    unit: Size = 1
    sections: tuple[Size, ...] = ()


@dataclass(frozen=True, eq=False)
class Custom:
    """A role that `Role` lacks. The rows that have it give its shape and its cut.

    Fields:
        name: What messages call the role.
        scope: Where it occurs: in every "layer", in "dense" or "sparse" layers, in each "expert", or once,
            "first" or "last".
        names: By layout, the trainer's name for the tensor within its layer, with `{}` for "weight" or
            "bias". A layout that has no name here refuses the model.
        learned: Whether it is trained. A tensor that is not has no optimizer state.
        index: Whether it holds integers.
    """

    name: str
    scope: str = "layer"
    names: Mapping[str, str] = field(default_factory=dict)
    learned: bool = True
    index: bool = False

    def __post_init__(self) -> None:
        if self.scope not in SCOPES:
            raise ValueError(
                f"the scope of {self.name} can be one of {', '.join(SCOPES)}, not {self.scope!r}"
            )


def _heads(count: str, *sizes: str) -> Size:
    """The rows of `count` heads, each as wide as the `sizes` together."""
    return lambda settings: settings.size(count) * sum(map(settings.size, sizes))


_HIDDEN = "hidden_size"
_QUERY = _heads("num_attention_heads", "head_dim")
_KEY = _heads("num_key_value_heads", "head_dim")
_LATENT_QUERY = _heads("num_attention_heads", "qk_nope_head_dim", "qk_rope_head_dim")
_DELTA_KEY = _heads("linear_num_key_heads", "linear_key_head_dim")
_DELTA_VALUE = _heads("linear_num_value_heads", "linear_value_head_dim")
_DELTA_CONV = (_DELTA_KEY, _DELTA_KEY, _DELTA_VALUE)
_MAMBA_INNER = _heads("mamba_num_heads", "mamba_head_dim")
_MAMBA_STATE = _heads("mamba_n_groups", "mamba_d_state")
_MAMBA_CONV = (_MAMBA_INNER, _MAMBA_STATE, _MAMBA_STATE)
_MAMBA_IN = (_MAMBA_INNER, *_MAMBA_CONV, "mamba_num_heads")


def _total(sizes: tuple[Size, ...]) -> Size:
    return lambda settings: sum(map(settings.size, sizes))


class Role(Enum):
    """What a weight does in a decoder, which decides its usual shape and how tensor parallelism cuts it.

    A role's `shape` has a size for each axis, with matrices as [out, in]. `scope` says how often it occurs:
    once before the layers ("first") or after them ("last"), in every "layer", in "dense" or "sparse" layers
    only, or once per "expert" of a sparse layer. `axis` is the one that tensor parallelism cuts, or None
    where every rank holds all of it, and `cut` says how.
    """

    EMBEDDING = "first", ("vocab_size", _HIDDEN), 0
    POSITIONS = "first", ("max_position_embeddings", _HIDDEN), None
    FINAL_NORM = "last", (_HIDDEN,), None
    HEAD = "last", ("vocab_size", _HIDDEN), 0

    ATTENTION_NORM = "layer", (_HIDDEN,), None
    Q = "layer", (_QUERY, _HIDDEN), 0
    K = "layer", (_KEY, _HIDDEN), 0
    V = "layer", (_heads("num_key_value_heads", "v_head_dim"), _HIDDEN), 0
    Q_GATE = "layer", (_QUERY, _HIDDEN), 0  # through a sigmoid, it weighs each head's output
    OUT = "layer", (_HIDDEN, _heads("num_attention_heads", "v_head_dim")), 1
    Q_NORM = "layer", ("head_dim",), None
    K_NORM = "layer", ("head_dim",), None
    SINKS = "layer", ("num_attention_heads",), 0
    POST_ATTENTION_NORM = "layer", (_HIDDEN,), None  # on attention's output, before the residual

    # Multi-head latent attention. LATENT_Q stands in for the three Q_ roles where queries are not compressed.
    LATENT_Q = "layer", (_LATENT_QUERY, _HIDDEN), 0
    Q_DOWN = "layer", ("q_lora_rank", _HIDDEN), None
    Q_DOWN_NORM = "layer", ("q_lora_rank",), None
    Q_UP = "layer", (_LATENT_QUERY, "q_lora_rank"), 0
    KV_DOWN = "layer", (lambda s: s.size("kv_lora_rank") + s.size("qk_rope_head_dim"), _HIDDEN), None
    KV_DOWN_NORM = "layer", ("kv_lora_rank",), None
    KV_UP = "layer", (_heads("num_attention_heads", "qk_nope_head_dim", "v_head_dim"), "kv_lora_rank"), 0

    # The indexer, which chooses the tokens that latent attention looks at.
    INDEX_Q = "layer", (_heads("index_n_heads", "index_head_dim"), "q_lora_rank"), None
    INDEX_K = "layer", ("index_head_dim", _HIDDEN), None
    INDEX_K_NORM = "layer", ("index_head_dim",), None
    INDEX_WEIGHTS = "layer", ("index_n_heads", _HIDDEN), None

    # A gated delta net, in attention's place.
    DELTA_Q = "layer", (_DELTA_KEY, _HIDDEN), Split(0, "linear_key_head_dim")
    DELTA_K = "layer", (_DELTA_KEY, _HIDDEN), Split(0, "linear_key_head_dim")
    DELTA_V = "layer", (_DELTA_VALUE, _HIDDEN), 0
    DELTA_Z = "layer", (_DELTA_VALUE, _HIDDEN), 0
    DELTA_BETA = "layer", ("linear_num_value_heads", _HIDDEN), 0
    DELTA_ALPHA = "layer", ("linear_num_value_heads", _HIDDEN), 0
    DELTA_CONV = "layer", (_total(_DELTA_CONV), 1, "linear_conv_kernel_dim"), Split(0, 1, _DELTA_CONV)
    DELTA_A = "layer", ("linear_num_value_heads",), 0
    DELTA_DT = "layer", ("linear_num_value_heads",), 0
    DELTA_NORM = "layer", ("linear_value_head_dim",), None
    DELTA_OUT = "layer", (_HIDDEN, _DELTA_VALUE), 1

    # Mamba-2, in attention's place or beside it. The input's sections are z, x, B, C and dt.
    MAMBA_IN = "layer", (_total(_MAMBA_IN), _HIDDEN), Split(0, 1, _MAMBA_IN)
    MAMBA_CONV = "layer", (_total(_MAMBA_CONV), 1, "mamba_d_conv"), Split(0, 1, _MAMBA_CONV)
    MAMBA_A = "layer", ("mamba_num_heads",), 0
    MAMBA_D = "layer", ("mamba_num_heads",), 0
    MAMBA_DT = "layer", ("mamba_num_heads",), 0
    MAMBA_NORM = "layer", (_MAMBA_INNER,), 0
    MAMBA_OUT = "layer", (_HIDDEN, _MAMBA_INNER), 1

    MLP_NORM = "layer", (_HIDDEN,), None
    GATE = "dense", ("intermediate_size", _HIDDEN), 0
    UP = "dense", ("intermediate_size", _HIDDEN), 0
    DOWN = "dense", (_HIDDEN, "intermediate_size"), 1
    POST_MLP_NORM = "layer", (_HIDDEN,), None

    ROUTER = "sparse", ("num_experts", _HIDDEN), None
    ROUTER_CORRECTION = "sparse", ("num_experts",), None  # added to the scores to balance the load
    EXPERT_GATE = "expert", ("moe_intermediate_size", _HIDDEN), 0
    EXPERT_UP = "expert", ("moe_intermediate_size", _HIDDEN), 0
    EXPERT_DOWN = "expert", (_HIDDEN, "moe_intermediate_size"), 1
    SHARED_GATE = "sparse", ("shared_expert_intermediate_size", _HIDDEN), 0
    SHARED_UP = "sparse", ("shared_expert_intermediate_size", _HIDDEN), 0
    SHARED_DOWN = "sparse", (_HIDDEN, "shared_expert_intermediate_size"), 1
    SHARED_SCALE = "sparse", (1, _HIDDEN), None  # weighs the shared expert's output

    def __new__(cls, *fields: object) -> Role:
        # Several roles have equal fields, and Enum would make those aliases of one another.
        role = object.__new__(cls)
        role._value_ = len(cls.__members__)
        return role

    def __init__(self, scope: str, shape: tuple[Size, ...], cut: Split | int | None) -> None:
        self.scope = scope
        self.shape = shape
        self.cut = Split(cut) if isinstance(cut, int) else cut
        self.axis = self.cut.axis if self.cut else None

    __hash__ = object.__hash__  # Enum's own is written in Python, and planning hashes a role per tensor


AnyRole = Role | Custom


def is_learned(role: AnyRole) -> bool:
    return role.learned if isinstance(role, Custom) else role is not Role.ROUTER_CORRECTION


# Layouts cut these by heads or by tokens, and not into plain blocks.
BY_HEADS = frozenset(
    (Role.Q, Role.K, Role.V, Role.Q_GATE, Role.OUT, Role.SINKS, Role.LATENT_Q, Role.Q_UP, Role.KV_UP)
)
BY_TOKENS = frozenset((Role.EMBEDDING, Role.HEAD))
