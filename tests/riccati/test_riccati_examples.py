"""The bundled problems against their known answers, and what a solution holds."""

import json
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ocdsl


def test_two_ovens(problems):
    solution = ocdsl.load(problems / "two_ovens.oc").solve()
    assert solution.method == "riccati"
    assert solution.objective == pytest.approx(38.01939757, abs=1e-8)
    assert_allclose(solution["u"][:2], [1.626084214, 5.420280713], atol=1e-9)
    assert solution["x"][2] == pytest.approx(4.225674184, abs=1e-9)
    x = np.array([-3.0, 0, 8])
    assert_allclose(solution.policy(1, x)[:, 0], 7 * (5 - 0.3 * x) / 5.9)
    assert_allclose(solution.value(2, x), 10 * (x - 5) ** 2)
    assert_allclose(list(solution.terms.values()), [1.626084214**2 + 5.420280713**2, 10 * 0.774325816**2])


def test_noise_keeps_the_ovens_law(problems):
    solution = ocdsl.load(problems / "two_ovens.oc", sd=1).solve()
    assert solution.objective == pytest.approx(48.17193994, abs=1e-8)
    assert solution.control["u"] == pytest.approx(1.626084214, abs=1e-9)
    assert_allclose(solution.sd["x"], [0, 1, np.hypot(1, 0.3 / 5.9)])
    assert_allclose(solution.sd["u"][:2], [0, 2.1 / 5.9])


@pytest.mark.parametrize(
    ("q", "r", "p0", "c0"), [(1, 1, 2.357771653, 1.463744895), (2, 0.5, 1.617270392, 1.296636681)]
)
def test_scalar_riccati_at_all_times(problems, q, r, p0, c0):
    solution = ocdsl.load(problems / "scalar_riccati.oc", Q=q, R=r).solve()
    assert solution.objective == pytest.approx(p0 / 2 + c0, abs=1e-8)
    rng = np.random.default_rng(0)
    t, x, g = np.append(rng.uniform(0, 2, 500), [0, 2]), rng.normal(size=502), np.sqrt(1 + q / r)
    tau = 2 - t
    p = q * np.tanh(g * tau) / (g - np.tanh(g * tau))
    c = r / 2 * (tau + np.log(np.cosh(g * tau) - np.sinh(g * tau) / g))
    assert_allclose(solution.policy(t, x)[:, 0], -p * x / r, atol=1e-6)
    assert_allclose(solution.value(t, x), p * x**2 / 2 + c, atol=1e-6)
    assert abs(solution.objective - p[-2] / 2 - c[-2]) <= solution.error < 1e-7
    assert abs(solution.control["u"] + p[-2] / r) <= solution.control_error["u"] < 1e-6
    assert_allclose(solution.costate["x"], -r * solution["u"], atol=1e-7)


def test_multiplicative_noise(problems):
    solution = ocdsl.load(problems / "multiplicative_noise.oc").solve()
    found = solution.diagnostics
    assert solution.objective == pytest.approx(0.9144056547, abs=1e-9)
    assert found["policy_cost"] == pytest.approx(0.9144056547, abs=1e-9)
    assert_allclose(found["gain"], [[0.883792449, 1.412367899]], atol=1e-8)
    assert_allclose(found["offset"], [-0.1775840716], atol=1e-8)
    assert_allclose(
        found["riccati_matrix"], [[1.2064515, 0.3697328917], [0.3697328917, 0.5661878996]], atol=1e-8
    )
    assert solution.value(0, [0, 0]) == pytest.approx(0.1212330939, abs=1e-9)


@pytest.mark.parametrize(
    ("text", "objective"),
    [
        ("x' = u \n minimize integral(u^2/2) + final(x^2)", 1 / 3),
        ("noise W \n dx = u*dt + dW \n minimize integral(u^2/2) + final(x^2)", 0.8826394777),
        ("x' = u \n minimize integral(u^2 + x^2)/2", 0.380797078),
    ],
)
def test_the_lectures_scalar_problems(text, objective):
    solution = ocdsl.parse(f"time t in [0, 1] \n state x = 1 \n control u \n {text}").solve()
    assert solution.objective == pytest.approx(objective, abs=1e-9)


