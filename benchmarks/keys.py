"""HashableSlice, `dedup` and `build_hf_mapping`, beside plain-Python versions of the same jobs."""

import timeit
from functools import partial
from types import SimpleNamespace

import numpy
import torch

from benchmarks.figures import Figure, table
from neuronpar import BaseSynchronizer, HashableSlice, dedup

TENSORS = 45_000


class TextSlice:
    """Hashes the text of its attributes, as optimum's class does."""

    def __init__(self, start, stop, step):
        self.start, self.stop, self.step = start, stop, step

    def __hash__(self):
        return hash(f"{self.start},{self.stop},{self.step}")

    def __eq__(self, other):
        if not isinstance(other, TextSlice):
            return False
        return self.start == other.start and self.stop == other.stop and self.step == other.step


def mapping_in_python(state):
    """The four tables by Pai's method, less its quadratic assertion."""
    to_key = {tensor: name for name, tensor in state.items()}
    numbers = {name: number for number, name in enumerate(sorted(to_key.values()))}
    to_id = {tensor: numbers[name] for tensor, name in to_key.items()}
    key_to_id = {name: to_id[tensor] for name, tensor in state.items()}
    return to_key, to_id, key_to_id, {number: name for name, number in numbers.items()}


def mapping_in_c(state):
    own = SimpleNamespace(_hfmodel=SimpleNamespace(state_dict=lambda keep_vars: state))
    BaseSynchronizer.build_hf_mapping(own)
    return own._hf_params_to_key, own._hf_params_to_id, own._hf_params_key_to_id, own._id_to_hf_params_key


def state_dict(count, make):
    """Named like a mixture of 256 experts, with one tied pair."""
    names = (
        f"model.layers.{at // 768}.mlp.experts.{at // 3 % 256}.{('gate', 'up', 'down')[at % 3]}_proj.weight"
        for at in range(count - 2)
    )
    tied = make()
    return {"model.embed_tokens.weight": tied, **{name: make() for name in names}, "lm_head.weight": tied}


def best(*timers, number=1):
    """Each timer's shortest time for one call. They take turns, so that noise reaches them alike."""
    rounds = [[timer.timeit(number) / number for timer in timers] for _ in range(15)]
    return [min(times) for times in zip(*rounds, strict=True)]


def slice_timer(kind, statement):
    mapping = {kind(1024 * at, 1024 * (at + 1), None): at for at in range(64)}
    # The key is equal to a stored one, but neither it nor its numbers are the same objects.
    given = {"given": (kind(1024, 2048, None), mapping, hash)}
    return timeit.Timer(statement, "key, mapping, hash = given", globals=given)


def measure() -> list[Figure]:
    figures = []
    for name, statement in (("hash", "hash(key)"), ("dict lookup", "mapping[key]")):
        timers = [slice_timer(kind, statement) for kind in (HashableSlice, TextSlice)]
        ours, peer = (seconds * 1e9 for seconds in best(*timers, number=50_000))
        target = "at least 5x as fast"
        figures.append(
            Figure(f"HashableSlice {name}", ours, "ns", "Python class", peer, target, peer >= 5 * ours)
        )

    for name, make in (
        ("torch tensors", lambda: torch.empty(4, 4)),
        ("NumPy arrays", lambda: numpy.empty((4, 4))),
    ):
        states = [state_dict(count, make) for count in (TENSORS, TENSORS // 16)]
        # Even a linear job slows as its tables outgrow the cache, so growth is judged against such a job's.
        # Time that grew as n**1.15 would miss the target.
        jobs = (dedup, lambda state: {name: at for at, name in enumerate(state)})
        timers = [timeit.Timer(partial(job, state)) for job in jobs for state in states]
        ours, ours_on_few, peer, peer_on_few = (seconds * 1e3 for seconds in best(*timers))
        growth, linear = ours / ours_on_few, peer / peer_on_few
        figures += [
            Figure(f"dedup by storage, {TENSORS:,} {name}", ours, "ms", target="under 50 ms", met=ours < 50),
            Figure(
                f"dedup by storage, time for 16 times the {name}",
                growth,
                "x",
                "a dict of the names",
                linear,
                "linear: at most 1.5x the dict's growth",
                growth <= 1.5 * linear,
            ),
        ]

    state = state_dict(TENSORS, lambda: torch.empty(4, 4, device="meta"))
    assert mapping_in_c(state) == mapping_in_python(state)
    timers = [timeit.Timer(partial(build, state)) for build in (mapping_in_c, mapping_in_python)]
    ours, peer = (seconds * 1e3 for seconds in best(*timers))
    name = f"build_hf_mapping, {TENSORS:,} tensors"
    return [*figures, Figure(name, ours, "ms", "Pai's method, no assertion", peer, "faster", ours < peer)]


if __name__ == "__main__":
    print(table(measure()))
