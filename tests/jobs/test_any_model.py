"""Checkpoints of models that have no table, against torch, transformers, PEFT and diffusers."""

import json

import pytest

import neuronpar as npar
from neuronpar.models import families
from tests.support.folders import edit_json, read_json

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers", minversion="5")
pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("error::neuronpar.CheckpointWarning")]

import torch.distributed.checkpoint as dcp  # noqa: E402
from safetensors.torch import save_file  # noqa: E402

from tests.support.any_model import CAUSAL, OTHERS, assert_equal, build, reloaded, scrambled, stored  # noqa: E402

SPARED = {
    "hy_v3": "mlp.expert_bias",
    "deepseek_v4": (".gate.bias", "_fn", "_base", "_scale", "_sink", ".ape"),
    "param2moe": "gate.expert_bias",
    "sarvam_moe": "gate.expert_bias",
}


def as_bf16(tensors, model_type=None):
    def spared(name):
        return (
            name.endswith(SPARED.get(model_type, "e_score_correction_bias"))
            or not tensors[name].is_floating_point()
        )

    return {name: tensor if spared(name) else tensor.bfloat16() for name, tensor in tensors.items()}


def assert_cast_and_split(source, out, format="safetensors"):
    expected = as_bf16(stored(source), source.name)
    third = sum(tensor.nbytes for tensor in expected.values()) // 3
    npar.convert(source, out, npar.HuggingFace(format, third), dtype="bf16", fsync=False)
    assert_equal(stored(out), expected)
    (index,) = out.glob("*.index.json")
    placed = read_json(index)["weight_map"]
    assert placed.keys() == expected.keys() and len(set(placed.values())) > 1


def test_a_multimodal_class_that_was_built_with_no_towers(tmp_path, out):
    build("gemma4").save_pretrained(source := tmp_path / "gemma4")
    npar.convert(source, tmp_path / "bridge", npar.Megatron(format="bridge"), fsync=False)
    assert "Gemma4DenseModelConfig" in (tmp_path / "bridge/iter_0000000/run_config.yaml").read_text()
    npar.convert(tmp_path / "bridge", out, fsync=False)
    assert_equal(stored(out), stored(source))
    assert read_json(out / "config.json")["model_type"] == "gemma4"


def test_every_causal_model_is_cast_and_split(tmp_path):
    """`pytest -s` lists the types that could not be built small."""
    skipped, failed = {}, {}
    for name in CAUSAL:
        try:
            build(name).save_pretrained(tmp_path / name)
        except Exception as error:
            skipped[name] = f"{type(error).__name__}: {' '.join(str(error).split())[:150]}"
            continue
        try:
            assert_cast_and_split(tmp_path / name, tmp_path / f"{name}.out")
        except Exception as error:
            failed[name] = error
    print(f"built {len(CAUSAL) - len(skipped)} of {len(CAUSAL)}; skipped:", json.dumps(skipped, indent=1))
    assert failed == {}
    assert len(skipped) < 0.2 * len(CAUSAL) and skipped.keys().isdisjoint(families()), skipped


@pytest.mark.parametrize("format", ["safetensors", "pytorch"])
@pytest.mark.parametrize("name", OTHERS)
def test_transformers_loads_other_kinds_of_model_once_cast_and_split(tmp_path, out, name, format):
    model = build(name, OTHERS[name])
    model.save_pretrained(tmp_path / name)
    assert_cast_and_split(tmp_path / name, out, format)
    assert_equal(reloaded(model, out).state_dict(), as_bf16(model.state_dict()))


@pytest.mark.parametrize("format", ["safetensors", "pytorch"])
def test_a_diffusion_model_keeps_diffusers_names(tmp_path, out, format):
    source, config = tmp_path / "unet", {"_class_name": "UNet2DModel", "_diffusers_version": "0.35.0"}
    source.mkdir()
    tensors = {f"down_blocks.{i}.conv.weight": torch.randn(4, 4, 3, 3) for i in range(6)}
    save_file(tensors, source / "diffusion_pytorch_model.safetensors")
    (source / "config.json").write_text(json.dumps(config))
    assert npar.inspect(source).model_type == "UNet2DModel"
    assert_cast_and_split(source, out, format)
    assert read_json(out / "config.json") == config
    assert all(path.name.startswith(("diffusion_pytorch_model", "config")) for path in out.iterdir())


