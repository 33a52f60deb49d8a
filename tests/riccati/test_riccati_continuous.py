"""Continuous time against closed forms: coefficients that change, stiffness, and costs with no bound."""

import math
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import quad

import ocdsl


def solve(horizon, *lines, x="= 1", **options):
    text = "\n".join([f"time t in [{horizon}]", f"state x {x}", "control u", *lines])
    return ocdsl.parse(text).solve("riccati", **options)


def is_right(solution, exact):
    assert abs(solution.objective - exact) <= solution.error + 1e-14 * abs(exact)
    assert solution.error <= 1e-6 * abs(exact)


@pytest.mark.parametrize(
    ("gain", "reach"),
    [
        ("(1 if t < 0.7 else 3)", 0.7 + 9 * 1.3),
        ("1000*(1 <= t <= 1.000001)", 1e6 * (1.000001 - 1)),
        ("1000*((t - 1.2345)^2 < 2^-40)", 1e6 * 2**-19),
        ("100*exp(-((t - 1.2345)/1e-4)^2/2)", math.sqrt(math.pi)),
        ("100/cosh((t - 1.2345)/1e-4)", 2),
        ("(sin(100*pi*t) > 0)", 1),
        ("mod(3*t, 1)", 2 / 3),
        ("[1, 2, 0, 3][floor(2*t) + 1]", 7),
        ("sqrt(t)", 2),
        ("max(0, t - 1)", 1 / 3),
        ("interp(t, [0, 1.3, 1.3001, 1.3002, 2], [0, 0, 100, 0, 0])", 26 / 35),
    ],
)
def test_a_gain_that_changes(gain, reach):
    """The optimum is 1/(1 + the integral of the squared gain)."""
    solution = solve("0, 2", f"x' = {gain}*u", "minimize integral(u^2) + final(x^2)")
    assert solution.objective == pytest.approx(1 / (1 + reach), rel=1e-8)
    assert solution["x"][-1] == pytest.approx(1 / (1 + reach), rel=1e-7)


def test_the_policy_jumps_where_the_gain_does():
    solution = solve("0, 2", "x' = (1 if t < 0.7 else 3)*u", "minimize integral(u^2) + final(x^2)")
    assert_allclose(
        solution.policy([0.7 - 1e-9, 0.7], 1)[:, 0], np.array([-1, -3]) / (1 + 9 * 1.3), rtol=1e-6
    )


def test_a_narrow_push_that_costs_nothing_still_moves_the_state():
    solution = solve("0, 2", "x' = exp(-((t - 1.2)/1e-4)^2)/1e-4", "minimize integral(u^2)")
    assert solution["x"][-1] == pytest.approx(1 + math.sqrt(math.pi))


def test_costs_at_single_times():
    waypoints = "sum(at(times[k], (x - k)^2) for k in 1..2)"
    objective = f"minimize integral(u^2) + {waypoints} + initial(3*x) + at(2, 0*x + 1) + 5"
    solution = solve("0, 2", "param times = [0.5, 1]", "x' = u", objective, steps=4)
    is_right(solution, 6 / 11 + 9)
    assert_allclose(list(solution.terms.values()), [(4**2 + 6**2) / 242, (4 + 36) / 121, 3, 1, 5])
    assert_allclose(solution["x"], np.array([11, 13, 16, 16, 16]) / 11)


def test_a_random_start_with_no_control():
    text = "time t in [0, 1] \n state x ~ uniform(0, 6) \n noise W ~ wiener(2) \n dx = -x*dt + dW"
    solution = ocdsl.parse(text + "\n minimize final(x^2)").solve()
    is_right(solution, 1 + 11 * math.exp(-2))
    assert_allclose(solution["x"], 3 * np.exp(-solution.t), rtol=1e-7)
    assert_allclose(solution.sd["x"] ** 2, 1 + 2 * np.exp(-2 * solution.t), rtol=1e-7)


def test_a_random_start_with_a_control():
    lines = "noise W", "dx = u*dt + dW", "minimize integral(u^2/2) + final(x^2)"
    solution = solve("0, 1", *lines, x="~ normal(1, 2)")
    is_right(solution, 5 / 3 + math.log(3) / 2)
    assert solution.sd["u"][0] == pytest.approx(4 / 3)


def test_a_variance_that_changes():
    lines = "noise W ~ wiener(t^2)", "dx = u*dt + dW", "minimize integral(u^2) + final(x^2)"
    is_right(solve("0, 1", *lines), 1 / 2 + quad(lambda t: t**2 / (2 - t), 0, 1)[0])


