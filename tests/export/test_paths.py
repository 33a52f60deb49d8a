"""The generated samplers, against closed forms and the product's own kernels."""

import ctypes
import math
import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pytest

from ocdsl.methods.sampling.diffusion import diffusion
from ocdsl.methods.sampling.grid import finite_grid
from ocdsl.methods.sampling.launches import Rollouts

SCALAR = """
param nu = 1, R = 0.5, T = 1, usual = 0, when = 0.3, toll = 0
time t in [0, T]
state x = 1
control u
noise W ~ wiener(nu)
dx = u*dt + dW
minimize integral(R*(u - usual)^2/2) + final(x^2/2) + at(when, toll*(x > 1)) + 3
"""
COUPLED = """
param R = [[2, 0.5], [0.5, 1]], heat = 0.7
time t in [0, 1]
state x[2] = [1, -1]
control u[2]
noise W[2] ~ wiener(heat*inv(R))
dx = u*dt + dW
maximize -integral(u @ R @ u/2) - final(x @ x/2)
"""
WALLED = """
param limit = 1, goal = 2
time t in [0, 1]
state x in [-inf, limit] = 0, v = 0
control u in [-5, 5]
x' = v
v' = u
minimize integral((x - goal)^2 + u^2/100) + at(0.5, v^2)
"""


def gaussian(weight, heat, x, length=1):
    """The cost-to-go of dx = u dt + dW, with the costs uᵀRu/2 and xᵀx/2 at the end."""
    spread = np.eye(len(x)) + length * np.linalg.inv(weight)
    return x @ np.linalg.solve(spread, x) / 2 + heat / 2 * np.linalg.slogdet(spread)[1]


@pytest.fixture(scope="module")
def scalar(problem, module):
    return module(problem(SCALAR))


def test_lambda_and_the_horizon_follow_the_params(scalar):
    value, error = scalar.cost_to_go([0.5], {"nu": 2, "R": 0.8, "T": 1.5})
    assert value == pytest.approx(3 + gaussian([[0.8]], 1.6, np.array([0.5]), 1.5), abs=4 * error)
    assert 1e-3 < error < 1e-2


@pytest.mark.parametrize("params", [{"usual": 1}, {"nu": 0}, {"R": -1}])
def test_params_of_another_form_are_refused(scalar, params):
    with pytest.raises(ValueError, match="no lambda"):
        scalar.cost_to_go(params=params)


def test_collapsed_weights_have_no_finite_error(scalar):
    assert scalar.cost_to_go([300.0], samples=1000)[1] == math.inf


def test_a_seed_gives_the_products_paths(problem, scalar):
    built = diffusion(problem(SCALAR).with_params(toll=2, when=0.37).model)
    grid = finite_grid(0, 1, np.array([0.37]), 50)
    rollouts = Rollouts(built.process, built.params, grid, np.dtype(float), tracks=1)
    action = rollouts.prepare(np.ones((1, 1)), 0, 1001)(7, 1).action("own")[0]
    value, _ = scalar.cost_to_go(None, {"toll": 2, "when": 0.37}, 1001, 50, 7)
    assert value == pytest.approx(3 + 0.5 * action, rel=1e-12)


def test_it_runs_in_numba_on_threads_and_after_a_fork(scalar):
    expected = [scalar.cost_to_go(samples=500, seed=seed)[0] for seed in range(4)]

    @numba.njit
    def own(seed):
        return scalar.cost_to_go(samples=500, seed=seed)[0]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(own, range(4))) == expected
    if "fork" in multiprocessing.get_all_start_methods():
        context = multiprocessing.get_context("fork")
        answer = context.Value("d")
        child = context.Process(target=lambda: setattr(answer, "value", own(2)))
        child.start()
        child.join()
        assert answer.value == expected[2]


def test_coupled_controls_of_a_reward_in_float32(problem, library):
    call, weight = library(problem(COUPLED), precision="float32"), np.array([[1, -0.6], [-0.6, 3]])
    value, error = np.empty(1), np.empty(1)
    assert call("cost_to_go_all", None, np.append(weight, 1.2), 50_000, 2, 0, value, error) == 0
    assert value[0] == pytest.approx(-gaussian(weight, 1.2, np.array([1, -1])), abs=4 * error[0])
    assert math.isnan(call("cost_to_go", None, None, 0, 2, 0, returns=ctypes.c_double))


def test_a_first_exit(problem, module):
    k = math.sqrt(2) / 0.5
    exact = -0.5 * math.log((math.sinh(1.3 * k) + math.exp(-2) * math.sinh(0.7 * k)) / math.sinh(2 * k))
    value, error = module(problem("first_exit")).cost_to_go([0.3], samples=40_000)
    assert value == pytest.approx(exact, abs=4 * error)
    assert error < 0.005


@pytest.fixture(scope="module")
def walled(problem, module):
    return module(problem(WALLED), samples=256, steps=20)


def test_a_noise_that_was_left_out_cannot_come_back(problem, library):
    call = library(problem(SCALAR).with_params(nu=0), warmup=0)
    states, costs, controls = np.empty(3), np.empty(1), np.ones(2)
    for nu, status in ((0, 0), (1, 3)):
        params = np.array([nu, 0.5, 1, 0, 0.3, 0])
        assert call("rollouts", 0.0, np.zeros(1), controls, 1, 2, 0.5, params, 0, states, costs) == status
    assert states == pytest.approx([0, 0.5, 1])


def test_rollouts(walled):
    controls = np.random.default_rng(0).uniform(-1, 5, (37, 10, 1))
    states, costs = walled.rollouts(0, [0.1, 0], controls, 0.1)
    v = np.pad(0.1 * controls[..., 0].cumsum(axis=1), ((0, 0), (1, 0)))
    x = 0.1 + np.pad(0.1 * v[:, :-1].cumsum(axis=1), ((0, 0), (1, 0)))
    expected = 0.1 * ((x[:, :-1] - 2) ** 2 + controls[..., 0] ** 2 / 100).sum(axis=1) + v[:, 5] ** 2
    assert states == pytest.approx(np.stack([x, v], axis=-1))
    assert costs == pytest.approx(np.where(x.max(axis=1) > 1, np.inf, expected))
    assert 0 < np.isinf(costs).sum() < 37


def test_the_controller_is_the_products(problem, walled):
    controller = problem(WALLED).controller("mppi", samples=256, steps=20, seed=0)
    memory, x = np.zeros(walled.MPPI_MEMORY), np.zeros(2)
    for k in range(6):
        params = {"goal": 2 if k < 3 else -1}
        x = x if k < 5 else np.array([1.001, -0.5])  # beyond the wall, so that the plan needs repair
        u = walled.mppi(memory, 0.05 * k, x, params)
        assert u == pytest.approx(controller(x, 0.05 * k, params), abs=1e-6)
        x = walled.step(0, x, u, 0.05)
    assert controller.diagnostics["grace"] > 0
    assert walled.mppi_ess(memory) == pytest.approx(controller.diagnostics["ess"], rel=1e-4)
    assert numba.njit(lambda kept: walled.mppi_ess(kept))(memory) == walled.mppi_ess(memory)
    with pytest.raises(ValueError, match="float64"):
        walled.mppi(memory.astype(int), 0.3, x)
    with pytest.raises(ValueError, match="no sampled path"):
        walled.mppi(memory, 0.3, [5, 5])
