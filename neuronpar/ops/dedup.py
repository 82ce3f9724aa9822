"""Groups the entries of a state dict that are one tensor, or equal ones."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from neuronpar import _core
from neuronpar.ops.arrays import fingerprint
from neuronpar.ops.tensors import describe, framework_of, same_bytes
from neuronpar.sameness import same_view


class Groups(NamedTuple):
    """A group is named after its last entry, and ids number those names in code-point order."""

    ids: dict[str, int]  # for every entry, in their order
    names: dict[int, str]  # for every group, from id 0 up


def dedup(tensors: Mapping[str, Any], by: Literal["storage", "content"] = "storage") -> Groups:
    """Finds the entries of the mapping `tensors` that are duplicates, and numbers the groups from 0.

    With `by="storage"`, a group is one view of one memory, on any device. With `by="content"`, it is one
    type, shape and bit pattern, on the CPU. A meta tensor is grouped only with itself.

    The result's `ids` maps every name to its group's id, and its `names` maps each id to the name of the
    group's last entry. Ids follow the order of those names, so ranks with the same state dict get the same
    ids.

    >>> w = np.ones(2)
    >>> npar.dedup({"embed": w, "head": w[:], "copy": w.copy()}).ids
    {'embed': 1, 'head': 1, 'copy': 0}
    """
    if by not in ("storage", "content"):
        raise ValueError(f"by must be 'storage' or 'content', not {by!r}")
    if not isinstance(tensors, Mapping):
        raise TypeError(f"expected a mapping from names to tensors, not {type(tensors).__name__}")
    names, values = tuple(tensors), tuple(tensors.values())
    kinds = list(map(type, values))
    for kind in set(kinds):
        name = names[kinds.index(kind)]
        try:
            framework_of(tensors[name])
        except TypeError:
            raise TypeError(f"{name} is a {kind.__name__}, not a NumPy array or a torch tensor") from None

    leaders = same_view(values, _core.last_at_address(values), _view)
    if by == "content":
        merged = _by_content(names, values, sorted(set(leaders)))
        leaders = [merged.get(leader, leader) for leader in leaders]
    ids, chosen = _core.number_groups(names, leaders)
    return Groups(dict(zip(names, ids, strict=True)), dict(enumerate(chosen)))


def _view(x: Any) -> Hashable:
    """All that decides the values of a tensor besides its address."""
    if framework_of(x) == "numpy":
        kind, strides = (str(x.dtype), "cpu", False, False), x.strides
    else:
        kind = (str(x.dtype).removeprefix("torch."), str(x.device), x.is_conj(), x.is_neg())
        strides = [stride * x.element_size() for stride in x.stride()]
    return kind, tuple((size, stride * (size > 1)) for size, stride in zip(x.shape, strides, strict=True))


def _by_content(names: Sequence[str], values: Sequence[Any], positions: Iterable[int]) -> dict[int, int]:
    """For each position that may have an equal, the last that is equal. Fingerprints only propose it."""
    alike: dict[Hashable, list[int]] = {}
    for at in positions:
        if not getattr(values[at], "is_meta", False):
            try:
                description = describe(values[at])
            except (TypeError, ValueError) as error:
                raise type(error)(f"{names[at]}: {error}") from None
            alike.setdefault((description.dtype, description.shape), []).append(at)
    leaders = {}
    for rivals in (rivals for rivals in alike.values() if len(rivals) > 1):
        proposals = _core.last_alike([fingerprint(values[at]) for at in rivals])
        distinct: dict[int, list[int]] = {}
        for at, proposal in zip(reversed(rivals), reversed(proposals), strict=True):
            seen = distinct.setdefault(proposal, [])
            leaders[at] = next((other for other in seen if same_bytes(values[at], values[other])), at)
            if leaders[at] == at:
                seen.append(at)
    return leaders
