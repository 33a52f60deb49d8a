"""`kl`: the best laws, and then the paths under them."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from ocdsl.derive.structure import Feature, features
from ocdsl.methods.discrete import IterationOptions
from ocdsl.methods.discrete.answer import Plan, best_start, by_state, solution
from ocdsl.methods.discrete.induction import due
from ocdsl.methods.discrete.iteration import checked, iteration, refuse_endless_cost, term_values
from ocdsl.methods.discrete.kl import endless
from ocdsl.methods.discrete.kl.choice import Choice, choice
from ocdsl.methods.discrete.kl.soft import Softness
from ocdsl.methods.discrete.mdp import Integers, Mdp
from ocdsl.methods.discrete.space import Space
from ocdsl.methods.discrete.tabulation import Tabulator
from ocdsl.methods.method import Run
from ocdsl.model.errors import ProblemError
from ocdsl.model.expr import Array
from ocdsl.model.flat import unflatten
from ocdsl.model.model import Model
from ocdsl.results.solution import Solution
from ocdsl_grammar import Diagnostic

_SHOWN = 64  # outcomes in the table


@dataclass(frozen=True)
class _Best:
    """By time and state."""

    controls: Integers
    laws: Array
    values: Array  # in the objective's money
    error: float
    check: Callable[[Solution], Solution] = lambda answer: answer


def solve(model: Model, options: IterationOptions, run: Run) -> Solution:
    built = choice(model)
    best = _stationary(built, options, run) if model.endless else _backwards(built, options, run)
    drawn, times = built.drawn(best.laws), model.value(model.time.start) + np.arange(len(best.values))
    tabulator = Tabulator(drawn, options.threads, run)
    values = best.values / built.picked.money(times)[:, None]
    plan = Plan(best.controls, values, np.ones_like(best.controls), best.values[0], best.error)
    if model.endless:
        plan = replace(plan, terms=term_values(tabulator, best.controls[0], best.values[0]))
    return best.check(_with_laws(built, best, solution(tabulator, plan)))


def _backwards(built: Choice, options: IterationOptions, run: Run) -> _Best:
    picked, model, count = built.picked, built.model, built.outcomes.size
    first, last = (int(model.value(end)) for end in (model.time.start, model.time.end))
    steps, size = last - first, picked.states.size
    tabulator = Tabulator(picked, options.threads, run, 1 if picked.discount else steps)
    values, laws = np.empty((steps + 1, size)), np.zeros((max(steps, 1), size, count))
    controls = np.full(laws.shape[:2], -1)
    values[steps], once = due(picked, last), _mdp(built, tabulator, first) if picked.discount else None
    for step in reversed(range(steps)):
        run.progress("going backwards", steps - step, steps)
        mdp = once.scaled((picked.discount or 1) ** step) if once else _mdp(built, tabulator, first + step)
        soft = _softness(built, first + step)
        group_values, chances = soft.minima(mdp, mdp.pair_values(values[step + 1]))
        least, policy = mdp.least(group_values)
        values[step], laws[step] = least + due(picked, first + step), soft.laws(mdp, chances, policy)
        controls[step] = mdp.controls(policy) // count
    reach = np.where(np.isfinite(values), abs(values), 0).max(axis=1).sum()
    return _Best(
        controls, laws, values, picked.rounding * (reach + steps * _softness(built, first).prices.max())
    )


def _stationary(built: Choice, options: IterationOptions, run: Run) -> _Best:
    picked, first = built.picked, float(built.model.value(built.model.time.start))
    mdp, soft = _mdp(built, Tabulator(picked, options.threads, run), first), _softness(built, first)
    how, discount = iteration(picked, mdp, options, run, evaluates=True), picked.discount or 1
    if Feature.AVERAGE in features(built.model):
        found = endless.average(mdp, soft, replace(how, goal=lambda values: 1e-5 * how.goal(values)))
    elif discount < 1:
        found = endless.discounted(mdp, soft, discount, how)
    else:
        found = endless.total(mdp, soft, how)
        refuse_endless_cost(picked, mdp, found)
    chances = soft.minima(mdp, found.pair_values(mdp, discount))[1]
    controls, laws = mdp.controls(found.policy) // soft.outcomes, soft.laws(mdp, chances, found.policy)
    return _Best(
        controls[None], laws[None], found.values[None], found.error, lambda s: checked(s, found, how)
    )


def _mdp(built: Choice, tabulator: Tabulator, time: float) -> Mdp:
    """With one pair for each way to stop, since no outcome is drawn there."""
    if built.unchecked:
        Tabulator(built.unchecked, tabulator.threads).mdp(time)
    mdp = tabulator.mdp(time)
    return mdp.only(np.flatnonzero(~mdp.stops | (mdp.control.clip(0) % built.outcomes.size == 0)))


def _softness(built: Choice, time: float) -> Softness:
    prices = built.picked.at_states(built.divergence.price, time)
    for state in np.flatnonzero(prices < 0)[:1]:
        message = f"the price of 'kl' is negative at {built.picked.states.shown(state)}"
        raise ProblemError.at(
            built.model.source, Diagnostic(built.divergence.span, message, "it must be a cost")
        )
    return Softness(built.outcomes.size, np.fmax(prices, 1e-300))


def _with_laws(built: Choice, best: _Best, answer: Solution) -> Solution:
    """The laws stand beside the controls, under their noises' names."""
    model, picked = built.model, built.picked
    states, chances, _ = best_start(picked, best.values[0])
    point = {model.time.symbol: model.value(model.time.start)}
    point |= unflatten(model.x, picked.states.values(states[:1])[0])
    point |= unflatten(model.u, Space(model, model.controls).values(best.controls[0, states[:1]].clip(0))[0])
    outcomes = built.values(point)
    name = f"p({', '.join(outcomes)})"
    laws = np.where(best.laws.any(axis=2, keepdims=True), best.laws, np.nan)
    table = {column: values for column, values in answer.table.items() if column != "(ties)"}
    if table and built.outcomes.size <= _SHOWN:
        table[name] = laws.reshape(-1, built.outcomes.size)[: len(table["(value)"])]
    function = by_state(picked, laws)
    return replace(
        answer,
        control={**answer.control, name: chances @ best.laws[0, states]},
        control_error={**answer.control_error, name: np.zeros(built.outcomes.size)},
        table=table,
        diagnostics={**answer.diagnostics, "outcomes": outcomes},
        feedback=answer.feedback if model.u else function,
        chosen_law=function,
    )