@pytest.mark.parametrize(
    "layout",
    [
        npar.HuggingFace(max_file_size="20kB"),
        npar.HuggingFace("pytorch"),
        npar.HuggingFace("pytorch", "20kB"),
    ],
    ids=str,
)
def test_diffusers_loads_what_is_converted_or_saved(tmp_path, out, layout):
    diffusers = pytest.importorskip("diffusers")
    blocks = {"down_block_types": ["AttnDownBlock2D"], "up_block_types": ["UpBlock2D"]}
    model = scrambled(diffusers.UNet2DModel(8, block_out_channels=[8], norm_num_groups=2, **blocks), 0)
    expected = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    model.save_pretrained(tmp_path / "unet")
    npar.convert(tmp_path / "unet", out, layout, dtype="bf16", fsync=False)
    npar.load_into(scrambled(model, 1), tmp_path / "unet")
    npar.save_shard(model, tmp_path / "saved", to=layout, dtype="bf16", fsync=False)
    for folder in out, tmp_path / "saved":
        loaded = diffusers.UNet2DModel.from_pretrained(
            folder, torch_dtype=torch.bfloat16, use_safetensors=layout.format == "safetensors"
        )
        assert_equal(loaded.state_dict(), as_bf16(expected))


def odd_tensors():
    generator = torch.Generator().manual_seed(0)
    shapes = {
        "conv.weight": (4, 3, 2, 2, 2),
        "fc.weight": (6, 40),
        "layer_scale": (6,),
        "gain": (),
        "none": (0, 3),
    }
    tensors = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    return tensors | {"bn.num_batches_tracked": torch.tensor(7), "mask": torch.tensor([True, False])}


def write(form, tensors, folder):
    """Returns the path that a user would give."""
    folder.mkdir()
    if form in ("unknown type", "no config"):
        save_file(tensors, folder / "model.safetensors")
        if form == "unknown type":
            (folder / "config.json").write_text('{"model_type": "novel", "num_hidden_layers": [1, 2]}')
        return folder
    if form == "safetensors file":
        save_file(tensors, folder / "ema.safetensors")
        return folder / "ema.safetensors"
    run = {"model": tensors, "optimizer": {"state": {0: {"exp_avg": torch.ones(2)}}}, "epoch": 3}
    torch.save(run if form == "wrapped torch file" else tensors, folder / "last.pt")
    return folder / "last.pt"


FORMS = ["unknown type", "no config", "safetensors file", "torch file", "wrapped torch file"]


@pytest.mark.parametrize("form", FORMS)
def test_every_job_works_by_name(cli, tmp_path, out, form):
    tensors = odd_tensors()
    source = write(form, tensors, tmp_path / "source")
    report = npar.inspect(source, fingerprint=True)
    assert report.parameters == sum(tensor.numel() for tensor in tensors.values())
    assert sorted(report.left_out) == (
        ["epoch in last.pt", "optimizer in last.pt"] if form == "wrapped torch file" else []
    )
    assert "fc.weight" in cli.ok("inspect", source, "--tensors").out
    assert_equal(
        {n: lazy[...] for n, lazy in npar.open_checkpoint(source, framework="torch").items()}, tensors
    )
    assert_equal(npar.load_shard(source, framework="torch"), tensors)

    for format in ("safetensors", "pytorch"):
        cli.convert(source, out, "--format", format, "--max-file-size", 400, "--overwrite")
        assert_equal(stored(out), tensors)
        assert (out / "config.json").exists() == (form == "unknown type")
        assert npar.verify(source, out)
        assert npar.inspect(out, fingerprint=True).fingerprint == report.fingerprint
    cli.convert(source, tmp_path / "cast", "--dtype", "bf16")
    assert_equal(stored(tmp_path / "cast"), as_bf16(tensors))

    tensors["fc.weight"][2, 5] += 1
    del tensors["gain"]
    differences = npar.verify(source, write(form, tensors, tmp_path / "other")).differences
    assert sorted(one.name for one in differences) == ["fc.weight", "gain"]


@pytest.mark.parametrize("to", ["neuron", "megatron"])
@pytest.mark.parametrize("form", FORMS)
def test_a_layout_that_needs_roles_says_what_would_give_them(cli, tmp_path, out, form, to):
    advice = ["'novel'", "register_family", "docs/models.md"] if form == "unknown type" else ["--config"]
    cli.refuses(write(form, odd_tensors(), tmp_path / "source"), out, "--to", to, naming=[to, *advice])


def test_a_wrapper_that_renames_its_language_models_layers_goes_by_name(tiny_checkpoint, out):
    source = tiny_checkpoint()
    config = read_json(source / "config.json")
    edit_json(source / "config.json", *config, model_type="wrapper", text_config=config)
    renamed = {
        f"language_model.{n.replace('layers', 'blocks')}": x.clone() for n, x in stored(source).items()
    }
    save_file(renamed, source / "model.safetensors")
    assert_cast_and_split(source, out)


def test_packed_weights_are_copied_but_not_cast(cli, tmp_path, out):
    tensors = {"fc.qweight": torch.arange(8, dtype=torch.int32), "fc.scales": torch.rand(8)}
    source = write("unknown type", tensors, tmp_path / "source")
    edit_json(source / "config.json", quantization_config={"quant_method": "gptq"})
    cli.refuses(source, out, "--dtype", "bf16", naming=["gptq"])
    cli.convert(source, out, "--format", "pytorch")
    assert_equal(stored(out), tensors)


