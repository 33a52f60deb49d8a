"""Matrix formulas that keep the order in which they are written. A matrix that is zero is None."""

import math
from collections.abc import Callable, Mapping

import sympy as sp

from ocdsl.derive.symbolic.algebra import inverse
from ocdsl.lowering.held import Sym


def times(*factors: Sym) -> Sym:
    if any(factor is None for factor in factors):
        return None
    flat = [f for factor in factors for f in (factor.args if isinstance(factor, sp.MatMul) else [factor])]
    scalar = sp.Mul(*(f for f in flat if not f.is_Matrix))
    parts = [scalar] * (scalar != 1) + [f for f in flat if f.is_Matrix]
    return sp.MatMul(*parts) if len(parts) > 1 else parts[0]


def plus(*terms: Sym) -> Sym:
    present = (term for term in terms if term is not None)
    flat = [t for term in present for t in (term.args if isinstance(term, sp.MatAdd) else [term])]
    return sp.MatAdd(*flat) if len(flat) > 1 else next(iter(flat), None)


def minus(*factors: Sym) -> Sym:
    return times(sp.S.NegativeOne, *factors)


def turned(matrix: Sym) -> Sym:
    return None if matrix is None else sp.Transpose(matrix)


def trace(*factors: Sym) -> Sym:
    """Of a product; also the way to make a number of one that is 1 × 1."""
    product = times(*factors)
    return sp.S.Zero if product is None else sp.Trace(product)


def in_full(expr: Sym, known: Mapping[Sym, Sym]) -> Sym | None:
    """Entry by entry; None if a matrix in it is not known or has no short inverse."""
    if expr in known:
        return in_full(known[expr], known) if known[expr].has(sp.MatrixSymbol) else known[expr]
    if isinstance(expr, sp.MatrixSymbol):
        return None
    if not expr.has(sp.MatrixSymbol):
        return expr
    args = [in_full(arg, known) for arg in ([expr.arg] if isinstance(expr, sp.Inverse) else expr.args)]
    return None if any(arg is None for arg in args) else _IN_FULL.get(type(expr), expr.func)(*args)


_IN_FULL: dict[type, Callable[..., Sym]] = {
    sp.MatAdd: lambda first, *terms: sum(terms, first),
    sp.MatMul: lambda first, *factors: math.prod(factors, start=first),
    sp.Transpose: lambda matrix: matrix.T,
    sp.Trace: lambda matrix: matrix.trace(),
    sp.Inverse: inverse,
}
