"""The progress bar, which appears on a terminal once a job has run long enough to want one."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_DELAY = 0.25  # seconds; importing tqdm would be a visible part of a shorter job
_FORMAT = "{percentage:3.0f}%|{bar}| {n:.2f}/{total:.2f} GB [{elapsed}<{remaining}, {rate_noinv_fmt}]"


@contextmanager
def progress_bar(shown: bool) -> Iterator[Callable[[int, int], None] | None]:
    started = time.monotonic()
    bar: Any = None

    def update(done: int, total: int) -> None:
        nonlocal bar
        if bar is None and total and time.monotonic() - started > _DELAY:
            from tqdm import tqdm

            bar = tqdm(total=total / 1e9, initial=done / 1e9, unit="GB", bar_format=_FORMAT, leave=False)
        if bar is not None:
            bar.update(min(done / 1e9, bar.total) - bar.n)

    try:
        yield update if shown and sys.stderr.isatty() else None
    finally:
        if bar is not None:
            bar.close()
