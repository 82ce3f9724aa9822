"""Planning a sync of DeepSeek-V3 from 512 Megatron ranks to 64 vLLM ranks, by simulation.

First the catalog and every receiver's routes are worked out in one process. Then single ranks build a real `Sync`
over tensors whose memory is never touched, and hear from the others what they would have said.
"""

import pickle
import time
from collections import Counter
from collections.abc import Mapping
from math import prod
from pathlib import Path
from typing import Any
from unittest import mock

import numpy

import neuronpar as npar
from benchmarks import models
from benchmarks.figures import Figure, table
from benchmarks.process import alone, resident
from neuronpar import dtypes
from neuronpar.layouts import Layout
from neuronpar.live import routes
from neuronpar.live.catalog import Card, Catalog, Holding
from neuronpar.live.pull import Offer
from neuronpar.models import Model
from neuronpar.plan import Tensor
from neuronpar.ranks import wire
from neuronpar.ranks.team import Team

CONFIG = {**models.DEEPSEEK_V3, "num_nextn_predict_layers": 0}
TRAINER = npar.Megatron(tp=2, pp=8, ep=32, etp=2, first_stage_layers=7, last_stage_layers=6)
ENGINE = npar.VLLM(tp=8, ep=64)
BUCKET = 8 << 20
SECONDS, MEGABYTES = 10, 500
HEARD = models.SCRATCH / "heard"


def positions(model: Model) -> list[tuple[Layout, npar.Rank]]:
    return [(layout, rank) for layout in (TRAINER, ENGINE) for rank in layout.ranks(model)]


def tensors_of(model: Model, layout: Layout, rank: npar.Rank) -> list[Tensor]:
    """Each once, though it may have a second name."""
    firsts: dict[tuple, Tensor] = {}
    for tensor in layout.tensors(model, rank):
        firsts.setdefault(tuple(tensor.pieces), tensor)
    return list(firsts.values())


def offers_of(model: Model, layout: Layout, rank: npar.Rank) -> list[Offer]:
    return [Offer(one.name, "bfloat16", one.shape, one.pieces) for one in tensors_of(model, layout, rank)]


def work_out() -> tuple[Counter[int], int]:
    """Leaves what the ranks tell each other in HEARD. Returns the bytes by sender, and the most peers of one."""
    model = Model(CONFIG)
    everyone = positions(model)
    receiving = Holding([], None, model.shapes)
    holdings = [
        Holding(offers_of(model, *at), model, None) if at[0] is TRAINER else receiving for at in everyone
    ]
    cards = [holding.card(False, set(), False) for holding in holdings]
    texts = [holding.texts(cards, rank) for rank, holding in enumerate(holdings)]
    catalog, sent = Catalog(receiving, cards, texts), Counter[int]()
    asked: dict[int, dict[int, bytes]] = {}
    for rank, at in enumerate(everyone):
        if at[0] is ENGINE:
            wanted = offers_of(model, *at)
            offers = catalog.offers(rank, {piece.name for one in wanted for piece in one.pieces})
            _, messages = routes.route(catalog.shapes, rank, offers, wanted, BUCKET, [range(len(wanted))])
            for sender, some in messages.items():
                sent[sender] += 2 * sum(prod(move.target_piece.extent) for one in some for move in one.moves)
                asked.setdefault(sender, {})[rank] = wire.encode(some)
    HEARD.mkdir(parents=True, exist_ok=True)
    (HEARD / "cards").write_bytes(wire.encode(cards))
    (HEARD / "texts").write_bytes(wire.encode(texts))
    for sender, some in asked.items():
        (HEARD / str(sender)).write_bytes(pickle.dumps(some))
    return sent, max(map(len, asked.values()))


class Simulated(Team):
    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self._texts_come = False

    def gather(self, value: Any) -> list[Any]:
        if isinstance(value, Card):
            self._texts_come, cards = True, wire.decode((HEARD / "cards").read_bytes())
            if cards[self.rank] != value:
                raise AssertionError("the simulated rank holds something else than the real one")
            return cards
        if self._texts_come:
            self._texts_come = False
            return wire.decode((HEARD / "texts").read_bytes())
        return [wire.decode(wire.encode(value)) for _ in range(self.size)]

    def exchange(self, messages: Mapping[int, Any]) -> dict[int, Any]:
        for one in messages.values():
            wire.encode(one)
        path = Path(HEARD, str(self.rank))
        asked = pickle.loads(path.read_bytes()) if path.exists() else {}
        return {peer: wire.decode(one) for peer, one in asked.items()}


def plan_as(rank: int) -> tuple[float, float]:
    """CPU seconds, and the peak MB of the whole process."""
    model = Model(CONFIG)
    layout, own = (everyone := positions(model))[rank]
    state = {
        one.name: numpy.empty(one.shape, dtypes.BFLOAT16.numpy()) for one in tensors_of(model, layout, own)
    }
    del model
    side = {"source" if layout is TRAINER else "target": (state, layout, own)}
    started = time.process_time()
    with mock.patch("neuronpar.jobs.sync.join", return_value=Simulated(rank, len(everyone))):
        npar.Sync(**side, config=CONFIG, bucket_size=BUCKET)
    return time.process_time() - started, resident("VmHWM")


def measure() -> list[Figure]:
    sent, peers = alone(work_out)
    senders = len(TRAINER.ranks(Model(CONFIG)))
    ((busiest, most),), mean = sent.most_common(1), sum(sent.values()) / senders
    figures = []
    for who, rank in (("The busiest sender", busiest), ("A receiver", senders + 9)):
        seconds, peak = alone(plan_as, rank)
        figures += [
            Figure(f"{who} plans", seconds, "s", target=f"under {SECONDS} s", met=seconds < SECONDS),
            Figure(f"{who} plans, memory", peak, "MB", target=f"under {MEGABYTES} MB", met=peak < MEGABYTES),
        ]
    return [
        *figures,
        Figure(
            "The busiest sender sends",
            most / 1e6,
            "MB",
            "the mean",
            mean / 1e6,
            "at most 2x",
            most <= 2 * mean,
        ),
        Figure("The most peers of a sender", peers, "ranks"),
    ]


if __name__ == "__main__":
    print(table(measure()))
