"""The names that wrappers leave in a saved state dict."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import TypeVar

from neuronpar.errors import CheckpointError, listing, plain

T = TypeVar("T")

# torch.compile, FSDP and activation checkpointing may wrap any module. DDP and its like wrap a whole model.
# A pattern that starts with a literal is searched for ten times as fast as one that starts with `\b`.
ANYWHERE = r"_(?<!\w_)(?:orig_mod|fsdp_wrapped_module|checkpoint_wrapped_module|forward_module)\."
PEFT = "base_model.model."
_WRAPPED = re.compile(r"\b(?:base_layer|original_module|token_adapter)\.")
_ADAPTER_NAME = re.compile(
    r"\.(?:lora_[AB]|lora_embedding_[AB]|lora_magnitude_vector|trainable_tokens_delta|modules_to_save)"
    r"(?P<name>\.(?!weight$|bias$|weight_[qkv]+$)[^.]+)"
)


def unwrapped(tensors: Mapping[str, T], prefix: str = "") -> tuple[dict[str, T], list[str]]:
    """Without the wrappers' names, or a `prefix` that is one too; and a note if there were any."""
    found = dict.fromkeys(re.findall(ANYWHERE, "\n".join(tensors)))
    names = [re.sub(ANYWHERE, "", name) for name in tensors] if found else list(tensors)
    outer = prefix or outer_modules(names)
    if not found and not outer:
        return dict(tensors), []
    note = f"the names are taken without {listing([*filter(None, [outer]), *found])}, which a wrapper added"
    return _renamed(tensors, [name.removeprefix(outer) for name in names]), [note]


def outer_modules(names: Collection[str], prefix: str = "") -> str:
    """`prefix`, and each `module.` that follows it in all the names."""
    while names and all(name.startswith(prefix + "module.") for name in names):
        prefix += "module."
    return prefix


def as_peft_saves(tensors: Mapping[str, T]) -> tuple[dict[str, T], list[str]]:
    """An adapter's tensors without its own name, which they have in memory; and a note if they had it."""
    tensors, notes = unwrapped(tensors)
    matches = [_ADAPTER_NAME.search(name) for name in tensors]
    adapters = sorted({match["name"][1:] for match in matches if match})
    if adapters[1:]:
        raise CheckpointError(
            f"the file holds several adapters, {listing(adapters)}; save each with save_pretrained"
        )
    names = [
        name[: match.start("name")] + name[match.end("name") :] if match else name
        for name, match in zip(tensors, matches, strict=True)
    ]
    names = [name.replace(PEFT + "module.", PEFT) for name in names]
    plain_names = set(names)
    names = [n if (short := n.replace(".modules_to_save.", ".")) in plain_names else short for n in names]
    names = [name.removesuffix(".weight") if "lora_magnitude_vector" in name else name for name in names]
    notes += [
        f"the adapter is called {plain(name)}, which is left out of its tensors' names" for name in adapters
    ]
    return _renamed(tensors, names), notes


def holds_lora(names: Collection[str]) -> bool:
    """Whether these are a PEFT model's tensors, the base's among the adapter's."""
    return any(".base_layer." in name for name in names) and any(".lora_" in name for name in names)


def is_adapters(name: str) -> bool:
    return ".lora_" in name or bool(_ADAPTER_NAME.search(name))


def is_adapter_alone(names: Collection[str]) -> bool:
    """Whether there are LoRA factors without the weights that they change. PEFT may save an embedding's."""
    plain_names = {re.sub(ANYWHERE, "", name) for name in names}
    modules = {name.partition(".lora_")[0] for name in plain_names if ".lora_" in name}
    frozen = (name for name in plain_names if ".lora_" not in name and not name.endswith("bias"))
    based = {name.partition(".base_layer.")[0] for name in frozen}
    return any(module.partition(".base_layer")[0] not in based for module in modules)


def base_and_adapter(tensors: Mapping[str, T]) -> tuple[dict[str, T], dict[str, T]]:
    """A whole PEFT model's tensors as the base and the adapter would each be saved."""
    adapter = {name: one for name, one in tensors.items() if is_adapters(name)}
    base = {name: one for name, one in tensors.items() if name not in adapter}
    return _renamed(base, [in_base(name.removeprefix(PEFT)) for name in base]), as_peft_saves(adapter)[0]


def in_base(name: str) -> str:
    """Without what PEFT's layers add."""
    return _WRAPPED.sub("", name)


def base_names(names: Collection[str], prefix: str) -> dict[str, str]:
    """For the base's tensors among those of a PEFT model of any kind, the names that they had before."""
    layers = {name[: match.start()] for name in names for match in _WRAPPED.finditer(name)}

    def is_adapters(name: str) -> bool:
        starts = (dot.end() for dot in re.finditer(r"\.", name))
        return any(name[:start] in layers and not _WRAPPED.match(name, start) for start in starts)

    own = (name for name in names if name.startswith(prefix) and not is_adapters(name))
    return {name: in_base(name.removeprefix(prefix)) for name in own}


def _renamed(tensors: Mapping[str, T], names: list[str]) -> dict[str, T]:
    renamed = dict(zip(names, tensors.values(), strict=True))
    if len(renamed) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise CheckpointError(f"two tensors are both {plain(twice)}, but for the names that wrappers add")
    return renamed
