"""The run_config.yaml and train_state.pt that are written for Megatron-Bridge, against those that it wrote."""

import re

import pytest

from neuronpar import CheckpointError, Megatron, dtypes
from neuronpar.formats import torchzip, yamlfile
from neuronpar.layouts.megatron import bridge
from neuronpar.layouts.megatron.args import run_config
from neuronpar.layouts.megatron.args.known import FORWARD
from neuronpar.layouts.megatron.args.saved import effective
from neuronpar.models import Model
from neuronpar.testing.generate import tiny_config
from tests.support import reference
from tests.support.folders import read_json

RUN_CONFIG = "sharded/iter_0000000/run_config.yaml"
# Release 0.6 builds some models by other classes.
CASES = [case for case in reference.cases("bridge") if "bridge06" not in case.name]
# Harmless to a reader, whom the tensors tell, but a model cannot be built without them.
SHAPING = (
    "linear_",
    "mamba_",
    "dsa_indexer_n",
    "dsa_indexer_head",
    "dsa_indexer_rope",
)
# Where Bridge's file says the same in other words, or has its class's default and not the config's value.
DIFFERENT = {
    "hetereogenous_dist_checkpoint", "make_vocab_size_divisible_by", "moe_router_dtype", "rope_scaling_factor",
    "expert_tensor_parallel_size", "mscale_all_dim",
}  # fmt: skip
DIFFERENT_IN = {
    "gemma3-vl-tp1": {
        "vision_start_token_id", "vision_end_token_id", "vision_projector_config.image_size",
        "vision_projector_config.patch_dim", "vision_projector_config.tokens_per_image",
    },
    "ernie45moe-tp2": {"attention_dropout"},
    "qwen25vl-tp2": {"mrope_section", "vision_config.dtype"},
}  # fmt: skip


def written(config, layout=None, predicting=0, stacked=True):
    return bridge.frames(
        layout or Megatron(format="bridge"), Model(config), dtypes.BFLOAT16, predicting, stacked
    )


def document(output):
    return yamlfile.loads(output.files["run_config.yaml"].data, "run_config.yaml")


def flat(section, prefix=""):
    """By dotted names, with a function known by its own, and a model config's two levels as one."""
    found = {}
    for name, value in section.items():
        if name == "transformer":
            found |= flat(value) | {"_target_": section["_target_"], "transformer": value["_target_"]}
        elif isinstance(value, dict) and name.endswith("_config"):
            found |= flat(value, f"{name}.")
        else:
            found[prefix + name] = value.get("_target_", value) if isinstance(value, dict) else value
    if pattern := found.get("hybrid_layer_pattern"):
        found["hybrid_layer_pattern"] = pattern.rstrip("/")
    if function := found.get("activation_func"):
        found["activation_func"] = function.rpartition(".")[2]
    return found


def fields_of(case):
    return flat(yamlfile.read(str(case / RUN_CONFIG))["model"])


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_the_model_is_the_one_that_bridge_saved(case):
    facts, theirs = read_json(case / "case.json"), fields_of(case)
    layout = Megatron(format="bridge", tp=facts["tp"], ep=facts["ep"])
    output = written(read_json(case / "hf/config.json"), layout, facts["mtp_layers"])
    assert not output.warnings
    ours = flat(document(output)["model"])
    different = DIFFERENT | DIFFERENT_IN.get(case.name, set())
    stated = {name: value for name, value in ours.items() if name not in different}
    assert stated == {name: theirs.get(name, "no such field") for name in stated}
    plain = fields_of(case.with_name("deepseekv3-mtp-tp2-ep2"))
    left_out = {
        name: value for name, value in theirs.items() if name.startswith(SHAPING) and name not in ours
    }
    assert {name: value for name, value in left_out.items() if value != plain.get(name, value)} == {}
    assert ours.get("mtp_num_layers", 0) == (theirs["mtp_num_layers"] or 0)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_what_is_left_out_has_its_default_in_bridges_file(case):
    output = written(read_json(case / "hf/config.json"))
    ours = effective({**FORWARD, **run_config.args_of(document(output))})
    theirs = effective(run_config.args_of(yamlfile.read(str(case / RUN_CONFIG))))
    names = ours.keys() & theirs.keys() - DIFFERENT
    assert {name: ours[name] for name in names} == {name: theirs[name] for name in names}


