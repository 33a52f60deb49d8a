"""`mppi` as a method: what its controller costs in closed loop."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from ocdsl.derive.structure import Feature, features
from ocdsl.methods.method import Run
from ocdsl.methods.sampling.mppi.planner import SampledPlanner
from ocdsl.methods.simulation.controllers import drive
from ocdsl.methods.simulation.scenario import lasting
from ocdsl.model.errors import ProblemError
from ocdsl.model.expr import Array
from ocdsl.model.model import Model
from ocdsl.results.solution import Solution, SolveError

if TYPE_CHECKING:
    from ocdsl.methods.sampling.mppi import Options

_EFFORT, _CALL_WORK = 4e11, 1e7  # operations: some seconds in all, and what a call costs beside its updates
_FEWEST_RUNS, _MOST_RUNS = 4, 1000
_NOTE = "This is the cost of MPPI's controller in closed loop, not the optimum."


def solve(model: Model, options: Options, run: Run) -> Solution:
    first, last = (float(model.value(time)) for time in (model.time.start, model.time.end))
    ahead = min(options.horizon, last - first) if isinstance(options.horizon, float) else last - first
    if model.time.discrete and not ahead.is_integer():
        raise ProblemError(f"in discrete time the horizon is a number of steps, not {ahead:g}")
    window, planner = lasting(model, ahead), SampledPlanner(options, run)
    period, work = planner.prepare(window)
    shares: list[float] = []

    def controller(x: Array, t: float) -> Array:
        control = planner.step(window, (), x, t, min(t + ahead, last))
        shares.append(planner.diagnostics["ess_fraction"])
        return control

    run_work = (last - first) / period * (options.iterations * work + _CALL_WORK) + options.warmup * work
    random = not features(model).keys().isdisjoint((Feature.NOISE, Feature.RANDOM_START))
    runs = options.runs or int(
        np.clip(_EFFORT / run_work, _FEWEST_RUNS, _MOST_RUNS if random else _FEWEST_RUNS)
    )
    found = drive(
        model,
        controller,
        planner.reset,
        runs,
        run.seed,
        period=period,
        progress=run.progress,
        device=options.device,
    )
    names = [control.name for control in model.controls]
    # Without noise, runs differ only in the routes that they pick, and the mean of two routes is neither.
    path = found.trajectory if random else {name: paths[:, 0] for name, paths in found.examples.items()}
    solution = Solution(
        objective=found.cost,
        error=found.error,
        t=found.t,
        trajectory=path,
        control={name: path[name][0] for name in names},
        control_error={name: found.sd[name][0] / math.sqrt(runs - 1 if random else 1) for name in names},
        terms=found.terms,
        sd=found.sd if random else {},
        diagnostics={
            "policy_cost": found.cost,
            "violation_fraction": found.violation_fraction,
            "ess_fraction": float(np.median(shares)),
            "runs": runs,
            **{name: found.diagnostics[name] for name in ("period", "failed_calls")},
        },
        notes=(_NOTE, *found.notes),
        sketch={"run": {x.name: found.examples[x.name][:, 0] for x in model.x}} if random else {},
    )
    if found.violation_fraction == 1:
        advice = "give the constraints a margin in the cost, or raise 'steps' or 'samples'"
        raise SolveError("violated", f"every closed-loop run broke a constraint; {advice}", solution)
    if not math.isfinite(found.cost):
        raise SolveError("undefined", "no closed-loop run has a finite cost", solution)
    return solution
