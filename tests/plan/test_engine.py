"""What the engine reads, what it refuses, and how it fails."""

import os
import resource
import signal
import threading
import zlib

import ml_dtypes
import numpy as np
import pytest

from neuronpar import dtypes
from neuronpar.errors import CheckpointError, OutputError
from neuronpar.plan import (
    Checksum,
    Difference,
    Entry,
    File,
    Frame,
    Held,
    Limits,
    Piece,
    Scale,
    Slot,
    Source,
    View,
    whole,
)
from tests.plan import twin

MATRIX = np.arange(64 * 4096, dtype=np.float32).reshape(64, 4096)
SHAPES = {"w": MATRIX.shape}


def part(offset, extent, name="w", at=(0, 0)):
    return Piece(name, offset, extent, at, (0, 1), (1, 1))


def columns(rank, ranks):
    width = MATRIX.shape[1] // ranks
    return Entry("w", dtypes.FLOAT32, (64, width), [part((0, rank * width), (64, width))])


def frame_of(*entries):
    return Frame(b"head", [Slot(entry, 4) for entry in entries])


def held_in(store, array=MATRIX, name="w", **changes):
    held = twin.whole_held(name, array)
    return held._replace(view=held.view._replace(store=store, **changes))


def target(entry):
    array = np.zeros(entry.shape, entry.dtype.numpy())
    return array, [Held(entry.name, twin.memory_view(array), entry.pieces)]


@pytest.fixture
def file(tmp_path):
    return twin.file_of(tmp_path / "source", MATRIX.tobytes())


@pytest.fixture
def source(file):
    return Source(SHAPES, [held_in(file)])


@pytest.mark.parametrize("max_memory", [None, 100_000])
def test_a_cut_reads_each_byte_once_though_the_files_differ_in_order(tmp_path, file, max_memory):
    source = Source({**SHAPES, "v": MATRIX.shape}, [held_in(file), held_in(file, name="v")])
    files = []
    for rank in range(8):
        own = Entry("v", dtypes.FLOAT32, (8, 4096), [part((8 * rank, 0), (8, 4096), "v")])
        entries = [columns(rank, 8), own][:: 1 if rank % 2 else -1]
        files.append((str(tmp_path / str(rank)), frame_of(*entries)))
    assert source.write(files, Limits(max_memory=max_memory), flush=False).bytes_read == 2 * MATRIX.nbytes
    assert (tmp_path / "3").read_bytes() == b"head" + MATRIX[:, 1536:2048].tobytes() + MATRIX[24:32].tobytes()


def test_a_rank_reads_only_its_columns_unless_requests_are_slow():
    reader = twin.BytesReader("remote", MATRIX.tobytes())
    array, targets = target(columns(1, 4))
    assert Source(SHAPES, [held_in(reader)]).fill(targets).bytes_read == array.nbytes
    reader.requests, reader.request_size = [], 8 << 20
    Source(SHAPES, [held_in(reader)]).fill(targets)
    assert len(reader.requests) == 1
    assert np.array_equal(array, MATRIX[:, 1024:2048])


def test_requests_stay_within_max_memory():
    reader = twin.BytesReader("remote", MATRIX.tobytes())
    reader.request_size = 8 << 20
    limits = Limits(threads=2, max_memory=1 << 16)
    Source(SHAPES, [held_in(reader)]).write(
        [(twin.BytesWriter, frame_of(columns(0, 1)))], limits, flush=False
    )
    assert max(size for _, size in reader.requests) <= 1 << 15


def test_many_files_need_few_descriptors(tmp_path, source):
    entries = [columns(rank, 256) for rank in range(256)]
    paths = [tmp_path / str(rank) for rank in range(256)]
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 64, before[1]))
    try:
        files = [(str(path), frame_of(entry)) for path, entry in zip(paths, entries, strict=True)]
        source.write(files, Limits(threads=4), flush=True)
        held = [
            Held("w", View(File(path, frame.size), 4, dtypes.FLOAT32, entry.shape, (64, 4)), entry.pieces)
            for (path, frame), entry in zip(files, entries, strict=True)
        ]
        assert Source(SHAPES, held).compare(source, Limits(threads=4)) == []
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)
    assert paths[255].read_bytes() == b"head" + MATRIX[:, -16:].tobytes()


def test_positions_beyond_4_gib(tmp_path):
    path, shape = tmp_path / "sparse", (3, 1 << 31)
    with path.open("wb") as sparse:
        sparse.seek((3 << 31) - 4)
        sparse.write(b"last")
    view = View(File(str(path), 3 << 31), 0, dtypes.UINT8, shape, (1 << 31, 1))
    array, targets = target(Entry("w", dtypes.UINT8, (3, 4), [part((0, (1 << 31) - 4), (3, 4))]))
    Source({"w": shape}, [Held("w", view, whole("w", shape).pieces)]).fill(targets)
    assert array.tobytes() == bytes(8) + b"last"


