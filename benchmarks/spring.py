"""`ocdsl solve problems/spring.oc` beside a rockit script for that problem, each as a whole process.

Run `python benchmarks/spring.py` on an idle machine, with the `bench` extra installed.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

SPRING = Path(__file__).parent.parent / "problems" / "spring.oc"

# As a user who knows the answer would write it: the least mesh that is right to 1e-6, with a point on the
# switch. It solves once, checks nothing and prints one number.
ROCKIT = """
import math
from rockit import MultipleShooting, Ocp

ocp = Ocp(T=2 * math.pi)
x, v, u = ocp.state(), ocp.state(), ocp.control()
ocp.set_der(x, v)
ocp.set_der(v, -x + u)
ocp.subject_to(-1 <= (u <= 1))
ocp.subject_to(ocp.at_t0(x) == 0)
ocp.subject_to(ocp.at_t0(v) == 0)
ocp.add_objective(-ocp.at_tf(x))
ocp.method(MultipleShooting(N=56, intg="rk"))
ocp.solver("ipopt", {"print_time": False, "ipopt": {"print_level": 0, "sb": "yes"}})
print(ocp.solve().sample(x, grid="control")[1][-1])
"""


def run(command):
    """The seconds that it took, and what it printed."""
    start = time.perf_counter()
    output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return time.perf_counter() - start, output


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=15)
    runs = parser.parse_args().runs
    ocdsl = shutil.which("ocdsl", path=Path(sys.executable).parent) or "ocdsl"
    commands = {"ocdsl": [ocdsl, "solve", str(SPRING)], "rockit": [sys.executable, "-c", ROCKIT]}

    # These runs also warm the file caches.
    answers = {
        "ocdsl": json.loads(run([*commands["ocdsl"], "--json"])[1])["objective"],
        "rockit": float(run(commands["rockit"])[1]),
    }
    seconds = {name: [] for name in commands}
    for _ in range(runs):  # in turns, so that both meet the same noise
        for name, command in commands.items():
            seconds[name].append(run(command)[0])

    print(f"{'':8}{'median s':>10}{'least s':>10}{'relative error':>16}")
    for name, times in seconds.items():
        print(f"{name:8}{statistics.median(times):10.3f}{min(times):10.3f}{abs(answers[name] / 4 - 1):16.1e}")
    ratio = statistics.median(seconds["ocdsl"]) / statistics.median(seconds["rockit"])
    print(f"ocdsl takes {ratio:.2f} times as long as rockit")


if __name__ == "__main__":
    main()
