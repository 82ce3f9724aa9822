"""Checkpoints that FSDP trainers, torchtitan, verl and DeepSpeed saved, through every job and with no torch."""

import os
import shutil
import subprocess
import sys
import zipfile
from dataclasses import replace

import numpy as np
import pytest

import neuronpar as npar
from neuronpar import storage
from neuronpar.formats import torchzip
from neuronpar.layouts.deepspeed import zero
from neuronpar.layouts.deepspeed.model_states import ModelStates
from neuronpar.plan.chunked import chunks_in
from tests.support import reference
from tests.support.folders import (
    assert_same,
    damage,
    edit_json,
    edit_weights,
    load,
    load_file,
    load_torch,
    read_json,
    save_file,
    snapshot,
)
from tests.support.torchrun import torchrun

pytestmark = pytest.mark.filterwarnings("error::neuronpar.CheckpointWarning")

ROOT = reference.ROOT / "fsdp-zero"
SHARDED = [case for case in reference.cases("fsdp-zero") if "single" not in case.name]
TRAINER, TITAN = ROOT / "trainer-fsdp2-llama-w3", ROOT / "titan04-llama-w3"
VERL, LORA = ROOT / "verl-fsdp2-qwen3moe-w3", ROOT / "zero3-lora-w3"
ZERO2, ZERO3 = ROOT / "zero2-qwen2-tied-w3", ROOT / "zero3-llama-tied-frozen-w3"
ONE_OF_EACH = pytest.mark.parametrize("case", [TRAINER, TITAN, VERL, ZERO3], ids=lambda case: case.name)
WRITTEN = pytest.mark.parametrize("layout", [npar.DCP(), npar.DeepSpeed()], ids=str)
OPTIM = "global_step3/bf16_zero_pp_rank_{}_mp_rank_00_optim_states.pt"
STATES = "global_step3/zero_pp_rank_{}_mp_rank_00_model_states.pt"


def config_of(case):
    """For the trainers that save none."""
    return None if list((case / "sharded").rglob("*config.json")) else case / "hf" / "config.json"


def flags(case):
    return ("--config", config) if (config := config_of(case)) else ()


@pytest.fixture
def copy(tmp_path):
    def copied(case, name="sharded"):
        shutil.copytree(case / "sharded", tmp_path / name, copy_function=shutil.copyfile)
        for folder, _, _ in os.walk(tmp_path / name):
            os.chmod(folder, 0o755)
        return tmp_path / name

    return copied


@pytest.mark.parametrize("case", SHARDED, ids=lambda case: case.name)
def test_consolidate_gives_the_trainers_weights(cli, out, case):
    assert "warning" not in cli.ok("consolidate", case / "sharded", out, "--no-fsync", *flags(case)).err
    assert_same(load(out), load(case / "hf"))
    if case != LORA:
        assert read_json(out / "config.json").get("dtype", "float32") == "float32"


@ONE_OF_EACH
def test_the_reading_jobs_take_shards(out, case):
    source, config, expected = case / "sharded", config_of(case), load(case / "hf")
    assert npar.verify(source, case / "hf")
    ours, theirs = (npar.inspect(*where, fingerprint=True) for where in ((source, config), (case / "hf",)))
    assert (ours.fingerprint, ours.parameters, ours.works) == (
        theirs.fingerprint,
        theirs.parameters,
        theirs.works,
    )
    tensors = npar.open_checkpoint(source, config)
    assert_same({name: x[1:] for name, x in tensors.items()}, {name: x[1:] for name, x in expected.items()})
    state = {name: np.zeros_like(x) for name, x in expected.items()}
    npar.load_into(state, source, config=config)
    assert_same(state, expected)
    npar.convert(source, out, npar.Megatron(format="torch"), "bf16", config, fsync=False)
    narrowed = npar.open_checkpoint(out)
    assert_same(
        {n: x[...] for n, x in narrowed.items()}, {n: x.astype("bfloat16") for n, x in expected.items()}
    )


