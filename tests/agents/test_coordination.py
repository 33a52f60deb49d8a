"""`coordination` against enumeration, published values, closed forms and plain sampling."""

import itertools
import pickle
from pathlib import Path

import numpy as np
import pytest
from scipy.special import logsumexp
from scipy.stats import multivariate_normal, norm

import ocdsl

PROBLEMS = Path(__file__).parents[2] / "problems"
X0 = [-0.6, -0.1, 0.2, 0.9]
EXACT = [-0.08999851566, -0.1409419983, 0.0009610925443, -0.1263164923]


def line(**params):
    return ocdsl.load(PROBLEMS / "agents_on_a_line.oc").with_params(**{"x0": X0, **params})


def enumerated(logs, end_cost, temperature):
    """The objective and the marginals, from log weights by agent and target."""
    logs = np.asarray(logs)
    choices = np.array(list(itertools.product(*(range(len(row)) for row in logs))))
    scores = logs[range(len(logs)), choices].sum(axis=1) - np.array([*map(end_cost, choices)]) / temperature
    chances = np.exp(scores - logsumexp(scores))
    return -temperature * logsumexp(scores), np.array([np.bincount(c, chances) for c in choices.T])


def crowding(wanted):
    return lambda choice: ((np.bincount(choice, minlength=len(wanted)) - wanted) ** 2).sum()


@pytest.mark.parametrize(
    ("inference", "control"),
    [
        ("exact", EXACT),
        ("bp", [-0.1564152732, -0.2133471636, 0.09251932867, -0.06832619141]),
        ("mean_field", [-0.3153991243, -0.5745185707, 0.4873116903, 0.04707522161]),
    ],
)
def test_four_agents_on_a_line(inference, control):
    solution = line().solve("coordination", inference=inference)
    np.testing.assert_allclose(solution.control["u"], control, atol=1e-6)
    assert abs(solution.objective - 3.664825417) <= solution.error + 1e-9
    assert (abs(solution.control["u"] - EXACT) <= solution.control_error["u"] + 1e-9).all()
    assert solution.diagnostics["exact"] == (inference == "exact") != ("approximation" in solution.notes[0])


def test_the_policy_the_value_and_the_controller_at_another_state(tmp_path):
    problem, x, z = line(nu=0.5), np.array([0.3, 0.4, -0.2, 0.5]), np.array([-1, 1])
    value, chances = enumerated(norm.logpdf(z, x[:, None], np.sqrt(0.5 * 0.6)), crowding([2, 2]), 0.5)
    solution = problem.solve()
    assert solution.method == "coordination"
    assert "4 independent agents with up to 2 targets" in solution.problem_class
    assert solution.value(0.4, x) == pytest.approx(value)
    control = (chances @ z - x) / 0.6
    np.testing.assert_allclose(pickle.loads(pickle.dumps(solution)).policy(0.4, x), control)
    controller = problem.controller("coordination", horizon="shrinking")
    np.testing.assert_allclose(controller(x, 0.4), control)
    np.testing.assert_allclose(controller.plan["x"][-1], chances @ z)
    moved = enumerated(norm.logpdf(2 * z, x[:, None], np.sqrt(0.3)), crowding([2, 2]), 0.5)[1]
    np.testing.assert_allclose(controller(x, 0.4, {"z": 2 * z}), (moved @ (2 * z) - x) / 0.6)
    solution.save(tmp_path / "agents.npz")
    assert ocdsl.load_solution(tmp_path / "agents.npz").objective == solution.objective


def test_the_closed_loop_ends_on_the_targets():
    runs = line(nu=0.1).simulate(runs=2, seed=1)
    np.testing.assert_allclose(np.sort(runs.trajectory["x"][-1]), [-1, -1, 1, 1], atol=0.15)


def test_unlike_double_integrators_in_the_plane():
    solution = ocdsl.parse("""
        param m = [1, 2, 0.5], z = [[1, 0], [0, 1]], wind = [0.3, -0.2], start = [[0, 0], [1, 1], [-1, 0]]
        time t in [1, 3]
        state v[3, 2] = 0.1, p[3, 2] = start
        control f[3, 2]
        noise W[3, 2] ~ wiener(0.5)
        p[a]' = v[a] + wind for a in 1..3
        dv[a] = (f[a]*dt + dW[a]) / m[a] for a in 1..3
        require final(p[a]) in {z} for a in 1..3
        maximize 7 - integral(sum(f^2) + t) - final(sum(p[a] == p[b] for a in 1..3, b in 1..3 if a < b))
    """).solve()
    z, start, m = np.eye(2), np.array([[0, 0], [1, 1], [-1, 0]]), np.array([1, 2, 0.5])
    misses, variances = z - (start + 2 * np.array([0.4, -0.1]))[:, None], 0.5 * 8 / 3 / m**2
    logs = [
        multivariate_normal.logpdf(miss, cov=v * np.eye(2)) for miss, v in zip(misses, variances, strict=True)
    ]
    value, chances = enumerated(logs, lambda c: sum(a == b for a, b in itertools.combinations(c, 2)), 1)
    assert solution.objective == pytest.approx(7 - 4 - value, abs=1e-9)
    np.testing.assert_allclose(
        solution.control["f"], np.einsum("aj,ajk->ak", chances, misses) * m[:, None] * 3 / 4
    )
    np.testing.assert_allclose(solution["p"][-1], chances @ z)
    np.testing.assert_allclose(solution.sd["p"][-1], np.sqrt(chances * (1 - chances)))


