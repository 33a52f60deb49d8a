"""Agents: independent parts that must each end on one of a few targets."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray

from ocdsl.derive.factors import EndCost, FactorGraph
from ocdsl.derive.parts import Kind, Parts, independent_parts
from ocdsl.derive.parts.summands import moving, summands
from ocdsl.derive.parts.tracing import BUDGET, Ints, TooLarge, Tracer
from ocdsl.derive.probes import probes
from ocdsl.derive.structure import Feature, Unfit, admit, cost
from ocdsl.derive.temperature import linearly_solvable
from ocdsl.model.arrays import entries
from ocdsl.model.conditions import relations
from ocdsl.model.expr import Array, Expr, postorder
from ocdsl.model.flat import flatten, size, unflatten
from ocdsl.model.functionals import functionals, split
from ocdsl.model.graph import INF, ONE, ZERO, apply, get, opened, reduce, substitute, table, where
from ocdsl.model.model import Constraint, Model, Term
from ocdsl.model.rewrites import minimizing
from ocdsl_grammar.diagnostics import Span

_MOST_TARGETS, _MOST_STATES, _MOST_CONTROLS = 10_000, 64, 16  # of one agent
_LOGIC = ("and", "or", "all", "any")


@dataclass(frozen=True, eq=False)
class Team:
    """Agents with one model."""

    kind: Kind
    fixed: Ints  # the positions in an agent's state that its target fixes
    targets: Array  # (members, targets, fixed); an agent with nothing fixed has one target
    allowed: NDArray[np.bool_]  # (members, targets)
    end_cost: Expr  # an agent's own: the terms that hold a state that no target fixes


@dataclass(frozen=True, eq=False)
class Agents:
    model: Model
    parts: Parts
    teams: tuple[Team, ...]
    # Of the fixed states at the end: for each term of the objective, and last inf where a condition fails.
    joint_costs: tuple[Expr, ...]
    end_cost: EndCost
    own_terms: tuple[Span, ...]  # of the objective, that have a share in some agent's own end cost
    temperature: float

    @cached_property
    def targets(self) -> list[Array]:
        """For each agent, its state at each of its targets. What they leave free is NaN."""
        found: dict[int, Array] = {}
        for team in self.teams:
            states = np.full((*team.allowed.shape, size(team.kind.model.x)), np.nan)
            states[..., team.fixed] = team.targets
            found |= zip(team.kind.members.tolist(), states, strict=True)
        return [found[number] for number in range(len(found))]

    @cached_property
    def graph(self) -> FactorGraph:
        """Raises Unfit."""
        return self.end_cost.graph(self.model, [np.nan_to_num(rows) for rows in self.targets])


@lru_cache(maxsize=8)
def agents(model: Model) -> Agents:
    """Raises Unfit unless the problem is linearly solvable, and its parts meet only through their targets."""
    model = minimizing(model)
    admit(model, Feature.CONTINUOUS_TIME, Feature.NOISE, Feature.ONCE_CONSTRAINT, Feature.PERIODIC)
    assert model.objective is not None
    aims, forbidden = _requirements(model)
    if not aims:
        raise Unfit(model.objective.span, "no `require final(…) in {…}` gives targets to end on")
    independent_parts(model)
    temperature = linearly_solvable(model).temperature
    # Targets, and an agent's own end cost, tie states together as if they held along the path.
    aimed = replace(model, constraints=tuple(aims))
    parts = _parts(aimed)
    fixed = np.zeros(size(model.x), dtype=bool)
    for kind in parts.kinds:
        fixed[parts.positions(kind).states[:, _team(kind).fixed]] = True
    _check_periods(model, fixed)
    joint, own = _end_costs(model, fixed, forbidden)
    if own:
        parts = _parts(
            replace(aimed, objective=replace(model.objective, terms=(*model.objective.terms, *own)))
        )
    end_cost = EndCost(model, joint, [part.states for part in parts.each])
    teams, spans = tuple(map(_team, parts.kinds)), tuple(term.span for term in own)
    return Agents(model, parts, teams, tuple(joint), end_cost, spans, temperature)


def _parts(model: Model) -> Parts:
    try:
        parts = independent_parts(model)
    except Unfit as unfit:
        reason = "this ties all the states together, and not through each agent's choice of a target"
        raise Unfit(unfit.span, reason) from None
    states, controls = (np.bincount(owner).max() for owner in (parts.state_owner, parts.control_owner))
    if states > _MOST_STATES or controls > _MOST_CONTROLS:
        raise Unfit(
            model.states[0].span,
            f"one agent has {states} states and {controls} controls; "
            f"the most are {_MOST_STATES} and {_MOST_CONTROLS}",
        )
    return parts


def _check_periods(model: Model, fixed: NDArray[np.bool_]) -> None:
    """A periodic state is followed without wrapping, which is right if nothing sees its whole turns."""
    seen = [e for state in model.states for e in (state.dynamics[0].rate, state.dynamics[0].diffusion)]
    seen += [cost(model).running, cost(model).terminal]
    for state in (state for state in model.states if state.boundary):
        if unflatten(model.x, fixed)[state.symbol].any():
            raise Unfit(state.span, f"a target fixes the periodic state '{state.name}'")
        point = probes(model) | {w: np.ones(w.shape) for w in model.w}
        turns = np.random.default_rng(0).integers(-2, 3, point[state.symbol].shape)
        turned = point[state.symbol] + turns * model.value(state.set.upper - state.set.lower)
        before, after = (flatten(model.at(p), seen) for p in (point, point | {state.symbol: turned}))
        if not np.allclose(before, after, equal_nan=True):
            raise Unfit(state.span, f"the dynamics or the cost jumps at the seam of '{state.name}'")


def _at_end(model: Model, expr: Expr) -> Expr:
    bare = substitute(expr, {f: f.args[-1] for f in functionals(expr)})
    return substitute(bare, {model.time.symbol: model.time.end})


def _requirements(model: Model) -> tuple[list[Constraint], list[tuple[Expr, Span]]]:
    """Those that list targets, as conditions on the states; and the cost of breaking each of the others."""
    aims, forbidden = [], []
    for constraint in model.constraints:
        if any(f.op != "final" for f in functionals(constraint.condition)):
            raise Unfit(constraint.span, "a constraint binds the path before its end")
        for r in relations(_at_end(model, constraint.condition)):
            if r.guard.constant and _lists_targets(r.test):
                condition = reduce("all", r.over, where(r.guard, r.test, ONE))
                aims.append(replace(constraint, condition=condition, once=False))
            else:
                penalty = reduce("sum", r.over, where(r.guard, where(r.test, ZERO, INF), ZERO))
                forbidden.append((penalty, constraint.span))
    return aims, forbidden


def _lists_targets(test: Expr) -> bool:
    def below(e: Expr) -> Sequence[Expr]:
        if opened(e) is not e:
            return (opened(e),)
        return e.args if e.op in _LOGIC or (e.op == "where" and e.args[0].constant) else ()

    def element(e: Expr) -> bool:
        e = opened(e)
        if e.op == "get" and e.args[0].op == "stack":
            return all(map(element, e.args[0].args))
        return e.op == "symbol" or (
            e.op == "get" and e.args[0].op == "symbol" and not any(map(moving, e.args[1:]))
        )

    leaves = [e for e in postorder(test, children=below) if moving(e) and not below(e)]
    sides = [[side for side in e.args if moving(side)] if e.op == "eq" else [] for e in leaves]
    return all(len(found) == 1 and element(found[0]) and found[0].mentions("state") for found in sides)


def _end_costs(
    model: Model, fixed: NDArray[np.bool_], forbidden: list[tuple[Expr, Span]]
) -> tuple[list[Expr], list[Term]]:
    """What the targets decide; and the other terms, as costs at a time, which go into the parts' models."""
    assert model.objective is not None
    tracer = Tracer(model)
    loose = np.ones(tracer.size, dtype=np.intp)
    loose[: len(fixed)] = ~fixed

    def is_loose(over: Sequence[Expr], scalar: Expr, span: Span) -> NDArray[np.bool_]:
        try:
            return tracer.trace(over, scalar, loose)[0].reshape([i.data.length for i in over]) > 0
        except TooLarge:
            raise Unfit(span, f"this has more than {BUDGET:,} terms to look through") from None

    joint, own = [], []
    for penalty, span in forbidden:
        if not fixed.all() and is_loose((), penalty, span):
            raise Unfit(span, "this is no list of targets, and it holds a state that no target fixes")
    for term in model.objective.terms:
        whole = _at_end(model, split(term.value).terminal)
        if fixed.all() or not is_loose((), whole, term.span):
            joint.append(whole)
            continue
        joint.append(ZERO)
        for summand in summands(whole):
            over, mask = summand.over, is_loose(summand.over, summand.term, term.span)
            at = (i + (1 - i.data.first) for i in over)
            test = ONE if mask.all() else get(table(mask.astype(float)), *at) if mask.any() else ZERO
            joint[-1] += reduce("sum", over, where(test, ZERO, summand.term))
            if (mine := reduce("sum", over, where(test, summand.term, ZERO))) is not ZERO:
                own.append(replace(term, value=apply("at", model.time.end, mine)))
    return [*joint, apply("add", ZERO, *(penalty for penalty, _ in forbidden))], own


