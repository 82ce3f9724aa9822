import copy
import gc
import json
import operator
import pickle
import subprocess
import sys
import weakref

import pytest
from hypothesis import given
from hypothesis import strategies as st

from neuronpar import HashableSlice
from tests.support.reference import ROOT

CASES = json.loads((ROOT / "drop-in/hashable_slice.json").read_text())["cases"]


def values(item):
    return [item.start, item.stop, item.step]


def replay(op, a=(), b=(), args=(), kwargs=None, other=None, keys=(), lookups=(), **rest):
    left, right = HashableSlice(*a), HashableSlice(*b)
    mapping = {HashableSlice(*key): at for at, key in enumerate(keys)}
    match op:
        case "construct":
            return {"fields": values(HashableSlice(*args, **kwargs))}
        case "to_slice":
            assert type(left.to_slice()) is slice
            return {"slice": values(left.to_slice())}
        case "compare_other":
            return {"equal": left == {"slice": slice(*a), "tuple": tuple(a), "list": a, "None": None}[other]}
        case "dict":
            return {"size": len(mapping), "found": [mapping.get(HashableSlice(*key)) for key in lookups]}
        case "sort":
            return {"sorted": [values(key) for key, _ in sorted(mapping.items())]}
    hash(left)
    for name, value in rest.get("set", {}).items():
        setattr(left, name, value)
    assert (left != right) is not (left == right)
    return {"equal": left == right, "same_hash": hash(left) == hash(right)}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_vector(case):
    expected = case.get("expected", case)
    if "raises" in expected:
        with pytest.raises({"TypeError": TypeError}[expected["raises"]]):
            replay(**case["input"])
    elif expected["output"].get("equal") is False:
        assert replay(**case["input"])["equal"] is False
    else:
        assert replay(**case["input"]) == expected["output"]


PARTS = st.tuples(*[st.none() | st.integers(-1, 1)] * 3)


@given(st.lists(PARTS, min_size=2, max_size=6))
def test_order_is_that_of_tuples_with_open_ends_at_infinity(slices):
    def key(parts):
        return tuple(end if part is None else part for part, end in zip(parts, (-9, 9, -9), strict=True))

    for a in slices:
        for b in slices:
            for compare in (operator.lt, operator.le, operator.eq, operator.ne, operator.gt, operator.ge):
                assert compare(HashableSlice(*a), HashableSlice(*b)) is compare(key(a), key(b))


def test_other_types_have_no_order():
    with pytest.raises(TypeError):
        sorted([HashableSlice(0, 1), (0, 1, None)])


class Named(HashableSlice):
    __slots__ = ("name", "unset")

    def __init__(self, name, stop):
        super().__init__(0, stop)
        self.name = name


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_pickles_and_copies_keep_class_and_attributes(protocol):
    original = Named("q", 4)
    original.note = ["kept"]
    for twin in (
        pickle.loads(pickle.dumps(original, protocol)),
        copy.deepcopy(original),
        copy.copy(original),
    ):
        assert (type(twin), values(twin), twin.name, twin.note) == (Named, [0, 4, None], "q", ["kept"])
    assert pickle.loads(pickle.dumps({HashableSlice(1, 2): 3}, protocol)) == {HashableSlice(1, 2): 3}


def test_pickles_under_its_public_name_and_reads_the_state_of_a_python_class():
    assert b"neuronpar\nHashableSlice\n" in pickle.dumps(HashableSlice(), 0)
    assert pickle.loads(b"\x80\x02cneuronpar\nHashableSlice\n)\x81}Vstop\nK\x04sb.") == HashableSlice(stop=4)


def test_subclasses_are_keys_like_any_other():
    assert {HashableSlice(0, 4): 1}[Named("q", 4)] == {Named("k", 4): 1}[HashableSlice(0, 4)] == 1
    assert [repr(Named("q", 4)), repr(HashableSlice("a"))] == [
        "Named(0, 4, None)",
        "HashableSlice('a', None, None)",
    ]

    class Lenient(HashableSlice):
        def __eq__(self, other):
            return True

    assert (Lenient(1) != Lenient(2)) is False


def test_parts_may_be_any_object():
    assert {HashableSlice([1], {}): 1}[HashableSlice([1], {})] == 1
    inner = HashableSlice(1)
    outer = HashableSlice(inner)
    hash(outer)
    inner.start = 2
    assert hash(outer) == hash(HashableSlice(HashableSlice(2)))
    with pytest.raises(AttributeError, match="assign None"):
        del outer.start


def test_a_slice_that_holds_itself_raises_and_is_collected():
    looped = HashableSlice()
    looped.start = looped.other = looped
    for function in (hash, repr):
        with pytest.raises(RecursionError):
            function(looped)
    reference = weakref.ref(looped)
    del looped
    gc.collect()
    assert reference() is None


def test_no_reference_leaks():
    part = 10**30
    before = sys.getrefcount(part), sys.getrefcount(HashableSlice)
    for _ in range(100):
        item = HashableSlice(part, part, part)
        item.__init__(part, stop=part)
        assert sorted({item, copy.copy(item), HashableSlice(1)})[1].to_slice().stop == part and repr(item)
    del item
    after = sys.getrefcount(part), sys.getrefcount(HashableSlice)
    assert after == before


def test_the_hash_is_the_same_in_another_process_which_needs_no_numpy():
    script = "import sys, neuronpar; print(hash(neuronpar.HashableSlice(0, 4)), 'numpy' in sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.split() == [str(hash(HashableSlice(0, 4))), "False"]
