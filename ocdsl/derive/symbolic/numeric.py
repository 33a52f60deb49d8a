"""An expression's value in floating point. sympy's own numbers never overflow, and so can take for ever."""

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import sympy as sp

from ocdsl.lowering.held import Sym, Where
from ocdsl.model.expr import UNARY, Array

_MOST_TERMS = 20_000
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(math, name) for name in UNARY - {"abs", "sign"}},
    "Add": lambda *terms: math.fsum(terms),
    "Mul": lambda *factors: math.prod(factors),
    "Pow": math.pow,
    "atan2": math.atan2,
    "sign": np.sign,
    "ceiling": math.ceil,
    "Magnitude": abs,
    "Modulo": operator.mod,
    "Least": min,
    "Greatest": max,
    "Clip": lambda value, low, high: min(max(value, low), high),
    "KroneckerDelta": operator.eq,
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "StrictLessThan": operator.lt,
    "LessThan": operator.le,
    "StrictGreaterThan": operator.gt,
    "GreaterThan": operator.ge,
    "And": lambda *tests: all(tests),
    "Or": lambda *tests: any(tests),
    "Not": operator.not_,
}


def evaluated(expr: Sym, point: Mapping[Sym, float], numbers: Callable[[Sym], Array | None]) -> float:
    """NaN unless the point, and the numbers that are known by name, decide it within a bounded effort."""

    def value(e: Sym, at: Mapping[Sym, float], most: float) -> Any:
        if e in at:
            return at[e]
        if e.is_Symbol or e.is_Indexed:
            known = numbers(e.base if e.is_Indexed else e)
            if known is None:
                raise KeyError(e)
            return float(known[tuple(int(value(i, at, most)) - 1 for i in getattr(e, "indices", ()))])
        if e.is_Atom:
            return float(e)
        if isinstance(e, sp.Sum | sp.Product):
            *inner, (k, first, last) = e.limits
            term, count = e.func(e.function, *inner) if inner else e.function, int(last - first) + 1
            if count > most:
                raise OverflowError
            terms = (value(term, {**at, k: int(first) + n}, most / count) for n in range(count))
            return math.fsum(terms) if isinstance(e, sp.Sum) else math.prod(terms)
        if isinstance(e, Where):
            return value(e.args[1 if value(e.args[0], at, most) else 2], at, most)
        return _FUNCTIONS[type(e).__name__](*(value(arg, at, most) for arg in e.args))

    try:
        return float(value(sp.S(expr), point, _MOST_TERMS))
    except (ArithmeticError, LookupError, TypeError, ValueError):
        return math.nan
