"""Seeded random problems against python-control, SciPy's integrator and direct minimisation."""

import control
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import solve_ivp

import ocdsl

SEEDS = range(8)
DECLARATIONS = """
param n = {n}, m = {m}, rho = 0
param A = zeros(n, n), B = zeros(n, m), b = zeros(n), x0 = zeros(n), L = zeros(n + m, n + m), q = zeros(n + m)
param C = zeros(n, n), D = zeros(n, m), s = zeros(n), E = zeros(n, n), nu = eye(2), G = zeros(n, n)
state x[n] = x0
control u[m]
let cost = x @ L[1..n, 1..n] @ x + 2*u @ L[n+1..n+m, 1..n] @ x + u @ L[n+1..n+m, n+1..n+m] @ u
let linear = 2*q[1..n] @ x + 2*q[n+1..n+m] @ u
"""


def draw(seed, noise=0.2):
    rng = np.random.default_rng(seed)
    n, m = int(rng.integers(1, 6)), int(rng.integers(1, 4))
    root, end = rng.normal(size=(n + m, n + m)), rng.normal(size=(n, n))
    data = {"A": rng.normal(size=(n, n)) / n**0.5, "B": rng.normal(size=(n, m)), "G": end @ end.T}
    data |= {"b": rng.normal(size=n), "x0": rng.normal(size=n), "q": rng.normal(size=n + m)}
    data |= {"C": noise * rng.normal(size=(n, n)) / n, "D": noise * rng.normal(size=(n, m)) / n}
    data |= {
        "E": noise * rng.normal(size=(n, n)) / n,
        "s": rng.normal(size=n),
        "nu": np.array([[1, 0.6], [0.6, 2]]),
    }
    return n, m, data | {"L": root @ root.T + 0.1 * np.eye(n + m)}


def solve(n, m, data, text, **options):
    return ocdsl.parse(DECLARATIONS.format(n=n, m=m) + text, **data).solve("riccati", **options)


def best(n, d, value, discrete, gain=1.0, weight=1.0):
    """The textbook equations, for the value x'Px + 2a'x + c and the noise (Cx + Du + s)dW1 + Ex dW2."""
    (p, a, c), m = value, d["B"].shape[1]
    f = np.hstack([d["A"], gain * d["B"]])
    channels = [(np.hstack([d["C"], d["D"]]), d["s"]), (np.hstack([d["E"], np.zeros((n, m))]), np.zeros(n))]
    h, g, k = weight * d["L"], weight * d["q"], 0
    for (i, j), nu in np.ndenumerate(d["nu"]):
        (gi, si), (gj, sj) = channels[i], channels[j]
        h, g, k = h + nu * gi.T @ p @ gj, g + nu * gi.T @ p @ sj, k + nu * si @ p @ sj
    if discrete:
        h, g, k = h + f.T @ p @ f, g + f.T @ (p @ d["b"] + a), k + d["b"] @ (p @ d["b"] + 2 * a) + c
    else:
        x = np.eye(n, n + m)
        h, g, k = h + x.T @ p @ f + f.T @ p @ x, g + f.T @ a + x.T @ p @ d["b"], k + 2 * a @ d["b"]
    feedback, offset = np.linalg.solve(h[n:, n:], h[n:, :n]), np.linalg.solve(h[n:, n:], g[n:])
    p = h[:n, :n] - h[:n, n:] @ feedback
    return ((p + p.T) / 2, g[:n] - h[:n, n:] @ offset, k - g[n:] @ offset), (feedback, offset)


def integrated(n, d, end, rho=0.0, varying=False):
    def parts(v):
        return v[: n * n].reshape(n, n), v[n * n : -1], v[-1]

    def at(t, v):
        return best(n, d, parts(v), False, *((1 + np.sin(3 * t) / 2, 1 + t) if varying else ()))

    def rate(t, v):
        return rho * v - np.concatenate([np.ravel(part) for part in at(t, v)[0]])

    last = np.concatenate([d["G"].ravel(), np.zeros(n + 1)])
    found = solve_ivp(rate, (end, 0), last, "DOP853", rtol=1e-13, atol=1e-13, dense_output=True).sol
    return lambda t: (parts(found(t)), at(t, found(t))[1])


