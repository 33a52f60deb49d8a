"""How `direct` grows with the mesh and with the number of states: `python benchmarks/growth.py`."""

import resource
import subprocess
import sys
import time

import ocdsl

HEAT = """
param n = 100
time t in [0, 1]
state y[n] = [sin(pi*i/(n + 1)) for i in 1..n]
control u in [-1, 1]
let left[i] = u if i == 1 else y[i - 1] for i in 1..n
let right[i] = 0 if i == n else y[i + 1] for i in 1..n
y' = (n + 1)^2*(left - 2*y + right)/10 - y^3
minimize integral(y @ y/n + u^2/100)
"""


def one_size(name, steps):
    """In a process of its own, for its peak memory."""
    problem = ocdsl.parse(HEAT) if name == "heat" else ocdsl.load(ocdsl.examples()[name])
    ocdsl.load(ocdsl.examples()["spring"]).solve()
    start = time.perf_counter()
    nodes = problem.solve("direct", steps=steps).diagnostics["nodes"]
    seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(f"| {name} | {nodes:,} | {seconds:.2f} | {peak / 1000:.0f} |")


def growth():
    print("| Problem | Nodes | Seconds | Peak MB |\n|---|---|---|---|", flush=True)
    sizes = [(name, steps) for name in ("cart_pole", "shuttle_reentry") for steps in (50, 500)]
    for name, steps in [*sizes, ("heat", 10)]:
        subprocess.run([sys.executable, __file__, name, str(steps)], check=True)


if __name__ == "__main__":
    if len(sys.argv) == 3:
        one_size(sys.argv[1], int(sys.argv[2]))
    else:
        growth()
