"""LoRA's settings, and adapters of other kinds."""

import dataclasses
import time

import pytest

from neuronpar.checkpoint.lora import settings as lora_settings
from neuronpar.testing.generate import tiny_config
from tests.jobs.merging.helpers import (
    CAUSAL,
    QV,
    peft,
    torch,
)
from tests.support.folders import edit_json, save_file

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore::UserWarning")]


def test_every_setting_of_peft_is_known():
    refused = {
        "layer_replication",
        "alora_invocation_tokens",
        "use_qalora",
        "megatron_config",
        "arrow_config",
    }
    refused |= {"kasa_config", "velora_config", "monteclora_config", "use_bdlora"}
    known = lora_settings.HARMLESS | lora_settings.INITIALIZERS
    assert {field.name for field in dataclasses.fields(peft.LoraConfig)} - known == refused


@pytest.mark.parametrize("start", [False, "gaussian", "orthogonal", "mica", "nora"])
def test_plain_initializations(base, trained, merges, start):
    model = trained(CAUSAL.from_pretrained(base(tiny_config("llama"))), init_lora_weights=start, **QV)
    assert not merges(model).warnings


@pytest.mark.parametrize(
    ("change", "naming"),
    [
        ({"init_lora_weights": "astra"}, "astra"),
        ({"init_lora_weights": "OLoRA"}, "OLoRA"),
        ({"init_lora_weights": "new"}, "init_lora_weights=new"),
        ({"kasa_config": {"beta": 1}}, "kasa_config"),
        ({"use_something_new": True}, "use_something_new"),
        ({"lora_alpha": float("nan")}, "lora_alpha"),
        ({"lora_alpha": 10**400}, "lora_alpha"),
        ({"alpha_pattern": {"(.*.*)*X": 1}}, "alpha_pattern"),
        ({"alpha_pattern": {".*" * 12 + "X": 1}}, "alpha_pattern"),
        ({"alpha_pattern": {"(" * 3000 + ")" * 3000: 1}}, "alpha_pattern"),
    ],
)
def test_what_is_not_known_to_be_plain_is_refused_by_name(cli, base, trained, tmp_path, out, change, naming):
    source = base(tiny_config("llama"))
    trained(CAUSAL.from_pretrained(source), **QV)
    edit_json(tmp_path / "adapter/adapter_config.json", **change)
    started = time.process_time()
    cli.refuses(source, out, "--merge-adapter", tmp_path / "adapter", naming=[naming])
    assert time.process_time() - started < 10


@pytest.mark.parametrize(
    ("name", "naming"),
    [
        ("unet.mid_block.to_q.lora_A.weight", ["diffusers' format", "fuse_lora"]),
        ("unet.mid_block.to_q.lora.down.weight", ["diffusers' format", "fuse_lora"]),
        ("lora_unet_mid_block_to_q.lora_down.weight", ["kohya's format", "fuse_lora"]),
        ("base_model.model.q_proj.lora_A.weight", ["adapter_config.json"]),
    ],
)
def test_a_lora_in_another_format(cli, base, tmp_path, out, name, naming):
    save_file({name: torch.ones(2, 8).numpy()}, tmp_path / "lora.safetensors")
    cli.refuses(
        base(tiny_config("llama")), out, "--merge-adapter", tmp_path / "lora.safetensors", naming=naming
    )


@pytest.mark.parametrize(
    ("config", "step"),
    [
        (peft.IA3Config(), "merge_and_unload"),
        (peft.LoHaConfig(**QV), "merge_and_unload"),
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "changes no weights"),
    ],
)
def test_another_kind_of_adapter(cli, base, tmp_path, out, config, step):
    source = base(tiny_config("llama"))
    peft.get_peft_model(CAUSAL.from_pretrained(source), config).save_pretrained(tmp_path / "adapter")
    cli.refuses(source, out, "--merge-adapter", tmp_path / "adapter", naming=[step])
