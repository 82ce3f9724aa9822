"""The walk that pairs each Megatron tensor with Hugging Face's, written once for both directions."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

from torch import Tensor
from torch.nn import Module

from neuronpar.compat.synchronizer import parts
from neuronpar.compat.synchronizer.base import BaseSynchronizer, ParamType
from neuronpar.compat.synchronizer.hf_model import unfuse_experts
from neuronpar.compat.synchronizer.parts import Patch, Seat
from neuronpar.errors import LayoutError, listing

EXPERT_TYPES = (ParamType.MOE_COLUMN, ParamType.MOE_ROW, ParamType.MOE_GATE_UP, ParamType.MOE_DOWN)
_VOCABULARIES = ("word_embeddings.weight", "output_layer.weight")
# Qwen's vision towers store all of Q, then K, then V, and Pai's packages pass each rank's shard in that order.
_VISION_QKV = (".attn.qkv.weight", ".attn.qkv.bias")


def _find(module: Any, *paths: str) -> Any:
    """The first of the dotted `paths` that exists, or None. Transformer Engine's absent biases are empty."""
    for path in paths:
        found = module
        for name in path.split("."):
            found = getattr(found, name, None)
        if found is not None and not (isinstance(found, Tensor) and found.numel() == 0):
            return found
    return None


