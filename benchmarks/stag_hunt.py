"""The stag hunt with 10 hunters on 20 × 20 cells as a whole process; and 100 agents with 100 targets.

Run `python benchmarks/stag_hunt.py` on an idle machine.
"""

import argparse
import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import ocdsl
from ocdsl.derive.factors import EndCost
from ocdsl.derive.structure import cost
from ocdsl.methods.agents.inference import Inference

HUNT = Path(__file__).parent.parent / "problems" / "stag_hunt.oc"
CROWD = """
param n = {n}, z = linspace(-5, 5, n)
time t in [0, 1]
state x[n] = 0
control u[n]
x' = u
minimize integral(u @ u) + final(sum((sum(x[a] == z[j] for a in 1..n) - 1)^2 for j in 1..n))
"""


def hunts(prices):
    program = shutil.which("ocdsl", path=Path(sys.executable).parent) or "ocdsl"
    print(
        f"{'lambda':>7}{'inference':>12}{'objective':>12}{'error':>10}{'hares':>7}{'stags':>7}{'seconds':>9}"
    )
    for price in prices:
        for kind in ("exact", "bp", "mean_field"):
            flags = ["--method", "kl", "--option", f"inference={kind}", "--set", f"lambda={price}", "--json"]
            start = time.perf_counter()
            answer = json.loads(
                subprocess.run([program, "solve", HUNT, *flags], stdout=subprocess.PIPE).stdout
            )
            seconds, (_, hares, stags) = time.perf_counter() - start, answer["terms"].values()
            figures = (
                f"{answer['objective']:>12.5f}{answer['error']:>10.1e}{-hares / 2:>7.2f}{-stags / 10:>7.2f}"
            )
            print(f"{price:>7g}{kind:>12}{figures}{seconds:>9.2f}")


def crowd(n):
    """The agents diffuse for 20 steps of 0.01, and each step starts from the last one's messages."""
    model, targets = ocdsl.parse(CROWD.format(n=n)).model, np.linspace(-5, 5, n)
    start = time.perf_counter()
    graph = EndCost(model, [cost(model).terminal], np.arange(n)[:, None]).graph(model, [targets] * n)
    print(f"\n{n} agents and targets: the factor graph takes {1e3 * (time.perf_counter() - start):.0f} ms")
    for noise in (1, 0.1):
        inference, random, steps = Inference(graph, noise, "bp"), np.random.default_rng(0), []
        x = random.uniform(-5, 5, (n, 1))
        for step in range(20):
            start = time.perf_counter()
            found = inference(-((x - targets) ** 2) / (2 * noise * (1 - step / 100)), tol=1e-3)
            steps.append((1e3 * (time.perf_counter() - start), found.iterations))
            x += 0.1 * np.sqrt(noise) * random.normal(size=x.shape)
        print(
            "noise {:g}: a step takes {:.1f} ms and {:.0f} iterations".format(
                noise, *np.median(steps, axis=0)
            )
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prices", nargs="*", type=float, default=[10, 1, 0.1])
    parser.add_argument("--agents", type=int, default=100)
    arguments = parser.parse_args()
    hunts(arguments.prices)
    crowd(arguments.agents)
