"""What every benchmark returns, and how it is printed."""

from collections.abc import Iterable, Sequence
from statistics import median, quantiles
from typing import NamedTuple

HEADING = [
    "| Measurement | neuronpar | Peer | Ratio to peer | Middle half | Target |",
    "| --- | --- | --- | --- | --- | --- |",
]


class Figure(NamedTuple):
    """One measurement beside a peer's from the same run."""

    name: str
    value: float
    unit: str  # such as "s" or "MB"; for all but "x", less is better
    peer: str = ""
    peer_value: float | None = None
    target: str = ""  # in words, such as "at most 1.3x cp -r"
    met: bool | None = None  # None where there is no target
    ratios: Sequence[float] = ()  # of each round, if the two took turns
    cpu: tuple[float, float] | None = None  # the seconds of each


def paired(
    name: str, ours: Sequence[float], peer: str, theirs: Sequence[float], most: float | None = None
) -> Figure:
    """From the seconds of each round. The target is for the median of the rounds' ratios."""
    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    figure = Figure(name, median(ours), "s", peer, median(theirs), ratios=ratios)
    return figure._replace(target=f"at most {most:.3g}x", met=median(ratios) <= most) if most else figure


def table(figures: Iterable[Figure]) -> str:
    """The figures as a Markdown table."""
    lines = list(HEADING)
    for figure in figures:
        value, peer, ratio, spread = f"{_number(figure.value)} {figure.unit}", "", "", ""
        if figure.peer_value:
            peer = f"{figure.peer}: {_number(figure.peer_value)} {figure.unit}"
            ratio = f"{median(figure.ratios or [figure.value / figure.peer_value]):.2f}"
        if len(figure.ratios) > 2:
            low, _, high = quantiles(figure.ratios, method="inclusive")
            spread = f"{low:.2f} to {high:.2f}"
        if figure.cpu:
            value, peer = (
                f"{text} ({cpu:.2f} CPU)" for text, cpu in zip((value, peer), figure.cpu, strict=True)
            )
        verdict = {None: "", True: ": met", False: ": missed"}[figure.met]
        lines.append(f"| {figure.name} | {value} | {peer} | {ratio} | {spread} | {figure.target}{verdict} |")
    return "\n".join(lines)


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
