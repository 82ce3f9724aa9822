"""What shows that an engine's tensors are not as it loaded them, though their names and shapes are."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from neuronpar.errors import LayoutError

# Latent attention keeps these beside `kv_b_proj`. They are views of it, unless a kernel wanted another form.
LATENT_VIEWS = ("W_UK_T", "W_UV")
_FROM_WEIGHTS = (
    *LATENT_VIEWS,
    "W_K",
    "W_UK_T_dcp_qrep",
    "W_UV_dcp",
    "_bf16x3_weight",
    "_combined_gate_weight",
)
_PLAIN_KERNELS = ("TRITON", "BATCHED_TRITON")


def require_as_loaded(modules: Iterable[Any], experts: range, paired: bool | None) -> None:
    """The caller takes the rank to have `experts` and, unless None, a gate and up that are `paired` or not."""
    for module in modules:
        if change := next(chain(_changes(module, experts), _other_cut(module, paired)), None):
            raise LayoutError(
                f"this vLLM model cannot be read or written in place: {change}. Sync through its own loader "
                "instead, with Sync(target=worker.reload_weights)"
            )


def _changes(module: Any, experts: range) -> Iterator[str]:
    if not _is_vllms(module):
        return
    kind, method = type(module).__name__, getattr(module, "quant_method", None)
    method = getattr(method, "old_quant_method", method)
    if method is not None and not _is_kind_of(method, "Unquantized"):
        yield f"its {kind} is quantized by {type(method).__name__}"
    if getattr(getattr(module, "cpu_linear", None), "__closure__", None):  # which holds the packed copy
        yield f"its {kind} is packed for the CPU's kernels"
    for name in _FROM_WEIGHTS:
        if (tensor := getattr(module, name, None)) is not None and not _is_view(tensor, module):
            yield f"its {kind} computes with {name}, a copy of weights"
    if hasattr(module, "w13_weight"):
        yield from _expert_changes(module, method, experts)


def _other_cut(module: Any, paired: bool | None) -> Iterator[str]:
    linear = getattr(module, "gate_up_proj", None)
    if paired is not None and _is_vllms(linear) and paired != _is_kind_of(linear, "MergedColumn"):
        yield f"its gate_up_proj is cut by {type(linear).__name__}, as with another model_impl or version of vLLM"


def _expert_changes(module: Any, method: Any, experts: range) -> Iterator[str]:
    if method.moe_kernel is not None and (kernel := method.unquantized_backend.name) not in _PLAIN_KERNELS:
        yield f"its experts are rearranged for the {kernel} kernels, which moe_backend='triton' would avoid"
    if module.moe_config.moe_parallel_config.enable_eplb:
        yield "its experts move between ranks to balance the load (enable_eplb)"
    if (slots := module._expert_map) is not None:
        own = [expert for expert, slot in enumerate(slots.tolist()) if slot >= 0]
        if own != list(experts):
            yield f"it has the experts {own}, where the layout and the Rank give {list(experts)}"


def _is_vllms(module: Any) -> bool:
    return any(one.__module__.startswith("vllm.") for one in type(module).__mro__)


def _is_kind_of(value: Any, start: str) -> bool:
    return any(one.__name__.startswith(start) for one in type(value).__mro__)


def _is_view(tensor: Any, module: Any) -> bool:
    weight = getattr(getattr(module, "kv_b_proj", None), "weight", None)
    return weight is not None and tensor.untyped_storage().data_ptr() == weight.untyped_storage().data_ptr()
