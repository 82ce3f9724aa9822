"""Whole commands on a system that fails: each call in turn, until a run meets no fault."""

import errno
import io
import itertools
import os
import shutil
import signal
from contextlib import redirect_stderr, redirect_stdout

import pytest

import neuronpar as npar
from neuronpar.cli import main
from neuronpar.testing.weights import tiny_checkpoint
from tests.faults.system import faulty
from tests.support.folders import Result, snapshot

WORK = ".neuronpar-partial"
CHANGES = ("create", "write", "mkdir", "rename", "remove")
OBJECT_STORE = ("rename", "alter")
PARTS = ("--max-file-size", "12kB")


def turns():
    """Every call's number with NEURONPAR_ALL_FAULTS, as in CI; otherwise a quick sample."""
    return itertools.chain(range(4), itertools.count(4, 1 if os.environ.get("NEURONPAR_ALL_FAULTS") else 7))


def command(*arguments):
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        return Result(main([str(argument) for argument in arguments]), out.getvalue(), err.getvalue())


def visible(folder):
    return {name: data for name, data in snapshot(folder).items() if not name.startswith(WORK)}


class Job:
    """From zip files with replicas to an indexed set, optionally over an older checkpoint."""

    def __init__(self, folder, options=PARTS, replacing=False):
        self.source, self.out, self.older = folder / "source", folder / "out", folder / "older"
        tiny_checkpoint(self.source, num_hidden_layers=1, layout=npar.Neuron(tp=2, xser=False))
        (self.source / "tokenizer.json").write_text("{}")
        self.options = [*options, "--threads", "2", *["--overwrite"] * replacing]
        assert self.run().status == 0
        self.before, self.wanted, self.replaced = snapshot(self.source), snapshot(self.out), {}
        if replacing:
            self.replaced = snapshot(tiny_checkpoint(self.older, num_hidden_layers=1, seed=1))

    def run(self, *more):
        return command("convert", self.source, self.out, *self.options, *more)

    def reset(self):
        shutil.rmtree(self.out, ignore_errors=True)
        if self.replaced:
            shutil.copytree(self.older, self.out)

    def is_whole(self):
        """Whether the output is there. If not, nothing may pass for it, and the older weights must survive."""
        assert snapshot(self.source) == self.before
        found, readable = visible(self.out), command("inspect", self.out).status == 0
        if readable or found.get("config.json"):  # which is what transformers and the trainers start from
            assert found in (self.wanted, self.replaced)
        if found != self.wanted:
            assert set(self.replaced.values()) <= set(snapshot(self.out).values())
        return readable and found == self.wanted

    def recover(self, resume):
        if not self.is_whole():
            result = self.run(*["--resume"] * resume)
            assert result.status == 0, result.err
            assert visible(self.out) == self.wanted and self.is_whole()


@pytest.mark.parametrize(
    ("call", "failure", "lasting", "replacing"),
    [
        ("open", errno.EMFILE, False, False),
        ("read", errno.EIO, False, False),
        ("create", errno.EACCES, False, True),
        ("write", errno.ENOSPC, True, False),
        ("write", errno.EIO, False, True),
        ("flush", errno.EIO, False, True),
        ("close", errno.EDQUOT, False, False),
        ("mkdir", errno.ENOSPC, True, False),
        ("rename", errno.EIO, False, True),
        ("rename", errno.EIO, True, True),
        ("remove", errno.EIO, False, True),
        ("allocate", errno.ENOMEM, False, False),
    ],
)
def test_the_nth_call_fails(tmp_path, call, failure, lasting, replacing):
    job, refusals = Job(tmp_path, replacing=replacing), 0
    for nth in turns():
        job.reset()
        with faulty(tmp_path, [call], nth, failure, lasting) as record:
            status, _, err = job.run()
        assert job.is_whole() == (status == 0), (nth, err)
        if status:
            cause = "out of memory" if call == "allocate" else os.strerror(failure)
            assert status == 2 and cause in err and "Traceback" not in err, (nth, err)
            assert call == "allocate" or str(tmp_path) in err, (nth, err)
            assert lasting or visible(job.out) == job.replaced, (nth, err)
            refusals += 1
        job.recover(resume=nth % 2)
        if record.calls <= nth:
            break
    assert refusals


def test_threads_that_cannot_start_are_not_missed(tmp_path):
    job = Job(tmp_path)
    for nth in turns():
        job.reset()
        with faulty(tmp_path, ["thread"], nth, errno.EAGAIN, lasting=True) as record:
            assert job.run().status == 0
        assert job.is_whole()
        if record.calls <= nth:
            break
    assert nth > 2


@pytest.mark.parametrize("call", ["read", "allocate"])
def test_a_fault_is_never_a_verdict_of_verify(tmp_path, call):
    job = Job(tmp_path)
    for nth in turns():
        with faulty(tmp_path, [call], nth, errno.EIO) as record:
            status, _, err = command("verify", job.source, job.out)
        if record.calls <= nth:
            break
        assert status == 2 and "Traceback" not in err, (nth, err)
    assert status == 0 and nth > 10


