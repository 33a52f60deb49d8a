"""Models that say the same in a simpler form."""

from dataclasses import replace
from functools import lru_cache

from ocdsl.model.expr import Expr, postorder
from ocdsl.model.graph import ZERO, const, rebuild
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
