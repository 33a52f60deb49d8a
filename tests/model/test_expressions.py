"""Expressions mean what the same formula means in NumPy."""

import numpy as np
import pytest
from scipy.interpolate import PchipInterpolator

import ocdsl

RNG = np.random.default_rng(0)
A, M, P = RNG.normal(size=(3, 3)), RNG.normal(size=(6, 6)), RNG.normal(size=(4, 2))
X, Z = RNG.normal(size=3), RNG.normal(size=6)


def value(expression, extra="", **point):
    """`x`, `z` and `s` are states, so nothing is folded away; `A`, `M` and `P` are params."""
    text = f"""
        param A = 0, M = 0, P = 0, n = 3
        time t in [0, 1]
        state x[3] = 0, z[6] = 0, s = 0
        x' = 0
        z' = 0
        s' = 0
        {extra}
        let result = {expression}
    """
    model = ocdsl.parse(text, A=A, M=M, P=P).model
    point = {"x": X, "z": Z, "s": 0.7} | point
    return model.at({s: point[s.name] for s in model.x})(model.lets["result"])


CASES = {
    "-s^2": -0.49,
    "2^-1 + 1/2": 1,
    "2^3^2": 512,
    "1 - 2 - 3": -4,
    "8/4/2*3": 3,
    "0 <= s <= 1": 1,
    "not s > 1 and s > 0 or s > 5": 1,
    "inf*(s > 1)": 0,
    "mod(-s, 3)": 2.3,
    "-2*mod(s + 3, 3)": -1.4,
    "wrap(pi)": -np.pi,
    "wrap(s + 4*pi)": 0.7,
    "atan2(-s, -1)": np.arctan2(-0.7, -1),
    "clip(x, -0.2, 0.3)": np.clip(X, -0.2, 0.3),
    "max(x, 0, -s)": np.maximum(X, 0),
    "[min(x), max(A), prod(x), sum(A), norm(x), norm(A), trace(A), length(P)]": [
        *(X.min(), A.max(), X.prod(), A.sum()),
        *(np.linalg.norm(X), np.linalg.norm(A), A.trace(), 4),
    ],
    "x @ A @ x": X @ A @ X,
    "A @ transpose(A) @ x": A @ A.T @ X,
    "P @ [s, 1]": P @ [0.7, 1],
    "P*P + P^2": 2 * P**2,
    "dot(x, A[2]) + A[1, 3] + A[3][1]": X @ A[1] + A[0, 2] + A[2, 0],
    "cross(x, z[2..4])": np.cross(X, Z[1:4]),
    "M[2..3, 4..6]": M[1:3, 3:6],
    "M[1..6, 2]": M[:, 1],
    "z[[6, 1]]": Z[[5, 0]],
    "diag(x) + eye(3) + zeros(3, 3) + ones(3, 3)": np.diag(X) + np.eye(3) + 1,
    "diag(A)": np.diag(A),
    "linspace(0, s, 5)": np.linspace(0, 0.7, 5),
    "solve(A + diag(x), x)": np.linalg.solve(A + np.diag(X), X),
    "solve(M + diag(z), z)": np.linalg.solve(M + np.diag(Z), Z),
    "inv(M + diag(z))": np.linalg.inv(M + np.diag(Z)),
    "inv(M) @ z": np.linalg.solve(M, Z),
    "[det(M), det(M + diag(z)), det(A)]": [*map(np.linalg.det, (M, M + np.diag(Z), A))],
    "solve([[0, 1, 0, 0], [s, 0, 0, 0], [0, 0, 0, 1], [0, 0, 1, 0]], [1, 7, 3, 4])": [10, 1, 4, 3],
    "[x[i]*z[j] for i in 1..3, j in 2..3]": np.outer(X, Z[1:3]),
    "[z[i] for i in 1..6 if mod(i, 2) == 0]": Z[1::2],
    "[sum(z[j] for j in 1..i) for i in 1..6]": np.cumsum(Z),
    "[sum(z[1..i]) for i in 1..6]": np.cumsum(Z),
    "sum(P[i] for i in 1..4)": P.sum(axis=0),
    "sum(z[i]*z[j] for i in 1..6, j in i+1..6)": (Z.sum() ** 2 - Z @ Z) / 2,
    "sum(1/(i - j)^2 for i in 1..3, j in 1..3 if i != j)": 4.5,
    "sum(z[i] for i in 1..6 if z[i] > 0)": Z[Z > 0].sum(),
    "sum(x[i + 5] for i in 1..0) + prod(x[i] for i in 2..1)": 1,
    "[x[i - 1] if i > 1 else 0 for i in 1..n]": [0, X[0], X[1]],
    "[x[mod(i, n) + 1] for i in 1..n]": np.roll(X, -1),
    "[all(abs(x) < 9), any(z[i] > 9 for i in 1..6), x == x, x == 0, x != 0]": [1, 0, 1, 0, 1],
    "[s in [0, 1], s in {0.7, 2}, s in 0..1, 3 in 1..n, x in {A}, A[2] in {A}]": [1, 1, 0, 1, 0, 1],
    "s if s > 0 else log(-1)": 0.7,
    "s if s > 0 else x[7]": 0.7,
    "1/(n - 3) if n != 3 else 5": 5,
    "n > 3 and x[n + 1] > 0": 0,
    "z[floor(4*s)]": Z[1],
    "z[floor(40*s)]": np.nan,
}


