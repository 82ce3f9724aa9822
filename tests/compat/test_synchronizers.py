"""Both synchronizers on real megatron-core, against transformers' logits and files."""

import functools
import json
import logging
import shutil
from argparse import Namespace
from unittest import mock

import numpy as np
import pytest

import neuronpar as npar
from tests.support import reference
from tests.support.ranks import run_on_ranks

torch = pytest.importorskip("torch")
pytest.importorskip("megatron")
pytest.importorskip("transformers")
pytestmark = pytest.mark.torch

from safetensors.torch import save_file  # noqa: E402

from tests.compat import tiny_models  # noqa: E402
from tests.support import megatron_cpu  # noqa: E402

GROUPED = {"spec": "te", "grouped_gemm": True}
CASES = {
    1: [
        ("llama", {}),
        ("qwen2-tied", {"spec": "te", "padded_vocab_size": 64}),
        ("mixtral", {}),
        ("deepseek", GROUPED),
    ],
    2: [
        ("llama", {"tp": 2, "spec": "te", "padded_vocab_size": 128}),  # rank 1 has only padding
        ("llama", {"max_shard_size": "10KB"}),  # two replicas
        ("llama-biases", {"tp": 2, "add_bias_linear": True, "max_shard_size": "10KB", "num_hf_saver": 1}),
        ("qwen2-tied", {"pp": 2}),
        ("qwen3-one-group", {"tp": 2, "padded_vocab_size": 64}),
        ("qwen3-one-group", {"pp": 2, "decoder_first_pipeline_num_layers": 1}),
        ("mixtral", {"tp": 2}),
        ("qwen2-moe", {"tp": 2, "ep": 2, "etp": 1}),
        ("qwen3-moe", {"etp": 2}),
        ("qwen3-moe", {"ep": 2, **GROUPED}),
        ("qwen3-moe-stacked", {"tp": 2, **GROUPED}),
        ("mixtral-stacked", {"ep": 2}),
        ("deepseek", {"tp": 2, "ep": 2, "etp": 1, **GROUPED}),
    ],
    4: [
        ("qwen2-tied", {"tp": 4, "padded_vocab_size": 64}),
        ("qwen2-tied", {"tp": 2, "pp": 2, "spec": "te"}),
        ("qwen3-moe", {"tp": 2, "ep": 2, "max_shard_size": "20KB", "num_hf_saver": 3}),
    ],
}


def launch(function, ranks, *args):
    return run_on_ranks(function, ranks, *args, preload=megatron_cpu.PRELOAD)


def build(kind, folder, model=None, **options):
    args = megatron_cpu.arguments(folder, **options)
    if model is None:
        megatron_cpu.initialize(args)
    provider = functools.partial(megatron_cpu.build_model, args) if model is None else lambda *ends: model
    return kind(folder, provider, args=args)


def imported(folder, **options):
    importer = build(npar.HF2MGSynchronizer, folder, **options)
    importer.sync_params()
    return importer


def export(folder, output, model=None, **options):
    exporter = build(npar.MG2HFSynchronizer, folder, model, **options)
    exporter.sync_params()
    exporter.check_and_save(output)
    return exporter


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for name in tiny_models.CONFIGS:
        tiny_models.save(name, root / name, max_shard_size="20KB" if "qwen" in name else "1GB")
    for name in ("qwen3-moe", "mixtral"):  # transformers 4 ignores the option
        tiny_models.save(name, root / f"{name}-stacked", save_original_format=False)
    return root


@torch.inference_mode()
def there_and_back(models, cases, output):
    results = []
    for at, (name, options) in enumerate(cases):
        importer = imported(models / name, **options)
        model = importer._mgmodel
        assert not [key for key, tensor in megatron_cpu.weights(model).items() if tensor.isnan().any()]
        if model.pre_process:
            rows = model.embedding.word_embeddings.weight
            assert not rows[max(50 - importer.tp_rank * len(rows), 0) :].any()
        results.append(megatron_cpu.logits(model, importer.args))
        export(models / name, output / str(at), model, **options)
    return results


@pytest.fixture(scope="module")
def runs(models, tmp_path_factory):
    @functools.cache
    def run(ranks):
        output = tmp_path_factory.mktemp("exported")
        return launch(there_and_back, ranks, models, CASES[ranks], output), output

    return run


@pytest.mark.parametrize(
    ("ranks", "at"),
    [
        pytest.param(ranks, at, id=f"{ranks}-{name}-{'-'.join(options)}")
        for ranks, cases in CASES.items()
        for at, (name, options) in enumerate(cases)
    ],
)
def test_import_gives_the_logits_and_export_the_files(models, runs, ranks, at):
    (name, options), (logits, output) = CASES[ranks][at], runs(ranks)
    original, exported = models / name.removesuffix("-stacked"), output / str(at)
    tiny_models.assert_same_files(exported, original)
    assert (exported / "model.safetensors.index.json").exists() == ("max_shard_size" in options)
    expected = megatron_cpu.hf_logits(original)
    for theirs in [megatron_cpu.hf_logits(exported), *(each[at] for each in logits)]:
        np.testing.assert_allclose(theirs, expected, rtol=0, atol=1e-5)


