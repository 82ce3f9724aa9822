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

_ANYWHERE = re.compile(wrappers.ANYWHERE)
_OUTERMOST = re.compile(r"^(module\.)+")
# Where the classes come from that keep a whole model as `module`, such as DDP and Float16Module.
_WRAPPING = (
    "torch.nn.parallel.",
    "apex.",
    "colossalai.",
    "deepspeed.",
    "fairscale.",
    "megatron.",
    "neuronx_distributed.",
    "torch_xla.",
)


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


def own_class(module: Any) -> type:
    """Its class before torch made a subclass of it, as FSDP2 does."""
    kind = type(module)
    while kind.__bases__[1:] and kind.__bases__[0].__module__.startswith("torch.distributed."):
        if not kind.__name__.endswith(kind.__bases__[-1].__name__):
            break
        kind = kind.__bases__[-1]
    return kind


def unwrapped(module: Any) -> tuple[Any, str]:
    """The module inside any wrappers, and the `module.` that they put before its names."""
    for name, child in module.named_children():
        if _ANYWHERE.fullmatch(name + "."):
            return unwrapped(child)
        if name == "module":
            inner, prefix = unwrapped(child)
            known = any(kind.__module__.startswith(_WRAPPING) for kind in type(module).__mro__)
            alone = len(module._modules) == 1 and not module._parameters
            if known or (alone and hasattr(inner, "config")):
                return inner, "module." + prefix
    return module, ""


def own_config(state: State) -> Any:
    """The config of a transformers or diffusers model, or None. That of a part does not describe a whole."""
    chunks = state if isinstance(state, (list, tuple)) else [state]
    for module in (base_of(unwrapped(chunk)[0]) for chunk in chunks if is_module(chunk)):
        if hasattr(type(module), "register_to_config"):
            return json.loads(module.to_json_string()) | {"_class_name": own_class(module).__name__}
        # A body that is kept under its usual name has the names that it would have under any head.
        bodies = (child for name, child in module.named_children() if _is_body(name, child))
        for one in (module, *bodies):
            if hasattr(getattr(one, "config", None), "model_type"):
                return one.config
    return None


def _is_body(name: str, module: Any) -> bool:
    module = unwrapped(module)[0]
    return getattr(type(module), "base_model_prefix", None) == name and module.base_model is module


def transformers_model(state: State) -> Any:
    """`state` less its wrappers if that is a transformers model, or else None."""
    if not is_module(state):
        return None
    module = base_of(trainers.whole_model(unwrapped(state)[0]))
    return module if hasattr(type(module), "base_model_prefix") else None


def peft_model(state: State) -> Any:
    """`state` less its wrappers if PEFT has wrapped it or put layers into it, or else None."""
    if "peft" not in sys.modules or not is_module(state):
        return None
    module = trainers.whole_model(unwrapped(state)[0])
    layer = sys.modules["peft"].tuners.tuners_utils.BaseTunerLayer
    injected = "peft_config" in vars(module) and any(isinstance(one, layer) for one in module.modules())
    return module if injected or base_of(module) is not module else None


def base_of(module: Any) -> Any:
    """The model that a PeftModel wraps, or else `module`."""
    return unwrapped(module.get_base_model())[0] if hasattr(type(module), "get_base_model") else module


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


def places(
    state: State,
    ignored: Callable[[str], bool],
    tabled: bool = True,
    saving: bool = False,
    with_adapter: bool = False,
) -> dict[str, Home]:
    """Parameters and persistent buffers. Unless `with_adapter` is set, those of a PEFT model are its base's.

    No table has a name that begins with `module.`, but any other model may. It loses what wrappers add and, as
    in a file that is read, what all names share; a module that is being saved loses only the first.
    """
    chunks = state if isinstance(state, (list, tuple)) else [state]
    found: dict[str, Home] = {}
    for index, chunk in enumerate(chunks):
        walked = [(_ANYWHERE.sub("", name), place) for name, place in _walk(chunk)]
        prefix = unwrapped(chunk)[1] if is_module(chunk) else ""
        if not (saving and is_module(chunk)):
            prefix = wrappers.outer_modules([name for name, _ in walked], prefix)
        walked = [(_OUTERMOST.sub("", n) if tabled else n.removeprefix(prefix), place) for n, place in walked]
        if not with_adapter and (peft := peft_model(chunk)) is not None:
            path = next(path for path, module in peft.named_modules() if module is base_of(peft))
            names = wrappers.base_names([name for name, _ in walked], _ANYWHERE.sub("", path and path + "."))
            walked = [(names[name], place) for name, place in walked if name in names]
        for name, place in walked:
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
