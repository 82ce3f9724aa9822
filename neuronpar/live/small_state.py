"""What a training loop saves beside its optimizer, as `extra=`."""

from __future__ import annotations

import io
import pickle
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any
from warnings import catch_warnings, simplefilter

import numpy as np

from neuronpar.checkpoint.run_record import OUR_FILE, OURS
from neuronpar.errors import CheckpointError, listing
from neuronpar.layouts.deepspeed.folder import CLIENT
from neuronpar.layouts.optimizer import trainer, trainer_files
from neuronpar.layouts.training import Training


def _is_scheduler(one: object) -> bool:
    """Whether it is one of torch's that goes by the step alone."""
    kinds = {kind.__name__ for kind in type(one).__mro__}
    return "LRScheduler" in kinds and "ReduceLROnPlateau" not in kinds


def advance(extra: Mapping[str, Any], stored: Mapping[str, Any], iteration: int) -> None:
    """Steps the schedulers that were not saved, since many keep more than their count. This changes the rates."""
    with catch_warnings():
        simplefilter("ignore")  # that the optimizer has not stepped
        for scheduler in (one for key, one in extra.items() if key not in stored and _is_scheduler(one)):
            for _ in range(iteration - getattr(scheduler, "last_epoch", 0)):
                scheduler.step()


def kept(extra: Mapping[str, Any]) -> dict[str, dict[str, bytes]]:
    """As a file of the run: the state dict of whatever has one, and anything else as it is."""
    states = {
        key: _without_numpy(one.state_dict() if hasattr(one, "state_dict") else one)
        for key, one in extra.items()
    }
    for key, state in states.items():
        try:
            _unpacked(_packed(state))
        except pickle.UnpicklingError:
            raise TypeError(
                f"torch.load(weights_only=True) cannot read back extra[{key!r}], a {type(extra[key]).__name__}. Give "
                "numbers, text, tensors, containers of those, and objects whose state_dict() is such"
            ) from None
    return {OURS: {OUR_FILE: _packed(states)}}


def _without_numpy(value: Any) -> Any:
    if type(value) is dict:
        return {key: _without_numpy(one) for key, one in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_without_numpy, value))
    return value.item() if isinstance(value, np.generic) else value


def _packed(value: object) -> bytes:
    import torch

    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


def _unpacked(data: bytes) -> Any:
    import torch

    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)


def saved(run: Training) -> dict[str, Any]:
    """By `save_shard`, or else by a script's own call to DeepSpeed."""
    file = run.files.get(OURS, {}).get(OUR_FILE)
    try:
        return dict(_unpacked(trainer_files.content(file)) if file else run.facts.get(CLIENT, {}))
    except (pickle.UnpicklingError, RuntimeError, EOFError, TypeError, ValueError) as error:
        raise CheckpointError(f"{file!s} is damaged, or holds more than plain values and tensors") from error


def load(
    extra: MutableMapping[str, Any],
    stored: Mapping[str, Any],
    run: Training,
    groups: Sequence[Mapping[str, Any]],
) -> list[str]:
    """After another trainer, the step and a scheduler go on from the run's."""
    absent = []
    for key, one in extra.items():
        if key in stored and hasattr(one, "load_state_dict"):
            one.load_state_dict(stored[key])
        elif key in stored:
            extra[key] = stored[key]
        elif hasattr(one, "base_lrs"):
            vars(one).update(trainer.scheduler_state(run, groups))
        elif key == "step" and type(one) is int:
            extra[key] = run.iteration
        elif not _is_scheduler(one):
            absent.append(key)
    return (
        [f"the checkpoint gives nothing for {listing(absent)} in extra=, which stay as they are"]
        if absent
        else []
    )
