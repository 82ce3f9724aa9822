import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import as_strided

import neuronpar as npar
from neuronpar.ops import dequantize
from tests.ops.twins import E4M3

X = np.ones((4, 6), np.float32)
SWAPPED = X.astype(X.dtype.newbyteorder())


def read_only(x):
    view = x.view()
    view.flags.writeable = False
    return view


# Each call is given a 4 x 6 array of zeros, which must stay zero.
REFUSALS = [
    (lambda z: npar.copy(z, X.T), ValueError, r"shape \(4, 6\), but must have shape \(6, 4\)"),
    (lambda z: npar.copy(z, X[0]), ValueError, r"must have shape \(6,\)"),
    (lambda z: npar.copy(read_only(z), X), ValueError, "read-only"),
    (lambda z: npar.copy(as_strided(z, (4, 6), (0, 4)), X), ValueError, "elements that overlap"),
    (lambda z: npar.copy(as_strided(z, (4, 6), (20, 4)), X), ValueError, "elements that overlap"),
    (lambda z: npar.copy(z[1:], z[:-1]), ValueError, "overlaps the source"),
    (lambda z: npar.copy(z, X.view(np.int32)), TypeError, "int32 to float32"),
    (lambda z: npar.copy(z.view(np.uint32), X.view(np.int32)), TypeError, "int32 to uint32"),
    (lambda z: npar.copy(z, X.tolist()), TypeError, "not list"),
    (lambda z: npar.copy(z, X.astype(object)), TypeError, "type object"),
    (lambda z: npar.copy(z, X.astype("U1")), TypeError, "U1"),
    (lambda z: npar.copy(z, SWAPPED), TypeError, "byte order"),
    (lambda z: npar.copy(z, np.ma.masked_array(X)), TypeError, "mask"),
    (lambda z: npar.fingerprint(as_strided(X, (4, 6), (2**62, 4))), ValueError, "span more"),
    (lambda z: npar.shard(X, 3), ValueError, r"axis 0 of shape \(4, 6\) into parts=3"),
    (lambda z: npar.shard(X, 0), ValueError, "parts=0"),
    (lambda z: npar.shard(X, 10**30), ValueError, "parts=1000"),
    (lambda z: npar.shard(X, 2.0), TypeError, "float"),
    (lambda z: npar.shard(X, 2, axis=1, stride=2), ValueError, "stride=2.*divide 6"),
    (lambda z: npar.shard(X, 2, stride=0), ValueError, "stride must be at least 1"),
    (lambda z: npar.shard(X, [1, 2]), ValueError, "add up to 4"),
    (lambda z: npar.shard(X, [5, -1]), ValueError, "add up to 4"),
    (lambda z: npar.shard(X, [1, 3], stride=2), ValueError, "multiples of stride"),
    (lambda z: npar.shard(X, []), ValueError, r"parts=\[\]"),
    (lambda z: npar.shard(X, 2, axis=2), ValueError, "axis 2 does not exist"),
    (lambda z: npar.shard(np.ones(()), 1), ValueError, "with 0 axes"),
    (lambda z: npar.shard(X, 2, out=[z[:2]]), ValueError, "1 tensors for 2 parts"),
    (lambda z: npar.shard(X, 2, out=z), TypeError, "list of tensors"),
    (lambda z: npar.shard(X, 2, out=[z[:2], z[1:3]]), ValueError, r"out\[0\] and out\[1\] overlap"),
    (lambda z: npar.shard(X, 2, out=[z[:2], read_only(z[2:])]), ValueError, "read-only"),
    (lambda z: npar.shard_of(X, 2, 2), ValueError, "rank 2 does not exist among 2"),
    (lambda z: npar.shard_of(X, 2, -1), ValueError, "rank -1"),
    (lambda z: npar.shard_of(X, 2, None), TypeError, "NoneType"),
    (lambda z: npar.unshard([]), ValueError, "no shards"),
    (lambda z: npar.unshard(X), TypeError, "list of tensors"),
    (lambda z: npar.unshard([X, X.T]), ValueError, r"shard 1, of shape \(6, 4\)"),
    (lambda z: npar.unshard([X, X[0]]), ValueError, r"shard 1, of shape \(6,\)"),
    (lambda z: npar.unshard([X, X], stride=3), ValueError, "multiple of stride=3"),
    (lambda z: npar.unshard([X, X.astype(np.float16)]), TypeError, "shard 1 is float16"),
    (lambda z: npar.unshard([X, X], out=z), ValueError, r"must have shape \(8, 6\)"),
    (lambda z: npar.unshard([X[:2], z[:2]], out=z), ValueError, "overlaps the source"),
    (lambda z: npar.fingerprint(X, (1, 0), (4, 6)), ValueError, r"at offset \(1, 0\) does not fit"),
    (lambda z: npar.fingerprint(X, (1, 0)), ValueError, "does not fit"),
    (lambda z: npar.fingerprint(X, (-1, 0), (9, 9)), ValueError, "does not fit"),
    (lambda z: npar.fingerprint(X, (0,), (4, 6)), ValueError, "1 entries, but 2"),
    (lambda z: npar.fingerprint(X, 0), TypeError, "offset must be a sequence"),
    (lambda z: npar.fingerprint(X, (0, 0), (2**40, 2**40)), ValueError, "cannot exist"),
    (lambda z: npar.fuse_qkv(X, X, X, 4, 2), ValueError, "need 2 rows each"),
    (lambda z: npar.fuse_qkv(X, X, X, 4, 3), ValueError, "among 3 KV heads"),
    (lambda z: npar.split_qkv(X, 1, 1), ValueError, "into 3 heads"),
    (lambda z: npar.split_qkv(X, 2, 1, "mixed"), ValueError, "'concatenated' or 'grouped'"),
    (lambda z: npar.fuse_gate_up(X, X[:2]), ValueError, r"up has shape \(2, 6\)"),
    (lambda z: npar.replicate_kv(X, 2, 0), ValueError, "multiplier must be at least 1"),
    (lambda z: npar.pad_vocab(X, size=3), ValueError, "only 3 rows"),
    (lambda z: dequantize(X.astype(E4M3), X, (2, 2)), ValueError, r"must have shape \(2, 3\)"),
    (lambda z: npar.set_num_threads(0), ValueError, "at least 1"),
]


@pytest.mark.parametrize(("call", "error", "message"), REFUSALS, ids=[row[2] for row in REFUSALS])
def test_refused_before_anything_is_written(call, error, message):
    zeros = np.zeros_like(X)
    with pytest.raises(error, match=message):
        call(zeros)
    assert not zeros.any()


@settings(max_examples=200)
@given(st.lists(st.integers(0, 2), min_size=12, max_size=12), st.permutations(range(3)))
def test_overlap_is_decided_exactly(numbers, order):
    cube = np.zeros((9, 9, 9), np.float32)
    slices = [
        slice(start, None, (1, 3, -1)[step]) for start, step in zip(numbers[:6], numbers[6:], strict=True)
    ]
    a, b = cube[tuple(slices[:3])], cube.transpose(order)[tuple(slices[3:])]
    common = tuple(slice(min(m, n, 3)) for m, n in zip(a.shape, b.shape, strict=True))
    a, b = a[common], b[common]
    if np.shares_memory(a, b):
        with pytest.raises(ValueError, match="overlaps"):
            npar.copy(a, b)
    else:
        npar.copy(a, b)
