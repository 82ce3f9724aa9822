"""Reading the universal form, which has a folder for each parameter and in it a file for each of its states."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import prod

from neuronpar import storage
from neuronpar.errors import CheckpointError, listing, plain
from neuronpar.formats import torchzip
from neuronpar.layouts.deepspeed.saved import Saved
from neuronpar.plan import Shape, View
from neuronpar.plan.chunked import Stored, assembled, unflattened

MASTER = "fp32"


def having(files: Sequence[str], state: str) -> list[str]:
    """The parameters for which there is a file of that state."""
    ending = f"/{state}.pt"
    return [file.removesuffix(ending) for file in files if file.endswith(ending)]


def tensors(where: str, files: Sequence[str], state: str, trained: Mapping[str, Shape]) -> dict[str, Stored]:
    """One state of the `trained` parameters, or of all if those are not known. `files` are those below `where`.

    Any others are widened copies of what the model states hold, and for a tied head differ from its master.
    """
    present = having(files, state)
    names = list(trained) or present
    if (missing := sorted(trained.keys() - set(present))) or not names:
        raise CheckpointError(
            f"{where} has no {state}.pt for {listing(missing, 4) or 'any parameter'}. Finish the copy, or run "
            "ds_to_universal again"
        )

    def read(name: str) -> Stored:
        path = storage.join(where, name, f"{state}.pt")
        value = torchzip.read(path)
        view = Saved(path, {}).tensor(value.get("param") if isinstance(value, dict) else value, "param")
        return _shaped(name, view, trained.get(name, view.shape))

    return dict(zip(names, storage.map_io(read, names, storage.join(where, files[-1])), strict=True))


def require_unscrambled(where: str) -> None:
    """For a run that reordered its parameters. ds_to_universal finds those of a group only if it has padding."""
    saved = Saved.read(storage.join(where, "optimizer_state.pt"))
    paddings = saved.get("param_alignment_paddings", list, [[]])
    if not all(isinstance(own, list) and any(own) for own in paddings):
        raise CheckpointError(
            f"{where} was converted from a run with round_robin_gradients, whose parameters ds_to_universal mixes "
            "up. Give the folder with the run's own *_optim_states.pt files instead"
        )


def _shaped(name: str, view: View, shape: Shape) -> Stored:
    """What was converted from stage 3 is flat."""
    if view.shape == shape:
        return view
    if view.shape != (prod(shape),):
        raise CheckpointError(
            f"{view.store.name} has the shape {list(view.shape)}, but the model states give {plain(name)} "
            f"{list(shape)}. Are the files from different runs?"
        )
    return assembled(shape, [*unflattened(shape, range(prod(shape)), view, 0)] or [((), view)])
