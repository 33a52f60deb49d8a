"""The problem solved at one setting of the grid, the quadrature and the search."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from ocdsl.methods.discrete import DpOptions
from ocdsl.methods.discrete.gridded.grid import Cell, Graded, Grid
from ocdsl.methods.discrete.gridded.program import Program, Values
from ocdsl.methods.discrete.gridded.search import Chosen, Cost, Search
from ocdsl.methods.discrete.gridded.stage import Stage, all_of
from ocdsl.methods.discrete.gridded.stationary import Equation, FixedPoint, fixed_point
from ocdsl.methods.discrete.gridded.step import FLOOR, Step
from ocdsl.methods.grid.refinement import USUAL_TOL
from ocdsl.methods.method import Run
from ocdsl.model.expr import Array, Expr
from ocdsl.model.flat import size
from ocdsl.model.graph import apply
from ocdsl.model.model import REAL_LAWS

_SCAN = (1, 32, 10, 6, 4, 3, 2)  # cells for each real control, by their number
_OVERHEAD = 200  # operations that the search spends on each candidate


@dataclass(frozen=True)
class Setting:
    grid: Grid
    fineness: int  # how often the spacing has been halved; the search keeps in step
    order: int  # of the quadrature
    scales: Array  # of the real controls, where they have no limit
    horizon: float  # about how many steps count
    hopeful: bool = False  # whether a cell needs only one feasible corner to be feasible, rather than all

    def refined(self, times: int) -> Self:
        return replace(self, grid=self.grid.scaled(2.0**times), fineness=self.fineness + times)


@dataclass(frozen=True)
class Solved:
    """Tables have a row for each step, or just one. Values leave out what an `Arrival` charges."""

    setting: Setting
    plan: list[Chosen]
    objective: float
    error: float  # of the search and the iteration
    free: Array  # the flat values of the free starts
    cost: Cost  # of the first step
    first: Chosen | None  # the first step, from a start that is certain
    iterations: int = 0
    converged: bool = True


class Solver:
    def __init__(
        self, stage: Stage, options: DpOptions, run: Run, evaluates: bool = True, most: int | None = None
    ) -> None:
        self.stage, self.options, self.run, self.tol = stage, options, run, options.tol or USUAL_TOL
        self._evaluates, self._most = evaluates, most or (100 if evaluates else 300)
        self.fences: Sequence[Expr] = ()  # that the states stay within, wherever their value is finite
        self._steps: dict[tuple[bool, Graded], Step] = {}
        self.warm: Solved | None = None  # where the next iteration starts

    @cached_property
    def last(self) -> Step:
        """The step that ends the horizon, and so needs no table."""
        stage = self.stage
        return Step(stage, stage.move, stage.arrival(last=True), None, self.options.threads)

    def step(self, grid: Grid, *, opening: bool = False) -> Step:
        stage, key = self.stage, (opening, grid.chart.graded)
        if key not in self._steps:
            move, arrival = stage.opening if opening else stage.move, stage.arrival(fences=self.fences)
            self._steps[key] = Step(stage, move, arrival, key[1], self.options.threads)
        return self._steps[key]

    def first_step(self, grid: Grid) -> Step:
        return self.last if self.stage.steps == 1 else self.step(grid)

    @cached_property
    def start(self) -> Array | None:
        """As a point, if it is certain."""
        stage, opening = self.stage, self.stage.opening
        if opening.controls or opening.laws:
            return None
        return np.array([[stage.first], *([stage.model.value(e)] for e in opening.successors)])

    def search(self, step: Step, setting: Setting, *, lone: bool = False) -> Search:
        """One point, or a few, can afford far more candidates."""
        count = len(step.controls.reals)
        cells = _SCAN[count] * 2 ** (setting.fineness / 2)
        cells *= 8 ** (1 / max(count, 1)) if lone or not self.stage.reals else 1
        accuracy = self._accuracy(setting) / setting.horizon / (1e3 if lone else 1)
        return Search(step.controls, max(2, 2 * round(cells / 2)), max(accuracy, 1e-14))

    def work(self, setting: Setting) -> float:
        """In operations."""
        stage, step = self.stage, self.first_step(setting.grid)
        each = self.search(step, setting).evaluations
        evaluations = stage.steps * each or 6 * each + 150
        return float(
            self.entries(setting)
            / (stage.steps or 1)
            * evaluations
            * (step.operations(setting.order) + _OVERHEAD)
        )

    def entries(self, setting: Setting) -> int:
        return setting.grid.size * self.stage.space.size * (self.stage.steps or 1)

    def points(self, grid: Grid) -> Array:
        states = self.stage.points(grid.points)
        return np.vstack([np.full(states.shape[1], self.stage.first), states])

    def params(self, step: Step, setting: Setting) -> dict[Expr, float]:
        return setting.grid.params | step.params(setting.order, setting.scales)

    def solved(self, setting: Setting) -> Solved:
        self.run.progress(f"solving on {self.entries(setting):,} points and times", 0, None)
        stage, points, found = self.stage, self.points(setting.grid), None
        if stage.steps:
            plan, step, cost = self._backwards(setting, points)
        else:
            step = self.step(setting.grid)
            given = step.given(self.params(step, setting), setting.order, stage.discount)
            found = self._endless(setting, points, step, given)
            plan, cost = [found.chosen], given(self.tables(setting, points, found.chosen.value))
        values, first = plan[0].value, None
        if self.start is not None:  # it then needs no interpolation
            first = self.search(step, setting, lone=True)(cost, self.start)
            values = np.full(len(values), first.value[0])
        if found and stage.average:
            values = np.where(values < np.inf, found.gain, np.inf)
        objective, free = self._opened(setting, points, values)
        error = self._accuracy(setting) * abs(objective) * bool(step.controls.reals)
        solved = Solved(setting, plan, objective, error, free, cost, first)
        if found:
            solved = replace(
                solved, error=error + found.error, iterations=found.iterations, converged=found.converged
            )
            self.warm = solved if found.converged and math.isfinite(objective) else None
        return solved

    def filled(self, grid: Grid, points: Array, values: Array) -> Array:
        """Where no path goes on, a value serves only to interpolate beside it, and so need not be inf."""
        if (finite := values < np.inf).all():
            return values
        active = self._active(dict(zip([self.stage.time, *self.stage.x], points, strict=True)))[0]
        return np.where(active, values, values[grid.nearest(finite)])

    def tables(self, setting: Setting, points: Array, values: Array) -> Values:
        grid = setting.grid
        values = (
            values[grid.nearest(values < np.inf)] if setting.hopeful else self.filled(grid, points, values)
        )
        low, high = values.min(), values.max(where=values < np.inf, initial=-np.inf)
        return grid.tables(values) | {FLOOR: np.array([2 * low - high if high > -np.inf else -np.inf])}

    @cached_property
    def _active(self) -> Callable[[Values], list[Array]]:
        stage = self.stage
        return Program([apply("and", all_of(stage.entry), apply("not", stage.forced))]).given(
            stage.model.value
        )

    def _accuracy(self, setting: Setting) -> float:
        """Of the search, over all the steps."""
        return self.tol / 20 * 2.0 ** -max(setting.fineness, 0)

    def _backwards(self, setting: Setting, points: Array) -> tuple[list[Chosen], Step, Cost]:
        stage, step, points = self.stage, self.last, points.copy()
        cost = step.given(self.params(step, setting), setting.order)({})
        points[0] += stage.steps - 1
        plan = [self.search(step, setting)(cost, points)]
        if stage.steps > 1:
            step = self.step(setting.grid)
            given, search = step.given(self.params(step, setting), setting.order), self.search(step, setting)
            while len(plan) < stage.steps:
                self.run.progress(f"going backwards on {points.shape[1]:,} points", len(plan), stage.steps)
                cost = given(self.tables(setting, points, plan[-1].value))
                points[0] -= 1
                plan.append(search(cost, points))
        return plan[::-1], step, cost

    def _endless(
        self, setting: Setting, points: Array, step: Step, given: Callable[[Values], Cost]
    ) -> FixedPoint:
        stage, search = self.stage, self.search(step, setting)

        def cost(values: Array) -> Cost:
            return given(self.tables(setting, points, values))

        def searched(values: Array) -> Chosen:
            self.run.progress(f"iterating on {points.shape[1]:,} points", 0, None)
            return search(cost(values), points)

        def held(values: Array, chosen: Chosen) -> Array:
            return cost(values)(points[:, None], chosen.choice[None], chosen.places[:, None]).ravel()

        start = points.mean(axis=1, keepdims=True) if self.start is None else self.start
        distances = (((points - start) / np.ptp(points, axis=1, keepdims=True).clip(1e-300)) ** 2).sum(axis=0)
        equation = Equation(searched, held, distances, stage.average, setting.horizon)
        return fixed_point(
            equation, self._carried(points), self.tol / 50, self._most, evaluates=self._evaluates
        )

    def _carried(self, points: Array) -> Array:
        """The last solve's values at these points, all finite."""
        if self.warm is None:
            return np.zeros(points.shape[1])
        stage, grid, known = self.stage, self.warm.setting.grid, self.warm.plan[0].value
        program = Program([Cell(grid.chart.graded, stage.reals, stage.layer).value])
        inputs = grid.tables(known) | dict(zip(stage.x, points[1:], strict=True))
        values = np.broadcast_to(program.given(stage.model.at(grid.params))(inputs)[0], points.shape[1])
        return np.where(np.isfinite(values), values, known[np.isfinite(known)].max())

    def _opened(self, setting: Setting, points: Array, values: Array) -> tuple[float, Array]:
        """The objective, and the best free starts."""
        stage, step = self.stage, self.step(setting.grid, opening=True)
        drawn = size([name for name, law in stage.opening.laws.items() if law.name in REAL_LAWS])
        order = min(setting.order + 3 // max(drawn, 1), 20 // max(drawn, 1))
        scale = abs(setting.grid.box).max(initial=1) / 100
        params = setting.grid.params | step.params(order, [scale] * len(step.controls.reals))
        cost = step.given(params, order)(self.tables(setting, points, values))
        best = self.search(step, setting, lone=True)(cost, points[:, :1])
        return float(best.value[0]), step.values(params, points[:, :1], best)[:, 0]
