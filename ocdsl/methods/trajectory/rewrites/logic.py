"""Conditions as a choice among lists of comparisons."""

import itertools
import math

from ocdsl.derive.structure import Unfit
from ocdsl.model.expr import Expr
from ocdsl.model.graph import apply, instances, opened, reduce, where
from ocdsl.model.model import Model
from ocdsl_grammar.diagnostics import Span

MOST_CASES = 64
_DUAL = {"and": "or", "or": "and", "all": "any", "any": "all"}
_OPPOSITE = {"lt": "le", "le": "lt", "eq": "ne", "ne": "eq"}


def negated(condition: Expr) -> Expr:
    """With the `not` taken in as far as the comparisons."""
    e = opened(condition)
    if e.op in _OPPOSITE:
        return apply(_OPPOSITE[e.op], *reversed(e.args))
    if e.op in ("and", "or"):
        return apply(_DUAL[e.op], *map(negated, e.args))
    if e.op in ("all", "any"):
        return reduce(_DUAL[e.op], e.bound, negated(e.args[0]))
    if e.op == "where":
        return where(e.args[0], negated(e.args[1]), negated(e.args[2]))
    return apply("not", e)


def alternatives(model: Model, condition: Expr, span: Span) -> list[list[Expr]]:
    """The condition holds if, in any one list, every `lt`, `le` and `eq` does."""
    e = opened(condition)
    if e.constant:
        return [[]] if model.value(e) else []
    if e.op in ("lt", "le", "eq"):
        return [[e]]
    if e.op == "not" and (plain := negated(e.args[0])).op != "not":
        return alternatives(model, plain, span)
    if e.op == "where":
        test, then, otherwise = e.args
        either = apply("or", apply("and", test, then), apply("and", negated(test), otherwise))
        return alternatives(model, either, span)
    if e.op not in _DUAL:
        raise Unfit(span, "a condition is not made of =, ≤, ≥, `and` and `or` alone")
    parts = [
        alternatives(model, part, span) for part in (instances(e.bound, e.args[0]) if e.bound else e.args)
    ]
    if e.op in ("and", "all"):
        return every(parts, span)
    return every([[case for part in parts for case in part]], span)


def every(parts: list[list[list[Expr]]], span: Span) -> list[list[Expr]]:
    """The ways to take one alternative from each part."""
    if math.prod(map(len, parts)) > MOST_CASES:
        raise Unfit(span, f"there are more than {MOST_CASES} alternatives to try")
    return [[test for case in cases for test in case] for cases in itertools.product(*parts)]
