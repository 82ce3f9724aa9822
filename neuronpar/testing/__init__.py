"""Helpers for test suites of training code, and the pytest plugin that offers them as fixtures.

pytest imports this package at start-up, so each name is imported on first use.
"""

from importlib import import_module

_MODULE_OF = {
    "RankError": "ranks",
    "assert_same_weights": "weights",
    "clean_state": "isolation",
    "pretend_world": "isolation",
    "run_on_ranks": "ranks",
    "tiny_checkpoint": "weights",
}
__all__ = sorted(_MODULE_OF)


def __getattr__(name: str) -> object:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
