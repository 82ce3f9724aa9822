"""Dense models that differ from Llama in little but their settings."""

from __future__ import annotations

from neuronpar.models.families.blocks import ENDS, LAYER, NORMS, attention, layer_types, mlp
from neuronpar.models.families.defaults import defaults_of
from neuronpar.models.families.llama import LLAMA
from neuronpar.models.roles import Role
from neuronpar.models.settings import Settings
from neuronpar.models.table import Family, Row


def _slides_without_rope(settings: Settings, layer: int) -> bool:
    uses = settings["no_rope_layers"]
    return not (uses[layer] if uses else (layer + 1) % settings.size("no_rope_layer_interval"))


SMOLLM3 = Family(
    "smollm3", "SmolLM3ForCausalLM",
    rows=LLAMA.rows,
    defaults=defaults_of("smollm3", layer_types=layer_types(_slides_without_rope)),
    order=(),
)  # fmt: skip

CWM = Family(
    "cwm", "CwmForCausalLM",
    rows=(*ENDS, *attention(False, False), *mlp(bias="mlp_bias"), *NORMS),
    defaults=defaults_of("cwm", layer_types=layer_types(lambda settings, layer: layer % 4)),
    order=(),
)  # fmt: skip

HELIUM = Family(
    "helium", "HeliumForCausalLM",
    rows=(*ENDS, *attention(out_bias=False), *mlp(bias="mlp_bias"), *NORMS),
    defaults=defaults_of("helium"),
    traits=frozenset({"interleaved_rope"}),
    order=(),
)  # fmt: skip

HUNYUAN = Family(
    "hunyuan_v1_dense", "HunYuanDenseV1ForCausalLM",
    rows=(
        *ENDS,
        *attention(),
        Row(LAYER + "self_attn.query_layernorm.weight", Role.Q_NORM),
        Row(LAYER + "self_attn.key_layernorm.weight", Role.K_NORM),
        *mlp(),
        *NORMS,
    ),
    defaults=defaults_of("hunyuan_v1_dense", head_dim=None),
    traits=frozenset({"qk_norm_after_rope"}),
    order=(),
)  # fmt: skip

INTERNLM3 = Family(
    "internlm3", "InternLM3ForCausalLM",
    rows=LLAMA.rows,
    defaults=defaults_of(
        "internlm3",
        attention_bias=lambda settings: bool(settings["qkv_bias"]),
        mlp_bias=lambda settings: bool(settings["bias"]),
    ),
    harmless=("bias", "qkv_bias"),
    order=(),
)  # fmt: skip

IQUESTCODER = Family(
    "iquestcoder", "IQuestCoderForCausalLM",
    rows=LLAMA.rows,
    defaults=defaults_of("iquestcoder"),
    order=(),
)  # fmt: skip

SEED_OSS = Family(
    "seed_oss", "SeedOssForCausalLM",
    rows=(*ENDS, *attention(out_bias="attention_out_bias"), *mlp(bias="mlp_bias"), *NORMS),
    defaults=defaults_of("seed_oss"),
    order=(),
)  # fmt: skip

FAMILIES = (SMOLLM3, CWM, HELIUM, HUNYUAN, INTERNLM3, IQUESTCODER, SEED_OSS)
