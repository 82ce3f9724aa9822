"""What every benchmark returns, and how it is printed."""

from collections.abc import Iterable
from typing import NamedTuple


class Figure(NamedTuple):
    """One measurement beside a peer's from the same run."""

    name: str
    value: float
    unit: str  # "s", "ms", "us", "ns", "MB" or "x"; for all but "x", less is better
    peer: str = ""
    peer_value: float | None = None
    target: str = ""  # in words, such as "at most 1.3x cp -r"
    met: bool | None = None  # None where there is no target


def table(figures: Iterable[Figure]) -> str:
    """The figures as a Markdown table."""
    lines = ["| Measurement | neuronpar | Peer | Ratio to peer | Target |", "| --- | --- | --- | --- | --- |"]
    for figure in figures:
        peer = ratio = ""
        if figure.peer_value:
            peer = f"{figure.peer}: {_number(figure.peer_value)} {figure.unit}"
            ratio = f"{figure.value / figure.peer_value:.2f}"
        verdict = {None: "", True: ": met", False: ": **missed**"}[figure.met]
        value = f"{_number(figure.value)} {figure.unit}"
        lines.append(f"| {figure.name} | {value} | {peer} | {ratio} | {figure.target}{verdict} |")
    return "\n".join(lines)


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