PAIR = """
time t in [0, 1]
state x = 0.2, y = -0.4
control u, v
noise V, W
dx = ({drift} + u)*dt + dV
dy = v*dt + dW
require final(x) in {{-1, 1}}, final(y) in {{-1, 1}}, final(x) != final(y)
minimize integral(u^2/2 + v^2/2 + {cost})
"""


def pair_value(logs):
    other = norm.logpdf([-1, 1], -0.4, 1)
    return enumerated([logs, other], lambda c: np.inf if c[0] == c[1] else 0, 1)[0]


@pytest.mark.parametrize("omega", [2, 900])
def test_a_quadratic_running_cost_against_mehlers_kernel(omega):
    z, log_sinh = np.array([-1, 1]), omega + np.log1p(-np.exp(-2 * omega)) - np.log(2)
    exponent = (0.04 + 1) / np.tanh(omega) - 2 * 0.2 * z * np.exp(-log_sinh)
    logs = (np.log(omega / (2 * np.pi)) - log_sinh - omega * exponent) / 2
    solution = ocdsl.parse(PAIR.format(drift=0, cost=f"{omega}^2*x^2/2")).solve()
    assert solution.objective == pytest.approx(pair_value(logs), rel=1e-10)


def test_coefficients_that_change_with_time():
    solution = ocdsl.parse(PAIR.format(drift="x/(1 + t) + 1 + t", cost="u*0")).solve()
    expected = pair_value(norm.logpdf([-1, 1], 2 * 1.2, np.sqrt(2)))
    assert abs(solution.objective - expected) <= solution.error < 1e-5


def test_a_short_gust_is_not_missed():
    solution = ocdsl.parse(PAIR.format(drift="(50 if 0.402 < t < 0.404 else 0)", cost=0)).solve()
    assert solution.objective == pytest.approx(pair_value(norm.logpdf([-1, 1], 0.3, 1)), abs=1e-10)


def test_an_end_cost_on_a_state_that_no_target_fixes():
    solution = ocdsl.parse("""
        time t in [0, 1]
        state x[2] = [0, 0.5], v[2] = 0
        control u[2]
        noise W[2]
        x' = v
        dv = u*dt + dW
        require final(x[a]) in {0, 1} for a in 1..2
        minimize integral(u @ u/2) + final(2*v @ v + x[1]*x[2])
    """).solve()
    covariance = [[1 / 3, 1 / 2], [1 / 2, 1 + 1 / 4]]
    logs = [[multivariate_normal.logpdf([z - x, 0], cov=covariance) for z in (0, 1)] for x in (0, 0.5)]
    value, _ = enumerated(np.array(logs) + np.log(2 * np.pi / 4) / 2, np.prod, 1)
    assert solution.objective == pytest.approx(value, abs=1e-10)


def test_a_nonlinear_drift_against_benes_density():
    z = np.array([-1, 1])
    logs = norm.logpdf(z, 0.2, 1) + np.log(np.cosh(2 * z) / np.cosh(0.4)) - 2
    solution = ocdsl.parse(PAIR.format(drift="2*tanh(2*x)", cost=0)).solve(seed=1)
    assert abs(solution.objective - pair_value(logs)) < 2 * solution.error < 0.15
    chances = enumerated([logs, norm.logpdf(z, -0.4, 1)], lambda c: np.inf if c[0] == c[1] else 0, 1)[1]
    control = chances[0] @ z - 0.2 - 2 * np.tanh(0.4)
    assert abs(solution.control["u"] - control) < 2 * solution.control_error["u"] < 0.4


