"""What decides the bytes of an output, so that ranks and later runs can tell that they do the same job."""

from __future__ import annotations

import os
from collections.abc import Iterable
from itertools import chain
from typing import Any

from neuronpar import storage
from neuronpar.checkpoint.blueprint import Blueprint
from neuronpar.formats import jsonfile
from neuronpar.layouts import Layout
from neuronpar.layouts.contents import Contents


def digest(parts: Iterable[bytes]) -> str:
    import hashlib

    state = hashlib.sha256()
    for part in parts:
        state.update(part)
    return state.hexdigest()


def stamp(contents: Contents) -> str:
    """Changes when any of the weight files does."""
    files = contents.files
    stamps = zip(files, storage.map_io(storage.stamp, files, files[-1]), strict=True)
    return digest(os.fsencode(f"{path.removeprefix(contents.root)} {stamp}") for path, stamp in stamps)


def identity(contents: Contents, blueprint: Blueprint, layout: Layout) -> dict[str, Any]:
    framed = ((name.encode(), frame.data) for name, frame in blueprint.files.items() if frame.slots)
    return {
        "source": stamp(contents),
        "config": digest([jsonfile.dumps(contents.model.config)]),
        "layout": str(layout),
        "dtype": str(contents.cast_to),
        "number of tensors": len(contents.dtypes),
        "source's layout": " ".join(map(str, [contents.layout, *contents.told.values()])),
        "choice of replicas": contents.replicas,
        "plan": digest(chain.from_iterable(framed)),
    }
