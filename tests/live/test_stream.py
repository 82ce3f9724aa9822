"""A sync whose target is a function, and which ranks a collective call connects."""

import weakref

import pytest

import neuronpar as npar
from neuronpar import Rank
from tests.live.helpers import blank
from tests.support.folders import assert_same, load
from tests.support.ranks import run_on_ranks

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.torch


def _stream_to_two(src):
    rank, layout = torch.distributed.get_rank(), npar.Megatron(tp=2, etp=1, ep=2)
    place = (layout, Rank(tp=rank, ep=rank, etp=0)) if rank < 2 else None
    source = place and (npar.load_shard(src, *place), *place)
    got, alive, most = {}, [], 0

    def load_weights(weights):
        nonlocal most
        for name, tensor in weights:
            got[name] = tensor.numpy().copy()
            alive.append(weakref.ref(tensor))
            most = max(most, sum(one() is not None for one in alive))

    # Rank 1 sends and receives, and rank 2 has no config.
    with npar.Sync(
        source, load_weights if rank else None, src if rank < 2 else None, bucket_size=5000
    ) as sync:
        for _ in range(2):
            got.clear()
            sync()
            assert_same(got, load(src) if rank else {})
    assert most <= 2


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_a_function_gets_whole_tensors_one_after_another(tiny_checkpoint, family):
    run_on_ranks(_stream_to_two, 3, tiny_checkpoint(family, dtype="fp32", vocab_size=101))


def test_a_function_may_stop_early_keep_everything_or_fail(tiny_checkpoint):
    src = tiny_checkpoint(dtype="fp32", tie_word_embeddings=True)
    weights, kept = npar.load_shard(src), {}
    assert npar.Sync(weights, next, src, bucket_size=100)().warnings == []
    npar.Sync(weights, kept.update, src, bucket_size=100)()
    assert_same({name: tensor.numpy() for name, tensor in kept.items()}, load(src))
    sync = npar.Sync(weights, lambda weights: 1 / 0, src)
    with pytest.raises(npar.SyncError, match="broke off: division by zero"):
        sync()
    assert not sync.complete
    with pytest.raises(ValueError, match="leave delta out"):
        npar.Sync(weights, kept.update, src, delta=True)
    with pytest.raises(npar.SyncError, match="nothing to compare"):
        npar.Sync(weights, kept.update, src).verify()


def test_a_function_cannot_put_off_taking_the_weights(tiny_checkpoint):
    src, kept = tiny_checkpoint(), []
    weights = npar.load_shard(src)
    with pytest.raises(npar.SyncError, match="before it returns"):
        npar.Sync(weights, lambda pairs: (pair for pair in pairs), src)()
    npar.Sync(weights, kept.append, src)()
    with pytest.raises(npar.SyncError, match="only until"):
        next(kept[0])


@pytest.mark.parametrize("kind", ["vit", "granitemoe", "llava"])
def test_a_function_gets_what_save_pretrained_writes(kind, tmp_path):
    transformers = pytest.importorskip("transformers", minversion="5")
    small = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    text, vision = small | {"vocab_size": 8}, small | {"image_size": 8, "patch_size": 4}
    towers = {"text_config": text, "vision_config": vision}
    config = transformers.AutoConfig.for_model(kind, **{"vit": vision, "llava": towers}.get(kind, text))
    auto = {"vit": "AutoModel", "llava": "AutoModelForImageTextToText"}.get(kind, "AutoModelForCausalLM")
    model, kept = getattr(transformers, auto).from_config(config), {}
    model.save_pretrained(tmp_path)
    npar.Sync(model, kept.update)()
    assert_same({name: tensor.numpy() for name, tensor in kept.items()}, load(tmp_path))


def _stage_to_stage(src):
    rank, layout = torch.distributed.get_rank(), npar.Megatron(pp=3)
    place = layout, Rank(pp=rank % 3)
    expected = npar.load_shard(src, *place)
    own = expected if rank < 3 else blank(expected)
    with npar.Sync(config=src, **{"source" if rank < 3 else "target": (own, *place)}) as sync:
        sync()
        assert_same(own, expected)
        return set(sync._team.peers)


def test_only_ranks_that_exchange_bytes_and_a_tree_are_connected(tiny_checkpoint):
    peers = run_on_ranks(_stage_to_stage, 6, tiny_checkpoint(num_hidden_layers=3))
    pairs = {(rank, peer) for rank, own in enumerate(peers) for peer in own if rank < peer}
    assert pairs == {(0, 1), (0, 2), (2, 3), (0, 4), (4, 5)} | {(0, 3), (1, 4), (2, 5)}
