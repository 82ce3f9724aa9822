"""A team for file jobs: it needs no process group, and its steps may take hours."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar, cast

from neuronpar.errors import SyncError
from neuronpar.plan import Limits
from neuronpar.ranks.gloo import Connected, in_process_group

T = TypeVar("T")
_BEAT = 0.5  # seconds
_LAUNCHER = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


class _Beat(NamedTuple):
    ended: bool = False
    failed: bool = False
    done: int = 0  # bytes
    total: int = 0


class _Stopped(Exception):
    """Ends this rank's part of a step that has failed elsewhere."""


class Crew(Connected):
    """The ranks of a group, of the default group, or else those that a launcher describes in the environment.

    During a step they all hear from each other twice a second. So the timeout bounds a rank's silence and not
    its work, and a failure anywhere stops the jobs that are `watching`.
    """

    _own = _Beat()
    _others: tuple[_Beat, ...] = ()

    def collect(self, step: Callable[[], T]) -> list[T]:
        return super().collect(lambda: self._with_heartbeat(step))

    def watching(self, limits: Limits) -> Limits:
        def progress(done: int, total: int) -> None:
            self._own, others = _Beat(done=done, total=total), self._others
            if self.lost or any(beat.failed for beat in others):
                raise _Stopped
            if limits.progress and others:
                limits.progress(done + sum(b.done for b in others), total + sum(b.total for b in others))

        return limits._replace(progress=progress)

    def _with_heartbeat(self, step: Callable[[], T]) -> T:
        ended, failed = threading.Event(), False

        def beat() -> None:
            with suppress(SyncError):  # which has set `lost`
                while True:
                    over = ended.wait(min(_BEAT, self._timeout.total_seconds() / 4))
                    beats = self.gather(self._own._replace(ended=over, failed=failed))
                    self._others = (*beats[: self.rank], *beats[self.rank + 1 :])
                    if all(one.ended for one in beats):
                        return

        self._own, self._others = _Beat(), ()
        thread = threading.Thread(target=beat, daemon=True)
        thread.start()
        try:
            return step()
        except _Stopped:
            return cast(T, None)  # `collect` goes on to raise the reason
        except BaseException as error:
            failed = True
            if not isinstance(error, Exception):  # Ctrl-C waits for nobody
                self.abort()
            raise
        finally:
            ended.set()
            thread.join()

    def _find_store(self, group: Any) -> Any:
        import torch.distributed as dist

        if group is not None or in_process_group():
            return super()._find_store(group)
        if absent := [name for name in _LAUNCHER if name not in os.environ]:
            raise ValueError(f"a distributed job needs {', '.join(absent)} to be set, as torchrun does")
        self.rank, self.size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        return next(dist.rendezvous("env://", timeout=self._timeout))[0]
