"""The `args` under which Megatron computes what a Hugging Face config describes."""

from __future__ import annotations

from collections.abc import Mapping
from math import isfinite
from typing import Any

from neuronpar.errors import CheckpointError, listing
from neuronpar.layouts.megatron import fit
from neuronpar.layouts.megatron.args import config_keys, mixers
from neuronpar.models import Model, Role, Row
from neuronpar.models.config import family_of

# The arguments that are saved to describe the model, each with the default of Megatron's parser.
DEFAULTS: dict[str, Any] = {
    "num_layers": None, "hidden_size": None, "ffn_hidden_size": None, "num_attention_heads": None,
    "group_query_attention": False, "num_query_groups": 1, "kv_channels": None, "max_position_embeddings": None,
    "untie_embeddings_and_output_weights": False, "add_bias_linear": True, "add_qkv_bias": False,
    "normalization": "LayerNorm", "layernorm_epsilon": 1e-5, "layernorm_zero_centered_gamma": False,
    "apply_residual_connection_post_layernorm": False,
    "swiglu": False, "squared_relu": False, "quick_geglu": False, "bias_gelu_fusion": True,
    "glu_linear_offset": 0.0, "activation_func_clamp_value": None,
    "qk_layernorm": False, "qk_l2_norm": False, "softmax_type": "vanilla", "attention_output_gate": False,
    "window_size": None, "window_attn_skip_freq": None, "experimental_attention_variant": None,
    "position_embedding_type": "learned_absolute", "rotary_base": 10000, "rotary_percent": 1.0,
    "rotary_interleaved": False, "use_rope_scaling": False, "rope_scaling_factor": 8.0, "no_rope_freq": None,
    "rotary_seq_len_interpolation_factor": None,
    "multi_latent_attention": False, "q_lora_rank": None, "kv_lora_rank": 32, "qk_head_dim": 128,
    "qk_pos_emb_head_dim": 64, "v_head_dim": 128, "rope_type": None, "rotary_scaling_factor": 1.0,
    "mscale": 1.0, "mscale_all_dim": 0.0,
    "num_experts": None, "moe_layer_freq": 1, "moe_ffn_hidden_size": None, "moe_router_topk": 2,
    "moe_router_score_function": "softmax", "moe_router_pre_softmax": False,
    "moe_router_enable_expert_bias": False, "moe_router_num_groups": None, "moe_router_group_topk": None,
    "moe_router_topk_scaling_factor": None, "moe_apply_probs_on_input": False, "moe_latent_size": None,
    "moe_shared_expert_intermediate_size": None, "moe_shared_expert_gate": False,
    "spec": None, "hybrid_override_pattern": None, "heterogeneous_layers_config_path": None,
}  # fmt: skip
# Our own addition to saved `args`: what they leave to the model provider.
NEEDS = "model_provider_needs"

_TANH_GELU = ("gelu_new", "gelu_pytorch_tanh", "gelu_fast")
LLAMA3_ROPE = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
YARN_ROPE = {"original_max_position_embeddings": 4096, "beta_fast": 32.0, "beta_slow": 1.0, "truncate": True}


def effect_of(keys: Mapping[str, Any]) -> str:
    stated = (f"{str(key)[:80]}={config_keys.shown(value)}" for key, value in keys.items())
    return f"the effect, if any, of the config's {listing(stated, 40)}"


