"""The layout as its users see it. Reading and writing are imported on first use, to keep start-up short."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from neuronpar import storage
from neuronpar.errors import require_choice
from neuronpar.layouts import in_memory
from neuronpar.layouts.base import option
from neuronpar.layouts.contents import Contents
from neuronpar.layouts.deepspeed import folder
from neuronpar.layouts.disk import EntriesOf, Hints, Output, Place
from neuronpar.models import Model


@dataclass(frozen=True)
class DeepSpeed(in_memory.InMemoryNames):
    """A DeepSpeed checkpoint. It is written in the universal form, which loads at any stage and world size.

    Fields:
        experts: "fused" as transformers 5 holds them, or "separate" as 4 does.
        zero_stage: The ZeRO stage of the job that will load it. Before 0.20.4, DeepSpeed finds the files only
            under the names of its own stage, which are the same for stages 1 and 2.
        groups: The number of parameter groups in that job's optimizer. By default it is the source's.

    >>> report = npar.convert("examples/tiny-llama", "universal", to=npar.DeepSpeed(zero_stage=3))
    >>> list(npar.inspect("universal").bytes_by_dtype)
    ['float32']
    """

    zero_stage: int = option(2, "the job's, for DeepSpeed before 0.20.4", least=1)
    groups: int | None = option(
        None, "how many the job's optimizer has; by default as many as the source's", least=1
    )

    name: ClassVar[str] = "deepspeed"
    widens: ClassVar[bool] = True
    owned: ClassVar[tuple[str, ...]] = (folder.LATEST, folder.LATEST_UNIVERSAL, *folder.SCRIPTS)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("zero_stage", self.zero_stage, (1, 2, 3))

    def output(self, model: Model, entries_of: EntriesOf) -> Output:
        from neuronpar.layouts.deepspeed import write

        return write.output(model, self.entries(model, self.stored(model), entries_of), self.zero_stage)

    def training_output(self, contents: Contents) -> Output:
        from neuronpar.layouts.deepspeed import write

        entries = self.entries(contents.model, self.stored(contents.model), contents.entries)
        return write.trained(contents, entries, self.zero_stage, self.groups)

    @classmethod
    def locate(cls, path: str) -> list[Place]:
        return folder.locate(path)

    @classmethod
    def damaged(cls, place: Place) -> list[str]:
        """A pointer may be absent, as with save_latest=False, but not empty."""
        pointers = (storage.join(place.root, name) for name in (folder.LATEST, folder.LATEST_UNIVERSAL))
        return [path for path in pointers if storage.is_file(path) and not storage.open_store(path).size]

    @classmethod
    def parts(cls, root: str, adapter: bool) -> list[str]:
        return [] if adapter else folder.parts(root)

    @classmethod
    def read(cls, place: Place, hints: Hints) -> Contents:
        from neuronpar.layouts.deepspeed import read

        return read.read(cls, place, hints)
