"""Algebra with a bound on its cost. Nothing here calls `solve` or `simplify`."""

import math
from collections.abc import Callable, Collection
from functools import reduce

import sympy as sp

from ocdsl.lowering.held import Sym

_MOST_TERMS = 120
_MOST_DEGREE = 16
_MOST_UNKNOWNS = 14
_MOST_VOLUME = 10_000


def size(expr: Sym) -> int:
    return 1 if expr.is_Indexed else 1 + sum(map(size, expr.args))


def unrolled(expr: Sym) -> Sym:
    """With each sum and product written out."""
    if not expr.has(sp.Sum, sp.Product):
        return expr
    if not isinstance(expr, sp.Sum | sp.Product):
        return expr.func(*map(unrolled, expr.args))
    *inner, (k, first, last) = expr.limits
    term = expr.func(expr.function, *inner) if inner else expr.function
    terms = (unrolled(term.xreplace({k: sp.Integer(at)})) for at in range(first, last + 1))
    return (sp.Add if isinstance(expr, sp.Sum) else sp.Mul)(*terms)


def is_small(expr: Sym, most: int = _MOST_TERMS) -> bool:
    """Whether it stays short as one expanded fraction."""
    above, below, degree = _growth(expr)
    return max(above, below) <= most and degree <= _MOST_DEGREE


def _growth(e: Sym) -> tuple[float, float, float]:
    """Bounds on the terms of the numerator and of the denominator, and on their degree."""
    if e.is_Pow and e.exp.is_Integer:
        above, below, degree = _growth(e.base)
        n = abs(int(e.exp))
        if n > _MOST_DEGREE or not is_small(e.base):
            return math.inf, math.inf, math.inf
        above, below = (math.comb(int(terms) + n - 1, n) for terms in (above, below))
        return (above, below, degree * n) if e.exp > 0 else (below, above, degree * n)
    if not (e.is_Add or e.is_Mul):
        return 1, 1, int(not e.is_Number)
    aboves, belows, degrees = zip(*map(_growth, e.args), strict=True)
    below = math.prod(map(float, belows))
    if e.is_Mul:
        return math.prod(map(float, aboves)), below, sum(degrees)
    return sum(a * below / b for a, b in zip(aboves, belows, strict=True)), below, max(degrees)


def masked(operation: Callable[[Sym], Sym], expr: Sym) -> Sym:
    """An operation on rational functions, with whatever is not arithmetic hidden from it."""
    hidden: dict[Sym, Sym] = {}

    def mask(e: Sym) -> Sym:
        if e.is_Add or e.is_Mul or (e.is_Pow and e.exp.is_Integer):
            return e.func(*map(mask, e.args))
        return e if e.is_Rational else hidden.setdefault(e, sp.Symbol(f"_{len(hidden):03}"))

    return operation(mask(expr)).xreplace({stand_in: e for e, stand_in in hidden.items()})


def expanded(expr: Sym) -> Sym:
    return masked(sp.expand, expr) if is_small(expr) else expr


def factored(expr: Sym) -> Sym:
    """As one fraction in lowest terms, if that is cheap to find."""
    return expr if expr.has(sp.oo, -sp.oo, sp.zoo, sp.nan) else masked(_factored, expr)


class _TooLongError(Exception):
    pass


def _factored(expr: Sym) -> Sym:
    unknowns = sorted(expr.free_symbols, key=str)
    if not 0 < len(unknowns) <= _MOST_UNKNOWNS:
        return expr
    field = sp.field(unknowns, sp.QQ)[0]

    def fraction(e: Sym) -> Sym:
        if e.is_Atom:
            return field(e)
        if e.is_Pow and abs(e.exp) > _MOST_DEGREE:
            raise _TooLongError
        parts = (
            [fraction(e.base) ** int(sp.sign(e.exp))] * abs(int(e.exp)) if e.is_Pow else map(fraction, e.args)
        )
        return reduce(lambda a, b: _checked(a + b if e.is_Add else a * b), parts)

    try:
        whole = fraction(expr)
    except (_TooLongError, ZeroDivisionError):
        return expr
    return _without_minus(sp.factor(whole.numer.as_expr()) / sp.factor(whole.denom.as_expr()))


