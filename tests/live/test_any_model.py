"""Live models that have no table. The judge is what from_pretrained loads."""

import pytest

import neuronpar as npar
from tests.support.ranks import TRANSFORMERS, run_on_ranks

torch = pytest.importorskip("torch", minversion="2.6")
transformers = pytest.importorskip("transformers", minversion="5")
pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("error::neuronpar.CheckpointWarning")]

from safetensors.torch import save_file  # noqa: E402
from torch.distributed.fsdp import fully_shard  # noqa: E402
from torch.distributed.tensor import DTensor  # noqa: E402

from tests.support.any_model import OTHERS, assert_equal, build, reloaded, scrambled, stored  # noqa: E402

MODELS = {
    **OTHERS,  # tied weights
    "gpt_neox": "AutoModelForCausalLM",  # renamed on disk
    "phimoe": "AutoModelForCausalLM",  # experts that are fused in memory only
    "jamba": "AutoModelForCausalLM",
    "qwen2_vl": "AutoModelForImageTextToText",
    "llava": "AutoModelForImageTextToText",  # a table for its language model only
    "step3p7": "AutoModelForImageTextToText",  # rows that are reordered on disk
    "vit": "AutoModel",
}


def on_meta(model):
    with torch.device("meta"):
        return type(model)(model.config)


@pytest.mark.parametrize("as_in_memory", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_load_into_gives_what_was_saved(out, name, as_in_memory):
    saved = build(name, MODELS[name])
    saved.save_pretrained(out, save_original_format=not as_in_memory)
    other = build(name, MODELS[name], seed=1)
    assert not npar.verify_shards(other, out)
    for model in other, on_meta(saved):
        npar.load_into(model, out)
        assert_equal(model.state_dict(), saved.state_dict())
        assert len(list(model.parameters())) == len(list(saved.parameters()))  # so the ties hold
        assert npar.verify_shards(model, out)
    fresh = type(saved)(saved.config)
    computed = {name: x for name, x in fresh.named_buffers() if name not in fresh.state_dict()}
    assert_equal({name: model.get_buffer(name) for name in computed}, computed)


@pytest.mark.parametrize("name", MODELS)
def test_from_pretrained_loads_what_save_shard_wrote(tmp_path, out, name):
    model = build(name, MODELS[name])
    npar.save_shard(model, out, fsync=False)
    assert_equal(reloaded(model, out).state_dict(), model.state_dict())
    model.save_pretrained(tmp_path / "theirs")
    assert_equal(stored(out), stored(tmp_path / "theirs"))


@pytest.mark.parametrize("name", MODELS)
def test_sync_fills_a_model_or_its_state_dict(name):
    source, target = (build(name, MODELS[name], seed) for seed in (0, 1))
    for ends in (source, target), (source.state_dict(), target), (source, target.state_dict()):
        scrambled(target, 1)
        with npar.Sync(*ends, config=source.config) as sync:
            sync()
            assert sync.verify()
        assert_equal(target.state_dict(), source.state_dict())


def plain_module(seed):
    layers = torch.nn.Conv2d(3, 5, 2), torch.nn.BatchNorm2d(5), torch.nn.Linear(7, 7), torch.nn.Linear(7, 7)
    layers[3].weight = layers[2].weight
    return scrambled(torch.nn.Sequential(*layers), seed)


def test_a_plain_module_needs_no_config(tmp_path, out):
    saved, model = plain_module(0), plain_module(1)
    torch.save({"model": saved.state_dict(), "step": 3}, tmp_path / "last.pt")
    npar.load_into(model, tmp_path / "last.pt")
    assert_equal(model.state_dict(), saved.state_dict())
    npar.save_shard(model, out, fsync=False)
    assert_equal(stored(out), saved.state_dict())


def test_tied_tensors_cannot_take_two_values(tmp_path):
    model = plain_module(0)
    save_file(
        {name: torch.rand(x.shape).to(x) for name, x in model.state_dict().items()},
        tmp_path / "w.safetensors",
    )
    with pytest.raises(npar.LayoutError, match=r"ties 3.weight to 2.weight"):
        npar.load_into(model, tmp_path / "w.safetensors")
    assert_equal(model.state_dict(), plain_module(0).state_dict())


def test_verifying_notices_a_second_value_for_a_tied_tensor(tmp_path):
    model = plain_module(0)
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    for expected in [], ["3.weight"]:
        save_file(state, tmp_path / "w.safetensors")
        assert [
            one.name for one in npar.verify_shards(model, tmp_path / "w.safetensors").differences
        ] == expected
        with npar.Sync(state, model) as sync:
            sync()
            assert [one.name for one in sync.verify().differences] == expected
        state["3.weight"] += 1


def test_a_missing_expert_stops_a_load_before_any_write(out):
    build("phimoe", seed=1).save_pretrained(out)
    tensors = stored(out)
    del tensors[next(name for name in tensors if ".experts.2." in name)]
    save_file(tensors, out / "model.safetensors")
    model = build("phimoe")
    with pytest.raises(npar.LayoutError, match=r"layers.0.mlp.experts"):
        npar.load_into(model, out)
    assert_equal(model.state_dict(), build("phimoe").state_dict())


def gathered(model):
    return {n: x.full_tensor() if isinstance(x, DTensor) else x for n, x in model.state_dict().items()}


def _with_fsdp2(names, folder):
    for name in names:
        first, second = (build(name, MODELS[name], seed) for seed in (0, 1))
        model = on_meta(first)
        if name != "t5":  # whose stacks share their embedding
            fully_shard(model.get_encoder() if name == "whisper" else model.model)
        fully_shard(model)
        npar.load_into(model, folder / name)
        assert_equal(gathered(model), first.state_dict())
        assert npar.verify_shards(model, folder / name)
        npar.Sync(second if torch.distributed.get_rank() == 0 else None, model)()
        assert_equal(gathered(model), second.state_dict())
        npar.Sync(model, first)()
        assert_equal(first.state_dict(), second.state_dict())
        npar.save_shard(
            model, folder / f"{name}.saved", to=npar.HuggingFace(max_file_size="50kB"), fsync=False
        )


def test_fsdp2_loads_syncs_and_saves(tmp_path):
    """Three ranks divide neither the experts nor the rows evenly."""
    names = ["t5", "whisper", "phimoe", "qwen2_vl", "step3p7"]
    for name in names:
        build(name, MODELS[name]).save_pretrained(tmp_path / name)
    run_on_ranks(_with_fsdp2, 3, names, tmp_path, preload=TRANSFORMERS)
    for name in names:
        expected = build(name, MODELS[name], seed=1)
        assert_equal(reloaded(expected, tmp_path / f"{name}.saved").state_dict(), expected.state_dict())
