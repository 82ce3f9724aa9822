"""Checkpoints that torch's FSDP and the Trainer save here and now, and loading ours back on other ranks."""

import json

import pytest

import neuronpar as npar
from tests.support.folders import assert_same, flip_in_torch_file, load, read_json

torch = pytest.importorskip("torch", minversion="2.6")
transformers = pytest.importorskip("transformers", minversion="5")
peft = pytest.importorskip("peft")
pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("error::neuronpar.CheckpointWarning")]

import torch.distributed as dist  # noqa: E402
import torch.distributed.checkpoint as dcp  # noqa: E402
from torch.distributed.checkpoint.state_dict import get_model_state_dict, get_state_dict  # noqa: E402
from torch.distributed.device_mesh import init_device_mesh  # noqa: E402
from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType  # noqa: E402
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module  # noqa: E402

from tests.support import sharded_runs as runs  # noqa: E402

CONFIGS = {
    "tied": runs.random_config("qwen2", 1, tie_word_embeddings=True),
    "experts": runs.random_config("mixtral", 2, num_local_experts=2),
    "hsdp": runs.random_config("qwen3_moe", 3),
    "tp": runs.random_config("llama", 4, intermediate_size=27),
    "wrapped": runs.random_config("llama", 5),
    "no table": transformers.GPTNeoXConfig(
        vocab_size=37, hidden_size=12, num_hidden_layers=1, num_attention_heads=2, intermediate_size=9
    ),
}


def save_rank_file(state, config, folder):
    """As verl does."""
    folder.mkdir(parents=True, exist_ok=True)
    torch.save(state, folder / f"model_world_size_{dist.get_world_size()}_rank_{dist.get_rank()}.pt")
    if dist.get_rank() == 0:
        config.save_pretrained(folder / "huggingface")


def _save_all(root):
    for case, config in CONFIGS.items():
        model, mesh = runs.build(config), init_device_mesh("cpu", (4,))
        runs.save_whole(model.state_dict(), runs.build(config), root / case / "hf")
        if case == "hsdp":
            mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("ddp", "fsdp"))
        if case == "tp":
            both = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
            plan = {
                "gate_proj": ColwiseParallel(),
                "up_proj": ColwiseParallel(),
                "down_proj": RowwiseParallel(),
            }
            for layer in model.model.layers:
                parallelize_module(layer.mlp, both["tp"], plan)
            mesh = both["dp"]
        if case == "wrapped":
            runs.checkpoint_activations(model)
        runs.shard(model, mesh)
        state = (torch.compile(model, backend="eager") if case == "wrapped" else model).state_dict()
        save_rank_file(state, config, root / case / "ranks")
        if case == "tied":  # as torch's tutorial nests it
            weights, moments = get_state_dict(model, torch.optim.AdamW(model.parameters()))
            state = {"app": {"model": weights, "optim": moments, "step": 3}}
        dcp.save(
            state if case in ("tied", "wrapped") else {"model": state}, checkpoint_id=root / case / "dcp"
        )

    config = CONFIGS["wrapped"]
    for case, mesh in (("fsdp1", init_device_mesh("cpu", (4,))), ("sharded tensors", None)):
        model = FullyShardedDataParallel(runs.build(config), device_id=torch.device("cpu"), device_mesh=mesh)
        with FullyShardedDataParallel.state_dict_type(model, StateDictType.SHARDED_STATE_DICT):
            state = model.state_dict()
        save_rank_file(state, config, root / case / "ranks")
        dcp.save({"model": state}, checkpoint_id=root / case / "dcp")
        runs.save_whole(runs.build(config).state_dict(), runs.build(config), root / case / "hf")

    model = runs.with_lora(runs.build(config))
    runs.save_whole(model.state_dict(), runs.with_lora(runs.build(config)), root / "lora" / "hf")
    runs.shard(model, init_device_mesh("cpu", (4,)))
    save_rank_file(model.state_dict(), config, root / "lora" / "ranks")
    adapter = peft.get_peft_model_state_dict(model)  # as accelerate saves it
    dcp.save({"model": adapter}, checkpoint_id=root / "lora" / "dcp" / "pytorch_model_fsdp_0")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("fsdp")
    runs.on_ranks(_save_all, 4, root)
    return root


@pytest.mark.parametrize("form", ["dcp", "ranks"])
@pytest.mark.parametrize(
    "case", [*(name for name in CONFIGS if name != "no table"), "fsdp1", "sharded tensors"]
)
def test_shards_give_what_transformers_saves(saved, out, case, form):
    expected = saved / case / "hf"
    npar.convert(saved / case / form, out, config=expected if form == "dcp" else None)
    assert_same(load(out), load(expected))


@pytest.mark.parametrize("form", ["dcp", "ranks"])
def test_a_model_with_no_table_loads_in_transformers(saved, out, form):
    npar.convert(saved / "no table" / form, out, config=saved / "no table" / "hf")
    runs.assert_holds(runs.build(CONFIGS["no table"]).state_dict(), out)


def test_replicas_that_differ_are_refused(cli, saved, tmp_path, out):
    (folder := tmp_path / "actor").mkdir()
    for file in (saved / "hsdp" / "ranks").glob("*.pt"):
        (folder / file.name).write_bytes(file.read_bytes())
    flip_in_torch_file(folder / "model_world_size_4_rank_2.pt")
    config = ("--config", saved / "hsdp" / "hf")
    cli.refuses(folder, out, *config, naming=["embed_tokens", "rank_0.pt", "rank_2.pt", "--replicas first"])
    cli.convert(folder, out, *config, "--replicas", "first")
    assert_same(load(out), load(saved / "hsdp" / "hf"))


