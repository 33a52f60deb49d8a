"""With one seed, each command gives on the GPU what it gives on the CPU."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest

import ocdsl
from ocdsl.methods.method import Run
from ocdsl.methods.sampling import pice
from ocdsl.methods.sampling.diffusion import diffusion
from ocdsl.methods.sampling.grid import finite_grid
from ocdsl.methods.sampling.launches import Rollouts
from ocdsl.methods.sampling.pice import kernel as learning
from ocdsl.methods.sampling.pice.schedule import fitted
from ocdsl.methods.sampling.pice.training import Training
from ocdsl.methods.sampling.pice.trials import Trials
from ocdsl_codegen import F32, Compiled, OnGpu
from ocdsl_codegen.gpu import launch
from ocdsl_codegen.gpu.driver import driver

PENDULUM = ocdsl.parse("""
param pull = 1
time t in [0, 1]
state x = 0.5, v = 0
control u
noise W
x' = v
dv = (u - pull*sin(x) + cos(t))*dt + dW
minimize integral(u^2/2 + x^2) + final(v^2)
""")
SINKING = ocdsl.parse("""
time t in [0, 1]
state x = 1.5
control u
noise W
dx = u*dt + dW
minimize integral(u^2/2 + sqrt(x))
""")
DEVICES = ("cuda", "cpu")


def same(found, wanted, tolerance=1e-9):
    if isinstance(wanted, dict):
        assert found.keys() == wanted.keys()
        found, wanted = (np.concatenate([d[name] for name in wanted], axis=None) for d in (found, wanted))
    np.testing.assert_allclose(found, wanted, rtol=tolerance, atol=tolerance, equal_nan=False)


def same_solutions(found, wanted):
    same([found.objective, found.error], [wanted.objective, wanted.error])
    same(found.control, wanted.control)
    same(found.trajectory, wanted.trajectory)
    same(found.diagnostics["policy_cost"], wanted.diagnostics["policy_cost"])


def count(calls, name):
    return sum(call[0] == name for call in calls)


def test_paths_and_sums_in_float32_from_several_starts(gpu, monkeypatch):
    monkeypatch.setattr(launch, "_TASKS_WANTED", 9)  # so that a task has several blocks
    built, grid = diffusion(PENDULUM.model), finite_grid(0, 1, np.empty(0), 38)
    found, wanted = (Rollouts(built.process, built.params, grid, F32, records=5, device=d) for d in DEVICES)
    starts = np.array([[0, 0], [1, -1], [3e5, 2]])
    same(found.paths(starts[1], 2**40, 45, seed=1), wanted.paths(starts[1], 2**40, 45, seed=1), 1e-5)
    first, second = (rollouts.prepare(starts[:2], 7, 1000) for rollouts in (found, wanted))
    gpu.clear()
    same(dict(first(1, None).statistics()), dict(second(1, None).statistics()), 1e-4)
    assert [count(gpu, name) for name in ("send", "launch", "fetch")] == [1, 2, 1]


def test_path_integral_with_its_guide_and_policy(gpu):
    found, wanted = (
        PENDULUM.solve("path_integral", samples=1000, steps=16, seed=1, device=d) for d in DEVICES
    )
    same_solutions(found, wanted)
    assert count(gpu, "launch") and found.diagnostics["ess_fraction"] > 0.8


def test_a_path_that_comes_to_nan_is_found_again(gpu):
    options = {"samples": 600, "steps": 16, "guide": None, "seed": 1}
    found, wanted = (SINKING.solve("path_integral", device=device, **options) for device in DEVICES)
    same(found.objective, wanted.objective)
    assert "sqrt(x)" in found.notes[0] and found.notes[0].split(":")[0] == wanted.notes[0].split(":")[0]


@pytest.fixture
def wide_blocks(monkeypatch):
    """In `pice` the baseline and a network's curvature follow the blocks, so the CPU is given the GPU's."""
    monkeypatch.setattr(learning, "vector_lanes", lambda real: 16)
    monkeypatch.setattr(Compiled, "share", OnGpu.share)


def test_pice_learns_the_same_table(gpu, wide_blocks):
    options = {"points": 3, "iterations": 3, "samples": 128, "steps": 8, "guide": None, "tol": 0.5, "seed": 1}
    same_solutions(*(PENDULUM.solve("pice", device=device, **options) for device in DEVICES))


def test_pice_finds_the_same_gradient_and_curvature_of_a_network(gpu, wide_blocks):
    def batch(device):
        options = pice.Options(layers=2, width=12, steps=20, guide=None, device=device)
        training = Training(PENDULUM.model, *fitted(PENDULUM.model), options, Run(seed=1))
        rng, form = np.random.default_rng(0), training.form
        weights = [rng.normal(0, 0.3, w.shape) for w in form.weights]
        params = training.params | form.initial(rng.random(50), rng.normal(size=(50, 2)), rng)
        trials = Trials(training.built, form, training.setting, params, training.grid.times)
        reach = np.full(len(form.basis), np.inf)
        return trials(weights, np.array([[0.5, 0]]), 128, 1, tempering=0.7, reach=reach, curved=True).fields

    found, wanted = map(batch, DEVICES)
    assert all(wanted[f"{name} 1"].all() for name in ("slope", "inputs", "outputs"))
    same(found, wanted)


def test_an_mppi_controller_follows_time_and_params_and_allocates_nothing(gpu):
    options = {"samples": 200, "steps": 10, "warmup": 2, "horizon": 0.5, "sigma": 1.5, "seed": 1}
    found, wanted = (PENDULUM.controller("mppi", device=device, **options) for device in DEVICES)
    for step, pull in enumerate([1, 1, 4, 4]):
        gpu.clear()
        x, t = [0.5, step / 10], step / 20
        same(found(x, t, {"pull": pull}), wanted(x, t, {"pull": pull}))
    assert [name for name, _ in gpu] == [
        "send",
        "send",
        "launch",
        "launch",
        "fetch",
    ]  # the times, and the plan
    same(found.diagnostics["temperature"], wanted.diagnostics["temperature"])
    same(found.plan.objective, wanted.plan.objective)
    same(found.plan.trajectory, wanted.plan.trajectory)


def test_mppi_as_a_method_and_in_simulate(gpu):
    options = {"samples": 66, "warmup": 2, "iterations": 1}
    found, wanted = (PENDULUM.solve("mppi", steps=4, runs=2, seed=1, device=d, **options) for d in DEVICES)
    same_solutions(found, wanted)
    gpu.clear()
    found, wanted = (
        PENDULUM.simulate("mppi", runs=2, seed=1, device=d, options={"steps": 4, **options}) for d in DEVICES
    )
    same([found.cost, found.error], [wanted.cost, wanted.error])
    assert count(gpu, "launch") >= 2 * 4 * 3  # two kernels of the controller's, and the plant's


def test_simulate_runs_the_policy_of_a_method_that_has_no_device(gpu):
    problem = ocdsl.parse(
        "time t in [0, 1]\nstate x ~ normal(1, 0.5)\ncontrol u\nnoise W\ndx = u*dt + dW\n"
        "minimize integral(u^2 + x^2)"
    )
    found, wanted = (problem.simulate("riccati", runs=333, steps=20, seed=1, device=d) for d in DEVICES)
    same([found.cost, found.error], [wanted.cost, wanted.error])
    same(found.trajectory, wanted.trajectory)
    same(found.sd, wanted.sd)
    assert count(gpu, "launch")


def test_a_mean_with_nothing_to_choose(gpu):
    problem = ocdsl.parse("time t in [0, 1]\nstate x = 1\nnoise W\ndx = -x*dt + dW\nminimize final(x^2)")
    found, wanted = (problem.solve("path_integral", samples=500, steps=8, seed=1, device=d) for d in DEVICES)
    same([found.objective, found.error], [wanted.objective, wanted.error])
    assert count(gpu, "launch")


def no_driver():
    raise RuntimeError("cudaErrorInsufficientDriver")


@pytest.mark.parametrize(
    ("cupy", "advice"),
    [
        (None, r"needs CuPy: `pip install 'ocdsl\[cuda12\]'`"),
        (
            SimpleNamespace(cuda=SimpleNamespace(runtime=None, Device=no_driver), empty_pinned=None),
            "cudaErrorInsufficientDriver.*install NVIDIA's driver",
        ),
    ],
    ids=["no CuPy", "no GPU"],
)
def test_nothing_falls_back_on_the_cpu(monkeypatch, cupy, advice):
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setitem(sys.modules, "cupyx", cupy)
    driver.cache_clear()
    commands = [(PENDULUM.solve, method) for method in ("path_integral", "pice", "mppi")]
    for command, method in [*commands, (PENDULUM.controller, "mppi"), (PENDULUM.simulate, "hjb")]:
        with pytest.raises(ocdsl.ProblemError, match=advice):
            command(method, device="cuda")


def test_what_cannot_run_on_a_device_is_refused():
    for command in (PENDULUM.solve, PENDULUM.simulate):
        with pytest.raises(ocdsl.ProblemError, match="cannot be 'gpu'; give cpu or cuda"):
            command("path_integral", device="gpu")
    with pytest.raises(ocdsl.ProblemError, match="too few paths for a GPU"):
        PENDULUM.solve("path_integral", walk=10**4, device="cuda")
