"""Objectives with variances, against closed forms and a direct search."""

import numpy as np
import pytest
from scipy.optimize import minimize

import ocdsl

MARKET = "time t in [0, 2] | state x = 1 | control u | noise W | dx = (0.05*x + 0.1*u)*dt + 0.2*u*dW | "


def solve(text):
    return ocdsl.parse(text.replace(" | ", "\n")).solve("riccati")


def frontier(mu, start=1, growth=0.1, sharpe=0.5):
    """The mean and the variance of the final wealth. The last two are r*T and ((b - r)/sigma)^2*T."""
    return start * np.exp(growth) + np.expm1(sharpe) / (2 * mu), np.expm1(sharpe) / (4 * mu**2)


def test_the_portfolio(problems):
    solution = ocdsl.load(problems / "portfolio.oc").solve()
    assert solution["x"][-1] == pytest.approx(3.137539, abs=1e-6)
    assert solution.sd["x"][-1] == pytest.approx(0.227314, abs=1e-6)
    assert solution.control["u"] == pytest.approx(65.912, abs=1e-3)
    assert solution.value(0, 2) == pytest.approx(solution.objective)
    assert list(solution.trajectory) == ["x", "u"]


def test_a_sweep_gives_the_efficient_frontier(problems):
    mu = np.array([1, 3, 10])
    table = ocdsl.load(problems / "portfolio.oc").sweep(over={"mu": mu})
    mean, variance = frontier(mu, 2, 0.0009758 * 52, ((0.0019 - 0.0009758) / 0.0038) ** 2 * 52)
    assert -table["-final(x)"] == pytest.approx(mean, rel=1e-8)
    assert table["mu*variance(final(x))"] == pytest.approx(mu * variance, rel=1e-8)
    assert (abs(table["objective"] - (mu * variance - mean)) <= table["error"]).all()


@pytest.mark.parametrize(
    ("objective", "factor"),
    [
        ("maximize final(x) - 4*variance(final(x))", -1),
        ("minimize (variance(1 - 2*final(x)) - final(x))/3", 1 / 3),
        ("minimize 3*variance(final(x)) + variance(final(t*x/2 + 1)) - final(x)", 1),
        ("minimize sum(variance(k*final(x)) for k in 1..2)*0.8 - final(x)", 1),
        ("minimize [0, 1] @ variance(final([x, 2*x])) - final(x)", 1),
    ],
)
def test_any_arrangement(objective, factor):
    mean, variance = frontier(4)
    assert solve(MARKET + objective).objective == pytest.approx(factor * (4 * variance - mean), rel=1e-8)


@pytest.mark.parametrize("mu", [1e-6, 1e6])
def test_extreme_weights(mu):
    mean, variance = frontier(mu)
    solution = solve(MARKET + f"minimize {mu}*variance(final(x)) - final(x)")
    assert abs(solution.objective - (mu * variance - mean)) <= solution.error < 1e-6 * mean


def test_steps_against_a_search_over_all_affine_feedbacks():
    solution = solve(
        "time t in 0..2 | state x ~ normal(1, 0.5) | state y = 0 | control u"
        " | noise w ~ choice([-0.5, 1]) | next(x) = x + u*w | next(y) = y + x + w"
        " | minimize 2*variance(final(x)) + variance(final(x - y)) + total(u^2/4) + final(y^2/10 - 3*x)"
    )
    start, *draws = np.array(np.meshgrid([0.5, 1.5], [-0.5, 1], [-0.5, 1])).reshape(3, -1)

    def cost(gains):
        x, y, spent = start, 0, 0
        for (a, b, c), w in zip(gains.reshape(2, 3), draws, strict=True):
            u = a * x + b * y + c
            x, y, spent = x + u * w, y + x + w, spent + u**2 / 4
        return 2 * x.var() + (x - y).var() + (spent + y**2 / 10 - 3 * x).mean()

    assert solution.objective == pytest.approx(minimize(cost, np.zeros(6)).fun, rel=1e-8)


def test_two_assets_over_several_periods():
    """Li and Ng (2000): each period multiplies the squared Sharpe ratio plus 1 by 1.5."""
    solution = solve(
        "time t in 0..5 | state x = 1 | control u[2] | noise r[2] ~ normal([0.1, 0.2], [0.2, 0.4])"
        " | next(x) = 1.02*x + r @ u | maximize final(x) - 2*variance(final(x))"
    )
    assert solution.objective == pytest.approx(1.02**5 + (1.5**5 - 1) / 8, rel=1e-12)


def test_a_variance_alone_is_removed_by_holding_the_bond():
    solution = solve(MARKET + "minimize variance(final(x))")
    assert solution.objective == pytest.approx(0, abs=1e-12)
    assert solution.control["u"] == pytest.approx(0, abs=1e-6)


def bold(sharpe, discrete):
    """A market in which the variance of the best portfolio is (exp(sharpe) - 1)/4, and the bond earns 0.1."""
    market = MARKET.replace("0.1*u", f"{0.2 * (sharpe / 2) ** 0.5}*u")
    if discrete:
        market = "time t in 0..100 | state x = 1 | control u | "
        market += f"noise r ~ normal({np.expm1(sharpe / 100) ** 0.5}, 1) | next(x) = exp(0.001)*x + r*u | "
    return market + "maximize final(x) - variance(final(x))"


@pytest.mark.parametrize("discrete", [False, True])
@pytest.mark.parametrize("sharpe", [20, 26])
def test_a_large_sharpe_ratio(sharpe, discrete):
    solution, (mean, variance) = solve(bold(sharpe, discrete)), frontier(1, sharpe=sharpe)
    assert abs(solution.objective - (mean - variance)) <= solution.error < 1e-6 * mean


@pytest.mark.parametrize("discrete", [False, True])
@pytest.mark.parametrize(("sharpe", "weight"), [(32, 1), (32, 1e8), (100, 1)])
def test_a_sharpe_ratio_beyond_floating_point_is_not_called_unbounded(sharpe, weight, discrete):
    with pytest.raises(ocdsl.SolveError, match="floating point cannot") as caught:
        solve(bold(sharpe, discrete) + f"*{weight}")
    assert caught.value.status == "ill-conditioned"


def test_a_concave_cost_that_outweighs_the_variance_has_no_bound():
    with pytest.raises(ocdsl.SolveError, match="no bound"):
        solve(MARKET + "minimize variance(final(x)) - 0.9*final(x^2)")


def test_a_gain_without_risk_has_no_bound():
    with pytest.raises(ocdsl.SolveError, match="no bound"):
        solve(
            "time t in 0..2 | state x = 1 | control u | noise w ~ normal(0, 1) | next(x) = x + u + w"
            " | minimize variance(final(x)) - final(x)"
        )


@pytest.mark.parametrize(
    ("objective", "words"),
    [
        ("maximize variance(final(x))", "rewards a variance"),
        ("minimize sqrt(variance(final(x))) - final(x)", "not linear in the variance"),
        ("minimize variance(final(x))*final(x)", "not linear in the variance"),
        ("minimize variance(final(x^2))", "nonlinear function"),
        ("minimize variance(integral(x))", "not of the final state"),
        ("minimize variance(final(x)) + risk_sensitive(1, final(x))", "risk-sensitive"),
    ],
)
def test_refusals(objective, words):
    with pytest.raises(ocdsl.ProblemError, match=words) as caught:
        solve(MARKET + objective)
    assert ":6:" in str(caught.value)
