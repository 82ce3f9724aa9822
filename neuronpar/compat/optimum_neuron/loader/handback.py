"""Upstream's own loop, for a model or a file that the engine cannot take."""

from collections.abc import Callable
from typing import Any

import torch

from neuronpar.compat.optimum_neuron.loader.cut import cut_of
from neuronpar.compat.optimum_neuron.loader.initializing import initialize, is_parallel, owner
from neuronpar.compat.optimum_neuron.loader.stack import replaced, training
from neuronpar.layouts.neuron.metadata import GROUPED_SPEC

# Only the user's specs know which parameters get loaded. One that still begins with this was not.
_UNWRITTEN = torch.tensor(list(b"\xff\xffnot loaded yet"), dtype=torch.uint8, device="cpu")


def hand_back(model: Any, loop: Callable[[], Any]) -> Any:
    """Runs `loop`, and initializes the parallel layers that neither it nor their construction has written."""
    for head in _heads(model).values():
        head.copy_(_UNWRITTEN[: len(head)])
    # The parameters are on the CPU already. Moving them again would discard the earlier files' weights.
    with replaced(training("modeling_utils"), "move_params_to_cpu", lambda model, names: None):
        result = loop()
    unwritten = {name for name, head in _heads(model).items() if head.equal(_UNWRITTEN[: len(head)])}
    if unwritten:
        cut = cut_of(model, kinds=[GROUPED_SPEC])
        parts = [part for part in cut.parts if part.name in unwritten]
        initialize(model, cut._replace(parts=parts), cut.shapes)
    return result


def _heads(model: Any) -> dict[str, Any]:
    """The first bytes of each parameter of this stage's parallel layers."""
    return {
        name: parameter.data.view(-1).view(torch.uint8)[: len(_UNWRITTEN)]
        for name, parameter in model.named_parameters()
        if name in model.parameters_for_current_stage and is_parallel(owner(model, name))
    }
