"""Draws each case's difference from the baseline, with the mean and its confidence interval."""

from itertools import groupby
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from nnunet_lungext.analysis.comparison_rows import BETTER, WORSE, Row
from nnunet_lungext.analysis.comparison_tables import SIGNATURES, Comparison
from nnunet_lungext.analysis.metrics import METRICS

# From Okabe and Ito's palette for colour-blind readers.
_COLOURS = {BETTER: "#0072b2", WORSE: "#d55e00"}


def write_plot(comparison: Comparison, path: Path) -> None:
    """Writes a PNG with one panel for each label and metric."""
    tested = [row for row in comparison.rows if row.test]
    panels = [list(rows) for _, rows in groupby(tested, comparison.title)]
    columns = min(2, len(panels))
    lines = -(-len(panels) // columns)
    name_width = 0.08 * max(len(row.method) for row in tested)
    size = (5 * columns + name_width + 1, lines * (1.2 + 0.65 * len(panels[0])) + 0.7)
    figure = Figure(figsize=size, layout="constrained")
    grid = figure.subplots(lines, columns, sharey=True, squeeze=False).ravel()
    for axes, rows in zip(grid, panels, strict=False):
        _draw_panel(axes, rows, comparison.title(rows[0]))
    for axes in grid[len(panels) :]:
        axes.set_visible(False)
    figure.suptitle(
        f"Difference from {comparison.baseline}\nDots: cases. Bars: mean with 95% confidence interval.",
        fontsize=10,
        parse_math=False,
    )
    figure.savefig(path, dpi=150, metadata={"Software": SIGNATURES["comparison.png"]})


def _draw_panel(axes: Axes, rows: list[Row], title: str) -> None:
    axes.axvline(0, color="0.3", linewidth=0.8)
    for place, row in enumerate(rows):
        if row.test is None:
            continue
        colour = _COLOURS.get(row.verdict, "0.25")
        jitter = np.random.default_rng(0).uniform(0.12, 0.32, row.cases)
        axes.scatter(row.test.differences, place + jitter, s=10, color=colour, alpha=0.45, linewidths=0)
        axes.plot(row.test.interval, (place, place), color=colour, linewidth=2.5, solid_capstyle="butt")
        axes.plot(row.difference, place, "D", color=colour, markersize=6)
        verdict = axes.text(0.995, place - 0.18, row.verdict, transform=axes.get_yaxis_transform(), ha="right", size=9)
        verdict.set(color=colour, backgroundcolor="white")
    axes.set_yticks(range(len(rows)), [row.method for row in rows], parse_math=False)
    axes.set_ylim(len(rows) - 0.5, -0.5)
    direction = "higher" if METRICS[rows[0].metric].perfect else "lower"
    axes.set_title(title, loc="left", fontsize=10, parse_math=False)
    axes.set_xlabel(f"Difference; {direction} is better", fontsize=9)
    axes.spines[["top", "right"]].set_visible(False)
