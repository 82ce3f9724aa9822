"""Every family's table against transformers' own modules."""

import pytest

import neuronpar as npar
from neuronpar import Family, Role, Row
from neuronpar.checkpoint.open import open_model
from neuronpar.models import Model, families
from neuronpar.models.families import _FAMILIES
from neuronpar.testing.generate import tiny_config
from tests.support.folders import assert_same, edit_json, load, save_file, snapshot

pytestmark = pytest.mark.filterwarnings("ignore::neuronpar.CheckpointWarning")
VARIANTS = [
    *((name, {}) for name in families()),
    ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    ("qwen3_moe", {"mlp_only_layers": [0]}),
    ("qwen2_moe", {"decoder_sparse_step": 2, "qkv_bias": False}),
    ("deepseek_v3", {"q_lora_rank": None, "n_shared_experts": 2, "attention_bias": True}),
    ("glm4_moe", {"use_qk_norm": True, "attention_bias": True}),
    ("ernie4_5_moe", {"use_bias": True, "tie_word_embeddings": False}),
    ("deepseek_v2", {"mlp_bias": True, "attention_bias": True}),
    ("gpt_bigcode", {"multi_query": False}),
    ("llama4_text", {"interleave_moe_layer_step": 2}),
]


@pytest.fixture
def transformers():
    pytest.importorskip("torch")
    return pytest.importorskip("transformers")


def randomized(module):
    import torch

    torch.manual_seed(0)
    with torch.no_grad():
        for tensor in module.state_dict().values():
            if tensor.is_floating_point():
                tensor.copy_(torch.randn_like(tensor) / 4)
    return module.eval()


def build(transformers, config):
    config = transformers.AutoConfig.for_model(**config)
    return randomized(transformers.AutoModelForCausalLM.from_config(config))


def logical(folder):
    """Reads a checkpoint's logical tensors by role, as the sharded layouts do."""
    from neuronpar.checkpoint.boxes import read_box
    from neuronpar.plan import Entry, Limits, whole

    weights = open_model(folder)

    def read(role, layer=None, expert=None, bias=False):
        param = weights.model.find(role, layer, expert, bias)
        if param is None:
            return None
        entry = Entry(
            param.name, weights.dtypes[param.name], param.shape, whole(param.name, param.shape).pieces
        )
        return read_box(weights, entry, (0,) * len(param.shape), param.shape, "torch", Limits())

    return read


@pytest.mark.torch
@pytest.mark.parametrize(("family", "changes"), VARIANTS)
def test_transformers_loads_what_it_saved_once_converted(transformers, tmp_path, family, changes):
    import torch

    original = build(transformers, tiny_config(family, **changes))
    original.save_pretrained(tmp_path / "saved")
    source = tmp_path / "saved"
    if npar.Neuron.sizes(Model.from_config(source)):
        source = npar.convert(source, tmp_path / "shards", to=npar.Neuron(tp=4), fsync=False).path
    npar.convert(source, tmp_path / "out", to=npar.HuggingFace(max_file_size="40kB"), fsync=False)
    loaded, info = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "out", output_loading_info=True
    )
    assert not any(info.values())
    tokens = torch.arange(12)[None]
    assert torch.equal(loaded(tokens).logits, original(tokens).logits)


@pytest.mark.torch
@pytest.mark.parametrize("family", families())
def test_a_config_that_states_nothing_has_the_tensors_of_its_class(transformers, family):
    from tests.support.any_model import UNSET

    needed = UNSET.get(family, {})
    theirs = transformers.AutoConfig.for_model(family, **needed).to_dict()
    assert Model({"model_type": family, **needed}).params == Model(theirs).params


