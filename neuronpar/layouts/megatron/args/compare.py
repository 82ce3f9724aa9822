"""Holding the settings that a run saved against the model of a config."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress

from neuronpar.errors import CheckpointError, listing
from neuronpar.layouts.megatron.args import known, mixers
from neuronpar.layouts.megatron.args.config_keys import is_on, shown
from neuronpar.layouts.megatron.args.from_config import Architecture
from neuronpar.layouts.megatron.args.saved import Args, count, effective, same
from neuronpar.layouts.megatron.args.to_config import rope_of
from neuronpar.models import Model

_MOST_NAMED = 40
_STREAMS = ("csa_", "mhc_")  # harmless only in a model that has no such parts
_ROPE = {"rotary_base", "rotary_seq_len_interpolation_factor", "use_rope_scaling", "rope_scaling_factor"}


def require_usual_weights(where: str, args: Args) -> None:
    """Refuses the settings under which no config could describe the stored bytes."""
    on = [
        name
        for name, usual in known.OTHER_WEIGHTS.items()
        if is_on(args.get(name)) and args[name] != usual
        if args.get("num_experts", True) or not name.startswith("moe_")
    ]
    if not on:
        return
    stated = f"{where} has {listing(f'{name}={shown(args[name])}' for name in on)}"
    if set(on) <= set(known.INTERLEAVING):
        raise CheckpointError(
            f"{stated}. Before 0.21, Megatron-LM then saved the experts' gate and up rows in alternating blocks, "
            "and nothing in the files tells which order they have. If Megatron-Bridge, or Megatron-LM 0.21 or "
            "later, saved them, have it load and save them again without that setting. Older files need their "
            "rows put back in order first"
        )
    raise CheckpointError(
        f"{stated}, which makes it another kind of model than any that is converted here. Export it with the "
        "tools of the trainer that saved it, such as Megatron-Bridge"
    )


def unknown(every: Iterable[Args], own: Args) -> list[str]:
    """A warning that names the settings which are switched on and not known at all."""
    found = {name: value for args in every for name, value in args.items() if not known.is_known(name)}
    on = [f"{name[:80]}={shown(value)}" for name, value in found.items() if is_on(value) and name not in own]
    if not on:
        return []
    return [
        f"the model was saved with settings that are not known here: {listing(on, _MOST_NAMED)}. If one of them "
        "changes the forward pass or the order of the weights, the result is another model; compare their outputs"
    ]


def against(model: Model, saved: Mapping[str, Args], own: Args) -> list[str]:
    """Refuses a config that would misread the weights, and returns a warning about other differences.

    `own` are the settings that Megatron-Bridge's class for the model has for this config.
    """
    architecture, others = Architecture(model), {}
    architecture.provided |= own
    for where, args in saved.items():
        found = _differences(architecture, args) | _falcon_differences(model, args)
        found |= {
            name: f"{name}={shown(args[name])} where the config gives {shown(value)}"
            for name, value in own.items()
            if name in args and not same(args[name], value)
            if name.startswith(_STREAMS) or not known.is_known(name)
        }
        conflicts = [text for name, text in found.items() if name in known.MEANING]
        if conflicts := conflicts + mixers.conflicts(model, args):
            raise CheckpointError(
                f"{where} has {listing(conflicts)}. A {model.model_type} model with this config would compute "
                "something else from these weights; give the config that belongs to them with --config"
            )
        others.update(found)
    if not others:
        return []
    rope = _runs_rope(architecture, saved.values()) if others.keys() & _ROPE else ""
    return [
        f"the model was saved with {listing(others.values(), _MOST_NAMED)}. The config is kept as it is, so if "
        f"training heeded that, the result computes something else. Then give --config a copy that agrees{rope}"
    ]


def _runs_rope(architecture: Architecture, saved: Iterable[Args]) -> str:
    """The run's RoPE in a config's words, unless it has more to it than Megatron's flags can say."""
    values = {**known.FORWARD, **architecture.values, **architecture.provided}
    for args in saved:
        values.update(args)
    if values["position_embedding_type"] == "rope" and not values["rope_local_base_freq"]:
        with suppress(TypeError, ValueError, OverflowError):
            return (
                f", with rope_parameters={json.dumps(rope_of(effective(values)))} in place of its RoPE keys"
            )
    return ""


def _differences(architecture: Architecture, args: Args) -> dict[str, str]:
    """What a provider must supply may show in the saved settings or not, so either value agrees."""
    flagged = {**known.OTHER_BEHAVIOUR, **architecture.values}
    by_flags, ours, theirs = effective(flagged), effective(flagged | architecture.provided), effective(args)
    length = count(args, "seq_length")
    if length and all(_sees_all(one.get("window_size"), length) for one in (ours, theirs)):
        theirs = {name: value for name, value in theirs.items() if not name.startswith("window_")}
    return {
        name: f"{name}={shown(value)} where the config gives {shown(ours[name])}"
        for name, value in theirs.items()
        if name in ours and name not in known.UNCOMPARED
        if not same(value, ours[name]) and not (name in by_flags and same(value, by_flags[name]))
    }


def _falcon_differences(model: Model, args: Args) -> dict[str, str]:
    return {
        name: f"{name}={shown(args[name])} where the config gives {shown(model.settings[key])}"
        for name, key in known.FALCON.items()
        if name in args and not same(args[name], model.settings[key])
        if model.settings[key] is not None or args[name] not in (1, [1] * 2, [1] * 5)
    }


def _sees_all(window: object, length: int) -> bool:
    """Whether attention with this window was full attention in the run."""
    match window:
        case [int(left), 0]:
            return left < 0 or left + 1 >= length
    return window is None
