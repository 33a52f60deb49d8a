"""`value_iteration` and `policy_iteration`."""

from collections.abc import Callable

import numpy as np

from ocdsl.derive.structure import Feature, features
from ocdsl.methods.discrete import IterationOptions, criteria
from ocdsl.methods.discrete.answer import MOST_TABLED, Plan, best_start, solution
from ocdsl.methods.discrete.criteria import Answer, Iteration
from ocdsl.methods.discrete.mdp import Integers, Mdp, firsts
from ocdsl.methods.discrete.stage import Stage, steady
from ocdsl.methods.discrete.tabulation import Tabulator
from ocdsl.methods.method import Run
from ocdsl.model.expr import Array
from ocdsl.model.graph import ZERO
from ocdsl.model.model import Model
from ocdsl.results.solution import Solution, SolveError

_WORK, _SWEEP_WORK, _MOST_POLICIES = 3e10, 30_000, 5000  # the first two in entries
_NEGLIGIBLE = 1e-30  # a chance; KL control has them down to underflow
_EXACTLY = Iteration(True, lambda values: 0, _MOST_POLICIES, lambda count: None)


def criterion(built: Stage) -> Callable[[Mdp, Iteration], Answer]:
    discount = built.discount
    assert discount is not None
    if Feature.AVERAGE in features(built.model):
        return criteria.average
    return criteria.total if discount == 1 else lambda mdp, how: criteria.discounted(mdp, discount, how)


def solve(model: Model, options: IterationOptions, run: Run, *, evaluates: bool) -> Solution:
    built, first = steady(model), float(model.value(model.time.start))
    tabulator = Tabulator(built, options.threads, run)
    mdp = tabulator.mdp(first, shared=True)
    how = iteration(built, mdp, options, run, evaluates=evaluates)
    found = criterion(built)(mdp, how)
    if criterion(built) is criteria.total:
        refuse_endless_cost(built, mdp, found)
    starts, controls = best_start(built, found.values)[0], mdp.controls(found.policy)
    # Only the table shows every state's ties.
    shown = slice(0, mdp.size) if mdp.size <= MOST_TABLED else slice(starts[0], starts[0] + 1)
    part, ties = mdp.of_states(shown), np.ones(mdp.size, int)
    pair_values = found.pair_values(part, built.discount or 1, mdp.first[shown.start])
    tied = part.tied(pair_values, part.least(pair_values)[0], 2 * found.error)
    ties[shown] = np.maximum(np.bincount(part.state[tied], minlength=part.size), found.policy[shown] >= 0)
    rivals = part.control[tied & (part.state == starts[0] - shown.start)]
    names = [built.controls.shown(control) for control in rivals[:100] if control >= 0]
    figures = {"transitions": len(mdp.next), "iterations": found.iterations}
    plan = Plan(
        controls=controls[None],
        values=found.values[None] / built.money(first),
        ties=ties[None],
        objectives=found.values,
        error=found.error,
        terms=term_values(tabulator, controls, found.values),
        diagnostics=figures | ({"ties": names} if len(names) > 1 and len(starts) == 1 else {}),
    )
    return checked(solution(tabulator, plan), found, how)


def iteration(built: Stage, mdp: Mdp, options: IterationOptions, run: Run, *, evaluates: bool) -> Iteration:
    numbers, dearest = built.starts[:, 0].astype(int).ravel(), abs(mdp.cost).max(initial=0)

    def goal(values: Array) -> float:
        """An objective near zero is measured against the other values, and against the costs."""
        sizes = [abs(v[np.isfinite(v)]).max(initial=0) for v in (values[numbers], values)]
        return float((options.tol or 1e-6) * max(sizes[0], 1e-4 * sizes[1], 1e-7 * dearest))

    most = options.iterations or (_MOST_POLICIES if evaluates else int(_WORK / (len(mdp.next) + _SWEEP_WORK)))
    return Iteration(evaluates, goal, most, lambda count: run.progress("iterating", count, None))


def checked(answer: Solution, found: Answer, how: Iteration) -> Solution:
    if not found.error <= max(goal := how.goal(found.values), 1e-9 * abs(answer.objective)):
        message = f"after {found.iterations:,} iterations the error may be {found.error:.2g}"
        raise SolveError("not converged", f"{message}, but tol asks for {goal:.2g}", answer)
    return answer


def refuse_endless_cost(built: Stage, mdp: Mdp, found: Answer) -> None:
    """Undiscounted, a start from which no path ends has an infinite total, of one sign or the other."""
    if best_start(built, found.values)[2] == np.inf:
        rates = criteria.average(mdp, _EXACTLY)
        if (rate := best_start(built, rates.values)[2]) < np.inf:
            status = "unbounded" if rate < -rates.error else "infinite"
            raise SolveError(
                status, "no policy surely stops, and the total never settles; discount it, or use `average`"
            )


def term_values(tabulator: Tabulator, controls: Integers, values: Array) -> Array:
    """Of each term at each state, under a policy that has these values in all."""
    built, states = tabulator.stage, np.flatnonzero(np.isfinite(values))
    moving = [k for k, t in enumerate(built.terms) if {t.running, t.average, t.terminal} != {ZERO}]
    terms = np.zeros((len(built.terms), len(values)))
    if moving[1:]:
        taken = states, controls[states], float(built.model.value(built.model.time.start))
        costs, (begin, later, chance) = tabulator.term_costs(*taken), tabulator.moves(*taken)
        some = chance > _NEGLIGIBLE
        entries = np.append(0, some.cumsum())[begin], later[some], chance[some]
        for k in moving[1:]:
            chain = Mdp(firsts(states, len(values)), controls[states], costs[:, k].copy(), *entries)
            terms[k] = criterion(built)(chain, _EXACTLY).values
    with np.errstate(invalid="ignore"):
        terms[moving[:1]] = values - terms.sum(axis=0)
    return terms
