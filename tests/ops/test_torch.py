import io
import warnings

import numpy as np
import pytest

import neuronpar as npar
from neuronpar import dtypes
from neuronpar.ops import dequantize
from neuronpar.ops.tensors import describe, empty, mark_written, same_bytes
from tests.ops import twins
from tests.ops.twins import FLOATS

pytestmark = pytest.mark.torch
torch = pytest.importorskip("torch")


def as_torch(x):
    return torch.from_numpy(x.view(np.uint8)).view(getattr(torch, x.dtype.name))


def as_numpy(x):
    return x.contiguous().view(torch.uint8).numpy().view(dtypes.parse(x.dtype).numpy())


class Tagged(torch.Tensor):
    """Takes the path that all tensors take on a torch with no DLPack C API."""


@pytest.fixture(params=["tensor", "parameter", "subclass"])
def kind(request):
    kinds = {
        "tensor": torch.clone,
        "parameter": torch.nn.Parameter,
        "subclass": lambda x: x.as_subclass(Tagged),
    }
    return kinds[request.param]


@pytest.mark.parametrize("source", FLOATS, ids=str)
def test_casts_equal_torchs(isa, source):
    src = as_torch(twins.patterns(source))
    saturates = not torch.tensor(1e3).to(torch.float8_e4m3fn).float().isnan()
    for target in FLOATS:
        if target != twins.E4M3 or saturates:
            expected = src.to(getattr(torch, target.name))
            actual = npar.copy(torch.empty_like(expected), src)
            twins.assert_same_but_for_nan_bits(as_numpy(actual), as_numpy(expected))


@pytest.mark.parametrize("source", [twins.E4M3, twins.E5M2])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_dequantize_equals_torchs_formula(isa, source, dtype):
    weight = as_torch(twins.noise((300, 4200), source))
    scales = as_torch(twins.noise((3, 33), np.float32))
    scales[1] = torch.linspace(1e-5, 1e-2, 33)
    expanded = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:300, :4200]
    expected = (weight.float() * expanded).to(getattr(torch, dtype))
    twins.assert_same_but_for_nan_bits(as_numpy(dequantize(weight, scales, dtype=dtype)), as_numpy(expected))


def test_cuts_equal_torchs_and_carry_no_gradient(kind):
    x = torch.randn(6, 24).bfloat16()
    shards = npar.shard(kind(x).T, 3, stride=2)
    chunks = x.T.chunk(6)
    for rank, part in enumerate(shards):
        assert isinstance(part, torch.Tensor) and part.is_contiguous() and not part.requires_grad
        assert torch.equal(part, torch.cat(chunks[rank::3]))
    assert torch.equal(npar.unshard([kind(part) for part in shards], stride=2), x.T)
    assert torch.equal(npar.replicate_kv(kind(x), 2, 2), x.repeat(2, 1))
    assert torch.equal(npar.pad_vocab(kind(x), size=8), torch.nn.functional.pad(x, (0, 0, 0, 2)))


@pytest.mark.parametrize(
    "name", [name for name in dtypes.BY_NAME if name != "float4_e2m1fn_x2"]
)  # not in NumPy
def test_both_kinds_mix_in_every_type(name):
    dtype = dtypes.BY_NAME[name]
    array = twins.noise((3, 8), dtype.numpy())
    for _ in range(2):  # the second time, the type is known
        tensor = npar.copy(empty((8, 3), dtype, "torch"), array.T)
        assert describe(tensor)[1:] == (dtype, (8, 3), (3 * dtype.size, dtype.size), True)
        assert same_bytes(tensor.T, as_torch(array))
        assert npar.fingerprint(tensor.T) == npar.fingerprint(array)


def test_scalar_empty_and_expanded_tensors():
    assert npar.copy(torch.zeros(()), torch.tensor(1.5, dtype=torch.float64)).item() == 1.5
    assert [part.shape for part in npar.shard(torch.zeros(0, 4), 2, axis=1)] == [(0, 2), (0, 2)]
    assert npar.shard_of(torch.arange(2).expand(4, 2), torch.tensor(2), 0).tolist() == [[0, 1], [0, 1]]


