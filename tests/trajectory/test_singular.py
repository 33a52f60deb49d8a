"""Singular points at an end of the horizon, and singular arcs along it."""

import numpy as np
import pytest
from scipy.optimize import brentq

import ocdsl

SLIDE = """
    param across = 2, down = 2, g = 9.8, ceiling = -inf
    variable T
    time t in [0, T]
    state x = 0, y in [ceiling, inf] = 0
    control a
    x' = sqrt(2*g*y)*sin(a)
    y' = sqrt(2*g*y)*cos(a)
    require final(x) == across, final(y) == down
    minimize T
"""


@pytest.mark.parametrize("ceiling", [-np.inf, 0])
@pytest.mark.parametrize(("across", "down", "g"), [(2, 2, 9.8), (10, 5, 9.81), (3, 1, 1), (1, 4, 32)])
def test_a_slide_from_rest_with_its_speed_as_a_root(across, down, g, ceiling):
    turn = brentq(lambda a: (a - np.sin(a)) / (1 - np.cos(a)) - across / down, 1e-3, 6)
    exact = turn * np.sqrt(down / (1 - np.cos(turn)) / g)
    solution = ocdsl.parse(SLIDE, across=across, down=down, g=g, ceiling=ceiling).solve("direct")
    assert abs(solution.objective - exact) <= solution.error <= 1.1e-6 * exact


def test_an_infinite_integrand_is_told_from_an_infinite_integral():
    text = (
        "time t in [0, 1]\nstate x = 0\ncontrol u\nx' = u\nrequire final(x) == 1\nminimize integral(u^2 + {})"
    )
    solution = ocdsl.parse(text.format("-log(t)")).solve("direct")
    assert abs(solution.objective - 2) <= solution.error < 3e-6
    with pytest.raises(ocdsl.SolveError, match="near t = 0"):
        ocdsl.parse(text.format("1/t")).solve("direct")


def test_a_singular_arc_does_not_chatter_where_that_would_pay():
    rocket = """
        variable T in [20, 100]
        time t in [0, T]
        state h = 0, v = 0, m in [1, 3] = 3
        control thrust in [0, 193.044]
        h' = v
        v' = (thrust - 5.49153484923381e-5*v^2*exp(-h/23800))/m - 32.174
        m' = -thrust/1580.942527987656
        maximize final(h)
    """
    solution = ocdsl.parse(rocket).solve("direct")
    assert solution.objective == pytest.approx(18550.8718638, rel=1e-8)  # yapss, with the arcs as phases
    assert len(solution.diagnostics["switch_times"]) == 2
    assert (np.diff(solution["thrust"]) < 1).all()
    assert solution.diagnostics["nodes"] < 200


def test_a_table_that_ends_on_a_bound_does_not_stall_the_search():
    climb = """
        time t in [0, 2]
        state h in [0, inf] = 0, v = 0
        control u
        h' = v
        v' = u - interp(h, [0, 1, 2], [1, 2, 3])
        require final(h) == 1, final(v) == 0
        minimize integral(u^2)
    """
    solution = ocdsl.parse(climb).solve("direct")
    plain = ocdsl.parse(climb.replace("interp(h, [0, 1, 2], [1, 2, 3])", "(1 + h)")).solve("direct")
    assert solution.objective == pytest.approx(plain.objective, rel=1e-6)
    assert solution.diagnostics["iterations"] < 100


def test_a_steep_slope_cannot_hide_between_the_nodes():
    text = "time t in [0, 2]\nstate y = 0.01\ncontrol s\ny' = s\nrequire final(y) == 1\n"
    solution = ocdsl.parse(text + "minimize integral(sqrt((1 + s^2)/y))").solve("direct")

    def ends(radius):  # the cycloid's angles at the two depths, the second after its lowest point
        return np.arccos(1 - 0.01 / radius), 2 * np.pi - np.arccos(1 - 1 / radius)

    radius = brentq(lambda r: r * np.diff([a - np.sin(a) for a in ends(r)])[0] - 2, 0.5, 1)
    assert abs(solution.objective - np.sqrt(2 * radius) * np.diff(ends(radius))[0]) <= solution.error


def test_two_limits_on_one_slack_hold_the_state_between_them():
    text = "time t in [0, 8]\nstate x = 1\ncontrol u in [-1, 1], p\nx' = u\nrequire x <= p, -x <= p\n"
    solution = ocdsl.parse(text + "minimize integral(p + abs(u))").solve("direct")
    assert abs(solution.objective - 1.5) <= solution.error
    assert solution.diagnostics["nodes"] < 500