def test_a_config_that_has_a_table_is_still_checked(cli, tiny_checkpoint, out):
    source = tiny_checkpoint()
    edit_json(source / "config.json", intermediate_size=50)
    cli.refuses(source, out, "--dtype", "fp16", naming=["intermediate_size=50"])


def trained(base, folder, **options):
    """Saves a random adapter, and returns the model that PEFT merges it into."""
    peft = pytest.importorskip("peft")
    adapted = peft.get_peft_model(base, peft.LoraConfig(r=4, lora_alpha=6, **options))
    torch.manual_seed(0)
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data.normal_(std=0.3)
    adapted.save_pretrained(folder)
    return adapted.merge_and_unload()


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("dora", [False, True])
@pytest.mark.parametrize(
    ("name", "auto", "options"),
    [
        ("t5", OTHERS["t5"], {"target_modules": ["q", "v", "wi", "wo"]}),
        ("bert", OTHERS["bert"], {"target_modules": ["query", "dense"], "use_rslora": True}),
        ("bert", "AutoModel", {"target_modules": ["key"], "bias": "all"}),
        ("bert", "AutoModelForSequenceClassification", {"target_modules": ["value"], "task_type": "SEQ_CLS"}),
        ("whisper", OTHERS["whisper"], {"target_modules": ["conv1", "conv2", "k_proj", "fc1"]}),
        ("openai-gpt", "AutoModelForCausalLM", {"target_modules": ["c_attn", "c_proj", "c_fc"]}),  # [in, out]
        ("gpt_neox", "AutoModelForCausalLM", {"target_modules": "all-linear"}),
        ("vit", "AutoModel", {"target_modules": ["projection"]}),
        ("llava", "AutoModelForImageTextToText", {"target_modules": "all-linear"}),
        ("qwen2_vl", "AutoModelForImageTextToText", {"target_modules": ["q_proj", "qkv"]}),
    ],
)
def test_an_adapter_is_merged_as_peft_merges_it(tmp_path, out, name, auto, options, dora):
    base = build(name, auto)
    base.save_pretrained(tmp_path / "base")
    expected = trained(base, tmp_path / "adapter", use_dora=dora, **options)
    npar.convert(tmp_path / "base", out, merge_adapter=tmp_path / "adapter", fsync=False)
    torch.testing.assert_close(reloaded(expected, out).state_dict(), expected.state_dict())


def test_an_adapter_of_modules_split_on_loading_needs_the_base_under_those_names(cli, tmp_path, out):
    base = build("nomic_bert", "AutoModel")
    base.save_pretrained(tmp_path / "base")
    base.save_pretrained(tmp_path / "renamed", save_original_format=False)
    expected = trained(base, tmp_path / "adapter", target_modules=["k_proj"])
    merge = "--merge-adapter", tmp_path / "adapter"
    cli.refuses(tmp_path / "base", out, *merge, naming=["self_attn.k_proj", "save_original_format=False"])
    cli.convert(tmp_path / "renamed", out, *merge)
    torch.testing.assert_close(reloaded(expected, out).state_dict(), expected.state_dict())


def test_metadata_travels_between_safetensors_files(tmp_path, out):
    from safetensors import safe_open

    own = {"lora_adapter_metadata": '{"lora_alpha": 32}', "ss_network_alpha": "16"}
    source = tmp_path / "pytorch_lora_weights.safetensors"
    save_file({"a": torch.ones(300), "b": torch.ones(300)}, source, {**own, "sshs_model_hash": "f00d"})
    report = npar.convert(source, out, npar.HuggingFace(max_file_size=600), dtype="bf16")
    assert list(report.left_out) == [f"sshs_model_hash in {source.name}"]
    written = [safe_open(path, "pt").metadata() for path in out.glob("*.safetensors")]
    assert written == [{**own, "format": "pt"}] * 2
    with pytest.warns(npar.CheckpointWarning, match=r"lora_adapter_metadata.* is left out"):
        npar.convert(source, tmp_path / "torch", npar.HuggingFace("pytorch"))


def test_weights_under_a_composer_state_open_and_a_pickled_module_is_named(tmp_path):
    net = torch.nn.Linear(2, 2)
    torch.save({"state": {"model": net.state_dict(), "timestamp": 3}, "rng": []}, tmp_path / "composer.pt")
    assert set(npar.open_checkpoint(tmp_path / "composer.pt")) == {"weight", "bias"}
    torch.save({"model": net, "epoch": 1}, tmp_path / "whole.pt")
    with pytest.raises(npar.CheckpointError, match=r"only model in whole.pt.*save its state_dict"):
        npar.inspect(tmp_path / "whole.pt")


