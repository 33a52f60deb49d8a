"""A cost of `inf`, as the constraint that it stands for."""

from dataclasses import replace

import numpy as np

from ocdsl.methods.trajectory.rewrites.common import Solve
from ocdsl.methods.trajectory.rewrites.logic import negated
from ocdsl.methods.trajectory.rewrites.ranges import Ranges
from ocdsl.model.expr import Expr, node, postorder
from ocdsl.model.functionals import INSTANTS
from ocdsl.model.graph import ONE, apply, opened, rebuild, reduce, where
from ocdsl.model.model import Constraint, Model
from ocdsl.model.rewrites import with_terms
from ocdsl.results.solution import Solution


def applies(model: Model) -> bool:
    return model.objective is not None and bool(_walled(model, model.objective.value))


def solve(model: Model, start: Solution | None, inner: Solve, tol: float) -> Solution:
    return inner(constrained(model), start)


def constrained(model: Model) -> Model:
    assert model.objective is not None
    ranges, constraints = Ranges(model), list(model.constraints)
    finite: dict[Expr, Expr] = {}
    for term in model.objective.terms:
        walls = _Walls(model, ranges)
        finite[term.value], allowed = walls.taken_out(term.value, 1)
        conditions = ((allowed, True), (walls.on_path, False))
        constraints += [Constraint(c, once, None, term.span) for c, once in conditions if c is not ONE]
    return replace(with_terms(model, finite.__getitem__), constraints=tuple(constraints))


def _infinity(model: Model, e: Expr) -> int:
    """Its sign, if it is an infinite constant."""
    values = model.value(e) if e.constant else np.zeros(1)
    return int(np.all(values == np.inf)) - int(np.all(values == -np.inf))


def _walled(model: Model, expr: Expr) -> set[Expr]:
    found: set[Expr] = set()
    for e in postorder(expr, children=lambda e: () if e.constant else e.args):
        wall = e.op == "where" and not e.constant and any(_infinity(model, arg) for arg in e.args[1:])
        if wall or not found.isdisjoint(e.args):
            found.add(e)
    return found


class _Walls:
    def __init__(self, model: Model, ranges: Ranges) -> None:
        self._model, self._ranges = model, ranges
        self.on_path = ONE

    def taken_out(self, e: Expr, sign: int) -> tuple[Expr, Expr]:
        """The value where no wall is hit, and the condition for that. The cost rises with `sign * e`."""
        e = opened(e)
        if not sign or not _walled(self._model, e):
            return e, ONE
        if e.op == "where":
            return self._choice(e, sign)
        if e.op not in ("add", "neg", "mul", "div", "sum", "integral", "total", *INSTANTS):
            return e, ONE
        parts = [self.taken_out(a, sign * k) for a, k in zip(e.args, self._ranges.trends(e), strict=True)]
        value, allowed = rebuild(e, [value for value, _ in parts]), ONE
        for _, condition in parts:
            allowed = apply("and", allowed, condition)
        if e.op in ("integral", "total"):
            time = self._model.time
            chosen = (
                apply("lt", time.symbol, time.end) if time.discrete else ONE
            )  # the end has no running cost
            self.on_path = apply(
                "and", self.on_path, reduce("all", allowed.free, where(chosen, allowed, ONE))
            )
            return value, ONE
        return value, _at_instant(e, allowed) if e.op in INSTANTS else reduce("all", e.bound, allowed)

    def _choice(self, e: Expr, sign: int) -> tuple[Expr, Expr]:
        test = e.args[0]
        (a, a_allowed), (b, b_allowed) = (self.taken_out(arg, sign) for arg in e.args[1:])
        if _infinity(self._model, a) == sign:
            return b, apply("and", negated(test), b_allowed)
        if _infinity(self._model, b) == sign:
            return a, apply("and", test, a_allowed)
        return where(test, a, b), where(test, a_allowed, b_allowed)


def _at_instant(instant: Expr, condition: Expr) -> Expr:
    e = opened(condition)
    if e.constant:
        return e
    if e.op in ("and", "or", "not", "all", "any", "where", "lt", "le", "eq", "ne"):
        return rebuild(e, [_at_instant(instant, arg) for arg in e.args])
    return node(instant.op, (*instant.args[:-1], e))
