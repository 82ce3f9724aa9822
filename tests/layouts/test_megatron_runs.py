"""What a run leaves beside its tensors: trackers, Megatron-Bridge's run_config.yaml, and its tokenizer."""

import json
import shutil

import numpy as np
import pytest

import neuronpar as npar
from neuronpar import CheckpointWarning, Megatron
from neuronpar.formats import torchzip
from neuronpar.models import families
from neuronpar.testing.generate import tiny_config
from tests.support import megatron_files as files
from tests.support import reference
from tests.support.megatron_scratch import Scratch

FORMATS = pytest.mark.parametrize("format", ["torch_dist", "torch"])
TEXT, STATE = "latest_checkpointed_iteration.txt", "latest_train_state.pt"
BRIDGE = [
    case for case in reference.cases("bridge") if files.config_of(case / "hf")["model_type"] in families()
]
RUN_CONFIG = """\
model:
  _target_: megatron.bridge.models.gpt_provider.GPTModelProvider
  activation_func:
    _call_: false
    _target_: torch.nn.functional.silu
  hf_model_id: some org/llama
  layernorm_zero_centered_gamma: false
  num_layers: 2
  num_query_groups: 2
  rotary_base: 10000.0
  vocab_size: 96
peft: null
"""
GEMMA_ROPE = {
    "full_attention": {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
NEMO_CONFIG = """\
mcore_gpt: true
micro_batch_size: 4
num_layers: 2
num_query_groups: 2
hidden_size: 32
num_attention_heads: 4
kv_channels: null
normalization: rmsnorm
activation: fast-swiglu
position_embedding_type: rope
rotary_percentage: 1.0
seq_len_interpolation_factor: null
make_vocab_size_divisible_by: 128
tokenizer:
  library: huggingface
"""


@pytest.fixture
def job(tmp_path):
    return Scratch(tmp_path)


def save_tokenizer(folder, size, template="base"):
    folder.mkdir(exist_ok=True)
    vocab = {f"t{i}": i for i in range(size)}
    (folder / "tokenizer.json").write_text(json.dumps({"model": {"vocab": vocab}}))
    (folder / "chat_template.jinja").write_text(template)


def as_bridge_saves(job, old="", new=""):
    job.write(Megatron())
    files.edit_all(job.out, lambda saved: saved.pop("args"))
    files.remove(job.out / "config.json")
    (job.out / "release/run_config.yaml").write_text(RUN_CONFIG.replace(old, new))


def save_state(folder, **state):
    (folder / STATE).write_bytes(torchzip.frame(state).data)


@pytest.mark.filterwarnings("ignore:the tokenizer has")  # which is a toy
@pytest.mark.parametrize("case", BRIDGE, ids=lambda case: case.name)
def test_bridges_own_checkpoints_convert_with_no_word_about_their_settings(case, tmp_path):
    shutil.copytree(case / "sharded", tmp_path / "run")
    (tmp_path / "run" / TEXT).unlink()
    report = npar.convert(tmp_path / "run", tmp_path / "out", config=case / "hf", fsync=False)
    assert [warning for warning in report.warnings if "the tokenizer has" not in warning] == []
    saved = case / "sharded/iter_0000000/tokenizer/tokenizer_config.json"
    assert (tmp_path / "out/tokenizer_config.json").read_bytes() == saved.read_bytes()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("gamma: false", "gamma: true", "run_config.yaml has layernorm_zero_centered_gamma=True"),
        ("groups: 2", "groups: 4", "num_query_groups=4 where the config gives 2"),
        ("  num_layers: 2", "  transformer:\n    num_layers: 3", "num_layers=3"),
        ("  num_layers: 2", "  moe_mlp_glu_interleave_size: 32", "moe_mlp_glu_interleave_size=32"),
    ],
)
def test_a_run_config_that_contradicts_the_config_is_refused(job, old, new, message):
    as_bridge_saves(job, old, new)
    job.refused(message, config=job.hf)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("10000.0", "5.0e+5", "rotary_base=500000.0 where the config gives 10000"),
        ("functional.silu", "functional.relu", "swiglu=False .* activation_func=relu"),
        ("  num_layers: 2", "  rope_scaling: true", "use_rope_scaling=True"),
        ("  num_layers: 2", "  rotate_values: true", "not known here: rotate_values=True"),
        ("peft: null", "peft: [", "not usable YAML.* not held against the config"),
    ],
)
def test_other_differences_in_a_run_config_are_warnings(job, old, new, message):
    as_bridge_saves(job, old, new)
    with pytest.warns(CheckpointWarning, match=message):
        job.assert_exact(config=job.hf)


