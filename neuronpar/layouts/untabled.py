"""The tensors that transformers makes in memory of a stored model that has no table, as far as that is known."""

from __future__ import annotations

import re
from collections.abc import Mapping
from itertools import count, takewhile

from neuronpar.models import Model
from neuronpar.models.renaming import own_renamer
from neuronpar.models.vocabulary import unstored
from neuronpar.plan import Tensor, whole
from neuronpar.plan.compose import concat, stack

_FIRST_EXPERT = re.compile(r"(.*\.experts)\.0\.(gate_proj|w1)\.weight")
_EXPERT_NAMES = {"gate_proj": ("gate_proj", "up_proj", "down_proj"), "w1": ("w1", "w3", "w2")}


def tensors(model: Model, fused: bool, tied: bool) -> list[Tensor]:
    """With `fused`, as transformers 5 renames and fuses them. With `tied`, a tied tensor has all its names."""
    found = {name: whole(name, shape) for name, shape in model.extras.items()}
    if tied:
        found |= {name: whole(own, model.extras[own], name) for name, own in unstored(model).items()}
    if not fused or "model_type" not in model.config or model.config.get("auto_map"):
        return list(found.values())
    stacks = fused_experts(found)
    taken = {piece.name for one in stacks.values() for piece in one.pieces}
    renamed = own_renamer(model.config, like_mixtral=bool(stacks))
    return [one._replace(name=renamed(name)) for name, one in (found | stacks).items() if name not in taken]


def fused_experts(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Experts that are saved one by one, as transformers 5 holds them."""
    fused = {}
    for module, first in (match.groups() for name in tensors if (match := _FIRST_EXPERT.fullmatch(name))):
        every = (
            [tensors.get(f"{module}.{e}.{part}.weight") for part in _EXPERT_NAMES[first]] for e in count()
        )
        experts = [[one for one in expert if one] for expert in takewhile(all, every)]
        if experts and len({tuple(one.shape for one in expert) for expert in experts}) == 1:
            gate_up, down = f"{module}.gate_up_proj", f"{module}.down_proj"
            fused[gate_up] = stack(gate_up, [concat(gate_up, expert[:2]) for expert in experts])
            fused[down] = stack(down, [expert[2] for expert in experts])
    return fused
