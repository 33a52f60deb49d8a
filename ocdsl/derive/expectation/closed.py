"""The mean of a product of jointly normal forms, and of their exponentials, sines and cosines.

A weight exp(w) shifts the mean of each form by its covariance with w, which may be complex. What is left is a
moment of normals, by Isserlis's recursion.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from functools import cache

from ocdsl.derive.expectation.terms import is_affine
from ocdsl.model.expr import Expr
from ocdsl.model.graph import ONE, ZERO, apply

_Combination = Mapping[Expr, int]  # of affine forms
_Complex = tuple[Expr, Expr]


def is_closed(factor: Expr) -> bool:
    return is_affine(factor.args[0] if factor.op in ("exp", "sin", "cos") else factor)


def closed_form(
    factors: Sequence[Expr], mean: Callable[[Expr], Expr], covariance: Callable[[Expr, Expr], Expr]
) -> Expr:
    plain = tuple(f for f in factors if is_affine(f))
    growth = Counter(f.args[0] for f in factors if f.op == "exp")
    waves = [f for f in factors if f.op in ("sin", "cos")]

    def centre(a: _Combination) -> Expr:
        return apply("add", ZERO, *(k * mean(form) for form, k in a.items()))

    def between(a: _Combination, b: _Combination) -> Expr:
        return apply("add", ZERO, *(j * k * covariance(f, g) for f, j in a.items() for g, k in b.items()))

    total = []
    for (pairs, quarters), share in _cosines(waves).items():
        phase = dict(pairs)
        size = apply("exp", centre(growth) + (between(growth, growth) - between(phase, phase)) / 2)
        angle = centre(phase) + between(growth, phase)
        shifted = {f: (mean(f) + between({f: 1}, growth), between({f: 1}, phase)) for f in plain}
        real, imaginary = _isserlis(plain, shifted, covariance)
        cos, sin = apply("cos", angle), apply("sin", angle)
        if quarters % 2:
            cos, sin = -sin, cos
        total.append((-share if quarters > 1 else share) * (size * (cos * real - sin * imaginary)))
    return apply("add", ZERO, *total)


def _cosines(waves: Sequence[Expr]) -> dict[tuple[tuple[tuple[Expr, int], ...], int], Fraction]:
    """Their product as a sum of cosines: each of a combination plus some quarter turns, with its share."""
    found: dict[tuple[tuple[tuple[Expr, int], ...], int], Fraction] = {}
    for signs in itertools.product((1, -1), repeat=len(waves)):
        weights = Counter[Expr]()
        for sign, wave in zip(signs, waves, strict=True):
            weights[wave.args[0]] += sign
        quarters = -sum(sign for sign, wave in zip(signs, waves, strict=True) if wave.op == "sin")
        flip = next((1 if k > 0 else -1 for k in weights.values() if k), 1)  # the cosine is even
        key = tuple((form, flip * k) for form, k in weights.items() if k), flip * quarters % 4
        found[key] = found.get(key, 0) + Fraction(1, 2 ** len(waves))
    return found


def _isserlis(
    forms: tuple[Expr, ...], means: Mapping[Expr, _Complex], covariance: Callable[[Expr, Expr], Expr]
) -> _Complex:
    @cache
    def moment(left: tuple[Expr, ...]) -> _Complex:
        if not left:
            return ONE, ZERO
        first, rest = left[0], left[1:]
        (a, b), (c, d) = means[first], moment(rest)
        real, imaginary = a * c - b * d, a * d + b * c
        for other, count in Counter(rest).items():
            k = rest.index(other)
            c, d = moment(rest[:k] + rest[k + 1 :])
            weight = count * covariance(first, other)
            real, imaginary = real + weight * c, imaginary + weight * d
        return real, imaginary

    return moment(forms)
