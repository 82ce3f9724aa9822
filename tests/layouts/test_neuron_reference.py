"""Against checkpoints that optimum-neuron and neuronx-distributed wrote."""

import pytest

import neuronpar as npar
from tests.support import reference
from tests.support.folders import assert_same, load, load_torch, read_json, snapshot

CASES = reference.cases("neuron")
WRITABLE = [case for case in CASES if not case.name.startswith("legacy") and "mispaired" not in case.name]
pytestmark = pytest.mark.filterwarnings("ignore::neuronpar.CheckpointWarning")


def layout_of(case):
    facts = read_json(case / "case.json")
    flags = facts.get("converter_flags", "")
    return npar.Neuron(
        tp=facts["tp"],
        pp=facts["pp"],
        xser=facts["xser"],
        fuse_qkv=facts["fuse_qkv"],
        kv_order="blocked" if "blocked" in case.name else "tiled",
        format="nxd" if flags else "optimum",
        names="megatron" if "megatron" in flags else "hf",
        qkv_linear="--qkv_linear" in flags,
    )


def config_of(case):
    return case / "base" if (case / "base").exists() else case / "hf"


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_reads_back_bit_for_bit(case, out):
    needs_config = case.name.startswith(("legacy", "nxd"))
    order = "mispaired" if "mispaired" in case.name else None
    npar.convert(case / "sharded", out, config=case / "hf" if needs_config else None, source_kv_order=order)
    assert_same(load(out), load(case / "hf"))
    assert npar.verify(case / "sharded", case / "hf", source_kv_order=order)
    if (out / "config.json").exists():
        assert (
            read_json(out / "config.json")["model_type"] == read_json(case / "hf/config.json")["model_type"]
        )


@pytest.mark.parametrize("case", WRITABLE, ids=lambda case: case.name)
def test_writes_what_upstream_wrote(case, out):
    layout, theirs = layout_of(case), case / "sharded"
    npar.convert(case / "hf", out, to=layout, config=config_of(case), fsync=False)

    def names(folder, pattern):
        return sorted(path.relative_to(folder) for path in folder.rglob(pattern) if "optim" not in path.parts)

    ranks = names(theirs, "dp_rank_*[0-9].pt")
    assert ranks
    assert names(out, "dp_rank_*[0-9].pt") == ranks
    assert names(out, "mp_metadata*") == names(theirs, "mp_metadata*")
    for name in names(theirs, "mp_metadata*"):
        ours, expected = read_json(out / name), read_json(theirs / name)
        assert ours == expected
    for name in ranks:
        ours, expected = load_torch(out / name), load_torch(theirs / name)
        if layout.pp > 1 and layout.format == "optimum":  # upstream adds garbage under other stages' names
            stage = int(name.stem[-2:])
            owned = read_json(theirs / f"shards/mp_metadata_pp_rank_{stage}.json")["parameters"]
            real = {*owned, *["lm_head.weight"] * (stage == layout.pp - 1)}
            expected = {key: x for key, x in expected.items() if key in real}
        assert_same(ours, expected)
        if layout.format == "optimum":
            assert list(ours) == list(expected)
        if layout.xser and layout.pp == 1:
            assert load_torch(f"{out / name}.info.pt") == load_torch(f"{theirs / name}.info.pt")
    if (theirs / "trn_config.json").exists():
        assert read_json(out / "trn_config.json") == read_json(theirs / "trn_config.json")
        assert (out / "shards/done").read_text() == (out / "shards/checkpoint").read_text() == "1"


@pytest.mark.parametrize("case", [c for c in WRITABLE if "lora" not in c.name], ids=lambda case: case.name)
def test_the_layout_is_detected(case):
    found, expected = npar.inspect(case / "sharded", config=case / "hf").layout, layout_of(case)
    for option in ("tp", "pp", "xser", "kv_order", "format", "names"):
        assert getattr(found, option) == getattr(expected, option)


def test_resharding_in_one_step_equals_sharding_the_original(tmp_path):
    case = reference.ROOT / "neuron/llama-tp2-pp2-tied"
    layout = npar.Neuron(tp=4, fuse_qkv=True)
    npar.convert(case / "sharded", tmp_path / "resharded", to=layout, fsync=False)
    npar.convert(case / "hf", tmp_path / "direct", to=layout, fsync=False)
    assert snapshot(tmp_path / "resharded/shards") == snapshot(tmp_path / "direct/shards")


@pytest.mark.torch
@pytest.mark.parametrize("name", ["llama-tp2-pp2-tied", "llama-tp2-lora-attn"])
def test_upstreams_consolidate_functions(name, out):
    torch = pytest.importorskip("torch")
    from safetensors.torch import load_file

    case = reference.ROOT / "neuron" / name
    (original,) = (case / "hf").glob("*.safetensors")
    expected = load_file(original)
    state = npar.consolidate_model_parallel_checkpoints(next((case / "sharded").rglob("*shards")))
    out.mkdir()
    (out / "tokenizer.json").write_text("{}")
    for _ in range(2):  # like upstream's, it replaces its own earlier output
        npar.consolidate_model_parallel_checkpoints_to_unified_checkpoint(
            case / "sharded", str(out), "pytorch"
        )
    (saved,) = out.glob("*.bin")
    assert saved.name == ("adapter_model.bin" if "lora" in name else "pytorch_model.bin")
    assert (out / "tokenizer.json").exists()
    for result in (state, torch.load(saved, weights_only=True, mmap=True)):
        torch.testing.assert_close(result, expected, rtol=0, atol=0)
