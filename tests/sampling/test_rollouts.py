"""The rollout kernel, path by path."""

import platform
import re
import shutil
import subprocess

import numpy as np
import pytest

import ocdsl
from ocdsl.methods.sampling.diffusion import diffusion
from ocdsl.methods.sampling.grid import finite_grid
from ocdsl.methods.sampling.launches import Rollouts
from ocdsl.methods.sampling.rollout import RolloutKernel
from ocdsl_codegen import F32, F64, Compiled, vector_lanes
from ocdsl_codegen.compiler import assembly
from ocdsl_codegen.targets.c import print_c
from ocdsl_codegen.targets.numpy import evaluate

PENDULUM = """
time t in [0, 3]
state x = 0, v = 0
control u
noise W ~ wiener(9)
x' = v
dv = (u - cos(x) + sin(t))*dt + dW
minimize integral(u^2/2 + sin(x) + atan2(x, v)) + final(exp(-v^2))
"""
STEPS, START = 38, np.zeros(2)


def rollouts(text=PENDULUM, real=F64, **options):
    built = diffusion(ocdsl.parse(text).model)
    return Rollouts(built.process, built.params, finite_grid(0, 3, np.empty(0), STEPS), real, **options)


@pytest.mark.parametrize(("real", "tolerance"), [(F64, 1e-12), (F32, 1e-4)], ids=str)
def test_paths_and_weights_equal_plain_numpy_on_the_same_noise(real, tolerance):
    sampled, dt = rollouts(real=real), 3 / STEPS
    recorded = sampled.paths(START, 0, 500, seed=1)
    x, v, cost = np.zeros((3, 500))
    for step, (x_next, v_next, impulse) in enumerate(recorded[..., :3].transpose(1, 2, 0)):
        cost += (np.sin(x) + np.arctan2(x, v)) * dt
        x, v = x + v * dt, v + (np.sin(step * dt) - np.cos(x)) * dt + impulse
        assert np.array([x_next, v_next]) == pytest.approx(np.array([x, v]), abs=tolerance)
    assert len({(a > 0, b > 0) for a, b in zip(np.sin(x), np.cos(x), strict=True)}) == 4
    assert recorded[:, :, 2].std() == pytest.approx(3 * np.sqrt(dt), rel=0.02)
    weights = np.exp(-(cost + np.exp(-(v**2))) / 9)
    sums = sampled.prepare(START[None], 0, 500)(1, None)
    assert sums.action("own")[0] == pytest.approx(-np.log(weights.mean()), abs=tolerance)
    means = sums.statistics()["records"].reshape(2, STEPS, -1)[0]
    assert means == pytest.approx(np.average(recorded, axis=0, weights=weights), abs=tolerance)


def test_a_path_is_the_same_in_any_batch():
    sampled = rollouts()
    many = sampled.paths(START, 0, 1001, seed=1)
    assert np.array_equal(sampled.paths(START, 777, 1, seed=1)[0], many[777])
    assert np.array_equal(sampled.paths(START, 995, 6, seed=1), many[995:])


def test_sums_do_not_depend_on_how_the_paths_are_split():
    sampled = rollouts()
    whole, first, rest = (
        sampled.prepare(START[None], *part)(1, 2) for part in ((0, 5000), (0, 33), (33, 4967))
    )
    assert (first + rest).rows == pytest.approx(whole.rows, rel=1e-10)


def test_the_evaluator_and_c_take_the_whole_kernel(monkeypatch):
    text = PENDULUM + "require x < 4\nstop when v^2 > 30"
    sampled = rollouts(text)
    compiled = sampled.prepare(START[None], 0, 50)(1, 1)
    kernel = RolloutKernel(diffusion(ocdsl.parse(text).model).process, F64).kernel
    names = [argument.name for argument in kernel.arguments]
    monkeypatch.setattr(
        Compiled,
        "launch",
        lambda _, tasks, bound, *rest: evaluate(kernel, tasks, dict(zip(names, bound, strict=True))),
    )
    assert sampled.prepare(START[None], 0, 50)(1, 1).rows == pytest.approx(compiled.rows, rel=1e-9)
    if shutil.which("gcc"):
        command = ["gcc", "-std=c99", "-Wall", "-Wextra", "-Werror", "-fsyntax-only", "-x", "c", "-"]
        subprocess.run(command, input=print_c(kernel), text=True, check=True)


@pytest.mark.skipif(platform.machine() != "x86_64" or vector_lanes(F32) < 8, reason="reads AVX assembly")
@pytest.mark.parametrize("text", [PENDULUM + "require x^2 + v^2 < 50", "a large family with walls"])
def test_every_operation_on_paths_is_at_full_width(cases, text):
    # In float32, all that is narrow or scalar by design is the sums, and those are float64.
    model = cases[text].problem.model if text in cases else ocdsl.parse(text).model
    code = assembly(RolloutKernel(diffusion(model).process, F32).kernel)
    body = re.search(r"^kernel_rollout_\w+:.*?^\.Lfunc_end", code, re.M | re.S)[0]
    arithmetic = re.findall(r"^\s+v(?:(?:add|sub|mul|div|sqrt|fn?m\w+)[ps]s|pmuludq)\s.*", body, re.M)
    register = "%zmm" if vector_lanes(F32) == 16 else "%ymm"
    assert len(arithmetic) > 100
    assert [line for line in arithmetic if register not in line] == []
