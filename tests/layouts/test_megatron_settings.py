"""Every setting that a run saved, and every key of a config, is either known or spoken of."""

import dataclasses
import json
import re
import shlex

import pytest

import neuronpar as npar
from neuronpar import CheckpointError, CheckpointWarning, Megatron
from neuronpar.layouts.megatron.args import config_keys, harmless, known
from neuronpar.layouts.megatron.args.from_config import Architecture
from neuronpar.models import Model, families
from neuronpar.testing.generate import tiny_config
from tests.support import megatron_files as files
from tests.support.megatron_scratch import Scratch

FORMATS = pytest.mark.parametrize("format", ["torch_dist", "torch"])


@pytest.fixture
def job(tmp_path):
    return Scratch(tmp_path)


def needs(family, **config):
    return "; ".join(Architecture(Model(tiny_config(family, **config))).needs)


@FORMATS
@pytest.mark.parametrize(
    ("name", "value", "advice"),
    [
        ("moe_mlp_glu_interleave_size", 8, "alternating blocks"),
        ("moe_shared_expert_glu_interleave_size", 8, "alternating blocks"),
        ("mup_output_mult", 0.25, "another kind of model"),
        ("moe_num_hash_layers", 1, "another kind of model"),
    ],
)
def test_a_setting_that_changes_the_stored_bytes_is_refused_by_name(job, format, name, value, advice):
    job.write(Megatron(format=format), "qwen2_moe")
    job.set_args(**{name: value})
    job.refused(f"{name}={value}.*{advice}")
    files.remove(job.out / "config.json")
    job.refused(f"{name}={value}.*{advice}")


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"rotary_base": 500000}, "rotary_base=500000 where the config gives 10000"),
        ({"activation_func_tanh_clamp_scale": 4.0}, "activation_func_tanh_clamp_scale=4.0 where the config gives None"),
        ({"attn_logit_softcapping": 30.0}, "attn_logit_softcapping=30.0"),
        ({"window_size": (3, 0), "seq_length": 64}, r"window_size=\[3,0\]"),
        ({"position_embedding_type": "none"}, "position_embedding_type=none"),
        ({"rotary_seq_len_interpolation_factor": 4}, "rotary_seq_len_interpolation_factor=4"),
        ({"softmax_type": "off-by-one"}, "softmax_type=off-by-one"),
        ({"moe_router_load_balancing_type": "sinkhorn"}, "moe_router_load_balancing_type=sinkhorn"),
        ({"spec": ["my_package.specs", "layer"]}, "spec=.my_package"),
    ],
)  # fmt: skip
def test_another_forward_pass_is_a_warning_by_name(job, args, message):
    job.write(Megatron(), "mixtral")
    job.set_args(**args)
    with pytest.warns(CheckpointWarning, match=message):
        job.assert_exact()


@pytest.mark.parametrize(
    ("args", "rope"),
    [
        ({"rotary_base": 500000}, {"rope_type": "default", "rope_theta": 5e5}),
        ({"rotary_seq_len_interpolation_factor": 8}, {"rope_type": "linear", "rope_theta": 1e4, "factor": 8}),
    ],
)
def test_the_warning_about_another_rope_gives_the_config_that_agrees(job, args, rope):
    job.write(Megatron())
    job.set_args(**args)
    with pytest.warns(CheckpointWarning):
        job.back()
    assert json.loads(re.search(r"rope_parameters=(\{.*\})", job.report.warnings[0])[1]) == rope
    others = {key: value for key, value in files.config_of(job.hf).items() if not key.startswith("rope_")}
    job.back(config={**others, "rope_parameters": rope})
    assert not job.report.warnings


@pytest.mark.parametrize(("factor", "flags"), [(8.0, 2), (2.5, 0)])
def test_linear_rope_scaling_is_among_the_flags_if_they_can_hold_it(job, factor, flags):
    with pytest.warns(CheckpointWarning, match=f"seq_len_interpolation_factor={factor}"):
        job.write(Megatron(), rope_scaling={"type": "linear", "factor": factor})
    assert str(job.report.notes).count(f"--rotary-seq-len-interpolation-factor {int(factor)} ") == flags
    job.set_args(rotary_seq_len_interpolation_factor=None)  # as earlier releases saved it
    job.assert_exact()
    assert not job.report.warnings


