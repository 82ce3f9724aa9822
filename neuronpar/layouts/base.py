"""What every layout provides: the tensors that each rank holds in memory."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, NamedTuple

from neuronpar.errors import LayoutError, listing, require_choice, require_count
from neuronpar.models import Model
from neuronpar.plan import Piece, Shape, Tensor, uncovered


@dataclass(frozen=True)
class Rank:
    """A process's coordinates in a layout, each counted from 0. Data-parallel replicas have the same `Rank`.

    Fields:
        tp, pp, ep: Its tensor-parallel rank, its pipeline stage and its expert-parallel rank.
        etp: Its expert-tensor-parallel rank. By default it is `tp` modulo the layout's `etp`.

    >>> npar.Rank(tp=1, pp=2).pp
    2
    """

    tp: int = 0
    pp: int = 0
    ep: int = 0
    etp: int | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None or name != "etp":
                require_count(name, value, least=0)


class Option(NamedTuple):
    """A count if it has a `least`, one of its `choices`, text if it has a `metavar`, and otherwise a switch."""

    help: str
    least: int | None = None
    choices: Sequence[str] = ()
    metavar: str | None = None

    def check(self, name: str, value: object) -> None:
        if self.least is not None:
            require_count(name, value, self.least)
        elif not self.metavar:
            require_choice(name, value, self.choices or (True, False))


def option(default: Any, help: str, **kind: Any) -> Any:
    """A layout's field, which is also a flag of the command. `kind` is as in `Option`."""
    return field(default=default, metadata={"option": Option(help, **kind)})


@dataclass(frozen=True)
class Layout(ABC):
    """A rule that turns a model into each rank's stored tensors. Its fields are made by `option`."""

    name: ClassVar[str]
    # Whether it takes any tensor under its own name, and so needs no table. Otherwise it has no place for extras.
    by_name: ClassVar[bool] = False
    trains: ClassVar[bool] = (
        False  # whether a trainer cuts a model so. It then has `arranged` and `expert_ranks`
    )
    less_one: ClassVar[bool] = False  # whether it holds a delta net's norm as its difference from one
    derived: ClassVar[
        tuple[str, ...]
    ] = ()  # the endings of the names of what its ranks hold beside the weights

    def __post_init__(self) -> None:
        for one in fields(self):
            value = getattr(self, one.name)
            if value is not None or one.default is not None:
                one.metadata["option"].check(one.name, value)

    @abstractmethod
    def ranks(self, model: Model) -> list[Rank]:
        """Every distinct rank; data-parallel replicas are not told apart."""

    @abstractmethod
    def tensors(self, model: Model, rank: Rank) -> list[Tensor]:
        """What a rank holds in memory, in its trainer's order and under its names. Companions follow unasked."""

    def check(self, model: Model) -> None:
        """Raises LayoutError unless this layout can hold the model.

        This goes through every rank. A layout whose tensors come from `rules.place` needs only to call that.
        """
        if not self.by_name:
            model.require_table(self.name)
        pieces: list[Piece] = []
        for rank in self.ranks(model):
            tensors = self.tensors(model, rank)
            self.require_distinct(tensor.name for tensor in tensors)
            pieces += (piece for tensor in tensors for piece in tensor.pieces)
        names = [*model.params, *model.extras] if self.by_name else model.params
        self.require_all(uncovered({name: model.shapes[name] for name in names}, pieces))

    @classmethod
    def sizes(cls, model: Model) -> dict[str, list[int]]:
        """The values that would work for each kind of parallelism; empty if the model does not fit at all."""
        return {}

    @classmethod
    def arranged(cls, model: Model, tp: int, pp: int, ep: int) -> Layout:
        """With these sizes, and whatever else a trainer's user would set for them."""
        raise NotImplementedError

    @property
    def expert_ranks(self) -> int:
        """How many ranks of a stage hold one copy of its experts between them."""
        raise NotImplementedError

    def spelled(self, model: Model, names: Mapping[str, Shape]) -> Model:
        """The model, in the spelling that a rank with tensors of these names and shapes uses."""
        return model

    def placed(self, model: Model, stored: bool) -> Mapping[str, Shape]:
        """The extras that `tensors` has a place for: of a checkpoint's model, or else those of the config."""
        return {}

    def check_rank(self, rank: Rank) -> None:
        if not isinstance(rank, Rank):
            raise TypeError(f"expected a Rank, not {type(rank).__name__}")
        for axis, index in vars(rank).items():
            size = getattr(self, axis, None) or (getattr(self, "tp", 1) if axis == "etp" else 1)
            if index is not None and index >= size:
                raise LayoutError(f"rank {axis}={index} does not exist in {self}; it can be 0 to {size - 1}")

    def located(self, rank: Rank) -> Rank:
        """A caller's rank, checked, and with any coordinate that follows from the others."""
        self.check_rank(rank)
        return rank

    def check_live(self, model: Model, rank: Rank, modules: Iterable[Any]) -> None:  # noqa: B027
        """Raises LayoutError if a rank's torch modules show that their tensors are not those of `tensors`."""

    def require_all(self, lacking: Sequence[str]) -> None:
        if lacking:
            raise LayoutError(f"the layout {self} has no place for all of {listing(lacking)}")

    def require_distinct(self, names: Iterable[str]) -> None:
        if twice := [name for name, count in Counter(names).items() if count > 1]:
            raise LayoutError(f"the layout {self} would give several tensors the name {listing(twice)}")

    def options(self) -> dict[str, Any]:
        return {one.name: getattr(self, one.name) for one in fields(self)}

    def __str__(self) -> str:
        stated = (f"{name}={value}" for name, value in self.options().items() if self._is_stated(name))
        return f"{self.name} ({', '.join(stated)})"

    def _is_stated(self, name: str) -> bool:
        return bool(name == "format" or getattr(self, name) != self.__dataclass_fields__[name].default)
