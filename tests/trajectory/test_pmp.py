"""`pmp` against closed forms, published values, `direct`, and the equations that `derive` prints."""

import math

import numpy as np
import pytest
import sympy as sp
from scipy.integrate import solve_ivp
from scipy.optimize import brentq

import ocdsl
from ocdsl.methods.trajectory.indirect.structure import Reading

FREE = "variable T; time t in [0, T]; "
CART = "state x = 0, v = 0; control u in [-1, 1]; x' = v; v' = u; "
ARRIVE = "require final(x) == 1, final(v) == 0; "
LINE = "time t in [0, 1]; state x = 0; control u; x' = u; "


def parse(text):
    return ocdsl.parse(text.replace("; ", "\n"))


def assert_exact(solution, objective, switches=None):
    assert abs(solution.objective - objective) <= solution.error <= 1e-10 * max(1, abs(objective))
    if switches is not None:
        assert solution.diagnostics["switch_times"] == pytest.approx(switches, abs=1e-8)
    for check in ("simulation_error", "constraint_violation", "hamiltonian_variation", "boundary_residual"):
        assert solution.diagnostics[check] < 1e-9


# Each is a problem, with a `;` for a line end, its exact optimum, and its switching times.
EXACT = {
    "a free time in the dynamics": (
        FREE + "state x = 0; control u; x' = T*u; require final(x) == 1; minimize T + integral(u^2/2)",
        4 / 3 * 1.5**0.25,
        [],
    ),
    "least time": (FREE + CART + ARRIVE + "minimize T", 2, [1]),
    "a speed limit": (FREE + CART + ARRIVE + "require v <= 0.5; minimize T", 2.5, [0.5, 2]),
    "a bound written as a square": (
        FREE + "state x = 0, v = 0; control u; x' = v; v' = u; require u^2 <= 1; " + ARRIVE + "minimize T",
        2,
        [1],
    ),
    "limits on speed, acceleration and jerk": (
        FREE + "state x = 0, v in [-1, 1] = 0, a in [-0.8, 0.8] = 0; control u in [-1, 1]; "
        "x' = v; v' = a; a' = u; require final(x) == 5, final(v) == 0, final(a) == 0; minimize T",
        7.05,
        [0.8, 1.25, 2.05, 5, 5.8, 6.25],
    ),
    "least fuel": (
        "time t in [0, 3]; " + CART + ARRIVE + "minimize integral(abs(u))",
        3 - 5**0.5,
        [(3 - 5**0.5) / 2, (3 + 5**0.5) / 2],
    ),
    "a singular arc between two bangs": (
        "time t in [0, 3]; state x = 1; control u in [-1, 1]; x' = u; require final(x) == 0.5; "
        "minimize integral(x^2)",
        0.375,
        [1, 2.5],
    ),
    "a singular arc under an equality": (
        "time t in [0, 3]; state x = 1; control a in [0, 1], b in [0, 1]; x' = a - b; require a + b == 1; "
        "minimize integral(x^2)",
        1 / 3,
        [1],
    ),
    "an arc that reaches the end": (
        "time t in [0, 2]; state x in [0.5, inf] = 1; control u; x' = u; minimize integral(x^2 + u^2)",
        3**0.5 / 2 + (2 - math.acosh(2)) / 4,
        [math.acosh(2)],
    ),
    "a bound that binds at the end alone": (
        LINE + "require x <= 0.3; minimize integral(u^2) - final(x)",
        -0.21,
        [],
    ),
    "a round obstacle": (
        FREE + "state x = -2, y = 0; control a; x' = cos(a); y' = sin(a); guess y = 1.2*sin(pi*t/T), T = 5; "
        "require x^2 + y^2 >= 1, final(x) == 2, final(y) == 0; minimize T",
        2 * 3**0.5 + math.pi / 3,
        [3**0.5, 3**0.5 + math.pi / 3],
    ),
    "a free start": (
        "time t in [0, 1]; state x = free; control u; x' = u; require final(x) == 2; "
        "minimize initial(x)^2 + integral(u^2)",
        2,
        [],
    ),
    "a bound on an integral": (LINE + "require integral(u^2) <= 4; maximize final(x)", 2, []),
    "a waypoint": (LINE + "require at(0.25, x) == 1, final(x) == 0; minimize integral(u^2)", 16 / 3, []),
    "a jump between phases": (
        "time t in [0, 2]; state x = 0; control u; x' = u; phase a until 1, b; jump x = 2*x after a; "
        "require final(x) == 1; minimize integral(u^2)",
        0.2,
        [],
    ),
    "a price that jumps": (
        LINE + "require final(x) == 1; minimize integral((1 if t < 0.5 else 3)*u^2)",
        1.5,
        [],
    ),
    "unstable dynamics": (
        "time t in [0, 60]; state x = 1; control u; x' = x + u; minimize integral(x^2 + u^2)",
        1 + 2**0.5,
        [],
    ),
}