class Architecture:
    """A model in Megatron's terms: `values` for all of `DEFAULTS`, and the `needs` that no flag can meet.

    `provided` are the settings by which a model provider would meet those needs, where Megatron has any.
    """

    def __init__(self, model: Model) -> None:
        self.values = dict(DEFAULTS)
        self.needs: list[str] = []
        self.provided: dict[str, Any] = {}
        self.unaccounted: dict[str, Any] = {}  # the config's keys that `needs` asks about
        self._model, self._settings = model, model.settings
        self._roles, self._traits = model.roles, model.family.traits
        self._set = self.values.update
        try:
            self._body()
            self._activation()
            self._attention()
            self._window()
            self._positions()
            if model.experts:
                self._experts()
            self._set(mixers.values(model))
            self.needs += mixers.needs(model)
        except (TypeError, ValueError, AttributeError, KeyError, ArithmeticError) as error:
            raise CheckpointError(
                f"a setting in the config is missing or has the wrong type: {error}"
            ) from error
        for name, value in self.values.items():
            if isinstance(value, float) and not isfinite(value):
                raise CheckpointError(f"the config gives {name}={value}, which must be a finite number")
        self._unaccounted(config_keys.unaccounted(model.family, family_of(model.config)[1]))

    def _unaccounted(self, keys: Mapping[str, Any]) -> None:
        if keys:
            self.unaccounted.update(keys)
            self.needs.append(effect_of(keys))

    def _heeds(self, key: str, value: object) -> bool:
        """Whether the family is known to act on a key that some ignore, as it is if its defaults have it."""
        known = key in self._model.family.defaults
        if not known:
            self.needs.append(f"the effect of {key}={value}, if it has any in this family")
        return known

    def _own(self, key: str) -> Any:
        """A setting that only the families with a default for it act on."""
        return self._settings[key] if key in self._model.family.defaults else None

    def _size_if_any(self, key: str) -> int | None:
        return None if self._settings[key] is None else self._settings.size(key)

    def _body(self) -> None:
        model, settings, biased = self._model, self._settings, fit.biased(self._model)
        self._set(
            num_layers=model.layers,
            hidden_size=settings.size("hidden_size"),
            ffn_hidden_size=settings.size("intermediate_size"),
            max_position_embeddings=self._size_if_any("max_position_embeddings"),
            untie_embeddings_and_output_weights=not model.tied,
            add_bias_linear=Role.OUT in biased,
            add_qkv_bias=Role.Q in biased,
            normalization="LayerNorm" if "layer_norm" in self._traits else "RMSNorm",
            layernorm_zero_centered_gamma="unit_offset_norm" in self._traits,
        )
        if settings["rms_norm_eps"] is None:
            self.needs.append("the norms' epsilon, which the config does not give as rms_norm_eps")
        else:
            self._set(layernorm_epsilon=float(settings["rms_norm_eps"]))
        self.needs += model.family.needs
        if "scaled_embedding" in self._traits:
            self.needs.append("embeddings multiplied by the square root of hidden_size")
        for role, module in ((Role.POST_ATTENTION_NORM, "linear_proj"), (Role.POST_MLP_NORM, "linear_fc2")):
            if role in self._roles:
                self.needs.append(f"a norm on the output of {module}, named {module}.post_layernorm")
        if Role.POST_ATTENTION_NORM in self._roles and Role.ATTENTION_NORM not in self._roles:
            self.needs.append("no norms before attention and the MLP")
        if self._own("use_parallel_residual"):
            self.needs.append("attention and the MLP side by side, both on the layer's input")
        for key, what in (
            ("attn_logit_softcapping", "attention scores"),
            ("final_logit_softcapping", "logits"),
        ):
            if settings[key]:
                self.needs.append(f"{what} capped with tanh at {settings.explain(key)}")
        for key in ("attn_logit_softcapping", "final_logit_softcapping", "attention_chunk_size"):
            self.provided[key] = settings[key]
        for row in model.family.rows:
            if (
                row.shape
                and row.role in self._roles - {Role.ROUTER_CORRECTION}
                and not self._has_latent_experts(row)
            ):
                sizes = settings.explain(*row.shape)
                self.needs.append(f"a module for {row.name} of its own shape{f' ({sizes})' if sizes else ''}")
        if len({kind.name for kind in model.kinds}) > 1 and not self._roles & mixers.SIZES.keys():
            self.needs.append(
                f"layers of the kinds {listing((kind.name for kind in model.kinds), model.layers)}"
            )
        if Role.MAMBA_IN in self._roles and not model.family.kind:
            self.needs.append("layers with Mamba-2 beside attention, as mamba_mixer")
        if model.head is None:
            self.needs.append("a model without output_layer, since its config names no causal language model")

    def _has_latent_experts(self, row: Row) -> bool:
        """Whether the row's shape is only for `moe_latent_size`, which Megatron has too."""
        return "moe_latent_size" in self._model.family.defaults and row.roles[0].scope in ("sparse", "expert")

    def _activation(self) -> None:
        name = self._settings["hidden_act"]
        if name == "gelu" and "gelu_is_tanh" in self._traits:
            name = "gelu_pytorch_tanh"
        gated = bool(self._roles & {Role.GATE, Role.EXPERT_GATE})
        if "clamped_swiglu" in self._traits:
            limit = float(self._settings["swiglu_limit"])
            self._set(quick_geglu=True, glu_linear_offset=1.0, activation_func_clamp_value=limit)
        elif gated and name in ("silu", "swish"):
            self._set(swiglu=True)
        elif not gated and name == "relu2":
            self._set(squared_relu=True, bias_gelu_fusion=False)  # which Megatron refuses with any but GELU
        elif not gated and (name == "gelu" or (name in _TANH_GELU and self.values["add_bias_linear"])):
            self._set(bias_gelu_fusion=name != "gelu")  # the fused kernel is the tanh approximation
        else:
            self.needs.append(f"gated_linear_unit={gated} with the activation {name}")

    def _attention(self) -> None:
        model, settings = self._model, self._settings
        self._set(
            num_attention_heads=model.heads,
            qk_layernorm=bool(self._roles & {Role.Q_NORM, Role.KV_DOWN_NORM}),
            softmax_type="learnable" if Role.SINKS in self._roles else "vanilla",
        )
        if Role.KV_UP in self._roles:
            self._set(
                multi_latent_attention=True,
                q_lora_rank=settings.size("q_lora_rank") if settings["q_lora_rank"] else None,
                kv_lora_rank=settings.size("kv_lora_rank"),
                qk_head_dim=settings.size("qk_nope_head_dim"),
                qk_pos_emb_head_dim=settings.size("qk_rope_head_dim"),
                v_head_dim=settings.size("v_head_dim"),
            )
            self.provided["attention_latent_norm_epsilon"] = 1e-6  # transformers ignores rms_norm_eps there
        else:
            self._set(kv_channels=model.head_dim)
            if model.kv_heads != model.heads:
                self._set(group_query_attention=True, num_query_groups=model.kv_heads)
        if settings["query_pre_attn_scalar"] not in (None, model.head_dim):
            self.provided["softmax_scale"] = settings["query_pre_attn_scalar"] ** -0.5
        if settings["scale_attn_weights"] is False:
            self.provided["softmax_scale"] = 1.0
        if "softmax_scale" in self.provided:
            self.needs.append(f"softmax_scale={self.provided['softmax_scale']}")
        if "qk_norm_after_rope" in self._traits:
            self.needs.append("q_layernorm and k_layernorm after RoPE")
        if settings["scale_attn_by_inverse_layer_idx"]:
            self.needs.append("attention scores divided by the layer's number")

    def _window(self) -> None:
        settings = self._settings
        size, layers = settings["sliding_window"], range(self._model.layers)
        if not size or settings["use_sliding_window"] is False:
            return
        if size >= (settings["max_position_embeddings"] or size + 1):
            return
        if not self._heeds("sliding_window", size):
            return
        if settings["layer_types"]:
            slides = [kind == "sliding_attention" for kind in settings["layer_types"]]
        else:
            slides = [self._slides(layer) for layer in layers]
        if any(slides):
            pattern = None if all(slides) else [int(slide) for slide in slides]
            self._set(window_size=(settings.size("sliding_window") - 1, 0), window_attn_skip_freq=pattern)

    def _slides(self, layer: int) -> bool:
        """Whether a layer has the window, in a config from before `layer_types`."""
        settings, known = self._settings, self._model.family.defaults
        boundary = settings["max_window_layers"] if "max_window_layers" in known else None
        if "sliding_window_pattern" in known:
            in_pattern = (layer + 1) % settings.size("sliding_window_pattern") != 0
            return in_pattern and (boundary is None or layer < boundary)
        return boundary is None or layer >= boundary

    def _positions(self) -> None:
        if Role.POSITIONS in self._roles:
            return
        if "no_positions" in self._traits:
            self._set(position_embedding_type="none")
            return
        settings, rope = self._settings, self._settings.rope()
        local = settings["rope_local_base_freq"]
        if rope.get("full_attention", {}) is None:  # those layers have none
            local, rope = None, {"rope_type": "default", **rope["sliding_attention"]}
        if "full_attention" in rope:
            local = rope.get("sliding_attention", {}).get("rope_theta", local)
            rope = {"rope_type": "default", "rope_theta": rope.get("rope_theta"), **rope["full_attention"]}
        if rope["rope_type"] == "deepseek_yarn":  # Sarvam's name for it
            rope["rope_type"] = "yarn"
        slides = not settings["layer_types"] or "sliding_attention" in settings["layer_types"]
        if local and slides and (local, "default") != (rope.get("rope_theta"), rope["rope_type"]):
            self.needs.append(f"unscaled RoPE with the base {local} in the sliding-window layers")
        if local:
            self.provided["rope_local_base_freq"] = local
        if beta := rope.pop("llama_4_scaling_beta", None):
            span = rope.get("original_max_position_embeddings")
            self.needs.append(f"queries multiplied by 1 + {beta} * log(1 + position // {span})")
        base, part = rope.get("rope_theta"), rope.get("partial_rotary_factor", 1.0)
        self._set(
            position_embedding_type="rope",
            rotary_base=int(base or DEFAULTS["rotary_base"]),
            rotary_percent=float(part) if part != 1 and self._heeds("partial_rotary_factor", part) else 1.0,
            rotary_interleaved="interleaved_rope" in self._traits,
        )
        if base != self.values["rotary_base"]:
            self.needs.append(
                f"rotary_base={base}" if base else "the RoPE base, which the config does not give"
            )
        stated = {key: value for key, value in rope.items() if value is not None}
        scaled = self._latent_rope(stated) if Role.KV_UP in self._roles else self._plain_rope(stated)
        if not scaled:
            shown = ", ".join(
                f"{key}={value}" for key, value in stated.items() if not isinstance(value, list)
            )
            self.needs.append(f"RoPE scaled as the config says ({shown})")
        else:
            known = config_keys.ROPE if self._model.multimodal else config_keys.ROPE | config_keys.MROPE
            self._unaccounted({key: value for key, value in stated.items() if key not in known})
        if stated["rope_type"] == "yarn":
            self._provide_yarn(stated)
        if settings["no_rope_layer_interval"] or self._own("no_rope_layers"):
            self._layers_without_rope()

    def _provide_yarn(self, rope: Mapping[str, Any]) -> None:
        rope = {
            **YARN_ROPE,
            "original_max_position_embeddings": self._settings["max_position_embeddings"],
            **rope,
        }
        shared = {key: rope[key] for key in ("original_max_position_embeddings", "beta_fast", "beta_slow")}
        if Role.KV_UP in self._roles:
            self.provided.update(shared)
            return
        self.provided.update(
            {f"yarn_{key}": value for key, value in shared.items()},
            position_embedding_type="yarn",
            yarn_rotary_scaling_factor=rope.get("factor"),
            yarn_correction_range_round_to_int=rope["truncate"],
            yarn_mscale=rope.get("mscale", 1.0),
            yarn_mscale_all_dim=rope.get("mscale_all_dim", 0.0),
        )

    def _plain_rope(self, rope: Mapping[str, Any]) -> bool:
        """Sets the flags that scale RoPE, and tells whether there are any for it."""
        if rope["rope_type"] == "llama3" and all(
            rope.get(key) == value for key, value in LLAMA3_ROPE.items()
        ):
            self._set(use_rope_scaling=True, rope_scaling_factor=float(rope["factor"]))
            if rope["factor"] != DEFAULTS["rope_scaling_factor"]:
                self.needs.append(
                    f"GPTModel(rope_scaling_factor={rope['factor']}), since Megatron-LM's own provider passes "
                    "--rope-scaling-factor on only in its newest releases, such as 0.21"
                )
            return True
        if rope["rope_type"] == "linear":
            factor, need = rope["factor"], f"GPTModel(seq_len_interpolation_factor={rope['factor']})"
            if factor == int(factor):  # the flag takes no other
                self._set(rotary_seq_len_interpolation_factor=int(factor))
                need += (
                    ", since Megatron-LM's own provider passes --rotary-seq-len-interpolation-factor on only in "
                    "its newest releases, such as 0.21"
                )
            self.needs.append(need)
            self.provided["rotary_seq_len_interpolation_factor"] = factor
        return rope["rope_type"] in ("default", "linear")

    def _latent_rope(self, rope: Mapping[str, Any]) -> bool:
        if self._settings["rope_interleave"] is False:
            self.needs.append("RoPE on halves of a head and not on adjacent pairs (rope_interleave=False)")
        self._set(rope_type="yarn" if rope["rope_type"] == "yarn" else "rope")
        if rope["rope_type"] != "yarn":
            return bool(rope["rope_type"] == "default")
        self._set(rotary_scaling_factor=float(rope["factor"]))
        if rope.get("mscale_all_dim"):  # without it, transformers ignores mscale too
            self._set(mscale=float(rope.get("mscale", 1.0)), mscale_all_dim=float(rope["mscale_all_dim"]))
        rope = {"original_max_position_embeddings": self._settings["max_position_embeddings"], **rope}
        return (
            all(rope.get(key, value) == value for key, value in YARN_ROPE.items())
            and "attention_factor" not in rope
            and bool(rope.get("mscale") or not rope.get("mscale_all_dim"))
        )

    def _layers_without_rope(self) -> None:
        """`no_rope_layers` has a 1 for each layer that does use RoPE."""
        settings, layers = self._settings, range(self._model.layers)
        uses = settings["no_rope_layers"] or [
            (layer + 1) % settings.size("no_rope_layer_interval") for layer in layers
        ]
        normed = bool(self._own("use_qk_norm"))
        skips = [int(not use) for use in uses[: len(layers)]]
        self._set(no_rope_freq=skips if any(skips) else None, qk_l2_norm=normed)
        if any(skips) and normed:
            self.needs.append("no L2 norm of Q and K in the layers without RoPE")
        if any(skips) and settings["attn_temperature_tuning"]:
            self.needs.append(
                "queries scaled by position in the layers without RoPE (attn_temperature_tuning)"
            )
        if 0 < (settings["attention_chunk_size"] or 0) < settings["max_position_embeddings"]:
            self.needs.append(
                f"attention within chunks of {settings['attention_chunk_size']} in the RoPE layers"
            )

    def _experts(self) -> None:
        model, settings = self._model, self._settings
        top, sigmoid = settings.size("num_experts_per_tok"), "sigmoid_router" in self._traits
        normalized = bool(self._traits & {"softmax_after_top_k", "normalized_router"}) or (
            bool(settings["norm_topk_prob"]) and "unnormalized_router" not in self._traits
        )
        scale = settings["routed_scaling_factor"]
        self._set(
            num_experts=model.experts,
            moe_ffn_hidden_size=settings.size("moe_intermediate_size"),
            moe_router_topk=top,
            moe_router_score_function="sigmoid" if sigmoid else "softmax",
            moe_router_pre_softmax=not (sigmoid or normalized),
            moe_router_enable_expert_bias=Role.ROUTER_CORRECTION in self._roles,
            moe_router_topk_scaling_factor=None if scale in (None, 1) else float(scale),
            moe_apply_probs_on_input="router_scales_input" in self._traits,
            moe_shared_expert_gate=Role.SHARED_SCALE in self._roles,
        )
        if len(model.sparse_layers) < model.layers:
            self._set(moe_layer_freq=[int(layer in model.sparse_layers) for layer in range(model.layers)])
        if Role.SHARED_UP in self._roles:
            self._set(moe_shared_expert_intermediate_size=settings.size("shared_expert_intermediate_size"))
        # Megatron makes the chosen experts' weights sum to 1 if there are several, and never if there is one.
        if normalized != (top > 1) and (sigmoid or normalized):
            self.needs.append(f"router weights that are {'' if normalized else 'not '}scaled to sum to 1")
        if "router_scales_input" in self._traits and top > 1:
            self.needs.append(
                f"router weights applied to the inputs of {top} experts, where Megatron allows 1"
            )
        if Role.ROUTER_CORRECTION in self._roles and "softmax_after_top_k" in self._traits:
            self.needs.append(
                "a router that adds expert_bias to softmax scores, which Megatron's own refuses"
            )
            self.provided["moe_router_score_function"] = "sigmoid"  # under which that router has the bias
        grouped = (settings["n_group"] or 1) > 1 and self._own("topk_method") != "greedy"
        if grouped and settings["topk_group"] != settings["n_group"]:
            groups, best = settings.size("topk_group"), 2 if sigmoid else 1
            self._set(moe_router_num_groups=settings.size("n_group"), moe_router_group_topk=groups)
            if top // groups != best:
                self.needs.append(
                    f"expert groups ranked by their best {best} scores, where Megatron sums {top // groups}"
                )
