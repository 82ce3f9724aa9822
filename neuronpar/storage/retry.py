"""Tries a request again when its failure may pass."""

from __future__ import annotations

import errno
import random
import time
from collections.abc import Callable
from typing import TypeVar

from neuronpar.errors import NeuronparError

T = TypeVar("T")

TRIES = 5
FIRST_PAUSE = 0.25  # seconds; it doubles

_LASTING = (
    FileExistsError,
    FileNotFoundError,
    IsADirectoryError,
    NotADirectoryError,
    NotImplementedError,
    PermissionError,
    TypeError,
    ValueError,
)


def _lasting(error: Exception) -> bool:
    # Each driver has exceptions of its own, so whatever is not known to last is taken to pass.
    return (
        isinstance(error, _LASTING)
        or getattr(error, "errno", None) in (errno.EINVAL, errno.ENOSPC, errno.EDQUOT, errno.EROFS)
        or "Credential" in type(error).__name__
    )


def attempt(call: Callable[[], T], failure: type[NeuronparError], action: str, tries: int = TRIES) -> T:
    """The result of `call`, or a `failure` that says "cannot `action`" and why."""
    tried = 0
    while True:
        try:
            return call()
        except (NeuronparError, MemoryError):
            raise
        except Exception as error:
            tried += 1
            if tried == tries or _lasting(error):
                after = f" after {tried} tries" if tried > 1 else ""
                raise failure(f"cannot {action}{after}: {type(error).__name__}: {error}") from error
        time.sleep(FIRST_PAUSE * 2 ** (tried - 1) * random.uniform(0.5, 1))
