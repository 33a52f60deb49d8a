"""Logarithms of sums and products of exponentials, rewritten so that they do not underflow."""

from functools import lru_cache

from ocdsl.methods.sampling.process import DT
from ocdsl.model.expr import Expr, postorder
from ocdsl.model.graph import apply, combine, rebuild, reduce

_FLOOR = -1e300  # keeps a sum of zeros from giving inf - inf


@lru_cache(maxsize=16)
def without_underflow(penalty: Expr) -> Expr:
    """Of the density of exact targets, whose every factor and term is positive or zero."""
    done: dict[Expr, Expr] = {}
    for e in postorder(penalty):
        targeted = e.op == "log" and _is_target(e)
        done[e] = _log(e.args[0]) if targeted else rebuild(e, [done[arg] for arg in e.args])
    return done[penalty]


def _is_target(e: Expr) -> bool:
    return DT in e.symbols


def _log(e: Expr) -> Expr:
    if e.op == "exp":
        return e.args[0]
    if e.op not in ("mul", "div", "add", "sum", "product") or not _is_target(e):
        return apply("log", e)
    logs = [_log(arg) for arg in e.args]
    if e.op == "mul":
        return apply("add", *logs)
    if e.op == "div":
        return logs[0] - logs[1]
    if e.op == "product":
        return reduce("sum", e.bound, logs[0])
    top = apply("max", reduce("greatest", e.bound, combine("max", logs)), _FLOOR)
    terms = apply("add", *(apply("exp", each - top) for each in logs))
    return top + apply("log", reduce("sum", e.bound, terms))
