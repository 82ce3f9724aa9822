"""The named tensors of a module or a dict, with the names that wrappers add taken out."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from fnmatch import translate
from typing import Any, NamedTuple

from neuronpar.errors import LayoutError, plain, warn
from neuronpar.layouts import wrappers
from neuronpar.live import trainers
from neuronpar.models import Model
from neuronpar.models.config import ConfigLike

# A torch module, a mapping from names to tensors, or a list of either for Megatron's virtual stages.
State = Any

# DistributedDataParallel and Float16Module wrap a whole model; the others may wrap any module.
_WRAPPERS = re.compile(rf"^(module\.)+|{wrappers.ANYWHERE}")


class Home(NamedTuple):
    """Where a tensor is kept, so that it can be replaced."""

    holder: Any
    key: str
    is_buffer: bool = False

    @property
    def tensor(self) -> Any:
        return self.holder[self.key]


def is_module(value: object) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].nn.Module)


def modules(state: State) -> Iterator[Any]:
    """Every module within `state`, outermost first."""
    for chunk in state if isinstance(state, (list, tuple)) else [state]:
        if is_module(chunk):
            yield from chunk.modules()


def own_config(state: State) -> Any:
    """The config that a transformers or diffusers model carries, or None."""
    for module in modules(state):
        if hasattr(getattr(module, "config", None), "model_type"):
            return module.config
        if hasattr(type(module), "register_to_config"):
            return json.loads(module.to_json_string())
    return None


def transformers_model(state: State) -> Any:
    """`state` less its wrappers if that is a transformers model, or else None."""
    while is_module(state) and not hasattr(type(state), "base_model_prefix"):
        state = next(
            (inner for name, inner in state.named_children() if _WRAPPERS.fullmatch(name + ".")), None
        )
    return state if is_module(state) else None


def trn_config(state: State) -> Any:
    """The settings that an optimum-neuron model carries, or None."""
    return next((module.trn_config for module in modules(state) if hasattr(module, "trn_config")), None)


def own_position(state: State, layout: Any, rank: Any) -> tuple[Any, Any]:
    """The layout and rank that the caller gave, or with neither those of the model's `trn_config`."""
    settings = trn_config(state)
    if layout is None and rank is None and hasattr(settings, "layout"):
        return settings.layout, settings.rank
    return layout, rank


def model_of(config: ConfigLike | None, *states: State) -> Model:
    """The model that `config` describes, or else the config of a transformers model among `states`."""
    known = [given for given in (config, *map(own_config, states)) if given is not None]
    return Model.from_config(known[0] if known else {})


def meaning(model: Model) -> dict[str, object]:
    """What decides the meaning of a model's weights, though their shapes may not show it."""
    return {"model_type": model.model_type, "num_attention_heads": model.settings["num_attention_heads"]}


def require_same_meaning(ours: Mapping[str, object], theirs: Mapping[str, object]) -> None:
    """Another family alone is only a warning, since a model may be loaded as its relative on purpose."""
    differing = {key: f"{key} {ours[key]} against {theirs[key]}" for key in ours if ours[key] != theirs[key]}
    message = f"the two configs describe different models: {', '.join(differing.values())}"
    if differing.keys() - {"model_type"}:
        raise LayoutError(f"{message}. The same tensors would compute something else")
    if differing:
        warn([f"{message}. The same tensors may compute something else"])


def matcher(patterns: Collection[str]) -> Callable[[str], bool]:
    """Tells whether a name matches any of the glob patterns."""
    either = re.compile("|".join(map(translate, [patterns] if isinstance(patterns, str) else patterns)))
    return lambda name: bool(either.fullmatch(name) and either.pattern)


def places(state: State, ignored: Callable[[str], bool]) -> dict[str, Home]:
    """Parameters and persistent buffers."""
    chunks = state if isinstance(state, (list, tuple)) else [state]
    found: dict[str, Home] = {}
    for index, chunk in enumerate(chunks):
        for name, place in _walk(chunk):
            while (bare := _WRAPPERS.sub("", name)) != name:
                name = bare
            if len(chunks) > 1:
                name = f"model{index}.{name}"
            if not ignored(name) and found.setdefault(name, place).tensor is not place.tensor:
                raise LayoutError(f"two tensors are both {plain(name)}, but for the names that wrappers add")
    return found


def _walk(state: State) -> Iterator[tuple[str, Home]]:
    if isinstance(state, Mapping):
        for key, value in state.items():
            if value is None or "_extra_state" in key:  # Transformer Engine's FP8 bookkeeping
                continue
            if isinstance(value, Mapping):
                yield from ((f"{key}.{name}", place) for name, place in _walk(value))
            else:
                yield key, Home(state, key)
        return
    if not is_module(state):
        raise TypeError(f"expected a torch module or a dict of tensors, not {type(state).__name__}")
    if (stage := trainers.stage_tensors(state)) is not None:
        yield from _walk(stage)
        return
    own = trainers.stage_names(state)
    # Not state_dict(): its hooks may return copies, and what is written to those is lost.
    for path, module in state.named_modules(remove_duplicate=False):
        if hasattr(module, "unshard"):  # FSDP2 may be showing gathered copies of its parameters
            module.reshard()
        prefix = path + "." if path else ""
        for holder in (module._parameters, module._buffers):
            for key, tensor in holder.items():
                persistent = tensor is not None and key not in module._non_persistent_buffers_set
                if persistent and (own is None or prefix + key in own):
                    yield prefix + key, Home(holder, key, holder is module._buffers)
