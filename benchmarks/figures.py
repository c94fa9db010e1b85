"""How the benchmarks print and draw their results."""

import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path


def spread(values: Sequence[float]) -> str:
    return f"{statistics.median(values):.3g} ({min(values):.3g} to {max(values):.3g})"


def ratio(above: Sequence[float], below: Sequence[float]) -> str:
    return f"{statistics.median(above) / statistics.median(below):.2f}×"


def draw(path: Path, measure: str, panels: Mapping[str, Mapping[str, list[list[tuple[float, float]]]]]) -> None:
    """A panel for each x axis, and in it a colour for each name with a line for each of its runs."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(min(4.5 * len(panels), 11), 3.2), layout="constrained")
    row = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, (unit, curves) in zip(row, panels.items(), strict=True):
        for colour, (name, runs) in enumerate(curves.items()):
            for index, points in enumerate(runs):
                axes.plot(*zip(*points, strict=True), ".-", color=f"C{colour}", label=None if index else name)
        axes.set(xlabel=unit, xlim=(0, None))
        axes.locator_params("x", integer=True, nbins=6)
        axes.grid(alpha=0.3)
    row[0].set_ylabel(measure)
    row[0].legend()
    figure.savefig(path, dpi=110)
