"""Derivatives and polynomial degrees, on the graph. A family's derivative is again one formula."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from fractions import Fraction

from ocdsl.model.expr import CONDITIONS, REDUCTIONS, Expr, node, postorder
from ocdsl.model.graph import (
    ONE,
    ZERO,
    apply,
    between,
    combine,
    get,
    index,
    indices,
    rebuild,
    reduce,
    shifted_index,
    stack,
    substitute,
    substitute_all,
    symbol,
    tabulate,
    where,
)

# A derivative with respect to x[k] is a sum of terms `coefficient if k == position else 0`. Keeping the
# positions apart lets a sum over them collapse. An axis that the coefficient already accounts for holds k.
_Terms = dict[tuple[Expr, ...], Expr]


def derivative(expr: Expr, symbol: Expr) -> Expr:
    """The array of partial derivatives, of shape `expr.shape + symbol.shape`. No functional may be in it."""
    rows, columns = indices(expr.shape), indices(symbol.shape)
    return tabulate(rows + columns, partial(get(expr, *rows), symbol, columns))


def partial(expr: Expr, symbol: Expr, at: Sequence[Expr] = ()) -> Expr:
    """The derivative of a scalar with respect to `symbol[at]`, for indices `at` that it does not bind."""
    return _Differentiator(symbol, tuple(at)).total(expr)


def along(expr: Expr, direction: Mapping[Expr, Expr]) -> Expr:
    """The derivative in a direction, which is given by symbol."""
    return along_all([expr], direction)[0]


def along_all(exprs: Sequence[Expr], direction: Mapping[Expr, Expr]) -> list[Expr]:
    length = symbol("along length", "auxiliary")
    moved = substitute_all(exprs, {s: s + length * d for s, d in direction.items()})
    return substitute_all([derivative(e, length) for e in moved], {length: ZERO})


class _Differentiator:
    def __init__(self, symbol: Expr, at: tuple[Expr, ...]) -> None:
        self.symbol, self.at = symbol, at
        self.known: defaultdict[Expr, _Terms] = defaultdict(dict)  # what does not vary has no terms

    def total(self, expr: Expr) -> Expr:
        def children(e: Expr) -> Sequence[Expr]:
            return [a for a in e.args if self.symbol in a.symbols and a.op not in _PIECEWISE_CONSTANT]

        if self.symbol in expr.symbols and expr.op not in _PIECEWISE_CONSTANT:
            for e in postorder(expr, children=children):
                self.known[e] = {position: c for position, c in self._rule(e).items() if c is not ZERO}
        return self._joined(self.known[expr])

    def _joined(self, terms: _Terms) -> Expr:
        return apply("add", ZERO, *(self._guarded(position, c) for position, c in terms.items()))

    def _guarded(self, position: Sequence[Expr], coefficient: Expr) -> Expr:
        tests = [apply("eq", k, p) for k, p in zip(self.at, position, strict=True)]
        return where(combine("and", [ONE, *tests]), coefficient, ZERO)

    def _rule(self, e: Expr) -> _Terms:
        if e.shape:
            return {}  # arrays are differentiated where an element is taken
        if e is self.symbol:
            return {(): ONE}
        if e.op == "get":
            return self._get(e.args[0], e.args[1:])
        if e.op in REDUCTIONS:
            return self._reduction(e)
        if e.op in ("where", "min", "max"):
            a, b = e.args[-2:]
            test = e.args[0] if e.op == "where" else apply("le", *((a, b) if e.op == "min" else (b, a)))
            da, db = self.known[a], self.known[b]
            return {p: where(test, da.get(p, ZERO), db.get(p, ZERO)) for p in da | db}
        return _collect(
            [
                (position, _chain(e, k, c))
                for k, arg in enumerate(e.args)
                if arg in self.known
                for position, c in self.known[arg].items()
            ]
        )

    def _get(self, array: Expr, position: tuple[Expr, ...]) -> _Terms:
        if array is self.symbol:
            return {position: ONE}
        if array.op == "stack":
            derivatives = stack([self._joined(self.known[entry]) for entry in array.args], array.shape)
            return {self.at: get(derivatives, *position)}
        if array.op == "tabulate":
            here = dict(zip(array.bound, position, strict=True))
            return _collect([_moved(p, c, here) for p, c in self.known[array.args[0]].items()])
        return {}

    def _reduction(self, e: Expr) -> _Terms:
        term, j = e.args[0], e.data
        other = index(j.data.first, j.data.last, "m")
        sibling = substitute(term, {j: other})
        summands = []
        for position, c in self.known[term].items():
            if e.op == "product":
                c = c * reduce("product", [other], where(apply("eq", other, j), ONE, sibling))
            elif e.op != "sum":  # the terms that attain the extreme share its derivative
                c = where(apply("eq", term, e), c, ZERO) / reduce("sum", [other], apply("eq", sibling, e))
            summands.append(self._summed(j, position, c))
        return _collect(summands)

    def _summed(self, j: Expr, position: tuple[Expr, ...], c: Expr) -> tuple[tuple[Expr, ...], Expr]:
        for k, p in zip(self.at, position, strict=True):
            if (shifted := shifted_index(p)) and shifted[0] is j:
                solution = k - shifted[1]
                position, c = _moved(position, c, {j: solution})
                return position, where(between(solution, j.data.first, j.data.last), c, ZERO)
        if any(j in p.free for p in position):
            position, c = self.at, self._guarded(position, c)
        return position, _sum(j, c)


def _sum(j: Expr, term: Expr, depth: int = 6) -> Expr:
    """Over three or more indices, as sums of plain products: those need no array of all their terms."""
    if depth and len(term.free) > 2 and j in term.free:
        varying = [arg for arg in term.args if j in arg.free]
        scaled = len(varying) == 1 and (term.op == "mul" or (term.op == "div" and varying[0] is term.args[0]))
        if scaled or term.op in ("add", "neg"):
            return rebuild(
                term, [a if scaled and a not in varying else _sum(j, a, depth - 1) for a in term.args]
            )
    return reduce("sum", [j], term)


def _moved(position: tuple[Expr, ...], c: Expr, to: dict[Expr, Expr]) -> tuple[tuple[Expr, ...], Expr]:
    return tuple(substitute(p, to) for p in position), substitute(c, to)


def _collect(terms: list[tuple[tuple[Expr, ...], Expr]]) -> _Terms:
    grouped: dict[tuple[Expr, ...], list[Expr]] = {}
    for position, coefficient in terms:
        grouped.setdefault(position, []).append(coefficient)
    return {position: apply("add", *coefficients) for position, coefficients in grouped.items()}


def _chain(e: Expr, k: int, inner: Expr) -> Expr:
    """The derivative of `e` through its argument `k`, whose own derivative is `inner`."""
    if e.op == "add":
        return inner
    if e.op == "interp":
        return node("interp", e.args, tuple(order + (axis == k) for axis, order in enumerate(e.data))) * inner
    if e.op == "div" and k == 0:
        return inner / e.args[1]
    return _PARTIALS[e.op][k](e, *e.args) * inner


_PIECEWISE_CONSTANT = CONDITIONS | {"sign", "floor", "ceil"}
_PARTIALS: dict[str, dict[int, Callable[..., Expr]]] = {
    "neg": {0: lambda e, a: -ONE},
    "mul": {0: lambda e, a, b: b, 1: lambda e, a, b: a},
    "div": {1: lambda e, a, b: -e / b},
    "pow": {0: lambda e, a, b: b * a ** (b - 1), 1: lambda e, a, b: e * apply("log", a)},
    "mod": {0: lambda e, a, b: ONE, 1: lambda e, a, b: -apply("floor", a / b)},
    "atan2": {0: lambda e, y, x: x / (x**2 + y**2), 1: lambda e, y, x: -y / (x**2 + y**2)},
    "sin": {0: lambda e, a: apply("cos", a)},
    "cos": {0: lambda e, a: -apply("sin", a)},
    "tan": {0: lambda e, a: 1 + e**2},
    "asin": {0: lambda e, a: 1 / apply("sqrt", 1 - a**2)},
    "acos": {0: lambda e, a: -1 / apply("sqrt", 1 - a**2)},
    "atan": {0: lambda e, a: 1 / (1 + a**2)},
    "sinh": {0: lambda e, a: apply("cosh", a)},
    "cosh": {0: lambda e, a: apply("sinh", a)},
    "tanh": {0: lambda e, a: 1 - e**2},
    "exp": {0: lambda e, a: e},
    "log": {0: lambda e, a: 1 / a},
    "sqrt": {0: lambda e, a: Fraction(1, 2) / e},
    "abs": {0: lambda e, a: apply("sign", a)},
}


def degree(expr: Expr, symbols: Collection[Expr]) -> float:
    """A bound on the degree as a polynomial in all these symbols together; inf if it is none."""
    return _degrees(expr, expr.symbols.intersection(symbols))[expr]


def exceeding(expr: Expr, symbols: Collection[Expr], limit: int) -> Expr | None:
    """The smallest part of `expr` whose degree is above the limit: what a refusal should name."""
    return next((e for e, d in _degrees(expr, expr.symbols.intersection(symbols)).items() if d > limit), None)


def _degrees(expr: Expr, symbols: frozenset[Expr]) -> dict[Expr, float]:
    known: dict[Expr, float] = {}
    for e in postorder(expr, children=lambda e: () if symbols.isdisjoint(e.symbols) else e.args):
        if symbols.isdisjoint(e.symbols) or e.op == "symbol":
            known[e] = int(e in symbols)
        else:
            known[e] = _degree(e, [known[arg] for arg in e.args])
    return known


def _degree(e: Expr, of: list[float]) -> float:
    if e.op in ("add", "neg", "sum", "stack", "tabulate") or (e.op == "where" and not of[0]):
        return max(of)
    if e.op == "mul":
        return sum(of)
    if e.op in ("div", "get") and not any(of[1:]):
        return of[0]
    if e.op == "product":
        return float(of[0] * e.data.data.length)
    if e.op == "pow" and isinstance(e.args[1].data, int) and e.args[1].data > 0:
        return of[0] * e.args[1].data
    return math.inf