def test_an_expanded_source(file):
    source = Source(SHAPES, [held_in(file, strides=(0, 4))])
    array, targets = target(columns(1, 2))
    source.fill(targets, Limits(max_memory=4096))
    assert (array == MATRIX[0, 2048:]).all()


def test_a_prepared_fill_follows_memory_that_moves():
    ours, (_, targets) = twin.whole_held("w", MATRIX), target(columns(0, 1))
    transfer = Source(SHAPES, [ours]).prepare_fill(targets)
    transfer.run()
    newer, array = MATRIX + 1, np.zeros_like(MATRIX)
    ours.view.store.address, targets[0].view.store.address = newer.ctypes.data, array.ctypes.data
    transfer.run()
    assert np.array_equal(array, newer)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("in_file", [False, True])
def test_scales_are_applied_by_stored_position(tmp_path, transposed, in_file):
    rng = np.random.default_rng(0)
    weights = rng.normal(size=(2, 21, 38)).astype(ml_dtypes.float8_e4m3fn)
    factors = rng.random((2, 6, 5), np.float32)
    exact = weights.astype(np.float32) * factors.repeat(4, 1).repeat(8, 2)[:, :21, :38]
    views = [twin.memory_view(array) for array in (weights, factors)]
    if in_file:
        views = [
            v._replace(store=twin.file_of(tmp_path / str(v.dtype), v.store.owner.tobytes())) for v in views
        ]
    # Two tensors interleave along the last stored axis.
    models = {name: exact[..., i::2].swapaxes(1, 2 if transposed else 1) for i, name in enumerate("ab")}
    axes, steps = ((0, 2, 1), (1, 2, 1)) if transposed else ((0, 1, 2), (1, 1, 2))
    pieces = [Piece(n, (0, 0, 0), models[n].shape, (0, 0, i), axes, steps) for i, n in enumerate("ab")]
    held = Held("q", views[0]._replace(scale=Scale(views[1], (4, 8))), pieces)
    source = Source(twin.shapes_of(models), [held])

    expected = models["b"][:, 5:, 3:]
    piece = Piece("b", (0, 5, 3), expected.shape, (0, 0, 0), (0, 1, 2), (1, 1, 1))
    array, targets = target(Entry("b", dtypes.FLOAT32, expected.shape, [piece]))
    source.fill(targets, Limits(max_memory=500))
    assert array.tobytes() == expected.tobytes()
    rounded = [twin.whole_held(name, model.astype(ml_dtypes.bfloat16)) for name, model in models.items()]
    assert source.compare(Source(source.shapes, rounded)) == []


def test_scales_that_do_not_fit_are_refused():
    held = twin.whole_held("w", np.zeros((8, 8), ml_dtypes.float8_e4m3fn))
    scale = Scale(twin.memory_view(np.ones((1, 2), np.float32)), (4, 4))
    with pytest.raises(CheckpointError, match=r"scales of shape \(2, 2\)"):
        Source({"w": (8, 8)}, [held._replace(view=held.view._replace(scale=scale))])


def test_only_a_finite_value_overflows():
    model = {"fine": np.float32([1, np.inf, np.nan, 65504]), "large": np.float32([1, 2, 3, -65520])}
    source = Source(twin.shapes_of(model), [twin.whole_held(*item) for item in model.items()])
    assert source.fill([twin.whole_held(name, np.zeros(4, np.float16)) for name in model]).overflowed == [
        "large"
    ]


def test_integers_are_not_cast():
    with pytest.raises(CheckpointError, match="w has two types"):
        Source(SHAPES, [twin.whole_held("w", MATRIX)]).fill([twin.whole_held("w", MATRIX.astype(np.int32))])


def test_replicas_that_differ_stop_a_fill_before_it_begins(file):
    other = MATRIX.copy()
    other[3, 5] = other[9, 0] = -1
    source = Source(SHAPES, [held_in(file), twin.whole_held("w", other)._replace(name="copy")])
    target = np.zeros_like(MATRIX)
    outcome = source.fill([twin.whole_held("w", target)], check_replicas=True)
    assert outcome.differences == [Difference("w", (3, 5), 2, "w", "copy")]
    assert not target.any()


def test_replicas_in_the_same_bytes_are_not_read():
    reader = twin.BytesReader("remote", MATRIX.tobytes())
    assert Source(SHAPES, [held_in(reader), held_in(reader)]).check_replicas() == []
    assert reader.requests == []


