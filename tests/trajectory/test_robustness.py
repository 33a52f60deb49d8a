"""The answer must not depend on units, signs or names, and must hold between the nodes."""

import math
import subprocess
import sys

import numpy as np
import pytest
from scipy.integrate import solve_ivp
from scipy.interpolate import CubicSpline

import ocdsl

VAN_DER_POL = """
param cost = 1, length = 1, clock = 1, force = 1, most = inf
time t in [0, 5*clock]
state x = length, v in [-0.4*length, inf] = 0
control u in [-most, most]
x' = v/clock
v' = ((1 - (x/length)^2)*v - x + u*length/force)/clock
minimize cost*integral((u/force)^2 + (x/length)^2 + (v/length)^2)/clock
"""


@pytest.mark.parametrize(
    "units",
    [
        {"cost": 1e-10},
        {"cost": 1e10},
        {"length": 1e7},
        {"length": 1e-7},
        {"clock": 1e6},
        {"clock": 1e-6},
        {"force": 1e6},
        {"force": 1e-6},
        {"most": 1e3},
        {"most": 1e8},
        {"cost": 1e5, "length": 1e-4, "clock": 1e3, "force": 1e5},
    ],
    ids=str,
)
def test_units_do_not_matter(units):
    plain = ocdsl.parse(VAN_DER_POL).solve("direct")
    other = ocdsl.parse(VAN_DER_POL, **units).solve("direct")
    assert other.objective / units.get("cost", 1) == pytest.approx(2.9537013, rel=1e-7)  # Betts, 10.144
    assert other.control["u"] / units.get("force", 1) == pytest.approx(plain.control["u"], abs=1e-4)


def test_maximize_is_minimize_of_the_negative(problems):
    text = (problems / "spring.oc").read_text()
    most = ocdsl.parse(text).solve("direct")
    least = ocdsl.parse(text.replace("maximize ", "minimize -")).solve("direct")
    assert most.objective == pytest.approx(-least.objective)
    assert most["u"] == pytest.approx(least["u"])
    assert most.costate["v"] == pytest.approx(least.costate["v"])


def test_a_narrow_obstacle_between_nodes_is_not_missed():
    solution = ocdsl.parse("""
        time t in [0, 1]
        state x = 0, v = 0
        control u
        x' = v
        v' = u
        require x >= 2*exp(-((t - 0.53)/0.004)^2) - 1
        minimize integral(u^2)
    """).solve("direct")
    t = np.linspace(0.5, 0.56, 2000)
    assert (
        CubicSpline(solution.t, solution["x"])(t) >= 2 * np.exp(-(((t - 0.53) / 0.004) ** 2)) - 1 - 1e-5
    ).all()
    assert solution.objective == pytest.approx(3 / 0.53**3, rel=1e-3)  # as for a waypoint


def test_costates_obey_the_adjoint_equations_and_are_the_gradient():
    problem = ocdsl.parse("""
        param x0 = 1
        time t in [0, 3]
        state x = x0, v = 0
        control u
        x' = v
        v' = -sin(x) + u
        minimize integral((x^2 + u^2)/2) + final(v^2)
    """)
    solution = problem.solve("direct")
    x = CubicSpline(solution.t, solution["x"])
    adjoint = solve_ivp(
        lambda t, p: [-x(t) + p[1] * np.cos(x(t)), -p[0]],
        (3, 0),
        [0, 2 * solution["v"][-1]],
        t_eval=solution.t[::-1],
        rtol=1e-10,
        atol=1e-10,
    )
    assert np.array([solution.costate["x"], solution.costate["v"]]) == pytest.approx(
        adjoint.y[:, ::-1], abs=1e-5
    )
    assert solution["u"] == pytest.approx(-solution.costate["v"], abs=1e-7)
    above, below = (problem.with_params(x0=1 + step).solve("direct").objective for step in (1e-3, -1e-3))
    assert solution.costate["x"][0] == pytest.approx((above - below) / 2e-3, abs=1e-5)


def test_a_guess_picks_the_local_optimum():
    text = "time t in [0, 1]\nstate x = 0\ncontrol u\nx' = u\nminimize integral(u^2) + final(9*(x^2 - 1)^2)\n"
    for side in (1, -1):
        solution = ocdsl.parse(text + f"guess x = {side}*t, u = {side}").solve("direct")
        assert solution["x"][-1] == pytest.approx(side * math.sqrt(17 / 18))


