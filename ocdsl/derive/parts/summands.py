"""A cost as a sum of families of terms, none of which is a sum itself."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ocdsl.model.expr import Expr, postorder
from ocdsl.model.graph import ONE, ZERO, apply, combine, opened, where


def moving(expr: Expr) -> bool:
    """Whether it holds something that belongs to a part."""
    return expr.mentions("state", "control", "noise", "increment")


@dataclass(frozen=True)
class Summand:
    """`weight * core`, for all values of the indices `over`. Only params and time are in the weight."""

    over: tuple[Expr, ...]
    weight: Expr
    core: Expr  # ONE, if nothing in the term is moving

    @property
    def term(self) -> Expr:
        product = self.weight * self.core
        switched = not self.weight.constant and any(e.op == "where" for e in postorder(self.weight))
        return where(apply("ne", self.weight, ZERO), product, ZERO) if switched else product


_Weights = dict[tuple[tuple[Expr, ...], Expr], Expr]
_Branch = tuple[Expr, Callable[[Expr], Expr]]  # an argument, and what the node does to its weights


def summands(cost: Expr) -> list[Summand]:
    branches: dict[Expr, list[_Branch]] = {}

    def children(e: Expr) -> Sequence[Expr]:
        branches[e] = _branches(e) if moving(e) else []
        return [argument for argument, _ in branches[e]]

    found: dict[Expr, _Weights] = {}
    for e in postorder(cost, children=children):
        weights: _Weights = {} if branches[e] else {((), e): ONE} if moving(e) else {((), ONE): e}
        for argument, change in branches[e]:
            for (over, core), weight in found[argument].items():
                key = (e.bound + over, core)
                weights[key] = weights[key] + change(weight) if key in weights else change(weight)
        found[e] = weights
    return [Summand(over, weight, core) for (over, core), weight in found[cost].items() if weight is not ZERO]


def _branches(e: Expr) -> list[_Branch]:
    if e.op in ("add", "sum"):
        return [(argument, lambda w: w) for argument in e.args]
    if e.op == "neg":
        return [(e.args[0], lambda w: -w)]
    if e.op == "mul" and not all(map(moving, e.args)):
        factor, other = sorted(e.args, key=moving)
        return [(other, lambda w: factor * w)]
    if e.op == "div" and not moving(e.args[1]):
        return [(e.args[0], lambda w: w / e.args[1])]
    if e.op == "where" and not moving(test := e.args[0]):
        return [(e.args[1], _only_if(test)), (e.args[2], _only_if(apply("not", test)))]
    if e.op != "get" or any(map(moving, e.args[1:])):
        return []
    array, *at = e.args
    if array.op == "stack":
        places = itertools.product(*(range(1, length + 1) for length in array.shape))
        tests = (
            combine("and", [apply("eq", p, k) for p, k in zip(at, place, strict=True)]) for place in places
        )
        return [(entry, _only_if(test)) for entry, test in zip(array.args, tests, strict=True)]
    return [(opened(e), lambda w: w)] if array.op == "tabulate" else []


def _only_if(test: Expr) -> Callable[[Expr], Expr]:
    return lambda weight: where(test, weight, ZERO)
