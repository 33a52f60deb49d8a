"""A whole MPPI step beside jitted JAX and pytorch_mppi: `python benchmarks/mppi.py`.

Each side takes a NumPy state and returns a NumPy control: it draws the noise, rolls out, weighs, and updates
and shifts the plan. ocdsl runs with its defaults, so it also filters its noise and tunes sigma and the
temperature. JAX gets the fastest of its unrolls, generators and places to draw the noise, with or without
ocdsl's pairs of opposite noise, which halve the drawing.
"""

import argparse
import itertools
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import ocdsl
from ocdsl.model.flat import flatten

PROBLEMS = Path(__file__).parent.parent / "problems"

# The peers' models, for JAX or torch as `xp`. Each gives the rates and the running cost; paths come last.


def cart_pole(xp, state, control, data):
    (x, v, theta, omega), (force,) = state, control
    sine, cosine = xp.sin(theta), xp.cos(theta)
    push, mass = force + 0.15 * omega**2 * sine, 1 + 0.3 * sine**2
    rates = v, (push + 2.943 * sine * cosine) / mass, omega, -(push * cosine + 12.753 * sine) / (0.5 * mass)
    cost = 10 * (1 + cosine) + 2 * x**2 + (v**2 + omega**2) / 10 + force**2 / 100
    return rates, cost + 1e6 * (abs(x) > 2)


def car(xp, state, control, data):
    """The map is read bilinearly, which is less work than ocdsl's smooth `interp`."""
    (x, y, heading, forward, sideways, turning), (steer, throttle) = state, control
    rolling, sine, cosine = xp.clip(forward, 2, None), xp.sin(heading), xp.cos(heading)
    slips = steer - (sideways + 0.3 * turning) / rolling, (0.3 * turning - sideways) / rolling
    front, rear = (88.29 * slip / xp.sqrt(slip**2 + 0.04) for slip in slips)
    rates = (
        forward * cosine - sideways * sine,
        forward * sine + sideways * cosine,
        turning,
        throttle + sideways * turning - front * steer / 20,
        (front + rear) / 20 - forward * turning,
        (front - rear) / 4,
    )
    a, b = (xp.clip(2 * (position + 16), 0, 63.999) for position in (x, y))
    i, j = xp.floor(a), xp.floor(b)
    cell = xp.asarray(65 * i + j, dtype=xp.int32)
    near, far = (data[cell + k] + (b - j) * (data[cell + k + 1] - data[cell + k]) for k in (0, 65))
    offset = near + (a - i) * (far - near)
    return rates, (8 - forward) ** 2 + 20 * (offset / 1.5) ** 4 + sideways**2 + steer**2 + throttle**2 / 20


def quadrotors(xp, state, control, data):
    p, v = state[:10], state[10:]
    cost = sum(u**2 for u in control) / 2
    for i in range(0, 10, 2):
        speed, radius = (xp.sqrt(q[i] ** 2 + q[i + 1] ** 2) for q in (v, p))
        cost += xp.exp(speed - 3) + xp.exp(1 - speed) + xp.exp(radius - 4)
        for j in range(0, i, 2):
            cost += 5 / xp.sqrt((p[i] - p[j]) ** 2 + (p[i + 1] - p[j + 1]) ** 2)
    return (*v, *control), cost


@dataclass
class Case:
    file: str
    model: object
    steps: int
    sigma: list
    data: str | None = None

    def __post_init__(self):
        self.problem, self.dt = ocdsl.load(PROBLEMS / self.file), 1.5 / self.steps
        model = self.problem.model
        self.start = flatten(model.value, [state.start for state in model.states])
        self.low = flatten(model.value, [control.set.lower for control in model.controls])
        self.high = flatten(model.value, [control.set.upper for control in model.controls])
        self.table = next((p.value.ravel() for p in model.params if p.symbol.name == self.data), np.zeros(1))


CASES = {
    "cart-pole": ("cart_pole_mppi.oc", cart_pole, 100, [5.0]),
    "car": ("racing_car.oc", car, 100, [0.1, 2.0], "track"),
    "quadrotors": ("holding_pattern.oc", quadrotors, 40, [5.0] * 10),
}


