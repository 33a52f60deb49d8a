"""`variational` against published values, dense quadrature, Riccati's equation and plain simulation."""

from pathlib import Path

import numpy as np
import pytest

import ocdsl
from ocdsl.methods.agents.variational.bound import Bound, Passive
from ocdsl.methods.agents.variational.motion import Motion
from ocdsl.methods.agents.variational.scope import scope
from ocdsl.methods.closed_loop import simulate

ARM = Path(__file__).parents[2] / "problems" / "arm.oc"
THREE = """
time t in [0, 1]
state x[3] = [0.1, 0.3, 0.5]
control u[3]
noise W[3] ~ wiener(0.1)
dx = u*dt + dW
let X = sum(cos(x)), Y = sum(sin(x))
minimize integral(u @ u/2) + final({})
"""
SECOND_ORDER = """
param mass = [1, 2], p = 2
time t in [1, 2.5]
state w[2] = [0.2, 0], goal = 1, q[2] = [0.3, -0.2]
control u[2]
noise W[2] ~ wiener([0.2, 0.1])
q' = w
goal' = -0.3*goal
dw[i] = (u[i]*dt + dW[i])/mass[i] + ({drive} - 0.5*w[i] - q[i])*dt for i in 1..2
maximize 3 - integral((u[1]^2 + 2*u[2]^2)/2 + 0.3*(q[1] - 1)^2 + 0.1*u[2]*w[2]) - final({end})
"""


def tip(theta):
    return np.stack([np.cos(theta).sum(axis=-1), np.sin(theta).sum(axis=-1)], axis=-1)


def test_the_three_joint_arm_has_the_known_bound():
    found = ocdsl.parse(THREE.format("5*((X - 1)^2 + (Y - 2)^2)")).solve("variational")
    assert found.objective == pytest.approx(1.659626655, abs=1e-8)
    assert found["x"][-1] == pytest.approx([0.03815953, 1.38961788, 1.63139235], abs=1e-5)
    assert found.sd["x"][-1] ** 2 == pytest.approx([0.01023704, 0.00943412, 0.00919799], rel=1e-4)
    assert found.diagnostics["expectations"] == "closed form"
    assert abs(found.diagnostics["estimate"] - 1.543829739) < 4 * found.diagnostics["gap_error"] < 0.02
    exact = np.array([0.2193047, 1.2454421, 1.6502394]) - [0.1, 0.3, 0.5]
    assert (abs(found.control["u"] - exact) < 2 * found.control_error["u"]).all()


CLOSED = [
    "(X^2 + Y^2 - 4)^2",
    "5*(sum(cos(sum(x[j] for j in 1..i)) for i in 1..3) - 1)^2"
    " + sum(sin(sum(x[j] for j in 1..i)) for i in 1..3)",
    "sum(x[i]^2*sin(2*x[i] - x[1])*exp(x[i]/3) for i in 1..3)^2 + cosh(x[1] - x[2]) + 2^x[3]",
    "sum(cos(x[i] - x[j]) for i in 1..3, j in 1..3 if i < j)^2 + sum(x)^3/50 + sum(x^4)",
]
OPEN = [
    "3*norm([X - 1, Y - 2])",
    "5*(Y - 2)^2 + 20*sum(max(0, abs(x[i]) - 0.6)^2 for i in 1..3)",
    "sum(1/sqrt(0.1 + (x[i] - x[j])^2) for i in 1..3, j in 1..3 if i < j)",
    "sum(exp(-4*(x[i] - 1)^2) for i in 1..3)^2 - Y + interp(x[1], [-1, 0, 1], [0, 1, 0.5])",
]


@pytest.mark.parametrize("cost", CLOSED + OPEN)
def test_the_bound_is_right_and_holds(cost):
    problem = ocdsl.parse(THREE.format(cost))
    found, model = problem.solve("variational", starts=4), problem.model
    terminal, start = scope(model).terminal, np.array([0.1, 0.3, 0.5])
    z = np.stack(np.meshgrid(*[np.linspace(-7, 7, 48)] * 3), axis=-1).reshape(-1, 3)
    mean, sd, weights = found["x"][-1], found.sd["x"][-1], np.exp(-(z**2).sum(axis=1) / 2)
    divergence = ((sd**2 + (mean - start) ** 2) / 2 - 0.05 * (1 + np.log(sd**2 / 0.1))).sum()
    bound = divergence + np.average(model.at({model.x[0]: mean + sd * z})(terminal), weights=weights)
    assert (found.diagnostics["expectations"] == "closed form") == (cost in CLOSED)
    assert found.objective == pytest.approx(bound, abs=1e-7 if cost in CLOSED else 2e-3)
    y = mean + 0.2 * z
    energy = model.at({model.x[0]: y})(terminal) + ((y - start) ** 2).sum(axis=1) / 2
    exact = -0.1 * np.log(np.exp(-energy / 0.1).sum() * (2.8 / 47) ** 3 / (0.2 * np.pi) ** 1.5)
    assert exact < found.objective < exact + 0.45


