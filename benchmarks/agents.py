"""`coordination` on `problems/agents_on_a_line.oc`, with as many targets as agents.

First the time of a control step. Then the comparison of Wiegerinck, van den Broek and Kappen (2006): the cost
in closed loop and the time of a step, by the number of agents. A greedy agent heads for the nearest target.
"""

import argparse
import time
from pathlib import Path

import numpy as np

import ocdsl

PROBLEM = ocdsl.load(Path(__file__).parent.parent / "problems" / "agents_on_a_line.oc")
NU = 0.1
# Steps shrink towards the end, where close targets are told apart.
TIMES = np.append(1 - np.linspace(1, 0.05, 30) ** 2.5, 1)


def run(control, x, rng):
    """The control cost, the end cost at the nearest targets, and each step's seconds."""
    effort, seconds, z = 0.0, [], np.linspace(-1, 1, len(x))
    for t, dt in zip(TIMES, np.diff(TIMES), strict=False):
        began = time.perf_counter()
        u = control(x, t)
        seconds.append(time.perf_counter() - began)
        effort += u @ u * dt / 2
        # The last step has no noise, so that the end cost shows what the agents chose.
        x = x + u * dt + rng.normal(0, np.sqrt(NU * dt), len(x)) * (t < TIMES[-2])
    arrivals = np.bincount(nearest(x, z), minlength=len(z))
    return effort, ((arrivals - 1) ** 2).sum(), seconds


def nearest(x, z):
    return abs(x[:, None] - z).argmin(axis=1)


def controller(n, inference):
    if inference == "greedy":
        z = np.linspace(-1, 1, n)
        return lambda x, t: (z[nearest(x, z)] - x) / (1 - t)
    problem = PROBLEM.with_params(n=n, k=n, nu=NU)
    return problem.controller("coordination", inference=inference, horizon="shrinking")


def measured(n, inference, runs):
    control, rng, found = controller(n, inference), np.random.default_rng(n), []
    for _ in range(runs):
        getattr(control, "reset", lambda: None)()
        found.append(run(control, rng.uniform(-1, 1, n), rng))
    efforts, crowding, seconds = map(np.array, zip(*found, strict=True))
    return efforts.mean(), crowding.mean(), 1000 * seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--large", type=int, default=100, help="agents, for the time of a step")
    parser.add_argument("--sizes", type=int, nargs="*", default=[2, 4, 6, 12, 25])
    parser.add_argument("--runs", type=int, default=5)
    given = parser.parse_args()
    *_, ms = measured(given.large, None, 2)
    print(f"{given.large} agents and targets: {np.median(ms):.1f} ms a step, {ms.max():.1f} ms at most\n")
    print(
        f"{'agents':>6}  {'inference':<11}{'control cost':>13}{'end cost':>10}{'total':>8}{'ms a step':>11}"
    )
    for n in given.sizes:
        for inference in ["greedy", "mean_field", "bp", *["exact"] * (n <= 6)]:
            effort, crowding, ms = measured(n, inference, given.runs)
            costs = f"{effort:>13.2f}{crowding:>10.2f}{effort + crowding:>8.2f}"
            print(f"{n:>6}  {inference:<11}{costs}{ms.mean():>11.2f}")


if __name__ == "__main__":
    main()
