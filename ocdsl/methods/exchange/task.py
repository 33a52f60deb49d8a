"""The model as an agent meets it: what is hidden, what is seen, and what each step pays."""

import math
from dataclasses import dataclass, replace

from ocdsl.derive.structure import Feature, Unfit, admit, features
from ocdsl.methods.discrete.space import Space
from ocdsl.methods.sampling.plant import summed
from ocdsl.methods.simulation.scenario import substituted
from ocdsl.model.arrays import broadcast
from ocdsl.model.expr import Expr
from ocdsl.model.functionals import discounted, functionals, split
from ocdsl.model.graph import INF, ONE, ZERO, apply, substitute, symbol, where
from ocdsl.model.model import Distribution, Dynamics, Model, Quantity, Random, Set, State, Term
from ocdsl.model.rewrites import minimizing

ELAPSED = symbol("time before the action", "time")
_MEANINGLESS = (Feature.NO_OBJECTIVE, Feature.OBSERVATIONS, Feature.KL, Feature.VARIANCE, Feature.RISK)


@dataclass(frozen=True, eq=False)
class Task:
    """The model minimises one term. After its own states come the noises that were seen, and the unknowns."""

    model: Model
    seen: list[Quantity]  # with the time last, if it matters
    hidden: list[Expr]
    rate: float  # of the discount that was taken out of the costs, per unit of time


def refuse_meaningless(model: Model) -> None:
    admit(model, *(feature for feature in Feature if feature not in _MEANINGLESS))
    found = features(model)
    if model.endless and Feature.AVERAGE in found:
        assert model.objective is not None
        if model.stop or any(f.op != "average" for f in functionals(model.objective.value)):
            raise Unfit(found[Feature.AVERAGE][0], "an average stands beside a total or a stop")
        if split(model.objective.value).rest is not ZERO:
            raise Unfit(found[Feature.AVERAGE][0], "the objective is no mean of rewards")
    for feature in (Feature.NOT_ADDITIVE, Feature.ONCE_CONSTRAINT):
        if feature in found and model.endless and not model.stop:
            raise Unfit(found[feature][0], "this is settled when an episode ends, and none does")


def task(model: Model) -> Task:
    model, time = minimizing(model), model.time
    assert model.objective is not None
    value = _without_averages(model, model.objective.value)
    value, rate, timeless = _undiscounted(model, value)
    objective = replace(model.objective, value=value, terms=(Term("cost", value, model.objective.span),))
    others = replace(model, objective=None).expressions
    timed = not (model.endless and timeless) or any(time.symbol in e.symbols for e in others)
    timed |= bool(model.phases) or any(f.op == "at" for f in functionals(*others))
    clock = Quantity(time.symbol, Set(time.start, time.end, time.span, time.discrete), time.span)
    told = [n for n in model.noises if any(a.mentions("unknown") for a in n.law.arguments) and time.discrete]
    seen = [*(_snapped(model, state) for state in model.states), *(_last(model, noise) for noise in told)]
    hidden = {u.symbol: _constant(model, u) for u in model.unknowns}
    model = replace(model, states=(*seen, *hidden.values()), unknowns=(), objective=objective)
    model = substituted(model, {unknown: state.symbol for unknown, state in hidden.items()})
    return Task(model, [*seen, *[clock] * timed], [state.symbol for state in hidden.values()], rate)


def _without_averages(model: Model, value: Expr) -> Expr:
    length = ONE if model.endless else model.time.end - model.time.start
    averages = (f for f in functionals(value) if f.op == "average")
    value = substitute(value, {f: summed(model, f.args[0]) / length for f in averages})
    if model.endless and Feature.AVERAGE in features(model):  # a constant is then paid at every step
        parts = split(value)
        return summed(model, parts.running + parts.constant)
    return value


def _undiscounted(model: Model, value: Expr) -> tuple[Expr, float, bool]:
    """In the money of the action's time, if all the costs share a discount; and whether time is then gone."""
    parts, time = split(value), model.time.symbol
    if parts.rest is not ZERO or parts.waypoints:
        return value, 0, False
    charges = [parts.running, parts.terminal if model.stop or not model.endless else ZERO]
    found = [discounted(model, charge) or (ZERO, charge) for charge in charges]
    rates = {float(model.value(rate)) for rate, plain in found if plain is not ZERO}
    if len(rates) != 1 or not 0 < (rate := rates.pop()) < math.inf:
        return value, 0, not any(time in charge.symbols for charge in charges)
    running, terminal = (plain * apply("exp", own * (ELAPSED - time)) for own, plain in found)
    value = (
        summed(model, running) + apply("final", terminal) + apply("initial", parts.initial) + parts.constant
    )
    return value, rate, not any(time in plain.symbols for _, plain in found)


def _snapped(model: Model, state: State) -> State:
    """A sum of listed values, such as 0.1 + 0.2, becomes the member that it rounds to."""
    if state.set.members is None:
        return state
    space, step = Space(model, [state]), state.dynamics[0]
    number, inside = space.encode({state.symbol: step.rate})
    return replace(
        state, dynamics=(replace(step, rate=where(inside, space.decode(number)[state.symbol], step.rate)),)
    )


def _last(model: Model, noise: Random) -> State:
    law, zero = noise.law, broadcast(ZERO, noise.symbol.shape)
    counted = law.name == "bernoulli" or (law.name == "binomial" and law.arguments[0].constant)
    most = zero + 1 if law.name == "bernoulli" else law.arguments[0]
    values = Set(zero, most, noise.span, integer=True) if counted else _anything(noise)
    name = symbol(f"last {noise.symbol.name}", "state", zero.shape)
    return _state(model, name, values, zero, noise.symbol)


def _constant(model: Model, unknown: Random) -> State:
    name = symbol(f"hidden {unknown.symbol.name}", "state", unknown.symbol.shape)
    rate = name if model.time.discrete else broadcast(ZERO, name.shape)
    return _state(model, name, _anything(unknown), unknown.law, rate)


def _anything(like: Random) -> Set:
    return Set(broadcast(-INF, like.symbol.shape), broadcast(INF, like.symbol.shape), like.span)


def _state(model: Model, name: Expr, values: Set, start: Expr | Distribution, rate: Expr) -> State:
    dynamics = Dynamics(rate, broadcast(ZERO, name.shape), values.span)
    return State(name, values, values.span, start, None, (dynamics,) * max(1, len(model.phases)))
