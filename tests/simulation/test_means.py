"""Problems with nothing to choose, and ψ from one long walk, beside closed forms."""

import math

import numpy as np
import pytest
from scipy import stats

import ocdsl
from ocdsl.methods.method import Run
from ocdsl.methods.sampling import Options
from ocdsl.methods.sampling.expectation import mean

WALK = "time t in [0, 1]; state x = 0; noise W; dx = dW;"
DECAY = "time t in [0, inf]; state x = 1; noise W; dx = -x*dt + dW;"
PAIR = "time t in [0, 1]; state x[2] = 0, s = 2; s' = 0; dx = dW;"
MEANS = {
    "product of functionals": (WALK + "minimize integral(x)*final(x) + at(0.3, x)*final(x) + 2", 2.8),
    "deviation and risk": (
        WALK + "minimize sqrt(4*variance(final(x))) + risk_sensitive(0.5, final(x)) + integral(t)",
        2.75,
    ),
    "family of variances": (
        PAIR + "noise W[2] ~ wiener([1, 3]); minimize sum(i*variance(final(x[i])) for i in 1..2)",
        7,
    ),
    "covariance": (PAIR + "noise W[2] ~ wiener([[1, 0.6], [0.6, 1]]); minimize final(prod(x))", 0.6),
    "covariance of the state": (PAIR + "noise W[2] ~ wiener([[s, s], [s, s]]); minimize final(prod(x))", 2),
    "growth from a random start": (
        "time t in [0, 1]; state x ~ uniform(0, 2); noise W; dx = x*dt + x/4*dW; minimize final(x)",
        math.e,
    ),
    "long-run average": (DECAY + "minimize average(x^2)", 0.5),
    "discount": (DECAY + "minimize integral(exp(-t/2)*x)", 2 / 3),
    "quick exit": (
        "time t in [0, inf]; state x = 0; noise W; dx = dW; stop when abs(x) >= 0.01; minimize final(t)",
        1e-4,
    ),
    "gambler's ruin": (
        "time t in 0..inf; state x in 0..10 = 3; noise w ~ choice([-1, 1]); next(x) = x + w;"
        "stop when x == 0 or x == 10; minimize total(1) + final(10*x)",
        51,
    ),
    "branching": (
        "time t in 0..5; state n = 10; noise w ~ poisson(1.5*n); next(n) = w; minimize final(n) + at(2, n)",
        10 * 1.5**5 + 22.5,
    ),
}


def parsed(text):
    return ocdsl.parse(text.replace("; ", "\n").replace(";", "\n"))


@pytest.mark.parametrize(("text", "exact"), MEANS.values(), ids=MEANS)
def test_the_mean_is_within_its_error(text, exact):
    solution = mean(parsed(text).model, Options(), Run(1))
    assert abs(solution.objective - exact) < 3 * solution.error < 0.03 * exact


def test_the_error_of_a_mean_is_honest():
    model = parsed(MEANS["growth from a random start"][0]).model
    found = [mean(model, Options(samples=4000, steps=64), Run(seed)) for seed in range(30)]
    misses, errors = np.array([(s.objective - math.e, s.error) for s in found]).T
    assert (abs(misses) < 2 * errors).sum() >= 27
    assert np.median(errors) < 2 * np.sqrt((misses**2).mean())


def test_a_reward_keeps_its_sign():
    solution = parsed(WALK + "maximize integral(x^2) - 3").solve("path_integral", seed=1)
    assert solution.objective == pytest.approx(-2.5, abs=3 * solution.error)
    assert solution.sd["x"][-1] == pytest.approx(1, rel=0.03)


@pytest.mark.parametrize(
    ("end", "status"),
    [("require x < 1; minimize final(x)", "infinite"), ("minimize final(log(x))", "undefined")],
)
def test_a_mean_that_does_not_exist_is_refused(end, status):
    with pytest.raises(ocdsl.SolveError) as raised:
        mean(parsed(WALK + end).model, Options(), Run(1))
    assert raised.value.status == status


def test_a_walk_gives_the_value_at_all_states(problems):
    problem = ocdsl.load(problems / "two_wells.oc")
    walked, grid = problem.solve("path_integral", walk=4_000_000, seed=1), problem.solve("linear_bellman")
    x = np.linspace(-2, 3, 11)
    assert abs(walked.objective - grid.objective) < 3 * walked.error < 0.05
    assert abs(walked.control["u"] - 0.133) < 3 * walked.control_error["u"] < 0.2
    for t in (0, 2):
        assert walked.value(t, x) == pytest.approx(grid.value(t, x), abs=0.05)
    assert walked.diagnostics["policy_cost"] == pytest.approx(grid.objective, abs=0.08)


CONTROLLED = "time t in [0, 1]; state x = 0.5; control u; noise W; dx = u*dt + dW;"
CLEAR = 2 * stats.norm.cdf(0.5) - 1


@pytest.mark.parametrize(
    ("end", "psi"),
    [
        ("require x > 0; minimize integral(u^2/2)", CLEAR),
        ("stop when x <= 0; minimize integral(u^2/2) + final(2*(x <= 0))", CLEAR + (1 - CLEAR) / math.e**2),
    ],
)
def test_a_walk_honours_walls_and_stops(end, psi):
    solution = parsed(CONTROLLED + end).solve("path_integral", walk=4_000_000, seed=1)
    assert abs(solution.objective + math.log(psi)) < 3 * solution.error < 0.1


def test_a_walk_refuses_a_problem_that_changes_with_time():
    with pytest.raises(ocdsl.ProblemError, match=r"(?s):6:.*the same at all times"):
        parsed(CONTROLLED + "minimize integral(u^2/2 + t*x^2)").solve("path_integral", walk=10_000)


def test_a_quotient_of_whole_numbers_is_exact():
    problem = ocdsl.parse("""
        param n = 49
        time t in 0..2
        state x = 0
        noise w ~ choice([49, 98])
        next(x) = w
        minimize final(1 if x/n >= 1 else 0) + final(floor(x/n) - (1 if x == 49 else 2))
    """)
    assert problem.simulate(seed=1).cost == 1
