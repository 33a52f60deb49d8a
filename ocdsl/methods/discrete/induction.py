"""`dp` on finite states, controls and noises: Bellman's recursion, exactly."""

import numpy as np

from ocdsl.derive.structure import Feature, Unfit, features
from ocdsl.methods.discrete import DpOptions
from ocdsl.methods.discrete.answer import MOST_TABLED, Plan, best_start, solution
from ocdsl.methods.discrete.bellman import backed_up
from ocdsl.methods.discrete.stage import Stage, stage
from ocdsl.methods.discrete.tabulation import Tabulator
from ocdsl.methods.method import Run
from ocdsl.model.errors import ProblemError
from ocdsl.model.expr import Array
from ocdsl.model.graph import ZERO, apply
from ocdsl.model.model import Model
from ocdsl.results.solution import Solution
from ocdsl_grammar import Diagnostic

_MOST_ENTRIES = 2 * 10**8  # of the tables


def fit(model: Model) -> Stage:
    built = stage(model)
    if model.endless:
        raise Unfit(model.time.span, Feature.ENDLESS.value)
    if Feature.AVERAGE in features(model):
        raise Unfit(
            features(model)[Feature.AVERAGE][0], "the average is over a finite horizon; write it as a total"
        )
    if (entries := built.states.size * float(model.value(model.time.end - model.time.start))) > _MOST_ENTRIES:
        raise Unfit(model.time.span, f"tables for {entries:.3g} states and times need {entries / 4e7:.3g} GB")
    return built


def solve(model: Model, options: DpOptions, run: Run) -> Solution:
    built = fit(model)
    first, last = (int(model.value(end)) for end in (model.time.start, model.time.end))
    steps, steady = last - first, built.discount is not None
    tabulator = Tabulator(built, options.threads, run, 1 if steady else steps)
    values = np.empty((steps + 1, built.states.size))
    controls, ties = (np.full((max(steps, 1), built.states.size), -1, np.int32) for _ in range(2))
    values[steps], reach = due(built, last), 0.0
    once = tabulator.mdp(first, shared=True) if steady and steps else None
    # Ties show in the table, which for a large problem holds only the first time.
    tabled, rivals = values[1:].size <= MOST_TABLED, np.zeros(0, int)
    for step in reversed(range(steps)):
        run.progress("going backwards", steps - step, steps)
        mdp, scale = once or tabulator.mdp(first + step, shared=True), (built.discount or 1) ** step
        if tabled or tabulator.small or not step or scale < 1e-100:
            mdp = mdp.scaled(scale)
            pair_values = mdp.pair_values(values[step + 1])
            least = mdp.least(pair_values)[0]
            best = mdp.tied(pair_values, least)
            pairs, ties[step] = mdp.first_of(best), np.bincount(mdp.state[best], minlength=mdp.size)
        else:
            pairs = np.full(mdp.size, -1, np.int64)
            least = scale * backed_up(mdp, 1, values[step + 1] / scale, pairs, 0)
            least[pairs < 0] = np.inf
        values[step], controls[step] = least + due(built, first + step), mdp.controls(pairs)
        reach += float(abs(values[step][np.isfinite(values[step])]).max(initial=0))
    if steps and len(states := best_start(built, values[0])[0]) == 1:
        rivals = mdp.control[best & (mdp.state == states[0])]
    money = built.money(first + np.arange(steps + 1.0))[:, None]
    error = reach * built.rounding
    figures = {"ties": [built.controls.shown(control) for control in rivals]} if len(rivals) > 1 else {}
    return solution(tabulator, Plan(controls, values / money, ties, values[0], error, diagnostics=figures))


def due(built: Stage, time: int) -> Array:
    """What each state is charged for being there at this time."""
    model = built.model
    charges = [built.required.waypoints, *(term.waypoints for term in built.terms)]
    now = [charge for each in charges for when, charge in each.items() if model.value(when) == time]
    if time == model.value(model.time.end):
        now += [built.entry, built.required.terminal, *(term.terminal for term in built.terms)]
    costs = built.at_states(apply("add", ZERO, *now), time)
    forbidden = (
        built.at_states(built.entry, time) > 0 if np.isnan(costs).any() else np.zeros(len(costs), bool)
    )
    for state in np.flatnonzero(np.isnan(costs) & ~forbidden)[:1]:
        assert model.objective is not None
        message = f"the cost is undefined at {model.time.symbol.name} = {time}, {built.states.shown(state)}"
        raise ProblemError.at(
            model.source, Diagnostic(model.objective.span, message, "rule that out with a `require`")
        )
    return np.where(forbidden, np.inf, costs)
