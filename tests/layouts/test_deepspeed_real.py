"""Checkpoints that DeepSpeed saves here and now, and loading ours back at other stages on other ranks."""

import argparse
import shutil
from importlib.util import find_spec

import pytest

import neuronpar as npar
from tests.support.folders import assert_same, load

torch = pytest.importorskip("torch", minversion="2.6")
transformers = pytest.importorskip("transformers", minversion="5")
pytest.importorskip("peft")
pytestmark = [
    pytest.mark.torch,
    pytest.mark.skipif(not find_spec("deepspeed"), reason="needs deepspeed"),
    pytest.mark.filterwarnings("error::neuronpar.CheckpointWarning"),
]

import torch.distributed as dist  # noqa: E402

from tests.support import sharded_runs as runs  # noqa: E402

TIED = runs.random_config("qwen2", 1, tie_word_embeddings=True)
LLAMA = runs.random_config("llama", 2, tie_word_embeddings=True)
ODD = runs.random_config("qwen2", 1, tie_word_embeddings=True, hidden_size=12)
EXPERTS = runs.random_config("mixtral", 3)
# Its routers have a buffer.
BUFFERS = runs.random_config(
    "glm4_moe", 4, num_hidden_layers=1, first_k_dense_replace=0, n_routed_experts=2, num_experts_per_tok=2,
    moe_intermediate_size=7, partial_rotary_factor=1.0, num_nextn_predict_layers=0, experts_implementation="eager",
)  # fmt: skip
NO_TABLE = transformers.OPTConfig(
    vocab_size=37,
    hidden_size=12,
    num_hidden_layers=1,
    num_attention_heads=2,
    ffn_dim=9,
    max_position_embeddings=9,
)
CASES = {
    "stage 1": (EXPERTS, {"stage": 1, "groups": 2}),
    "stage 1 frozen": (TIED, {"stage": 1, "bf16": True}),
    "stage 2 aligned": (
        ODD,
        {"stage": 2, "bf16": True, "parameter_alignment": True, "round_robin_gradients": True},
    ),
    "stage 2 reordered": (TIED, {"stage": 2, "round_robin_gradients": True}),
    "stage 2 frozen wrapped": (LLAMA, {"stage": 2, "bf16": True, "groups": 3}),
    "stage 3": (EXPERTS, {"stage": 3, "groups": 2, "sub_group_size": 100}),
    "stage 3 frozen wrapped": (TIED, {"stage": 3, "bf16": True}),
    "stage 3 buffers": (BUFFERS, {"stage": 3, "bf16": True}),
    "stage 3 no table": (NO_TABLE, {"stage": 3}),
    "stage 2 lora": (LLAMA, {"stage": 2, "bf16": True}),
    "stage 2 lora excluded": (LLAMA, {"stage": 2, "bf16": True}),
    "stage 3 lora": (LLAMA, {"stage": 3, "bf16": True}),
    "stage 3 lora excluded": (LLAMA, {"stage": 3, "bf16": True}),
    "stage 2 frozen excluded": (LLAMA, {"stage": 2}),
}
UNIVERSAL = ("stage 2 aligned", "stage 2 frozen wrapped", "stage 3 frozen wrapped")


def plain(case):
    model = runs.build(CASES[case][0])
    return runs.with_lora(model, modules_to_save=["norm"]) if "lora" in case else model


def _save_all(root):
    for case, (config, options) in CASES.items():
        model = plain(case)
        if "frozen" in case:
            model.model.embed_tokens.requires_grad_(False)
            model.model.layers[0].mlp.up_proj.requires_grad_(False)
        if "wrapped" in case:
            runs.checkpoint_activations(model)
        engine = runs.engine(model, **options)
        runs.train(engine)
        engine.save_checkpoint(root / case / "sharded", exclude_frozen_parameters="excluded" in case)
        runs.save_whole(runs.masters(engine), plain(case), root / case / "hf")
        if dist.get_rank() == 0:
            config.save_pretrained(root / case / "sharded")
        engine.destroy()


def _to_universal(root):
    from deepspeed.checkpoint import ds_to_universal

    for case in (*UNIVERSAL, "stage 2 reordered"):
        folder = root / case / "universal"
        ds_to_universal.main(
            argparse.Namespace(
                input_folder=str(root / case / "sharded" / "global_step1"),
                output_folder=str(folder / "global_step1"),
                num_extract_workers=1,
                num_merge_workers=1,
                keep_temp_folder=False,
                strict=True,
                inject_missing_state=False,
            )
        )
        shutil.copy(root / case / "hf" / "config.json", folder)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("zero")
    runs.on_ranks(_save_all, 3, root)
    runs.on_ranks(_to_universal, 1, root)
    return root


