"""The environment variables that the Neuron compiler and runtime read. Every setter can be repeated."""

import os
import re

from neuronpar.compat.sources import locations

MODEL_TYPE = "OPTIMUM_NEURON_COMMON_FLAGS_MODEL_TYPE"
USE_AMP = "ACCELERATE_USE_AMP"
# How the arguments tell a later accelerator state to leave stochastic rounding off.
NO_STOCHASTIC_ROUNDING = "NEURONPAR_NO_STOCHASTIC_ROUNDING"
_STOCHASTIC_ROUNDING = "NEURON_RT_STOCHASTIC_ROUNDING_EN"
_FLAGS = "NEURON_CC_FLAGS"
_ARENAS = "MALLOC_ARENA_MAX"
USE_IPEX = "ACCELERATE_USE_IPEX"
USE_SAGEMAKER = "ACCELERATE_USE_SAGEMAKER"
SAGEMAKER_TYPE = "ACCELERATE_SAGEMAKER_DISTRIBUTED_TYPE"

# All that this package, and transformers on its behalf, may set. PATH is apart: it only gains a folder.
VARIABLES = (
    MODEL_TYPE, USE_AMP, NO_STOCHASTIC_ROUNDING, _STOCHASTIC_ROUNDING, _FLAGS, _ARENAS,
    USE_IPEX, USE_SAGEMAKER, SAGEMAKER_TYPE, "ACCELERATE_MIXED_PRECISION",
)  # fmt: skip


def _set_flag(spellings: str, flag: str, *, last: bool = False) -> None:
    """Puts `flag` where the first match of the regex `spellings` was, or else last, and drops the matches."""
    before, *after = re.split(rf"(?<!\S)(?:{spellings})(?!\S)", os.environ.get(_FLAGS, ""))
    parts = [before, *after, flag] if last else [before, flag, *after]
    os.environ[_FLAGS] = " ".join(part.strip() for part in parts if part.strip())


def set_optimization_level(level: int) -> None:
    _set_flag(r"(?:-O|--?optlevel)[=\s]*\d", f"-O{level}")


def set_compiler_flags(*, amp: bool) -> None:
    """The compiler ignores flags that are set after the process group has started."""
    if model_type := os.environ.get(MODEL_TYPE):
        _set_flag(r"--model-type[=\s]+\S+", f"--model-type={model_type}")
    if amp:
        _set_flag(r"--auto-cast[=\s]+\S+", "--auto-cast=none", last=True)


def set_process_variables() -> None:
    os.environ[_ARENAS] = "64"  # without a limit, glibc's arenas exhaust the host while a checkpoint is saved
    for folder in map(str, locations("optimum.neuron.cache")):  # where upstream expects its neuron_cc_wrapper
        os.environ["PATH"] = os.pathsep.join([folder, *(e for e in os.get_exec_path() if e != folder)])


def set_stochastic_rounding() -> None:
    os.environ[_STOCHASTIC_ROUNDING] = "0" if os.environ.get(NO_STOCHASTIC_ROUNDING) == "true" else "1"