@pytest.mark.parametrize("name", EXACT)
def test_closed_forms(name):
    text, objective, switches = EXACT[name]
    assert_exact(parse(text).solve("pmp"), objective, switches)


@pytest.mark.parametrize("end", [0.5, math.pi + 1e-5, 2 * math.pi, 10, 30])
def test_the_spring_on_any_horizon(end):
    """Just past π, the first arc is too short for `direct` to see."""
    solution = parse(
        f"time t in [0, {end!r}]; state x = 0, v = 0; control u in [-1, 1]; "
        "x' = v; v' = u - x; minimize -final(x)"
    ).solve("pmp")
    turns = math.ceil(end / math.pi) - 1
    switches = end - math.pi * np.arange(turns, 0, -1)
    assert_exact(solution, math.cos(end - turns * math.pi) - 2 * turns - 1, switches)
    assert solution.costate["x"] == pytest.approx(-np.cos(solution.t - end), abs=1e-10)
    assert solution.costate["v"] == pytest.approx(np.sin(solution.t - end), abs=1e-10)


def bryson_denham(limit):
    return parse(
        f"time t in [0, 1]; state x in [-inf, {limit}] = 0, v = 1; control u; x' = v; v' = u; "
        "require final(x) == 0, final(v) == -1; minimize integral(u^2/2)"
    ).solve("pmp")


@pytest.mark.parametrize("limit", [0.01, 1 / 9, 0.166])
def test_bryson_and_denhams_boundary_arc(limit):
    solution = bryson_denham(limit)
    assert_exact(solution, 4 / (9 * limit), [3 * limit, 1 - 3 * limit])
    side = np.sign(0.5 - solution.t) * (abs(solution.t - 0.5) > 0.5 - 3 * limit)
    clear = abs(abs(solution.t - 0.5) - 0.5 + 3 * limit) > 1e-9
    assert solution.costate["x"][clear] * limit**2 == pytest.approx(2 / 9 * side[clear], abs=1e-8)


@pytest.mark.parametrize(("limit", "touches"), [(0.17, [0.5]), (0.2499, [0.5]), (0.3, [])])
def test_bryson_and_denhams_touch_point(limit, touches):
    solution = bryson_denham(limit)
    assert_exact(solution, 2 + 6 * max(0, 1 - 4 * limit) ** 2, [])
    assert solution.diagnostics["touch_times"] == pytest.approx(touches, abs=1e-9)


@pytest.mark.parametrize(("limit", "objective"), [(0.2, 2.24), (0.1, 40 / 9)])
def test_repairs_find_arcs_that_the_reading_missed(monkeypatch, limit, objective):
    blind = Reading(near=1e-6, smear=3, blur=0, force=math.inf)
    monkeypatch.setattr("ocdsl.methods.trajectory.indirect.solve._READINGS", [blind])
    assert_exact(bryson_denham(limit), objective)


def test_a_boundary_arc_that_ends_just_before_the_horizon():
    solution = parse(
        "time t in [0, 2]; state x in [0.5, inf] = 1; control u; x' = u; "
        "minimize integral(x^2 + u^2) - final(x)/10^4"
    ).solve("pmp")
    switches = [math.acosh(2), 2 - math.asinh(1e-4)]
    assert solution.diagnostics["switch_times"] == pytest.approx(switches, abs=1e-9)


