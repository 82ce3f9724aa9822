import mmap

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import neuronpar as npar
from neuronpar import dtypes
from neuronpar.ops import dequantize
from neuronpar.ops.tensors import describe, empty, same_bytes
from tests.ops import twins
from tests.ops.twins import BF16, E4M3, E5M2, FLOATS, ONE_PER_SIZE, assert_same, noise

per_isa = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


@per_isa
@given(st.data(), twins.shapes(), st.sampled_from(ONE_PER_SIZE))
def test_any_strides_copy_and_nothing_else_is_written(isa, data, shape, dtype):
    src = data.draw(twins.layouts(shape, dtype, broadcast=True))
    dst = data.draw(twins.layouts(shape, dtype))
    expected = dst.base.copy()
    start = dst.ctypes.data - dst.base.ctypes.data
    np.ndarray(shape, dtype, expected, start, dst.strides)[...] = src
    assert npar.copy(dst, src) is dst
    assert_same(dst.base, expected)


@per_isa
@given(st.data(), twins.shapes(), st.sampled_from(FLOATS), st.sampled_from(FLOATS))
def test_casts_fuse_with_any_strides(isa, data, shape, source, target):
    src = data.draw(twins.layouts(shape, source, broadcast=True))
    dst = data.draw(twins.layouts(shape, target))
    twins.assert_same_but_for_nan_bits(npar.copy(dst, src).flatten(), twins.cast(src.flatten(), target))


@pytest.mark.parametrize("source", FLOATS, ids=str)
def test_casts_of_every_pattern_round_to_nearest_even(source):
    src = twins.patterns(source)
    for target in FLOATS:
        twins.assert_same_but_for_nan_bits(
            npar.copy(np.empty(src.shape, target), src), twins.cast(src, target)
        )


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x,
        lambda x: x.T,
        lambda x: x[::-1, 3:-2],
        lambda x: x.reshape(3, -1)[:, 1:],
        lambda x: x.reshape(7, -1, 3).transpose(2, 0, 1),
    ],
    ids=["whole", "transposed", "inner", "long rows", "permuted"],
)
def test_large_copies_stream_on_several_threads(threads, view):
    src = view(noise((2100, 2101), np.uint32))
    assert np.array_equal(npar.copy(np.zeros(src.shape, np.uint32), src), src)


def test_positions_beyond_32_bits():
    rows, cols = 3, (1 << 31) + 5
    huge = np.frombuffer(mmap.mmap(-1, rows * cols, mmap.MAP_PRIVATE), np.uint8).reshape(rows, cols)
    corner = noise((rows, 100), np.uint8)
    npar.copy(huge[:, -100:], corner)
    assert_same(huge[:, -100:], corner)
    assert_same(npar.shard_of(huge.ravel(), [rows * cols - 100, 100], rank=1), corner[-1])


def test_disjoint_parts_of_one_array_copy():
    x = np.arange(48).reshape(6, 8)
    npar.copy(x[:, :4], x[:, 4:])
    npar.copy(x[::2], x[1::2])
    assert x.tolist() == [[8 * (row | 1) + 4 + col % 4 for col in range(8)] for row in range(6)]


def test_array_subclasses_are_read_in_place(tmp_path):
    mapped = np.memmap(tmp_path / "x", np.float32, "w+", shape=(4, 3))
    npar.copy(mapped, np.arange(12.0).reshape(3, 4).T)
    assert npar.shard_of(mapped, 4, 1).tolist() == [[1, 5, 9]]


@pytest.mark.parametrize("source", [E4M3, E5M2])
@pytest.mark.parametrize("block", [(128, 128), (1, 5000), (7, 1), (3, 50)])
def test_dequantize_multiplies_in_float32(isa, source, block):
    weight = noise((131, 290), source)
    grid = [-(-size // each) for size, each in zip(weight.shape, block, strict=True)]
    scales = np.random.default_rng(0).lognormal(-3, 4, grid).astype(np.float32)
    expanded = scales.repeat(block[0], 0).repeat(block[1], 1)[:131, :290]
    with np.errstate(all="ignore"):
        expected = (weight.astype(np.float32) * expanded).astype(BF16)
    twins.assert_same_but_for_nan_bits(dequantize(weight, scales, block), expected)
    twins.assert_same_but_for_nan_bits(dequantize(weight.T, scales.T, block[::-1]), expected.T)


@given(st.data(), twins.shapes(), st.sampled_from(ONE_PER_SIZE))
def test_same_bytes_ignores_strides_and_sees_one_bit(data, shape, dtype):
    a, b = data.draw(twins.layouts(shape, dtype, broadcast=True)), data.draw(twins.layouts(shape, dtype))
    b[...] = a
    assert same_bytes(a, b)
    if b.size:
        at = [data.draw(st.integers(0, size - 1)) for size in shape]
        b.base[b.ctypes.data - b.base.ctypes.data + int(np.dot(at, b.strides)) + dtype.itemsize - 1] ^= 1
        assert not same_bytes(a, b)


def test_same_bytes_compares_types_shapes_and_every_chunk(threads):
    x = noise(3 << 20, np.int32)
    y = x.copy()
    assert same_bytes(x, y)
    assert not same_bytes(x, y.view(np.uint32))
    assert not same_bytes(x, y.reshape(3, -1))
    y[-1] ^= 1
    assert not same_bytes(x, y)


def test_describe_and_empty_agree():
    x = empty((3, 4), dtypes.BFLOAT16, "numpy")
    assert x.dtype == BF16
    assert describe(x[::-1].T) == (x.ctypes.data + 16, dtypes.BFLOAT16, (4, 3), (2, -8), True)
    assert not describe(np.broadcast_to(x, (2, 3, 4))).writable
