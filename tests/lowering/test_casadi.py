"""CasADi's values and derivatives against the graph's own, which NumPy evaluates."""

import casadi as ca
import numpy as np
import pytest

import ocdsl
from ocdsl.lowering.casadi import Lowering, sparse
from ocdsl.model.calculus import derivative

HEAD = """
param a = 1.5, c = [1, -2, 0, 4], A = [[3, 1, 0, 0], [1, 4, 1, 0], [0, 2, 5, 1], [1, 0, 0, 6]]
param xs = linspace(-2, 2, 40), ys = sin(3*xs), zs = [-1, 0, 0.5, 1]
param Z = [[i*j^2 for j in 1..4] for i in 1..40]
time t in [0, 1]
state x[4] = 0, M[2, 3] = 0
x' = -x
M' = -M
minimize final(x[1])
"""
EXPRESSIONS = [
    "sin(x) + cos(x)*tan(x) - asin(x)*acos(x)/atan(2 + x)",
    "sinh(x)*cosh(x) + tanh(x)*exp(a*x) + log(2 + x)*sqrt(2 + x) + (2 + x)^a + a^x",
    "abs(x) + sign(x)*x + floor(3*x) + ceil(3*x) + atan2(x, c)",
    "mod(5*x, a) + mod(5*x, -a) + wrap(9*x) + clip(x, -0.3, 0.4)",
    "[min(x), max(x), prod(x), norm(x), sum(M), min(x[1], x[2], 0)]",
    "A @ x + x @ A",
    "transpose(M) @ M",
    "M @ x[2..4]",
    "inv(A) @ x * det(A)",
    "solve(A + diag(x), c)",
    "[[x[i]*M[j, 2] - c[i]*j for j in 1..2] for i in 1..4]",
    "sum(1/(1 + (x[i] - x[j])^2) for i in 1..4, j in 1..4 if i < j)",
    "[sum(A[i, j]*sin(x[j]*x[i]) for j in 1..4 if j != i) for i in 1..4]",
    "[(x[i - 1] if i > 1 else 0) - (x[i + 1] if i < 4 else a) for i in 1..4]",
    "[x[1] if any(x[i] > 0.5 for i in 1..4) else x[2], x[3] if all(x[i] < 0.5 for i in 1..4) else 0]",
    "x[1] if x[1] < 0 and not x[2] <= 0 or x[3] > 0.5 else x[2]^2",
    "A[floor(2*x[1]) + 3, 2]*x[2] + x[floor(2*x[2]) + 3] + ys[floor(19*x[3]) + 21]*x[3]",
    "[M[k, floor(1.4*x[k] + 2.5)] for k in 1..2]",
    "interp(3*x[1], xs, ys) + interp(x[2], zs, c)",
    "interp(x[1], x[2], xs, zs, Z)",
    # Only the chosen branch counts, also where branches share a part.
    "(sqrt(x[1])*x[2] if x[1] > 0 else x[2]^2) + ((sqrt(x[1])*x[2])^2 if x[1] > 0.5 else 0)",
    "((log(x[1])*x[3] if x[2] > 0 else (log(x[1])*x[3])^2) if x[1] > 0 else x[2])",
    "sum((x[i]*log(x[i]) if x[i] > 0 else x[i]^3) for i in 1..4)",
    "(sum(sqrt(x[1]*i) for i in 1..3) if x[1] > 0 else 0)^2",
]


@pytest.mark.parametrize("symbolic_params", [False, True])
@pytest.mark.parametrize("text", EXPRESSIONS)
def test_values_and_derivatives(text, symbolic_params):
    model = ocdsl.parse(f"{HEAD}let e = {text}").model
    expr, (x, matrix) = model.lets["e"], model.x
    inputs = [*model.x, *(model.param_values if symbolic_params else ())]
    symbols = {symbol: ca.SX.sym("s", symbol.size) for symbol in inputs}
    column = Lowering({} if symbolic_params else model.param_values, symbols)(expr)
    hessian, gradient = ca.hessian(ca.sum1(column), symbols[x])
    function = ca.Function("f", list(symbols.values()), [column, gradient, hessian])
    slopes = derivative(expr, x)
    rng = np.random.default_rng(0)
    for _ in range(8):
        at = model.at({x: rng.uniform(-1, 1, 4), matrix: rng.uniform(-1, 1, (2, 3))})
        value, first, second = (part.full() for part in function(*(at(s).ravel().copy() for s in inputs)))
        assert value.ravel() == pytest.approx(at(expr).ravel(), rel=1e-12, abs=1e-12)
        assert first.ravel() == pytest.approx(at(slopes).reshape(-1, 4).sum(axis=0), rel=1e-9, abs=1e-9)
        if "solve" not in text and "x[floor" not in text:
            expected = at(derivative(slopes, x)).reshape(-1, 4, 4).sum(axis=0)
            assert second == pytest.approx(expected, rel=1e-9, abs=1e-9)


def test_a_sparse_matrix_stays_sparse():
    model = ocdsl.parse("""
        param n = 300, A = [[(-2 if i == j else 1 if abs(i - j) == 1 else 0) for j in 1..n] for i in 1..n]
        time t in [0, 1]
        state x[n] = 0
        x' = A @ x
        minimize final(x[1])
    """).model
    x = ca.SX.sym("x", 300)
    rate = Lowering(model.param_values, {model.x[0]: x})(model.states[0].dynamics[0].rate)
    assert ca.jacobian(rate, x).nnz() == 3 * 300 - 2
    assert ca.Function("f", [x], [rate]).n_instructions() < 10 * 300


def test_sparse_adds_repeats_and_drops_zeros():
    matrix = sparse([1, 0, 1, 0], [2, 0, 2, 1], [1.0, 2.0, 3.0, 0.0], (2, 3))
    assert matrix.full().tolist() == [[2, 0, 0], [0, 0, 4]]
    assert matrix.nnz() == 2
