"""What reading either format has in common: finding the model, and sorting out what is not its weights."""

from __future__ import annotations

import re
import shlex
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from neuronpar import storage
from neuronpar.errors import CheckpointError, NoConfig, listing, plain
from neuronpar.formats import yamlfile
from neuronpar.layouts import room
from neuronpar.layouts.binder import Binder
from neuronpar.layouts.contents import Contents, renamed, without
from neuronpar.layouts.disk import Hints, Place
from neuronpar.layouts.megatron import bridge, folder, names, prediction, spare, towers
from neuronpar.layouts.megatron.args import compare, mixers, nemo_config, run_config, to_config
from neuronpar.layouts.megatron.args.saved import Args, count
from neuronpar.layouts.megatron.options import MegatronOptions
from neuronpar.layouts.megatron.prediction import Steps
from neuronpar.layouts.megatron.towers import Tower
from neuronpar.layouts.share import Share
from neuronpar.models import Model, Role
from neuronpar.models.config import PREDICTION_LAYERS, amended
from neuronpar.plan import Shape, small

RANDOM_STATE = "random-number state is not converted"
EXTRA_STATE = "no weights, only Transformer Engine's FP8 statistics if anything"
# Keys of what is recorded beside our own output.
PREDICTION, SPARE, TOWER = "prediction", "unused", "tower"


class Run(NamedTuple):
    """A checkpoint's model, and the settings that it was saved with: its `args`, or else its YAML file's."""

    model: Model
    args: Args
    warnings: list[str]


def require_room(hints: Hints, args: Args, shapes: Iterable[Shape], root: str) -> None:
    """Holds the config, or with none the args, against the stored tensors."""
    if hints.config:
        room.require_room(hints.config, shapes, root)
        return
    layers, experts = count(args, "num_layers") or 0, count(args, "num_experts") or 1
    least = layers * experts if args.get("moe_layer_freq", 1) == 1 else max(layers, experts)
    claim = f"the args have num_layers={layers} and num_experts={count(args, 'num_experts')}"
    room.Room(shapes, root).require(least, claim)


def find_run(
    place: Place, hints: Hints, args: Args, has_head: bool, layout: MegatronOptions | None = None
) -> Run:
    """The model is the config's, checked against the saved settings, or else the one that `args` describe.

    `layout` is Megatron-Bridge's, if the files may be.
    """
    path, described, warnings = _described(place.weights)
    sources = {f"the checkpoint in {place.root}": args, path: described}
    saved = {where: settings for where, settings in sources.items() if settings}
    model = Model(hints.config) if hints.config else None
    own: Args = {}
    if model:
        saved = {where: mixers.as_whole_layers(settings, model) for where, settings in saved.items()}
        if layout and str(described.get("_target_")).startswith("megatron.bridge."):
            written = bridge.own_terms(layout, model, count(described, "mtp_num_layers") or 0)
            own = mixers.as_whole_layers(run_config.args_of(written), model) if written else {}
        model.require_table("megatron")
        if has_head and not model.causal:
            model = Model(hints.config, with_head=True)
    elif not args and isinstance(origin := described.get("hf_model_id"), str):
        raise NoConfig(
            f"{place.root} has no config.json. Its {folder.RUN_CONFIG} names the model that the run began with, as "
            f"hf_model_id, but that was not found. Once it can be, give --config {plain(shlex.quote(origin[:200]))} "
            "(config= in Python), or a folder that has that model's config"
        )
    else:
        model = to_config.model_of(args, place.root)
        warnings.append(
            f"{place.root} has no config.json, so a {model.model_type} config was derived from its args. It has "
            "no token ids, and nothing that a custom model provider did; --config gives the original"
        )
    for where, settings in saved.items():
        others = {name: value for name, value in settings.items() if name not in own or value != own[name]}
        compare.require_usual_weights(where, others)
    if saved:
        warnings += [*compare.against(model, saved, own), *compare.unknown(saved.values(), own)]
    return Run(model, args or described, warnings)


def _described(iteration: str) -> tuple[str, Args, list[str]]:
    """The YAML file in which the trainer saves its settings, those settings, and warnings."""
    path, args_of = storage.join(iteration, folder.RUN_CONFIG), run_config.args_of
    if storage.basename(iteration) == folder.NEMO_WEIGHTS:
        path, args_of = storage.join(storage.parent(iteration), folder.NEMO_CONFIG), nemo_config.args_of
    elif storage.basename(iteration) == folder.NEMO_2_WEIGHTS and not storage.exists(path):
        path = storage.join(storage.parent(iteration), folder.NEMO_2_CONFIG)
        args_of = nemo_config.args_of_context
    if not storage.exists(path):
        return path, {}, []
    try:
        return path, args_of(yamlfile.read(path)), []
    except CheckpointError as error:
        warning = (
            f"{error}. So the run's settings in it, such as its RoPE base, are not held against the config"
        )
        return path, {}, [warning]


def origin(iteration: str) -> str | None:
    """The Hugging Face model that Megatron-Bridge says the run began with."""
    named = _described(iteration)[1].get("hf_model_id")
    return named if isinstance(named, str) else None