def test_nothing_imports_torch_or_numpy(tmp_path):
    script = "import sys, neuronpar; [*map(neuronpar.convert, sys.argv[1::2], sys.argv[2::2])]; print(*sys.modules)"
    paths = [path for case in (TRAINER, VERL, ZERO3) for path in (case / "sharded", tmp_path / case.name)]
    modules = subprocess.run(
        [sys.executable, "-c", script, *paths], capture_output=True, text=True, check=True
    )
    assert not {"torch", "transformers", "numpy"} & {*modules.stdout.split()}


@pytest.mark.parametrize("case", [ZERO2, ZERO3], ids=lambda case: case.name)
def test_the_partitions_of_the_masters_are_those_of_the_moments(case):
    folder = str(case / "sharded" / "global_step3")
    saved = zero.read(folder, os.listdir(folder))
    groups = saved.groups(ModelStates(folder, os.listdir(folder), saved.stage == 3).param_shapes())
    expected = load_file(case / "optimizer.safetensors")
    for index, group in enumerate(groups):
        for name, tensor in group.tensors([saved.states(rank)[index]["exp_avg"] for rank in saved.ranks]):
            parts = (
                np.fromfile(v.store.name, "f4", np.prod(v.shape), offset=v.offset)
                for _, v in chunks_in(tensor)
            )
            assert np.concatenate(list(parts)).tobytes() == expected[f"{name}:exp_avg"].tobytes()


def test_convert_keeps_to_hugging_face_files_and_speaks_of_the_masters(cli, out):
    said = cli.convert(ZERO2 / "sharded", out).err
    assert "float32 masters" in said and "neuronpar consolidate" in said
    assert {str(x.dtype) for x in load(out).values()} == {"bfloat16"}


def test_convert_keeps_to_verls_own_export(cli, copy, tmp_path, out):
    folder = copy(VERL, "run/global_step_3/actor")
    shutil.copyfile(VERL / "hf" / "model.safetensors", folder / "huggingface" / "model.safetensors")
    export = edit_weights(folder / "huggingface", {"model.norm.weight": np.zeros(20, "f4")})
    assert "neuronpar consolidate" in cli.convert(tmp_path / "run", out).err
    assert_same(load(out), export)
    cli.ok("consolidate", tmp_path / "run", out, "--overwrite")
    assert_same(load(out), load(VERL / "hf"))


@pytest.mark.parametrize(
    ("case", "home", "inner"),
    [
        (TRAINER, "checkpoint-3", ["pytorch_model_fsdp_0", "pytorch_model_fsdp_0/__1_0.distcp"]),
        (TITAN, "checkpoint/step-3", [".metadata"]),
        (VERL, "global_step_3/actor", ["..", "model_world_size_3_rank_1.pt"]),
        (ZERO2, "checkpoint-3", ["global_step3"]),
    ],
    ids=["trainer", "torchtitan", "verl", "zero"],
)
def test_the_run_the_step_and_the_shards_all_lead_there(cli, copy, tmp_path, case, home, inner):
    folder = copy(case, f"run/{home}")
    (tmp_path / "run" / "tokenizer.json").write_text("{}")
    (folder / "zero_to_fp32.py").touch()
    if config_of(case):
        shutil.copy(config_of(case), tmp_path / "run")
    for index, source in enumerate(
        [tmp_path / "run", folder, *(os.path.normpath(folder / n) for n in inner)]
    ):
        cli.ok("consolidate", source, out := tmp_path / str(index), "--no-fsync")
        assert_same(load(out), load(case / "hf"))
        assert (out / "tokenizer.json").exists() and (out / "config.json").exists()
        assert case != ZERO2 or not (out / "zero_to_fp32.py").exists()