# One way to meet a condition: for which members it is open, and what it makes some elements.
_Way = tuple[NDArray[np.bool_], dict[int, Array]]


def _team(kind: Kind) -> Team:
    model, count = kind.model, len(kind.members)
    at = model.at(kind.varying)
    position = {e: k for k, e in enumerate(e for x in model.x for e in entries(x))}
    anywhere: list[_Way] = [(np.ones(count, dtype=bool), {})]

    def values(e: Expr) -> Array:
        return np.broadcast_to(at(e), (count,))

    def below(e: Expr) -> Sequence[Expr]:
        if e.op == "or" and moving(e):  # a long chain is taken at once
            return [
                a for a in postorder(e, children=lambda a: a.args if a.op == "or" else ()) if a.op != "or"
            ]
        return e.args if e.op == "and" and moving(e) else ()

    ways, span = anywhere, model.time.span
    for constraint in model.constraints:
        found: dict[Expr, list[_Way]] = {}
        span = constraint.span
        for e in postorder(constraint.condition, children=below):
            if not moving(e):
                found[e] = [(values(e) != 0, {})]
            elif e.op == "eq":
                target, state = sorted(e.args, key=moving)
                found[e] = [(np.isfinite(values(target)), {position[state]: values(target)})]
            elif e.op == "and":
                found[e] = _both(found[e.args[0]], found[e.args[1]], span)
            else:
                found[e] = [way for part in below(e) for way in found[part]]
        ways = _both(ways, found[constraint.condition], span)
    fixed = sorted(ways[0][1]) if ways else []
    if any(sorted(given) != fixed for _, given in ways):
        raise Unfit(span, "an agent's targets do not all fix the same states")
    allowed = np.array([open_ for open_, _ in ways], dtype=bool).reshape(-1, count).T
    if not allowed.any(axis=1).all():
        raise Unfit(span, "an agent has no target that meets all that is required of it")
    targets = np.array([[given[k] for k in fixed] for _, given in ways]).reshape(len(ways), len(fixed), count)
    targets = targets.transpose(2, 0, 1)
    targets = np.where(allowed[..., None], targets, targets[np.arange(count), allowed.argmax(axis=1), None])
    own = apply("add", ZERO, *cost(model).waypoints.values())
    return Team(kind, np.array(fixed, dtype=np.intp), targets, _once(targets, allowed), own)


def _both(first: list[_Way], second: list[_Way], span: Span) -> list[_Way]:
    if (count := len(first) * len(second)) > _MOST_TARGETS:
        raise Unfit(span, f"one agent has {count:,} targets; the most is {_MOST_TARGETS:,}")
    found = []
    for (a, left), (b, right) in itertools.product(first, second):
        open_ = np.logical_and.reduce([a, b, *(left[k] == right[k] for k in left.keys() & right.keys())])
        found += [(open_, left | right)] * bool(open_.any())
    return found


def _once(targets: Array, allowed: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """A target that is listed twice is one target."""
    members, listed = np.nonzero(allowed)
    _, first = np.unique(np.column_stack([members, targets[allowed] + 0.0]), axis=0, return_index=True)
    kept = np.zeros_like(allowed)
    kept[members[first], listed[first]] = True
    return kept
