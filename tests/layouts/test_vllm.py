"""The vllm layout, with neither vLLM nor torch. The digests were taken from vLLM's own classes."""

import json
import shutil
import struct
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import neuronpar as npar
from neuronpar import VLLM, Rank
from neuronpar.cli import main
from neuronpar.formats import safetensors
from neuronpar.layouts.vllm.classes import CLASSES
from neuronpar.models import Model
from neuronpar.testing.generate import generate
from tests.live.helpers import assert_same, assert_untouched, blank, files_of
from tests.support import vllm_cases
from tests.support.vllm_cases import ENGINES, RECORDED

DIGESTS = json.loads(RECORDED.read_text())
CASES = dict.fromkeys(
    [(name, case) for name, engine in ENGINES.items() for case in engine.cases]
    + [("tp4", name) for name in CLASSES]
)
SCALE = "model.layers.0.self_attn.attn._k_scale"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vllm")
    return lambda case: (
        folder / case if (folder / case).exists() else vllm_cases.generate(folder / case, case)
    )


def written(source, folder, layout):
    npar.convert(source, folder, to=layout, fsync=False)
    return folder


def rewrite(path, change):
    """Saves a file's tensors again as an engine would, with no metadata. `change` gives them by file name."""
    data = path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    del header["__metadata__"]
    tensors = {name: (one, data[start:][slice(*one["data_offsets"])]) for name, one in header.items()}
    for file, kept in change(tensors).items():
        header, body = {}, b""
        for name, (fields, own) in kept.items():
            header[name] = {**fields, "data_offsets": [len(body), len(body) + len(own)]}
            body += own
        text = json.dumps(header).encode()
        path.with_name(file).write_bytes(len(text).to_bytes(8, "little") + text + body)


@pytest.mark.parametrize(("engine", "case"), CASES)
def test_ranks_have_what_vllms_classes_had(engine, case, source):
    layout = ENGINES[engine].layout
    ranks = layout.ranks(Model(vllm_cases.config(case)))
    shards = (npar.load_shard(source(case), layout, rank) for rank in ranks)
    assert vllm_cases.joined(map(vllm_cases.digest, shards)) == DIGESTS[engine][case]


@pytest.mark.parametrize(
    ("engine", "case"),
    [
        (name, case)
        for name, (layout, cases) in ENGINES.items()
        for case in cases
        if layout.width == layout.tp
    ],
)
def test_files_tell_their_sizes_and_are_also_what_ranks_save(engine, case, source, tmp_path):
    layout, hf = ENGINES[engine].layout, source(case)
    files = written(hf, tmp_path / "files", layout)
    assert npar.inspect(files).layout == layout
    assert npar.verify(hf, files)
    for rank in layout.ranks(Model.from_config(hf)):
        shard = npar.load_shard(hf, layout, rank)
        npar.save_shard(shard, tmp_path / "saved", layout, rank, hf, collective=False, save_id=1, fsync=False)
    assert files_of(tmp_path / "saved") == files_of(files)


def test_a_file_has_the_first_of_a_tensors_names_and_scales_of_one(source, tmp_path):
    assert (
        main(["convert", str(source("qwen3_moe+tied")), str(tmp_path), "--to=vllm", "--tp=2", "--ep=2"]) == 0
    )
    path = tmp_path / "model-rank-1-part-0.safetensors"
    views = safetensors.read(str(path))
    assert {"lm_head.weight", "model.layers.0.mlp.experts.gate.weight"} <= views.keys()
    assert not {"model.embed_tokens.weight", "model.layers.0.mlp.gate.weight"} & views.keys()
    assert views["model.layers.0.mlp.experts.routed_experts.w13_weight"].shape == (3, 32, 32)
    assert views[SCALE].shape == () and struct.unpack_from("<f", path.read_bytes(), views[SCALE].offset) == (
        1,
    )


def test_an_engines_files_are_read_in_any_number_of_parts_and_its_experts_are_spoken_of(source, tmp_path):
    files = written(source("mixtral"), tmp_path / "files", VLLM())

    def split(tensors):
        tensors[SCALE] = tensors[SCALE][0], struct.pack("<f", 0.5)
        return {f"model-rank-0-part-{i}.safetensors": dict([one]) for i, one in enumerate(tensors.items())}

    rewrite(files / "model-rank-0-part-0.safetensors", split)
    with pytest.warns(npar.CheckpointWarning):
        report = npar.convert(files / "model-rank-0-part-11.safetensors", tmp_path / "back", fsync=False)
    scales, experts = report.warnings
    assert SCALE in scales and "as its kernels hold them" in experts and SCALE in report.left_out
    assert npar.verify(source("mixtral"), tmp_path / "back")


