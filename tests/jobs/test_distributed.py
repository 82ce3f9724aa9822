"""convert and verify, shared over ranks."""

import errno
import os
import signal
import subprocess
import sys
import time

import pytest

import neuronpar as npar
from neuronpar import storage
from neuronpar.ranks.team import Team
from tests.support.folders import damage, edit_weights, load, snapshot
from tests.support.torchrun import ENVIRON, free_port, launcher

TARGETS = [
    npar.Neuron(tp=4, pp=2),
    npar.Megatron(tp=2, format="torch"),
    npar.HuggingFace(max_file_size="8kB"),
]
UP = "model.layers.1.mlp.up_proj.weight"


def needs_torch(test):
    return pytest.mark.torch(pytest.mark.usefixtures("torch")(test))


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def model(tiny_checkpoint):
    return tiny_checkpoint()


def raised(job, *arguments, **options):
    with pytest.raises(npar.NeuronparError) as caught:
        job(*arguments, distributed=True, **options)
    return f"{caught.type.__name__}: {caught.value}"


@pytest.mark.parametrize("size", [1, 2, 3, 7, 200])
def test_shares_are_neighbours_of_about_equal_weight(size):
    sizes, shares = {key: key * 7919 % 101 for key in range(100)}, []
    for rank in range(size):
        team = Team()
        team.rank, team.size = rank, size
        shares.append(team.share(sizes))
    assert [key for share in shares for key in share] == list(sizes)
    assert all(abs(sum(map(sizes.get, share)) - sum(sizes.values()) / size) <= 101 for share in shares)


def succeeding(model, other, folder):
    written, sink = [], storage.sink
    storage.sink = lambda path, size: written.append(size) or sink(path, size)
    shares, seen = [], []
    for index, layout in enumerate(TARGETS):
        npar.convert(
            model, folder / str(index), layout, distributed=True, progress=lambda *at: seen.append(at)
        )
        shares.append(sum(written) - sum(shares))
        assert npar.verify(model, folder / str(index), distributed=True)
    assert all(done <= total for done, total in seen)
    return shares, npar.verify(folder / "0", other, distributed=True).differences


@needs_torch
def test_ranks_divide_the_bytes_and_write_what_one_process_does(run_on_ranks, model, tiny_checkpoint, out):
    other, full = tiny_checkpoint(), load(model)
    edit_weights(other, {name: -full[name] for name in (UP, "model.embed_tokens.weight", "lm_head.weight")})
    shares, found = zip(*run_on_ranks(succeeding, 3, model, other, out), strict=True)
    for index, layout in enumerate(TARGETS):
        npar.convert(model, out / "alone", layout, overwrite=True)
        assert snapshot(out / str(index)) == snapshot(out / "alone")
    neuron = [share[0] for share in shares]
    assert max(neuron) < 1.1 * min(neuron)
    assert sum(neuron) == sum(len(data) for name, data in snapshot(out / "0").items() if "tensor_" in name)
    assert list(found) == [npar.verify(out / "0", other).differences] * 3 and len(found[0]) == 3


def failing(model, zipped, folder):
    import torch.distributed as dist

    rank, tp2 = dist.get_rank(), npar.Megatron(tp=2, format="torch")
    messages = [
        raised(npar.convert, model, folder / "out", npar.Neuron(tp=1 + rank)),
        raised(npar.convert, model if rank == 0 else folder / "absent", folder / "out"),
        raised(npar.convert, model, zipped),
        raised(npar.convert, zipped, folder / "out", tp2),
    ]
    # A step may outlast the timeout, so long as its rank is alive.
    naps = [4.5] * rank
    npar.convert(
        model,
        folder / "slow",
        tp2,
        distributed=True,
        timeout=3,
        progress=lambda *_: naps and time.sleep(naps.pop()),
    )
    return messages


@needs_torch
def test_a_failure_anywhere_is_raised_everywhere(run_on_ranks, model, tmp_path):
    npar.convert(model, tmp_path / "zip", npar.HuggingFace("pytorch"))
    damage(tmp_path / "zip", load(model)[UP][0])  # each rank writes half of this member
    for messages in run_on_ranks(failing, 2, model, tmp_path / "zip", tmp_path):
        causes = ["rank 1 and rank 0 differ in the layout", "absent", "already exists", "CRC-32"]
        assert [cause for cause, message in zip(causes, messages, strict=True) if cause not in message] == []
    assert not (tmp_path / "out").exists()
    assert npar.verify(model, tmp_path / "slow")


