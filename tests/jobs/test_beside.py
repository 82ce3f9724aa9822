"""The files and folders around the weights: each travels, or is listed."""

import gzip
import json
import os
import shlex
import subprocess
import tarfile

import numpy as np
import pytest

import neuronpar as npar
from tests.jobs.test_destination import plant
from tests.support.folders import assert_same, edit_json, load, save_file, snapshot

pytestmark = pytest.mark.filterwarnings("ignore::neuronpar.CheckpointWarning")


def tokenizer(folder, count=96, **files):
    folder.mkdir(parents=True, exist_ok=True)
    vocabulary = {"model": {"vocab": {f"{folder.name}{i}": i for i in range(count)}}}
    (folder / "tokenizer.json").write_text(json.dumps(vocabulary))
    for name, text in {"tokenizer_config_json": "{}", **files}.items():
        (folder / ".".join(name.rsplit("_", 1))).write_text(text)


def test_heads_modules_and_generation_code_travel_through_shards(cli, tiny_checkpoint, tmp_path, out):
    model = tiny_checkpoint()
    plant(
        model, "value_head.safetensors", "modules.json", "config_sentence_transformers.json",
        "sentence_bert_config.json", "1_Pooling/config.json", "2_Dense/model.safetensors",
        "custom_generate/generate.py", "decoder_tokenizer/tokenizer.json",
    )  # fmt: skip
    (model / "2_Dense/empty").touch()
    assert "left out" not in cli.convert(model, tmp_path / "shards", "--to", "neuron", "--tp", 2).err
    assert "left out" not in cli.convert(tmp_path / "shards", out).err
    assert snapshot(out).keys() == snapshot(model).keys()
    assert (out / "2_Dense/model.safetensors").read_text() == "2_Dense/model.safetensors"


def test_verify_speaks_of_a_head_file_that_is_absent_or_differs(tiny_checkpoint, out):
    model = tiny_checkpoint()
    (model / "value_head.bin").write_bytes(b"trained")
    npar.convert(model, out)
    assert not npar.verify(model, out).warnings
    (out / "value_head.bin").write_bytes(b"Trained")
    with pytest.warns(npar.CheckpointWarning, match="value_head.bin hold weights too, and differ"):
        npar.verify(model, out)
    (out / "value_head.bin").unlink()
    with pytest.warns(npar.CheckpointWarning, match="the other checkpoint has no such file"):
        npar.verify(out, model)


def test_the_folders_that_a_list_of_modules_names_travel(tiny_checkpoint, out):
    model = tiny_checkpoint()
    plant(model, "pool[1]/config.json", "pool1/config.json")
    (model / "modules.json").write_text(json.dumps([{"path": ""}, {"path": "pool[1]"}, {"path": "../other"}]))
    assert list(npar.convert(model, out).left_out) == ["pool1"]
    assert (out / "pool[1]/config.json").exists()


def test_everything_else_is_listed(tiny_checkpoint, out):
    model = tiny_checkpoint()
    names = ["optimizer.pt", "scheduler.pt", "trainer_state.json", "model.fp16.safetensors", "notes.txt"]
    plant(model, *names, "runs/events", ".gitattributes")
    report = npar.convert(model, out)
    assert sorted(report.left_out) == sorted([*names, "runs"]) and not report.warnings
    assert "optimizer state" in report.left_out["optimizer.pt"]
    plant(model, "mm_projector.bin")
    assert "mm_projector.bin" in npar.inspect(model).warnings[0]


@pytest.mark.parametrize(
    "layout", [npar.HuggingFace(max_file_size="9kB"), npar.Neuron(tp=2), npar.Megatron()], ids=str
)
def test_nothing_is_listed_of_a_plain_checkpoint(tiny_checkpoint, layout):
    assert all("_extra_state" in name for name in npar.inspect(tiny_checkpoint(layout=layout)).left_out)


def test_a_tokenizer_comes_from_one_folder(cli, tiny_checkpoint, out):
    base, shards = tiny_checkpoint(), tiny_checkpoint(layout=npar.Neuron(tp=2))
    tokenizer(base, special_tokens_map_json="{}", chat_template_jinja="base", generation_config_json="{}")
    tokenizer(shards)
    assert "warning" not in cli.convert(shards, out, "--config", base).err
    assert {"special_tokens_map.json", "chat_template.jinja"}.isdisjoint(os.listdir(out))
    assert (out / "tokenizer.json").read_text() == (shards / "tokenizer.json").read_text()
    assert (out / "generation_config.json").exists()
    (shards / "tokenizer.json").unlink()
    assert "not a whole tokenizer" in cli.convert(shards, out, "--config", base, "--overwrite").err
    assert (out / "chat_template.jinja").read_text() == "base"


@pytest.mark.torch
def test_a_merged_model_tokenizes_and_chats_as_its_adapter_did(tiny_checkpoint, tmp_path, out):
    peft, transformers, tokenizers = (pytest.importorskip(n) for n in ("peft", "transformers", "tokenizers"))
    base, adapter = tiny_checkpoint(dtype="fp32"), tmp_path / "adapter"
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({w: i for i, w in enumerate(["?", "a", "b", "</s>", "<end>"])}, "?")
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"])).save_pretrained(adapter)
    for folder, end in ((base, "</s>"), (adapter, "<end>")):
        transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token=end).save_pretrained(folder)
    plant(adapter, "value_head.safetensors")
    (base / "special_tokens_map.json").write_text('{"eos_token": "</s>"}')
    (base / "chat_template.jinja").write_text("the base's")
    edit_json(adapter / "tokenizer_config.json", chat_template="{{ messages[0].content }}{{ eos_token }}")
    npar.convert(base, out, merge_adapter=adapter)
    ours, theirs = map(transformers.AutoTokenizer.from_pretrained, (out, adapter))
    chat = [{"role": "user", "content": "a"}]
    assert ours.apply_chat_template(chat, tokenize=False) == "a<end>"
    assert ours.apply_chat_template(chat) == theirs.apply_chat_template(chat)
    assert (out / "value_head.safetensors").exists() and not (out / "README.md").exists()


