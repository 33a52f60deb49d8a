"""Discrete time: each kind of noise, against averages taken over SciPy's distributions."""

import itertools
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import ocdsl


def solve(end, *lines, x="= 1"):
    return ocdsl.parse("\n".join([f"time t in 0..{end}", f"state x {x}", "control u", *lines])).solve(
        "riccati"
    )


def by_scenarios(scenarios, step, cost, steps=3):
    """Dynamic programming on three points of each parabola, with x^2 at the end."""
    value, points = np.poly1d([1, 0, 0]), [-1, 0, 1]

    def least(x):
        means = [sum(p * (cost(x, u, w) + value(step(x, u, w))) for w, p in scenarios) for u in points]
        a, b, c = np.polyfit(points, means, 2)
        return c - b**2 / (4 * a)

    for _ in range(steps):
        value = np.poly1d(np.polyfit(points, [least(x) for x in points], 2))
    return value(1)


LAWS = {
    "normal(1, 2)": stats.norm(1, 2),
    "uniform(-1, 2)": stats.uniform(-1, 3),
    "bernoulli(0.3)": stats.bernoulli(0.3),
    "binomial(500, 0.01)": stats.binom(500, 0.01),
    "poisson(1.5)": stats.poisson(1.5),
    "beta(2, 5)": stats.beta(2, 5),
    "choice([0, 1, 4], [0.1, 0.7, 0.2])": stats.rv_discrete(values=([0, 1, 4], [0.1, 0.7, 0.2])),
}


@pytest.mark.parametrize("law", LAWS)
def test_each_law_by_its_moments(law):
    mean, sd = LAWS[law].mean(), LAWS[law].std()
    lines = (
        f"noise w ~ {law}",
        "next(x) = x/2 + w*(u + x/4 + 1)",
        "minimize total((u - w)^2 + next(x)^2) + final(x^2)",
    )

    def step(x, u, w):
        return x / 2 + w * (u + x / 4 + 1)

    exact = by_scenarios(
        [(mean - sd, 0.5), (mean + sd, 0.5)], step, lambda x, u, w: (u - w) ** 2 + step(x, u, w) ** 2
    )
    assert solve(3, *lines).objective == pytest.approx(exact, rel=1e-10)
    start = solve(1, "next(x) = x", "minimize total(u^2) + final(x^2)", x=f"~ {law}")
    assert start.objective == pytest.approx(mean**2 + sd**2)


SIGNS = [(-1, 0.5), (1, 0.5)]
PAIRS = [((a, b), p / 2) for (a, p), b in itertools.product([(0, 0.7), (1, 0.3)], (-1, 1))]


@pytest.mark.parametrize(
    ("lines", "scenarios", "step"),
    [
        (
            ("noise w ~ normal(x + u, 0.5*abs(u - 1))", "next(x) = w"),
            SIGNS,
            lambda x, u, w: x + u + w * (u - 1) / 2,
        ),
        (
            ("noise w ~ uniform(x, x + u)", "next(x) = w"),
            SIGNS,
            lambda x, u, w: x + u / 2 + w * u / math.sqrt(12),
        ),
        (("noise w ~ choice([x, u])", "next(x) = w + 1"), SIGNS, lambda x, u, w: (x if w > 0 else u) + 1),
        (("noise w ~ choice([1, 2])", "next(x) = [0.5, 2][w]*x + u"), SIGNS, lambda x, u, w: 2.0**w * x + u),
        (
            ("noise w ~ binomial(2, 0.5)", "next(x) = exp(w)*x + u"),
            [(0, 0.25), (1, 0.5), (2, 0.25)],
            lambda x, u, w: math.exp(w) * x + u,
        ),
        (
            (
                "noise lost ~ bernoulli(0.3)",
                "noise w ~ normal(1, 1)",
                "next(x) = x + (0 if lost == 1 else u*w)",
            ),
            PAIRS,
            lambda x, u, w: x + (1 - w[0]) * u * (1 + w[1]),
        ),
        (
            ("noise wild ~ bernoulli(0.3)", "noise w ~ normal(wild, 1 + 2*wild)", "next(x) = x + u + w"),
            PAIRS,
            lambda x, u, w: x + u + w[0] + (1 + 2 * w[0]) * w[1],
        ),
        (
            ("noise w[2] ~ bernoulli([0.3, 0.5])", "next(x) = x + u*max(w)"),
            PAIRS,
            lambda x, u, w: x + u * max(w[0], w[1] > 0),
        ),
    ],
)
def test_noises_that_follow_the_path_or_switch_the_dynamics(lines, scenarios, step):
    solution = solve(3, *lines, "minimize total(u^2 + next(x)^2) + final(x^2)")
    exact = by_scenarios(scenarios, step, lambda x, u, w: u**2 + step(x, u, w) ** 2)
    assert solution.objective == pytest.approx(exact, rel=1e-10)