@pytest.mark.parametrize("expression", CASES)
def test_value(expression):
    found = value(expression)
    assert found.shape == np.shape(CASES[expression])
    np.testing.assert_allclose(found, CASES[expression], rtol=1e-11, atol=1e-13)


def test_a_batch_gives_what_each_point_gives():
    xs = RNG.normal(size=(5, 3))
    for expression in ("x @ A @ x", "solve(A + diag(x), x)", "z[1 + (x[1] > 0)]", "[x[1], s]"):
        np.testing.assert_allclose(value(expression, x=xs), [value(expression, x=x) for x in xs])


def test_functions_and_families_of_lets():
    lets = """
        let gap(i, j) = norm(P[i] - P[j])
        let twice(f) = 2*f
        let r[1] = 0
        let r[i] = z[i] - z[i - 1] for i in 2..6
        let even[2*i] = i for i in 1..3
        let even[2*i - 1] = -i for i in 1..3
        let d[i, j] = gap(i, j) for i in 1..4, j in 1..4 if i < j
    """
    gaps = sum(np.linalg.norm(P[i] - P[j]) for i in range(4) for j in range(i))
    np.testing.assert_allclose(value("twice(r)", lets), 2 * np.diff(Z, prepend=Z[0]))
    np.testing.assert_allclose(value("even", lets), [-1, 1, -2, 2, -3, 3])
    assert value("sum(d[i, j] for i in 1..4, j in 1..4 if i < j)", lets) == pytest.approx(gaps)


def test_names_that_other_tools_reserve():
    names = "lambda lambda_ gamma beta E I N S Q int np statement θ pi sin".split()
    params = "param " + ", ".join(f"{name} = {k}" for k, name in enumerate(names))
    np.testing.assert_array_equal(value(f"[{', '.join(names)}]", params), range(len(names)))


def test_long_chains_of_lets_stay_shared():
    scalars = "let a0 = s\n" + "\n".join(f"let a{k + 1} = (a{k} + a{k})/2" for k in range(3000))
    assert value("a3000", scalars) == pytest.approx(0.7)
    smooth = "let b{1}[i] = (b{0}[mod(i, 6) + 1] + b{0}[mod(i - 2, 6) + 1])/2 for i in 1..6"
    arrays = "let b0 = z\n" + "\n".join(smooth.format(k, k + 1) for k in range(60))
    assert value("sum(b60)", arrays) == pytest.approx(Z.sum())


@pytest.mark.parametrize("count", [2, 3, 4, 9, 70])
def test_interp_is_pchip_and_holds_its_edges(count):
    xs, ys = np.cumsum(RNG.uniform(0.1, 1, count)), RNG.normal(size=count).round(1)
    at = np.concatenate([xs, RNG.uniform(xs[0] - 1, xs[-1] + 1, 200)])
    found = value(f"interp(s, {xs.tolist()}, {ys.tolist()})", s=at)
    np.testing.assert_allclose(found, PchipInterpolator(xs, ys)(np.clip(at, xs[0], xs[-1])), atol=1e-12)


def test_a_surface_passes_through_its_table_smoothly_without_overshoot():
    axis = np.cumsum(RNG.uniform(0.1, 1, 6))

    def surface(a, b):
        return value(f"interp(x[1], x[2], {axis.tolist()}, {axis.tolist()}, M)", x=np.c_[a, b, a])

    np.testing.assert_allclose(surface(np.repeat(axis, 6), np.tile(axis, 6)), M.ravel(), atol=1e-12)
    a, b = RNG.uniform(axis[0], axis[-1], (2, 5000))
    i, j = np.searchsorted(axis, a) - 1, np.searchsorted(axis, b) - 1
    corners = np.array([M[i, j], M[i + 1, j], M[i, j + 1], M[i + 1, j + 1]])
    assert (corners.min(0) - 1e-12 <= surface(a, b)).all() and (surface(a, b) <= corners.max(0) + 1e-12).all()
    left, on, right = (surface(np.full(50, axis[2] + h), b[:50]) for h in (-1e-7, 0, 1e-7))
    np.testing.assert_allclose((on - left) / 1e-7, (right - on) / 1e-7, atol=1e-3)
