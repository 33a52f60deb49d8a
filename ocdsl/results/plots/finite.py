"""The table of a finite problem: its value, its policy as colours and arrows, and the laws of KL control."""

from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from ocdsl.model.expr import Array
from ocdsl.results.files import elements
from ocdsl.results.plots.canvas import MOST_LABELS, Panel, choices, heat, legend, trail, whole_numbers
from ocdsl.results.plots.paths import enum_labels, flat, held_at
from ocdsl.results.solution import Solution

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_CONTROLS, _MOST_OUTCOMES, _MOST_MARKED = 2, 64, 40


def over_finite_states(solution: Solution) -> list[Panel]:
    panels: list[Panel] = []
    law = next((name for name in solution.control if name not in solution.trajectory), None)
    cut = _Cut(solution) if solution.table and solution.states else None
    if cut and cut.along and len(cut.rows) > 1:
        controls = list(flat(solution, states=False))[:_MOST_CONTROLS]
        panels += [partial(cut.draw, name) for name in ("(value)", *controls)]
    elif cut and not cut.first.all() and flat(solution, states=False):
        panels.append(cut.reached)
    if law and "outcomes" in solution.diagnostics and np.size(solution.control[law]) <= _MOST_OUTCOMES:
        by_state = cut and law in solution.table and len(cut.states) == 1
        panels.append(partial(cut.laws, law) if cut and by_state else partial(_first_law, solution, law))
    return panels


def _numbers(solution: Solution, name: str) -> Array:
    """A column, with an enum's labels as 1, 2, …"""
    column = solution.table[name]
    if column.dtype.kind != "U":
        return column
    number = {label: k for k, label in enumerate(solution.labels[name], 1)}
    return np.reshape([number.get(str(label), np.nan) for label in column.flat], column.shape)


