import argparse
import collections
import http
import pickle
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from neuronpar import dtypes
from neuronpar.errors import CheckpointError
from neuronpar.formats import pickles
from neuronpar.formats.pickles import Global, Record

TEXT = st.text("a\n\0é模😀")
KEYS = TEXT | st.integers(-(2**63), 2**63) | st.tuples(TEXT, st.booleans())
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | TEXT | st.binary(),
    lambda inner: (
        st.lists(inner)
        | st.lists(inner).map(tuple)
        | st.dictionaries(KEYS, inner)
        | st.dictionaries(KEYS, inner).map(collections.OrderedDict)
        | st.sets(KEYS)
        | st.frozensets(KEYS)
    ),
    max_leaves=8,
)


def loads(data, **options):
    return pickles.loads(data, "file.pt", **options)


@given(VALUES)
def test_plain_values_agree_with_the_standard_module(value):
    for protocol in range(2, 6):
        assert loads(pickle.dumps(value, protocol)) == value
    assert pickle.loads(pickles.dumps(value)) == value


@pytest.mark.parametrize("protocol", range(2, 6))
def test_wide_operands_and_memo_indices(protocol):
    texts = [str(i) for i in range(1500)]
    numbers = [
        sign * (2**bits + step) for bits in (8, 16, 31, 32, 63, 99) for step in (-1, 0) for sign in (1, -1)
    ]
    value = [texts, texts[::-1], numbers, "x" * 70_000, b"\xff" * 300, "\ud800"]
    assert loads(pickle.dumps(value, protocol)) == value
    assert pickle.loads(pickles.dumps(value)) == value


@pytest.mark.parametrize("protocol", range(2, 6))
def test_foreign_objects_become_records(protocol):
    args = argparse.Namespace(layers=2, stop=http.HTTPStatus.OK, queue=collections.deque([1, 2]))
    args.owner = args
    record = loads(pickle.dumps(args, protocol))
    assert record.kind == Global("argparse", "Namespace")
    assert record.state["layers"] == 2
    assert record.state["owner"] is record
    assert (record.state["stop"].kind.name, record.state["stop"].args) == ("HTTPStatus", (200,))
    assert record.state["queue"].items == [1, 2]


def test_nothing_is_imported_or_called(tmp_path, monkeypatch):
    (tmp_path / "foreign_package.py").write_text("def make(): pass")
    monkeypatch.syspath_prepend(tmp_path)
    folder = str(tmp_path / "made")
    data = pickles.dumps([Record(Global("os", "mkdir"), (folder,)), Global("foreign_package", "make")])
    call, function = loads(data)
    assert (call.kind, call.args, function) == (("os", "mkdir"), (folder,), ("foreign_package", "make"))
    assert not (tmp_path / "made").exists()
    assert "foreign_package" not in sys.modules


def test_records_are_written_as_instances_and_calls():
    state = {"layers": 2, "stop": Record(Global("http", "HTTPStatus"), (200,))}
    data = pickles.dumps(Record(Global("argparse", "Namespace"), (), state))
    assert data.startswith(b"\x80\x02")
    assert pickle.loads(data) == argparse.Namespace(layers=2, stop=http.HTTPStatus.OK)


def test_torch_types_are_mapped():
    data = b"\x80\x02ctorch\nbfloat16\nctorch\nSize\nK\x02K\x03\x86\x85R\x86."
    assert loads(data) == (dtypes.BFLOAT16, (2, 3))


def test_bytes_depend_on_values_alone():
    text = "shared text"
    assert pickles.dumps([text, text, {3, 11}]) == pickles.dumps([text, " ".join(text.split()), {11, 3}])


def test_other_types_are_not_written():
    with pytest.raises(TypeError, match="Namespace"):
        pickles.dumps(argparse.Namespace())


def test_a_huge_memo_index_allocates_nothing():
    assert loads(b"K\x07r\xff\xff\xff\xffj\xff\xff\xff\xff.") == 7


DOUBLING = b"q\x00h\x00\x86" * 60  # value = (value, value)
SHARED_LIST = b"c__builtin__\nset\nq\x00](" + b"N" * 50_000 + b"e\x85q\x01"
MALFORMED = {
    "empty": (b"", "empty"),
    "no_stop": (b"\x80\x02N", "cut short"),
    "future_protocol": (b"\x80\x06N.", "protocol is 6"),
    "text_protocol": (b"I1\n.", "0x49"),
    "extension_registry": (b"\x82\x01.", "0x82"),
    "empty_stack": (b".", "damaged"),
    "no_mark": (b"t.", "damaged"),
    "unset_memo": (b"h\x05.", "damaged"),
    "length_past_the_end": (b"\x8e" + b"\xff" * 8 + b".", "cut short"),
    "bad_utf8": (b"\x8c\x01\xff.", "damaged"),
    "long_integer": (pickle.dumps(1 << 9000), "integer"),
    "unhashable_key": (b"}]Ns.", "damaged"),
    "key_without_value": (b"}(Nu.", "no value"),
    "colliding_integer_keys": (pickle.dumps({2**61 * i - i: 0 for i in range(20)}), "key"),
    "calls_a_number": (b"K\x01)R.", "calls a"),
    "arguments_not_a_tuple": (b"ca\nb\nNR.", "arguments"),
    "state_of_a_list": (b"]Nb.", "state of a list"),
    "appends_to_a_dict": (b"}Na.", "adds items"),
    "global_not_text": (b"NN\x93.", "names a class"),
    "other_codec": (pickles.dumps(Record(Global("_codecs", "encode"), ("a", "idna"))), "Latin-1"),
    "bytes_of_a_length": (pickles.dumps(Record(Global("builtins", "bytes"), (1 << 40,))), "Latin-1"),
    "deep_marks": (b"(" * 1000, "nests"),
    "deep_tuples": (b"N" + b"\x85" * 200_000 + b".", "nests"),
    "deep_key": (b"}N" + b"\x85" * 200_000 + b"Ns.", "nests"),
    "deep_inside_a_record": (b"ca\nb\nN" + b"\x85" * 1000 + b"R.", "nests"),
    "deep_through_shared_parts": (b"(N" + b"q\x00h\x00\x85" * 200 + b"t.", "nests"),
    "contains_itself": (b"]q\x00h\x00a.", "contains itself"),
    "billion_laughs": (b"N" + DOUBLING + b".", "repeats"),
    "billion_laughs_key": (b"}N" + DOUBLING + b"Ns.", "key"),
    "billion_laughs_member": (b"\x8f(N" + DOUBLING + b"\x90.", "key"),
    "one_list_copied_often": (SHARED_LIST + b"h\x00h\x01R" * 50_000 + b".", "repeats"),
}


@pytest.mark.parametrize("name", MALFORMED)
def test_malformed(name):
    data, words = MALFORMED[name]
    with pytest.raises(CheckpointError, match=rf"file\.pt .*{words}"):
        loads(data)


def test_a_long_chain_of_records_is_printed_and_freed():
    chain = loads(b"ca\nb\nq\x00" + b"h\x00" * 50_000 + b"N" + b"\x85R" * 50_000 + b".")
    assert repr(chain) == "<a.b>"
