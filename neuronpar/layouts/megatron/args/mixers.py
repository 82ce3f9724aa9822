"""The arguments of delta nets, Mamba-2 and indexed attention, and of layers that are split or that predict."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from neuronpar.layouts.megatron import hybrid
from neuronpar.layouts.megatron.options import MegatronOptions
from neuronpar.models import Model, Role

# By a role that shows the mixer: its arguments, with the config keys that hold their values.
SIZES: dict[Role, dict[str, str]] = {
    Role.DELTA_Q: {
        name: name
        for name in (
            "linear_conv_kernel_dim", "linear_key_head_dim", "linear_value_head_dim", "linear_num_key_heads",
            "linear_num_value_heads",
        )
    },
    Role.MAMBA_IN: {
        "mamba_num_heads": "mamba_num_heads", "mamba_head_dim": "mamba_head_dim",
        "mamba_num_groups": "mamba_n_groups", "mamba_state_dim": "mamba_d_state",
    },
    Role.INDEX_Q: {
        "dsa_indexer_n_heads": "index_n_heads", "dsa_indexer_head_dim": "index_head_dim",
        "dsa_indexer_topk": "index_topk",
    },
}  # fmt: skip
ARGUMENTS = (
    *(name for sizes in SIZES.values() for name in sizes), "linear_attention_freq", "hybrid_layer_pattern",
    "mtp_num_layers", "dsa_indexer_rope_interleaved", "dsa_indexer_k_norm_epsilon", "dsa_indexer_skip_topk_offset",
    "dsa_indexer_topk_freq",
)  # fmt: skip
_VARIANT = "experimental_attention_variant"
_VARIANTS = {Role.DELTA_Q: ("gated_delta_net", "gdn"), Role.INDEX_Q: ("dsa",)}
_PATTERNS = ("hybrid_layer_pattern", "hybrid_override_pattern")
_HYBRID_SPEC = ["megatron.core.models.hybrid.hybrid_layer_specs", "hybrid_stack_spec"]


def values(model: Model) -> dict[str, Any]:
    """For whole layers."""
    found: dict[str, Any] = {"attention_output_gate": Role.Q_GATE in model.roles}
    for role in filter(model.roles.__contains__, SIZES):
        found |= {name: model.settings.size(key) for name, key in SIZES[role].items()}
    for role in filter(model.roles.__contains__, _VARIANTS):
        found[_VARIANT] = _VARIANTS[role][0]
    if Role.DELTA_Q in model.roles:
        kinds = (model.find(Role.DELTA_Q, layer) for layer in range(model.layers))
        found["linear_attention_freq"] = [int(bool(one)) for one in kinds]
    if Role.INDEX_Q in model.roles:
        found |= _indexer(model)
    if model.experts and model.settings["moe_latent_size"]:
        found["moe_latent_size"] = model.settings.size("moe_latent_size")
    return found


def _indexer(model: Model) -> dict[str, Any]:
    stated = model.settings["indexer_rope_interleave"]
    interleaved = model.family.model_type == "glm_moe_dsa" if stated is None else bool(stated)
    found = {"dsa_indexer_rope_interleaved": interleaved, "dsa_indexer_k_norm_epsilon": 1e-6}
    if spacing := _spacing(model):
        found["dsa_indexer_skip_topk_offset"], found["dsa_indexer_topk_freq"] = spacing
    return found


def _indexed(model: Model) -> list[int]:
    return [layer for layer in range(model.layers) if model.find(Role.INDEX_Q, layer)]


def _spacing(model: Model) -> tuple[int, int] | None:
    """Megatron has an indexer in the first `offset` layers, and from the last of those on at a fixed `period`."""
    indexed = _indexed(model)
    if len(indexed) in (0, model.layers):
        return None
    offset = next(layer for layer in range(model.layers) if layer not in indexed)
    period = next((layer for layer in indexed if layer > offset), model.layers) - offset + 1
    return offset, period


def needs(model: Model) -> list[str]:
    """What `values` cannot say."""
    if spacing := _spacing(model):
        (offset, period), indexed = spacing, _indexed(model)
        if indexed != [*range(offset - 1), *range(offset - 1, model.layers, period)]:
            return [f"indexers in the layers {indexed}, which follow no period"]
    return []


def of_layout(layout: MegatronOptions, model: Model, predicting: int) -> dict[str, Any]:
    """What changes or is added for a layout that has this many steps of prediction."""
    found: dict[str, Any] = {"mtp_num_layers": predicting} if predicting else {}
    if not layout.is_hybrid(model) or len(
        pattern := hybrid.letters(model, model.kinds)
    ) != layout.layer_count(model):
        return found
    if predicting and (form := model.family.prediction):
        pattern += f"/{hybrid.letters(model, form.kinds(model.settings))}" * predicting
    return found | {
        "num_layers": layout.layer_count(model),
        "hybrid_layer_pattern": pattern,
        "spec": _HYBRID_SPEC,
        "moe_layer_freq": 1,
        "linear_attention_freq": None,
    }


def conflicts(model: Model, args: Mapping[str, Any]) -> list[str]:
    """Other heads may give a mixer's tensors the same shapes."""
    return [
        f"{name}={args[name]} where the config gives {model.settings.size(key)}"
        for role in (Role.DELTA_Q, Role.MAMBA_IN)
        for name, key in (SIZES[role].items() if role in model.roles else ())
        if type(args.get(name)) is int and args[name] != model.settings.size(key)
    ]


def as_whole_layers(args: Mapping[str, Any], model: Model) -> Mapping[str, Any]:
    """A run's settings, without those that only say what the model's own tensors show."""
    said = dict(args)
    if any(args.get(_VARIANT) in names for role, names in _VARIANTS.items() if role in model.roles):
        del said[_VARIANT]
    if args.get("moe_latent_size") == model.settings["moe_latent_size"]:
        said.pop("moe_latent_size", None)
    patterns = {
        args[name].partition("/")[0].replace("|", "") for name in _PATTERNS if isinstance(args.get(name), str)
    }
    if model.has_table and patterns == {pattern := hybrid.letters(model, model.kinds)}:
        said = {name: value for name, value in said.items() if name not in (*_PATTERNS, "is_hybrid_model")}
        if said.get("num_layers") in (len(pattern), None):
            said["num_layers"] = model.layers
    return said