@pytest.mark.torch
@pytest.mark.parametrize("family", [name for name, family in families().items() if family.fused_experts])
def test_fused_experts_are_what_transformers_5_holds_in_memory(transformers, tmp_path, family):
    if transformers.__version__.startswith("4."):
        pytest.skip("transformers 4 holds experts one by one")
    original = build(transformers, tiny_config(family, tie_word_embeddings=False))
    original.save_pretrained(tmp_path / "saved")
    npar.convert(tmp_path / "saved", tmp_path / "fused", to=npar.HuggingFace(experts="fused"), fsync=False)
    ours = {name.replace("backbone.", "model."): x for name, x in load(tmp_path / "fused").items()}
    assert_same(ours, {name: x.numpy() for name, x in original.state_dict().items()})


@pytest.mark.torch
@pytest.mark.parametrize("family", ["phi3", "gpt2"])
def test_already_fused_in_another_order(transformers, tmp_path, family):
    """One layer's attention and MLP, computed from the logical tensors, equal the module's own."""
    import torch
    from torch.nn import functional

    changes = {"partial_rotary_factor": 0.25, "rope_theta": 1e30} if family == "phi3" else {}
    model = build(transformers, tiny_config(family, **changes))
    model.save_pretrained(tmp_path)
    read, x = logical(tmp_path), torch.randn(1, 5, 32)

    def linear(role, value):
        return functional.linear(value, read(role, 0), read(role, 0, bias=True))

    q, k, v = (linear(role, x).unflatten(2, (-1, 8)).transpose(1, 2) for role in (Role.Q, Role.K, Role.V))
    attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    attention = linear(Role.OUT, attended.transpose(1, 2).flatten(2))
    if family == "phi3":
        layer, no_rotation = model.model.layers[0], (torch.ones(1, 5, 2), torch.zeros(1, 5, 2))
        theirs = layer.self_attn(x, position_embeddings=no_rotation, attention_mask=None)[0]
        inner = functional.silu(linear(Role.GATE, x)) * linear(Role.UP, x)
    else:
        layer = model.transformer.h[0]
        theirs, inner = layer.attn(x)[0], functional.gelu(linear(Role.UP, x), approximate="tanh")
    torch.testing.assert_close(attention, theirs)
    torch.testing.assert_close(linear(Role.DOWN, inner), layer.mlp(x))


@pytest.mark.torch
@pytest.mark.parametrize("family", ["qwen3_moe", "llama4_text", "gpt_oss"])
def test_fused_experts_on_other_axes(transformers, tmp_path, family):
    """Gate and up together are as wide as the hidden size here, so shapes cannot tell the axes apart."""
    import torch
    from torch.nn import functional

    widths = {"moe_intermediate_size" if family == "qwen3_moe" else "intermediate_size": 16}
    model = build(transformers, tiny_config(family, num_experts_per_tok=1, **widths))
    save_file({name: x.numpy() for name, x in model.state_dict().items()}, tmp_path / "model.safetensors")
    model.config.save_pretrained(tmp_path)
    read, x = logical(tmp_path), torch.randn(32)

    def linear(role, value, expert=None):
        return functional.linear(value, read(role, 0, expert), read(role, 0, expert, bias=True))

    scores = linear(Role.ROUTER, x)
    expert, layer = int(scores.argmax()), model.model.layers[0]
    if family == "gpt_oss":
        gate, up = (
            linear(Role.EXPERT_GATE, x, expert).clamp(max=7),
            linear(Role.EXPERT_UP, x, expert).clamp(-7, 7),
        )
        ours = linear(Role.EXPERT_DOWN, (up + 1) * gate * torch.sigmoid(1.702 * gate), expert)
        theirs = layer.mlp(x[None, None])[0]
    else:

        def swiglu(kind, value, expert=None):
            gate, up, down = (Role[f"{kind}_{part}"] for part in ("GATE", "UP", "DOWN"))
            return linear(
                down, functional.silu(linear(gate, value, expert)) * linear(up, value, expert), expert
            )

        if family == "llama4_text":
            ours = swiglu("EXPERT", x * scores.max().sigmoid(), expert) + swiglu("SHARED", x)
            theirs = layer.feed_forward(x[None, None])[0]
        else:
            ours, theirs = swiglu("EXPERT", x, expert) * scores.softmax(0).max(), layer.mlp(x[None, None])[0]
    torch.testing.assert_close(ours, theirs.flatten())


