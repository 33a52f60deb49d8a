"""Unknowns in the dynamics: the derived filters against Bayes' rule, and dual control."""

import numpy as np
import pytest
import sympy as sp
from scipy import stats

import ocdsl
from ocdsl.derive.belief import believing
from ocdsl.model.calculus import derivative
from ocdsl.model.flat import flatten

STEPS = "time t in 0..2; control u; minimize total(u^2); "
FLOW = "time t in [0, 1]; control u in [-1, 1]; minimize integral(u^2); "


def parsed(text):
    return ocdsl.parse(text.replace("; ", "\n"))


def at(text, **point):
    model = believing(parsed(text).model).model
    return model, model.at({s: point[s.name] for s in (*model.x, *model.u, *model.w)})


def stepped(text, **point):
    model, here = at(text, **point)
    return flatten(here, [state.dynamics[0].rate for state in model.states])


def test_three_values_seen_through_two_states_with_a_shared_noise():
    text = (
        STEPS
        + "state x = 0, y = 1; unknown a ~ choice([2, 0.5, 1]); noise w[2] ~ normal([0, 0.1], [1, 0.5]); "
        "next(x) = x + sin(a*u) + w[1]; next(y) = y*exp(w[1]*x + a*w[2])"
    )
    x, y, *theta = stepped(text, x=0.3, y=2, u=0.7, theta=[0.2, -0.1], a=1, w=[0.4, -0.6])
    laws = [([0.3 + np.sin(0.7 * a), 0.1 * a], [[1, 0.3], [0.3, 0.09 + a**2 / 4]]) for a in (0.5, 1, 2)]
    fits = np.array([stats.multivariate_normal(*law).logpdf([x, np.log(y / 2)]) for law in laws])
    assert theta == pytest.approx([0.2, -0.1] + (fits[1:] - fits[0]) / 2)


def test_a_state_that_only_repeats_another_adds_nothing():
    text = STEPS + "state v = 0{}; unknown a ~ choice([-1, 1]); noise w ~ normal(0, 2); next(v) = v + a*u + w"
    point = {"x": 1, "v": 0.2, "u": 0.7, "theta": 0.1, "a": -1, "w": 0.4}
    for each in (text.format(""), text.format(", x = 0") + "; next(x) = x + 0.1*next(v)"):
        assert stepped(each, **point)[-1] == pytest.approx(0.1 + 0.7 * (0.4 - 0.7) / 4)


def test_a_normal_gain_follows_kalman():
    text = STEPS + "state x = 0; unknown b ~ normal(1, 2); noise w ~ normal(0, 0.5); next(x) = x + b*u + w"
    x, mean, variance = stepped(text, x=1, u=0.7, b_mean=0.4, b_variance=3, b=1.2, w=-0.3)
    precision = 1 / 3 + 0.7**2 / 0.25
    assert (mean, variance) == pytest.approx(((0.4 / 3 + 0.7 * (x - 1) / 0.25) / precision, 1 / precision))


def test_in_continuous_time_the_probabilities_are_martingales():
    text = FLOW + (
        "state x[2] = 0; unknown a ~ choice([0, 1, 3]); noise W[2] ~ wiener([[1, 0.3], [0.3, 0.5]]); "
        "dx[1] = a*u*dt + dW[1]; dx[2] = (x[1] - a^2)*dt + 2*dW[2]"
    )
    model, here = at(text, x=[0.2, 0.1], u=0.6, theta=[0.3, -0.2], W=[0, 0])
    change = model.states[-1].dynamics[0]
    gain = 2 * np.vstack([[0, 0], here(derivative(change.diffusion, model.w[0]))])
    drift, chances = (
        2 * np.append(0, here(change.rate)),
        np.exp([0, 0.6, -0.4]) / np.exp([0, 0.6, -0.4]).sum(),
    )
    gain, noise = gain - chances @ gain, np.array([[1, 0.3], [0.3, 0.5]])
    spreads = np.einsum("ij,jk,ik->i", gain, noise, gain)
    assert drift - chances @ drift + (spreads - chances @ spreads) / 2 == pytest.approx(0, abs=1e-12)
    signals = np.array([[0.6 * a, -(a**2) / 2] for a in (0, 1, 3)])  # Wonham's filter
    assert gain == pytest.approx((signals - chances @ signals) @ np.linalg.inv(noise))


