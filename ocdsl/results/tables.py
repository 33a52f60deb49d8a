"""A value and a policy that are known on a grid, at a few times."""

import itertools
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from ocdsl.model.arrays import entries
from ocdsl.model.errors import ProblemError
from ocdsl.model.expr import Array, Expr
from ocdsl.model.graph import ONE, apply, combine, get, stack, where
from ocdsl.results.formulas import Formula, as_params, panel
from ocdsl.results.solution import StateFunction

_Weighted = tuple[np.typing.NDArray[np.intp], Array]


class OutsideGridWarning(UserWarning):
    """A state lies outside the grid, so the figure comes from the nearest edge."""


@dataclass(frozen=True, eq=False)
class Covered:
    """The times and the states that a grid covers. With one time, it holds at all."""

    times: Array
    lower: Array
    upper: Array
    periodic: Array  # 1 for an axis that wraps, and so leaves out its upper end

    def outside(self, x: Array) -> np.typing.NDArray[np.bool_]:
        slack = 1e-9 * (self.upper - self.lower)
        inside = (self.lower - slack <= x) & (x <= self.upper + slack)
        return np.asarray(~(inside | (self.periodic != 0)).all(axis=1))

    def flag(self, t: Array, x: Array, stacklevel: int) -> None:
        slack = 1e-12 * abs(self.times).max()
        if len(self.times) > 1 and (late := (t < self.times[0] - slack) | (t > self.times[-1] + slack)).any():
            covered = f"{self.times[0]:g} to {self.times[-1]:g}"
            raise ProblemError(f"t = {t[late][0]:g} is outside the times covered, {covered}")
        if (outside := self.outside(x)).any():
            message = f"{x[outside][0].tolist()} is outside the grid; give the problem a wider `domain`"
            warnings.warn(message, OutsideGridWarning, stacklevel=stacklevel)


@dataclass(frozen=True, eq=False)
class GridFormula(Covered, StateFunction):
    """A formula that interpolates its own tables."""

    kind: ClassVar[str] = "grid_formula"
    function: Formula

    def __call__(self, t: Array, x: Array) -> Array:
        self.flag(t, x, 6)
        return self.function(t, x)

    def formula(self, time: Expr, states: Sequence[Expr]) -> tuple[list[Expr], dict[Expr, Array]]:
        return self.function.formula(time, states)


@dataclass(frozen=True, eq=False)
class GridTable(Covered):
    """Cubic in the states where that stays finite, and linear in time."""

    entries: Array  # at (time, *point), with one more axis for a policy

    def flagged(self, t: Array, x: Array, width: int) -> Array:
        self.flag(t, x, 6)
        return self.interpolated(t, x, width)

    def interpolated(self, t: Array, x: Array, width: int) -> Array:
        """From `width` points along each axis: 4 is cubic, 2 linear."""
        place = np.interp(t, self.times, np.arange(len(self.times)))
        before = np.minimum(place.astype(np.intp), max(0, len(self.times) - 2))
        in_time = [(before, 1 - (place - before)), (before + 1, place - before)][: len(self.times)]
        result = self._sum([in_time, *(self._stencil(k, x[:, k], width) for k in range(x.shape[1]))])
        if width > 2 and (walled := ~np.isfinite(result.reshape(len(x), -1)).all(axis=1)).any():
            result[walled] = self.interpolated(t[walled], x[walled], 2)
        return result

    def _sum(self, stencils: list[list[_Weighted]]) -> Array:
        total: Array = np.zeros(1)
        for corner in itertools.product(*stencils):
            weight = np.prod([w for _, w in corner], axis=0)
            values = self.entries[tuple(i for i, _ in corner)]
            with np.errstate(invalid="ignore"):
                total = total + np.where(abs(weight) > 1e-12, values.T * weight, 0).T
        return total

    def _stencil(self, axis: int, x: Array, width: int) -> list[_Weighted]:
        count, wraps = self.entries.shape[1 + axis], bool(self.periodic[axis])
        s = (np.nan_to_num(x) - self.lower[axis]) / (self.upper - self.lower)[axis] * (count - (not wraps))
        s = s % count if wraps else np.clip(s, 0, count - 1)
        first = np.floor(s).astype(np.intp) - (width // 2 - 1)
        first = first if wraps else np.clip(first, 0, count - width)
        return [
            (
                (first + k) % count,
                np.prod([(s - first - j) / (k - j) for j in range(width) if j != k], axis=0),
            )
            for k in range(width)
        ]


@dataclass(frozen=True, eq=False)
class GridValue(GridTable, StateFunction):
    kind: ClassVar[str] = "grid_value"

    def __call__(self, t: Array, x: Array) -> Array:
        return self.flagged(t, x, 4)


@dataclass(frozen=True, eq=False)
class GridPolicy(GridTable, StateFunction):
    """Linear between points, which keeps it within the bounds; or the nearest, for separate values."""

    kind: ClassVar[str] = "grid_policy"
    blends: Array  # 1 or 0

    def __call__(self, t: Array, x: Array) -> Array:
        self.flagged(t, x, 2)
        return self.unflagged(t, x)

    def unflagged(self, t: Array, x: Array) -> Array:
        if self.blends:
            return self.interpolated(t, x, 2)
        counts = np.array(self.entries.shape[1:-1])
        spacing = (self.upper - self.lower) / (counts - (self.periodic == 0))
        nearest = self.times[abs(t[:, None] - self.times).argmin(axis=1)]
        return self.interpolated(nearest, self.lower + np.round((x - self.lower) / spacing) * spacing, 2)

    def formula(self, time: Expr, states: Sequence[Expr]) -> tuple[list[Expr], dict[Expr, Array]]:
        named, params = as_params(
            "policy", times=self.times, lower=self.lower, upper=self.upper, entries=self.entries
        )
        now = panel(time, named["times"])
        left, right = (get(named["times"], now + side) for side in (0, 1))
        later = apply("min", apply("max", (time - left) / (right - left), 0), 1)
        axes = [self._ends(now, now + 1, later) if len(self.times) > 1 else [(ONE, ONE)]]
        for k, x in enumerate((entry for state in states for entry in entries(state)), 1):
            count, wraps = self.entries.shape[k], bool(self.periodic[k - 1])
            low, high = get(named["lower"], k), get(named["upper"], k)
            s = (x - low) * ((count - (not wraps)) / (high - low))
            s = apply("mod", s, count) if wraps else apply("min", apply("max", s, 0), count - 1)
            below = apply("floor", s)  # a position past the last point is clamped, and has no weight
            axes.append(
                self._ends(below + 1, apply("mod", below + 1, count) + 1 if wraps else below + 2, s - below)
            )

        def control(j: int) -> Expr:
            corners = (zip(*corner, strict=True) for corner in itertools.product(*axes))
            return apply("add", *(combine("mul", w) * get(named["entries"], *at, j + 1) for at, w in corners))

        return [stack(map(control, range(self.entries.shape[-1])), self.entries.shape[-1:])], params

    def _ends(self, below: Expr, above: Expr, fraction: Expr) -> list[tuple[Expr, Expr]]:
        """The positions along one axis that count, and their weights."""
        if self.blends:
            return [(below, 1 - fraction), (above, fraction)]
        return [(where(apply("le", fraction, 0.5), below, above), ONE)]
