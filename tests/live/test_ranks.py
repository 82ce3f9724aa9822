"""Real gloo ranks. A launch is slow, so each runs several checks."""

import multiprocessing
import os
import sys
import time

import numpy as np
import pytest

import neuronpar as npar
from neuronpar import HuggingFace, Megatron, Neuron, Rank
from neuronpar.live import pull, routes
from neuronpar.plan.source import Transfer
from tests.live.helpers import NORM, K, assert_same, assert_untouched, blank, converted, files_of, ranks_of
from tests.support.ranks import run_on_ranks

torch = pytest.importorskip("torch")
dist = pytest.importorskip("torch.distributed")
pytestmark = pytest.mark.torch

from tests.live.device import on_device, on_host  # noqa: E402

TP2 = Neuron(tp=2)
SAVES = [
    (TP2, None),
    (Neuron(tp=4, fuse_qkv=True), HuggingFace(max_file_size="20kB")),
    (Megatron(tp=2, pp=2), None),
    (Megatron(tp=4, format="torch"), None),
    (Megatron(tp=2), HuggingFace(format="pytorch")),
    (Neuron(pp=2), Megatron(tp=4)),
]


def own_rank(layout, folder):
    ranks = ranks_of(layout, folder)
    return ranks[dist.get_rank() % len(ranks)]


def _save(src, out):
    written = []
    for i, (layout, to) in enumerate(SAVES):
        at = layout, own_rank(layout, src)
        shard = npar.load_shard(src, *at, framework="torch")
        if i == 1:
            shard = on_device(shard)
        saved = npar.save_shard(shard, out / str(i), *at, src, to=to, fsync=False, async_save=i % 2 == 0)
        if i % 2 == 0:
            for tensor in shard.values():
                tensor.zero_()
            dist.barrier()  # the trainer's group stays free
            saved = saved.result()
        assert saved.complete and (out / str(i) / "config.json").exists()
        written.append(saved.bytes)
    return written


def test_ranks_and_their_replicas_write_what_convert_writes(tiny_checkpoint, tmp_path):
    src = tiny_checkpoint(tie_word_embeddings=True)
    written = np.array(run_on_ranks(_save, 4, src, tmp_path))
    for i, (layout, to) in enumerate(SAVES):
        expected = converted(src, tmp_path / f"converted{i}", to or layout)
        assert files_of(tmp_path / str(i)) == expected
        assert written[:, i].sum() < sum(map(len, expected.values())), "nothing is written twice"
    assert written[:, 0].min() > 0, "replicas share the work"


def _fail_to_save(src, dst):
    rank, at = dist.get_rank(), (TP2, own_rank(TP2, src))
    shard = npar.load_shard(src, *at)

    def refused(text, state=shard, at=at, dst=dst, **options):
        with pytest.raises(npar.NeuronparError, match=text):
            npar.save_shard(state, dst, *at, src, overwrite=True, timeout=30, **options)
        dist.barrier()

    run = Transfer.run

    def full(*args):
        raise npar.OutputError("the disk is full")

    refused(f"missing: {NORM}", {name: a for name, a in shard.items() if (name, rank) != (NORM, 2)})
    refused("do not hold all of", at=(TP2, Rank(0)))
    refused("not saving the same thing: dtype", dtype="fp32" if rank == 1 else None)
    refused("not saving the same thing: save_id 8 against 7", save_id=8 if rank == 1 else 7)
    refused(f"{K}: its copies differ: .* rank 0 against .* rank 2", shard | {K: shard[K] + (rank == 2)})
    refused("not saving the same thing: dst", dst=dst.parent / "elsewhere" if rank else dst)
    with pytest.MonkeyPatch.context() as patch:
        if rank == 1:
            patch.setattr(
                Transfer, "run", lambda self, flush=None, **_: run(self) if flush is None else full()
            )
        refused("the disk is full", to=HuggingFace(max_file_size="20kB"))
    with pytest.MonkeyPatch.context() as patch:
        if rank == 1:
            patch.setattr(pull, "_answer", full)
        refused("the disk is full|lost contact", to="hf")


