"""What transformers 5 saves a model's tensors as. It renames some, and joins or splits others, such as experts.

Its own conversion is run on meta tensors, with copies left out. Each result is then a view of a live tensor, or
several views joined, and their offsets and strides are the pieces.
"""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from neuronpar.errors import LayoutError, plain
from neuronpar.live.state_dict import own_class
from neuronpar.plan import Piece, Shape, Tensor, row_major
from neuronpar.plan.compose import put


def as_saved(module: Any, shapes: Mapping[str, Shape]) -> tuple[dict[str, Tensor], dict[str, Shape]]:
    """The live tensors of `shapes` in pieces of the saved ones, and the shapes of those."""
    import torch

    revert = getattr(sys.modules.get("transformers.core_model_loading"), "revert_weight_conversion", None)
    live = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
    trace = _Trace({_storage(tensor): name for name, tensor in live.items()}, shapes)

    class Tracing(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
        def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            name = getattr(function, "__name__", "")
            result = args[0] if name in ("contiguous", "clone") else function(*args, **kwargs or {})
            if name == "cat":
                axis = args[1] if args[1:] else (kwargs or {}).get("dim", 0)
                trace.joins[_storage(result)] = result, args[0], axis % result.ndim
            elif name == "reshape" and _storage(result) != _storage(args[0]):
                # Merging axes that were swapped, as for rotary embeddings, joins runs of rows.
                runs = [args[0]]
                while runs[0].ndim > result.ndim:
                    runs = [run for outer in runs for run in outer.unbind()]
                if runs[0].shape[1:] == result.shape[1:]:
                    trace.joins[_storage(result)] = result, runs, 0
            return result

    unsharded = _in_its_own_classes(module)
    with Tracing():
        saved = revert(unsharded, dict(live)) if revert else live
    pieces = defaultdict(list)
    for name, tensor in saved.items():
        for owner, piece in trace.pieces(name, tensor, (0,) * tensor.ndim):
            pieces[owner].append(piece)
    tensors = {name: Tensor(name, shape, pieces[name]) for name, shape in shapes.items() if name in pieces}
    return tensors, {name: tuple(tensor.shape) for name, tensor in saved.items()}


def _in_its_own_classes(module: Any) -> Any:
    """A shallow copy. transformers finds conversions by a module's class, which FSDP2 replaces with a subclass."""
    twin: Any = object.__new__(own_class(module))
    children = {
        name: _in_its_own_classes(child) for name, child in module._modules.items() if child is not None
    }
    vars(twin).update(vars(module), _modules=children)
    return twin


def _storage(tensor: Any) -> int:
    return int(tensor.untyped_storage()._cdata)


class _Trace:
    def __init__(self, owners: Mapping[int, str], shapes: Mapping[str, Shape]) -> None:
        self._owners, self._shapes = owners, shapes
        self.joins: dict[int, tuple[Any, Any, int]] = {}  # a result of `cat`, its parts and its axis

    def pieces(self, name: str, view: Any, offset: Shape) -> Iterator[tuple[str, Piece]]:
        """Where the box of the saved tensor `name` that `view` is lies in live tensors."""
        result, parts, axis = self.joins.get(_storage(view), (None, (), 0))
        owner = self._owners.get(_storage(view))
        if result is view:
            for part in parts:
                yield from self.pieces(name, part, offset)
                offset = put(offset, axis, offset[axis] + part.shape[axis])
        elif owner and (piece := _piece(name, view, offset, self._shapes[owner])):
            yield owner, piece
        else:
            raise LayoutError(
                f"transformers computes {plain(name)} from the model's tensors in a way that is more than cutting "
                "and joining; pass the model's state_dict() to use the names that it has in memory"
            )


def _piece(name: str, view: Any, offset: Shape, shape: Shape) -> Piece | None:
    """None unless each axis of the view runs along one axis of the row-major tensor of `shape`."""
    extent = tuple(view.shape)
    if extent == shape and view.is_contiguous():
        return Piece(name, offset, extent, (0,) * len(shape), tuple(range(len(shape))), (1,) * len(shape))
    pitches = row_major(shape, 1)
    at = tuple(view.storage_offset() // pitch % size for pitch, size in zip(pitches, shape, strict=True))
    axes, steps, last = [], [], list(at)
    for count, stride in zip(extent, view.stride(), strict=True):
        stride = stride if count > 1 else 1
        axes.append(
            next(i for i, pitch in enumerate(pitches) if (pitch <= stride and shape[i] > 1) or pitch == 1)
        )
        steps.append(stride // pitches[axes[-1]])
        last[axes[-1]] += (count - 1) * steps[-1]
        if stride % pitches[axes[-1]] or last[axes[-1]] >= shape[axes[-1]]:
            return None
    return Piece(name, offset, extent, at, tuple(axes), tuple(steps))