def test_a_pipeline_and_a_folder_with_only_a_config_are_named(tmp_path):
    (tmp_path / "unet").mkdir()
    (tmp_path / "unet/config.json").write_text("{}")
    (tmp_path / "model_index.json").write_text("{}")
    with pytest.raises(npar.CheckpointError, match=r"diffusers pipeline.*: unet"):
        npar.inspect(tmp_path)
    with pytest.raises(npar.CheckpointError, match="save or download did not finish"):
        npar.inspect(tmp_path / "unet")


@pytest.mark.parametrize("name", ["bert", "whisper"])
def test_a_lightning_checkpoint_gives_the_model_that_its_module_held(tmp_path, out, name):
    model, path = build(name, OTHERS[name]), tmp_path / "run/last.ckpt"
    model.config.save_pretrained(path.parent)
    module = torch.nn.ModuleDict({"model": model})
    torch.save({"pytorch-lightning_version": "2.5.0", "state_dict": module.state_dict()}, path)
    npar.convert(path, out)
    assert stored(out).keys() == model.state_dict().keys()
    assert_equal(reloaded(model, out).state_dict(), model.state_dict())
    module["probe"] = torch.nn.Linear(2, 2)
    torch.save({"pytorch-lightning_version": "2.5.0", "state_dict": module.state_dict()}, path)
    with pytest.warns(npar.CheckpointWarning, match="under model., probe., and their names are kept"):
        npar.convert(path, tmp_path / "both")


@pytest.mark.parametrize(("name", "auto"), [("llama", "AutoModelForCausalLM"), ("bert", OTHERS["bert"])])
def test_a_lone_file_takes_its_folders_config_only_if_it_is_that_model(tmp_path, out, name, auto):
    model, folder = build(name, auto), tmp_path / "model"
    model.save_pretrained(folder)
    save_file({"v_head.summary.weight": torch.ones(1, 8)}, folder / "value_head.safetensors")
    npar.convert(folder / "value_head.safetensors", out, dtype="bf16")
    assert [path.name for path in out.iterdir()] == ["model.safetensors"]
    (folder / "ema.safetensors").write_bytes((folder / "model.safetensors").read_bytes())
    npar.convert(folder / "ema.safetensors", tmp_path / "ema")
    assert_equal(reloaded(model, tmp_path / "ema").state_dict(), model.state_dict())


def test_a_variants_index_is_not_called_another_copy(tmp_path, out):
    build("llama").save_pretrained(tmp_path / "model", variant="fp16", max_shard_size="20kB")
    assert list((tmp_path / "model").glob("*.index.fp16.json"))
    assert not npar.convert(tmp_path / "model", out).left_out


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize(
    "name", [*OTHERS, "cohere", "opt", "gpt_neox", "phimoe", "granitemoe", "granitemoe_swa", "jamba", "vit"]
)
def test_a_model_with_no_table_gets_its_names_in_memory_for_fsdp(tmp_path, out, name):
    model = build(name, {**OTHERS, "vit": "AutoModel"}.get(name, "AutoModelForCausalLM"))
    model.save_pretrained(tmp_path / "saved")
    npar.convert(tmp_path / "saved", out, "dcp", fsync=False)
    state = {key: torch.zeros_like(tensor) for key, tensor in model.state_dict().items()}
    dcp.load({"model": state}, checkpoint_id=out)
    assert_equal(state, model.state_dict())
    if name not in ("phimoe", "jamba"):  # whose experts are fused
        assert npar.verify(tmp_path / "saved", out) and npar.verify(out, tmp_path / "saved")


def test_verify_compares_a_tied_name_that_one_side_stores(tmp_path, out):
    model = build("cohere")
    model.save_pretrained(tmp_path / "saved")
    model.config.save_pretrained(out)
    torch.save(model.state_dict() | {"lm_head.weight": model.lm_head.weight * 2}, out / "pytorch_model.bin")
    (difference,) = npar.verify(tmp_path / "saved", out).differences
    assert (difference.name, difference.kind) == ("lm_head.weight", "values")


@pytest.mark.parametrize("name", ["llava", "gemma3"])
def test_a_multimodal_models_names_on_disk_are_warned_of_for_fsdp(tmp_path, out, name):
    model = build(name, "AutoModelForImageTextToText")
    model.save_pretrained(tmp_path / "saved")
    with pytest.warns(npar.CheckpointWarning, match="convert a torch.save"):
        npar.convert(tmp_path / "saved", out, "dcp")
    torch.save(model.state_dict(), tmp_path / "saved/state.pt")
    npar.convert(tmp_path / "saved/state.pt", tmp_path / "advised", "dcp", config=tmp_path / "saved")
    keys = dcp.FileSystemReader(tmp_path / "advised").read_metadata().planner_data
    assert {path[1] for path in keys.values()} == model.state_dict().keys()
