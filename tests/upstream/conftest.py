"""Tests inside the real optimum-neuron, over the stand-ins in stack/. `.ci/upstream` runs them.

It names the release in NEURONPAR_UPSTREAM. Without that nothing here is collected; there a skip is a failure,
so a test that suits only some releases says so with the `releases` mark.
"""

import os
from importlib.metadata import version

import pytest

RELEASE = os.environ.get("NEURONPAR_UPSTREAM")
collect_ignore_glob = ["stack"] if RELEASE else ["*"]


def pytest_collection_modifyitems(config, items):
    others = [
        item
        for item in items
        if not all(RELEASE.startswith(mark.args) for mark in item.iter_markers("releases"))
    ]
    config.hook.pytest_deselected(items=others)
    items[:] = [item for item in items if item not in others]


@pytest.fixture(scope="session", autouse=True)
def release():
    """The installed release, in a process group of one."""
    import torch.distributed as dist

    assert version("optimum-neuron") == RELEASE
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield RELEASE
    dist.destroy_process_group()


@pytest.fixture(autouse=True)
def world():
    """This process's place among the ranks: `world.become(tp=4, tp_rank=1, pp=2, pp_rank=0)`."""
    from standins import world

    world.become()
    return world
