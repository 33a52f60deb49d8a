"""Solutions and sweeps as pictures."""

import itertools
import math
from collections.abc import Mapping, Sequence
from os import PathLike
from typing import TYPE_CHECKING

import numpy as np

from ocdsl.model.expr import Array
from ocdsl.results.files import destination, elements, write_atomically
from ocdsl.results.scenes import scene_of
from ocdsl.results.solution import Solution
from ocdsl.results.sweep import Row, Sweep

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

SUFFIXES = (".png", ".svg", ".pdf", ".jpg")
_MOST_PANELS, _MOST_LINES, _MOST_LABELS = 24, 50, 8


def plot(solution: Solution, path: str | PathLike[str] | None) -> "Figure":
    """A scene of the joints or agents if there is one; else a panel a state or control, and any learning."""
    if scene := scene_of(solution):
        figure = blank(scene.size, shown=path is None)
        scene.draw(figure)
        return written(_titled(figure, solution), path)
    names, curves = list(solution.trajectory)[:_MOST_PANELS], solution.diagnostics.get("learning")
    over_runs = bool(curves) and "checkpoint" in solution.diagnostics["learning"]
    figure = panels(len(names) + (3 if over_runs else 2 if curves else 0), "time", shown=path is None)
    for axes, name in zip(figure.axes, names, strict=False):
        _draw(axes, solution, name)
    if curves:
        figure.axes[len(names) - 1].set_xlabel("time")
    if curves and over_runs:
        _draw_runs(figure.axes[-3:], solution, curves)
    elif curves:
        _draw_learning(figure.axes[-2], curves, {"cost": "mean cost", "objective": "estimated optimum"})
        _draw_learning(figure.axes[-1], curves, {"ess_fraction": "effective fraction", "tempering": "β"})
        figure.axes[-1].set_ylim(0, 1.05)
    return written(_titled(figure, solution), path)


def _titled(figure: "Figure", solution: Solution) -> "Figure":
    status = "" if solution.status == "solved" else f" ({solution.status})"
    figure.suptitle(f"{solution.method}: objective {solution.objective:.7g} ± {solution.error:.1g}{status}")
    return figure


def plot_sweep(sweep: Sweep, path: str | PathLike[str] | None) -> "Figure":
    """One panel a figure, against the last param, with a line for each value of the others."""
    *others, last = sweep.rows[0].params
    scalar = all(np.ndim(row.params[last]) == 0 for row in sweep)
    lines: dict[str, list[Row]] = {}
    for row in sweep:
        label = ", ".join(f"{name} = {np.round(row.params[name], 6)}" for name in others)
        lines.setdefault(label, []).append(row)
    names = list(dict.fromkeys(["objective", *(n for row in sweep for n in row.figures() if n != "error")]))
    figure = panels(min(len(names), _MOST_PANELS), last if scalar else f"which {last}", shown=path is None)
    for axes, name in zip(figure.axes, names, strict=False):
        for label, rows in lines.items():
            x = [float(row.params[last]) if scalar else k + 1 for k, row in enumerate(rows)]
            y, error = ([row.figures().get(key, math.nan) for row in rows] for key in (name, "error"))
            if any(isinstance(value, str) for value in y):  # an enum's labels, which cannot stand beside NaN
                y = [value if isinstance(value, str) else "" for value in y]
            axes.errorbar(x, y, error if name == "objective" else None, marker="o", markersize=3, label=label)
        axes.set_ylabel(name, parse_math=False)
    if 1 < len(lines) <= _MOST_LABELS:
        figure.axes[0].legend(frameon=False, fontsize="small")
    return written(figure, path)


def blank(size: tuple[float, float], *, shown: bool) -> "Figure":
    """A figure that is to be shown must be pyplot's."""
    if shown:
        from matplotlib import pyplot

        return pyplot.figure(figsize=size, layout="constrained")
    from matplotlib.figure import Figure

    return Figure(figsize=size, layout="constrained")


def panels(count: int, label: str, *, shown: bool) -> "Figure":
    columns = math.ceil(count / 4) if count <= 8 else 3
    rows = math.ceil(count / max(1, columns))
    figure = blank((2.5 + 4 * max(1, columns), 0.9 + 1.7 * max(1, rows)), shown=shown)
    for k in range(count):
        axes = figure.add_subplot(rows, columns, k + 1)
        axes.spines[["top", "right"]].set_visible(False)
        if k + columns >= count:
            axes.set_xlabel(label)
    return figure


def written(figure: "Figure", path: str | PathLike[str] | None) -> "Figure":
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
    axes.margins(x=0.01)
    if 1 < values[0].size <= _MOST_LABELS:
        axes.legend(frameon=False, fontsize="small", ncols=min(4, values[0].size))


def _draw_runs(three: Sequence["Axes"], solution: Solution, curves: Mapping[str, Array]) -> None:
    """Means over the runs, in a band that holds 80% of them. A run with no finite figure is left out."""
    unit = "episode" if "episode" in curves else "step"
    drawn = [
        (unit, "length", "steps an episode"),
        (unit, "cost", "reward an episode" if solution.maximize else "cost an episode"),
        ("checkpoint", "objective", "policy's exact value"),
    ]
    for axes, (along, name, label) in zip(three, drawn, strict=True):
        values = np.where(np.isfinite(curves[name]), curves[name], np.nan)
        if (some := ~np.isnan(values).all(axis=0)).any():
            x, values = curves[along][some], values[:, some]
            axes.plot(x, np.nanmean(values, axis=0), linewidth=1, marker="." if len(x) <= 20 else "")
            axes.fill_between(x, *np.nanquantile(values, (0.1, 0.9), axis=0), alpha=0.18, linewidth=0)
        axes.set(xlabel=unit, ylabel=label)
    three[-1].axhline(solution.diagnostics["optimum"], color="0.4", linestyle=":", label="optimum")
    three[-1].legend(frameon=False, fontsize="small")


def _draw_learning(axes: "Axes", curves: Mapping[str, Array], labels: Mapping[str, str]) -> None:
    for name, label in labels.items():
        axes.plot(curves[name], label=label, linewidth=1)
    values = np.concatenate([curves[name] for name in labels])
    if len(values := values[np.isfinite(values)]):
        # One batch with a runaway path must not flatten the rest.
        low, high = np.quantile(values, (0.02, 0.98))
        usual = values[abs(values - (low + high) / 2) <= 5 * (high - low)]
        margin = 0.05 * np.ptp(usual) or 1
        axes.set_ylim(usual.min() - margin, usual.max() + margin)
    axes.set_xlabel("iteration")
    axes.legend(frameon=False, fontsize="small")
