import os
import signal
import sys
import time

import pytest

from neuronpar.testing import RankError, run_on_ranks

torch = pytest.importorskip("torch")
dist = torch.distributed
pytestmark = pytest.mark.torch


def add_up(scale):
    total = torch.tensor([scale * (dist.get_rank() + 1)])
    dist.all_reduce(total)
    print("summed")
    return dist.get_rank(), total, os.environ.get("FLAVOUR"), os.getcwd()


def test_results_come_back_in_rank_order_from_the_callers_current_surroundings(monkeypatch, tmp_path, capsys):
    assert run_on_ranks(add_up, 1, 5) == [(0, 5, None, os.getcwd())]
    monkeypatch.setenv("FLAVOUR", "plain")
    monkeypatch.chdir(tmp_path)
    assert run_on_ranks(add_up, 3, 10) == [(rank, 60, "plain", str(tmp_path)) for rank in range(3)]
    assert "[rank 2] summed" in capsys.readouterr().out


class TwoPartError(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


def spoil_rank_one(how, folder):
    (folder / str(os.getpid())).touch()
    dist.barrier()
    if dist.get_rank() == 1:
        if how == "raise":
            raise KeyError("lost")
        if how == "unpicklable":
            raise TwoPartError("this", "that")
        if how == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(60)
    dist.barrier()


@pytest.mark.parametrize(
    ("how", "error", "told"),
    [
        ("raise", KeyError, ["rank 1 of 2", "in spoil_rank_one", "KeyError: 'lost'"]),
        ("unpicklable", RankError, ["rank 1 of 2", "TwoPartError: this and that"]),
        ("kill", RankError, ["rank 1 was killed by signal 9"]),
        ("hang", RankError, ["still running after 3 s", "in spoil_rank_one"]),
    ],
)
def test_a_failure_names_its_rank_and_leaves_no_process(how, error, told, tmp_path):
    with pytest.raises(error) as caught:
        run_on_ranks(spoil_rank_one, 2, how, tmp_path, timeout=3 if how == "hang" else 60)
    for text in told:
        assert text in str(caught.value.__cause__ or caught.value)
    pids = [int(path.name) for path in tmp_path.iterdir()]
    assert len(pids) == 2
    for pid in pids:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


def is_imported(name):
    return name in sys.modules


def test_preloaded_modules_are_there_only_for_those_who_ask():
    assert run_on_ranks(is_imported, 1, "wave", preload=["wave"]) == [True]
    assert run_on_ranks(is_imported, 1, "wave") == [False]


def test_wrong_arguments_are_refused():
    with pytest.raises(TypeError, match="top level of a module"):
        run_on_ranks(lambda: 0, 2)
    with pytest.raises(ValueError, match="at least 1"):
        run_on_ranks(is_imported, 0)
