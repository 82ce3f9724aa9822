"""Every backend keeps one contract; S3 is also checked through another client."""

import random
import re
import sys
import threading

import pytest

from neuronpar import storage
from neuronpar.errors import CheckpointError, OutputError
from neuronpar.formats import distcp, safetensors, xser
from tests.formats.files import content, entry, write, write_all

MIB = 1 << 20
LARGE = random.Random(0).randbytes(11 * MIB)


@pytest.fixture(params=["local", "memory", "s3"])
def root(request, tmp_path):
    if request.param == "s3":
        return request.getfixturevalue("bucket") + "/run [1] é"
    if request.param == "memory":
        pytest.importorskip("fsspec")
        return f"memory://{tmp_path.name}/run [1] é"
    return str(tmp_path / "run [1] é")


@pytest.fixture
def s3(request):
    """The server's client, with the bucket's name and URL at hand."""
    client = request.getfixturevalue("s3_server")
    client.url = request.getfixturevalue("bucket")
    client.name = client.url.removeprefix("s3://")
    return client


def put(path, data):
    storage.makedirs(storage.parent(path))
    storage.write_bytes(path, data, True)


def stream(writer, data):
    for start in range(0, len(data), 3 * MIB):
        writer.write(memoryview(data)[start : start + 3 * MIB])


def test_folders(root):
    assert (storage.exists(root), storage.listdir(root), storage.walk(root)) == (False, [], [])
    for name in ("a", "ab", "sub/[c]*", "sub/c", "sub2/d"):
        put(f"{root}/{name}", name.encode())
    assert storage.listdir(root) == ["a", "ab", "sub", "sub2"]
    assert storage.walk(root + "/") == ["a", "ab", "sub/[c]*", "sub/c", "sub2/d"]
    assert storage.listdir(f"{root}/a") == storage.walk(f"{root}/a") == []
    assert [
        (storage.is_dir(f"{root}/{name}"), storage.is_file(f"{root}/{name}")) for name in ("a", "sub", "su")
    ] == [
        (False, True),
        (True, False),
        (False, False),
    ]
    storage.remove(f"{root}/sub/[c]*")
    storage.remove(f"{root}/none")
    storage.rename(f"{root}/a", f"{root}/ab")
    storage.rename(f"{root}/sub", f"{root}/moved")
    storage.flush_folder(root)
    found = {name: storage.read_bytes(f"{root}/{name}", 10) for name in storage.walk(root)}
    assert found == {"ab": b"a", "moved/c": b"sub/c", "sub2/d": b"sub2/d"}
    assert not storage.exists(f"{root}/sub")
    storage.remove(root)
    assert not storage.exists(root)


def test_files(root):
    path = f"{root}/file"
    with pytest.raises(CheckpointError, match="file is missing"):
        storage.open_store(path)
    put(path, b"")
    assert storage.read_bytes(path, 0) == b""
    before = storage.stamp(path)
    put(path, b"0123456789")
    assert before != storage.stamp(path) == storage.stamp(path)
    assert storage.read_ranges(storage.open_store(path), [(7, 3), (1, 2)]) == [b"789", b"12"]
    with pytest.raises(CheckpointError, match="truncated"):
        storage.read_range(storage.open_store(path), 7, 4)
    with pytest.raises(CheckpointError, match="not a regular file"):
        storage.open_store(root)


def test_formats_read_from_any_store(root, tmp_path):
    weight, made = entry("w", shape=(40, 30)), tmp_path / "made"
    write(safetensors.frame([weight]), made / "model.safetensors")
    write_all(xser.frames({"w": weight}, "rank.pt"), made)
    write_all(distcp.frames({"0.distcp": [distcp.Chunk("w", weight.shape, (0, 0), weight)]}, {}), made)
    for name in storage.walk(str(made)):
        put(f"{root}/{name}", (made / name).read_bytes())
    for view in (
        safetensors.read(f"{root}/model.safetensors")["w"],
        xser.read(f"{root}/rank.pt")["w"].view(),
        distcp.read(root).chunks("w")[0][1],
    ):
        assert storage.read_range(view.store, view.offset, 4800) == content(weight)


