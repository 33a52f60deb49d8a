"""Every entry point on a small problem and on one ten times as large, to find what grows faster than its job.

`python benchmarks/wide.py [FAMILY ...]` prints seconds: the first call in a process, and a second one. With
`--count` it prints thousands of Python calls instead, which do not depend on the machine.
"""

import argparse
import contextlib
import cProfile
import pstats
import tempfile
import time

import numpy as np

import ocdsl

CHAIN = """
time t in [0, 2]
state x[{n}] = 0.5
control u[{n}]
let pull[i] = x[max(i - 1, 1)] + x[min(i + 1, {n})] - 2*x[i] for i in 1..{n}
"""


def terms(n):
    bumps = " + ".join(f"{1 / n}*exp(-(x - {k / n})^2)" for k in range(n))
    return f"time t in [0, 1]\nstate x = 0\ncontrol u\nx' = u\nminimize integral(u^2 + {bumps})"


def data(n):
    t = np.linspace(0, 1, n)
    np.savetxt("wind.csv", np.column_stack([t, np.sin(7 * t)]), delimiter=",", header="t,w", comments="")
    return """
        time t in [0, 1]
        state x = 0
        control u
        x' = u + interp(t, load("wind.csv", "t"), load("wind.csv", "w")) - x^3
        minimize integral(u^2 + x^2)
    """


# Each is a small size, and the text for a size.
FAMILIES = {
    "regulator states": (5, lambda n: CHAIN.format(n=n) + "x' = pull + u\nminimize integral(x@x + u@u)"),
    "nonlinear states": (
        3,
        lambda n: CHAIN.format(n=n) + "x' = pull - x^3 + u\nminimize integral(x@x + u@u)",
    ),
    "noisy states": (
        5,
        lambda n: (
            CHAIN.format(n=n)
            + f"noise W[{n}] ~ wiener(0.1)\ndx = (sin(pull) + u)*dt + dW\nminimize integral(x@x + u@u)"
        ),
    ),
    "terms": (20, terms),
    "data rows": (1000, data),
    "discrete horizon": (
        50,
        lambda n: (
            f"time t in 0..{n}\nstate x = 1\ncontrol u in [-1, 1]\nnext(x) = x + (sin(x) + u)/10\n"
            "minimize total(x^2 + u^2)"
        ),
    ),
    "finite horizon": (
        50,
        lambda n: (
            f"time t in 0..{n}\nstate s in 0..30 = 0\ncontrol a in 0..9\nnoise d ~ poisson(4 + sin(t))\n"
            "next(s) = clip(s + a - d, 0, 30)\nminimize total(a + s/5) + total(6*max(d - s - a, 0))"
        ),
    ),
    "finite states": (
        1000,
        lambda n: (
            f"time t in 0..inf\nstate s in 0..{n} = 0\ncontrol a in 0..2\nnoise w ~ bernoulli(0.3 + a/5)\n"
            f"next(s) = clip(s + 1 - 2*w, 0, {n})\nminimize average(s/10 + a^2)"
        ),
    ),
    "grid horizon": (
        5,
        lambda n: (
            f"time t in 0..{n}\nstate x = 1\ncontrol u in [-1, 1]\nnoise w ~ normal(0, 0.2)\n"
            "next(x) = sin(x) + u + w\nminimize total(x^2 + u^2)"
        ),
    ),
    "diffusion horizon": (
        1,
        lambda n: (
            f"time t in [0, {n}]\nstate x = 1\ncontrol u in [-1, 1]\nnoise W\ndx = (u - x^3)*dt + dW\n"
            "minimize integral(x^2 + u^2)"
        ),
    ),
    "observations": (
        20,
        lambda n: (
            f"time t in [0, {n}]\nstate x = 0\nnoise W\ndx = -x*dt + dW\n"
            f"observe sin(linspace(1, {n}, {n})) ~ normal(x, 0.5) at linspace(1, {n}, {n})"
        ),
    ),
    "joints": (
        6,
        lambda n: (
            f"time t in [0, 1]\nstate a[{n}] = 0.1, b[{n}] = 0.1\ncontrol u[{n}], v[{n}]\n"
            f"noise W[{n}], V[{n}]\nda = u*dt + dW\ndb = v*dt + dV\nsolve with variational\n"
            f"let miss = sum([cos(a[i])*cos(b[i]), sin(a[i])*cos(b[i]), sin(b[i])] for i in 1..{n}) - 2\n"
            "minimize integral(u@u + v@v) + final(miss@miss)"
        ),
    ),
}


def steps(text):
    """Each is a name and a call. Those after `solve` use its answer."""
    yield "parse", lambda: ocdsl.parse(text)
    problem = ocdsl.parse(text)
    yield "check", problem.check
    yield "derive", lambda: str(problem.derive())
    found = []
    yield "solve", lambda: found.append(problem.solve(seed=1))
    for solution in found[:1]:
        start = np.concatenate([np.ravel(solution[name][0]) for name in problem.states])
        yield "policy", lambda: solution.policy(solution.t[0], np.tile(start, (1000, 1)))  # noqa: B023
        yield "save", lambda: (solution.save("run.npz"), ocdsl.load_solution("run.npz"))  # noqa: B023
        yield "plot", lambda: solution.plot("run.png")  # noqa: B023
        yield "simulate", lambda: problem.simulate(start=solution, runs=100, seed=1)  # noqa: B023
    yield "generate", lambda: problem.generate("c", "model.c")


def measured(call, counting):
    profile, began = cProfile.Profile(), time.perf_counter()
    try:
        profile.runcall(call) if counting else call()
    except (ocdsl.ProblemError, ocdsl.SolveError):
        return "-"
    return (
        f"{pstats.Stats(profile).total_calls / 1000:.0f}"
        if counting
        else f"{time.perf_counter() - began:.2f}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=list(FAMILIES))
    parser.add_argument("--count", action="store_true")
    parser.add_argument("--once", action="store_true", help="leave the second call out")
    given = parser.parse_args()
    for name in given.families:
        small, text = FAMILIES[name]
        for size in (small, 10 * small):
            print(f"{name}, {size}:", end="")
            for step, call in steps(text(size)):
                turns = [measured(call, given.count) for _ in range(1 if given.once or given.count else 2)]
                print(f"  {step} {'/'.join(turns)}", end="", flush=True)
            print()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        main()
