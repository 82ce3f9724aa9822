"""The newest Megatron-LM takes the printed flags, loads our output, and saves what we read back.

Its wheel must come first on the path; .ci/run shows how.
"""

import argparse
import dataclasses
import importlib.util
import shlex
import warnings

import numpy as np
import pytest

import neuronpar as npar
from neuronpar.layouts.megatron.args import known
from neuronpar.layouts.megatron.args.from_config import DEFAULTS
from neuronpar.testing.generate import generate
from tests.optimizer import helpers as trained
from tests.support import megatron_files as files
from tests.support.ranks import run_on_ranks

pytestmark = pytest.mark.torch
if not (importlib.util.find_spec("megatron") and importlib.util.find_spec("megatron.training")):
    pytest.skip("needs the newest megatron-core, which has megatron.training", allow_module_level=True)

from tests.support import megatron_cpu  # noqa: E402

PRELOAD = ("tests.support.megatron_lm",)
YARN = {
    "rope_type": "yarn", "rope_theta": 1e4, "factor": 40.0, "mscale": 1.0, "mscale_all_dim": 1.0,
    "original_max_position_embeddings": 4096,
}  # fmt: skip
LOCAL, LEGACY = {"spec": "local"}, {"format": "torch"}
# The family, its config, the layout, and whether the flags are those for --use-checkpoint-args.
RUNS = {
    1: [
        ("llama", {"vocab_size": 101}, {}, False),
        ("llama", {}, LOCAL | LEGACY, True),
        ("mistral", {"sliding_window": 4}, LOCAL, False),
        ("gpt2", {}, LOCAL, False),
        ("jais2", {}, LOCAL, False),
        ("mixtral", {}, LOCAL, False),
        ("qwen3_moe", {}, {}, True),
        ("qwen3_moe", {}, LEGACY, False),
        ("qwen3_moe", {}, LEGACY | {"grouped_gemm": False}, False),
        ("qwen3_moe", {}, LEGACY | {"grouped_gemm": False}, True),
        ("deepseek_v3", {"rope_parameters": YARN, "max_position_embeddings": 163840}, {}, False),
    ],
    2: [
        ("llama", {}, {"tp": 2}, False),
        ("qwen2", {"tie_word_embeddings": True}, {"pp": 2} | LEGACY, False),
        ("glm4_moe", {}, {"ep": 2} | LOCAL, False),
    ],
}


def load_run_and_save(jobs):
    from tests.support import megatron_lm

    warnings.simplefilter("ignore")
    results = []
    for flags in jobs:
        args, model = megatron_lm.start(flags)
        megatron_lm.load(model)
        results.append(megatron_cpu.logits(model, args))
        megatron_lm.save(model, 7)
    return results


def printed(report, line=0):
    return shlex.split(report.notes[line].partition(": ")[2])


def tokenizer_flags(folder, size):
    """With any --vocab-file, Megatron compares the run's tokenizer settings with the saved ones."""
    (folder / "vocab.txt").touch()
    return [
        "--tokenizer-type",
        "NullTokenizer",
        "--vocab-size",
        str(size),
        "--vocab-file",
        str(folder / "vocab.txt"),
    ]


@pytest.mark.parametrize("ranks", RUNS)
def test_the_printed_flags_load_our_output_and_its_save_reads_back(ranks, tmp_path):
    jobs, folders = [], [tmp_path / str(i) for i in range(len(RUNS[ranks]))]
    for folder, (family, config, options, from_args) in zip(folders, RUNS[ranks], strict=True):
        generate(folder / "hf", family, dtype="fp32", **config)
        report = npar.convert(folder / "hf", folder / "ours", npar.Megatron(**options), fsync=False)
        flags = [*printed(report, 1), "--use-checkpoint-args"] if from_args else printed(report)
        flags += tokenizer_flags(folder, files.config_of(folder / "hf")["vocab_size"])
        jobs.append([*flags, "--load", str(folder / "ours"), "--save", str(folder / "theirs")])
    results = run_on_ranks(load_run_and_save, ranks, jobs, preload=PRELOAD, timeout=300)[0]
    for folder, run, logits in zip(folders, RUNS[ranks], results, strict=True):
        expected = megatron_cpu.hf_logits(folder / "hf")
        np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-5, err_msg=str(run))
        assert (folder / "theirs/iter_0000007/run_config.yaml").exists()
        (folder / "theirs/latest_checkpointed_iteration.txt").unlink()
        report = npar.convert(folder / "theirs", folder / "back", config=folder / "hf", fsync=False)
        assert not report.warnings, run
        files.assert_same(files.hf_tensors(folder / "back"), files.hf_tensors(folder / "hf"))
        with pytest.warns(npar.CheckpointWarning, match="derived from its args") as caught:
            npar.convert(folder / "theirs", folder / "derived", fsync=False)
        assert len(caught) == 1, run
        np.testing.assert_allclose(megatron_cpu.hf_logits(folder / "derived"), expected, rtol=0, atol=1e-5)


