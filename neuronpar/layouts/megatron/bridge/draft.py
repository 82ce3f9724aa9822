"""A model's settings under the names of Megatron-Bridge's config classes."""

from __future__ import annotations

from collections.abc import Mapping
from math import gcd, isfinite
from typing import Any

from neuronpar import dtypes
from neuronpar.dtypes import DType
from neuronpar.errors import CheckpointError
from neuronpar.layouts.megatron.args import mixers
from neuronpar.layouts.megatron.args.config_keys import shown
from neuronpar.layouts.megatron.args.from_config import DEFAULTS, Architecture, effect_of
from neuronpar.layouts.megatron.args.known import RENAMED
from neuronpar.layouts.megatron.options import MegatronOptions
from neuronpar.models import Model, Role
from neuronpar.models.config import PREDICTION_LAYERS

MODELS = "megatron.bridge.models."
# Arguments whose defaults differ between Bridge's classes, or from those of Megatron's parser.
_ALWAYS = ("add_bias_linear", "normalization", "layernorm_epsilon", "position_embedding_type", "rotary_base")
_LATENT = (
    "q_lora_rank", "kv_lora_rank", "qk_head_dim", "qk_pos_emb_head_dim", "v_head_dim", "rotary_scaling_factor",
)  # fmt: skip
# Arguments that the classes have in another form, or not at all.
_NO_FIELD = (
    "group_query_attention", "max_position_embeddings", "untie_embeddings_and_output_weights", "swiglu",
    "squared_relu", "quick_geglu", "bias_gelu_fusion", "rope_type",
)  # fmt: skip
_FIELDS = {
    argument: field
    for field, argument in RENAMED.items()
    if field in ("num_moe_experts", "rope_scaling", "seq_len_interpolation_factor")
}
# What `Architecture` leaves to a provider and every class has a field for.
_PROVIDED = (
    "softmax_scale", "attn_logit_softcapping", "rotary_seq_len_interpolation_factor", "yarn_", "beta_",
    "original_max_position_embeddings",
)  # fmt: skip
_ACTIVATIONS = {
    "silu": "torch.nn.functional.silu", "swish": "torch.nn.functional.silu", "relu": "torch.nn.functional.relu",
    "gelu": "torch.nn.functional.gelu", "relu2": "megatron.core.activations.squared_relu",
    **dict.fromkeys(("gelu_new", "gelu_pytorch_tanh", "gelu_fast"), "megatron.core.activations.fast_gelu"),
}  # fmt: skip
_QUICK_GELU = "megatron.core.fusions.fused_bias_geglu.quick_gelu"


def named(target: str) -> dict[str, Any]:
    """The function or type with this dotted name, itself and not its result."""
    return {"_target_": target, "_call_": False}


def is_numeric(value: object) -> bool:
    items = value if isinstance(value, (list, tuple)) else [value]
    return all(type(item) in (bool, int) or (type(item) is float and isfinite(item)) for item in items)


def numeric(key: str, value: Any) -> Any:
    """Bridge calls what a mapping names and expands `${...}` in a text, so a config supplies only numbers."""
    if value is not None and not is_numeric(value):
        raise CheckpointError(f"the config's {key} must be a finite number, not {shown(value)!r}")
    return value


