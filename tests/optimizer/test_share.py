"""A rank that resumes opens only what holds its share, and gets the state that it would from the whole checkpoint."""

import warnings

import pytest

import neuronpar as npar
from neuronpar import Megatron, Neuron, Rank
from neuronpar.jobs import load_into
from neuronpar.models import Model
from tests.live.helpers import assert_same, ranks_of
from tests.optimizer.helpers import BUCKETS, SOUND, carried, config, source
from tests.support.ranks import TRANSFORMERS, run_on_ranks

torch = pytest.importorskip("torch", minversion="2.6")
pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore::neuronpar.CheckpointWarning")]

DAMAGED = "megatron-llama-dp2-reshardable-damaged"
STAGED = [
    Neuron(tp=2, pp=2, dp=2, zero1=True),
    Neuron(tp=2, pp=2, zero1=False),
    Megatron(tp=2, pp=2, global_batch_size=4),
    npar.DCP(),
]


def resumed(folder, layout, rank, given):
    """The rank's weights and state, its groups' settings, and what it was warned of."""
    tensors = layout.tensors(Model.from_config(given), rank)
    own = {tensor.name: torch.full(tensor.shape, torch.nan) for tensor in tensors}
    optimizer = torch.optim.AdamW([{"params": [x]} for x in own.values()])
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        npar.load_into(own, folder, layout, rank, given, optimizer=optimizer)
    state = {f"{name}:{kind}": x for name in own for kind, x in optimizer.state[own[name]].items()}
    assert state
    return own | state, (optimizer.state_dict()["param_groups"], [str(one.message) for one in said])


def assert_as_from_the_whole(monkeypatch, folder, given):
    model = Model.from_config(given)
    layout = Megatron(tp=1 if model.heads % 2 else 2, pp=2, ep=2 if model.experts else 1)
    ranks = {rank: resumed(folder, layout, rank, given) for rank in ranks_of(layout, given)}
    monkeypatch.setattr(load_into, "share_of", lambda *_: None)
    for rank, (tensors, rest) in ranks.items():
        expected = resumed(folder, layout, rank, given)
        assert_same(tensors, expected[0])
        assert rest == expected[1]


@pytest.mark.parametrize("name", [name for name in SOUND if "lora" not in name])
def test_trainers_own_saves(monkeypatch, name):
    assert_as_from_the_whole(monkeypatch, source(name), config(name))


@pytest.mark.parametrize("stored", STAGED, ids=str)
def test_saves_of_several_stages(monkeypatch, out, stored):
    carried(BUCKETS, out, stored)
    assert_as_from_the_whole(monkeypatch, out, config(BUCKETS))


def test_the_state_of_other_stages_stays_shut(out, opened):
    carried(BUCKETS, out, STAGED[0])
    opened.clear()
    resumed(out, STAGED[0], Rank(tp=1, pp=1), config(BUCKETS))
    first_stage = {path for path in opened if "/optim/" in path and path.endswith("pp_rank_00.pt")}
    assert [path.rpartition("/")[2] for path in first_stage] == ["dp_rank_00_tp_rank_00_pp_rank_00.pt"]
    assert any("/optim/dp_rank_01_tp_rank_01_pp_rank_01.pt" in path for path in opened)


def test_masters_that_are_out_of_place_in_the_share_are_refused():
    with pytest.raises(npar.CheckpointError, match="masters do not round to their weights"):
        resumed(source(DAMAGED), Megatron(tp=2, pp=2), Rank(tp=1), config(DAMAGED))


def test_state_of_the_share_that_is_not_there_is_refused(out):
    carried(BUCKETS, out, STAGED[0])
    next(out.rglob("optim/dp_rank_01_tp_rank_01_pp_rank_01.pt.tensors/tensor_1.pt")).unlink()
    resumed(out, STAGED[0], Rank(), config(BUCKETS))
    with pytest.raises(npar.CheckpointError, match=r"tensor_1\.pt"):
        resumed(out, STAGED[0], Rank(tp=1, pp=1), config(BUCKETS))


def _from_its_own_rows(model, folder):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
    from torch.distributed.fsdp import fully_shard
    from transformers import AutoModelForCausalLM

    def build():
        module = fully_shard(AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32))
        return module, torch.optim.AdamW(module.parameters())

    saved, optimizer = build()
    saved(ids := torch.arange(12).reshape(2, 6), labels=ids).loss.backward()
    optimizer.step()
    dcp.save(
        {"model": saved.state_dict(), "optimizer": get_optimizer_state_dict(saved, optimizer)},
        checkpoint_id=folder,
    )
    loaded, fresh = build()
    npar.load_into(loaded, folder, optimizer=fresh)
    assert any(not x.to_local().numel() for x in loaded.parameters()) == bool(torch.distributed.get_rank())
    for ours, theirs in zip(loaded.parameters(), saved.parameters(), strict=True):
        ours, theirs = fresh.state[ours], optimizer.state[theirs]
        assert ours.pop("step") == theirs.pop("step") == 1
        assert_same(*({kind: x.to_local() for kind, x in one.items()} for one in (ours, theirs)))


def test_a_rank_with_no_row_of_a_parameter_still_gets_its_step(tiny_checkpoint, tmp_path):
    pytest.importorskip("transformers", minversion="5")
    run_on_ranks(
        _from_its_own_rows, 2, tiny_checkpoint("qwen2_moe"), tmp_path / "saved", preload=TRANSFORMERS
    )
