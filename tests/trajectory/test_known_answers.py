"""Problems with closed forms or published values. The reported error must cover the true one."""

import math

import numpy as np
import pytest

import ocdsl

INTEGRATOR = "time t in [0, 1]; state x = 0; control u; x' = u; "
CART = "state x = 0, v = 0; control u in [-1, 1]; x' = v; v' = u; "
FREE = "variable T; time t in [0, T]; "

# Each is a problem, with a `;` for a line end, and its exact optimum.
EXACT = {
    "free time with no bounds": (
        FREE + "state x = 0; control u; x' = T*u; require final(x) == 1; minimize T + integral(u^2/2)",
        4 / 3 * 1.5**0.25,
    ),
    "comparisons inside at and final": (
        "time t in [0, 2]; state x[2] = 0; control u[2]; x' = u; "
        "require at(1, x >= 0.5), final(x[1] == 0 and x[2] <= 1); minimize integral(u@u)",
        0.75,
    ),
    "least time": (FREE + CART + "require final(x) == 1, final(v) == 0; minimize T", 2),
    "least time, far": (FREE + CART + "require final(x) == 1e6, final(v) == 0; minimize T", 2000),
    "least time, near": (FREE + CART + "require final(x) == 1e-6, final(v) == 0; minimize T", 2e-3),
    "least time, with a speed limit": (
        FREE + CART + "require final(x) == 1, final(v) == 0, v <= 0.5; minimize T",
        2.5,
    ),
    "least time, with the bound as a constraint": (
        FREE + "state x = 0, v = 0; control u; x' = v; v' = u; "
        "require u^2 <= 1, final(x) == 1.7, final(v) == 0.3; minimize T",
        2 * math.sqrt(1.7 + 0.045) - 0.3,
    ),
    "a free start time": (
        "variable s; time t in [s, 0]; state x = 0; control u; x' = u; require final(x) == 3; "
        "minimize integral(1 + u^2)",
        6,
    ),
    "Bryson and Denham": (
        "time t in [0, 1]; state x = 0, v = 1; control u; x' = v; v' = u; "
        "require x <= 1/9, final(x) == 0, final(v) == -1; minimize integral(u^2/2)",
        4,
    ),
    "a constraint that is only touched": (
        "time t in [0, 1]; state x = 0, v = 1; control u; x' = v; v' = u; "
        "require x <= 0.2, final(x) == 0, final(v) == -1; minimize integral(u^2/2)",
        2 + 6 * (1 - 4 * 0.2) ** 2,
    ),
    "a singular arc": (
        "time t in [0, 2]; state x = 0.7; control u in [-1, 1]; x' = u; minimize integral(x^2)",
        0.7**3 / 3,
    ),
    "saturation": (
        "time t in [0, 2]; state x = 0; control u in [-1, 1]; x' = u; minimize integral((u - t*0.7)^2)",
        0.4**3 / 2.1,
    ),
    "a free start": (
        "time t in [0, 1]; state x = free; control u; x' = u; "
        "minimize initial(x^2) + integral(u^2) + final((x - 3)^2)",
        3,
    ),
    "a start that is a variable": (
        "variable a; time t in [0, 1]; state x = 2*a; control u; x' = u; "
        "minimize 4*a^2 + integral(u^2) + final((x - 3)^2)",
        3,
    ),
    "periodic ends": (
        "time t in [0, 2*pi]; state x; control u; x' = u; require initial(x) == final(x); "
        "minimize integral((x - sin(t))^2 + u^2)",
        math.pi / 2,
    ),
    "a waypoint": (INTEGRATOR + "require at(0.3, x) == 1, final(x) == 0; minimize integral(u^2)", 1 / 0.21),
    "a waypoint's cost": (INTEGRATOR + "minimize integral(u^2) + at(0.5, (x - 3)^2)", 6),
    "a waypoint at a free time": (
        INTEGRATOR + "variable s in [0, 1]; require at(s, x) == 1, final(x) == -1; minimize integral(u^2)",
        9,
    ),
    "a bound on an integral": (INTEGRATOR + "require integral(u^2) <= 4; maximize final(x)", 2),
    "an integral's value": (INTEGRATOR + "require integral(x) == 1; minimize integral(u^2)", 3),
    "a product of integrals": (
        INTEGRATOR + "require final(x) == 1; minimize integral(1 + u^2) * exp(integral(u^2))",
        2 * math.e,
    ),
    "a functional within another": (
        INTEGRATOR + "require final(x) == 1; minimize integral(u^2 + (u - 2*final(x))^2)",
        2,
    ),
    "a functional in a path constraint": (
        INTEGRATOR + "require u <= final(x)/2 + 1; maximize final(x)",
        2,
    ),
    "a peak as a variable": (
        "variable peak; time t in [0, 2]; state x = 0, v = 0; control u; x' = v; v' = u; "
        "require -peak <= u <= peak, final(x) == 3, final(v) == 0; minimize peak",
        3,
    ),
    "no control": (
        "variable k; time t in [0, 1]; state x = 1; x' = -k*x; minimize (final(x) - 0.5)^2 + 1",
        1,
    ),
    "nothing to choose": ("time t in [0, 2]; state x = 1; x' = -x^2; minimize integral(x)", math.log(3)),
    "a constraint that says nothing new": (
        "time t in [0, 1]; state x = 0; x' = 2*t; require final(x) == 1; minimize integral(x)",
        1 / 3,
    ),
    "a throw, for which no time at all is also feasible": (
        FREE + "variable a in [0, pi/2]; state x = 0, y = 0, v = 100*sin(a); x' = 100*cos(a); y' = v; "
        "v' = -10; require final(y) == 0; maximize final(x)",
        1000,
    ),
    "a limit on an absolute value": (
        FREE + "state x = 0, v = 0; control u; x' = v; v' = u; "
        "require abs(u) <= 1, final(x) == 1.3, final(v) == 0; minimize T",
        2 * math.sqrt(1.3),
    ),
    "a round obstacle on the straight way": (
        FREE + "state x = -2, y = 0; control a; x' = cos(a); y' = sin(a); "
        "require x^2 + y^2 >= 1, final(x) == 2, final(y) == 0; minimize T",
        2 * math.sqrt(3) + math.pi / 3,
    ),
    "the brachistochrone": (
        FREE + "state x = 0, y = 0, v = 0; control a in [0, pi]; x' = v*sin(a); y' = v*cos(a); "
        "v' = 9*cos(a); require final(x) == 4*(1.25*pi + sqrt(0.5)), final(y) == 4*(1 + sqrt(0.5)); "
        "guess T = 2, a = 1; minimize T",
        1.25 * math.pi * 2 / 3,
    ),
    "no state": ("time t in [0, 1]; control u; minimize integral((u - t)^2 + u)", 0.25),
    "an optimum of zero": (INTEGRATOR + "minimize integral((x - sin(t))^2 + (u - cos(t))^2)", 0),
    "nothing to do": (INTEGRATOR + "minimize integral(x^2 + u^2)", 0),
    "a jump in time": (
        INTEGRATOR + "require final(x) == 1; minimize integral((1 if t < 0.37 else 3)*u^2)",
        1 / (0.37 + 0.63 / 3),
    ),
    "a constraint for part of the time": (
        INTEGRATOR + "require t < 0.37 or x >= 1; minimize integral(u^2)",
        1 / 0.37,
    ),
    "a schedule": (
        "variable a[3]; time t in [0, 3]; state x = 0; x' = a[floor(t) + 1]; require final(x) == 1; "
        "minimize a[1]^2 + 2*a[2]^2 + 2*a[3]^2",
        0.5,
    ),
    "a short pulse": (
        INTEGRATOR + "minimize integral(u^2 - 2*u*exp(-((t - 0.537)/0.001)^2)) + 0.1",
        0.1 - 0.001 * math.sqrt(math.pi / 2),
    ),
    "a layer at the end of a long horizon": (
        "time t in [0, 1e4]; state x = 1; control u; x' = u; minimize integral(x^2 + u^2) - final(x)/100",
        1 - 1e-4 / 4,
    ),
    "unstable dynamics": (
        "time t in [0, 60]; state x = 1; control u; x' = x + u; minimize integral(x^2 + u^2)",
        1 + math.sqrt(2),
    ),
    "stiff dynamics": (
        "time t in [0, 20]; state x = 1, y = 0; control u; x' = u; y' = 1e6*(x - y); "
        "minimize integral(x^2 + u^2) + final(y^2)",
        1,
    ),
    "a control that is cubed": (
        "time t in [0, 1]; state x = 0; control u in [-1, 1]; x' = u^3; minimize final((x + 2)^2)",
        1,
    ),
    "a cubed control whose zero is a local minimum": (
        "time t in [0, 1]; state x = 0; control u in [-2, 2]; x' = u^3; minimize integral(u^2) + final(x)",
        -4,
    ),
    "a control on a circle": (
        FREE + "state x = 0, y = 0; control a, b; x' = a; y' = b; "
        "require a^2 + b^2 == 1, final(x) == -3, final(y) == 4; minimize T",
        5,
    ),
    "an angle with no bounds": (
        FREE + "state x = 0, y = 0; control a; x' = cos(a); y' = sin(a); "
        "require final(x) == -3, final(y) == -4; minimize T",
        5,
    ),
    "a logarithm that the first guess breaks": (
        INTEGRATOR + "minimize integral(u - log(u - 2))",
        3,
    ),
    "a root that the first guess breaks": (
        "time t in [0, 1]; state x = 4; control c; x' = -c; "
        "require final(x) == 0; maximize integral(sqrt(c))",
        2,
    ),
    "a branch that is not chosen": (
        INTEGRATOR + "require final(x) == 1; minimize integral(u^2 + (sqrt(x - 2)^5 if x > 2 else 0))",
        1,
    ),
    "a table": (
        INTEGRATOR + "param xs = linspace(-5, 5, 41); minimize integral(u^2) + final(interp(x, xs, 3*xs))",
        -2.25,
    ),
    "phases and a jump": (
        "time t in [0, 2]; state x = 0; control u; phase a until 1, b; x' = u during a; x' = 2*u during b; "
        "jump x = x - 1 after a; require final(x) == 4; minimize integral(u^2)",
        5,
    ),
    "a phase with a free end": (
        "variable s; " + FREE + CART + "phase push until s, brake; require u == 1 during push; "
        "require u == -1 during brake; require final(x) == 1, final(v) == 0; minimize T",
        2,
    ),
    "a noise that is switched off": (
        "param nu = 0; time t in [0, 1]; state x = 1; control u; noise W ~ wiener(nu); dx = u*dt + dW; "
        "minimize integral(u^2/2) + final(x^2)",
        1 / 3,
    ),
    "a family": (
        "param n = 30; time t in [0, 1]; state x[n] = 0; control u[n]; x[i]' = u[i] for i in 1..n; "
        "require final(x[i]) >= i for i in 1..n if i > 27; minimize integral(u @ u)",
        28**2 + 29**2 + 30**2,
    ),
    "two ovens": (
        "time t in 0..2; state x = 1; control u; next(x) = 0.3*x + 0.7*u; "
        "minimize total(u^2) + final(10*(x - 5)^2)",
        10 * (0.09 - 5) ** 2 / (1 + 4.9 * 1.09),
    ),
    "eating a cake, in steps": (
        "time t in 0..20; state w in [0, inf] = 1; control c; next(w) = w - c; maximize total(0.9^t*log(c))",
        sum(0.9**k * math.log(0.9**k * 0.1 / (1 - 0.9**20)) for k in range(20)),
    ),
    "a path constraint at the last step": (
        "time t in 0..3; state x = 0; control u; next(x) = x + u; require x^2 <= t; maximize final(x)",
        math.sqrt(3),
    ),
    "a waypoint in steps": (
        "time t in 0..4; state x = 0; control u; next(x) = x + u; require at(2, x) == 2, at(3, u) == 3; "
        "minimize total(u^2)",
        11,
    ),
}


