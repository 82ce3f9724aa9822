"""Random configs and layouts, against a slow NumPy twin that is written from upstream's formulas."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import neuronpar as npar
from neuronpar.testing.generate import generate
from tests.support.folders import assert_same, load, load_torch, read_json

pytestmark = pytest.mark.filterwarnings("ignore::neuronpar.CheckpointWarning")


def twin(full, config, layout, rank, stage):
    tp, layers = layout.tp, config["num_hidden_layers"]
    heads, kv_heads, size = config["num_attention_heads"], config["num_key_value_heads"], config["head_dim"]
    grouped = kv_heads % tp != 0
    copies = (layout.kv_size_multiplier or tp // np.gcd(tp, kv_heads)) if grouped else 1
    served, slots = heads // (kv_heads * copies), np.split(np.arange(kv_heads * copies), tp)[rank]
    if layout.kv_order == "tiled":
        kv, first = slots % kv_heads, slots % kv_heads * (heads // kv_heads) + slots // kv_heads * served
    else:
        kv, first = slots // copies, slots * served
    rows = {"q": (first[:, None] + np.arange(served)).ravel(), "k": kv, "v": kv}
    rows = {part: (chosen[:, None] * size + np.arange(size)).ravel() for part, chosen in rows.items()}

    def cut(name, axis=0):
        return np.split(full[name], tp, axis)[rank]

    chunks = layout.pp * layout.vpp
    counts = [layers // chunks + (i >= chunks - layers % chunks) for i in range(chunks)]
    state = {"model.embed_tokens.weight": cut("model.embed_tokens.weight")} if stage == 0 else {}
    for layer in np.flatnonzero(np.repeat(np.arange(chunks) % layout.pp, counts) == stage):
        at = f"model.layers.{layer}."
        for kind in ("weight", "bias") if at + "self_attn.q_proj.bias" in full else ("weight",):
            qkv = {part: full[f"{at}self_attn.{part}_proj.{kind}"][rows[part]] for part in "qkv"}
            if layout.fuse_qkv and (grouped or heads == kv_heads):
                state[f"{at}self_attn.qkv_proj.{kind}{'_qkv' * grouped}"] = np.concatenate(list(qkv.values()))
            else:
                name = "qkv_proj.{kind}_{part}" if grouped else "{part}_proj.{kind}"
                state |= {f"{at}self_attn." + name.format(part=part, kind=kind): x for part, x in qkv.items()}
        state[at + "self_attn.o_proj.weight"] = full[at + "self_attn.o_proj.weight"][:, rows["q"]]
        state[at + "mlp.gate_up_proj.weight"] = np.vstack(
            [cut(f"{at}mlp.{p}_proj.weight") for p in ("gate", "up")]
        )
        state[at + "mlp.down_proj.weight"] = cut(at + "mlp.down_proj.weight", 1)
        state |= {
            n: x for n, x in full.items() if n.startswith(at) and n.endswith(("norm.weight", "o_proj.bias"))
        }
    if stage == layout.pp - 1:
        state["model.norm.weight"] = full["model.norm.weight"]
        state["lm_head.weight"] = cut(
            "lm_head.weight" if "lm_head.weight" in full else "model.embed_tokens.weight"
        )
    return state


@st.composite
def models(draw):
    kv_heads = draw(st.sampled_from([1, 2, 3, 4]))
    return {
        "model_type": draw(st.sampled_from(["llama", "qwen2", "qwen3"])),
        "num_key_value_heads": kv_heads,
        "num_attention_heads": kv_heads * draw(st.sampled_from([1, 2, 4, 6])),
        "head_dim": draw(st.sampled_from([1, 2, 5])),
        "hidden_size": draw(st.sampled_from([3, 8])),
        "intermediate_size": 24,
        "vocab_size": 48,
        "num_hidden_layers": draw(st.integers(1, 5)),
        "tie_word_embeddings": draw(st.booleans()),
        "attention_bias": draw(st.booleans()),
    }


@st.composite
def layouts(draw, config):
    heads, kv_heads, layers = (
        config[f"num_{key}"] for key in ("attention_heads", "key_value_heads", "hidden_layers")
    )
    tp = draw(st.sampled_from([tp for tp in (8, 6, 4, 3, 2, 1) if heads % tp == 0]))
    fitting = [
        m for m in range(1, tp + 1) if tp % m == 0 and kv_heads * m % tp == 0 and heads % (kv_heads * m) == 0
    ]
    assume(fitting)
    pp = draw(st.integers(1, min(layers, 3)))
    return npar.Neuron(
        tp=tp,
        pp=pp,
        vpp=draw(st.integers(1, layers // pp)),
        fuse_qkv=draw(st.booleans()),
        kv_size_multiplier=draw(st.sampled_from([None, *fitting])),
        kv_order=draw(st.sampled_from(["tiled", "blocked"])),
        xser=draw(st.booleans()),
    )


@settings(max_examples=30)
@given(st.data(), models(), st.sampled_from(["bf16", "fp32"]))
def test_sharding_and_resharding_match_the_twin(data, config, dtype):
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(generate(Path(scratch, "hf"), config, dtype=dtype))
        full = load(source)
        for step in ("first", "second"):
            layout = data.draw(layouts(config))
            source = Path(npar.convert(source, Path(scratch, step), to=layout, fsync=False).path)
            for stage in range(layout.pp):
                for rank in range(layout.tp):
                    file = source / f"shards/model/dp_rank_00_tp_rank_{rank:02}_pp_rank_{stage:02}.pt"
                    assert_same(load_torch(file), twin(full, config, layout, rank, stage))
        npar.convert(source, Path(scratch, "back"), fsync=False)
        assert_same(load(Path(scratch, "back")), full)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_experts_lie_as_in_nxd(family, tiny_checkpoint, tmp_path):
    source = tiny_checkpoint(family)
    npar.convert(source, tmp_path / "nxd", to=npar.Neuron(tp=2, ep=2, format="nxd", xser=False), fsync=False)
    full = load(source)
    gate, up, down = ("w1", "w3", "w2") if family == "mixtral" else ("gate_proj", "up_proj", "down_proj")

    def share(expert, part, axis):
        (x,) = (x for name, x in full.items() if "layers.0." in name and f"experts.{expert}.{part}." in name)
        return np.split(x, 2, axis)[1].T

    state = load_torch(tmp_path / "nxd/model/dp_rank_00_ep_rank_01_tp_rank_01_pp_rank_00.pt")
    at = "model.layers.0.mlp.expert_mlps.mlp_op."
    expected = {
        at + "gate_up_proj.weight": np.stack(
            [np.hstack([share(e, gate, 0), share(e, up, 0)]) for e in (2, 3)]
        ),
        at + "down_proj.weight": np.stack([share(e, down, 1) for e in (2, 3)]),
    }
    assert_same({name: x for name, x in state.items() if name.startswith(at)}, expected)
    first = load_torch(tmp_path / "nxd/model/dp_rank_00_ep_rank_00_tp_rank_01_pp_rank_00.pt")
    assert list(state) == list(first)
    assert all(np.array_equal(x, first[name]) for name, x in state.items() if "expert_mlps" not in name)
    assert npar.verify(tmp_path / "nxd", source)


def test_phi3_is_unfused_before_it_is_cut(tiny_checkpoint, out):
    source = tiny_checkpoint("phi3")
    full = load(source)
    for name in [name for name in full if "qkv_proj" in name or "gate_up_proj" in name]:
        parts, edges = (("q", "k", "v"), [32, 48]) if "qkv" in name else (("gate", "up"), [48])
        pieces = zip(parts, np.split(full.pop(name), edges), strict=True)
        full |= {name.replace("".join(parts) if "qkv" in name else "gate_up", part): x for part, x in pieces}
    layout = npar.Neuron(tp=4, xser=False)
    npar.convert(source, out, to=layout, fsync=False)
    config = read_json(source / "config.json") | {"head_dim": 8}
    state = load_torch(out / "shards/model/dp_rank_00_tp_rank_02_pp_rank_00.pt")
    assert_same(state, twin(full, config, layout, 2, 0))
