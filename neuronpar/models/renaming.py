"""Names that differ between releases of transformers, and so between a checkpoint and a model in memory."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

_LEVELS = re.compile(
    r"(?<![^.])(model|vision_model|language_model)\."
)  # modules that wrap the rest in some releases
_OLDER = {
    "LayerNorm.gamma": "LayerNorm.weight",
    "LayerNorm.beta": "LayerNorm.bias",
    ".weight_g": ".parametrizations.weight.original0",
    ".weight_v": ".parametrizations.weight.original1",
}

# What transformers 5 does to the names in a file as it loads it: patterns and their replacements, in order.
_MOE = {r"\.block_sparse_moe\.": ".mlp."}
_ATTENTION = {
    r"\.attention\.(?:attention|self)\.([qkv])(?:uery|ey|alue)\.": r".attention.\1_proj.",
    r"\.attention\.output\.dense\.": ".attention.o_proj.",
}
_BLOCK = {**_ATTENTION, r"\.intermediate\.dense\.": ".mlp.fc1.", r"\.output\.dense\.": ".mlp.fc2."}
_VIT = {r"\bencoder\.layer\.": "layers.", **_BLOCK}
_DETR = {r"\.out_proj\.": ".o_proj.", r"(\.layers\.\d+)\.(fc[12])\.": r"\1.mlp.\2."}
_BY_TYPES = {
    "gpt_neox": {r"^embed_out\.": "lm_head."},
    "nemotron_h": {r"^backbone\.": "model."},
    "phimoe": {**_MOE, r"\.gate\.weight$": ".router.weight"},
    "granitemoe granitemoeshared granitemoehybrid": {
        r"(?<=_moe\.)input_linear\.weight$": "experts.gate_up_proj",
        r"(?<=_moe\.)output_linear\.weight$": "experts.down_proj",
        r"\.router\.layer\.": ".router.",
    },
    "vit vit_mae vit_msn vivit deit ijepa beit audio-spectrogram-transformer": _VIT,
    "dinov2 dinov2_with_registers": {**_ATTENTION, r"\.weights_out\.": ".down_proj."},
    "dinov3_vit": {r"^layer\.": "model.layer."},
    "swin": {**_BLOCK, r"\.self\.(relative_position_bias)_table$": r".\1.\1_table"},
    "segformer": {
        **_ATTENTION,
        r"\bencoder\.(patch_embeddings|layer_norm)\.(\d+)\.": r"stages.\2.\1.",
        r"\bencoder\.block\.(\d+)\.": r"stages.\1.blocks.",
        r"\.self\.sr\.": ".sequence_reduction.sequence_reduction.",
        r"\.self\.layer_norm\.": ".sequence_reduction.layer_norm.",
        r"\.mlp\.dense([12])\.": r".mlp.fc\1.",
        r"\.layer_norm_1\.": ".layernorm_before.",
        r"\.layer_norm_2\.": ".layernorm_after.",
        r"\.linear_c\.": ".linear_projections.",
    },
    "rt_detr rt_detr_v2": {**_DETR, r"\bencoder\.encoder\.(?=\d)": "encoder.aifi."},
}
RENAMINGS = {model_type: rules for types, rules in _BY_TYPES.items() for model_type in types.split()}


def renamer(config: Mapping[str, Any]) -> Callable[[str], str]:
    """From a tensor's name in a file to its name in memory, for the types in RENAMINGS and for Mixtral's kin.

    A tower's rules apply to the whole model, so a name that is wanted as it is must be looked for first.
    """
    rules = {old: new for one in _types(config) for old, new in RENAMINGS.get(one, {}).items()} or _MOE
    patterns = [(re.compile(old), new) for old, new in rules.items()]

    def renamed(name: str) -> str:
        for pattern, new in patterns:
            name = pattern.sub(new, name)
        return name

    return renamed


def own_renamer(config: Mapping[str, Any], like_mixtral: bool = False) -> Callable[[str], str]:
    """`renamer` with only the rules that are sure to hold, so it may be applied to every name."""
    model_type = str(config.get("model_type"))
    return renamer({"model_type": model_type}) if like_mixtral or model_type in RENAMINGS else str


def _types(config: Mapping[str, Any]) -> Iterator[str]:
    for part in (config, *config.values()):
        if isinstance(part, Mapping):
            yield str(part.get("model_type"))


def matched(wanted: Collection[str], stored: Collection[str], prefix: str = "") -> dict[str, str]:
    """The stored name for each wanted one that has one: its own, or the only one that is a respelling of it.

    `prefix` is what a model with a head has in front of its body's names.
    """
    found = {name: name for name in wanted if name in stored}
    groups: dict[str, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for side, names in enumerate((wanted, stored) if len(found) < len(wanted) else ()):
        for name in names:
            if name not in found:
                groups[_plainest(name.removeprefix(prefix))][side].append(name)
    return found | {ours[0]: theirs[0] for ours, theirs in groups.values() if len(ours) == len(theirs) == 1}


def _plainest(name: str) -> str:
    for older, newer in _OLDER.items():
        if name.endswith(older):
            name = name.removesuffix(older) + newer
    return _LEVELS.sub("", name)