@pytest.mark.parametrize(
    "end",
    [
        "(sum(q*w) - goal)^2 + sum(sin(q + w))^2",
        "sum(1/abs(q[i] - q[j] + 9) for i in 1..2, j in 1..2 if i != j) + sum(log(1 + (q*w)^2))",
    ],
)
def test_gradients_match_differences(end):
    found = scope(ocdsl.parse(SECOND_ORDER.format(drive=0, end=end)).model)
    bound, motion, rng = Bound(found), Motion(found), np.random.default_rng(0)
    bound.bind(found.model.param_values)
    bound.aim(Passive.of(motion.over(1, 2), motion.kind, found), rng.normal(size=5))
    shape, step = rng.normal(size=(2, *bound.zero.shape)) * np.tri(2, 3, 1) / 3
    slope = (bound(shape + 1e-6 * step).value - bound(shape - 1e-6 * step).value) / 2e-6
    assert bound(shape).gradient @ step.ravel() == pytest.approx(slope, rel=1e-6)


@pytest.mark.parametrize("drive", ["0.4", "sin(3*t) + (1 if t > 1.77 else 0)*q[i]"])
def test_it_is_exact_when_the_end_law_is_a_factorised_gaussian(drive):
    end = "4*(q[1] - goal)^p + sum(w^2) + (q[2] + w[2] - 1)^2"
    problem = ocdsl.parse(SECOND_ORDER.format(drive=drive, end=end))
    found, exact = problem.solve("variational", starts=1), problem.solve("riccati")
    assert found.objective == pytest.approx(exact.objective, abs=2 * (found.error + exact.error))
    assert found.control["u"] == pytest.approx(exact.control["u"], abs=1e-5)
    assert found.terms == pytest.approx(exact.terms, abs=1e-5)
    t, x = np.array([1, 1.5, 2, 2.4]), np.random.default_rng(0).normal(size=(4, 5))
    x[:, 2] = np.exp(-0.3 * (t - 1))  # nothing can move the goal off its path
    assert found.policy(t, x) == pytest.approx(exact.policy(t, x), abs=2e-3)


def test_a_jump_in_the_cost_is_felt():
    found = ocdsl.parse(THREE.format("sum(2 if x[i] < 1 else 0 for i in 1..3)")).solve(
        "variational", starts=2
    )
    assert (found["x"][-1] > 1.05).all() and found.objective < 1.7


def test_many_joints_under_a_cost_with_no_closed_form():
    text = ARM.read_text().replace("alpha/2 * miss @ miss", "alpha*norm(miss)")
    found = ocdsl.parse(text).solve(starts=1)
    mean, sd = found["theta"][-1], found.sd["theta"][-1]
    ends = mean + sd * np.random.default_rng(0).normal(size=(100_000, 10))
    divergence = ((sd**2 + mean**2) / 4 - 0.05 * (1 + np.log(sd**2 / 0.2))).sum()
    bound = divergence + 10 * np.linalg.norm(tip(ends) - [3, 4], axis=1).mean()
    assert found.objective == pytest.approx(bound, abs=0.005)


def test_the_saved_policy_attains_the_bound(tmp_path):
    problem = ocdsl.load(ARM).with_params(n=6)
    problem.solve(starts=2).save(tmp_path / "arm.npz")
    found = ocdsl.load_solution(tmp_path / "arm.npz")
    runs = simulate(problem.model, found.policy, 500, 200, 1)
    assert runs.cost == pytest.approx(found.objective, abs=4 * runs.error + 0.03)


@pytest.mark.parametrize("periodic", [False, True])
def test_the_controller_steers_a_long_arm_to_a_target_that_moves(periodic):
    text = ARM.read_text().replace(
        "theta[n] =", "theta[n] in [-pi, pi] periodic =" if periodic else "theta[n] ="
    )
    controller = ocdsl.parse(text).with_params(n=200).controller(horizon="shrinking", starts=2)
    theta, rng, iterations = np.zeros(200), np.random.default_rng(0), []
    for k in range(100):
        u = controller(theta, k / 50, {"target": [60, 80] if k < 30 else [70, 60]})
        theta += u / 50 + np.sqrt(0.1 / 50) * rng.normal(size=200)
        iterations.append(controller.diagnostics["iterations"])
    assert np.linalg.norm(tip(theta) - [70, 60]) < 2
    assert np.median(iterations) <= 10


def test_the_controller_follows_params_of_the_dynamics():
    problem = ocdsl.load(ARM).with_params(n=4, target=[1, 2])
    controller, x = problem.controller(), [0.1, 0.4, 0.7, 1.0]
    controller(x)
    fresh = problem.with_params(nu=0.3).controller()(x)
    assert controller(x, params={"nu": 0.3}) == pytest.approx(fresh, abs=5e-3)
    assert controller.plan.control["u"] == pytest.approx(fresh, abs=5e-3)


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("u*dt", "(u + sin(x))*dt", "nonlinear"),
        ("u @ u/2", "u @ u/2 + X", "not quadratic"),
        ("u @ u/2", "u @ u/2 + sum(x)^2", "ties the states"),
        ("final(Y)", "final(inf if Y < 0 else 0)", "can be infinite"),
    ],
)
def test_refusals(old, new, reason):
    with pytest.raises(ocdsl.ProblemError, match=reason):
        ocdsl.parse(THREE.format("Y").replace(old, new)).solve("variational")


def test_an_unbounded_cost_is_reported():
    with pytest.raises(ocdsl.SolveError, match="without limit"):
        ocdsl.parse(THREE.format("-sum(x)^2")).solve("variational")
