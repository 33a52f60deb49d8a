"""Parallel efficiency on Dask workers and on threads: `python benchmarks/cluster.py [WORKERS]`.

It is the time on one thread, over the time on n workers or threads, over n. Each is a whole warm solve.
"""

import sys
import time
from pathlib import Path

import distributed

import ocdsl

PROBLEMS = Path(__file__).parent.parent / "problems"
SLIT, PENDULUM = (ocdsl.load(PROBLEMS / f"{name}.oc") for name in ("double_slit", "inverted_pendulum"))
JOBS = {
    "`path_integral`, 2·10⁷ paths": lambda **how: SLIT.solve(seed=1, samples=2 * 10**7, steps=64, **how),
    "`pice`, 20 × 200,000 paths": lambda **how: PENDULUM.solve(seed=1, samples=200_000, iterations=20, **how),
    "`sweep`, 32 rows": lambda **how: SLIT.sweep(
        {"x0": "linspace(-1, 0, 32)"}, seed=1, samples=500_000, **how
    ),
}


def seconds(job, **how):
    """The better of two, so that the first may compile."""
    times = []
    for _ in range(2):
        began = time.perf_counter()
        job(**how)
        times.append(time.perf_counter() - began)
    return min(times)


def main(count):
    print(f"| Work | One thread | {count} threads | {count} workers |\n|---|---|---|---|")
    settings = {"n_workers": count, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(**settings) as cluster, distributed.Client(cluster) as client:
        for name, job in JOBS.items():
            alone = seconds(job, threads=1)
            shared = seconds(job, threads=count), seconds(job, threads=1, client=client)
            cells = [f"{alone:.1f} s", *(f"{t:.1f} s, {alone / t / count:.0%}" for t in shared)]
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 2)
