"""States that wrap round or turn back at the ends of their sets, solved as states without ends."""

import itertools
from dataclasses import dataclass, replace

import numpy as np

from ocdsl.derive.structure import Unfit
from ocdsl.methods.trajectory.rewrites.common import Outcome, Solve, attempt, best, cost_of, local, without
from ocdsl.model.arrays import broadcast, entries
from ocdsl.model.calculus import degree
from ocdsl.model.conditions import relations
from ocdsl.model.expr import Expr, node, postorder
from ocdsl.model.functionals import INSTANTS, functionals
from ocdsl.model.graph import INF, ONE, apply, between, combine, instances, stack, substitute, where
from ocdsl.model.model import Constraint, Model, State
from ocdsl.model.rewrites import mapped
from ocdsl.results.solution import Solution, SolveError

_FARTHEST = 4  # turns that are tried before a target counts as out of reach


@dataclass(frozen=True)
class _Dial:
    """An element of a periodic state at an instant that a constraint speaks of."""

    state: State
    position: int
    instant: tuple[str, tuple[Expr, ...]]  # the functional and its time


def applies(model: Model) -> bool:
    return any(state.boundary for state in model.states)


def solve(model: Model, start: Solution | None, inner: Solve, tol: float) -> Solution:
    """Each dial is turned for as long as that helps, starting from no turns at all."""
    dials = [dial for c in model.constraints for test in _tests(c) for dial in _dials(model, test)]
    dials = [dial for dial in dict.fromkeys(dials) if dial.instant[0] != "initial"]
    tried: dict[tuple[int, ...], Outcome] = {}

    def cost(turns: tuple[int, ...]) -> float:
        if turns not in tried:
            problem = unwrapped(model, dict(zip(dials, turns, strict=True)))
            tried[turns] = attempt(
                inner, problem, start and _unwound(model, start), lambda s: wrapped(model, s)
            )
        return cost_of(tried[turns])

    def around(turns: tuple[int, ...], step: int) -> list[tuple[int, ...]]:
        moves = itertools.product(range(len(dials)), (-step, step))
        return [(*turns[:k], turns[k] + by, *turns[k + 1 :]) for k, by in moves]

    here = (0,) * len(dials)
    cost(here)
    step = 1
    while step <= _FARTHEST and len(tried) < 100 * len(dials):
        nearest = min(around(here, step), key=cost)
        if cost(nearest) < cost(here) - tol * abs(cost(nearest)):
            here, step = nearest, 1
        elif isinstance(tried[here], SolveError):
            step += 1
        else:
            break
    return _clear_of_walls(model, best(tried.values()))


def _tests(constraint: Constraint) -> list[Expr]:
    """The comparisons of a constraint that binds once, with families written out."""
    if not constraint.once:
        return []
    found = [instances(r.over, where(r.guard, r.test, ONE)) for r in relations(constraint.condition)]
    return list(itertools.chain(*found))


def _dials(model: Model, test: Expr) -> list[_Dial]:
    """Where the test takes a state as it is, not by a function that may have the period already."""
    found = []
    for f in functionals(test):
        for state in model.states:
            if f.op in INSTANTS and state.boundary == "periodic" and _is_direct(test, f, state):
                parts, elements = set(postorder(f.args[-1])), entries(state.symbol)
                found += [_Dial(state, k, (f.op, f.args[:-1])) for k, e in enumerate(elements) if e in parts]
    return found


def _is_direct(test: Expr, instant: Expr, state: State) -> bool:
    outside = postorder(test, children=lambda e: () if e.op in ("sin", "cos", "tan", "mod") else e.args)
    return instant in outside and not instant.free and degree(instant.args[-1], [state.symbol]) == 1


def _wrap(state: State) -> Expr:
    lower, upper = state.set.lower, state.set.upper
    return lower + apply("mod", state.symbol - lower, upper - lower)


def unwrapped(model: Model, turns: dict[_Dial, int]) -> Model:
    wraps = {state.symbol: _wrap(state) for state in model.states if state.boundary == "periodic"}
    seen = mapped(model, lambda e: substitute(e, wraps))
    states = []
    for state in seen.states:
        x = state.symbol
        if model.time.discrete and x in wraps:  # a step keeps the turns that were made before it
            state = replace(
                state, dynamics=tuple(replace(d, rate=d.rate + x - wraps[x]) for d in state.dynamics)
            )
        if state.boundary:
            line = replace(state.set, lower=broadcast(-INF, x.shape), upper=broadcast(INF, x.shape))
            state = replace(state, set=line, boundary=None)
        states.append(state)
    constraints = [
        replace(old, condition=combine("and", [ONE, *(_turned(model, e, turns, wraps) for e in _tests(old))]))
        if old.once and not old.condition.symbols.isdisjoint(wraps)
        else new
        for old, new in zip(model.constraints, seen.constraints, strict=True)
    ]
    return replace(seen, states=tuple(states), constraints=tuple(constraints))


def _turned(model: Model, test: Expr, turns: dict[_Dial, int], wraps: dict[Expr, Expr]) -> Expr:
    dials, within = _dials(model, test), []
    new = {}
    for f in functionals(test):
        values = dict(wraps)
        for state in model.states:
            mine = [d for d in dials if d.state is state and d.instant == (f.op, f.args[:-1])]
            if mine and _is_direct(test, f, state):
                elements, lower, upper = map(entries, (state.symbol, state.set.lower, state.set.upper))
                for dial in mine:
                    k = dial.position
                    elements[k] -= turns.get(dial, 0) * (upper[k] - lower[k])
                    within.append(between(node(f.op, (*f.args[:-1], elements[k])), lower[k], upper[k]))
                values[state.symbol] = stack(elements, state.shape)
        new[f] = substitute(f, values)
    return combine("and", [substitute(test, new), *([] if test.op == "eq" else within)])


def _unwound(model: Model, solution: Solution) -> Solution:
    trajectory = dict(solution.trajectory)
    for state in model.states:
        if state.boundary == "periodic" and state.name in trajectory:
            period = model.value(state.set.upper - state.set.lower)
            trajectory[state.name] = period * np.unwrap(trajectory[state.name] / period, period=1, axis=0)
    return replace(solution, trajectory=trajectory)


def wrapped(model: Model, solution: Solution) -> Solution:
    """A value on the seam, to within rounding, is left at the end that it has come to."""
    trajectory = dict(solution.trajectory)
    for state in model.states:
        if state.boundary == "periodic":
            x, lower, upper = (
                trajectory[state.name],
                model.value(state.set.lower),
                model.value(state.set.upper),
            )
            inside = np.clip(x, lower, upper)
            near = abs(x - inside) <= 1e-7 * (upper - lower)
            trajectory[state.name] = np.where(near, inside, lower + np.mod(x - lower, upper - lower))
    return replace(without(solution, ()), trajectory=trajectory)


def _clear_of_walls(model: Model, solution: Solution) -> Solution:
    for state in model.states:
        x = solution.trajectory[state.name]
        inside = np.clip(x, model.value(state.set.lower), model.value(state.set.upper))
        if state.boundary == "reflecting" and (abs(x - inside) > 1e-7 * np.ptp(x, axis=0)).any():
            raise Unfit(state.span, f"state '{state.name}' is reflecting, and the path reaches its wall")
    return local(solution) if any(state.boundary == "reflecting" for state in model.states) else solution
