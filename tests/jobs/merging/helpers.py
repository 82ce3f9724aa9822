"""Settings and small models. Importing this skips the tests unless torch, PEFT and transformers are there."""

import pytest

torch, peft, transformers = (pytest.importorskip(name) for name in ("torch", "peft", "transformers"))
TOKENS = torch.tensor([[1, 5, 9, 70, 33, 2, 17, 79]])
CAUSAL, CLASSIFIER = transformers.AutoModelForCausalLM, transformers.AutoModelForSequenceClassification
QV = {"target_modules": ["q_proj", "v_proj"]}


def small(model_type, **changes):
    from tests.support.any_model import shrunk

    default = transformers.AutoConfig.for_model(model_type)
    return type(default).from_dict(shrunk(default.to_dict()) | changes)


def auto_for(task):
    return getattr(transformers, f"AutoModel{task}")


def whole(*modules):
    return {"target_modules": "all-linear", "modules_to_save": list(modules)}
