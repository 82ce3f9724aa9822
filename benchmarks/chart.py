"""The chart in the docs: each conversion of the Llama beside its peers."""

from collections.abc import Sequence
from pathlib import Path

from benchmarks.figures import Figure

COLOURS = {"neuronpar": "#1565c0", "cp -r": "#9e9e9e", "torch": "#ef6c00"}


def draw(figures: Sequence[Figure], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure as Canvas

    seconds: dict[str, dict[str, float]] = {}
    for figure in figures:
        if figure.name.startswith("Llama") and "," not in figure.name and figure.peer_value:
            bars = seconds.setdefault(figure.name.removeprefix("Llama "), {"neuronpar": figure.value})
            bars["torch" if "torch" in figure.peer else "cp -r"] = figure.peer_value

    canvas = Canvas(figsize=(8, 3.8), layout="constrained")
    axes = canvas.subplots()
    for i, (who, colour) in enumerate(COLOURS.items()):
        rows = [(row + 0.27 * (i - 1), bars[who]) for row, bars in enumerate(seconds.values()) if who in bars]
        if rows:
            drawn = axes.barh(*zip(*rows, strict=True), height=0.26, color=colour, label=who)
            axes.bar_label(drawn, fmt="%.2f", padding=3, fontsize=8)
    axes.set_yticks(range(len(seconds)), list(seconds))
    axes.invert_yaxis()
    axes.set_xlabel("seconds for a 2.47 GB model, whole process, warm cache, no flush")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "neuronpar"}):
        canvas.savefig(path, metadata={"Date": None, "Creator": None})
