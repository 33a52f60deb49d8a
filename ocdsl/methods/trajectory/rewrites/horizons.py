"""What a finite stand-in for an infinite horizon needs: an end that does no harm, and a first length."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ocdsl.methods.trajectory.rewrites.common import at_start, final, helper
from ocdsl.model.arrays import entries
from ocdsl.model.conditions import relations
from ocdsl.model.expr import Expr, postorder
from ocdsl.model.flat import Jacobian, flatten, size
from ocdsl.model.functionals import discounted, functionals, split
from ocdsl.model.graph import ONE, ZERO, apply, const, gathered, reduce, substitute, where
from ocdsl.model.model import Constraint, Model
from ocdsl.model.rewrites import with_terms


def resting(model: Model, rho: float) -> Model | None:
    """The problem that ends at rest and pays for staying there, if time matters only by the discount.

    Unlike a bare end, that leaves no reason to use up a stock, and the discount need not be outlasted.
    """
    assert model.objective is not None
    t, rates = model.time.symbol, [state.dynamics[-1].rate for state in model.states]
    conditions = [c.condition for c in model.constraints]
    if model.phases or any(t in e.symbols or e.whole for e in rates + conditions) or not _steerable(model):
        return None
    for term in model.objective.terms:
        cost = split(term.value)
        found = (const(rho), ZERO) if cost.running is ZERO else discounted(model, cost.running)
        if cost.rest is not ZERO or cost.waypoints or not found or t in found[1].symbols:
            return None
        if not math.isclose(model.value(found[0]), rho):
            return None
    held = [helper(u.name, "variable", u.set.span, u.set.lower, u.set.upper) for u in model.controls]
    at_rest = {u: variable.symbol for u, variable in zip(model.u, held, strict=True)}

    def last(e: Expr) -> Expr:
        return final(substitute(e, at_rest))

    constraints = list(model.constraints)
    for state, rate in zip(model.states, rates, strict=True):
        drifts = entries(rate - state.symbol if model.time.discrete else rate)
        constraints += [
            Constraint(apply("eq", last(e), 0), True, None, state.span) for e in drifts if e is not ZERO
        ]
    constraints += [_at_end(c, last) for c in model.constraints if c.condition.mentions("control")]
    forever = 1 / (-math.expm1(-rho) if model.time.discrete else rho)
    guesses = {at_rest[u]: guess for u, guess in model.guesses.items() if u in at_rest}
    return replace(
        with_terms(model, lambda term: term + forever * last(split(term).running)),
        variables=(*model.variables, *held),
        constraints=tuple(constraints),
        guesses={**model.guesses, **guesses},
    )


def _at_end(constraint: Constraint, last: Callable[[Expr], Expr]) -> Constraint:
    condition = ONE
    for relation in relations(constraint.condition):
        if relation.test.mentions("control"):
            test = apply(relation.test.op, *map(last, relation.test.args))
            condition = apply(
                "and", condition, reduce("all", relation.over, where(relation.guard, test, ONE))
            )
    return Constraint(condition, True, None, constraint.span)


def _steerable(model: Model) -> bool:
    """Whether the controls reach every state. One that goes its own way never quite comes to rest."""
    reached = set(model.u)
    while more := {s.symbol for s in model.states if s.dynamics[-1].rate.symbols & reached} - reached:
        reached |= more
    return reached.issuperset(model.x)


def time_scale(model: Model) -> float:
    """Of the fastest motion at the start; 1 where the dynamics show none."""
    if model.time.discrete or not 0 < size(model.x) <= 200:
        return 2.0
    slopes = Jacobian([state.dynamics[0].rate for state in model.states], model.x)(at_start(model))
    speed = np.abs(np.linalg.eigvals(np.nan_to_num(slopes, posinf=0, neginf=0))).max()
    return float(np.clip(1 / speed, 1e-6, 1e3)) if speed > 1e-6 else 1.0


def last_event(model: Model) -> float:
    """How long it takes until phases, waypoints and passing changes in time are all over."""
    t, t0 = model.time.symbol, float(model.value(model.time.start))
    times = [phase.end for phase in model.phases[:-1]]
    times += [f.args[0] for f in functionals(*model.expressions) if f.op == "at"]
    latest = max((float(model.value(time)) - t0 for time in times if time.constant), default=0.0)

    def of_time(e: Expr) -> bool:
        return not e.whole and not e.mentions("state", "control", "variable", "noise", "increment")

    parts = postorder(*model.expressions, children=lambda e: () if of_time(e) else e.args)
    signals = [
        gathered(e.free, e) for e in parts if t in e.symbols and of_time(e) and not (e.shape and e.free)
    ]
    if signals:
        grid = np.geomspace(1e-3, 1e6, 8192)
        with np.errstate(all="ignore"):
            values = flatten(model.at({t: t0 + grid}), signals)
            departures = abs(values - values[-1])
            astir = departures > departures.max(axis=0) / 2
        ends = (grid[:, None] * astir).max(axis=0)
        latest = max(latest, ends[ends < 1e5].max(initial=0))
    return latest
