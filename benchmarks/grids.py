"""`hjb` beside hj_reachability in time to one error, and its order: `python benchmarks/grids.py`.

The problem is a pendulum followed by integrators, with a bounded push and a final cost. Both sides solve on
one grid, compiled, in float64. The error is the mean over twelve states, against `direct`. hj_reachability
gets the best of its four schemes.
"""

import time

import hj_reachability as hj
import jax
import jax.numpy as jnp
import numpy as np

import ocdsl
from ocdsl.methods.grid.hjb.solve import Solver
from ocdsl.methods.grid.lattice import Lattice
from ocdsl.results.tables import GridValue

jax.config.update("jax_enable_x64", True)
EDGE, PATIENCE = 2.0, 1.0  # the grid's half width; the seconds after which no finer grid is tried
SIZES = {2: (21, 31, 47, 71, 107, 161, 241, 361), 3: (11, 15, 21, 29, 41, 57), 4: (9, 11, 14, 18, 23)}
CHAIN = """
param n = 2, first = zeros(n)
time t in [0, 0.6]
state x[n] = first
control u in [-1, 1]
x[i]' = x[i + 1] for i in 1..n-1
x[n]' = u - sin(x[1])
minimize final(sqrt(1 + (x - 0.3) @ (x - 0.3)))
"""
NOISY = """
time t in [0, 2]
state angle in [-pi, pi] periodic = 0, speed = 0
control u in [-2, 2]
noise W ~ wiener(0.3)
angle' = speed
dspeed = (u - sin(angle))*dt + dW
minimize integral(1 + cos(angle) + speed^2/10 + u^2/2)
"""


class Chain(hj.ControlAndDisturbanceAffineDynamics):
    def __init__(self):
        push, nothing = hj.sets.Box(-jnp.ones(1), jnp.ones(1)), hj.sets.Box(jnp.zeros(1), jnp.zeros(1))
        super().__init__("min", "max", push, nothing)

    def open_loop_dynamics(self, state, time):
        return jnp.append(state[1:], -jnp.sin(state[0]))

    def control_jacobian(self, state, time):
        return jnp.eye(len(state))[:, -1:]

    def disturbance_jacobian(self, state, time):
        return jnp.zeros((len(state), 1))


def ours(model, lattice):
    solver, times = Solver(model, None, lambda *progress: None), np.array([0, model.value(model.time.end)])
    return lambda: solver(lattice, times).values[0]


def theirs(lattice, accuracy):
    box = hj.sets.Box(jnp.array(lattice.lower), jnp.array(lattice.upper))
    grid = hj.Grid.from_lattice_parameters_and_boundary_conditions(box, lattice.counts)
    final = jnp.sqrt(1 + ((grid.states - 0.3) ** 2).sum(axis=-1))
    settings, dynamics = hj.SolverSettings.with_accuracy(accuracy), Chain()
    return lambda: np.asarray(hj.step(settings, dynamics, grid, 0.0, final, -0.6, progress_bar=False))


def timed(solve):
    solve()
    start = time.perf_counter()
    values = solve()
    return time.perf_counter() - start, values


def curve(n, make, points, exact):
    """The error and the seconds on ever finer grids."""
    rows = []
    for count in SIZES[n]:
        lattice = Lattice(np.full(n, -EDGE), np.full(n, EDGE), (count,) * n, (("open", "open"),) * n)
        seconds, values = timed(make(lattice))
        table = GridValue(np.zeros(1), lattice.lower, lattice.upper, np.zeros(n), values[None])
        rows.append((abs(table(np.zeros(len(points)), points) - exact).mean(), seconds))
        if seconds > PATIENCE / 3:
            break
    return np.array(rows)


def seconds_to(error, rows):
    errors = np.minimum.accumulate(rows[:, 0])[::-1]
    return np.exp(np.interp(np.log(error), np.log(errors), np.log(rows[::-1, 1]), left=np.inf))


def compare(n):
    problem, points = ocdsl.parse(CHAIN, n=n), np.random.default_rng(n).uniform(-0.7, 0.7, (12, n))
    exact = [problem.with_params(first=point).solve("direct").objective for point in points]
    own = curve(n, lambda lattice: ours(problem.model, lattice), points, exact)
    schemes = ("low", "medium", "high", "very_high")
    peers = {s: curve(n, lambda lattice, s=s: theirs(lattice, s), points, exact) for s in schemes}
    error = max(
        own[:, 0].min(), min(rows[:, 0].min() for rows in peers.values())
    )  # the least that both reach
    best = min(peers, key=lambda scheme: seconds_to(error, peers[scheme]))
    mine, peer = seconds_to(error, own), seconds_to(error, peers[best])
    order = -np.polyfit(np.log(np.array(SIZES[n][: len(own)]) - 1), np.log(own[:, 0]), 1)[0]
    times = f"{1e3 * mine:.0f} | {1e3 * peer:.0f} ({best})"
    print(f"| {n} | {error:.0e} | {times} | {peer / mine:.1f} | {order:.1f} |", flush=True)


print("| States | Error | ocdsl, ms | hj_reachability, ms | Ratio | ocdsl's order |\n" + "|---" * 6 + "|")
for states in SIZES:
    compare(states)
square = Lattice(np.array([-np.pi, -4]), np.array([np.pi, 4]), (201, 201), (("periodic",) * 2, ("open",) * 2))
print(f"\nA noisy pendulum on 201 × 201 points: {timed(ours(ocdsl.parse(NOISY).model, square))[0]:.2f} s")
