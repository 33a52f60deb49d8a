"""Stopping, periodic states, walls and choices, against closed forms."""

import math

import numpy as np
import pytest

import ocdsl

LINE = "time t in [0, 2]; state x = 0; control u; x' = u; "
FOREVER = "time t in [0, inf]; state x = 0; control u in [-1, 1]; x' = u; "
FREE = "variable T in [0.1, 20]; time t in [0, T]; state x = 0; control u in [-1, 1]; x' = u; "
STEPS = "time t in 0..inf; state x = 0; control u in [-1, 1]; next(x) = x + u; "
DIAL = "time t in [0, 1]; state a in [-pi, pi] periodic = 3; control u; a' = u; "
THROW = (
    "time t in [0, inf]; variable a in [0.1, 1.5]; state x = 0, y = 0, v = 20*sin(a); "
    "x' = 20*cos(a); y' = v; v' = -10; maximize final(x); "
)

EXACT = {
    "least time": (FOREVER + "stop when x >= 3; minimize integral(1)", 3),
    "least end time": (FOREVER + "stop when x == -3; minimize final(t)", 3),
    "the nearer exit": (FOREVER + "stop when x > 3 or x < -2; minimize integral(1 + u^2)", 4),
    "either side": (FOREVER + "stop when abs(x - 0.5) >= 2; minimize integral(1)", 1.5),
    "parking": (
        "time t in [0, inf]; state x = 1, v = 0; control u in [-1, 1]; x' = v; v' = u; "
        "stop when x == 0 and v == 0; minimize integral(1)",
        2,
    ),
    "a corner": (
        "time t in [0, 20]; state x[2] = 0; control u[2]; x' = u; stop when x[1] >= 3 and x[2] >= 4; "
        "minimize integral(1 + u @ u)",
        10,
    ),
    "already there": (FOREVER + "stop when x <= 1; minimize integral(1) + final(x + 7)", 7),
    "stopping is too dear": (LINE + "stop when x >= 9; minimize integral(1 + u^2)", 2),
    "stopping pays": (LINE + "stop when x >= 0.5; minimize integral(1 + u^2)", 1),
    "no passing through": (LINE + "stop when x >= 1; minimize integral(u^2) - 10*final(x)", -9.5),
    "a discounted prize": (FOREVER + "stop when x >= 2; maximize final(exp(-t/2))", math.exp(-1)),
    "better never": (FOREVER + "stop when x >= 2; maximize integral(exp(-t) * (1 - u^2))", 1),
    "a throw": (THROW + "stop when y < 0", 40),
    "a throw, coming down": (THROW + "stop when y <= 0 and v < 0", 40),
    "a fall": (
        "time t in [0, inf]; state y = 45, v = 0; y' = v; v' = -10; stop when y <= 0; minimize final(t)",
        3,
    ),
    "fewest steps": (STEPS + "stop when x >= 3.5; minimize total(1)", 4),
    "steps that just arrive": (STEPS + "stop when x >= 3; minimize total(1)", 3),
    "steps that just arrive, at a cost": (STEPS + "stop when x >= 3; minimize total(1 + u^2/10)", 3.3),
    "steps that must go beyond": (STEPS + "stop when x > 3; minimize total(1)", 4),
    "steps that land on the edge": (
        "time t in 0..6; state x = 0; next(x) = x + 1; stop when x >= 3; maximize total(0.5^t)",
        1.75,
    ),
    "a thin band": (
        LINE + "stop when 0.99 <= x <= 1.01; minimize integral(u^2) - 10*final(x)",
        0.99**2 / 2 - 9.9,
    ),
    "the first of many crossings": (
        "time t in [0, inf]; state x = 1, v = 0; x' = v; v' = -x/25; stop when x <= 0; maximize final(t)",
        2.5 * math.pi,
    ),
    "an arc of the circle": (
        "time t in [0, 1]; state a in [0, 10] periodic = 1; control u; a' = u; require final(a) >= 7; "
        "minimize integral(u^2)",
        1,
    ),
    "a whole turn": (
        "time t in [0, 1]; state a in [0, 1] periodic = free; control u; a' = 0.9 + u; "
        "require final(a) == initial(a); minimize integral(u^2)",
        0.01,
    ),
    "cheapest steps": (STEPS + "stop when x >= 3; minimize total(1 + 4*u^2)", 12),
    "across the seam": (DIAL + "require final(a) == -3; minimize integral(u^2)", (2 * math.pi - 6) ** 2),
    "carried round": (
        "time t in [0, 1]; state a in [0, 1] periodic = 0; control u; a' = 3.1 + u; require final(a) == 0.2; "
        "minimize integral(u^2)",
        0.01,
    ),
    "a cost of the wrapped angle": (
        "time t in [0, 1]; state a in [-1, 1] periodic = 0; control u; a' = 2.2 + u; "
        "minimize integral(u^2) + final(a^2)",
        0.02,
    ),
    "steps across the seam": (
        "time t in 0..4; state a in [0, 10] periodic = 9; control u; next(a) = a + u; require final(a) == 1; "
        "minimize total(u^2)",
        1,
    ),
    "stopping across the seam": (DIAL + "stop when a == -3; minimize integral(1 + u^2)", 4 * math.pi - 12),
    "a wall": (LINE + "minimize integral(u^2 + (inf if x > 1 else 0)) - 10*final(x)", -9.5),
    "a wall by product": (LINE + "maximize 10*final(x) - integral(u^2 + inf*(x > 1 or x < -1))", 9.5),
    "a wall at the end": (LINE + "minimize integral(u^2) + final(0 if x >= 1 else inf)", 0.5),
    "a wall that the last step is spared": (
        "time t in 0..2; state x = 0; control u in [-1, 1]; next(x) = x + u; "
        "minimize total(inf*(x > 0.5)) - final(x)",
        -1.5,
    ),
    "two targets": (LINE + "require final(x) in {-1, 2}; minimize integral((u - 0.4)^2)", 0.72),
    "two regions": (LINE + "require final(x) <= -1 or final(x) >= 3; minimize integral(u^2)", 0.5),
    "a late limit": (FREE + "require t < 1 or u <= 0.5, final(x) == 2; minimize T", 3),
    "a limit that comes too late": (FREE + "require t < 5 or u <= 0.5, final(x) == 2; minimize T", 2),
    "a wall out of reach": (
        "time t in [0, 1]; state x in [-5, 5] reflecting = 0; control u; x' = u; "
        "minimize integral(u^2) - final(x)",
        -0.25,
    ),
    "a table in time": (
        LINE + "require final(x) == 0; minimize integral((u - interp(t, [0, 1, 2], [0, 1, 2]))^2)",
        2,
    ),
    "a table of two": (
        LINE + "param Z = [[-20, -10, 0], [-10, 0, 10], [0, 10, 20]]; "
        "minimize integral(u^2 + interp(x, t, [-10, 0, 10], [-10, 0, 10], Z))",
        2 - 2 / 3,
    ),
    "a cycle": (
        "time t in [0, 2*pi]; state x = free; control u; x' = u; require final(x) == initial(x); "
        "minimize integral((x - sin(t))^2 + u^2)",
        math.pi / 2,
    ),
    "a jump and a waypoint": (
        LINE + "phase a until 1, b; jump x = x - 1 after a; require at(0.5, x) == 1, final(x) == 3; "
        "minimize integral(u^2)",
        8,
    ),
}


