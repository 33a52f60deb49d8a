"""A function of the states, taken apart into families of terms and into factors."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from ocdsl.model.calculus import degree
from ocdsl.model.expr import Expr, postorder
from ocdsl.model.graph import (
    ONE,
    ZERO,
    apply,
    combine,
    const,
    index,
    instances,
    opened,
    rebuild,
    reduce,
    substitute_all,
    where,
)

_HIGHEST_POWER, _FEW_COORDINATES = 12, 4


def random(e: Expr) -> bool:
    return e.mentions("state")


def inside(e: Expr) -> Sequence[Expr]:
    """The arguments that hold a state."""
    return [arg for arg in e.args if random(arg)]


def is_element(e: Expr) -> bool:
    return not e.shape and (e.args[0] if e.op == "get" else e).op == "symbol" and random(e)


def elements(e: Expr) -> list[Expr]:
    return list(filter(is_element, postorder(e, children=inside)))


@lru_cache(maxsize=4096)
def is_affine(e: Expr) -> bool:
    return not e.shape and degree(e, [s for s in e.symbols if random(s)]) <= 1


def extent(indices: Iterable[Expr]) -> int:
    return math.prod(i.data.length for i in indices)


def scalarised(expr: Expr, varies: Callable[[Expr], bool] = random) -> Expr:
    """With no varying array but the symbols, and with `exp` for the other exponentials."""
    done: dict[Expr, Expr] = {}
    spelled: dict[Expr, Expr] = {}

    def children(e: Expr) -> Sequence[Expr]:
        if varies(e) and e not in spelled:
            spelled[e] = _spelled(e, varies)
        return () if not varies(e) else e.args if spelled[e] is e else [spelled[e]]

    for e in postorder(expr, children=children):
        plain = spelled.get(e, e)
        done[e] = done[plain] if plain is not e else rebuild(e, [done.get(arg, arg) for arg in e.args])
    return done[expr]


def _spelled(e: Expr, varies: Callable[[Expr], bool]) -> Expr:
    if e.op == "get" and (varies(array := e.args[0]) or array.free):
        if array.op != "stack":
            return opened(e)
        value = array.args[-1]
        places = itertools.product(*(range(1, length + 1) for length in array.shape))
        for entry, place in zip(array.args[:-1], places, strict=False):
            tests = [apply("eq", p, k) for p, k in zip(e.args[1:], place, strict=True)]
            value = where(combine("and", tests), entry, value)
        return value
    if e.op == "sum" and e.data.data.length <= _FEW_COORDINATES and _holds_family(e.args[0]):
        return apply("add", *instances(e.bound, e.args[0]))  # so that each inner sum is one number
    if e.op in ("sinh", "cosh"):
        up, down = apply("exp", e.args[0]), apply("exp", -e.args[0])
        return (up - down if e.op == "sinh" else up + down) / 2
    if e.op == "pow" and not varies(e.args[0]):
        return apply("exp", e.args[1] * apply("log", e.args[0]))
    return e


def _holds_family(term: Expr) -> bool:
    return any(is_family(e) and not is_affine(e) for e in postorder(term, children=inside))


def is_family(e: Expr) -> bool:
    """A sum, or one that is written out."""
    return e.op == "sum" or (e.op == "add" and len(inside(e)) > 1)


@dataclass(frozen=True)
class Summand:
    """The sum of `scale*body` over the indices, where the guard holds. Only the body is random."""

    body: Expr
    over: tuple[Expr, ...] = ()
    guard: Expr = ONE
    scale: Expr = ONE

    def weighted(self, value: Expr) -> Expr:
        """With a value for the body."""
        if is_element(self.body):  # it is never NaN, and a sum of plain products is a matrix product
            return where(self.guard, self.scale, ZERO) * value
        return where(self.guard, self.scale * value, ZERO)

    def summed(self, value: Expr) -> Expr:
        return reduce("sum", self.over, self.weighted(value))

    def renamed(self, names: Mapping[Expr, Expr]) -> "Summand":
        body, guard, scale = substitute_all([self.body, self.guard, self.scale], names)
        return Summand(body, tuple(names.get(i, i) for i in self.over), guard, scale)


def linear_arguments(e: Expr) -> Sequence[Expr]:
    """Those that `e` is jointly linear in, if all that is random is within them."""
    found = inside(e)
    if not found or e.op in ("add", "neg", "sum"):
        return found and e.args
    if e.op == "where":
        return () if random(e.args[0]) else e.args[1:]
    return found if len(found) == 1 and (e.op == "mul" or (e.op == "div" and random(e.args[0]))) else ()


@lru_cache(maxsize=1024)
def summands(expr: Expr) -> tuple[Summand, ...]:
    """They add up to the expression. No body is a sum, and that of a constant is ONE."""
    found: dict[Expr, list[Summand]] = {}
    for e in postorder(expr, children=linear_arguments):
        if not (arguments := linear_arguments(e)):
            found[e] = [Summand(e)] if random(e) else [] if e is ZERO else [Summand(ONE, scale=e)]
        elif e.op == "add":
            found[e] = _merged(s for arg in arguments for s in found[arg])
        elif e.op == "sum":
            found[e] = [_over(s, e.data) for s in found[e.args[0]]]
        elif e.op == "where":
            branches = zip((e.args[0], apply("not", e.args[0])), arguments, strict=True)
            found[e] = [replace(s, guard=apply("and", t, s.guard)) for t, arg in branches for s in found[arg]]
        else:
            found[e] = [
                replace(s, scale=rebuild(e, [s.scale if random(arg) else arg for arg in e.args]))
                for s in found[arguments[0]]
            ]
    return tuple(found[expr])


def _merged(terms: Iterable[Summand]) -> list[Summand]:
    scales: dict[Summand, list[Expr]] = {}
    for s in terms:
        scales.setdefault(replace(s, scale=ONE), []).append(s.scale)
    return [replace(s, scale=apply("add", *each)) for s, each in scales.items()]


def _over(s: Summand, i: Expr) -> Summand:
    if i not in s.body.free:
        return Summand(s.body, s.over, scale=reduce("sum", [i], where(s.guard, s.scale, ZERO)))
    return replace(s, over=(i, *s.over)).renamed({i: index(i.data.first, i.data.last, i.name)})


def linear_image(form: Expr, image: Callable[[Expr], Expr]) -> Expr:
    """An affine form, with the image of each element in its place."""
    return apply("add", ZERO, *(s.summed(s.body if s.body is ONE else image(s.body)) for s in summands(form)))


def factors(*exprs: Expr) -> tuple[Expr, list[Expr]]:
    """The constant factor of their product, and the random ones."""
    constant, found, pending = ONE, list[Expr](), list(exprs)
    while pending:
        e = pending.pop()
        if not random(e):
            constant *= e
        elif e.op in ("mul", "neg"):
            pending += e.args if e.op == "mul" else (e.args[0], const(-1))
        elif e.op == "div" and not random(e.args[1]):
            pending += (e.args[0], 1 / e.args[1])
        elif e.op == "pow" and e.args[1].data in range(2, _HIGHEST_POWER + 1 - len(found) - len(pending)):
            pending += [e.args[0]] * e.args[1].data
        else:
            found.append(e)
    return constant, found
