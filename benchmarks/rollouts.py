"""Rollouts in ocdsl beside jitted JAX, and what compiling costs: `python benchmarks/rollouts.py`.

Both sides do the same work: they draw the noise, take 100 Euler steps, add up each path's cost and return
-λ log E exp(-cost/λ). JAX gets the fastest of its unrolls, generators and places to draw the noise.
"""

import argparse
import itertools
import os
import subprocess
import sys
import tempfile
import time

import numpy as np

import ocdsl
from ocdsl.methods.sampling.diffusion import diffusion
from ocdsl.methods.sampling.grid import finite_grid
from ocdsl.methods.sampling.launches import Rollouts
from ocdsl.model.flat import flatten

STEPS, HORIZON = 100, 1.0

PENDULUM = """
param weight = 2
time t in [0, 1]
state angle = 4.7, speed = 0
control u
noise W
angle' = speed
dspeed = (u - cos(angle))*dt + dW
minimize integral(u^2/2 + weight*(sin(angle) - 1)^2/2 + speed^2/10)
"""


def pendulum(jnp, x, push):
    angle, speed = x
    return (speed, push[0] - jnp.cos(angle)), (jnp.sin(angle) - 1) ** 2 + speed**2 / 10


CART_POLE = """
param weight = 2, cart = 1, pole = 0.1, length = 0.5, g = 9.81
time t in [0, 1]
state x = 0, v = 0, angle = 0.5, speed = 0
control u
noise W
let mass = cart + pole*sin(angle)^2
let coasting = pole*sin(angle)*(length*speed^2 + g*cos(angle))/mass
x' = v
dv = coasting*dt + (u*dt + dW)/mass
angle' = speed
dspeed = -(coasting*cos(angle) + g*sin(angle))/length*dt - cos(angle)/(length*mass)*(u*dt + dW)
minimize integral(u^2/2 + x^2 + weight*(1 + cos(angle)) + (v^2 + speed^2)/10)
"""


def cart_pole(jnp, state, push):
    x, v, angle, speed = state
    sine, cosine = jnp.sin(angle), jnp.cos(angle)
    pull = (0.1 * sine * (0.5 * speed**2 + 9.81 * cosine) + push[0]) / (1 + 0.1 * sine**2)
    rates = (v, pull, speed, -(pull * cosine + 9.81 * sine) / 0.5)
    return rates, x**2 + 2 * (1 + cosine) + (v**2 + speed**2) / 10


CHAIN = """
param weight = 2, n = 10, spring = 3
time t in [0, 1]
state angle[n] = linspace(0, 1, n), speed[n] = 0
control u[n]
noise W[n]
angle' = speed
let pull[i] = spring*(angle[max(i - 1, 1)] - 2*angle[i] + angle[min(i + 1, n)]) for i in 1..n
dspeed = (pull - sin(angle) + u)*dt + dW
minimize integral(u @ u/2 + weight*sum(1 - cos(angle))/n + speed @ speed/100)
"""


def chain(jnp, state, push):
    angle, speed = state
    padded = jnp.concatenate([angle[:1], angle, angle[-1:]])
    pull = 3 * (padded[:-2] - 2 * angle + padded[2:])
    cost = (1 - jnp.cos(angle)).sum(axis=0) / 5 + (speed**2).sum(axis=0) / 100
    return (speed, pull - jnp.sin(angle) + push), cost


MODELS = {
    "pendulum": (PENDULUM, pendulum),
    "cart-pole": (CART_POLE, cart_pole),
    "chain": (CHAIN, chain),
}


def ours(model, paths, precision):
    built, grid = diffusion(model), finite_grid(0, HORIZON, np.empty(0), STEPS)
    rollouts = Rollouts(built.process, built.params, grid, np.dtype(precision), tracks=1, records=0)
    launch = rollouts.prepare(flatten(model.value, [state.start for state in model.states])[None], 0, paths)
    return lambda seed: launch(seed, None).action("own")[0]


