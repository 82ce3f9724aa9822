"""Reference cases that have an optimizer, and their state as arrays."""

import numpy as np

import neuronpar as npar
from tests.support import reference
from tests.support.folders import load_file, read_json

MOMENTS = ("exp_avg", "exp_avg_sq")
CASES = {
    case.name: case
    for case in (*reference.cases("optimizer"), *reference.cases("fsdp-zero"))
    if (case / "optimizer.safetensors").exists()
}
SOUND = [name for name, case in CASES.items() if read_json(case / "case.json").get("complete", True)]
BUCKETS = "megatron-llama-tp2-dp2-buckets"
NEURON = "neuron-qwen3-tp2-dp2-zero1-padded"
TRAINER = "trainer-single-qwen2-tied"
ZERO = "zero2-qwen2-tied-w3"


def source(name):
    return CASES[name] / "sharded"


def config(name):
    """For the cases whose trainer saves none, and an adapter's base."""
    case = CASES[name]
    return case / "base" if (case / "base").exists() else case / "hf"


def expected(name):
    return load_file(CASES[name] / "optimizer.safetensors")


def state(path, kinds=MOMENTS, **options):
    opened = {kind: npar.open_checkpoint(path, state=kind, **options) for kind in kinds}
    return {f"{name}:{kind}": np.asarray(x) for kind, own in opened.items() for name, x in own.items()}


def kinds_of(tensors):
    return sorted({name.rpartition(":")[2] for name in tensors})


def widened(tensors):
    return {name: x.astype(np.float32) for name, x in tensors.items()}


def carried(name, dst, to="hf", **options):
    return npar.convert(source(name), dst, to, config=config(name), optimizer=True, fsync=False, **options)
