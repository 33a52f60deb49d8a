"""The value and the policy over real states: as curves over one, or as maps over two."""

import warnings
from collections.abc import Callable
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np

from ocdsl.model.expr import Array
from ocdsl.results.plots.canvas import Panel, choices, heat, legend, trail, usual_range, whole_numbers
from ocdsl.results.plots.paths import bounds, enum_labels, flat, held_at, is_a, unwrapped
from ocdsl.results.solution import Deferred, Solution
from ocdsl.results.tables import Covered, OutsideGridWarning

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_POINTS, _MOST_CONTROLS, _CURVES = 121, 2, 4


def over_real_states(solution: Solution) -> list[Panel]:
    """For an answer on a grid, or a learned controller. Others know the policy only near their path."""
    value = solution.cost_to_go.function if isinstance(solution.cost_to_go, Deferred) else solution.cost_to_go
    grid = value if isinstance(value, Covered) else None
    if not (grid or "controller" in solution.diagnostics) or not len(solution.t):
        return []
    cut = _Cut(solution, grid)
    if not cut.shown:
        return []
    controls = list(flat(solution, states=False))[:_MOST_CONTROLS] if solution.feedback else []
    panels: list[Panel] = [cut.value] if grid else []
    return panels + [partial(cut.policy, k, label) for k, label in enumerate(controls)]


class _Cut:
    """Through the start, along the first two real states, or along time and the only one."""

    def __init__(self, solution: Solution, grid: Covered | None) -> None:
        self.solution, self.grid = solution, grid
        paths = flat(solution, states=True)
        self.labels, self.paths = list(paths), np.array(list(paths.values()))
        self.owners = [(x, k) for x in solution.states for k in range(solution.trajectory[x][0].size)]
        self.shown = [k for k, (name, _) in enumerate(self.owners) if is_a(solution, name, "real")][:2]
        self.axes = [np.linspace(low, high, _POINTS) for low, high in map(self._window, self.shown)]
        t = solution.t
        if len(self.shown) == 2 or (grid and len(grid.times) == 1) or solution.origin.get("endless"):
            self.times = t[:1]
        elif solution.discrete:
            self.times = np.unique(np.linspace(t[0], max(t[0], t[-1] - 1), _CURVES).round())
        else:
            self.times = np.linspace(t[0], t[-1], _POINTS + 1)[:-1]

    def _window(self, k: int) -> Array:
        """The file's `domain`, or else where the paths go with some room around them."""
        solution, (name, entry) = self.solution, self.owners[k]
        box = bounds(solution, name)[:, entry]
        if is_a(solution, name, "periodic"):
            return box
        if self.grid:
            box = np.array([self.grid.lower[k], self.grid.upper[k]])
        domain = solution.origin.get("sets", {}).get(name, {}).get("domain")
        if domain is not None and np.isfinite(asked := domain.reshape(2, -1)[:, entry]).all():
            return np.asarray(np.clip(asked, *box))
        sd = solution.sd[name].reshape(len(solution.t), -1)[:, entry] if name in solution.sd else 0
        low, high = usual_range(np.append(self.paths[k] - 2 * sd, self.paths[k] + 2 * sd))
        room = 0.4 * (high - low) if high > low else np.ptp(box) if self.grid else 1
        return np.clip([low - room, high + room], *box)

    def _at_each_point(self, function: Callable[[Array, Array], Array]) -> Array:
        """By time and the one state, or by the two states."""
        x = np.tile(self.paths[:, 0], (*map(len, self.axes), 1))
        x[..., self.shown] = np.stack(np.meshgrid(*self.axes, indexing="ij"), axis=-1)
        with warnings.catch_warnings(action="ignore", category=OutsideGridWarning), np.errstate(all="ignore"):
            return function(self.times[:, None], x)

    @cached_property
    def _controls(self) -> Array:
        return self._at_each_point(self.solution.policy)

    def value(self, axes: "Axes") -> None:
        def contoured(axes: "Axes", x: Array, y: Array, values: Array, label: str) -> None:
            heat(axes, x, y, values, label)
            if np.ptp(ends := usual_range(values)):
                levels, known = np.linspace(*ends, 14)[1:-1], np.ma.masked_invalid(values.T)
                axes.contour(x, y, known, levels, colors="white", linewidths=0.4, linestyles="-", alpha=0.6)

        self._draw(axes, self._at_each_point(self.solution.value), "value", contoured)

    def policy(self, k: int, label: str, axes: "Axes") -> None:
        names = enum_labels(self.solution, label)
        self._draw(axes, self._controls[..., k], f"policy: {label}", partial(choices, names=names))
        if names and not axes.collections:
            whole_numbers(axes.yaxis, names)

    def _draw(self, axes: "Axes", values: Array, label: str, paint: Callable[..., None]) -> None:
        solution, names = self.solution, [self.labels[k] for k in self.shown]
        paths = [unwrapped(solution, self.owners[k][0], self.paths[k]) for k in self.shown]
        if len(self.shown) == 2:
            paint(axes, *self.axes, values, label)
            trail(axes, *paths)
        elif len(self.times) > _CURVES:
            paint(axes, self.times, *self.axes, values, label)
            trail(axes, solution.t, *paths)
            names.insert(0, "time")
        else:
            curves = zip(self.times, values, strict=True)
            legend(axes, [axes.plot(*self.axes, row, label=f"t = {t:g}")[0] for t, row in curves])
            axes.axvline(self.paths[self.shown[0], 0], color="0.55", linestyle=":", linewidth=0.9)
            axes.margins(x=0)
            names.append(label)
        time = self.times[0] if len(self.times) == 1 and not solution.origin.get("endless") else None
        held = {x: self.paths[k, 0] for k, x in enumerate(self.labels) if k not in self.shown}
        axes.set(xlabel=names[0], ylabel=names[1], title=held_at(solution, time, held))
