"""The GPU beside JAX on the same card, and the CPU's threads: `python benchmarks/gpu.py [PART ...]`.

The models and JAX's side are those of `rollouts.py` and `mppi.py`. Each time is that of a whole call from
Python, with its copies. Every part but `threads` needs a GPU; JAX is left out if it has none.
"""

import argparse
import itertools
import math
import os
import time

import mppi
import numpy as np
import rollouts

import ocdsl
from ocdsl.methods.sampling.diffusion import diffusion
from ocdsl.methods.sampling.grid import finite_grid
from ocdsl.methods.sampling.launches import Rollouts
from ocdsl.model.flat import flatten
from ocdsl_codegen import F32
from ocdsl_codegen.launch import available_threads

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or JAX takes most of the card's memory
MODEL = ocdsl.parse(rollouts.CART_POLE).model


def jax_has_a_gpu():
    try:
        import jax
    except ImportError:
        return False
    return jax.default_backend() == "gpu"


def estimator(paths, device, threads=None, tracks=1, records=0):
    built, grid = diffusion(MODEL), finite_grid(0, rollouts.HORIZON, np.empty(0), rollouts.STEPS)
    sampled = Rollouts(built.process, built.params, grid, F32, tracks=tracks, records=records, device=device)
    launch = sampled.prepare(flatten(MODEL.value, [state.start for state in MODEL.states])[None], 0, paths)
    launch(0, threads)
    return lambda seed: launch(seed, threads).action("own")[0]


def rate(estimate, paths):
    """Billions of steps a second, and the estimate."""
    seconds, value = rollouts.best_time(estimate, 0.3)
    return paths * rollouts.STEPS / 1e9 / seconds, value


def paths_a_second(options):
    print("Cart-pole in float32, 100 steps; billion steps a second. A solve adds three tracks and records.\n")
    print("| Paths | ocdsl | JAX | Ratio | ocdsl's J | JAX's J | As in a solve |\n" + "|---" * 7 + "|")
    for paths in options.paths:
        settings = itertools.product((1, 4, 10, 100), ("threefry2x32", "rbg"), (False, True))
        fitting = [s for s in settings if jax_has_a_gpu() and (not s[2] or rollouts.STEPS * paths <= 1e9)]
        peers = (rollouts.theirs(MODEL, rollouts.cart_pole, paths, "float32", *s) for s in fitting)
        peer, peer_value = max((rate(peer, paths) for peer in peers), default=(math.nan, math.nan))
        own, value = rate(estimator(paths, "cuda"), paths)
        full, _ = rate(estimator(paths, "cuda", tracks=4, records=100), paths)
        rates = f"{own:.1f} | {peer:.1f} | {own / peer:.1f}"
        print(f"| {paths:,} | {rates} | {value:.3f} | {peer_value:.3f} | {full:.1f} |")


def mppi_step(options):
    case = mppi.Case(*mppi.CASES["cart-pole"])
    print("A whole MPPI step on the cart-pole in float32, 100 steps; microseconds.\n")
    print("| Samples | ocdsl, GPU | ocdsl, CPU | JAX, GPU |\n|---|---|---|---|")
    for samples in options.samples:
        settings = {"samples": samples, "steps": case.steps, "precision": "float32", "warmup": 20, "seed": 0}
        controllers = (case.problem.controller("mppi", device=d, **settings) for d in ("cuda", "cpu"))
        times = [mppi.step_time(controller, case.start, 0.5) for controller in controllers]
        times.append(mppi.best_jax(case, samples, "float32", False)[0] if jax_has_a_gpu() else math.nan)
        print(f"| {samples:,} | {' | '.join(f'{1e6 * taken:,.0f}' for taken in times)} |")


def acrobot(options):
    began = time.perf_counter()
    solution = ocdsl.load(mppi.PROBLEMS / "acrobot.oc").solve(seed=1, device="cuda")
    print(
        f"The acrobot's network: {time.perf_counter() - began:.0f} s with compiling and the estimate; "
        f"cost {solution.diagnostics['policy_cost']:.3f} against the optimum's {solution.objective:.3f}"
    )


def threads(options):
    paths, most = options.paths[0], available_threads()
    counts = sorted({most, *(2**n for n in range(most.bit_length()))})
    rates = [rate(estimator(paths, "cpu", count), paths)[0] for count in counts]
    print(f"Cart-pole in float32 on the CPU, {paths:,} paths.\n")
    print("| Threads | Billion steps a second | Efficiency |\n|---|---|---|")
    for count, found in zip(counts, rates, strict=True):
        print(f"| {count} | {found:.2f} | {found / count / rates[0]:.0%} |")


def main():
    parts = {"rollouts": paths_a_second, "mppi": mppi_step, "acrobot": acrobot, "threads": threads}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(parts)}; all if left out")
    parser.add_argument("--paths", nargs="+", type=int, default=[2**20, 2**23, 2**26])
    parser.add_argument("--samples", nargs="+", type=int, default=[2048, 16384, 131072])
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"there is no part {unknown.pop()}")
    for name in options.parts or parts:
        try:
            parts[name](options)
        except ocdsl.ProblemError as error:
            parser.exit(1, f"{error}\n")
        print(flush=True)


if __name__ == "__main__":
    main()
