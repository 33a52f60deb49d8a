"""The language's distributions on the graph. A draw is a function of normals, which a guide can shift."""

import math
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from functools import cache

import numpy as np
from numpy.polynomial import chebyshev

from ocdsl.model.arrays import entries, matmul, reduce_all, row
from ocdsl.model.expr import Array, Expr
from ocdsl.model.graph import (
    INF,
    ONE,
    ZERO,
    apply,
    between,
    combine,
    const,
    get,
    index,
    indices,
    reduce,
    stack,
    symbol,
    tabulate,
    where,
)
from ocdsl.model.model import Distribution, Model

_TRIES = 3  # at a gamma draw before a proposal is taken untested; all fail once in 10,000 draws at worst
_GAMMA_NORMALS = 2 * _TRIES + 2
_FEW, _MOST_COUNTED = 20, 64  # a count with a mean up to the first is inverted term by term, to the second
_HALF = Fraction(1, 2)


def normals_for(quantity: Expr, law: Distribution) -> Expr:
    """The standard normals that a draw of this quantity takes: one an element, but several for a beta."""
    extra = (2 * _GAMMA_NORMALS,) if law.name == "beta" else ()
    return symbol(f"normal {quantity.name}", "auxiliary", quantity.shape + extra)


def drawn(model: Model, law: Distribution, normals: Expr) -> Expr:
    """A draw; of a Wiener noise, over unit time. It may hold a param that `roots` gives."""
    if _correlated(law, normals):
        matrix = law.arguments[0]
        return matmul(root_symbol(normals) if matrix.constant else cholesky_entries(matrix), normals)
    over = indices(normals.shape[:-1] if law.name == "beta" else normals.shape)
    z, arguments = row(normals, *over), [row(argument, *over) for argument in law.arguments]
    if law.name in ("poisson", "binomial"):
        return tabulate(over, _count(model, z, *arguments))
    return tabulate(over, _DRAWS[law.name](z, *arguments))


def roots(model: Model) -> dict[Expr, Array]:
    """A square root of each constant covariance matrix."""
    found = {}
    for noise in model.noises:
        normals = normals_for(noise.symbol, noise.law)
        if _correlated(noise.law, normals) and noise.law.arguments[0].constant:
            values, vectors = np.linalg.eigh(model.value(noise.law.arguments[0]))
            found[root_symbol(normals)] = vectors * np.sqrt(values.clip(min=0))
    return found


def log_density(law: Distribution, value: Expr) -> Expr:
    """Of all the elements together; of the probability, where the law takes separate values."""
    over = indices(value.shape)
    arguments = [row(argument, *over) for argument in law.arguments]
    return reduce_all("sum", tabulate(over, _LOG_DENSITIES[law.name](get(value, *over), *arguments)))


def normal_cdf(z: Expr) -> Expr:
    """The lower tail has a relative error of about 1e-10."""
    near = 3 / (3 + apply("abs", z))
    series = ZERO
    for coefficient in _tail_series():
        series = series * (2 * near - 1) + coefficient
    tail = apply("exp", -(z**2) / 2) * near * series
    return where(apply("lt", z, 0), tail, 1 - tail)


@cache
def _tail_series() -> list[float]:
    def smooth(s: Array) -> Array:
        near = (s + 1) / 2
        z = np.minimum(3 / near - 3, 37)
        return np.array([math.erfc(v / math.sqrt(2)) * math.exp(v * v / 2) for v in z] / (2 * near))

    s = np.cos(np.linspace(0, 2.55, 200))  # as far as erfc stays a normal number
    return [float(c) for c in chebyshev.cheb2poly(chebyshev.chebfit(s, smooth(s), 13))[::-1]]


def _correlated(law: Distribution, normals: Expr) -> bool:
    return law.name == "wiener" and law.arguments[0].shape != normals.shape


def root_symbol(normals: Expr) -> Expr:
    return symbol(f"root {normals.name}", "param", normals.shape * 2)


def cholesky_entries(matrix: Expr) -> Expr:
    """Written out, for a matrix that may be singular."""
    order = matrix.shape[0]
    lower = [[ZERO] * order for _ in range(order)]
    for i in range(order):
        for j in range(i + 1):
            rest = apply("add", get(matrix, i + 1, j + 1), *(-lower[i][k] * lower[j][k] for k in range(j)))
            pivot = lower[j][j]
            lower[i][j] = (
                apply("sqrt", apply("max", rest, 0))
                if i == j
                else where(apply("lt", 0, pivot), rest / pivot, 0)
            )
    return stack([entry for line in lower for entry in line], matrix.shape)


def _choice(z: Expr, values: Expr, chances: Expr) -> Expr:
    k, j = index(1, values.shape[0] - 1, "k"), index(1, values.shape[0], "j")
    below = reduce("sum", [j], where(apply("le", j, k), get(chances, j), ZERO))
    return get(values, 1 + reduce("sum", [k], apply("lt", below, normal_cdf(z))))


def _beta(normals: Expr, a: Expr, b: Expr) -> Expr:
    z = entries(normals)
    return 1 / (1 + apply("exp", _log_gamma_draw(z[_GAMMA_NORMALS:], b) - _log_gamma_draw(z, a)))


def _log_gamma_draw(z: Sequence[Expr], shape: Expr) -> Expr:
    """Marsaglia and Tsang (2000): a draw of the next shape up, by rejection, and then scaled down."""
    d = shape + Fraction(2, 3)
    bases = [1 + z[k] / apply("sqrt", 9 * d) for k in range(_TRIES + 1)]
    logs = [3 * apply("log", apply("max", base, 1e-9)) for base in bases]
    chosen = logs[-1]
    for k in reversed(range(_TRIES)):
        chance = apply("exp", z[k] ** 2 / 2 + d * (1 - bases[k] ** 3 + logs[k]))
        chosen = where(apply("lt", normal_cdf(z[_TRIES + 1 + k]), chance), logs[k], chosen)
    return apply("log", d) + chosen + apply("log", normal_cdf(z[_GAMMA_NORMALS - 1])) / shape


