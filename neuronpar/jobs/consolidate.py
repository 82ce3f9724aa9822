"""Shards to Hugging Face files, as optimum-neuron consolidates them."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import Any

from neuronpar import storage
from neuronpar.checkpoint.find import SHARDED, PathLike, find
from neuronpar.jobs.convert import Conversion, convert
from neuronpar.layouts.neuron.lora import AdapterShards


def consolidate(src: PathLike, dst: PathLike | None = None, **options: Any) -> Conversion:
    """`convert` from the shards in `src`, even if it has Hugging Face weights too; by default next to them.

    As in optimum-neuron, an adapter that is not the default one goes to a subfolder with its name.
    """
    kind, place, notes = find(src, SHARDED)
    home, places = place.root, {"default": place}
    below = os.path.realpath(home).startswith(os.path.realpath(src) + os.sep)
    if kind is AdapterShards and below and storage.basename(home).startswith("adapter_"):
        home = storage.parent(home)
        places = AdapterShards.every(home)
    if dst is None or _same(dst, home):
        dst, options["beside"] = home, True
    for name, place in places.items():
        report = convert(
            place.weights, dst if name == "default" else storage.join(os.fspath(dst), name), **options
        )
        notes += [f"the adapter {name} is in {report.path}"] * (len(places) > 1)
    return replace(report, notes=[*notes, *report.notes])


def _same(a: PathLike, b: PathLike) -> bool:
    return os.path.realpath(a) == os.path.realpath(b)
