"""`riccati` beside python-control and SciPy, small and large: `python benchmarks/riccati.py`.

ocdsl is timed from a parsed problem with new params, and its time includes the check and the trajectory.
A peer is given the matrices, and computes only the gains. Each peer's settings are searched for the
quickest that is within 1e-7 of the objective. The last row times whole processes.
"""

import argparse
import functools
import subprocess
import sys
import time

import control
import numpy as np
from scipy.integrate import solve_ivp
from scipy.linalg import solve_continuous_are, solve_discrete_are

import ocdsl

END, ACCURACY = 10, 1e-7
TEXT = """
param n = 1, m = 1, A = zeros(n, n), B = zeros(n, m)
time t in {}
state x[n] = 1
control u[m]
{} = A @ x + B @ u
minimize {}(x @ x + u @ u)
"""
ENDLESS, STEPS = TEXT.format("[0, inf]", "x'", "integral"), TEXT.format("0..inf", "next(x)", "total")
FINITE = TEXT.format(f"[0, {END}]", "x'", "integral")
OUR_SCRIPT = f"import ocdsl; print(ocdsl.parse({ENDLESS!r}, A=[[1]], B=[[1]]).solve().objective)"
PEER_SCRIPTS = {
    "SciPy": "from scipy.linalg import solve_continuous_are as care; print(care(1, 1, 1, 1)[0, 0])",
    "python-control": "import control; print(control.lqr(1, 1, 1, 1)[1][0, 0])",
}


def random_system(n):
    rng = np.random.default_rng(n)
    return rng.normal(size=(n, n)) / n**0.5, rng.normal(size=(n, max(1, n // 4))) / n**0.5


def heat_equation(n):
    return n * (np.eye(n, k=1) + np.eye(n, k=-1) - 2 * np.eye(n)), n * np.eye(n, 1)


def algebraic_peers(a, b, discrete):
    data = a, b, np.eye(len(a)), np.eye(b.shape[1])
    solve, regulator = (solve_discrete_are, control.dlqr) if discrete else (solve_continuous_are, control.lqr)
    yield "python-control", lambda: regulator(*data)[1].sum()
    yield "SciPy", lambda: solve(*data).sum()
    yield "SciPy, unbalanced", lambda: solve(*data, balanced=False).sum()


def integrating_peers(a, b):
    n = len(a)

    def rate(_, flat):
        p = flat.reshape(n, n)
        drift, reach = p @ a, p @ b
        return (drift + drift.T - reach @ reach.T + np.eye(n)).ravel()

    def run(method, rtol):
        found = solve_ivp(rate, (0, END), np.zeros(n * n), method, rtol=rtol, atol=rtol, t_eval=[END])
        return found.y.sum()

    # The implicit methods need a Jacobian of n^4 entries.
    for method in ("RK45", "DOP853", *(("LSODA", "Radau") if n <= 20 else ())):
        for rtol in (1e-5, 1e-6, 1e-7, 1e-8, 1e-9):
            yield f"SciPy {method}, rtol {rtol:g}", functools.partial(run, method, rtol)


def timed(function, repeats):
    times = []
    while len(times) < repeats and sum(times) < 3:
        began = time.perf_counter()
        value = function()
        times.append(time.perf_counter() - began)
    return min(times), value


def report(name, ours, peers, repeats):
    seconds, objective = timed(ours, repeats)
    right = {}
    for label, peer in peers:
        if (family := label.split(", rtol")[0]) not in right:  # a tighter tolerance would only be slower
            took, value = timed(peer, repeats)
            if abs(value - objective) <= ACCURACY * abs(objective):
                right[family] = took, label
    took, label = min(right.values(), default=(np.nan, "none agrees"))
    print(f"{name:<34}{1e3 * seconds:>10.1f}{1e3 * took:>10.1f}{took / seconds:>8.2f}  {label}", flush=True)


def ours(text, a, b):
    params = {"n": len(a), "m": b.shape[1], "A": a, "B": b}
    problems = iter([ocdsl.parse(text, **params) for _ in range(ARGS.repeats)])
    return lambda: next(problems).solve("riccati").objective


def process(script):
    return lambda: float(subprocess.check_output([sys.executable, "-c", script]))


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--states", type=int, nargs="+", default=[2, 20, 200])
parser.add_argument("--repeats", type=int, default=5)
ARGS = parser.parse_args()

print(f"{'problem':<34}{'ocdsl ms':>10}{'peer ms':>10}{'ratio':>8}  best peer")
for states in ARGS.states:
    dense, stiff = random_system(states), heat_equation(states)
    for title, source, matrices, rivals in (
        ("no end", ENDLESS, dense, algebraic_peers(*dense, discrete=False)),
        ("no end, discrete", STEPS, dense, algebraic_peers(*dense, discrete=True)),
        ("finite", FINITE, dense, integrating_peers(*dense)),
        ("finite, stiff", FINITE, stiff, integrating_peers(*stiff)),
    ):
        report(f"{title}, {states} states", ours(source, *matrices), rivals, ARGS.repeats)
scripts = [(label, process(script)) for label, script in PEER_SCRIPTS.items()]
report("whole process, 1 state", process(OUR_SCRIPT), scripts, ARGS.repeats)
