"""Sync, verify_shards and their arithmetic, where one process plays every part."""

from math import prod

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import neuronpar as npar
from neuronpar import Megatron, Neuron, Rank
from neuronpar.live.tensor import Elements, Part, slices
from neuronpar.plan.boxes import chunks
from tests.live.helpers import NORM, K, assert_same, assert_untouched, blank

SHAPES = st.lists(st.integers(1, 5), max_size=4).map(tuple)


@pytest.fixture(scope="module")
def llama(tiny_checkpoint):
    return tiny_checkpoint()


def test_sync_follows_tensors_that_move_or_change(llama, tiny_checkpoint):
    later, at = tiny_checkpoint(seed=1), (Megatron(tp=2, padded_vocab_size=128), Rank(tp=1))
    source, target = npar.load_shard(llama, Neuron()), blank(npar.load_shard(llama, *at))
    sync = npar.Sync((source, Neuron()), (target, *at), llama)
    assert_untouched(target)
    assert not sync.complete
    sync()
    assert sync.complete
    assert_same(target, npar.load_shard(llama, *at))

    old = dict(target)
    source.update(npar.load_shard(later, Neuron()))
    target.update(blank(target))
    sync()
    assert_same(target, npar.load_shard(later, *at))
    assert_same(old, npar.load_shard(llama, *at))

    sync({name: np.asfortranarray(a) for name, a in npar.load_shard(llama, Neuron(), dtype="fp32").items()})
    assert_same(target, old)


def test_sync_refuses_before_any_write(llama):
    source = npar.load_shard(llama)
    target = blank(source)
    with pytest.raises(npar.SyncError, match=f"do not hold all of .*{K}.*No weight was written"):
        npar.Sync((npar.load_shard(llama, Neuron(tp=2), Rank()), Neuron(tp=2), Rank()), target, llama)
    with pytest.raises(npar.SyncError, match="value_head is only in the source"):
        npar.Sync(source | {"value_head": np.ones(1)}, target, llama)
    with pytest.raises(npar.SyncError, match="no rank has a target"):
        npar.Sync(source)
    with pytest.raises(npar.SyncError, match="overlaps the source's"):
        npar.Sync(source, target | {NORM: source[K][0]}, llama)
    sync = npar.Sync(source, target, llama)
    with pytest.raises(npar.LayoutError, match="misshapen"):
        sync(source | {K: source[K].T})
    assert_untouched(target)
    sync(source, target | {NORM: source[NORM]})  # one tensor may serve both
    assert_same({K: target[K], NORM: source[NORM]}, {K: source[K], NORM: npar.load_shard(llama)[NORM]})


def test_sync_goes_by_name_where_there_is_no_config():
    source = {"steps": np.array(7), "w": np.arange(24.0).reshape(2, 3, 4), "none": np.ones((0, 2))}
    target = {"steps": np.array(0), "w": np.zeros((2, 3, 4), np.float32), "none": np.ones((0, 2))}
    with npar.Sync(source, target) as sync:
        assert [mismatch.name for mismatch in sync.verify().differences] == ["steps", "w"]
        sync()
        assert sync.verify()
    assert target["steps"] == 7 and (target["w"] == source["w"]).all()
    with pytest.raises(npar.SyncError, match="int64 cannot be cast"):
        npar.Sync(source, target | {"steps": np.array(0.0)})


@pytest.mark.parametrize("dtype", [None, "fp32"])
def test_verify_shards_names_what_differs(llama, dtype):
    layout = Megatron(padded_vocab_size=128)
    shard = npar.load_shard(llama, layout, dtype=dtype)
    shard["output_layer.weight"][96:] = 1  # padding
    assert npar.verify_shards(shard, llama, layout)
    fused = shard["decoder.layers.0.self_attention.linear_qkv.weight"]
    fused[[16, 17]] = fused[[17, 16]]
    report = npar.verify_shards(shard, llama, layout)
    assert not report and [(found.name, found.kind) for found in report.differences] == [(K, "values")]

    half = Neuron(tp=2), Rank(tp=1)
    report = npar.verify_shards(npar.load_shard(llama, *half, dtype=dtype), llama, *half)
    assert f"{K}: the live model holds only 256 of its 512 elements" in str(report)


@given(SHAPES, st.integers(1, 40))
def test_chunks_tile_a_tensor(shape, most):
    count = np.zeros(shape, int)
    for box in chunks(shape, most):
        assert 0 < prod(box[1]) <= most
        count[slices(box)] += 1
    assert (count == 1).all()


@given(SHAPES, st.data())
def test_any_range_of_a_strided_tensor_can_be_read(shape, data):
    array = np.arange(prod(shape), dtype=np.float32).reshape(shape).T
    start = data.draw(st.integers(0, array.nbytes - 1))
    buffer = bytearray(data.draw(st.integers(1, array.nbytes - start)))
    Elements(Part("x", array, ())).read_into(start, memoryview(buffer))
    assert buffer == array.tobytes()[start : start + len(buffer)]