@pytest.mark.parametrize(
    "write",
    [
        npar.copy,
        lambda dst, src: npar.shard(src, 1, out=[dst]),
        lambda dst, src: npar.unshard([src], out=dst),
        lambda dst, src: mark_written(dst),
    ],
)
def test_autograd_notices_a_write(kind, write):
    weight, x = kind(torch.ones(3)), torch.ones(3, requires_grad=True)
    loss = (weight * x).sum()
    write(weight, torch.zeros(3))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inference_tensors_can_be_written():
    with torch.inference_mode():
        x = torch.zeros(2)
    assert npar.copy(x, torch.ones(2)).tolist() == [1, 1]


def test_results_are_ordinary_cpu_tensors():
    safetensors = pytest.importorskip("safetensors.torch")
    x = torch.randn(2048, 1024)
    with torch.device("meta"):
        results = [npar.shard_of(x, 1, 0), npar.copy(empty(x.shape, dtypes.FLOAT32, "torch"), x)]
    for result in results:
        torch.save(result, file := io.BytesIO())
        assert torch.equal(torch.load(io.BytesIO(file.getvalue()), weights_only=True), x)
        assert torch.equal(safetensors.load(safetensors.save({"x": result}))["x"], x)
        assert result.untyped_storage().nbytes() == x.nbytes
        result.untyped_storage().resize_(0)


def freed(start):
    x = torch.ones(8)[start:]
    x.untyped_storage().resize_(0)
    return x


def fake():
    from torch._subclasses import FakeTensorMode

    return FakeTensorMode().from_tensor(torch.ones(2))


UNUSABLE = {
    "meta": (lambda: torch.ones(2, device="meta"), ValueError, "on device meta"),
    "sparse": (lambda: torch.eye(2).to_sparse(), TypeError, "sparse_coo"),
    "csr": (lambda: torch.eye(2).to_sparse_csr(), TypeError, "sparse_csr"),
    "nested": (lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]), TypeError, "nested"),
    "conjugated": (lambda: torch.ones(2, dtype=torch.complex64).conj(), ValueError, "resolve_conj"),
    "negated": (lambda: torch.ones(2, dtype=torch.complex64).conj().imag, ValueError, "resolve_neg"),
    "freed": (lambda: freed(0), ValueError, "32 bytes of storage but has 0"),
    "view of freed": (lambda: freed(4), ValueError, "32 bytes of storage but has 0"),
    "uninitialized": (torch.nn.UninitializedParameter, TypeError, "UninitializedParameter"),
    "fake": (fake, TypeError, "FakeTensor"),
}


@pytest.mark.parametrize("name", UNUSABLE)
def test_tensors_that_are_not_plain_memory_are_refused(name):
    make, error, message = UNUSABLE[name]
    for dtype in (torch.float32, torch.complex64):  # so that the quick path knows these types
        npar.fingerprint(torch.ones(1, dtype=dtype))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        x = make()
    with pytest.raises(error, match=message):
        npar.fingerprint(x)


def test_tensors_inside_vmap_are_refused():
    with pytest.raises(ValueError, match="storage"):
        torch.vmap(npar.fingerprint)(torch.ones(2, 3))


def test_an_expanded_destination_is_refused():
    with pytest.raises(ValueError, match="overlap"):
        npar.copy(torch.zeros(1).expand(3), torch.ones(3))


def test_a_storage_that_was_shrunk_is_refused():
    x = torch.ones(1024)
    npar.fingerprint(x)
    x.untyped_storage().resize_(4092)
    for call in (npar.fingerprint, lambda x: npar.copy(x, torch.ones(1024))):
        with pytest.raises(ValueError, match="needs 4096 bytes of storage but has 4092"):
            call(x)


@pytest.mark.parametrize("name", ["uint1", "uint4", "int4"])
def test_types_of_less_than_a_byte_are_not_taken_for_bytes(name):
    for known in (torch.uint8, torch.int8) * 2:
        npar.fingerprint(torch.zeros(4, dtype=known))
    with pytest.raises(TypeError, match=name):
        npar.fingerprint(torch.empty(4, dtype=getattr(torch, name)))


def test_no_type_is_taken_for_another():
    every = {one for one in vars(torch).values() if isinstance(one, torch.dtype)} - {torch.complex128}
    zeros = {
        str(dtype).removeprefix("torch."): torch.zeros(4 * dtype.itemsize, dtype=torch.uint8).view(dtype)
        for dtype in every
    }
    known = {name: zeros.pop(name) for name in dtypes.BY_NAME if name in zeros}
    for name, x in known.items():
        assert [other for other in known if same_bytes(x, known[other])] == [name]
    for name, x in zeros.items():
        with pytest.raises(TypeError, match=name):
            npar.fingerprint(x)
