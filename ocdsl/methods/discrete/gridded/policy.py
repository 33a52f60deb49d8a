"""The policy and the value between the points of a grid, in graph form."""

import itertools
import math
from collections.abc import Callable
from functools import cached_property

import numpy as np

from ocdsl.methods.discrete.gridded.controls import CHOICE, Controls
from ocdsl.methods.discrete.gridded.grid import Cell, Flags, clipped
from ocdsl.methods.discrete.gridded.program import Program, listed
from ocdsl.methods.discrete.gridded.solver import Solved, Solver
from ocdsl.methods.discrete.gridded.stage import all_of
from ocdsl.methods.discrete.gridded.step import Step
from ocdsl.methods.sampling.walls import confined
from ocdsl.model.arrays import entries
from ocdsl.model.expr import Array, Expr
from ocdsl.model.graph import (
    INF,
    NAN,
    ONE,
    ZERO,
    apply,
    between,
    combine,
    get,
    substitute,
    substitute_all,
    symbol,
    where,
)
from ocdsl.results.formulas import Formula
from ocdsl.results.tables import GridFormula

_CHOICES, _SMOOTH = listed("choices"), listed("smooth")
_JUMP = 4  # a control jumps where it changes this many times as much as in the cells beside


class Policy:
    """Real controls are linear between points, and held to their limits. Across a jump, or outside the
    grid, they keep the nearest point's place between those limits."""

    def __init__(self, solver: Solver, solved: Solved) -> None:
        self._solver, self._solved, self._stage, self._grid = (
            solver,
            solved,
            solver.stage,
            solved.setting.grid,
        )
        stage, self._points = self._stage, solver.points(self._grid)
        self._inner = solver.first_step(self._grid)
        self._params = solver.params(self._inner, solved.setting)
        elapsed = apply("floor", stage.time - stage.first + 1e-9)
        self._now = clipped(elapsed, 0, stage.steps - 1) if stage.steps > 1 else ZERO

    def __call__(self, time: float, x: Array) -> Array:
        """The flat controls at states that are columns, one row each."""
        inputs = {**self._tables, self._stage.time: time, **dict(zip(self._stage.x, x, strict=True))}
        found = self._program(inputs)
        return np.reshape([np.broadcast_to(row, x.shape[1]) for row in found], (len(found), x.shape[1]))

    @cached_property
    def reals(self) -> Array:
        """The real controls at each time and point, one row each."""
        real = [u.set.real for u in self._stage.model.controls for _ in range(u.symbol.size)]
        rows = [
            self._step(k).values(self._params, self._at(k), chosen)[real]
            for k, chosen in enumerate(self._solved.plan)
        ]
        return np.hstack(rows)

    def feedback(self) -> GridFormula:
        return self._formula([where(self._stage.known, u, NAN) for u in self._controls], self._tables)

    def cost_to_go(self) -> GridFormula:
        stage, grid, plan = self._stage, self._grid, self._solved.plan
        values = [self._solver.filled(grid, self._at(k), chosen.value) for k, chosen in enumerate(plan)]

        def worth(last: bool) -> Expr:
            arrival = stage.arrival(last=last, fences=self._solver.fences)
            rest = where(arrival.goes_on, self._cell(stage.reals).value, ZERO)
            return where(all_of(arrival.tests), arrival.cost + rest, INF)

        value = worth(False)
        if stage.steps:
            value = where(apply("le", stage.first + stage.steps, stage.time), worth(True), value)
        value *= apply("exp", -math.log(stage.discount) * stage.time)
        value = value if stage.steps else substitute(value, {stage.time: ZERO + stage.first})
        return self._formula([where(stage.known, value, NAN)], grid.tables(np.hstack(values)), scalar=True)

    def _step(self, k: int) -> Step:
        return self._solver.last if k + 1 == self._stage.steps else self._inner

    def _at(self, k: int) -> Array:
        return np.vstack([self._points[:1] + k, self._points[1:]])

    def _cell(self, x: list[Expr]) -> Cell:
        stage = self._stage
        return Cell(self._grid.chart.graded, x, self._now * stage.space.size + stage.layer)

    @cached_property
    def _program(self) -> Callable[[dict[Expr, Array | float]], list[Array]]:
        return Program(self._controls).given(self._stage.model.at(self._params))

    @cached_property
    def _controls(self) -> list[Expr]:
        stage, usual = self._stage, self._decided(self._inner)
        if stage.steps < 2:
            return usual
        last = apply("le", stage.steps - 1, self._now)
        return [where(last, a, b) for a, b in zip(self._decided(self._solver.last), usual, strict=True)]

    def _decided(self, step: Step) -> list[Expr]:
        cell, controls = self._cell(self._stage.reals), step.controls
        shares = []
        for k, x in enumerate(self._stage.reals):  # in the state itself, so that a linear limit is kept to
            low, high = (get(listed(f"axis {k}"), cell.below[k] + side) for side in (1, 2))
            shares.append((x - low) / (high - low))
        nearest = self._nearest(step, cell, shares)
        blends = combine("and", [get(_SMOOTH, cell.first), *(between(s, 0, 1) for s in cell.fractions)])
        values = [
            where(
                blends,
                real.held(cell.blend(listed(f"controls {k}"), shares)),
                real.at(get(listed(f"places {k}"), nearest)),
            )
            for k, real in enumerate(controls.reals)
        ]
        flat = [e for control in controls.decoded(values).values() for e in entries(control)]
        return substitute_all(flat, {CHOICE: get(_CHOICES, nearest)})

    def _nearest(self, step: Step, cell: Cell, shares: list[Expr]) -> Expr:
        """The nearest corner whose finite controls are allowed here, if any are."""
        allowed = _choice_allowed(step.controls, step.necessary)
        if allowed is ONE:
            return cell.corner([apply("lt", 0.5, s) for s in shares])
        best, least = cell.first, INF
        for sides in itertools.product((0, 1), repeat=len(shares)):
            corner = cell.corner(sides)
            distance = apply(
                "add", ZERO, *((clipped(s, 0, 1) - side) ** 2 for s, side in zip(shares, sides, strict=True))
            )
            distance += where(substitute(allowed, {CHOICE: get(_CHOICES, corner)}), 0, 100)
            best, least = where(apply("lt", distance, least), corner, best), apply("min", distance, least)
        return best

    @cached_property
    def _tables(self) -> dict[Expr, Array]:
        grid = self._grid
        values, choices, places = (np.hstack(parts) for parts in zip(*self._solved.plan, strict=True))
        source = grid.nearest(values < np.inf)
        shape, reals = (-1, *grid.counts), self.reals[:, source]
        modes = np.vstack([choices, places.clip(None, 0)])[:, source]
        rough = np.zeros(values.shape, bool).reshape(shape)
        for axis in range(1, len(shape)):
            edges = rough.swapaxes(0, axis)[:-1]
            for mode in modes:
                edges |= np.diff(mode.reshape(shape).swapaxes(0, axis), axis=0) != 0
            for control in reals:
                edges |= _jumps(control.reshape(shape).swapaxes(0, axis))
        for axis in range(1, len(shape)):  # a cell has edges at its far corners too
            along = rough.swapaxes(0, axis)
            along[:-1] |= along[1:].copy()
        tables = {_CHOICES: choices[source], _SMOOTH: 1.0 - rough.ravel()}
        rows = {"axis": grid.axes, "controls": list(reals), "places": list(places[:, source])}
        return tables | {
            listed(f"{name} {k}"): row for name, each in rows.items() for k, row in enumerate(each)
        }

    def _formula(self, exprs: list[Expr], tables: dict[Expr, Array], *, scalar: bool = False) -> GridFormula:
        stage, model, grid = self._stage, self._stage.model, self._grid
        sized = {name: symbol(name.name, "param", table.shape) for name, table in tables.items()}
        x = [
            e
            for s in model.states
            for e in entries(confined(s, s.symbol, fold=False) if s.set.real else s.symbol)
        ]
        outputs = substitute_all(exprs, sized | dict(zip(stage.x, x, strict=True)))
        known = {
            **model.param_values,
            **self._params,
            **{sized[name]: table for name, table in tables.items()},
        }
        params = {name: np.asarray(value) for name, value in known.items()}
        box = np.outer([-np.inf, np.inf], np.ones(len(stage.x)))
        box[:, stage.real] = grid.box
        periodic = np.array([s.boundary == "periodic" for s in stage.owners], float)
        times = stage.first + np.arange(stage.steps + 1.0)
        return GridFormula(
            times, box[0], box[1], periodic, Formula.of(outputs, stage.time, model.x, params, scalar=scalar)
        )


def _choice_allowed(controls: Controls, necessary: list[Expr]) -> Expr:
    chosen = controls.space.decode(CHOICE)
    own = [
        test
        for test in necessary
        if test.mentions("state")
        and (held := {s for s in test.symbols if s.data.kind == "control"})
        and held <= chosen.keys()
    ]
    return substitute(all_of(own), chosen)


def _jumps(control: Array) -> Flags:
    """Between each two neighbours along the first axis."""
    change = np.diff(control, axis=0)
    beside = np.pad(change, [(1, 1)] + [(0, 0)] * (change.ndim - 1))
    usual = np.maximum(beside[:-2] * np.sign(change), beside[2:] * np.sign(change)).clip(0)
    return np.asarray(abs(change) > _JUMP * usual + 1e-3 * np.ptp(control, axis=0) + 1e-6 * abs(control[1:]))
