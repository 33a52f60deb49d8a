"""Model-predictive control by `direct`, in closed loop."""

import casadi
import numpy as np
import pytest

import ocdsl


@pytest.fixture
def builds(monkeypatch):
    """An entry for each solver that is built."""
    found, real = [], casadi.nlpsol
    monkeypatch.setattr(casadi, "nlpsol", lambda *args: found.append(1) or real(*args))
    return found


def advanced(rate, x, dt):
    a = rate(x)
    b = rate(x + dt / 2 * a)
    c = rate(x + dt / 2 * b)
    return x + dt / 6 * (a + 2 * b + 2 * c + rate(x + dt * c))


def coasted(x, u, dt):
    return advanced(lambda y: np.array([y[1], u[0]]), x, dt)


CART = """
    param goal = 0, twice = 2*goal, most = 50, T = 4
    time t in [0, T]
    state x = 1, v = 0
    control u in [-most, most]
    x' = v
    v' = u
    minimize integral(9*(x - twice/2)^2 + u^2)"""


def test_it_swings_a_pendulum_up_and_builds_once(builds):
    controller = ocdsl.parse("""
        time t in [0, 4]
        state a = 0.1, w = 0
        control u in [-0.7, 0.7]
        a' = w
        w' = u - sin(a)
        guess a = pi*t/4
        minimize integral(1 + cos(a) + 0.05*w^2 + 0.05*u^2)""").controller(horizon=8)
    x, iterations = np.array([0.1, 0]), []
    for k in range(70):
        (u,) = controller(x, 0.2 * k)
        if not k:
            builds.clear()
        iterations.append(controller.diagnostics["iterations"])
        x = advanced(lambda y, u=u: np.array([y[1], u - np.sin(y[0])]), x, 0.2)
    assert [np.cos(x[0]), x[1]] == pytest.approx([-1, 0], abs=1e-3)
    assert not builds
    assert np.median(iterations) < 8


def test_it_follows_a_moving_goal_and_its_derived_param(builds):
    controller, x = ocdsl.parse(CART).controller("direct"), np.array([1.0, 0])
    controller(x, params={"goal": 0, "most": 50})
    builds.clear()
    for k in range(50):
        u = controller(x, 0.1 * k, {"goal": min(k / 5, 2), "most": 1 + k / 50})
        assert abs(u[0]) <= 1 + k / 50
        x = coasted(x, u, 0.1)
    assert (x, builds) == (pytest.approx([2, 0], abs=0.1), [])
    assert controller.plan.t[[0, -1]] == pytest.approx([4.9, 8.9])
    assert not controller.plan.variables
    assert controller([0, 0]) == pytest.approx([0], abs=1e-6)


LINEAR = "param s = 0, T = 4\nstate x = 1, v = 0\ncontrol u\n"
TRACKING = {
    "continuous": "time t in [s, T]\nx' = v\nv' = u - x\n"
    "minimize integral(400*(x - sin(t))^2 + u^2) + final(v^2)",
    "discrete": "time t in s..T\nnext(x) = x + v\nnext(v) = u - x\n"
    "maximize -total((x - t)^2 + u^2) - final(v^2)",
}


@pytest.mark.parametrize("horizon", [None, 2, "shrinking"])
@pytest.mark.parametrize("kind", TRACKING)
def test_it_agrees_with_riccati_over_its_window(kind, horizon):
    problem = ocdsl.parse(LINEAR + TRACKING[kind])
    controller = problem.controller("direct", horizon=horizon)
    for t, x in ((0, [1, 0]), (1, [0.5, 2]), (3, [-1, 1])):
        end = 4 if horizon == "shrinking" else t + (horizon or 4)
        expected = problem.with_params(s=t, T=end).solve("riccati").policy(t, x)
        assert controller(x, t) == pytest.approx(expected, rel=1e-3, abs=1e-6)


def test_an_endless_discounted_problem_at_late_times():
    problem = ocdsl.parse(
        "time t in [0, inf]\nstate x = 0\ncontrol u\nx' = x + u\nminimize integral(exp(-t)*(x^2 + u^2))"
    )
    controller = problem.controller(horizon=10)
    controller(0.0)
    for t in (0, 5, 40, 41):
        assert controller(2.0, t) == pytest.approx([-(1 + 5**0.5)], rel=1e-4)


@pytest.mark.parametrize("limit", ["x <= 1", "x^3 <= 1"])
def test_a_state_just_beyond_its_limit_comes_back(limit, builds):
    problem = ocdsl.parse(f"{CART}\nrequire {limit}", most=2)
    controller, x = problem.controller(), np.array([1.01, 0.05])
    for k in range(30):
        x = coasted(x, controller(x, params={"goal": 1.2}), 0.05)
        assert x[0] < 1.04
        if not k:
            assert controller.diagnostics["leeway"] > 0
            builds.clear()
    assert (x[0], builds) == (pytest.approx(1, abs=6e-3), [])


