"""Models that say the same in a simpler form."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache

from ocdsl.model.expr import Expr, postorder
from ocdsl.model.graph import ZERO, apply, const, rebuild
from ocdsl.model.model import Model


@lru_cache(maxsize=8)  # one model gives one result, so that analyses of it are shared too
def minimizing(model: Model) -> Model:
    """A reward as a cost. The way back is a change of sign."""
    objective = model.objective
    if objective is None or not objective.maximize:
        return model
    terms = tuple(replace(term, value=-term.value) for term in objective.terms)
    return replace(model, objective=replace(objective, maximize=False, value=-objective.value, terms=terms))


def settled(model: Model, expr: Expr) -> Expr:
    """With the params that decide its form put in: zeros, switches and exponents."""
    done: dict[Expr, Expr] = {}

    def number(e: Expr) -> Expr:
        return const(float(model.value(e))) if e.constant and not e.free else e

    for e in postorder(expr, children=lambda e: () if e.constant else e.args):
        if e.constant:
            done[e] = ZERO if e.symbols and not e.shape and not model.value(e).any() else e
            continue
        args = [done[arg] for arg in e.args]
        if e.op in ("where", "pow"):
            deciding = 0 if e.op == "where" else 1
            args[deciding] = number(args[deciding])
        done[e] = rebuild(e, args)
    return done[expr]


def with_terms(model: Model, change: Callable[[Expr], Expr]) -> Model:
    """With each term of the objective changed, under its old label."""
    assert model.objective is not None
    terms = tuple(replace(term, value=change(term.value)) for term in model.objective.terms)
    value = apply("add", ZERO, *(term.value for term in terms))
    return replace(model, objective=replace(model.objective, value=value, terms=terms))


def with_dynamics(model: Model, change: Callable[[Expr], Expr]) -> Model:
    states = [
        replace(state, dynamics=tuple(replace(d, rate=change(d.rate)) for d in state.dynamics))
        for state in model.states
    ]
    return replace(model, states=tuple(states))


def mapped(model: Model, change: Callable[[Expr], Expr]) -> Model:
    """With everything that is computed along the path changed."""
    return replace(
        with_dynamics(with_terms(model, change), change),
        constraints=tuple(replace(c, condition=change(c.condition)) for c in model.constraints),
        phases=tuple(replace(p, jumps={x: change(e) for x, e in p.jumps.items()}) for p in model.phases),
    )
