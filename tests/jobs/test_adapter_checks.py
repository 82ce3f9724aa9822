"""What `inspect` finds in an adapter that PEFT made."""

import pytest

import neuronpar as npar
from tests.support.peft_models import base, wrapped

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore::UserWarning:peft")]

from safetensors.torch import load_file, save_file  # noqa: E402


@pytest.mark.filterwarnings("ignore::neuronpar.CheckpointWarning")
def test_the_check_names_a_faulty_factor_with_or_without_the_adapters_config(tmp_path):
    model = wrapped("plain")
    state = model.state_dict()
    name = next(name for name in state if "lora_A" in name)
    state[name][1, 2] = float("nan")
    factor = name.replace(".default", "")
    torch.save(state, tmp_path / "pytorch_model.bin")
    model.config.save_pretrained(tmp_path)
    report = npar.inspect(tmp_path, check=True)
    assert report.faults == [factor] and "no adapter_config.json" in " ".join(report.warnings)
    assert report.parameters == npar.inspect(tmp_path).parameters
    model.peft_config["default"].save_pretrained(tmp_path)
    report = npar.inspect(tmp_path, check=True)
    assert report.faults == [name.removeprefix("base_model.model.").replace(".lora_A.default", "")]
    assert f"{factor}, which is folded into its weight, has 1 NaN, first at [1, 2]" in " ".join(
        report.warnings
    )


def test_the_base_shows_that_an_adapter_lacks_a_module(tmp_path):
    base("plain").save_pretrained(tmp_path / "base")
    wrapped("plain").save_pretrained(folder := tmp_path / "adapter")
    assert not npar.inspect(folder, config=tmp_path / "base", check=True).warnings
    factors = {name: x.clone() for name, x in load_file(folder / "adapter_model.safetensors").items()}
    module = next(iter(factors)).partition(".lora_")[0]
    save_file({n: x for n, x in factors.items() if module not in n}, folder / "adapter_model.safetensors")
    with pytest.warns(npar.CheckpointWarning, match=module.removeprefix("base_model.model.")):
        npar.inspect(folder, config=tmp_path / "base", check=True)


def test_a_factor_that_lacks_its_partner_is_named(tmp_path, out):
    base("plain").save_pretrained(tmp_path / "base")
    wrapped("plain").save_pretrained(folder := tmp_path / "adapter")
    assert not npar.inspect(folder, check=True).faults
    for path in (folder, folder / "adapter_config.json"):
        with pytest.raises(npar.LayoutError, match="Give the base"):
            npar.inspect(path, world_size=4)
    factors = {name: x.clone() for name, x in load_file(folder / "adapter_model.safetensors").items()}
    del factors[name := next(name for name in factors if "lora_B" in name)]
    save_file(factors, folder / "adapter_model.safetensors")
    assert npar.inspect(folder, check=True).faults == [name]
    with pytest.raises(npar.CheckpointError, match=f"lacks {name}"):
        npar.convert(tmp_path / "base", out, merge_adapter=folder)
