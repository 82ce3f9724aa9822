"""Random histories of one destination, among its owner's files. A model says what a reader may then find."""

import random
import threading
from contextlib import contextmanager, suppress

import pytest

import neuronpar as npar
from neuronpar import storage
from neuronpar.storage.local import Local
from neuronpar.storage.remote import Remote
from tests.support.folders import load

pytestmark = pytest.mark.filterwarnings("ignore::neuronpar.CheckpointWarning")
TP2 = npar.Neuron(tp=2, xser=False)
LAYOUTS = [npar.HuggingFace(), npar.HuggingFace(max_file_size="15kB"), TP2, npar.Megatron(format="torch")]
PLANTED = [
    "model_ema.safetensors", "model.safetensors.bak", "train_tokenizer.py", "tokenizer_corpus/a.txt", "vocab.py",
    "reward.model", "shards/optim/rank0.pt", "shards/model/notes.txt", "release/log.txt", "model/weights.bin",
]  # fmt: skip
STEPS = 12


class Killed(BaseException):
    pass


@contextmanager
def failing(nth, error, lasting):
    """The `nth` change to storage raises. For a killed process, so does every later one."""
    count, lock = [0], threading.Lock()

    def guarded(method):
        def call(*arguments, **options):
            with lock:
                count[0] += 1
                if count[0] == nth or (lasting and count[0] > nth):
                    raise error
            return method(*arguments, **options)

        return call

    methods = [(Local, name) for name in ("rename", "remove", "write_bytes", "sink")]
    with pytest.MonkeyPatch.context() as patch:
        with suppress(ImportError):
            from neuronpar.storage.s3 import S3

            methods += [(Remote, "rename"), (Remote, "_remove_file"), (S3, "write_bytes"), (S3, "sink")]
        for owner, name in methods:
            patch.setattr(owner, name, guarded(getattr(owner, name)))
        yield


class History:
    def __init__(self, root, sources, rng):
        self.root, self.sources, self.rng = root, sources, rng
        self.step = -1
        self.readable = {None}  # the steps that a reader may get, where None is a refusal
        self.kept = None  # the step that no failure may lose, unless a later one took its place
        self.planted = {}
        self.again = None  # the last conversion

    def plant(self):
        name = self.rng.choice(PLANTED)
        path = storage.join(self.root, name)
        if not storage.exists(storage.join(self.root, ".neuronpar-partial")):
            storage.makedirs(storage.parent(path))
            storage.write_bytes(path, self.planted.setdefault(name, name.encode()))

    def write(self, kind):
        """The step that an operation stores, and the operation."""
        if kind == "resume" and self.again:
            step, convert = self.again
            return step, lambda: convert(resume=True)
        self.step += 1
        source, to = self.sources[self.step], self.rng.choice(LAYOUTS)
        options = {"to": to, "overwrite": True, "fsync": False}
        if kind in ("convert", "resume"):
            self.again = self.step, lambda **more: npar.convert(source, self.root, **options, **more)
            return self.again
        self.again = None
        options["config"] = source
        if kind == "ranks":
            ranks = self.rng.sample([npar.Rank(0), npar.Rank(1)], 2)

            def by_ranks():
                for rank in ranks:
                    shard = npar.load_shard(source, TP2, rank)
                    saved = npar.save_shard(shard, self.root, TP2, rank, save_id=self.step, **options)
                assert saved.complete

            return self.step, by_ranks
        if kind == "save":
            return self.step, lambda: npar.save_shard(npar.load_shard(source), self.root, **options)
        self.readable.add(self.step)
        self.step += 1
        shards = [npar.load_shard(one) for one in (source, self.sources[self.step])]

        def twice():
            futures = [npar.save_shard(shard, self.root, async_save=True, **options) for shard in shards]
            futures[0].exception()
            futures[1].result()

        return self.step, twice

    def operate(self):
        step, operation = self.write(
            self.rng.choice(["convert", "convert", "resume", "save", "ranks", "async"])
        )
        fate = self.rng.choice(["none", "killed", "killed", "failed"])
        error = Killed() if fate == "killed" else npar.OutputError("the line is down")
        try:
            with failing(self.rng.randrange(1, 32) if fate != "none" else 0, error, fate == "killed"):
                operation()
        except (Killed, npar.OutputError) as raised:
            assert error in (raised, raised.__cause__) or "cannot resume" in str(raised)
            self.readable |= {step, None}
        else:
            self.readable, self.kept = {step}, step

    def read(self):
        try:
            found = {name: tensor[...].tobytes() for name, tensor in npar.open_checkpoint(self.root).items()}
        except npar.CheckpointError:
            return None
        weights = ({name: x.tobytes() for name, x in load(source).items()} for source in self.sources)
        return next(step for step, own in enumerate(weights) if own == found)

    def check(self):
        step = self.read()
        assert step in self.readable
        if step is None and self.kept is not None and self.rng.random() < 0.5:
            assert npar.recover(self.root)
            assert self.read() in self.readable - {None}
        for name, data in self.planted.items():
            assert storage.read_bytes(storage.join(self.root, name), 100) == data


@pytest.fixture(scope="module")
def sources(tiny_checkpoint):
    folders = [tiny_checkpoint(seed=seed, num_hidden_layers=1) for seed in range(STEPS + 1)]
    for folder in folders:
        (folder / "tokenizer.json").write_text("{}")
    return folders


def run(root, sources, seed, steps):
    history = History(root, sources, random.Random(seed))
    while history.step < steps - 1:
        if history.rng.random() < 0.5:
            history.plant()
        history.operate()
        history.check()


@pytest.mark.parametrize("seed", range(12))
def test_a_folder(sources, out, seed):
    run(str(out), sources, seed, STEPS)


@pytest.mark.parametrize("seed", range(2))
def test_a_bucket(sources, bucket, seed):
    run(f"{bucket}/out", sources, seed, 5)
