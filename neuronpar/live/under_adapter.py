"""What loading a PEFT model's base means for its adapter, which was made from the weights that were there before."""

from __future__ import annotations

import zlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from neuronpar.errors import listing
from neuronpar.live import dtensor
from neuronpar.live.adapter import Adapter, rebasing
from neuronpar.live.meta_device import replace_meta
from neuronpar.live.state_dict import Home
from neuronpar.live.tensor import is_meta
from neuronpar.plan import Tensor, whole
from neuronpar.plan.boxes import slices


class UnderAdapter:
    """Made before the base is filled. What is not yet trained then becomes what PEFT would make of the new base."""

    def __init__(self, adapter: Adapter, pairs: Sequence[tuple[Tensor, Home]]) -> None:
        self._adapter, base = adapter, {tensor.name: home for tensor, home in pairs}
        self._untrained = [
            (copy, base[name])
            for name, copy in adapter.copies().items()
            if name in base and _is_untrained(*(dtensor.local(home.tensor) for home in (copy, base[name])))
        ]

    def finish(self, device: Any) -> list[str]:
        """Returns warnings."""
        import torch

        replace_meta([copy for copy, _ in self._untrained], device)
        with torch.no_grad():
            for copy, original in self._untrained:
                dtensor.local(copy.tensor).copy_(dtensor.local(original.tensor))
        config, name = self._adapter.config, self._adapter.name
        if start := rebasing(config):
            return [
                f"with init_lora_weights={start}, PEFT changes the base as it wraps it, and this load has replaced "
                "that base. Unless the checkpoint is of the changed one, load the base first and wrap it then"
            ]
        if derived := [key for key in ("use_dora", "trainable_token_indices") if config.get(key)]:
            return [
                f"with {listing(derived)}, the adapter's first values come from the weights that the base had before "
                "this load. Unless an adapter is loaded too, load the base first and wrap it then"
            ]
        waiting = [
            (path, layer, homes)
            for path, layer in self._adapter.layers()
            if hasattr(layer, "reset_lora_parameters") and (homes := self._waiting(path, name))
        ]
        replace_meta([home for _, _, homes in waiting for home in homes], device)
        for path, layer, homes in waiting:
            with _entire(homes, path):
                layer.reset_lora_parameters(name, config.get("init_lora_weights") or True)
        return []

    def _waiting(self, path: str, name: str) -> Collection[Home]:
        parts = (f"lora_{one}.{name}" for one in ("A", "B", "embedding_A", "embedding_B"))
        names = (path + part + leaf for part in parts for leaf in ("", ".weight", ".bias"))
        homes = (self._adapter.homes[one] for one in names if one in self._adapter.homes)
        return [home for home in homes if is_meta(dtensor.local(home.tensor))]


@contextmanager
def _entire(homes: Collection[Home], path: str) -> Iterator[None]:
    """Puts whole tensors in the place of DTensors, which then take their parts of what has been drawn.

    Ranks with one seed would otherwise draw the same rows, and replicas with two seeds different ones.
    """
    import torch

    spread = [(home, home.tensor) for home in homes if dtensor.is_dtensor(home.tensor)]
    for home, old in spread:
        home.holder[home.key] = torch.nn.Parameter(torch.empty(old.shape, dtype=old.dtype, device="cpu"))
    try:
        with torch.random.fork_rng(devices=[], enabled=bool(spread)):
            if spread:
                torch.default_generator.manual_seed(zlib.crc32(path.encode()))
            yield
        for home, old in spread:
            for piece in dtensor.local_pieces(old, whole(path, tuple(old.shape)).pieces):
                drawn = home.tensor.detach()[slices((piece.offset, piece.extent))]
                dtensor.local(old).detach()[slices((piece.at, piece.extent))].copy_(drawn)
    finally:
        for home, old in spread:
            home.holder[home.key] = old


def _is_untrained(copy: Any, original: Any) -> bool:
    if copy.shape != original.shape:
        return False
    return is_meta(copy) or (not is_meta(original) and copy.equal(original.to(copy.dtype)))
