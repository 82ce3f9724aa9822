from itertools import combinations, pairwise, product

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from neuronpar import fingerprint
from tests.ops import twins
from tests.ops.twins import BF16, ONE_PER_SIZE, noise


def splitmix(index):
    z = (index + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ z >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ z >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return z ^ z >> np.uint64(31)


def keys(positions):
    block, slot = np.divmod(positions, np.uint64(2048))
    one = np.uint64(1)
    return (splitmix(block + np.uint64(2048)) | one) * (splitmix(slot) >> np.uint64(17) | one)


def specified(x, first=0):
    """docs/fingerprint.md, for elements at consecutive positions."""
    words = x.flatten().view(np.uint8 if x.itemsize == 1 else np.int16).astype(np.int64) + 32769
    positions = np.arange(words.size, dtype=np.uint64) + np.uint64(first * max(x.itemsize // 2, 1))
    return int((words.astype(np.uint64) * keys(positions)).sum())


def test_pinned_vectors(isa):
    assert fingerprint(np.zeros(0, np.float32)) == 0
    assert fingerprint(np.zeros(1, np.uint8)) == 0x5214D6C468CC4393
    assert fingerprint(np.arange(256, dtype=np.uint8)) == 0x1350782198853BB0
    assert fingerprint(np.array([1, -2, 0.5], BF16)) == 0x7D7ADA98FE45DDED
    assert fingerprint(np.arange(6, dtype=np.float32).reshape(2, 3)) == 0x9F04C19A5C41B43C
    assert fingerprint(np.arange(5000, dtype=np.int64)) == 0x02DF97E1740B8D54
    assert fingerprint(np.ones((1, 2), BF16), (70000, 3), (80000, 80000)) == 0x62638DD5C9B97454


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.data(), twins.shapes(), st.sampled_from(ONE_PER_SIZE))
def test_any_strides_follow_the_specification_and_boxes_add_up(isa, data, shape, dtype):
    x = data.draw(twins.layouts(shape, dtype, broadcast=True))
    assert fingerprint(x) == specified(x)
    cuts = [sorted([0, size, *data.draw(st.lists(st.integers(0, size), max_size=2))]) for size in shape]
    total = 0
    for box in product(*map(pairwise, cuts)):
        total += fingerprint(x[(*(slice(*ends) for ends in box), ...)], [start for start, _ in box], shape)
    assert total % 2**64 == specified(x)


@pytest.mark.parametrize("word", [0x8000, 0x7FFF, 0xFFFF])
def test_extreme_words_overflow_no_lane(isa, word):
    x = np.full(5000, word, np.uint16)
    assert fingerprint(x) == specified(x)


def test_threads_do_not_change_it(threads):
    x = noise((1500, 1501), np.float32)
    expected = specified(x)
    assert fingerprint(x) == fingerprint(x.ravel()) == fingerprint(np.asfortranarray(x)) == expected


def test_positions_beyond_32_bits():
    x = noise((1, 3000), np.float32)
    assert fingerprint(x, (1 << 20, 7), (1 << 21, 1 << 30)) == specified(x, (1 << 50) + 7)


def test_more_than_2_to_the_32_elements_are_all_counted():
    x = np.broadcast_to(noise(1 << 13, np.uint8), ((1 << 19) + 1, 1 << 13))
    block_sums = [specified(x[0, start : start + 2048]) for start in range(0, 1 << 13, 2048)]
    block_keys = splitmix(np.arange(x.size // 2048, dtype=np.uint64) + np.uint64(2048)) | np.uint64(1)
    inverse = pow(int(block_keys[0]), -1, 2**64)
    expected = sum(int(block_keys[i::4].sum()) * block_sums[i] * inverse for i in range(4))
    assert fingerprint(x) == expected % 2**64


@pytest.mark.parametrize("dtype", ONE_PER_SIZE, ids=str)
def test_every_single_bit_flip_gives_a_new_value(dtype):
    x = noise(4224 // dtype.itemsize, dtype)
    raw, seen = x.view(np.uint8), {fingerprint(x)}
    for at, bit in product(range(0, raw.size, 1 if dtype == BF16 else 7), range(8)):
        raw[at] ^= 1 << bit
        value = fingerprint(x)
        raw[at] ^= 1 << bit
        assert value not in seen
        seen.add(value)


def test_no_swap_or_pair_of_sign_flips_cancels_in_the_first_million_words():
    """Two changes of one size cancel only if their keys are equal or opposite in the low 49 bits."""
    low = keys(np.arange(1 << 20, dtype=np.uint64)) % np.uint64(1 << 49)
    assert np.diff(np.sort(np.minimum(low, np.uint64(1 << 49) - low))).all()


@pytest.mark.parametrize("dtype", [BF16, np.float32, np.float64])
def test_the_usual_mistakes_all_differ(dtype):
    x = np.random.default_rng(0).normal(size=(16, 2048)).astype(dtype)

    def swapped(view, i, j):
        y = x.copy()
        view(y)[[i, j]] = view(y)[[j, i]]
        return y

    def negated(index):
        y = x.copy()
        y[index] = -y[index]
        return y

    wrong = [-x, x[::-1], x[:, ::-1], x.T, np.roll(x, 1), negated((0, [0, 1])), negated(([0, 1], 0))]
    wrong += [negated(row) for row in range(16)]
    for view in (np.ravel, np.asarray, np.transpose, lambda y: y.reshape(4, -1)):  # elements to heads
        wrong += [swapped(view, i, j) for i, j in combinations(range(4), 2)]
    assert len({fingerprint(y) for y in [x, *wrong]}) == 1 + len(wrong)


@pytest.mark.parametrize("box", [noise((2, 8), BF16), np.zeros((2, 8), BF16)], ids=["noise", "zeros"])
def test_a_shard_counts_differently_at_each_offset(box):
    offsets = list(product(range(7), range(0, 2041, 8)))
    assert len({0, *(fingerprint(box, offset, (8, 2048)) for offset in offsets)}) == 1 + len(offsets)
