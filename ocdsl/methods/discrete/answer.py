"""A policy on a finite problem as a Solution: its tables, and the law of its paths."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ocdsl.methods.discrete.mdp import Integers
from ocdsl.methods.discrete.space import looked_up
from ocdsl.methods.discrete.stage import Stage
from ocdsl.methods.discrete.tabulation import Tabulator
from ocdsl.model.errors import ProblemError
from ocdsl.model.expr import Array, Expr
from ocdsl.model.flat import by_name, flatten, size
from ocdsl.model.graph import NAN, ZERO, apply, indices, tabulate, where
from ocdsl.results.formulas import Formula, as_params
from ocdsl.results.solution import Solution, SolveError

_SHOWN_STEPS, _FOLLOWED = 100, 1e6  # of a path with no end: steps, and states over all of them
MOST_TABLED = 10**5  # rows
_MOST_ARROWS = 4096


@dataclass(frozen=True)
class Plan:
    """Rows are the times from the first on; a single row holds at all times."""

    controls: Integers  # by time and state: a control's number, or -1
    values: Array  # by time and state, in the money of that time
    ties: Integers  # likewise: how many controls are equally good
    objectives: Array  # from each state at the start, without the `initial` terms and the constants
    error: float
    terms: Array | None = None  # by term and state; if left out, they are summed along the path
    diagnostics: Mapping[str, Any] = field(default_factory=dict)


def solution(tabulator: Tabulator, plan: Plan) -> Solution:
    stage, model = tabulator.stage, tabulator.stage.model
    assert model.objective is not None
    first = float(model.value(model.time.start))
    states, chances, objective = best_start(stage, plan.objectives)
    constants = flatten(model.value, [term.constant for term in stage.terms])
    if not objective < np.inf:
        raise SolveError("infeasible", "from the start, every policy may break a constraint or cost infinity")
    if objective == -np.inf:
        raise SolveError("unbounded", "some policy has a cost of minus infinity")
    path = _Path(tabulator, plan, states, chances)
    terms = path.terms if plan.terms is None else plan.terms[:, states] @ chances
    terms = (
        terms
        + constants
        + np.array([stage.at_states(t.initial, first, states) @ chances for t in stage.terms])
    )
    terms = terms if len(terms) > 1 else objective + constants
    control = _controls(stage, plan.controls[0, states])
    alike = bool((control == control[0]).all() or len(states) == 1)
    start = stage.controls.named(control[0]) if alike else by_name(model.u, path.means[0, size(model.x) :])
    labelled: dict[str, float] = {}
    for term, value in zip(model.objective.terms, terms, strict=True):
        labelled[term.label] = labelled.get(term.label, 0) + float(value)
    return Solution(
        objective=objective + constants.sum(),
        error=plan.error,
        t=np.arange(len(path.means), dtype=float) + first,
        trajectory=by_name([*model.x, *model.u], path.means),
        sd=by_name(model.x, path.spreads) if path.spreads.any() else {},
        control=start,
        control_error={u.name: np.zeros(u.shape) for u in model.u},
        terms=labelled,
        table=_table(stage, plan),
        diagnostics={"states": stage.states.size, "controls": stage.controls.size, **plan.diagnostics},
        notes=()
        if alike
        else ("The start is random, so the control at the start is its mean over the starts.",),
        feedback=_policy(stage, plan.controls),
        cost_to_go=by_state(stage, plan.values),
        sketch=_steps(tabulator, plan, first),
    )


def _steps(tabulator: Tabulator, plan: Plan, time: float) -> dict[str, Any]:
    """On a small grid in the plane: the mean of the first step from each state, and which can be entered."""
    space = tabulator.stage.states
    if size(space.symbols) != 2 or space.size > _MOST_ARROWS or not len(plan.controls):
        return {}
    x, steps = space.values(np.arange(space.size)), np.zeros((space.size, 2))
    acting = np.flatnonzero((plan.controls[0] >= 0) & np.isfinite(plan.values[0]))
    begin, later, odds = tabulator.moves(acting, plan.controls[0, acting], time)
    earlier = np.repeat(acting, np.diff(begin))
    np.add.at(steps, earlier, odds[:, None] * (x[later] - x[earlier]))
    if not (tabulator.small and tabulator.stage.model.endless and tabulator.stage.controls.size > 1):
        return {"steps": steps}
    pairs, entered = np.arange(tabulator.pairs), np.zeros(space.size, bool)
    with suppress(ProblemError):  # a chosen law has no chances where no path can go
        rows = tabulator.rows(pairs, time)
        moving = rows.next != (pairs // tabulator.stage.controls.size)[:, None]
        entered[rows.next[moving & (rows.chance > 0) & (rows.costs[:, -1:] == 0) & (rows.next >= 0)]] = True
    return {"steps": steps} | ({"entered": entered} if entered.any() else {})


def best_start(stage: Stage, objectives: Array) -> tuple[Integers, Array, float]:
    """The states that can come first, their chances, and the objective without its constants."""
    numbers, chances = stage.starts[:, 0].astype(int), stage.starts[:, 1]
    opening = apply("add", stage.required.initial, *(term.initial for term in stage.terms))
    costs = stage.at_states(
        opening, float(stage.model.value(stage.model.time.start)), numbers.ravel().clip(0)
    )
    with np.errstate(invalid="ignore"):
        costs = np.where(numbers < 0, np.inf, objectives[numbers] + costs.reshape(numbers.shape))
        means = np.where(chances > 0, chances * costs, 0).sum(axis=1)
    best = int(np.nan_to_num(means, nan=np.inf, posinf=np.inf, neginf=-np.inf).argmin())
    return numbers[best, chances[best] > 0], chances[best, chances[best] > 0], float(means[best])


class _Path:
    """The law of the state, carried forward on the states that have any chance."""

    def __init__(self, tabulator: Tabulator, plan: Plan, states: Integers, chances: Array) -> None:
        stage, model = tabulator.stage, tabulator.stage.model
        first, last = (float(model.value(end)) for end in (model.time.start, model.time.end))
        self.terms, rested = np.zeros(len(stage.terms)), np.zeros((2, size(model.x)))
        means, squares, followed = [], [], 0
        for step in range(_SHOWN_STEPS + 1 if model.endless else int(last - first) + 1):
            time, x = first + step, stage.states.values(states)
            controls = plan.controls[min(step, len(plan.controls) - 1), states]
            acting = (controls >= 0) & (time < last)
            u = chances[acting] @ _controls(stage, controls[acting]) / (chances[acting].sum() or np.nan)
            means.append(np.append(rested[0] + chances @ x, u))
            squares.append(rested[1] + chances @ x**2)
            for k, term in enumerate(stage.terms):
                due = [charge for when, charge in term.waypoints.items() if model.value(when) == time]
                due += [term.terminal] * (time == last)
                self.terms[k] += (
                    stage.at_states(apply("add", ZERO, *due), time, states) @ chances if due else 0
                )
            followed += len(states) * model.endless
            if time == last or followed > _FOLLOWED:
                break
            if plan.terms is None and len(stage.terms) > 1:
                self.terms += chances @ tabulator.term_costs(states, controls, time)
            begin, later, odds = tabulator.moves(states, controls, time)
            stopped, flows = np.diff(begin) == 0, np.repeat(chances, np.diff(begin)) * odds
            rested += [chances[stopped] @ x[stopped], chances[stopped] @ x[stopped] ** 2]
            states, chances = _gathered(later, flows)
            if not len(states):
                break
        self.means = np.array(means)
        variances = np.array(squares) - self.means[:, : size(model.x)] ** 2
        self.spreads = np.sqrt(np.where(variances > 1e-13 * np.array(squares), variances, 0))


def _gathered(states: Integers, chances: Array) -> tuple[Integers, Array]:
    """Each state that has any chance, once."""
    if len(states) and 20 * len(states) > np.ptp(states):
        distinct, places = np.arange(states.min(), states.max() + 1), states - states.min()
    else:
        distinct, places = np.unique(states.astype(np.int64), return_inverse=True)
    sums = np.bincount(places, chances, len(distinct)).astype(float)
    return distinct[sums > 0], sums[sums > 0]


def _controls(stage: Stage, numbers: Integers) -> Array:
    return np.where(numbers[:, None] >= 0, stage.controls.values(numbers.clip(0)), np.nan)


def _table(stage: Stage, plan: Plan) -> dict[str, Array]:
    """Every time if that is not too many rows, or else the first."""
    model, count = stage.model, stage.states.size
    if count > MOST_TABLED:
        return {}
    times = len(plan.controls) if count * len(plan.controls) <= MOST_TABLED else 1
    step, state = np.divmod(np.arange(times * count), count)
    columns = {} if model.endless else {model.time.symbol.name: model.value(model.time.start) + step}
    columns |= stage.states.named(stage.states.values(state))
    columns |= stage.controls.named(_controls(stage, plan.controls[step, state]))
    return columns | {"(value)": plan.values[step, state], "(ties)": plan.ties[step, state].astype(float)}


def by_state(stage: Stage, entries: Array) -> Formula:
    """A look-up in a table by time and state, which may have one further axis. NaN off the states' sets."""
    return _looking_up(stage, entries, lambda entry: [entry], scalar=entries.ndim == 2)


def _policy(stage: Stage, controls: Integers) -> Formula:
    def decoded(number: Expr) -> list[Expr]:
        return [where(apply("le", 0, number), value, NAN) for value in stage.controls.decode(number).values()]

    return _looking_up(stage, controls, decoded, scalar=False)


def _looking_up(
    stage: Stage, entries: Array | Integers, read: Callable[[Expr], list[Expr]], *, scalar: bool
) -> Formula:
    model, further = stage.model, indices(entries.shape[2:])
    named, params = as_params("table", entries=np.asarray(entries, float))
    number, inside = stage.states.encode({x: x for x in model.x})
    entry = looked_up(
        named["entries"], model.time.symbol - model.time.start, number, *(k - 1 for k in further)
    )
    outputs = [where(inside, value, NAN) for value in read(tabulate(further, entry))]
    return Formula.of(outputs, model.time.symbol, model.x, {**model.param_values, **params}, scalar=scalar)
