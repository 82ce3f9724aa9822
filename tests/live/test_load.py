import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import neuronpar as npar
from neuronpar import HuggingFace, Megatron, Neuron, Rank, storage
from neuronpar.checkpoint.open import open_model
from neuronpar.formats import torchzip, xser
from neuronpar.layouts.megatron.folder import RANK_FILE, rank_folder
from neuronpar.layouts.neuron.folder import locate, rank_files
from neuronpar.plan import Source
from tests.live.helpers import NORM, K, assert_same, assert_untouched, blank, config_of, ranks_of
from tests.support import reference

# Adapters are not models, and no layout asks for the mispaired shards.
NEURON = [
    case for case in reference.cases("neuron") if not any(s in case.name for s in ("lora", "mispaired"))
]
MEGATRON = [case for case in reference.cases("megatron") if case.name.endswith("-torch")]


def array_of(stored):
    view = torchzip.as_view(stored)
    data = storage.read_range(view.store, 0, view.store.size)
    return np.ndarray(view.shape, view.dtype.numpy(), data, view.offset, view.strides)


@pytest.mark.parametrize("case", NEURON, ids=lambda case: case.name)
def test_every_rank_gets_what_neuron_saved(case):
    facts, config = json.loads((case / "case.json").read_text()), config_of(case / "hf")
    layout = open_model(case / "sharded", config).layout
    assert (layout.tp, layout.pp) == (facts["tp"], facts["pp"])
    stored_anywhere, loaded_anywhere = set(), set()
    for file in rank_files(locate(str(case / "sharded")).weights):
        saved = xser.read(file.path)
        saved = {name: value for name, value in saved.get("model", saved).items() if torchzip.as_view(value)}
        shard = npar.load_shard(case / "hf", layout, file.rank)
        theirs = {name: array_of(saved[name]) for name in shard}  # a stage's file has junk for the others
        assert_same({name: array.astype(theirs[name].dtype) for name, array in shard.items()}, theirs)
        stored_anywhere |= set(saved)
        loaded_anywhere |= set(shard)
    assert loaded_anywhere == stored_anywhere


@pytest.mark.parametrize("case", MEGATRON, ids=lambda case: case.name)
def test_every_rank_gets_what_megatron_saved(case):
    facts, config = json.loads((case / "case.json").read_text()), config_of(case / "hf")
    layout = open_model(case / "sharded", config).layout
    assert (layout.tp, layout.pp, layout.ep) == (facts["tp"], facts["pp"], facts["ep"])
    for rank in ranks_of(layout, case / "hf"):
        (file,) = (case / "sharded").glob(f"*/{rank_folder(rank, layout.pp, layout.ep)}/{RANK_FILE}")
        theirs = {
            name if key == "model" else f"{key}.{name}": array_of(value).copy()
            for key, chunk in torchzip.read(str(file)).items()
            if key.startswith("model")
            for name, value in chunk.items()
            if "_extra_state" not in name
        }
        for name, array in theirs.items():
            if "word_embeddings" in name or "output_layer" in name:
                array[max(config["vocab_size"] - rank.tp * len(array), 0) :] = (
                    0  # Megatron's padding is noise
                )
        assert_same(npar.load_shard(case / "hf", layout, rank), theirs)


@pytest.fixture(scope="module")
def llama(tiny_checkpoint):
    return tiny_checkpoint(dtype="fp32")


def test_any_layout_loads_into_any_other(llama, tiny_checkpoint):
    stored = load_file(llama / "model.safetensors")
    source = tiny_checkpoint(dtype="fp32", layout=Megatron(tp=2, pp=2))
    assert_same(npar.load_shard(source, HuggingFace(), Rank()), stored)
    shard = npar.load_shard(source, Neuron(tp=4), Rank(tp=3), dtype="bf16")
    expected = {
        "model.layers.0.self_attn.qkv_proj.weight_k": stored[K][8:],
        "model.layers.1.mlp.down_proj.weight": stored["model.layers.1.mlp.down_proj.weight"][:, 36:],
    }
    assert_same(
        {n: shard[n] for n in expected}, {n: a.astype(ml_dtypes.bfloat16) for n, a in expected.items()}
    )


