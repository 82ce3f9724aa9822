"""Jobs that share no process group, each launched by itself."""

import multiprocessing
import os
import signal
import socket
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

import neuronpar as npar
from neuronpar import Rank
from tests.live.helpers import blank
from tests.support.folders import assert_same

torch = pytest.importorskip("torch")
dist = torch.distributed
pytestmark = pytest.mark.torch

TP2, NORM = npar.Megatron(tp=2), "model.norm.weight"


@pytest.fixture
def address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


@contextmanager
def launched(*jobs):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch"])
    processes = [context.Process(target=function, args=arguments) for function, *arguments in jobs]
    try:
        for process in processes:
            process.start()
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.join()


def exit_codes(processes):
    for process in processes:
        process.join(60)
    return [process.exitcode for process in processes]


def in_group(store, rank):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)


def _trainer(rank, store, src, address, lost):
    in_group(store, rank)
    shard = npar.load_shard(src, TP2, Rank(rank))
    with npar.Sync(
        (shard, TP2, Rank(rank)), config=src, address=address, secret="s", delta=True, timeout=60
    ) as sync:
        for step in range(4):
            shard["decoder.final_layernorm.weight"][:] = step
            if step == 2:
                with pytest.raises(npar.SyncError, match="lost contact"):
                    sync()
                lost.touch()
            sync()
        assert sync.verify()


def _generator(src, address, steps, rank=None, store=None):
    place = ()
    if store:
        in_group(store, rank)
        place = npar.Neuron(tp=2), Rank(rank)
    expected = npar.load_shard(src, *place)
    target = blank(expected)
    sync = npar.Sync(
        target=(target, *place) if place else target, config=src, address=address, secret="s", delta=True
    )
    for step in steps:
        sync()
        expected[NORM][:] = step
        assert_same(target, expected)
    if not store:
        os.kill(os.getpid(), signal.SIGKILL)
    assert sync.verify()


def test_a_generator_is_killed_and_another_joins(tiny_checkpoint, address, tmp_path):
    src, lost = tiny_checkpoint(), tmp_path / "lost"
    trainers = [(_trainer, rank, tmp_path / "trainer", src, address, lost) for rank in range(2)]
    with launched((_generator, src, address, [0, 1]), *trainers) as (first, *training):
        assert exit_codes([first]) == [-signal.SIGKILL]
        while not lost.exists() and all(process.is_alive() for process in training):
            training[0].join(0.05)
        ranks = [(_generator, src, address, [2, 3], rank, tmp_path / "generator") for rank in range(2)]
        with launched(*ranks) as second:
            assert exit_codes([*training, *second]) == [0] * 4


class Beside(threading.Thread):
    """The other job, in this process."""

    def __init__(self, function):
        super().__init__(daemon=True)
        self.function, self.result = function, None
        self.start()

    def run(self):
        try:
            self.result = self.function()
        except Exception as error:
            self.result = error

    def outcome(self):
        self.join(30)
        return self.result


def receive(src, address, **options):
    target = blank(npar.load_shard(src))
    with npar.Sync(target=target, config=src, address=address, **{"timeout": 20, **options}) as sync:
        sync()
    return target


def client(address):
    host, port = address.split(":")
    while True:
        with suppress(ConnectionRefusedError), socket.create_connection((host, int(port))) as raw:
            raw.sendall(b"GET / HTTP/1.1\r\n\r\n" + bytes(range(256)))
            return dist.TCPStore(host, int(port))


def test_a_generator_that_is_waiting_takes_a_lost_ones_place_within_the_call(tiny_checkpoint, address):
    src = tiny_checkpoint()
    weights, first = npar.load_shard(src), Beside(lambda: receive(src, address))
    with npar.Sync(weights, config=src, address=address, timeout=20) as sync:
        sync()
        assert_same(first.outcome(), weights)
        second = Beside(lambda: receive(src, address))
        client(address).wait(["hello"])
        weights[NORM][:] = 3
        sync()
        assert sync.complete
    assert_same(second.outcome(), weights)


def test_strangers_and_stale_words_start_nothing(tiny_checkpoint, address):
    src = tiny_checkpoint()
    weights = npar.load_shard(src)

    def train():
        with npar.Sync(weights, config=src, address=address, secret="s", timeout=20) as sync:
            sync()
            with pytest.raises(npar.SyncError, match="lost contact"):
                sync()
            ready.set()
            return sync().bytes_sent

    ready, trainer = threading.Event(), Beside(train)
    store = client(address)
    store.set("hello", b"\xff not ours")
    with pytest.raises(npar.SyncError, match="another secret"):
        receive(src, address, secret="guess")
    assert_same(receive(src, address, secret="s"), weights)
    assert ready.wait(20)
    # Everything that the first generator said is still signed, and is said again.
    (confirmed,) = [key for key in store.list_keys() if key.startswith("confirmed/")]
    from neuronpar.ranks.address import Rendezvous

    store.set("hello", Rendezvous(address, "s", False, None)._signed("hello", confirmed[-32:], 1))
    trainer.join(0.3)
    assert [key.partition("/")[0] for key in store.list_keys()].count("admitted") == 1
    assert_same(receive(src, address, secret="s"), weights)
    assert trainer.outcome() == sum(tensor.nbytes for tensor in weights.values())


def listening():
    """The addresses on which this process listens, as the kernel writes them."""
    own = set()
    for link in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            own.add(os.readlink(link))
    rows = [
        line.split()
        for table in ("tcp", "tcp6")
        for line in Path("/proc/net", table).read_text().splitlines()
    ]
    return {row[1] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in own}


@pytest.mark.skipif(not os.path.exists("/proc/net/tcp6"), reason="it reads Linux's tables of sockets")
def test_only_the_given_address_is_bound(tiny_checkpoint, address):
    src, before = tiny_checkpoint(), listening()
    address = address.replace("127.0.0.1", "127.0.0.7")
    generator = Beside(lambda: receive(src, address))
    with npar.Sync(npar.load_shard(src), config=src, address=address, timeout=20) as sync:
        assert {one.partition(":")[0] for one in listening() - before} == {"0700007F"}
        sync()
    assert isinstance(generator.outcome(), dict)


def test_what_cannot_work_is_said(tiny_checkpoint, address):
    weights = npar.load_shard(tiny_checkpoint())
    for wrong in ("127.0.0.1", "127.0.0.1:99999", "0.0.0.0:1234", "tcp://127.0.0.1:1"):
        with pytest.raises(ValueError, match="address"):
            npar.Sync(weights, address=wrong)
    with pytest.raises(npar.SyncError, match=r"no job came to .* within 0.1 s"):
        npar.Sync(weights, address=address, timeout=0.1)
    with pytest.raises(npar.SyncError, match="no job with a source"):
        npar.Sync(target=weights, address=address, timeout=0.1)
    taken = socket.create_server(("127.0.0.1", 0))
    with taken, pytest.raises(npar.SyncError, match=r"cannot listen .* in use"):
        npar.Sync(weights, address=f"127.0.0.1:{taken.getsockname()[1]}")


def test_a_port_that_says_nothing_is_given_up(tiny_checkpoint, monkeypatch):
    monkeypatch.setattr("neuronpar.ranks.address._PROMPTLY", 0.2)
    src = tiny_checkpoint()
    with (
        socket.create_server(("127.0.0.1", 0)) as silent,
        pytest.raises(npar.SyncError, match="did not answer"),
    ):
        receive(src, f"127.0.0.1:{silent.getsockname()[1]}", timeout=0.1)
