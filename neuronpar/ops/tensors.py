"""Where the elements of a NumPy array or a CPU torch tensor lie, and how to allocate either."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

from neuronpar import _core, cgroups
from neuronpar._core import same_bytes
from neuronpar.dtypes import BY_NAME, DType

__all__ = ["Description", "describe", "empty", "framework_of", "mark_written", "same_bytes"]

# No checkpoint format here stores complex128, but the kernels can move it.
_DTYPES = {"complex128": DType("complex128", 16, 4, ""), **BY_NAME}


class Description(NamedTuple):
    address: int  # of the first element; valid while the tensor lives and is not resized
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # bytes
    writable: bool


def framework_of(x: object) -> str:
    """Either "numpy" or "torch". Imports neither: a tensor's library is already loaded."""
    for framework, kind in (("numpy", "ndarray"), ("torch", "Tensor")):
        if isinstance(x, getattr(sys.modules.get(framework), kind, ())):
            return framework
    raise TypeError(f"expected a NumPy array or a torch tensor, not {type(x).__name__}")


def describe(x: object) -> Description:
    """Raises TypeError or ValueError unless the values of `x` are exactly the bytes described."""
    return _describe_array(x) if framework_of(x) == "numpy" else _describe_torch(x)


def empty(shape: Sequence[int], dtype: DType, framework: str = "numpy") -> Any:
    """An uninitialized, contiguous array or tensor that owns its memory, on huge pages where possible."""
    result: Any
    if framework == "numpy":
        import numpy

        result = numpy.empty(tuple(shape), dtype.numpy())
    elif framework == "torch":
        import torch

        result = torch.empty(tuple(shape), dtype=getattr(torch, dtype.name), device="cpu")
    else:
        raise ValueError(f"framework must be 'numpy' or 'torch', not {framework!r}")
    _core.advise_huge_pages(result)
    return result


def mark_written(*tensors: Any) -> None:
    """Tells autograd that tensors change in place. For those who write through an address."""
    for x in tensors:
        if framework_of(x) == "torch" and not x.is_inference():
            _torch().autograd.graph.increment_version(x)


@cache
def _dtype_of(dtype: object) -> DType:
    name = str(dtype).removeprefix("torch.")
    if name not in _DTYPES:
        raise TypeError(f"tensors of type {name} are not supported; use one of {', '.join(sorted(_DTYPES))}")
    return _DTYPES[name]


def _describe_array(x: Any) -> Description:
    if not x.dtype.isnative:
        raise TypeError(
            f"an array of type {x.dtype} is not in this machine's byte order; "
            "convert it with x.astype(x.dtype.newbyteorder('='))"
        )
    if isinstance(x, getattr(sys.modules.get("numpy.ma"), "MaskedArray", ())):
        raise TypeError("a masked array would lose its mask; pass x.filled() or x.data")
    return Description(x.ctypes.data, _dtype_of(x.dtype), x.shape, x.strides, x.flags.writeable)


def _describe_torch(x: Any) -> Description:
    torch = _torch()
    is_wrapper = type(x).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if is_wrapper or isinstance(x, torch.nn.parameter.UninitializedTensorMixin):
        raise TypeError(
            f"a {type(x).__name__} does not hold its values as plain memory; "
            "pass a plain tensor, such as a DTensor's to_local()"
        )
    if x.is_nested or x.layout != torch.strided:
        kind = "nested" if x.is_nested else x.layout
        raise TypeError(f"a {kind} tensor is not supported; pass a dense one")
    shape, dtype = tuple(x.shape), _dtype_of(x.dtype)
    if not x.is_cpu:
        raise ValueError(f"a tensor of shape {shape} is on device {x.device}; it must be on the CPU")
    if x.is_conj() or x.is_neg():
        raise ValueError(
            f"a tensor of shape {shape} is a lazily conjugated or negated view; "
            "pass x.resolve_conj().resolve_neg()"
        )
    strides = tuple(stride * dtype.size for stride in x.stride())
    if 0 in shape:
        return Description(0, dtype, shape, strides, True)
    try:
        storage = x.untyped_storage()
        base, held = storage.data_ptr(), storage.nbytes()
    except RuntimeError:  # the wrappers of vmap and its kin
        base = held = 0
    start = x.storage_offset() * dtype.size
    needed = start + dtype.size + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
    if not base or held < needed:
        raise ValueError(
            f"a tensor of shape {shape} needs {needed} bytes of storage but has {held if base else 0}; "
            "if a sharding wrapper has freed it, gather it first"
        )
    return Description(base + start, dtype, shape, strides, True)


@cache
def _torch() -> Any:
    """torch, once the extension knows how to read its plain tensors without calling `describe`."""
    import torch

    dlpack_api = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
    # Every torch with that API has this function too, in the form that takes a tuple.
    quick_mark = dlpack_api and getattr(torch._C, "_increment_version", None)
    _core.bind_torch(
        (torch.Tensor, torch.nn.Parameter), dlpack_api, quick_mark or (lambda tensors: mark_written(*tensors))
    )
    return torch


_core.bind_describe(describe)
cgroups.bound_threads()
