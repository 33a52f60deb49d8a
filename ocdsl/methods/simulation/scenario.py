"""The model as it is simulated: nothing is left to choose but the controls."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass, replace
from typing import Any

import numpy as np

from ocdsl.derive.structure import Unfit
from ocdsl.methods.sampling.laws import drawn, normals_for
from ocdsl.methods.sampling.plant import summed
from ocdsl.methods.sampling.requirements import misses
from ocdsl.methods.sampling.walls import negated
from ocdsl.model.arrays import broadcast
from ocdsl.model.conditions import relations, relaxed
from ocdsl.model.errors import ProblemError
from ocdsl.model.expr import Array, Expr, postorder
from ocdsl.model.functionals import functionals, split
from ocdsl.model.graph import (
    INF,
    ONE,
    ZERO,
    apply,
    combine,
    const,
    opened,
    reduce,
    substitute,
    symbol,
    table,
    where,
)
from ocdsl.model.model import Constraint, Distribution, Dynamics, Model, Param
from ocdsl.results.solution import Solution
from ocdsl_grammar import Span

SLACK = 1e-4  # relative; a policy that rides a constraint does so only as well as it was solved for
# An average is taken over these times, which a launch supplies.
SETTLED, LAST = symbol("average from", "param"), symbol("average until", "param")
_JOINS = {"and": "add", "or": "min", "all": "sum", "any": "least"}


def slack(model: Model) -> float:
    """Among whole numbers it covers only rounding, or a bound of 10,000 would let 10,001 pass."""
    exact = model.time.discrete and not any(q.set.real for q in (*model.states, *model.controls))
    return 1e-12 if exact else SLACK


def settled_by(plant: Model, solution: Solution) -> Model:
    for variable in plant.variables:
        if getattr(solution.variables.get(variable.name), "shape", ()) != variable.shape or (
            variable.name not in solution.variables
        ):
            raise ProblemError(f"the solution has no value for the variable '{variable.name}'")
    return decided(plant, solution.variables, {name: path[0] for name, path in solution.trajectory.items()})


def decided(model: Model, variables: Mapping[str, Array], starts: Mapping[str, Array]) -> Model:
    """With a solution's variables as params, and its free starts."""
    chosen = {v.symbol: symbol(f"chosen {v.name}", "param", v.shape) for v in model.variables}
    values = {chosen[v.symbol]: (np.asarray(variables[v.name], float), v.span) for v in model.variables}
    params = (Param(s, value, table(value), span) for s, (value, span) in values.items())
    states = tuple(replace(s, start=table(starts[s.name])) if s.start is None else s for s in model.states)
    return substituted(replace(model, params=(*model.params, *params), states=states, variables=()), chosen)


def nominal(model: Model) -> Model:
    """With each noise and random start where its normals are zero: at its median, or near it."""

    def median(quantity: Expr, law: Distribution) -> Expr:
        zeros = broadcast(ZERO, normals_for(quantity, law).shape)
        return broadcast(ZERO, quantity.shape) if law.name == "wiener" else drawn(model, law, zeros)

    states = tuple(
        replace(s, start=median(s.symbol, s.start)) if isinstance(s.start, Distribution) else s
        for s in model.states
    )
    medians = {noise.symbol: median(noise.symbol, noise.law) for noise in model.noises}
    return substituted(replace(model, states=states, noises=()), medians)


def lasting(model: Model, duration: float | None) -> Model:
    """A finite horizon ends after this time instead. An endless one stays so, and is only cut short."""
    if duration is None or model.endless:
        return model
    return replace(model, time=replace(model.time, end=model.time.start + const(float(duration))))


def scenario(model: Model) -> tuple[Model, dict[str, Expr]]:
    """Without phases, averages or exact targets; and the squared distance to each of those, by its text."""
    model, kept, targets = _averaged(_unphased(model)), [], {}
    for constraint in model.constraints:
        parts = list(_parts(model, constraint))
        tests = combine("and", [ONE, *(part for part, exact in parts if not exact)])
        if tests is not ONE:
            kept.append(
                replace(constraint, condition=relaxed(tests, slack(model)) if constraint.once else tests)
            )
        if distances := [part for part, exact in parts if exact]:
            targets[model.source.excerpt(constraint.span)] = apply("add", *distances)
    return replace(model, constraints=tuple(kept)), targets


