import os
import time

import pytest

from neuronpar import Rank, SyncError
from neuronpar.plan import whole
from neuronpar.ranks import wire
from neuronpar.ranks.gloo import join
from tests.support.ranks import run_on_ranks


def test_a_process_alone_is_a_team():
    with join() as alone:
        assert (alone.rank, alone.size, alone.gather("a")) == (0, 1, ["a"])
        assert (alone.run(lambda: 1), alone.lead(lambda: 2), alone.collect(lambda: 3)) == (1, 2, [3])
        with pytest.raises(ZeroDivisionError):
            alone.run(lambda: 1 / 0)


def _together():
    import torch.distributed as dist

    with join(timeout=20) as all_:
        rank = all_.rank
        assert all_.gather("x" * rank * 100) == ["", "x" * 100, "x" * 200]
        assert all_.lead(lambda: rank + 5) == 5
        kind, text = (ZeroDivisionError, "by zero") if rank == 1 else (SyncError, "rank 1 of 3 .*by zero")
        with pytest.raises(kind, match=text):
            all_.run(lambda: 1 / (rank - 1))
        assert all_.run(lambda: rank) == rank

    pair = dist.new_group([0, 2])
    if rank == 1:
        with pytest.raises(ValueError, match="no such group"):
            join(pair)
    else:
        with join(pair) as two:
            assert two.gather(rank) == [0, 2]

    dist.barrier()
    with join(timeout=1) as impatient, pytest.raises(SyncError, match="within 1 s"):
        impatient.run(lambda: time.sleep(1.5 if rank == 2 else 0))
    dist.barrier()  # the group itself is unharmed

    if rank == 0:  # a stray call must not put the later ones out of step
        with pytest.raises(SyncError, match="must all make this call"):
            join(timeout=0.2)
    dist.barrier()

    patient = join(timeout=100)
    patient.gather(None)
    if rank == 0:
        patient.close()
    else:
        with pytest.raises(SyncError, match="lost contact"):
            patient.gather(None)
    dist.barrier()


def _on_another_back_end():
    import torch.distributed as dist
    from torch.testing._internal.distributed import fake_pg  # noqa: F401

    with join(dist.new_group(backend="fake")) as both:  # whose own collectives move nothing
        return both.gather(os.environ["RANK"])


@pytest.mark.torch
def test_ranks_share_results_and_failures():
    pytest.importorskip("torch")
    run_on_ranks(_together, 3, timeout=60)


@pytest.mark.torch
def test_the_group_need_not_be_gloo():
    pytest.importorskip("torch")
    assert run_on_ranks(_on_another_back_end, 2) == [["0", "1"]] * 2


def _keys_after_meetings():
    import torch.distributed as dist

    counts = []
    for _ in range(4):
        with join() as team:
            team.gather(None)
        dist.barrier()
        counts.append(dist.distributed_c10d._get_default_store().num_keys())
        dist.barrier()
    return counts


@pytest.mark.torch
def test_meetings_leave_no_keys_in_the_store():
    pytest.importorskip("torch")
    assert len(set(run_on_ranks(_keys_after_meetings, 3)[0])) == 1


def test_messages_keep_their_types():
    message = {
        (1, "a\ud800"): [whole("w", (2, 3)), Rank(tp=1), {2**70}, range(1, 9, 2), b"\0", None, -0.0],
        "dict": {},
    }
    assert repr(wire.decode(wire.encode(message))) == repr(message)


@pytest.mark.parametrize("tag", ["builtins.print", "neuronpar.errors.warn", "neuronpar.ranks.team.Team"])
def test_a_message_can_name_only_our_records(tag):
    with pytest.raises(SyncError, match=tag):
        wire.decode(b'{"%s": []}' % tag.encode())
