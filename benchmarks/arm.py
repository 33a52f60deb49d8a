"""`variational` on problems/arm.oc: from text to the first control, and then a step of the closed loop.

Run `python benchmarks/arm.py` on an idle machine. The first size pays for the imports.
"""

import argparse
import time
from pathlib import Path

import numpy as np

ARM = Path(__file__).parent.parent / "problems" / "arm.oc"
STEPS, DURATION, NU = 100, 2.0, 0.1


def run(joints, target):
    began = time.perf_counter()
    import ocdsl

    controller = ocdsl.load(ARM).with_params(n=joints, target=target).controller(horizon="shrinking")
    theta, rng, dt = np.zeros(joints), np.random.default_rng(0), DURATION / STEPS
    seconds, iterations = [], []
    for step in range(STEPS):
        u = controller(theta, step * dt)
        seconds.append(time.perf_counter() - began)
        iterations.append(controller.diagnostics["iterations"])
        theta += u * dt + np.sqrt(NU * dt) * rng.standard_normal(joints)
        began = time.perf_counter()
    miss = np.hypot(np.cos(theta).sum() - target[0], np.sin(theta).sum() - target[1])
    times = f"{seconds[0]:>9.2f}{1e3 * np.median(seconds[1:]):>11.2f}{1e3 * np.mean(seconds[1:]):>9.2f}"
    print(f"{joints:>7}{target!s:>16}{times}{np.mean(iterations[1:]):>12.1f}{miss:>7.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", type=int, default=[500, 10, 100, 2000])
    print(" joints          target first, s median, ms mean, ms  iterations   miss")
    for joints in parser.parse_args().sizes:
        run(joints, [3, 4])
        run(joints, [joints // 4, joints // 2])


if __name__ == "__main__":
    main()
