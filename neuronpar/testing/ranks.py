"""Runs a function on several real processes that share a gloo process group."""

import atexit
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

from neuronpar.testing.rank_server import Launch, RankResult

T = TypeVar("T")


class RankError(RuntimeError):
    """A rank died or hung. Also the `__cause__`, with the rank's traceback, of an exception it raised."""


def run_on_ranks(
    fn: Callable[..., T],
    world_size: int,
    *args: Any,
    timeout: float = 120.0,
    preload: Iterable[str] = (),
) -> list[T]:
    """Calls `fn(*args)` in `world_size` new processes and returns their results in rank order.

    Each has the caller's environment, working directory and `sys.path`, torchrun's rank variables, one
    torch thread and a default gloo group on loopback. `fn`, its arguments and its result are pickled.
    What the ranks print appears when they have finished.

    The first exception on any rank stops the others and is raised here. A rank that dies, or is still
    running after `timeout` seconds, is a `RankError` that shows its stack.

    Ranks are forked from a process that has imported torch and the modules in `preload`, and that is kept
    for later calls with the same `preload`.

    >>> import torch.distributed as dist
    >>> npar.testing.run_on_ranks(dist.get_rank, 2)
    [0, 1]
    """
    if not callable(fn) or not isinstance(world_size, int):
        raise TypeError(f"expected a function and then the number of ranks, not {fn!r} and {world_size!r}")
    if world_size < 1:
        raise ValueError(f"world_size must be at least 1, not {world_size}")
    try:
        call = pickle.dumps((fn, args))
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise TypeError(
            f"{fn!r} and its arguments cannot be sent to other processes ({error}); "
            "define the function at the top level of a module and pass it plain data"
        ) from error

    with tempfile.TemporaryDirectory(prefix="neuronpar-ranks-") as folder:
        launch = Launch(
            folder=Path(folder),
            world_size=world_size,
            call=call,
            timeout=timeout,
            preload=tuple(preload),
            environ=dict(os.environ),
            cwd=os.getcwd(),
            path=list(sys.path),
            main=_main_module() if b"__main__" in call else {},
        )
        exits = _submit(launch)
        logs = [launch.log(rank).read_text(errors="replace") for rank in range(world_size)]
        outcomes = [launch.outcome(rank) for rank in range(world_size)]

    for rank, log in enumerate(logs):
        for line in log.splitlines():
            print(f"[rank {rank}] {line}")
    return _results(outcomes, exits, logs, timeout)


def _results(
    outcomes: list[RankResult | None], exits: dict[int, int], logs: list[str], timeout: float
) -> list[Any]:
    """A failure on one rank breaks its peers' collectives, so the earliest is the one to report."""
    for rank, status in exits.items():
        how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        raise RankError(f"rank {rank} {how} before the function returned\n{logs[rank]}")
    failures = [outcome for outcome in outcomes if outcome and outcome.traceback]
    if failures:
        first = min(failures, key=lambda outcome: outcome.time)
        cause = RankError(f"rank {first.rank} of {len(outcomes)} failed:\n{first.traceback}")
        try:
            error = pickle.loads(first.value)
        except Exception:
            raise cause from None
        raise error from cause
    stacks = [f"rank {rank}:\n{logs[rank]}" for rank, outcome in enumerate(outcomes) if outcome is None]
    if stacks:
        raise RankError(f"still running after {timeout:g} s:\n" + "\n".join(stacks))
    return [pickle.loads(outcome.value) for outcome in outcomes if outcome]


def _main_module() -> dict[str, str]:
    """How a rank finds a function of the running script, in the terms of `multiprocessing.spawn`."""
    main = sys.modules["__main__"]
    sys.modules.setdefault("__mp_main__", main)  # the name under which the script's classes come back
    if main.__spec__ is not None:
        return {"init_main_from_name": main.__spec__.name}
    path = getattr(main, "__file__", None)
    return {"init_main_from_path": os.path.abspath(path)} if path else {}


_idle_servers: dict[tuple[str, ...], "subprocess.Popen[bytes]"] = {}
os.register_at_fork(after_in_child=_idle_servers.clear)


def _submit(launch: Launch) -> dict[int, int]:
    """Has a server run the launch. Returns the exit status of each rank that died."""
    server = _idle_servers.pop(launch.preload, None) or subprocess.Popen(
        [sys.executable, "-c", "from neuronpar.testing.rank_server import serve; serve()"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        # Thread pools do not survive a fork.
        env={**os.environ, "OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(sys.path)},
        start_new_session=True,
    )
    assert server.stdin and server.stdout
    try:
        pickle.dump(launch, server.stdin)
        server.stdin.flush()
        reply: dict[int, int] | str = pickle.load(server.stdout)
        if isinstance(reply, str):
            raise RankError(f"the ranks could not be started:\n{reply}")
    except BaseException:
        server.communicate()  # closing its input makes a server end its ranks and exit
        raise
    if _idle_servers.setdefault(launch.preload, server) is not server:
        server.communicate()
    return reply


@atexit.register
def _stop_idle_servers() -> None:
    for server in _idle_servers.values():
        server.kill()  # it has no ranks, and a forked child of ours may be holding its input open
        server.communicate()
