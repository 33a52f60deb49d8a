"""A sweep: each figure against a param, and the frontier that a weight traces."""

import math
import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from ocdsl.results.plots.canvas import MOST_LABELS, MOST_PANELS, Group, Panel, Target, legend, side_by_side
from ocdsl.results.sweep import Row, Sweep

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_Lines = Mapping[str, Sequence[Row]]
_LONGEST = 24  # characters on one line of a label


def plot(sweep: Sweep, path: Target) -> "Figure":
    """One panel a figure, against the last param, with a line for each value of the others."""
    *others, last = sweep.rows[0].params
    scalar = all(np.ndim(row.params[last]) == 0 for row in sweep)
    lines: dict[str, list[Row]] = {}
    for row in sweep:
        label = ", ".join(f"{name} = {np.round(row.params[name], 6)}" for name in others)
        lines.setdefault(label, []).append(row)
    solved = [row.solution for row in sweep if row.solution]
    names = dict.fromkeys(["objective", *(name for row in sweep for name in row.figures())])
    hidden = {"error", *(label for s in solved for label in s.terms if len(s.terms) == 1)} - {"objective"}
    shown = [name for name in names if name not in hidden and not name.startswith("error of ")]
    strips = [partial(_figure, lines, last if scalar else None, name) for name in shown[:MOST_PANELS]]
    weights = solved[0].origin.get("weights", {}) if solved else {}
    weighted = [label for label, params in weights.items() if last in params]
    frontier: list[Panel] = []
    if 0 < len(weighted) < len(weights) and all(s.terms.keys() == weights.keys() for s in solved):
        frontier = [partial(_frontier, lines, last, weighted, [k for k in weights if k not in weighted])]
    return side_by_side(Group(strips, last if scalar else f"which {last}"), Group(frontier)).made("", path)


def _figure(lines: _Lines, param: str | None, name: str, axes: "Axes") -> None:
    drawn, across = [], []
    for label, rows in lines.items():
        x = [float(row.params[param]) if param else k + 1 for k, row in enumerate(rows)]
        y, error = ([row.figures().get(key, math.nan) for row in rows] for key in (name, "error"))
        if any(isinstance(value, str) for value in y):  # an enum's labels, which cannot stand beside NaN
            y = [value if isinstance(value, str) else "" for value in y]
        bars = error if name == "objective" else None
        drawn.append(axes.errorbar(x, y, bars, marker="o", markersize=3, label=label))
        across += x
    if min(across) > 0 and max(across) > max(20 * min(across), 4 * np.median(across)):
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter("")
    if name == "objective":
        legend(axes, drawn)
    axes.set_ylabel(
        "\n".join(name[k : k + _LONGEST] for k in range(0, min(len(name), 3 * _LONGEST), _LONGEST))
    )


def _frontier(lines: _Lines, weight: str, weighted: list[str], rest: list[str], axes: "Axes") -> None:
    """What the weight multiplies, against the other terms."""
    for rows in lines.values():
        points = sorted(
            (value, *(sum(row.solution.terms[label] for label in part) for part in (weighted, rest)))
            for row in rows
            if row.solution and (value := float(row.params[weight]))
        )
        values, paid, y = np.reshape(points, (-1, 3)).T
        axes.plot(paid / values, y, marker="o", markersize=4, label="frontier")
        for k in range(0, len(values) if len(lines) == 1 else 0, math.ceil(len(values) / MOST_LABELS) or 1):
            place = (paid[k] / values[k], y[k])
            axes.annotate(f"{values[k]:.3g}", place, (4, 4), textcoords="offset points", fontsize="small")
    across, up = (" + ".join(labels).replace("+ -", "- ") for labels in (weighted, rest))
    bare = re.fullmatch(rf"(-?\(?){re.escape(weight)}\*(.*)", across) if len(weighted) == 1 else None
    across = bare[1] + bare[2] if bare else f"({across}) / {weight}"
    axes.set(xlabel=across[: 2 * _LONGEST], ylabel=up[: 2 * _LONGEST], title=f"frontier, by {weight}")
    axes.margins(0.1)
