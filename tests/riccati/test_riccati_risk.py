"""Risk-sensitive objectives, against closed forms and against Gaussian integrals over whole paths."""

import numpy as np
import pytest
from scipy.integrate import solve_ivp
from scipy.optimize import minimize

import ocdsl

NOISY = "time t in [0, 1] | state x = 1 | control u | noise W | "
STEPS = "time t in 0..3 | state x = 1 | control u | "
COST = "integral(u^2/2) + final(x^2/2)"


def problem(text):
    return ocdsl.parse(text.replace(" | ", "\n"))


def solve(text):
    return problem(text).solve("riccati")


def closed_form(theta, tau=1.0, x=1.0):
    """The value and the control of problems/risk_sensitive.oc."""
    c = 1 - theta
    d = 1 + tau * c
    return x**2 / (2 * d) + (np.log1p(tau * c) / (2 * c) if c else tau / 2), -x / d


def certainty_equivalent(theta, form):
    """Of v'Mv, where v is unit normal noises and then a 1."""
    a, b = form[:-1, :-1], form[:-1, -1]
    m = np.eye(len(a)) - 2 * theta * a
    if np.linalg.eigvalsh(m).min() <= 0:
        return 1e6
    return form[-1, -1] + 2 * theta * b @ np.linalg.solve(m, b) - np.linalg.slogdet(m)[1] / (2 * theta)


def test_the_example(problems):
    solution = ocdsl.load(problems / "risk_sensitive.oc").solve()
    assert solution.method == "riccati"
    assert solution.objective == pytest.approx(0.658791, abs=1e-6)
    assert sum(solution.terms.values()) == pytest.approx(solution.objective)


@pytest.mark.parametrize("theta", [-50, -1, 0, 1e-12, 0.5, 1, 1.99])
def test_the_closed_form(theta):
    solution = solve(NOISY + f"dx = u*dt + dW | minimize risk_sensitive({theta}, {COST})")
    assert abs(solution.objective - closed_form(theta)[0]) <= solution.error < 1e-6
    value, control = closed_form(theta, 0.6, -2)
    assert solution.value(0.4, -2) == pytest.approx(value, rel=1e-6)
    assert solution.policy(0.4, -2) == pytest.approx(control, rel=1e-6)


def test_factors_constants_and_rewards():
    solution = solve(NOISY + f"dx = u*dt + dW | maximize 3 + 2*risk_sensitive(-0.5, 1 - ({COST}))")
    reward = 2 - 2 * closed_form(0.5)[0]
    assert solution.objective == pytest.approx(3 + reward)
    assert list(solution.terms.values()) == pytest.approx([3, reward])


@pytest.mark.parametrize(
    ("text", "status", "words"),
    [
        (NOISY + f"dx = u*dt + dW | minimize risk_sensitive(3, {COST})", "infinite", "at t = 0.5:"),
        (NOISY + f"dx = u*dt + dW | minimize risk_sensitive(2, {COST})", "infinite", "at t = 0:"),
        (
            NOISY + "dx = u*dt + dW | minimize risk_sensitive(-3, integral(u^2/2) - final(x^2/2))",
            "unbounded",
            "at t = 0.75",
        ),
        (
            STEPS + "noise w ~ normal(0, 1) | next(x) = x + u + w | minimize risk_sensitive(1, final(x^2))",
            "infinite",
            "at t = 2:",
        ),
        (
            "time t in [0, 1] | state x ~ normal(0, 2) | control u | x' = u"
            f" | minimize risk_sensitive(1, {COST})",
            "infinite",
            "random start",
        ),
    ],
)
def test_a_breakdown_is_reported_with_its_time(text, status, words):
    with pytest.raises(ocdsl.SolveError, match=words) as caught:
        solve(text)
    assert caught.value.status == status


@pytest.mark.parametrize(("theta", "discount"), [(0.15, 1), (-0.8, 1), (0.15, 0.7)])
def test_steps_against_a_search_over_all_affine_feedbacks(theta, discount):
    solution = solve(
        "time t in 0..3 | state x ~ normal(1, 0.5) | state y = -1 | control u | noise w ~ normal(0.2, 0.7)"
        " | next(x) = x + y/2 + w | next(y) = 0.9*y + u - w/2 + t"
        f" | minimize risk_sensitive({theta}, total({discount}^t*((x - 1)^2 + u^2 + u*y))"
        " + at(2, x*y/4) + final(y^2))"
    )

    def risk_of(gains):
        *noises, one = np.eye(5)
        x, y, form = one + 0.5 * noises[3], -one, np.zeros((5, 5))
        for t, (a, b, c) in enumerate(gains.reshape(3, 3)):
            u, w = a * x + b * y + c * one, 0.2 * one + 0.7 * noises[t]
            form += discount**t * (np.outer(x - one, x - one) + np.outer(u, u + y))
            form += (t == 2) * np.outer(x, y) / 4
            x, y = x + y / 2 + w, 0.9 * y + u - w / 2 + t * one
        form += np.outer(y, y)
        return certainty_equivalent(theta, (form + form.T) / 2)

    rows = np.array([solution.policy(t, [[1, 0], [0, 1], [0, 0]])[:, 0] for t in range(3)])
    rows[:, :2] -= rows[:, 2:]
    assert risk_of(rows) == pytest.approx(solution.objective, rel=1e-12)
    assert minimize(risk_of, 0.9 * rows.ravel()).fun == pytest.approx(solution.objective, rel=1e-7)
    assert solution.error < 1e-10