@pytest.mark.filterwarnings("ignore:the weights are exact")
@pytest.mark.parametrize(
    ("family", "config", "stated", "changed"),
    [
        (
            "gemma2",
            {"sliding_window": 4, "query_pre_attn_scalar": 16},
            "window_size: [3, 0], query_pre_attn_scalar: 16, window_attn_skip_freq: null, final_logit_softcapping: 30",
            "final_logit_softcapping=300",
        ),
        (
            "gemma3_text",
            {"rope_parameters": GEMMA_ROPE},
            "rotary_base: [10000, 1000000], seq_len_interpolation_factor: null, rope_scaling_factor: 8",
            "rotary_seq_len_interpolation_factor=80",
        ),
        (
            "falcon_h1",
            {"key_multiplier": 2.0},
            "mlp_multipliers: [1.0, 1.0], key_multiplier: 2",
            "key_multiplier=20",
        ),
        ("llama4_text", {}, "attention_chunk_size: 8192, no_rope_freq: null, nope_layer_interval: 4", None),
    ],
)
def test_a_providers_own_spellings_are_understood(job, family, config, stated, changed):
    job.write(Megatron(), family, num_hidden_layers=4, **config)
    (job.out / "release/run_config.yaml").write_text(f"model: {{num_layers: 4, {stated}}}")
    job.assert_exact()
    assert not job.report.warnings
    (job.out / "release/run_config.yaml").write_text(f"model: {{num_layers: 4, {stated}0}}")
    with pytest.warns(CheckpointWarning, match=changed or r"no_rope_freq=\[0,0,0,0\]"):
        job.assert_exact()


def test_values_that_aliases_blow_up_are_never_walked(job):
    trees = "".join(
        f"{x}{i}: &{x}{i}\n- *{x}{i - 1}\n- *{x}{i - 1}\n" if i else f"{x}0: &{x}0 [1]\n"
        for x in "ab"
        for i in range(80)
    )
    stated = "model:\n  num_moe_experts: 4\n  moe_router_num_groups: *a79\n  moe_router_group_topk: *b79\n"
    as_bridge_saves(job, "model:\n", trees + stated)
    job.refused("num_experts=4", config=job.hf)


def test_with_no_config_the_error_names_the_model_that_bridge_imported(job):
    as_bridge_saves(job)
    job.refused("not found. Once it can be, give --config 'some org/llama'")


@pytest.mark.parametrize("given", [".", "release"])
def test_the_runs_tokenizer_goes_before_the_bases(job, given):
    as_bridge_saves(job)
    save_tokenizer(job.hf, 96)
    save_tokenizer(job.out / "release/tokenizer", 96, "trained")
    job.assert_exact(job.out / given, config=job.hf)
    assert (job.root / "back/chat_template.jinja").read_text() == "trained" and not job.report.warnings


def grown(job, format, tokens, rows, **args):
    """A run of a model with `tokens`, whose base has 96. Returns the model's tensors and the base's folder."""
    hf = job.write(Megatron(format=format, padded_vocab_size=rows), vocab_size=tokens)
    job.set_args(**{"vocab_size": None, "tokenizer_type": "HuggingFaceTokenizer", **args})
    files.remove(job.out / "config.json")
    save_tokenizer(job.root / "base", 96)
    (job.root / "base/config.json").write_text(json.dumps(tiny_config("llama")))
    return hf, job.root / "base"


@FORMATS
@pytest.mark.parametrize("evidence", ["tokenizer", "args"])
def test_rows_of_added_tokens_are_kept(job, format, evidence):
    hf, base = grown(job, format, 101, 128, vocab_size=101 if evidence == "args" else None)
    if evidence == "tokenizer":
        save_tokenizer(job.out / "release/tokenizer", 101)
    with pytest.warns(CheckpointWarning, match=r"vocab_size=96, but .*101.* 101 rows are kept"):
        files.assert_same(job.back(config=base), hf)
    assert files.config_of(job.root / "back")["vocab_size"] == 101


