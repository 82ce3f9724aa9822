"""A slow, plain NumPy twin of the Megatron layout, for models with Llama's or Qwen's tensor names."""

import numpy as np


def _qkv(hf, prefix, kind, groups):
    parts = [hf[f"{prefix}self_attn.{letter}_proj.{kind}"] for letter in "qkv"]
    by_group = [np.split(part, groups) for part in parts]
    return np.concatenate([part[group] for group in range(groups) for part in by_group])


def _mlp(hf, source, parts, rank):
    gate, up = (np.split(hf[f"{source}{name}_proj.weight"], parts)[rank] for name in ("gate", "up"))
    return np.concatenate([gate, up]), np.split(hf[f"{source}down_proj.weight"], parts, axis=1)[rank]


def _layer(hf, config, i, tp, rank, fuse_first, fuse_second):
    """A layer less its routed experts. The `fuse_` flags tell which norms lie inside a linear module."""
    prefix, groups = f"model.layers.{i}.", config["num_key_value_heads"]
    first = "self_attention.linear_qkv.layer_norm_weight" if fuse_first else "input_layernorm.weight"
    second = "mlp.linear_fc1.layer_norm_weight" if fuse_second else "pre_mlp_layernorm.weight"
    out = {
        "self_attention.linear_proj.weight": np.split(hf[prefix + "self_attn.o_proj.weight"], tp, axis=1)[
            rank
        ]
    }
    for kind in ("weight", "bias"):
        if f"{prefix}self_attn.q_proj.{kind}" in hf:
            out[f"self_attention.linear_qkv.{kind}"] = np.split(_qkv(hf, prefix, kind, groups), tp)[rank]
    for source, target in (("mlp.", "mlp."), ("mlp.shared_expert.", "mlp.shared_experts.")):
        if f"{prefix}{source}up_proj.weight" in hf:
            out[target + "linear_fc1.weight"], out[target + "linear_fc2.weight"] = _mlp(
                hf, prefix + source, tp, rank
            )
    whole = {
        "input_layernorm.weight": first,
        "post_attention_layernorm.weight": second,
        "self_attn.q_norm.weight": "self_attention.q_layernorm.weight",
        "self_attn.k_norm.weight": "self_attention.k_layernorm.weight",
        "mlp.gate.weight": "mlp.router.weight",
        "mlp.shared_expert_gate.weight": "mlp.shared_experts.gate_weight",
    }
    return out | {target: hf[prefix + source] for source, target in whole.items() if prefix + source in hf}


def _is_sparse(hf, i):
    return f"model.layers.{i}.mlp.gate.weight" in hf


def _padded(array, rows):
    return np.pad(array, [(0, rows - len(array)), (0, 0)])


def rank_tensors(hf, config, layout, counts, rank):
    """What a rank holds, where stage `p` has `counts[p]` layers in each of its chunks."""
    te, etp, out = layout.spec == "te", layout.etp or layout.tp, {}
    embedding = hf["model.embed_tokens.weight"]

    def vocabulary(array):
        return np.split(_padded(array, layout.padded_vocab_size), layout.tp)[rank.tp]

    for chunk in range(layout.vpp):
        state = {}
        if (rank.pp, chunk) == (0, 0):
            state["embedding.word_embeddings.weight"] = vocabulary(embedding)
        for local in range(counts[rank.pp]):
            i = chunk * sum(counts) + sum(counts[: rank.pp]) + local
            layer = _layer(hf, config, i, layout.tp, rank.tp, te, te and not _is_sparse(hf, i))
            each = config["num_experts"] // layout.ep if _is_sparse(hf, i) else 0
            for j in range(each):
                source = f"model.layers.{i}.mlp.experts.{rank.ep * each + j}."
                pair = _mlp(hf, source, etp, rank.tp % etp if rank.etp is None else rank.etp)
                for module, array in zip(("linear_fc1", "linear_fc2"), pair, strict=True):
                    name = (
                        f"{module}.weight{j}" if layout.grouped_gemm else f"local_experts.{j}.{module}.weight"
                    )
                    layer["mlp.experts." + name] = array
            state |= {f"decoder.layers.{local}.{name}": array for name, array in layer.items()}
        if (rank.pp, chunk) == (layout.pp - 1, layout.vpp - 1):
            state["decoder.final_layernorm.weight"] = hf["model.norm.weight"]
            if "lm_head.weight" in hf or layout.pp > 1:
                state["output_layer.weight"] = vocabulary(hf.get("lm_head.weight", embedding))
        out |= {f"model{chunk}." * (layout.vpp > 1) + name: array for name, array in state.items()}
    return out


def global_tensors(hf, config, layout):
    """What torch_dist stores."""
    count, layers = config["num_hidden_layers"], []
    for i in range(count):
        layers.append(_layer(hf, config, i, 1, 0, True, layout.spec == "local" or not _is_sparse(hf, i)))
        if _is_sparse(hf, i):
            experts = [
                _mlp(hf, f"model.layers.{i}.mlp.experts.{e}.", 1, 0) for e in range(config["num_experts"])
            ]
            for module, arrays in zip(("linear_fc1", "linear_fc2"), zip(*experts, strict=True), strict=True):
                layers[-1][f"mlp.experts.experts.{module}.weight"] = np.stack(arrays)
    if len({_is_sparse(hf, i) for i in range(count)}) == 1:
        out = {f"decoder.layers.{name}": np.stack([layer[name] for layer in layers]) for name in layers[0]}
    else:
        out = {f"decoder.layers.{i}.{name}": x for i, layer in enumerate(layers) for name, x in layer.items()}
    out["embedding.word_embeddings.weight"] = _padded(
        hf["model.embed_tokens.weight"], layout.padded_vocab_size
    )
    out["decoder.final_layernorm.weight"] = hf["model.norm.weight"]
    if "lm_head.weight" in hf:
        out["output_layer.weight"] = _padded(hf["lm_head.weight"], layout.padded_vocab_size)
    return out
