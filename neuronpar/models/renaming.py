"""Names that differ between releases of transformers, and so between a checkpoint and a model in memory."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection

_LEVELS = re.compile(
    r"(?<![^.])(model|vision_model|language_model)\."
)  # modules that wrap the rest in some releases
_OLDER = {
    "LayerNorm.gamma": "LayerNorm.weight",
    "LayerNorm.beta": "LayerNorm.bias",
    ".weight_g": ".parametrizations.weight.original0",
    ".weight_v": ".parametrizations.weight.original1",
}


def matched(wanted: Collection[str], stored: Collection[str], prefix: str = "") -> dict[str, str]:
    """The stored name for each wanted one that has one: its own, or the only one that is a respelling of it.

    `prefix` is what a model with a head has in front of its body's names.
    """
    found = {name: name for name in wanted if name in stored}
    groups: dict[str, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for side, names in enumerate((wanted, stored) if len(found) < len(wanted) else ()):
        for name in names:
            if name not in found:
                groups[_plainest(name.removeprefix(prefix))][side].append(name)
    return found | {ours[0]: theirs[0] for ours, theirs in groups.values() if len(ours) == len(theirs) == 1}


def _plainest(name: str) -> str:
    for older, newer in _OLDER.items():
        if name.endswith(older):
            name = name.removesuffix(older) + newer
    return _LEVELS.sub("", name)
