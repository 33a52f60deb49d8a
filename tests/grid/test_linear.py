"""The linear Bellman equation against closed forms, published values and Riccati's answer."""

import numpy as np
import pytest
from scipy.stats import norm

import ocdsl
from ocdsl.derive.structure import Unfit
from ocdsl.methods.grid.lattice import Lattice
from ocdsl.methods.grid.linear import LINEAR_BELLMAN
from ocdsl.methods.grid.linear.bellman import tables
from ocdsl.methods.grid.linear.leap import Leaps
from ocdsl.methods.grid.linear.march import March
from ocdsl.methods.grid.linear.scope import linear_problem

LINE = "time t in [0, 1]\nstate x = 1\ncontrol u\nnoise W\ndx = u*dt + dW\n"
PLANE = "time t in [0, 1]\nstate x = 1, y = 0\n"


def solve(problem, **options):
    problem = ocdsl.parse(problem) if isinstance(problem, str) else problem
    return problem.solve("linear_bellman", **options)


def agrees(solution, exact, most=3e-3):
    assert abs(solution.objective - exact) <= solution.error + 1e-6 <= most * max(1, abs(exact))


def on_line(text, lower, upper, points, times, end="open"):
    """J at (time, point), and the points."""
    lattice = Lattice(np.array([lower]), np.array([upper]), (points,), ((end, end),))
    found = tables(linear_problem(ocdsl.parse(text).model), lattice, np.array(times), points, lambda: None)
    return found.values, lattice.axes[0]


def test_delayed_choice_breaks_symmetry_at_time_to_go_one_over_nu(problems):
    solution = solve(ocdsl.load(problems / "delayed_choice.oc"))
    agrees(solution, 0.822365)
    controls = solution.policy([0, 1, 1.5], 0.5).ravel()
    assert controls == pytest.approx([-0.127541, -0.037883, 0.523188], abs=3e-3)
    assert solution.policy(0.95, 0.05) < 0 < solution.policy(1.05, 0.05)


@pytest.mark.parametrize(("horizon", "value", "control"), [(3, -1.8814, 0.133), (10, -8.5063, -0.710)])
def test_two_wells(problems, horizon, value, control):
    solution = solve(ocdsl.load(problems / "two_wells.oc", T=horizon))
    assert solution.value(0, 2) == pytest.approx(value, abs=2e-3)
    assert solution.control["u"] == pytest.approx(control, abs=5e-3)


def test_first_exit(problems):
    k = np.sqrt(2) / 0.5
    agrees(solve(ocdsl.load(problems / "first_exit.oc")), -0.5 * np.log((1 + np.exp(-2)) / (2 * np.cosh(k))))


def test_a_path_that_never_stops_has_no_final_term():
    text = LINE.replace("[0, 1]", "[0, inf]").replace("u*dt", "(1 + u)*dt") + "stop when x <= 0\n"
    text += "domain x in [0, 8]\n"
    agrees(solve(text + "minimize integral(u^2/2) + final(3)"), -np.log(1 - np.exp(-2) + np.exp(-5)))


def test_exit_from_a_disc():
    text = PLANE.replace("[0, 1]", "[0, inf]") + "control u, v\nnoise A, B\ndx = u*dt + dA\ndy = v*dt + dB\n"
    solution = solve(text + "stop when x^2 + y^2 >= 4\nminimize integral(u^2 + v^2 + 1)/2")
    agrees(solution, np.log(np.i0(2) / np.i0(1)))


def test_first_exit_does_not_underflow(problems):
    text = (problems / "first_exit.oc").read_text().replace("nu = 0.5", "nu = 0.001")
    values, x = on_line(text, -1.1, 1.1, 1251, [0.0])
    assert np.interp(0, x, values[0]) == pytest.approx(np.sqrt(2), rel=2e-3)  # ψ is about e^-1414


def test_a_finite_horizon_does_not_underflow():
    text = (
        LINE.replace("noise W", "noise W ~ wiener(0.01)") + "minimize integral(u^2/2 + 50) + final(x^2 + 90)"
    )
    agrees(solve(text), 140 + 1 / 3 + 0.005 * np.log(3))


def test_double_slit():
    text = """time t in [0, 2]\nstate x = 0\ncontrol u\nnoise W\ndx = u*dt + dW
        require at(1, -6 < x < -4 or 6 < x < 8)\nminimize integral(0.1*u^2/2) + final(x^2/2)"""
    solution = solve(text)
    agrees(solution, 1.945395)
    assert solution.control["u"] == pytest.approx(-4.12352, abs=0.02)


