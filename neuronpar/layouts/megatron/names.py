"""What Megatron calls the parameter of each role. `{}` stands for "weight" or "bias"."""

from __future__ import annotations

from neuronpar.models import AnyRole, Role

EMBEDDING = "embedding.word_embeddings.weight"
HEAD = "output_layer.weight"
LAYERS = "decoder.layers."
EXPERTS = "mlp.experts."
PREDICTION = "mtp.layers."
HYBRID_FINAL_NORM = "decoder.final_norm.{}"
ATTENTION = "self_attention."
# The second half of a layer that is split.
OF_THE_MLP = ("mlp.", "pre_mlp_layernorm.", "post_mlp_layernorm.", "mlp_hyper_connection.")
# Where each half has a hyper-connection, that wraps the rest.
HYPER_CONNECTION, WRAPPED = "hyper_connection.", "inner_layer."
QKV = (Role.Q, Role.Q_GATE, Role.K, Role.V)
_DELTA_IN = (Role.DELTA_Q, Role.DELTA_K, Role.DELTA_V, Role.DELTA_Z, Role.DELTA_BETA, Role.DELTA_ALPHA)

# Those of a layer follow its prefix, and those of an expert follow the expert's.
PARAMETERS: dict[tuple[Role, ...], str] = {
    (Role.EMBEDDING,): "embedding.word_embeddings.{}",
    (Role.POSITIONS,): "embedding.position_embeddings.{}",
    (Role.ATTENTION_NORM,): "input_layernorm.{}",
    (Role.SINKS,): "self_attention.core_attention.softmax_offset",
    QKV: "self_attention.linear_qkv.{}",
    (Role.Q_NORM,): "self_attention.q_layernorm.{}",
    (Role.K_NORM,): "self_attention.k_layernorm.{}",
    (Role.LATENT_Q,): "self_attention.linear_q_proj.{}",
    (Role.Q_DOWN,): "self_attention.linear_q_down_proj.{}",
    (Role.Q_DOWN_NORM,): "self_attention.q_layernorm.{}",
    (Role.Q_UP,): "self_attention.linear_q_up_proj.{}",
    (Role.KV_DOWN,): "self_attention.linear_kv_down_proj.{}",
    (Role.KV_DOWN_NORM,): "self_attention.kv_layernorm.{}",
    (Role.KV_UP,): "self_attention.linear_kv_up_proj.{}",
    (Role.OUT,): "self_attention.linear_proj.{}",
    (Role.INDEX_Q,): "self_attention.core_attention.indexer.linear_wq_b.{}",
    (Role.INDEX_K,): "self_attention.core_attention.indexer.linear_wk.{}",
    (Role.INDEX_K_NORM,): "self_attention.core_attention.indexer.k_norm.{}",
    (Role.INDEX_WEIGHTS,): "self_attention.core_attention.indexer.linear_weights_proj.{}",
    (Role.DELTA_DT,): "self_attention.dt_bias",
    (Role.DELTA_A,): "self_attention.A_log",
    _DELTA_IN: "self_attention.in_proj.{}",
    (Role.DELTA_CONV,): "self_attention.conv1d.{}",
    (Role.DELTA_NORM,): "self_attention.out_norm.{}",
    (Role.DELTA_OUT,): "self_attention.out_proj.{}",
    (Role.MAMBA_CONV,): "mixer.conv1d.{}",
    (Role.MAMBA_DT,): "mixer.dt_bias",
    (Role.MAMBA_A,): "mixer.A_log",
    (Role.MAMBA_D,): "mixer.D",
    (Role.MAMBA_IN,): "mixer.in_proj.{}",
    (Role.MAMBA_NORM,): "mixer.norm.{}",
    (Role.MAMBA_OUT,): "mixer.out_proj.{}",
    (Role.POST_ATTENTION_NORM,): "self_attention.linear_proj.post_layernorm.{}",  # Megatron-Bridge's
    (Role.MLP_NORM,): "pre_mlp_layernorm.{}",
    (Role.GATE, Role.UP): "mlp.linear_fc1.{}",
    (Role.DOWN,): "mlp.linear_fc2.{}",
    (Role.POST_MLP_NORM,): "mlp.linear_fc2.post_layernorm.{}",  # Megatron-Bridge's
    (Role.ROUTER,): "mlp.router.{}",
    (Role.ROUTER_CORRECTION,): "mlp.router.expert_bias",
    (Role.EXPERT_GATE, Role.EXPERT_UP): "linear_fc1.{}",
    (Role.EXPERT_DOWN,): "linear_fc2.{}",
    (Role.SHARED_SCALE,): "mlp.shared_experts.gate_weight",
    (Role.SHARED_GATE, Role.SHARED_UP): "mlp.shared_experts.linear_fc1.{}",
    (Role.SHARED_DOWN,): "mlp.shared_experts.linear_fc2.{}",
    (Role.FINAL_NORM,): "decoder.final_layernorm.{}",
    (Role.HEAD,): "output_layer.{}",
}

# By a parameter's first role, the endings of the keys that torch_dist has for its sections.
SECTIONS: dict[AnyRole, tuple[str, ...]] = {
    Role.DELTA_Q: (".query", ".key", ".value", ".z", ".beta", ".alpha"),
    Role.DELTA_CONV: (".query", ".key", ".value"),
    Role.MAMBA_IN: (".z", ".x", ".B", ".C", ".dt"),
    Role.MAMBA_CONV: (".x", ".B", ".C"),
}

# Transformer Engine keeps a norm inside the linear module that follows it, if that is one of these.
FUSED_NORMS: dict[AnyRole, dict[AnyRole, str]] = {
    Role.ATTENTION_NORM: {
        Role.Q: "self_attention.linear_qkv",
        Role.DELTA_Q: "self_attention.in_proj",
        Role.MAMBA_IN: "mixer.in_proj",
    },
    Role.Q_DOWN_NORM: {Role.Q_UP: "self_attention.linear_q_up_proj"},
    Role.KV_DOWN_NORM: {Role.KV_UP: "self_attention.linear_kv_up_proj"},
    Role.MLP_NORM: {Role.UP: "mlp.linear_fc1"},
}


def extra_states(name: str, te: bool) -> list[str]:
    """The `_extra_state` entries that go with a parameter, under Transformer Engine's spec or the local one."""
    module = name.rpartition(".")[0]
    parent, _, last = module.rpartition(".")
    modules = [module] if last.startswith("linear_") or (te and last.endswith(("norm", "proj"))) else []
    if last == "index_qk_proj":  # this indexer's attention wraps the usual one
        modules.append(f"{parent.rpartition('.')[0]}.core_attention.dense_core_attention")
    if te and last == "linear_proj":
        modules.append(f"{parent}.core_attention")
    return [f"{module}._extra_state" for module in modules]
