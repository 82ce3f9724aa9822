"""Giving memory to tensors on the meta device."""

from __future__ import annotations

import copy
from collections.abc import Hashable, Iterable, MutableMapping
from typing import Any

from neuronpar.errors import listing
from neuronpar.live import aliasing, dtensor
from neuronpar.live.bind import Binding
from neuronpar.live.state_dict import Home, State, modules
from neuronpar.live.tensor import Part, is_meta
from neuronpar.ops.tensors import empty

_NO_INDEX = -(1 << 31)


def materialize(state: State, binding: Binding, device: Any) -> list[str]:
    """Replaces a binding's meta tensors with uninitialized ones, keeping ties and attributes.

    Tensors that nothing is going to fill stay as they are. Returns warnings.
    """
    waiting = [place for place in binding.places if is_meta(dtensor.local(place.tensor))]
    if fixed := [place.key for place in waiting if not isinstance(place.holder, MutableMapping)]:
        raise TypeError(f"{listing(fixed)} must leave the meta device, but are in a read-only mapping")
    # First, while initializing a parameter costs nothing.
    left = _recompute_buffers(state, device)
    left += [name for name, place in binding.derived.items() if is_meta(place.tensor)]
    replace_meta(waiting, device)
    if not left:
        return []
    return [
        f"{listing(left)} are still on the meta device, as checkpoints do not hold such buffers. Build the "
        "model under accelerate.init_empty_weights(), which computes them"
    ]


def replace_meta(places: Iterable[Home], device: Any) -> None:
    made: dict[Hashable, Any] = {}
    for place, old in [(place, place.tensor) for place in places if is_meta(dtensor.local(place.tensor))]:
        part = Part(place.key, dtensor.local(old), ())
        key = aliasing.identity(part)
        if key not in made:
            mirror = made.get(aliasing.transposed(part)) if old.ndim == 2 else None
            made[key] = _like(old, part, device, mirror)
        place.holder[place.key] = made[key]


def _like(old: Any, part: Part, device: Any, mirror: Any) -> Any:
    import torch

    spread = dtensor.is_dtensor(old)
    usual = old.device_mesh.device_type if spread else "cpu"
    device = torch.device(usual if device is None else device)
    if mirror is not None:
        new = dtensor.local(mirror).detach().t()
    elif device.type == "cpu":
        new = empty(part.shape, part.dtype, "torch")
    else:
        new = torch.empty(part.shape, dtype=old.dtype, device=device)
    if spread:
        new = type(old).from_local(
            new, old.device_mesh, old.placements, run_check=False, shape=old.shape, stride=old.stride()
        )
    if isinstance(old, torch.nn.Parameter):
        new = torch.nn.Parameter(new, old.requires_grad)
    vars(new).update(vars(old))  # trainers mark parameters, as with `tensor_model_parallel`
    return new


def _recompute_buffers(state: State, device: Any) -> list[str]:
    """Has a transformers 5 model work out its rotary frequencies and the like. Names those that it cannot."""
    initializers, initialize = {}, None
    for module in modules(state):
        initializers[module] = initialize = getattr(module, "_init_weights", initialize)
    old = {
        (module, key): module._buffers[key]
        for module in initializers
        for key in module._non_persistent_buffers_set
        if is_meta(module._buffers.get(key))
    }
    for (module, key), buffer in old.items():
        if (mark := _unset(buffer)) is not None:
            module._buffers[key] = buffer.new_full(
                buffer.shape, mark, device="cpu" if device is None else device
            )
    # Innermost first. A module's buffers may be computed by one that holds it, as Falcon-H1's are.
    for module, initialize in reversed(initializers.items()):
        within = set(module.modules())
        waiting = [(owner, key) for owner, key in old if owner in within]
        # Initializing would also overwrite any parameter that has values.
        if waiting and initialize and all(is_meta(dtensor.local(p)) for p in module.parameters()):
            initialize(module)
            for owner, key in waiting:
                if _is_computed(owner._buffers[key]):
                    del old[owner, key]
    for (module, key), buffer in old.items():
        module._buffers[key] = buffer
    return [f"{type(module).__name__}.{key}" for module, key in old]


def _is_computed(buffer: Any) -> bool:
    if is_meta(buffer) or buffer.isnan().any():
        return False
    return not (_unset(buffer) == _NO_INDEX and (buffer == _NO_INDEX).any())


def _unset(buffer: Any) -> float | None:
    """A value that no computed buffer of this type has, if there is one."""
    if buffer.is_floating_point():
        return float("nan")
    return _NO_INDEX if str(buffer.dtype) in ("torch.int32", "torch.int64") else None


def stale_buffers(state: State) -> list[str]:
    """A warning if computed buffers are not what a transformers 5 model computes, as after `to_empty`."""
    stale = []
    initialize = None
    for module in modules(state):
        initialize = getattr(module, "_init_weights", initialize)
        if not (initialize and module._non_persistent_buffers_set) or module._parameters or module._modules:
            continue
        buffers = {key: x for key, x in module._buffers.items() if x is not None and x.is_floating_point()}
        if len(buffers) < len(module._buffers) or any(map(is_meta, buffers.values())):
            continue
        twin = copy.copy(module)
        twin._buffers = {key: x.new_full(x.shape, float("nan")) for key, x in buffers.items()}
        initialize(twin)
        for key, fresh in twin._buffers.items():
            if not fresh.isnan().any() and not fresh.allclose(buffers[key], rtol=0.02, atol=1e-7):
                stale.append(f"{type(module).__name__}.{key}")
    advice = "Checkpoints do not hold such buffers; load into the meta model itself, with no to_empty()"
    return [f"{listing(stale)} are not what the model computes for them. {advice}"] if stale else []