def test_a_law_that_changes_with_time():
    solution = solve(3, "noise w ~ normal(0, t)", "next(x) = x + w", "minimize total(u^2) + final(x^2)")
    assert solution.objective == pytest.approx(6)
    assert_allclose(solution.sd["x"] ** 2, [0, 0, 1, 5])


def test_a_table_to_track_and_a_waypoint():
    objective = "minimize total(u^2 + (x - r[t + 1])^2) + at(2, 10*x^2)"
    solution = solve(3, "param r = [1, 3, 2]", "next(x) = x + u", objective)
    rows = np.array([[1, 0], [0, 1], [1, 0], [1, 1], [10**0.5, 10**0.5]])
    u, (cost,), *_ = np.linalg.lstsq(rows, [0, 0, 2, 1, -(10**0.5)])
    assert solution.objective == pytest.approx(cost)
    assert_allclose(solution["u"][:3], [*u, 0], atol=1e-12)


def test_a_free_control_reaches_its_target_exactly():
    solution = solve(5, "next(x) = 0.3*x + 0.7*u", "minimize final((x - 0.1)^2)")
    assert abs(solution.objective) <= solution.error + 1e-30 < 1e-14
    assert solution["x"][-1] == pytest.approx(0.1)


@pytest.mark.parametrize("discount", [1, 0.9])
def test_a_long_horizon_keeps_only_the_steps_that_differ(discount):
    lines = "noise w ~ normal(1, 1)", "next(x) = x + u + w"
    steady = solve(20_000, *lines, f"param g = {discount}", "minimize total(g^t*(x^2 + u^2))")
    assert len(steady.feedback.matrices) < 500
    p, a, c, values = 0, 0, 0, []
    for _ in range(20_000):
        p, a, c = discount * p, discount * a, discount * c
        p, a, c = 1 + p / (1 + p), (p + a) / (1 + p), c + 2 * p + 2 * a - (p + a) ** 2 / (1 + p)
        values.append(p + 2 * a + c)
    assert_allclose(steady.value(np.arange(20_000), 1), values[::-1], rtol=1e-10)
    assert steady.objective == pytest.approx(values[-1], rel=1e-10)


def test_a_cost_that_turns_concave_gives_its_step():
    lines = "next(x) = x + u", "minimize total(u^2) - final(x^2)/3.5"
    assert solve(3, *lines).objective == pytest.approx(-2)
    with pytest.raises(ocdsl.SolveError, match="at t = 6, ever more of 'u'"):
        solve(10, *lines)


@pytest.mark.parametrize(("horizon", "objective", "exact"), [("0..3", "total", 3), ("0..inf", "average", 1)])
def test_no_state_at_all(horizon, objective, exact):
    solution = ocdsl.parse(f"time t in {horizon} \n control u \n minimize {objective}((u - 2)^2 + 1)").solve()
    assert (solution.objective, solution.control["u"]) == pytest.approx((exact, 2))


def test_a_distant_target_is_measured_from_where_the_state_ends():
    """The first solve loses this to cancellation. The cost is that of going from 1 to 0."""
    lines = ["next(x) = x + u", "minimize total(u^2) + final((x - 1e9)^2)"]
    assert solve(4, *lines, x="= 1e9 + 1").objective == pytest.approx(1 / 5, rel=1e-6)
