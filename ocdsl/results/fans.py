"""A simulation as a picture, and as a few lines for the terminal."""

import itertools
import math
import textwrap
from os import PathLike
from typing import TYPE_CHECKING, Any

import numpy as np

from ocdsl.results.files import elements
from ocdsl.results.plots import panels, written
from ocdsl.results.simulation import Simulation
from ocdsl.results.text import measured

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_PANELS, _MOST_LINES, _MOST_LABELS = 23, 50, 8
_ROWS, _COLUMNS, _WIDTH, _BARS = 9, 4, 100, " ▁▂▃▄▅▆▇█"


def describe(found: Simulation) -> str:
    rows = [
        ("control", found.control),
        ("runs", f"{found.runs:,}, from t = {found.t[0]:g} to {found.t[-1]:g}"),
    ]
    if found.terms:
        rows.append(("cost", measured(found.cost, found.error)))
    for k, (label, value) in enumerate(list(found.terms.items())[:_ROWS] if len(found.terms) > 1 else ()):
        rows.append(("" if k else "terms", f"{label} = {measured(value, found.term_errors[label])}"))
    if found.quantiles and found.runs > 1:
        counts, edges = found.histogram
        bars = "".join(_BARS[math.ceil(8 * count / counts.max())] for count in counts)
        rows.append(("quantiles", ", ".join(f"{level:.0%}: {q:.4g}" for level, q in found.quantiles.items())))
        rows.append(("histogram", f"{edges[0]:.4g} {bars} {edges[-1]:.4g}"))
    if found.violation_fraction:
        rows.append(("violations", f"{100 * found.violation_fraction:.3g}% of the runs break a constraint"))
    rows += [("miss", f"{miss:.3g} from '{target}'") for target, miss in found.misses.items()]
    figures = (
        f"{name}={value:{'d' if isinstance(value, int) else '.3g'}}"
        for name, value in found.diagnostics.items()
    )
    rows += [("details", ", ".join(figures)), ("seed", str(found.seed or ""))]
    rows += [("note", note) for note in found.notes]
    lines = [
        textwrap.fill(text, _WIDTH, initial_indent=f"{label:<11}", subsequent_indent=" " * 11)
        for label, text in rows
        if text
    ]
    return "\n".join([*lines, "", *_table(found)])


def _table(found: Simulation) -> list[str]:
    """A few states and controls, at a few times."""
    rows = np.unique(np.linspace(0, len(found.t) - 1, _ROWS).round().astype(int))
    columns = [["t", *(f"{t:.4g}" for t in found.t[rows])]]
    for wanted, most in ((True, _COLUMNS - 1), (False, _COLUMNS)):
        names = [name for name in found.trajectory if (name in found.states) == wanted]
        means, sds = (
            [e for n in names for e in elements(n, v[n][rows])] for v in (found.trajectory, found.sd)
        )
        for (label, mean), (_, sd) in itertools.islice(zip(means, sds, strict=True), most + 1 - len(columns)):
            cells = (f"{m:.4g}" + (f" ({s:.2g})" if sd.any() else "") for m, s in zip(mean, sd, strict=True))
            columns.append([f"{label} (sd)" if sd.any() else label, *cells])
    widths = [max(9, *map(len, column)) + 2 for column in columns]
    hidden = sum(values[0].size for values in found.trajectory.values()) + 1 - len(columns)
    lines = ["".join(map(str.rjust, row, widths)) for row in zip(*columns, strict=True)]
    return lines + [f"  and {hidden} more; --out writes them all"] * bool(hidden)


def plot(found: Simulation, path: str | PathLike[str] | None) -> "Figure":
    """One panel a state or control, and one for the cost."""
    names, spread = list(found.trajectory)[:_MOST_PANELS], bool(found.quantiles) and found.runs > 1
    figure = panels(len(names) + spread, "time", shown=path is None)
    for axes, name in zip(figure.axes, names, strict=False):
        _fan(axes, found, name)
        axes.set_xlabel("time")
    if spread:
        axes = figure.axes[-1]
        axes.stairs(*found.histogram, fill=True, color="0.65")
        axes.axvline(found.cost, color="k", linewidth=1)
        axes.set(xlabel="a run's cost; the line is the objective", ylabel="runs")
    title = [f"cost {measured(found.cost, found.error)}"] * bool(found.terms)
    title += [f"{100 * found.violation_fraction:.3g}% break a constraint"] * bool(found.violation_fraction)
    title += [f"median, 25–75% and 5–95% of {found.runs:,} runs"] * (found.runs > 1)
    figure.suptitle("; ".join(title), fontsize="medium", wrap=True)
    return written(figure, path)


def _fan(axes: "Axes", found: Simulation, name: str) -> None:
    count, is_state = found.trajectory[name][0].size, name in found.states
    fans, examples = (v[name].reshape(*v[name].shape[:2], count) for v in (found.fan, found.examples))
    labels = [label for label, _ in elements(name, found.trajectory[name])]
    stepped = found.discrete and not is_state
    style = "steps-post" if stepped else "default"
    for k in range(0, count, math.ceil(count / _MOST_LINES) or 1):
        colour: Any = None if count > 1 else "C0" if is_state else "C3"
        (median,) = axes.plot(found.t, fans[:, 2, k], color=colour, label=labels[k], drawstyle=style)
        colour = median.get_color()
        for low, high in ((0, 4), (1, 3)):
            band = (found.t, fans[:, low, k], fans[:, high, k])
            axes.fill_between(*band, color=colour, alpha=0.16, linewidth=0, step="post" if stepped else None)
        if count == 1 and found.runs > 1:  # they do not set the scale
            axes.autoscale_view()
            axes.set_ylim(axes.get_ylim())
            axes.plot(found.t, examples[:, :3, k], color="0.3", alpha=0.5, linewidth=0.5, drawstyle=style)
    axes.set_ylabel(name, parse_math=False)
    axes.margins(x=0.01)
    if 1 < count <= _MOST_LABELS:
        axes.legend(frameon=False, fontsize="small", ncols=min(4, count))