def test_a_tokenizer_with_more_tokens_than_rows(cli, tiny_checkpoint, out):
    model = tiny_checkpoint()
    tokenizer(model, 101)
    assert "warning: the tokenizer has 101 tokens, but the embedding has 96" in cli.convert(model, out).err


def megatron_weights(tiny_checkpoint, folder, seed=0):
    folder.parent.mkdir(parents=True, exist_ok=True)
    (tiny_checkpoint(seed=seed, layout=npar.Megatron(tp=2)) / "release").rename(folder)


@pytest.mark.parametrize("role", ["actor", "actor/model"])
@pytest.mark.parametrize("inner", ["", "global_step_2", "global_step_2/actor"])
def test_a_run_of_verl(cli, tiny_checkpoint, tmp_path, out, role, inner):
    model, run = tiny_checkpoint(), tmp_path / "run"
    for step, seed in ((2, 0), (3, 1)):  # the tracker says that the later one is not whole
        megatron_weights(tiny_checkpoint, run / f"global_step_{step}/{role}/dist_ckpt", seed)
        tokenizer(beside := run / f"global_step_{step}/{role}/huggingface")
        (beside / "config.json").write_bytes((model / "config.json").read_bytes())
    (run / "latest_checkpointed_iteration.txt").write_text("2")
    assert "reading dist_ckpt/" in cli.convert(run / inner, out).err
    assert_same(load(out), load(model))
    assert (out / "tokenizer.json").exists()


def test_a_checkpoint_of_nemo(cli, tiny_checkpoint, tmp_path, out):
    model, step = (
        tiny_checkpoint(),
        tmp_path / "run/checkpoints/llama--val_loss=1.2-step=9-consumed_samples=80.0-last",
    )
    megatron_weights(tiny_checkpoint, step / "weights")
    tokenizer(step / "context/nemo_tokenizer")
    cli.convert(tmp_path / "run", out, "--config", model)
    assert_same(load(out), load(model))
    assert "nemo_tokenizer0" in (out / "tokenizer.json").read_text()


def test_a_run_of_nxd_training(cli, tiny_checkpoint, tmp_path, out):
    model, run = tiny_checkpoint(), tmp_path / "run"
    (run / "checkpoints").mkdir(parents=True)
    for step, seed in ((5, 1), (10, 0)):
        tag = tiny_checkpoint(seed=seed, layout=npar.Neuron(tp=2, format="nxd"))
        (tag / "config.json").rename(run / "config.json")
        tag.rename(run / f"checkpoints/llama--step={step}-consumed_samples=160.0.ckpt")
    assert "step=10" in cli.convert(run, out).err
    assert_same(load(out), load(model))


def test_a_side_file_of_several_tiles(cli, tiny_checkpoint, out):
    model = tiny_checkpoint()
    save_file({"v_head.weight": np.arange(1 << 20, dtype="f4")}, model / "value_head.safetensors")
    cli.convert(model, out)
    assert snapshot(out) == snapshot(model)


@pytest.mark.parametrize(
    ("name", "mode"), [("my model.nemo", "w"), ("old.nemo", "w:gz"), ("run.tar.xz", "w:xz")]
)
def test_the_command_that_unpacks_an_archive_leads_to_its_model(
    cli, tiny_checkpoint, tmp_path, out, name, mode
):
    model, folder = tiny_checkpoint(), tmp_path / "unpacked"
    with tarfile.open(tmp_path / name, mode) as archive:
        archive.add(model, ".")
    with pytest.raises(npar.CheckpointError, match="is a tar archive") as caught:
        npar.convert(tmp_path / name, out)
    words = shlex.split(str(caught.value).split("`")[1])
    assert words == ["tar", "-C", "FOLDER", "-xf", str(tmp_path / name)]
    if mode == "w":  # tar needs other programs for the rest
        folder.mkdir()
        subprocess.run([folder if word == "FOLDER" else word for word in words], check=True)
        assert npar.verify(folder, model)


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("model.gguf", b"GGUF\x03" + bytes(64), "GGUF file"),
        ("model.pt.gz", gzip.compress(b"PK"), "decompress"),
    ],
    ids=["gguf", "gzip"],
)
def test_other_containers_are_refused_by_name(cli, tmp_path, out, name, data, cause):
    (tmp_path / name).write_bytes(data)
    cli.refuses(tmp_path / name, out, naming=[cause])


@pytest.mark.parametrize("tied", [True, False])
def test_a_head_that_was_announced_and_never_saved(cli, tiny_checkpoint, out, tied):
    """As torchtitan's export leaves it, in a file of its own."""
    model = tiny_checkpoint(tie_word_embeddings=tied)
    tensors = {name: array for name, array in load(model).items() if name != "lm_head.weight"}
    (model / "model.safetensors").unlink()
    save_file(tensors, model / "model-1.safetensors")
    header = json.dumps({"lm_head.weight": {"dtype": "", "shape": [], "data_offsets": [0, 0]}}).encode()
    (model / "model-2.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    placed = dict.fromkeys(tensors, "model-1.safetensors") | {"lm_head.weight": "model-2.safetensors"}
    (model / "model.safetensors.index.json").write_text(json.dumps({"weight_map": placed}))
    if tied:
        assert "lm_head.weight" in cli.convert(model, out).err
        assert_same(load(out), tensors)
    else:
        cli.refuses(model, out, naming=["lm_head.weight", "model-2.safetensors"])
