"""Polynomials for the vector maths, derived from Taylor series instead of tabulated."""

from collections.abc import Callable
from decimal import Context, Decimal, localcontext
from functools import cache

import numpy as np

from ocdsl_codegen.values import Type, Value, fma

PI = Decimal("3.14159265358979323846264338327950288419716939937510582097494459")
EXACT = Context(prec=60)
LN2 = EXACT.ln(2)

_TAYLOR_TERMS = 28


class Series:
    """The power series with coefficients 1/denominator(k), wanted on [low, high].

    `weight` is the most that an error in it counts in the result, relative to that result.
    """

    def __init__(self, denominator: Callable[[int], int], low: float, high: float, weight: float) -> None:
        self.denominator, self.low, self.high, self.weight = denominator, low, high, weight

    def __call__(self, x: Value) -> Value:
        *rest, top = _economised(self, x.type)
        result = x.like(top)
        for coefficient in reversed(rest):
            result = fma(result, x, coefficient)
        return result


@cache
def _economised(series: Series, type: Type) -> list[float]:
    """Lanczos's economisation: trade each top term for a Chebyshev polynomial, while the error allows."""
    with localcontext(EXACT):
        terms = [1 / Decimal(series.denominator(k)) for k in range(_TAYLOR_TERMS)]
        chebyshev = _chebyshev(Decimal(series.low), Decimal(series.high))
        allowed = Decimal(float(np.finfo(type).eps) / 4 / series.weight)
        while len(terms) > 1:
            polynomial = chebyshev[len(terms) - 1]
            share = terms[-1] / polynomial[-1]
            allowed -= abs(share)
            if allowed < 0:
                break
            terms = [term - share * c for term, c in zip(terms[:-1], polynomial, strict=False)]
        return [float(term) for term in terms]


def _chebyshev(low: Decimal, high: Decimal) -> list[list[Decimal]]:
    """The coefficients of the Chebyshev polynomials of an interval, lowest power first."""
    zero, slope, offset = Decimal(0), 2 / (high - low), (low + high) / (low - high)
    rows = [[Decimal(1)], [offset, slope]]
    while len(rows) < _TAYLOR_TERMS:
        columns = zip([*rows[-1], zero], [zero, *rows[-1]], [*rows[-2], zero, zero], strict=True)
        rows.append([2 * (offset * same + slope * lower) - older for same, lower, older in columns])
    return rows


def split(number: Decimal, type: Type, parts: int) -> list[float]:
    """Floats of this type whose sum is `number`, to `parts` times their precision."""
    result = []
    for _ in range(parts):
        result.append(float(type.type(number)))
        number = EXACT.subtract(number, Decimal(result[-1]))
    return result
