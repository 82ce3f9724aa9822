"""The combinators against the NumPy functions of the same names."""

import random
from itertools import pairwise, product
from math import prod

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from neuronpar.plan import compose, uncovered, whole
from tests.support.pieces import realized


def numbered(shape, start=1):
    return np.arange(start, start + prod(shape)).reshape(shape)


@settings(max_examples=150)
@given(st.data())
def test_any_chain_of_combinators_gives_what_numpy_gives(data):
    def number(low, high):
        return data.draw(st.integers(low, high))

    logical = {}

    def fresh(shape):
        name = f"t{len(logical)}"
        logical[name] = numbered(shape, 1000 * len(logical) + 1)
        return whole(name, shape), logical[name]

    tensor, array = fresh(tuple(number(1, 3) for _ in range(number(1, 4))))
    steps = st.sampled_from(["concat", "stack", "permute", "transpose", "flatten", "part"])
    for step in data.draw(st.lists(steps, min_size=1, max_size=4)):
        axis = number(0, array.ndim - (step != "stack"))
        if step in ("concat", "stack"):
            other = fresh(compose.put(array.shape, axis, number(1, 3)) if step == "concat" else array.shape)
            tensors, arrays = zip(*data.draw(st.permutations([(tensor, array), other])), strict=True)
            tensor = getattr(compose, step)("joined", tensors, axis)
            array = getattr(np, step.replace("concat", "concatenate"))(arrays, axis)
        elif step == "permute":
            order = data.draw(st.permutations(range(array.ndim)))
            tensor, array = compose.permute(tensor, order), array.transpose(order)
        elif step == "transpose":
            tensor, array = compose.transpose(tensor), array.T
        elif step == "flatten":
            tensor, array = compose.flatten(tensor, axis + 1), array.reshape(-1, *array.shape[axis + 1 :])
        else:
            offset = tuple(number(0, size - 1) for size in array.shape)
            stops = [number(start + 1, size) for start, size in zip(offset, array.shape, strict=True)]
            array = array[tuple(map(slice, offset, stops))]
            tensor = compose.part(tensor, offset, array.shape)
        np.testing.assert_array_equal(realized(tensor, logical), array)


def test_a_stretch_past_the_end_is_padded_with_zeros():
    array = numbered((2, 5, 3))
    tensor = compose.stretch("w", array.shape, 1, range(3, 7))
    np.testing.assert_array_equal(
        realized(tensor, {"w": array}), np.pad(array, [(0, 0), (0, 2), (0, 0)])[:, 3:]
    )


def test_scalars_stack_and_flatten_into_vectors():
    logical = {"a": np.array(4), "b": np.array(7)}
    assert realized(compose.stack("s", [whole("a", ()), whole("b", ())]), logical).tolist() == [4, 7]
    assert realized(compose.flatten(whole("a", ())), logical).tolist() == [4]


def test_a_part_held_twice_does_not_make_up_for_one_that_is_missing():
    shape = (2, 4, 3)
    left, right = (compose.stretch("w", shape, 1, run).pieces[0] for run in (range(2), range(2, 4)))
    assert list(uncovered({"w": shape}, [left, right])) == []
    assert list(uncovered({"w": shape}, [left, left])) == ["w"]


def test_what_is_uncovered_is_what_painting_leaves_blank():
    """Grids, which have a short cut, with cells taken out, doubled or moved."""
    draw, outcomes = random.Random(0), []
    for _ in range(400):
        shape = tuple(draw.randint(1, 5) for _ in range(draw.randint(1, 3)))
        cuts = [pairwise(sorted([0, n, *draw.choices(range(n + 1), k=2)])) for n in shape]
        cells = list(product(*cuts))
        for _ in range(draw.randint(0, 2)):
            cells[draw.randrange(len(cells))] = tuple(sorted(draw.choices(range(n + 1), k=2)) for n in shape)
        painted, pieces = np.zeros(shape, bool), []
        for cell in cells:
            painted[tuple(slice(*run) for run in cell)] = True
            pieces += compose.box("w", tuple(a for a, _ in cell), tuple(b - a for a, b in cell)).pieces
        outcomes.append(painted.all())
        assert uncovered({"w": shape}, pieces) == ([] if painted.all() else ["w"])
    assert 100 < sum(outcomes) < 350
