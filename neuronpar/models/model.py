"""A model: logical tensors, and what is known about them."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, Literal

from neuronpar.errors import CheckpointError, LayoutError, NoConfig, NoTable, plain
from neuronpar.models import params, quantization
from neuronpar.models.companions import STATES, Companion
from neuronpar.models.config import ADAPTER_CONFIG, CONFIG, ConfigLike, family_of, load_config, with_true_type
from neuronpar.models.families import families
from neuronpar.models.params import Group, LayerKind, Param
from neuronpar.models.roles import AnyRole, Role
from neuronpar.models.settings import Settings
from neuronpar.models.table import NO_TABLE, Row, Spelling
from neuronpar.plan.piece import Shape

_MOST_REPEATS = 250_000  # ten times what the largest models have
_CAUSAL = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
WRAPPER = "language_model."
Library = Literal["transformers", "diffusers", "peft"]


class Model:
    """Its logical tensors are the `params` of its table, their `companions`, and whole `extras` known by name.

    An adapter, or a model of an unknown type or with no config, has no table and only extras. A tied model has
    no HEAD weight among its `params`; `head` is then the embedding. A model that is not a causal language model
    has neither, unless `with_head` is set. A Model does not change: `having` gives another.
    """

    extras: Mapping[str, Shape] = {}
    companions: Mapping[str, tuple[Companion, ...]] = {}  # by weight
    states: Mapping[str, Collection[str]] = {}  # by kind of optimizer state, the weights that have it
    base: ConfigLike | None = None  # the config of an adapter's base model, if that was given
    metadata: Mapping[str, str] = {}  # what the headers of its safetensors files say of it

    def __init__(self, config: Mapping[str, Any], with_head: bool = False, table: bool = True) -> None:
        self.config = config = with_true_type(config)
        self.family, text = family_of(config) if table else (NO_TABLE, config)
        self.has_table = self.family is not NO_TABLE
        self.multimodal = text is not config or (self.has_table and bool(config.get("vision_config")))
        self.settings = settings = Settings(text, self.family.keys, self.family.defaults)
        self.tied = self.has_table and bool(
            config.get("tie_word_embeddings", settings["tie_word_embeddings"])
        )
        self.layers = settings.size("num_hidden_layers") if self.has_table else 0
        self._check_count(self.layers, "num_hidden_layers")
        try:
            self.kinds = [self._kind(layer) for layer in range(self.layers)]
            architectures = config.get("architectures") or _CAUSAL
            self.causal = self.has_table and (with_head or any(n.endswith(_CAUSAL) for n in architectures))
        except (TypeError, AttributeError) as error:
            raise CheckpointError(f"a setting in the config has the wrong type: {error}") from error
        self.sparse_layers = frozenset(layer for layer, kind in enumerate(self.kinds) if kind.sparse)
        self.experts = settings.size("num_experts") if self.sparse_layers else 0
        self._check_count(self.experts * len(self.sparse_layers), "num_experts")
        self._groups = self._expand(self.family.rows)
        self._index(param for group in self._groups for param in group.params)
        self.tied_head = self.tied and self.causal
        self.head = self.embedding if self.tied_head else self.find(Role.HEAD)
        self.spelling = self.usual_spelling
        # The library that loads it, which decides what its files are called.
        self.library: Library = "diffusers" if "_diffusers_version" in config else "transformers"
        if Role.K in self.roles and self.heads % self.kv_heads:
            values = settings.explain("num_attention_heads", "num_key_value_heads")
            raise CheckpointError(f"the config has {values}, but the second must divide the first")

    @classmethod
    def from_config(cls, config: ConfigLike) -> Model:
        """From a dict, a transformers config, a config.json, or a folder or Hub id that has one."""
        return cls(load_config(config).values)

    def having(self, **attributes: Any) -> Model:
        """With other extras, companions, spelling, library or base, or a config that gives the same tensors."""
        other = copy.copy(self)
        vars(other).pop("shapes", None)
        vars(other).update(attributes)
        return other

    def rebuilt(self, config: Mapping[str, Any], with_head: bool = False) -> Model:
        """With the table's tensors for another config, and all else as it is."""
        names = ("extras", "companions", "states", "spelling", "library", "base", "metadata")
        kept = {name: getattr(self, name) for name in names}
        return Model(config, with_head or self.causal, self.has_table).having(**kept)

    def accompanied(self, companion: Companion, weights: Iterable[str]) -> Model:
        added = {name: (*self.companions.get(name, ()), companion) for name in weights}
        return self.having(companions={**self.companions, **added})

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        """Of every logical tensor."""
        shapes = {name: param.shape for name, param in self.params.items()}
        for name, shape in {**shapes, **self.extras}.items() if self.companions else ():
            shapes.update((name + one.suffix, one.shape(shape)) for one in self.companions.get(name, ()))
        shapes |= self.extras
        for kind, names in self.states.items():
            shapes |= {name + STATES[kind].suffix: shapes[name] for name in names if name in shapes}
        return shapes

    @property
    def model_type(self) -> str:
        stated = (self.config.get(key) for key in ("model_type", "_class_name", "peft_type"))
        name = str(self.family.model_type or next(filter(None, stated), "unknown"))
        return name.lower() if self.is_adapter else name

    @property
    def is_adapter(self) -> bool:
        return self.library == "peft"

    @property
    def config_name(self) -> str:
        return ADAPTER_CONFIG if self.is_adapter else CONFIG

    def require_table(self, layout: str, root: str = "the checkpoint") -> None:
        if self.has_table:
            return
        if self.is_adapter:
            raise LayoutError(f"{layout} cannot hold an adapter; fold it into its base with --merge-adapter")
        # Other methods are refused by `scales_of`.
        if family_of(self.config)[0] is not NO_TABLE and quantization.scales_of(self.config):
            raise quantization.Packed("fp8")
        if not self.config:
            raise NoConfig(
                f"{root} has no config.json, and {layout} needs to know the model. Give its config with --config "
                "(config= in Python): the file, or a folder or Hub id that has it"
            )
        raise NoTable(
            f"{layout} cuts tensors by their roles, and the model_type {plain(repr(self.model_type))} has no table "
            f"that gives them. Supported: {', '.join(sorted(families()))}. To add a table, pass a Family to "
            "neuronpar.register_family, as docs/models.md shows"
        )

    @cached_property
    def heads(self) -> int:
        return self.settings.size("num_attention_heads")

    @cached_property
    def kv_heads(self) -> int:
        return self.settings.size("num_key_value_heads")

    @cached_property
    def head_dim(self) -> int:
        return self.settings.size("head_dim")

    @property
    def vocab(self) -> int:
        return self.embedding.shape[0]

    @cached_property
    def embedding(self) -> Param:
        return self._found[Role.EMBEDDING, None, None, False]

    @property
    def body(self) -> str:
        """The first part of the table's names."""
        return self.embedding.name.partition(".")[0] + "." if self.has_table else ""

    @property
    def usual_spelling(self) -> Spelling:
        """As transformers saves the model."""
        alone = self.family.released_as or Spelling(self.body, "")
        return alone._replace(body=WRAPPER + self.body, head=WRAPPER) if self.multimodal else alone

    def find(
        self, role: AnyRole, layer: int | None = None, expert: int | None = None, bias: bool = False
    ) -> Param | None:
        return self._found.get((role, layer, expert, bias))

    def alike(self, samples: Iterable[Param], layer: int | None, expert: int | None = None) -> list[Param]:
        """The tensors that do the same in another layer of that kind, or another expert."""
        return [self._found[param.role, layer, expert, param.bias] for param in samples]

    def row(self, role: AnyRole) -> Row:
        return next(row for row in self.family.rows if role in row.roles)

    def rows(self, fused: bool) -> Sequence[Row]:
        instead = self.family.fused_experts if fused else ()
        replaced = {role for row in instead for role in row.roles}
        return [*(row for row in self.family.rows if replaced.isdisjoint(row.roles)), *instead]

    def of_layers(self, kinds: Sequence[LayerKind], experts: int, groups: Sequence[Group]) -> Model:
        """One that has nothing but these tensors, of layers that are built like its own."""
        other = self.having(kinds=kinds, layers=len(kinds), experts=experts, extras={}, _groups=groups)
        other._index(param for group in groups for param in group.params)
        other.roles |= self.roles
        return other

    def settings_in(self, layer: int | None) -> Settings:
        return self.settings if layer is None else self.settings.having(dict(self.kinds[layer].own))

    def groups(self) -> Sequence[Group]:
        """The Hugging Face tensors, with the experts as the spelling has them."""
        if not self.spelling.fused_experts:
            return self._groups
        found = self._expand(self.rows(fused=True))
        return [
            group._replace(params=[self._found[p.role, p.layer, p.expert, p.bias] for p in group.params])
            for group in found
        ]

    def explain(self, name: str) -> str:
        """The settings that give a logical tensor its shape, for a message."""
        param = self.params.get(name)
        return self.settings_in(param.layer).explain(*param.form.sizes) if param else "as a whole"

    def _kind(self, layer: int) -> LayerKind:
        name = self.family.kind and self.family.kind(self.settings, layer)
        own = self.family.per_layer(self.settings, layer).items()
        differing = tuple((key, value) for key, value in own if value != self.settings[key])
        return LayerKind(bool(self.family.sparse(self.settings, layer)), name, differing)

    def _expand(self, rows: Sequence[Row]) -> list[Group]:
        if not self.causal:
            rows = [row for row in rows if row.role is not Role.HEAD]
        return list(params.groups(rows, self.settings, self.kinds, self.experts, with_head=not self.tied))

    def _index(self, every: Iterable[Param]) -> None:
        self._found = {(param.role, param.layer, param.expert, param.bias): param for param in every}
        self.params = {param.name: param for param in self._found.values()}
        if len(self.params) < len(self._found) or len({g.name for g in self._groups}) < len(self._groups):
            ((name, _),) = Counter(group.name for group in self._groups).most_common(1)
            raise LayoutError(f"several rows of {self.model_type} are named {name}")
        # One of each sort: before the layers, after them, and in the first layer of each kind with one expert.
        self.samples: dict[str | LayerKind, list[Param]] = {"first": [], "last": []}
        firsts = {self.kinds.index(kind): kind for kind in dict.fromkeys(self.kinds)}
        self.samples.update((kind, []) for kind in firsts.values())
        for param in self.params.values():
            if param.layer is None:
                self.samples[param.role.scope].append(param)
            elif param.layer in firsts and not param.expert:
                self.samples[firsts[param.layer]].append(param)
        self.roles = frozenset(param.role for sample in self.samples.values() for param in sample)

    def _check_count(self, count: int, key: str) -> None:
        if count > _MOST_REPEATS:
            raise CheckpointError(
                f"with {self.settings.explain(key)} the model has {count:,} layers or experts in all, and the "
                f"limit is {_MOST_REPEATS:,}"
            )