@FORMATS
def test_rows_that_padding_does_not_explain_are_kept(job, format):
    hf, base = grown(job, format, 256, 256)
    with pytest.warns(CheckpointWarning, match="256 rows where padding explains 128"):
        files.assert_same(job.back(config=base), hf)


def test_a_run_configs_vocab_size_does_not_explain_more_rows_than_padding_would(job):
    grown(job, "torch_dist", 256, 256)
    files.edit_all(job.out, lambda saved: saved.pop("args"))
    (job.out / "release/run_config.yaml").write_text(RUN_CONFIG)
    with pytest.warns(CheckpointWarning, match="256 rows where padding explains 128"):
        job.assert_exact(config=job.root / "base")


def test_verify_sees_rows_of_added_tokens(job):
    _, base = grown(job, "torch_dist", 101, 128)
    job.back(config=base)
    assert files.config_of(job.root / "back")["vocab_size"] == 96 and not job.report.warnings
    save_tokenizer(job.out / "release/tokenizer", 101)
    with pytest.warns(CheckpointWarning, match="101 rows are kept"):
        assert not npar.verify(job.out, job.root / "back")


@FORMATS
def test_a_run_that_sized_its_vocabulary_by_the_tokenizer_has_fewer_rows_than_the_config(job, format):
    hf, base = grown(job, format, 128, 128)
    (base / "config.json").write_text(json.dumps(tiny_config("llama", vocab_size=200)))
    with pytest.warns(CheckpointWarning, match="vocab_size=200, but the run stored only 128 rows"):
        files.assert_same(job.back(config=base), hf)


@pytest.mark.filterwarnings("ignore::neuronpar.CheckpointWarning")
def test_our_own_padding_is_never_taken_for_tokens(job):
    job.write(Megatron(padded_vocab_size=1024))
    save_tokenizer(job.out, 97)
    job.assert_exact()


def test_the_train_state_selects_the_iteration_before_the_older_tracker(job):
    job.write(Megatron())
    (job.out / "release").rename(job.out / "iter_0000020")
    (job.out / "iter_0000010").mkdir()
    save_state(job.out, step=20)
    (job.out / TEXT).write_text("10")
    with pytest.warns(CheckpointWarning, match="selects iter_0000020 and .* selects iter_0000010"):
        job.assert_exact()
    (job.out / TEXT).unlink()
    job.assert_exact()
    assert not job.report.warnings
    (job.out / "iter_0000020").rename(job.out / "release")
    save_state(job.out, step=20, release=True)
    job.assert_exact()
    save_state(job.out, steps=20)
    shutil.rmtree(job.root / "back")
    job.refused("should hold a step.*iter_0000010, release")


def test_overwriting_a_run_removes_what_would_select_or_describe_the_old_weights(job):
    job.write(Megatron())
    save_state(job.out, step=20)
    save_tokenizer(job.out / "release/tokenizer", 101)
    (job.out / "release/run_config.yaml").write_text(RUN_CONFIG.replace("gamma: false", "gamma: true"))
    npar.convert(job.hf, job.out, Megatron(), overwrite=True, fsync=False)
    assert not (job.out / STATE).exists()
    job.assert_exact()
    assert not (job.root / "back/tokenizer.json").exists()


@FORMATS
def test_a_quantized_releases_config_serves_a_run_in_plain_weights(job, format):
    job.write(Megatron(format=format))
    with pytest.warns(CheckpointWarning, match="quantization_config"):
        job.assert_exact(config=tiny_config("llama", quantization_config={"quant_method": "mxfp4"}))
    assert "quantization_config" not in files.config_of(job.root / "back")


@pytest.mark.parametrize("with_base", [False, True])
def test_an_adapter_is_refused_as_one_with_the_way_to_merge_it(job, with_base):
    job.write(Megatron())
    adapter = (
        "decoder.layers.self_attention.linear_qkv.adapter.linear_in.weight",
        np.zeros((2, 4, 32), "u2"),
        (),
    )
    files.rechunk(
        job.out, lambda tensors: [*((key, x, ()) for key, x in tensors.items() if with_base), adapter]
    )
    job.refused("LoRA adapter in Megatron's own form.*export_adapter_ckpt.*--merge-adapter")


