"""Bounds on all that an endless problem can cost from some step on, whatever has been learned by then."""

from dataclasses import replace

import numpy as np

from ocdsl.derive.belief.counts import betas_of
from ocdsl.derive.belief.hypotheses import as_choices
from ocdsl.derive.belief.rewriting import new_state, replaced, with_arguments
from ocdsl.derive.structure import Unfit, cost
from ocdsl.methods.belief.stepper import Stepper
from ocdsl.methods.discrete.space import Space
from ocdsl.model.arrays import broadcast
from ocdsl.model.calculus import degree
from ocdsl.model.graph import ONE, ZERO, substitute, symbol, table
from ocdsl.model.model import Model

_MOST_PAIRS = 2 * 10**6


def tail(model: Model) -> tuple[float, float]:
    """From the cheapest and the dearest step, over all states, controls and values of the unknowns."""
    assert model.objective is not None
    stepper = Stepper(known := _with_unknowns_as_states(model))
    try:
        space = Space(known, known.states)
    except Unfit as unfit:
        raise Unfit(unfit.span, f"{unfit.reason}, so nothing bounds the cost of an endless horizon") from None
    shape = (Space(known, model.states).size, -1, len(stepper.controls))
    if (pairs := space.size * shape[2]) > _MOST_PAIRS:
        raise Unfit(model.time.span, f"the states, controls and unknowns have {pairs:.3g} joint values")
    state, control = np.divmod(np.arange(pairs), shape[2])
    x, entry = space.values(state), stepper.stage.entry
    step = stepper(x, control, stepper.first)
    costs, discount, safe = step.costs.sum(axis=1), stepper.stage.discount or 1, step.allowed.copy()
    safe[step.pair[stepper.at(step.next, stepper.first)(entry) > 0]] = False
    safe |= stepper.at(x, stepper.first)(entry) > 0
    goes = step.allowed[step.pair]
    charges, ends = step.charges.sum(axis=1)[goes], costs[step.allowed & step.stops]
    least, most = (
        # With no discount, steps that cost something make up an infinite sum.
        charge / (1 - discount) if discount < 1 else charge and charge * np.inf
        for charge in (charges.min(initial=np.inf), charges.max(initial=-np.inf))
    )
    least, most = ends.min(initial=least), ends.max(initial=most)
    most = most if np.any(safe.reshape(shape).all(axis=1), axis=1).all() else np.inf
    if least == -np.inf or (most == np.inf and not model.stop):
        reason = "a constraint may leave no way on" if discount < 1 else "there is no discount"
        raise Unfit(model.objective.span, f"{reason}, so nothing bounds the cost of an endless horizon")
    return float(least), float(most)


def _with_unknowns_as_states(model: Model) -> Model:
    """A chance is 0 or 1 in the cost, where its extremes lie, and a half in laws, so that all can happen."""
    assert model.objective is not None
    betas = betas_of(model)
    parts = cost(model)
    for unknown in betas:
        if degree(parts.running + parts.terminal, [unknown.symbol]) > 1:
            raise Unfit(
                model.objective.span,
                f"time has no end, and the cost is not linear in '{unknown.symbol.name}'",
            )
    halves = {u.symbol: broadcast(ONE / 2, u.symbol.shape) for u in betas}
    noises = [replace(n, law=with_arguments(n.law, lambda a: substitute(a, halves))) for n in model.noises]
    model = replace(model, noises=tuple(noises))
    finite = as_choices(replace(model, unknowns=tuple(u for u in model.unknowns if u not in betas))).unknowns
    values = {u: np.array([0.0, 1]) for u in betas} | {
        u: np.unique(model.value(u.law.arguments[0])) for u in finite
    }
    used = {s for e in model.expressions for s in e.symbols}
    states = {}
    for k, (unknown, members) in enumerate(values.items()):
        if unknown.symbol in used or not k:
            name = symbol(unknown.symbol.name, "state", unknown.symbol.shape)
            state = new_state(name, unknown, ZERO, name)
            states[unknown.symbol] = replace(state, set=replace(state.set, members=table(members)))
    known = replaced(model, {unknown: state.symbol for unknown, state in states.items()})
    return replace(known, states=(*known.states, *states.values()), unknowns=())
