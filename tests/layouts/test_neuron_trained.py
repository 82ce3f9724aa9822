"""Checkpoints of Neuron's trainers after some steps, in which copies of a tensor have drifted apart."""

import re
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest

import neuronpar as npar
from neuronpar.checkpoint.open import open_contents
from tests.support import reference
from tests.support.folders import assert_same, edit_json, flip_in_torch_file, load, load_torch, snapshot

OWN = Path(__file__).parents[1] / "reference/trained"
CASES = {
    case.name: case for case in [*(p.parent for p in OWN.glob("*/case.json")), *reference.cases("trained")]
}
DRIFTED = sorted(name for name in CASES if not name.startswith("nxd"))
QWEN, MIXTRAL = CASES["qwen3-tp2-drifted"], CASES["nxd-mixtral-ep2-xser"]
pytestmark = pytest.mark.filterwarnings("ignore::neuronpar.CheckpointWarning")


def rank_file(tp, pp=0):
    return f"dp_rank_00_tp_rank_{tp:02}_pp_rank_{pp:02}.pt"


def stored_apart(shards, name, tp=1):
    """The file in which an xser checkpoint keeps one rank's tensor."""
    path = shards / "shards/model" / rank_file(tp)
    return Path(f"{path}.tensors/tensor_{list(load_torch(path)).index(name)}.pt")


@pytest.fixture
def qwen(tmp_path):
    return Path(shutil.copytree(QWEN / "sharded", tmp_path / "shards", copy_function=shutil.copyfile))


@pytest.mark.parametrize("name", DRIFTED)
def test_converts_as_upstream_consolidates_with_one_warning(cli, name, out):
    case = CASES[name]
    err = cli.ok("consolidate", case / "sharded", out, "--no-fsync").err
    assert_same(load(out), load(case / "hf"))
    assert err.count("the lowest rank's are taken") == 1 and "does not sum their gradients" in err
    for pair in ((case / "sharded", case / "hf"), (case / "hf", case / "sharded")):
        assert npar.verify(*pair)
    assert (
        npar.inspect(case / "sharded", fingerprint=True).fingerprint
        == npar.inspect(out, fingerprint=True).fingerprint
    )
    assert_same({n: x[...] for n, x in npar.open_checkpoint(case / "sharded").items()}, load(case / "hf"))


@pytest.mark.parametrize("name", DRIFTED)
def test_strict_refuses_them_all(cli, name, out):
    shards = CASES[name] / "sharded"
    cli.refuses(shards, out, "--replicas", "strict", naming=["Without --replicas strict", rank_file(1)])
    report = npar.verify(shards, CASES[name] / "hf", replicas="strict")
    assert {difference.kind for difference in report.differences} == {"replicas"}
    with pytest.raises(npar.CheckpointError, match="copies"):
        npar.inspect(shards, fingerprint=True, replicas="strict")


def test_the_warning_has_the_tensors_and_the_largest_difference(out):
    first, second = (load_torch(QWEN / "sharded/shards/model" / rank_file(tp)) for tp in range(2))
    distances = {name: np.abs(x - second[name]).max() for name, x in first.items() if x.ndim == 1}
    (warning,) = npar.convert(QWEN / "sharded", out, fsync=False).warnings
    assert set(re.findall(r"model\.[\w.]+weight", warning)) == {name for name, d in distances.items() if d}
    worst = max(distances, key=distances.get)
    value = first[worst][np.abs(first[worst] - second[worst]).argmax()]
    assert f"largest difference is {distances[worst]:.3g}, at a value of {value:.3g}, in {worst}" in warning


def test_a_rank_loads_rank_0s_copies():
    layout, shards = npar.Neuron(tp=2), QWEN / "sharded"
    expected = npar.load_shard(QWEN / "hf", layout, npar.Rank(1), config=shards)
    state = {name: np.zeros_like(x) for name, x in expected.items()}
    with pytest.warns(npar.CheckpointWarning, match="q_norm"):
        npar.load_into(state, shards, layout, npar.Rank(1))
    assert_same(state, expected)
    with pytest.raises(npar.CheckpointError, match="copies"):
        npar.load_into(state, shards, layout, npar.Rank(1), replicas="strict")