@pytest.mark.parametrize(("case", "doubts"), [("llama", 0), ("phi3", 1), ("glm4", 1)])
def test_a_dense_models_files_are_doubted_only_where_vllm_has_two_cuts(
    case, doubts, source, tmp_path, recwarn
):
    for path in sorted(written(source(case), tmp_path, VLLM(tp=2)).glob("*.safetensors")):
        rewrite(path, lambda tensors, path=path: {path.name: tensors})
    assert npar.verify(source(case), tmp_path)
    assert ["gate_up_proj" in str(one.message) for one in recwarn] == [True] * doubts


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda at: at("pp-0-tp-0").unlink(), r"lacks model-pp-0-tp-0-part-\*"),
        (lambda at: [at(f"pp-{pp}-tp-1").unlink() for pp in (0, 1)], "lacks model-pp-0-tp-1.*tp=2 and pp=2"),
        (lambda at: [at(f"pp-1-tp-{tp}").unlink() for tp in (0, 1)], "missing from the checkpoint"),
        (lambda at: shutil.copy(at("pp-0-tp-0"), at("pp-0-tp-0", 1)), "is in both"),
        (lambda at: shutil.copy(at("pp-0-tp-0"), at("rank-0")), "of two saves"),
    ],
)
def test_lost_and_stale_files_are_refused(damage, message, source, tmp_path):
    files = written(source("qwen3"), tmp_path, VLLM(tp=2, pp=2))
    damage(lambda stem, part=0: files / f"model-{stem}-part-{part}.safetensors")
    with pytest.raises(npar.CheckpointError, match=message):
        npar.open_checkpoint(files)


def test_what_data_parallel_ranks_saved_over_one_another_is_refused(source, tmp_path):
    files = written(source("qwen3_moe"), tmp_path, VLLM(tp=2, ep=2))
    (files / "model-rank-1-part-0.safetensors").unlink()
    whole = written(source("qwen3_moe"), tmp_path / "whole", VLLM()) / "model-rank-0-part-0.safetensors"
    half = {}
    rewrite(files / whole.name, lambda own: half.update((n, own[n]) for n in own if "routed" in n) or {})
    rewrite(whole, lambda own: {whole.name: own | half})
    with pytest.raises(npar.CheckpointError, match=r"96 of the 192 rows.*data-parallel ranks"):
        npar.open_checkpoint(whole.parent)


def test_overwriting_leaves_no_file_of_other_sizes(source, tmp_path):
    written(source("qwen3"), tmp_path, VLLM(tp=2, pp=2))
    npar.convert(source("qwen3"), tmp_path, to="vllm", overwrite=True, fsync=False)
    assert sorted(files_of(tmp_path)) == ["config.json", "model-rank-0-part-0.safetensors"]


def test_one_name_of_each_tensor_is_enough_and_scales_are_left_alone(source):
    hf, place = source("deepseek_v3"), (VLLM(tp=2, ep=2), Rank(tp=1))
    expected = npar.load_shard(hf, VLLM(tp=2, ep=2), Rank(tp=1, ep=1))
    expected = {name: one for name, one in expected.items() if "mla_attn" not in name}
    state, scale = blank(expected), np.array(0.5, np.float32)
    npar.load_into({**state, "model.layers.0.self_attn.mla_attn.mla_attn._k_scale": scale}, hf, *place)
    assert_same(state, expected)
    assert scale == 0.5

    state = blank(expected)
    with pytest.raises(npar.LayoutError, match=r"unexpected: .*input_scale"):
        npar.load_into({**state, "model.layers.0.mlp.down_proj.input_scale": scale}, hf, *place)
    assert_untouched(state)


@pytest.mark.parametrize(
    ("layers", "pp", "counts"), [(61, 4, [15, 15, 16, 15]), (7, 4, [2, 2, 2, 1]), (5, 2, [3, 2]), (3, 1, [3])]
)
def test_the_stages_before_the_last_take_the_remainder(layers, pp, counts):
    model = Model(vllm_cases.config("llama") | {"num_hidden_layers": layers})
    assert [len(stage) for stage in VLLM(pp=pp).stages(model)] == counts


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tp": 4, "ep": 2}, "ep can be 1 or a multiple of 4"),
        ({"tp": 2, "etp": 1}, "etp=1 does not go with"),
        ({"ep": 2, "etp": 2}, "etp=2 does not go with"),
        ({"pp": 2, "layer_partition": "5"}, "each of pp=2 stages"),
        ({"pp": 2, "layer_partition": [2, 3]}, "must be text"),
    ],
)
def test_sizes_that_no_engine_has_are_refused(options, message):
    with pytest.raises(npar.LayoutError, match=message):
        VLLM(**options)