@pytest.mark.torch
def test_a_multimodal_model_keeps_its_tower_through_shards(transformers, tmp_path):
    import torch

    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=tiny_config("gemma3_text"),
        vision_config={**vision, "image_size": 8, "patch_size": 4},
        mm_tokens_per_image=4,
        image_token_index=95,
    )
    original = randomized(transformers.Gemma3ForConditionalGeneration(config))
    original.save_pretrained(tmp_path / "saved")
    npar.convert(tmp_path / "saved", tmp_path / "shards", to=npar.Neuron(tp=2, pp=2), fsync=False)
    npar.convert(tmp_path / "shards", tmp_path / "out", fsync=False)
    assert_same(load(tmp_path / "out"), load(tmp_path / "saved"))
    loaded = transformers.Gemma3ForConditionalGeneration.from_pretrained(tmp_path / "out")
    inputs = {"input_ids": torch.tensor([[1, 95, 95, 95, 95, 7]]), "pixel_values": torch.randn(1, 3, 8, 8)}
    assert torch.equal(loaded(**inputs).logits, original(**inputs).logits)


def test_gpt2_as_the_hub_has_it(tiny_checkpoint, out):
    model = tiny_checkpoint("gpt2")
    bare = {name.removeprefix("transformer."): x for name, x in load(model).items()}
    save_file(bare | {"h.0.attn.bias": bare["wpe.weight"]}, model / "model.safetensors")
    assert list(npar.convert(model, out).left_out) == ["h.0.attn.bias"]
    assert_same(load(out), bare)
    assert npar.verify(model, tiny_checkpoint("gpt2"))


def test_a_registered_family_converts_like_any_other(tiny_checkpoint, out, monkeypatch):
    monkeypatch.setitem(_FAMILIES, "mine", None)  # so that it is removed afterwards
    model = tiny_checkpoint()
    edit_json(model / "config.json", model_type="mine")
    save_file(
        {name.replace("mlp.", "ffn."): x for name, x in load(model).items()}, model / "model.safetensors"
    )
    rows = [row._replace(name=row.name.replace("mlp.", "ffn.")) for row in families()["llama"].rows]
    npar.register_family(Family("mine", "MineForCausalLM", rows))
    npar.convert(model, out, to=npar.Neuron(tp=2))
    assert snapshot(out / "shards") == snapshot(tiny_checkpoint(layout=npar.Neuron(tp=2)) / "shards")
    assert npar.verify(out, model)


@pytest.mark.parametrize(
    ("row", "complaint"),
    [
        (Row("model.norm2.weight", Role.Q_NORM), "belongs to a layer"),
        (Row("model.layers.{layer}.again.weight", Role.Q), "more than one row"),
        (Row("model.layers.{layer}.{expert}.weight", Role.SINKS), "only an expert's role"),
        (Row("model.layers.{layer}.x.weight", (Role.SINKS, Role.ROUTER)), "same place"),
    ],
)
def test_a_table_is_checked_when_it_is_made(row, complaint):
    with pytest.raises(ValueError, match=complaint):
        Family("mine", "MineForCausalLM", (*families()["llama"].rows, row))


def test_a_table_with_half_a_block_or_a_misspelt_role_is_refused():
    rows = [row for row in families()["llama"].rows if row.role is not npar.Role.DOWN]
    with pytest.raises(ValueError, match="lacks a row for DOWN"):
        npar.Family("mine", "MineForCausalLM", rows)
    with pytest.raises(TypeError, match="a member of Role"):
        npar.Family("mine", "MineForCausalLM", [*rows, npar.Row("{layer}.down.weight", "down")])
