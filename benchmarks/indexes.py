"""Opening a torch_dist checkpoint whose `.metadata` is large, beside `pickle.load`. Needs torch."""

import io
import os
import pickle
import subprocess
import sys
from pathlib import Path
from statistics import median

import torch
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo

import neuronpar as npar
from benchmarks import models
from benchmarks.figures import Figure, paired, table
from benchmarks.process import NEURONPAR, remove, run
from neuronpar.testing.generate import generate

CHUNKS, RANKS, PER_BUCKET = 300_000, 500, 10
ROUNDS, MEMORY = 5, 200
SMALL = {**models.LLAMA_1B, "vocab_size": 1024, "hidden_size": 256, "intermediate_size": 256, "head_dim": 8}
SHAPES = ((4, 8), (1, 8), (1, 8), (4, 8), (7, 8), (7, 8), (4, 14), (4,), (4,))  # as varied as a Llama layer's
_LOAD = """
import pickle, sys, time, torch.distributed.checkpoint
started = time.perf_counter()
loaded = pickle.load(open(sys.argv[1], "rb"))
print(time.perf_counter() - started)
"""


def add_optimizer(path: Path) -> None:
    """Lists the chunks of a distributed optimizer's buckets. As after a gather, ranks share no object."""
    root, length = pickle.loads(path.read_bytes()), 1 << 20
    for rank in range(RANKS):
        file, start = f"__{rank}_9.distcp", 0
        for bucket in range(CHUNKS // RANKS // PER_BUCKET):
            key = (
                "optimizer.distributed.dp_group_idx_0.gbuf_idx_0.dtype_(torch.bfloat16, torch.float32)."
                f"bucket_idx_{bucket // 3}.{('param', 'exp_avg', 'exp_avg_sq')[bucket % 3]}"
            )
            whole = torch.Size([RANKS * PER_BUCKET * length])
            empty = dcp.TensorStorageMetadata(dcp.TensorProperties(torch.float32), whole, [])
            chunks = root.state_dict_metadata.setdefault(key, empty).chunks
            for _ in range(PER_BUCKET):
                offsets = [len(chunks) * length]
                index = dcp.MetadataIndex(key, offsets, len(chunks))
                chunks.append(dcp.ChunkStorageMetadata(torch.Size(offsets), torch.Size([length])))
                root.storage_data[index] = _StorageInfo(file, start, 4 * length + 1577)
                start += 4 * length + 1577
    path.write_bytes(pickle.dumps(root))


def write_weights(folder: Path) -> None:
    """As FSDP2 saves them, with a chunk of every weight in each rank's file. The files are links to one."""
    root, items = dcp.Metadata({}, {}, {}), io.BytesIO()
    spans = []
    for number in range(CHUNKS // RANKS):
        start, item = items.tell(), io.BytesIO()
        torch.save(torch.ones(shape := SHAPES[number % len(SHAPES)]), item)
        spans.append((f"layers.{number}.weight", shape, start, items.write(item.getvalue())))
    folder.mkdir()
    (folder / "__0_0.distcp").write_bytes(items.getvalue())
    for rank in range(RANKS):
        file = f"__{rank}_0.distcp"
        if rank:
            os.link(folder / "__0_0.distcp", folder / file)
        for key, (rows, *rest), start, length in spans:
            offsets, whole = torch.Size([rows * rank] + [0] * len(rest)), torch.Size([rows * RANKS, *rest])
            empty = dcp.TensorStorageMetadata(dcp.TensorProperties(torch.float32), whole, [])
            chunks = root.state_dict_metadata.setdefault(key, empty).chunks
            chunks.append(dcp.ChunkStorageMetadata(offsets, torch.Size([rows, *rest])))
            root.storage_data[dcp.MetadataIndex(key, offsets, rank)] = _StorageInfo(file, start, length)
    (folder / ".metadata").write_bytes(pickle.dumps(root))


def inspecting(folder: Path, what: str) -> list[Figure]:
    (path,) = folder.rglob(".metadata")
    ours, theirs = [], []
    for _ in range(ROUNDS):
        ours.append(run([*NEURONPAR, "inspect", folder]))
        theirs.append(float(subprocess.check_output([sys.executable, "-c", _LOAD, path])))
    dry = run([*NEURONPAR, "convert", folder, folder.with_name("unwritten"), "--dry-run"])
    remove(folder)
    peak = max(one.megabytes for one in ours)
    title = f"`inspect`, {CHUNKS:,} chunks of {what}"
    return [
        paired(title, [one.seconds for one in ours], "`pickle.load` alone", theirs, 0.25),
        Figure(f"{title}, memory", peak, "MB", target=f"at most {MEMORY} MB", met=peak <= MEMORY),
        Figure("A dry run of the same", dry.seconds, "s", "`pickle.load` alone", median(theirs)),
        Figure("A dry run of the same, memory", dry.megabytes, "MB"),
    ]


def measure() -> list[Figure]:
    folder = models.SCRATCH / "indexes"
    remove(folder)
    generate(folder, SMALL, layout=npar.Megatron(tp=2))
    add_optimizer(next(folder.rglob(".metadata")))
    figures = inspecting(folder, "an optimizer")
    write_weights(folder)
    return figures + inspecting(folder, "weights")


if __name__ == "__main__":
    print(table(measure()))
