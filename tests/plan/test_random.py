"""Every job, between random layouts, against the twin."""

import random

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from neuronpar.errors import CheckpointError
from neuronpar.ops import fingerprint
from neuronpar.plan import Held, Limits, Source, crop, moves
from tests.plan import twin

seeds = st.integers(0, 2**32).map(random.Random)
FLOATS = [np.float32, np.float64, np.float16, ml_dtypes.bfloat16]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("random")


def limits(rng):
    return Limits(threads=rng.randint(1, 3), max_memory=rng.choice([1, 300, 2000, None]))


def store(rng, model, folder, tensors=None):
    tensors = twin.random_layout(rng, twin.shapes_of(model)) if tensors is None else tensors
    arrays = [twin.stored_array(t, model, model["t0"].dtype, padding=rng.randint(1, 9)) for t in tensors]
    return Source(twin.shapes_of(model), twin.hold(rng, tensors, arrays, folder))


def typed_model(rng):
    """A model, and a type that it can be cast to."""
    dtype = rng.choice([*FLOATS, np.uint8, np.int64])
    return twin.random_model(rng, dtype), rng.choice([dtype, *FLOATS]) if dtype in FLOATS else dtype


def held_mask(tensors, model):
    masks = {name: np.zeros(array.shape, bool) for name, array in model.items()}
    for piece in (piece for tensor in tensors for piece in tensor.pieces):
        for logical, _ in twin.placements(piece, model[piece.name].shape):
            if logical is not None:
                masks[piece.name][logical] = True
    return masks


@given(seeds)
def test_fill(folder, rng):
    model, dtype = typed_model(rng)
    source = store(rng, model, folder)
    tensors = twin.random_layout(rng, source.shapes)
    arrays = [twin.scattered(rng, np.full(t.shape, 5, dtype), flips=True)[0] for t in tensors]
    targets = [Held(t.name, twin.memory_view(a), t.pieces) for t, a in zip(tensors, arrays, strict=True)]
    outcome = source.fill(targets, limits(rng), check_replicas=True)
    assert outcome[1:] == (sum(array.nbytes for array in arrays), [], [])
    for tensor, array in zip(tensors, arrays, strict=True):
        assert array.tobytes() == twin.stored_array(tensor, model, dtype).tobytes()


@given(seeds)
def test_write(folder, rng):
    model, dtype = typed_model(rng)
    source = store(rng, model, folder)
    tensors = twin.random_layout(rng, source.shapes) * rng.choice([1, 2])
    count = rng.randint(1, 6)
    files, expected, writers = [], [], {}
    for i in range(count):
        own = rng.sample(tensors[i::count], len(tensors[i::count]))
        own = list({tensor.name: tensor for tensor in own}.values())
        frame, data = twin.framed(rng, own, [twin.stored_array(t, model, dtype) for t in own])
        assert frame.size == len(data)
        expected.append(data)
        if rng.random() < 0.3:
            writers[i] = twin.BytesWriter()
        files.append(((lambda i=i: writers[i]) if i in writers else str(folder / f"out-{i}"), frame))
    finished = []
    outcome = source.prepare_write(files, limits(rng)).run(flush=rng.random() < 0.1, finished=finished.append)
    assert outcome[1:] == (sum(map(len, expected)), [], [])
    assert sorted(finished) == list(range(count))
    for i, data in enumerate(expected):
        assert (writers[i].data if i in writers else (folder / f"out-{i}").read_bytes()) == data
    assert all(writer.ends == ["close"] for writer in writers.values())


@given(seeds)
def test_compare_finds_what_was_changed_where_both_hold_it(folder, rng):
    model, _ = typed_model(rng)
    changes = {
        name: np.array([rng.random() < 0.02 for _ in a.flat]).reshape(a.shape) for name, a in model.items()
    }
    changed = {name: np.where(changes[name], np.zeros_like(array), array) for name, array in model.items()}
    theirs = [tensor for tensor in twin.random_layout(rng, twin.shapes_of(model)) if rng.random() < 0.9]
    held = held_mask(theirs, model)
    found = store(rng, model, folder).compare(store(rng, changed, folder, theirs), limits(rng))
    places = {name: np.argwhere(changes[name] & held[name]) for name in model}
    assert [d[:3] for d in found] == [(name, tuple(at[0]), len(at)) for name, at in places.items() if len(at)]


@given(seeds)
def test_a_changed_replica_is_named_and_never_read_in_place_of_the_first(folder, rng):
    model = twin.random_model(rng)
    shapes = twin.shapes_of(model)
    tensors = twin.random_layout(rng, shapes) + twin.random_layout(rng, shapes)
    arrays = [twin.stored_array(tensor, model, np.float32) for tensor in tensors]
    piece = tensors[-1].pieces[0]
    logical, stored = rng.choice(list(twin.placements(piece, shapes[piece.name])))
    arrays[-1][stored] = -1
    source = Source(shapes, twin.hold(rng, tensors, arrays, folder))
    found = [(d.name, d.index, d.count, d.theirs) for d in source.check_replicas(limits(rng))]
    assert found == ([] if logical is None else [(piece.name, logical, 1, tensors[-1].name)])
    assert source.fingerprints(limits(rng)) == {name: fingerprint(array) for name, array in model.items()}


@given(seeds)
def test_a_partial_source_knows_what_it_lacks(folder, rng):
    model = twin.random_model(rng)
    tensors = [tensor for tensor in twin.random_layout(rng, twin.shapes_of(model)) if rng.random() < 0.7]
    source = store(rng, model, folder, tensors)
    lacking = [name for name, mask in held_mask(tensors, model).items() if not mask.all()]
    assert source.missing() == lacking
    for name in lacking:
        array = np.zeros_like(model[name])
        with pytest.raises(CheckpointError, match=name):
            source.fill([twin.whole_held(name, array)])
        assert not array.any()


@given(seeds)
def test_crop(rng):
    for tensor in twin.random_layout(rng, twin.shapes_of(twin.random_model(rng)))[:10]:
        offset = tuple(rng.randrange(n) for n in tensor.shape)
        extent = tuple(rng.randint(0, n - o) for n, o in zip(tensor.shape, offset, strict=True))
        moved = [
            (logical, tuple(i - o for i, o in zip(stored, offset, strict=True)))
            for piece in tensor.pieces
            for logical, stored in twin.placements(piece)
        ]
        expected = [pair for pair in moved if all(0 <= i < n for i, n in zip(pair[1], extent, strict=True))]
        cropped = [pair for piece in crop(tensor.pieces, offset, extent) for pair in twin.placements(piece)]
        assert sorted(cropped) == sorted(expected)


@given(seeds)
def test_moves(rng):
    shapes = twin.shapes_of(twin.random_model(rng))
    sources, targets = twin.random_layout(rng, shapes), twin.random_layout(rng, shapes)

    def elements(tensors):
        for index, tensor in enumerate(tensors):
            for piece in tensor.pieces:
                for logical, stored in twin.placements(piece, shapes[piece.name]):
                    if logical is not None:
                        yield (piece.name, logical), (index, stored)

    holders = {}
    for element, place in elements(sources):
        holders.setdefault(element, []).append(place)
    expected = [(holders[key][0], to) for key, to in elements(targets)]
    found = [
        ((move.source, at), (move.target, to))
        for move in moves(shapes, sources, targets)
        for (_, at), (_, to) in zip(
            *map(twin.placements, (move.source_piece, move.target_piece)), strict=True
        )
    ]
    assert sorted(found) == sorted(expected)
