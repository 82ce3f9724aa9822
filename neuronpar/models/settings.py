"""Reading a Hugging Face config: one spelling for each setting, and each family's own defaults."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Union

from neuronpar.errors import CheckpointError

# A positive integer: itself, the config key that holds it, or a function of the settings.
Size = Union[int, str, Callable[["Settings"], int]]  # noqa: UP007  (the class does not exist yet)

_SYNONYMS = {"num_experts": ("num_experts", "num_local_experts", "n_routed_experts")}
_DERIVED: dict[str, Callable[[Settings], Any]] = {
    "num_key_value_heads": lambda s: s.size("num_attention_heads"),
    "head_dim": lambda s: s.size("hidden_size") // s.size("num_attention_heads"),
    "v_head_dim": lambda s: s.size("head_dim"),
    "intermediate_size": lambda s: 4 * s.size("hidden_size"),
    "shared_expert_intermediate_size": lambda s: s.size("n_shared_experts") * s.size("moe_intermediate_size"),
}


class Settings:
    """A config's values under the keys that Llama uses.

    `keys` gives the family's spelling where it differs. A key that is absent takes its value from
    `defaults`; one that is then still missing or null is derived from others where transformers does so.
    """

    def __init__(
        self, config: Mapping[str, Any], keys: Mapping[str, str], defaults: Mapping[str, Any]
    ) -> None:
        self._config = config
        self._keys = keys
        self._defaults = defaults

    def __getitem__(self, key: str) -> Any:
        spelling = self.spelling(key)
        default = self._defaults.get(spelling)
        value = self._config.get(spelling, default)
        if callable(default) and value in (None, default):
            value = default(self)
        return _DERIVED[key](self) if value is None and key in _DERIVED else value

    def having(self, values: Mapping[str, Any]) -> Settings:
        own = {self.spelling(key): value for key, value in values.items()}
        return Settings({**self._config, **own}, self._keys, self._defaults) if own else self

    def spelling(self, key: str) -> str:
        """The name under which this config holds `key`."""
        stated = {k: self._config[k] for k in _SYNONYMS.get(key, ()) if self._config.get(k) is not None}
        if len(set(map(repr, stated.values()))) > 1:
            both = " and ".join(f"{name}={value!r}" for name, value in stated.items())
            raise CheckpointError(f"the config has {both}, which name one setting; keep the right one")
        return next(iter(stated), self._keys.get(key, key))

    def size(self, size: Size) -> int:
        value = self[size] if isinstance(size, str) else size(self) if callable(size) else size
        if type(value) is not int or value < 1:
            what = self.spelling(size) if isinstance(size, str) else f"size from {self.explain(size)}"
            raise CheckpointError(f"the config's {what} must be a positive integer, not {value!r}")
        return value

    def explain(self, *sizes: Size) -> str:
        """The keys that the sizes come from, with their values, for a message."""
        watched = _Watched(self)
        for size in sizes:
            if isinstance(size, str):
                watched.keys.append(size)
            elif callable(size):
                size(watched)
        return ", ".join(f"{self.spelling(key)}={self[key]}" for key in dict.fromkeys(watched.keys))

    def rope(self) -> dict[str, Any]:
        """The rotary settings in the form of transformers 5, from either version's spelling."""
        stated = self["rope_parameters"] or self["rope_scaling"] or {}
        if not isinstance(stated, Mapping):
            raise CheckpointError(f"the config's rotary settings must be an object, not {stated!r}")
        older = {key: self[key] for key in ("rope_theta", "partial_rotary_factor") if self[key] is not None}
        return {"rope_type": stated.get("type", "default"), **older, **stated}


class _Watched(Settings):
    """Settings that note which keys are read."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings._config, settings._keys, settings._defaults)
        self._settings = settings
        self.keys: list[str] = []

    def __getitem__(self, key: str) -> Any:
        self.keys.append(key)
        return self._settings[key]


def older_rope_spelling(config: Mapping[str, Any]) -> dict[str, Any]:
    """The keys to add so that transformers 4, which ignores `rope_parameters`, reads the same settings."""
    rope = dict(config.get("rope_parameters") or {})
    local = {}
    if isinstance(rope.get("full_attention"), Mapping):  # Gemma 3 has a set for each kind of layer
        local = {"rope_local_base_freq": (rope.get("sliding_attention") or {}).get("rope_theta")}
        rope = dict(rope["full_attention"])
    if "rope_theta" not in rope:
        return {}
    older = {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    if rope.get("rope_type", "default") != "default":
        older["rope_scaling"] = rope
    return {key: value for key, value in (older | local).items() if config.get(key) is None and value}
