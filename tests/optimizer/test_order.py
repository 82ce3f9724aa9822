"""The order and the groups that numbered state is read by, against the installed transformers, 4 or 5."""

import re
import warnings

import pytest

import neuronpar as npar
from neuronpar.testing.generate import tiny_config
from tests.layouts.test_families import VARIANTS
from tests.optimizer.helpers import MOMENTS, state
from tests.support.folders import assert_same, load

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")
pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("error::neuronpar.CheckpointWarning")]


def trainers_optimizer(model):
    spared = transformers.Trainer.get_decay_parameter_names(None, model)
    every = {name: x for name, x in model.named_parameters() if x.requires_grad}
    groups = [[x for name, x in every.items() if (name in spared) is side] for side in (True, False)]
    return torch.optim.AdamW([{"params": groups[0]}, {"params": groups[1], "weight_decay": 0.0}])


def save_stepped(model, folder):
    """Each first moment is its weight, so a file of weights is what to expect of them."""
    optimizer = trainers_optimizer(model)
    for x in model.parameters():
        if x.requires_grad:
            x.data.normal_()
            optimizer.state[x] = {
                "step": torch.tensor(4.0),
                "exp_avg": x.data.clone(),
                "exp_avg_sq": x.data**2,
            }
    model.save_pretrained(folder)
    torch.save(optimizer.state_dict(), folder / "optimizer.pt")
    return optimizer


def expected_of(folder):
    weights = {
        name: x for name, x in load(folder).items() if "correction" not in name and "expert_bias" not in name
    }
    return {
        f"{name}:{kind}": x**power for name, x in weights.items() for power, kind in enumerate(MOMENTS, 1)
    }


@pytest.mark.parametrize(("family", "settings"), VARIANTS)
def test_every_family_is_read_and_written_in_its_classes_order(family, settings, tmp_path, out):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {family}")
    config = transformers.AutoConfig.for_model(**tiny_config(family, **settings))
    model = transformers.AutoModelForCausalLM.from_config(config)
    theirs = save_stepped(model, tmp_path / "run").state_dict()
    # Only transformers 4 gives single experts a bias, which no table has.
    biased = any(name.endswith("experts.0.up_proj.bias") for name in model.state_dict())
    if biased or family in ("beam", "deepseek_v4", "gemma4_text", "qwen4_exp_text"):
        with pytest.raises(npar.CheckpointError, match="order cannot be settled"):
            state(tmp_path / "run")
        return
    assert_same(state(tmp_path / "run"), expected_of(tmp_path / "run"))
    npar.convert(tmp_path / "run", out, npar.HuggingFace(), optimizer=True)
    ours = torch.load(out / "optimizer.pt")
    assert [group["params"] for group in ours["param_groups"]] == [
        g["params"] for g in theirs["param_groups"]
    ]
    torch.testing.assert_close(ours["state"], theirs["state"], rtol=0, atol=0)


@pytest.mark.parametrize("family", ["nemotron_h", "gpt_neox", "hy_v3", "gemma4_text"])
def test_names_are_those_in_memory_and_not_the_files(family, tmp_path):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {family}")
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(**tiny_config(family))
    )
    optimizer = save_stepped(model, tmp_path)
    names = {x: name for name, x in model.named_parameters()}
    for group in optimizer.param_groups:
        group["param_names"] = [names[x] for x in group["params"]]
    torch.save(optimizer.state_dict(), tmp_path / "optimizer.pt")
    wanted = {name: x for name, x in expected_of(tmp_path).items() if "layer_scalar" not in name}
    assert_same(state(tmp_path), wanted)


def test_a_classifiers_head_comes_last(tmp_path, out):
    config = transformers.AutoConfig.for_model(**tiny_config("qwen2"))
    save_stepped(transformers.AutoModelForSequenceClassification.from_config(config), tmp_path / "run")
    assert_same(state(tmp_path / "run"), expected_of(tmp_path / "run"))
    with pytest.warns(npar.CheckpointWarning):
        npar.convert(tmp_path / "run", out, npar.Megatron(tp=2), optimizer=True)
    assert_same(state(out), expected_of(tmp_path / "run"))


def test_an_adapter_goes_by_its_base(cli, tmp_path, out):
    peft = pytest.importorskip("peft")
    config = transformers.AutoConfig.for_model(**tiny_config("llama"))
    config.save_pretrained(tmp_path / "base")
    base = transformers.AutoModelForCausalLM.from_config(config)
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules="all-linear"))
    optimizer = trainers_optimizer(model)
    for group in optimizer.param_groups:
        group["params"] = [x for x in group["params"] if x.requires_grad]
    for x in optimizer.param_groups[0]["params"]:
        x.data.normal_()
        optimizer.state[x] = {"step": torch.tensor(4.0), "exp_avg": x.data.clone(), "exp_avg_sq": x.data**2}
    model.save_pretrained(tmp_path / "run")
    torch.save(optimizer.state_dict(), tmp_path / "run/optimizer.pt")
    cli.refuses(tmp_path / "run", out, "--optimizer", naming=["base model", "--config"])
    for layout in ("neuron", "megatron", "dcp"):
        options = ("--optimizer", "--to", layout, "--config", tmp_path / "base")
        cli.refuses(tmp_path / "run", out, *options, naming=["only with --to hf"])
    assert_same(state(tmp_path / "run", config=tmp_path / "base"), expected_of(tmp_path / "run"))


