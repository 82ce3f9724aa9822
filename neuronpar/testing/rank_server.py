"""The process that `run_on_ranks` forks its ranks from, so that torch is imported only once.

It reads a pickled `Launch` from its standard input, runs it, and answers on its standard output.
multiprocessing's own fork server is one per process, so its preloaded modules are not ours to choose.
"""

import faulthandler
import gc
import os
import pickle
import select
import signal
import sys
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, NoReturn

_POLL_SECONDS = 0.01
_STACK_DUMP_SECONDS = 0.5


class RankResult(NamedTuple):
    rank: int
    time: float
    value: bytes  # the pickled result or exception; empty for an exception that does not pickle
    traceback: str  # empty on success


@dataclass(frozen=True)
class Launch:
    folder: Path
    world_size: int
    call: bytes
    timeout: float
    preload: tuple[str, ...]
    environ: dict[str, str]
    cwd: str
    path: list[str]
    main: dict[str, str]

    def log(self, rank: int) -> Path:
        return self.folder / f"{rank}.log"

    def record(self, outcome: RankResult) -> None:
        partial = self.folder / f"{outcome.rank}.partial"
        partial.write_bytes(pickle.dumps(outcome))
        partial.rename(partial.with_suffix(".outcome"))

    def outcome(self, rank: int) -> RankResult | None:
        path = self.folder / f"{rank}.outcome"
        return pickle.loads(path.read_bytes()) if path.exists() else None


def serve() -> None:
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # what an import prints must not be taken for a reply
    with suppress(EOFError, BrokenPipeError):
        while True:
            launch: Launch = pickle.load(requests)
            reply: dict[int, int] | str
            try:
                for module in ("torch.distributed", *launch.preload):
                    import_module(module)
                gc.freeze()  # or a collection in a rank would copy every page of these modules
                reply = _run(launch, requests, replies)
            except Exception:
                reply = traceback.format_exc()
            pickle.dump(reply, replies)


def _run(launch: Launch, requests: BinaryIO, replies: BinaryIO) -> dict[int, int]:
    """Waits for every result, one failure, the timeout or the caller's end. Returns the ranks that died."""
    pids: dict[int, int] = {}
    exits: dict[int, int] = {}
    try:
        sys.stdout.flush()
        for rank in range(launch.world_size):
            launch.log(rank).touch()
            pid = os.fork()
            if pid == 0:
                requests.close()
                replies.close()
                _be_rank(launch, rank)
            pids[rank] = pid

        deadline = time.monotonic() + launch.timeout
        running, failed = set(pids), False
        while running and not failed and not exits:
            if select.select([requests], [], [], _POLL_SECONDS)[0]:
                break
            if time.monotonic() > deadline:
                for rank in running:
                    os.kill(pids[rank], signal.SIGUSR1)
                time.sleep(_STACK_DUMP_SECONDS)
                break
            for rank in sorted(running):
                if outcome := launch.outcome(rank):
                    running.remove(rank)
                    failed |= bool(outcome.traceback)
            for rank in running:
                ended, status = os.waitpid(pids[rank], os.WNOHANG)
                if ended:
                    exits[rank] = os.waitstatus_to_exitcode(status)
    finally:
        for pid in pids.values():
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(pid, signal.SIGKILL)  # the rank and whatever it started
        for rank in pids.keys() - exits.keys():
            os.kill(pids[rank], signal.SIGKILL)  # it may not have made its group yet
            os.waitpid(pids[rank], 0)
    return exits


def _be_rank(launch: Launch, rank: int) -> NoReturn:
    try:
        server = os.getppid()
        os.setpgid(0, 0)
        log = os.open(launch.log(rank), os.O_WRONLY | os.O_APPEND)
        os.dup2(log, 1)
        os.dup2(log, 2)
        sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
        faulthandler.enable()
        faulthandler.register(signal.SIGUSR1)
        try:
            value, trace = pickle.dumps(_call(launch, rank)), ""
        except BaseException as error:
            value, trace = b"", traceback.format_exc()
            with suppress(Exception):
                value = pickle.dumps(error)
        sys.stdout.flush()
        launch.record(RankResult(rank, time.time(), value, trace))
        # Leaving would close sockets that slower ranks are still reading. The server ends all together.
        while os.getppid() == server:
            time.sleep(1)
    finally:
        os._exit(1)


def _call(launch: Launch, rank: int) -> Any:
    from multiprocessing import spawn

    import torch.distributed as dist

    os.environ.clear()
    os.environ.update(
        launch.environ,
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        WORLD_SIZE=str(launch.world_size),
        LOCAL_WORLD_SIZE=str(launch.world_size),
        MASTER_ADDR="127.0.0.1",
        GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
        OMP_NUM_THREADS="1",
    )
    spawn.prepare({"sys_path": launch.path, "dir": launch.cwd, **launch.main})
    fn, args = pickle.loads(launch.call)
    store = dist.FileStore(str(launch.folder / "store"), launch.world_size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=launch.world_size)
    return fn(*args)
