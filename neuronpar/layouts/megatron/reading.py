"""What reading either format has in common: finding the model, and sorting out what is not its weights."""

from __future__ import annotations

import re
import shlex
from collections.abc import Collection, Iterable
from typing import NamedTuple

from neuronpar import storage
from neuronpar.errors import CheckpointError, NoConfig, listing, plain
from neuronpar.formats import yamlfile
from neuronpar.layouts import room
from neuronpar.layouts.binder import Binder
from neuronpar.layouts.contents import Contents
from neuronpar.layouts.disk import Hints, Place
from neuronpar.layouts.megatron import folder, names
from neuronpar.layouts.megatron.args import compare, nemo_config, run_config, to_config
from neuronpar.layouts.megatron.args.saved import Args, count
from neuronpar.models import Model
from neuronpar.plan import Shape

RANDOM_STATE = "random-number state is not converted"
EXTRA_STATE = "it holds no weights, only Transformer Engine's FP8 statistics if anything"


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
    room.require_within(room.room_in(shapes), least, claim, root)


def find_run(place: Place, hints: Hints, args: Args, has_head: bool) -> Run:
    """The model is the config's, checked against the saved settings, or else the one that `args` describe."""
    path, described, warnings = _described(place.weights)
    sources = {f"the checkpoint in {place.root}": args, path: described}
    saved = {where: settings for where, settings in sources.items() if settings}
    for where, settings in saved.items():
        compare.require_usual_weights(where, settings)
    if hints.config:
        model = Model(hints.config)
        model.require_table("megatron")
        if has_head and not model.causal:
            model = Model(hints.config, with_head=True)
    elif not args and isinstance(origin := described.get("hf_model_id"), str):
        raise NoConfig(
            f"{place.root} has no config.json. Its {folder.RUN_CONFIG} names the model that the run began with, as "
            f"hf_model_id, so give --config {plain(shlex.quote(origin[:200]))} (config= in Python), or a folder "
            "that has that model's config"
        )
    else:
        model = to_config.model_of(args, place.root)
        warnings.append(
            f"{place.root} has no config.json, so a {model.model_type} config was derived from its args. It has "
            "no token ids, and nothing that a custom model provider did; --config gives the original"
        )
    if saved:
        warnings += [*compare.against(model, saved), *compare.unknown(saved.values())]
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


def finish(binder: Binder, warnings: list[str]) -> Contents:
    """Sorts out the unclaimed tensors that would otherwise be carried along, still cut and named for Megatron."""
    prediction = [name for name in binder.unclaimed if re.match(r"(\w+\.)?mtp\.", name)]
    for name in prediction:
        del binder.unclaimed[name]
    if prediction:
        binder.left_out["mtp.*"] = "Megatron's multi-token prediction layers are not converted"
        warnings.append(
            f"{len(prediction)} tensors of multi-token prediction, such as {plain(prediction[0])}, are left "
            "out. The main model is complete without them"
        )
    contents = binder.finish()
    if binder.unclaimed and binder.model.multimodal:
        raise CheckpointError(
            f"only the language model of a Megatron checkpoint can be converted, but this one also has "
            f"{listing(binder.unclaimed)}. Give the text_config alone with --config, and --drop the rest"
        )
    return contents.said(warnings=warnings)
