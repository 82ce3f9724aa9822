"""Checkpoints and vectors written by the upstream code.

A few are kept in tests/reference. NEURONPAR_REFERENCE names a folder with the full set, laid out alike.
"""

import os
from pathlib import Path

ROOT = Path(os.environ.get("NEURONPAR_REFERENCE") or Path(__file__).parents[1] / "reference").resolve()


def cases(group):
    """The case folders of "neuron", "trained", "megatron", "bridge", "fsdp-zero" or "optimizer"."""
    return sorted(path.parent for path in (ROOT / group).glob("*/case.json"))
