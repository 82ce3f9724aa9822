"""What every layout provides."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, NamedTuple

from neuronpar.errors import LayoutError
from neuronpar.models import Model
from neuronpar.plan import Entry, Frame, Held, Tensor, View


@dataclass(frozen=True)
class Rank:
    """A process's coordinates in a layout. Without `etp`, it is `tp` modulo the layout's `etp`."""

    tp: int = 0
    pp: int = 0
    ep: int = 0
    etp: int | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None or name != "etp":
                require_count(name, value, least=0)


class Place(NamedTuple):
    """Where a checkpoint is: `root` has its config and side files, `weights` is the layout's own to use."""

    root: str
    weights: str


class Hints(NamedTuple):
    """What a reader is told beyond the files."""

    config: Mapping[str, Any] | None
    recorded: Mapping[str, Any]  # what `Output.recorded` held, if neuronpar wrote the checkpoint
    kv_order: str | None = None
    vocab_size: object = None  # of the model that the caller has, if any


class Drift(NamedTuple):
    """The logical tensors whose copies a trainer is known to let drift apart, and why."""

    names: Collection[str] = ()
    cause: str = ""


NO_DRIFT = Drift()


@dataclass
class Opened:
    """A checkpoint's headers, turned into pieces."""

    model: Model
    layout: Layout
    held: list[Held] = field(default_factory=list)
    # A tied model's second copies of the embedding, which may turn out to differ from it.
    head_copies: list[Held] = field(default_factory=list)
    # Stored tensors that the model's table does not know, each with every copy that was found.
    unclaimed: dict[str, list[View]] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)  # name: reason
    warnings: list[str] = field(default_factory=list)
    recorded: dict[str, Any] = field(default_factory=dict)  # to be kept through other layouts
    notes: list[str] = field(default_factory=list)
    drift: Drift = NO_DRIFT


OPTIMIZER = "optimizer state is not converted, so training cannot resume from the result where it stopped"


@dataclass
class Output:
    """A checkpoint to be written."""

    files: dict[str, Frame]
    # Files whose presence makes a loader accept the checkpoint. They are written after all others.
    markers: Sequence[str]
    notes: Sequence[str] = ()
    warnings: Sequence[str] = ()
    config: Mapping[str, Any] = field(default_factory=dict)  # keys to add to config.json
    config_folder: str = ""  # where the config goes, with a final slash
    recorded: Mapping[str, Any] = field(default_factory=dict)  # facts that the files cannot hold


# Turns a stored tensor into what is written for it: its own entry, then any that go with it, such as
# its quantization scales. Tensors with equal pieces may be given one entry, to share their bytes.
EntriesOf = Callable[[Tensor], Sequence[Entry]]


@dataclass(frozen=True)
class Layout(ABC):
    """A rule that turns a model into each rank's stored tensors."""

    name: ClassVar[str]
    # The top-level names, as glob patterns, that a checkpoint of this layout consists of.
    owned: ClassVar[tuple[str, ...]]
    # Whether its files can hold tensors from outside the language model, and quantization scales.
    holds_extras: ClassVar[bool] = False
    holds_scales: ClassVar[bool] = True

    @abstractmethod
    def check(self, model: Model) -> None:
        """Raises LayoutError, naming the sizes that would work, unless this layout can hold the model."""

    @abstractmethod
    def ranks(self, model: Model) -> list[Rank]:
        """Every distinct rank; data-parallel replicas are not told apart."""

    @abstractmethod
    def tensors(self, model: Model, rank: Rank) -> list[Tensor]:
        """What a rank holds in memory, under the names that its trainer uses."""

    @abstractmethod
    def output(
        self, model: Model, typing: EntriesOf, extras: Sequence[Entry], recorded: Mapping[str, Any]
    ) -> Output:
        """The files of a checkpoint. `extras` is empty unless the layout `holds_extras`."""

    @classmethod
    @abstractmethod
    def sizes(cls, model: Model) -> dict[str, list[int]]:
        """The values that would work for each kind of parallelism; empty if the model does not fit at all."""

    @classmethod
    @abstractmethod
    def locate(cls, path: str) -> Place | None:
        """Recognizes a checkpoint of this layout at `path`, or in the part of one that `path` names."""

    @classmethod
    @abstractmethod
    def read(cls, place: Place, hints: Hints) -> Opened:
        """Reads the headers, or raises CheckpointError."""

    def check_rank(self, rank: Rank) -> None:
        if not isinstance(rank, Rank):
            raise TypeError(f"expected a Rank, not {type(rank).__name__}")
        for axis, index in vars(rank).items():
            size = getattr(self, axis, None) or (getattr(self, "tp", 1) if axis == "etp" else 1)
            if index is not None and index >= size:
                raise LayoutError(f"rank {axis}={index} does not exist in {self}; it can be 0 to {size - 1}")

    def options(self) -> dict[str, Any]:
        return {option.name: getattr(self, option.name) for option in fields(self)}

    def __str__(self) -> str:
        stated = (f"{name}={value}" for name, value in self.options().items() if self._is_stated(name))
        return f"{self.name} ({', '.join(stated)})"

    def _is_stated(self, name: str) -> bool:
        return bool(name == "format" or getattr(self, name) != self.__dataclass_fields__[name].default)


def require_count(name: str, value: object, least: int = 1) -> None:
    if type(value) is not int:
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if value < least:
        raise LayoutError(f"{name} must be at least {least}, not {value}")


def require_choice(name: str, value: object, allowed: Sequence[object]) -> None:
    if value not in allowed:
        raise LayoutError(f"{name} must be one of {', '.join(map(repr, allowed))}, not {value!r}")