def test_latest_selects_the_step(cli, copy, out):
    folder = copy(ZERO3)
    (folder / "global_step9").mkdir()
    assert "not global_step9" in cli.convert(folder, out).err
    assert_same(load(out), load(ZERO3 / "hf"))


def test_a_pointer_to_deleted_shards_is_passed_over(cli, copy, out):
    shutil.rmtree((folder := copy(ZERO2)) / "global_step3")
    (folder / "latest_universal").symlink_to(folder.parent)
    assert "masters" not in cli.convert(folder, out).err


@pytest.mark.parametrize(
    ("case", "options"), [(ZERO3, ()), (ZERO3, ("--dtype", "bf16")), (TITAN, flags(TITAN))]
)
def test_consolidating_in_place_only_adds_files(cli, copy, out, case, options):
    before = snapshot(folder := copy(case))
    cli.ok("consolidate", folder, *options)
    assert before.items() < snapshot(folder).items()
    cli.ok("consolidate", folder, "--overwrite", *options)
    cli.ok("consolidate", folder, out, *options)
    assert_same(load(folder), load(out))


def test_an_adapters_masters_merge_into_its_base(tmp_path, out):
    npar.convert(LORA / "base", out, merge_adapter=LORA / "sharded" / "global_step3")
    npar.convert(LORA / "base", tmp_path / "expected", merge_adapter=LORA / "hf")
    assert_same(load(out), load(tmp_path / "expected"))


def test_without_a_config_tensors_keep_their_names(cli, out):
    assert "--config" in cli.convert(TRAINER / "sharded", out).err
    assert_same(load(out), load(TRAINER / "hf"))


def test_torchtitans_names_need_a_config_of_a_known_type(cli, tmp_path, out):
    cli.refuses(TITAN / "sharded", out, naming=["torchtitan", "--config"])
    edit_json(config := shutil.copyfile(config_of(TITAN), tmp_path / "config.json"), model_type="mistral")
    cli.refuses(TITAN / "sharded", out, "--config", config, naming=["torchtitan", "mistral"])


@pytest.mark.parametrize(
    ("case", "file"),
    [
        (TRAINER, "pytorch_model_fsdp_0/__1_0.distcp"),
        (TRAINER, "pytorch_model_fsdp_0/.metadata"),
        (VERL, "model_world_size_3_rank_0.pt"),
        (VERL, "model_world_size_3_rank_2.pt"),
        (ZERO3, OPTIM.format(0)),
        (ZERO3, OPTIM.format(2)),
        (ZERO3, STATES.format(0)),
        (ZERO3, STATES.format(1)),
    ],
)
def test_a_missing_file_is_named(cli, copy, out, case, file):
    ((folder := copy(case)) / file).unlink()
    cli.refuses(folder, out, *flags(case), naming=[os.path.basename(file)])
    with pytest.raises(npar.CheckpointError, match=os.path.basename(file)):
        npar.inspect(folder, config_of(case))