def _without_minus(product: Sym) -> Sym:
    """`-(x - 1)` as `1 - x`."""
    sums = [f for f in sp.Mul.make_args(product) if f.is_Add and f.as_coeff_Add()[0] < 0]
    return (-product / sums[0]) * -sums[0] if sums and product.as_coeff_Mul()[0] < 0 else product


def _checked(fraction: Sym) -> Sym:
    """The cost of a common divisor, and of factoring, grows with the product of the degrees."""
    for part in (fraction.numer, fraction.denom):
        if len(part) > _MOST_TERMS or math.prod(max(0, n) + 1 for n in part.degrees()) > _MOST_VOLUME:
            raise _TooLongError
    return fraction


def tidy(expr: Sym) -> Sym:
    """The shortest of a few forms, or the expression as it is unless another is clearly shorter."""
    if expr.is_Atom or expr.has(sp.oo, -sp.oo) or not is_small(expr, 40):
        return expr
    flat = expanded(expr)
    best = min((flat, masked(sp.factor_terms, flat)), key=size)
    return best if size(best) < size(expr) - 1 else expr


def neat(expr: Sym) -> Sym:
    """The shortest of a few forms of a finished result."""
    best = min((factored(expr), expanded(expr)), key=size)
    return best if size(best) < size(expr) - 1 else expr


def combination(expr: Sym, unknowns: Collection[Sym]) -> dict[Sym, Sym]:
    """As a sum of parts that hold the unknowns, each with a coefficient that does not. The rest is at 1."""
    if not expr.has(*unknowns):
        return {sp.S.One: expr} if expr != 0 else {}
    if expr.is_Add:
        parts: dict[Sym, list[Sym]] = {}
        for term in expr.args:
            for part, coefficient in combination(term, unknowns).items():
                parts.setdefault(part, []).append(coefficient)
        return {part: total for part, terms in parts.items() if (total := sp.Add(*terms)) != 0}
    varying, fixed = sp.sift(sp.Mul.make_args(expr), lambda factor: factor.has(*unknowns), binary=True)
    inner = combination(varying[0], unknowns) if expr.is_Mul and len(varying) == 1 else {sp.Mul(*varying): 1}
    return {part: sp.Mul(*fixed, coefficient) for part, coefficient in inner.items()}


def affine(exprs: list[Sym], unknowns: list[Sym]) -> tuple[Sym, Sym] | None:
    """The matrix and the offset, if each expression is affine in the unknowns."""
    rows = [combination(expr, unknowns) for expr in exprs]
    if any(not row.keys() <= {*unknowns, sp.S.One} for row in rows):
        return None
    matrix = sp.Matrix([[row.get(unknown, 0) for unknown in unknowns] for row in rows])
    return matrix, sp.Matrix([row.get(sp.S.One, 0) for row in rows])


def inverse(matrix: Sym) -> Sym | None:
    """By Gauss-Jordan elimination, given up if the matrix is singular or an entry grows long."""
    n = matrix.rows
    rows = matrix.row_join(sp.eye(n)).tolist()
    for k in range(n):
        pivots = [r for r in range(k, n) if rows[r][k] != 0]
        if not pivots or any(size(entry) > 100 for row in rows for entry in row):
            return None
        best = min(pivots, key=lambda r: size(rows[r][k]))
        rows[k], rows[best] = rows[best], rows[k]
        rows[k] = [factored(entry / rows[k][k]) for entry in rows[k]]
        for r in range(n):
            if r != k and rows[r][k] != 0:
                rows[r] = [factored(a - rows[r][k] * b) for a, b in zip(rows[r], rows[k], strict=True)]
    return sp.Matrix([row[n:] for row in rows])
