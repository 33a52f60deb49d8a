"""A `require` on the start, the end or a time between, as a cost at that time.

An inequality costs inf when it is broken. An equality has probability zero, so it counts by its density:
a Gaussian whose variance shrinks with the step, so that its bias is refined away with the step's own.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass

from ocdsl.derive.structure import Unfit
from ocdsl.methods.sampling.process import DT
from ocdsl.methods.sampling.walls import negated
from ocdsl.model.calculus import along
from ocdsl.model.conditions import relations
from ocdsl.model.expr import Expr, postorder
from ocdsl.model.functionals import split
from ocdsl.model.graph import INF, ZERO, apply, gathered, get, opened, reduce, symbol, where
from ocdsl.model.model import Constraint, Model
from ocdsl_grammar.diagnostics import Span


@dataclass(frozen=True)
class Target:
    """An equality. A trial run finds how far the noise spreads its residual, which is the param `spread`."""

    residual: Expr
    time: Expr
    spread: Expr
    span: Span


def clauses(constraint: Constraint) -> list[Expr]:
    found = relations(constraint.condition)
    return [reduce("all", r.over, apply("or", negated(r.guard), r.test)) for r in found]


def at_one_time(constraint: Constraint) -> bool:
    """Whether each part of a constraint that binds once looks at a single time."""
    return all(parts.rest is ZERO and parts.running is ZERO for parts in map(split, clauses(constraint)))


class Requirements:
    """Minus the logarithm of the weight that the requirements give a path, in parts by time."""

    def __init__(self, model: Model, without: Collection[Constraint] = ()) -> None:
        self._model = model
        self.initial = self.terminal = ZERO
        self.waypoints: dict[Expr, Expr] = {}
        self.targets: list[Target] = []
        for constraint in (c for c in model.constraints if c.once and c not in without):
            if not at_one_time(constraint):
                raise Unfit(
                    constraint.span, "a constraint holds an integral, or ties different times together"
                )
            for clause in clauses(constraint):
                self._add(clause, constraint.span)

    def _add(self, clause: Expr, span: Span) -> None:
        parts = split(clause)
        for time, condition in parts.waypoints.items():
            self.waypoints[time] = self.waypoints.get(time, ZERO) + self._penalty(condition, time, span)
        if parts.terminal is not ZERO:
            self.terminal += self._penalty(parts.terminal, self._model.time.end, span)
        elif not parts.waypoints:
            self.initial += where(parts.initial + parts.constant, ZERO, INF)

    def _penalty(self, condition: Expr, time: Expr, span: Span) -> Expr:
        total = ZERO
        for relation in relations(condition):
            density, dimension = self._density(relation.test, time, span)
            penalty = -apply("log", density) if dimension else where(relation.test, ZERO, INF)
            total += reduce("sum", relation.over, where(relation.guard, penalty, ZERO))
        return total

    def _density(self, test: Expr, time: Expr, span: Span) -> tuple[Expr, int]:
        """And how many quantities it is the density of. With none, it is the test itself."""
        found: dict[Expr, tuple[Expr, int]] = {}

        def parts(e: Expr) -> tuple[Expr, ...]:
            return e.args if e.op in ("and", "or", "all", "any") else ()

        for e in postorder(opened(test), children=parts):
            densities, dimensions = (
                zip(*(found[part] for part in parts(e)), strict=True) if parts(e) else ((), ())
            )
            if not self._model.time.discrete and is_exact(self._model, e):
                found[e] = (self._gaussian(e, time, span), 1)
            elif not any(dimensions):
                found[e] = (e, 0)
            elif e.op == "and":
                found[e] = (apply("mul", *densities), sum(dimensions))
            elif e.op == "all":
                found[e] = (reduce("product", e.bound, densities[0]), dimensions[0] * e.data.data.length)
            elif len(set(dimensions)) == 1:
                found[e] = (reduce("sum", e.bound, apply("add", *densities)), dimensions[0])
            else:
                raise Unfit(span, "the alternatives fix different numbers of quantities")
        return found[opened(test)]

    def _gaussian(self, equality: Expr, time: Expr, span: Span) -> Expr:
        model, residual = self._model, equality.args[0] - equality.args[1]
        if model.stop:
            raise Unfit(span, "an exact target cannot be sampled beside `stop when`; give it a width")
        whole = gathered(residual.free, residual)
        self.targets.append(
            Target(whole, time, symbol(f"spread {len(self.targets)}", "param", whole.shape), span)
        )
        spread = get(self.targets[-1].spread, *(i + (1 - i.data.first) for i in residual.free))
        variance = spread**2 * DT / (time - model.time.start)
        bumps = [apply("exp", -(miss**2) / (2 * variance)) for miss in misses(model, equality)]
        return apply("add", *bumps) / apply("sqrt", 2 * math.pi * variance)


def is_exact(model: Model, test: Expr) -> bool:
    """Whether it is an equality that the least change of a state breaks."""
    return test.op == "eq" and along(test.args[0] - test.args[1], {x: x for x in model.x}) is not ZERO


def misses(model: Model, equality: Expr) -> list[Expr]:
    """The distance to the target, and to its images across a seam or in a mirror."""
    for side, target in (equality.args, equality.args[::-1]):
        array, *position = side.args if side.op == "get" else (side,)
        for state in model.states:
            if state.boundary and array is state.symbol:
                low, high = get(state.set.lower, *position), get(state.set.upper, *position)
                if state.boundary == "reflecting":
                    return [image - target for image in (side, 2 * low - side, 2 * high - side)]
                return [apply("mod", side - target + (high - low) / 2, high - low) - (high - low) / 2]
    return [equality.args[0] - equality.args[1]]
