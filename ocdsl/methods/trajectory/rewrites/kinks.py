"""Solving a problem whose optimum may sit on a kink."""

from dataclasses import replace

import numpy as np

from ocdsl.methods.trajectory.rewrites.bends import Kinked
from ocdsl.methods.trajectory.rewrites.common import (
    Outcome,
    Solve,
    along,
    answered,
    attempt,
    describes,
    without,
)
from ocdsl.methods.trajectory.rewrites.slacks import Relaxation
from ocdsl.model.model import Model
from ocdsl.results.solution import Solution, SolveError


def applies(model: Model) -> bool:
    chosen = model.controls or model.variables or any(state.start is None for state in model.states)
    return bool(chosen) and any(map(Kinked().__contains__, model.expressions))


def solve(model: Model, start: Solution | None, inner: Solve, tol: float) -> Solution:
    """The most relaxed form first, and the problem as it is written last."""
    failures: list[SolveError] = []
    for relaxation in _relaxations(model):
        outcome = _relaxed(model, relaxation, start, inner, tol)
        if isinstance(outcome, Solution):
            return outcome
        if outcome is not None:
            if outcome.status == "infeasible" or (outcome.status == "unbounded" and not relaxation.gaps):
                raise outcome
            failures.append(outcome)
    outcome = attempt(inner, model, start)
    return answered(failures[-1] if failures and isinstance(outcome, SolveError) else outcome)


def _relaxations(model: Model) -> list[Relaxation]:
    try:
        found = [Relaxation(model, in_dynamics=True)]
        if found[0].gaps:
            found.append(Relaxation(model, in_dynamics=False))
    except RecursionError:  # hundreds of nested definitions stay as they are written
        return []
    return [relaxation for relaxation in found if relaxation.changed or relaxation.gaps]


def _relaxed(
    model: Model, relaxation: Relaxation, start: Solution | None, inner: Solve, tol: float
) -> Outcome | None:
    """None if the answer gains by a slack in the dynamics, so that it is no path of the problem."""
    smooth, gaps = relaxation.model, []

    def back(solution: Solution) -> Solution:
        if not relaxation.helpers:
            return solution
        at = along(smooth, solution)
        joined = {control.name: np.array(at(value)) for control, value in relaxation.controls.items()}
        for control, value in relaxation.controls.items():
            at.bind(control.symbol, at(value))
        for kink, stand_in in relaxation.gaps:
            excess, size = (np.trapezoid(abs(at(e)), solution.t) for e in (stand_in - kink, stand_in))
            gaps.append(excess > 10 * tol * size + 1e-9 * np.ptp(solution.t))
        errors = {
            control.name: np.full(control.shape, sum(solution.control_error[s.name] for s in value.symbols))
            for control, value in relaxation.controls.items()
        }
        order = [q.name for q in (*model.states, *model.controls)]
        trajectory, first = {**solution.trajectory, **joined}, {k: v[0] for k, v in joined.items()}
        return replace(
            without(solution, relaxation.helpers),
            trajectory={name: trajectory[name] for name in order},
            control={q.name: {**solution.control, **first}[q.name] for q in model.controls},
            control_error={q.name: {**solution.control_error, **errors}[q.name] for q in model.controls},
        )

    outcome = attempt(inner, smooth, start and _with_slacks(model, relaxation, start), back)
    return None if isinstance(outcome, Solution) and any(gaps) else outcome


def _with_slacks(model: Model, relaxation: Relaxation, start: Solution) -> Solution:
    if not describes(start, model):
        return start
    at = along(model, start)
    slacks = {s.name: np.array(at(e)) for s, e in relaxation.meanings.items() if not e.whole}
    return replace(start, trajectory={**start.trajectory, **slacks})
