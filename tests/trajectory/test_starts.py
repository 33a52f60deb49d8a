"""Starting from an earlier solution, and from nothing."""

import math
from dataclasses import replace

import numpy as np
import pytest

import ocdsl

TWO_WELLS = (
    "time t in [0, {}]; state x = 0; control u; x' = u; minimize integral(u^2) + final(9*(x^2 - 1)^2); "
)


def parse(text):
    return ocdsl.parse(text.replace("; ", "\n"))


@pytest.mark.parametrize("side", [1, -1])
def test_an_earlier_solution_picks_the_optimum_on_another_horizon(side):
    earlier = parse(TWO_WELLS.format(1) + f"guess x = {side}*t, u = {side}").solve("direct")
    for start in (earlier, replace(earlier, costate={}, trajectory={"x": earlier["x"]})):
        solution = parse(TWO_WELLS.format(2)).solve("direct", start=start)
        assert solution["x"][-1] == pytest.approx(side * math.sqrt(35 / 36))


@pytest.mark.parametrize("name", ["hypersensitive", "shuttle_reentry", "goddard_three_phase"])
def test_an_earlier_solution_saves_iterations(problems, name):
    problem = ocdsl.load(problems / f"{name}.oc")
    cold = problem.solve("direct")
    warm = problem.solve("direct", start=cold)
    assert abs(warm.objective - cold.objective) <= warm.error + cold.error
    assert warm.diagnostics["iterations"] < cold.diagnostics["iterations"]


def test_starts_from_another_method_and_in_discrete_time():
    problem = parse(
        "time t in 0..6; state x[2] = 1; control u[2]; next(x) = 2*x + u; minimize total(x @ x + u @ u)"
    )
    exact = problem.solve("riccati")
    assert problem.solve("direct", start=exact).objective == pytest.approx(exact.objective)


@pytest.mark.parametrize("value", [np.nan, -5.0, 1e200])
def test_a_useless_earlier_solution_gives_way_to_the_usual_starts(value):
    problem = parse("time t in [0, 1]; state x = 1; control u; x' = u; minimize integral(u^2 - log(x))")
    cold = problem.solve("direct")
    useless = replace(cold, trajectory={"x": np.full(len(cold.t), value), "u": np.zeros((len(cold.t), 3))})
    assert problem.solve("direct", start=useless).objective == pytest.approx(cold.objective)


def test_a_solution_of_something_else_is_refused():
    other = parse("time t in [0, 1]; state y = 1; control a; y' = a; minimize integral(y^2 + a^2)").solve(
        "direct"
    )
    with pytest.raises(ocdsl.ProblemError, match=r"shares no quantity.*y, a"):
        parse(TWO_WELLS.format(1)).solve("direct", start=other)


def test_didos_problem_is_not_unbounded():
    """The fence is an arc of a circle, here one that spans two radians."""
    radius = 1 / math.sin(1)
    solution = parse(
        "time t in [-1, 1]; state y = 0; control s; y' = s; "
        f"require final(y) == 0, integral(sqrt(1 + s^2)) == {2 * radius}; maximize integral(y)"
    ).solve("direct")
    assert solution.objective == pytest.approx(radius**2 * (1 - math.sin(2) / 2), rel=1e-6)


def test_a_straight_line_through_the_sun():
    text = (
        "time t in [0, 6]; state x = 1, y = 0, p = 0, q = 1; control a, b; let cube = (x^2 + y^2)^1.5; "
        "x' = p; y' = q; p' = a - x/cube; q' = b - y/cube; minimize integral(a^2 + b^2); "
        "require final(x) == -1.5, final(y) == 0, final(p) == 0, final(q) == -sqrt(1/1.5); "
    )
    guided = parse(text + "guess x = (1 + t/12)*cos(pi*t/6), y = (1 + t/12)*sin(pi*t/6)").solve("direct")
    assert parse(text).solve("direct").objective == pytest.approx(guided.objective, rel=2e-6)


def test_a_rocket_does_not_burn_more_than_its_mass():
    solution = parse(
        "variable T; time t in [0, T]; state h = 0, p = 0, q = 0, m = 117000; control a in [-1.57, 1.57]; "
        "let k = 2.165*exp(-h/8440)*sqrt(p^2 + q^2); h' = q; m' = -807.5; "
        "p' = (2.1e6*cos(a) - k*p)/m; q' = (2.1e6*sin(a) - k*q)/m - 9.80665; "
        "require final(h) == 185000, final(p) == 7796.7, final(q) == 0; minimize T"
    ).solve("direct")
    ideal = 117000 / 807.5 * (1 - math.exp(-7796.7 * 807.5 / 2.1e6))  # with no gravity or drag
    assert ideal < solution.objective < 117000 / 807.5


@pytest.mark.parametrize(
    ("text", "published"),
    [
        pytest.param(
            "variable T; time t in [0, T]; state x = 3.66, y = -1.86; control a; "
            "x' = cos(a) - y; y' = sin(a); require final(x) == 0, final(y) == 0; minimize T",
            "5.46",
            id="Zermelo's ship, in Bryson and Ho",
        ),
        pytest.param(
            "time t in [0, 3.32]; state r = 1, u = 0, v = 1; control a; let push = 0.1405/(1 - 0.0749*t); "
            "r' = u; u' = v^2/r - 1/r^2 + push*sin(a); v' = -u*v/r + push*cos(a); "
            "require final(u) == 0, final(v - sqrt(1/r)) == 0; maximize final(r)",
            "1.525",
            id="orbit raising, in Bryson and Ho",
        ),
        pytest.param(
            "time t in [0, 1]; state a = 1, b = 0; control u in [0, 1]; "
            "a' = u*(10*b - a); b' = u*(a - 10*b) - (1 - u)*b; maximize final(1 - a - b)",
            "0.048056",
            id="catalyst mixing, in COPS",
        ),
        pytest.param(
            "time t in [0, 12]; state a = 0.5, b = 0.7; control w in [0, 1]; a' = a - a*b - 0.4*a*w; "
            "b' = a*b - b - 0.2*b*w; minimize integral((a - 1)^2 + (b - 1)^2)",
            "1.34408",
            id="Sager's fishing",
        ),
        pytest.param(
            "time t in [0, 4.5]; state a = -5, b = -5; control u; a' = b; "
            "b' = -a + b*(1.4 - 0.14*b^2) + 4*u; require u + a/6 <= 0; minimize integral(u^2 + a^2)",
            "44.804",
            id="Rayleigh's circuit, in Betts",
        ),
    ],
)
def test_classics_need_no_guess(text, published):
    decimals = len(published.partition(".")[2])
    assert f"{parse(text).solve('direct').objective:.{decimals}f}" == published


@pytest.mark.parametrize("offset", [0, 0.2, -0.2])
@pytest.mark.parametrize("distance", ["(a - b) @ (a - b)", "norm(a - b)"])
def test_two_robots_pass_each_other_the_short_way(offset, distance):
    """Their difference follows two tangents and an arc of the unit circle."""
    solution = parse(
        f"time t in [0, 5]; state a[2] = [-2, 0], b[2] = [2, {offset}]; control u[2], w[2]; a' = u; b' = w; "
        f"require {distance} >= 1, final(a) == [2, 0], final(b) == [-2, {offset}]; "
        "minimize integral(u @ u + w @ w)"
    ).solve("direct")
    far = math.hypot(4, offset)
    length = 2 * (math.sqrt(far**2 - 1) + math.acos(abs(offset) / far) - math.acos(1 / far))
    assert solution.objective == pytest.approx(length**2 / 10, rel=1e-6)
