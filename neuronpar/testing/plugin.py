"""The pytest plugin. pytest loads it in every project where neuronpar is installed, so it imports nothing."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pytest

_CLEAN_OPTION = "neuronpar_clean_state"
_FIXTURES = frozenset(("pretend_world", "tiny_checkpoint", "run_on_ranks", "assert_same_weights"))


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini(
        _CLEAN_OPTION,
        "after a test, restore accelerate's state and end the process group that it began: true for every "
        "test, false for none (default: for those that use neuronpar's fixtures or drop-in classes)",
        type="bool",
        default=None,
    )


@pytest.fixture(autouse=True)
def _neuronpar_clean_state(request: pytest.FixtureRequest) -> Iterator[None]:
    from neuronpar.testing import isolation

    asked, before = request.config.getini(_CLEAN_OPTION), isolation.drop_in_calls()

    def is_ours() -> bool:
        return not _FIXTURES.isdisjoint(request.fixturenames) or isolation.drop_in_calls() != before

    with ExitStack() if asked is False else isolation.clean_state_if(lambda: asked or is_ours()):
        yield


@pytest.fixture
def pretend_world() -> Iterator[Callable[..., ExitStack]]:
    """`pretend_world(world_size, rank=0)` lasts until the next call, or the end of its `with` or of the test."""
    from neuronpar.testing import isolation

    with ExitStack() as stack:

        def enter(world_size: int, rank: int = 0) -> ExitStack:
            stack.close()
            stack.enter_context(isolation.pretend_world(world_size, rank))
            return stack

        yield enter


@pytest.fixture(scope="session")
def tiny_checkpoint(tmp_path_factory: pytest.TempPathFactory) -> Callable[..., Path]:
    """`tiny_checkpoint(model_type="llama", layout=None, seed=0, dtype="bf16", **config)` is a new folder."""
    from neuronpar.testing import weights

    def write(model_type: Any = "llama", **options: Any) -> Path:
        return weights.tiny_checkpoint(tmp_path_factory.mktemp("tiny") / "model", model_type, **options)

    return write


@pytest.fixture(scope="session")
def run_on_ranks() -> Callable[..., list[Any]]:
    """`run_on_ranks(fn, world_size, *args)` returns each gloo rank's result."""
    from neuronpar.testing import ranks

    return ranks.run_on_ranks


@pytest.fixture(scope="session")
def assert_same_weights() -> Callable[..., None]:
    """`assert_same_weights(a, b)` compares two checkpoints in any layouts."""
    from neuronpar.testing import weights

    return weights.assert_same_weights
