"""What can be told about a state before an action is taken there. All of it is graph."""

import math
from collections.abc import Collection
from contextlib import suppress

from ocdsl.derive.structure import Unfit, cost
from ocdsl.methods.discrete.outcomes import Outcomes, joint
from ocdsl.methods.discrete.stage import OUTCOME, stage
from ocdsl.methods.exchange.coding import Positions, is_finite
from ocdsl.methods.sampling.walls import confined, infinite, inside_bounds
from ocdsl.methods.simulation.scenario import slack
from ocdsl.model.arrays import reduce_all
from ocdsl.model.conditions import relaxed
from ocdsl.model.expr import Expr, postorder
from ocdsl.model.graph import ONE, ZERO, apply, combine, substitute, substitute_all
from ocdsl.model.model import Model

MOST_TRIED = 2**16  # actions × outcomes, for one mask


def stays(model: Model) -> list[Expr]:
    """What the states must keep to, whatever is chosen."""
    sets = [
        Positions(model, [s]).encoded()[1]
        if is_finite(model, s)
        else relaxed(inside_bounds(model, s), slack(model))
        for s in model.states
    ]
    return [*sets, *(test for test in _tests(model) if not test.mentions("control", "noise"))]


def stopped(model: Model) -> Expr:
    """Whether the process stops, whatever is chosen."""
    parts = (
        postorder(model.stop.condition, children=lambda e: e.args if e.op == "or" else ())
        if model.stop
        else ()
    )
    return combine("or", [ZERO, *(part for part in parts if not part.mentions("control", "noise"))])


def lawful(model: Model) -> Expr:
    """Whether the chances that the path decides are probabilities."""
    tests = [ONE]
    for law in (noise.law for noise in model.noises if not noise.law.arguments[-1].constant):
        if law.name in ("choice", "bernoulli", "binomial"):
            chances = law.arguments[-1]
            tests.append(reduce_all("all", apply("le", apply("abs", chances - 0.5), 0.5 + 1e-9)))
        if law.name == "choice":
            draws = chances.size // chances.shape[-1]
            tests.append(apply("le", apply("abs", reduce_all("sum", chances) - draws), 1e-9 * draws))
    return combine("and", tests)


def allowed(model: Model, hidden: Collection[Expr], actions: int) -> tuple[Expr, int]:
    """Whether a control is safe for one step under the outcome OUTCOME, and how many outcomes there are.

    A test is left out if it would give away an unknown, or needs outcomes that cannot be listed.
    """
    tests = [test for test in _tests(model) if test.mentions("control", "noise")]
    tests.append(apply("not", infinite(model, cost(model).running)))
    if model.time.discrete:
        after = {s.symbol: confined(s, s.dynamics[0].rate) for s in model.states}
        tests += substitute_all(stays(model), after | {model.time.symbol: model.time.symbol + 1})
    tests = [test for test in tests if test.symbols.isdisjoint(hidden)]
    outcomes = _outcomes(model) if any(test.mentions("noise") for test in tests) else None
    stops = model.stop.condition if model.stop and model.stop.condition.symbols.isdisjoint(hidden) else ZERO
    if outcomes is None or outcomes.size * actions > MOST_TRIED:
        return apply("or", stops, combine("and", [ONE, *(t for t in tests if not t.mentions("noise"))])), 1
    values, chances = outcomes.decode(OUTCOME)
    never = apply("le", joint([chance for chance in chances if chance.symbols.isdisjoint(hidden)]), 0)
    return combine("or", [stops, never, substitute(combine("and", tests), values)]), outcomes.size


def _tests(model: Model) -> list[Expr]:
    return [relaxed(c.condition, slack(model)) for c in model.constraints if not c.once]


def _outcomes(model: Model) -> Outcomes | None:
    with suppress(Unfit):
        return stage(model).outcomes
    with suppress(Unfit):
        laws = {noise.symbol: noise.law for noise in model.noises}
        return Outcomes(laws, lambda e: float(model.value(e)) if e.constant else math.inf)
    return None
