"""Looking for the optimizer that was saved with some weights, for a job that goes on without one."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from neuronpar.checkpoint import optimizer
from neuronpar.checkpoint.find import Found, PathLike, find, find_trained
from neuronpar.errors import CheckpointError, NoState, NoTable, ReadFailure
from neuronpar.layouts.contents import Contents
from neuronpar.layouts.disk import OPTIMIZER
from neuronpar.layouts.training import Training
from neuronpar.models.companions import MASTER, STATES


class SavedRun(NamedTuple):
    run: Training | None = None  # if it can be carried
    trained: Contents | None = None  # with the whole state, for a check
    elsewhere: Found | None = None  # if it belongs to other files than the weights that were opened
    damaged: bool = False

    def states(self) -> dict[str, str]:
        """The tensors of `trained` that the opened weights lack, with the names to report them under.

        Weights that lie elsewhere are what the trainer updates, so they count as masters.
        """
        assert self.trained
        weights = self.trained.weights.model.shapes
        return {
            name: name + STATES[MASTER].suffix if name in weights else name
            for name in self.trained.model.shapes
            if name not in weights or (self.elsewhere and name not in self.trained.model.states[MASTER])
        }


def beside(
    contents: Contents, path: PathLike, opened: Callable[..., Contents], check: bool, required: bool
) -> tuple[Contents, SavedRun]:
    """Also gives the contents of `path` back, with what there is to say of their optimizer.

    `required` goes with `check`.
    """
    trained, elsewhere = contents, None
    is_likely = required or OPTIMIZER in contents.left_out.values()
    try:
        if contents.folded and is_likely:
            elsewhere = find(path)
            trained = opened(elsewhere, apart=True)
        found = optimizer.read(trained, tensors=check)
        if not found and is_likely and (other := find_trained(path)) != find(path):
            trained, elsewhere = opened(other), other
            found = optimizer.read(trained, tensors=check)
        whole = optimizer.joined(trained, found) if required or (found and check) else None
        if whole:
            whole.source  # noqa: B018  # which raises if any part of the state is not there
    except ReadFailure:
        raise
    except CheckpointError as error:
        is_damage = not isinstance(error, (NoState, NoTable))
        if required and not is_damage:
            raise
        remark = f"the optimizer's state cannot be carried: {error}"
        if check and is_damage:
            return contents.said(warnings=[remark]), SavedRun(damaged=True)
        return contents.said(notes=[remark]), SavedRun()
    if not found:
        return contents, SavedRun()
    if required and elsewhere:  # which are read after all
        untrue = elsewhere.passed_over(for_hf=True)
        contents = replace(contents, notes=[note for note in contents.notes if note != untrue])
    notes = [] if trained.root == contents.root else [f"the optimizer is that of {trained.root}"]
    return contents.said(notes=notes, warnings=found[0].doubts), SavedRun(found[0], whole, elsewhere)