HORIZONS = {
    "[0, 2]": "dx = (x + u + 1)*dt + x*dW/3 \n noise W \n {} (integral(x^2 + u^2 + x*u) + final(x) + 2)",
    "[0, inf]": "dx = (x + u + 1)*dt + dW \n noise W \n {} integral(exp(-t)*(x^2 + u^2))",
    "0..4": "next(x) = x + u + w \n noise w ~ poisson(2) \n {} total(x^2 + u^2)",
    "0..inf": "next(x) = x + u + w \n noise w ~ poisson(2) \n {} average(x^2 + u^2)",
}


def either(horizon, sense):
    return ocdsl.parse(
        f"time t in {horizon} \n state x = 1 \n control u \n {HORIZONS[horizon].format(sense)}"
    )


@pytest.mark.parametrize("horizon", HORIZONS)
def test_maximize_is_minimize_turned_round(horizon):
    cost, reward = either(horizon, "minimize").solve(), either(horizon, "maximize -").solve()
    assert reward.objective == pytest.approx(-cost.objective)
    assert sum(reward.terms.values()) == pytest.approx(reward.objective)
    assert_allclose(reward["u"][0], cost["u"][0])
    assert_allclose(reward.value(1, 2), -cost.value(1, 2))


@pytest.mark.parametrize("horizon", HORIZONS)
@pytest.mark.parametrize("factor", [1e-10, 1e10])
def test_the_size_of_the_cost_does_not_matter(horizon, factor):
    plain, scaled = either(horizon, "minimize").solve(), either(horizon, f"minimize {factor} *").solve()
    assert scaled.objective == pytest.approx(factor * plain.objective, rel=1e-8, abs=0)
    assert_allclose(scaled.control["u"], plain.control["u"], rtol=1e-7)


@pytest.mark.parametrize("horizon", HORIZONS)
def test_saving_keeps_the_policy_and_the_value(horizon, tmp_path):
    solution = either(horizon, "minimize").solve()
    solution.save(tmp_path / "run.npz")
    loaded = ocdsl.load_solution(tmp_path / "run.npz")
    assert loaded.policy(1, 0.3) == solution.policy(1, 0.3)
    assert loaded.value(1, 0.3) == solution.value(1, 0.3)
    assert json.dumps(solution.to_dict(), allow_nan=False)


@pytest.mark.parametrize(
    ("horizon", "t"), [("[0, 2]", 2.001), ("[0, 2]", np.nan), ("[0, inf]", -1), ("0..4", 4)]
)
def test_a_time_outside_the_horizon_is_an_error(horizon, t):
    with pytest.raises(ocdsl.ProblemError, match="outside the times covered"):
        either(horizon, "minimize").solve().policy(t, 1)


def test_steps_sets_only_the_times_shown():
    problem = either("[0, 2]", "minimize")
    assert_allclose(problem.solve(steps=4).t, [0, 0.5, 1, 1.5, 2])
    assert problem.solve(steps=4).objective == problem.solve().objective
    assert len(either("0..inf", "minimize").solve(steps=30).t) == 31
    with pytest.raises(ocdsl.ProblemError, match="the horizon has 4"):
        either("0..4", "minimize").solve(steps=5)


def test_tol_is_met_or_the_solve_fails():
    problem = either("[0, 2]", "minimize")
    solution = problem.solve(tol=1e-12)
    assert solution.error <= 1e-12 * sum(map(abs, solution.terms.values()))
    with pytest.raises(ocdsl.SolveError, match="above tol") as failure:
        problem.solve(tol=1e-18)
    assert failure.value.solution.objective == pytest.approx(solution.objective)


def test_no_heavy_library_is_imported(problems):
    script = (
        f"import ocdsl, sys; ocdsl.load({str(problems / 'multiplicative_noise.oc')!r}).solve();"
        "print({'scipy', 'sympy', 'casadi', 'numba'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"
