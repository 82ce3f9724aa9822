"""Where a run stands, apart from its tensors."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

from neuronpar.plan import Entry, Tensor

Settings = Mapping[str, Any]  # under the names that torch's AdamW has
# The settings that change what a step does.
ESSENTIAL = ("lr", "betas", "eps", "weight_decay")
_DEEPEST = 16  # containers within a plain value, which leaves room for those of the file that keeps it


class Group(NamedTuple):
    """Logical tensors that are trained alike, in the optimizer's order."""

    settings: Settings
    names: Sequence[str]


class Schedule(NamedTuple):
    """The shape of the learning rate, counted in iterations. It peaks at each group's `initial_lr`."""

    style: str  # "constant", "linear", "cosine", or the trainer's own word for another
    warmup: int
    total: int
    min_lr: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Training:
    """Adam's settings and the position of the run. A weight that is in no group is frozen."""

    form: str  # how it was stored, for a report
    groups: Sequence[Group]
    step: int  # Adam's count
    iteration: int  # the trainer's, which includes any that were skipped
    steps: Mapping[str, int] = field(default_factory=dict)  # of the weights that have taken fewer
    masters: bool = False  # whether they are stored apart from the weights
    in_order: bool = False  # whether the groups are those of an optimizer over the library's own model
    samples: int | None = None
    replicas: int | None = None  # how many data-parallel ranks a Neuron run cut its state over
    schedule: Schedule | None = None
    rounded_to: str | None = None  # the type that the run's weights had, if masters now stand in for them
    # By trainer, what only it can use: plain values, and small files by name, each a path or the content.
    facts: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    files: Mapping[str, Mapping[str, str | bytes]] = field(default_factory=dict)
    also_read: Sequence[str] = ()  # names that the weights' reader left out, and that are among the `facts`
    warnings: Sequence[str] = ()  # for whoever goes on with the run
    doubts: Sequence[str] = ()  # signs that its files do not belong together

    @classmethod
    def counted(cls, groups: Sequence[Group], steps: Mapping[str, int], **others: Any) -> Training:
        """From the step of each weight that has taken any."""
        step = max(steps.values(), default=0)
        fewer = {name: own for group in groups for name in group.names if (own := steps.get(name, 0)) != step}
        return cls(groups=groups, step=step, iteration=step, steps=fewer, **others)

    @cached_property
    def _group_of(self) -> dict[str, int]:
        return {name: index for index, group in enumerate(self.groups) for name in group.names}

    @property
    def names(self) -> Set[str]:
        return self._group_of.keys()

    @property
    def file_names(self) -> set[str]:
        """Of every trainer's `files`."""
        return {name for own in self.files.values() for name in own}

    @property
    def usual(self) -> Settings:
        """The settings of the group with the most members."""
        return max(self.groups, key=lambda group: len(group.names)).settings

    @property
    def lagging(self) -> list[str]:
        """The weights that have taken some steps, but not all."""
        return [name for name, step in self.steps.items() if step]

    @property
    def decays_gradient(self) -> bool:
        """Whether it has weight decay, and adds that to the gradient as Adam does."""
        return any(decays_gradient(group.settings) for group in self.groups)

    def stored_as(self, tensors: Sequence[Tensor]) -> Training:
        """With the name of the first of these that holds each logical tensor."""
        new = {piece.name: tensor.name for tensor in reversed(tensors) for piece in tensor.pieces}
        groups = [
            Group(one.settings, [*dict.fromkeys(new.get(n, n) for n in one.names)]) for one in self.groups
        ]
        return replace(self, groups=groups, steps={new.get(n, n): step for n, step in self.steps.items()})

    def of(self, names: Iterable[str]) -> Training:
        """With only these logical tensors in its groups."""
        kept = set(names)
        groups = [Group(settings, [name for name in own if name in kept]) for settings, own in self.groups]
        return replace(self, groups=groups, steps={n: step for n, step in self.steps.items() if n in kept})

    def trains(self, tensor: Tensor | Entry) -> bool:
        return any(piece.name in self._group_of for piece in tensor.pieces)

    def step_of(self, tensor: Tensor | Entry) -> int:
        return self.steps.get(tensor.pieces[0].name, self.step)

    def settings_for(self, tensors: Iterable[Tensor | Entry]) -> tuple[Settings, list[str]]:
        """Those that most of the tensors' elements were trained with, and the logical tensors that had others."""
        own, counts = {}, Counter[int]()
        for piece in (piece for one in tensors for piece in one.pieces if piece.name in self._group_of):
            own[piece.name] = self._group_of[piece.name]
            counts[own[piece.name]] += prod(piece.extent)
        settings = self.groups[max(counts, key=counts.__getitem__, default=0)].settings
        same = [all(g.settings.get(key) == settings.get(key) for key in ESSENTIAL) for g in self.groups]
        return settings, [name for name, index in own.items() if not same[index]]


def peak(settings: Settings) -> float:
    """The rate that a scheduler's factors apply to."""
    return float(settings.get("initial_lr", settings["lr"]))


def decays_gradient(settings: Settings) -> bool:
    return settings.get("decoupled_weight_decay") is False and bool(settings["weight_decay"])


def names_in(tensors: Iterable[Tensor | Entry]) -> list[str]:
    """The logical tensors that they hold, in order."""
    return list(dict.fromkeys(piece.name for tensor in tensors for piece in tensor.pieces))


def plain_values(saved: Mapping[Any, Any]) -> dict[str, Any]:
    """The entries that JSON can hold: numbers, text, and lists and dicts of those."""

    def is_plain(value: object, depth: int) -> bool:
        if type(value) is dict and all(type(key) is str for key in value):
            value = list(value.values())
        if type(value) is list:
            return depth < _DEEPEST and all(is_plain(one, depth + 1) for one in value)
        return value is None or type(value) in (bool, int, float, str)

    return {key: value for key, value in saved.items() if type(key) is str and is_plain(value, 0)}
