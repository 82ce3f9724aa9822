import json

import numpy
import pytest
import safetensors as oracle
from safetensors.numpy import save_file

from neuronpar import dtypes
from neuronpar.errors import CheckpointError, LayoutError
from neuronpar.formats import limits, safetensors
from tests.formats.files import content, entry, view_bytes, write


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def tensor(dtype="F32", shape=(2,), offsets=(0, 8)):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


def packed(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def read(path, data):
    path.write_bytes(data)
    return safetensors.read(str(path))


def refusal(path, data):
    with pytest.raises(CheckpointError) as caught:
        read(path, data)
    assert str(path) in str(caught.value)
    return str(caught.value).replace(str(path), "")


def test_reads_what_the_library_writes(path):
    arrays = {
        f"layers.{i}.{kind}": numpy.arange(i, i + 6).astype(kind).reshape(3, 2)
        for i in range(300)  # more header than the first read holds
        for kind in ("float16", "float64", "int8", "uint32", "bool")
    }
    save_file(arrays, path)
    views = safetensors.read(str(path))
    assert {name: (view.dtype.name, view.shape) for name, view in views.items()} == {
        name: (array.dtype.name, array.shape) for name, array in arrays.items()
    }
    assert all(view_bytes(views[name]) == arrays[name].tobytes() for name in list(arrays)[::31])


def test_output_is_aligned_and_read_by_the_library(path):
    kinds = ["uint8", "float32", "bfloat16", "float64", "float8_e4m3fn", "float32"]
    entries = [entry(f"é{i}", kind, (3,)) for i, kind in enumerate(kinds)]
    entries += [entry("scalar", "int64", ()), entry("empty", "float16", (0, 4))]
    frame = safetensors.frame(entries)
    write(frame, path)
    found = dict(oracle.deserialize(path.read_bytes()))
    assert {name: (t["dtype"], tuple(t["shape"]), bytes(t["data"])) for name, t in found.items()} == {
        e.name: (e.dtype.tag, e.shape, content(e)) for e in entries
    }
    assert all(view.offset % view.dtype.size == 0 for view in safetensors.read(str(path)).values())
    assert [s.entry.name for s in frame.slots if s.entry.dtype == dtypes.FLOAT32] == ["é1", "é5"]
    with oracle.safe_open(path, "numpy") as file:
        assert file.metadata() == {"format": "pt"}


def test_unaligned_data(path):
    header = json.dumps({"a": tensor("U8", [3], [0, 3]), "b": tensor("F32", [2], [3, 11])}).encode()
    views = read(path, packed(header + b" " * (1 - len(header) % 2), bytes(range(11))))
    assert view_bytes(views["b"]) == bytes(range(3, 11))


def test_odd_but_legal_headers(path):
    header = {"late": tensor(offsets=[4, 12]), "none": tensor("F16", [0, 5], [4, 4])}
    header["scalar"] = tensor(shape=[], offsets=[0, 4])
    views = read(path, packed(json.dumps(header).encode() + b"   ", bytes(range(12))))
    assert {name: view_bytes(view) for name, view in views.items()} == {
        "late": bytes(range(4, 12)),
        "none": b"",
        "scalar": bytes(range(4)),
    }
    assert read(path, packed({})) == {}


def test_truncated_file(path):
    message = refusal(path, packed({"w": tensor(shape=[1024], offsets=[0, 4096])}, bytes(1000)))
    assert "truncated" in message and "4096" in message and "1000" in message


def test_empty_file(path):
    assert "0 bytes" in refusal(path, b"")


def test_git_lfs_pointer(path):
    pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"a" * 64 + b"\nsize 4096\n"
    assert "git lfs pull" in refusal(path, pointer)


def test_html_page(path):
    assert "HTML" in refusal(path, b"\n<!DOCTYPE html>\n<html><body>401</body></html>")


ONE = json.dumps(tensor()).encode()
MALFORMED = {
    "case_13_overlap": (packed({"a": tensor(), "b": tensor(offsets=[4, 12])}, bytes(12)), "b overlaps a"),
    "case_13_shape_against_bytes": (
        packed({"w": tensor(shape=[3])}, bytes(8)),
        "w: F32 of shape [3] takes 12",
    ),
    "shorter_than_a_length": (b"abc", "3 bytes"),
    "header_cut_short": (packed({"w": tensor()})[:20], "truncated"),
    "header_past_the_limit": (b"\xff" * 16, "limit"),
    "zip_archive": (b"PK\x03\x04\0\0\x08\x08", "zip"),
    "header_not_json": (packed(b"{nope"), "line 1"),
    "header_not_utf8": (packed(b'{"\xff":1}'), "utf-8"),
    "header_not_an_object": (packed([]), "list"),
    "header_nested": (packed(b"[" * 100_000), "nests"),
    "duplicate_key": (packed(b'{"w":%b,"w":%b}' % (ONE, ONE), bytes(8)), "w appears twice"),
    "entry_not_an_object": (packed({"w": 3}), "tensor w"),
    "unknown_dtype": (packed({"w": tensor("F3")}, bytes(8)), "F3"),
    "unhashable_dtype": (packed({"w": tensor([])}, bytes(8)), "dtype"),
    "negative_extent": (packed({"w": tensor(shape=[-1, -2])}, bytes(8)), "shape"),
    "fractional_extent": (packed({"w": tensor(shape=[2.0])}, bytes(8)), "shape"),
    "boolean_extent": (packed({"w": tensor(shape=[True, 2])}, bytes(8)), "shape"),
    "rank_past_the_limit": (packed({"w": tensor(shape=[2] + [1] * 16)}, bytes(8)), "17 axes"),
    "empty_but_overflowing": (packed({"w": tensor(shape=[0, 2**40, 2**40], offsets=[0, 0])}), "limit"),
    "offsets_not_a_pair": (packed({"w": tensor(offsets=[0])}, bytes(8)), "pair"),
    "offsets_reversed": (packed({"w": tensor(offsets=[8, 0])}, bytes(8)), "-8"),
    "gap": (packed({"w": tensor(offsets=[4, 12])}, bytes(12)), "gap of 4"),
    "trailing_bytes": (packed({"w": tensor()}, bytes(9)), "accounts for"),
    "control_characters_in_a_name": (packed({"\x1b[2J\n": 3}), "\\x1b[2J\\n"),
}


@pytest.mark.parametrize("name", MALFORMED)
def test_malformed(path, name):
    data, words = MALFORMED[name]
    assert words in refusal(path, data)


def test_tensor_count_past_the_limit(path, monkeypatch):
    monkeypatch.setattr(limits, "TENSORS", 1)
    assert list(read(path, packed({"__metadata__": {}, "a": tensor()}, bytes(8)))) == ["a"]
    assert "more tensors than the limit of 1" in refusal(
        path, packed({"a": tensor(), "b": tensor(offsets=[8, 16])}, bytes(16))
    )


def test_a_name_cannot_be_written_twice():
    with pytest.raises(ValueError, match="w twice"):
        safetensors.frame([entry("w"), entry("w")])


@pytest.mark.parametrize("name", ["__metadata__", "a\udc80"])
def test_a_name_that_the_library_would_not_read_is_refused(name):
    with pytest.raises(LayoutError, match="does not allow the name"):
        safetensors.frame([entry(name)])


def test_a_header_that_no_reader_takes_is_not_written(monkeypatch):
    monkeypatch.setattr(limits, "HEADER_BYTES", 64)
    with pytest.raises(LayoutError, match="maximum file size"):
        safetensors.frame([entry("w")])


def test_an_entry_with_no_type_and_no_bytes_is_not_a_tensor(path):
    header = {"head": tensor("", (), (0, 0)), "a": tensor()}
    assert list(read(path, packed(header, bytes(8)))) == ["a"]
    assert "its dtype is missing" in refusal(path, packed({"a": tensor("")}, bytes(8)))