def _count(model: Model, z: Expr, n: Expr, p: Expr | None = None) -> Expr:
    """A binomial count, or with no `p` a Poisson one of mean `n`."""
    if p is None:
        return _inverted(model, z, n, ZERO, apply("exp", -n), lambda k: n / (k + 1))
    turned, rare = apply("lt", _HALF, p), apply("min", p, 1 - p)
    odds = rare / (1 - rare)
    count = _inverted(
        model, where(turned, -z, z), n * rare, rare, (1 - rare) ** n, lambda k: odds * (n - k) / (k + 1)
    )
    count = apply("min", count, n)
    return where(turned, n - count, count)


def _inverted(model: Model, z: Expr, mean: Expr, p: Expr, first: Expr, ratio: Callable[[int], Expr]) -> Expr:
    """The quantile at z of a count, given the chance of 0 and the ratio of each next chance to the last."""
    means = model.value(mean) if mean.constant else np.array([0, np.inf])
    if means.min() > _FEW:
        return _large_count(z, mean, p)

    def passed() -> Iterator[Expr]:
        u, chance, total = normal_cdf(z), first, first
        for k in range(_MOST_COUNTED if means.max() > _FEW / 5 else _MOST_COUNTED // 2):
            # Rounding may leave the total short of 1, so a count also needs a chance of its own.
            chance = chance * ratio(k)
            yield apply("and", apply("lt", total, u), apply("lt", 1e-14, chance))
            total = total + chance

    small = apply("add", *passed())
    return small if means.max() <= _FEW else where(apply("le", mean, _FEW), small, _large_count(z, mean, p))


def _large_count(z: Expr, mean: Expr, p: Expr) -> Expr:
    """Cornish and Fisher's expansion to the third order, with Sheppard's correction for the rounding."""
    variance = mean * (1 - p)
    sd, pq = apply("sqrt", variance - Fraction(1, 12)), p * (1 - p)
    a = variance * (1 - 2 * p) / sd**3
    b = (variance * (1 - 6 * pq) + Fraction(1, 120)) / sd**4
    c = variance * (1 - 2 * p) * (1 - 12 * pq) / sd**5
    w = z + a * (z**2 - 1) / 6 + b * (z**3 - 3 * z) / 24 - a**2 * (2 * z**3 - 5 * z) / 36
    w += c * (z**4 - 6 * z**2 + 3) / 120 - a * b * (z**4 - 5 * z**2 + 2) / 24
    w += a**3 * (12 * z**4 - 53 * z**2 + 17) / 324
    return apply("max", apply("floor", mean + sd * w + _HALF), 0)


_DRAWS: dict[str, Callable[..., Expr]] = {
    "wiener": lambda z, variance: apply("sqrt", variance) * z,
    "normal": lambda z, mean, sd: mean + sd * z,
    "uniform": lambda z, a, b: a + (b - a) * normal_cdf(z),
    "bernoulli": lambda z, p: where(apply("lt", normal_cdf(-z), p), ONE, ZERO),
    "choice": _choice,
    "beta": _beta,
}


def _log_factorial(x: Expr) -> Expr:
    """Stirling's series, six steps further up."""
    y = x + 7
    series = (
        Fraction(1, 12) - (Fraction(1, 360) - (Fraction(1, 1260) - 1 / (1680 * y**2)) / y**2) / y**2
    ) / y
    steps = combine("mul", [(x + k) / y for k in range(1, 7)])
    return (x + _HALF) * apply("log", y) - y + math.log(2 * math.pi) / 2 + series - apply("log", steps)


def _times_log(count: Expr, chance: Expr) -> Expr:
    return where(apply("eq", count, 0), ZERO, count * apply("log", chance))


def _counts(x: Expr, most: Expr) -> Expr:
    return apply("and", between(x, 0, most), apply("eq", x, apply("floor", x)))


def _log_binomial(x: Expr, n: Expr, p: Expr) -> Expr:
    ways = ZERO if n is ONE else _log_factorial(n) - _log_factorial(x) - _log_factorial(n - x)
    return where(_counts(x, n), ways + _times_log(x, p) + _times_log(n - x, 1 - p), -INF)


def _log_beta(x: Expr, a: Expr, b: Expr) -> Expr:
    scale = _log_factorial(a + b - 1) - _log_factorial(a - 1) - _log_factorial(b - 1)
    return where(between(x, 0, 1), scale + _times_log(a - 1, x) + _times_log(b - 1, 1 - x), -INF)


def _log_choice(x: Expr, values: Expr, chances: Expr) -> Expr:
    k = index(1, values.shape[0], "k")
    return apply("log", reduce("sum", [k], where(apply("eq", get(values, k), x), get(chances, k), ZERO)))


_LOG_DENSITIES: dict[str, Callable[..., Expr]] = {
    "normal": lambda x, mean, sd: (
        -(((x - mean) / sd) ** 2) / 2 - apply("log", sd * const(math.sqrt(2 * math.pi)))
    ),
    "uniform": lambda x, a, b: where(between(x, a, b), -apply("log", b - a), -INF),
    "bernoulli": lambda x, p: _log_binomial(x, ONE, p),
    "binomial": _log_binomial,
    "poisson": lambda x, rate: where(_counts(x, INF), _times_log(x, rate) - rate - _log_factorial(x), -INF),
    "beta": _log_beta,
    "choice": _log_choice,
}