def solve(text, **options):
    return ocdsl.parse(text.replace("; ", "\n")).solve("direct", **options)


def assert_right(solution, exact, tol=1e-6):
    assert abs(solution.objective - exact) <= solution.error <= 2 * tol * max(abs(exact), 1e-3)


@pytest.mark.parametrize("name", EXACT)
def test_exact_optimum(name):
    text, exact = EXACT[name]
    assert_right(solve(text), exact)


def spring(horizon):
    """The integral of |sin| up to the horizon, and the switches."""
    turns = math.floor(horizon / math.pi)
    switches = [horizon - k * math.pi for k in range(turns, 0, -1)]
    return 2 * turns + 1 - math.cos(horizon - turns * math.pi), [t for t in switches if t > 1e-9]


@pytest.mark.parametrize("horizon", [1e-3, 0.3, 1, 3, math.pi, math.pi + 0.01, 2 * math.pi, 7, 20, 50, 200])
def test_spring(problems, horizon):
    solution = ocdsl.load(problems / "spring.oc", T=horizon).solve("direct")
    exact, switches = spring(horizon)
    assert abs(solution.objective - exact) <= solution.error <= 1e-6 * exact
    assert solution.diagnostics["switch_times"] == pytest.approx(switches, abs=1e-6)
    assert (solution.t[0], solution.t[-1]) == (0, horizon)
    assert abs(solution["u"]) == pytest.approx(1, abs=1e-4)
    assert solution.costate["x"] == pytest.approx(-np.cos(solution.t - horizon), abs=1e-4)
    assert solution.costate["v"] == pytest.approx(np.sin(solution.t - horizon), abs=1e-4)