def save_then_export_in_another_layout(folder, root):
    importer = imported(folder, tp=2, ep=2, etp=1, debug=True)
    importer.check_and_save(root / "megatron")
    exporter = export(root / "megatron", root / "hf", pp=2, load=root / "megatron")
    return megatron_cpu.logits(exporter._mgmodel, exporter.args)


def test_a_saved_import_loads_into_megatron_and_exports(models, tmp_path):
    for earlier in ("release", "iter_0000001"):
        (tmp_path / "megatron" / earlier / "stale").mkdir(parents=True)
    shutil.copytree(models / "qwen2-tied", tmp_path / "hf")  # several files and an index
    logits, _ = launch(save_then_export_in_another_layout, 2, models / "qwen3-moe", tmp_path)
    np.testing.assert_allclose(logits, megatron_cpu.hf_logits(models / "qwen3-moe"), rtol=0, atol=1e-5)
    assert (tmp_path / "megatron/latest_checkpointed_iteration.txt").read_text() == "release"
    assert {path.name for path in (tmp_path / "megatron").iterdir() if path.is_dir()} == {
        "release",
        "iter_0000001",
    }
    assert not (tmp_path / "megatron/release/stale").exists()
    assert npar.verify(tmp_path / "megatron", models / "qwen3-moe")
    assert [path.name for path in (tmp_path / "hf").glob("*model*")] == ["model.safetensors"]
    tiny_models.assert_same_files(tmp_path / "hf", models / "qwen3-moe")


REFERENCE = {
    "llama-padded-tp2-dist": {"tp": 2, "padded_vocab_size": 256},
    "te-deepseekv3-tp2-ep2-dist": {"tp": 2, "ep": 2, "etp": 1, **GROUPED},
}


def export_reference_cases(output):
    rank = torch.distributed.get_rank()
    for name, options in REFERENCE.items():
        case = reference.ROOT / "megatron" / name
        quantized = variant(
            case / "hf", output / f"{name}-{rank}", quantization_config={"quant_method": "fp8"}
        )
        export(quantized, output / name, load=case / "sharded", params_dtype=torch.bfloat16, **options)


def test_checkpoints_that_megatron_wrote_export_bit_for_bit(tmp_path):
    launch(export_reference_cases, 2, tmp_path)
    for name in REFERENCE:
        tiny_models.assert_same_files(tmp_path / name, reference.ROOT / "megatron" / name / "hf")
        assert "quantization_config" not in json.loads((tmp_path / name / "config.json").read_text())


def with_few_args(folder, output):
    full = megatron_cpu.arguments(folder, tp=2)
    megatron_cpu.initialize(full)
    model, args = (
        megatron_cpu.build_model(full),
        Namespace(num_layers=2, num_attention_heads=4, num_query_groups=2),
    )
    npar.HF2MGSynchronizer(folder, lambda first, last: model, args=args).sync_params()
    exporter = npar.MG2HFSynchronizer(folder, lambda first, last: model, args=args)
    exporter.sync_params()
    exporter.check_and_save(output)


def test_three_args_are_enough(models, tmp_path):
    launch(with_few_args, 2, models / "llama", tmp_path)
    tiny_models.assert_same_files(tmp_path, models / "llama")


def variant(source, folder, tensors=None, **config):
    """A copy of a checkpoint with some tensors replaced, or removed where None, and config values changed."""
    folder.mkdir(exist_ok=True)
    weights = tiny_models.stored(source) | (tensors or {})
    save_file(
        {key: value for key, value in weights.items() if value is not None}, folder / "model.safetensors"
    )
    (folder / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | config))
    return folder


