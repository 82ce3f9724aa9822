"""Meta's and Mistral's files, against a forward pass that is written as theirs is, with complex rotations."""

import json

import pytest

import neuronpar as npar
from tests.support.folders import read_json

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore::neuronpar.CheckpointWarning")]

from safetensors.torch import save_file  # noqa: E402

SIZES = {"dim": 32, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2, "norm_eps": 1e-5, "rope_theta": 500.0}
LLAMA = {**SIZES, "vocab_size": -1, "multiple_of": 8, "ffn_dim_multiplier": 1.3}
MISTRAL = {**SIZES, "vocab_size": 48, "hidden_dim": 24, "head_dim": 12}
MIXTRAL = {**MISTRAL, "moe": {"num_experts": 3, "num_experts_per_tok": 2}}
IDS = torch.tensor([3, 41, 7, 7, 20, 0, 33])


def weights(params):
    head, experts = params.get("head_dim", 8), params.get("moe", {}).get("num_experts")
    shapes = {"tok_embeddings": (48, 32), "norm": (32,), "output": (48, 32)}
    for layer in ("layers.0.", "layers.1."):
        rows = {"wq": 4 * head, "wk": 2 * head, "wv": 2 * head}
        shapes |= {f"{layer}attention.{name}": (count, 32) for name, count in rows.items()}
        shapes |= {
            layer + "attention.wo": (32, 4 * head),
            layer + "attention_norm": (32,),
            layer + "ffn_norm": (32,),
        }
        for mlp in [f"experts.{i}." for i in range(experts)] if experts else [""]:
            shapes |= {f"{layer}feed_forward.{mlp}w{i}": (32, 24) if i == 2 else (24, 32) for i in (1, 2, 3)}
        if experts:
            shapes[layer + "feed_forward.gate"] = (experts, 32)
    torch.manual_seed(0)
    return {f"{name}.weight": torch.randn(shape) / 4 for name, shape in shapes.items()}


def logits(state):
    def linear(x, name):
        return x @ state[name + ".weight"].T

    def norm(x, name):
        return torch.nn.functional.rms_norm(x, (32,), state[name + ".weight"], 1e-5)

    def turned(x):
        angles = torch.outer(
            torch.arange(len(IDS)), 500.0 ** -(torch.arange(0, x.shape[-1], 2) / x.shape[-1])
        )
        pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)).contiguous())
        return torch.view_as_real(pairs * torch.polar(torch.ones_like(angles), angles)).flatten(-2)

    def mlp(x, name):
        return linear(torch.nn.functional.silu(linear(x, name + "w1")) * linear(x, name + "w3"), name + "w2")

    x = state["tok_embeddings.weight"][IDS]
    for layer in ("layers.0.", "layers.1."):
        q, k, v = (
            linear(norm(x, layer + "attention_norm"), f"{layer}attention.w{n}")
            .unflatten(1, (heads, -1))
            .transpose(0, 1)
            for n, heads in zip("qkv", (4, 2, 2), strict=True)
        )
        mixed = torch.nn.functional.scaled_dot_product_attention(
            turned(q), turned(k), v, is_causal=True, enable_gqa=True
        )
        x = x + linear(mixed.transpose(0, 1).flatten(1), layer + "attention.wo")
        h, name = norm(x, layer + "ffn_norm"), layer + "feed_forward."
        if name + "gate.weight" in state:
            scores, chosen = linear(h, name + "gate").topk(2)
            shares = torch.zeros(len(IDS), 3).scatter(1, chosen, scores.softmax(1))
            x = x + sum(shares[:, [i]] * mlp(h, f"{name}experts.{i}.") for i in range(3))
        else:
            x = x + mlp(h, name)
    return linear(norm(x, "norm"), "output")


def release(folder, params, files=None, embedding_axis=0):
    folder.mkdir()
    (folder / "params.json").write_text(json.dumps(params))
    state = weights(params)
    if files is None:
        save_file(state, folder / "consolidated.safetensors")

    def part(name, x, rank):
        if ".wk." in name or ".wv." in name:
            return x.chunk(min(files, 2))[rank * min(files, 2) // files]
        axis = embedding_axis if "tok_" in name else int(".wo." in name or ".w2." in name)
        return x.chunk(files, axis)[rank] if x.ndim > 1 else x

    for rank in range(files or 0):
        own = {name: part(name, x, rank).clone() for name, x in state.items()}
        torch.save({**own, "rope.freqs": torch.ones(4)}, folder / f"consolidated.{rank:02}.pth")
    return state


@pytest.mark.parametrize(
    ("kind", "params", "files", "embedding_axis"),
    [
        ("llama", LLAMA, 1, 0),
        ("llama", LLAMA, 2, 1),
        ("llama", LLAMA, 4, 0),
        ("mistral", MISTRAL, None, 0),
        ("mixtral", MIXTRAL, None, 0),
    ],
)
def test_transformers_computes_the_same(cli, tmp_path, out, kind, params, files, embedding_axis):
    state = release(tmp_path / "release", params, files, embedding_axis)
    assert "derived from its params.json" in cli.convert(tmp_path / "release", out).err
    model = transformers.AutoModelForCausalLM.from_pretrained(out)
    assert model.config.model_type == kind
    torch.testing.assert_close(model(IDS[None]).logits[0].detach(), logits(state), rtol=0, atol=1e-5)
    said = cli.convert(
        tmp_path / "release", tmp_path / "cut", "--to", "megatron", "--tp", "2", "--config", out
    ).err
    assert "warning" not in said and npar.verify(tmp_path / "cut", out)


def test_a_missing_file_is_noticed(cli, tmp_path, out):
    release(tmp_path / "release", LLAMA, 2)
    (tmp_path / "release/consolidated.01.pth").unlink()
    cli.refuses(tmp_path / "release", out, naming=["Is a file missing?"])


def test_llama_3_1_scales_its_rope(tmp_path, out):
    release(tmp_path / "release", {**LLAMA, "use_scaled_rope": True}, 1)
    npar.convert(tmp_path / "release", out)
    assert read_json(out / "config.json")["rope_scaling"]["factor"] == 8.0


def test_unknown_params_leave_the_names_as_they_are(tmp_path):
    state = release(tmp_path / "release", {**MISTRAL, "yarn": {"factor": 16}})
    assert set(npar.open_checkpoint(tmp_path / "release")) == set(state)


def test_unknown_params_lose_no_file_unsaid(cli, tmp_path, out):
    source = tmp_path / "release"
    release(source, MISTRAL)
    cli.convert(source, tmp_path / "plain")
    (source / "params.json").write_text(json.dumps({**MISTRAL, "yarn": {"factor": 16}}))
    (source / "tekken.json").write_text("{}")
    cli.refuses(source, out, "--config", tmp_path / "plain", naming=["Mistral's own names"])
    assert "params.json (it has settings" in cli.convert(source, out).err
    assert (out / "tekken.json").exists()
