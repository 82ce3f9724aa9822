"""The active adapter of a live PEFT model: its settings, its tensors, and how it stands to the base's."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

from neuronpar.checkpoint.lora.settings import PLAIN_INITIALIZATIONS
from neuronpar.errors import LayoutError, listing, plain, warn
from neuronpar.layouts import wrappers
from neuronpar.live import dtensor
from neuronpar.live.state_dict import Home, State, base_of, peft_model, places


class Adapter:
    def __init__(self, state: State, model: Any) -> None:
        self.state, self.model, self.base = state, model, base_of(model)
        self._peft = sys.modules["peft"]

    @classmethod
    def of(cls, state: State) -> Adapter | None:
        return None if (model := peft_model(state)) is None else cls(state, model)

    @cached_property
    def name(self) -> str:
        layers = (layer for _, layer in self.layers() if hasattr(layer, "get_base_layer"))
        active = next(layers, self.model).active_adapters
        if len(active) != 1:
            raise LayoutError(
                f"the model has {len(active)} active adapters, and one is needed; choose it with set_adapter"
            )
        return str(active[0])

    @property
    def others(self) -> list[str]:
        return [name for name in self.model.peft_config if name != self.name]

    @cached_property
    def config(self) -> dict[str, Any]:
        """As PEFT saves it."""
        config: dict[str, Any] = json.loads(
            json.dumps(self.model.peft_config[self.name].to_dict(), default=sorted)
        )
        config["inference_mode"] = True
        config["base_model_name_or_path"] = (
            config.get("base_model_name_or_path") or vars(self.base).get("name_or_path") or None
        )
        if config.get("task_type") is None and self.model is not self.base:
            kind = next(
                kind for kind in type(self.base).__mro__ if not kind.__module__.startswith("torch.dist")
            )
            config["auto_mapping"] = {"base_model_class": kind.__name__, "parent_library": kind.__module__}
        return config

    @cached_property
    def homes(self) -> dict[str, Home]:
        """Of all this rank's tensors, the base's too, under the names that PEFT gives them in memory."""
        return places(self.state, lambda _: False, tabled=False, saving=True, with_adapter=True)

    def layers(self) -> Iterator[tuple[str, Any]]:
        """PEFT's wrappers, with their paths."""
        kinds = self._peft.tuners.tuners_utils.BaseTunerLayer, self._peft.utils.ModulesToSaveWrapper
        for path, module in self.model.named_modules(remove_duplicate=False):
            if isinstance(module, kinds):
                yield re.sub(wrappers.ANYWHERE, "", path + "."), module

    def base_name(self, name: str) -> str:
        return wrappers.in_base(name.removeprefix(wrappers.PEFT if self.model is not self.base else ""))

    def saved(self, embeddings: bool | str) -> dict[str, Home]:
        """What PEFT saves of this rank's tensors, and under which names. `embeddings` is its option for those.

        It is shown a stand-in for each tensor, so that it moves none.
        """
        import torch

        every = (*self.model.named_parameters(remove_duplicate=False), *self.model.named_buffers())
        shown = {re.sub(wrappers.ANYWHERE, "", n): torch.empty(one.shape, device="meta") for n, one in every}
        names = {id(one): name for name, one in shown.items()}
        chosen = self._peft.get_peft_model_state_dict(
            self.model, shown, self.name, save_embedding_layers=embeddings
        )
        if made := [name for name, one in chosen.items() if id(one) not in names]:
            raise LayoutError(
                f"PEFT computes {listing(made)} when it saves a {plain(self.config['peft_type'])} adapter, so use "
                "its own save_pretrained and load_adapter"
            )
        prefix = wrappers.PEFT if self.model is self.base else ""  # which transformers adds to its own
        live = {prefix + name: names[id(one)] for name, one in chosen.items()}
        return {name: self.homes[own] for name, own in live.items() if own in self.homes}

    def copies(self) -> dict[str, Home]:
        """The tensors of its `modules_to_save`, by the names of those that they stand in for."""
        marker = f".modules_to_save.{self.name}."
        return {
            self.base_name(name.replace(marker, ".")): home
            for name, home in self.homes.items()
            if marker in name
        }

    def trained_besides(self, saved: Mapping[str, Home]) -> list[str]:
        """The base's parameters that are not frozen, and are none of `saved`."""
        kept = {id(home.tensor) for home in saved.values()}
        marks = {*self.model.peft_config, "original_module"}
        return [
            self.base_name(name)
            for name, home in self.homes.items()
            if home.tensor.requires_grad and id(home.tensor) not in kept and marks.isdisjoint(name.split("."))
        ]

    def require_unmerged(self) -> None:
        if any(getattr(layer, "merged", False) for _, layer in self.layers()):
            raise LayoutError("the model's adapter is merged into its weights; call unmerge_adapter() first")

    def parts_the_ends(self) -> bool:
        """Whether it gives the embedding and the head different values, even if their base weights are tied."""
        if not hasattr(self.base, "get_output_embeddings") or self.base.get_output_embeddings() is None:
            return False
        ends = self.base.get_input_embeddings(), self.base.get_output_embeddings()
        if not any(layer is end for _, layer in self.layers() for end in ends):
            return False
        first, second = (
            {
                dtensor.local(one).untyped_storage()._cdata
                for name, one in end.named_parameters()
                if "bias" not in name
            }
            for end in ends
        )
        return first != second


def strength(config: Mapping[str, Any]) -> dict[str, object]:
    """What decides the effect of an adapter's tensors, though their shapes do not show it."""
    keys = ("peft_type", "lora_alpha", "alpha_pattern", "use_rslora", "alpha", "alora_invocation_tokens")
    return {key: config.get(key) or None for key in keys}


def rebasing(config: Mapping[str, Any]) -> str | None:
    """The initialization, such as PiSSA, for which PEFT may have changed the base."""
    start = str(config.get("init_lora_weights", True))
    return None if start.lower() in PLAIN_INITIALIZATIONS else start


def warn_of_other_bases(given: str | None, own: str | None, whose: str) -> None:
    """Of two `rebasing`s. It is no error, since a changed base may have been saved and wrapped again."""
    if given != own:
        warn(
            [
                f"{whose} and the adapter that is to be filled differ in init_lora_weights, and "
                f"{plain(str(given or own))} changes the base. They compute the same only if both have that base"
            ]
        )


def require_same_strength(given: Mapping[str, object], own: Mapping[str, object], whose: str) -> None:
    if differing := [f"{key} {given[key]} against {own[key]}" for key in own if given[key] != own[key]]:
        raise LayoutError(
            f"{whose} and the adapter that is to be filled have different settings: {plain(', '.join(differing))}. "
            "The same tensors would compute something else"
        )
