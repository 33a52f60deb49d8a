"""`kl`, part by part. The objective is −λ log Z, where Z is the declared mean of exp(−cost/λ)."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ocdsl.methods.agents.factored import tables
from ocdsl.methods.agents.factored.planner import Plan, Planner
from ocdsl.methods.agents.factored.policy import Factored
from ocdsl.methods.agents.factored.team import Team, team
from ocdsl.methods.discrete import KlOptions
from ocdsl.methods.method import Run
from ocdsl.methods.sampling.requirements import Requirements
from ocdsl.model.expr import Array
from ocdsl.model.flat import by_name, flatten, size, unflatten
from ocdsl.model.model import Model
from ocdsl.results.solution import Solution, SolveError

_APPROXIMATE = {
    "exact": "",
    "bp": "Belief propagation on a graph with loops is an approximation; the errors say how far off it is.",
    "mean_field": "Mean field is an approximation, and its objective is a bound: the optimum is no worse.",
}


def solve(model: Model, options: KlOptions, run: Run) -> Solution:
    built = team(model)
    planner = Planner.of(built, options)
    inference = planner.inference
    x = _joined(built, [tables.start(member) for member in built.members])
    plan = planner.plan(planner.first, x)
    if plan is None:
        raise SolveError("infeasible", "the start is outside the states' sets")
    beliefs, ends = inference.checked(plan.weights, plan.beliefs, run.seed)
    at = model.at({model.time.symbol: planner.first, **unflatten(model.x, x)})
    fixed = flatten(at, [term.initial + term.constant for term in built.terms])
    if beliefs.log_z == -np.inf or not at(Requirements(model).initial) + fixed.sum() < np.inf:
        raise SolveError("infeasible", "from the start, every path breaks a constraint or costs infinity")
    plan, random = replace(plan, beliefs=beliefs), np.random.default_rng([run.seed, 1])
    paths = [w.path(r, end, random) for w, r, end in zip(planner.walkers, plan.reaches, ends, strict=True)]
    law = Factored.of(model, options, planner=planner)
    answer = replace(
        _solution(built, planner, plan, fixed, by_name(model.x, _joined(built, paths))),
        feedback=law,
        cost_to_go=Factored.of(model, options, is_value=True, planner=planner),
        chosen_law=law,
    )
    if not beliefs.converged or not np.isfinite(answer.error):
        message = f"in {beliefs.iterations} iterations, '{inference.kind}' settled on no law that is allowed"
        raise SolveError("not converged", message, answer)
    if options.tol and answer.error > options.tol * sum(map(abs, answer.terms.values())):
        message = f"the error of '{inference.kind}' inference, {answer.error:.2g}, is more than tol allows"
        raise SolveError("not converged", message, answer)
    return answer


def _solution(built: Team, planner: Planner, plan: Plan, fixed: Array, path: dict[str, Array]) -> Solution:
    model, beliefs, price = built.model, plan.beliefs, built.price
    courses = planner.courses(plan, beliefs.marginals)
    pairs = list(zip(courses, planner.walkers, strict=True))
    means, squares = (_joined(built, [c.states @ w.states**k for c, w in pairs]) for k in (1, 2))
    spreads = np.sqrt(np.where(squares - means**2 > 1e-13 * squares, squares - means**2, 0))
    costs = beliefs.costs[:-1] + sum(course.costs for course in courses)
    objective = -price * beliefs.log_z
    error = price * beliefs.error + 1e-15 * len(built.times) * (abs(costs).sum() + price * len(courses))
    errors = beliefs.cost_errors[:-1] + beliefs.error_of(
        lambda ends: np.sum([course.costs for course in planner.courses(plan, ends)], axis=0)
    )
    # What the costs leave of the objective is the price of the divergence.
    terms = _labelled(model, costs + fixed + built.shares * (objective - costs.sum()))
    outcomes = _outcomes(built, planner, plan)
    name, opening = f"p({', '.join(outcomes)})", planner.openings(courses)
    diagnostics: dict[str, Any] = {
        "inference": planner.inference.kind,
        "exact": beliefs.exact,
        "parts": len(courses),
        "log_z": beliefs.log_z,
        "outcomes": outcomes,
        "part_of": {
            k: v.astype(int) for k, v in by_name(model.x, built.parts.state_owner.astype(float)).items()
        },
        "end_values": by_name(model.x, _joined(built, [w.states for w in planner.walkers])),
        "end_marginals": beliefs.marginals,
        "sampled_path": path,
    }
    if planner.inference.kind != "exact":
        diagnostics |= {"converged": beliefs.converged, "iterations": beliefs.iterations}
        diagnostics["terms_error"] = _labelled(model, errors + built.shares * (error + errors.sum()))
    return Solution(
        objective=objective + fixed.sum(),
        error=error,
        t=np.array(built.times, float),
        trajectory=by_name(model.x, means),
        sd=by_name(model.x, spreads) if spreads.any() else {},
        control={name: opening},
        control_error={name: beliefs.error_of(lambda ends: planner.openings(planner.courses(plan, ends)))},
        terms=terms,
        diagnostics=diagnostics,
        notes=() if beliefs.exact else (_APPROXIMATE[planner.inference.kind],),
    )


def _outcomes(built: Team, planner: Planner, plan: Plan) -> dict[str, Array]:
    """Row k has each element's value in the k-th outcome of its own part."""
    flat = np.full((planner.outcomes, size(built.model.w)), np.nan)
    for member, part, reach in zip(built.members, built.parts.each, plan.reaches, strict=True):
        values = tables.outcomes(member, planner.first, reach[:1].argmax(axis=1))[: len(flat)]
        flat[: len(values), part.noises] = values
    return by_name(built.model.w, flat)


def _joined(built: Team, pieces: Sequence[Array]) -> Array:
    """The parts' states side by side along the last axis, with NaN below one that has fewer rows."""
    flat = np.full((*max(piece.shape[:-1] for piece in pieces), size(built.model.x)), np.nan)
    for part, piece in zip(built.parts.each, pieces, strict=True):
        (flat[: len(piece)] if piece.ndim > 1 else flat)[..., part.states] = piece
    return flat


def _labelled(model: Model, values: Array) -> dict[str, float]:
    assert model.objective is not None
    found: dict[str, float] = {}
    for term, value in zip(model.objective.terms, values, strict=True):
        found[term.label] = found.get(term.label, 0) + float(value)
    return found
