"""Records what a release writes. With that release importable: python -m tests.released.record NAME"""

import json
import os
import shutil
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest import mock

import neuronpar as npar
from neuronpar import Megatron, Neuron, Rank
from neuronpar.testing import tiny_checkpoint
from tests.released import outputs

TIME = 1_700_000_000  # of the source's files, which the journal of a conversion remembers
HALF = Neuron(tp=2, pp=2, xser=False)
STORED = {
    "llama": [Neuron(tp=2, format="nxd", names="megatron", xser=False), Megatron(tp=2, pp=2, format="torch")],
    "mixtral": [Neuron(ep=2, format="nxd"), Neuron(tp=2, ep=2, xser=False), Megatron(ep=2)],
    "tower": [Neuron(tp=4, kv_order="blocked", xser=False)],
    "fp8": [Neuron(tp=2, xser=False)],
}


def stop_the_clock(folder):
    for path in folder.iterdir():
        os.utime(path, (TIME, TIME))


def store(root):
    for source, layouts in STORED.items():
        if source == "llama":  # with several KV heads on a rank, so that their order matters
            tiny_checkpoint(root / source, num_key_value_heads=4)
        else:
            outputs.SOURCES[source](root / source)
        for number, layout in enumerate(layouts):
            npar.convert(root / source, root / f"{source}-{number}", layout)
    model = root / "llama"
    stop_the_clock(model)
    for name, layout in (("conversion", HALF), ("conversion in another order", STORED["llama"][0])):
        with mock.patch("os.replace", _fails_to_publish), suppress(npar.OutputError):
            npar.convert(model, root / name, layout)
        next((root / name).rglob("*tp_rank_01_pp_rank_00.pt")).unlink()
    for name, to in (("save", None), ("save to hf", "hf")):
        for rank in (Rank(0, 0), Rank(1, 1)):
            npar.save_shard(
                npar.load_shard(model, HALF, rank), root / name, HALF, rank, model, to=to, save_id=7
            )


def _fails_to_publish(old, new, replace=os.replace):
    if "/new/" in old:
        raise OSError("interrupted")
    replace(old, new)


if __name__ == "__main__":
    stem = Path(__file__).with_name(sys.argv[1])
    with tempfile.TemporaryDirectory() as scratch:
        found = {source: outputs.digests(source, Path(scratch, source)) for source in outputs.SOURCES}
        stem.with_suffix(".json").write_text(json.dumps(found, indent=1) + "\n")
        store(Path(scratch, "stored"))
        shutil.make_archive(stem, "zip", Path(scratch, "stored"))
