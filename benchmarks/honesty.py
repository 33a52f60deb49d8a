"""Whether the samplers' errors are honest, over 100 seeds: `python benchmarks/honesty.py`."""

import math
from pathlib import Path

import numpy as np

import ocdsl

PROBLEMS = Path(__file__).parent.parent / "problems"
CASES = [  # the file, its params, the method, and the exact objective and control
    ("double_slit", {}, "path_integral", 1.945394768, -4.123519563),
    ("delayed_choice", {"x0": 0.5, "T": 0.5}, "path_integral", 0.6954369319, 0.5231883119),
    ("log_state", {}, "path_integral", 1.41733537, 0.6301338005),
    ("risk_sensitive", {}, "path_integral", 0.6587914777, -4 / 7),
    ("rare_event", {"mu": 6}, "path_integral", math.erfc(6 / math.sqrt(2)) / 2, None),
    ("smoothing", {}, "smoother", 3.983110557, None),
]


def main():
    print("| Problem | Within 2 errors | Median error / true error | The same for the control |")
    print("|---|---|---|---|")
    for name, params, method, objective, control in CASES:
        problem = ocdsl.load(PROBLEMS / f"{name}.oc", **params)
        runs = [problem.solve(method, seed=seed) for seed in range(100)]
        count, ratio = _honesty([s.objective - objective for s in runs], [s.error for s in runs])
        of_control = ""
        if control:
            misses, errors = [s.control["u"] - control for s in runs], [s.control_error["u"] for s in runs]
            of_control = "{} and {:.1f}".format(*_honesty(misses, errors))
        print(f"| `{name}` | {count} | {ratio:.1f} | {of_control} |", flush=True)
    problem = ocdsl.load(PROBLEMS / "log_state.oc")
    for steps in (100, 1000, 10_000):
        error = problem.solve(seed=1, samples=20_000, steps=steps).control_error["u"]
        print(f"log_state, 20,000 paths of {steps} steps: control_error {error:.2g}")


def _honesty(misses, errors):
    return int((np.abs(misses) <= 2 * np.array(errors)).sum()), np.median(errors) / np.mean(
        np.square(misses)
    ) ** 0.5


if __name__ == "__main__":
    main()