@pytest.mark.parametrize(("start", "discount"), [(0, "t"), (3, "t"), (2000, "(t - 2000)")])
def test_the_value_is_in_the_money_of_its_time(start, discount):
    solution = solve(f"{start}, {start} + 60", "x' = u", f"minimize integral(exp(-{discount})*(x^2 + u^2))")
    p = (math.sqrt(5) - 1) / 2
    is_right(solution, p * (math.exp(-start) if discount == "t" else 1))
    assert_allclose(solution.value([start, start + 20], 2), 4 * p)
    assert solution.costate["x"][0] == pytest.approx(2 * solution.objective)


@pytest.mark.parametrize("weight", ["1", "(1 + exp(-1e9*(t + 1)))"], ids=["constant", "collocated"])
class TestStiffness:
    def test_a_long_horizon(self, weight):
        solution = solve(
            "0, 1e6", "noise W", "dx = (x + u)*dt + dW", f"minimize integral({weight}*x^2 + u^2)"
        )
        p = 1 + math.sqrt(2)
        is_right(solution, p + 1e6 * p + math.log((2 - math.sqrt(2)) / 4))
        assert np.interp(1, solution.t, solution["x"]) == pytest.approx(math.exp(-math.sqrt(2)), rel=0.05)

    def test_a_long_discounted_horizon(self, weight):
        lines = "noise W", "dx = u*dt + dW", f"minimize integral(exp(-t)*({weight}*x^2 + u^2))"
        is_right(solve("0, 1e6", *lines), math.sqrt(5) - 1)

    def test_a_cheap_control(self, weight):
        is_right(solve("0, 1", "x' = u", f"minimize integral({weight}*x^2 + 1e-14*u^2)"), 1e-7)

    def test_a_heavy_target(self, weight):
        solution = solve("0, 1", "x' = u", f"minimize integral({weight}*u^2) + 1e12*final((x - 3)^2)")
        is_right(solution, 4 / (1 + 1e-12))
        assert solution.control["u"] == pytest.approx(2)

    def test_a_target_far_from_zero(self, weight):
        objective = f"minimize integral({weight}*(x - 1e8 - 1)^2 + u^2)"
        is_right(solve("0, 1", "x' = u", objective, x="= 1e8"), math.tanh(1))

    def test_equal_lags_in_a_row(self, weight):
        lines = "state y = 0, z = 0", "x' = -1000*x", "y' = 1000*(x - y)", "z' = 1000*(y - z)"
        is_right(solve("0, 100", *lines, f"minimize integral({weight}*z^2 + u^2)"), 3 / 16_000)

    def test_an_escape_gives_its_time(self, weight):
        lines = "x' = u", f"minimize integral(u^2 - {weight}*x^2)"
        is_right(solve("0, 1.57", *lines), -math.tan(1.57))
        with pytest.raises(ocdsl.SolveError, match="escapes to infinity") as failure:
            solve("0, 30", *lines)
        assert failure.value.status == "unbounded"
        assert float(re.search(r"t = ([\d.]+)", str(failure.value))[1]) == pytest.approx(
            30 - math.pi / 2, abs=1e-4
        )

    def test_an_oscillation_that_fits_the_horizon(self, weight):
        lines = "state v = 0", "x' = v", "v' = -x", f"minimize final(x^2) + integral({weight}*u^2)"
        solution, t = solve("0, 20*pi", *lines), np.linspace(0, 60, 77)
        assert_allclose(solution.value(t, [1, 0]), np.cos(t) ** 2, atol=1e-6)


@pytest.mark.parametrize(
    ("objective", "exact"),
    [("final(x^2)", math.exp(-1)), ("integral(x^2)", 1 - math.exp(-1))],
)
def test_noise_alone_can_weigh_the_control(objective, exact):
    solution = solve("0, 1", "noise W", "dx = u*dt + u*dW", f"minimize {objective}")
    is_right(solution, exact)
    assert_allclose(solution.policy([0, 0.5, 1], 1), -1, rtol=1e-6)


def test_the_portfolio_with_a_fixed_target():
    """The inner problem of Zhou and Li's mean-variance embedding."""
    lines = (
        "noise W",
        "dx = (0.0009758*x + 0.0009242*u)*dt + 0.0038*u*dW",
        "minimize final((x - 3.187539078)^2)",
    )
    solution = solve("0, 52", *lines, x="= 2")
    assert solution["x"][-1] == pytest.approx(3.137539078)
    assert solution.sd["x"][-1] == pytest.approx(0.2273144366)
    assert solution.control["u"] == pytest.approx(65.91217784)


