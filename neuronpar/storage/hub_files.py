"""Which files of a Hub repository to fetch: all but second copies of the weights, and a trainer's state."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping
from glob import escape

_WEIGHTS = re.compile(r"\.(safetensors|bin|pt|pth|ckpt|distcp)$")
_OTHER_RUNTIMES = re.compile(
    r"\.(h5|keras|msgpack|onnx|onnx[_.]data(_\d+)?|gguf|ggml|ot|tflite|mlmodel|nemo|pte|engine)(\.index\.json)?$"
    r"|\.(mlpackage|mlmodelc)/|(^|/)(openvino_[^/]*|(onnx|openvino|coreml|original|metal)/.*)$"
)
_TRAINER_STATE = re.compile(
    r"(^|/)((optimizer|scheduler|scaler|rng_state|random_states|training_args|distrib_optim)[^/]*\.(pt|pth|bin|pkl)"
    r"|(optim|optimizer_\d+|global_step\d+)/.*|events\.out\.tfevents[^/]*)$"
)
# A file that a loader looks for by name, a part of it or its index, and any variant of those, such as `.fp16`.
_STANDARD = re.compile(
    r"(?P<stem>model|pytorch_model|adapter_model|diffusion_pytorch_model|consolidated)"
    r"(?P<rest>([-.].*)?\.(safetensors|bin|pt|pth|ckpt)(\.index(\.\w+)?\.json)?)"
)
_PLAIN = re.compile(r"(\.safetensors)?(-\d+-of-\d+)?\.(?P<format>safetensors|bin)(\.index\.json)?")
_VARIANT = re.compile(r"\.(b?fp?\d+|float\d+|bfloat16|int\d+|non_ema|ema)[-.]")
_STEP = re.compile(r"(?:checkpoint|step|iter)[-_](\d+)|release")
_COPY = re.compile(r".*checkpoints?|b?fp?\d+|float\d+|bfloat16|int\d+")
_SHARDS = re.compile(
    r"(shards|tensor_parallel_shards|model|(adapter_[^/]*/)?adapter_shards)/.*tp_rank_|mp_rank_"
)
_MODULE = re.compile(r"\d+_\w+|\w+_tokenizer")  # a part of the model, whatever its size


def is_weights(name: str) -> bool:
    return bool(_WEIGHTS.search(name)) and not _TRAINER_STATE.search(name)


def has_own_weights(names: Collection[str]) -> bool:
    """Whether the folder is a checkpoint or a run, and not just a place where some are kept."""
    return any(
        "/" not in name or _SHARDS.match(name) or _STEP.fullmatch(name.partition("/")[0])
        for name in filter(is_weights, names)
    )


def wanted(sizes: Mapping[str, int]) -> list[str]:
    """Of the files of a model's folder, given with their sizes."""
    tops: dict[str, dict[str, int]] = {}
    for name, size in sizes.items():
        if not (_OTHER_RUNTIMES.search(name) or _TRAINER_STATE.search(name)):
            top, slash, below = name.partition("/")
            tops.setdefault(top if slash else "", {})[below or name] = size
    own = tops.pop("", {})
    names = _one_format(own)
    weight = _weight(own)
    steps = {top: int(match[1] or 1 << 62) for top in tops if (match := _STEP.fullmatch(top))}
    latest = None if weight else max(steps, key=steps.__getitem__, default=None)
    for top, inside in tops.items():
        if top == latest or not (top in steps or _is_copy(top, inside, weight)):
            names += (f"{top}/{name}" for name in _one_format(inside))
    return names


def _one_format(names: Collection[str]) -> list[str]:
    """Less the weights that a loader passes over for the plain ones, in safetensors if there are such."""
    standard = {name: match for name in names if (match := _STANDARD.fullmatch(name))}
    plain = {
        name: found["format"]
        for name, match in standard.items()
        if match["stem"] != "consolidated" and (found := _PLAIN.fullmatch(match["rest"]))
    }
    if not plain:
        return list(names)

    def is_passed_over(name: str) -> bool:
        stem = standard[name]["stem"]
        if name not in plain:
            return bool(
                stem == "consolidated" or _VARIANT.search(name) or (name.count(".") == 1 and "-" not in name)
            )
        twin = stem.removeprefix("pytorch_")
        return plain[name] == "bin" and any(
            format == "safetensors" and standard[other]["stem"] == twin for other, format in plain.items()
        )

    return [name for name in names if name not in standard or not is_passed_over(name)]


def _weight(sizes: Mapping[str, int]) -> int:
    return sum(sizes[name] for name in _one_format(sizes) if _STANDARD.fullmatch(name) and is_weights(name))


def _is_copy(folder: str, sizes: Mapping[str, int], weight: int) -> bool:
    """Whether a folder holds again the model beside it, which has `weight` bytes, perhaps in another precision."""
    if not weight or _MODULE.fullmatch(folder) or not any(map(is_weights, sizes)):
        return False
    if _COPY.fullmatch(folder) or "trainer_state.json" in sizes:
        return True
    if any(_SHARDS.match(f"{folder}/{name}") for name in sizes):
        return True
    return any(0.9 < _weight(sizes) / weight / ratio < 1.1 for ratio in (0.5, 1, 2))


def patterns(names: Collection[str], among: Collection[str]) -> list[str]:
    """Glob patterns for just `names`. The client tries each on each file, so a whole folder gets only one."""
    mixed = {folder for name in set(among).difference(names) for folder in _folders(name)}

    def pattern(name: str) -> str:
        whole = next((folder for folder in _folders(name) if folder not in mixed), None)
        return escape(whole) + "/*" if whole else escape(name)

    return sorted(set(map(pattern, names)))


def _folders(name: str) -> Iterator[str]:
    return (name[:at] for at, letter in enumerate(name) if letter == "/")
