import argparse
import io
import pickle
import zipfile
import zlib
from collections import OrderedDict

import pytest

from neuronpar import _core, dtypes
from neuronpar.errors import CheckpointError
from neuronpar.formats import limits, pickles, torchzip, ziparchive
from neuronpar.formats.pickles import Global, Record
from tests.formats.files import content, entry, tensor_bytes, view_bytes, write

DATA = bytes(range(24))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.pt"


def tensor(offset=0, shape=(2, 3), strides=(3, 1), kind="FloatStorage", key="0", count=6):
    reference = Record(pickles.PERSISTENT, (("storage", Global("torch", kind), key, "cuda:3", count),))
    return Record(
        Global("torch._utils", "_rebuild_tensor_v2"), (reference, offset, shape, strides, False, {})
    )


def archive(value, members=(), method=zipfile.ZIP_STORED, comment=b"", wide=False):
    """An unaligned archive from another writer."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", method) as file:
        file.comment = comment
        for name, data in {"data.pkl": pickles.dumps(value), "data/0": DATA, **dict(members)}.items():
            if data is not None:
                with file.open(f"top/{name}", "w", force_zip64=wide) as member:
                    member.write(data)
    return buffer.getvalue()


def read(path, data):
    path.write_bytes(data)
    return torchzip.read(str(path))


def test_written_archives_pass_zipfile_and_are_aligned(path):
    entries = {name: entry(name, name, (3, 5)) for name in dtypes.BY_NAME}
    entries |= {"scalar": entry("scalar", shape=()), "empty": entry("empty", shape=(0, 2))}
    frame = torchzip.frame({**entries, "tied": entries["float32"]}, "model")
    write(frame, path)
    with zipfile.ZipFile(path) as file:
        assert file.testzip() is None
        stored = [file.read(name) for name in file.namelist() if name.startswith("model/data/")]
    assert stored == [content(e) for e in entries.values()]
    views = torchzip.read(str(path))
    assert views.pop("tied") == views["float32"]
    assert [view_bytes(view) for view in views.values()] == stored
    assert all(view.offset % 64 == 0 for view in views.values())


@pytest.mark.parametrize("options", [{}, {"comment": b"c" * 5000}, {"wide": True}], ids=str)
def test_archives_of_other_writers(path, options):
    view = read(path, archive([tensor(1, (2, 2), (1, 3))], **options))[0]
    assert view_bytes(view) == DATA[4:8] + DATA[16:20] + DATA[8:12] + DATA[20:24]
    assert view.checksum == (view.offset - 4, 24, zlib.crc32(DATA))


def test_zip64_directory_of_another_writer(path, monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 10)
    data = archive(tensor(), wide=True)
    assert b"PK\x06\x06" in data
    assert view_bytes(read(path, data)) == DATA


def test_a_tensor_of_a_type_we_lack_fails_only_when_used(path):
    value = read(path, archive({"w": tensor(), "z": tensor(kind="ComplexDoubleStorage")}))
    assert view_bytes(torchzip.as_view(value["w"])) == DATA
    with pytest.raises(CheckpointError, match=r"model\.pt .*ComplexDoubleStorage"):
        view_bytes(torchzip.as_view(value["z"]))


def changed(data, marker, distance, new, last=False):
    at = (data.rindex if last else data.index)(marker) + distance
    return data[:at] + new + data[at + len(new) :]


GOOD = archive({"w": tensor()})
CENTRAL, END = b"PK\x01\x02", b"PK\x05\x06"
MALFORMED = {
    "case_03_empty": (b"", "0 bytes"),
    "case_03_truncated": (GOOD[:200], "truncated: its 200 bytes"),
    "case_04_git_lfs_pointer": (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
    "case_04_html_page": (b"<!doctype html>", "HTML"),
    "not_a_zip": (bytes(100), "zip archive"),
    "compressed": (archive(tensor(), method=zipfile.ZIP_DEFLATED), "compressed"),
    "encrypted": (changed(GOOD, CENTRAL, 8, b"\x01"), "encrypted"),
    "big_endian": (archive(tensor(), {"byteorder": b"big"}), "big-endian"),
    "no_pickle": (archive(None, {"data.pkl": None}), "no member 'data.pkl'"),
    "pickle_with_a_wrong_crc": (changed(GOOD, b"cuda:3", 5, b"4"), "CRC-32"),
    "no_storage": (archive(tensor(key="1")), "there is none"),
    "no_storage_in_a_dict": (archive({"w": tensor(key="1")}), "there is none"),
    "storage_of_another_size": (archive(tensor(count=7)), "needs 28 bytes"),
    "offset_past_the_storage": (archive(tensor(offset=1)), "reaches byte 28"),
    "strides_past_the_storage": (archive(tensor(strides=(4, 1))), "reaches byte 28"),
    "negative_offset": (archive(tensor(offset=-1)), "whole numbers"),
    "negative_stride": (archive(tensor(strides=(3, -1))), "strides"),
    "too_few_strides": (archive(tensor(strides=(1,))), "differ in length"),
    "rank_past_the_limit": (archive(tensor(0, (1,) * 17, (1,) * 17)), "17 axes"),
    "expanded_past_the_limit": (archive(tensor(0, (2**40, 2**40), (0, 0))), "limit"),
    "tensor_without_arguments": (archive(Record(tensor().kind, (1,))), "too few"),
    "key_not_text": (archive(tensor(key=0)), "reference"),
    "duplicate_member": (archive(tensor(), {"data/1": DATA}).replace(b"data/1", b"data/0"), "two members"),
    "directory_entry_damaged": (changed(GOOD, CENTRAL, 2, b"??"), "directory is damaged"),
    "directory_past_the_end": (changed(GOOD, END, 16, b"\0\0\1\0"), "point past"),
    "directory_past_the_limit": (changed(GOOD, END, 12, b"\xff" * 4), "limit"),
    "member_past_the_end": (changed(GOOD, CENTRAL, 20, b"\0\0\1\0" * 2, last=True), "run past"),
    "header_past_the_end": (changed(GOOD, CENTRAL, 42, b"\0\0\1\0", last=True), "directory entry"),
    "header_of_another_member": (changed(GOOD, CENTRAL, 42, bytes(4), last=True), "header of its member"),
}


@pytest.mark.parametrize("name", MALFORMED)
def test_malformed(path, name):
    data, words = MALFORMED[name]
    with pytest.raises(CheckpointError, match=rf"model\.pt .*{words}"):
        read(path, data)


@pytest.mark.parametrize("protocol", [0, 1])
def test_the_oldest_protocols_are_named(path, protocol):
    with pytest.raises(CheckpointError, match="saved with pickle_protocol=0 or 1"):
        read(path, torchzip.pack(pickle.dumps({"flag": True}, protocol)).data)


def test_no_memory_for_an_archive_is_said_of_its_file(path, monkeypatch):
    def exhausted(*_):
        raise MemoryError

    monkeypatch.setattr(_core, "read_archives", exhausted)
    with pytest.raises(CheckpointError, match=r"model\.pt .*out of memory"):
        read(path, GOOD)


def test_pickle_past_the_limit(path):
    data, (slot,) = ziparchive.frame([("top/data.pkl", entry("pickle", "uint8", (limits.PICKLE_BYTES + 1,)))])
    with path.open("wb") as file:
        file.write(data[: slot.position])
        file.seek(slot.entry.nbytes, 1)
        file.write(data[slot.position :])
    with pytest.raises(CheckpointError, match=f"limit is {limits.PICKLE_BYTES}"):
        torchzip.read(str(path))


@pytest.mark.torch
class TestAgainstTorch:
    @pytest.fixture
    def torch(self):
        return pytest.importorskip("torch")

    @pytest.mark.parametrize("mmap", [False, True])
    def test_torch_loads_what_we_write(self, torch, path, mmap):
        entries = OrderedDict((name, entry(name, name)) for name in dtypes.BY_NAME if hasattr(torch, name))
        entries.update(scalar=entry("s", shape=()), empty=entry("e", shape=(2, 0)), tied=entries["float32"])
        args = Record(Global("argparse", "Namespace"), (), {"dtype": dtypes.BFLOAT16, "eps": 1e-5})
        plain = [None, True, -(2**40), (1, 2, 3, 4), {"a"}, b"\xff"]
        value = {"model": entries, "args": args, "plain": plain, "size": pickles.size([2, 3])}
        write(torchzip.frame(value, "model"), path)
        with torch.serialization.safe_globals([argparse.Namespace]):
            loaded = torch.load(str(path), weights_only=True, mmap=mmap)
        model = loaded["model"]
        assert type(model) is OrderedDict
        assert [(name, str(t.dtype), t.shape, tensor_bytes(t)) for name, t in model.items()] == [
            (name, f"torch.{e.dtype}", e.shape, content(e)) for name, e in entries.items()
        ]
        assert model["tied"].data_ptr() == model["float32"].data_ptr()
        assert loaded["args"] == argparse.Namespace(dtype=torch.bfloat16, eps=1e-5)
        assert loaded["plain"] == plain
        assert type(loaded["size"]) is torch.Size

    @pytest.mark.parametrize("protocol", [2, 4])
    def test_shared_storage(self, torch, path, protocol):
        base = torch.arange(48, dtype=torch.float32).reshape(6, 8)
        tagged = torch.nn.Parameter(base[1] + 1)
        tagged.tensor_model_parallel = True
        noted = base[2] + 2
        noted.note = "x"
        state = torch.nn.Linear(2, 2).state_dict()
        state.update(q=base[:2], k=base[2:4, 1::3], turned=base.T, wide=base[3].expand(2, 8), none=base[6:])
        state.update(scalar=base[5, 7], parameter=torch.nn.Parameter(base), tagged=tagged, noted=noted)
        state.update(fp8=base.to(torch.float8_e4m3fn)[1:], u16=base.to(torch.uint16)[1:, 2:])
        torch.save(state, path, pickle_protocol=protocol)
        views = torchzip.read(str(path))
        assert [(name, f"torch.{v.dtype}", v.shape, view_bytes(v)) for name, v in views.items()] == [
            (name, str(t.dtype), t.shape, tensor_bytes(t)) for name, t in state.items()
        ]
        assert views["k"].checksum == (views["q"].offset, 192, zlib.crc32(tensor_bytes(base)))

    @pytest.mark.filterwarnings("ignore::UserWarning")
    def test_tensors_we_cannot_read_wait_until_used(self, torch, path):
        odd = {
            "ComplexDouble": torch.ones(2, dtype=torch.complex128),
            "sparse": torch.eye(2).to_sparse(),
            "meta": torch.ones(2, device="meta"),
            "conjugated": torch.ones(2, dtype=torch.complex64).conj(),
        }
        torch.save(odd, path)
        found = torchzip.read(str(path))
        for words in odd:
            with pytest.raises(CheckpointError, match=f" is .*{words}.*not supported"):
                view_bytes(torchzip.as_view(found[words]))

    def test_files_saved_without_crcs(self, torch, path):
        torch.serialization.set_crc32_options(False)
        try:
            torch.save(torch.ones(3), path)
        finally:
            torch.serialization.set_crc32_options(True)
        view = torchzip.read(str(path))
        assert (view.checksum, view_bytes(view)) == (None, tensor_bytes(torch.ones(3)))

    @pytest.mark.parametrize(("protocol", "name_length"), [(2, 1), (4, 1), (2, 300_000)])
    def test_the_pre_zip_format_is_read(self, torch, path, protocol, name_length):
        base = torch.arange(24.0).reshape(4, 6)
        state = {
            "w": base,
            "part": base[1:].T,
            "ids": torch.arange(3),
            "half": torch.nn.Parameter(base.half()),
        }
        state["empty"] = torch.ones(0)
        saved = {"bare": torch.ones(5).untyped_storage(), "text": "x" * name_length, "model": state}
        torch.save(saved, path, pickle_protocol=protocol, _use_new_zipfile_serialization=False)
        views = torchzip.read(str(path))["model"]
        assert [(name, f"torch.{v.dtype}", v.shape, view_bytes(v)) for name, v in views.items()] == [
            (name, str(t.dtype), t.shape, tensor_bytes(t)) for name, t in state.items()
        ]
        data = path.read_bytes()
        for length in (40, 300, len(data) - 1):
            path.write_bytes(data[:length])
            with pytest.raises(CheckpointError, match=r"truncated|cut short"):
                torchzip.read(str(path))

    def test_tensor_above_4_gib(self, torch, path):
        big, after = entry("hole", "int16", (2**31 + 3,)), entry("after")
        write(torchzip.frame([big, after], "model"), path)
        loaded = torch.load(str(path), weights_only=True, mmap=True)
        assert (loaded[0].shape, tensor_bytes(loaded[1])) == (big.shape, content(after))
        with zipfile.ZipFile(path) as file:
            assert file.getinfo("model/data/0").file_size == 2**32 + 6
            assert file.read("model/data/1") == content(after)
        views = torchzip.read(str(path))
        assert (views[0].shape, view_bytes(views[1])) == (big.shape, content(after))

    def test_more_members_than_16_bits_count(self, torch, path):
        entries = [entry("byte", "uint8", ()) for _ in range(65_540)]
        write(torchzip.frame(entries, "model"), path)
        assert len(torch._C.PyTorchFileReader(str(path)).get_all_records()) == 65_543
        assert view_bytes(torchzip.read(str(path))[-1]) == content(entries[-1])
