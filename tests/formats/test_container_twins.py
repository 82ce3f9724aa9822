"""The C readers of zip archives and safetensors headers beside Python: the same value, or the same refusal."""

import json
import random
import re
import zipfile

import pytest

from neuronpar import _core
from neuronpar.formats import safetensors, ziparchive
from neuronpar.formats.limits import Malformed
from tests.formats import archive_twin
from tests.formats.test_torchzip import DATA, MALFORMED, archive, tensor

ROUNDS = 3000
BEFORE = b"another item"
WORDS = (
    *(bytes([mark]) for mark in b'{}[]",:\\ 01-.e\xff'),
    b'"data_offsets"',
    b"[3,4]",
    b'"a":',
    b"9" * 18,
    b"",
)


def mutated(data, rng, words):
    data = bytearray(data)
    for _ in range(rng.randint(1, 2)):
        at = rng.randrange(len(data))
        word = rng.choice(words)
        data[at : at + rng.choice((0, len(word), len(word), len(word), 1))] = word
    return bytes(data)


def outcome(read, data):
    try:
        return read(data)
    except Malformed as error:
        return re.sub(r"claims \d{19,}", "claims too many", str(error))


def read_archive(data):
    """As the second of two items of a file."""
    whole = BEFORE + data

    def read(ranges):
        assert all(offset + size <= len(whole) for offset, size in ranges)
        return b"".join(whole[offset : offset + size] for offset, size in ranges)

    _, (pickle, storages) = _core.read_archives(read, [(0, len(BEFORE), ""), (len(BEFORE), len(data), "")])
    if isinstance(storages, str):
        raise ziparchive.fault(pickle, storages)
    return pickle, {name: (at - len(BEFORE), size, crc) for name, (at, size, crc) in storages.items()}


def compare_archive(data):
    """Returns whether it is sound."""
    ours = outcome(read_archive, data)
    assert ours == outcome(archive_twin.read, data), data
    return type(ours) is not str


@pytest.mark.parametrize("name", MALFORMED)
def test_malformed_archives(name):
    compare_archive(MALFORMED[name][0])


def test_mutated_archives(monkeypatch):
    many = {"byteorder": b"little", "data/": b"", **{f"data/{key}": DATA * 3 for key in range(1, 18)}}
    inputs = [archive(tensor(), {"byteorder": b"little"}), archive(tensor(), many)]
    inputs.append(archive(tensor(), comment=b"c" * 1500))
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 10)
    inputs.append(archive(tensor(), wide=True))
    assert all(map(compare_archive, inputs))
    rng, words = random.Random(0), (b"\0", b"\1", b"/", b"0", b"\xff", b"\xff" * 4, b"\xff" * 8, b"PK\5\6")
    sound = sum(compare_archive(mutated(rng.choice(inputs), rng, words)) for _ in range(ROUNDS))
    assert ROUNDS / 10 < sound < ROUNDS * 0.9


def test_an_error_in_reading_an_archive_is_passed_on():
    data, calls = archive(tensor(), comment=b"c" * 3000), []

    def read(ranges):
        calls.append(ranges)
        if calls[1:]:
            raise OSError("gone")
        return b"".join(data[offset : offset + size] for offset, size in ranges)

    with pytest.raises(OSError, match="gone"):
        _core.read_archives(read, [(0, len(data), "")])
    with pytest.raises(ValueError, match="other bytes"):
        _core.read_archives(lambda _: b"", [(0, len(data), "")])


def unfolded(text):
    names, forms, rows = safetensors._parse(text)
    header = {}
    for name, form, moved in zip(names, rows[::2], rows[1::2], strict=True):
        header[name] = forms[form]
        if moved:
            header[name] = {**forms[form], "data_offsets": [at + moved for at in forms[form]["data_offsets"]]}
    return header


def compare_header(text):
    """Returns whether it is an object, with no key twice."""
    try:
        theirs = json.loads(text.decode(), object_pairs_hook=safetensors._unique)
    except (ValueError, Malformed):
        theirs = None
    ours = outcome(unfolded, text)
    assert ours == theirs if type(theirs) is dict else type(ours) is str and "too deeply" not in ours, text
    return type(theirs) is dict


def test_mutated_headers():
    header = {
        "__metadata__": {"note": '"data_offsets":[1,2]}', "data_offsets": "\\"},
        'a"\\é': {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]},
        "b": {"dtype": "F32", "shape": [2], "data_offsets": [8, 16]},
        "c": {"data_offsets": [16, 16], "more": {"data_offsets": [5, 6]}, "shape": [], "dtype": None},
        "d": [{"data_offsets": [5, 6]}, "data_offsets"],
        "e": 1,
    }
    inputs = [
        json.dumps(header, indent=1),
        json.dumps(header, separators=(",", ":"), ensure_ascii=False),
        "{}",
    ]
    rng = random.Random(0)
    assert all(compare_header(text.encode()) for text in inputs)
    sound = sum(compare_header(mutated(rng.choice(inputs).encode(), rng, WORDS)) for _ in range(2 * ROUNDS))
    assert ROUNDS / 10 < sound < ROUNDS


@pytest.mark.parametrize("shapes", [3, 2000])
def test_entries_of_one_shape_share_a_form(shapes):
    header = {
        f"w{i}": {"dtype": "U8", "shape": [i % shapes], "data_offsets": [i * i, i * i + i % shapes]}
        for i in range(4000)
    }
    text = json.dumps(header).encode()
    assert compare_header(text)
    assert shapes <= len(safetensors._parse(text).forms) <= 2 * shapes
