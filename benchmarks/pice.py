"""`pice`: `python benchmarks/pice.py [table] [acrobot] [honesty]`, or all three.

The table is that of Thijssen and Kappen (2015), for `problems/log_state.oc` on 1,000 steps. The acrobot's
network is judged by an integrator of this file's own, with shorter steps than it learned on.
"""

import sys
import time
from pathlib import Path

import numpy as np

import ocdsl

PROBLEMS = Path(__file__).parents[1] / "problems"
# The options, and the published mean cost, variance of the weights and effective percentage.
TABLE = {
    "0": ({"basis": [1], "iterations": 0}, (7.526, 1.981, 34.3)),
    "constant": ({"basis": [1], "intervals": 1}, (5.139, 1.376, 42.08)),
    "affine": ({"basis": "[1, x]"}, (1.507, 0.143, 87.5)),
    "quadratic": ({"basis": "[1, x, x^2]"}, (1.461, 0.0506, 95.2)),
    "a(t) log x": ({"basis": "log(x)", "intervals": 250}, (1.422, 0.0085, 99.1)),
}


def table():
    problem, steps, count = ocdsl.load(PROBLEMS / "log_state.oc"), 1000, 50_000
    print("Var w and FES are medians over batches of 10,000 paths; pooled is Var w over them all.")
    print(f"{'controller':12}{'E S':>8}{'Var w':>9}{'FES %':>8}{'pooled':>9}   published")
    for name, (options, published) in TABLE.items():
        solution = problem.solve("pice", steps=steps, samples=10_000, guide=None, seed=1, **options)
        row(name, solution.policy, steps, count, published)
    row("optimal", lambda t, x: -10 * np.log(x) / (11 - 10 * t), steps, count, (1.420, 0.0071, 99.3))


@np.errstate(all="ignore")
def row(name, policy, steps, count, published):
    """Paths that run away have no weight, and are left out of the mean cost."""
    rng, dt, x, cost = np.random.default_rng(0), 1 / steps, np.full(count, 0.5), np.zeros(count)
    for step in range(steps):
        u, noise = policy(step * dt, x[:, None])[:, 0], rng.normal(0, dt**0.5, count)
        cost += u * (u * dt / 2 + noise)
        x += x * (dt / 2 + u * dt + noise)
    cost += 5 * np.log(x) ** 2
    kept = cost < 1000
    weights = np.where(kept, np.exp(-cost), 0)
    # The affine controller's weights have a heavy tail, so that one path can decide their variance.
    batches = weights.reshape(-1, 10_000)
    variance, pooled = (
        np.median(batches.var(axis=1) / batches.mean(axis=1) ** 2),
        np.var(weights / weights.mean()),
    )
    figures = f"{cost[kept].mean():8.3f}{variance:9.4f}{100 / (1 + variance):8.1f}{pooled:9.4f}"
    print(f"{name:12}{figures}   {published}")


def acrobot():
    problem = ocdsl.load(PROBLEMS / "acrobot.oc")
    for options in ({}, {"iterations": 500}):
        began = time.perf_counter()
        solution = problem.solve(seed=1, **options)
        seconds, figures = time.perf_counter() - began, solution.diagnostics
        heights = tip_heights(problem.params, solution.policy)
        print(
            f"acrobot, {figures['iterations']} iterations: {seconds:.0f} s with compiling and the estimate; "
            f"cost {figures['policy_cost']:.3f} against the optimum's {solution.objective:.3f}; "
            f"the tip stays above 2.9 for the last second in {(heights > 2.9).sum()} of {len(heights)} runs"
        )


def tip_heights(params, policy, runs=1000, steps=4000):
    """The least in the last second of each run."""
    m1, m2, l1, l2, c1, c2, i1, i2, g, nu, end = (params[n] for n in "m1 m2 l1 l2 c1 c2 I1 I2 g nu T".split())
    rng, dt, k, d22 = np.random.default_rng(0), end / steps, m2 * l1 * c2, m2 * c2**2 + i2
    x, least = np.tile([-np.pi / 2, 0, 0, 0], (runs, 1)), np.full(runs, np.inf)
    for step in range(steps):
        q1, q2, w1, w2 = x.T
        torque = policy(step * dt, x)[:, 0] + rng.normal(0, (nu / dt) ** 0.5, runs)
        d12, pull = d22 + k * np.cos(q2), m2 * c2 * g * np.cos(q1 + q2)
        d11 = m1 * c1**2 + m2 * l1**2 + i1 + d22 + 2 * k * np.cos(q2)
        f1 = k * np.sin(q2) * w2 * (w2 + 2 * w1) - (m1 * c1 + m2 * l1) * g * np.cos(q1) - pull
        f2 = torque - k * np.sin(q2) * w1**2 - pull
        a1, a2 = np.array([d22 * f1 - d12 * f2, d11 * f2 - d12 * f1]) / (d11 * d22 - d12**2)
        if step * dt >= end - 1:
            least = np.minimum(least, l1 * np.sin(q1) + l2 * np.sin(q1 + q2))
        x = x + dt * np.column_stack([w1, w2, a1, a2])
    return least


def honesty():
    for name, exact, options in (("log_state", 1.417335, {"guide": None}), ("qubit", -4.153224, {})):
        problem = ocdsl.load(PROBLEMS / f"{name}.oc")
        found = [problem.solve("pice", seed=seed, **options) for seed in range(100)]
        misses, errors = np.array([(s.objective - exact, s.error) for s in found]).T
        ratio = np.median(errors) / np.sqrt(np.mean(misses**2))
        within = (abs(misses) < 2 * errors).sum()
        print(f"{name}: within two errors {within} times in 100; median error over true error {ratio:.2f}")


if __name__ == "__main__":
    parts = {"table": table, "acrobot": acrobot, "honesty": honesty}
    for part in sys.argv[1:] or parts:
        parts[part]()
