"""The reference checkpoints of FSDP trainers, torchtitan, verl and DeepSpeed."""

import pytest

import neuronpar as npar
from tests.support import reference

ROOT = reference.ROOT / "fsdp-zero"
SHARDED = [case for case in reference.cases("fsdp-zero") if "single" not in case.name]
TRAINER, TITAN = ROOT / "trainer-fsdp2-llama-w3", ROOT / "titan04-llama-w3"
VERL, LORA = ROOT / "verl-fsdp2-qwen3moe-w3", ROOT / "zero3-lora-w3"
ZERO2, ZERO3 = ROOT / "zero2-qwen2-tied-w3", ROOT / "zero3-llama-tied-frozen-w3"
ONE_OF_EACH = pytest.mark.parametrize("case", [TRAINER, TITAN, VERL, ZERO3], ids=lambda case: case.name)
WRITTEN = pytest.mark.parametrize("layout", [npar.DCP(), npar.DeepSpeed()], ids=str)
OPTIM = "global_step3/bf16_zero_pp_rank_{}_mp_rank_00_optim_states.pt"
STATES = "global_step3/zero_pp_rank_{}_mp_rank_00_model_states.pt"


def config_of(case):
    """For the trainers that save none."""
    return None if list((case / "sharded").rglob("*config.json")) else case / "hf" / "config.json"


def flags(case):
    return ("--config", config) if (config := config_of(case)) else ()