class PairedSynchronizer(BaseSynchronizer):
    """The hooks, which take the Megatron side first. They follow the modules that exist, not `args`."""

    _transformer_impls = ("transformer_engine", "local")

    @abstractmethod
    def _pair(self, tensor: Any, handle: Any, param_type: ParamType) -> None:
        """Calls `copy` in this synchronizer's direction."""

    def build_hf_mapping(self) -> None:
        unfuse_experts(self._hfmodel)
        super().build_hf_mapping()

    def sync_params(self, mg_model: Any = None, hf_model: Any = None) -> None:
        layers = (self._mgmodel if mg_model is None else mg_model).decoder.layers
        mapped = list(self._build_pipeline_parallel_mapping().values())
        held = [layer.layer_number - 1 for layer in layers if hasattr(layer, "layer_number")]
        if len(layers) != len(mapped) or (held and held != mapped):
            raise LayoutError(
                f"stage {self.pp_rank} holds layers {held or len(layers)}, but args give it {mapped}; "
                "only decoder_first_pipeline_num_layers and decoder_last_pipeline_num_layers may shape the "
                "stages here, while neuronpar.convert also handles virtual stages"
            )
        super().sync_params(mg_model, hf_model)

    def set_preprocess_state(self, mg_model: Any = None, hf_model: Any = None) -> None:
        """The embedding."""
        mg_model, decoder = self._ends(mg_model, hf_model)
        self._pair(mg_model.embedding.word_embeddings.weight, decoder.embed_tokens.weight, ParamType.COLUMN)

    def set_postprocess_state(
        self, mg_model: Any = None, hf_model: Any = None, is_mamba: bool = False
    ) -> None:
        """The last norm and the output layer."""
        mg_model, decoder = self._ends(mg_model, hf_model)
        norm = mg_model.decoder.final_norm if is_mamba else mg_model.decoder.final_layernorm
        self._pair_module(norm, decoder.norm)
        tied = mg_model.share_embeddings_and_output_weights
        head = mg_model.shared_embedding_or_output_weight() if tied else mg_model.output_layer.weight
        self._pair(head, self._hfmodel.lm_head.weight, ParamType.COLUMN)

    def set_layer_state(self, layer: Any, hf_layer: Any) -> None:
        """One transformer layer."""
        attn, hf_mlp = layer.self_attention, _find(hf_layer, "mlp", "block_sparse_moe")
        self._pair_norm(_find(attn, "linear_qkv"), _find(layer, "input_layernorm"), hf_layer.input_layernorm)
        if hasattr(attn, "linear_kv_down_proj"):
            self.set_mla_selfattn_state(attn, hf_layer.self_attn)
        else:
            self.set_selfattn_state(attn, hf_layer.self_attn)
        fc1, norm = _find(layer.mlp, "linear_fc1"), _find(layer, "pre_mlp_layernorm")
        self._pair_norm(fc1, norm, hf_layer.post_attention_layernorm)
        if hasattr(layer.mlp, "router"):
            self.set_moe_layer_state(layer.mlp, hf_mlp)
        else:
            self.set_mlp_state(layer.mlp, hf_mlp)

    def set_selfattn_state(self, attn: Any, hf_attn: Any) -> None:
        """Attention with fused Q, K and V."""
        self._pair_module(_find(attn, "q_layernorm"), _find(hf_attn, "q_norm"))
        self._pair_module(_find(attn, "k_layernorm"), _find(hf_attn, "k_norm"))
        projections = (hf_attn.q_proj, hf_attn.k_proj, hf_attn.v_proj)
        self._pair_module(attn.linear_qkv, projections, ParamType.QKV_W)
        self._pair_module(attn.linear_proj, hf_attn.o_proj, ParamType.ROW)

    def set_mla_selfattn_state(self, attn: Any, hf_attn: Any) -> None:
        """Multi-latent attention."""
        self._pair_module(_find(attn, "linear_q_proj"), _find(hf_attn, "q_proj"), ParamType.COLUMN)
        for name, hf_name in (("q", "q_a_proj"), ("kv", "kv_a_proj_with_mqa")):
            down, up = _find(attn, f"linear_{name}_down_proj"), _find(attn, f"linear_{name}_up_proj")
            hf_down = _find(hf_attn, hf_name)
            # Whether ranks share the down projection depends on Megatron's version and spec.
            whole = down is None or hf_down is None or down.weight.shape == hf_down.weight.shape
            self._pair_module(down, hf_down, ParamType.UNIQUE if whole else ParamType.COLUMN)
            self._pair_module(up, _find(hf_attn, f"{name}_b_proj"), ParamType.COLUMN)
            self._pair_norm(up, _find(attn, f"{name}_layernorm"), _find(hf_attn, f"{name}_a_layernorm"))
        self._pair_module(attn.linear_proj, hf_attn.o_proj, ParamType.ROW)

    def set_mlp_state(self, mlp: Any, hf_mlp: Any, expert_id: int | str = "") -> None:
        """A dense MLP, or the local expert `expert_id`: `mlp` itself or one of those grouped in it."""
        routed = expert_id != ""
        suffix = str(expert_id) if hasattr(mlp.linear_fc1, f"weight{expert_id}") else ""
        if mlp.config.gated_linear_unit:
            first = (_find(hf_mlp, "gate_proj", "w1"), _find(hf_mlp, "up_proj", "w3"))
            kind = ParamType.MOE_GATE_UP if routed else ParamType.GATE_UP
        else:
            first = _find(hf_mlp, "linear_fc1")
            kind = ParamType.MOE_COLUMN if routed else ParamType.COLUMN
        self._pair_module(mlp.linear_fc1, first, kind, suffix)
        second = _find(hf_mlp, "down_proj", "w2", "linear_fc2")
        self._pair_module(mlp.linear_fc2, second, ParamType.MOE_ROW if routed else ParamType.ROW, suffix)

    def set_moe_layer_state(self, moe: Any, hf_moe: Any) -> None:
        """The router, this rank's experts and the shared expert."""
        self._pair_module(moe.router, hf_moe.gate)
        bias = _find(moe.router, "expert_bias")
        self._pair_if_any(bias, [_find(hf_moe.gate, "e_score_correction_bias")], ParamType.UNIQUE)
        if hasattr(moe.experts, "local_experts"):
            self.set_sequential_mlp_state(moe.experts, hf_moe.experts)
        elif hasattr(moe.experts, "linear_fc1"):
            self.set_group_mlp_state(moe.experts, hf_moe.experts)
        else:
            raise NotImplementedError(
                f"{type(moe.experts).__name__} experts are not supported; "
                "use sequential experts or Transformer Engine's grouped GEMM"
            )
        shared, hf_shared = _find(moe, "shared_experts"), _find(hf_moe, "shared_experts", "shared_expert")
        if shared is not None:
            self.set_mlp_state(shared, hf_shared)
        elif hf_shared is not None:
            self._pair_if_any(None, list(hf_shared.parameters()), ParamType.UNIQUE)
        gate = _find(shared, "gate_weight")
        self._pair_if_any(gate, [_find(hf_moe, "shared_expert_gate.weight")], ParamType.UNIQUE)

    def set_sequential_mlp_state(self, experts: Any, hf_experts: Any) -> None:
        """Experts that are one module each."""
        for local, number in self._build_expert_parallel_mapping().items():
            self.set_mlp_state(experts.local_experts[local], hf_experts[number], expert_id=local)

    def set_group_mlp_state(self, experts: Any, hf_experts: Any) -> None:
        """Experts that share a module, under grouped GEMM."""
        for local, number in self._build_expert_parallel_mapping().items():
            self.set_mlp_state(experts, hf_experts[number], expert_id=local)

    def _ends(self, mg_model: Any, hf_model: Any) -> tuple[Any, Any]:
        """Subclasses pass the whole Hugging Face model, its decoder, or nothing."""
        hf_model = self._hfmodel if hf_model is None else hf_model
        return self._mgmodel if mg_model is None else mg_model, getattr(hf_model, "model", hf_model)

    def _pair_norm(self, linear: Any, norm: Any, hf_norm: Any) -> None:
        """A norm that Transformer Engine keeps inside `linear`, and the local spec in `norm`."""
        for name in ("weight", "bias"):
            fused = _find(linear, f"layer_norm_{name}")
            tensor = _find(norm, name) if fused is None else fused
            self._pair_if_any(tensor, [_find(hf_norm, name)], ParamType.UNIQUE)

    def _pair_module(
        self, module: Any, hf_modules: Any, kind: ParamType = ParamType.UNIQUE, suffix: str = ""
    ) -> None:
        """The weight and bias of a module, against one Hugging Face module or a tuple of them."""
        hf_modules = hf_modules if isinstance(hf_modules, tuple) else (hf_modules,)
        bias_kind = {
            ParamType.ROW: ParamType.UNIQUE,
            ParamType.MOE_ROW: ParamType.UNIQUE,
            ParamType.QKV_W: ParamType.QKV_B,
        }.get(kind, kind)
        for name, param_type in (("weight", kind), ("bias", bias_kind)):
            self._pair_if_any(
                _find(module, name + suffix), [_find(hf, name) for hf in hf_modules], param_type
            )

    def _pair_if_any(self, tensor: Any, handles: Sequence[Any], param_type: ParamType) -> None:
        """A tensor that only one model has would make them compute different things."""
        found = tuple(handle for handle in handles if handle is not None)
        if tensor is None and found:
            raise LayoutError(f"the Megatron model has no place for {self._names(found)}; check its config")
        if tensor is not None and len(found) < len(handles):
            raise LayoutError(
                f"the Hugging Face model has nothing for {self._names([tensor])}; check Megatron's config"
            )
        if found:
            self._pair(tensor, found if len(found) > 1 else found[0], param_type)

    @cached_property
    def _mg_names(self) -> dict[Tensor, str]:
        state = self._mgmodel.state_dict(keep_vars=True) if isinstance(self._mgmodel, Module) else {}
        return {tensor: name for name, tensor in state.items() if isinstance(tensor, Tensor)}

    def _names(self, tensors: Sequence[Tensor]) -> str:
        return listing(
            self._hf_params_to_key.get(tensor)
            or self._mg_names.get(tensor)
            or f"a {list(tensor.shape)} tensor"
            for tensor in tensors
        )

    def _parts(self, tensor: Tensor, wholes: Sequence[Tensor], param_type: ParamType) -> list[Patch]:
        """Where this rank's `tensor` lies in `wholes`."""
        try:
            return list(self._cut(tensor, wholes, param_type))
        except ValueError as error:
            raise LayoutError(
                f"{self._names(wholes)} and {self._names([tensor])} do not pair as {param_type}: {error}"
            ) from None

    def _cut(self, tensor: Tensor, wholes: Sequence[Tensor], kind: ParamType) -> Iterator[Patch]:
        shard, whole = tensor.detach(), wholes[0]
        share = (
            Seat(self.etp_rank, self.etp_size) if kind in EXPERT_TYPES else Seat(self.tp_rank, self.tp_size)
        )
        match kind, len(wholes):
            case ParamType.UNIQUE, 1:
                return parts.along(shard, whole, 0, parts.ALL)
            case ParamType.COLUMN, 1 if self._mg_names.get(tensor, "").endswith(_VOCABULARIES):
                return parts.vocabulary(shard, whole, share)
            case ParamType.MOE_GATE_UP | ParamType.MOE_DOWN, 1 if whole.ndim == 3:
                return parts.stacked_experts(shard, whole, Seat(self.ep_rank, self.ep_size), share)
            case ParamType.COLUMN | ParamType.MOE_COLUMN, 1:
                return parts.along(shard, whole, 0, share)
            case ParamType.ROW | ParamType.MOE_ROW | ParamType.MOE_DOWN, 1:
                return parts.along(shard, whole, 1, share)
            case (ParamType.GATE_UP | ParamType.MOE_GATE_UP, 2) | (ParamType.MERGED_LINEAR, _):
                return parts.merged(shard, wholes, share)
            case ParamType.QKV_W | ParamType.QKV_B, 3:
                heads = self.args.num_attention_heads
                grouped = getattr(self.args, "group_query_attention", True)
                groups = (grouped and getattr(self.args, "num_query_groups", None)) or heads
                return parts.fused_qkv(shard, wholes, heads, groups, share)
            case ParamType.QKV_W | ParamType.QKV_B, 1 if self._names([whole]).endswith(_VISION_QKV):
                return parts.by_group(shard.unflatten(0, (3, -1)).transpose(0, 1), whole, share)
            case ParamType.QKV_W | ParamType.QKV_B, 1:
                return parts.by_group(shard.unsqueeze(1), whole, share)
            case ParamType.QGKV_W, 1:
                return parts.by_group(shard, whole, share)
        raise ValueError(f"that type does not take {len(wholes)} Hugging Face tensors")
