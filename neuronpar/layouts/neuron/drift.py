"""The tensors whose tensor-parallel copies optimum-neuron's trainer lets drift apart.

It sums a replicated parameter's gradient over the ranks only if the parameter is marked
`sequence_parallel_enabled`. Some are never marked, and with a pipeline all lose the mark. In bfloat16, ZeRO-1
by default accumulates gradients in float32 tensors of its own, which the sum passes over.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from neuronpar import storage
from neuronpar.errors import if_usable
from neuronpar.formats import jsonfile, torchzip
from neuronpar.layouts.neuron import folder
from neuronpar.models import AnyRole, Model, Role

CAUSE = (
    "optimum-neuron's trainer does not sum their gradients over the tensor-parallel ranks, so every rank "
    "trained its own copy"
)


def drifting(model: Model, tp: int, pp: int, trn_config: Mapping[str, Any], bf16: bool) -> set[str]:
    """The names of the logical tensors. What `trn_config` does not say is as the trainer's default."""
    if tp == 1:
        return set()
    roles: set[AnyRole] = {Role.Q_NORM, Role.K_NORM}  # each rank applies them to its own heads
    names = set()
    # Otherwise all ranks see the whole sequence, and get equal gradients with no sum.
    if trn_config.get("sequence_parallel_enabled", True):
        if pp > 1 or (bf16 and trn_config.get("pipeline_parallel_use_zero1_optimizer", True)):
            roles |= {Role.ATTENTION_NORM, Role.MLP_NORM, Role.FINAL_NORM}
        if model.model_type == "qwen3":
            roles.add(Role.FINAL_NORM)
        if model.model_type == "granite" and model.head:
            names.add(model.head.name)
    return names | {name for name, param in model.params.items() if param.role in roles}


def in_checkpoint(root: str, model: Model, tp: int, pp: int, stored_in_bf16: bool) -> set[str]:
    """`drifting`, by the settings that the trainer left in `root`."""
    path = storage.join(root, folder.TRN_CONFIG)
    trn_config = jsonfile.read(path) if storage.exists(path) else {}
    return drifting(model, tp, pp, trn_config, stored_in_bf16 or _autocast_to_bf16(root))


def _autocast_to_bf16(root: str) -> bool:
    with if_usable():  # the weights do not need this file
        arguments = getattr(torchzip.read(storage.join(root, "training_args.bin")), "state", None)
        return isinstance(arguments, dict) and arguments.get("bf16") is True
    return False
