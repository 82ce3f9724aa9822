"""The processes that share a job."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from neuronpar.errors import SyncError
from neuronpar.plan import Limits

T = TypeVar("T")
SILENCE = 300.0  # seconds that a file job waits to hear from a rank


class Team:
    """One process on its own, and the interface of a team of several.

    Every rank must make the same calls in the same order.
    """

    rank = 0
    size = 1
    lost = False  # whether contact is, so that others may still be at work

    def gather(self, value: T) -> list[T]:
        """Every rank's small object, in rank order, on every rank."""
        return [value]

    def collect(self, step: Callable[[], T]) -> list[T]:
        """Runs `step` on every rank and gathers the results.

        If it fails anywhere, the ranks where it did raise their own errors, and the others a SyncError
        that quotes the first of those.
        """
        try:
            result = step()
        except Exception as error:
            try:
                self.gather((None, f"{type(error).__name__}: {error}"))
            except SyncError:
                raise error from None
            raise
        outcomes: list[tuple[T, str | None]] = self.gather((result, None))
        if failed := [rank for rank, (_, message) in enumerate(outcomes) if message]:
            others = f" (and {len(failed) - 1} more)" if failed[1:] else ""
            raise SyncError(f"rank {failed[0]} of {self.size}{others} failed with {outcomes[failed[0]][1]}")
        return [value for value, _ in outcomes]

    def run(self, step: Callable[[], T]) -> T:
        """`collect`, except that each rank keeps its own result, which may be anything."""
        results = []
        self.collect(lambda: results.append(step()))
        return results[0]

    def lead(self, step: Callable[[], T]) -> T:
        """`collect`, except that only rank 0 runs `step`, and every rank gets that result."""
        return self.collect(lambda: None if self.rank else step())[0]  # type: ignore[return-value]

    def require_same(self, job: Mapping[str, object]) -> None:
        """Raises on every rank unless all describe their file job alike."""
        jobs = self.gather(job)
        for rank, other in enumerate(jobs):
            if differing := [key for key, value in jobs[0].items() if other.get(key) != value]:
                raise SyncError(
                    f"rank {rank} and rank 0 differ in the {' and the '.join(differing)}; all ranks need the same "
                    "command, and the same files on shared storage"
                )

    def share(self, sizes: Mapping[T, int]) -> list[T]:
        """This rank's part of the keys: neighbours, whose sizes come to about as much as any other rank's."""
        own, before, total = [], 0, sum(sizes.values()) + 1
        for key, size in sizes.items():
            if (2 * before + size) * self.size // (2 * total) == self.rank:
                own.append(key)
            before += size
        return own

    def watching(self, limits: Limits) -> Limits:
        """The limits for a job that is this rank's part of a step."""
        return limits

    def exchange(self, messages: Mapping[int, T]) -> dict[int, T]:
        """Delivers each object to the rank that is its key, and returns those for this rank by sender."""
        return {self.rank: messages[self.rank]} if self.rank in messages else {}

    def send(self, array: Any, peer: int, tag: int = 0) -> Callable[[], None]:
        """Starts sending a contiguous NumPy array, and returns the function that waits for the end."""
        raise ValueError(f"a team of one has no rank {peer}")

    def receive(self, array: Any, peer: int, tag: int = 0) -> Callable[[], None]:
        """The other end of `send`. The message may be shorter than `array`."""
        raise ValueError(f"a team of one has no rank {peer}")

    def close(self) -> None:
        """Leaves the team."""

    def abort(self) -> None:
        """Leaves in the middle of transfers, so that whoever waits for one, here or elsewhere, raises."""

    def __enter__(self) -> Team:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