@pytest.mark.parametrize("seed", range(6))
def test_random_linear_bang_bang_problems(seed):
    """With a linear reward at the end, the optimum is the integral of the switching functions' sizes."""
    rng = np.random.default_rng(seed)
    a, b, c = rng.normal(size=(3, 3)), rng.normal(size=(3, 2)), rng.normal(size=3)
    a = 1.5 * (a - a.T) + 0.2 * a
    problem = ocdsl.parse(f"""
        param A = {a.tolist()}, B = {b.tolist()}, c = {c.tolist()}
        time t in [0, 3]
        state x[3] = 0
        control u[2] in [-1, 1]
        x' = A @ x + B @ u
        maximize final(c @ x)
    """)
    exact = solve_ivp(
        lambda t, y: [*(y[:3] @ a), abs(y[:3] @ b).sum()],
        (0, 3),
        [*c, 0],
        events=[lambda t, y, k=k: y[:3] @ b[:, k] for k in range(2)],
        rtol=1e-12,
        atol=1e-12,
    )
    solution = problem.solve("direct")
    assert abs(solution.objective - exact.y[3, -1]) <= solution.error <= 1e-6 * solution.objective
    switches = np.sort(3 - np.concatenate(exact.t_events))
    assert solution.diagnostics["switch_times"] == pytest.approx(switches, abs=1e-5)


def test_fuller_chatters_to_its_known_cost():
    """Fuller's switching curve is x = -C*v*|v|, and each arc is the last one scaled by a fixed ratio."""
    c = math.sqrt((math.sqrt(33) - 1) / 24)
    ratio = math.sqrt((1 - 2 * c) / (1 + 2 * c))

    def arc(x, v, u, length):
        return (np.polynomial.Polynomial([x, v, u / 2]) ** 2).integ()(length)

    speed = math.sqrt(1 / (1 + 2 * c))
    exact = arc(0, 1, -1, 1 + speed) + arc(c * speed**2, -speed, 1, speed * (1 + ratio)) / (1 - ratio**5)
    solution = ocdsl.parse("""
        time t in [0, 3.5]
        state x = 0, v = 1
        control u in [-1, 1]
        x' = v
        v' = u
        require final(x) == 0, final(v) == 0
        minimize integral(x^2)
    """).solve("direct")
    assert abs(solution.objective - exact) <= solution.error <= 1e-6 * exact
    assert solution.diagnostics["switch_times"][0] == pytest.approx(1 + speed, abs=1e-5)


def test_a_coarse_mesh_that_invites_an_impulse():
    """The hanging chain of COPS: on few intervals, one huge slope beats the true optimum."""
    solution = ocdsl.parse("""
        time t in [0, 1]
        state x = 1
        control u
        x' = u
        require final(x) == 3, integral(sqrt(1 + u^2)) == 4
        minimize integral(x*sqrt(1 + u^2))
    """).solve("direct")
    assert solution.objective == pytest.approx(5.06848, abs=1e-5)


def test_goddard_rocket():
    """As in COPS: full thrust, a singular arc, and a coast with the mass on its bound."""
    solution = ocdsl.parse("""
        variable T in [0, inf]
        time t in [0, T]
        state h in [1, inf] = 1, v in [0, inf] = 0, m in [0.6, 1] = 1
        control thrust in [0, 3.5]
        h' = v
        v' = (thrust - 310*v^2*exp(-500*(h - 1)))/m - 1/h^2
        m' = -2*thrust
        require final(m) == 0.6
        maximize final(h)
    """).solve("direct")
    assert solution.objective == pytest.approx(1.01283, abs=1e-5)
    first, second = solution.diagnostics["switch_times"]
    assert (np.diff(solution["thrust"][(solution.t > 1.05 * first) & (solution.t < 0.99 * second)]) > 0).all()


def test_it_is_silent_and_imports_no_other_solver(problems):
    script = (
        f"import sys, ocdsl; ocdsl.load({str(problems / 'spring.oc')!r}).solve()\n"
        "assert not {'scipy', 'sympy', 'numba', 'numpy.ma'} & set(sys.modules)"
    )
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (run.returncode, run.stdout, run.stderr) == (0, "", "")


def test_capital_that_is_run_down_to_where_its_root_ends():
    solution = ocdsl.parse("""
        time t in [0, 100]
        state k in [0, inf] = 1
        control c in [0, inf]
        k' = k^0.3 - 0.1*k - c
        maximize integral(exp(-0.05*t)*log(c))
    """).solve("direct")
    assert np.interp(50, solution.t, solution["k"]) == pytest.approx(2 ** (1 / 0.7), rel=1e-3)  # the turnpike
    assert solution["k"][-1] == pytest.approx(0, abs=1e-4)


@pytest.mark.parametrize(("x", "v"), [(-13.99, 10.31), (-0.46, 2.53), (1.34, 2.35), (-1.8, 9.2), (0.3, -0.1)])
def test_a_free_horizon_does_not_collapse_before_the_path_is_feasible(x, v):
    solution = ocdsl.parse(f"""
        variable T
        time t in [0, T]
        state x = {x}, v = {v}
        control u in [-1, 1]
        x' = v
        v' = u
        require final(x) == 0, final(v) == 0
        minimize T
    """).solve("direct")
    exact = v + 2 * math.sqrt(x + v**2 / 2)
    assert abs(solution.objective - exact) <= solution.error <= 1e-6 * exact