def test_the_augmented_equation(problems):
    derived = ocdsl.load(problems / "dual_control_continuous.oc").derive()
    names = "u nu theta J_x J_theta J_xx J_theta_theta J_x_theta".split()
    u, nu, theta, jx, jt, jxx, jtt, jxt = (derived.symbols[name] for name in names)
    m = sp.tanh(theta)
    expected = u**2 / 2 + m * u * jx + m * u**2 / nu * jt + nu * jxx / 2 + u**2 * jtt / (2 * nu) + u * jxt
    assert sp.expand(derived.hjb.rhs.args[0] - expected) == 0
    assert "belief" in derived.forms


def test_the_update_is_in_the_users_names(problems):
    derived = ocdsl.load(problems / "bandit.oc").derive("belief")
    assert "next(p_successes[2]) = p_successes[2] + (win if arm == 2 else 0)" in derived.text()
    assert "bernoulli((p_successes[arm] + 1)/(p_trials[arm] + 2))" in derived.text()


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (FLOW + "state x = 0; unknown a ~ choice([1, 2]); x' = a*u", "at once"),
        (FLOW + "state x = 0; unknown a ~ choice([1, 2]); noise W; dx = u*dt + a*dW", "at once"),
        (FLOW + "state x = 0; unknown a ~ normal(0, 1); noise W; dx = u*a^2*dt + dW", "linearly"),
        (
            STEPS
            + "state x = 0; unknown a ~ bernoulli(0.5); noise w ~ normal(0, 1); next(x) = max(0, a*u + w)",
            "not linear",
        ),
    ],
)
def test_refusals(text, reason):
    problem = parsed(text)
    assert reason in problem.check().methods["dp" if problem.model.time.discrete else "hjb"].reason


def test_probing_in_continuous_time(problems):
    """The recursion in 10, 20 and 40 steps, on splines, gives 1.879, 1.734 and 1.665, which tend to 1.60."""
    solution = ocdsl.load(problems / "dual_control_continuous.oc").solve(points=41)
    assert solution.states == ("x", "theta")
    assert abs(solution.objective - 1.60) <= solution.error < 0.3
    assert abs(solution.control["u"]) == pytest.approx(2)
    assert solution.value(0, [2, 3]) < solution.objective


def test_probing_in_discrete_time(problems):
    """By quadrature over the closed form of the last step. With even odds, not to push would cost 5."""
    solution = ocdsl.load(problems / "dual_control.oc").solve()
    assert abs(solution.objective - 3.484018511) <= solution.error < 4e-3
    assert abs(solution.control["u"]) == pytest.approx(1.004866663, abs=2e-3)
    assert solution.value(0, [[2, 0.5], [2, 1]]) == pytest.approx([2.812989712, 2.250656846], abs=3e-3)
    assert solution.policy(0, [2, 1]) == pytest.approx(-1.14485769, abs=0.01)


def test_a_certain_prior_leaves_nothing_to_learn(problems):
    solution = ocdsl.load(problems / "dual_control.oc", chance=1).solve()
    assert solution.states == ("x",)
    assert abs(solution.objective - 22 / 15) <= solution.error


def test_counts_beside_a_real_control():
    """Kelly's bets are made once only wins have been seen, at chances of 3/5 and 2/3."""
    solution = parsed(
        "time t in 0..3; unknown p ~ beta(2, 2); control f in [0, 0.9]; noise w ~ bernoulli(p); "
        "maximize total(log(1 + f*(2*w - 1)))"
    ).solve()
    growth = [np.log(2) - stats.bernoulli(q).entropy() for q in (3 / 5, 2 / 3)]
    assert solution.objective == pytest.approx(np.dot([0.5, 0.3], growth), abs=1e-5)
