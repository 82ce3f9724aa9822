"""Real models from the Hub. They are downloaded only where NEURONPAR_HUB_TESTS is set."""

import os

import pytest

from tests.support.folders import assert_same, load

pytestmark = [
    pytest.mark.torch,
    pytest.mark.skipif(not os.environ.get("NEURONPAR_HUB_TESTS"), reason="needs NEURONPAR_HUB_TESTS=1"),
]


def assert_same_logits(model_id, folder):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

    def logits(source):
        tokens = transformers.AutoTokenizer.from_pretrained(source)(
            "The capital of France is", return_tensors="pt"
        )
        return transformers.AutoModelForCausalLM.from_pretrained(source)(**tokens).logits

    assert torch.equal(logits(folder), logits(model_id))


def test_smollm2_through_neuron_shards(cli, tmp_path):
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    cli.convert(model, tmp_path / "shards", "--to", "neuron", "--tp", 3, "--pp", 2)
    cli.convert(tmp_path / "shards", tmp_path / "shards1", "--to", "neuron", "--tp", 1, "--pp", 3)
    cli.ok("consolidate", tmp_path / "shards1", tmp_path / "model")
    cli.ok("verify", model, tmp_path / "model")
    assert_same_logits(model, tmp_path / "model")


@pytest.mark.parametrize("model", ["openai-community/gpt2", "distilbert/distilgpt2"])
def test_gpt2_through_megatron(cli, tmp_path, model):
    hub = pytest.importorskip("huggingface_hub")
    cli.convert(model, tmp_path / "megatron", "--to", "megatron", "--tp", 2, "--pp", 2)
    cli.convert(tmp_path / "megatron", tmp_path / "model")
    original = load(hub.snapshot_download(model, allow_patterns="model.safetensors"))
    assert_same(
        load(tmp_path / "model"), {name: x for name, x in original.items() if ".attn.bias" not in name}
    )
    assert_same_logits(model, tmp_path / "model")