def test_a_control_that_is_not_unique(capfd):
    solution = parse(
        FREE + CART + ARRIVE + "state y = 0, w = 0; control b in [-1, 1]; y' = w; w' = b; "
        "require final(y) == 0.1, final(w) == 0; minimize T"
    ).solve("pmp")
    assert solution.objective == pytest.approx(2, abs=1e-11)
    assert solution["y"][-1] == pytest.approx(0.1, abs=1e-10)
    assert capfd.readouterr() == ("", "")


def test_dubins_car_turns_goes_straight_and_turns():
    solution = parse(
        FREE + "state x = 0, y = 0, h = 0; control u in [-1, 1]; x' = cos(h); y' = sin(h); h' = u; "
        "require final(x) == 4, final(y) == 3, final(h) == 0; minimize T"
    ).solve("pmp")
    straight = 13**0.5  # the tangent between the unit circles about (0, 1) and (4, 2)
    turn = math.atan2(1, 4) + math.atan2(2, straight)
    assert_exact(solution, straight + 2 * turn, [turn, turn + straight])


def test_an_optimum_of_zero_has_no_costates_to_scale_by():
    solution = parse(LINE + "minimize integral((x - sin(t))^2 + (u - cos(t))^2)").solve("pmp")
    assert solution.objective <= solution.error < 1e-15
    assert solution["x"] == pytest.approx(np.sin(solution.t), abs=1e-10)


def test_the_brachistochrone_is_a_cycloid(problems):
    angle = brentq(lambda a: a - math.sin(a) - 1 + math.cos(a), 1, 4, xtol=1e-15)
    time = angle * math.sqrt(2 / (1 - math.cos(angle)) / 9.8)
    assert_exact(ocdsl.load(problems / "brachistochrone.oc").solve("pmp"), time, [])


def test_controls_that_leave_their_bounds_almost_together():
    """The axes are independent, so each must switch when it would alone."""
    starts = [1.002, -1, 1.001]
    rest = "control u{0} in [-0.6, 0.6]; x' = u; time t in [0, 2]; minimize integral({1})"
    together = parse(f"state x[3] = {starts}; " + rest.format("[3]", "x @ x + u @ u")).solve("pmp")
    times = [brentq(lambda t, x=x: (abs(x) - 0.6 * t) * math.tanh(2 - t) - 0.6, 0, 1) for x in starts]
    assert together.diagnostics["switch_times"] == pytest.approx(sorted(times), abs=1e-9)


