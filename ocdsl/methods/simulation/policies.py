"""A policy in the closed loop."""

import math
from dataclasses import replace

import numpy as np

from ocdsl.methods.method import Progress, Run
from ocdsl.methods.sampling.devices import Device
from ocdsl.methods.simulation.batches import Engine
from ocdsl.methods.simulation.controllers import sampled
from ocdsl.methods.simulation.estimates import MOST_STEPS, Estimate, Estimator, first_duration
from ocdsl.methods.simulation.loop import closed
from ocdsl.methods.simulation.scenario import lasting
from ocdsl.methods.simulation.summary import summary
from ocdsl.model.errors import ProblemError
from ocdsl.model.expr import Array
from ocdsl.model.flat import size
from ocdsl.model.model import Model
from ocdsl.results.policies import PathFeedback, Schedule
from ocdsl.results.simulation import Simulation
from ocdsl.results.solution import Deferred, StateFunction
from ocdsl.results.tables import Covered

RUNS = 1000
_MOST_MARKS, _HELD_STEPS = 4096, 1024


def simulate(
    model: Model,
    policy: StateFunction | None,
    runs: int = RUNS,
    seed: int = 0,
    *,
    steps: int | None = None,
    duration: float | None = None,
    threads: int | None = None,
    progress: Progress = Run.progress,
    device: Device = "cpu",
) -> Simulation:
    """With no policy, each control is as near zero as it may be. Raises Unfit for what it cannot run.

    Left out, the steps are refined until their bias is below the noise, and an endless horizon grows until
    the cost settles. If nothing is random, there is one run.
    """
    model = lasting(model, duration)
    policy = policy.function if isinstance(policy, Deferred) else policy
    notes = []
    if isinstance(policy, PathFeedback) and np.isnan(policy.matrices).any():
        notes.append(f"The planned control is followed blindly where {policy.obstacle}.")
        policy = replace(policy, matrices=np.nan_to_num(policy.matrices))
    law = policy.formula(model.time.symbol, model.x) if policy else None
    if policy and not law:
        period = 1 if model.time.discrete else (duration or first_duration(model)) / (steps or _HELD_STEPS)
        return sampled(model, policy, runs, seed, duration, period, progress, device=device)
    loop = closed(model, tuple(law[0]) if law else ())
    engine = Engine(loop, seed, threads, tables=law[1] if law else None, device=device)
    runs = runs if loop.random else 1
    covered = _covered(model, policy, engine.start, duration)

    def goal(pilot: Estimate) -> float:
        return pilot.noise * math.sqrt(len(pilot.counted) / runs) / 2

    estimator = Estimator(
        engine, runs, goal, progress, _marks(model, policy, loop.plant.process.normals != [])
    )
    plan = estimator.plan(duration, steps, covered)
    found = estimator.run(plan.grid, 0, runs)
    bias = estimator.bias(found, estimator.run(plan.grid, 0, runs, doubled=True)) if plan.grid.paired else 0
    notes += [] if plan.settled else [f"The cost had not settled by t = {plan.grid.times[-1]:g}."]
    if isinstance(policy, Covered):
        # No control is chosen at the end of a discrete horizon.
        states = found.tally.paths[:, : -1 if model.time.discrete else None, : size(model.x)]
        if (
            share := policy.outside(states.reshape(-1, states.shape[2]))
            .reshape(len(states), -1)
            .any(axis=1)
            .mean()
        ):
            notes.append(f"{100 * share:.2g}% of the runs leave the policy's grid, and use its nearest edge.")
    return summary(loop, found, bias + plan.tail, plan.grid.steps, notes)


def _covered(model: Model, policy: StateFunction | None, start: float, duration: float | None) -> float:
    """For how long the policy holds. Raises ProblemError if the simulation needs more of it."""
    if model.time.discrete and (duration or first_duration(model)) > 16 * MOST_STEPS:
        raise ProblemError(f"a simulation has at most {16 * MOST_STEPS:,} steps; give a shorter duration")
    timed = isinstance(policy, Covered) and len(policy.times) > 1
    if not (timed or isinstance(policy, Schedule)):
        return math.inf
    assert isinstance(policy, Covered | Schedule)
    first, last = (policy.times if isinstance(policy, Covered) else policy.edges)[[0, -1]]
    end = start + (duration or 0 if model.endless else first_duration(model))
    slack = 1e-9 * (end - start)
    if start < first - slack or (end - model.time.discrete > last + slack and not model.stop):
        raise ProblemError(
            f"the policy covers t = {first:g} to {last:g}, but the run is {start:g} to {end:g}"
        )
    return math.inf if model.stop else float(last - start)


def _marks(model: Model, policy: StateFunction | None, noisy: bool) -> Array:
    """Where the policy may jump in time. Under noise, a step across one errs no more than any other."""
    if noisy or not isinstance(policy, Schedule) or len(policy.edges) > _MOST_MARKS:
        return np.empty(0)
    return policy.edges