def test_a_failure_on_one_rank_is_raised_on_all_and_keeps_the_old_checkpoint(tiny_checkpoint):
    dst = tiny_checkpoint(seed=1)
    before = files_of(dst)
    run_on_ranks(_fail_to_save, 3, tiny_checkpoint(), dst, timeout=60)
    assert files_of(dst) == before


def _verify(src, other):
    rank, layout = dist.get_rank(), Neuron(tp=4)  # each KV head is on two ranks
    shard = npar.load_shard(src, layout, Rank(rank), dtype="fp32")
    assert npar.verify_shards(shard, src, layout, Rank(rank))
    assert len(npar.verify_shards(shard, other, layout, Rank(rank)).differences) == 21
    if rank == 3:
        shard["model.layers.0.self_attn.qkv_proj.weight_k"].view(np.uint32)[2, 5] ^= 1
        shard["lm_head.weight"][-1, -1] = 9
    reports = [npar.verify_shards(shard, against, layout, Rank(rank), src) for against in (src, None)]
    assert "weight_k of rank 1 against" in str(reports[1]) and "weight_k of rank 3" in str(reports[1])
    return [[(found.name, found.kind) for found in report.differences] for report in reports]


def test_one_call_names_differences_and_drift(tiny_checkpoint):
    found = run_on_ranks(_verify, 4, tiny_checkpoint(), tiny_checkpoint(seed=1, layout=Megatron(tp=2)))
    assert found == [[[(K, "replicas"), ("lm_head.weight", "values")], [(K, "replicas")]]] * 4


# The layouts of the source and the target, and the processes that hold each.
SYNCS = [
    (Megatron(ep=2, tp=2, etp=1), [0, 1], HuggingFace(experts="fused"), [2, 3]),
    (Neuron(tp=4), [0, 1, 2, 3], Megatron(tp=2, pp=2), [3, 2, 1, 0]),
    (Megatron(pp=2), [0, 1, 2], Neuron(tp=2, fuse_qkv=True), [1, 2]),
]


def _sync(first, second):
    me = dist.get_rank()

    def side(layout, holders):
        ranks = ranks_of(layout, first)
        return (layout, ranks[holders.index(me) % len(ranks)]) if me in holders else None

    for i, (ours, senders, theirs, receivers) in enumerate(SYNCS):
        routes._ALONE_FROM = 1000 if i else 1 << 20
        send, receive = side(ours, senders), side(theirs, receivers)
        source = send and npar.load_shard(first, *send, dtype="fp32" if i == 1 else None, framework="torch")
        target = receive and {
            name: torch.full_like(t, torch.nan, dtype=torch.float32 if i == 2 else None)
            for name, t in npar.load_shard(first, *receive, framework="torch").items()
        }
        if i == 1:
            target = on_device(target)
        ends = send and (source, *send), receive and (target, *receive)
        with npar.Sync(*ends, first, bucket_size=2000, delta=i == 2, timeout=30) as sync:
            assert not sync.verify()
            for step in (first, second):
                if send:  # new tensors, at other addresses
                    source |= npar.load_shard(
                        step, *send, dtype="fp32" if i == 1 else None, framework="torch"
                    )
                report = sync()
                if receive:
                    dtype = "fp32" if i == 2 else None
                    expected = npar.load_shard(step, *receive, dtype=dtype, framework="torch")
                    assert_same(on_host(target) if i == 1 else target, expected)
            assert sync.verify()
            if i == 0 and receive:  # each element arrives once, and no padding does
                assert report.bytes_received == sum(tensor.nbytes for tensor in target.values())


def test_sync_between_layouts(tiny_checkpoint):
    run_on_ranks(_sync, 4, *(tiny_checkpoint("mixtral", seed=seed) for seed in (0, 1)))


