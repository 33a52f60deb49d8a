"""The fitted law as a Solution."""

import math
from dataclasses import replace

import numpy as np

from ocdsl.derive.expectation import Expectation
from ocdsl.methods.agents.variational import Options
from ocdsl.methods.agents.variational.bound import Bound
from ocdsl.methods.agents.variational.bridge import Bridge, bridge, policy
from ocdsl.methods.agents.variational.chains import chains
from ocdsl.methods.agents.variational.gap import sampled
from ocdsl.methods.agents.variational.motion import times
from ocdsl.methods.agents.variational.planner import VariationalPlanner
from ocdsl.methods.agents.variational.program import Program
from ocdsl.methods.agents.variational.rules import CHECKS
from ocdsl.methods.method import Run
from ocdsl.model.errors import ProblemError
from ocdsl.model.expr import Array, Expr
from ocdsl.model.flat import by_name, flatten, unflatten
from ocdsl.model.functionals import split
from ocdsl.model.model import Model
from ocdsl.results.solution import Solution, SolveError

_ROUNDING, _TIME_STEPS = 1e-11, 1e-8  # relative errors
_BOUND = "The objective is a bound: the policy attains it, and the optimum is at least as good."


def solve(model: Model, options: Options, run: Run) -> Solution:
    start, end = (float(model.value(e)) for e in (model.time.start, model.time.end))
    if isinstance(options.horizon, float):
        message = "'horizon' is an option of the controller; a solve covers the problem's own"
        raise ProblemError(message)
    planner = VariationalPlanner(options, run)
    x = flatten(model.value, [state.start for state in model.states if isinstance(state.start, Expr)])
    control = planner.step(model, (), x, start, end)
    solution, best = planned(planner), planner.found[0]
    if not math.isfinite(solution.objective):
        raise SolveError("not finite", "the end cost is undefined or infinite on part of the fitted law")
    if not best.converged:
        raise SolveError(
            "not converged", f"the bound still fell after {options.iterations} iterations", solution
        )
    run.progress("estimating the gap", 0, None)
    found = sampled(planner.bound, [minimum.point.shape for minimum in planner.found], run.seed)
    if found is None:
        return replace(solution, notes=(f"{_BOUND} Sampling could not tell by how much.",))
    estimate = found.value + planner.bound.before_end() + _at_start(planner)
    gap = max(solution.objective - estimate, 0)
    exact = planner.control(found.shift)
    errors = abs(control - exact) + abs(planner.control(found.shift + found.shift_error) - exact)
    figures = {
        "estimate": estimate,
        "gap": gap,
        "gap_error": found.error,
        "effective_samples": found.effective,
    }
    return replace(
        solution,
        control_error=by_name(model.u, errors),
        diagnostics={**solution.diagnostics, **figures},
        notes=(f"{_BOUND} Sampling around the fit finds it better by about {gap:.2g}.",),
    )


def planned(planner: VariationalPlanner) -> Solution:
    """The error is that of the bound itself. How far the control is from the best one is not known."""
    bound, model, best = planner.bound, planner.model, planner.found[0]
    scope, shape, motion = bound.scope, best.point.shape, planner.motion
    assert model.objective is not None
    costs = [split(term.value) for term in model.objective.terms]
    ends, error = _end_costs(bound, shape, [scope.terminal, *(c.terminal for c in costs)])
    running = bound.before_end() + best.point.divergence
    scale = abs(running) + abs(ends[0]) + bound.temperature * len(shape)
    error += abs(best.decrement) + scale * (_TIME_STEPS if motion.timed else _ROUNDING)

    path = bridge(bound, motion, shape, planner.start, planner.end)
    states, controls = _sigma_points(planner, path)
    at = model.at({model.time.symbol: planner.start, **unflatten(model.x, planner.x)})
    fixed = np.array([at(c.initial + c.constant) for c in costs])
    terms = _running_costs(model, [c.running for c in costs], path.t, states, controls, running)
    labelled = dict.fromkeys((term.label for term in model.objective.terms), 0.0)
    for term, value in zip(model.objective.terms, terms + ends[1:] + fixed, strict=True):
        labelled[term.label] += value
    spread = [np.sqrt(((v[1:] - v[0]) ** 2).sum(axis=0) / 2) for v in (states, controls)]
    control = planner.control(shape[..., 0])
    figures = {
        "lambda": bound.temperature,
        "parts": len(shape),
        "expectations": "closed form" if bound.exact else "quadrature",
        "minima": len(planner.found),
    }
    return Solution(
        objective=running + ends[0] + _at_start(planner),
        error=error,
        t=path.t,
        trajectory=by_name(model.x, states[0]) | by_name(model.u, controls[0]),
        control=by_name(model.u, control),
        control_error=by_name(model.u, np.full_like(control, np.nan)),
        terms=labelled,
        sd=by_name(model.x, spread[0]) | by_name(model.u, spread[1]),
        costate=by_name(model.x, scope.flat(path.costates)),
        diagnostics=figures | ({"chains": arms} if (arms := chains(bound, path)) else {}),
        notes=(_BOUND,),
        feedback=policy(motion, path),
    )


def _at_start(planner: VariationalPlanner) -> float:
    model, cost = planner.model, planner.bound.scope.solvable.cost
    at = model.at({model.time.symbol: planner.start, **unflatten(model.x, planner.x)})
    return float(at(cost.initial + cost.constant))


def _end_costs(bound: Bound, shape: Array, costs: list[Expr]) -> tuple[Array, float]:
    """Their means, and the error of the first. The search has fitted itself to its rule, so these are new."""
    means = []
    for rule in CHECKS:
        expectation = Expectation(bound.law, rule)
        program = Program(bound.law.symbol, [expectation(cost) for cost in costs])
        program.bind(bound.params)
        means.append(program(bound.moments(shape))[0])
        if expectation.exact:
            return means[0], 0.0
    with np.errstate(invalid="ignore"):
        return np.mean(means, axis=0), float(np.std(means, axis=0, ddof=1)[0])


def _sigma_points(planner: VariationalPlanner, path: Bridge) -> tuple[Array, Array]:
    """Flat states and controls at (point, time): the mean, and one sd each way along each axis."""
    scope, axes = planner.bound.scope, np.moveaxis(path.roots, -1, 0)
    away = np.concatenate([np.zeros_like(axes[:1]), axes, -axes])
    states, costates = scope.flat(path.means + away), scope.flat(path.costates + times(path.gains, away))
    return states, np.array(
        [planner.motion.control(path.t, x, p) for x, p in zip(states, costates, strict=True)]
    )


def _running_costs(
    model: Model, costs: list[Expr], t: Array, states: Array, controls: Array, total: float
) -> Array:
    """The mean integral of each. Their exact total is known, and corrects the rule in time."""
    points = (
        {model.time.symbol: t, **unflatten(model.x, x), **unflatten(model.u, u)}
        for x, u in zip(states, controls, strict=True)
    )
    values = np.array([flatten(model.at(point), costs) for point in points])
    rates = values[0] + (values[1:] - values[0]).sum(axis=0) / 2
    found = np.diff(t) @ (rates[1:] + rates[:-1]) / 2
    corrected: Array = found + (total - found.sum()) * abs(found) / (abs(found).sum() or 1)
    return corrected