def solve(text):
    return ocdsl.parse(text.replace("; ", "\n")).solve("direct")


@pytest.mark.parametrize("name", EXACT)
def test_closed_forms(name):
    text, exact = EXACT[name]
    solution = solve(text)
    assert abs(solution.objective - exact) <= solution.error <= 1e-5 * max(1, abs(exact))


def test_loaded_data_drives_the_dynamics(tmp_path):
    (tmp_path / "wind.csv").write_text("time,speed\n0,0\n1,1\n2,2\n")
    wind = 'interp(t, load("wind.csv", "time"), load("wind.csv", "speed"))'
    text = LINE.replace("x' = u", f"x' = u + {wind}") + "require final(x) == 0; minimize integral(u^2)"
    (tmp_path / "drift.oc").write_text(text.replace("; ", "\n"))
    solution = ocdsl.load(tmp_path / "drift.oc").solve("direct")
    assert abs(solution.objective - 2) <= solution.error <= 1e-5


def test_a_stop_leaves_only_the_users_variables():
    solution = solve(EXACT["a throw"][0])
    assert solution.variables == pytest.approx({"a": math.pi / 4}, abs=1e-4)
    assert solution.t[-1] == pytest.approx(2 * math.sqrt(2), abs=1e-4)


def test_a_warm_start_passes_through_the_rewrites():
    problem = ocdsl.parse((FOREVER + "stop when x >= 300; minimize integral(1 + abs(u))").replace("; ", "\n"))
    cold = problem.solve("direct")
    warm = problem.solve("direct", start=cold)
    assert abs(warm.objective - 600) <= warm.error
    assert warm.diagnostics["iterations"] < cold.diagnostics["iterations"]


def test_a_periodic_state_comes_back_wrapped():
    angle = solve(EXACT["across the seam"][0])["a"]
    assert angle[[0, -1]] == pytest.approx([3, -3])
    assert np.all((abs(angle) >= 3 - 1e-6) & (abs(angle) <= math.pi))


def test_a_stop_out_of_reach_names_its_line():
    with pytest.raises(ocdsl.SolveError, match=r"line 5") as caught:
        solve(FOREVER + "stop when x >= 3; require x <= 2; minimize integral(1)")
    assert caught.value.status == "infeasible"


@pytest.mark.parametrize(
    ("text", "line"),
    [
        (FOREVER + "stop when u > 0.5; minimize integral(1)", 5),
        (LINE + "stop when x > 0.5; minimize integral(u^2) + at(1, x)", 5),
        (LINE + "minimize integral(u^2 + inf*(x > 1 and x < 2))", 5),
        (FOREVER + "minimize average(u^2 + x^4)", 5),
        (FREE + "require sin(t) < 0 or x >= 1; minimize T", 6),
        (EXACT["a wall out of reach"][0].replace("5, 5", "0.1, 0.1"), 2),
    ],
)
def test_refusals(text, line):
    with pytest.raises(ocdsl.ProblemError) as caught:
        solve(text)
    assert caught.value.diagnostics[0].span.line == line
