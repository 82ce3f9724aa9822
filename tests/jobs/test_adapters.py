"""LoRA adapters, against PEFT and against shards that optimum-neuron wrote."""

import shutil

import numpy as np
import pytest

import neuronpar as npar
from tests.support import reference
from tests.support.folders import assert_same, edit_json, load, read_json, save_file

CASE = reference.ROOT / "neuron/llama-tp2-lora-attn"
SHAPES = {"q_proj": (32, 32), "k_proj": (16, 32), "v_proj": (16, 32), "o_proj": (32, 32)}
SHAPES |= {"gate_proj": (48, 32), "up_proj": (48, 32), "down_proj": (32, 48)}
pytestmark = pytest.mark.filterwarnings("ignore::neuronpar.CheckpointWarning")


@pytest.fixture
def adapter(tmp_path):
    """Writes an adapter of rank 4 for the tiny Llama."""

    def write(*modules, shared_input=True):
        rng, tensors = np.random.default_rng(0), {}
        for layer in range(2):
            common = rng.random((4, 48), "f4")
            for module in modules:
                rows, columns = SHAPES[module]
                name = f"base_model.model.model.layers.{layer}.{'self_attn' if module[1] == '_' else 'mlp'}.{module}"
                tensors[name + ".lora_A.weight"] = (common if shared_input else rng.random((4, 48), "f4"))[
                    :, :columns
                ]
                tensors[name + ".lora_B.weight"] = rng.random((rows, 4), "f4")
        folder = tmp_path / "adapter"
        folder.mkdir()
        save_file(tensors, folder / "adapter_model.safetensors")
        shutil.copy(CASE / "hf/adapter_config.json", folder)
        edit_json(folder / "adapter_config.json", target_modules=modules)
        return folder

    return write


@pytest.mark.parametrize("modules", [list(SHAPES), ["o_proj"], ["q_proj", "k_proj", "v_proj"]])
@pytest.mark.parametrize("options", [["--tp", 4], ["--tp", 4, "--pp", 2, "--fuse-qkv"]])
def test_lora_shards(cli, adapter, tiny_checkpoint, tmp_path, out, modules, options):
    source = adapter(*modules)
    cli.convert(source, tmp_path / "shards", "--to", "neuron", "--config", tiny_checkpoint(), *options)
    cli.ok("consolidate", tmp_path / "shards", out)
    assert_same(load(out), load(source))
    assert read_json(out / "adapter_config.json") == read_json(source / "adapter_config.json")


def test_lora_into_a_fused_layer(cli, adapter, tiny_checkpoint, tmp_path, out):
    source = adapter("q_proj", "k_proj", "v_proj", shared_input=False)
    options = ("--to", "neuron", "--config", tiny_checkpoint())
    cli.refuses(source, out, *options, "--tp", 4, naming=["k_proj.lora_A", "Averaging", "--merge-adapter"])
    cli.convert(source, tmp_path / "unfused", *options, "--tp", 2)
    cli.ok("verify", source, tmp_path / "unfused")


def test_part_of_a_fused_layer_is_refused(cli, adapter, tiny_checkpoint, out):
    cli.refuses(
        adapter("up_proj"), out, "--to", "neuron", "--config", tiny_checkpoint(), naming=["gate_proj"]
    )


def test_sharding_asks_for_the_base_and_checks_it(cli, adapter, tiny_checkpoint, out):
    source = adapter("q_proj")
    cli.refuses(source, out, "--to", "neuron", naming=["--config"])
    cli.refuses(source, out, "--to", "neuron", "--config", tiny_checkpoint(hidden_size=64), naming=["q_proj"])


def test_consolidate_takes_every_adapter(cli, tmp_path, out):
    shards = shutil.copytree(CASE / "sharded", tmp_path / "shards")
    shutil.copytree(shards / "adapter_default", shards / "adapter_second")
    cli.ok("consolidate", shards, out)
    for folder in (out, out / "second"):
        assert_same(load(folder), load(CASE / "hf"))


def test_merging_shards_follows_the_formula(cli, out):
    cli.convert(CASE / "base", out, "--merge-adapter", CASE / "sharded", "--dtype", "fp32")
    expected, lora = {name: x.astype("f4") for name, x in load(CASE / "base").items()}, load(CASE / "hf")
    for name in [name for name in lora if "lora_A" in name]:
        target = name.removeprefix("base_model.model.").replace(".lora_A", "")
        expected[target] += 8 / 4 * lora[name.replace("lora_A", "lora_B")] @ lora[name]
    for name, x in load(out).items():
        np.testing.assert_allclose(x, expected[name], rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("change", "naming"),
    [
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"use_dora": True}, "magnitude"),
    ],
)
def test_a_merge_names_what_it_cannot_do(cli, adapter, tiny_checkpoint, out, change, naming):
    source = adapter("q_proj")
    edit_json(source / "adapter_config.json", **change)
    cli.refuses(tiny_checkpoint(), out, "--merge-adapter", source, naming=[naming])


def test_a_merge_refuses_another_models_adapter(cli, adapter, tiny_checkpoint, out):
    source = adapter("q_proj")
    cli.refuses(
        tiny_checkpoint(hidden_size=64), out, "--merge-adapter", source, naming=["q_proj", "[64, 64]"]
    )
    cli.refuses(tiny_checkpoint(num_hidden_layers=1), out, "--merge-adapter", source, naming=["layers.1."])


@pytest.mark.torch
def test_peft_loads_consolidated_shards(out):
    torch, peft, transformers = (pytest.importorskip(name) for name in ("torch", "peft", "transformers"))
    npar.convert(CASE / "sharded", out)

    def logits(adapter):
        base = transformers.AutoModelForCausalLM.from_pretrained(CASE / "base")
        return (peft.PeftModel.from_pretrained(base, adapter) if adapter else base)(
            torch.arange(9)[None]
        ).logits

    assert torch.equal(logits(out), logits(CASE / "hf"))
    assert not torch.equal(logits(out), logits(None))


@pytest.mark.torch
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"target_modules": "all-linear", "use_rslora": True}),
        (
            "llama",
            {
                "target_modules": ["q_proj", "up_proj"],
                "alpha_pattern": {"q_proj": 3},
                "rank_pattern": {"up_proj": 2},
            },
        ),
        ("llama", {"target_modules": ["o_proj", "embed_tokens"], "modules_to_save": ["lm_head", "norm"]}),
        ("qwen2", {"target_modules": ["k_proj"], "use_dora": True, "bias": "lora_only"}),
        ("phi3", {"target_modules": ["qkv_proj", "gate_up_proj"]}),
        (
            "gpt2",
            {
                "target_modules": ["c_attn", "c_proj"],
                "fan_in_fan_out": True,
                "modules_to_save": ["c_fc", "lm_head"],
            },
        ),
    ],
)
def test_merging_agrees_with_peft(tiny_checkpoint, tmp_path, out, family, options):
    torch, peft, transformers = (pytest.importorskip(name) for name in ("torch", "peft", "transformers"))
    base = tiny_checkpoint(family, dtype="fp32")
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=6, **options)).eval()
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) / 8 * parameter.requires_grad
    model.save_pretrained(tmp_path / "adapter")
    npar.convert(base, out, merge_adapter=tmp_path / "adapter", max_memory="8kB")
    ours = transformers.AutoModelForCausalLM.from_pretrained(out)
    torch.testing.assert_close(ours.state_dict(), model.merge_and_unload().state_dict())
