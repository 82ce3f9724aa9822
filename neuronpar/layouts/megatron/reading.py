"""What reading either format has in common: finding the model, and sorting out what is not its weights."""

from __future__ import annotations

import re
from collections.abc import Collection

from neuronpar.errors import CheckpointError, listing, plain
from neuronpar.layouts.binder import Binder
from neuronpar.layouts.contents import Contents
from neuronpar.layouts.disk import Hints
from neuronpar.layouts.megatron import names
from neuronpar.layouts.megatron.args import to_config
from neuronpar.layouts.megatron.args.from_config import Architecture
from neuronpar.layouts.megatron.args.saved import Args, count, effective
from neuronpar.models import Model

RANDOM_STATE = "random-number state is not converted"
EXTRA_STATE = "it holds no weights, only Transformer Engine's FP8 statistics if anything"
# With another value of one of these, the same shapes hold weights that mean something else.
_MEANING = (
    "num_layers", "hidden_size", "num_attention_heads", "num_query_groups", "kv_channels", "num_experts",
    "multi_latent_attention", "qk_head_dim", "qk_pos_emb_head_dim", "v_head_dim", "normalization",
    "layernorm_zero_centered_gamma", "rotary_interleaved", "attention_output_gate",
    "apply_residual_connection_post_layernorm",
)  # fmt: skip
# These may be changed on purpose after training, or be set by a model provider that `args` know nothing of.
_BEHAVIOUR = (
    "rotary_base", "rotary_percent", "layernorm_epsilon", "swiglu", "qk_l2_norm", "use_rope_scaling",
    "moe_router_topk", "moe_router_score_function", "moe_router_pre_softmax", "moe_router_topk_scaling_factor",
)  # fmt: skip


def find_model(hints: Hints, args: Args, root: str, has_head: bool) -> tuple[Model, list[str]]:
    """The model of the config, checked against `args`, or else the one that they describe; and warnings."""
    if not hints.config:
        model = to_config.model_of(args, root)
        return model, [
            f"{root} has no config.json, so a {model.model_type} config was derived from its args. It has "
            "no token ids, and nothing that a custom model provider did; --config gives the original"
        ]
    model = Model(hints.config)
    model.require_table("megatron")
    if has_head and not model.causal:
        model = Model(hints.config, with_head=True)
    if not args:
        return model, []
    theirs, ours = effective(args), effective(Architecture(model).values)

    def differing(among: Collection[str]) -> str:
        return listing(
            f"{name}={_shown(theirs[name])} where the config gives {ours[name]}"
            for name in among
            if name in theirs and name in ours and theirs[name] != ours[name]
        )

    if conflicts := differing(_MEANING):
        raise CheckpointError(
            f"the args saved in {root} have {conflicts}. A {model.model_type} model with this config "
            "would compute something else from these weights; give the config that belongs to them with --config"
        )
    warnings = []
    if conflicts := differing(_BEHAVIOUR):
        warnings.append(f"the model was saved with {conflicts}. The config is kept as it is")
    if (tokens := count(args, "vocab_size") or 0) > model.vocab:
        warnings.append(
            f"the model was saved with vocab_size={tokens}, but the config has {model.vocab}. The rows past "
            "that are left out as padding"
        )
    return model, warnings


def _shown(value: object) -> str:
    return str(value)[:40] if isinstance(value, (str, int, float, type(None))) else type(value).__name__


def no_embedding(where: str, stored: Collection[str]) -> CheckpointError:
    return CheckpointError(
        f"{where} has no {names.EMBEDDING}, so it is not a whole checkpoint of Megatron-Core's GPTModel. It "
        f"has: {listing(stored, 4) or 'no tensors'}"
    )


def finish(binder: Binder, warnings: list[str]) -> Contents:
    """Sorts out the unclaimed tensors that would otherwise be carried along, still cut and named for Megatron."""
    prediction = [name for name in binder.unclaimed if re.match(r"(\w+\.)?mtp\.", name)]
    for name in prediction:
        del binder.unclaimed[name]
    if prediction:
        binder.left_out["mtp.*"] = "Megatron's multi-token prediction layers are not converted"
        warnings.append(
            f"{len(prediction)} tensors of multi-token prediction, such as {plain(prediction[0])}, are left "
            "out. The main model is complete without them"
        )
    contents = binder.finish()
    if binder.unclaimed and binder.model.multimodal:
        raise CheckpointError(
            f"only the language model of a Megatron checkpoint can be converted, but this one also has "
            f"{listing(binder.unclaimed)}. Give the text_config alone with --config, and --drop the rest"
        )
    return contents.said(warnings=warnings)
