"""Small transformers models of any type, with random weights. Importing this needs torch."""

import torch
import transformers
from safetensors.torch import load_file
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

CAUSAL = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
OTHERS = {
    "t5": "AutoModelForSeq2SeqLM",
    "bert": "AutoModelForMaskedLM",
    "whisper": "AutoModelForSpeechSeq2Seq",
}
_MOST_PARAMETERS = 5_000_000
_SIZES = {
    2: "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers num_decoder_layers depth "
    "num_encoder_layers num_experts_per_tok moe_topk moe_k top_k_experts",
    1: "first_k_dense_replace n_group topk_group n_groups mamba_n_groups",
    4: "num_attention_heads num_key_value_heads n_head n_heads num_heads attention_heads encoder_attention_heads "
    "decoder_attention_heads num_encoder_attention_heads num_decoder_attention_heads num_experts "
    "num_local_experts n_routed_experts moe_num_experts zero_expert_num linear_num_key_heads "
    "linear_num_value_heads index_n_heads",
    8: "head_dim d_kv d_head kv_channels qk_rope_head_dim qk_nope_head_dim v_head_dim rotary_dim global_head_dim "
    "linear_key_head_dim linear_value_head_dim index_head_dim mamba_n_heads mamba_num_heads mamba_d_head "
    "mamba_head_dim hidden_size_per_layer_input state_size mamba_d_state ssm_state_size",
    16: "kv_lora_rank q_lora_rank o_lora_rank moe_intermediate_size expert_ffn_hidden_size qk_head_dim",
    32: "hidden_size d_model n_embd embed_dim emb_dim embedding_size embedding_dim word_embed_proj_dim lru_width "
    "attention_hidden_size out_hidden_size input_embedding_size output_embedding_size",
    48: "intermediate_size ffn_dim d_ff dff n_inner d_inner ffn_hidden_size encoder_ffn_dim decoder_ffn_dim "
    "shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp dense_intermediate_size "
    "moe_shared_expert_intermediate_size dim_ff",
    64: "max_position_embeddings n_positions mamba_d_ssm",
    96: "vocab_size vocab_size_per_layer_input shape_vocab_size pronunciation_vocab_size",
}  # fmt: skip
UNSET = {
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1},
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 256,
        "indexer_budget": 4,
        "indexer_compress_ratio": 2,
    },
}  # what a class needs, and has no default for
_SMALL = {key: size for size, keys in _SIZES.items() for key in keys.split()}


def shrunk(values):
    """A config's values with small sizes, and with its lists of layers cut to match."""
    layers = next((values[key] for key in _SIZES[2].split() if key in values), None)
    small = {}
    for key, value in values.items():
        if key == "per_layer_config":  # it is keyed by the numbers of layers that are gone
            continue
        if isinstance(value, dict):
            value = shrunk(value)
        elif type(value) is int and key in _SMALL:
            value = min(value, _SMALL[key])
        elif type(value) is int and str(key).endswith(("token_id", "_index")):
            value = min(value, 3)
        elif value is None and key in ("head_dim", "num_key_value_heads"):
            value = _SMALL[key]
        elif isinstance(value, (list, tuple)) and len(value) == layers:
            value = [value[0], next((one for one in value if one != value[0]), value[0])]
        small[key] = value
    return small


def build(model_type, auto="AutoModelForCausalLM", seed=0, **changes):
    default = transformers.AutoConfig.for_model(model_type)
    config = type(default).from_dict(shrunk(default.to_dict()) | UNSET.get(model_type, {}) | changes)
    with torch.device("meta"):
        count = getattr(transformers, auto).from_config(config).num_parameters()
    if count > _MOST_PARAMETERS:
        raise ValueError(f"it still has {count:,} parameters")
    return scrambled(getattr(transformers, auto).from_config(config, dtype=torch.float32), seed)


def scrambled(model, seed):
    """No two tensors are equal, as fresh norms and biases would be."""
    generator = torch.Generator().manual_seed(seed)
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.copy_(torch.randn(tensor.shape, generator=generator) / 4)
    return model.eval()


def stored(folder):
    """Every tensor in a folder's weight files, as safetensors and torch read them."""
    parts = [*map(load_file, folder.glob("*.safetensors")), *map(torch.load, folder.glob("*.bin"))]
    tensors = {name: tensor for part in parts for name, tensor in part.items()}
    assert len(tensors) == sum(map(len, parts))
    return tensors


def reloaded(model, folder):
    """What from_pretrained loads from a folder that must have every tensor, and no other."""
    loaded, report = type(model).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return loaded


def assert_equal(ours, theirs):
    assert sorted(ours) == sorted(theirs)
    assert [n for n, x in theirs.items() if ours[n].dtype != x.dtype or not torch.equal(ours[n], x)] == []