def test_a_tensor_that_does_not_drift_shows_files_of_two_steps(cli, qwen, out):
    name = "model.layers.1.input_layernorm.weight"
    flip_in_torch_file(stored_apart(qwen, name))
    cli.refuses(qwen, out, naming=[name, "different steps", "--replicas first"])
    assert name in cli.convert(qwen, out, "--replicas", "first").err
    assert_same(load(out), load(QWEN / "hf"))


def test_without_sequence_parallelism_less_drifts(cli, qwen, out):
    edit_json(qwen / "trn_config.json", sequence_parallel_enabled=False)
    cli.refuses(qwen, out, naming=["model.norm.weight"])


def test_without_zero1_the_norms_of_a_bfloat16_model_do_not_drift(cli, tmp_path, out):
    shards = shutil.copytree(CASES["llama-tp4-kvrep-bf16"] / "sharded", tmp_path / "shards")
    edit_json(shards / "trn_config.json", pipeline_parallel_use_zero1_optimizer=False)
    cli.refuses(shards, out, naming=["input_layernorm"])


@pytest.mark.torch
def test_the_saved_arguments_show_bfloat16_under_autocast(qwen, out):
    torch = pytest.importorskip("torch")
    from argparse import Namespace

    flip_in_torch_file(stored_apart(qwen, "model.layers.1.input_layernorm.weight"))
    edit_json(qwen / "trn_config.json", pipeline_parallel_use_zero1_optimizer=True)
    torch.save(Namespace(bf16=False), qwen / "training_args.bin")
    assert not npar.verify(qwen, QWEN / "hf")
    torch.save(Namespace(bf16=True), qwen / "training_args.bin")
    assert npar.verify(qwen, QWEN / "hf")


@pytest.mark.torch
def test_drift_does_not_explain_a_nan(cli, qwen, out):
    torch = pytest.importorskip("torch")
    path = stored_apart(qwen, "model.norm.weight")
    torch.save(torch.load(path).index_fill(0, torch.tensor(3), torch.nan), path)
    cli.refuses(qwen, out, naming=["model.norm.weight"])


def test_first_takes_the_first_copy_of_a_kv_head(cli, tiny_checkpoint, out):
    shards = tiny_checkpoint(layout=npar.Neuron(tp=4, xser=False, fuse_qkv=True))
    other = tiny_checkpoint(seed=1, layout=npar.Neuron(tp=4, xser=False, fuse_qkv=True))
    shutil.copy(other / "shards/model" / rank_file(3), shards / "shards/model")
    assert "k_proj" in cli.convert(shards, out, "--replicas", "first").err
    copied = [name for name in load(out) if re.search("norm|k_proj|v_proj", name)]
    assert_same({n: load(out)[n] for n in copied}, {n: load(tiny_checkpoint())[n] for n in copied})


def test_equal_copies_bring_no_warning(tiny_checkpoint, out):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        npar.convert(tiny_checkpoint("qwen3", layout=npar.Neuron(tp=2)), out, replicas="first", fsync=False)


@pytest.mark.torch
@pytest.mark.parametrize("name", DRIFTED)
def test_the_drop_in_functions(name, out):
    torch = pytest.importorskip("torch")
    from safetensors.torch import load_file

    case = CASES[name]
    expected = load_file(next((case / "hf").glob("*.safetensors")))
    state = npar.consolidate_model_parallel_checkpoints(next((case / "sharded").rglob("*shards")))
    torch.testing.assert_close(state, expected, rtol=0, atol=0)
    npar.consolidate_model_parallel_checkpoints_to_unified_checkpoint(case / "sharded", out)
    assert_same(load(out), load(case / "hf"))


def test_experts_are_read_as_nxds_trainer_saves_them(out):
    npar.convert(MIXTRAL / "sharded", out, config=MIXTRAL / "hf", fsync=False)
    assert_same(load(out), load(MIXTRAL / "hf"))


