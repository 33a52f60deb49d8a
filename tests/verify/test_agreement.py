"""Independent methods must agree on seeded random problems of each class."""

import json

import numpy as np
import pytest
from typer.testing import CliRunner

import ocdsl
from ocdsl.cli.commands import app


def regulator(seed, n):
    rng = np.random.default_rng(seed)
    drift, gain, root = rng.normal(size=(3, n, n)).round(2)
    return f"""
    param A = {drift.tolist()}, B = {gain.tolist()}, Q = {(root @ root.T).round(4).tolist()}
    time t in [0, {rng.uniform(0.5, 2):.2f}]
    state x[{n}] = {rng.normal(size=n).round(2).tolist()}
    control u[{n}]
    x' = A@x + B@u
    minimize integral(x@Q@x + u@u) + final(x@x)
    """


def diffusion(seed, drift, cost):
    a, b, start, weight, variance = np.random.default_rng(seed).uniform(0.4, 1.2, 5).round(2)
    return f"""
    param a = {a}, b = {b}
    time t in [0, 1]
    state x = {start}
    control u
    noise W ~ wiener({variance})
    dx = ({drift} + u)*dt + dW
    minimize integral({weight}*u^2/2 + {cost}) + final(x^2/2)
    """


def confirmed_by(text, *methods, alone=True):
    verification = ocdsl.parse(text).verify(*methods * alone, seed=1, budget=600)
    assert verification.confirmed, str(verification)
    assert all(verification[method].solution for method in methods), str(verification)
    assert all(verification[method].figure == "optimum" for method in methods)


@pytest.mark.parametrize("seed", range(2))
def test_regulators(seed):
    confirmed_by(regulator(seed, 5), "riccati", "direct", "pmp")


def test_a_noisy_regulator():
    confirmed_by(diffusion(0, "-a*x", "b*x^2"), "riccati", "path_integral", "linear_bellman", "hjb")


def test_a_nonlinear_path_integral_problem():
    confirmed_by(
        diffusion(1, "a*sin(2*x)", "b*cos(x)^2"), "path_integral", "linear_bellman", "hjb", alone=False
    )


def test_chosen_methods_and_options(problems, tmp_path):
    problem = ocdsl.load(problems / "dyna_maze.oc")
    verification = problem.verify("value_iteration", "q_learning", runs=2, tol=1e-9, seed=1)
    assert verification.confirmed
    assert verification["value_iteration"].solution.error < 1e-9
    verification.save(tmp_path / "both.json")
    assert len(json.loads((tmp_path / "both.json").read_text())["results"]) == 2
    with pytest.raises(ocdsl.ProblemError, match="has the option 'rns'"):
        problem.verify(rns=2)
    with pytest.raises(ocdsl.ProblemError, match="'hjb' does not apply"):
        problem.verify("hjb")


@pytest.mark.parametrize(("option", "status"), [("lambda=0.5", 0), ("budget=3", 2), ("seed=1", 2)])
def test_option_names_that_python_has_a_use_for(problems, option, status):
    command = ["verify", str(problems / "inventory.oc"), "--method", "td", "--option", option]
    assert CliRunner().invoke(app, command).exit_code == status
