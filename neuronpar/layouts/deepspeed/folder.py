"""The folders and file names of a DeepSpeed checkpoint."""

from __future__ import annotations

import re
from collections.abc import Sequence

from neuronpar import storage
from neuronpar.errors import CheckpointError, if_usable, listing
from neuronpar.layouts.disk import Place
from neuronpar.layouts.in_memory import place_in
from neuronpar.models.config import ADAPTER_CONFIG, CONFIG

LATEST, LATEST_UNIVERSAL = "latest", "latest_universal"  # each holds a tag, which names a folder beside it
TAG = "global_step"  # how a tag starts by default, and must for the Trainer
CLIENT = "client_state"  # what a script gives to save_checkpoint, which puts it among its own entries
SCRIPTS = ("zero_to_fp32.py", "zero_to_torch.py")
UNIVERSAL = "zero"
MODEL_STATES = "mp_rank_00_model_states.pt"
RANK_MODEL_STATES = "zero_pp_rank_{}_" + MODEL_STATES  # at stage 3
OPTIM_STATES = re.compile(r"(bf16_)?zero_pp_rank_(\d{1,6})_mp_rank_00_optim_states\.pt", re.ASCII)

_SHARD = re.compile(r"(bf16_)?zero_pp_rank_\d+_mp_rank_.*_states\.pt|layer_.*model_states\.pt")
_UNIVERSAL_FILE = re.compile(
    r"zero/(optimizer_state|[^/]+/(fp32|exp_avg|exp_avg_sq|step))\.pt|(zero_pp_rank_\d+_)?mp_rank_\d+_model_states\.pt"
)
_NOT_COVERED = {
    r".*(expert_|expp_rank_).*\.pt": "expert parallelism (DeepSpeed's MoE or AutoEP)",
    r"layer_.*model_states\.pt": "pipeline parallelism",
    r".*mp_rank_(?!00_)\d+_.*states\.pt": "tensor or pipeline parallelism",
    r"offloaded_tensors": "offloading to NVMe",
}
_MASTERS = (
    "they are the float32 masters, which `neuronpar consolidate` reads, as does any command given that path"
)


def locate(path: str) -> list[Place]:
    """Recognizes a tag's folder, or the one around it. A lone file of model states is an ordinary torch file."""
    if not storage.is_dir(path):
        return []
    names = storage.listdir(path)
    if _is_tag(path, names):
        return [place_in(_root(path, names), path, _MASTERS)]
    tags = dict.fromkeys(
        filter(None, (tag(path, name) for name in (LATEST, LATEST_UNIVERSAL) if name in names))
    )
    folders = [storage.join(path, name) for name in tags]
    return [
        place_in(path, folder, _MASTERS) for folder in folders if _is_tag(folder, storage.listdir(folder))
    ]


def _is_tag(folder: str, names: Sequence[str]) -> bool:
    universal = UNIVERSAL in names and (
        any(name.endswith(MODEL_STATES) for name in names)
        or storage.is_file(storage.join(folder, UNIVERSAL, "optimizer_state.pt"))
    )
    return universal or any(map(_SHARD.fullmatch, names)) or "mp_rank_01_model_states.pt" in names


def _root(folder: str, names: Sequence[str]) -> str:
    """The folder around a tag's has the model's other files, unless the tag's was moved out of it."""
    signs = [LATEST, LATEST_UNIVERSAL]
    signs += [CONFIG, ADAPTER_CONFIG] if storage.basename(folder).startswith(TAG) else []
    around = storage.parent(folder)
    return around if CONFIG not in names and {*signs} & {*storage.listdir(around)} else folder


def tag(root: str, pointer: str) -> str | None:
    """The name of the folder that a pointer selects, if that is there. Runs often delete it to save space."""
    if not storage.is_file(storage.join(root, pointer)):  # many runs link that name to a folder
        return None
    with if_usable():
        text = storage.read_bytes(storage.join(root, pointer), 4096).decode("utf-8-sig", "replace").strip()
        if storage.is_dir(storage.inside(root, text)):
            return text.removeprefix("./")
    return None


def parts(root: str) -> list[str]:
    """A universal checkpoint's files, and the pointer to a run's partitions. Those stay, as only a run makes them."""
    present = storage.listdir(root)
    found = [name for name in (LATEST, LATEST_UNIVERSAL) if name in present and tag(root, name)]
    name = tag(root, LATEST_UNIVERSAL) if LATEST_UNIVERSAL in found else None
    if name and storage.is_dir(storage.join(root, name, UNIVERSAL)):
        files = storage.walk(storage.join(root, name))
        found += [f"{name}/{file}" for file in files if _UNIVERSAL_FILE.fullmatch(file)]
    return found


def not_covered(where: str, feature: str, sign: str) -> CheckpointError:
    return CheckpointError(
        f"{where} was saved with {feature}, as {sign} shows, which is not supported. Have the run save a gathered "
        "model, as save_16bit_model and the Trainer's save_model do, and convert that"
    )


def require_covered(folder: str, names: Sequence[str]) -> None:
    for pattern, feature in _NOT_COVERED.items():
        if found := [name for name in names if re.fullmatch(pattern, name)]:
            raise not_covered(folder, feature, found[0])


def require_ranks(folder: str, names: Sequence[str], pattern: str, size: int) -> list[str]:
    """The path of each rank's file."""
    present, wanted = set(names), [pattern.format(rank) for rank in range(size)]
    if missing := [name for name in wanted if name not in present]:
        raise CheckpointError(
            f"{folder} lacks {listing(missing)}. Each of the {size} ranks writes files of its own; if they were on "
            "several machines, copy all into one folder"
        )
    return [storage.join(folder, name) for name in wanted]
