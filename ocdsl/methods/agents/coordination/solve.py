"""`coordination` from the start state: weights are refined until the objective is known well enough."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ocdsl.methods.agents.coordination import Options
from ocdsl.methods.agents.coordination.answer import solution_of
from ocdsl.methods.agents.coordination.fleet import Choice, Fleet
from ocdsl.methods.agents.coordination.linear import LinearAgents
from ocdsl.methods.agents.coordination.policy import Coordinated
from ocdsl.methods.agents.coordination.scope import fit, nonlinear_pairs
from ocdsl.methods.method import Run
from ocdsl.model.expr import Array
from ocdsl.model.flat import by_name, flatten
from ocdsl.model.model import Model
from ocdsl.results.solution import Solution, SolveError

_LEAST_SAMPLES = 256  # for one pair
_FIRST_SAMPLES, _MOST_SAMPLES = 2**15, 2**18  # for all
_SETTLED, _SWEEPS, _SHAKES = 1e-9, 2000, 8
_ROUNDING, _CAUTION = 1e-11, 1.5


def solve(model: Model, options: Options, run: Run) -> Solution:
    pairs = nonlinear_pairs(fit(model))
    samples = options.samples or max(_LEAST_SAMPLES, 2 * (_FIRST_SAMPLES // max(2 * pairs, 4)))
    fleet = Fleet(model, options, samples, run)
    x = flatten(model.value, [state.start for state in model.states])  # type: ignore[misc]
    start, end = float(model.value(model.time.start)), float(model.value(model.time.end))
    temperature, sweeps = fleet.agents.temperature, options.iterations or _SWEEPS
    sampled = [team for team in fleet.teams if not isinstance(team, LinearAgents)]
    while True:
        run.progress("choosing targets", 0, None)
        stepped = any(team.steps > 1 for team in fleet.teams)
        levels = (2, 1, 0) if stepped else (0,)
        choices = [fleet.choice(fleet.weights(x, start, end, k), _SETTLED, sweeps) for k in levels]
        values = [fleet.value(choice.beliefs, start, end) for choice in choices]
        choice, value = choices[-1], values[-1]
        bias = float(_bias(values)) + abs(value - fleet.value(choice.beliefs, start, end, panels=243))
        assert choice.weights.log_error is not None
        noise = temperature * float(np.linalg.norm(choice.beliefs.marginals * choice.weights.log_error))
        scale = max(abs(value), temperature)
        goal = (options.tol or (1e-6 if fleet.linear else 1e-2)) * scale
        if bias + noise <= goal:
            break
        finer = bias > noise and sum(team.refine() for team in fleet.teams)
        more = noise > goal / 4 and not options.samples and 4 * samples * pairs <= _MOST_SAMPLES
        if not (finer or more):
            break
        samples *= 4 if more else 1
        for team in sampled:
            team.samples = samples
    beliefs, _ = fleet.inference.checked(choice.weights.log, choice.beliefs, run.seed)
    choice = replace(choice, beliefs=beliefs)
    solution = solution_of(fleet, choice, x, start, end)
    control_error = _bias([c.control for c in choices]) + _control_error(fleet, choice, sweeps, run.seed)
    figures = {"samples": samples, "standard_error": noise} if sampled else {}
    figures |= {"steps": max(team.steps for team in fleet.teams), "step_bias": bias} if stepped else {}
    short = f"The work allowed leaves the agents' weights with an error of {bias + noise:.2g}."
    solution = replace(
        solution,
        error=bias + noise + temperature * beliefs.error + _ROUNDING * scale,
        control_error=by_name(model.u, control_error),
        diagnostics={**solution.diagnostics, **figures},
        notes=(*solution.notes, *[short] * (bias + noise > goal)),
        feedback=Coordinated.of(model, options),
        cost_to_go=Coordinated.of(model, options, is_value=True),
    )
    if not beliefs.converged:
        raise SolveError(
            "not converged",
            f"{fleet.inference.kind} had not settled after {beliefs.iterations} sweeps",
            solution,
        )
    if not math.isfinite(solution.error) or (options.tol and solution.error > goal):
        raise SolveError(
            "not converged", f"the error is {solution.error:.2g}, and tol asks for {goal:.2g}", solution
        )
    return solution


def _bias(figures: Sequence[Array] | Sequence[float]) -> Array:
    """Of the last, where each has twice the steps of the one before. One change may be small by chance."""
    changes = abs(np.diff(figures, axis=0))
    return np.asarray(_CAUTION * np.maximum(changes[0] / 2, changes[1]) if len(changes) else 0.0)


def _control_error(fleet: Fleet, choice: Choice, sweeps: int, seed: int) -> Array:
    """From inference, and from sampling: how far it moves when the weights are shaken by their errors."""
    weights, rng = choice.weights, np.random.default_rng(seed)
    assert weights.log_error is not None and weights.control_error is not None
    owner = fleet.agents.parts.control_owner
    error = choice.beliefs.error_of(lambda marginals: (marginals[owner] * weights.control).sum(axis=1))
    error = error + _ROUNDING * (fleet.shares(choice.beliefs) * abs(weights.control)).sum(axis=1)
    variance = ((fleet.shares(choice.beliefs) * weights.control_error) ** 2).sum(axis=1)
    for _ in range(_SHAKES if weights.log_error.any() else 0):
        shaken = replace(
            weights, log=weights.log + weights.log_error * rng.standard_normal(weights.log.shape)
        )
        variance += (fleet.choice(shaken, _SETTLED, sweeps).control - choice.control) ** 2 / _SHAKES
    return np.asarray(error + np.sqrt(variance))