@pytest.mark.parametrize("case", [TRAINER, TITAN], ids=lambda case: case.name)
def test_inspect_opens_one_chunk_of_each_file_and_says_the_same(copy, monkeypatch, case):
    folder, spans, read_items = copy(case), [], torchzip.read_items
    checked = npar.inspect(folder, config_of(case), check=True)
    monkeypatch.setattr(
        torchzip, "read_items", lambda store, own: spans.extend(own) or read_items(store, own)
    )
    assert npar.inspect(folder, config_of(case)) == replace(checked, health=None)
    weights = [key for _, _, key in spans if key.endswith(".weight") and "optimizer" not in key]
    assert len(weights) == checked.file_count == 3
    for file in folder.rglob("__1_0.distcp"):
        os.truncate(file, file.stat().st_size // 8)
    with pytest.raises(npar.CheckpointError, match=r"__1_0\.distcp is truncated"):
        npar.inspect(folder, config_of(case))


@pytest.mark.parametrize(
    ("case", "target", "source", "naming"),
    [
        (ZERO3, OPTIM.format(1), LORA / "sharded" / OPTIM.format(1), "different runs"),
        (ZERO3, OPTIM.format(3), ZERO3 / "sharded" / OPTIM.format(2), "more ranks"),
        (ZERO3, OPTIM.format(1), ZERO2 / "sharded" / OPTIM.format(1), "different stages"),
        (ZERO3, STATES.format(1), LORA / "sharded" / STATES.format(1), "rank_1_mp_rank_00_model_states.pt"),
        (ZERO2, OPTIM.format(1), ZERO2 / "sharded" / OPTIM.format(0), "renamed"),
        (
            VERL,
            "model_world_size_3_rank_1.pt",
            VERL / "sharded/model_world_size_3_rank_0.pt",
            "a copy of another",
        ),
    ],
)
def test_a_file_from_elsewhere_is_refused(cli, copy, out, case, target, source, naming):
    shutil.copyfile(source, (folder := copy(case)) / target)
    cli.refuses((folder / target).parent, out, naming=[naming])


def replace_once(path, old, new):
    """Edits a torch file's pickle, and leaves its archive valid."""
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            assert not name.endswith("data.pkl") or old in data
            archive.writestr(name, data.replace(old, new, 1) if name.endswith("data.pkl") else data)


def test_a_partition_of_the_wrong_length_is_refused(cli, copy, out):
    file = (folder := copy(ZERO3)) / OPTIM.format(1)
    saved = torchzip.read(str(file))["optimizer_state_dict"]
    (length,) = saved["fp32_flat_groups"][0].shape
    old, new = (b"M" + n.to_bytes(2, "little") + b"\x85" for n in (length, length - 1))
    for _ in range(3):  # both moments, and the masters
        replace_once(file, old, new)
    cli.refuses(folder, out, naming=[file.name, f"{length - 1:,} elements", f"{length:,}"])


def test_ranks_from_different_steps_are_refused(cli, copy, out):
    file = (folder := copy(ZERO3)) / OPTIM.format(2)
    step = torchzip.read(str(file))["optimizer_state_dict"]["optimizer_state_dict"]["state"][0]["step"]
    with open(file, "r+b") as stream:
        stream.seek(step.offset)
        stream.write(np.float32(2).tobytes())
    cli.refuses(folder, out, naming=[file.name, "different steps"])


@pytest.mark.parametrize("case", [TRAINER, VERL, ZERO2, ZERO3], ids=lambda case: case.name)
def test_a_flipped_bit_is_noticed(cli, copy, out, case):
    (folder := copy(case)).joinpath("model.safetensors").unlink(missing_ok=True)
    file = damage(folder, load(case / "hf")["model.layers.1.self_attn.o_proj.weight"][0])
    cli.refuses(folder, out, *flags(case), naming=[file.name])


@pytest.mark.parametrize(
    ("file", "feature"),
    [
        ("zero_pp_rank_0_mp_rank_01_model_states.pt", "tensor or pipeline parallelism"),
        ("layer_01-model_00-model_states.pt", "pipeline parallelism"),
        ("layer_0_expert_1_mp_rank_00_model_states.pt", "expert parallelism"),
        ("offloaded_tensors", "NVMe"),
    ],
)
def test_what_is_not_covered_is_refused_by_name(cli, copy, out, file, feature):
    ((folder := copy(ZERO3)) / "global_step3" / file).touch()
    cli.refuses(folder, out, naming=[file, feature])


def test_the_separate_bfloat16_optimizer_is_refused_by_name(cli, copy, out):
    replace_once((folder := copy(ZERO2)) / OPTIM.format(0), b"zero_stage", b"other_name")
    cli.refuses(folder / "global_step3", out, naming=["bfloat16 optimizer"])


def test_several_sets_of_rank_files_need_a_choice(cli, copy, out):
    ((folder := copy(VERL)) / "model_world_size_2_rank_0.pt").touch()
    assert "model_world_size_2_rank_0.pt" in cli.ok("verify", folder, VERL / "hf").err
    (folder / "fsdp_config.json").unlink()
    cli.refuses(folder, out, naming=["model_world_size_2_rank_0.pt", "model_world_size_3_rank_0.pt"])


@WRITTEN
@pytest.mark.parametrize("kind", ["llama", "mixtral", "deepseek_v3", "gpt_oss", "gpt2"])
def test_there_and_back(tiny_checkpoint, tmp_path, out, layout, kind):
    model = tiny_checkpoint(kind, dtype="fp32")
    npar.convert(model, tmp_path / "shards", layout, fsync=False)
    report = npar.convert(tmp_path / "shards", out, fsync=False)
    assert_same(load(out), load(model))
    assert report.source.layout == layout and not report.left_out.keys() - {"trainer_state.json"}


@pytest.mark.parametrize("names", ["torchtitan-0.2", "torchtitan-0.3", "torchtitan-0.4"])
@pytest.mark.parametrize("kind", ["llama", "qwen3", "deepseek_v3"])
def test_there_and_back_under_torchtitans_names(cli, tiny_checkpoint, tmp_path, out, names, kind):
    model = tiny_checkpoint(kind, tie_word_embeddings=kind == "qwen3")
    cli.convert(model, tmp_path / "shards", "--to", "dcp", "--names", names)
    assert npar.convert(tmp_path / "shards", out).source.layout == npar.DCP(names=names)
    assert_same(load(out), load(model))


@pytest.mark.torch
@pytest.mark.parametrize(
    "case", [case for case in SHARDED if "titan" in case.name], ids=lambda case: case.name
)
def test_torchtitans_tensors_are_written_as_it_saves_them(out, case):
    torch, dcp = pytest.importorskip("torch"), pytest.importorskip("torch.distributed.checkpoint")
    npar.convert(case / "hf", out, npar.DCP(names=f"torchtitan-0.{case.name[6]}"))
    entries = dcp.FileSystemReader(case / "sharded").read_metadata().state_dict_metadata
    weights = [key for key in entries if key.endswith(".weight")]
    theirs, ours = ({key: torch.zeros(entries[key].size) for key in weights} for _ in range(2))
    dcp.load(theirs, checkpoint_id=case / "sharded", no_dist=True)
    dcp.load(ours, checkpoint_id=out, no_dist=True)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_a_routers_bias_that_only_torchtitan_has_is_spoken_of(cli, tiny_checkpoint, tmp_path, out):
    model = tiny_checkpoint("qwen3_moe")
    npar.convert(model, tmp_path / "shards", npar.DCP(names="torchtitan-0.2"))
    assert "warning: torchtitan balanced the experts with layers.0.moe.expert_bias" in (
        cli.convert(tmp_path / "shards", out).err
    )
    assert_same(load(out), load(model))


def test_the_universal_form_holds_float32_and_experts_as_asked(cli, tiny_checkpoint, out):
    model = tiny_checkpoint("qwen3_moe", tie_word_embeddings=True)
    assert (
        '"load_universal": true' in cli.convert(model, out, "--to", "deepspeed", "--experts", "separate").err
    )
    folder = out / (out / "latest_universal").read_text() / "zero"
    written = {file.parent.name: load_torch(file)["param"] for file in folder.glob("*/fp32.pt")}
    assert_same(written, {name: x.astype("f4") for name, x in load(model).items()})
    (folder / "model.norm.weight" / "fp32.pt").unlink()
    cli.refuses(out, out.parent / "back", naming=["model.norm.weight"])


def test_what_cannot_be_written_is_refused(cli, tiny_checkpoint, out):
    cli.refuses(
        tiny_checkpoint(dtype="float64"), out, "--to", "deepspeed", naming=["float64", "--dtype fp32"]
    )
    cli.refuses(LORA / "hf", out, "--to", "dcp", naming=["--merge-adapter"])
    with pytest.raises(npar.LayoutError, match="--to dcp"):
        npar.convert(VERL / "hf", out, "fsdp")
    (folder := out.parent / "odd").mkdir()
    edit_weights(folder, {"../a.weight": np.ones(2, "f4")})
    cli.refuses(folder, out, "--to", "deepspeed", naming=["../a.weight"])


@ONE_OF_EACH
def test_hugging_face_files_do_not_replace_a_runs_shards(cli, copy, case):
    before = snapshot(folder := copy(case))
    cli.convert(case / "hf", folder, "--overwrite")
    after = snapshot(folder)
    assert {name for name in before if before[name] != after.get(name)} <= {"config.json"}


@WRITTEN
@pytest.mark.parametrize(
    "old", [npar.DCP(), npar.DCP(names="torchtitan-0.2"), npar.DeepSpeed(), ZERO3, VERL], ids=str
)
def test_overwriting_leaves_one_checkpoint_and_all_other_files(cli, tiny_checkpoint, copy, out, layout, old):
    if old in (ZERO3, VERL):
        shutil.rmtree(copy(old, "out") / "huggingface", ignore_errors=True)
    else:
        npar.convert(tiny_checkpoint(seed=1, num_hidden_layers=3), out, old)
    for folder in (out, *filter(os.path.isdir, out.iterdir())):
        (folder / "notes.txt").write_text("mine")
    staying = {name: data for name, data in snapshot(out).items() if "notes" in name or "rank_1" in name}
    npar.convert(model := tiny_checkpoint(dtype="fp32"), out, layout, overwrite=True)
    assert staying.items() < snapshot(out).items()
    cli.ok("verify", model, out)


def test_the_optimizer_of_replaced_shards_is_warned_of(cli, copy):
    ((folder := copy(TRAINER)) / "optimizer_0").mkdir(exist_ok=True)
    assert (
        "other weights, in optimizer_0" in cli.convert(TITAN / "hf", folder, "--to", "dcp", "--overwrite").err
    )


@WRITTEN
def test_a_conversion_resumes(cli, tmp_path, out, monkeypatch, layout):
    monkeypatch.setattr("neuronpar.layouts.dcp.chunks._FILE_BYTES", 9000)
    options, sink = ("--to", layout.name, "--threads", "1"), storage.sink
    with monkeypatch.context() as patch:
        fails = ("__4_0", "layers.1.mlp.up_proj")
        patch.setattr(
            storage, "sink", lambda path, size: sink(path + "/no" * any(f in path for f in fails), size)
        )
        assert cli("convert", ZERO3 / "sharded", out, *options).status == 2
    assert "keeping" in cli.convert(ZERO3 / "sharded", out, *options, "--resume").out
    cli.convert(ZERO3 / "sharded", tmp_path / "at once", *options)
    assert snapshot(out) == snapshot(tmp_path / "at once")


@pytest.mark.torch
def test_under_torchrun(tmp_path, out):
    pytest.importorskip("torch")
    torchrun(2, "-m", "neuronpar", "convert", ZERO3 / "sharded", out, "--to", "deepspeed")
    npar.convert(ZERO3 / "sharded", tmp_path / "alone", "deepspeed")
    assert snapshot(out) == snapshot(tmp_path / "alone")


@pytest.mark.parametrize(
    ("case", "layout"), [(TRAINER, "deepspeed"), (VERL, "dcp"), (ZERO3, "hf")], ids=["dcp", "verl", "zero"]
)
def test_from_and_to_object_storage(s3_server, bucket, case, layout):
    for name, data in snapshot(case / "sharded").items():
        s3_server.put_object(Bucket=bucket.removeprefix("s3://"), Key=f"run/checkpoint-3/{name}", Body=data)
    npar.convert(f"{bucket}/run", f"{bucket}/out", layout, config=config_of(case))
    assert npar.verify(f"{bucket}/out", case / "hf")


def test_an_adapter_keeps_the_frozen_embedding_that_only_pefts_file_has(cli, copy, out):
    folder, name = copy(LORA), "base_model.model.model.embed_tokens.weight"
    expected = {**load(LORA / "hf"), name: np.arange(64, dtype="f4").reshape(2, 32)}
    (folder / "adapter_model.safetensors").unlink()
    save_file(
        {**{n: x * 0 for n, x in expected.items()}, name: expected[name]},
        folder / "adapter_model.safetensors",
    )
    assert "part of the source" in cli("consolidate", folder, "--overwrite").err
    assert "was not trained" in cli.ok("consolidate", folder, out).err
    assert_same(load_file(out / "adapter_model.safetensors"), expected)


def test_a_config_that_stays_with_another_type_is_warned_of(cli, copy):
    edit_json((folder := copy(ZERO3)) / "config.json", dtype="bfloat16")
    assert "are float32, but" in cli.ok("consolidate", folder).err
    assert "warning" not in cli.ok("consolidate", folder, "--dtype", "bf16", "--overwrite").err
    assert "are float16, but" in cli.ok("consolidate", folder, "--dtype", "fp16", "--overwrite").err


def test_the_bases_config_follows_a_grown_embedding(cli, tmp_path, out):
    rows = read_json(config := shutil.copyfile(TRAINER / "hf/config.json", tmp_path / "config.json"))[
        "vocab_size"
    ]
    edit_json(config, vocab_size=rows - 3)
    assert (
        f"vocab_size is set to {rows}"
        in cli.ok("consolidate", TRAINER / "sharded", out, "--config", config).err
    )
    assert read_json(out / "config.json")["vocab_size"] == rows
    assert_same(load(out), load(TRAINER / "hf"))


def test_a_runs_final_model_is_named_when_shards_are_read(cli, copy, out):
    run = copy(ZERO3, "run/checkpoint-3").parent
    shutil.copyfile(ZERO3 / "hf/model.safetensors", run / "model.safetensors")
    assert f"also hf weights in {run} itself" in cli.ok("consolidate", run, out).err


@pytest.mark.parametrize(("stage", "start"), [(1, "mp_rank"), (2, "mp_rank"), (3, "zero_pp_rank_0_mp_rank")])
def test_the_model_states_have_one_stages_name(cli, tiny_checkpoint, out, stage, start):
    cli.convert(model := tiny_checkpoint(dtype="fp32"), out, "--to", "deepspeed", "--zero-stage", stage)
    assert [path.name for path in out.glob("*/*_model_states.pt")] == [f"{start}_00_model_states.pt"]
    assert npar.verify(model, out)


def test_inspect_notices_that_the_moments_are_cut_short(cli, out):
    run = ROOT / "trainer-single-qwen2-tied/sharded"
    npar.convert(run, out, npar.DCP(), optimizer=True, fsync=False)
    assert npar.inspect(out).optimizer
    path = out / "optimizer_0/__0_0.distcp"
    os.truncate(path, path.stat().st_size - 1)
    report = npar.inspect(out)
    assert not report.optimizer and f"{path} is truncated" in " ".join(report.notes)
    assert "the optimizer's state was not read" in cli.ok("inspect", out, "--check").out


def test_every_stage_finds_the_vocabulary_that_was_grown(tiny_checkpoint, out):
    model, layout = tiny_checkpoint(vocab_size=100), npar.Neuron(pp=2)
    npar.convert(model, out, npar.DCP(), fsync=False)
    edit_json(out / "config.json", vocab_size=96)
    for rank in (npar.Rank(pp=0), npar.Rank(pp=1)):
        with pytest.warns(npar.CheckpointWarning, match="vocab_size is set to 100"):
            assert_same(npar.load_shard(out, layout, rank), npar.load_shard(model, layout, rank))