def ours(case, samples, precision, threads):
    options = {"samples": samples, "steps": case.steps, "precision": precision, "threads": threads}
    return case.problem.controller("mppi", seed=0, warmup=20, **options)


def with_jax(case, samples, precision, unroll, generator, noise_first, paired):
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_enable_x64", precision == "float64")
    sigma, low, high = (np.array(a, precision)[:, None] for a in (case.sigma, case.low, case.high))
    table, shape = jnp.asarray(case.table, precision), (len(sigma), samples // 2 if paired else samples)

    def advance(carried, given):
        (state, cost), (planned, drawn) = carried, given
        noise = drawn if noise_first else jax.random.normal(drawn, shape, precision)
        kick = sigma * (jnp.concatenate([noise, -noise], axis=1) if paired else noise)
        rates, running = case.model(jnp, state, list(jnp.clip(planned[:, None] + kick, low, high)), table)
        moved = [x + rate * case.dt for x, rate in zip(state, rates, strict=True)]
        return (moved, cost + running * case.dt), None if noise_first else noise

    def step(x, plan, count):
        key = jax.random.key(count, impl=generator)
        drawn = (
            jax.random.normal(key, (case.steps, *shape), precision)
            if noise_first
            else jax.random.split(key, case.steps)
        )
        start = [jnp.broadcast_to(entry, samples) for entry in x], jnp.zeros(samples, precision)
        (_, cost), noise = jax.lax.scan(advance, start, (plan, drawn), unroll=unroll)
        weights = jax.nn.softmax(-cost)
        weights = weights[: shape[1]] - weights[shape[1] :] if paired else weights
        plan = jnp.clip(plan + sigma.T * ((drawn if noise_first else noise) @ weights), low.T, high.T)
        return plan[0], jnp.concatenate([plan[1:], plan[-1:]]), count + 1

    carried = [jnp.zeros((case.steps, len(sigma)), precision), jnp.uint32(0)]
    compiled = jax.jit(step).lower(case.start.astype(precision), *carried).compile()

    def controller(x):
        control, *carried[:] = compiled(x.astype(precision), *carried)
        return np.asarray(control)

    return controller


def with_torch(case, samples, precision):
    import torch
    from pytorch_mppi import MPPI

    def tensor(values):
        return torch.tensor(np.asarray(values), dtype=getattr(torch, precision))

    table, last = tensor(case.table), {}

    def dynamics(state, control):
        rates, last["cost"] = case.model(torch, state.unbind(1), control.unbind(1), table)
        return state + case.dt * torch.stack(rates, dim=1)

    planner = MPPI(
        dynamics,
        lambda state, control: last["cost"] * case.dt,  # computed beside the dynamics, which share its work
        len(case.start),
        tensor(np.diag(np.square(case.sigma))),
        num_samples=samples,
        horizon=case.steps,
        **({"u_min": tensor(case.low), "u_max": tensor(case.high)} if np.isfinite(case.low).all() else {}),
    )
    return torch.inference_mode()(lambda x: planner.command(tensor(x)).numpy())


def step_time(controller, start, seconds):
    """The median of a warm call. The state differs from call to call, so that the plan is shifted."""
    controller(start)
    times = []
    while sum(times) < seconds or len(times) < 3:
        x = start + 1e-3 * (len(times) % 2 == 0)
        began = time.perf_counter()
        control = controller(x)
        times.append(time.perf_counter() - began)
    assert np.isfinite(control).all()
    return float(np.median(times))


def best_jax(case, samples, precision, quick):
    """Tries each setting in turn, keeping the best of the others."""
    best, timed = (1, "threefry2x32", True, True), {}
    for place, choices in enumerate([(1, 2, 4), ("threefry2x32", "rbg"), (True, False), (True, False)]):
        for choice in choices[: 1 if quick else None]:
            setting = (*best[:place], choice, *best[place + 1 :])
            if setting not in timed:
                timed[setting] = step_time(with_jax(case, samples, precision, *setting), case.start, 0.3)
        best = min(timed, key=timed.get)
    unroll, generator, noise_first, paired = best
    where = "first" if noise_first else "in the loop"
    return timed[best], f"unroll {unroll}, {generator}, {'paired ' * paired}noise {where}"


def compare(name, samples, precision, options):
    case = Case(*CASES[name])
    own = step_time(ours(case, samples, precision, options.threads), case.start, 0.5)
    jitted, setting = best_jax(case, samples, precision, options.quick)
    eager = step_time(with_torch(case, samples, precision), case.start, 0.5)
    figures = [f"{1000 * own:.3f}", f"{1000 * jitted:.2f}", f"{jitted / own:.1f}", f"{1000 * eager:.1f}"]
    cells = [name, precision, f"{samples:,} × {case.steps}", *figures, f"{eager / own:.0f}", setting]
    print(f"| {' | '.join(cells)} |", flush=True)


def fleet(precision):
    """In a process of its own, with an empty cache: the first call, imports included, and a warm one."""
    began = time.perf_counter()
    problem = ocdsl.load(PROBLEMS / "holding_pattern.oc", n=15, arena=8)
    start = flatten(problem.model.value, [state.start for state in problem.model.states])
    controller = problem.controller("mppi", samples=7000, steps=40, precision=precision, seed=0, warmup=0)
    controller(start)
    compiling = time.perf_counter() - began
    print(f"| {precision} | {compiling:.1f} s | {1000 * step_time(controller, start, 1):.1f} ms |")


PENDULUM = """
time t in 0..30
state angle in [-pi, pi] periodic = 0, speed = 0
control torque in [-2, 2]
next(speed) = clip(speed + (15*sin(angle) + 3*torque)/20, -8, 8)
next(angle) = angle + next(speed)/20
minimize total(angle^2 + speed^2/10 + torque^2/1000)
"""


def gymnasium_returns(episodes):
    import gymnasium

    environment, returns = gymnasium.make("Pendulum-v1"), np.zeros(episodes)
    controller = ocdsl.parse(PENDULUM).controller("mppi", seed=0)
    for episode in range(episodes):
        (cosine, sine, speed), _ = environment.reset(seed=episode)
        controller.reset()
        done = False
        while not done:
            (cosine, sine, speed), reward, _, done, _ = environment.step(
                controller([np.arctan2(sine, cosine), speed])
            )
            returns[episode] += reward
    return returns


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=list(CASES), choices=list(CASES))
    parser.add_argument("--samples", nargs="+", type=int, default=[1000, 20_000])
    parser.add_argument("--precisions", nargs="+", default=["float32", "float64"])
    parser.add_argument("--threads", type=int, help="for ocdsl; the peers use every core")
    parser.add_argument("--quick", action="store_true", help="give JAX one setting, to see that this runs")
    parser.add_argument("--fleet", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.fleet:
        fleet(options.fleet)
        return
    print("Milliseconds for a whole step.\n")
    print(
        "| Model | Precision | Paths × steps | ocdsl | JAX | Ratio | pytorch_mppi | Ratio | JAX's setting |"
    )
    print("|---" * 9 + "|")
    for precision, name, samples in itertools.product(options.precisions, options.models, options.samples):
        compare(name, samples, precision, options)
    print("\n15 quadrotors, 7,000 × 40.\n\n| Precision | First call | Warm step |\n|---|---|---|", flush=True)
    for precision in options.precisions:
        with tempfile.TemporaryDirectory() as cache:
            environment = os.environ | {"OCDSL_CACHE_DIR": cache}
            subprocess.run([sys.executable, __file__, "--fleet", precision], env=environment, check=True)
    returns = gymnasium_returns(100)
    error = returns.std(ddof=1) / np.sqrt(len(returns))
    print(f"\nGymnasium's Pendulum-v1, mean return of 100 episodes: {returns.mean():.1f} ± {error:.1f}.")


if __name__ == "__main__":
    main()
