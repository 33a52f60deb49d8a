"""The exact solution of a small linear system with constant coefficients."""

from collections.abc import Callable, Iterator

import sympy as sp

from ocdsl.derive.symbolic.algebra import expanded, factored, inverse, is_small
from ocdsl.derive.symbolic.scope import Scope
from ocdsl.lowering.held import Sym

_MOST_COUPLED = 6
_MOST_SYMBOLS = 5


def flow(scope: Scope, matrix: Sym, offset: Sym, start: Sym, time: Sym) -> Sym | None:
    """z(time) for z' = matrix z + offset, or None if it is not quickly found."""
    result = sp.zeros(matrix.rows, 1)
    for part in matrix.connected_components():
        block, push = matrix.extract(part, part), offset.extract(part, [0])
        weights = _weights(scope, block, time, forced=any(push))
        if weights is None:
            return None
        # exp(M t) is a polynomial in M, and so is its action on the offset.
        term = start.extract(part, [0])
        for k, weight in enumerate(weights):
            for row, value in zip(part, term, strict=True):
                result[row] += weight * value
            term = (block * term + (push if k == 0 else 0 * push)).applyfunc(expanded)
    return result


def _weights(scope: Scope, matrix: Sym, time: Sym, forced: bool) -> list[Sym] | None:
    """The functions w[k] with exp(M t) = Σ w[k] M^k: solutions of M's characteristic equation."""
    stand_ins = {e: sp.Dummy() for e in matrix.atoms(sp.Symbol, sp.Indexed, sp.Function)}
    if (
        matrix.rows > _MOST_COUPLED
        or len(stand_ins) > _MOST_SYMBOLS
        or not all(is_small(e, 4) for e in matrix)
    ):
        return None
    s, t = sp.Dummy("s"), sp.Dummy("t")
    characteristic = (s * sp.eye(matrix.rows) - matrix).det(method="berkowitz")
    paired = matrix.rows == 2 and matrix.trace() == 0  # left whole, it gives cosh and sinh
    characteristic = (expanded if paired else factored)(characteristic) * (s if forced else 1)
    basis = []
    for factor in sp.Mul.make_args(characteristic):
        base, count = factor.as_base_exp()
        if base.has(s):
            coefficients = expanded(base).as_poly(s)
            if coefficients is None or coefficients.degree() > 2:
                return None
            modes = list(_modes(scope, coefficients.all_coeffs(), t))
            basis += [t**power * mode for power in range(count) for mode in modes]
    at_start = sp.Matrix(
        [[expanded(f.diff(t, k).xreplace({t: sp.S.Zero})) for k in range(len(basis))] for f in basis]
    )
    if len(basis) != matrix.rows + forced or (mixing := inverse(at_start)) is None:
        return None
    return [weight.xreplace({t: time}) for weight in mixing * sp.Matrix(basis)]


def _modes(scope: Scope, coefficients: list[Sym], t: Sym) -> Iterator[Sym]:
    """The solutions for one factor, of degree 1 or 2, of the characteristic polynomial."""
    rate = factored(-coefficients[1] / coefficients[0] / (len(coefficients) - 1))
    if len(coefficients) == 2:
        yield sp.exp(rate * t)
    else:
        yield from (
            sp.exp(rate * t) * wave for wave in waves(scope, rate**2 - coefficients[2] / coefficients[0], t)
        )


def waves(
    scope: Scope, square: Sym, t: Sym, named: Callable[[Sym], Sym] = lambda rate: rate
) -> tuple[Sym, Sym]:
    """The solutions of y'' = square·y that start as 1 and as t, in terms that are real for these params."""
    square = factored(square)
    if square == 0:
        return sp.S.One, t
    if scope.value(square) < 0:
        rate = named(_root(-square))
        return sp.cos(rate * t), sp.sin(rate * t) / rate
    rate = named(_root(square))
    return sp.cosh(rate * t), sp.sinh(rate * t) / rate


def _root(square: Sym) -> Sym:
    """One of the square roots of a product, with even powers taken out."""
    powers = [factor.as_base_exp() for factor in sp.Mul.make_args(square)]
    even, odd = sp.sift(powers, lambda p: bool(p[1].is_Integer and p[1] % 2 == 0), binary=True)
    return sp.Mul(*(base ** (n / 2) for base, n in even)) * sp.sqrt(sp.Mul(*(base**n for base, n in odd)))