@pytest.mark.parametrize("theta", [0.3, -2])
def test_two_states_with_a_discount_a_waypoint_and_a_random_start(theta):
    solution = solve(
        "time t in [0, 2] | state x ~ normal(1, 0.3) | state v = 0 | control u"
        " | noise W[2] ~ wiener([[0.3, 0.1], [0.1, 0.5]]) | dx = v*dt + dW[1] | dv = (u + sin(t))*dt + dW[2]"
        f" | minimize risk_sensitive({theta}, integral(exp(-t/2)*(x^2 + u^2))"
        " + at(1, (x - 1)^2) + final(v^2))"
    )
    noise = np.pad([[0.3, 0.1], [0.1, 0.5]], (0, 1))

    def rate(t, flat):
        p, a = flat.reshape(3, 3), np.array([[0, 1, 0], [0, 0, np.sin(t)], [0, 0, 0]])
        change = a.T @ p + p @ a + 2 * theta * p @ noise @ p - np.exp(t / 2) * np.outer(p[1], p[1])
        return -(change + np.diag([np.exp(-t / 2), 0, np.trace(noise @ p)])).ravel()

    p = np.diag([0.0, 1, 0]).ravel()
    p = solve_ivp(rate, (2, 1), p, rtol=1e-11, atol=1e-12).y[:, -1] + np.outer([1, 0, -1], [1, 0, -1]).ravel()
    p = solve_ivp(rate, (1, 0), p, rtol=1e-11, atol=1e-12).y[:, -1].reshape(3, 3)
    start = np.array([[0.3, 1], [0, 0], [0, 1]])
    assert solution.objective == pytest.approx(certainty_equivalent(theta, start.T @ p @ start), rel=1e-8)


@pytest.mark.parametrize(
    ("time", "rest"),
    [
        ("[0, {}]", "noise W | dx = (x + u)*dt + dW | minimize risk_sensitive(0.2, integral(exp(-t)*{}))"),
        (
            "0..{}",
            "noise w ~ normal(0, 1) | next(x) = x + u + w | minimize risk_sensitive(0.2, total(0.5^t*{}))",
        ),
    ],
)
def test_no_end_is_the_limit_of_long_horizons(time, rest):
    endless, long = (
        solve(f"time t in {time.format(end)} | state x = 1 | control u | " + rest.format("(x^2 + u^2)"))
        for end in ("inf", 60)
    )
    assert endless.objective == pytest.approx(long.objective, rel=1e-7)


def test_without_chance_risk_changes_nothing():
    text = "time t in [0, inf] | state x = 1 | control u | x' = u"
    assert solve(text + " | minimize risk_sensitive(9, integral(x^2 + u^2))").objective == pytest.approx(1)


def test_the_cameron_martin_formula():
    text = "time t in [0, 1] | state x = 0 | noise W | dx = dW | minimize risk_sensitive(1, integral(x^2))"
    assert solve(text).objective == pytest.approx(-np.log(np.cos(np.sqrt(2))) / 2, rel=1e-9)


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        (NOISY + f"dx = u*dt + x*dW | minimize risk_sensitive(1, {COST})", 5, "depends on the path"),
        (NOISY + f"dx = u*dt + dW | minimize final(x) + risk_sensitive(1, {COST})", 6, "risk-sensitive"),
        (NOISY + f"dx = u*dt + dW | minimize risk_sensitive(1, {COST})^2", 6, "risk-sensitive"),
        (
            NOISY.replace("x = 1", "x ~ uniform(0, 1)") + f"dx = u*dt | minimize risk_sensitive(1, {COST})",
            2,
            "not normal",
        ),
        (
            NOISY.replace("1]", "inf]") + "dx = u*dt + dW | minimize risk_sensitive(1, average(x^2 + u^2))",
            1,
            "needs a discount",
        ),
        (
            STEPS + "noise w ~ uniform(0, 1) | next(x) = u + w | minimize risk_sensitive(1, final(x^2))",
            4,
            "not normal",
        ),
        (
            STEPS + "noise w ~ normal(0, x) | next(x) = u + w | minimize risk_sensitive(1, final(x^2))",
            5,
            "depends on the path",
        ),
        (
            STEPS + "noise w ~ normal(0, 1) | next(x) = u | minimize risk_sensitive(1, total(u^2 + w*x))",
            6,
            "holds a noise",
        ),
    ],
)
def test_refusals(text, line, words):
    with pytest.raises(ocdsl.ProblemError, match=words) as caught:
        solve(text)
    assert f":{line}:" in str(caught.value)
