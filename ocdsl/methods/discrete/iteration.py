"""`value_iteration` and `policy_iteration`."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ocdsl.derive.structure import Feature, features
from ocdsl.methods.discrete import IterationOptions, criteria
from ocdsl.methods.discrete.answer import Plan, best_start, solution
from ocdsl.methods.discrete.criteria import Answer, Iteration
from ocdsl.methods.discrete.mdp import Mdp
from ocdsl.methods.discrete.stage import Stage, steady
from ocdsl.methods.discrete.tabulation import Tabulator
from ocdsl.methods.method import Run
from ocdsl.model.expr import Array
from ocdsl.model.graph import ZERO
from ocdsl.model.model import Model
from ocdsl.results.solution import Solution, SolveError

_WORK, _SWEEP_WORK, _MOST_POLICIES = 3e10, 30_000, 5000  # the first two in entries


def criterion(built: Stage) -> Callable[[Mdp, Iteration], Answer]:
    discount = built.discount
    assert discount is not None
    if Feature.AVERAGE in features(built.model):
        return criteria.average
    return criteria.total if discount == 1 else lambda mdp, how: criteria.discounted(mdp, discount, how)


def solve(model: Model, options: IterationOptions, run: Run, *, evaluates: bool) -> Solution:
    built, first = steady(model), float(model.value(model.time.start))
    tabulator = Tabulator(built, options.threads, run)
    mdp, tol = tabulator.mdp(first), options.tol or 1e-6
    numbers, dearest = built.starts[:, 0].astype(int).ravel(), abs(mdp.cost).max(initial=0)

    def goal(values: Array) -> float:
        """An objective near zero is measured against the other values, and against the costs."""
        sizes = [abs(v[np.isfinite(v)]).max(initial=0) for v in (values[numbers], values)]
        return float(tol * max(sizes[0], 1e-4 * sizes[1], 1e-7 * dearest))

    most = options.iterations or (_MOST_POLICIES if evaluates else int(_WORK / (len(mdp.next) + _SWEEP_WORK)))
    how = Iteration(evaluates, goal, most, lambda count: run.progress("iterating", count, None))
    found = criterion(built)(mdp, how)
    _refuse_endless_cost(built, mdp, found)
    ahead = found.values if found.relative is None else found.relative
    pair_values = mdp.pair_values(ahead, built.discount or 1)
    tied = mdp.tied(pair_values, mdp.least(pair_values)[0], 2 * found.error)
    tied &= Feature.AVERAGE not in features(model) or found.relative is not None
    ties = np.maximum(np.bincount(mdp.state[tied], minlength=mdp.size), found.policy >= 0)
    starts = best_start(built, found.values)[0]
    names = [built.controls.shown(c) for c in mdp.control[tied & (mdp.state == starts[0])][:100] if c >= 0]
    figures = {"transitions": len(mdp.next), "iterations": found.iterations}
    plan = Plan(
        controls=mdp.controls(found.policy)[None],
        values=found.values[None] / built.money(first),
        ties=ties[None],
        objectives=found.values,
        error=found.error,
        terms=_terms(tabulator, mdp, found, replace(how, evaluates=True, most=_MOST_POLICIES)),
        diagnostics=figures | ({"ties": names} if len(names) > 1 and len(starts) == 1 else {}),
    )
    answer = solution(tabulator, plan)
    if not found.error <= max(goal(found.values), 1e-9 * abs(answer.objective)):
        message = f"after {found.iterations:,} iterations the error may be {found.error:.2g}"
        raise SolveError(
            "not converged", f"{message}, but tol = {tol:g} asks for {goal(found.values):.2g}", answer
        )
    return answer


def _refuse_endless_cost(built: Stage, mdp: Mdp, found: Answer) -> None:
    """Undiscounted, a start from which no path ends has an infinite total, of one sign or the other."""
    if criterion(built) is criteria.total and best_start(built, found.values)[2] == np.inf:
        rates = criteria.average(mdp, Iteration(True, lambda values: 0, _MOST_POLICIES, lambda count: None))
        if (rate := best_start(built, rates.values)[2]) < np.inf:
            status = "unbounded" if rate < -rates.error else "infinite"
            raise SolveError(
                status, "no policy surely stops, and the total never settles; discount it, or use `average`"
            )


def _terms(tabulator: Tabulator, mdp: Mdp, found: Answer, how: Iteration) -> Array:
    """Each term's value under the policy."""
    built, pairs = tabulator.stage, found.policy[found.policy >= 0]
    moving = [k for k, t in enumerate(built.terms) if {t.running, t.average, t.terminal} != {ZERO}]
    terms = np.zeros((len(built.terms), mdp.size))
    if moving[1:]:
        numbers = mdp.state[pairs] * np.int64(built.controls.size) + mdp.control[pairs].clip(0)
        costs = tabulator.rows(numbers, float(built.model.value(built.model.time.start))).costs
        for k in moving[1:]:
            terms[k] = criterion(built)(replace(mdp.only(pairs), cost=costs[:, k].copy()), how).values
    with np.errstate(invalid="ignore"):
        terms[moving[:1]] = found.values - terms.sum(axis=0)
    return terms