def load_and_run(flags):
    from tests.support import megatron_lm

    args, model = megatron_lm.start(flags)
    megatron_lm.load(model)
    return megatron_cpu.logits(model, args)


@pytest.mark.filterwarnings("ignore:the weights are exact")
def test_the_printed_flags_scale_rope_linearly(tmp_path):
    rope = {"rope_type": "linear", "rope_theta": 1e4, "factor": 8.0}
    generate(tmp_path / "hf", dtype="fp32", rope_parameters=rope)
    report = npar.convert(tmp_path / "hf", tmp_path / "ours", npar.Megatron(), fsync=False)
    flags = [*printed(report), *tokenizer_flags(tmp_path, 96), "--load", str(tmp_path / "ours")]
    (logits,) = run_on_ranks(load_and_run, 1, flags, preload=PRELOAD)
    np.testing.assert_allclose(logits, megatron_cpu.hf_logits(tmp_path / "hf"), rtol=0, atol=1e-5)


def test_an_overwritten_run_loads_our_weights_even_without_the_deprecated_file(tmp_path):
    def written(seed, **options):
        generate(tmp_path / str(seed), dtype="fp32", seed=seed)
        report = npar.convert(tmp_path / str(seed), tmp_path / "run", npar.Megatron(), fsync=False, **options)
        return [*printed(report), *tokenizer_flags(tmp_path, 96), "--load", str(tmp_path / "run")]

    run_on_ranks(load_run_and_save, 1, [[*written(0), "--save", str(tmp_path / "run")]], preload=PRELOAD)
    flags = written(1, overwrite=True)
    (tmp_path / "run/release/common.pt").unlink()
    (logits,) = run_on_ranks(load_and_run, 1, flags, preload=PRELOAD)
    np.testing.assert_allclose(logits, megatron_cpu.hf_logits(tmp_path / "1"), rtol=0, atol=1e-5)


def settings_and_defaults():
    from megatron.core.transformer import MLATransformerConfig
    from megatron.training.arguments import add_megatron_arguments
    from megatron.training.models.gpt import GPTModelConfig

    defaults = vars(add_megatron_arguments(argparse.ArgumentParser(allow_abbrev=False)).parse_args([]))
    fields = [one.name for kind in (MLATransformerConfig, GPTModelConfig) for one in dataclasses.fields(kind)]
    compared = {**known.FORWARD, **known.OTHER_WEIGHTS}
    return [*defaults, *fields], {name: value for name, value in defaults.items() if name in compared}


def test_every_argument_and_field_is_classified_and_has_the_default_that_we_assume():
    ((names, defaults),) = run_on_ranks(settings_and_defaults, 1, preload=PRELOAD)
    assert len(names) > 1000
    assert [name for name in names if not known.is_known(name)] == ["transformer"]  # the fields' own section
    assert {name: defaults[name] for name in DEFAULTS} == DEFAULTS
    assert not [
        name for name, usual in known.OTHER_WEIGHTS.items() if defaults.get(name) and defaults[name] != usual
    ]


def resume(flags, iterations):
    from tests.support import megatron_lm

    warnings.simplefilter("ignore")
    return megatron_lm.resume(flags, iterations)


@pytest.mark.filterwarnings("ignore::neuronpar.CheckpointWarning")
@pytest.mark.parametrize(
    ("name", "iterations", "samples"), [(trained.BUCKETS, 10, 36), (trained.TRAINER, 5, 12)]
)
def test_the_printed_flags_resume_a_run(name, iterations, samples, tmp_path):
    report = trained.carried(name, tmp_path / "ours", npar.Megatron(tp=2, spec="local"))
    vocabulary = files.config_of(trained.config(name))["vocab_size"]
    flags = [*printed(report, -2), *tokenizer_flags(tmp_path, vocabulary)[:4]]
    flags += ["--load", str(tmp_path / "ours"), "--save", str(tmp_path / "theirs")]
    rate, *position = run_on_ranks(resume, 2, flags, iterations, preload=PRELOAD, timeout=300)[0]
    assert position == [samples, 3] and rate == pytest.approx(report.source.optimizer.groups[0]["lr"])
    assert npar.verify(trained.source(name), tmp_path / "theirs", trained.config(name), optimizer=True)
