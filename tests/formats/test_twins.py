"""The C interpreter and its tables beside their Python twins: the same value, or the same refusal."""

import argparse
import collections
import pickle
import random
import re
import tracemalloc

import pytest
from hypothesis import given

from neuronpar.errors import CheckpointError
from neuronpar.formats import distcp, pickles
from neuronpar.formats.chunk_index import OBJECT, ChunkIndex
from neuronpar.formats.limits import Malformed
from neuronpar.formats.pickles import Global, Record
from tests.formats import metadata_twin, pickle_twin
from tests.formats.files import entry
from tests.formats.test_distcp import FILES, OBJECTS
from tests.formats.test_pickles import MALFORMED, VALUES
from tests.support import reference

NOWHERE = (None, None, None, 0)
ROUNDS = 4000
BUILDERS = {
    Global("a", "first"): lambda args: args[0],
    Global("a", "made"): lambda args: Record(Global("b", "c")),
}
WORDS = [
    *(bytes([opcode]) for opcode in b"(((())]]}}\x8fNN\x88\x89t\x85\x85\x86\x87\x91"),
    *(bytes([opcode]) for opcode in b"aaessuu\x90bRRR\x81\x92\x93Q01\x94\x94"),
    *(b"%c%c" % (opcode, index) for opcode in b"qhK" for index in (0, 1, 2, 9)),
    *(b"%c\x09\x00\x00\x80" % opcode for opcode in b"rjJ"),
    *(b"c%b\n" % name.replace(b".", b"\n") for name in (
        b"a.b", b"a.first", b"a.made", b"torch.Size", b"torch.int8", b"collections.OrderedDict", b"builtins.set",
        b"__builtin__.frozenset", b"builtins.bytes", b"_codecs.encode",
    )),
    *(pickle.dumps(value, 2)[2:-1] for value in (2**63, 2**64, -(2**64), 1 - 2**64, -1, 0.5)),
    b"U\x06latin1", b"U\x02\xc3\xbf", b"U\x02\xc4\x80", b"C\x01x",
]  # fmt: skip


def written_out(value, seen):
    """Comparable by ==, with types and with what is shared."""
    if isinstance(value, (list, dict, set, Record)):
        if id(value) in seen:
            return seen[id(value)]
        seen[id(value)] = len(seen)
    if isinstance(value, Record):
        parts = value.kind, value.args, value.state, value.items
    elif type(value) is dict:
        parts = *value, *value.values()
    elif type(value) in (set, frozenset):
        return type(value), sorted(map(repr, value))
    elif type(value) in (list, tuple):
        parts = value
    else:
        return type(value), repr(value)
    return type(value), [written_out(part, seen) for part in parts]


def outcome(read, data):
    try:
        return read(data)
    except (Malformed, CheckpointError) as error:
        words = re.sub(
            r"^m (has a pickle that cannot be read|is not a valid checkpoint index): ", "", str(error)
        )
        return re.sub(r"near byte \d+", "", words).replace("a DType", "a Global")


def compare_pickle(data):
    """Returns whether it is sound."""
    ours, theirs = (
        outcome(lambda data, first=first: written_out(first(data, BUILDERS), {}), data)
        for first in (pickles.first, pickle_twin.first)
    )
    assert ours == theirs, data
    return type(ours) is not str


def mutated(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 2)):
        at, other = rng.randrange(len(data)), rng.randrange(len(data))
        data[at : at + rng.choice((0, 1, 1, 1, 2))] = rng.choice(
            (rng.randbytes(1), rng.choice(WORDS), data[other : other + 1])
        )
    return bytes(data)


@given(VALUES)
def test_generated_values(value):
    assert all(compare_pickle(pickle.dumps(value, protocol)) for protocol in range(2, 6))


@pytest.mark.parametrize(
    "name", [name for name in MALFORMED if not re.match("deep_(t|i)|billion_laughs$", name)]
)
def test_malformed(name):
    compare_pickle(MALFORMED[name][0])


def test_random_programs():
    """Each grows by any word that leaves it sound, so that it gets somewhere."""
    rng, program, sound = random.Random(0), b"N", 0
    for _ in range(5 * ROUNDS):
        longer = program + rng.choice(WORDS)
        if compare_pickle(longer + b"."):
            program, sound = longer if len(longer) < 120 else b"N", sound + 1
    assert ROUNDS < sound < 4 * ROUNDS


def test_mutated_pickles():
    value = argparse.Namespace(a=[1.5, -(2**70), b"\xff", "é模😀", bytearray(1)], b={frozenset([(1, None)])})
    value.c = collections.OrderedDict(me=value, again=value.a, queue=collections.deque([300, 70_000]))
    rng, inputs = random.Random(0), [pickle.dumps(value, protocol) for protocol in (2, 5)]
    assert sum(compare_pickle(mutated(rng.choice(inputs), rng)) for _ in range(ROUNDS)) > ROUNDS / 20


def places(index, key):
    return {
        None if offsets == OBJECT else offsets: (index.text(row[0]), *row[1:], *NOWHERE[len(row) :])
        if row
        else NOWHERE
        for offsets, row in index.places(key).items()
    }


def tables(data):
    index = ChunkIndex(data, "m")
    tensors = {key: (dtype, shape, list(boxes)) for key, (dtype, shape, boxes) in index.tensors.items()}
    return (
        tensors,
        index.objects,
        {key: (places(index, key), index.path(key)) for key in (*tensors, *index.objects)},
    )


def test_real_indexes():
    paths = [path for case in reference.cases("megatron") for path in case.rglob(".metadata")]
    assert paths
    for path in paths[:8]:
        assert tables(path.read_bytes()) == metadata_twin.read(path.read_bytes())


def compare_index(data):
    ours, theirs = outcome(tables, data), outcome(metadata_twin.read, data)
    # With two faults, either may be named. To the tables a dtype is a class like any other, so it can be called.
    assert ours == theirs or type(ours) is type(theirs) is str or theirs == "it calls a Global", data
    return type(ours) is not str


def test_mutated_indexes():
    paths = {"w": ("w",), "optimizer.step": ("optimizer", "step"), "equal": ("other", 1)}
    written = distcp.frames(FILES, OBJECTS, paths=paths)[distcp.METADATA].data
    rng, inputs = random.Random(0), [written, pickles.dumps(pickles.loads(written, ""))]
    assert sum(compare_index(mutated(rng.choice(inputs), rng)) for _ in range(ROUNDS)) > ROUNDS / 20


def test_chunks_that_are_not_used_become_no_objects():
    chunks = [distcp.Chunk("w", (5000, 3), (i, 0), entry("w", "int8", (1, 3))) for i in range(5000)]
    data = distcp.frames({"a": chunks}, {})[distcp.METADATA].data
    tracemalloc.start()
    index = ChunkIndex(data, "m")
    boxes = index.tensors["w"].chunks
    assert len(boxes) == 5000
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 32 * 5000
    assert boxes[4999] == ((4999, 0), (1, 3))


def test_shared_parts_cannot_multiply_the_work():
    pickler, kind = pickles.Pickler(), Global("m", "Record")
    box = pickler.share(Record(kind, (), {"offsets": (), "sizes": (), **dict.fromkeys(range(20_000))}))
    fields = {"properties": Record(kind, (), (kind,)), "size": (), "chunks": [box] * 20_000}
    root = Record(kind, (), {"state_dict_metadata": {"w": Record(kind, (), fields)}, "storage_data": {}})
    with pytest.raises(CheckpointError, match="repeats its parts"):
        ChunkIndex(pickler.dumps(root), "m")
