"""The settings of models with delta nets, Mamba-2 or an indexer."""

from __future__ import annotations

from neuronpar.layouts.megatron.args.known import FALCON
from neuronpar.layouts.megatron.bridge.draft import Draft


def indexer(draft: Draft) -> None:
    draft.set(dsa_indexer_rotate_activation=False)


def nemotron(draft: Draft) -> None:
    if (
        draft.fields.get("mtp_num_layers") == 1
        and draft.model.settings["mtp_use_repeated_layer"] is not False
    ):
        draft.set(mtp_use_repeated_layer=True)
    draft.accounts_for("mtp_use_repeated_layer")
    draft.copy(mamba_chunk_size="chunk_size", fp32_residual_connection="residual_in_fp32")


def falcon(draft: Draft) -> None:
    draft.meets("layers with Mamba-2 beside")
    draft.copy(
        **FALCON, expand="mamba_expand", d_conv="mamba_d_conv",
        conv_bias="mamba_conv_bias", chunk_size="mamba_chunk_size", rmsnorm="mamba_rms_norm",
    )  # fmt: skip
    if not draft.fields.get("rmsnorm"):
        draft.drop("norm_before_gate")  # Megatron refuses it even without the norm
    elif draft.fields.get("norm_before_gate"):
        draft.needs.append("Mamba's norm before its gate")