def test_no_config_is_derived_from_a_forward_pass_that_no_family_has(job):
    job.write(Megatron(), "mixtral")
    job.set_args(activation_func_tanh_clamp_scale=4.0)
    files.remove(job.out / "config.json")
    job.refused("activation_func_tanh_clamp_scale=4.0.*--config")


def test_an_unknown_setting_is_named_only_if_it_is_switched_on(job):
    job.write(Megatron())
    job.set_args(
        permute_heads=False, head_order=None, head_shift=0, head_list=[], lr=0.1, wandb_new_option=True
    )
    job.assert_exact()
    assert not job.report.warnings
    job.set_args(permute_heads=True, head_shift=2)
    with pytest.warns(CheckpointWarning, match=r"not known here: permute_heads=True, head_shift=2\. "):
        job.assert_exact()


@pytest.mark.filterwarnings("ignore:the weights are exact")
@pytest.mark.parametrize(
    ("family", "config", "args"),
    [
        ("llama", {}, {"moe_mlp_glu_interleave_size": 8, "spec": ["local"], "softmax_scale": 8**-0.5}),
        ("mistral", {"sliding_window": 32}, {"window_size": None, "seq_length": 32}),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 4.0}}, {"rotary_seq_len_interpolation_factor": 4}),
        ("gemma2", {"query_pre_attn_scalar": 16}, {"softmax_scale": 0.25, "attn_logit_softcapping": 50.0}),
        ("llama4_text", {"num_hidden_layers": 4}, {"no_rope_freq": 4}),
        (
            "gpt_oss",
            {"sliding_window": 4},
            {
                "position_embedding_type": "yarn", "rotary_scaling_factor": 32.0, "window_attn_skip_freq": 2,
                "yarn_correction_range_round_to_int": False, "yarn_beta_fast": None, "yarn_mscale": None,
            },
        ),
    ],
)  # fmt: skip
def test_other_spellings_of_the_configs_own_model_are_quiet(job, family, config, args):
    job.write(Megatron(), family, **config)
    job.set_args(**args)
    job.assert_exact()
    assert not job.report.warnings


def test_the_flags_describe_an_indexer(job):
    job.write(Megatron(), "glm_moe_dsa", num_hidden_layers=6, index_topk_pattern="FFSSFS")
    assert not job.report.warnings
    assert (
        "--dsa-indexer-rope-interleaved --dsa-indexer-k-norm-epsilon 1e-06 --dsa-indexer-skip-topk-offset 2 "
        "--dsa-indexer-topk-freq 3 "
    ) in job.report.notes[0]


def test_no_setting_is_both_harmless_and_compared():
    names = [*known.FORWARD, *known.OTHER_WEIGHTS]
    assert [name for name in names if harmless.is_harmless(name)] == [
        "wide_residual_num_streams"
    ]  # its group's switch
    assert known.FORWARD.keys() >= known.MEANING | known.UNCOMPARED


@pytest.mark.torch
def test_every_field_of_the_installed_transformer_config_is_classified():
    transformer = pytest.importorskip("megatron.core.transformer")
    names = [one.name for one in dataclasses.fields(transformer.MLATransformerConfig)]
    assert "num_layers" in names and [name for name in names if not known.is_known(name)] == []


