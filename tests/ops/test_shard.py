import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import neuronpar as npar
from neuronpar.arithmetic import grouped_qkv_runs
from tests.ops import twins
from tests.ops.twins import BF16, ONE_PER_SIZE, assert_same, noise


def test_stride_gives_each_shard_its_part_of_every_run():
    shards = npar.shard(np.arange(8), 2, stride=2)
    assert [part.tolist() for part in shards] == [[0, 1, 4, 5], [2, 3, 6, 7]]
    assert npar.unshard(shards, stride=2).tolist() == list(range(8))


@given(st.data(), st.lists(st.integers(0, 20), min_size=1, max_size=5), st.integers(1, 3))
def test_any_cut_matches_numpy(data, lengths, stride):
    sizes = [length * stride for length in lengths]
    shape = data.draw(st.lists(st.integers(0, 12), max_size=3))
    axis = data.draw(st.integers(0, len(shape)))
    shape.insert(axis, sum(sizes))
    axis -= len(shape) * data.draw(st.booleans())
    x = data.draw(twins.layouts(shape, data.draw(st.sampled_from(ONE_PER_SIZE)), broadcast=True))
    expected = twins.shard(x, sizes, axis, stride)

    out = [data.draw(twins.layouts(part.shape, x.dtype)) for part in expected]
    assert all(a is b for a, b in zip(npar.shard(x, sizes, axis, stride, out), out, strict=True))
    for rank, part in enumerate(npar.shard(x, sizes, axis, stride)):
        assert part.flags.c_contiguous and part.flags.owndata
        assert_same(part, expected[rank])
        assert_same(out[rank], expected[rank])
        assert_same(npar.shard_of(x, sizes, rank, axis, stride), expected[rank])
    assert_same(npar.unshard(out, axis, stride), x)
    assert_same(npar.unshard(iter(out), axis, stride, out=data.draw(twins.layouts(shape, x.dtype))), x)


@pytest.mark.parametrize("axis", [0, 1])
def test_large_cuts(threads, axis):
    x = noise((2064, 2064), np.uint32)
    expected = twins.shard(x, [516] * 4, axis, 3)
    assert all(map(np.array_equal, npar.shard(x, 4, axis, stride=3), expected))
    assert np.array_equal(npar.unshard(expected, axis, stride=3, out=np.zeros_like(x)), x)


def test_out_casts_and_may_be_views_of_one_buffer():
    x = np.arange(24, dtype=np.float32).reshape(4, 6)
    buffer = np.zeros((4, 3, 2), BF16)
    npar.shard(x, 2, axis=1, out=[buffer[..., 0], buffer[..., 1]])
    assert_same(buffer, np.stack([x[:, :3], x[:, 3:]], -1).astype(BF16))
    assert_same(npar.shard_of(x, np.int64(2), 1, out=np.empty((2, 6), np.float16)), x[2:].astype(np.float16))


@pytest.mark.parametrize("rest", [(), (5,)], ids=["bias", "weight"])
def test_qkv_in_both_orders(rest):
    heads, kv_heads, head_dim = 6, 2, 4
    parts = [noise((n * head_dim, *rest), BF16, seed) for seed, n in enumerate((heads, kv_heads, kv_heads))]
    runs = grouped_qkv_runs(heads, kv_heads, head_dim)
    grouped = np.concatenate([parts[part][rows] for part, rows in runs])
    for order, expected in (("concatenated", np.concatenate(parts)), ("grouped", grouped)):
        assert_same(npar.fuse_qkv(*parts, heads, kv_heads, order), expected)
        for actual, part in zip(npar.split_qkv(expected, heads, kv_heads, order), parts, strict=True):
            assert_same(actual, part)


def test_gate_up_keeps_each_ranks_rows_together():
    gate, up = np.arange(4), np.arange(10, 14)
    assert npar.fuse_gate_up(gate, up).tolist() == [0, 1, 2, 3, 10, 11, 12, 13]
    fused = npar.fuse_gate_up(gate, up, tp=2)
    assert fused.tolist() == [0, 1, 10, 11, 2, 3, 12, 13]
    assert [part.tolist() for part in npar.split_gate_up(fused, tp=2)] == [gate.tolist(), up.tolist()]


def test_kv_replication_orders():
    k = np.array([0, 1, 10, 11])
    assert npar.replicate_kv(k, 2, 2).tolist() == [0, 1, 10, 11, 0, 1, 10, 11]
    assert npar.replicate_kv(k, 2, 2, "blocked").tolist() == [0, 1, 0, 1, 10, 11, 10, 11]


def test_vocabulary_padding():
    x = noise((257, 3), BF16)
    assert_same(npar.pad_vocab(x, tp=2), np.concatenate([x, np.zeros((255, 3), BF16)]))
    assert npar.pad_vocab(x, tp=4, multiple=1).shape == (260, 3)
    assert_same(npar.pad_vocab(x, size=257), x)
