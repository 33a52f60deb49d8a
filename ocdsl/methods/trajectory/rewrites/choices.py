"""Constraints that split a problem into cases: a choice of ends, or a start that may never come."""

from dataclasses import replace

import numpy as np

from ocdsl.derive.structure import Unfit
from ocdsl.methods.trajectory.rewrites.common import Solve, attempt, best
from ocdsl.methods.trajectory.rewrites.logic import alternatives, every
from ocdsl.methods.trajectory.rewrites.ranges import Ranges
from ocdsl.model.calculus import partial
from ocdsl.model.conditions import relations
from ocdsl.model.expr import COMPARISONS, Expr, postorder
from ocdsl.model.functionals import functionals
from ocdsl.model.graph import ONE, apply, combine, const, reduce, substitute, where
from ocdsl.model.model import Constraint, Model, Phase
from ocdsl.results.solution import Solution


def applies(model: Model) -> bool:
    return any(_offers_choice(c) or _is_timed(model, c) for c in model.constraints)


def solve(model: Model, start: Solution | None, inner: Solve, tol: float) -> Solution:
    return best(attempt(inner, case, start) for case in cases(model))


def cases(model: Model) -> list[Model]:
    offers = [c for c in model.constraints if _offers_choice(c)]
    firm = [c for c in model.constraints if c not in offers]
    parts = [
        [[combine("and", [ONE, *tests])] for tests in alternatives(model, c.condition, c.span)]
        for c in offers
    ]
    chosen = [
        replace(
            model, constraints=(*firm, *(replace(c, condition=e) for c, e in zip(offers, tests, strict=True)))
        )
        for tests in every(parts, (offers[0] if offers else model.time).span)
    ]
    return [case for problem in chosen for case in _in_phases(problem)]


def _offers_choice(constraint: Constraint) -> bool:
    return constraint.once and any(
        not r.guard.constant or (r.test.op not in ("lt", "le", "eq") and not r.test.constant)
        for r in relations(constraint.condition)
    )


def _is_timed(model: Model, constraint: Constraint) -> bool:
    """Whether it starts or ends at some time within a horizon whose end is free."""
    if model.time.end.constant or constraint.once or model.time.discrete:
        return False
    return any(r.guard.mentions("time") for r in relations(constraint.condition))


def _in_phases(model: Model) -> list[Model]:
    """One problem for each stretch between such times that the horizon may end in."""
    timed = [c for c in model.constraints if _is_timed(model, c)]
    if not timed:
        return [model]
    waypoints = any(f.op == "at" for f in functionals(*model.expressions))
    if model.phases or waypoints or not model.time.start.constant:
        raise Unfit(timed[0].span, "a constraint starts or ends within a free horizon; use a `phase`")
    t0, span = float(model.value(model.time.start)), timed[0].span
    earliest, latest = Ranges(model)(model.time.end)
    edges = [t0, *sorted({time for c in timed for time in _switches(model, c) if t0 < time < latest})]
    inside = np.convolve([*edges, min(latest, 2 * edges[-1] - t0 + 1)], [0.5, 0.5], "valid").tolist()
    constraints = [c for c in model.constraints if c not in timed]
    found = []
    for k, edge in enumerate(edges):
        constraints += [replace(c, condition=_during(model, c, inside[k]), phases=(k,)) for c in timed]
        ends = [*map(const, edges[1 : k + 1]), model.time.end]
        limits = [
            apply("le", edge, model.time.end),
            *(apply("le", model.time.end, e) for e in edges[k + 1 : k + 2]),
        ]
        if k + 1 == len(edges) or edges[k + 1] >= earliest:
            within = Constraint(combine("and", limits), True, None, span)
            phases = tuple(Phase(str(j), end, {}, span) for j, end in enumerate(ends))
            found.append(replace(model, phases=phases, constraints=(*constraints, within)))
    return found


def _switches(model: Model, constraint: Constraint) -> list[float]:
    t, found = model.time.symbol, []
    guards = [relation.guard for relation in relations(constraint.condition)]
    for e in postorder(*guards, children=lambda e: () if e.op in COMPARISONS else e.args):
        if e.op in COMPARISONS and not e.constant:
            line = e.args[0] - e.args[1]
            slope, offset = partial(line, t), substitute(line, {t: const(0)})
            stepped = any(p.op in ("mod", "floor", "ceil", "sign", "where") for p in postorder(line))
            if stepped or not (slope.constant and offset.constant):
                raise Unfit(constraint.span, "a constraint starts or ends at no fixed time; use a `phase`")
            found += model.value(-offset / slope).ravel().tolist()
    return found


def _during(model: Model, constraint: Constraint, time: float) -> Expr:
    parts = [
        reduce("all", r.over, where(substitute(r.guard, {model.time.symbol: const(time)}), r.test, ONE))
        for r in relations(constraint.condition)
    ]
    return combine("and", parts)
