"""The model's own functions and policies, against NumPy and finite differences."""

import ctypes

import numpy as np
import pytest

from ocdsl import ProblemError

FAMILY = """
param n = 12, k = 2, half = k/2, M = eye(5) + [[1/(i + 2*j) for j in 1..5] for i in 1..5]
param knots = [0, 1, 2, 4], heights = [0, 1, 1.5, 3]
time t in [0, 1]
state x[n] = 0, y[5] = 1, angle in [-pi, pi] periodic = 0
control u[2]
noise W[2] ~ wiener([[k, 0.5], [0.5, 1]])
x'[i] = half*sum(sin(x[j] - x[i]) for j in 1..n) + u[1]*i for i in 1..n
y' = solve(M, y)*det(M)
dangle = interp(x[1], knots, heights)*dt + cos(angle)*dW[1] + u[2]*dW[2]
maximize integral(t*sum(x^2) - u[1]*u[2]) + final(mod(y[2], -3)) + at(0.5, angle^2)
"""
AWKWARD = """
param lambda = 2, lambda_ = 3, int = 4, np = 5, E = 6, I = 7, NAN = 8, λ = 9, params = 10
param v1 = 11  # */ \"\"\"
time t in [0, 1]
state range = 1, value = 2, é = 3
control float
range' = lambda*range + lambda_*value + int*é + sin(np*range)*sin(np*range)
value' = E*float + I + NAN*λ
é' = params*v1
minimize integral(float^2)
"""


def differences(function, x):
    steps = 1e-6 * np.eye(len(x))
    return np.stack([(function(x + step) - function(x - step)) / 2e-6 for step in steps], axis=-1)


@pytest.fixture(scope="module")
def family(problem, module):
    return module(problem(FAMILY))


def test_functions_follow_their_params(family):
    from scipy.interpolate import PchipInterpolator

    rng = np.random.default_rng(0)
    state, u, matrix = rng.uniform(1.1, 1.9, 18), rng.normal(size=2), rng.normal(size=(5, 5))
    params, x, y = family.with_params(k=3, M=matrix), state[:12], state[12:17]
    assert family.PARAM_NAMES[:2] == ("k", "M[1, 1]")
    assert family.STATE_NAMES[11:13] == ("x[12]", "y[1]")
    rate = [
        *(1.5 * np.sin(x - x[:, None]).sum(axis=1) + u[0] * np.arange(1, 13)),
        *np.linalg.solve(matrix, y) * np.linalg.det(matrix),
        PchipInterpolator([0, 1, 2, 4], [0, 1, 1.5, 3])(x[0]),
    ]
    assert family.drift(0, state, u, params) == pytest.approx(np.array(rate), rel=1e-10)
    gains, noise = np.array([np.cos(state[-1]), u[1]]), family.noise_matrix(0, state, u, params)
    assert not noise[:-1].any()
    assert noise[-1] @ noise[-1] == pytest.approx(gains @ [[3, 0.5], [0.5, 1]] @ gains)
    normals = np.array([9.0, 0.3])
    after = state + 0.25 * np.array(rate) + 0.5 * noise @ normals
    after[-1] = (after[-1] + np.pi) % (2 * np.pi) - np.pi
    assert family.step(0, state, u, 0.25, normals, params) == pytest.approx(after)
    assert family.running_cost(0.3, state, u) == pytest.approx(0.3 * x @ x - u[0] * u[1])
    assert family.terminal_cost(1, state) == pytest.approx(y[1] % -3)
    assert [family.waypoint_cost(t, state, u) for t in (0.4, 0.5)] == pytest.approx([0, state[-1] ** 2])


@pytest.mark.parametrize("name", ["drift_jacobians", "noise_matrix_jacobians", "running_cost_gradient"])
def test_derivatives(family, name):
    rng, function = np.random.default_rng(1), getattr(family, name.rsplit("_", 1)[0])
    state, u = rng.uniform(0.1, 0.9, 18), rng.normal(size=2)
    by_state, by_control = getattr(family, name)(0.3, state, u)
    assert by_state == pytest.approx(differences(lambda x: function(0.3, x, u), state), abs=1e-7)
    assert by_control == pytest.approx(differences(lambda v: function(0.3, state, v), u), abs=1e-7)


def test_c_computes_the_same(problem, family, library):
    call, state, u = library(problem(FAMILY)), np.linspace(0.2, 2, 18), np.array([0.5, -1])
    by_state, by_control = np.empty((18, 18)), np.empty((18, 2))
    assert call("drift_jacobians", 0.3, state, u, None, by_state, by_control) == 0
    assert by_state == pytest.approx(family.drift_jacobians(0.3, state, u)[0], abs=1e-12)
    assert call("terminal_cost", 1.0, state, None, returns=ctypes.c_double) == pytest.approx(state[13] % -3)


def test_what_is_missing_is_explained(family):
    assert "There is no cost_to_go: " in family.__doc__
    assert "are built in: n." in family.__doc__
    assert not hasattr(family, "cost_to_go")
    with pytest.raises(ValueError, match="'n' is not among the params"):
        family.with_params(n=3)
    with pytest.raises(ValueError, match="state must have 18 entries"):
        family.drift(0, [1, 2], [0, 0])


def test_awkward_names(problem, module, gcc, tmp_path):
    awkward = problem(AWKWARD)
    rate = [2 + 6 + 12 + np.sin(5) ** 2, 6 * 0.5 + 7 + 72, 110]
    assert module(awkward).drift(0, [1, 2, 3], [0.5]) == pytest.approx(rate)
    source, header = awkward.generate("c", tmp_path / "2 my-model.c")
    gcc("-fsyntax-only", source.name)
    assert "int model_2_my_model_drift(" in header.read_text("utf-8")


@pytest.mark.parametrize(
    ("name", "method", "options"),
    [("scalar_riccati", "riccati", {}), ("noisy_pendulum", "hjb", {"points": 21})],
)
def test_policies(problem, module, name, method, options):
    solved = problem(name)
    solution = solved.solve(method, **options)
    model, rng = module(solved, start=solution), np.random.default_rng(2)
    for t, x in zip(rng.random(8), rng.uniform(-1, 1, (8, model.N_STATES)), strict=True):
        assert model.policy(t, x) == pytest.approx(solution.policy(t, x), abs=1e-12)


@pytest.mark.parametrize(
    ("target", "name", "options", "message"),
    [
        ("rust", "a.rs", {}, "there is no target 'rust'"),
        ("c", "a.py", {}, "must end in .c"),
        ("c", "missing/a.c", {}, "there is no folder"),
        ("numba", "a.py", {"smaples": 3}, "did you mean 'samples'"),
    ],
)
def test_bad_requests(problem, tmp_path, target, name, options, message):
    with pytest.raises(ProblemError, match=message):
        problem("spring").generate(target, tmp_path / name, **options)
    assert not list(tmp_path.iterdir())
