"""Which team a file job's arguments ask for."""

from __future__ import annotations

from neuronpar.ranks.team import Team


def for_files(distributed: object, timeout: float) -> Team:
    """The team that a file job's `distributed` asks for: False, True or a process group."""
    if distributed is False or distributed is None:
        return Team()
    from importlib.util import find_spec

    from neuronpar.ranks.heartbeat import Crew

    if not find_spec("torch"):
        raise ImportError("sharing a job over ranks needs torch, which is not installed")
    return Crew(None if distributed is True else distributed, timeout)