def theirs(model, dynamics, paths, precision, unroll, generator, noise_first):
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_enable_x64", precision == "float64")
    dt, shape = HORIZON / STEPS, (sum(u.size for u in model.u), paths)
    starts = [np.array(model.value(state.start), precision) for state in model.states]

    def step(carried, drawn):
        state, cost = carried
        normals = drawn if noise_first else jax.random.normal(drawn, shape, precision)
        rates, running = dynamics(jnp, state, normals / dt**0.5)
        return ([x + rate * dt for x, rate in zip(state, rates, strict=True)], cost + running * dt), None

    @jax.jit
    def estimate(seed):
        key = jax.random.key(seed, impl=generator)
        drawn = (
            jax.random.normal(key, (STEPS, *shape), precision)
            if noise_first
            else jax.random.split(key, STEPS)
        )
        state = [jnp.broadcast_to(start[..., None], (*start.shape, paths)) for start in starts]
        (_, cost), _ = jax.lax.scan(step, (state, jnp.zeros(paths, precision)), drawn, unroll=unroll)
        return jnp.log(paths) - jax.nn.logsumexp(-cost)

    compiled = estimate.lower(0).compile()
    return lambda seed: float(compiled(seed))


def best_time(estimate, seconds):
    """The least time of a call, and an answer."""
    times = []
    while sum(times) < seconds:
        start = time.perf_counter()
        value = estimate(len(times))
        times.append(time.perf_counter() - start)
    return min(times), value


def compare(name, precision, sizes, settings, seconds):
    text, dynamics = MODELS[name]
    model = ocdsl.parse(text).model
    for paths in sizes:
        # Drawing all the noise first is left out where that would take over a gigabyte.
        fitting = [s for s in settings if not s[2] or 8 * STEPS * paths * model.u[0].size < 1e9]
        timed = {s: best_time(theirs(model, dynamics, paths, precision, *s), seconds) for s in fitting}
        ranked = sorted(timed, key=timed.get)
        # Trying every setting at the largest sizes takes an hour, so the best few go on.
        streaming = [s for s in ranked if not s[2]]
        settings = {10**4: ranked[:3] + streaming[:3], 10**5: ranked[:1] + streaming[:1]}.get(paths, settings)
        settings = list(dict.fromkeys(settings))
        (peer, peer_value), (own, value) = timed[ranked[0]], best_time(ours(model, paths, precision), seconds)
        unroll, generator, noise_first = ranked[0]
        rates = [paths * STEPS / 1e6 / taken for taken in (own, peer)]
        print(
            f"| {name} | {precision} | {paths:,} | {rates[0]:,.0f} | {rates[1]:,.1f} | {peer / own:.1f} "
            f"| {value:.3f} | {peer_value:.3f} | unroll {unroll}, {generator}, "
            f"noise {'first' if noise_first else 'in the loop'} |",
            flush=True,
        )


def first_call(name, weight):
    """In a process of its own: the time to get a kernel, imports included, and how many were compiled."""
    from ocdsl_codegen.compiler import compilations

    model, start = ocdsl.parse(MODELS[name][0], weight=weight).model, time.perf_counter()
    ours(model, 1000, "float64")(0)
    print(f"{time.perf_counter() - start:.2f} s, {len(compilations)} compiled")


def compiling(name):
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"OCDSL_CACHE_DIR": cache}
        commands = [[sys.executable, __file__, "--models", name, "--first-call", weight] for weight in "223"]
        runs = [subprocess.check_output(command, env=environment, text=True).strip() for command in commands]
    print(f"| {name} | {' | '.join(runs)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=list(MODELS), choices=list(MODELS))
    parser.add_argument("--paths", nargs="+", type=int, default=[10**3, 10**4, 10**5, 10**6])
    parser.add_argument("--quick", action="store_true", help="give JAX one setting, to see that this runs")
    parser.add_argument("--first-call", type=float, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.first_call is not None:
        first_call(options.models[0], options.first_call)
        return
    settings = list(itertools.product((1, 2, 4, 10), ("threefry2x32", "rbg"), (False, True)))
    print("| Model | New model | Second run | New param value |\n|---|---|---|---|")
    for name in options.models:
        compiling(name)
    print("\nMillion steps a second.\n")
    print("| Model | Precision | Paths | ocdsl | JAX | Ratio | ocdsl's J | JAX's J | JAX's best setting |")
    print("|---" * 9 + "|")
    for name, precision in itertools.product(options.models, ("float32", "float64")):
        compare(name, precision, options.paths, settings[:1] if options.quick else settings, 0.2)


if __name__ == "__main__":
    main()
