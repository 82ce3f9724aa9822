"""What one would write with torch alone: `python -m benchmarks.torch_peer JOB SRC DST`."""

import sys
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file

TP = 8


def axis_of(name: str) -> int | None:
    if "norm" in name:
        return None
    return 1 if "o_proj" in name or "down_proj" in name else 0


def shard(src: Path, dst: Path) -> None:
    full = load_file(src / "model.safetensors")
    for rank in range(TP):
        state = {
            name: x
            if (axis := axis_of(name)) is None
            else x.chunk(TP, axis)[rank].clone(memory_format=torch.contiguous_format)
            for name, x in full.items()
        }
        torch.save(state, dst / f"{rank}.pt")


def merge(src: Path, dst: Path) -> None:
    ranks = [torch.load(src / f"{rank}.pt") for rank in range(TP)]
    full = {
        name: x if (axis := axis_of(name)) is None else torch.cat([state[name] for state in ranks], axis)
        for name, x in ranks[0].items()
    }
    save_file(full, dst / "model.safetensors")


def dcp_save(src: Path, dst: Path) -> None:
    dcp.save(load_file(src / "model.safetensors"), storage_writer=dcp.FileSystemWriter(dst, sync_files=False))


def dcp_load(src: Path, dst: Path) -> None:
    """Gathers a torch_dist folder's tensors under their stored keys; it does not rename or unfuse them."""
    entries = dcp.FileSystemReader(src).read_metadata().state_dict_metadata
    state = {
        key: torch.empty(entry.size, dtype=entry.properties.dtype)
        for key, entry in entries.items()
        if hasattr(entry, "size")
    }
    dcp.load(state, checkpoint_id=src)
    save_file(state, dst / "model.safetensors")


if __name__ == "__main__":
    job, source, destination = sys.argv[1:]
    Path(destination).mkdir()
    {"shard": shard, "merge": merge, "dcp-save": dcp_save, "dcp-load": dcp_load}[job](
        Path(source), Path(destination)
    )
