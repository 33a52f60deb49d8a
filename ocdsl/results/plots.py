"""A solution as a picture."""

import itertools
import math
from os import PathLike
from typing import TYPE_CHECKING

from ocdsl.results.files import destination, elements, write_atomically
from ocdsl.results.solution import Solution

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

SUFFIXES = (".png", ".svg", ".pdf", ".jpg")
_MOST_PANELS, _MOST_LINES, _MOST_LABELS = 24, 50, 8


def plot(solution: Solution, path: str | PathLike[str] | None) -> "Figure":
    """One panel a state or control. With no path, the figure is pyplot's, so that it can be shown."""
    names = list(solution.trajectory)[:_MOST_PANELS]
    columns = math.ceil(len(names) / 4) if len(names) <= 8 else 3
    rows = math.ceil(len(names) / max(1, columns))
    size = (2.5 + 4 * max(1, columns), 0.9 + 1.7 * max(1, rows))
    if path is None:
        from matplotlib import pyplot

        figure = pyplot.figure(figsize=size, layout="constrained")
    else:
        from matplotlib.figure import Figure

        figure = Figure(figsize=size, layout="constrained")
    for k, name in enumerate(names):
        axes = figure.add_subplot(rows, columns, k + 1)
        _draw(axes, solution, name)
        if k + columns >= len(names):
            axes.set_xlabel("time")
    status = "" if solution.status == "solved" else f" ({solution.status})"
    figure.suptitle(f"{solution.method}: objective {solution.objective:.7g} ± {solution.error:.1g}{status}")
    if path is not None:
        target = destination(path, SUFFIXES)
        write_atomically(target, lambda file: figure.savefig(file, format=target.suffix[1:].lower(), dpi=150))
    return figure


def _draw(axes: "Axes", solution: Solution, name: str) -> None:
    t, values, is_state = solution.t, solution.trajectory[name], name in solution.states
    stride = math.ceil(values[0].size / _MOST_LINES)
    spreads = elements(name, solution.sd[name]) if name in solution.sd else itertools.repeat(("", None))
    for (label, line), (_, spread) in itertools.islice(
        zip(elements(name, values), spreads, strict=False), 0, None, stride
    ):
        (drawn,) = axes.plot(
            t,
            line,
            label=label,
            color=None if values[0].size > 1 else "C0" if is_state else "C3",
            drawstyle="steps-post" if solution.discrete and not is_state else "default",
            marker="." if solution.discrete and len(t) <= 60 else "",
        )
        if spread is not None:
            axes.fill_between(
                t, line - spread, line + spread, color=drawn.get_color(), alpha=0.18, linewidth=0
            )
    for switch in solution.diagnostics.get("switch_times", ())[:_MOST_LINES]:
        axes.axvline(switch, color="0.6", linestyle=":", linewidth=1)
    axes.set_ylabel(f"{name} (mean ± sd)" if name in solution.sd and solution.sd[name].any() else name)
    axes.spines[["top", "right"]].set_visible(False)
    axes.margins(x=0.01)
    if 1 < values[0].size <= _MOST_LABELS:
        axes.legend(frameon=False, fontsize="small", ncols=min(4, values[0].size))