def quadratic(value, x):
    return x @ value[0] @ x + 2 * value[1] @ x + value[2]


def agrees(solution, d, value, law):
    assert abs(solution.objective - quadratic(value, d["x0"])) <= solution.error + 1e-11 * abs(
        solution.objective
    )
    missed = abs(solution.control["u"] + law[0] @ d["x0"] + law[1])
    assert (missed <= solution.control_error["u"] + 1e-10).all()
    assert sum(solution.terms.values()) == pytest.approx(solution.objective, rel=1e-7)


SDE = "noise W[2] ~ wiener(nu) \n dx = (A @ x + {}*B @ u + b)*dt + (C @ x + D @ u + s)*dW[1] + E @ x*dW[2] \n"
STEP = """noise w[2] ~ normal(0, 1)
let w2 = 0.6*w[1] + sqrt(1.64)*w[2]
next(x) = A @ x + {}*B @ u + b + (C @ x + D @ u + s)*w[1] + E @ x*w2
"""


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("noise", "varying", "rho"), [(0, False, 0), (0, False, 0.7), (0.5, False, 0.7), (0.5, True, 0)]
)
def test_finite_horizons(seed, noise, varying, rho):
    n, m, d = draw(seed, noise)
    gain, weight = ("(1 + sin(3*t)/2)", "(1 + t)") if varying else ("1", "exp(-rho*t)")
    text = f"time t in [0, 2] \n {SDE.format(gain)} minimize integral({weight}*(cost + linear))"
    solution = solve(n, m, d | {"rho": rho}, text + " + exp(-2*rho)*final(x @ G @ x)")
    exact, rng = integrated(n, d, 2, rho, varying), np.random.default_rng(seed)
    agrees(solution, d, *exact(0))
    for t in rng.uniform(0, 2, 10):
        x, (value, (feedback, offset)) = rng.normal(size=n), exact(t)
        assert solution.value(t, x) == pytest.approx(quadratic(value, x), rel=1e-6, abs=1e-6)
        assert_allclose(solution.policy(t, x), -feedback @ x - offset, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("seed", SEEDS)
def test_finite_steps(seed):
    n, m, d = draw(seed)
    text = f"time t in 0..7 \n {STEP.format('(1 + sin(3*t)/2)')} minimize total((1 + t)*(cost + linear))"
    value = d["G"], np.zeros(n), 0
    for t in reversed(range(7)):
        value, law = best(n, d, value, True, 1 + np.sin(3 * t) / 2, 1 + t)
    agrees(solve(n, m, d, text + " + final(x @ G @ x)"), d, value, law)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("discrete", [False, True])
def test_algebraic_equations_against_python_control(seed, discrete):
    n, m, d = draw(seed)
    text = "time t in [0, inf] \n x' = A @ x + B @ u \n minimize integral(cost)"
    if discrete:
        text = "time t in 0..inf \n next(x) = A @ x + B @ u \n minimize total(cost)"
    solution, weights = solve(n, m, d, text), (d["L"][:n, :n], d["L"][n:, n:], d["L"][:n, n:])
    gain, p, poles = (control.dlqr if discrete else control.lqr)(d["A"], d["B"], *weights)
    assert solution.objective == pytest.approx(d["x0"] @ p @ d["x0"], rel=1e-9)
    assert_allclose(solution.diagnostics["gain"], gain, rtol=1e-8, atol=1e-10)
    assert_allclose(np.sort(solution.diagnostics["poles"][:, 0]), np.sort(poles.real), atol=1e-5)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("discrete", [False, True])
@pytest.mark.parametrize("rho", [0, 0.3])
def test_endless_horizons_solve_the_bellman_equation(seed, discrete, rho):
    n, m, d = draw(seed, 0.1)
    objective = (
        f"{'total' if discrete else 'integral'}(exp(-rho*t)*(cost + linear))"
        if rho
        else "average(cost + linear)"
    )
    dynamics = f"time t in 0..inf \n {STEP}" if discrete else f"time t in [0, inf] \n {SDE}"
    solution = solve(n, m, d | {"rho": rho}, f"{dynamics.format(1)} minimize {objective}")
    p, c = solution.diagnostics["riccati_matrix"] / 2, solution.value(0, np.zeros(n))
    value = p, (solution.value(0, np.eye(n)) - solution.value(0, -np.eye(n))) / 4, c
    result, (feedback, offset) = best(n, d, [part * np.exp(-rho * discrete) for part in value], discrete)
    for found, part, gain in zip(result, value, (0, 0, 0 if rho else solution.objective), strict=True):
        assert_allclose(
            found, (1 if discrete else rho) * part + gain, atol=1e-8 * (1 + abs(p).max() + abs(c))
        )
    assert np.linalg.eigvalsh(p).min() > 0
    assert_allclose(solution.policy(5, d["x0"]), -feedback @ d["x0"] - offset, rtol=1e-7, atol=1e-9)
    assert sum(solution.terms.values()) == pytest.approx(solution.objective, rel=1e-8)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("horizon", ["[0, 2]", "[0, inf]", "0..7", "0..inf"])
@pytest.mark.parametrize("noise", [0, 0.1])
def test_units_do_not_matter(seed, horizon, noise):
    n, m, d = draw(seed, noise)
    x, u = np.split(10 ** np.random.default_rng(seed).uniform(-6, 6, n + m), [n])
    y, rows = np.append(x, u), x[:, None]
    scaled = d | {name: d[name] * rows / x for name in "ACE"} | {name: d[name] * rows / u for name in "BD"}
    scaled |= {name: d[name] * x for name in ("b", "s", "x0")} | {
        "L": d["L"] / y / y[:, None],
        "q": d["q"] / y,
    }
    dynamics, total = (STEP, "total") if ".." in horizon else (SDE, "integral")
    text = f"time t in {horizon} \n {dynamics.format(1)} minimize {total}(exp(-t/3)*(cost + linear))"
    plain, odd = solve(n, m, d, text), solve(n, m, scaled, text)
    assert abs(odd.objective - plain.objective) <= odd.error + plain.error + 1e-13 * abs(plain.objective)
    assert_allclose(odd.policy(1, x) / u, plain.policy(1, np.ones(n)), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(("seed", "n"), [(0, 1), (1, 3), (2, 5), (3, 20)])
@pytest.mark.parametrize("horizon", ["[0, inf]", "[0, 15]", "0..inf", "0..40"])
@pytest.mark.parametrize("hidden", [[[2, 1], [-1, 3]], [[3, 1], [0, 3]]])
def test_hidden_unstable_modes_are_left_alone_in_any_basis(seed, n, horizon, hidden):
    rng, discrete = np.random.default_rng(seed), ".." in horizon
    output = np.vstack([rng.normal(size=n + 2), np.eye(2, n + 2, n)])  # one of the states, and both controls
    d = {
        "A": rng.normal(size=(n, n)) / n**0.5 / 2 - np.eye(n) / 2 * (not discrete),
        "B": rng.normal(size=(n, 2)),
    }
    d |= {"L": output.T @ output, "x0": rng.normal(size=n)}
    turn = np.linalg.qr(rng.normal(size=(n + 2, n + 2)))[0]
    a = np.block([[d["A"], np.zeros((n, 2))], [rng.normal(size=(2, n)), np.array(hidden)]])
    seen = np.block([[turn.T[:n], np.zeros((n, 2))], [np.zeros((2, n + 2)), np.eye(2)]])
    larger = {"A": turn @ a @ turn.T, "B": turn @ np.vstack([d["B"], np.ones((2, 2))])}
    larger |= {"L": seen.T @ d["L"] @ seen, "x0": turn @ np.append(d["x0"], [1, 1])}
    text = "next(x) = A @ x + B @ u \n minimize total(cost)"
    text = f"time t in {horizon} \n" + (text if discrete else "x' = A @ x + B @ u \n minimize integral(cost)")
    solution, plain, x = solve(n + 2, 2, larger, text), solve(n, 2, d, text), rng.normal(size=n + 2)
    assert solution.objective == pytest.approx(plain.objective, rel=1e-8)
    assert solution.value(1, x) == pytest.approx(plain.value(1, turn.T[:n] @ x), rel=1e-6)
    assert_allclose(solution.policy(1, x), plain.policy(1, turn.T[:n] @ x), atol=1e-6)
    assert_allclose(solution["x"][0], larger["x0"])
    assert_allclose(solution.costate["x"][0], turn[:, :n] @ plain.costate["x"][0], atol=1e-6)


@pytest.mark.parametrize(("n", "k", "rate"), [(2, 3, -0.01), (2, 4, -0.01), (10, 3, 3), (10, 5, 3)])
@pytest.mark.parametrize("seed", range(3))
def test_a_hidden_mode_may_be_repeated_in_any_basis(seed, n, k, rate):
    rng, text = (
        np.random.default_rng(seed),
        "time t in [0, inf] \n x' = A @ x + B @ u \n minimize integral(cost)",
    )
    d = {"A": rng.normal(size=(n, n)) / n**0.5 / 2 - np.eye(n) / 2, "B": rng.normal(size=(n, 1))}
    d |= {"L": np.diag(np.isin(np.arange(n + 1), [0, n]) * 1.0), "x0": np.ones(n)}
    turn = np.linalg.qr(rng.normal(size=(n + k, n + k)))[0]
    a = np.block([[d["A"], np.zeros((n, k))], [rng.normal(size=(k, n)), rate * np.eye(k) + np.eye(k, k, 1)]])
    seen = np.block([[turn.T[:n], np.zeros((n, 1))], [np.zeros(n + k), 1]])
    larger = {
        "A": turn @ a @ turn.T,
        "B": turn[:, :n] @ d["B"],
        "L": seen.T @ d["L"] @ seen,
        "x0": turn.sum(1),
    }
    expected = control.care(d["A"], d["B"], d["L"][:n, :n], 1)[0].sum()
    assert solve(n + k, 1, larger, text).objective == pytest.approx(expected, rel=1e-7)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("horizon", [9, np.inf])
def test_free_controls_against_least_squares(seed, horizon):
    """A cost of low rank, with no weight on the controls."""
    n, m, d = draw(seed)
    outputs = np.random.default_rng(seed).normal(size=(min(n, m + 1), n))
    d |= {"A": d["A"] / 2, "L": np.pad(outputs.T @ outputs, (0, m))}
    solution = solve(n, m, d, f"time t in 0..{horizon} \n next(x) = A @ x + B @ u \n minimize total(cost)")
    steps = int(min(horizon, 120))
    state, rows = np.hstack([d["x0"][:, None], np.zeros((n, steps * m))]), []
    for t in range(steps):
        rows.append(outputs @ state)
        state = d["A"] @ state + d["B"] @ np.eye(m, 1 + steps * m, 1 + t * m)
    rows = np.vstack(rows)
    residual = rows[:, 0] - rows[:, 1:] @ np.linalg.lstsq(rows[:, 1:], rows[:, 0])[0]
    assert solution.objective == pytest.approx(residual @ residual, rel=1e-6)


def test_means_and_deviations_against_simulation():
    n, m, d = draw(3, 0.5)
    text = f"time t in [0, 1] \n {SDE.format(1)} minimize integral(cost + linear) + final(x @ G @ x)"
    solution, rng, dt = solve(n, m, d, text, steps=400), np.random.default_rng(0), 1 / 400
    x = np.tile(d["x0"], (4000, 1))
    for t in solution.t[:-1]:
        u, dw = solution.policy(t, x), rng.normal(size=(len(x), 2)) @ np.linalg.cholesky(d["nu"] * dt).T
        noise = (x @ d["C"].T + u @ d["D"].T + d["s"]) * dw[:, :1] + x @ d["E"].T * dw[:, 1:]
        x = x + (x @ d["A"].T + u @ d["B"].T + d["b"]) * dt + noise
    assert (abs(x.mean(axis=0) - solution["x"][-1]) < 0.08 * solution.sd["x"][-1]).all()
    assert_allclose(x.std(axis=0), solution.sd["x"][-1], rtol=0.06)
    assert_allclose(solution.policy(1, x).std(axis=0), solution.sd["u"][-1], rtol=0.06)