def test_spring_at_random_horizons(problems):
    for horizon in np.random.default_rng(0).uniform(0.1, 30, 12):
        assert_right(ocdsl.load(problems / "spring.oc", T=horizon).solve("direct"), spring(horizon)[0])


def test_scalar_pmp(problems):
    solution = ocdsl.load(problems / "scalar_pmp.oc").solve("direct")
    assert_right(solution, 1 / 3)
    assert abs(solution.control["u"] + 2 / 3) <= solution.control_error["u"] < 1e-5
    assert solution.costate["x"] == pytest.approx(2 / 3)
    assert list(solution.terms.values()) == pytest.approx([2 / 9, 1 / 9])


def test_state_cost(problems):
    solution = ocdsl.load(problems / "state_cost.oc").solve("direct")
    x, u, p = solution["x"], solution["u"], solution.costate["x"]
    assert_right(solution, math.tanh(1) / 2)
    assert abs(solution.control["u"] + math.tanh(1)) <= solution.control_error["u"] < 1e-4
    assert x == pytest.approx(np.cosh(1 - solution.t) / math.cosh(1), abs=1e-7)
    assert (u**2 + x**2) / 2 + p * u == pytest.approx(0.209987, abs=1e-6)


@pytest.mark.parametrize("tol", [1e-2, 1e-4, 1e-9])
@pytest.mark.parametrize("name", ["Bryson and Denham", "a singular arc", "unstable dynamics", "saturation"])
def test_other_tolerances(name, tol):
    text, exact = EXACT[name]
    assert_right(solve(text, tol=tol), exact, tol)


