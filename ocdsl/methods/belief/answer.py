"""A plan on listed beliefs as a Solution. The law of its paths is carried forward, with no arms merged."""

from dataclasses import replace

import numpy as np

from ocdsl.methods.belief.plan import Plan
from ocdsl.methods.belief.stepper import Stepper
from ocdsl.model.expr import Array
from ocdsl.model.flat import by_name, flatten, size
from ocdsl.results.beliefs import keys
from ocdsl.results.solution import Solution, SolveError

_SHOWN_STEPS = 100  # of a path with no end
_FOLLOWED, _LEAST_FOLLOWED = 10**6, 1000  # states over all the steps; and in one of them


def solution(stepper: Stepper, plan: Plan, tol: float, figures: dict[str, int], *, strict: bool) -> Solution:
    model, parts = stepper.model, stepper.stage
    assert model.objective is not None
    starts, chances = stepper.starts()
    at = stepper.at(starts, stepper.first)
    fixed = chances @ flatten(at, [term.initial + term.constant for term in parts.terms])
    if not plan.objective + fixed.sum() < np.inf or at(parts.required.initial).any():
        if model.endless and plan.error == np.inf:
            raise SolveError("not converged", f"no policy is sure to stop within {plan.steps} steps")
        raise SolveError("infeasible", "from the start, every policy may break a constraint or cost infinity")
    if plan.objective == -np.inf:
        raise SolveError("unbounded", "some policy has a cost of minus infinity")
    path = _Path(stepper, plan, starts, chances)
    weights = abs(path.terms) if path.terms.any() else np.ones(len(fixed))
    values = fixed + path.terms + (plan.objective - path.terms.sum()) * weights / weights.sum()
    terms: dict[str, float] = {}
    for term, value in zip(model.objective.terms, values, strict=True):
        terms[term.label] = terms.get(term.label, 0) + float(value)
    width, shown = size(model.x), path.means[: _SHOWN_STEPS + 1] if model.endless else path.means
    first, alike = (
        shown[0, width:],
        np.ptp(plan.policy.numbers(np.full(len(starts), stepper.first), starts)) == 0,
    )
    notes = ["The start is random, so the control at the start is its mean over the starts."] * (not alike)
    if path.thinned:
        notes.append(
            f"The path{' and the terms come' if len(terms) > 1 else ' comes'} from a sample of the states."
        )
    figures = figures | ({"steps": plan.steps} if model.endless else {})
    ties = {"ties": [parts.controls.shown(control) for control in plan.ties]} if len(plan.ties) > 1 else {}
    found = Solution(
        objective=plan.objective + fixed.sum(),
        error=plan.error,
        t=stepper.first + np.arange(len(shown), dtype=float),
        trajectory=by_name([*model.x, *model.u], shown),
        sd=by_name(model.x, path.spreads[: len(shown)]),
        control=parts.controls.named(first) if alike else by_name(model.u, first),
        control_error={u.name: np.zeros(u.shape) for u in model.u},
        terms=terms,
        table=plan.table,
        diagnostics=figures | ties,
        notes=tuple(notes),
        feedback=plan.policy,
        cost_to_go=plan.value,
    )
    scale = max(abs(found.objective), abs(values).sum())
    if not model.endless or plan.error <= max(1.01 * tol * scale, 1e-12):
        return found
    short = (
        f"the {plan.steps} steps that fit leave an error of {plan.error / (scale or 1):.1g} of the objective"
    )
    if strict or not plan.error < 0.2 * scale:
        raise SolveError("not converged", f"{short}, above tol", found)
    return replace(found, notes=(*notes, f"{short.capitalize()}, above tol."))


class _Path:
    """Where too many states have a chance, a systematic sample of them goes on, which keeps the means."""

    def __init__(self, stepper: Stepper, plan: Plan, x: Array, chances: Array) -> None:
        endless, rested, rng = stepper.model.endless, np.zeros((2, x.shape[1])), np.random.default_rng(0)
        self.terms, self.thinned = np.zeros(len(stepper.stage.terms)), False
        steps = plan.steps if len(self.terms) > 1 or not endless else min(plan.steps, _SHOWN_STEPS + 1)
        means, squares, left = [], [], _FOLLOWED
        for step in range(steps + (not endless)):
            time, most = stepper.first + step, max(_LEAST_FOLLOWED, 2 * left // (steps + 2 - step))
            if len(x) > most:
                counts = np.diff(np.floor(chances.cumsum() / chances.sum() * most + rng.random()), prepend=0)
                x, chances, self.thinned = (
                    x[counts > 0],
                    counts[counts > 0] * chances.sum() / counts.sum(),
                    True,
                )
            numbers, left = plan.policy.numbers(np.full(len(x), time), x), left - len(x)
            acting = numbers >= 0
            u = chances[acting] @ stepper.controls[numbers[acting]] / (chances[acting].sum() or np.nan)
            means.append(
                np.append(
                    rested[0] + chances @ x,
                    stepper.controls[numbers[0]] if len(x) == 1 == acting.sum() else u,
                )
            )
            squares.append(rested[1] + chances @ x**2)
            self.terms += chances @ stepper.due(x, time)[:, :-1]
            if step == stepper.steps:
                break
            found = stepper(x, numbers.clip(0), time)
            self.terms += chances @ found.costs
            rested += [chances[found.stops] @ x[found.stops], chances[found.stops] @ x[found.stops] ** 2]
            _, kept, places = np.unique(keys(found.next), return_index=True, return_inverse=True)
            x, chances = (
                found.next[kept],
                np.bincount(places, chances[found.pair] * found.chance).astype(float),
            )
            if not len(x):
                break
        self.means = np.array(means)
        variances = np.array(squares) - self.means[:, : rested.shape[1]] ** 2
        self.spreads = np.sqrt(np.where(variances > 1e-13 * np.array(squares), variances, 0))