# The command, except that rank 1 sends itself a signal after its first file, unless it has been restarted.
MORTAL = """
import os, sys
from neuronpar.cli import main
from neuronpar.checkpoint.journal import Journal

def add(self, name, urgent, add=Journal.add):
    add(self, name, True)
    if os.environ["RANK"] == "1" and os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0":
        os.kill(os.getpid(), int(sys.argv[1]))

Journal.add = add
sys.exit(main(sys.argv[2:]))
"""


def start(command, **environ):
    environ = os.environ | ENVIRON | environ
    return subprocess.Popen(command, env=environ, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


@needs_torch
def test_two_launchers_resume_after_a_rank_dies(model, out, tmp_path):
    (tmp_path / "mortal.py").write_text(MORTAL)
    job = [tmp_path / "mortal.py", int(signal.SIGKILL), "convert", model, out, "--to", "neuron", "--tp", "4"]
    port = free_port()
    nodes = [
        start(launcher(1, port, "--nnodes=2", f"--node-rank={n}", "--max-restarts=1", *job)) for n in (0, 1)
    ]
    (first, log), (second, _) = (node.communicate(timeout=200) for node in nodes)
    assert [node.returncode for node in nodes] == [0, 0], log
    assert "lost contact with rank 1" in log
    assert first.count("wrote") == 1 and "from the interrupted run" in first and not second
    npar.convert(model, tmp_path / "alone", npar.Neuron(tp=4))
    assert snapshot(out) == snapshot(tmp_path / "alone")


@needs_torch
def test_a_rank_that_hangs_fails_the_others_within_the_timeout(model, out):
    job = [
        sys.executable,
        "-c",
        MORTAL,
        str(int(signal.SIGSTOP)),
        "convert",
        model,
        out,
        "--to=neuron",
        "--tp=4",
    ]
    world = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    ranks = [start([*job, "--distributed", "--timeout=10"], RANK=rank, **world) for rank in "01"]
    try:
        log = ranks[0].communicate(timeout=100)[1]
    finally:
        ranks[1].kill()
        ranks[1].communicate()
    assert ranks[0].returncode == 2 and "did not take part within 10 s" in log and "Traceback" not in log
    assert npar.convert(model, out, npar.Neuron(tp=4), resume=True).resumed_files


@needs_torch
def test_verify_under_torchrun_speaks_once(model, tiny_checkpoint):
    node = start(launcher(2, free_port(), "-m", "neuronpar", "verify", model, tiny_checkpoint(seed=1)))
    assert node.communicate(timeout=200)[0].count("different: 21 of 21") == 1 and node.returncode


@pytest.mark.skipif(sys.platform != "linux", reason="the parent's environment is read from /proc")
def test_a_command_that_one_rank_of_a_training_job_runs_stays_alone(model, out):
    command = [sys.executable, "-m", "neuronpar", "convert", str(model), str(out)]
    world = {"TORCHELASTIC_RUN_ID": "run", "WORLD_SIZE": "8", "RANK": "3"}
    trainer = start([sys.executable, "-c", f"import subprocess; subprocess.run({command})"], **world)
    assert "wrote" in trainer.communicate(timeout=60)[0]


def on_another_machine(model, out):
    """Rank 1 is an NFS client: a name that it has found missing stays so for a while. It has looked for `out`."""
    import torch.distributed as dist

    missing, stat, mkdir, made = {}, os.stat, os.mkdir, []

    def is_hidden(path):
        return any(
            f"{path}/".startswith(f"{name}/") and time.monotonic() < until for name, until in missing.items()
        )

    def cached_stat(path, **options):
        try:
            if is_hidden(path):
                raise FileNotFoundError(errno.ENOENT, "cached", path)
            return stat(path, **options)
        except FileNotFoundError:
            missing.setdefault(str(path), time.monotonic() + 2)
            raise

    def cached_mkdir(path, *mode):
        if is_hidden(os.path.dirname(path)):
            raise FileNotFoundError(errno.ENOENT, "cached", path)
        made.append(str(path))
        mkdir(path, *mode)

    with pytest.MonkeyPatch.context() as patch:
        if dist.get_rank():
            patch.setattr(os, "stat", cached_stat)
            patch.setattr(os, "mkdir", cached_mkdir)
            assert not os.path.exists(out)
        dist.barrier()
        npar.convert(model, out, npar.Neuron(tp=2, xser=False), distributed=True)
    return made


@needs_torch
def test_ranks_that_cannot_see_a_new_folder_at_once_wait_and_make_their_own(run_on_ranks, model, out):
    _, made = run_on_ranks(on_another_machine, 2, model, out)
    assert any(path.endswith("shards/model") for path in made)
    assert npar.verify(model, out)