def _delta(src):
    rank, random = dist.get_rank(), np.random.default_rng(0)
    whole = npar.load_shard(src)
    state = blank(npar.load_shard(src, Megatron()) if rank else whole)
    sync = npar.Sync(*((None, (state, Megatron())) if rank else (whole, None)), src, delta=True)

    def moved():
        report, expected = sync(), blank(npar.load_shard(src, Megatron()))
        npar.Sync(whole, (expected, Megatron()), src, group=alone)()
        if rank:
            assert_same(state, expected)
        return report.bytes_sent + report.bytes_received

    alone, _ = dist.new_subgroups(1)
    size = moved()
    assert size == sum(array.nbytes for array in whole.values())
    assert moved() < size / 1000
    for array in whole.values():  # to any bits, NaNs among them
        words = array.reshape(-1).view(np.uint16)
        words[random.choice(len(words), len(words) // 50, replace=False)] ^= 0x7F81
    assert size / 50 < moved() < size / 10
    if rank:  # the receiver no longer has what the deltas are against
        state["output_layer.weight"][5, 5] = 3
    assert whole["lm_head.weight"].nbytes < moved() < size / 2


def test_delta_mode_sends_little_and_is_exact(tiny_checkpoint):
    run_on_ranks(_delta, 2, tiny_checkpoint(hidden_size=128, vocab_size=2048, intermediate_size=1024))


def _disagree(src, wider):
    rank = dist.get_rank()
    shard = npar.load_shard(src, TP2, Rank(rank % 2))
    source = None if rank == 2 else (shard, TP2, Rank(rank))
    target, other = blank(npar.load_shard(src)), blank(npar.load_shard(wider))
    with pytest.raises(
        npar.SyncError, match=r"up_proj.weight is \[48, 32\] on rank 0 and \[64, 32\] on rank 2"
    ):
        npar.Sync(source, other if rank == 2 else None, wider if rank == 2 else src)
    with pytest.raises(npar.NeuronparError, match=r"misshapen: model\.layers\.0\.mlp"):
        npar.Sync(source, other if rank == 2 else None, src)
    with pytest.raises(npar.SyncError, match="delta is set on some"):
        npar.Sync(source, target if rank == 2 else None, src, delta=rank == 0)
    sync = npar.Sync(source, target if rank == 2 else None, src)
    if rank == 1:
        shard[K] = shard[K].T
    with pytest.raises(npar.NeuronparError, match=f"misshapen: {K}"):
        sync()
    assert_untouched(target)
    assert_untouched(other)


def test_peers_that_disagree_all_fail_before_any_write(tiny_checkpoint):
    run_on_ranks(_disagree, 3, tiny_checkpoint(), tiny_checkpoint(intermediate_size=64))


def _lose_a_sender(rank, store, src, fate, timeout):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=3)
    target = blank(npar.load_shard(src))
    ends = (None, target) if rank == 2 else ((npar.load_shard(src, TP2, Rank(rank)), TP2, Rank(rank)), None)
    if rank == 1:
        pack, calls = routes.Packer.pack, iter(range(60))
        routes.Packer.pack = lambda *args: fate(100) if next(calls, None) is None else pack(*args)
    dist.barrier()
    sync = npar.Sync(*ends, src, bucket_size=100, timeout=timeout)
    with pytest.raises(npar.SyncError, match=r"lost contact.*weights are incomplete"):
        sync()
    assert not sync.complete
    with pytest.raises(npar.SyncError, match="closed"):
        sync()
    if rank == 2:
        assert (
            0 < np.concatenate([np.isnan(a.astype(np.float32)).ravel() for a in target.values()]).mean() < 1
        )


# A death is noticed without waiting for the timeout, which here would outlast the test.
@pytest.mark.parametrize(("fate", "timeout"), [(os._exit, 1000), (time.sleep, 4)], ids=["dies", "hangs"])
def test_a_lost_sender_leaves_a_receiver_that_knows(tiny_checkpoint, tmp_path, fate, timeout):
    # Not run_on_ranks, which ends every rank when one dies.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch"])
    arguments = tmp_path / "store", tiny_checkpoint(), fate, timeout
    ranks = [context.Process(target=_lose_a_sender, args=(rank, *arguments)) for rank in range(3)]
    try:
        for process in ranks:
            process.start()
        for survivor in ranks[::2]:
            survivor.join(60)
            assert survivor.exitcode == 0
    finally:
        for process in ranks:
            if process.is_alive():
                process.kill()
                process.join()
