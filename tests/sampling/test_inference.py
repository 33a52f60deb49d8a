"""`smoother` against exact recursions, and the chances of rare events against closed forms."""

import math

import numpy as np
import pytest
from scipy import special, stats

import ocdsl


def parsed(text, **params):
    return ocdsl.parse(text.replace("; ", "\n"), **params)


def gaussian_posterior(mean, covariance, seen, ys, variance):
    """Minus the log evidence, and the means and standard deviations."""
    outer = covariance[np.ix_(seen, seen)] + variance * np.eye(len(seen))
    gain = np.linalg.solve(outer, covariance[seen]).T
    spread = np.sqrt(np.diag(covariance - gain @ covariance[seen]))
    return -stats.multivariate_normal(mean[seen], outer).logpdf(ys), mean + gain @ (ys - mean[seen]), spread


def on_a_grid(x, start, move, likelihoods):
    """The forward and backward recursions; `move(t)` is a matrix from each x to each next one."""
    forward, action = [], 0
    for t, likelihood in enumerate(likelihoods):
        forward.append((forward[-1] @ move(t - 1) if t else start) * likelihood)
        action -= np.log(forward[-1].sum())
        forward[-1] /= forward[-1].sum()
    backward, means = np.ones(len(x)), []
    for t in reversed(range(len(likelihoods))):
        means.append(np.average(x, weights=forward[t] * backward))
        backward = move(t - 1) @ (backward * likelihoods[t])
        backward /= backward.max()
    return action, np.array(means[::-1])


def test_the_lectures_example(problems):
    solution = ocdsl.load(problems / "smoothing.oc").solve(seed=1)
    assert solution.method == "smoother"
    assert abs(solution.objective - 3.983111) < 3 * solution.error < 0.02
    assert solution["x"][25::25] == pytest.approx([0.424776, 0.684548, 0.182774, -0.351360], abs=0.01)
    assert solution.sd["x"][25::25] ** 2 == pytest.approx([0.058165, 0.061210, 0.061827, 0.070696], rel=0.06)


@pytest.mark.parametrize("resample", [None, True])
def test_continuous_time_with_an_uncertain_start_and_readings_out_of_order(resample):
    times, ys = [1, 0.3, 0, 0.3], np.array([2.1, 0.8, 0.4, 1.0])
    problem = parsed(
        "time t in [0, 1]; state x ~ normal(1, 2); noise W; dx = -x*dt + dW; "
        f"observe {ys.tolist()} ~ normal(x, 0.4) at {times}"
    )
    solution = problem.solve(seed=1, resample=resample)
    t = solution.t
    covariance = 3.5 * np.exp(-t - t[:, None]) + 0.5 * np.exp(-abs(t - t[:, None]))
    action, means, sds = gaussian_posterior(np.exp(-t), covariance, np.searchsorted(t, times), ys, 0.16)
    assert abs(solution.objective - action) < 3 * solution.error < 0.1
    assert solution["x"] == pytest.approx(means, abs=0.01 + 4 * solution.diagnostics["trajectory_error"]["x"])
    assert solution.sd["x"] == pytest.approx(sds, abs=0.04)


def test_a_vector_state_with_two_kinds_of_reading():
    problem = parsed(
        "time t in 0..2; state z[2] ~ normal(0, 1); noise w[2] ~ normal(0, 0.5); "
        "next(z) = [z[1] + z[2], z[2]] + w; "
        "observe [[1, 0.5], [2, 1]] ~ normal(z, 0.2) at [0, 2]; observe 1.7 ~ normal(z[1], 0.2) at 1"
    )
    a, noise = np.array([[1, 1], [0, 1]]), np.diag([1, 1, 0.25, 0.25, 0.25, 0.25])
    paths = np.block(
        [[np.linalg.matrix_power(a, i - j) if i >= j else 0 * a for j in range(3)] for i in range(3)]
    )
    ys = np.array([1, 0.5, 1.7, 2, 1])
    action, means, _ = gaussian_posterior(np.zeros(6), paths @ noise @ paths.T, [0, 1, 2, 4, 5], ys, 0.04)
    solution = problem.solve(seed=1)
    assert abs(solution.objective - action) < 3 * solution.error < 0.03
    assert solution["z"].ravel() == pytest.approx(means, abs=0.015)


def test_volatility_from_a_hundred_returns():
    rng, level, ys = np.random.default_rng(0), 0, []
    for _ in range(100):
        ys.append(math.exp(level / 2) * rng.normal())
        level = 0.95 * level + 0.3 * rng.normal()
    solution = parsed(
        "param ys = 0; time t in 0..99; state x ~ normal(0, 1); noise w ~ normal(0, 0.3); "
        "next(x) = 0.95*x + w; observe ys ~ normal(0, exp(x/2)) at [k for k in 0..99]",
        ys=ys,
    ).solve(seed=1)
    x, dx = np.linspace(-6, 6, 241, retstep=True)
    move = stats.norm.pdf(x, 0.95 * x[:, None], 0.3) * dx
    likelihoods = [stats.norm.pdf(y, 0, np.exp(x / 2)) for y in ys]
    action, means = on_a_grid(x, stats.norm.pdf(x) * dx, lambda t: move, likelihoods)
    assert "resamplings" not in solution.diagnostics
    assert abs(solution.objective - action) < 3 * solution.error < 0.05
    assert solution["x"] == pytest.approx(means, abs=0.03)


