import math
import tracemalloc

import numpy as np
import pytest

import ocdsl
from ocdsl.model.calculus import degree, derivative
from ocdsl.model.expr import postorder

RNG = np.random.default_rng(1)


def built(expression, n=5):
    text = f"""
        param n = {n}, A = 0
        time t in [0, 1]
        state x[n] = 0, P[n, 2] = 0, s = 0
        x' = 0
        P' = 0
        s' = 0
        let e = {expression}
    """
    model = ocdsl.parse(text, A=RNG.normal(size=(n, n))).model
    return model, model.lets["e"]


@pytest.mark.parametrize(
    "expression",
    [
        "sin(x)*cos(s) + tan(x) + asin(x/2) + acos(x/3) + atan(x) + atan2(x, s)",
        "sinh(x) + cosh(x)*tanh(s*x) + exp(x)/log(2 + x) + sqrt(x) + abs(x - 0.5) + x^s + mod(3*x, s)",
        "x @ A @ x",
        "sin(A @ (A @ x)) * sum(x)",
        "sum(x[i]*sum(x[j]^2 for j in 1..i) for i in 1..n)",
        "[(x[i - 1] if i > 1 else s) - 2*x[i] + (x[i + 1] if i < n else 0) for i in 1..n]",
        "[x[mod(i, n) + 1]*x[n + 1 - i] for i in 1..n]",
        "sum(1/norm(P[i] - P[j]) for i in 1..n, j in 1..n if i < j)",
        "sum(P[i, 1]*P[i, 2]*x[3] for i in 2..4) + trace(transpose(P) @ P)",
        "prod(x) + max(x) + min(P) + clip(s, 0, x[1]) + max(x[1], x[2])",
        "solve(A + diag(x), x)",
        "[x[1]*s, sum(x)] @ [x[2], P[1, 2]]",
        "interp(x, [0, 0.3, 0.7, 1], [0, 2, 3, 1]) + interp(s, x, linspace(0, 1, n), linspace(0, 1, n), A)",
        "x[1 + floor(3*s)]^2",
    ],
)
def test_first_and_second_derivatives_match_finite_differences(expression):
    model, expr = built(expression)
    point = {s: RNG.uniform(0.1, 0.9, s.shape) for s in model.x}
    for first in model.x:
        assert_derivative(model, expr, first, point)
        assert_derivative(model, derivative(expr, first), model.x[0], point)


def assert_derivative(model, expr, symbol, point):
    found = model.at(point)(derivative(expr, symbol))
    for k in np.ndindex(symbol.shape):
        step = np.zeros(symbol.shape)
        step[k] = 1e-6
        above, below = (model.at(point | {symbol: point[symbol] + h})(expr) for h in (step, -step))
        np.testing.assert_allclose(found[..., *k], (above - below) / 2e-6, rtol=2e-5, atol=2e-6)


def test_the_gradient_of_a_family_is_one_small_formula():
    model, expr = built("(sum(cos(x)) - 3)^2 + sum((x[i + 1] - x[i])^2 for i in 1..n-1)", n=500)
    nodes = list(postorder(derivative(expr, model.x[0])))
    assert len(nodes) < 60
    assert max(len(node.free) for node in nodes) == 1


@pytest.mark.parametrize("expression", ["(A @ x) @ (A @ x)/2", "sum((A @ x - 1)^2)/2"])
def test_a_dense_hessian_needs_no_cube_of_terms(expression):
    model, expr = built(expression, n=300)
    (x, *_), A = model.x, model.params[1].value
    tracemalloc.start()
    hessian = model.at({x: np.zeros(300)})(derivative(derivative(expr, x), x))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_allclose(hessian, A.T @ A, atol=1e-10)
    assert peak < 20e6


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("sin(t)*A[1, 1]", 0),
        ("A @ x/(1 + t) + s", 1),
        ("x if t < 1 else 2*x", 1),
        ("norm(x)^2 + abs(s)^2", 2),
        ("sum([s, 1]*[1, s])", 1),
        ("prod(x)", 5),
        ("sqrt(s)^2", math.inf),
        ("s if s > 0 else 0", math.inf),
        ("1/s", math.inf),
    ],
)
def test_degree(expression, expected):
    model, expr = built(expression)
    assert degree(expr, model.x) == expected
