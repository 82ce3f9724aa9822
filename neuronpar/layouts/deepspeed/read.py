"""Reading a tag's folder, in either form."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from neuronpar import storage
from neuronpar.errors import Incomplete
from neuronpar.layouts import in_memory
from neuronpar.layouts.contents import Contents, ReadTraining
from neuronpar.layouts.deepspeed import folder, optimizer, universal, zero
from neuronpar.layouts.deepspeed.model_states import ModelStates
from neuronpar.layouts.disk import OPTIMIZER, Hints, Place


def read(layout: type[in_memory.InMemoryNames], place: Place, hints: Hints) -> Contents:
    where, names = place.weights, storage.listdir(place.weights)
    folder.require_covered(where, names)
    if folder.UNIVERSAL in names:
        from_stage_3 = folder.MODEL_STATES not in names and any(
            n.endswith(folder.MODEL_STATES) for n in names
        )
        states = ModelStates(where, names, partitioned=from_stage_3)
        shapes = {name: shape for group in states.param_shapes(False) for name, shape in group.items()}
        files = storage.walk(inner := storage.join(where, folder.UNIVERSAL))
        if states.is_reordered():
            universal.require_unscrambled(inner)
        masters = universal.tensors(inner, files, universal.MASTER, shapes)
        form = "a universal checkpoint"
        with_moments, excluded = bool(universal.having(files, "exp_avg")), False
        read_training: ReadTraining = partial(optimizer.of_universal, inner, files, states)
    else:
        saved = zero.read(where, names)
        states = ModelStates(where, names, partitioned=saved.stage == 3)
        if saved.stage == 3:
            states.rank_files(len(saved.ranks))
        groups = saved.groups(states.param_shapes())
        masters = saved.masters(groups)
        if not states.is_reordered():
            saved.require_recorded(groups)
        form = f"ZeRO stage {saved.stage} on {len(saved.ranks)} ranks"
        with_moments, excluded = bool(saved.states(saved.ranks[0])), states.may_lack_frozen(saved.stage)
        read_training = partial(optimizer.of_zero, saved, groups, states)
    tensors, trained = states.state_dict(masters), states.trained(masters)
    lack = f"{where} was saved with exclude_frozen_parameters, so it lacks any weight that was not trained"
    try:
        contents = in_memory.contents(layout, tensors, place, hints, trained=trained)
    except Incomplete as error:
        raise Incomplete(f"{error}. {lack}") if excluded else error from None
    # A table names what is missing, and an adapter needs no base.
    unknown = excluded and not (contents.model.has_table or contents.model.is_adapter)
    steps = {name for name in storage.listdir(place.root) if name.startswith(folder.TAG)}
    others = dict.fromkeys(sorted(steps - {storage.basename(where)}), "another checkpoint")
    return replace(contents, read_training=read_training).said(
        left_out={
            **states.left_out,
            **others,
            **({"the optimizer's moments": OPTIMIZER} if with_moments else {}),
        },
        notes=[f"reading the masters of {form} from {where}"],
        warnings=[lack] if unknown else [],
    )