@pytest.mark.parametrize(
    ("options", "replacing", "forbidden"),
    [(PARTS, False, ()), (PARTS, True, ()), (PARTS, False, OBJECT_STORE), (("--to", "megatron"), False, ())],
)
def test_killed_at_every_moment(tmp_path, options, replacing, forbidden):
    job = Job(tmp_path, options, replacing)
    for nth in turns():
        job.reset()
        if not (child := os.fork()):
            with faulty(tmp_path, CHANGES, nth, -signal.SIGKILL, forbidden=forbidden):
                os._exit(job.run().status)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, -signal.SIGKILL)
        with faulty(tmp_path, forbidden=forbidden):
            job.recover(resume=nth % 2)
        if not status:
            break
    assert nth > 20


def test_ctrl_c_at_every_moment(tmp_path):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs start without it
    job = Job(tmp_path, replacing=True)
    for nth in turns():
        job.reset()
        with faulty(tmp_path, CHANGES, nth, -signal.SIGINT) as record:
            status, _, err = job.run()
        if record.calls <= nth:
            break
        assert status == 130 and err.startswith("neuronpar: interrupted; --resume"), (nth, err)
        assert visible(job.out) in (job.wanted, job.replaced)
        job.recover(resume=nth % 2)
    assert nth > 20


def test_everything_is_flushed_before_the_output_counts(tmp_path):
    job = Job(tmp_path)
    job.reset()
    with faulty(tmp_path) as record:
        job.run()
    published = record.log.index(("rename", "out/config.json"))
    assert all(("flush", f"out/{WORK}/new/{name}") in record.log[:published] for name in job.wanted)
    assert ("flush", "out") in record.log[published:]
    job.reset()
    with faulty(tmp_path, ["flush"]) as record:
        job.run("--no-fsync")
    assert not record.calls


def test_short_and_interrupted_reads_and_writes(tmp_path):
    job = Job(tmp_path)
    job.reset()
    with faulty(tmp_path, flaky=True):
        assert job.run().status == 0
        assert npar.verify(job.source, job.out)
    assert job.is_whole()


def test_slow_reads_are_large(tmp_path):
    """One rank's columns are a read for each row where reads are quick, and a few where they are slow."""
    sizes = {"hidden_size": 256, "intermediate_size": 8192, "num_hidden_layers": 1}
    model, reads, shards = tiny_checkpoint(tmp_path / "model", **sizes), [], []
    for microseconds in (0, 1000):
        with faulty(tmp_path, ["read"], read_microseconds=microseconds) as record:
            shard = npar.load_shard(model, npar.Neuron(tp=4), npar.Rank(tp=1))
        reads.append(record.calls)
        shards.append({name: x.tobytes() for name, x in shard.items()})
    assert shards[0] == shards[1]
    assert reads[0] > 256 and reads[1] < 64, reads


@pytest.mark.parametrize("format", ["safetensors", "pytorch"])
def test_slow_writes_to_one_file_overlap(tmp_path, format):
    sizes = {"hidden_size": 256, "intermediate_size": 8192, "num_hidden_layers": 1}
    model, layout = tiny_checkpoint(tmp_path / "model", **sizes), npar.HuggingFace(format)
    npar.convert(model, tmp_path / "quick", layout, threads=1)
    with faulty(tmp_path, ["alter"], write_microseconds=2000) as record:
        npar.convert(model, tmp_path / "slow", layout, threads=8)
    assert record.calls > 30
    for file in (tmp_path / "quick").iterdir():
        assert file.read_bytes() == (tmp_path / "slow" / file.name).read_bytes()
    with faulty(tmp_path, ["alter"], 9, errno.EIO, write_microseconds=2000), pytest.raises(npar.OutputError):
        npar.convert(model, tmp_path / "broken", layout, threads=8)
    assert not (tmp_path / "broken/config.json").exists()


@pytest.mark.parametrize("forbidden", [OBJECT_STORE, (*OBJECT_STORE, "remove")])
@pytest.mark.parametrize(
    ("options", "index"),
    [
        (PARTS, "model.safetensors.index.json"),
        (("--to", "neuron", "--tp", "2"), "shards/done"),
        (("--to", "megatron", "--tp", "2"), "latest_checkpointed_iteration.txt"),
    ],
)
def test_object_store_mount_as_output(tmp_path, options, index, forbidden):
    job = Job(tmp_path, options)
    job.reset()
    with faulty(tmp_path, forbidden=forbidden) as record:
        assert job.run().status == 0
    assert job.is_whole()
    created = [
        path.removeprefix("out/") for call, path in record.log if call == "create" and WORK not in path
    ]
    assert sorted(created) == sorted(job.wanted)
    assert created[-2:] == [index, "config.json"]
    assert "alter" not in {call for call, _ in record.log}
    assert "already exists" in job.run().err
