"""A choice of targets, as a Solution."""

import numpy as np

from ocdsl.methods.agents.coordination.fleet import Choice, Fleet
from ocdsl.model.expr import Array
from ocdsl.model.flat import by_name
from ocdsl.model.functionals import split
from ocdsl.model.graph import ZERO
from ocdsl.results.solution import Solution

_MEANING = (
    "An exact target has no finite cost under noise. The objective is -λ log of the sum, over the "
    "targets, of the uncontrolled density there times exp(-cost/λ)."
)
_APPROXIMATE = {
    "bp": "Belief propagation is an approximation here; the error is its distance from a better estimate.",
    "mean_field": "Mean field is an approximation that bounds the cost from above; "
    "the error is its distance from a better estimate.",
}


def solution_of(fleet: Fleet, choice: Choice, x: Array, start: float, end: float) -> Solution:
    """With no errors and no policy."""
    model, beliefs = fleet.model, choice.beliefs
    paths, objective = (
        fleet.paths(x, start, end, beliefs),
        fleet.value(beliefs, start, end) + fleet.sunk(x, start),
    )
    paths.control[0] = choice.control
    owners = by_name(model.x, fleet.agents.parts.state_owner.astype(float))
    return Solution(
        objective=objective,
        error=np.nan,
        t=paths.t,
        trajectory=by_name(model.x, paths.mean) | by_name(model.u, paths.control),
        control=by_name(model.u, choice.control),
        control_error=by_name(model.u, np.nan * choice.control),
        terms=_terms(fleet, beliefs.costs, objective),
        sd=by_name(model.x, paths.sd),
        diagnostics={
            **fleet.diagnostics(beliefs),
            "exact": beliefs.exact,
            "part_of": {name: part.astype(int) for name, part in owners.items()},
            "targets": _targets(fleet),
        },
        notes=(*([] if beliefs.exact else [_APPROXIMATE[fleet.inference.kind]]), _MEANING),
    )


def _terms(fleet: Fleet, means: Array, objective: float) -> dict[str, float]:
    """Only the sum is known of those that the targets do not decide."""
    assert fleet.model.objective is not None
    known: dict[str, float] = {}
    others = []
    for term, joint, mean in zip(fleet.model.objective.terms, fleet.agents.joint_costs, means, strict=False):
        parts = split(term.value)
        alone = parts.running is parts.initial is ZERO and term.span not in fleet.agents.own_terms
        if alone and (joint is not ZERO or parts.terminal is ZERO):
            known[term.label] = known.get(term.label, 0) + float(mean + fleet.model.value(parts.constant))
        else:
            others.append(term.label)
    return {" + ".join(others): objective - sum(known.values())} | known


def _targets(fleet: Fleet) -> dict[str, Array]:
    """By state: each element's value at its agent's first target, second, …; NaN where there is none."""
    flat = np.full((fleet.agents.graph.valid.shape[1], len(fleet.agents.parts.state_owner)), np.nan)
    for part, rows in zip(fleet.agents.parts.each, fleet.agents.targets, strict=True):
        flat[: len(rows), part.states] = rows
    return {
        name: values for name, values in by_name(fleet.model.x, flat).items() if np.isfinite(values).any()
    }
