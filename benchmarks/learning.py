"""Tabular learning: `python benchmarks/learning.py [speed] [dyna] [chain] [maze]`, or all four.

With `--small`, each runs at a size that only shows that it works.
"""

import sys
import time
from pathlib import Path

import numpy as np

import ocdsl

PROBLEMS = Path(__file__).parents[1] / "problems"
SMALL = "--small" in sys.argv
METHODS = ("q_learning", "monte_carlo", "td", "actor_critic", "dyna", "prioritized_sweeping")


def speed():
    """Whole solves on one core, so building the simulator and evaluating the policy count too."""
    names = ("dyna_maze", "large_maze", "inventory")
    print(f"{'millions a second':22}" + "".join(f"{name + ': steps':>19}{'backups':>9}" for name in names))
    for method in METHODS:
        steps, cells = 10**5 if SMALL else 10**8 if method == "q_learning" else 2 * 10**7, ""
        for name in names:
            problem = ocdsl.load(PROBLEMS / f"{name}.oc")
            options = {"runs": 1, "threads": 1, "checkpoints": 1, "seed": 1}
            problem.solve(method, steps=10**5, **options)
            began = time.perf_counter()
            found = problem.solve(method, steps=steps, **options).diagnostics
            seconds = time.perf_counter() - began
            cells += f"{found['steps'] / seconds / 1e6:19.1f}{found['backups'] / seconds / 1e6:9.1f}"
        print(f"{method:22}{cells}")


def dyna():
    problem = ocdsl.load(PROBLEMS / "dyna_maze.oc")
    print("planning   mean steps in episodes 1, 3, 10 and 41 to 50   first episode below 25")
    for planning in (0, 5, 50):
        options = {"alpha": 0.1, "epsilon": 0.1, "episodes": 50, "runs": 20 if SMALL else 1000}
        solution = problem.solve("dyna", planning=planning, seed=1, **options)
        steps = solution.diagnostics["learning"]["length"].mean(axis=0)
        shown = "".join(f"{value:12.1f}" for value in (*steps[[0, 2, 9]], steps[40:].mean()))
        print(f"{planning:8}{shown}{(steps < 25).argmax() + 1:12}")


def chain():
    print("Mean steps to reach the goal once.\n   n  epsilon_greedy  2^(n+1) - 2  optimistic")
    for n in (4, 8) if SMALL else (4, 8, 12, 16, 20):
        problem = ocdsl.load(PROBLEMS / "whitehead_chain.oc", n=n)
        options = {"episodes": 1, "runs": 200, "length": 10**8, "seed": 1}
        blind, hopeful = (
            problem.solve(exploration=kind, **options).diagnostics["learning"]["length"].mean()
            for kind in ("epsilon_greedy", "optimistic")
        )
        print(f"{n:4}{blind:16,.0f}{2 ** (n + 1) - 2:13,}{hopeful:12,.0f}")


def maze():
    """Optimistic, so that each method is sure to find the shortest way in the end."""
    problem, runs = ocdsl.load(PROBLEMS / "large_maze.oc", n=18 if SMALL else 60), 5
    print(f"Until the policy stays optimal; medians of {runs} runs.\n{'':22}{'steps':>12}{'backups':>14}")
    for method, steps, options in (
        ("q_learning", 4 * 10**6, {"alpha": 1}),
        ("dyna", 3 * 10**5, {"alpha": 1, "planning": 200}),
        ("prioritized_sweeping", 3 * 10**5, {"planning": 200}),
    ):
        options |= {"exploration": "optimistic", "runs": runs, "checkpoints": 10 if SMALL else 100, "seed": 1}
        found = problem.solve(method, steps=steps // (10 if SMALL else 1), **options).diagnostics
        curves = found["learning"]
        optimal = np.isclose(curves["objective"], found["optimum"], rtol=1e-6)
        lasting = np.logical_and.accumulate(optimal[:, ::-1], axis=1)[:, ::-1]
        steps, backups = (
            np.median(np.where(lasting, curves[name], np.inf).min(axis=1)) for name in ("steps", "backups")
        )
        print(f"{method:22}{steps:12,.0f}{backups:14,.0f}")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (speed, dyna, chain, maze)}
    for name in [word for word in sys.argv[1:] if word != "--small"] or parts:
        parts[name]()
        print()