def test_readings_that_lose_the_sign_are_resampled():
    def drift(x, t):
        return x / 2 + 25 * x / (1 + x * x) + 8 * np.cos(1.2 * t)

    rng, level, ys = np.random.default_rng(0), 1, []
    for t in range(40):
        ys.append(level**2 / 20 + rng.normal())
        level = drift(level, t) + 3 * rng.normal()
    solution = parsed(
        "param ys = 0; time t in 0..39; state x ~ normal(0, 2); noise w ~ normal(0, 3); "
        "next(x) = x/2 + 25*x/(1 + x^2) + 8*cos(1.2*t) + w; "
        "observe ys ~ normal(x^2/20, 1) at [k for k in 0..39]",
        ys=ys,
    ).solve(seed=1, samples=200_000)
    x, dx = np.linspace(-35, 35, 701, retstep=True)
    action, means = on_a_grid(
        x,
        stats.norm.pdf(x, 0, 2) * dx,
        lambda t: np.exp(-((x - drift(x, t)[:, None]) ** 2) / 18) * dx / math.sqrt(18 * math.pi),
        [stats.norm.pdf(y, x**2 / 20) for y in ys],
    )
    assert solution.diagnostics["resamplings"] == 40
    assert abs(solution.objective - action) < 3 * solution.error < 0.2
    assert solution["x"] == pytest.approx(means, abs=4 * solution.diagnostics["trajectory_error"]["x"])


def test_a_hidden_constant_with_a_beta_prior():
    solution = parsed(
        "time t in 0..4; state p ~ beta(2, 3); next(p) = p; "
        "observe [1, 1, 0, 1, 1] ~ bernoulli(p) at [0, 1, 2, 3, 4]"
    ).solve(seed=1)
    assert abs(solution.objective - special.betaln(2, 3) + special.betaln(6, 4)) < 3 * solution.error < 0.03
    assert solution["p"] == pytest.approx(0.6, abs=0.01)


def test_a_wall_is_evidence_about_the_start():
    solution = parsed("time t in [0, 1]; state x ~ normal(0, 1); noise W; dx = dW; require x > 0").solve(
        seed=1
    )
    assert abs(solution.objective - math.log(4)) < 3 * solution.error < 0.04
    assert solution["x"][0] == pytest.approx(1 / math.sqrt(math.pi) * 2, abs=0.03)


def test_what_the_smoother_refuses():
    head = "time t in [0, 1]; state x = 0; noise W; observe 1 ~ normal(x, 1) at 1; "
    for rest, reason in [
        ("control u; dx = u*dt + dW", "'u' is a control"),
        ("dx = dW; minimize final(x)", "objective"),
        ("dx = dW; stop when x > 2", "stop early"),
    ]:
        with pytest.raises(ocdsl.ProblemError, match=reason):
            parsed(head + rest).solve("smoother")


WALK = "time t in [0, 1]; state x = 0; noise W; dx = dW; "
RARE = {
    "a start": (
        "time t in [0, 1]; state x ~ normal(8, 1); x' = 0; maximize 3*final(1 if x < 0 else 0)",
        3 * stats.norm.sf(8),
    ),
    "a level": (WALK + "stop when x >= 6; minimize final(x >= 6)", 2 * stats.norm.sf(6)),
    "either side": (WALK + "minimize -final(abs(x) > 7)", -2 * stats.norm.sf(7)),
    "an option": (WALK + "minimize final(max(x - 5, 0))/2", (stats.norm.pdf(5) - 5 * stats.norm.sf(5)) / 2),
    "a heavy tail": (WALK + "minimize exp(9*final(x))", math.exp(40.5)),
    "a sum of draws": (
        "time t in 0..25; state x = 0; noise w ~ normal(0, 1); next(x) = w; minimize total(w) > 30",
        stats.norm.sf(6),
    ),
    "ruin": (
        "time t in [0, inf]; state x = 0; noise W; dx = -dt + dW; "
        "stop when x >= 8 or x <= -1; minimize final(x > 0)",
        math.expm1(2) / math.expm1(18),
    ),
}


@pytest.mark.parametrize(("text", "exact"), RARE.values(), ids=RARE)
def test_a_rare_event(text, exact):
    solution = parsed(text).solve("path_integral", seed=1)
    assert abs(solution.objective - exact) < 3 * solution.error < 0.033 * abs(exact)


@pytest.mark.parametrize("mu", [2, 10])
def test_the_lectures_rare_event(problems, mu):
    solution = ocdsl.load(problems / "rare_event.oc", mu=mu).solve(seed=1)
    assert abs(solution.objective - stats.norm.sf(mu)) < 3 * solution.error < 0.033 * stats.norm.sf(mu)
    assert solution["x"][-1] == pytest.approx(mu - stats.norm.pdf(mu) / stats.norm.sf(mu), abs=0.01)


def test_an_event_that_no_path_meets_is_not_called_impossible():
    with pytest.raises(ocdsl.SolveError, match="below"):
        parsed(WALK + "minimize final(x > 7)").solve("path_integral", seed=1, guide="none")