@pytest.mark.parametrize("case", CASES[:1], ids=lambda case: case.name)
def test_the_train_state_is_bridges(case, tmp_path):
    def numbers(path):
        return {name: (view.dtype, torchzip.number(view)) for name, view in torchzip.read(str(path)).items()}

    (tmp_path / "ours.pt").write_bytes(written(tiny_config("llama")).files["train_state.pt"].data)
    assert numbers(tmp_path / "ours.pt") == numbers(case / "sharded/iter_0000000/train_state.pt")


@pytest.mark.parametrize(
    ("family", "config", "fields"),
    [
        (
            "llama",
            {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.5}},
            {"seq_len_interpolation_factor": 2.5},
        ),
        (
            "qwen3",
            {"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e6, "factor": 4.0}},
            {"position_embedding_type": "yarn", "yarn_rotary_scaling_factor": 4.0, "rotary_base": 1e6},
        ),
        (
            "deepseek_v3",
            {"rope_parameters": {"rope_type": "yarn", "rope_theta": 5e4, "factor": 32.0, "beta_fast": 1.0}},
            {"position_embedding_type": "rope", "rotary_scaling_factor": 32.0, "beta_fast": 1.0},
        ),
        (
            "gemma3_text",
            {"layer_types": ["full_attention", "sliding_attention"], "sliding_window": 4},
            {"interleaved_attn_pattern": ["full_attention", "sliding_attention"], "window_size": 4},
        ),
        (
            "glm_moe_dsa",
            {"num_hidden_layers": 6, "index_topk_pattern": "FFSSFS"},
            {"dsa_indexer_skip_topk_offset": 2, "dsa_indexer_topk_freq": 3},
        ),
    ],
)
def test_what_flags_leave_to_a_provider_is_stated(family, config, fields):
    output = written(tiny_config(family, **config))
    assert not output.warnings
    assert flat(document(output)["model"]).items() >= fields.items()


@pytest.mark.parametrize(
    ("family", "config", "need"),
    [
        ("gemma2", {}, "embeddings multiplied .* linear_proj.post_layernorm"),
        (
            "llama",
            {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}},
            "RoPE scaled",
        ),
        (
            "olmoe",
            {"clip_qkv": 8.0, "num_key_value_heads": 4},
            "supply: the effect, if any, of the config's clip_qkv=8.0$",
        ),
        ("olmoe", {"num_key_value_heads": 2}, "k_layernorm as wide as the KV heads"),
        ("falcon_h1", {"mamba_rms_norm": True, "mamba_norm_before_gate": True}, "norm before its gate"),
        ("nemotron_h", {"time_step_limit": [0.0, 5.0]}, "time_step_limit"),
        ("glm_moe_dsa", {"num_hidden_layers": 5, "index_topk_pattern": "FSFFS"}, "no period"),
    ],
)
def test_what_bridge_cannot_compute_is_a_warning(family, config, need):
    (warning,) = written(tiny_config(family, **config)).warnings
    assert re.search(need, warning)


@pytest.mark.parametrize(
    ("family", "config", "field"),
    [
        ("deepseek_v2", {"topk_method": "greedy", "n_group": 2, "topk_group": 1}, "moe_router_num_groups"),
        ("falcon_h1", {"mamba_rms_norm": False, "mamba_norm_before_gate": True}, "norm_before_gate"),
    ],
)
def test_a_key_that_the_model_ignores_is_not_stated(family, config, field):
    assert field not in flat(document(written(tiny_config(family, **config)))["model"])


@pytest.mark.parametrize(
    ("family", "config", "note"),
    [
        ("llama", {}, None),
        ("phi3", {}, "no mapping"),
        ("glm4_moe", {"num_nextn_predict_layers": 1}, "mtp_num_layers=None"),
    ],
)
def test_notes_say_what_bridge_cannot_do_with_it(family, config, note):
    _, *notes = written(tiny_config(family, **config)).notes
    assert [note in one for one in notes] == ([True] if note else [])


def test_a_configs_text_never_reaches_what_bridge_evaluates():
    call = {"_target_": "torch.zeros"}
    vision = {
        "depth": 2,
        "hidden_act": "${oc.env:HOME}",
        "extra": call,
        "_target_": "torch.ones",
        "_args_": [1],
    }
    config = {"model_type": "qwen3_5", "text_config": tiny_config("qwen3_5_text"), "vision_config": vision}
    stated = document(written(config))["model"]["vision_config"]
    assert stated.keys() == {"_target_", "depth", "dtype"}
    assert stated["_target_"].endswith(".Qwen3_5VisionConfig")
    with pytest.raises(CheckpointError, match="initializer_range must be a finite number"):
        written(tiny_config("llama", initializer_range=call))
