"""Generated numba and C against the product's own kernels, on one thread. Needs gcc.

Times are processor time, and the best of several turns. The product runs the same paths, with no guide, twin
or records, on tables that are ready; the generated code also fills its tables in each call.
"""

import ctypes
import importlib.util
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import ocdsl
from ocdsl.methods.sampling.diffusion import diffusion
from ocdsl.methods.sampling.grid import finite_grid
from ocdsl.methods.sampling.launches import Rollouts
from ocdsl.methods.sampling.samplers import starts

PROBLEMS = Path(__file__).parent.parent / "problems"
FLAGS = ["-std=c99", "-O3", "-march=native", "-shared", "-fPIC"]
SAMPLES, STEPS, PLANS, TURNS = 2**15, 100, 20, 15
Job = Callable[[], object]


def generated(problem: ocdsl.Problem, folder: Path, **options: object):
    folder = Path(tempfile.mkdtemp(dir=folder))
    problem.generate("numba", folder / "model.py", **options)
    spec = importlib.util.spec_from_file_location("model", folder / "model.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    problem.generate("c", folder / "model.c", **options)
    subprocess.run(["gcc", *FLAGS, "model.c", "-o", "model.so", "-lm"], cwd=folder, check=True)
    return module, ctypes.CDLL(str(folder / "model.so"))


def estimates(problem: ocdsl.Problem, precision: str, folder: Path) -> list[Job]:
    model, built = problem.model, diffusion(problem.model)
    grid = finite_grid(
        *(float(model.value(t)) for t in (model.time.start, model.time.end)), np.empty(0), STEPS
    )
    rollouts = Rollouts(built.process, built.params, grid, np.dtype(precision), tracks=1, records=0)
    launch = rollouts.prepare(starts(model, 0, 1), 0, SAMPLES)
    module, library = generated(problem, folder, precision=precision)
    return [
        lambda: launch(1, 1),
        lambda: module.cost_to_go(None, None, SAMPLES, STEPS, 1),
        lambda: library.model_cost_to_go(None, None, ctypes.c_int64(SAMPLES), STEPS, ctypes.c_uint64(1)),
    ]


def controllers(problem: ocdsl.Problem, precision: str, folder: Path) -> list[Job]:
    options = {"precision": precision, "samples": 2048}
    controller = problem.controller("mppi", threads=1, seed=0, **options)
    module, library = generated(problem, folder, **options)
    x, u = module.initial_state(), np.zeros(module.N_CONTROLS)
    ours, theirs = np.zeros(module.MPPI_MEMORY), np.zeros(module.MPPI_MEMORY)
    arguments = theirs.ctypes, ctypes.c_double(0), x.ctypes, None, ctypes.c_uint64(0), u.ctypes
    calls = [
        lambda: controller(x, 0.0),
        lambda: module.mppi(ours, 0.0, x),
        lambda: library.model_mppi(*arguments),
    ]
    return [lambda call=call: [call() for _ in range(PLANS)] for call in calls]


def best(jobs: list[Job]) -> np.ndarray:
    """They take turns, so that all meet the same machine."""
    times = np.empty((TURNS, len(jobs)))
    for turn, place in np.ndindex(times.shape):
        start = time.process_time()
        jobs[place]()
        times[turn, place] = time.process_time() - start
    return times.min(axis=0)


def main() -> None:
    cases = [("cost_to_go", name, estimates, 1) for name in ("two_wells", "acrobot")]
    cases += [("mppi", "cart_pole_mppi", controllers, PLANS)]
    print("| Function | Problem | Precision | Product, ms | numba / product | C / product |")
    print("|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as folder:
        for function, name, jobs, calls in cases:
            for precision in ("float64", "float32"):
                own, numba, c = best(jobs(ocdsl.load(PROBLEMS / f"{name}.oc"), precision, Path(folder)))
                figures = f"{1e3 * own / calls:.3g} | {numba / own:.2f} | {c / own:.2f}"
                print(f"| `{function}` | {name} | {precision} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
