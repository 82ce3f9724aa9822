"""A model: the logical tensors of one family and config."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from neuronpar.errors import CheckpointError
from neuronpar.models.config import ConfigLike, family_of, load_config, with_true_type
from neuronpar.models.roles import Role
from neuronpar.models.settings import Settings
from neuronpar.models.table import Row, holds
from neuronpar.plan.piece import Shape

_Address = tuple[Role, int | None, int | None, bool]  # role, layer, expert, bias
_MOST_REPEATS = 250_000  # ten times what the largest models have
_CAUSAL = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


class Param(NamedTuple):
    """A logical tensor. Matrices are [out, in].

    Its name is the Hugging Face tensor's. Where that tensor holds several logical ones, or holds one
    transposed, a suffix in brackets tells which: `qkv_proj.weight[k]`, `gate_up_proj[3,expert_up]`.
    """

    name: str
    shape: Shape
    role: Role
    layer: int | None
    expert: int | None
    bias: bool

    @property
    def axis(self) -> int | None:
        """The axis that tensor parallelism cuts. A bias has no input axis, so beside one it stays whole."""
        return None if self.bias and self.role.axis == 1 else self.role.axis


class Group(NamedTuple):
    """The logical tensors in one Hugging Face tensor: by expert first, then in the row's order of roles."""

    name: str
    row: Row
    params: Sequence[Param]


class Model:
    """The logical tensors that a config describes, in the table's order.

    A tied model has no HEAD among its `params`; `head` is then the embedding. A model that is not a
    causal language model has neither, unless `with_head` is set.
    """

    def __init__(self, config: Mapping[str, Any], with_head: bool = False) -> None:
        self.config = config = with_true_type(config)
        self.family, text = family_of(config)
        self.multimodal = text is not config
        self.settings = settings = Settings(text, self.family.keys, self.family.defaults)
        self.tied = bool(config.get("tie_word_embeddings", settings["tie_word_embeddings"]))
        self.layers = settings.size("num_hidden_layers")
        self.heads = settings.size("num_attention_heads")
        self.kv_heads = settings.size("num_key_value_heads")
        self.head_dim = settings.size("head_dim")
        self.vocab = settings.size("vocab_size")
        self._check_count(self.layers, "num_hidden_layers")
        try:
            self.sparse_layers = frozenset(i for i in range(self.layers) if self.family.sparse(settings, i))
            architectures = config.get("architectures") or _CAUSAL
            self.causal = with_head or any(name.endswith(_CAUSAL) for name in architectures)
        except (TypeError, AttributeError) as error:
            raise CheckpointError(f"a setting in the config has the wrong type: {error}") from error
        self.experts = settings.size("num_experts") if self.sparse_layers else 0
        self._check_count(self.experts * len(self.sparse_layers), "num_experts")
        self._by_key: dict[_Address, Param] = {}
        self._groups = list(self._make_params())
        self.params = {param.name: param for param in self._by_key.values()}
        self.roles = frozenset(key[0] for key in self._by_key)
        self.embedding = self._by_key[Role.EMBEDDING, None, None, False]
        self.head = self.embedding if self.tied and self.causal else self.find(Role.HEAD)
        self._outside_experts: dict[int | None, list[Param]] = {}
        for param in self.params.values():
            if param.expert is None:
                self._outside_experts.setdefault(param.layer, []).append(param)
        if Role.K in self.roles and self.heads % self.kv_heads:
            values = settings.explain("num_attention_heads num_key_value_heads")
            raise CheckpointError(f"the config has {values}, but the second must divide the first")

    @classmethod
    def from_config(cls, config: ConfigLike) -> Model:
        """From a dict, a transformers config, a config.json, or a folder or Hub id that has one."""
        return cls(load_config(config).values)

    def find(
        self, role: Role, layer: int | None = None, expert: int | None = None, bias: bool = False
    ) -> Param | None:
        return self._by_key.get((role, layer, expert, bias))

    def of_layer(self, layer: int) -> Sequence[Param]:
        """A layer's tensors, less its routed experts."""
        return self._outside_experts.get(layer, ())

    def of_end(self, scope: str) -> list[Param]:
        """The tensors before the layers ("first") or after them ("last")."""
        return [param for param in self._outside_experts[None] if param.role.scope == scope]

    def row(self, role: Role) -> Row:
        return next(row for row in self.family.rows if role in row.roles)

    def groups(self, fused_experts: bool = False) -> Iterator[Group]:
        """The Hugging Face tensors, with the experts as the family saves them or else fused."""
        if not fused_experts:
            yield from self._groups
            return
        replaced = {role for row in self.family.fused_experts for role in row.roles}
        rows = [
            *(row for row in self.family.rows if replaced.isdisjoint(row.roles)),
            *self.family.fused_experts,
        ]
        for name, row, keys in self._instances(rows):
            yield Group(name, row, [self._by_key[key] for key in keys])

    def explain(self, name: str) -> str:
        """The settings that give a logical tensor its shape, for a message."""
        param = self.params[name]
        return self.settings.explain(" ".join(param.role.shape[: len(param.shape)]))

    def _make_params(self) -> Iterator[Group]:
        shapes: dict[Role, Shape] = {}
        for name, row, keys in self._instances(self.family.rows):
            stacked, params = "{expert}" not in row.name, []
            for key in keys:
                role, _, expert, bias = key
                if role not in shapes:
                    shapes[role] = tuple(map(self.settings.size, role.shape))
                suffix = ""
                if stacked and expert is not None:
                    suffix = f"[{expert},{role.name.lower()}]"
                elif len(keys) > 1 or (row.transposed and not bias):
                    suffix = f"[{role.name.lower()}]"
                param = self._by_key[key] = Param(
                    name + suffix, shapes[role][:1] if bias else shapes[role], *key
                )
                params.append(param)
            yield Group(name, row, params)

    def _instances(self, rows: Sequence[Row]) -> Iterator[tuple[str, Row, list[_Address]]]:
        """Repeats the rows that apply over the layers and experts."""
        present = [
            (name, row, row.roles, bias)
            for row in rows
            if holds(row.when, self.settings)
            and (row.role is not Role.HEAD or (self.causal and not self.tied))
            for name, bias in ((row.name, False), (row.bias_name, True))
            if not bias or holds(row.bias, self.settings)
        ]
        places: list[tuple[int | None, tuple[str, ...]]] = [(None, ("first",))]
        for i in range(self.layers):
            places.append(
                (i, ("layer", "sparse", "expert") if i in self.sparse_layers else ("layer", "dense"))
            )
        for layer, scopes in (*places, (None, ("last",))):
            here = (item for item in present if item[2][0].scope in scopes)
            for per_expert, run in groupby(here, lambda item: "{expert}" in item[0]):
                items = [(item[0].replace("{layer}", str(layer)), *item[1:]) for item in run]
                for expert in range(self.experts) if per_expert else (None,):
                    number = str(expert)
                    for name, row, roles, bias in items:
                        stacked = not per_expert and roles[0].scope == "expert"
                        experts = range(self.experts) if stacked else (expert,)
                        keys = [(role, layer, e, bias) for e in experts for role in roles]
                        yield name.replace("{expert}", number), row, keys

    def _check_count(self, count: int, key: str) -> None:
        if count > _MOST_REPEATS:
            raise CheckpointError(
                f"with {self.settings.explain(key)} the model has {count:,} layers or experts in all, and the "
                f"limit is {_MOST_REPEATS:,}"
            )
