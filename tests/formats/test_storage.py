import errno
import os
import threading
import time

import pytest

from neuronpar import storage
from neuronpar.errors import CheckpointError, OutputError
from neuronpar.storage.overlap import THREADS


def failing(code):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    return fail


@pytest.fixture
def file(tmp_path):
    (tmp_path / "file").write_bytes(b"0123456789")
    return str(tmp_path / "file")


@pytest.mark.parametrize(
    ("path", "parent", "name", "remote"),
    [
        ("/a/b/", "/a", "b", False),
        ("a", ".", "a", False),
        ("/", "/", "", False),
        ("/a/x://y", "/a/x:", "y", False),
        ("s3://bucket/a/b/", "s3://bucket/a", "b", True),
        ("s3://bucket", "s3://bucket", "bucket", True),
    ],
)
def test_paths(path, parent, name, remote):
    assert (storage.parent(path), storage.basename(path), storage.is_remote(path)) == (parent, name, remote)


def test_the_current_folder_has_a_name_and_a_parent(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert (storage.parent("."), storage.basename(".")) == (str(tmp_path.parent), tmp_path.name)


@pytest.mark.parametrize(
    "name",
    ["", ".", "/abs", "..", "a/../../b", "a\0b", "a\nb", "..\\b", "s3://b/k", "a::b", "\ud800", 3],
    ids=ascii,
)
def test_a_name_cannot_leave_its_folder(name):
    with pytest.raises(CheckpointError, match=r"^folder: "):
        storage.inside("folder", name)


def test_names_inside_a_folder():
    assert storage.inside("s3://b/f", "./sub/模型 [1]..bin") == "s3://b/f/sub/模型 [1]..bin"


def test_links_are_read_but_never_written_through(tmp_path, file):
    link = tmp_path / "model.safetensors"
    link.symlink_to("file")
    assert storage.read_bytes(storage.inside(str(tmp_path), link.name), 10) == b"0123456789"
    storage.write_bytes(str(link), b"new", True)
    assert (link.is_symlink(), link.read_bytes()) == (False, b"new")
    assert storage.read_bytes(file, 10) == b"0123456789"


def test_dangling_link(tmp_path):
    link = str(tmp_path / "part")
    os.symlink("../blobs/abc", link)
    assert (storage.exists(link), storage.is_file(link), storage.is_dir(link)) == (True, False, False)
    with pytest.raises(CheckpointError, match=r"part is a link to \.\./blobs/abc, which is missing"):
        storage.open_store(link)


def test_a_pipe_is_refused_rather_than_waited_on(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(CheckpointError, match="not a regular file"):
        storage.open_store(str(tmp_path / "pipe"))


def test_walk_follows_links_but_not_in_circles(tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "a" / "x").touch()
    (tmp_path / "a" / "up").symlink_to("..")
    (tmp_path / "b").symlink_to("a")
    assert storage.walk(str(tmp_path)) == ["a/x", "b/x"]
    storage.remove(str(tmp_path / "b"))
    assert storage.walk(str(tmp_path)) == ["a/x"]


def test_short_reads(file, monkeypatch):
    pread = os.pread
    monkeypatch.setattr(os, "pread", lambda fd, size, offset: pread(fd, min(size, 3), offset))
    assert storage.read_range(storage.open_store(file), 1, 8) == b"12345678"


def test_file_shrinks(file):
    store = storage.open_store(file)
    os.truncate(file, 4)
    with pytest.raises(CheckpointError, match="file shrank"):
        storage.read_range(store, 2, 8)


def test_failed_read_leaves_nothing_open(file, monkeypatch):
    before = os.listdir("/dev/fd")
    monkeypatch.setattr(os, "pread", failing(errno.EIO))
    with pytest.raises(CheckpointError, match=f"{file}: Input/output"):
        storage.read_bytes(file, 10)
    assert os.listdir("/dev/fd") == before


def test_mounts_without_fsync_and_with_short_writes(file, monkeypatch):
    write = os.write
    monkeypatch.setattr(os, "write", lambda fd, data: write(fd, data[:2]))
    monkeypatch.setattr(os, "fsync", failing(errno.ENOSYS))
    storage.write_bytes(file, b"abcde", True)
    storage.flush_folder(storage.parent(file))
    assert storage.read_bytes(file, 10) == b"abcde"


@pytest.mark.parametrize("call", ["write", "fsync"])
def test_full_disk_leaves_no_marker(tmp_path, monkeypatch, call):
    with monkeypatch.context() as patch, pytest.raises(OutputError, match="done: No space"):
        patch.setattr(os, call, failing(errno.ENOSPC))
        storage.write_bytes(str(tmp_path / "done"), b"1", True)
    assert not os.listdir(tmp_path)


def test_failures_to_write_name_the_path(file):
    for action in (storage.makedirs, storage.flush_folder, lambda path: storage.rename(path, file)):
        with pytest.raises(OutputError, match="file/below"):
            action(f"{file}/below")


def test_free_space_of_a_path_to_come(tmp_path):
    assert storage.free_space(str(tmp_path / "not" / "yet")) > 0


def test_map_io_stays_on_one_thread_for_cached_files(file):
    try:
        with open(file, "rb") as opened:
            os.preadv(opened.fileno(), [bytearray(1)], 0, os.RWF_NOWAIT)
    except (AttributeError, OSError):
        pytest.skip("this file system does not say what is cached")
    assert set(storage.map_io(lambda _: threading.get_ident(), range(100), file)) == {threading.get_ident()}


@pytest.mark.parametrize("where", ["unknown", "remote", errno.EAGAIN, errno.ENOTSUP])
def test_slow_reads_overlap(file, monkeypatch, where):
    monkeypatch.setattr(os, "preadv", failing(where))
    sample = {"unknown": None, "remote": "memory://file"}.get(where, file)
    together = threading.Barrier(8, timeout=20)
    assert sorted(storage.map_io(lambda _: together.wait(), range(8), sample)) == list(range(8))


def test_map_io_keeps_the_order_of_many_items():
    assert storage.map_io(str, range(2500)) == [str(item) for item in range(2500)]


def test_maps_within_a_map_share_its_threads():
    together, threads = threading.Barrier(THREADS, timeout=20), set()

    def inner(_):
        together.wait()
        threads.add(threading.get_ident())

    storage.map_io(lambda _: storage.map_io(inner, range(THREADS)), range(2))
    assert len(threads) == THREADS


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
def test_a_map_that_fails_does_not_wait_for_whole_items(file, error):
    begun, deadline = threading.Barrier(2, timeout=20), time.monotonic() + 20

    def work(item):
        begun.wait()
        if item == 0:
            raise error
        while time.monotonic() < deadline:
            storage.exists(file)

    with pytest.raises(error):
        storage.map_io(work, range(2))
    assert time.monotonic() < deadline


def test_map_io_raises_the_first_items_error():
    def slow(item):
        time.sleep(0.05 if item == 5 else 0.002)
        if item >= 5:
            raise KeyError(item)

    with pytest.raises(KeyError, match=r"^5$"):
        storage.map_io(slow, range(50))


def test_map_io_finishes_when_no_thread_can_start(monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert storage.map_io(lambda item: time.sleep(0.002) or item, range(8)) == list(range(8))