@pytest.mark.parametrize("root", ["memory", "s3"], indirect=True)
@pytest.mark.parametrize("size", [0, 10, 10 * MIB])
def test_writers(root, size):
    writer = storage.sink(f"{root}/kept", size)()
    stream(writer, LARGE[:size])
    writer.close()
    assert storage.read_bytes(f"{root}/kept", size) == LARGE[:size]
    writer = storage.sink(f"{root}/dropped", size)()
    stream(writer, LARGE[:size])
    writer.abort()
    assert storage.listdir(root) == ["kept"]


def test_a_missing_driver_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "fsspec.core", None)
    with pytest.raises(CheckpointError, match=r"neuronpar\[s3\]"):
        storage.exists("memory://x")


def test_an_unknown_scheme():
    with pytest.raises(CheckpointError, match="nosuchstore://x"):
        storage.exists("nosuchstore://x")


def test_a_chain_of_urls():
    with pytest.raises(CheckpointError, match="chain"):
        storage.exists("simplecache::memory://x")


def test_part_sizes_keep_to_the_limits_of_s3():
    pytest.importorskip("s3fs")
    from neuronpar.storage.s3 import part_size

    for size in (0, 50_000 * MIB, 50_000 * MIB + 1, 5 << 40):
        assert 5 * MIB <= part_size(size) <= 5 << 30
        assert 10_000 * part_size(size) >= size


def test_an_upload_replaces_the_old_object_only_when_whole(s3):
    s3.put_object(Bucket=s3.name, Key="file", Body=b"old")
    for end, expected in (("abort", b"old"), ("close", LARGE)):
        writer = storage.sink(f"{s3.url}/file", len(LARGE))()
        stream(writer, LARGE)
        assert len(s3.list_multipart_uploads(Bucket=s3.name)["Uploads"]) == 1
        assert storage.read_bytes(f"{s3.url}/file", 3) == b"old"
        getattr(writer, end)()
        found = s3.get_object(Bucket=s3.name, Key="file")
        assert found["Body"].read() == expected
        assert "Uploads" not in s3.list_multipart_uploads(Bucket=s3.name)
    assert found["ETag"].endswith('-3"')


def once(fault, wanted):
    """A fault for the first request with `wanted` in its method and path."""
    left = [fault]
    return lambda method, path: left.pop() if left and wanted in f"{method} {path}" else None


@pytest.mark.parametrize("fault", [500, 503, "drop", "cut"])
def test_passing_faults_are_survived(s3, line, fault):
    line.fault = once(fault, "partNumber=2")
    storage.write_bytes(f"{s3.url}/file", LARGE)
    line.fault = once(fault, "GET")
    assert storage.read_bytes(f"{s3.url}/file", len(LARGE)) == LARGE


@pytest.mark.parametrize(("status", "tries"), [(500, 2), (403, 1)])
def test_a_read_that_keeps_failing_names_the_object_and_the_cause(s3, line, status, tries):
    s3.put_object(Bucket=s3.name, Key="file", Body=b"data")
    store = storage.open_store(f"{s3.url}/file")
    line.log.clear()
    line.fault = lambda *_: status
    with pytest.raises(CheckpointError, match=f"cannot read {s3.url}/file: .*the line is down"):
        storage.read_range(store, 0, 4)
    assert len(line.log) == tries


@pytest.mark.parametrize("broken", ["partNumber=1", "partNumber=3", r"POST .*uploadId"])
def test_a_failed_upload_leaves_nothing(s3, line, broken):
    line.fault = lambda method, path: 403 if re.search(broken, f"{method} {path}") else None
    with pytest.raises(OutputError, match=f"cannot write {s3.url}/file: .*the line is down"):
        storage.write_bytes(f"{s3.url}/file", LARGE)
    assert line.log[-1][0] == "DELETE"
    assert not storage.exists(f"{s3.url}/file")
    assert "Uploads" not in s3.list_multipart_uploads(Bucket=s3.name)


def test_the_parts_of_a_file_travel_together(s3, line):
    together = threading.Barrier(3, timeout=10)

    def meet(method, path):
        if "partNumber" in path:
            together.wait()

    line.fault = meet
    storage.write_bytes(f"{s3.url}/file", LARGE)
    assert not together.broken