@pytest.mark.parametrize(
    ("case", "settings", "layout", "message"),
    [
        ("gpt_oss", {}, VLLM(), r"tensors for gpt_oss.*Sync\(target="),
        ("llama", {"architectures": ["LlamaModel"]}, VLLM(), "knows LlamaForCausalLM, and not LlamaModel"),
        ("deepseek_v3+tied", {}, VLLM(), "ignores tie_word_embeddings=True"),
        ("gemma2+untied", {}, VLLM(), "ignores tie_word_embeddings=False"),
        ("llama", {}, VLLM(tp=3), "tp can be 1, 2 or 4"),
        ("llama", {"num_attention_heads": 12, "num_key_value_heads": 3}, VLLM(tp=2), "nor is a multiple"),
        ("qwen3", {"num_attention_heads": 6, "vocab_size": 100}, VLLM(tp=6), "pads vocab_size=100 to 128"),
        ("llama", {}, VLLM(ep=2), "with no experts"),
        ("mixtral", {}, VLLM(ep=8), "with 6 experts"),
        ("qwen3_moe", {}, VLLM(etp=3), "does not divide over etp=3"),
        ("llama", {}, VLLM(pp=6), "pp can be at most 5"),
        ("llama", {}, VLLM(pp=2, layer_partition="2,2"), "has 4 layers, and the model 5"),
        ("mixtral", {}, VLLM(tp=2, ep=4), "named without the data-parallel rank"),
    ],
)
def test_a_model_that_does_not_fit_is_refused(case, settings, layout, message, tmp_path):
    hf = generate(tmp_path / "hf", vllm_cases.config(case) | settings)
    with pytest.raises(npar.LayoutError, match=message):
        written(hf, tmp_path / "files", layout)
    assert not (tmp_path / "files").exists()


@pytest.mark.parametrize(
    ("layout", "rank"),
    [(VLLM(tp=2, ep=4), Rank(tp=1)), (VLLM(tp=2, ep=2), Rank(ep=1)), (VLLM(tp=2, etp=4), Rank(tp=1))],
)
def test_a_rank_that_no_worker_has_is_refused(layout, rank, source):
    with pytest.raises(npar.LayoutError, match="data-parallel rank times 2, plus its tp"):
        npar.load_shard(source("mixtral"), layout, rank)


def test_fp8_is_dequantized_or_refused(source, tmp_path):
    name, fp8 = "model.layers.0.self_attn.o_proj.weight", tmp_path / "fp8"
    plain = npar.load_shard(source("llama"))
    quantized = {
        name: plain[name].astype(ml_dtypes.float8_e4m3fn),
        name + "_scale_inv": np.full((4, 4), 2, "f4"),
    }
    method = {"quant_method": "fp8", "weight_block_size": [8, 8]}
    npar.save_shard(
        plain | quantized, fp8, config=vllm_cases.config("llama") | {"quantization_config": method}
    )

    shard = npar.load_shard(fp8, "vllm", dtype="bf16")
    assert np.array_equal(shard[name], quantized[name].astype("f4") * 2)
    state = blank(shard)
    npar.load_into(state, fp8, "vllm")
    assert_same(state, shard)
    npar.convert(fp8, tmp_path / "plain", to="vllm", dtype="bf16", fsync=False)
    assert_same(npar.load_shard(tmp_path / "plain", "vllm"), shard)
    for call in (
        lambda: npar.load_shard(fp8, "vllm"),
        lambda: npar.load_into(shard | quantized, fp8, "vllm"),
        lambda: npar.convert(fp8, tmp_path / "files", to="vllm"),
    ):
        with pytest.raises(npar.LayoutError, match="--dtype bf16"):
            call()


def test_the_docs_list_the_model_types():
    page = (Path(__file__).parents[2] / "docs" / "vllm.md").read_text()
    assert ", ".join(sorted(CLASSES)) + "." in " ".join(page.split())


def test_a_delta_reaches_a_tensor_that_has_several_names(source):
    hf, name = source("deepseek_v3"), "model.layers.1.mlp.gate.weight"
    trained, engine = npar.load_shard(hf), npar.load_shard(hf, "vllm")
    with npar.Sync(trained, (engine, "vllm"), hf, delta=True) as sync:
        for step in (1, 2):
            trained[name][0, 0] = step
            sync()
            assert engine[name.replace("gate", "experts.gate")][0, 0] == step and sync.verify()