@pytest.mark.parametrize(
    ("family", "frozen", "is_settled"),
    [
        ("llama", "embed_tokens", True),
        ("qwen2", "embed_tokens|lm_head", True),
        ("qwen2", "norm", False),  # they have the shape of Q's bias
        ("llama", "mlp|norm", True),
        ("llama", r"layers\.0\.", False),
        ("llama", r"layers\.1\.mlp\.gate", False),
        ("llama", r"^model\.", False),  # the head has the embedding's shape
    ],
)
def test_frozen_weights_are_found_if_the_shapes_leave_one_choice(tmp_path, family, frozen, is_settled):
    stated = tiny_config(family, tie_word_embeddings=False)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**stated))
    for name, x in model.named_parameters():
        x.requires_grad_(not re.search(frozen, name))
    save_stepped(model, tmp_path)
    if is_settled:
        assert_same(
            state(tmp_path), {n: x for n, x in expected_of(tmp_path).items() if not re.search(frozen, n)}
        )
    else:
        with pytest.raises(npar.CheckpointError, match="their shapes do not show which"):
            state(tmp_path)


def extended(added, frozen, tied=False):
    """As a subclass makes it. The body's hidden size is 24, and the vocabulary's 40."""
    stated = tiny_config("llama", tie_word_embeddings=tied, hidden_size=24, vocab_size=40)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**stated))
    for name, size in added.items():
        if isinstance(size, tuple):
            setattr(model, name, torch.nn.Parameter(torch.zeros(size)))
        elif size == "with a norm":
            setattr(model, name, torch.nn.Sequential(torch.nn.LayerNorm(7), torch.nn.Linear(7, 2)))
        else:
            setattr(model, name, torch.nn.Linear(24, size))
    for name, x in model.named_parameters():
        x.requires_grad_(not re.search(frozen, name))
    return model


@pytest.mark.parametrize(
    ("added", "frozen"),
    [
        ({"v_head": 1}, "nothing"),
        ({"v_head": 1}, "^(model|lm_head)"),
        ({"v_head": 1, "a_head": 2}, "embed"),
        ({"draft": 40}, "nothing"),
        ({"temperature": (1,), "v_head": 1}, "nothing"),
        ({"head": "with a norm"}, "nothing"),
    ],
    ids=str,
)
def test_what_a_subclass_adds_is_read_and_written_in_torchs_order(tmp_path, out, added, frozen):
    theirs = save_stepped(extended(added, frozen), tmp_path / "run").state_dict()
    wanted = {name: x for name, x in expected_of(tmp_path / "run").items() if not re.search(frozen, name)}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of the tensors beside the model
        assert_same(state(tmp_path / "run"), wanted)
        report = npar.convert(tmp_path / "run", out, optimizer=True)
    several = len(added) > 1 or "with a norm" in added.values()
    assert any("if the model makes them in another" in warning for warning in report.warnings) == several
    ours = torch.load(out / "optimizer.pt")
    assert [one["params"] for one in ours["param_groups"]] == [
        one["params"] for one in theirs["param_groups"]
    ]
    torch.testing.assert_close(ours["state"], theirs["state"], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("added", "frozen", "tied", "refusal"),
    [
        ({"draft": 40}, "lm_head", False, "their shapes do not show which"),
        ({"head": (40, 24)}, "embed", True, "may be buffers: head"),
        ({"v_head": 1, "a_head": 1}, "nothing", False, "do not tell them apart"),
    ],
    ids=str,
)
def test_an_added_tensor_is_not_taken_for_another_of_its_shape(tmp_path, added, frozen, tied, refusal):
    save_stepped(extended(added, frozen, tied), tmp_path)
    with pytest.raises(npar.CheckpointError, match=refusal):
        state(tmp_path)


def test_frozen_weights_leave_the_order_open(cli, tmp_path, out):
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(**tiny_config("llama"))
    )
    model.model.layers[0].mlp.up_proj.requires_grad_(False)
    model.save_pretrained(tmp_path / "run")
    trained = [x for x in model.parameters() if x.requires_grad]
    torch.save(torch.optim.AdamW(trained).state_dict(), tmp_path / "run/optimizer.pt")
    cli.refuses(tmp_path / "run", out, "--optimizer", naming=["20 where the model has 21", "frozen"])


@pytest.mark.parametrize(
    ("make", "naming"),
    [
        (lambda every: torch.optim.SGD(every, momentum=0.9), "momentum_buffer"),
        (lambda every: torch.optim.SGD(every), "not Adam"),
        (lambda every: torch.optim.AdamW(every, amsgrad=True), "max_exp_avg_sq"),
        (lambda every: torch.optim.NAdam(every), "mu_product"),
        (lambda every: torch.optim.AdamW(list(every)[::-1]), "has the shape"),
    ],
)
def test_other_optimizers_and_orders_are_refused(cli, tmp_path, out, make, naming):
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(**tiny_config("llama"))
    )
    optimizer = make(model.parameters())
    sum(x.sum() for x in model.parameters()).backward()
    optimizer.step()
    model.save_pretrained(tmp_path / "run")
    torch.save(optimizer.state_dict(), tmp_path / "run/optimizer.pt")
    cli.refuses(tmp_path / "run", out, "--optimizer", naming=[naming, "without --optimizer"])
    assert naming in cli.ok("inspect", tmp_path / "run").err
    cli.convert(tmp_path / "run", out)
