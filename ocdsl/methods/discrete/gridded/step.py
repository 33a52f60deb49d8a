"""The right side of Bellman's equation, before its minimum: a move's mean cost, with the value after it."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

import numpy as np

from ocdsl.methods.discrete.gridded.controls import CHOICE, Controls
from ocdsl.methods.discrete.gridded.grid import Cell, Graded
from ocdsl.methods.discrete.gridded.means import Mean
from ocdsl.methods.discrete.gridded.program import Program, Values, listed, unrolled
from ocdsl.methods.discrete.gridded.quadrature import Quadrature
from ocdsl.methods.discrete.gridded.search import Chosen, Cost
from ocdsl.methods.discrete.gridded.stage import Arrival, Move, Stage, all_of
from ocdsl.model.arrays import entries
from ocdsl.model.expr import Array, Expr, postorder
from ocdsl.model.graph import INF, ONE, ZERO, apply, get, substitute, substitute_all, symbol, where
from ocdsl.model.model import Model

FLOOR = listed("floor")  # one entry: the least that a value beyond the grid is taken to be
_DISCOUNT = symbol("step discount", "param")
_LAZY = ("where", "and", "or")


class Step:
    """With no `graded` there is no table. A point is a column: the time, and then the flat state."""

    def __init__(
        self, stage: Stage, move: Move, arrival: Arrival, graded: Graded | None, threads: int | None
    ) -> None:
        model, self._stage = stage.model, stage

        def after(exprs: Sequence[Expr], x: Sequence[Expr]) -> list[Expr]:
            later = {stage.time: stage.time + move.duration}
            return substitute_all(exprs, dict(zip(stage.x, x, strict=True)) | later)

        watched = [move.cost, *after([arrival.cost, arrival.goes_on], move.raw)]
        rest = ZERO
        if graded is not None:
            tabled = apply("max", Cell(graded, stage.reals, stage.layer).value, get(FLOOR, 1))
            rest, watched = where(arrival.goes_on, _DISCOUNT * tabled, ZERO), [*watched, *move.raw]
        value = _flushed(move.cost) + after([arrival.cost + rest], stage.held(move.successors))[0]
        for allowed in (*after([all_of(arrival.tests)], move.successors), all_of(move.tests)):
            value = where(allowed, value, INF)
        needed = value.symbols.union(*(a.symbols for law in move.laws.values() for a in law.arguments))
        laws = {name: law for name, law in move.laws.items() if name in needed}
        self.quadrature = Quadrature(model, laws, watched, stage.greatest)
        tests = [*move.tests, *after(arrival.tests, move.successors), *_defined(model, watched)]
        self.necessary = [each for test in tests for each in self.quadrature.at_extremes(test)]
        self.controls = Controls(model, move.controls, self.necessary, [*watched, move.stops])
        value = where(move.stops, move.ending, substitute(value, self.quadrature.values))
        exprs = substitute_all([value, where(move.stops, ONE, self.quadrature.weight)], self._decoded)
        self._mean = Mean(exprs[0], exprs[1], self.quadrature.axes, threads)

    def operations(self, order: int) -> int:
        """For one control at one point."""
        return self._mean.operations * math.prod(self.quadrature.counts(order))

    def params(self, order: int, scales: Sequence[float] | Array) -> dict[Expr, float]:
        known = {real.scale: float(scale) for real, scale in zip(self.controls.reals, scales, strict=True)}
        return known | self.quadrature.params(order)

    def given(
        self, params: Mapping[Expr, float], order: int, discount: float = 1
    ) -> Callable[[Values], Cost]:
        """From the tables of the values after the move, to its cost."""
        known, nodes = self._stage.model.at({**params, _DISCOUNT: discount}), self.quadrature.tables(order)
        mean = self._mean.given(known, self.quadrature.counts(order))

        def with_tables(tables: Values) -> Cost:
            def cost(points: Array, choice: Array, places: Array) -> Array:
                shape = max(len(choice), places.shape[1]), points.shape[2]
                return mean({**tables, **nodes, **self._inputs(points, choice, places)}, shape)

            return cost

        return with_tables

    def values(self, params: Mapping[Expr, float], points: Array, chosen: Chosen) -> Array:
        """The flat controls, one row each."""
        found = self._controls.given(self._stage.model.at(params))(self._inputs(points, *chosen[1:]))
        shape = (len(found), len(chosen.choice))
        return np.reshape([np.broadcast_to(row, shape[1]) for row in found], shape)

    @cached_property
    def _decoded(self) -> dict[Expr, Expr]:
        return self.controls.decoded()

    @cached_property
    def _controls(self) -> Program:
        return Program([e for control in self._decoded.values() for e in entries(control)])

    def _inputs(self, points: Array, choice: Array, places: Array) -> dict[Expr, Array]:
        names = [self._stage.time, *self._stage.x, CHOICE, *(real.place for real in self.controls.reals)]
        return dict(zip(names, [*points, choice, *places], strict=True))


def _defined(model: Model, exprs: Sequence[Expr]) -> list[Expr]:
    """What must hold for the roots and logarithms to exist that are taken whatever the branch."""

    def always(e: Expr) -> Sequence[Expr]:
        return () if e.shape or not e.mentions("control") else e.args[: 1 if e.op in _LAZY else None]

    def fussy(e: Expr) -> bool:
        return e.op in ("log", "sqrt") or (
            e.op == "pow" and e.args[1].constant and float(model.value(e.args[1])) % 1 > 0
        )

    nodes = postorder(*unrolled(exprs), children=always)
    return [apply("le", 0, e.args[0]) for e in nodes if e.mentions("control") and fussy(e)]


def _flushed(cost: Expr) -> Expr:
    """On a limit, what is left over may round to just below 0, where a power of it is far from its limit."""
    sums = {}
    for e in postorder(cost, children=lambda e: e.args if e.mentions("control") and not e.shape else ()):
        square = e.op == "pow" and e.args[1].op == "const" and e.args[1].data in (2, 3, 4)
        base = e.args[e.op == "div"] if e.op in ("pow", "sqrt", "log", "div") and not square else ZERO
        if base.op == "add" and base.mentions("control"):
            rounding = 1e-14 * apply("add", *(apply("abs", term) for term in base.args))
            sums[base] = where(apply("lt", apply("abs", base), rounding), ZERO, base)
    return substitute(cost, sums)
