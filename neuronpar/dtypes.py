"""Element types, described without importing NumPy or torch."""

from __future__ import annotations

from typing import Any, NamedTuple


class DType(NamedTuple):
    name: str  # as torch and ml_dtypes spell it
    size: int  # bytes
    code: int  # the core's npar_dtype; types that it only moves share a code per size
    tag: str  # as safetensors spells it

    @property
    def castable(self) -> bool:
        """Whether the core converts to and from this type."""
        return self.code >= FLOAT64.code

    def numpy(self) -> Any:
        import numpy

        name = "uint8" if self is FLOAT4_PAIR else self.name  # ml_dtypes has no packed type
        if hasattr(numpy, name):
            return numpy.dtype(name)
        import ml_dtypes  # which takes more than half a second

        return numpy.dtype(getattr(ml_dtypes, name))

    def __str__(self) -> str:
        return self.name


UINT8 = DType("uint8", 1, 0, "U8")
FLOAT64 = DType("float64", 8, 5, "F64")
FLOAT32 = DType("float32", 4, 6, "F32")
BFLOAT16 = DType("bfloat16", 2, 7, "BF16")
FLOAT16 = DType("float16", 2, 8, "F16")
FLOAT8_E4M3FN = DType("float8_e4m3fn", 1, 9, "F8_E4M3")
FLOAT8_E5M2 = DType("float8_e5m2", 1, 10, "F8_E5M2")
FLOAT8_E8M0 = DType("float8_e8m0fnu", 1, 0, "F8_E8M0")  # powers of two, which serve as scales
FLOAT4_PAIR = DType("float4_e2m1fn_x2", 1, 0, "F4")  # an element is a byte with two values, as in torch
# Types of weights that are only ever copied.
UNCONVERTED = (
    DType("float8_e4m3fnuz", 1, 0, "F8_E4M3FNUZ"),
    DType("float8_e5m2fnuz", 1, 0, "F8_E5M2FNUZ"),
    FLOAT4_PAIR,
)

BY_NAME = {
    dtype.name: dtype
    for dtype in (
        FLOAT64,
        FLOAT32,
        BFLOAT16,
        FLOAT16,
        FLOAT8_E4M3FN,
        FLOAT8_E5M2,
        UINT8,
        DType("bool", 1, 0, "BOOL"),
        DType("int8", 1, 0, "I8"),
        FLOAT8_E8M0,
        *UNCONVERTED,
        DType("int16", 2, 1, "I16"),
        DType("uint16", 2, 1, "U16"),
        DType("int32", 4, 2, "I32"),
        DType("uint32", 4, 2, "U32"),
        DType("int64", 8, 3, "I64"),
        DType("uint64", 8, 3, "U64"),
        DType("complex64", 8, 3, "C64"),
    )
}
_SHORT = {"fp64": FLOAT64, "fp32": FLOAT32, "bf16": BFLOAT16, "fp16": FLOAT16}


def parse(value: object) -> DType:
    """Accepts "bf16", "bfloat16", and torch, NumPy or ml_dtypes types."""
    if isinstance(value, DType):
        return value
    name = str(getattr(value, "__name__", value)).removeprefix("torch.")
    dtype = _SHORT.get(name) or BY_NAME.get(name)
    if dtype is None:
        raise ValueError(f"unknown dtype {value!r}; use one of {', '.join([*_SHORT, *BY_NAME])}")
    return dtype