def test_experts_are_written_as_nxds_trainer_saves_them(out):
    npar.convert(MIXTRAL / "hf", out, to=npar.Neuron(ep=2, format="nxd"), fsync=False)

    def described(folder, ep):
        """By name: the entry in .info.pt, and the bytes if this rank has them."""
        path = folder / f"model/dp_rank_00_ep_rank_{ep:02}_tp_rank_00_pp_rank_00.pt"
        info, found = load_torch(f"{path}.info.pt"), {}
        for name, listed in load_torch(path, follow=False).items():
            file = Path(f"{path}.tensors/tensor_{listed.tid}.pt")
            found[name] = info[listed.tid], load_torch(file).tobytes() if file.exists() else None
        return found

    for ep in range(2):
        assert described(out, ep) == described(MIXTRAL / "sharded", ep)
    assert len(snapshot(out / "model")) == len(snapshot(MIXTRAL / "sharded/model"))


@pytest.mark.torch
@pytest.mark.parametrize("prefix", ["model.", "module."])
def test_a_wrappers_prefix_is_taken_out_of_nxds_shards(cli, tiny_checkpoint, out, prefix):
    torch = pytest.importorskip("torch")
    run = tiny_checkpoint(layout=npar.Neuron(tp=4, pp=2, format="nxd", xser=False))
    for path in (run / "model").iterdir():
        torch.save({prefix + name: x for name, x in torch.load(path).items()}, path)
    assert f"without {prefix}" in cli.convert(run, out).err
    assert npar.verify(out, tiny_checkpoint())


@pytest.mark.torch
@pytest.mark.parametrize("tp", [2, 4])
def test_lora_of_nxd_training_is_merged_as_each_rank_computes_it(cli, tiny_checkpoint, out, tp):
    torch = pytest.importorskip("torch")
    layout = npar.Neuron(tp=tp, qkv_linear=True, format="nxd", xser=False)
    run, merged = (tiny_checkpoint(dtype="fp32", layout=layout) for _ in range(2))
    (run / "neuronpar.json").unlink(missing_ok=True)
    for path in (run / "model").iterdir():
        state, lora = torch.load(path), {"lora_config": {"lora_rank": 4, "lora_alpha": 12, "bias": "none"}}
        for name, weight in state.items():
            module, _, leaf = name.rpartition(".")
            if not module.endswith(("qkv_proj", "o_proj")):
                lora[name] = weight
                continue
            down = lora.setdefault(f"{module}.lora_A.weight", torch.randn(4, weight.shape[1]))
            up = lora[f"{module}.lora_B.{leaf}"] = torch.randn(len(weight), 4)
            lora[f"{module}.base_layer.{leaf}"], state[name] = weight, weight + 3 * up @ down
        torch.save(lora, path)
        torch.save(state, merged / "model" / path.name)
    said = cli.convert(run, out).err
    assert "among the weights are folded in" in said and ("copies of a KV head differ" in said) == (tp == 4)
    cli.convert(merged, merged / "hf", "--replicas", "first", "--source-kv-order", "tiled")
    for name, expected in load(merged / "hf").items():
        torch.testing.assert_close(load(out)[name], expected)
    if tp == 4:
        cli.refuses(run, out / "other", "--source-kv-order", "blocked", naming=["differ", "blocked"])
    with pytest.raises(npar.CheckpointError, match="before you wrap the model with PEFT"):
        open_contents(run, wrapper={"peft_type": "LORA"})
    (run / "config.json").rename(out / "kept.json")
    cli.refuses(merged / "hf", out / "other", "--merge-adapter", run, naming=["not a LoRA adapter"])
    (out / "kept.json").rename(run / "config.json")
    for path in (run / "model").iterdir():
        torch.save({name: x for name, x in torch.load(path).items() if "lora_" in name}, path)
    cli.refuses(run, out / "adapter", naming=["NxD", "merge_lora"])


def test_an_adapter_takes_the_tokenizer_that_its_trainer_saved(cli, tmp_path, out):
    run = shutil.copytree(CASES["llama-tp2-lora-drifted"] / "sharded", tmp_path / "checkpoint-3")
    (run / "tokenizer_config.json").write_text("{}")
    (run / "chat_template.jinja").write_text("{{ messages }}")
    assert "left out: trainer_state.json" in cli("consolidate", run, out).err
    assert (out / "chat_template.jinja").read_text() == "{{ messages }}"
    assert cli("consolidate", run).status == 0
    assert npar.inspect(run).left_out["adapter_default"] == "another copy of the weights"
    assert cli("consolidate", run / "adapter_default").status == 0
    assert npar.inspect(run / "adapter_default").left_out["adapter_shards"] == "another copy of the weights"
