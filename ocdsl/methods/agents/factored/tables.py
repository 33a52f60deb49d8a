"""Each part's moves and own costs as arrays, by NumPy, so that nothing waits for a compiler."""

from collections.abc import Sequence

import numpy as np

from ocdsl.derive.factors import own_costs
from ocdsl.derive.factors.graph import Integers
from ocdsl.methods.agents.factored.team import Member, Team
from ocdsl.methods.agents.factored.walker import Moves, Walker
from ocdsl.methods.discrete.stage import OUTCOME, PAIR
from ocdsl.methods.sampling.walls import confined
from ocdsl.model.errors import ProblemError
from ocdsl.model.evaluate import Evaluator
from ocdsl.model.expr import Array, Expr
from ocdsl.model.flat import flatten, size, unflatten
from ocdsl.model.graph import ONE, ZERO, apply, combine, const, substitute, substitute_all
from ocdsl_grammar import Diagnostic, Span


def walkers(team: Team) -> list[Walker]:
    model, (*steps, last) = team.model, team.times
    running = [term.running for term in team.terms]
    timed = [*running, *(c.condition for c in model.constraints), *(s.dynamics[0].rate for s in model.states)]
    timed += [argument for noise in model.noises for argument in noise.law.arguments]
    if any(model.time.symbol in e.symbols for e in timed):
        moves = [_moves(team, time) for time in steps]
    else:
        moves = [_moves(team, steps[0])] * len(steps) if steps else []
    dues = [_dues(team, time) for time in (*steps, last)]
    return [
        Walker(member.states, [step[k] for step in moves], [due[k] for due in dues], team.price)
        for k, member in enumerate(team.members)
    ]


def start(member: Member) -> Array:
    values = [confined(s, s.start) for s in member.model.states if isinstance(s.start, Expr)]
    return flatten(member.model.value, values)


def outcomes(member: Member, time: float, numbers: Integers) -> Array:
    """The part's flat noise at each of these states and each outcome, which moves faster."""
    return flatten(_at(member, time, numbers), [member.stage.point[w] for w in member.model.w])


def _at(member: Member, time: float, numbers: Integers) -> Evaluator:
    count, model = member.stage.outcomes.size, member.model
    pairs, drawn = numbers.repeat(count), np.tile(np.arange(count), len(numbers))
    return model.at({model.time.symbol: time, PAIR: pairs, OUTCOME: drawn})


def _moves(team: Team, time: int) -> list[Moves]:
    model, found = team.model, []
    costs = [np.zeros((len(team.terms), 1))] * len(team.members)
    if any(term.running is not ZERO for term in team.terms):
        values = [
            np.hstack(
                [m.states.repeat(m.stage.outcomes.size, 0), outcomes(m, time, np.arange(len(m.states)))]
            )
            for m in team.members
        ]
        places = [np.append(part.states, size(model.x) + part.noises) for part in team.parts.each]
        costs = _own(team, time, [term.running for term in team.terms], [*model.x, *model.w], places, values)
    for member, charged in zip(team.members, costs, strict=True):
        stage, at = member.stage, _at(member, time, np.arange(len(member.states)))
        onward, inside = stage.arrival
        entry, *acts = substitute_all([stage.entry, *stage.acts], stage.point)
        shape = (len(member.states), stage.outcomes.size)
        chance, here = at(stage.chance).reshape(shape), (at(entry) == 0).reshape(shape)
        for state in np.flatnonzero(here[:, 0] & ~(abs(chance.sum(axis=1) - 1) < 1e-9))[:1]:
            message = f"the chances are not a law at {stage.states.shown(state)}"
            raise _fault(team, model.noises[0].span, message, "they must be 0 or more, and add up to 1")
        open_ = here & (chance > 0) & (at(combine("and", [ONE, inside, *acts])) != 0).reshape(shape)
        cost = _defined(team, np.where(open_.ravel(), charged, 0)).reshape(-1, *shape)
        weights = np.where(open_, np.log(np.where(open_, chance, 1)) - cost.sum(axis=0) / team.price, -np.inf)
        numbers = np.where(open_, at(onward).reshape(shape), 0).astype(np.intp)
        found.append(Moves(numbers, weights, np.where(cost < np.inf, cost, 0)))
    return found


def _dues(team: Team, time: int) -> list[Array]:
    """A state that is not allowed costs infinity in the first term."""
    model, found = team.model, []

    def due(by_time: Sequence[tuple[Expr, Expr]]) -> Expr:
        return apply("add", ZERO, *(charge for when, charge in by_time if model.value(when) == time))

    charges = [due(list(term.waypoints.items())) for term in team.terms]
    places, values = [part.states for part in team.parts.each], [member.states for member in team.members]
    for member, cost in zip(team.members, _own(team, time, charges, model.x, places, values), strict=True):
        stage, own = member.stage, member.model
        bars = stage.entry + due(list(stage.required.waypoints.items()))
        barred = own.at({own.time.symbol: time, **unflatten(own.x, member.states)})(bars) != 0
        found.append(_defined(team, np.where(barred, np.inf, cost)))
    return found


def _own(
    team: Team,
    time: int,
    charges: Sequence[Expr],
    symbols: Sequence[Expr],
    places: Sequence[Integers],
    values: Sequence[Array],
) -> list[Array]:
    """For each part, by charge and value."""
    if all(charge is ZERO for charge in charges):
        return [np.broadcast_to(0.0, (len(charges), len(rows))) for rows in values]
    now = [substitute(charge, {team.model.time.symbol: const(time)}) for charge in charges]
    costs = own_costs(team.model, now, symbols, places, values)
    return [costs[:, k, : len(rows)] for k, rows in enumerate(values)]


def _defined(team: Team, costs: Array) -> Array:
    if not (costs > -np.inf).all():
        span, message = (team.model.objective or team.model.time).span, "a cost is not a number at some state"
        raise _fault(team, span, message, "guard it with 'if', or rule the state out with 'require'")
    return costs


def _fault(team: Team, span: Span, message: str, fix: str) -> ProblemError:
    return ProblemError.at(team.model.source, Diagnostic(span, message, fix))