class Draft:
    """The `fields` that any class would be given, and the `needs` that they do not meet. A class amends both."""

    def __init__(
        self, layout: MegatronOptions, model: Model, dtype: DType, predicting: int, stacked: bool
    ) -> None:
        self.layout, self.model, self.architecture = layout, model, Architecture(model)
        self.fields: dict[str, Any] = {}
        self.needs = list(self.architecture.needs)
        self.notes: list[str] = []
        self._unaccounted = dict(self.architecture.unaccounted)
        self.meets("the effect, if any,")
        self._arguments()
        self._body()
        self._layers(predicting, stacked)
        self._activation()
        self._rope()
        self._run(dtype)

    def set(self, **fields: Any) -> None:
        self.fields.update(fields)

    def drop(self, *fields: str) -> None:
        for name in fields:
            self.fields.pop(name, None)

    def copy(self, *same: str, **renamed: str) -> None:
        """Sets fields to the values of config keys, where the config or its class gives any."""
        for name, key in (dict(zip(same, same, strict=True)) | renamed).items():
            if (value := numeric(key, self.model.settings[key])) is not None:
                self.fields[name] = value
            self.accounts_for(key)

    def accounts_for(self, *keys: str) -> None:
        for key in keys:
            self._unaccounted.pop(self.model.settings.spelling(key), None)

    def unmet(self) -> list[str]:
        return [*self.needs, effect_of(self._unaccounted)] if self._unaccounted else self.needs

    def meets(self, *starts: str) -> None:
        """Strikes the needs that begin with one of these."""
        self.needs = [need for need in self.needs if not need.startswith(starts)]

    def _arguments(self) -> None:
        values = self.architecture.values
        always = (*_ALWAYS, *_LATENT) if values["multi_latent_attention"] else _ALWAYS
        stated: Mapping[str, Any] = {
            name: value for name, value in values.items() if name in always or value != DEFAULTS.get(name)
        } | {
            name: numeric(name, value)
            for name, value in self.architecture.provided.items()
            if name.startswith(_PROVIDED) and value is not None
        }
        self.fields = {_FIELDS.get(name, name): stated[name] for name in stated if name not in _NO_FIELD}
        self.meets("softmax_scale=", "attention scores capped", "GPTModel(")

    def _body(self) -> None:
        model, values = self.model, self.architecture.values
        latent = values["multi_latent_attention"]
        self.set(
            num_query_groups=model.heads if latent else model.kv_heads,
            kv_channels=values["qk_pos_emb_head_dim" if latent else "kv_channels"],
            share_embeddings_and_output_weights=model.tied,
        )
        self.copy(init_method_std="initializer_range", seq_length="max_position_embeddings")
        if model.experts:
            self._router()

    def _router(self) -> None:
        """Bridge's export writes these back into the config, so they are stated also where they change nothing."""
        settings = self.model.settings
        self.copy(moe_aux_loss_coeff="router_aux_loss_coef")
        if settings["n_group"] == settings["topk_group"]:
            self.copy(moe_router_num_groups="n_group", moe_router_group_topk="topk_group")
        if settings["routed_scaling_factor"] == 1:
            self.set(moe_router_topk_scaling_factor=1.0)
        if self.architecture.values["moe_router_score_function"] == "sigmoid":
            self.set(moe_router_dtype="fp32")

    def _layers(self, predicting: int, stacked: bool) -> None:
        model = self.model
        self.fields |= mixers.of_layout(self.layout, model, predicting)
        self.drop("spec")
        if model.family.prediction and not predicting and model.settings[PREDICTION_LAYERS]:
            self.notes.append(
                f"the config has {model.settings.explain(PREDICTION_LAYERS)}, but no prediction layers are written. "
                "A recipe that builds its model from that config needs mtp_num_layers=None"
            )
        if Role.DELTA_Q in model.roles:
            self.set(experimental_attention_variant="gdn")  # its name from Megatron-Core 0.21 on
        if not stacked:
            self.set(hetereogenous_dist_checkpoint=True)
        if pattern := self.fields.get("hybrid_layer_pattern"):
            main, *steps = pattern.split("/")
            self.set(is_hybrid_model=True)
            if self.layout.splits(model):
                self.set(moe_layer_freq=[int(letter == "E") for letter in main])
            if "G" in main:
                self.set(linear_attention_freq=[int(letter == "G") for letter in main])
            if steps:
                self.set(mtp_hybrid_override_pattern=steps[0])

    def _activation(self) -> None:
        model = self.model
        function = _ACTIVATIONS.get(str(model.settings["hidden_act"]))
        if self.architecture.values["quick_geglu"]:
            function = _QUICK_GELU
        self.set(gated_linear_unit=bool(model.roles & {Role.GATE, Role.EXPERT_GATE}))
        if function:
            self.set(activation_func=named(function))
            self.meets("gated_linear_unit=")

    def _rope(self) -> None:
        values, provided = self.architecture.values, self.architecture.provided
        if "yarn" not in (values["rope_type"], provided.get("position_embedding_type")):
            return
        rope = self.model.settings.rope()
        if not values["multi_latent_attention"]:
            self.set(position_embedding_type="yarn")
        elif rope.get("truncate") is False:
            return
        if rope.get("attention_factor") is None and bool(rope.get("mscale")) == bool(
            rope.get("mscale_all_dim")
        ):
            self.meets("RoPE scaled")

    def _run(self, dtype: DType) -> None:
        layout, model = self.layout, self.model
        rows = layout.vocab_rows(model)
        self.set(
            vocab_size=rows,
            make_vocab_size_divisible_by=gcd(rows, 128),
            params_dtype=named(f"torch.{dtype.name}"),
            bf16=dtype is dtypes.BFLOAT16,
            fp16=dtype is dtypes.FLOAT16,
            hidden_dropout=0.0,
            attention_dropout=0.0,
            tensor_model_parallel_size=layout.tp,
            pipeline_model_parallel_size=layout.pp,
        )
        self.copy("attention_dropout")
        if layout.pp > 1:
            self.set(
                pipeline_dtype=self.fields["params_dtype"],
                num_layers_in_first_pipeline_stage=layout.first_stage_layers,
                num_layers_in_last_pipeline_stage=layout.last_stage_layers,
            )
        if model.experts:
            self.set(expert_model_parallel_size=layout.ep, expert_tensor_parallel_size=layout.expert_tp)