class _Cut:
    """Through the start, along the two states with the most values, or along time and the only state."""

    def __init__(self, solution: Solution) -> None:
        self._labels = partial(enum_labels, solution)
        self.solution, self.states = solution, flat(solution, states=True)
        named = [name for name in solution.table if name in solution.trajectory or name == "(value)"]
        self.columns = dict(part for name in named for part in elements(name, _numbers(solution, name)))
        self.paths = dict(self.states)
        self.first = np.ones(len(self.columns["(value)"]), bool)
        if (time := next(iter(solution.table))) not in solution.trajectory:
            self.columns["(time)"], self.paths["(time)"] = solution.table[time], solution.t
            self.first = solution.table[time] == solution.t[0]
        counts = {x: len(np.unique(self.columns[x][self.first])) for x in self.states}
        widest = sorted((x for x in counts if counts[x] > 1), key=lambda x: -counts[x])[:2]
        self.along = [x for x in counts if x in widest]
        self.held = {x: self._nearest_start(x) for x in self.states if x not in widest}
        kept = np.ones_like(self.first)
        for x, value in self.held.items():
            kept &= self.columns[x] == value
        if len(widest) == 1 and not self.first.all():
            self.along.insert(0, "(time)")
        self.rows = np.flatnonzero(kept if "(time)" in self.along else kept & self.first)
        # Two states that index a matrix are drawn as it is written: the first runs down.
        shape = tuple(counts.get(x) for x in self.along)
        tables = solution.origin.get("params", {}).values()
        self.as_matrix = len(shape) == 2 and any(np.shape(table) == shape for table in tables)

    def _nearest_start(self, state: str) -> float:
        values = np.unique(self.columns[state][self.first])
        return float(values[abs(values - self.states[state][0]).argmin()])

    def _name(self, axis: Any, name: str) -> None:
        axis.set_label_text(name.strip("()"))
        if not (self.columns[name] % 1).any():
            whole_numbers(axis, self._labels(name))

    def draw(self, name: str, axes: "Axes") -> None:
        values = np.where(np.isfinite(self.columns["(value)"]), self.columns[name], np.nan)
        if "entered" in self.solution.sketch:  # the walls of a maze are left blank
            at_start = np.all([self.columns[x] == path[0] for x, path in self.states.items()], axis=0)
            values[~(self.solution.sketch["entered"] | at_start)] = np.nan
        (self._map if len(self.along) == 2 else self._curve)(axes, name, values[self.rows])
        at_first = "(time)" in self.columns and "(time)" not in self.along
        axes.set_title(held_at(self.solution, self.solution.t[0] if at_first else None, self.held))

    def _curve(self, axes: "Axes", name: str, values: Array) -> None:
        x, is_value = self.columns[self.along[0]][self.rows], name == "(value)"
        style: dict[str, Any] = {"marker": "o" if len(x) <= _MOST_MARKED else "", "markersize": 3.5}
        style |= {"color": "C0", "label": "value"} if is_value else {"color": "C3", "drawstyle": "steps-mid"}
        axes.plot(x, values, **style)
        if is_value and "(estimate)" in self.solution.table:
            axes.plot(x, self.solution.table["(estimate)"][self.rows], "x", color="C1", label="its estimate")
            axes.legend()
        if not is_value and not (values[np.isfinite(values)] % 1).any():
            whole_numbers(axes.yaxis, self._labels(name))
        axes.set_ylabel("value" if is_value else f"policy: {name}")
        self._name(axes.xaxis, self.along[0])

    def _map(self, axes: "Axes", name: str, values: Array) -> None:
        order = slice(None, None, -1 if self.as_matrix else 1)
        along = self.along[order]
        (x, i), (y, j) = (np.unique(self.columns[n][self.rows], return_inverse=True) for n in along)
        cells = np.full((len(x), len(y)), np.nan)
        cells[i, j] = values
        axes.set_facecolor("0.85")
        if name == "(value)":
            heat(axes, x, y, cells, "value")
        else:
            choices(axes, x, y, cells, f"policy: {name}", self._labels(name))
        if name == "(value)" and "steps" in self.solution.sketch and "(time)" not in along:
            steps = self.solution.sketch["steps"][self.rows][:, order]
            _arrows(axes, x[i], y[j], np.where(np.isfinite(values)[:, None], steps, 0))
        elif not (self.solution.sd and any(map(self._labels, along))):
            trail(axes, *(self.paths[n] for n in along))
        for axis, label in zip((axes.xaxis, axes.yaxis), along, strict=True):
            self._name(axis, label)
        if self.as_matrix:
            axes.invert_yaxis()

    def reached(self, axes: "Axes") -> None:
        """For states that fill no grid, such as beliefs: each one's value, in the colour of its control."""
        control = next(iter(flat(self.solution, states=False)))
        t, values, chosen = (self.columns[name] for name in ("(time)", "(value)", control))
        taken, names, dots = np.unique(chosen[np.isfinite(chosen)])[:MOST_LABELS], self._labels(control), []
        for k, number in enumerate(taken):
            rows, shift = chosen == number, 0.12 * (k - (len(taken) - 1) / 2)  # so that none hides another
            label = f"{control} = {names[int(number) - 1] if names else format(number, 'g')}"
            style: dict[str, Any] = {"markersize": 5 if len(t) < 500 else 1.5, "rasterized": len(t) > 1000}
            dots += axes.plot(t[rows] + shift, values[rows], "o", label=label, **style)
        legend(axes, dots)
        axes.set_ylabel("value of each state")
        self._name(axes.xaxis, "(time)")

    def laws(self, name: str, axes: "Axes") -> None:
        (state,) = self.states
        chances = self.solution.table[name][self.first]
        heat(
            axes,
            self.columns[state][self.first],
            np.arange(1, chances.shape[1] + 1, dtype=float),
            chances,
            name,
        )
        self._name(axes.xaxis, state)
        _name_outcomes(axes.yaxis, self.solution)
        axes.set_title(f"t = {self.solution.t[0]:g}" if "(time)" in self.columns else "")


def _arrows(axes: "Axes", x: Array, y: Array, steps: Array) -> None:
    """Each lies within its cell. A step of one cell or more has the full length."""
    spacing = np.array([np.diff(np.unique(values)).min() for values in (x, y)])
    lengths = np.hypot(*(steps / spacing).T)
    moving = lengths > 0.02
    arrows = (0.7 * steps / np.maximum(lengths, 1)[:, None])[moving]
    cell = 1 / max(len(np.unique(x)), len(np.unique(y)), 8)
    style: dict[str, Any] = {"width": 0.1 * cell, "headwidth": 3.5, "headlength": 3.5, "headaxislength": 3.2}
    style |= {"color": "white", "edgecolor": "0.1", "linewidth": 3 * cell, "label": "mean step"}
    if moving.any():
        placed: dict[str, Any] = {"angles": "xy", "scale_units": "xy", "scale": 1, "pivot": "mid"}
        axes.quiver(x[moving], y[moving], *arrows.T, rasterized=len(x) > 1000, **placed, **style)


def _first_law(solution: Solution, name: str, axes: "Axes") -> None:
    chances = np.ravel(solution.control[name])
    axes.bar(np.arange(len(chances)) + 1, chances)
    axes.set_ylabel(f"{name} at the start")
    _name_outcomes(axes.xaxis, solution)
    axes.tick_params("x", labelrotation=60 * (len(chances) > 5))


def _name_outcomes(axis: Any, solution: Solution) -> None:
    outcomes = solution.diagnostics["outcomes"]
    rows = np.hstack([np.reshape(values, (len(values), -1)) for values in outcomes.values()])
    whole_numbers(axis, [",".join(f"{value:g}" for value in row) for row in rows])
    axis.set_label_text(", ".join(outcomes))
