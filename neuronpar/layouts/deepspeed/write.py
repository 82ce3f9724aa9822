"""Writing the universal form. ZeRO's own files would suit only one world size and one grouping of parameters."""

from __future__ import annotations

from collections.abc import Sequence

from neuronpar import dtypes
from neuronpar.errors import LayoutError, listing
from neuronpar.formats import pickles, torchzip
from neuronpar.layouts.deepspeed import folder
from neuronpar.layouts.disk import Output
from neuronpar.layouts.in_memory import on_renaming
from neuronpar.models import Model, Role
from neuronpar.plan import Entry, Frame

_TAG = "global_step0"  # the Trainer looks for a name that starts so
_WIDENED = (dtypes.FLOAT32, dtypes.BFLOAT16, dtypes.FLOAT16)
_LONGEST_NAME = 255  # bytes, in a file system
_HOW = (
    'to load it, add "checkpoint": {"load_universal": true} to the DeepSpeed config and call '
    "engine.load_checkpoint(FOLDER, load_module_only=True). Frozen parameters keep the values that the job starts with"
)
_STAGE_3 = "for stage 3 on DeepSpeed before 0.20.4, write it with --zero-stage 3"


def output(model: Model, entries: Sequence[Entry], stage: int) -> Output:
    floats = [entry for entry in entries if entry.dtype.castable or entry.name.endswith(".weight")]
    _require_fit(floats)
    masters = [entry._replace(dtype=dtypes.FLOAT32) for entry in floats]
    zero = f"{_TAG}/{folder.UNIVERSAL}"
    files = {f"{zero}/{entry.name}/fp32.pt": torchzip.frame({"param": entry}) for entry in masters}
    files[f"{zero}/optimizer_state.pt"] = torchzip.frame(_no_optimizer([entry.name for entry in masters]))
    states = {
        "module": {entry.name: entry for entry in entries if _may_be_buffer(entry, model)},
        "param_shapes": [{entry.name: pickles.size(entry.shape) for entry in masters}],
        "dp_world_size": 1,
        "mp_world_size": 1,
        "global_steps": 0,
        "skipped_steps": 0,
        "lr_scheduler": None,
    }
    # One file cannot have both names: DeepSpeed 0.20.4 takes either, and refuses a folder with the two.
    name = folder.RANK_MODEL_STATES.format(0) if stage == 3 else folder.MODEL_STATES
    files[f"{_TAG}/{name}"] = torchzip.frame(states)
    files[folder.LATEST_UNIVERSAL] = Frame(_TAG.encode())
    notes, warnings = on_renaming(model)
    notes = [_HOW, *([] if stage == 3 else [_STAGE_3]), *notes]
    if any(entry.dtype is not dtypes.FLOAT32 for entry in floats):
        notes.append("the weights are widened to float32, the type of DeepSpeed's masters")
    return Output(files, [folder.LATEST_UNIVERSAL], notes=notes, warnings=warnings)


def _require_fit(entries: Sequence[Entry]) -> None:
    if not entries:
        raise LayoutError("the model has no floating-point tensor for DeepSpeed to train")
    if other := [f"{entry.name} ({entry.dtype})" for entry in entries if entry.dtype not in _WIDENED]:
        raise LayoutError(
            f"DeepSpeed's masters are float32, which cannot stand for {listing(other, 3)}. Unless they are packed, "
            "cast them with --dtype fp32"
        )
    if odd := [entry.name for entry in entries if not _names_a_folder(entry.name)]:
        raise LayoutError(f"DeepSpeed names a folder after each parameter, which {listing(odd, 3)} cannot do")


def _names_a_folder(name: str) -> bool:
    plain = name.isprintable() and not any(part in name for part in ("/", "\\", "::"))
    return plain and name not in ("", ".", "..", "optimizer_state.pt") and len(name.encode()) <= _LONGEST_NAME


def _may_be_buffer(entry: Entry, model: Model) -> bool:
    """DeepSpeed takes buffers from `module`. With no table to tell them from parameters, a tensor is in both places."""
    if param := model.params.get(entry.pieces[0].name):
        return param.role is Role.ROUTER_CORRECTION
    return not entry.dtype.castable or not (entry.name.endswith(".weight") or ".experts." in entry.name)


def _no_optimizer(names: Sequence[str]) -> dict[str, object]:
    """For a load that asks for the optimizer too. With a group for each parameter, it fits any job's groups."""
    groups: list[dict[str, object]] = [{} for _ in names]
    return {
        "ds_version": "0.20.0",
        "param_groups": groups,
        "param_group_param_names": [[name] for name in names],
        "optimizer_state_dict": {"state": {0: {"step": 0}}, "param_groups": groups[:1]},
    }
