"""What it means for a command that torchrun started it."""

from __future__ import annotations

import os
from typing import Any

_MARK = "TORCHELASTIC_RUN_ID"


def adopt(options: dict[str, Any], resumes: bool) -> int:
    """Fills in the options that the launcher implies, and returns this process's rank."""
    if not _is_worker() and not options.get("distributed"):
        return 0
    options.setdefault("distributed", int(os.environ.get("WORLD_SIZE", "1")) > 1)
    if resumes and int(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")):
        options["resume"] = True
    return int(os.environ.get("RANK", "0")) if options["distributed"] else 0


def _is_worker() -> bool:
    """A command that one rank of a training job runs inherits its environment, but must not wait for the rest."""
    if _MARK not in os.environ:
        return False
    try:
        with open(f"/proc/{os.getppid()}/environ", "rb") as parent:
            return f"\0{_MARK}=".encode() not in b"\0" + parent.read()
    except OSError:
        return True
