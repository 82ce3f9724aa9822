"""The layout itself. Reading is imported on first use, to keep start-up short."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

from neuronpar import storage
from neuronpar.errors import LayoutError
from neuronpar.layouts import in_memory
from neuronpar.layouts.contents import Contents
from neuronpar.layouts.disk import EntriesOf, Hints, Output, Place
from neuronpar.layouts.fsdp import folder
from neuronpar.models import Model


@dataclass(frozen=True)
class RankFiles(in_memory.InMemoryNames):
    """Each rank's own state dict. It is never written, and so never replaced."""

    name: ClassVar[str] = "fsdp"
    writable: ClassVar[bool] = False

    def output(self, model: Model, entries_of: EntriesOf) -> Output:
        raise LayoutError(
            "FSDP's rank files suit one world size and one release of torch, and are not written; start verl from "
            "--to hf, and other trainers from --to dcp"
        )

    @classmethod
    def locate(cls, path: str) -> list[Place]:
        return folder.locate(path)

    @classmethod
    def own_names(cls, place: Place) -> list[str]:
        return [folder.SETTINGS, folder.LORA, *map(storage.basename, folder.rank_files(place.weights))]

    @classmethod
    def damaged(cls, place: Place) -> list[str]:
        """verl saves its schedule and random streams on every rank or on none."""
        paths = [folder.beside(path, "extra_state") for path in folder.rank_files(place.weights)]
        missing = [path for path in paths if not storage.exists(path)]
        return [] if missing == paths else missing

    @classmethod
    def read(cls, place: Place, hints: Hints) -> Contents:
        from neuronpar.layouts.fsdp import optimizer, read

        files = folder.rank_files(place.weights)
        tensors, left_out = read.weights(files)
        contents = in_memory.contents(cls, tensors, place, hints, lora=read.lora_config(place.root, tensors))
        return replace(contents, read_training=partial(optimizer.read, files)).said(left_out=left_out)