def test_a_writer_waits_for_its_parts_when_the_background_is_full(s3, monkeypatch):
    monkeypatch.setattr("neuronpar.storage.s3._background", threading.Semaphore(0))
    writer = storage.sink(f"{s3.url}/file", len(LARGE))()
    stream(writer, LARGE)
    (upload,) = s3.list_multipart_uploads(Bucket=s3.name)["Uploads"]
    parts = s3.list_parts(Bucket=s3.name, Key="file", UploadId=upload["UploadId"])["Parts"]
    assert [part["Size"] for part in parts] == [5 * MIB] * 2
    writer.abort()


def test_changes_by_others_are_seen(s3):
    s3.put_object(Bucket=s3.name, Key="run/a", Body=b"one")
    assert storage.listdir(f"{s3.url}/run") == ["a"]
    store = storage.open_store(f"{s3.url}/run/a")
    s3.put_object(Bucket=s3.name, Key="run/b", Body=b"")
    s3.put_object(Bucket=s3.name, Key="run/a", Body=b"two")
    assert storage.listdir(f"{s3.url}/run") == storage.walk(f"{s3.url}/run") == ["a", "b"]
    with pytest.raises(CheckpointError, match="run/a was replaced"):
        storage.read_range(store, 0, 3)


def test_folder_markers_and_keys_that_pose_as_paths_are_not_files(s3):
    for key in ("run/", "run/sub/", "run/sub/a", "run/sub/../../b"):
        s3.put_object(Bucket=s3.name, Key=key, Body=b"")
    assert storage.is_dir(f"{s3.url}/run")
    assert storage.listdir(f"{s3.url}/run") == ["sub"]
    assert storage.walk(f"{s3.url}/run") == ["sub/a"]
    storage.remove(f"{s3.url}/run")
    assert s3.list_objects_v2(Bucket=s3.name)["KeyCount"] == 0


def test_a_missing_bucket_is_reported_not_created(s3):
    with pytest.raises(OutputError, match=r"s3://mistyped/file.*bucket"):
        put("s3://mistyped/file", b"x")


def test_an_upload_whose_last_answer_is_lost_succeeds_if_its_own_object_is_there(s3, line):
    def at_the_end(fault):
        return lambda method, path: fault if method == "POST" and "uploadId" in path else None

    line.fault = at_the_end("unheard")
    put(f"{s3.url}/a", LARGE)
    assert s3.get_object(Bucket=s3.name, Key="a")["Body"].read() == LARGE
    line.fault = at_the_end((404, "NoSuchUpload", "there is no such upload"))
    with pytest.raises(OutputError, match="no such upload"):
        put(f"{s3.url}/a", LARGE[::-1])


def test_expired_credentials_are_named(s3, line):
    line.fault = lambda method, path: (400, "ExpiredToken", "The provided token has expired.")
    for call in (storage.exists, storage.open_store):
        with pytest.raises(CheckpointError, match="token has expired"):
            call(f"{s3.url}/a")


def test_an_access_point_is_the_bucket_of_an_upload(s3, monkeypatch):
    from s3fs import S3FileSystem

    point, calls = "arn:aws:s3:us-east-1:123456789012:accesspoint/models", []

    async def record(self, method, **arguments):
        calls.append((method, arguments["Bucket"], arguments["Key"]))

    monkeypatch.setattr(S3FileSystem, "_call_s3", record)
    storage.write_bytes(f"s3://{point}/run/a", b"a")
    assert calls == [("put_object", point, "run/a")]


@pytest.mark.parametrize("driver", ["returns early", "cannot copy"])
def test_a_rename_keeps_the_original_until_its_copy_is_whole(tmp_path, monkeypatch, driver):
    memory = pytest.importorskip("fsspec.implementations.memory").MemoryFileSystem

    def cp_file(fs, old, new):
        if driver == "cannot copy":
            raise NotImplementedError
        fs.pipe_file(new, b"")
        threading.Timer(0.1, lambda: fs.pipe_file(new, fs.cat_file(old))).start()

    monkeypatch.setattr(memory, "cp_file", cp_file)
    root = f"memory://{tmp_path.name}"
    put(f"{root}/old", b"weights")
    storage.rename(f"{root}/old", f"{root}/new")
    assert (storage.listdir(root), storage.read_bytes(f"{root}/new", 10)) == (["new"], b"weights")