def test_a_negative_weight_holds_while_the_noise_outweighs_it():
    lines = "noise W", "dx = u*dt + u*dW", "minimize final(x^2) - integral(u^2)/10"
    p = solve("0, 1", *lines).objective
    assert math.log(p) + (1 / p - 1) / 10 == pytest.approx(-1)
    with pytest.raises(ocdsl.SolveError, match=rf"t = {5 - math.log(10) + 0.9:.5f}.*'u'"):
        solve("0, 5", *lines)


def test_controls_that_change_nothing_stay_at_zero():
    solution = solve("0, 1", "control v, idle", "x' = u + v", "minimize integral((u + v)^2 + x^2)")
    is_right(solution, math.tanh(1))
    assert solution.control["idle"] == 0


def test_perfect_tracking_costs_nothing():
    solution = solve("0, 2", "x' = u", "minimize integral((x - cos(t))^2 + (u + sin(t))^2)")
    assert abs(solution.objective) <= solution.error < 1e-11
    assert_allclose(solution["x"], np.cos(solution.t), atol=1e-7)


def test_an_end_cost_of_zero_is_reached():
    solution = solve(
        "0, 1", "noise W", "state y = 0", "x' = u", "dy = dW", "minimize final((x - 1)^2) + integral(u^2)"
    )
    assert abs(solution.objective) <= solution.error < 1e-11


@pytest.mark.parametrize(
    ("lines", "status", "words"),
    [
        (("x' = u", "minimize integral(x^2 - u^2)"), "unbounded", "ever more of 'u'"),
        (("x' = 400*x", "minimize integral(u^2) + final(x^2)"), "overflow", "largest number"),
        (("x' = sqrt(t - 1)*u", "minimize integral(u^2 + x^2)"), "undefined", "dynamics is not finite"),
        (("x' = u", "minimize integral(u^2 + x^2/(t - 1.1)^2 + 1/(t - 1.1)^2)"), "not converged", "t = 1.1"),
    ],
)
def test_failures_say_why(lines, status, words):
    with pytest.raises(ocdsl.SolveError, match=words) as failure:
        solve("0, 2", *lines)
    assert failure.value.status == status


def test_a_large_stiff_problem():
    """The heat equation with a control at each point, whose modes are scalar problems."""
    text = """
    param n = 60
    time t in [0, 1]
    state x[n] = 1
    control u[n]
    x[i]' = n^2*((x[i+1] if i < n else 0) - 2*x[i] + (x[i-1] if i > 1 else 0)) + u[i] for i in 1..n
    minimize integral(x @ x + u @ u)
    """
    a, modes = np.linalg.eigh(3600 * (np.eye(60, k=1) + np.eye(60, k=-1) - 2 * np.eye(60)))
    g = np.hypot(a, 1)
    assert ocdsl.parse(text).solve().objective == pytest.approx(
        modes.sum(axis=0) ** 2 @ (1 / (g / np.tanh(g) - a)), rel=1e-9
    )


def test_two_unstable_agents_need_only_agree():
    """Their sum costs nothing and grows by e^40; their difference is a scalar problem with gain 2."""
    lines = "state y = 2", "control v", "noise W[2]", "dx = (x + u)*dt + dW[1]", "dy = (y + v)*dt + dW[2]"
    solution = solve("0, 40", *lines, "minimize integral((x - y)^2 + u^2 + v^2)")
    g = math.sqrt(3)
    is_right(solution, (1 + g) / 2 + 40 * (1 + g) + math.log((1 - 1 / g) / 2))
    assert solution["x"][-1] == pytest.approx(1.5 * math.exp(40))
    assert solution.sd["y"][-1] == pytest.approx(math.exp(40) / 2)
    assert np.interp(20, solution.t, solution.sd["u"]) == pytest.approx((1 + g) / 2 / math.sqrt(g))


def test_a_faint_noise_grows_along_an_unstable_mode():
    solution = solve("0, 30", "noise W", "dx = x*dt + 1e-12*dW", "minimize integral(u^2)", x="= 0")
    assert_allclose(solution.sd["x"], 1e-12 * np.sqrt(np.expm1(2 * solution.t) / 2), rtol=1e-6)


def test_a_cross_term_can_hide_a_growing_mode():
    solution = solve("0, 100", "x' = u", "minimize integral((0.3*x - 0.7*u)^2 + 1)")
    is_right(solution, 100)
    assert solution.control["u"] == pytest.approx(3 / 7)