@pytest.mark.parametrize(
    ("family", "config", "named"),
    [
        ("olmoe", {"clip_qkv": 8.0}, "clip_qkv=8.0"),
        ("llama", {"my_scale": 2, "my_switch": False}, "config's my_scale=2$"),
        ("llama", {"use_qk_norm": True}, "use_qk_norm=True"),
        ("llama", {"is_causal": False}, "is_causal=False"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention=True"),
        ("gpt_oss", {"swiglu_alpha": 1.0}, "swiglu_alpha=1.0"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func=softmax"),
        ("qwen2", {"rope_parameters": {"rope_theta": 1e4, "my_section": [1, 1, 2]}}, "my_section"),
    ],
)
def test_a_config_key_that_no_flag_expresses_is_named(job, family, config, named):
    with pytest.warns(CheckpointWarning, match=f"provider must supply.*{named}"):
        job.write(Megatron(), family, **config)


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("llama", {"is_llama_config": True, "rope_interleaved": False, "transformers.js_config": {"a": 1}}),
        ("llama", {"_name_or_path": "a/b", "unsloth_fixed": True, "unsloth_version": "1", "pretraining_tp": 2}),
        ("qwen3_moe", {"max_window_layers": 48, "use_mrope": False, "router_aux_loss_coef": 0.001}),
        ("phi3", {"auto_map": {"a": "b"}, "full_attn_mod": 1, "interpolate_factor": 1, "lm_head_bias": False}),
        ("gemma2", {"cache_implementation": "hybrid", "hidden_act": "gelu", "sliding_window_size": 4096}),
        ("gpt2", {"n_ctx": 1024, "_num_labels": 1, "task_specific_params": {"text-generation": {}}}),
        ("glm_moe_dsa", {"rope_interleave": True, "indexer_rope_interleave": True}),
        ("gpt_oss", {"experts_per_token": 4, "initial_context_length": 4096}),
        (
            "deepseek_v3",
            {
                "aux_loss_alpha": 0.001, "ep_size": 1, "moe_layer_freq": 1, "scoring_func": "sigmoid",
                "seq_aux": True, "topk_method": "noaux_tc",
            },
        ),
    ],
)  # fmt: skip
def test_leftovers_in_released_configs_are_quiet(family, keys):
    assert needs(family, **keys) == needs(family)


def test_sections_of_rope_do_nothing_to_text():
    rope = {"rope_theta": 1e4, "mrope_section": [1, 1, 2], "mrope_interleaved": True}
    assert not needs("qwen3_5_text", rope_parameters=rope)


@pytest.mark.torch
@pytest.mark.parametrize("name", families())
def test_every_key_of_a_familys_config_class_is_accounted_for(name):
    transformers = pytest.importorskip("transformers")
    family, defaults = families()[name], transformers.AutoConfig.for_model(name).to_dict()
    falcons = {*known.FALCON.values()} if name == "falcon_h1" else set()  # only a provider builds it
    assert config_keys.unaccounted(family, defaults).keys() <= falcons
    left_to_the_provider = {
        "clip_qkv", "use_bidirectional_attention", "add_cross_attention", "swiglu_alpha", "mamba_hidden_act",
        "time_step_limit", "mamba_proj_bias", "residual_in_fp32", *falcons,
    }  # fmt: skip
    changed = config_keys.unaccounted(family, dict.fromkeys(defaults, 3))
    assert changed.keys() <= {*left_to_the_provider, "is_encoder_decoder"}


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("llama", "max_position_embeddings", "$(echo x)"),
        ("llama", "attention_dropout", "$(echo x)"),
        ("llama", "rms_norm_eps", "$(echo x)"),
        ("llama", "rms_norm_eps", "nan"),
        ("llama", "rope_theta", "$(echo x)"),
        ("phi3", "resid_pdrop", ["; x"]),
        ("mistral", "sliding_window", 4.5),
        ("deepseek_v3", "routed_scaling_factor", "$(echo x)"),
    ],
)
def test_a_value_of_the_wrong_type_never_reaches_the_flags(job, family, key, value):
    job.write(Megatron(), family)
    with pytest.raises(CheckpointError, match="must be a|wrong type"):  # noqa: RUF043
        npar.convert(job.hf, job.root / "other", Megatron(), config=tiny_config(family, **{key: value}))


@pytest.mark.parametrize(
    ("options", "sequential"),
    [
        ({"format": "torch", "grouped_gemm": False}, True),
        ({"format": "torch"}, False),
        ({"spec": "local"}, False),
    ],
)
def test_experts_are_declared_sequential_where_their_names_depend_on_it(job, options, sequential):
    job.write(Megatron(**options), "deepseek_v3" if "format" in options else "mixtral")
    flags = shlex.split(job.report.notes[0].partition(": ")[2])
    assert "--finetune" in flags and ("--no-moe-grouped-gemm" in flags) == sequential
    assert any("before Megatron-LM 0.21" in note for note in job.report.notes) == sequential
