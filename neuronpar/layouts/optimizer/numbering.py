"""From the numbers in an optimizer's state dict to parameters. An order counts only if every shape bears it out."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from neuronpar.errors import NoState, listing, plain
from neuronpar.formats import torchzip
from neuronpar.layouts.optimizer.adam import Grouped, Parameter, Saved
from neuronpar.plan import Entry, Shape, Tensor

T = TypeVar("T", Tensor, Entry)
ShapeOf = Callable[[Saved, Any], Shape | None]  # of the parameter that has a number, if it is known
# What is spared weight decay by the Trainer today, by optimum-neuron for a class of norm that it does not know,
# and by older Trainers for such a class. GPT-2's norms go by their class.
TRAINER = re.compile(r"bias|layernorm|rmsnorm|(^|[._])norm(\.|$)|\.ln_[12f]\.")
LAYER_NORMS = re.compile(r"bias|layernorm|rmsnorm")
_BIASES = re.compile(r"bias")


def split(tensors: Sequence[T], spared: re.Pattern[str], norms: Collection[str] = ()) -> list[list[T]]:
    """Those with weight decay, and the rest, among which are the `norms`."""
    return [
        [one for one in tensors if (one.name in norms or bool(spared.search(one.name.lower()))) is side]
        for side in (False, True)
    ]


def groupings(tensors: Sequence[Tensor]) -> Iterator[list[list[Tensor]]]:
    """The groups that trainers make of parameters in their module's order."""
    yield [list(tensors)]
    for spared in (TRAINER, LAYER_NORMS, _BIASES):
        yield split(tensors, spared)


def moment_shape(saved: Saved, key: Any) -> Shape | None:
    view = torchzip.as_view(saved.state.get(key, {}).get("exp_avg"))
    return view and view.shape


def settle(
    saved: Saved,
    candidates: Iterable[Sequence[Sequence[Tensor]]],
    where: str,
    shape_of: ShapeOf = moment_shape,
    remark: str = "",
) -> Grouped:
    """The first of the `candidates` that fits. `remark` follows the cause if none does."""
    keys = [group["params"] for group in saved.groups]
    counts, totals, misfit = list(map(len, keys)), set(), ""
    for groups in candidates:
        totals.add(sum(map(len, groups)))
        if list(map(len, groups)) != counts:
            continue
        pairs = [list(zip(own, tensors, strict=True)) for own, tensors in zip(keys, groups, strict=True)]
        wrong = (
            f"they are not in the model's order, since number {key} has the shape {list(shape)} where "
            f"{plain(tensor.name)}, {list(tensor.shape)}, belongs"
            for own in pairs
            for key, tensor in own
            if (shape := shape_of(saved, key)) not in (None, tensor.shape)
        )
        if not (misfit := next(wrong, "")):
            return _grouped(saved, groups)
    if sum(counts) in totals:
        cause = misfit or f"its groups, of {listing(counts)}, follow no rule that is known here"
    else:
        cause = f"it has {sum(counts)} where the model has {' or '.join(map(str, sorted(totals)))}"
        if sum(counts) < max(totals):
            cause += ", as when some are frozen, and their shapes do not show which"
    raise unsettled(where, cause + remark)


def in_orders(
    saved: Saved,
    orders: Sequence[Sequence[Tensor]],
    where: str,
    shape_of: ShapeOf,
    remark: str = "",
    take_unsorted: bool = False,
) -> Grouped:
    """For an optimizer over a module whose parameters are in one of the `orders`, and may be frozen in part.

    With `take_unsorted`, that order stands even if sorted names would fit as well.
    """
    try:
        return settle(saved, (one for order in orders for one in groupings(order)), where, shape_of, remark)
    except NoState:
        if not (found := _trained_ones(saved, orders, shape_of)):
            raise
    grouped = _grouped(saved, found)
    if not take_unsorted and may_be_sorted(grouped):
        raise unsettled(where, "their shapes fit both the model's order and that of sorted names")
    return grouped


def may_be_sorted(grouped: Grouped) -> bool:
    """Whether groups with their names in alphabetical order would have the same shapes, and be other ones."""
    ours = [one.tensor for _, own in grouped for one in own]
    by_name = [one for _, own in grouped for one in sorted((p.tensor for p in own), key=lambda t: t.name)]
    return by_name != ours and [one.shape for one in by_name] == [one.shape for one in ours]


def _trained_ones(
    saved: Saved, orders: Sequence[Sequence[Tensor]], shape_of: ShapeOf
) -> list[list[Tensor]] | None:
    """The members of each group, if the shapes leave only one choice of them."""
    shapes = [[shape_of(saved, key) for key in group["params"]] for group in saved.groups]
    fitting = (order for order in orders if all(len(_earliest(own, order)) == len(own) for own in shapes))
    choices = [_only_choice(shapes, order) for order in fitting]
    return choices[0] if choices and all(other == choices[0] for other in choices) else None


def _only_choice(
    groups: Sequence[Sequence[Shape | None]], order: Sequence[Tensor]
) -> list[list[Tensor]] | None:
    """A group is settled if the earliest places that fit it are also the latest. That leaves fewer for the others."""
    found: dict[int, list[Tensor]] = {}
    while left := [index for index in range(len(groups)) if index not in found]:
        for index in left:
            own = _earliest(groups[index], order)
            if len(own) == len(groups[index]) and own[::-1] == _earliest(groups[index][::-1], order[::-1]):
                found[index], taken = own, {tensor.name for tensor in own}
                order = [tensor for tensor in order if tensor.name not in taken]
        if not found.keys() & left:
            return None
    return [found[index] for index in range(len(groups))]


def _earliest(shapes: Sequence[Shape | None], order: Sequence[Tensor]) -> list[Tensor]:
    """The first tensors that have these shapes one after the other, as far as there are any."""
    rest = iter(order)
    found = (next((tensor for tensor in rest if shape in (None, tensor.shape)), None) for shape in shapes)
    return list(filter(None, found))


def _grouped(saved: Saved, groups: Sequence[Sequence[Tensor]]) -> Grouped:
    return [
        (
            group,
            [Parameter(one, saved.state.get(key, {})) for key, one in zip(group["params"], own, strict=True)],
        )
        for group, own in zip(saved.groups, groups, strict=True)
    ]


def unsettled(where: str, cause: str, advise: bool = True) -> NoState:
    advice = (
        ". Load it in its trainer, and save it with neuronpar.save_shard(model, dst, optimizer=optimizer)"
    )
    return NoState(
        f"{where} has numbers in place of its parameters' names, and their order cannot be settled: {cause}"
        + (advice if advise else "")
    )
