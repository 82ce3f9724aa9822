"""Reading the optimizer in a distributed checkpoint, or in the one that the Trainer keeps beside the model's."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from neuronpar import storage
from neuronpar.errors import if_usable
from neuronpar.formats import distcp, torchzip
from neuronpar.layouts.base import Rank
from neuronpar.layouts.contents import Contents, Trained
from neuronpar.layouts.dcp import folder, read, torchtitan
from neuronpar.layouts.optimizer import adam, modules, trainer_files
from neuronpar.layouts.training import Training, plain_values
from neuronpar.models.companions import MOMENTS
from neuronpar.plan import Shape

_KEY = re.compile(r"(?P<top>(.*?\.)??)(?P<part>state|param_groups)\.(?P<name>.+)\.(?P<field>[^.]+)")
_TITANS = ("train_state.", "lr_scheduler.")


def _located(of_model: distcp.Index) -> tuple[distcp.Index, list[str]]:
    """The index that has the optimizer, and its keys there, if any."""
    where = folder.optimizer_beside(of_model.folder)
    if (keys := read.optimizers_keys(of_model)) or not storage.is_dir(where):
        return of_model, keys
    index = read.index_in(where)
    return index, [*index.tensors, *index.objects]


def trained(of_model: distcp.Index, weights: Collection[str]) -> set[str] | None:
    """Those of the `weights` that have a state, if an optimizer was saved under their names."""
    with if_usable():
        matches = filter(None, map(_KEY.fullmatch, _located(of_model)[1]))
        names = {match["name"] for match in matches if match["part"] == "state"}
        if names and all(name in weights for name in names):
            return names
    return None


def training(of_model: distcp.Index, contents: Contents, tensors: bool) -> Trained | None:
    index, keys = _located(of_model)
    if not keys:
        return None
    where, model = index.folder, contents.model
    unopened = [] if tensors else [key for key in keys if key in index.tensors and key.endswith(MOMENTS)]
    if not contents.share:
        read.require_files(index, {*keys} - {*unopened})
    read.sampled_files(index, unopened)
    saved, by_parameter = _saved(index, keys)

    def shape_of(saved: adam.Saved, key: object) -> Shape | None:
        return index.tensors[saved.state[key][MOMENTS[0]]].shape if key in saved.state else None

    titan = contents.layout.options()["names"] != "transformers"
    grouped = modules.named(model, saved, where, contents.layout.tensors(model, Rank())) if titan else None
    grouped = grouped or modules.grouped(model, saved, where, shape_of)
    run = adam.training("a distributed checkpoint", grouped, where, in_order=not (titan or by_parameter))
    if titan:
        own = plain_values({key: index.object(key) for key in index.objects if key.startswith(_TITANS)})
        step = own.get("train_state.step")
        run = replace(run, facts={torchtitan.TRAINER: own}, iteration=step if type(step) is int else run.step)
    elif tensors and not contents.share:
        run = _with_loops_values(run, of_model)

    moments = [(one, kind) for _, own in grouped for one in own if one.state and tensors for kind in MOMENTS]
    wanted = {}
    if share := contents.share:
        moments = [
            (one, kind)
            for one, kind in moments
            if one.tensor.pieces[0].name not in model.params or share.meets(one.tensor.pieces)
        ]
        wanted = {one.state[kind]: boxes for one, kind in moments if (boxes := share.within(one.tensor))}
    stored = read.tensors(index, [one.state[kind] for one, kind in moments], wanted)
    held = (adam.held(kind, one.tensor, stored[one.state[kind]], where) for one, kind in moments)
    return trainer_files.with_files(run, contents.root), [one for own in held for one in own]


def _with_loops_values(run: Training, index: distcp.Index) -> Training:
    """With what a training loop saved beside the model and the optimizer, as far as each part is all plain values."""
    values: dict[str, Any] = {}
    parts = []
    for shown, keys in read.others(index).items():
        with if_usable():
            own = plain_values({key: index.object(key) for key in keys if key in index.objects})
            if len(own) == len(keys):
                values |= own
                parts.append(shown)
    return replace(run, facts={folder.LOOP: values}, also_read=parts) if values else run


def _saved(index: distcp.Index, keys: Sequence[str]) -> tuple[adam.Saved, bool]:
    """With keys in place of the moments; and whether each parameter had settings of its own, as torchtitan's do."""

    def value(match: re.Match[str]) -> object:
        key = match.string
        if key not in index.tensors:
            return index.object(key)
        small = match["part"] != "state" or match["field"] == "step"
        return next((view for _, view in index.chunks(key)), None) if small else key

    matches = list(filter(None, map(_KEY.fullmatch, keys)))
    state: dict[Any, dict[str, Any]] = {}
    groups: dict[tuple[str, str], dict[str, Any]] = {}
    for match, own in zip(matches, storage.map_io(value, matches, index.sample), strict=True):
        name = match["name"]
        if match["part"] == "state":
            state.setdefault(int(name) if name.isdecimal() else name, {})[match["field"]] = own
        else:
            groups.setdefault((match["top"], name), {})[match["field"]] = own
    by_parameter = not any("params" in group for group in groups.values())
    in_order = [groups[key] for key in sorted(groups, key=lambda key: (key[0], len(key[1]), key[1]))]
    every = _joined(groups) if by_parameter else in_order
    return adam.parse({"state": state, "param_groups": every}, index.folder), by_parameter


def _joined(groups: Mapping[tuple[str, str], Mapping[str, Any]]) -> list[dict[str, Any]]:
    alike: dict[str, dict[str, Any]] = {}
    for (_, name), own in groups.items():
        values = {
            key: torchzip.number(one) if torchzip.as_view(one) else one for key, one in sorted(own.items())
        }
        values.pop("param_names", None)
        alike.setdefault(repr(values), {**values, "params": []})["params"].append(name)
    return list(alike.values())
