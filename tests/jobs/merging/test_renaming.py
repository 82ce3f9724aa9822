"""Modules that transformers renames as it loads the base."""

import pytest

from neuronpar.models import renaming
from tests.jobs.merging.helpers import CAUSAL, QV, auto_for, small, torch, transformers, whole
from tests.support.folders import edit_json, load, save_file

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore::UserWarning")]


@pytest.mark.parametrize(
    ("name", "options", "rows"),
    [
        ("gpt_neox", whole("lm_head"), 96),
        ("gpt_neox", {}, 99),  # its query_key_value has 96 rows too
        ("phimoe", {**QV, "target_parameters": ["router.weight", "experts.down_proj"]}, 96),
        (
            "granitemoe",
            {"target_modules": [], "target_parameters": ["router.weight", "experts.gate_up_proj"]},
            96,
        ),
    ],
)
def test_modules_that_transformers_renames(base, trained, merges, name, options, rows):
    model = CAUSAL.from_pretrained(base(small(name)))
    model.resize_token_embeddings(rows, mean_resizing=False)
    assert not merges(trained(model, **options)).warnings


def test_a_head_under_an_unknown_name_is_not_added_beside_it(cli, base, trained, tmp_path, out):
    source = base(small("gpt_neox"))
    trained(CAUSAL.from_pretrained(source), **whole("lm_head"))
    tensors = {name.replace("embed_out", "unembed"): x for name, x in load(source).items()}
    (source / "model.safetensors").unlink()
    save_file(tensors, source / "model.safetensors")
    edit_json(source / "config.json", model_type="new", tie_word_embeddings=None)
    cli.refuses(source, out, "--merge-adapter", tmp_path / "adapter", naming=["lm_head.weight", "renames"])


@pytest.mark.parametrize("name", renaming.RENAMINGS)
def test_the_renamings_are_transformers_own(name):
    from transformers.core_model_loading import revert_weight_conversion

    config = transformers.AutoConfig.for_model(name)
    if name in transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        config, task = small(name), "ForCausalLM"
    else:
        task = "ForSemanticSegmentation" if name == "segformer" else ""
    with torch.device("meta"):
        model = auto_for(task).from_config(config)
    state = model.state_dict()
    in_memory = {id(tensor): key for key, tensor in state.items()}
    saved = revert_weight_conversion(model, state)
    theirs = {key: in_memory[id(tensor)] for key, tensor in saved.items() if id(tensor) in in_memory}
    renamed = renaming.renamer(config.to_dict())
    assert {key: renamed(key) for key in theirs} == theirs
    assert list(theirs) != list(theirs.values())
