"""The C deltas beside a NumPy twin, and a courier's kept copies."""

import numpy as np
import pytest

import neuronpar as npar
from neuronpar import _core, dtypes
from neuronpar.live import delta
from neuronpar.live.fill import HostBuffer
from neuronpar.live.push import Courier, Leg, Traffic
from neuronpar.live.routes import Packer
from neuronpar.live.tensor import Part
from neuronpar.plan import Limits, whole
from tests.ops.conftest import isa  # noqa: F401

SPAN = 8192


def twin(new, old, itemsize):
    new, old = (data.view(f"u{min(itemsize, 4)}") for data in (new, old))
    counts, bodies, step = [], [], SPAN // new.itemsize
    for start in range(0, len(new), step):
        span = new[start : start + step]
        positions = np.flatnonzero(span != old[start : start + step])
        body = positions.astype("u2").tobytes() + span[positions].tobytes()
        counts.append(len(positions) if len(body) < span.nbytes else 0xFFFF)
        bodies.append(body if len(body) < span.nbytes else span.tobytes())
    return b"".join([npar.fingerprint(new).to_bytes(8, "little"), np.array(counts, "u2").tobytes(), *bodies])


def pair(count, itemsize, share):
    random = np.random.default_rng(0)
    old = random.integers(0, 256, count * itemsize, np.uint8)
    new = old.copy()
    new[itemsize - 1 :: itemsize] ^= random.random(count) < share
    return new, old, np.empty(delta.room(len(new)), np.uint8)


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("itemsize", [1, 2, 4, 8, 16])
@pytest.mark.parametrize("share", [0, 0.02, 1 / 3, 1 / 2, 2 / 3, 1])
def test_a_delta_is_its_twins_and_exact(itemsize, share):
    new, old, out = pair(40_001, itemsize, share)
    kept = old.copy()
    assert delta.encode(new, kept, itemsize, out, False).tobytes() == twin(new, old, itemsize)
    assert (kept == old).all()
    encoded = delta.encode(new, kept, itemsize, out, True)
    assert delta.apply(out, old, itemsize) == (len(encoded), True)
    assert (kept == new).all() and (old == new).all()


def test_threads_make_the_same_delta():
    new, old, out = pair(3_500_001, 2, 0.02)
    new[3 << 20 : 4 << 20] = 0
    assert delta.encode(new, old, 2, out, False, threads=3).tobytes() == twin(new, old, 2)
    assert delta.apply(out, old, 2, threads=3)[1] and (old == new).all()


def test_a_delta_knows_its_base():
    new, old, out = pair(40_001, 2, 0.02)
    delta.encode(new, old, 2, out, False)
    old[-2] ^= 1
    assert not delta.apply(out, old, 2)[1]


def test_a_malformed_delta_writes_nothing_outside():
    memory = np.zeros(1 << 18, np.uint8)
    beyond = np.array([0, 0, 0, 0, 1, 50, 0xFFFF], "u2").view("u1")
    assert delta.apply(beyond, memory[:100], 2) == (14, False)
    assert delta.apply(beyond[:-1], memory[:100], 2) == delta.apply(beyond[:3], memory[:100], 2) == (0, False)
    assert not memory.any()


def test_arrays_that_do_not_fit_are_refused():
    new, old, out = pair(100, 2, 0)
    for arguments, message in (
        ((out[:-1], new, old, 2), "room for its delta"),
        ((out, new, old[:-2], 2), "as many kept"),
        ((out, new[:-1], old[:-1], 2), "words of 2"),
        ((out, new[::2], old[::2], 2), "contiguous"),
        ((out, new, new, 2), "overlaps"),
        ((out, new, np.frombuffer(bytes(200), "u1"), 2), "read-only"),
    ):
        with pytest.raises(ValueError, match=message):
            _core.find_delta(*arguments, True, 0)


class Sender:
    """Rank 0 of three. What it sends arrives at once, and the receivers ask again for what did not come out right."""

    rank, size = 0, 3

    def __init__(self, size):
        self.size_of_message, self.held, self.stale, self.fail_at = size, {}, {}, None

    def send(self, array, peer):
        if peer == self.fail_at:
            raise ConnectionError
        if len(array) == self.size_of_message:
            self.held[peer] = array.copy()
        elif not delta.apply(array, self.held[peer], 2)[1]:
            self.stale[peer] = {0}
        return lambda: None

    def exchange(self, asked):
        stale, self.stale = self.stale, {}
        return stale


def test_replicas_share_a_kept_copy_and_a_broken_call_does_no_harm():
    weight = np.zeros(50_000, np.float16)
    part, team = Part("w", weight, whole("w", weight.shape).pieces), Sender(weight.nbytes)
    packers = [Packer(dtypes.FLOAT16, [(part, part.pieces[0])], HostBuffer(), Limits()) for _ in range(2)]
    courier = Courier(team, [Leg(0, 1 + i, 0, 0.0, one) for i, one in enumerate(packers)], True)
    assert np.shares_memory(*(kept.message for kept in courier._kept.values()))

    def sent():
        courier.run(traffic := Traffic())
        assert all(held.tobytes() == weight.tobytes() for held in team.held.values())
        return traffic.sent

    assert sent() == 2 * weight.nbytes
    for value in (1, 0):
        weight[7] = value
        assert sent() < 100
    weight[7], team.fail_at = 2, 2
    with pytest.raises(ConnectionError):
        sent()
    team.fail_at = None
    assert weight.nbytes < sent() < weight.nbytes + 100