@pytest.mark.parametrize(
    ("condition", "chance"),
    [("x > 0.0137", 2 * norm.cdf(0.9863) - 1), ("at(0.37, x > 1.0137)", norm.sf(0.0137 / 0.37**0.5))],
)
def test_walls_between_points_are_of_second_order(condition, chance):
    text = LINE + f"require {condition}\nminimize integral(u^2/2)"
    for points in (61, 121, 241):
        values, x = on_line(text, -5, 7, points, [0.0, 1.0])
        assert abs(np.interp(1, x, values[0]) + np.log(chance)) < (x[1] - x[0]) ** 2 / 10


def test_a_wall_thinner_than_a_cell_holds():
    agrees(solve(LINE + "require abs(x) > 0.002\nminimize integral(u^2/2)"), -np.log(2 * norm.cdf(0.998) - 1))


def test_a_cost_briefer_than_a_step_counts():
    solution = solve(LINE + "minimize integral(u^2/2 + (1e4*x^2 if 0.5 < t < 0.5001 else 0))")
    agrees(solution, 0.5 + np.log(2) / 2)


def test_a_moving_wall():
    survives = norm.cdf(0) - np.exp(2) * norm.cdf(-2)
    agrees(solve(LINE + "require x > t\nminimize integral(u^2/2)", points=97), -np.log(survives), 0.01)


def faint(text, nu):
    return text.replace("noise W", f"noise W ~ wiener({nu})")


def test_a_small_lambda():
    agrees(solve(faint(LINE, 1e-5) + "minimize integral(u^2/2) + final(x^2)", points=65), 1 / 3 + 5.5e-6)


def test_exact_targets_at_a_small_lambda():
    solution = solve(faint(LINE, 1e-4) + "require final(x) in {-1, 2}\nminimize integral(u^2/2)", points=65)
    agrees(solution, -1e-4 * norm.logpdf(1, 0, 0.01))
    assert solution.control["u"] == pytest.approx(1, abs=1e-3)


def test_a_wall_at_a_small_lambda():
    text = faint(LINE, 1e-4).replace("u*dt", "(u - 2)*dt") + "require x > 0\nminimize integral(u^2/2)"
    direct, mirrored = norm.logcdf(-100), 4e4 + norm.logcdf(-300)
    agrees(solve(text, points=257), -1e-4 * (direct + np.log1p(-np.exp(mirrored - direct))), 0.05)


def spatial(count, nu, horizon, rest):
    return (
        f"time t in [0, {horizon}]\nstate x[{count}] = 0.5\ncontrol u[{count}]\n"
        f"noise W[{count}] ~ wiener({nu})\ndx = u*dt + dW\n{rest}"
    )


