"""Problems that uncontrolled paths cannot solve, the policies that come with them, and `laplace`."""

import math

import numpy as np
import pytest
from scipy import stats

import ocdsl

EFFORT = "minimize integral(u^2/2)"
SLITS = "require at(1, -6 < x < -4 or 6 < x < 8)"


def line(nu, rest):
    return ocdsl.parse(
        f"time t in [0, 1]\nstate x = 0\ncontrol u\nnoise W ~ wiener({nu})\ndx = u*dt + dW\n{rest}"
    )


def parsed(text):
    return ocdsl.parse(text.replace("; ", "\n"))


def assert_right(solution, objective, control=None):
    assert abs(solution.objective - objective) < 3 * solution.error + 1e-6 < 0.03 * abs(objective)
    if control is not None:
        assert abs(solution.control["u"] - control) < 3 * solution.control_error["u"] + 1e-5 < 0.3


@pytest.mark.parametrize(
    ("x0", "objective", "control", "routes"),
    [(0, 1.945395, -4.123520, 1), (-5, 1.104342, 0.722196, 1), (2, 2.841503, 1.210041, 2)],
)
def test_the_double_slit(problems, x0, objective, control, routes):
    solution = ocdsl.load(problems / "double_slit.oc", x0=x0).solve(seed=1, samples=50_000)
    assert_right(solution, objective, control)
    assert solution.diagnostics["routes"] >= routes
    assert solution.diagnostics["ess_fraction"] > 0.15
    # Under Euler steps even the exact policy hits the wall on 9 to 22% of the paths.
    assert solution.diagnostics["violation_fraction"] < 0.22


def test_the_double_slit_as_a_cost_that_has_no_slope(problems):
    text = (problems / "double_slit.oc").read_text().replace(SLITS, "")
    text = text.replace("+ final", "+ at(1, 0 if -6 < x < -4 or 6 < x < 8 else 1000) + final")
    assert_right(ocdsl.parse(text).solve(seed=1), 1.945395, -4.123520)


def test_without_a_guide_the_double_slit_gives_no_number(problems):
    with pytest.raises(ocdsl.SolveError, match="Uncontrolled"):
        ocdsl.load(problems / "double_slit.oc").solve(seed=1, guide="none", samples=10**5)


@pytest.mark.parametrize(
    ("nu", "rest", "objective", "control"),
    [
        (1e-4, f"{EFFORT} + final(50*(x - 10)^2)", 5000 / 101 + 5e-5 * math.log(101), 1000 / 101),
        (1e-2, f"require final(x) > 5\n{EFFORT}", -0.01 * stats.norm.logsf(50), 5.002),
        (1e-2, f"{EFFORT} - final(20 if 5 < x < 5.2 else 0)", -20 - 0.01 * stats.norm.logsf(50), 5.002),
    ],
    ids=["cost", "constraint", "reward on a plateau"],
)
def test_a_far_target_at_low_noise(nu, rest, objective, control):
    assert_right(line(nu, rest).solve("path_integral", seed=1), objective, control)


def test_a_rare_exit_at_low_noise(problems):
    problem = ocdsl.load(problems / "first_exit.oc", nu=0.01, x0=-0.2)
    assert_right(problem.solve("path_integral", seed=1), 1.2 * 2**0.5, 2**0.5)


def test_delayed_choice_keeps_both_routes(problems):
    solution = ocdsl.load(problems / "delayed_choice.oc", nu=0.02).solve(seed=1, samples=10**5)
    assert_right(solution, 0.25 - 0.02 * math.log(2) + 0.01 * math.log(4 * math.pi * 0.02))
    assert (solution["x"][-1], solution.sd["x"][-1]) == pytest.approx((0, 1), abs=0.03)


def test_the_policy_delays_the_choice(problems):
    solution = ocdsl.load(problems / "delayed_choice.oc").solve(seed=1, samples=10**4)
    t, x = np.meshgrid([0.5, 1, 1.5], [-0.5, 0.2, 0.5])
    exact = (np.tanh(x / (2 - t)) - x) / (2 - t)
    assert solution.policy(t, x[..., None])[..., 0] == pytest.approx(exact, abs=0.1)


def test_the_policy_is_optimal_for_a_quadratic_cost_and_is_saved_whole(cases, tmp_path):
    case = cases["full covariance, three states"]
    solution, exact = case.problem.solve("path_integral", seed=1), case.problem.solve("riccati")
    x = np.random.default_rng(0).standard_normal((20, 3))
    assert solution.policy(0.3, x) == pytest.approx(exact.policy(0.3, x), abs=0.03)
    figures = solution.diagnostics
    assert abs(figures["policy_cost"] - case.objective) < 3 * figures["policy_cost_error"]
    solution.save(tmp_path / "run.npz")
    assert np.array_equal(ocdsl.load_solution(tmp_path / "run.npz").policy(0.3, x), solution.policy(0.3, x))