def test_nemos_weights_folder_reads(job):
    job.write(Megatron(tp=2))

    def halves(tensors):
        """With no args, only the number of chunks shows the TP size, and so how far the vocabulary is padded."""
        for key, x in tensors.items():
            yield from (
                ("module." + key, x, (part,)) for part in (slice(len(x) // 2), slice(len(x) // 2, None))
            )

    files.rechunk(job.out, halves)
    files.edit_all(job.out, lambda saved: saved.pop("args"))
    (job.out / "release").rename(job.root / "weights")
    job.assert_exact(job.root / "weights", config=job.hf)
    assert not job.report.warnings


def as_nemo_unpacks(job, old="", new=""):
    job.write(Megatron())
    files.rechunk(job.out, lambda tensors: (("model." + key, x, ()) for key, x in tensors.items()))
    files.edit_all(job.out, lambda saved: saved.pop("args"))
    (folder := job.root / "unpacked").mkdir()
    (job.out / "release").rename(folder / "model_weights")
    (folder / "model_config.yaml").write_text(NEMO_CONFIG.replace(old, new))
    return folder


def test_nemo_2s_settings_are_held_against_the_config(job):
    step = as_nemo_unpacks(job)
    (step / "model_weights").rename(step / "weights")
    (step / "context").mkdir()
    stated = RUN_CONFIG.replace("model:", "config:").replace("peft: null", "  data_step_fn: a.function")
    (step / "context/model.yaml").write_text(stated.replace("gamma: false", "gamma: true"))
    job.refused("model.yaml has layernorm_zero_centered_gamma=True", source=step, config=job.hf)
    (step / "context/model.yaml").write_text(stated)
    job.assert_exact(step, config=job.hf)
    assert not job.report.warnings
    (step / "context/model.yaml").write_text(stated + "  scale_factor: 32\n  low_freq_factor: 1\n")
    with pytest.warns(CheckpointWarning, match=r'"rope_type": "llama3".*"factor": 32'):
        job.assert_exact(step, config=job.hf)


def test_an_unpacked_nemo_archive_reads(job):
    job.assert_exact(as_nemo_unpacks(job), config=job.hf)
    assert not job.report.warnings


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("groups: 2", "groups: 1", "num_query_groups=1"),
        ("rmsnorm", "layernorm1p", "layernorm_zero_centered_gamma=True"),
        ("mcore_gpt", "rotary_interleaved", "rotary_interleaved=True"),
    ],
)
def test_nemo_settings_that_contradict_the_config_are_refused(job, old, new, message):
    job.refused(f"model_config.yaml has .*{message}", source=as_nemo_unpacks(job, old, new), config=job.hf)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("swiglu", "geglu", "swiglu=False"),
        ("mcore_gpt: true", "high_freq_factor: 2", "not known here: high_freq_factor=2"),
        ("percentage: 1.0", "percentage: 0.5", "rotary_percent=0.5"),
        ("mcore_gpt", "scale_positional_embedding", '"rope_type": "llama3"'),
        ("mcore_gpt: true", "mcore_customization_config:\n  final_logit_softcapping: 30.0", "softcapping=30"),
    ],
)
def test_other_differences_in_nemo_settings_are_warnings(job, old, new, message):
    with pytest.warns(CheckpointWarning, match=message):
        job.assert_exact(as_nemo_unpacks(job, old, new), config=job.hf)


def test_other_trainers_folders_are_not_claimed(tmp_path):
    for name in ("verl/global_step_5", "plain", "run/iter_0000005"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "verl" / TEXT).write_text("5")
    for name in ("plain", "run/iter_0000005"):
        (tmp_path / name / ".metadata").touch()
    assert not Megatron.locate(str(tmp_path / "verl")) and not Megatron.locate(str(tmp_path / "plain"))
    with pytest.raises(npar.CheckpointError, match="save did not finish"):
        npar.open_checkpoint(tmp_path / "run/iter_0000005")
