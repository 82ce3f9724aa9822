"""Writing the fully_reshardable form, which loads at any sizes since its tensors are named and cut as the weights."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from neuronpar.errors import LayoutError, listing
from neuronpar.formats import distcp, torchzip
from neuronpar.layouts.contents import Contents
from neuronpar.layouts.megatron.optimizer import order, run
from neuronpar.layouts.megatron.options import MegatronOptions
from neuronpar.layouts.optimizer import adam
from neuronpar.layouts.training import Training
from neuronpar.models.companions import MASTER, MOMENTS
from neuronpar.models.roles import is_learned
from neuronpar.plan import whole

FORM = "fully_reshardable"
_STATE = "optimizer.state."
_KEYS = {MASTER: "param", **{kind: kind for kind in MOMENTS}}


class Resumed(NamedTuple):
    """What a checkpoint has besides, if a run is to go on from it."""

    args: dict[str, Any]
    common: dict[str, Any]
    flags: str
    notes: list[str]
    warnings: list[str]


def chunks(
    contents: Contents, weights: Mapping[str, Sequence[distcp.Chunk]]
) -> dict[str, list[distcp.Chunk]]:
    """For each file of weights, one of each state."""
    return {
        file.replace(".", f"{number}0.", 1): [
            distcp.Chunk(f"{_STATE}{name}.{key}", shape, offsets, adam.in_float32(contents, kind, entry))
            for key, shape, offsets, entry in own
            if not order.is_buffer(key)
        ]
        for number, (kind, name) in enumerate(_KEYS.items(), 1)
        for file, own in weights.items()
    }


def aliases(weights: Mapping[str, Sequence[distcp.Chunk]]) -> dict[str, str]:
    """The optimizer that is not distributed has another name for the masters."""
    keys = {chunk.key for own in weights.values() for chunk in own}
    return {f"{_STATE}{_KEYS[MASTER]}.{key}": f"{_STATE}fp32_param.{key}" for key in keys}


def resumed(layout: MegatronOptions, contents: Contents) -> Resumed:
    training = contents.training
    assert training
    if layout.format != "torch_dist":
        raise LayoutError("an optimizer is written for Megatron only in the format torch_dist")
    chains, warnings = _groups(layout, contents, training)
    facts = training.facts.get(run.TRAINER, {})
    stated = layout.global_batch_size or facts.get("global_batch_size")
    batch = stated or (training.samples or 0) // max(training.iteration, 1)
    scheduler = run.saved_scheduler(training, chains[0][0], batch or 1)
    if not batch:
        scheduler["num_steps"] = 0
        warnings.append(
            "the source does not count its samples, by which Megatron's schedule goes, so that starts anew. Give the "
            "run's --global-batch-size to carry its position"
        )
    if stated and training.samples and not facts and training.samples != stated * training.iteration:
        warnings.append(
            f"the run saw {training.samples} samples in {training.iteration} steps, which is not {stated} in each. "
            "Megatron places the run by its samples and sizes the schedule by --global-batch-size, so the learning "
            "rate will jump. Leave that option out to keep the run's own batch size"
        )
    if (
        training.schedule
        and not facts
        and scheduler["lr_decay_style"] == "constant" != training.schedule.style
    ):
        warnings.append(f"Megatron has no schedule like the source's {listing([training.schedule.style])}")
    saved = [
        {
            "optimizer": {"param_groups": groups, "state": {"common_step": torchzip.Scalar(training.step)}},
            "param_state_sharding_type": FORM,
        }
        for groups in chains
    ]
    common = {
        "iteration": training.iteration,
        run.OPERATIONS: facts.get(run.OPERATIONS, 0),
        "optimizer": dict(enumerate(saved)) if saved[1:] else saved[0],
        run.SCHEDULER: scheduler,
        "content_metadata": {
            "distrib_optim_sharding_type": FORM,
            "chained_optim_avoid_prefix": True,
            "singleton_local_shards": False,
        },
    }
    args = {run.COUNTS[0]: training.samples or training.iteration * batch, "no_save_rng": True}
    args |= {key: facts[key] for key in (*run.COUNTS, "tokenizer_type") if key in facts} | (
        {"global_batch_size": batch} if batch else {}
    )
    notes = [
        "random-number streams are not carried, and the data goes on in its order only with the same seed and files"
    ]
    if contents.model.experts:
        notes.append(f"this optimizer loads at any sizes {'above' if layout.ep > 1 else 'with'} ep=1")
    return Resumed(args, common, run.flags(training, chains[0][0], scheduler, batch), notes, warnings)


def _groups(
    layout: MegatronOptions, contents: Contents, training: Training
) -> tuple[list[list[dict[str, Any]]], list[str]]:
    """Those of each chained optimizer, and warnings."""
    members: dict[tuple[bool, bool], list[Any]] = {}
    for name, param in contents.model.params.items():
        if is_learned(param.role):
            key = layout.ep > 1 and param.expert is not None, not run.decays(param, {})
            members.setdefault(key, []).append(whole(name, param.shape))
    chains: dict[bool, list[dict[str, Any]]] = {}
    changed: list[str] = []
    for (of_experts, spared), tensors in sorted(members.items()):
        settings, others = training.settings_for(tensors)
        chains.setdefault(of_experts, []).append(run.saved_group(settings, training, not spared, of_experts))
        trained = [one.name for one in tensors if training.trains(one)]
        decayed = spared and settings["weight_decay"]
        changed += [name for name in trained if name not in others] if decayed else others
    warnings = adam.changed_group(training, changed, "Megatron", spares=True)
    every = (one for own in members.values() for one in own)
    if frozen := [one.name for one in every if not training.trains(one) or training.steps.get(one.name) == 0]:
        warnings.append(
            f"these have no optimizer state and get zeros, so freeze them or Megatron trains them: {listing(frozen, 4)}"
        )
    if lagging := [name for name in training.lagging if name in contents.model.params]:
        warnings.append(
            f"{listing(lagging, 4)} took fewer than {training.step} steps, but Megatron has one count"
        )
    if training.decays_gradient:
        warnings.append(
            "the source adds weight decay to the gradient, as Adam does, and Megatron applies it as AdamW"
        )
    return list(chains.values()), warnings