@pytest.mark.parametrize(
    ("case", "form"),
    [
        *(
            (case, "sharded")
            for case in CASES
            if not any(word in case for word in ("lora", "excluded", "table"))
        ),
        *((case, "universal") for case in UNIVERSAL),
    ],
)
def test_shards_give_the_live_masters(saved, out, case, form):
    npar.convert(saved / case / form, out)
    assert_same(load(out), load(saved / case / "hf"))


def test_a_model_with_no_table_loads_in_transformers(saved, out):
    npar.convert(saved / "stage 3 no table" / "sharded", out)
    expected = transformers.AutoModelForCausalLM.from_pretrained(saved / "stage 3 no table" / "hf")
    runs.assert_holds(expected.state_dict(), out)


@pytest.mark.parametrize("case", [case for case in CASES if "lora" in case])
def test_an_adapter_comes_without_its_base(cli, saved, tmp_path, out, case):
    folder = shutil.copytree(saved / case / "sharded", tmp_path / "checkpoint-1")
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        shutil.copy(saved / case / "hf" / name, folder)
    cli.ok("consolidate", folder, out)
    assert_same(load(out), load(saved / case / "hf"))


def test_an_adapter_among_its_frozen_base_is_folded_in(saved, tmp_path, out):
    import peft

    case = saved / "stage 3 lora"
    folder = shutil.copytree(case / "sharded", tmp_path / "run")
    shutil.copy(case / "hf" / "adapter_config.json", folder)
    npar.convert(folder, out)
    base = runs.build(LLAMA).bfloat16().float()
    merged = peft.PeftModel.from_pretrained(base, case / "hf").merge_and_unload().state_dict()
    del merged["lm_head.weight"]
    torch.testing.assert_close({name: torch.from_numpy(x) for name, x in load(out).items()}, dict(merged))


def test_an_adapter_among_its_frozen_base_is_kept_apart_for_its_optimizer(saved, tmp_path, out):
    case = saved / "stage 3 lora"
    run = shutil.copytree(case / "sharded", tmp_path / "run")
    base = (run / "config.json").rename(tmp_path / "base.json")
    assert "factors stay unmerged" in " ".join(npar.convert(run, out, dry_run=True).notes)
    shutil.copy(case / "hf" / "adapter_config.json", run)
    report = npar.inspect(run, config=base, optimizer=True)
    assert report.model_type == "llama" and report.optimizer.step and not report.faults
    npar.convert(run, out, optimizer=True, config=base)
    assert_same(load(out), load(case / "hf"))
    assert npar.open_checkpoint(out, state="exp_avg").keys() == load(out).keys()


def test_what_ds_to_universal_mixes_up_is_refused(cli, saved, out):
    case, name = saved / "stage 2 reordered", "model.layers.0.self_attn.q_proj.weight"
    theirs = torch.load(case / f"universal/global_step1/zero/{name}/fp32.pt")["param"]
    assert theirs.detach().numpy().tobytes() != load(case / "hf")[name].tobytes()
    cli.refuses(case / "universal", out, naming=["round_robin_gradients"])


def test_excluded_frozen_weights_are_named(cli, saved, out):
    folder = saved / "stage 2 frozen excluded" / "sharded"
    cli.refuses(folder, out, naming=["embed_tokens", "up_proj", "exclude_frozen_parameters"])


LOADED = {"stage 2 aligned": ODD, "stage 3": EXPERTS, "stage 3 buffers": BUFFERS}


def _load_all(saved, written):
    for case, config in LOADED.items():
        for stage, options in ((1, {}), (2, {"load_module_only": True}), (3, {"load_module_only": True})):
            engine = runs.engine(runs.build(config, seed=1), stage, groups=3, universal=True)
            engine.load_checkpoint(written / case / str(stage), **options)
            runs.assert_holds(runs.masters(engine), saved / case / "hf")
            runs.train(engine)
            engine.destroy()


def test_every_stage_loads_ours_on_other_ranks(saved, tmp_path):
    for case in LOADED:
        for stage in (1, 2, 3):
            npar.convert(
                saved / case / "sharded", tmp_path / case / str(stage), npar.DeepSpeed(zero_stage=stage)
            )
    runs.on_ranks(_load_all, 2, saved, tmp_path)
