"""The defaults that the tables use are those of transformers' config classes.

`python -m tests.models.test_defaults [MODEL_TYPE...]` writes them again, and adds the types that it is given.
"""

import dataclasses
import json
import sys
from pathlib import Path

import pytest

# Not found through the package, which cannot be imported while a table's type is missing here.
FILE = Path(__file__).parents[2] / "neuronpar/models/families/defaults.jsonl"
# They bear on neither the tensors nor the logits.
IDLE = {
    "initializer_range", "use_cache", "pretraining_tp", "output_router_logits", "router_aux_loss_coef",
    "router_jitter_noise", "num_logits_to_keep",
}  # fmt: skip
IDLE_ENDS = ("_token_id", "_token_index", "dropout", "_pdrop")
# transformers builds no prediction layers, so its default says nothing about what a checkpoint has.
UNBUILT = {"num_mtp_layers", "num_nextn_predict_layers"}
# Where these are null the class works them out, as `Settings` does.
DERIVED = {"head_dim", "num_key_value_heads", "layer_types", "rope_parameters"}


def declared(model_type):
    """What the class declares. An instance also has what follows from that, which other sizes would change."""
    import transformers

    config = transformers.AutoConfig.for_model(model_type)
    common = {field.name for field in dataclasses.fields(transformers.PreTrainedConfig)}
    values = {}
    for field in dataclasses.fields(config):
        key = field.name
        value = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        if key in common | IDLE | UNBUILT or key.endswith(IDLE_ENDS) or (value is None and key in DERIVED):
            continue
        values[key] = value
    values |= rotary(getattr(config, "rope_parameters", None) or {})
    return json.loads(json.dumps({"model_type": model_type, **dict(sorted(values.items()))}))


def rotary(rope):
    """In the spelling of transformers 4, where a config may state one of these and leave out the rest."""
    if "full_attention" in rope:
        local = rope.get("sliding_attention") or {}
        base = {"rope_local_base_freq": local["rope_theta"]} if "rope_theta" in local else {}
        return rotary(rope["full_attention"] or {}) | base
    scaling = dict(rope)
    values = {key: scaling.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in scaling}
    return values | ({"rope_scaling": scaling} if scaling.get("rope_type", "default") != "default" else {})


def stored():
    """Also from a file with the marks of a merge conflict."""
    lines = [json.loads(line) for line in FILE.read_text().splitlines() if line.startswith("{")]
    return {line["model_type"]: line for line in lines}


@pytest.mark.torch
def test_the_stored_defaults_are_not_stale():
    pytest.importorskip("transformers", minversion="5.27")
    assert stored() == {model_type: declared(model_type) for model_type in stored()}


if __name__ == "__main__":
    FILE.write_text("".join(json.dumps(declared(name)) + "\n" for name in sorted({*stored(), *sys.argv[1:]})))
