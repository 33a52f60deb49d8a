"""The parts that are found, and their models against the whole."""

import numpy as np
import pytest

import ocdsl
from ocdsl.derive.parts import independent_parts
from ocdsl.derive.structure import Unfit, cost
from ocdsl.model.flat import flatten, size, unflatten
from ocdsl.model.model import Model

LINE = """
param n = 3, k = 0, mass = [1, 2, 3]
time t in [0, 1]
state x[n] = [1, 2, 3]
control u[n]
noise W[n]
"""
END = " + final(sum(x)^2)\n"
CASES = {
    "vector": (LINE + "dx = u*dt + dW\nminimize integral(u @ u / 2 + t)" + END, [[0], [1], [2]], 1),
    "switched off": (
        LINE + "dx[i] = (u[i]/mass[i] + k*sum(x))*dt + dW[i] for i in 1..n\n"
        "maximize -integral(exp(-t)*(norm(u)^2 + x @ diag(mass) @ x)"
        " + k*sum(x[i]*x[j] for i in 1..n, j in 1..n))" + END,
        [[0], [1], [2]],
        1,
    ),
    "unlike": (
        LINE + "dx[1] = u[1]*dt + dW[1]\ndx[i] = (sin(i*x[i]) + u[i])*dt + dW[i] for i in 2..n\n"
        "minimize integral(sum(u^2) if t < 0.5 else 2*u @ u)" + END,
        [[0], [1], [2]],
        2,
    ),
    "columns": (
        "param n = 3\ntime t in [0, 1]\nstate p[2, n] = 0, v[n] = 1\ncontrol u[n]\nnoise W[n]\n"
        "p[1, a]' = cos(v[a]) for a in 1..n\np[2, a]' = a*sin(v[a]) for a in 1..n\ndv = u*dt + dW\n"
        "minimize integral(u @ u + sum(norm([p[1, a], p[2, a]]) for a in 1..n))",
        [[0, 3, 6], [1, 4, 7], [2, 5, 8]],
        1,
    ),
    "blocks": (
        "param A = [[0, 1, 0, 0], [-1, 0, 0, 0], [0, 0, 0, 2], [0, 0, -3, 0]]\n"
        "param B = [[0, 0], [1, 0], [0, 0], [0, 1]]\n"
        "time t in [0, 1]\nstate x[4] = 0\ncontrol u[2]\nnoise W[2] ~ wiener([[1, 0], [0, 2]])\n"
        "dx = (A @ x + B @ u)*dt + B @ dW\nminimize integral(u @ u + x @ A @ x)" + END,
        [[0, 1], [2, 3]],
        1,
    ),
    "scalars": (
        "time t in [0, 1]\nstate a = 0, b = 0, va = 0\ncontrol f, g\nnoise V, W\n"
        "a' = va\ndva = f*dt + dV\ndb = g*dt + dW\nrequire a <= 1\nminimize integral(f^2 + g^2) + final(a*b)",
        [[0, 2], [1]],
        2,
    ),
    "steps": (
        "param n = 3, price = [1, 2, 3, 4, 5]\ntime t in 0..3\nstate x[n] in 1..5 = [1, 2, 3]\n"
        "noise w[n] ~ choice([-1, 0, 1])\nnext(x) = clip(x + w, 1, 5)\n"
        "minimize total(sum(price[x[a]] for a in 1..n))" + END,
        [[0], [1], [2]],
        1,
    ),
}


def built(text: str) -> Model:
    return ocdsl.parse(text).model


@pytest.mark.parametrize("name", CASES)
def test_the_parts_add_up_to_the_whole(name: str) -> None:
    text, states, kinds = CASES[name]
    parts = independent_parts(built(text))
    assert [part.states.tolist() for part in parts.each] == states
    assert len(parts.kinds) == kinds
    whole, rng = parts.whole, np.random.default_rng(0)
    x, u, w = (rng.integers(1, 5, size(symbols)) for symbols in (whole.x, whole.u, whole.w))

    def values(model: Model, *flat: np.ndarray) -> tuple[np.ndarray, float]:
        point = {model.time.symbol: np.array(0.7)}
        for symbols, numbers in zip((model.x, model.u, model.w), flat, strict=True):
            point |= unflatten(symbols, numbers)
        at = model.at(point)
        changes = [s.dynamics[0].rate + s.dynamics[0].diffusion for s in model.states]
        return flatten(at, changes), float(at(cost(model).running))

    change, rest = values(whole, x, u, w)
    for number, part in enumerate(parts.each):
        own, paid = values(parts.model(number), x[part.states], u[part.controls], w[part.noises])
        np.testing.assert_allclose(own, change[part.states])
        rest -= paid
    assert rest == pytest.approx(0.7 if name == "vector" else 0, abs=1e-12)


@pytest.mark.parametrize(
    ("lines", "culprit"),
    [
        ("dx = (u - sum(x))*dt + dW\nminimize integral(u @ u)", "dx ="),
        ("dx = u*dt + dW[1]\nminimize integral(u @ u)", "dx ="),
        ("dx = u*dt + dW\nminimize integral(sum(u)^2)", "minimize"),
        ("dx = u*dt + dW\nrequire x[i] < x[i + 1] for i in 1..n-1\nminimize integral(u @ u)", "require"),
        ("noise V[n] ~ wiener(eye(n) + 0.1)\ndx = u*dt + dV\nminimize integral(u @ u)", "noise V"),
    ],
)
def test_the_line_that_couples_them_is_named(lines: str, culprit: str) -> None:
    with pytest.raises(Unfit, match="ties the states together") as refusal:
        independent_parts(built(LINE + lines))
    assert (LINE + lines).splitlines()[refusal.value.span.line - 1].startswith(culprit)


def test_many_alike_parts_share_one_small_model() -> None:
    text = CASES["columns"][0].replace("n = 3", "n = 500")
    parts = independent_parts(built(text))
    assert (len(parts), len(parts.kinds), size(parts.model(499).x)) == (500, 1, 3)


def test_each_part_pays_for_its_own_law() -> None:
    parts = independent_parts(built(CASES["steps"][0].replace("total(", "total(2*kl(w) + ")))
    assert len(parts) == 3
    assert parts.model(1).w[0] in cost(parts.model(1)).running.symbols
