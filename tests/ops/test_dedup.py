import json
import sys

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from neuronpar import _core, dedup
from tests.support.reference import ROOT

VECTORS = json.loads((ROOT / "drop-in/hf_mapping.json").read_text())["cases"]


def groups(tensors, by="storage"):
    """Each group's one-letter names, joined."""
    result = dedup(tensors, by=by)
    return sorted("".join(name for name in tensors if result.ids[name] == at) for at in result.names)


@pytest.mark.parametrize("by", ["storage", "content"])
@pytest.mark.parametrize("case", VECTORS, ids=lambda case: case["name"])
def test_ids_are_those_of_build_hf_mapping(case, by):
    arrays = {number: np.full(3, number) for _, number in case["input"]["tensors"]}
    twin = np.ndarray.view if by == "storage" else np.ndarray.copy
    result = dedup({name: twin(arrays[number]) for name, number in case["input"]["tensors"]}, by=by)
    assert result.ids == case["output"]["key_to_id"]
    assert result.names == dict(enumerate(case["output"]["id_to_key"]))


@given(
    st.dictionaries(st.text(max_size=3), st.tuples(st.integers(0, 1), st.integers(0, 2), st.integers(1, 3)))
)
def test_agrees_with_plain_python(entries):
    buffers = [np.array([1, 1, 2, 1, 1]), np.array([1, 2, 1, 1, 2])]
    arrays = {name: buffers[which][start : start + size] for name, (which, start, size) in entries.items()}
    for by, keys in (("storage", entries), ("content", {name: x.tobytes() for name, x in arrays.items()})):
        last = {key: name for name, key in keys.items()}
        names = sorted(last.values())
        assert dedup(arrays, by) == (
            {name: names.index(last[keys[name]]) for name in keys},
            dict(enumerate(names)),
        )


def test_views_of_one_memory_are_apart_unless_they_are_the_same_view():
    x = np.zeros((4, 4), ml_dtypes.bfloat16)
    views = [x, x.T, x[:], x.view(np.float16), x.ravel(), x.T[:], x[:1], x[0][None], x[1:], x.copy()]
    assert groups(dict(zip("abcdefghij", views, strict=True))) == ["ac", "bf", "d", "e", "gh", "i", "j"]


def test_content_means_type_shape_and_bits():
    x = np.array([[0.0, np.nan], [1.0, 2.0]], np.float32)
    negative_zero = x.copy()
    negative_zero[0, 0] = -0.0
    arrays = [x, np.asfortranarray(x), x.T, negative_zero, x.ravel(), x.view(np.int32), x[:0], x.copy()[:0]]
    assert groups(dict(zip("abcdefgh", arrays, strict=True)), "content") == ["ab", "c", "d", "e", "f", "gh"]


def test_bytes_decide_when_fingerprints_collide(monkeypatch):
    monkeypatch.setattr(sys.modules[dedup.__module__], "fingerprint", lambda x: 2**64 - 1)
    arrays = {name: np.array([value]) for name, value in zip("abcde", [1, 2, 1, 3, 2], strict=True)}
    assert groups(arrays, "content") == ["ac", "be", "d"]


@pytest.mark.torch
def test_torch_tensors():
    torch = pytest.importorskip("torch")
    weight, meta = torch.nn.Parameter(torch.ones(2, 2)), torch.empty(2, device="meta")
    wave = torch.tensor([1j])
    tensors = [
        weight,
        weight.detach(),
        weight.detach().numpy(),
        weight.T,
        torch.ones(2, 2),
        meta,
        meta,
        meta[:],
    ]
    tensors = dict(zip("abcdefgh", tensors, strict=True))
    assert groups(tensors, "content") == ["abcde", "fg", "h"]
    tensors |= {"i": wave, "j": wave.conj(), "k": torch.empty(0), "l": torch.empty(0), "m": wave.to_sparse()}
    assert groups(tensors) == ["abc", "d", "e", "fg", "h", "i", "j", "k", "l", "m"]
    with pytest.raises(TypeError, match=r"m: a torch\.sparse_coo tensor"):
        dedup({"m": tensors["m"]}, by="content")


def test_bad_arguments():
    with pytest.raises(ValueError, match="not 'name'"):
        dedup({}, by="name")
    with pytest.raises(TypeError, match="not list"):
        dedup([np.zeros(1)])
    with pytest.raises(TypeError, match="extra is a NoneType"):
        dedup({"weight": np.zeros(1), "extra": None})


@pytest.mark.parametrize("leaders", [[0], [0, 0], [1, 2], [-1, 1], [1, 0]])
def test_the_binding_checks_its_leaders(leaders):
    with pytest.raises(ValueError, match=r"leaders|not last in a group"):
        _core.number_groups(("a", "b"), leaders)