PUBLISHED = {
    "particle_steering": (0.554570879, 1e-9, 0),
    "van_der_pol_state_bound": (2.9537013, 1e-7, 2),
    "goddard_cops": (1.0128369, 1e-7, 2),
    "goddard_three_phase": (18550.8718638, 1e-7, 2),
    "hypersensitive": (3.3620569, 1e-7, 0),
    "bryson_max_range": (1.7123149, 1e-7, 0),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_problems(problems, name):
    objective, digits, switches = PUBLISHED[name]
    solution = ocdsl.load(problems / f"{name}.oc").solve("pmp")
    assert solution.objective == pytest.approx(objective, abs=digits)
    assert solution.error < 1e-10 * objective
    assert len(solution.diagnostics["switch_times"]) == switches


def test_catalyst_mixing_has_jacksons_singular_control():
    solution = parse(
        "time t in [0, 1]; state a = 1, b = 0; control u in [0, 1]; a' = u*(10*b - a); "
        "b' = u*(a - 10*b) - (1 - u)*b; minimize final(a + b)"
    ).solve("pmp")
    start, end = solution.diagnostics["switch_times"]
    root = 0.1**0.5
    singular = solution["u"][(solution.t > start + 1e-9) & (solution.t < end)]
    assert singular == pytest.approx(root * (1 + root) / (0.1 + (1 + root) ** 2), abs=1e-9)
    assert end == pytest.approx(1 - math.log(1 + root), abs=1e-9)
    assert [arc.split(": ")[1] for arc in solution.diagnostics["arcs"]] == ["u = 1", "u is singular", "u = 0"]


def test_it_solves_the_equations_that_derive_prints():
    problem = parse(
        "time t in [0, 2]; state x = 1, v = 0; control u in [-0.5, 0.5]; x' = v; "
        "v' = (1 - x^2)*v - x + u*cos(t/4); minimize final(x)^2 + integral(u^2 + v^2)"
    )
    solution, derived = problem.solve("pmp"), problem.derive("pmp")
    t, x, v, p, q, u = (derived.symbols[name] for name in ("t", "x", "v", "p_x", "p_v", "u"))
    hamiltonian = derived.hamiltonian
    rates = [hamiltonian.diff(p), hamiltonian.diff(q), *(derived.costate_equations[k] for k in (p, q))]
    flow = sp.lambdify((t, x, v, p, q, u), rates)
    best = sp.lambdify((t, x, v, p, q), sp.solve(hamiltonian.diff(u), u)[0])
    path = np.array([solution["x"], solution["v"], solution.costate["x"], solution.costate["v"]])
    shot = solve_ivp(
        lambda t, y: flow(t, *y, np.clip(best(t, *y), -0.5, 0.5)),
        (0, 2),
        path[:, 0],
        "DOP853",
        solution.t,
        rtol=1e-13,
        atol=1e-13,
    )
    assert solution.diagnostics["switch_times"]
    assert shot.y == pytest.approx(path, abs=1e-8)
    assert path[2:, -1] == pytest.approx([2 * path[0, -1], 0], abs=1e-10)


@pytest.mark.parametrize("seed", range(4))
def test_it_agrees_with_direct(seed):
    a, b, bound, floor = np.random.default_rng(seed).uniform([0.5, 0, 0.6, 0.5], [1.5, 0.5, 1.2, 0.7])
    problem = parse(
        f"time t in [0, 4]; state x = 1, v = 0; control u in [-{bound}, {bound}]; x' = v; "
        f"v' = -{a}*sin(x) + {b}*v*cos(t) + u; require v >= -{floor}; minimize integral(x^2 + u^2/10)"
    )
    indirect, direct = problem.solve("pmp"), problem.solve("direct")
    assert abs(indirect.objective - direct.objective) <= indirect.error + direct.error
    assert sum(indirect.terms.values()) == pytest.approx(indirect.objective, abs=1e-12)
    assert indirect["v"].min() >= -floor - 1e-10


def test_it_gives_feedback_and_says_whether_the_optimum_is_global():
    solution = parse("time t in [0, 1]; state x = 1; control u; x' = u; minimize integral(x^2 + u^2)").solve(
        "pmp"
    )
    assert abs(solution.control["u"] + math.tanh(1)) <= solution.control_error["u"] < 1e-9
    assert solution.policy(0, 2) == pytest.approx(-2 * math.tanh(1), abs=1e-4)
    assert "global" in solution.notes[0]


@pytest.mark.parametrize("tol", [1e-4, 1e-12])
def test_other_tolerances(tol):
    text, objective, _ = EXACT["an arc that reaches the end"]
    solution = parse(text).solve("pmp", tol=tol)
    assert abs(solution.objective - objective) <= solution.error <= 2 * tol


def test_chattering_is_explained(problems):
    with pytest.raises(ocdsl.SolveError, match=r"singular arc of order two.*Fuller") as caught:
        ocdsl.load(problems / "fuller.oc").solve("pmp")
    assert caught.value.status == "chattering"
    assert caught.value.solution.objective == pytest.approx(0.268394, abs=1e-5)


def test_discrete_time_is_refused():
    with pytest.raises(ocdsl.ProblemError, match="time is discrete"):
        parse("time t in 0..3; state x = 1; control u; next(x) = x + u; minimize total(u^4 + x^2)").solve(
            "pmp"
        )
