"""Problems with real states, controls or noises, each with an answer that owes nothing to a grid."""

import math
from statistics import NormalDist

import numpy as np

_NORMAL = NormalDist()


def _house(offers: int) -> float:
    value = 0.0
    for _ in range(offers):
        value = (1 + value**2) / 2
    return value


def _bermudan() -> float:
    """A binomial tree with 500 levels between two dates."""
    dt = 1 / 2000
    up = math.exp(0.2 * dt**0.5)
    p, values = (math.exp(0.06 * dt) - 1 / up) / (up - 1 / up), np.zeros(2002)
    for level in range(2000, -1, -1):
        values = math.exp(-0.06 * dt) * (p * values[1:] + (1 - p) * values[:-1])
        if level % 500 == 0:
            values = np.maximum(values, 40 - 36 * up ** np.arange(-level, level + 1, 2))
    return float(values[0])


def _brock_mirman(a: float, b: float, k: float) -> float:
    constant = (math.log(1 - a * b) + a * b / (1 - a * b) * math.log(a * b)) / (1 - b)
    return constant + a / (1 - a * b) * math.log(k)


# By name: the statements, the optimum, and the first control if it is known.
CASES: dict[str, tuple[str, float, float | None]] = {
    "two ovens": (
        "time t in 0..2; state x = 1; control u; noise w ~ normal(0, 1); next(x) = 0.3*x + 0.7*u + w;"
        "minimize total(u^2) + final(10*(x - 5)^2)",
        48.17193994,
        1.626084214,
    ),
    "dual control": (
        "time t in 0..2; state x = 2, theta = 0; control u; noise w ~ normal(0, sqrt(0.5));"
        "noise a ~ choice([-1, 1], [(1 - tanh(theta))/2, (1 + tanh(theta))/2]);"
        "next(x) = x + a*u + w; next(theta) = theta + u*(a*u + w)/0.5; minimize total(u^2/2) + final(x^2)",
        3.484018511,
        None,
    ),
    "finite cake": (
        "time t in 3..13; state x in [0, inf] = 1; control c; next(x) = x - c; maximize total(log(c))",
        10 * math.log(0.1),
        0.1,
    ),
    "newsvendor": (
        "time t in 0..1; control q in [0, inf]; noise d ~ normal(100, 20); maximize total(4*min(q, d) - q)",
        300 - 80 * _NORMAL.pdf(_NORMAL.inv_cdf(0.75)),
        100 + 20 * _NORMAL.inv_cdf(0.75),
    ),
    "house": (
        "time t in 0..4; state offer ~ uniform(0, 1); control sell in 0..1; noise w ~ uniform(0, 1);"
        "next(offer) = w; stop when sell == 1; maximize final(offer)",
        _house(5),
        None,
    ),
    "bermudan put": (
        "time t in 0..4; state S = 36; control use in 0..1; noise z ~ normal(0, 1);"
        "next(S) = S*exp(0.01 + 0.1*z); stop when use == 1; maximize final(exp(-0.015*t)*max(40 - S, 0))",
        _bermudan(),
        0,
    ),
    "threshold": (
        "time t in 0..1; state won in 0..1 = 0; control bid in [0, 1]; noise rival ~ beta(2, 1);"
        "next(won) = 1 if bid > rival else 0; maximize total(next(won)*(1 - bid))",
        4 / 27,
        2 / 3,
    ),
    "end point": (
        "time t in 0..4; state x = 0; control u; next(x) = x + u; require final(x) == 2; minimize total(u^2)",
        1,
        0.5,
    ),
    "last chance": (
        "time t in 0..5; state x = 0; control u in [-1, 1]; next(x) = x + u; require final(x) >= 1;"
        "minimize total(x) + 20",
        16,
        -1,
    ),
    "two goods": (
        "time t in 0..2; state x = 6; control c[2] in [0, inf]; require sum(c) <= x; next(x) = x - sum(c);"
        "maximize total(log(c[1]) + 2*log(c[2]))",
        4 * math.log(2),
        1,
    ),
    "free start": (
        "time t in 0..1; state x = free; noise w ~ uniform(-1, 1); next(x) = x + w;"
        "minimize initial(x^2) + final((x - 2)^2)",
        2 + 1 / 3,
        None,
    ),
    "endless cake": (
        "time t in 0..inf; state x in [0, inf] = 1; control c in [0, inf]; next(x) = x - c;"
        "maximize total(0.9^t * (-1/c))",
        -1 / (1 - 0.9**0.5) ** 2,
        1 - 0.9**0.5,
    ),
    "brock mirman": (
        "time t in 0..inf; state k = 0.1; control c; noise z ~ normal(0, 0.1);"
        "next(k) = (k^0.3 - c)*exp(z); maximize total(0.9^t * log(c))",
        _brock_mirman(0.3, 0.9, 0.1),
        (1 - 0.27) * 0.1**0.3,
    ),
    "average": (
        "time t in 0..inf; state x = 0; control u; noise w ~ normal(0, 1); next(x) = x + u + w;"
        "minimize average(x^2 + u^2)",
        (1 + 5**0.5) / 2,
        0,
    ),
    "first passage": (
        "time t in 0..inf; state x = 0; noise w ~ uniform(0, 1); next(x) = x + w; stop when x > 1;"
        "minimize total(1)",
        math.e,
        None,
    ),
}


def text(name: str) -> str:
    return CASES[name][0].replace(";", "\n")
