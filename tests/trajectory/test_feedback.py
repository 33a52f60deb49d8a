"""The neighbouring-optimal feedback, against `riccati` and against solving again from another state."""

import pickle

import numpy as np
import pytest

import ocdsl

LINEAR = {
    "continuous": """
        time t in [0, 3]
        state x = 1, v = -2
        control u[2]
        x' = v + 0.1*u[2] + sin(t)
        v' = -(1 + t)*x + u[1]
        minimize integral(x^2 + x*u[1] + u[1]^2 + 0.1*u[2]^2) + final(20*(x - 1)^2)""",
    "discrete": """
        time t in 0..3
        state x = 1, v = -2
        control u[2]
        next(x) = x + v + 0.1*u[2]
        next(v) = 0.5*v - (1 + t)*x + u[1]
        maximize -total(x^2 + x*u[1] + u[1]^2 + 0.1*u[2]^2) - final(20*(x - 1)^2)""",
    "at rest, with a fast mode": """
        time t in [0, 3]
        state x = 0, v = 0
        control u
        x' = v
        v' = -300*v + x + 300*u
        minimize integral(100*x^2 + u^2) + final(x^2)""",
}


@pytest.mark.parametrize("name", LINEAR)
def test_it_is_riccatis_on_a_linear_problem(name):
    problem = ocdsl.parse(LINEAR[name])
    t = np.arange(3.0) if name == "discrete" else np.linspace(0, 3, 41)
    x = np.random.default_rng(0).normal(size=(len(t), 2))
    expected = problem.solve("riccati", tol=1e-9).policy(t, x)
    assert problem.solve("direct", tol=1e-9).policy(t, x) == pytest.approx(expected, abs=2e-5, rel=1e-5)


START = "param a = 1, b = 0, s = 0\nstate x = a, v = b\n"
SWING = "x' = v\nv' = -sin(x) + u*(1 + x^2/5)\n"
FIXED = "time t in [s, 3]\ncontrol u\n"
NONLINEAR = {
    "smooth": FIXED + SWING + "minimize integral(x^4 + v^2 + u^2 + u^4) + final(cos(x))",
    "end constraints": FIXED
    + SWING
    + "require final(x + v^2) == -0.2, final(v) <= -0.3\nminimize integral(u^2)",
    "saturated later": "time t in [s, 3]\ncontrol u in [-0.15, 2]\n"
    + SWING
    + "minimize integral(u^2 + v^2 + x^2) + final(3*x^2)",
    "mixed constraint": FIXED
    + SWING
    + "require u + x^2 <= 1.2, u - x <= 0.2\nminimize integral(u^2 + 3*v^2 + 3*x^2)",
    "one limit after another": "time t in [s, 3]\ncontrol u in [-9, 0.9]\n"
    + SWING
    + "require u <= 3 - t + x/3\nminimize integral((u - t + 0.5)^2 + v^2 + x^2)",
    "free end": "variable T in [1, 9]\nguess T = 3\ntime t in [s, T]\ncontrol u\n"
    + SWING
    + "require final(x) == -1 + T/10\nminimize integral(u^2 + t/5) + T^2/10 + final(v^2)",
    "phases": FIXED
    + "phase one until 1.5, two\nx' = v\nv' = u - sin(x) during one\nv' = 2*u during two\n"
    + "jump v = v/2 + x^2 after one\nminimize integral(u^2 + x^2) + at(1, v^4) + at(2, (x - 1)^2)",
    "beside a switch": "time t in [s, 3]\ncontrol u\ncontrol w in [-0.2, 0.2]\nx' = v + w\nv' = u - sin(x)\n"
    + "minimize integral(u^2 + x^2/5 + w*(t - 1.5)) + final(x^2)",
    "steps": "time t in s..6\ncontrol u in [-2, 2]\nnext(x) = x + v/2\nnext(v) = v + (u - sin(x))/2\n"
    + "require final(x) == 0, v >= -0.45\nminimize total(u^2 + x^4)",
}


@pytest.mark.parametrize("name", NONLINEAR)
def test_the_gain_is_the_slope_of_solving_again(name):
    problem = ocdsl.parse(START + NONLINEAR[name])
    solution = problem.solve("direct", tol=1e-9)
    k = 0 if solution.discrete else np.searchsorted(solution.t, 0.3)
    t, x, step = solution.t[k], np.array([solution["x"][k], solution["v"][k]]), np.array([0.006, -0.01])
    again = [problem.with_params(s=t, a=a, b=b).solve("direct", tol=1e-9) for a, b in (x + step, x - step)]
    change = again[0].control["u"] - again[1].control["u"]
    assert abs(change) > 1e-3
    assert solution.policy(t, x)[0] == pytest.approx(solution["u"][k], abs=1e-6)
    assert (solution.policy(t, x + step) - solution.policy(t, x - step))[0] == pytest.approx(change, rel=2e-3)


def test_gains_grow_towards_a_target_and_stay_finite():
    text = "time t in [0, 1]\nstate x = 1, v = 0\ncontrol u\nx' = v\nv' = u\n"
    solution = ocdsl.parse(text + "require final(x) == 0, final(v) == 0\nminimize integral(u^2)").solve(
        "direct"
    )
    left = np.array([1, 0.5, 0.1, 0.05])
    assert solution.policy(1 - left, [1, 2])[:, 0] == pytest.approx(-6 / left**2 - 8 / left, rel=1e-3)
    assert np.isfinite(solution.policy(1, [1, 2])).all()


def test_a_bang_bang_control_has_no_gain(problems):
    solution = ocdsl.load(problems / "spring.oc").solve()
    x = np.column_stack([solution["x"], solution["v"]])
    clear = abs(solution.t[:, None] - solution.diagnostics["switch_times"]).min(axis=1) > 1e-3
    assert solution.policy(solution.t, x + 0.1)[clear, 0] == pytest.approx(solution["u"][clear], abs=1e-6)


def test_the_control_keeps_to_its_bounds():
    solution = ocdsl.parse(START + NONLINEAR["saturated later"]).solve()
    assert sorted(solution.policy(0.3, [[50, 50], [-50, -50]])[:, 0]) == [-0.15, 2]


DOUBLE = "time t in [0, 1]\nstate x = 0, v = 1\ncontrol u\nx' = v\nv' = u\nminimize integral(u^2)\n"


@pytest.mark.parametrize(
    ("text", "t", "reason"),
    [
        (DOUBLE + "require x <= 1/9, final(x) == 0, final(v) == -1", 0.2, r"states \(line 7\) binds"),
        (DOUBLE + "require integral(x) == 0", 0.2, r"integral so far \(line 7\)"),
        (
            "time t in [0, 2]\nstate x = 1\ncontrol u in [-1, 1]\nx' = u\nminimize integral(x^2)",
            1.5,
            "singular",
        ),
    ],
)
def test_where_there_is_no_gain_it_says_why(text, t, reason):
    solution = ocdsl.parse(text).solve("direct")
    with pytest.raises(ocdsl.ProblemError, match=reason):
        solution.policy(t, np.zeros(len(solution.states)))


def test_it_waits_until_it_is_needed_and_is_saved(tmp_path):
    solution = ocdsl.parse(START + NONLINEAR["smooth"]).solve()
    assert "function" not in vars(solution.feedback)
    solution.save(tmp_path / "run.npz")
    expected = solution.policy(1.2, [0.3, 0.1])
    assert ocdsl.load_solution(tmp_path / "run.npz").policy(1.2, [0.3, 0.1]) == expected
    assert pickle.loads(pickle.dumps(solution.feedback))(np.array([1.2]), np.array([[0.3, 0.1]])) == expected
