"""The names of the weight files that transformers, diffusers and PEFT look for."""

from __future__ import annotations

import re
from collections.abc import Sequence

from neuronpar import storage
from neuronpar.errors import if_usable
from neuronpar.formats import jsonfile
from neuronpar.layouts.disk import Place
from neuronpar.models.config import CONFIG, WEIGHTS_KEY
from neuronpar.models.model import Library

INDEX = ".index.json"
ENDINGS = {"safetensors": ".safetensors", "pytorch": ".bin"}
DIFFUSERS = "diffusion_pytorch_model"
OPTIMIZERS = ("optimizer.pt", "optimizer.bin")  # the second from FSDP, with names
_USUAL = re.compile(
    rf"(model|pytorch_model|{DIFFUSERS})(-\d+-of-\d+)?\.(safetensors|bin)|"
    rf"(model|pytorch_model|{DIFFUSERS})\.(safetensors|bin){re.escape(INDEX)}"
)
_TENSOR_FILES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")
_TRAINER_STATE = ("optimizer", "scheduler", "scaler", "rng_state", "training_args", "random_states")


def single(library: Library, format: str) -> str:
    """The name of a model's one file. Its parts and its index are named after it."""
    transformers = "model" if format == "safetensors" else "pytorch_model"
    return {"diffusers": DIFFUSERS, "peft": "adapter_model"}.get(library, transformers) + ENDINGS[format]


def named_by_config(folder: str) -> str | None:
    """The weight file that the folder's config tells transformers to take before any other."""
    with if_usable():  # a config that is needed is read, and reported, elsewhere
        name = jsonfile.read(storage.join(folder, CONFIG)).get(WEIGHTS_KEY)
        return name if isinstance(name, str) else None
    return None


def optimizer_in(folder: str) -> str | None:
    return next(filter(storage.is_file, (storage.join(folder, name) for name in OPTIMIZERS)), None)


def choose(names: Sequence[str]) -> list[str]:
    """Which of a folder's files to start from, in the order of preference that the libraries have."""
    owners: tuple[Library, ...] = ("transformers", "diffusers")
    singles = [single(owner, format) for owner in owners for format in ENDINGS]
    for name in singles:
        for start in (name, name + INDEX):
            if start in names:
                return [start]
    if parts := [name for name in names if _USUAL.fullmatch(name)]:
        return [name for name in parts if name.endswith(".safetensors")] or parts
    for ending in ENDINGS.values():
        for stem in ("model", "pytorch_model-", DIFFUSERS):
            if parts := sorted(name for name in names if name.startswith(stem) and name.endswith(ending)):
                return parts
    return []


def with_index(names: Sequence[str]) -> list[str]:
    """What is chosen, and the index of a variant such as fp16, whose parts are read without it."""
    chosen = choose(names)
    indexes = (re.fullmatch(r".+\.index(\.[^.]+)\.json", name) for name in names)
    return chosen + [one[0] for one in indexes if one and any(one[1] in name for name in chosen)]


def parts(root: str, adapter: bool) -> list[str]:
    """The files that have the libraries' names, and those that their indexes and the config name."""
    names = storage.listdir(root)
    if adapter:
        return [name for name in names if name in (single("peft", format) for format in ENDINGS)]
    named = named_by_config(root)
    found = [name for name in names if _USUAL.fullmatch(name) or name == named]
    for index in [name for name in found if name.endswith(INDEX)]:
        with if_usable(AttributeError, TypeError):  # a damaged index names nothing
            found += {*jsonfile.read(storage.join(root, index)).get("weight_map", {}).values()}.intersection(
                names
            )
    return found


def locate(path: str) -> list[Place]:
    adapters = [single("peft", format) for format in ENDINGS]
    if not storage.is_dir(path):
        folder, name = storage.parent(path), storage.basename(path)
        if name in adapters:
            return [Place(folder, path, adapter="default")]
        if "-of-" in name and name.endswith(_TENSOR_FILES):  # one part of a set stands for the set
            index = name.rsplit("-", 3)[0] + name[name.rindex(".") :] + INDEX
            names = storage.listdir(folder)
            path = (
                storage.join(folder, index) if index in names else folder if name in choose(names) else path
            )
        return [Place(folder, path, bare=True, lone=True)]
    names = storage.listdir(path)
    if CONFIG in names and (named := named_by_config(path)):
        places = [Place(path, storage.inside(path, named))]
    else:
        # A name such as model_ema.safetensors serves only where there is nothing else.
        places = [Place(path, path, bare=not _USUAL.fullmatch(start)) for start in choose(names)[:1]]
    places += [
        Place(path, storage.join(path, name), adapter="default") for name in adapters if name in names
    ][:1]
    files = [name for name in names if name.endswith(INDEX)] or [
        name for name in names if name.endswith(_TENSOR_FILES) and not name.startswith((".", *_TRAINER_STATE))
    ]
    if not places and len(files) == 1 and storage.is_file(only := storage.join(path, files[0])):
        return [Place(path, only, bare=True)]
    return places