def test_a_rank_reads_only_its_share(tiny_checkpoint, monkeypatch):
    folder = tiny_checkpoint(hidden_size=8, intermediate_size=1 << 14, num_hidden_layers=1)
    transfers, prepare = [], Source.prepare_fill
    monkeypatch.setattr(Source, "prepare_fill", lambda *a: transfers.append(prepare(*a)) or transfers[-1])
    shard = npar.load_shard(folder, Neuron(tp=4), Rank(tp=1))
    assert all(array.base is None for array in shard.values())
    size = sum(array.nbytes for array in shard.values())
    assert size <= sum(transfer.run().bytes_read for transfer in transfers) < 1.05 * size


def test_strided_arrays_of_other_types_are_filled_in_place(llama):
    stored = load_file(llama / "model.safetensors")
    state = blank(stored, np.float64)
    backing = np.full((32, 2, 16), np.nan, np.float16)
    state[K] = backing[::-1, 0].T
    state[NORM] = backing[:, 1, 0]  # between K's elements, yet none of them
    before = dict(state)
    npar.load_into(state, llama)
    assert all(state[name] is before[name] for name in before)
    assert_same(state, {name: array.astype(state[name].dtype) for name, array in stored.items()})
    assert np.isnan(backing[:, 1, 1:]).all()


def test_padding_is_zeroed_and_wrapper_names_are_understood(llama):
    layout, rank = Megatron(tp=2, padded_vocab_size=128), Rank(tp=1)
    state = {"module.module." + name: a for name, a in blank(npar.load_shard(llama, layout, rank)).items()}
    npar.load_into(state | {"output_layer._extra_state": b""}, llama, layout, rank)
    head = load_file(llama / "model.safetensors")["lm_head.weight"]
    np.testing.assert_array_equal(
        state["module.module.output_layer.weight"], np.pad(head[64:], ((0, 32), (0, 0)))
    )


def test_ties(llama, tiny_checkpoint):
    tied, embedding = tiny_checkpoint(tie_word_embeddings=True), "model.embed_tokens.weight"
    shard = npar.load_shard(tied, Neuron(tp=2), Rank(tp=1))
    assert shard["lm_head.weight"] is shard[embedding]
    for absent in ("", "lm_head.weight", embedding):
        state = {name: array for name, array in blank(shard).items() if name != absent}
        npar.load_into(state, tied, Neuron(tp=2), Rank(tp=1))
        assert_same(state, {name: shard[name] for name in state})

    state = blank(npar.load_shard(llama))
    state["lm_head.weight"] = state[embedding]
    with pytest.raises(npar.LayoutError, match=f"lm_head.weight .it shares memory with {embedding}"):
        npar.load_into(state, llama)
    assert_untouched(state)


def test_one_error_lists_everything_before_any_write(llama):
    state = blank(npar.load_shard(llama))
    layer = "model.layers.1.mlp."
    del state[NORM]
    state["value_head.weight"] = np.full(3, np.nan)
    state[K] = state[K].T
    state["lm_head.weight"].flags.writeable = False
    state[layer + "up_proj.weight"] = np.lib.stride_tricks.as_strided(np.full(32, np.nan), (48, 32), (0, 8))
    integers = {layer + "gate_proj.weight": np.zeros((48, 32), np.int32)}
    with pytest.raises(npar.LayoutError) as caught:
        npar.load_into(state | integers | {layer + "down_proj.weight": [1.0]}, llama)
    for text in (
        f"missing: {NORM}", "unexpected: value_head.weight", f"misshapen: {K} ([32, 16], not [16, 32])",
        "lm_head.weight (it is read-only)", "up_proj.weight (several", "gate_proj.weight (it is int32",
        "down_proj.weight (expected a NumPy array",
    ):  # fmt: skip
        assert text in str(caught.value)
    assert_untouched(state)


def test_ignored_tensors_are_left_alone(llama):
    state = blank(npar.load_shard(llama)) | {"value_head.weight": np.ones(3)}
    npar.load_into(state, llama, ignore=["value_head.*"])
    assert state.pop("value_head.weight").tolist() == [1, 1, 1]
    assert_same(state, load_file(llama / "model.safetensors"))