def is_split(model: Model, stored: Iterable[str]) -> bool:
    """Whether a hybrid model of Megatron's has two layers for each of this model's."""
    final_norm = names.HYBRID_FINAL_NORM.format("weight")
    return Role.MAMBA_IN not in model.roles and any(name.endswith(final_norm) for name in stored)


def with_annexes(
    model: Model, stored: Collection[str], hints: Hints, tower: Tower | None
) -> tuple[Model, Steps | None]:
    """With the extras that its tower and its prediction layers make, and those layers."""
    model = model.having(spelling=towers.spelling(model))
    if isinstance(body := hints.recorded.get("body"), str):  # which some of their names start with
        model = model.having(spelling=model.spelling._replace(body=body))
    steps = prediction.stored(model, stored, bool(_recorded(hints).get("fused")))
    # Layers after the last are known for what they are only by this count.
    if steps and steps.follow and model.settings[PREDICTION_LAYERS] != steps.count:
        model = model.rebuilt(amended(model.config, **{PREDICTION_LAYERS: steps.count}))
    unused = spare.stored(model, hints.recorded.get(SPARE))
    return model.having(
        extras={**(tower.shapes if tower else {}), **(steps.shapes if steps else {}), **unused}
    ), steps


def _recorded(hints: Hints) -> Mapping[str, Any]:
    recorded = hints.recorded.get(PREDICTION)
    return recorded if isinstance(recorded, Mapping) else {}


def in_float32(model: Model) -> set[str]:
    """What Megatron's own Mamba layer has in float32 whatever the model's type. Falcon-H1 has another layer."""
    if Role.MAMBA_IN not in model.roles or not model.family.kind:
        return set()
    return {name for name, param in model.params.items() if param.role in (Role.MAMBA_A, Role.MAMBA_D)}


def share_of(model: Model, hints: Hints) -> Share | None:
    share = hints.share(model) if hints.share else None
    if share and (wide := in_float32(model)):  # all ranks must find the same type for these
        share.add_whole([*wide, model.embedding.name])
    return share


def narrowed(contents: Contents) -> Contents:
    """With those in the model's type again, if that loses nothing."""
    wide = in_float32(contents.model)
    if not wide or (dtype := contents.dtypes[contents.model.embedding.name]).size >= 4:
        return contents
    held = [one for one in contents.held if one.pieces[0].name in wide]
    values = small.read([one.view for one in held])
    views = [small.made(one.view, dtype, own) for one, own in zip(held, values, strict=True)]
    if small.read(views) != values:
        return contents
    narrow = [one._replace(view=view) for one, view in zip(held, views, strict=True)]
    return replace(contents, held=[*without(contents.held, wide), *narrow])


def refuse_adapter(where: str, stored: Iterable[str]) -> None:
    """Also beside a whole model, where leaving the adapter out would lose all that the run trained."""
    if found := [name for name in stored if ".adapter." in name]:
        raise CheckpointError(
            f"{where} holds a LoRA adapter in Megatron's own form ({listing(found, 2)}), which is not converted. "
            "Export it as a PEFT adapter with Megatron-Bridge's AutoBridge.export_adapter_ckpt, and fold that "
            "into its base with --merge-adapter"
        )


def no_embedding(where: str, stored: Collection[str]) -> CheckpointError:
    return CheckpointError(
        f"{where} has no {names.EMBEDDING}, so it is not a whole checkpoint of Megatron-Core's GPTModel. It "
        f"has: {listing(stored, 4) or 'no tensors'}"
    )


def finish(binder: Binder, warnings: list[str], steps: Steps | None, place: Place, hints: Hints) -> Contents:
    """Sorts out the unclaimed tensors that would otherwise be carried along, still cut and named for Megatron."""
    unplaced = [] if steps else [name for name in binder.unclaimed if re.match(r"(\w+\.)?mtp\.", name)]
    for name in unplaced:
        del binder.unclaimed[name]
    if unplaced:
        binder.left_out["mtp.*"] = (
            f"{binder.model.model_type} has no names for these multi-token prediction layers"
        )
        warnings.append(
            f"{len(unplaced)} tensors of multi-token prediction, such as {plain(unplaced[0])}, are left "
            "out. The main model is complete without them"
        )
    contents = binder.finish()
    if binder.unclaimed and binder.model.multimodal:
        raise CheckpointError(
            f"only the language model of this Megatron checkpoint can be converted, but it also has "
            f"{listing(binder.unclaimed)}. Give the text_config alone with --config, and --drop the rest"
        )
    # Our own output has the source's copies beside it, if there were any. After training they are out of date.
    if steps and _recorded(hints).get("in") != storage.basename(place.weights):
        contents = _with_copies(contents, steps.copies)
    return contents.said(warnings=warnings)


def _with_copies(contents: Contents, copies: Mapping[str, str]) -> Contents:
    model = contents.model
    held = [
        copy
        for name, original in copies.items()
        for copy in renamed((one for one in contents.held if one.pieces[0].name == original), name)
    ]
    extras = {**model.extras, **{name: model.shapes[original] for name, original in copies.items()}}
    return replace(contents, model=model.having(extras=extras), held=[*contents.held, *held])