def test_a_failed_step_leaves_it_usable():
    controller = ocdsl.parse(f"{CART}\nrequire final(x) == 0", most=1).controller(steps=4)
    before = controller([1, 0])
    with pytest.raises(ocdsl.SolveError, match="line 9") as caught:
        controller([100, 0])
    assert caught.value.status == controller.diagnostics["status"] == "infeasible"
    assert controller.plan["x"][0] == 1
    assert controller([1, 0]) == pytest.approx(before, abs=1e-5)
    controller.reset()
    assert controller.plan is None
    assert controller([1, 0]) == pytest.approx(before, abs=1e-5)


def test_a_free_end_time_is_chosen_at_each_step():
    text = "variable T in [0, 20]\ntime t in [0, T]\nstate x = 1\ncontrol u\nx' = u\nrequire final(x) == 0\n"
    controller = ocdsl.parse(text + "minimize T + integral(u^2/4)").controller()
    for t, x in ((0, 1), (0.25, 0.7), (3, 2)):
        assert controller(x, t) == pytest.approx([-2], abs=1e-5)
        assert controller.plan["T"] == pytest.approx(t + x / 2, abs=1e-5)


def test_params_that_set_an_index_a_branch_or_a_constraints_time():
    controller = ocdsl.parse(
        """
        param k = 1, goals = [1, 2, 3], flip = 0
        time t in 0..1
        state x = 0
        control u
        next(x) = u
        require t < 5 or x + u <= -9
        minimize final((x - (-1 if flip > 0 else 1)*goals[k])^2)"""
    ).controller()
    for params, expected in (({}, 1), ({"k": 3}, 3), ({"k": 2, "goals": [4, 5, 6]}, 5), ({"flip": 1}, -1)):
        assert controller(0, params=params) == pytest.approx([expected], abs=1e-6)
    assert controller(0, t=5) == pytest.approx([-9], abs=1e-6)


def test_an_absolute_cost_gives_a_dead_zone(builds):
    text = "param goal = 0\ntime t in 0..1\nstate x = 0\ncontrol u\nnext(x) = x + u\n"
    controller = ocdsl.parse(text + "minimize total(abs(u)) + final((x - goal)^2)").controller()
    controller(1, params={"goal": 0})
    builds.clear()
    found = [controller(1, params={"goal": goal})[0] for goal in (3, 1.2, -1)]
    assert (found, builds) == (pytest.approx([1.5, 0, -1.5], abs=1e-6), [])
    assert list(controller.plan.trajectory) == ["x", "u"]


def test_a_periodic_state_may_cross_its_seam():
    text = "time t in [0, 3]\nstate a in [-pi, pi] periodic = 0\ncontrol u\na' = u\n"
    controller, a = ocdsl.parse(text + "minimize integral((u - 1)^2 + cos(a)/10)").controller(), 2.5
    for k in range(8):
        a = (a + 0.2 * controller(a)[0] + np.pi) % (2 * np.pi) - np.pi
        assert not k or controller.diagnostics["iterations"] < 5
    assert -2.5 < a < -2
    assert abs(controller.plan["a"]).max() <= np.pi


def test_the_control_keeps_to_a_mixed_constraint():
    text = (
        "time t in [0, 2]\nstate x = 0, y = 0\ncontrol u[2]\nx' = u[1]\ny' = u[2]\nrequire norm(u)^2 <= 1\n"
    )
    controller = ocdsl.parse(
        text + "minimize integral((x - cos(5*t))^2 + (y - sin(5*t))^2 + dot(u, u)/99)"
    ).controller()
    for t in (0, 0.3, 0.7):
        assert 0.999 < np.linalg.norm(controller([0.2, 0], t)) < 1 + 1e-6


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: p.controller("riccati"), "has no controller; use direct"),
        (lambda p: p.controller(horizon=-1), "cannot be -1"),
        (lambda p: p.controller(samples=5), "no option 'samples'"),
        (lambda p: p.with_params(T="inf").controller(), "endless"),
        (lambda p: p.controller()([1, 2, 3]), "2 entries"),
        (lambda p: p.controller()([1, np.nan]), "finite"),
        (lambda p: p.controller()([1, 2], "soon"), "finite number"),
        (lambda p: p.controller()([1, 2], params={"gaol": 1}), "did you mean 'goal'"),
        (lambda p: p.controller(horizon="shrinking")([1, 2], 4), "leaves nothing"),
        (lambda p: ocdsl.parse(CART + "\nrequire at(1, x) == 0").controller(), "(?s):9:.*waypoint"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ocdsl.ProblemError, match=message):
        call(ocdsl.parse(CART))