def test_the_models_own_tensors_can_be_ignored_except_in_a_save(llama, tmp_path):
    stored = load_file(llama / "model.safetensors")
    del stored["lm_head.weight"]
    for fill in (
        lambda state: npar.load_into(state, llama, ignore=["lm_head.*", K]),
        lambda state: npar.Sync(npar.load_shard(llama), state, llama, ignore=["lm_head.*", K])(),
    ):
        state = blank(stored)
        fill(state)
        assert npar.verify_shards(state, llama, ignore=["lm_head.*", K]).tensor_count == len(stored) - 1
        assert npar.verify_shards(state, llama, ignore=["lm_head.*", K])
        assert not npar.verify_shards(state, llama, ignore=["lm_head.*"])
        assert_untouched({K: state[K]})
        assert_same(state | {K: stored[K]}, stored)
    with pytest.raises(npar.LayoutError, match=r"leaves out lm_head\.weight"):
        npar.save_shard(stored, tmp_path / "saved", config=llama, ignore=["lm_head.*"])


def test_names_that_differ_only_by_a_wrapper_are_refused(llama):
    state = blank(npar.load_shard(llama))
    with pytest.raises(npar.LayoutError, match=f"two tensors are both {NORM}"):
        npar.load_into(state | {f"module.{NORM}": state[NORM].copy()}, llama)


def test_wrong_ranks_and_layouts_are_refused(llama):
    with pytest.raises(TypeError, match="say which"):
        npar.load_shard(llama, Neuron(tp=2))
    with pytest.raises(npar.LayoutError, match="tp=2 does not exist"):
        npar.load_shard(llama, Neuron(tp=2), Rank(tp=2))
    with pytest.raises(npar.LayoutError, match="tp can be"):
        npar.load_shard(llama, Neuron(tp=3), Rank())


def test_overflow_is_reported(llama, tmp_path):
    stored = load_file(llama / "model.safetensors")
    save_file(stored | {NORM: stored[NORM] * 1e6}, tmp_path / "model.safetensors")
    with pytest.warns(npar.CheckpointWarning, match=f"infinite in {NORM}"):
        npar.load_shard(tmp_path, dtype="fp16", config=llama)


def test_fp8_keeps_its_scales_or_is_dequantized(llama, tmp_path):
    plain = npar.load_shard(llama)
    scales = np.arange(1, 9, dtype=np.float32).reshape(2, 4) / 8
    state = plain | {K: plain[K].astype(ml_dtypes.float8_e4m3fn), K + "_scale_inv": scales}
    config = config_of(llama) | {"quantization_config": {"quant_method": "fp8", "weight_block_size": [8, 8]}}
    npar.save_shard(state, tmp_path / "fp8", config=config)

    shard = npar.load_shard(tmp_path / "fp8", Neuron(tp=2), Rank(tp=1))
    assert_same({0: shard[K], 1: shard[K + "_scale_inv"]}, {0: state[K][8:], 1: scales[1:]})
    kept, wide = blank(state), blank(plain)
    for target in (kept, wide):
        npar.load_into(target, tmp_path / "fp8")
        assert npar.verify_shards(target, tmp_path / "fp8")
    assert_same(kept, state)
    assert_same(wide, plain | {K: state[K].astype(np.float32) * np.kron(scales, np.ones((8, 8), np.float32))})
    expected = npar.load_shard(tmp_path / "fp8", Megatron(), dtype="fp32")
    fused = blank(expected)  # K lies between Q and V, which are not FP8
    npar.load_into(fused, tmp_path / "fp8", Megatron())
    assert_same(fused, expected)
    with pytest.raises(npar.LayoutError, match=f"missing: {K}_scale_inv"):
        npar.load_into(kept, tmp_path / "fp8", ignore=["*_scale_inv"])
    with pytest.raises(npar.LayoutError, match="float32 cannot be cast"):
        npar.load_into(blank(plain) | {K: kept[K]}, llama)
