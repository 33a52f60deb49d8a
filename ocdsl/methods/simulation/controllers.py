"""A controller in the closed loop: the plant is stepped between its calls, with the control held."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from ocdsl.methods.method import Progress, Run
from ocdsl.methods.sampling.devices import Device
from ocdsl.methods.sampling.grid import Grid, discrete_grid
from ocdsl.methods.simulation.batches import Batches, Engine, Tally
from ocdsl.methods.simulation.estimates import MOST_STEPS, Estimate, first_duration
from ocdsl.methods.simulation.loop import closed, held
from ocdsl.methods.simulation.scenario import lasting
from ocdsl.methods.simulation.summary import summary
from ocdsl.model.errors import ProblemError
from ocdsl.model.expr import Array
from ocdsl.model.model import Model
from ocdsl.results.simulation import Simulation
from ocdsl.results.solution import SolveError

Policy = Callable[[Array, Array], Array]  # from (runs,) times and (runs, states), to (runs, controls)

CALLS = 50  # over the horizon, if no period is given
_LEAST_STEPS, _LEAST_PAIRS = 4096, 2  # of the plant: in all, and between two calls
_BATCH = 256


def drive(
    model: Model,
    controller: Callable[[Array, float], Array],
    reset: Callable[[], None],
    runs: int = 1,
    seed: int = 0,
    *,
    duration: float | None = None,
    period: float | None = None,
    progress: Progress = Run.progress,
    device: Device = "cpu",
) -> Simulation:
    """`controller(x, t)` is called every `period`, and `reset()` before each run.

    Where it raises SolveError the last control is held, unless that is the very first call.
    """
    length = min(first_duration(model), duration or math.inf)
    period = period or (1 if model.time.discrete else length / CALLS)
    seconds: list[float] = []
    failures, last, now = 0, None, math.inf

    def decide(t: Array, x: Array) -> Array:
        nonlocal failures, last, now
        if t[0] <= now:
            reset()
        now, began = float(t[0]), time.perf_counter()
        try:
            last = np.array(controller(x[0], now))
        except SolveError:
            if last is None:
                raise
            failures += 1
        if len(seconds) < 10_000:
            seconds.append(time.perf_counter() - began)
        return np.asarray(last)[None]

    found = sampled(lasting(model, duration), decide, runs, seed, duration, period, progress, 1, device)
    figures = {"period": period, "failed_calls": failures, "seconds_a_call": float(np.median(seconds or [0]))}
    notes = [f"{failures:,} of the controller's calls gave no plan; the last control was held."] * bool(
        failures
    )
    return replace(found, diagnostics={**found.diagnostics, **figures}, notes=(*found.notes, *notes))


def sampled(
    model: Model,
    policy: Policy,
    runs: int,
    seed: int,
    duration: float | None,
    period: float,
    progress: Progress,
    batch: int = _BATCH,
    device: Device = "cpu",
) -> Simulation:
    """For a policy that only Python can evaluate."""
    engine = Engine(closed(model, (held(model),)), seed, device=device)
    length = duration or first_duration(model)
    end = engine.start + length if model.endless else float(model.value(model.time.end))
    if length / (1 if model.time.discrete else period) > MOST_STEPS:
        raise ProblemError(
            f"a run has at most {MOST_STEPS:,} calls; give a shorter duration or a longer period"
        )
    moments = engine.start + period * np.arange(math.ceil(length / period - 1e-9))
    grid = discrete_grid(engine.start, end) if model.time.discrete else _grid(moments, engine.marks(end), end)
    batches = Batches(engine, grid)

    def parts() -> Iterator[Tally]:
        for first in range(0, runs, batch):

            def decide(t: float, x: Array, done: int = first) -> Array:
                progress("simulating", done + (t - engine.start) / length, runs)
                return policy(np.full(len(x), t), x)

            yield batches.stepped(first, min(batch, runs - first), moments.tolist(), decide)

    found = Estimate.of(engine.loop, Tally.joined(parts()))
    cut = model.endless and not duration and found.tally.running
    notes = [f"The horizon is endless, and the runs were cut off at t = {end:g}."] if cut else []
    return summary(engine.loop, found, 0, grid.steps, notes)


def _grid(moments: Array, marks: Array, end: float) -> Grid:
    breaks = np.unique([*moments, *marks[(marks > moments[0]) & (marks < end)], end])
    pairs = np.ceil(np.diff(breaks) / (end - moments[0]) * _LEAST_STEPS / 2).clip(_LEAST_PAIRS)
    return Grid(breaks, pairs.astype(np.int64))
