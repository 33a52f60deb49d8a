"""Large discounted problems beside QuantEcon and mdpsolver: `python benchmarks/mdp.py [STATES ...]`.

ocdsl goes from the text to a solution with its tables and path. The peers get ready-made arrays, and each is
timed at its best method. All are asked for values within 1e-6 of the largest, and are checked for it.
"""

import math
import sys
import time
from functools import partial
from itertools import pairwise

import mdpsolver
import numpy as np
import quantecon
from scipy.sparse import csr_matrix

import ocdsl
from ocdsl.methods.discrete.stage import steady
from ocdsl.methods.discrete.tabulation import Tabulator

GAMMA, TOL = 0.99, 1e-6
MAZE = """
param n = 2, wall = [[0]], gamma = 0, drow = [-1, 0, 1, 0], dcol = [0, 1, 0, -1]
time t in 0..inf
state row in 1..n = 1, col in 1..n = 1
control move in 1..4
noise slip ~ choice([-1, 0, 1], [0.1, 0.8, 0.1])
let way = mod(move + slip - 1, 4) + 1, r = clip(row + drow[way], 1, n), c = clip(col + dcol[way], 1, n)
next(row) = row if wall[r, c] == 1 else r
next(col) = col if wall[r, c] == 1 else c
stop when row == n/2 and col == n/2
minimize total(gamma^t)
"""
INVENTORY = """
param n = 2, gamma = 0
time t in 0..inf
state stock[2] in 0..n - 1 = 0
control pallets[2] in 0..2
noise demand[2] ~ binomial(4, [0.5, 0.7])
require stock + 4*pallets <= n - 1
next(stock) = max(stock + 4*pallets - demand, 0)
let short = max(demand - stock - 4*pallets, 0)
minimize total(gamma^t*(6*(sum(pallets) > 0) + 2*sum(pallets) + 0.05*sum(next(stock)) + 9*sum(short)))
"""
QUEUE = """
param n = 2, gamma = 0, speed = [0.1, 0.25, 0.35]
time t in 0..inf
state front in 0..n - 1 = 0, back in 0..n - 1 = 0
control effort[2] in 1..3
let first = speed[effort[1]], second = speed[effort[2]]
noise event ~ choice([1, 2, 3, 4], [0.25, first, second, 0.75 - first - second])
let passed = event == 2 and front > 0 and back < n - 1
next(front) = min(front + (event == 1), n - 1) - passed
next(back) = max(back - (event == 3), 0) + passed
minimize total(gamma^t*(sqrt(front) + 2*sqrt(back) + effort @ effort/2))
"""


def models(states):
    n = 2 * round(math.sqrt(states) / 2)
    wall = np.random.default_rng(0).random((n, n)) < 0.2
    wall[n // 2 - 2 : n // 2 + 1, n // 2 - 2 : n // 2 + 1] = False
    yield "slippery maze", MAZE, {"n": n, "wall": wall * 1.0, "gamma": GAMMA}
    yield "two-product inventory", INVENTORY, {"n": n, "gamma": GAMMA}
    yield "tandem queue", QUEUE, {"n": n, "gamma": GAMMA}


def timed(work, turns=1):
    best = math.inf
    for _ in range(turns):
        start = time.perf_counter()
        result = work()
        best = min(best, time.perf_counter() - start)
    return best, result


def arrays(problem):
    """Rewards, transitions, and each pair's state and action. A stop stays where it is."""
    mdp = Tabulator(steady(problem.model)).mdp(0)
    shape, ends = (len(mdp.cost), mdp.size), np.flatnonzero(mdp.stops)
    moves = csr_matrix((mdp.chance, mdp.next, mdp.begin), shape, copy=True)
    moves = moves + csr_matrix((np.ones(len(ends)), (ends, mdp.state[ends])), shape)
    moves.sum_duplicates()
    return -mdp.cost, moves, mdp.state, np.arange(len(mdp.cost)) - mdp.first[mdp.state]


def by_quantecon(rewards, moves, states, actions, exact):
    """Modified policy iteration, at two depths. Values are within epsilon/2."""
    program, room = quantecon.markov.DiscreteDP(rewards, moves, GAMMA, states, actions), TOL * exact.max()
    program.solve("mpi", max_iter=1)
    runs, most = [], 10**5
    for k in (20, 100):
        seconds, found = timed(partial(program.solve, "mpi", k=k, epsilon=2 * room, max_iter=most))
        runs += [(seconds, f"k = {k}")] * bool(abs(found.v + exact).max() <= 1.01 * room)
        most = found.num_iter // 3  # with more iterations than this, the longer ones cannot win
    return min(runs)


def by_mdpsolver(rewards, moves, states, actions, exact):
    def nested(rows):
        return [rows[a:b] for a, b in pairwise(edges)]

    edges, runs = np.searchsorted(states, np.arange(len(exact) + 1)).tolist(), []
    chances, columns = (
        [r.tolist() for r in np.split(a, moves.indptr[1:-1])] for a in (moves.data, moves.indices)
    )
    given = {
        "rewards": nested(rewards.tolist()),
        "tranMatProbs": nested(chances),
        "tranMatColumns": nested(columns),
    }
    for update in ("standard", "gs"):
        program = mdpsolver.model()
        program.mdp(discount=GAMMA, **given)
        seconds, _ = timed(partial(program.solve, "mpi", TOL * exact.max(), update))
        if abs(program.getValueVector() + exact).max() <= 2 * TOL * exact.max():
            runs.append((seconds, f"mpi {update}"))
    return min(runs, default=(math.nan, "not within the error"))


def main(sizes):
    print("| Model | States | ocdsl, s | QuantEcon | mdpsolver |\n|---|---|---|---|---|")
    for size in sizes:
        for name, text, params in models(size):
            ours, solution = timed(lambda: ocdsl.parse(text, **params).solve(), 2)  # noqa: B023
            problem = ocdsl.parse(text, **params)
            points = steady(problem.model).states.values(np.arange(solution.diagnostics["states"]))
            exact = problem.solve(tol=1e-8).value(0, points)
            assert abs(solution.value(0, points) - exact).max() <= TOL * exact.max()
            given = arrays(problem)
            peers = [by_quantecon(*given, exact)] + ([by_mdpsolver(*given, exact)] if size < 5e5 else [])
            cells = " | ".join(f"{t:.2f} ({how}) = **{t / ours:.1f}×**" for t, how in peers)
            print(f"| {name} | {len(exact):,} | {ours:.2f} | {cells} |", flush=True)


if __name__ == "__main__":
    main([float(size) for size in sys.argv[1:]] or [1e5, 1e6])
