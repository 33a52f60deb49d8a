"""The minimum principle holds on an answer and fails off it, and only a convex problem is called global."""

from dataclasses import replace

import numpy as np
import pytest

import ocdsl
from ocdsl.methods.method import Run
from ocdsl.methods.trajectory import DirectOptions
from ocdsl.methods.trajectory.direct import optimum
from ocdsl.methods.trajectory.evidence import hamiltonian_evidence, locality
from ocdsl.methods.trajectory.formulation import Formulation

LINEAR = "time t in [0, 1]; state x = 1, v = 0; control u; control c in [0, inf]; x' = v - t*c; v' = u; "
VECTOR = "time t in [0, 1]; state x[2] = 1; control u[2]; x' = u; "
CART = "time t in [0, 3]; state x = 1, v = 0; control u; x' = v; "


def model(text):
    return ocdsl.parse(text.replace("; ", "\n")).model


@pytest.mark.parametrize(
    "text",
    [
        LINEAR + "maximize final(x)",
        LINEAR + "minimize integral(x^2 + u^4 + abs(v) + exp(x + u)) + 3*final(max(x, 0)^2)",
        LINEAR + "minimize integral(x^2 + x*u + u^2 + cosh(v))",
        LINEAR + "minimize integral(x^2 - 2*x*u + u^2)",
        LINEAR + "minimize integral(exp(-t)*(x - sin(t))^2 + c^3 + 1/c) + at(0.5, v^2)",
        LINEAR + "maximize integral(0.9^t*log(c) + sqrt(c) - u^2/2)",
        LINEAR + "require x^2 + v^2 <= 4, integral(sqrt(1 + u^2)) <= 2, final(x) == 0; minimize final(v)",
        VECTOR + "param Q = [[2, 1], [1, 1]]; minimize integral(x @ Q @ x + u @ u) + final(x) @ Q @ final(x)",
        "time t in 0..5; state x = 1; control u; next(x) = 2*x + u; minimize total(x^2 + u^2)",
    ],
)
def test_convex_problems_are_global(text):
    assert "global" in locality(model(text))


@pytest.mark.parametrize(
    "text",
    [
        LINEAR + "maximize final(x^2)",
        LINEAR + "minimize integral(x^2 + 3*x*u + u^2)",
        LINEAR + "minimize integral(1e20*x^2 + u*v + u^2)",
        LINEAR + "minimize integral(u^3)",
        LINEAR + "minimize integral(1/u)",
        LINEAR + "minimize integral((u^2 - 1)^2)",
        LINEAR + "minimize integral(abs(u^2 - 1))",
        LINEAR + "minimize integral(sqrt(abs(u)))",
        LINEAR + "minimize integral(min(u^2, 1))",
        LINEAR + "minimize integral(exp(-u^2))",
        LINEAR + "minimize integral(cos(5*t)*u^2)",
        LINEAR + "minimize integral(x^2 + 3*t*x*u + u^2)",
        LINEAR + "minimize integral(u^2 if x > 0 else 0)",
        LINEAR + "minimize integral(u^2)*final(x^2)",
        LINEAR + "minimize (integral(u^2) - 1)^2 + final(x)",
        LINEAR + "require x^2 >= 1; minimize integral(u^2)",
        LINEAR + "require integral(u^2) == 1; minimize final(x)",
        LINEAR + "variable s in [0, 1]; minimize at(s, x)",
        VECTOR + "param Q = [[1, 2], [2, 1]]; minimize integral(x @ Q @ x + u @ u)",
        VECTOR + "param w = [1, -1]; minimize integral(sum(w[i]*u[i]^2 for i in 1..2))",
        CART + "v' = u - sin(x); minimize integral(u^2)",
        "variable T; time t in [0, T]; state x = 1; control u; x' = u; minimize T + integral(u^2)",
    ],
)
def test_other_problems_are_local(text):
    assert "local" in locality(model(text))


def solved(text):
    return optimum(Formulation(model(text)), DirectOptions(), Run(seed=0, progress=lambda *_: None))


@pytest.mark.parametrize(
    "text",
    [
        CART + "v' = u - sin(x); minimize integral(x^2 + u^2)",
        CART + "v' = u + sin(3*t); minimize integral(exp(-t)*(x^2 + u^2))",
        CART + "v' = u; minimize integral(x^2 + u^2) + at(1, 9*(x - 2)^2)",
        CART + "v' = u; require u >= -t/4; minimize integral(9*x^2 + u^2)",
        CART + "v' = u; require abs(u) <= 1; minimize final(x + v^2)",
    ],
)
def test_the_minimum_principle_holds_on_the_answer_alone(text):
    best = solved(text)
    path, search = best.path, best.search
    evidence = hamiltonian_evidence(path, search.hamiltonian, search.scales)
    assert evidence["hamiltonian_variation"] < 1e-4
    assert evidence["hamiltonian_gap"] < 1e-6 * search.scales.objective
    worse = replace(path, u=path.u * np.cos(3 * path.z[:, -2:-1]))
    assert min(hamiltonian_evidence(worse, search.hamiltonian, search.scales).values()) > 1e-2