def refuse_imports(models, scratch):
    llama, up = models / "llama", "model.layers.1.mlp.up_proj.weight"
    huge = variant(llama, scratch / "huge", {up: torch.full((48, 32), 7e4)})
    unshared = {"moe_shared_expert_intermediate_size": None}
    for error, message, folder, options in [
        (KeyError, f"has no tensor {up}", variant(llama, scratch / "a", {up: None}), {}),
        (npar.CheckpointError, r"is \[48, 31\] in", variant(llama, scratch / "b", {up: torch.ones(48, 31)}), {}),
        (npar.CheckpointError, "quantized", variant(llama, scratch / "c", {f"{up}_scale_inv": torch.ones(1)}), {}),
        (npar.CheckpointError, "but are tied", variant(llama, scratch / "d", tie_word_embeddings=True), {}),
        (npar.CheckpointError, "but are tied", llama, {"untie_embeddings_and_output_weights": False}),
        (npar.CheckpointError, f"{up}.* beyond the range", huge, {"params_dtype": torch.float16}),
        (npar.LayoutError, "48 rows, too few for 50", llama, {"padded_vocab_size": 48}),
        (npar.LayoutError, r"up_proj.weight and .*fc1.*\[96, 32\].*\[128, 32\]", llama, {"ffn_hidden_size": 64}),
        (npar.LayoutError, "4 heads in 1 groups", llama, {"num_query_groups": 1}),
        (npar.LayoutError, "no place for .*q_proj.bias", models / "qwen2-tied", {"add_qkv_bias": False}),
        (npar.LayoutError, "nothing for .*q_layernorm.weight", llama, {"qk_layernorm": True}),
        (npar.LayoutError, "no place for .*shared", models / "qwen2-moe", unshared),
    ]:  # fmt: skip
        with pytest.raises(error, match=message):
            imported(folder, **options)

    importer = build(npar.HF2MGSynchronizer, llama)
    importer.args.num_layers = 1
    with pytest.raises(npar.LayoutError, match=r"holds layers \[0, 1\], but args give it \[0\]"):
        importer.sync_params()
    with pytest.raises(ValueError, match="not one of the Hugging Face model's"):
        importer.load_tensor(torch.ones(1))
    with pytest.raises(FileNotFoundError, match="no weights"):
        npar.HF2MGSynchronizer(scratch, args=importer.args)
    with pytest.raises(ImportError, match="pass args="):
        npar.HF2MGSynchronizer(llama)

    importer = build(npar.HF2MGSynchronizer, llama, debug=True)
    importer.set_preprocess_state()
    with pytest.raises(SystemError, match="NaN remains in decoder"):
        importer.check_and_save(scratch / "out")
    importer.debug = False
    with mock.patch.object(logging.Logger, "warning") as warning:
        importer.check_and_save(scratch / "out")
    unfilled, unread = (call.args[0] % call.args[1:] for call in warning.call_args_list[:2])
    assert "copied nothing into decoder.layers.0" in unfilled and "no rank read lm_head.weight" in unread

    importer = imported(llama, dryrun=True)
    importer.check_and_save(scratch / "dry")
    export(llama, scratch / "dry", dryrun=True, load=scratch / "absent")
    assert all(tensor.isnan().all() for tensor in megatron_cpu.weights(importer._mgmodel).values())
    assert not (scratch / "dry").exists()


def test_import_refuses_what_would_give_wrong_weights(models, tmp_path):
    launch(refuse_imports, 1, models, tmp_path)


def refuse_exports(models, scratch):
    """Both ranks must raise, whichever has the fault."""
    for name, options, key, message in [
        ("llama", {"tp": 2}, "decoder.final_layernorm.weight", "model.norm.weight"),
        ("qwen2-tied", {"pp": 2}, "output_layer.weight", "model.embed_tokens.weight"),
    ]:
        importer = imported(models / name, **options)
        if importer.rank == 1:
            megatron_cpu.weights(importer._mgmodel)[key][3] += 1
        with pytest.raises(
            npar.SyncError, match=f"{message}: its copies differ: .* rank 0 against .* rank 1"
        ):
            export(models / name, scratch / "out", importer._mgmodel, **options)

    folder = models / "llama"
    exporter = build(npar.MG2HFSynchronizer, folder, imported(folder, tp=2)._mgmodel, tp=2)
    with pytest.raises(ValueError, match=r"do not hold all of model\.embed_tokens"):
        exporter.check_and_save(scratch / "out")
    with mock.patch.object(exporter, "set_preprocess_state", wraps=exporter.set_preprocess_state) as hook:
        hook.side_effect = (lambda **models: None) if exporter.rank else None
        exporter.sync_params()
    with pytest.raises(ValueError, match=r"do not hold all of model\.embed_tokens"):
        exporter.check_and_save(scratch / "out")
    assert not (scratch / "out").exists()
    exporter.sync_params()
    with pytest.raises(npar.SyncError if exporter.rank else npar.OutputError, match=r"config\.json"):
        exporter.check_and_save(folder / "config.json/out")
    with pytest.raises(npar.CheckpointError, match="no torch_dist checkpoint"):
        export(folder, scratch / "out", load=folder)


def test_export_refuses_incomplete_or_conflicting_ranks(models, tmp_path):
    launch(refuse_exports, 2, models, tmp_path)


def _build_with_own_code(folder, trusted):
    args = megatron_cpu.arguments(folder)
    megatron_cpu.initialize(args)
    args.trust_remote_code = trusted
    npar.HF2MGSynchronizer(folder, functools.partial(megatron_cpu.build_model, args), args=args)


def test_a_folders_code_runs_only_if_the_args_trust_it(models, tmp_path, monkeypatch):
    folder = shutil.copytree(models / "llama", tmp_path / "model")
    (folder / "own.py").write_text("raise RuntimeError('the code ran')")
    config = json.loads((folder / "config.json").read_text()) | {"auto_map": {"AutoConfig": "own.Config"}}
    (folder / "config.json").write_text(json.dumps(config))
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    launch(_build_with_own_code, 1, folder, False)
    with pytest.raises(RuntimeError, match="the code ran"):
        launch(_build_with_own_code, 1, folder, True)
