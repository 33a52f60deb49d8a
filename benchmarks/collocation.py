"""`direct` beside yapss on yapss's own examples: `python benchmarks/collocation.py`.

ocdsl goes from the problem's text to a checked answer at 1e-6, with default options. yapss sets up and solves
once, on the mesh and with the scales and derivatives of its example. Both start from the same guess. rockit
gets the coarsest mesh that is right to 1e-6, or else 40 intervals.
"""

import contextlib
import functools
import importlib
import io
import math
import statistics
import time
from pathlib import Path

import numpy as np

import ocdsl

EXAMPLES = sorted((Path(__file__).parent / "yapss_examples").glob("*.oc"))


def best_time(solve, runs=5):
    times = []
    for _ in range(runs):
        start = time.perf_counter()
        objective = solve()
        times.append(time.perf_counter() - start)
    return min(times), objective


def by_ocdsl(text, params, **options):
    return ocdsl.parse(text, **params).solve("direct", **options).objective


def by_yapss(example):
    problem = getattr(example, "setup2", example.setup)()  # Newton's first form has no optimum
    problem.ipopt_options.print_level, problem.ipopt_options.sb = 0, "yes"
    return problem.solve().objective


def climb_tables(example):
    """yapss joins these by splines and ocdsl by monotone cubics, so the two optima differ a little."""
    machs, heights = 1.8 * example.mach_data, 70000 * example.h_data
    thrusts = example.thrust_function(*np.meshgrid(machs, heights, indexing="ij"))
    return {"air": example.atmosphere_data, "machs": machs, "heights": heights, "thrusts": thrusts}


def rockit_brachistochrone(rockit, ca):
    ocp = rockit.Ocp(T=rockit.FreeTime(1))
    x, y, v, angle = ocp.state(), ocp.state(), ocp.state(), ocp.control(order=1)
    for state, rate, slope in (
        (x, v * ca.cos(angle), 1),
        (y, v * ca.sin(angle), 1),
        (v, 32.174 * ca.sin(angle), 5),
    ):
        ocp.set_der(state, rate)
        ocp.subject_to(ocp.at_t0(state) == 0)
        ocp.set_initial(state, slope * ocp.t)
    ocp.subject_to(-math.pi / 2 <= (angle <= math.pi / 2))
    ocp.subject_to(ocp.at_tf(x) == 1)
    ocp.subject_to(ocp.T >= 0)
    ocp.add_objective(ocp.T)
    return ocp


def rockit_orbit_raising(rockit, ca):
    ocp = rockit.Ocp(T=3.32)
    r, out, along, u = ocp.state(), ocp.state(), ocp.state(), ocp.control(2)
    push, s = 0.1405 * u / (1 - 0.0749 * ocp.t), ocp.t / 3.32
    rates = out, along**2 / r - 1 / r**2 + push[0], -out * along / r + push[1]
    for state, rate, start, change in zip((r, out, along), rates, (1, 0, 1), (0.5, 0, -0.5), strict=True):
        ocp.set_der(state, rate)
        ocp.subject_to(ocp.at_t0(state) == start)
        ocp.set_initial(state, start + change * s)
    ocp.set_initial(u, ca.vertcat(s, 1 - s))
    ocp.subject_to(ca.sumsqr(u) <= 1)
    ocp.subject_to(ocp.at_tf(ca.vertcat(out, along - ca.sqrt(1 / r))) == 0)
    ocp.add_objective(-ocp.at_tf(r))
    return ocp


def by_rockit(build, intervals):
    import casadi
    import rockit

    ocp = build(rockit, casadi)
    ocp.method(rockit.MultipleShooting(N=intervals, intg="rk"))
    ocp.solver("ipopt", {"print_time": False, "expand": True, "ipopt": {"print_level": 0, "sb": "yes"}})
    return abs(ocp.solve().value(ocp.objective))


def rockit_cell(name, exact):
    if (build := globals().get(f"rockit_{name}")) is None:
        return ""
    for intervals in (5, 10, 20, 40):
        seconds, objective = best_time(functools.partial(by_rockit, build, intervals), 2)
        if abs(objective / exact - 1) < 1e-6:
            break
    return f"{1e3 * seconds:.0f} ({abs(objective / exact - 1):.0e})"


def compare():
    print("Milliseconds, and in brackets the relative distance from ocdsl's answer at tol = 1e-8.\n")
    print("| Problem | ocdsl | yapss | Ratio | rockit |\n|---|---|---|---|---|")
    ratios = []
    for path in EXAMPLES:
        example, text = importlib.import_module(f"yapss.examples.{path.stem}"), path.read_text("utf-8")
        params = climb_tables(example) if "climb" in path.stem else {}
        exact = by_ocdsl(text, params, tol=1e-8)
        with contextlib.redirect_stdout(io.StringIO()):
            sides = [best_time(lambda: by_ocdsl(text, params)), best_time(lambda: by_yapss(example))]  # noqa: B023
        ratios.append(sides[1][0] / sides[0][0])
        cells = [f"{1e3 * seconds:.0f} ({abs(objective / exact - 1):.0e})" for seconds, objective in sides]
        print(
            f"| {path.stem} | {' | '.join(cells)} | {ratios[-1]:.1f} | {rockit_cell(path.stem, exact)} |",
            flush=True,
        )
    print(f"\nGeometric mean of the ratios: {statistics.geometric_mean(ratios):.2f}\n")


if __name__ == "__main__":
    compare()