def test_the_brownian_bridge(problems):
    solution = ocdsl.load(problems / "brownian_bridge.oc").solve(seed=1, samples=10**5)
    assert_right(solution, (1 + math.log(2 * math.pi)) / 2, -1)
    t = solution.t
    assert solution["x"] == pytest.approx(1 - t, abs=0.02)
    assert solution.sd["x"] ** 2 == pytest.approx(t * (1 - t), abs=0.02)
    assert solution.policy(0.5, [-1, 2])[:, 0] == pytest.approx([2, -4], rel=0.1)


@pytest.mark.parametrize("theta", [-1, 0.25, 1, 1.5])
def test_risk(problems, theta):
    c = 1 - theta
    objective = 1 / (2 + 2 * c) + (math.log(1 + c) / (2 * c) if c else 0.5)
    solution = ocdsl.load(problems / "risk_sensitive.oc", theta=theta).solve("path_integral", seed=1)
    assert_right(solution, objective, -1 / (1 + c))
    assert sum(solution.terms.values()) == pytest.approx(solution.objective)
    # The mean path is the closed loop's, not the one that the controller fears.
    assert solution["x"][-1] == pytest.approx((1 + c) ** (-1 / c) if c else 1 / math.e, abs=0.06)


def test_a_cost_with_no_lower_bound(problems):
    with pytest.raises(ocdsl.SolveError) as failure:
        ocdsl.load(problems / "risk_sensitive.oc", theta=3).solve("path_integral", seed=1)
    assert failure.value.status == "breakdown"
    with pytest.raises(ocdsl.SolveError) as failure:
        line(1, f"{EFFORT} - final(x^2)").solve("path_integral", seed=1)
    assert failure.value.status == "unbounded"


def test_more_routes_than_the_guide_holds_stay_within_the_error():
    problem = parsed(
        "time t in [0, 1]; state p[6] = 0; control u[6]; noise W[6] ~ wiener(0.05); dp = u*dt + dW; "
        "minimize integral(u @ u/2) + final(sum(2*(abs(p) - 1)^2))"
    )
    each = -0.05 * math.log(2 * stats.norm.cdf(8) / math.sqrt(5)) + 0.4
    solution = problem.solve("path_integral", seed=1, samples=30_000)
    assert abs(solution.objective - 6 * each) < 2 * solution.error < 0.1


def test_an_unstable_route_survives_finer_steps():
    text = (
        "time t in [0, 3]; state x = 0, v = 0, a in [-pi, pi] periodic = pi, w = 0; control u; "
        "noise W ~ wiener(0.001); let s = sin(a), c = cos(a), D = 1 + 0.3*s^2; x' = v; a' = w; "
        "dv = (0.3*s*(0.5*w^2 - 9.8*c)*dt + u*dt + dW)/D; "
        "dw = ((12.74*s - 0.15*w^2*s*c)*dt - c*(u*dt + dW))/(0.5*D); "
        "minimize integral(0.05*u^2 + x^2 + 5*(1 - c)) + final(20*(1 - c) + w^2 + v^2)"
    )
    coarse, fine = (parsed(text).solve("path_integral", seed=1, steps=n, samples=2000) for n in (128, 1024))
    assert abs(coarse.objective - fine.objective) < 2 * coarse.error < 1
    assert abs(fine["a"][-1]) < 0.2


@pytest.mark.parametrize(("T", "costs"), [(3, [-3, -1.238]), (10, [-15.238, -10])])
def test_laplace_finds_both_ways_between_two_wells(problems, T, costs):
    # At steps of 0.02, with V at the end of each, the moves cost -1.248 and -15.248: 0.01 below the limit.
    solution = ocdsl.load(problems / "two_wells.oc", x0=2, T=T).solve("laplace")
    assert solution.diagnostics["route_costs"][:2] == pytest.approx(costs, abs=1e-3)
    assert solution.objective == solution.diagnostics["route_costs"][0]
    assert abs(solution.objective - {3: -1.88138, 10: -8.50632}[T]) < 1.01 * solution.error


def test_laplace_touches_a_wall_and_blends_its_routes(problems):
    solution = ocdsl.load(problems / "double_slit.oc").solve("laplace")
    assert solution.diagnostics["route_costs"] == pytest.approx(np.array([16, 36]) * 0.105 / 1.1, abs=2e-3)
    assert np.interp(1, solution.t, solution["x"]) == pytest.approx(-4, abs=1e-3)
    blend = ocdsl.load(problems / "delayed_choice.oc", x0=0.5).solve("laplace")
    assert blend.control["u"] == pytest.approx(-0.127541, abs=1e-4)


def test_laplace_agrees_with_direct_when_the_noise_is_low():
    text = (
        "param nu = 1e-6; time t in [0, 2]; state q = 0.2, p = 0; control u; noise W ~ wiener(nu); q' = p; "
        "dp = (u - sin(q))*dt + dW; minimize integral(u^2/2 + 0.1*p^2) + final(4*(q - 2)^2) + 1"
    )
    found, exact = parsed(text).solve("laplace"), parsed(text).with_params(nu=0).solve("direct")
    assert found.objective == pytest.approx(exact.objective, rel=1e-4)
    assert found.control["u"] == pytest.approx(exact.control["u"], rel=0.01)
    assert found.terms == pytest.approx(exact.terms, rel=0.02)
