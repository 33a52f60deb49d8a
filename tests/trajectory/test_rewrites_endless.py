"""Infinite horizons, against closed forms and the Riccati equation."""

import math

import numpy as np
import pytest

import ocdsl

LINE = "time t in [0, inf]; state x = 1; control u; "
# With the capital share equal to the curvature of utility, consumption is a fixed share of capital.
RAMSEY = (
    "time t in [0, inf]; state k in [0, inf] = 1; control c in [0, inf]; k' = sqrt(k) - 0.1*k - c; "
    "maximize integral(exp(-0.05*t) * 2*sqrt(c))"
)
BROCK_MIRMAN = (
    "time t in 0..inf; state k in [0, inf] = 0.1; control c in [0, inf]; next(k) = k^0.3 - c; "
    "maximize total(0.95^t * log(c))"
)
SAVED = 0.3 * 0.95


def discounted_regulator(a, rho):
    return a - rho / 2 + math.hypot(a - rho / 2, 1)


EXACT = {
    "a regulator": (LINE + "x' = u; minimize integral(x^2 + u^2)", 1),
    "an unstable plant": (LINE + "x' = 2*x + u; minimize integral(x^2 + u^2)", discounted_regulator(2, 0)),
    "a slow plant": (LINE + "x' = u/1000; minimize integral(x^2 + u^2)", 1000),
    "a nonlinear plant": (LINE + "x' = x^3 + u; minimize integral(x^2 + 2*x^4 + u^2)", 2),
    "a slow discount": (
        LINE + "x' = x + u; minimize integral(exp(-t/1000) * (x^2 + u^2 + 1))",
        discounted_regulator(1, 1e-3) + 1000,
    ),
    "Ramsey": (RAMSEY, (2 + 1 / 0.05) / math.sqrt(0.2)),
    "Brock and Mirman": (
        BROCK_MIRMAN,
        (math.log(1 - SAVED) + SAVED / (1 - SAVED) * math.log(SAVED)) / 0.05
        + 0.3 / (1 - SAVED) * math.log(0.1),
    ),
    "eating a cake": (
        "time t in [0, inf]; state w in [0, inf] = 1; control c in [0, inf]; w' = -c; "
        "maximize integral(exp(-0.1*t) * log(c))",
        10 * (math.log(0.1) - 1),
    ),
    "endless growth": (
        "time t in [0, inf]; state k in [0, inf] = 1; control c in [0, inf]; k' = 0.08*k - c; "
        "maximize integral(exp(-0.05*t) * log(c))",
        20 * math.log(0.05) + 0.03 / 0.05**2,
    ),
    "steps": (
        "time t in 0..inf; state x = 1; control u; next(x) = x + u; minimize total(x^2 + u^2)",
        0.5 + 1.25**0.5,
    ),
    "a kink": (
        "time t in [0, inf]; state x = 1; control u in [-1, 1]; x' = u; minimize integral(exp(-t) * abs(x))",
        math.exp(-1),
    ),
    "a late cost": (LINE + "x' = u; minimize integral(x^2 + u^2 + (1 if 70 < t < 72 else 0))", 3),
    "a gain from the end that must not count": (LINE + "x' = u; minimize integral(x^2 + u^2 - u)", 2),
    "a tail that fades slowly": ("time t in [0, inf]; state x = 1; x' = -x^2; minimize integral(x^3)", 0.5),
    "a limit that holds for ever": (
        "time t in [0, inf]; state x = 0; control u; x' = u; require u + x <= 1; "
        "maximize integral(exp(-t) * x)",
        0.5,
    ),
    "no control": ("time t in [0, inf]; state x = 1; x' = -x; minimize integral(exp(-t) * x)", 0.5),
}


def solve(text, method="direct"):
    return ocdsl.parse(text.replace("; ", "\n")).solve(method)


@pytest.mark.parametrize("name", EXACT)
def test_closed_forms(name):
    text, exact = EXACT[name]
    solution = solve(text)
    assert abs(solution.objective - exact) <= solution.error <= 1e-5 * max(1, abs(exact))


def test_growth_has_no_end_effect_and_its_prices_are_current():
    solution = solve(RAMSEY)
    assert solution["c"] == pytest.approx(0.2 * solution["k"], rel=2e-3)
    assert solution.costate["k"] == pytest.approx(-1 / np.sqrt(solution["c"]), rel=2e-3)
    assert not solution.variables


def test_it_agrees_with_riccati():
    text = (
        "time t in [0, inf]; state x[2] = [1, 0]; control u; x' = [x[2], x[1] + u]; "
        "minimize integral(exp(-0.1*t) * (x @ x + u^2))"
    )
    direct, riccati = solve(text), solve(text, "riccati")
    assert abs(direct.objective - riccati.objective) <= direct.error + riccati.error
    assert abs(direct.control["u"] - riccati.control["u"]) <= direct.control_error["u"] < 1e-2


def test_a_cost_that_diverges_says_so():
    with pytest.raises(ocdsl.SolveError, match=r"\(line 5\) diverges") as caught:
        solve(LINE + "x' = u - x; minimize integral((x - 1)^2 + u^2)")
    assert caught.value.status == "infinite"
