"""Horizons without end, where the optimum need not be the stabilising solution, or exist."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ocdsl

ROOT2, GOLDEN = math.sqrt(2), (1 + math.sqrt(5)) / 2


def solve(*lines):
    time = "0..inf" if any("next" in line for line in lines) else "[0, inf]"
    return ocdsl.parse("\n".join([f"time t in {time}", "state x = 1", "control u", *lines])).solve("riccati")


@pytest.mark.parametrize(
    ("lines", "exact"),
    [
        (("x' = x + u", "minimize integral(x^2 + u^2)"), 1 + ROOT2),
        (("x' = x + u", "minimize integral(x^2 + u^2) + initial(2*x)"), 3 + ROOT2),
        (("x' = x + u", "minimize integral(u^2)"), 0),
        (("x' = x + u", "minimize integral(1e-30*x^2 + u^2)"), 2),
        (("x' = u", "minimize integral((x + u)^2)"), 0),
        (("x' = u", "minimize integral((x - u)^2)"), 0),
        (("state y = 1", "x' = x + u", "y' = 2*y + u", "minimize integral(x^2 + u^2)"), 1 + ROOT2),
        (("state r = 3", "x' = u", "r' = 0", "minimize integral((x - r)^2 + u^2)"), 4),
        (("x' = u", "minimize integral((x - 3)^2 + u^2)"), 4),
        (("x' = -x + u", "minimize integral((x - 3)^2 + (u - 3)^2)"), 4 * (ROOT2 - 1)),
        (("x' = -x + u", "minimize integral(u^2 - x^2/2)"), ROOT2 / 2 - 1),
        (("x' = x + u", "maximize integral(exp(-1.5*t)*(x - u^2/2))"), 10 / 3),
        (("x' = 0.2*x", "minimize integral(exp(-t)*(x^2 + u^2))"), 1 / 0.6),
        (("x' = -x + u", "minimize integral(exp(t)*(x^2 + u^2))"), GOLDEN - 1),
        (("x' = 1e-6*u", "state y = 1", "y' = -1e6*y", "minimize integral(x^2 + 1e12*y^2 + u^2)"), 1.5e6),
        (("noise W", "dx = u*dt + dW", "minimize average(x^2 + u^2)"), 1),
        (("x' = -x + u + 2", "minimize average(x^2 + u^2)"), 2),
        (("noise W", "dx = u*dt + dW", "minimize integral(exp(-t)*(x^2 + u^2))"), 2 * (GOLDEN - 1)),
        (("noise W", "dx = u*dt + u*dW", "minimize integral(x^2)"), 1),
        (("noise W", "dx = u*dt + (x - 3)*dW", "minimize integral((x - 3)^2 + u^2)"), 4 * GOLDEN),
        (
            ("noise W", "dx = (x + u)*dt + u*dW*sqrt(0.4999)", "minimize integral(x^2 + u^2)"),
            max(np.roots([-2e-4, 2.4999, 1])),
        ),
        (
            (
                "noise W",
                "state y = 1",
                "dx = u*dt + x*dW",
                "dy = (y + x)*dt + y*dW",
                "minimize integral(x^2 + u^2)",
            ),
            GOLDEN,
        ),
        (("noise W", "state y = 1", "dx = u*dt + y*dW", "y' = -y", "minimize integral(x^2 + u^2)"), 1.5),
        (("noise W", "state y = 1", "x' = u", "dy = dW", "minimize integral(x^2 + u^2)"), 1),
        (("noise W", "dx = (-x + u)*dt + x*dW", "minimize integral(u^2 - x^2/8)"), (math.sqrt(0.5) - 1) / 2),
        (("next(x) = x + u", "minimize total(x^2 + u^2)"), GOLDEN),
        (("next(x) = 2*x + u", "minimize total(x^2)"), 1),
        (("next(x) = 2*x + u", "minimize total(u^2)"), 0),
        (("state y = 1", "next(x) = x + y", "next(y) = y + u", "minimize total(x^2)"), 5),
        (("next(x) = x + u + w", "noise w ~ normal(5, 1)", "minimize average(x^2 + u^2)"), 25 + GOLDEN),
        (("next(x) = 2*x + w*u", "noise w ~ bernoulli(0.8)", "minimize total(x^2)"), 5),
        (("next(x) = x + 1", "minimize total(0.5^t*(x + u^2))"), 4),
        (("state r = 2", "x' = -x + u", "r' = 0", "minimize average((x - r)^2 + u^2)"), 2),
        (
            ("state r = 1, s = 0", "x' = -x + u", "r' = s", "s' = -r", "minimize average((x - r)^2 + u^2)"),
            1 / 3,
        ),
        (("state r = 2", "next(x) = u", "next(r) = -r", "minimize average((x - r)^2 + u^2)"), 2),
        # These change with time.
        (("x' = u", "minimize integral((x - (t > 1000))^2 + u^2)"), 1.5),
        (("x' = u", "minimize integral(x^2 + u^2) + at(50, (x - 1)^2)"), 1 + 2 / 3),
        (("x' = u", "minimize integral(exp(-t)*((x - cos(t))^2 + (u + sin(t))^2 + 1))"), 1),
        (("x' = 0", "minimize integral(exp(-t)*x^2 + exp(-t/50)*x + u^2)"), 51),
        (("next(x) = x", "minimize total(0.9^t*(cos(pi*t)*x + u^2))"), 1 / 1.9),
    ],
)
def test_closed_forms(lines, exact):
    solution = solve(*lines)
    assert abs(solution.objective - exact) <= solution.error + 1e-12 * abs(exact)
    assert solution.error <= 1e-6 * abs(exact) + 1e-14


@pytest.mark.parametrize(
    ("lines", "status", "words"),
    [
        (
            ("state y = 1", "x' = u", "y' = 2*y", "minimize integral(x^2 + y^2 + u^2)"),
            "unstabilisable",
            "'y'",
        ),
        (("state y = 1", "x' = y", "y' = -x", "minimize integral(x^2 + u^2)"), "unstabilisable", "decay"),
        (("x' = 1", "minimize average(x^2 + u^2)"), "unstabilisable", "'x'"),
        (("noise W", "dx = dW/100", "minimize average(x^2 + u^2)"), "unstabilisable", "'x'"),
        (("x' = 0", "minimize integral(x^2 + u^2)"), "unstabilisable", "'x'"),
        (("x' = x", "minimize integral(exp(-t)*(x^2 + u^2))"), "unstabilisable", "discount"),
        (("next(x) = x", "minimize total(x^2 + u^2)"), "unstabilisable", "'x'"),
        (
            ("noise W", "dx = (x + u)*dt + 0.71*u*dW", "minimize integral(x^2 + u^2)"),
            "unstabilisable",
            "mean square",
        ),
        (
            ("noise w ~ bernoulli(0.7)", "next(x) = 2*x + w*u", "minimize total(x^2)"),
            "unstabilisable",
            "mean square",
        ),
        (("noise W", "dx = u*dt + dW", "minimize integral(x^2 + u^2)"), "infinite", "average"),
        (("noise W", "dx = u*dt + 1e-9*dW", "minimize integral((x - 3)^2 + u^2)"), "infinite", "average"),
        (
            ("noise w ~ normal(0, 1)", "next(x) = x + u + w", "minimize total(x^2 + u^2)"),
            "infinite",
            "average",
        ),
        (("x' = -x + u", "minimize integral((x - 1)^2 + u^2)"), "infinite", r"0\.5 a unit of time"),
        (("x' = -x + u", "minimize integral(u^2 - 2*x^2)"), "unbounded", "not convex"),
        (("next(x) = x/2 + u", "minimize total(u^2 - x^2/2)"), "unbounded", "not convex"),
        (("noise W", "dx = (-x + u)*dt + x*dW", "minimize integral(u^2 - x^2/2)"), "unbounded", "not convex"),
        (("x' = x + u", "maximize integral(exp(-t/2)*(x - u^2))"), "unbounded", "linear in a mode of 'x'"),
        (("x' = u", "minimize integral(x^2 - u^2)"), "unbounded", "'u'"),
        (("next(x) = x/2", "minimize total(x^2 + u)"), "unbounded", "linear in 'u'"),
        (
            ("noise W", "dx = u*dt + dW", "minimize integral((1 + exp(-t))*x^2 + u^2)"),
            "not converged",
            "average",
        ),
    ],
)
def test_failures_say_why(lines, status, words):
    with pytest.raises(ocdsl.SolveError, match=words) as failure:
        solve(*lines)
    assert failure.value.status == status


CROSS = """
param A = -{decay}*eye(3), B = [1, 0, 0], Q = [[1, 4e-16, 0], [0, 1, 0], [0, 0, 1]], N = [1, 1, 2]
time t in [0, inf]
state x[3] = 1
control u
x' = A @ x + B*u
minimize integral(x @ Q @ x + u^2 + 2*u*(N @ x))
"""


def test_an_indefinite_cross_term_is_refused_only_if_the_cost_has_no_bound():
    """Whatever is indefinite here lies in modes that no control reaches, so stable ones leave a bound."""
    assert ocdsl.parse(CROSS.format(decay=1)).solve().objective < 0
    with pytest.raises(ocdsl.SolveError, match="not convex") as failure:
        ocdsl.parse(CROSS.format(decay=1).replace("B = [1, 0, 0]", "B = [0, 0, -1]")).solve()
    assert failure.value.status == "unbounded"


def test_the_path_and_the_relative_value():
    solution = solve("noise W", "dx = u*dt + dW", "minimize average((x - 3)^2) + average(u^2)")
    t = solution.t
    assert_allclose(solution["x"], 3 - 2 * np.exp(-t))
    assert_allclose(solution.sd["u"] ** 2, (1 - np.exp(-2 * t)) / 2)
    assert_allclose(list(solution.terms.values()), 0.5)
    assert_allclose(solution.value(1e9, [3, 5]), [-0.5, 3.5])


def test_terms_that_are_infinite_alone_are_left_out():
    solution = solve("x' = u", "minimize integral(x^2 + u^2 + 1) - integral(1)")
    assert (solution.objective, solution.terms) == (pytest.approx(1), {})


def test_a_policy_that_changes_is_right_for_as_long_as_it_is_given():
    solution = solve("x' = u", "minimize integral(exp(-t)*((x - cos(t))^2 + (u + sin(t))^2))")
    t = solution.t
    assert_allclose(solution.policy(t, 0)[:, 0], (GOLDEN - 1) * np.cos(t) - np.sin(t), atol=1e-6)
    with pytest.raises(ocdsl.ProblemError, match="outside"):
        solution.policy(1.01 * t[-1], 0)