def test_a_gain_that_depends_on_the_state_against_the_lognormal_density():
    text = PAIR.format(drift=0, cost=0).replace("(0 + u)*dt + dV", "x*u*dt + x*dV")
    solution = ocdsl.parse(text.replace("(x) in {-1, 1}", "(x) in {0.1, 1}")).solve(seed=1, samples=64)
    z = np.array([0.1, 1])
    logs = [norm.logpdf(np.log(z), np.log(0.2) - 0.5, 1) - np.log(z), norm.logpdf([-1, 1], -0.4, 1)]
    value, _ = enumerated(logs, lambda c: np.inf if c.all() else 0, 1)
    assert abs(solution.objective - value) < solution.error + 1e-4 < 0.02


def test_targets_open_to_some_agents_and_parts_with_none():
    solution = ocdsl.parse("""
        param z = [-1, 0, 2], open = [[1, 1, 0], [0, 1, 1], [1, 1, 1]], r = [1, 2, 4]
        time t in [0, 1]
        state x[3] = 0, y = 0.5, clock = 0
        control u[3], w
        noise W[3] ~ wiener(1/r), V
        dx = u*dt + dW
        dy = (w - y)*dt + dV
        clock' = 1
        require any(open[a, j] == 1 and final(x[a]) == z[j] for j in 1..3) for a in 1..3
        require sum(final(x[a]) == z[j] for a in 1..3) <= 1 for j in 1..3
        minimize integral(sum(r*u^2)/2 + w^2/2 + clock) + final((y - 1)^2 + x[1] + t) + initial(y)
    """).solve()
    z, spreads = np.array([-1, 0, 2]), np.sqrt([[1], [0.5], [0.25]])
    logs = np.where([[1, 1, 0], [0, 1, 1], [1, 1, 1]], norm.logpdf(z, 0, spreads), -np.inf)
    value, _ = enumerated(logs, lambda c: z[c[0]] if len(set(c)) == 3 else np.inf, 1)
    free = -np.log(np.sqrt(np.pi) * norm.pdf(1, 0.5 / np.e, np.sqrt(1 - np.exp(-2) / 2)))
    assert solution.objective == pytest.approx(value + free + 2, abs=1e-10)


def test_vehicles_against_an_exact_integral_over_their_speeds():
    """Given its heading, a vehicle's end point is Gaussian, so only the heading needs sampling."""
    solution = ocdsl.load(PROBLEMS / "vehicles.oc").with_params(n=2).solve(seed=1)
    steps, nu, rng = 40, 0.05, np.random.default_rng(0)
    h = 2 / steps
    turns = rng.standard_normal((40_000, steps)) * np.sqrt(nu * h)
    heading = turns.cumsum(axis=1) - turns / 2
    ways = h * np.stack([np.cos(heading), np.sin(heading)], axis=1)
    reach = ways[..., ::-1].cumsum(axis=2)[..., ::-1] - ways / 2
    covariance = nu * h * reach @ reach.mT
    logs = np.empty((2, 2))
    for (a, start), (j, target) in itertools.product(enumerate([0, 0.4]), enumerate([-0.5, 0.5])):
        miss = (np.array([3, target - start]) - ways.sum(axis=2))[..., None]
        square = (miss.mT @ np.linalg.solve(covariance, miss))[:, 0, 0]
        logs[a, j] = logsumexp(-(square + np.linalg.slogdet(2 * np.pi * covariance)[1]) / 2) - np.log(
            len(turns)
        )
    value, chances = enumerated(logs, lambda c: crowding([1, 1])(c) / 10, nu)
    assert abs(solution.objective - value) < 3 * solution.error + 0.004
    np.testing.assert_allclose(solution.diagnostics["marginals"], chances, atol=0.02)


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("dy = v*dt", "dy = (v + x)*dt", "ties the states together"),
        ("control u, v", "control u in [-1, 1]\ncontrol v", "bounded"),
        ("y = -0.4", "y in [-2, 2] periodic = 0", "fixes the periodic state"),
        ("v^2/2", "v^2/2 + (inf if x > 1.2 else 0)", "a test or a jump"),
        ("v^2/2", "v^2", "one λ must fit both"),
        ("final(y) in {-1, 1}", "final(y) > 0", "no target fixes"),
        ("final(y) in {-1, 1}", "at(0.5, y) == 0", "before its end"),
        ("final(x) != final(y)", "final(x) == 3", "no target that meets"),
    ],
)
def test_refusals(old, new, reason):
    with pytest.raises(ocdsl.ProblemError, match=reason):
        ocdsl.parse(PAIR.format(drift=0, cost=0).replace(old, new)).solve("coordination")


def test_the_derivation_has_the_factorised_law():
    derivation = line().derive("parts")
    assert "4 parts" in derivation.text()
    assert "x[4] and u[4]" in derivation.text()
    assert derivation.results == ("end_law", "part_slope")
    assert r"\prod" in derivation.latex()