def in_cube(text, count, half, points, march=March, steps=8):
    """The tables, and J at the start."""
    ends = (("open", "open"),) * count
    lattice = Lattice(np.full(count, 0.5 - half), np.full(count, 0.5 + half), (points,) * count, ends)
    model = ocdsl.parse(text).model
    times = np.array([0.0] if model.endless else [0.0, 1.0])
    found = tables(linear_problem(model), lattice, times, steps, lambda: None, march)
    return found, found.values[0].ravel()[lattice.size // 2]


def test_leaps_find_a_corner_between_points():
    text = spatial(2, 1e-4, 1, "require final(x[1] > 1.53 and x[2] < 0.07)\nminimize integral(sum(u^2))/2")
    exact = -1e-4 * (norm.logsf(103) + norm.logsf(43))
    assert in_cube(text, 2, 1.5, 33, Leaps, 1)[1] == pytest.approx(exact, rel=5e-3)


def test_leaps_settle_on_an_infinite_horizon():
    text = spatial(1, 1e-4, "inf", "minimize average(sum(u^2 + x^2)/2 + 1)")
    assert in_cube(text, 1, 2, 65, Leaps)[0].average == pytest.approx(1 + 5e-5, abs=2e-6)
    text = spatial(1, 1e-4, "inf", "stop when abs(x[1]) >= 1\nminimize integral(sum(u^2) + 1)/2")
    assert in_cube(text, 1, 2, 401, Leaps)[1] == pytest.approx(0.5, abs=0.011)  # to within a cell


@pytest.mark.parametrize(("count", "nu", "march"), [(3, 1, March), (4, 1, March), (3, 1e-3, Leaps)])
def test_three_and_four_states(count, nu, march):
    text = spatial(count, nu, 1, "minimize integral(sum(u^2 + x^2))/2 + final(sum(x^2))/2")
    assert in_cube(text, count, 2.5, 13, march)[1] == pytest.approx(count * (1 / 8 + nu / 2), rel=0.02)


def test_infinite_horizons_with_three_states():
    text = spatial(3, 1, "inf", "stop when sum(x^2) >= 4\nminimize integral(sum(u^2) + 1)/2")
    r = 0.75**0.5
    assert in_cube(text, 3, 2.6, 21)[1] == pytest.approx(np.log(np.sinh(2) / 2 * r / np.sinh(r)), rel=5e-3)
    text = spatial(3, 1, "inf", "minimize average(sum(u^2 + x^2)/2)")
    assert in_cube(text, 3, 4, 21)[0].average == pytest.approx(1.5, rel=0.015)


def test_a_long_run_average_with_unstable_drift():
    text = LINE.replace("[0, 1]", "[0, inf]").replace("u*dt", "(x/2 + u)*dt")
    agrees(solve(text + "minimize average(u^2 + x^2)"), (1 + 5**0.5) / 2)


def test_a_bound_is_a_wall():
    text = LINE.replace("state x", "state x in [0, inf]") + "minimize integral(u^2/2)"
    agrees(solve(text), -np.log(2 * norm.cdf(1) - 1))


def test_stopping_before_the_end():
    text = LINE + "stop when x <= 0\nminimize integral(u^2/2) + final(2 if t < 1 else 0)"
    survives = 2 * norm.cdf(1) - 1
    agrees(solve(text), -np.log(survives + (1 - survives) * np.exp(-2)))


def test_a_periodic_state():
    text = LINE.replace("state x", "state x in [-pi, pi] periodic").replace("u*dt", "(1 + u)*dt")
    agrees(
        solve(text + "minimize integral(u^2/2) - final(log(2 + cos(x)))"), -np.log(2 + np.cos(2) / np.e**0.5)
    )


def test_a_long_run_average():
    solution = solve(LINE.replace("[0, 1]", "[0, inf]") + "minimize average(u^2/2 + 2*x^2)")
    agrees(solution, 1)
    assert solution.control["u"] == pytest.approx(-2, abs=0.01)


@pytest.mark.parametrize("theta", [-1, 0.5, 1, 1.4])
def test_risk(theta):
    solution = solve(LINE + f"minimize risk_sensitive({theta}, integral(u^2/2) + final(x^2/2))")
    c = 1 - theta
    agrees(solution, 1 / (2 * (1 + c)) + (np.log(1 + c) / (2 * c) if c else 0.5))
    assert solution.control["u"] == pytest.approx(-1 / (1 + c), abs=0.01)


def test_risk_keeps_the_constants_of_its_cost():
    solution = solve(
        LINE + "minimize 3 + risk_sensitive(0.5, integral(u^2/2) + final(x^2/2) + initial(x) + 2)"
    )
    agrees(solution, 6.738798)


@pytest.mark.parametrize("theta", [2.05, 4])
def test_risk_breaks_down(theta):
    with pytest.raises(ocdsl.SolveError, match="breaks down"):
        solve(LINE + f"minimize risk_sensitive({theta}, integral(u^2/2) + final(x^2/2))")


@pytest.mark.parametrize(
    "text",
    [
        LINE.replace("u*dt", "(u - t*x)*dt") + "minimize integral(u^2 + u*x + x^2) + at(0.3, x^2)",
        PLANE
        + "control u\nnoise W\ndx = y*dt\ndy = (u - x)*dt + dW\nminimize integral(u^2/2 + x^2) + final(y^2)",
        PLANE + "control u, v\nnoise A, B\ndx = u*dt + dA\ndy = (u + v)*dt + dA + dB\n"
        "minimize integral(u^2/2 + v^2/2) + final((x - y)^2 + y^2)",
    ],
    ids=["time-varying", "degenerate", "correlated"],
)
def test_agrees_with_riccati(text):
    found, exact = solve(text, points=65), ocdsl.parse(text).solve("riccati")
    agrees(found, exact.objective, 0.05)
    assert found.objective == pytest.approx(exact.objective, rel=0.01)
    assert found.control["u"] == pytest.approx(exact.control["u"], abs=0.03)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (LINE.replace("control u", "control u in [-1, 1]") + "minimize integral(u^2)", "bounded"),
        (spatial(5, 1, 1, "minimize integral(sum(u^2))"), "GB"),
        (LINE + "stop when x == 0\nminimize integral(u^2 + 1)", "equality"),
        (LINE.replace("[0, 1]", "[0, inf]") + "minimize integral(u^2 + x^2)", "infinite horizon"),
        (
            PLANE + "control u\nnoise W\ndx = y*dt\ndy = u*dt + dW\nrequire x > 0\nminimize integral(u^2)",
            "no noise",
        ),
    ],
)
def test_refusals(text, reason):
    with pytest.raises(Unfit, match=reason):
        LINEAR_BELLMAN.fit(ocdsl.parse(text).model)