@pytest.mark.parametrize("max_memory", [None, 10_000])
def test_a_checksum_is_verified_when_its_views_are_all_read(file, max_memory):
    checksum = Checksum(0, MATRIX.nbytes, zlib.crc32(MATRIX.tobytes()) ^ 1)
    halves = [
        held_in(file, MATRIX[:32], name, offset=i * MATRIX.nbytes // 2, checksum=checksum)
        for i, name in enumerate("ab")
    ]
    source, limits = Source(dict.fromkeys("ab", (32, 4096)), halves), Limits(max_memory=max_memory)
    assert source.select(["b"]).fingerprints(limits).keys() == {"b"}
    with pytest.raises(CheckpointError, match=f"{file.name} is damaged"):
        source.fingerprints(limits)


@pytest.mark.parametrize(
    "changes", [{"offset": 1}, {"offset": -4}, {"strides": (1 << 70, 4)}, {"strides": (-4, 4)}]
)
def test_a_view_outside_its_file_is_refused(file, changes):
    with pytest.raises(CheckpointError, match=f"{file.name} is truncated or damaged"):
        Source(SHAPES, [held_in(file, **changes)])


def test_an_absurd_shape_is_refused(file):
    shape = (1 << 40, 1 << 40)
    view = held_in(file).view._replace(shape=shape, strides=(0, 0))
    with pytest.raises(CheckpointError, match="w is too large"):
        Source({"w": shape}, [Held("w", view, whole("w", shape).pieces)])


@pytest.mark.parametrize("ats", [[0], [0, 0], [0, 1], [0, 2, 2], [0, 3]])
def test_pieces_must_tile_their_entry(tmp_path, source, ats):
    entry = Entry("e", dtypes.FLOAT32, (3, 4), [part((0, 0), (3, 2), at=(0, at)) for at in ats])
    with pytest.raises(AssertionError, match="internal error"):
        source.write([(str(tmp_path / "out"), frame_of(entry))], flush=False)
    assert not (tmp_path / "out").exists()


def test_a_source_that_shrinks_or_vanishes(file, source):
    os.truncate(file.name, 100)
    with pytest.raises(CheckpointError, match=f"{file.name} was truncated"):
        source.fingerprints()
    os.unlink(file.name)
    with pytest.raises(CheckpointError, match=f"cannot read {file.name}: No such file"):
        source.fingerprints()


def test_a_file_that_cannot_be_made(tmp_path, source):
    with pytest.raises(OutputError, match="absent/out: No such file"):
        source.write([(str(tmp_path / "absent" / "out"), Frame(b""))], flush=False)


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_a_link_is_replaced_and_not_written_through(tmp_path, file, source, link):
    link(file.name, tmp_path / "out")
    source.write([(str(tmp_path / "out"), Frame(b"new"))], flush=True)
    assert (tmp_path / "out").read_bytes() == b"new"
    assert (tmp_path / "source").read_bytes() == MATRIX.tobytes()


def test_a_failing_reader_aborts_the_open_writers():
    class Failing(twin.BytesReader):
        def read_into(self, offset, buffer):
            if offset > self.size // 2:
                raise ConnectionError("lost")

    writers = [twin.BytesWriter() for _ in range(2)]
    files = [(lambda writer=writer: writer, frame_of(columns(i, 2))) for i, writer in enumerate(writers)]
    source = Source(SHAPES, [held_in(Failing("remote", MATRIX.tobytes()))])
    with pytest.raises(ConnectionError, match="lost"):
        source.write(files, Limits(threads=2, max_memory=1 << 16), flush=False)
    assert [writer.ends for writer in writers] == [["abort"], ["abort"]]


def test_callbacks_run_on_the_calling_thread(tmp_path, source):
    calls = []

    def note(*arguments):
        calls.append((threading.get_ident(), *arguments))

    frame = frame_of(columns(0, 1))
    transfer = source.prepare_write([(str(tmp_path / "out"), frame)], Limits(4, 1 << 16, note))
    transfer.run(flush=True, finished=note)
    assert {call[0] for call in calls} == {threading.get_ident()}
    assert calls[-1][1:] == (frame.size, frame.size)
    assert [call[1:] for call in calls if len(call) == 2] == [(0,)]


def test_a_signal_stops_a_run_that_never_enters_python():
    def interrupt(*_):
        raise KeyboardInterrupt

    shape = (1 << 30, 1 << 12)  # hours of work
    view = twin.memory_view(MATRIX)._replace(shape=shape, strides=(0, 4))
    source = Source({"w": shape}, [Held("w", view, whole("w", shape).pieces)])
    before = signal.signal(signal.SIGALRM, interrupt)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            source.fingerprints(Limits(threads=2))
    finally:
        signal.signal(signal.SIGALRM, before)
