"""The settings of models with delta nets, Mamba-2 or an indexer."""

from __future__ import annotations

from neuronpar.layouts.megatron.args.known import FALCON
from neuronpar.layouts.megatron.bridge.draft import Draft
from neuronpar.models import Role

_INDEXER_KEYS = (
    "indexer_rope_interleave", "indexer_types", "index_topk_pattern", "index_topk_freq", "index_skip_topk_offset",
)  # fmt: skip
# transformers 5 spells infinity as an object.
_NO_LIMIT = ([0, float("inf")], [0, {"__float__": "Infinity"}])


def indexer(draft: Draft) -> None:
    model = draft.model
    stated = model.settings["indexer_rope_interleave"]
    draft.accounts_for(*_INDEXER_KEYS)
    draft.set(
        dsa_indexer_rope_interleaved=model.family.model_type == "glm_moe_dsa"
        if stated is None
        else bool(stated),
        dsa_indexer_rotate_activation=False,
        dsa_indexer_k_norm_epsilon=1e-6,
    )
    indexed = [layer for layer in range(model.layers) if model.find(Role.INDEX_Q, layer)]
    if len(indexed) == model.layers:
        return
    # Megatron has an indexer in the first `offset` layers, and from the last of those on at a fixed period.
    offset = next(layer for layer in range(model.layers) if layer not in indexed)
    period = next((layer for layer in indexed if layer > offset), model.layers) - offset + 1
    draft.set(dsa_indexer_skip_topk_offset=offset, dsa_indexer_topk_freq=period)
    if indexed != [*range(offset - 1), *range(offset - 1, model.layers, period)]:
        draft.needs.append(f"indexers in the layers {indexed}, which follow no period")


def _mamba(draft: Draft) -> None:
    settings = draft.model.settings
    if settings["time_step_limit"] in _NO_LIMIT:
        draft.accounts_for("time_step_limit")
    if settings["mamba_hidden_act"] in ("silu", "swish"):
        draft.accounts_for("mamba_hidden_act")


def nemotron(draft: Draft) -> None:
    _mamba(draft)
    if (
        draft.fields.get("mtp_num_layers") == 1
        and draft.model.settings["mtp_use_repeated_layer"] is not False
    ):
        draft.set(mtp_use_repeated_layer=True)
    draft.accounts_for("mtp_use_repeated_layer")
    draft.copy(mamba_chunk_size="chunk_size", fp32_residual_connection="residual_in_fp32")


def falcon(draft: Draft) -> None:
    draft.meets("layers with Mamba-2 beside")
    _mamba(draft)
    draft.copy(
        **FALCON, expand="mamba_expand", d_conv="mamba_d_conv",
        conv_bias="mamba_conv_bias", chunk_size="mamba_chunk_size", rmsnorm="mamba_rms_norm",
    )  # fmt: skip
    if not draft.fields.get("rmsnorm"):
        draft.drop("norm_before_gate")  # Megatron refuses it even without the norm
    elif draft.fields.get("norm_before_gate"):
        draft.needs.append("Mamba's norm before its gate")