def test_an_adapter_by_itself_needs_its_config(cli, saved, out):
    folder, expected = saved / "lora" / "dcp", saved / "lora" / "hf"
    cli.refuses(folder, out, naming=["adapter_config.json"])
    (folder / "adapter_config.json").write_bytes((expected / "adapter_config.json").read_bytes())
    cli.convert(folder, out)
    assert_same(load(out), load(expected))
    assert read_json(out / "adapter_config.json")["lora_alpha"] == 5


def test_verls_lora_is_folded_into_its_base(cli, saved, out):
    folder = saved / "lora" / "ranks"
    cli.refuses(folder, out, naming=["lora_alpha"])
    (folder / "lora_train_meta.json").write_text(
        json.dumps({"r": 3, "lora_alpha": 5, "task_type": "CAUSAL_LM"})
    )
    assert "warning" not in cli.convert(folder, out).err
    merged = runs.with_lora(runs.build(CONFIGS["wrapped"])).merge_and_unload().state_dict()
    torch.testing.assert_close({name: torch.from_numpy(x) for name, x in load(out).items()}, dict(merged))


def _load_all(saved, written):
    for case in ("tied", "experts", "hsdp"):
        expected = saved / case / "hf"
        model = runs.shard(runs.build(CONFIGS[case], seed=1), init_device_mesh("cpu", (3,)))
        dcp.load({"model": get_model_state_dict(model)}, checkpoint_id=written / case)
        runs.assert_holds(runs.gathered(model), expected)
        for form in ("dcp", "ranks"):
            model = runs.shard(runs.build(CONFIGS[case], seed=1), init_device_mesh("cpu", (3,)))
            npar.load_into(model, saved / case / form)
            runs.assert_holds(runs.gathered(model), expected)
        npar.save_shard(model, written / "live" / case, to=npar.DCP())


def test_other_ranks_load_ours_and_theirs(saved, tmp_path, monkeypatch):
    monkeypatch.setattr("neuronpar.layouts.dcp.chunks._CHUNK_BYTES", 700)
    monkeypatch.setattr("neuronpar.layouts.dcp.chunks._FILE_BYTES", 9000)
    for case in ("tied", "experts", "hsdp"):
        npar.convert(saved / case / "hf", tmp_path / case, npar.DCP())
    runs.on_ranks(_load_all, 3, saved, tmp_path)
    for case in ("tied", "experts", "hsdp"):
        assert npar.verify(tmp_path / "live" / case, saved / case / "hf")


def _train(config, root):
    trainer = runs.trainer(runs.build(config), root / "run", steps=2)
    trainer.train()
    runs.save_whole(runs.gathered(trainer.model), runs.build(config), root / "hf")


def _resume(config, root):
    class Check(transformers.TrainerCallback):
        def on_train_begin(self, *_, model, **__):
            runs.assert_holds(runs.gathered(model), root / "hf")

    trainer = runs.trainer(runs.build(config, seed=1), root / "second run", steps=1)
    trainer.add_callback(Check())
    return trainer.train(resume_from_checkpoint=str(root / "ours")).global_step


def test_the_trainer_saves_what_we_read_and_resumes_from_what_we_write(cli, tmp_path, out):
    config = runs.random_config("qwen3_moe", 6)
    runs.on_ranks(_train, 3, config, tmp_path)
    assert (tmp_path / "run/checkpoint-2/pytorch_model_fsdp_0/__2_0.distcp").exists()
    assert "warning" not in cli.ok("consolidate", tmp_path / "run", out, "--config", tmp_path / "hf").err
    assert_same(load(out), load(tmp_path / "hf"))
    cli.convert(out, tmp_path / "ours", "--to", "dcp")
    assert runs.on_ranks(_resume, 2, config, tmp_path) == [1, 1]


def test_accelerates_merger_takes_ours(saved, tmp_path, out):
    from accelerate.utils import merge_fsdp_weights

    npar.convert(saved / "tp" / "hf", tmp_path / "ours", npar.DCP())
    merge_fsdp_weights(str(tmp_path / "ours" / "pytorch_model_fsdp_0"), str(out))
    assert_same(load(out), load(saved / "tp" / "hf"))


@pytest.mark.parametrize(
    ("nest", "naming"),
    [
        (
            lambda state: {"actor": {"model": state}, "critic": {"model": state}},
            ["actor.model", "critic.model"],
        ),
        (lambda state: {"optimizer": {"state": {"a.b": {"exp_avg": torch.ones(2)}}}}, ["no weights"]),
    ],
)
def test_a_checkpoint_without_one_clear_model_is_refused(cli, tmp_path, out, nest, naming):
    dcp.save(nest({"a.weight": torch.ones(2)}), checkpoint_id=tmp_path / "dcp", no_dist=True)
    cli.refuses(tmp_path / "dcp", out, naming=naming)


def test_a_second_copy_of_the_model_is_reported(cli, tmp_path, out):
    state = {"ema": {"a.weight": torch.zeros(2)}, "model": {"a.weight": torch.ones(2), "b": torch.ones(())}}
    dcp.save(state, checkpoint_id=tmp_path / "dcp", no_dist=True)
    assert (
        "ema.* (no part of the model, whose weights are under 'model')"
        in cli.convert(tmp_path / "dcp", out).err
    )
    assert_same(load(out), {name: x.numpy() for name, x in state["model"].items()})
