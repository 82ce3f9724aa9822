"""What loading a PEFT model's base means for its adapter, which was made from the weights that were there before."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from neuronpar.checkpoint.lora.settings import PLAIN_INITIALIZATIONS
from neuronpar.errors import listing
from neuronpar.live import dtensor
from neuronpar.live.adapter import Adapter
from neuronpar.live.meta_device import replace_meta
from neuronpar.live.state_dict import Home
from neuronpar.live.tensor import is_meta
from neuronpar.plan import Tensor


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
        derived = [key for key in ("use_dora", "trainable_token_indices") if config.get(key)]
        if str(start := config.get("init_lora_weights", True)).lower() not in PLAIN_INITIALIZATIONS:
            derived.append(f"init_lora_weights={start}")
        if derived:
            return [
                f"with {listing(derived)}, the adapter's first values come from the weights that the base had before "
                "this load. Unless an adapter is loaded too, load the base first and wrap it then"
            ]
        for path, layer in self._adapter.layers():
            if waiting := self._waiting(path, name) if hasattr(layer, "reset_lora_parameters") else []:
                replace_meta(waiting, device)
                layer.reset_lora_parameters(name, start or True)
        return []

    def _waiting(self, path: str, name: str) -> Collection[Home]:
        parts = (f"lora_{one}.{name}" for one in ("A", "B", "embedding_A", "embedding_B"))
        names = (path + part + leaf for part in parts for leaf in ("", ".weight", ".bias"))
        homes = (self._adapter.homes[one] for one in names if one in self._adapter.homes)
        return [home for home in homes if is_meta(dtensor.local(home.tensor))]


def _is_untrained(copy: Any, original: Any) -> bool:
    if copy.shape != original.shape:
        return False
    return is_meta(copy) or (not is_meta(original) and copy.equal(original.to(copy.dtype)))