def _parts(model: Model, constraint: Constraint) -> Iterator[tuple[Expr, bool]]:
    """Each relation as a test, or as a squared distance and True if it is an exact target."""
    for relation in relations(constraint.condition):
        test, terminal = relation.test, split(relation.test).terminal
        if constraint.once and (distance := _distance(model, test if terminal is ZERO else terminal)):
            distance = distance if terminal is ZERO else apply("final", distance)
            yield reduce("sum", relation.over, where(relation.guard, distance, ZERO)), True
            continue
        if _is_exact(model, test):
            test = apply("and", apply("le", *test.args), apply("le", *test.args[::-1]))  # so it gets slack
        yield reduce("all", relation.over, apply("or", negated(relation.guard), test)), False


def _is_exact(model: Model, test: Expr) -> bool:
    real = {quantity.symbol for quantity in (*model.states, *model.controls) if quantity.set.real}
    return test.op == "eq" and not real.isdisjoint(test.symbols)


def _distance(model: Model, test: Expr) -> Expr | None:
    """Squared, from where the test holds; None if it has no equality in it."""
    test, found, exact = opened(test), dict[Expr, Expr](), False
    for e in postorder(test, children=lambda e: e.args if e.op in _JOINS else ()):
        if e.op in _JOINS:
            parts = [found[arg] for arg in e.args]
            found[e] = reduce(_JOINS[e.op], e.bound, parts[0]) if e.bound else apply(_JOINS[e.op], *parts)
        elif _is_exact(model, e):
            found[e], exact = combine("min", [miss**2 for miss in misses(model, e)]), True
        else:
            found[e] = where(e, ZERO, INF)
    return found[test] if exact else None


def _averaged(model: Model) -> Model:
    averages = [f for f in functionals(model.objective.value) if f.op == "average"] if model.objective else []
    if not averages:
        return model
    counted = apply("le", SETTLED, model.time.symbol)
    sums = {f: summed(model, where(counted, f.args[0], ZERO)) / (LAST - SETTLED) for f in averages}
    params = (Param(s, np.array(k, float), const(k), model.time.span) for k, s in enumerate((SETTLED, LAST)))
    return substituted(replace(model, params=(*model.params, *params)), sums)


def _unphased(model: Model) -> Model:
    if not model.phases:
        return model
    for phase in (phase for phase in model.phases if phase.jumps):
        raise Unfit(phase.span, f"a state jumps after the phase '{phase.name}'")
    time, ends = model.time.symbol, [const(-math.inf), *(phase.end for phase in model.phases[:-1]), INF]
    during = [apply("and", apply("le", a, time), apply("lt", time, b)) for a, b in itertools.pairwise(ends)]

    def joined(parts: tuple[Dynamics, ...]) -> Dynamics:
        rate = parts[-1].rate
        for test, part in zip(during, parts[:-1], strict=False):
            rate = where(test, part.rate, rate)
        return replace(parts[-1], rate=rate)

    def timed(c: Constraint) -> Constraint:
        binding = ONE if c.phases is None else combine("or", [during[k] for k in c.phases])
        return replace(c, condition=apply("or", apply("not", binding), c.condition), phases=None)

    states = tuple(replace(state, dynamics=(joined(state.dynamics),)) for state in model.states)
    return replace(model, states=states, constraints=tuple(map(timed, model.constraints)), phases=())


def substituted(model: Model, replacements: Mapping[Expr, Expr]) -> Model:
    def walk(part: Any) -> Any:
        if isinstance(part, Expr):
            return substitute(part, replacements)
        if isinstance(part, Span):
            return part
        if isinstance(part, tuple):
            return tuple(map(walk, part))
        if not is_dataclass(part) or isinstance(part, type):
            return part
        return replace(part, **{name: walk(value) for name, value in vars(part).items()})

    names = ("time", "states", "noises", "phases", "constraints", "stop", "objective")
    return replace(model, **{name: walk(getattr(model, name)) for name in names}) if replacements else model
