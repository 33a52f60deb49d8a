"""One step from a list of states, which need not lie in any finite set. NumPy evaluates it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ocdsl.derive.belief.counts import BETA_BINOMIAL, NOT_A_TRIAL
from ocdsl.derive.belief.evidence import elements
from ocdsl.derive.belief.rewriting import with_arguments
from ocdsl.derive.structure import Feature, Unfit, features
from ocdsl.methods.discrete.mdp import Integers
from ocdsl.methods.discrete.outcomes import Outcomes, joint
from ocdsl.methods.discrete.space import Space
from ocdsl.methods.discrete.stage import stage, steady
from ocdsl.methods.sampling.laws import log_density
from ocdsl.methods.sampling.requirements import Requirements
from ocdsl.methods.sampling.walls import confined
from ocdsl.model.arrays import reduce_all
from ocdsl.model.errors import ProblemError
from ocdsl.model.evaluate import Evaluator
from ocdsl.model.expr import Array, Expr
from ocdsl.model.flat import flatten, unflatten
from ocdsl.model.functionals import Cost
from ocdsl.model.graph import (
    ONE,
    ZERO,
    apply,
    between,
    combine,
    index,
    stack,
    substitute,
    symbol,
    where,
)
from ocdsl.model.model import Constraint, Distribution, Model, Random, State
from ocdsl_grammar import Diagnostic, Span

_ROW = symbol("row number", "auxiliary")
_MOST_CONTROLS, _MOST_STEPS, _MOST_OUTCOMES = 10**5, 20_000, 3 * 10**7


@dataclass(frozen=True)
class Step:
    """Of some pairs of a state and a control. One that stops, or is forbidden at once, has no outcomes."""

    costs: Array  # by pair and term
    allowed: NDArray[np.bool_]
    stops: NDArray[np.bool_]
    pair: Integers  # of each outcome, rising
    chance: Array
    charges: Array  # by outcome and term
    next: Array


class Stepper:
    """Raises Unfit for what `dp` does not take. `premises` are checked on each step that is taken."""

    def __init__(self, model: Model, premises: Sequence[Constraint] = ()) -> None:
        if Feature.AVERAGE in features(model):
            raise Unfit(features(model)[Feature.AVERAGE][0], Feature.AVERAGE.value)
        for state in (state for state in model.states if state.start is None):
            raise Unfit(state.span, Feature.FREE_START.value.format(state.name))
        # A Stage takes the objective and the constraints apart, and needs no states for that.
        self.stage = (steady if model.endless else stage)(replace(model, states=(), noises=()))
        self.model, self.first = model, float(model.value(model.time.start))
        self.steps = float(model.value(model.time.end)) - self.first
        moves = [
            *(s.dynamics[0].rate for s in model.states),
            *(a for n in model.noises for a in n.law.arguments),
        ]
        self.steady = self.stage.discount is not None and not any(e.mentions("time") for e in moves)
        if model.endless and not self.steady:
            raise Unfit(model.time.span, "the dynamics change with a time that has no end")
        if _MOST_STEPS < self.steps < np.inf or self.stage.controls.size > _MOST_CONTROLS:
            reason = f"{self.steps:.3g} steps with {self.stage.controls.size:.3g} controls are too many"
            raise Unfit(model.time.span, reason)
        self.controls = self.stage.controls.values(np.arange(self.stage.controls.size))
        self._draws, split = _draws(model.noises)
        self._charges = [split(term.running) for term in self.stage.terms]
        self._next = [split(confined(state, state.dynamics[0].rate)) for state in model.states]
        self._before = combine(
            "and", [ONE, *(test for test in self.stage.acts if not test.mentions("noise"))]
        )
        inside = [_inside(model, state, value) for state, value in zip(model.states, self._next, strict=True)]
        self._after = combine("and", [ONE, *map(split, self.stage.acts), *inside])
        self._moving = model.states[0].dynamics[0].span
        self._premises = [(split(premise.condition), premise.span) for premise in premises]

    def at(self, x: Array, time: float, more: dict[Expr, Array] | None = None) -> Evaluator:
        own = unflatten(self.model.x, x) | (more or {})
        return self.model.at({self.model.time.symbol: time, _ROW: np.arange(len(x)), **own})

    def starts(self) -> tuple[Array, Array]:
        """The states that can come first, and their chances."""
        model = self.model
        laws = [Random(s.symbol, s.start, s.span) for s in model.states if isinstance(s.start, Distribution)]
        draws, split = _draws(laws)
        _, chance, at = self._drawn(
            draws, lambda rows, values: model.at({_ROW: rows, **values}), np.arange(1)
        )
        firsts = [
            confined(s, s.start if isinstance(s.start, Expr) else split(s.symbol)) for s in model.states
        ]
        for state, first in zip(model.states, firsts, strict=True):
            if not at(_inside(model, state, first)).all():
                raise Unfit(state.span, f"the start of '{state.name}' can lie outside its set")
        return flatten(at, firsts), chance

    def due(self, x: Array, time: float) -> Array:
        """What each term charges for being at these states, and last what the constraints do."""
        parts, model, columns = self.stage, self.model, []
        charges: list[Cost | Requirements] = [*parts.terms, parts.required]
        for each in charges:
            due = [charge for when, charge in each.waypoints.items() if model.value(when) == time]
            columns.append(apply("add", ZERO, *due, *[each.terminal] * (time == self.first + self.steps)))
        at = self.at(x, time)
        costs = np.where(at(parts.entry)[:, None] > 0, np.inf, flatten(at, columns))
        self._check(np.isnan(costs).any(axis=1), at, "the cost is undefined")
        return costs

    def __call__(self, x: Array, numbers: Integers, time: float) -> Step:
        model, parts, u = self.model, self.stage, self.controls[numbers]

        def point(rows: Integers, values: dict[Expr, Array]) -> Evaluator:
            return self.at(x[rows], time, unflatten(model.u, u[rows]) | values)

        whole = self.at(x, time, unflatten(model.u, u))
        stops = whole(model.stop.condition if model.stop else ZERO) != 0
        allowed = (whole(parts.entry) == 0) & np.where(
            stops, whole(parts.required.terminal) == 0, whole(self._before) != 0
        )
        pair, chance, at = self._drawn(self._draws, point, np.flatnonzero(allowed & ~stops))
        for condition, span in self._premises:
            if not at(condition).all():
                raise Unfit(span, NOT_A_TRIAL)
        later, charges = flatten(at, self._next), flatten(at, self._charges)
        self._check(np.isnan(later).any(axis=1), at, "the next state is undefined", self._moving)
        allowed[pair[at(self._after) == 0]] = False
        costs = np.column_stack([np.bincount(pair, chance * charge, len(x)) for charge in charges.T]).astype(
            float
        )
        if stops.any():
            costs[stops] = flatten(whole, [term.terminal for term in parts.terms])[stops]
        self._check(allowed & np.isnan(costs).any(axis=1), whole, "the cost is undefined")
        return Step(costs, allowed & ~(costs == np.inf).any(axis=1), stops, pair, chance, charges, later)

    def _drawn(
        self,
        draws: Sequence[Random],
        point: Callable[[Integers, dict[Expr, Array]], Evaluator],
        rows: Integers,
    ) -> tuple[Integers, Array, Evaluator]:
        """One element after another splits each row into those of its values that have a chance."""
        chance, values = np.ones(len(rows)), dict[Expr, Array]()
        for draw in draws:
            at, law = point(rows, values), draw.law
            counted = replace(law, name="binomial") if law.name == BETA_BINOMIAL else law
            count = Outcomes({draw.symbol: counted}, partial(_greatest, at)).size
            if count * len(rows) > _MOST_OUTCOMES:
                raise Unfit(draw.span, f"the noises have more than {count * len(rows):.3g} outcomes")
            value, share = (
                np.broadcast_to(at(e) if e.free else at(e)[:, None], (len(rows), count))
                for e in _outcomes(draw.symbol, law, count)
            )
            wrong = ~(abs(share.sum(axis=1) - 1) <= 1e-9)
            self._check(wrong, at, "the probabilities are not all between 0 and 1, with a sum of 1", law.span)
            kept, which = np.nonzero(share > 0)
            rows, chance = rows[kept], chance[kept] * share[kept, which]
            values = {name: old[kept] for name, old in values.items()} | {draw.symbol: value[kept, which]}
        return rows, chance, point(rows, values)

    def _check(self, wrong: ArrayLike, at: Evaluator, fault: str, span: Span | None = None) -> None:
        model = self.model
        assert model.objective is not None
        for k in np.flatnonzero(wrong)[:1]:
            place = ", ".join(
                f"{s.name} = {at(s)[k].round(6).tolist()}" for s in (model.time.symbol, *model.x)
            )
            fix = "rule that out with a `require`"
            raise ProblemError.at(
                model.source, Diagnostic(span or model.objective.span, f"{fault} at {place}", fix)
            )


def _draws(randoms: Iterable[Random]) -> tuple[list[Random], Callable[[Expr], Expr]]:
    """Each element, after those that its law holds; and what puts the elements in place of the arrays."""
    randoms = list(randoms)
    scalars = {
        r.symbol: stack(
            [symbol(f"{r.symbol.name} #{k}", "noise") for k in range(r.symbol.size)], r.symbol.shape
        )
        for r in randoms
    }
    split = partial(substitute, replacements=scalars)
    pending = [
        Random(split(value), with_arguments(law, split), r.span)
        for r in randoms
        for value, law in elements(r)
    ]
    ordered: list[Random] = []
    while pending:
        later = {draw.symbol for draw in pending}
        ready = [d for d in pending if all(later.isdisjoint(a.symbols) for a in d.law.arguments)]
        if not ready:
            raise Unfit(
                pending[0].span, "this noise is both a cause and an effect of what is learned in one step"
            )
        ordered, pending = ordered + ready, [draw for draw in pending if draw not in ready]
    return ordered, split


@lru_cache(maxsize=256)
def _outcomes(name: Expr, law: Distribution, count: int) -> tuple[Expr, Expr]:
    """The value and its chance, of an index that runs over the outcomes."""
    k = index(0, count - 1)
    if law.name in ("choice", "bernoulli"):
        values, chances = Outcomes({name: law}, lambda _: count).decode(k)
        return values[name], joint(chances)
    if law.name != BETA_BINOMIAL:
        return k, joint([apply("exp", log_density(law, k))])
    n, a, b, chance = law.arguments

    def density(family: str, *arguments: Expr, of: Expr) -> Expr:
        return log_density(Distribution(family, arguments, law.span), of)

    # Bayes' rule, solved for the chance of the data, holds at any value of the unknown.
    half = ONE / 2
    mixed = density("binomial", n, half, of=k) + density("beta", a, b, of=half)
    mixed -= density("beta", a + k, b + n - k, of=half)
    own = where(apply("lt", 0, a), mixed, density("binomial", n, chance, of=k))
    return k, where(apply("le", k, n), apply("exp", own), ZERO)


def _greatest(at: Evaluator, expr: Expr) -> float:
    return float(np.nanmax(at(expr), initial=0))


def _inside(model: Model, state: State, value: Expr) -> Expr:
    if not model.bounded(state):
        return ONE
    if state.set.members is not None:
        return Space(model, [state]).encode({state.symbol: value})[1]
    slack = 1e-12 * (1 + apply("abs", value))
    return reduce_all("all", between(value, state.set.lower - slack, state.set.upper + slack))
