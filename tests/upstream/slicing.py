"""What the tests of the slice logic share."""

from contextlib import contextmanager
from unittest import mock

import torch

import neuronpar
from neuronpar.compat.patch import hook
from neuronpar.compat.patch.targets import SLICING


@contextmanager
def patched():
    """Only the slice logic is swapped, so that upstream's own loading loop and config run on it."""
    with mock.patch.object(hook, "SUBJECTS", (SLICING,)), neuronpar.patch() as report:
        assert report.swapped and not report.left, report
        yield report


def assert_same(ours, theirs):
    """Bit for bit, for tensors or dicts of them."""
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
