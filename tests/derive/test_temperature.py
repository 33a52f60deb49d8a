"""λ is found however the gains are arranged, or the reason why there is none."""

import numpy as np
import pytest

import ocdsl
from ocdsl.derive.structure import Unfit
from ocdsl.derive.temperature import linearly_solvable
from ocdsl.model.evaluate import Evaluator
from ocdsl.model.graph import symbol

HEAD = "param nu = 0.3, R = 2, g = 5\ntime t in [0, 1]\n"
SCALAR = "state x = 1\ncontrol u\nnoise W ~ wiener({})\ndx = {}\nminimize integral({}) + final(x^4)"
PLANE = "state x[2] = 1\ncontrol u[{}]\nnoise W[{}] ~ wiener({})\ndx = {}\nminimize integral({})"


def form(text):
    return linearly_solvable(ocdsl.parse(HEAD + text).model)


@pytest.mark.parametrize(
    ("text", "temperature"),
    [
        (SCALAR.format("nu", "u*dt + dW", "R*u^2/2"), 0.6),
        (SCALAR.format("1", "u*dt + sqrt(nu)*dW", "u^2"), 0.6),
        (SCALAR.format("nu", "g*u*dt + dW", "(g*u)^2"), 0.6),
        (SCALAR.format("nu", "sin(x)*dt + sqrt(x)*exp(t)*(u*dt + dW)", "u*u + cos(x)"), 0.6),
        (SCALAR.format("nu/(1 + x^2)", "u*dt + dW", "(1 + x^2)*u^2"), 0.6),
        (SCALAR.format("nu", "u*dt + dW", "(u - sin(x))^2"), 0.6),
        (SCALAR.format("1e-12", "1e9*(u*dt + dW)", "1e-7*u^2"), 2e-19),
        (SCALAR.format("nu", "u*dt + dW", "-u^2").replace("minimize", "maximize"), 0.6),
        (PLANE.format(2, 2, "[1, 4]", "u*dt + dW", "4*u[1]^2 + u[2]^2"), 8),
        (PLANE.format(2, 2, "[[2, 1], [1, 2]]", "u*dt + dW", "u @ solve([[2, 1], [1, 2]], u)"), 2),
        (PLANE.format(1, 2, "1", "[x[2], u[1]]*dt + [0, 3*dW[1] + 4*dW[2]]", "norm(u)^2"), 50),
        (PLANE.format(3, 2, "1", "[u[1] + u[2], sqrt(2)*u[3]]*dt + dW", "u @ u"), 1),
        (PLANE.format(2, 2, "1", "[[cos(t), sin(t)], [-sin(t), cos(t)]] @ u*dt + dW", "u @ u"), 2),
    ],
)
def test_temperature(text, temperature):
    assert form(text).temperature == pytest.approx(temperature, rel=1e-10)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (SCALAR.format("0", "u*dt + dW", "u^2"), "no noise"),
        (SCALAR.format("1", "sin(u)*dt + dW", "u^2"), r"'sin\(u\)' makes the drift nonlinear"),
        (SCALAR.format("1", "u*dt + dW", "u^4"), r"'u\^4' makes the cost not quadratic"),
        (SCALAR.format("1", "u*dt + dW", "u"), "'u' has no positive quadratic cost"),
        (SCALAR.format("1", "u*dt + u*dW", "u^2"), "noise depends on the control 'u'"),
        (SCALAR.format("1", "u*dt + x*dW", "u^2"), "changes with 'x'"),
        (SCALAR.format("1", "u*dt + (2 if x > 30 else 1)*dW", "u^2"), "changes with 'x'"),
        (SCALAR.format("1", "u*dt + dW", "exp(-t)*u^2"), "changes with 't'"),
        (SCALAR.format("1", "u*dt + dW", "u^2") + "\nrequire u <= 3", "'u' is bounded"),
        (SCALAR.format("1", "u*dt + dW", "u^2") + "\nrequire u <= x", "constraint depends on the control"),
        (PLANE.format(2, 2, "[1, 1.001]", "u*dt + dW", "u @ u"), r"2 for 'x\[1\]' but 2.002 for 'x\[2\]'"),
        (PLANE.format(2, 2, "[1, 2]", "[1, 1e-9]*(u*dt + dW)", "u @ u"), "one λ must fit both"),
        (PLANE.format(2, 2, "[1, 0]", "u*dt + dW", "u @ u"), r"'u' drives 'x\[2\]' but no noise does"),
        (PLANE.format(1, 2, "1", "[0, u[1]]*dt + dW", "u @ u"), r"noise drives 'x\[1\]' but no control"),
        (PLANE.format(2, 2, "[[1, 0.5], [0.5, 1]]", "u*dt + dW", "u @ u"), "couple"),
        (PLANE.format(2, 2, "1", "u*dt + dW", "u[1]*u[2]"), "not positive definite"),
    ],
)
def test_reason(text, reason):
    with pytest.raises(Unfit, match=reason):
        form(text)


def test_a_linear_cost_shifts_the_passive_control():
    found = form(
        PLANE.format(2, 2, "[[2, 1], [1, 2]]", "u*dt + dW", "(u - x) @ solve([[2, 1], [1, 2]], u - x) + 7")
    )
    at = Evaluator({symbol("x", "state", (2,)): [3, 4]})
    np.testing.assert_allclose(at(found.drifts[0]), [3, 4])
    assert at(found.cost.running) == pytest.approx(7)
