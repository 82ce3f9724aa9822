"""Shards to Hugging Face files, as each trainer's own merger gives them."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import Any

from neuronpar import storage
from neuronpar.checkpoint.find import Found, PathLike, find
from neuronpar.jobs.convert import Conversion, convert


def consolidate(src: PathLike, dst: PathLike | None = None, **options: Any) -> Conversion:
    """`convert` from the shards in `src`, even if it has Hugging Face weights too; by default next to them.

    As in optimum-neuron, an adapter that is not the default one goes to a subfolder with its name.
    """
    layout, place, notes = find(src, sharded=True)
    home, places = place.root, {"default": place}
    below = os.path.realpath(home).startswith(os.path.realpath(src) + os.sep)
    if place.adapter and below and storage.basename(home).startswith("adapter_"):
        home = storage.parent(home)
        places = {one.adapter: one for one in layout.locate(home) if one.adapter}
    if dst is None or _same(dst, home):
        dst, options["beside"] = home, True
    for name, place in places.items():
        folder = dst if name == "default" else storage.join(os.fspath(dst), name)
        report = convert(Found(layout, place, []), folder, **options)
        if len(places) > 1:
            notes.append(f"the adapter {name} is in {report.path}")
    return replace(report, notes=[*notes, *report.notes])


def _same(a: PathLike, b: PathLike) -> bool:
    return os.path.realpath(a) == os.path.realpath(b)
