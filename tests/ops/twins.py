"""Slow, obvious NumPy versions of the kernels, and arrays to try them on."""

import ml_dtypes
import numpy as np
from hypothesis import strategies as st

BF16, E4M3, E5M2 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
FLOATS = [np.dtype(t) for t in (np.float64, np.float32, BF16, np.float16, E4M3, E5M2)]
ONE_PER_SIZE = [np.dtype(t) for t in (np.uint8, BF16, np.float32, np.int64, np.complex128)]


def noise(shape, dtype, seed=0):
    """Random bit patterns, NaNs included."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    words = np.random.default_rng(seed).bit_generator.random_raw(size // 8 + 1)
    return words.view(np.uint8)[:size].view(dtype).reshape(shape)


def bits(x):
    return x.view(f"u{x.itemsize}")


def assert_same(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    same = actual.tobytes() == expected.tobytes()
    assert same


def assert_same_but_for_nan_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    with np.errstate(invalid="ignore"):
        is_nan = np.isnan(expected)
        np.testing.assert_array_equal(np.isnan(actual), is_nan)
    np.testing.assert_array_equal(bits(actual)[~is_nan], bits(expected)[~is_nan])


def cast(x, dtype):
    if x.dtype == dtype:
        return x.copy()
    with np.errstate(all="ignore"):
        single = x.astype(np.float32)
        return (np.clip(single, -448, 448) if dtype == E4M3 else single).astype(dtype)


def patterns(dtype):
    """Every pattern of a narrow type. For a wide one, those on and beside the narrow types' ties."""
    if dtype.itemsize <= 2:
        return np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype)
    upper = np.arange(1 << 16, dtype=np.uint32)[:, None] << 16
    lower = np.uint32([0, 1, 0x0FFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    singles = (upper | lower).ravel().view(np.float32)
    if dtype == np.float32:
        return singles
    with np.errstate(invalid="ignore"):
        return np.concatenate([singles[::3].astype(dtype) * (1 + 2.0**-40), noise(4096, dtype)])


def shard(x, sizes, axis, stride):
    ends = np.cumsum(sizes)[:-1] // stride
    runs = [np.split(run, ends, axis) for run in np.split(x, stride, axis)]
    return [np.concatenate(parts, axis) for parts in zip(*runs, strict=True)]


@st.composite
def shapes(draw, least_rank=0):
    """Up to two long axes, to fill vectors and tiles, among short ones."""
    long = draw(st.lists(st.integers(1, 150), min_size=least_rank, max_size=2))
    short = draw(st.lists(st.sampled_from([1, 2, 2, 3, 3, 0]), max_size=2))
    return tuple(draw(st.permutations(long + short)))


@st.composite
def layouts(draw, shape, dtype, broadcast=False):
    """An array of noise whose axes are permuted, stepped, reversed and padded, at any alignment."""
    order = draw(st.permutations(range(len(shape))))
    strides, start, span = [0] * len(shape), draw(st.sampled_from([0, 0, 1, 16])), dtype.itemsize
    for axis in order:
        step = draw(st.sampled_from([1, 1, 1, 2, -1, *([0] if broadcast else [])]))
        strides[axis] = step * span
        start += max(shape[axis] - 1, 0) * span * (step < 0)
        span = span * max(shape[axis] * abs(step), 1) + draw(st.sampled_from([0, 0, 0, 3, 8]))
    memory = noise(span + 16, np.uint8, draw(st.integers(0, 99))).copy()
    return np.ndarray(shape, dtype, memory, start, strides)
