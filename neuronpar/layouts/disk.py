"""What a layout provides if it also has files."""

from __future__ import annotations

import re
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from neuronpar import storage
from neuronpar.errors import LayoutError
from neuronpar.layouts.base import Layout, Option
from neuronpar.layouts.contents import Contents
from neuronpar.layouts.share import Share
from neuronpar.models import Model
from neuronpar.plan import Entry, Frame, Tensor
from neuronpar.plan.chunked import Stored
from neuronpar.storage.side_files import matches

OPTIMIZER = "optimizer state is carried only with convert's --optimizer, and a run needs it to resume"
TRAINERS = "the trainer's state, not the model's"


class Place(NamedTuple):
    """Where a checkpoint is: `root` has its config and side files, `weights` is the layout's own to use."""

    root: str
    weights: str
    adapter: str | None = None  # its name, if it is one
    bare: bool = False  # a file of tensors that shows no sign of any layout, so any other reading goes first
    # Folders where the trainer keeps a config or tokenizer, which go before `root`'s.
    beside: tuple[str, ...] = ()
    remark: str = ""  # what to say of it when Hugging Face files beside it are read instead
    lone: bool = False  # a bare file that was named itself, so its folder may hold anything


# From weights, a LoRA adapter's tensors for them and its config, or None for the folder's, gives the merged weights.
Fold = Callable[[Mapping[str, Stored], Mapping[str, Stored], Mapping[str, Any] | None], dict[str, Stored]]


class Hints(NamedTuple):
    """What a reader is told beyond the files."""

    config: Mapping[str, Any]  # empty if there is none
    recorded: Mapping[str, Any]  # what `Output.recorded` held, if neuronpar wrote the checkpoint
    told: Mapping[str, Any]  # those of the `source_options` that the caller gave
    vocab_size: object  # of the model that the caller has, if any
    tokens: Callable[[], int]  # how many rows the tokenizer needs, or 0
    fold: Fold
    dequantize: bool = False  # whether the caller wants plain weights, and not a quantized model as it is
    # Gives the part of a model that the caller will read, or None for all. A reader need not ask.
    share: Callable[[Model], Share | None] | None = None
    # Whether the caller will read no weight, so that a reader may leave some `Unopened`.
    described: bool = False
    wrapper: Mapping[str, Any] | None = None  # the config of an adapter that the caller has
    apart: bool = False  # whether shards that have LoRA factors among their weights give only the adapter
    # Whether blocks of FP8 straddle the parts of a fused weight, so that none can be cut.
    whole_scales: bool = False


@dataclass
class Output:
    """A checkpoint to be written."""

    files: dict[str, Frame]
    # Files whose presence makes a loader accept the checkpoint. They are written after all others.
    markers: Sequence[str]
    notes: Sequence[str] = ()
    warnings: Sequence[str] = ()
    config: Mapping[str, Any] = field(default_factory=dict)  # keys to add to the config
    config_folder: str = ""  # where the config goes, with a final slash
    tokenizer_folder: str = ""  # where the trainer wants a second copy of the tokenizer, likewise
    recorded: Mapping[str, Any] = field(default_factory=dict)  # facts that the files cannot hold
    # Logical tensors of which the files hold only the first, so that they must be equal.
    as_one: Sequence[Sequence[str]] = ()
    holds_metadata: bool = False  # whether the files have the model's


# Turns a stored tensor into what is written for it: its own entry, then those of its companions.
EntriesOf = Callable[[Tensor], Sequence[Entry]]


class OnDisk(Layout):
    """A layout that checkpoints are written in."""

    # The top-level names, as glob patterns, that a checkpoint of this layout consists of, and a regular expression
    # for the paths of its files within those that are folders. A pattern that ends in a slash matches no file.
    owned: ClassVar[tuple[str, ...]] = ()
    owned_within: ClassVar[str] = ".*"
    holds_companions: ClassVar[bool] = True
    # Whether trainers keep it beside a copy of the model in another layout. It then holds a run's state too, and
    # only a checkpoint of such a layout replaces it.
    coexists: ClassVar[bool] = False
    widens: ClassVar[bool] = False  # whether it stores weights as float32, whatever their type
    trains_adapters: ClassVar[bool] = False  # whether it has a place for an adapter's optimizer
    writable: ClassVar[bool] = True  # or else `output` always refuses
    # What a reader may need to be told. The jobs take each with `source_` in front of its name.
    source_options: ClassVar[Mapping[str, Option]] = {}

    @abstractmethod
    def output(self, model: Model, entries_of: EntriesOf) -> Output:
        """The files of a checkpoint, or LayoutError."""

    @property
    def keeps_masters(self) -> bool:
        """Whether its optimizer has masters beside the weights. Otherwise the masters take the weights' place."""
        return False

    def unmastered(self, contents: Contents) -> list[str]:
        """The weights that get no master in spite of `keeps_masters`."""
        return []

    def training_output(self, contents: Contents) -> Output:
        """`output`, with the optimizer."""
        raise LayoutError(f"the layout {self} has no place for an optimizer's state")

    @classmethod
    @abstractmethod
    def locate(cls, path: str) -> list[Place]:
        """The checkpoints of this layout at `path`, or in the part of one that `path` names."""

    @classmethod
    @abstractmethod
    def read(cls, place: Place, hints: Hints) -> Contents:
        """Reads the headers, or raises CheckpointError."""

    @classmethod
    def origin(cls, place: Place) -> str | None:
        """The path or Hub id of the model that a run began with, if its files name one."""
        return None

    @classmethod
    def damaged(cls, place: Place) -> list[str]:
        """The files that a trainer may need and a reader here does not, if they are missing or cut short."""
        return []

    @classmethod
    def own_names(cls, place: Place) -> list[str]:
        """The names in the root that belong to the checkpoint, whether or not they hold tensors."""
        return [name for name in storage.listdir(place.root) if matches(name, _tops(cls.owned))]

    @classmethod
    def parts(cls, root: str, adapter: bool) -> list[str]:
        """The files in `root` that this layout's model, or else its adapter, consists of. Only these are replaced."""
        return [] if adapter else files_matching(root, cls.owned, cls.owned_within)

    @classmethod
    def training_parts(cls, root: str, iteration: int | None) -> list[str]:
        """The files that an optimizer adds to `parts`. `iteration` is known if neuronpar wrote them."""
        return []


def files_matching(root: str, owned: Sequence[str], within: str) -> list[str]:
    """The files whose names match `owned` and, in the folders that do, those whose paths there match `within`."""
    found, pattern = [], re.compile(within)
    for name in storage.listdir(root):
        if matches(name, _tops(owned)) and storage.is_dir(path := storage.join(root, name)):
            found += [f"{name}/{one}" for one in storage.walk(path) if pattern.fullmatch(one)]
        elif matches(name, owned):
            found.append(name)
    return found


def _tops(owned: Sequence[str]) -> list[str]:
    return [pattern.removesuffix("/") for pattern in owned]
