"""Noticing that a checkpoint was replaced. A file that is unchanged after a read was so during it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from neuronpar.errors import Changed
from neuronpar.plan.stores import File, Store

_REQUESTS = 32  # at a time


def require_unchanged(stores: Sequence[Store]) -> None:
    changed = [store.name for store in stores if isinstance(store, File) and store.changed()]
    remote: list[Any] = [one for one in stores if not isinstance(one, File) and getattr(one, "changed", None)]
    if remote:
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(_REQUESTS) as pool:
            changed += filter(None, pool.map(lambda store: store.changed() and store.name, remote))
    if changed:
        raise Changed(
            f"the checkpoint's files changed while they were read: {changed[0]} is no longer as it was when it "
            "was opened. Once nothing writes to it, open it or run again"
        )
