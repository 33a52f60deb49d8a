"""The greatest or the least over many parts, as tests of whether any part passes a level."""

import numpy as np

from ocdsl.derive.factors.summands import Summand, split_up
from ocdsl.derive.factors.tabulation import Tabulation
from ocdsl.model.expr import REDUCTIONS, Expr, postorder
from ocdsl.model.graph import ZERO, apply, const, get, index, rebuild, reduce, substitute, table, where

_EXTREMES = ("greatest", "least")
_MOST_LEVELS = 1000


def quantified(expr: Expr) -> Expr:
    """With `max(x) <= c` as `all(x <= c)`, and so on."""
    done: dict[Expr, Expr] = {}
    for e in postorder(expr, children=lambda e: () if e.constant else e.args):
        done[e] = e if e.constant else _quantified(rebuild(e, [done[arg] for arg in e.args]))
    return done[expr]


def _quantified(e: Expr) -> Expr:
    for side in (0, 1) if e.op in ("lt", "le") else ():
        extreme, other = e.args[side], e.args[1 - side]
        if extreme.op in _EXTREMES and other.constant:
            test = apply(e.op, *((other, extreme.args[0]) if side else (extreme.args[0], other)))
            return reduce("all" if extreme.op == _EXTREMES[side] else "any", extreme.bound, test)
    return e


def by_levels(item: Summand, tabulation: Tabulation) -> list[Summand]:
    """The cost at the first level, and its rise at each that is reached; nothing if it has no extreme."""
    reached = postorder(item.body, children=lambda e: () if e.op in REDUCTIONS or e.constant else e.args)
    owners = tabulation.owners
    extreme = next((e for e in reached if e.op in _EXTREMES and not owners.local(e)), None)
    if extreme is None or not owners.local(term := extreme.args[0]):
        return []
    levels = np.unique(tabulation.values(term, term.free))[:: 1 if extreme.op == "greatest" else -1]
    if len(levels) > _MOST_LEVELS or np.isnan(levels).any():
        return []
    k, listed = index(2, len(levels)), table(levels)
    first, before, after = (substitute(item.body, {extreme: get(listed, at)}) for at in (const(1), k - 1, k))
    test = (
        apply("le", get(listed, k), term) if extreme.op == "greatest" else apply("le", term, get(listed, k))
    )
    rises = where(
        reduce("any", extreme.bound, test), where(apply("eq", after, before), ZERO, after - before), ZERO
    )
    return split_up(Summand(item.over, item.scale, first + reduce("sum", [k], rises)), owners)
