"""Learning a controller, and then sampling under it for the objective."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from ocdsl.methods.method import Run
from ocdsl.methods.sampling.checks import checked, searched
from ocdsl.methods.sampling.pice import Options
from ocdsl.methods.sampling.pice.schedule import Schedule, fitted
from ocdsl.methods.sampling.pice.training import SLIGHTNESS, Training
from ocdsl.methods.sampling.search import DEFAULT_TOL
from ocdsl.methods.simulation.policies import simulate
from ocdsl.model.errors import ProblemError
from ocdsl.model.model import Model
from ocdsl.results.solution import Solution, SolveError
from ocdsl_codegen import F64

_MOST_STEPS, _MOST_SAMPLES = 10**5, 10**8
_UNSETTLED = "The cost was still falling at the work cap; resume to go on."
_TRUSTED = 0.1  # the least effective fraction at which the controller's paths give the objective
_RUNS = 2000  # of the closed loop


def solve(model: Model, options: Options, run: Run) -> Solution:
    for name, most in (("steps", _MOST_STEPS), ("samples", _MOST_SAMPLES)):
        if (given := getattr(options, name) or 0) > most:
            raise ProblemError(f"the option '{name}' cannot be {given:g}; give at most {most:g}")
    built, schedule = fitted(model)
    training = Training(model, built, schedule, options, run)
    training.learn()
    return _pulses(training, schedule) if schedule else _feedback(training)


def _feedback(training: Training) -> Solution:
    """The optimum, with the policy and what that costs."""
    policy, options, seed = training.form.policy(training.params), training.options, training.run.seed
    runs = simulate(
        training.model,
        policy,
        _RUNS,
        seed,
        steps=options.steps,
        threads=options.threads,
        device=options.device,
    )
    paths: dict[str, Any] = {
        "t": runs.t,
        "trajectory": runs.trajectory,
        "sd": {x.name: runs.sd[x.name] for x in training.model.x},
    }
    try:
        solution = _optimum(training)
    except SolveError as error:
        # What has been learned is kept, to resume from.
        first = {u.name: runs.trajectory[u.name][0] for u in training.model.u}
        last = error.solution or Solution(math.nan, math.nan, control=first, control_error={}, **paths)
        told = _told(training, replace(last, feedback=policy), runs.figures)
        raise SolveError(error.status, str(error), told) from None
    if training.built.shares is not None:
        # Under a risk, the weighted paths are those that the controller fears, not those it gets.
        solution = replace(solution, **paths)
    return _told(training, replace(solution, feedback=policy), runs.figures)


def _optimum(training: Training) -> Solution:
    """From paths under the controller, unless those are too unlike the optimal ones."""
    options, learner, solution = training.options, training.learner, training.guided
    if learner.curves and not learner.ess_fraction:
        message = (
            "no path under the learned controller has a finite cost; try more steps, or another controller"
        )
        raise SolveError("not converged", message)
    if not options.guide:
        return _own_optimum(training)
    if learner.ess_fraction > _TRUSTED:
        with suppress(SolveError):
            own, sign = _own_optimum(training), np.sign(training.built.temperature)
            if not solution or sign * (own.objective - solution.objective) <= 3 * (
                own.error + solution.error
            ):
                return own
    if not solution or solution.error > (options.tol or DEFAULT_TOL) * abs(solution.objective):
        solution = training.path_integral(None)
    note = "The controller's paths stray from the optimal ones, so the objective is path_integral's."
    return replace(solution, notes=(*solution.notes, note))


def _own_optimum(training: Training) -> Solution:
    return checked(
        searched(replace(training.steered, params=training.params), training.sampling, training.run)
    )


def _pulses(training: Training, schedule: Schedule) -> Solution:
    """The schedule and its mean cost."""
    slightness = _slightness(training)
    built = replace(
        training.steered,
        temperature=training.built.temperature / slightness,
        params={**training.params, SLIGHTNESS: np.array(slightness)},
    )
    variables = schedule.variables(training.learner.weights[0])
    found = checked(searched(built, replace(training.sampling, precision="float64"), training.run))
    gap = training.built.temperature * training.learner.gap
    kept = {name: found.diagnostics[name] for name in ("samples", "steps", "standard_error", "step_bias")}
    solution = replace(
        found,
        error=found.error + gap,
        trajectory={x.name: found.trajectory[x.name] for x in training.model.x},
        control={},
        control_error={},
        variables=variables,
        notes=tuple(note for note in found.notes if "the control" not in note),
        diagnostics={"lambda": training.built.noisiness, **kept, "gap": gap},
    )
    solution = _told(training, solution, {"policy_cost": found.objective, "violation_fraction": 0.0})
    if not training.learner.settled:  # a schedule's cost is the objective itself
        raise SolveError("not converged", _UNSETTLED, solution)
    return solution


def _slightness(training: Training) -> float:
    """So small that -log E exp(-slightness·action)/slightness is the mean action."""
    actions = training.pilot(F64)[2]
    if not np.isfinite(actions).all():
        raise SolveError("infeasible", "under the learned schedule some paths have no finite cost")
    return 1e-4 / max(float(actions.std()), 1e-4)


def _told(training: Training, solution: Solution, figures: Mapping[str, float]) -> Solution:
    """With the learning curves, after those of the solution that this one goes on from."""
    mean, free, fraction, tempering = np.reshape(training.learner.curves, (-1, 4)).T
    cost, objective = (training.built.temperature * a + training.built.constants.sum() for a in (mean, free))
    curves = {"cost": cost, "objective": objective, "ess_fraction": fraction, "tempering": tempering}
    if (start := training.run.start) and "learning" in start.diagnostics:
        before = start.diagnostics["learning"]
        before = before | {name: -before[name] for name in ("cost", "objective") if start.maximize}
        curves = {name: np.append(before[name], curve) for name, curve in curves.items()}
    diagnostics = {name: value for name, value in solution.diagnostics.items() if name != "routes"}
    diagnostics |= {"controller": training.form.name, "iterations": len(curves["cost"]), "learning": curves}
    diagnostics |= {"ess_fraction": training.learner.ess_fraction} if training.learner.curves else {}
    notes = [] if training.learner.settled else [_UNSETTLED]
    return replace(solution, diagnostics={**diagnostics, **figures}, notes=(*solution.notes, *notes))
