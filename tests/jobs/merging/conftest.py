"""A base, an adapter trained on it, and the check of their merge. torch is imported only when they are used."""

import pytest

import neuronpar as npar


@pytest.fixture
def base(tmp_path):
    from tests.jobs.merging.helpers import CAUSAL, torch, transformers

    def save(config, auto=CAUSAL, **options):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(**config) if isinstance(config, dict) else config
        auto.from_config(config).save_pretrained(tmp_path / "base", **options)
        return tmp_path / "base"

    return save


@pytest.fixture
def trained(tmp_path):
    from tests.jobs.merging.helpers import peft, torch

    def train(model, **options):
        model = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=6, **options)).eval()
        for parameter in model.parameters():
            parameter.data += torch.randn_like(parameter) / 8 * parameter.requires_grad
        model.save_pretrained(tmp_path / "adapter")
        return model

    return train


@pytest.fixture
def merges(tmp_path, out):
    from tests.jobs.merging.helpers import CAUSAL, TOKENS, torch

    def check(model, auto=CAUSAL, **inputs):
        report = npar.convert(tmp_path / "base", out, merge_adapter=tmp_path / "adapter", max_memory="16kB")
        ours, info = auto.from_pretrained(out, output_loading_info=True)
        assert not info["missing_keys"] and not info["mismatched_keys"]
        inputs = (
            inputs if {"pixel_values", "input_values"} & inputs.keys() else {"input_ids": TOKENS, **inputs}
        )
        torch.testing.assert_close(ours(**inputs)[0], model(**inputs)[0], atol=1e-4, rtol=1e-4)
        return report

    return check