def test_free_time_stays_positive():
    solution = solve(EXACT["free time with no bounds"][0])
    assert solution.variables["T"] == pytest.approx(1.106682, abs=1e-6)
    assert solution.t[-1] == pytest.approx(solution.variables["T"])


def test_switches_onto_a_constraint_and_a_singular_arc():
    limited, singular = (
        solve(EXACT[name][0]) for name in ("least time, with a speed limit", "a singular arc")
    )
    assert limited.diagnostics["switch_times"] == pytest.approx([0.5, 2], abs=1e-3)
    assert singular.diagnostics["switch_times"] == pytest.approx([0.7], abs=1e-3)
    assert singular["u"][singular.t > 0.8] == pytest.approx(0, abs=1e-3)


def test_steps_have_the_gradient_of_the_cost_to_go():
    solution = solve(EXACT["two ovens"][0])
    assert solution.t.tolist() == [0, 1, 2]
    assert solution["u"][:2] == pytest.approx([1.626084, 5.420281], abs=1e-6)
    at_end = 20 * (solution["x"][-1] - 5)
    assert solution.costate["x"] == pytest.approx([0.09 * at_end, 0.3 * at_end, at_end])


def test_a_discrete_noise_with_no_gain_is_left_out(problems):
    assert ocdsl.load(problems / "two_ovens.oc").solve("direct").objective == pytest.approx(38.01939757)


def test_a_constraint_whose_slope_is_a_constant_zero():
    text = "time t in 0..2\nstate x = 0\ncontrol u in [-1, 1]\nnext(x) = x + u\nrequire t >= 2 or x <= 0.5"
    assert ocdsl.parse(text + "\nmaximize final(x)").solve("direct").objective == pytest.approx(1.5)
