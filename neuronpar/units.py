"""Sizes in bytes, as people write them."""

from __future__ import annotations

import re

_SIZE = re.compile(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)
_ENDLESS = 1 << 62  # every size is an upper bound, and a larger one would bound nothing more


def parse_size(value: int | str) -> int:
    """Reads 1000, "500MB" (powers of 1000) or "2GiB" (powers of 1024)."""
    match = _SIZE.fullmatch(str(value))
    if match:
        power = "_kmgt".index((match[2] or "_").lower())
        if size := int(min(float(match[1]) * (1024 if match[3] else 1000) ** power, _ENDLESS)):
            return size
    raise ValueError(
        f"{value!r} is not a size; write a positive number of bytes, or one such as 500MB or 2GiB"
    )


def format_size(size: float) -> str:
    power = next((p for p in range(5) if size < 999.5 * 1000**p), 5)
    return f"{size / 1000**power:.3g} {('B', 'kB', 'MB', 'GB', 'TB', 'PB')[power]}"
