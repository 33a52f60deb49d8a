"""One step of a finite problem, as expressions of a pair's number and an outcome's. All of it is graph."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from ocdsl.derive.structure import Feature, Unfit, admit, features
from ocdsl.methods.discrete.mdp import Integers
from ocdsl.methods.discrete.outcomes import Outcomes, joint
from ocdsl.methods.discrete.space import Space, digits
from ocdsl.methods.sampling.requirements import Requirements
from ocdsl.methods.sampling.walls import confined
from ocdsl.model.conditions import relaxed
from ocdsl.model.expr import Array, Expr
from ocdsl.model.flat import unflatten
from ocdsl.model.functionals import Cost, discounted, functionals, split
from ocdsl.model.graph import INF, ONE, ZERO, apply, combine, substitute, substitute_all, symbol, where
from ocdsl.model.model import Distribution, Model, Random

PAIR, OUTCOME = symbol("pair number", "auxiliary"), symbol("outcome number", "auxiliary")
MOST_STATES, _MOST_PAIRS, _MOST_WORK = 2 * 10**8, 2 * 10**9, 2 * 10**10  # the last in pairs × outcomes
_SCANNED, _SLACK = 2**20, 1e-12
_HONOURED = (
    *(Feature.DISCRETE_TIME, Feature.NO_CONTROL, Feature.NOISE, Feature.FINITE_STATE, Feature.FINITE_CONTROL),
    *(
        Feature.STOP,
        Feature.FREE_START,
        Feature.RANDOM_START,
        Feature.PATH_CONSTRAINT,
        Feature.ONCE_CONSTRAINT,
    ),
    *(Feature.WAYPOINT_COST, Feature.ENDLESS, Feature.AVERAGE),
)


@dataclass(frozen=True, eq=False)
class Stage:
    """Pair s·A + a is state s with control a. Expressions hold PAIR, OUTCOME, the time and the params."""

    model: Model
    states: Space
    controls: Space
    outcomes: Outcomes
    terms: list[Cost]  # of the objective; an average counts as a running cost
    required: Requirements

    @cached_property
    def point(self) -> dict[Expr, Expr]:
        """Each state, control and noise."""
        state, control = digits(PAIR, [self.states.size, self.controls.size])
        pair = self.states.decode(state) | self.controls.decode(control)
        noises = self.outcomes.decode(OUTCOME)[0]
        return pair | dict(zip(noises, substitute_all(list(noises.values()), pair), strict=True))

    @cached_property
    def chance(self) -> Expr:
        return substitute(joint(self.outcomes.decode(OUTCOME)[1]), self.point)

    @cached_property
    def stops(self) -> Expr:
        """Of the pair alone."""
        return substitute(self.model.stop.condition, self.point) if self.model.stop else ZERO

    @cached_property
    def arrival(self) -> tuple[Expr, Expr]:
        """The next state's number, and whether it has one."""
        model = self.model
        number, inside = self.states.encode({s.symbol: confined(s, s.dynamics[0].rate) for s in model.states})
        return substitute(number, self.point), substitute(inside, self.point)

    @cached_property
    def acts(self) -> list[Expr]:
        """What a step must keep to, in the file's own names."""
        return [test for test in self._tests if test.mentions("control", "noise")]

    @cached_property
    def entry(self) -> Expr:
        """Of the states and the time: inf where a path may not be."""
        return where(
            combine("and", [ONE, *(t for t in self._tests if not t.mentions("control", "noise"))]), ZERO, INF
        )

    @cached_property
    def charges(self) -> list[Expr]:
        """What each term charges for a step."""
        return substitute_all([term.running + term.average for term in self.terms], self.point)

    @cached_property
    def discount(self) -> float | None:
        """The factor by which each step is the last one over again, or None if the time matters otherwise."""
        model, time = self.model, self.model.time.symbol
        ends = [term.terminal for term in self.terms] if model.stop else []
        charge = apply("add", ZERO, *self.charges, *ends)
        rate, plain = discounted(model, charge) or (ZERO, charge)
        parts = [
            plain,
            self.chance,
            self.stops,
            self.entry,
            *self.arrival,
            *self.acts,
            self.required.terminal * bool(model.stop),
        ]
        return None if any(time in e.symbols for e in parts) else math.exp(-float(model.value(rate)))

    @property
    def rounding(self) -> float:
        """The relative error of one step. The chances of counts come from their logarithms."""
        return 1e-11 if any(n.law.name in ("poisson", "binomial") for n in self.model.noises) else 1e-15

    def money(self, time: Array | float) -> Array:
        """What a cost at this time is discounted by, in the objective."""
        found = discounted(self.model, apply("add", ZERO, *self.charges))
        factor = math.exp(-float(self.model.value(found[0]))) if found else self.discount or 1
        return np.asarray(factor ** np.asarray(time, float))

    def at_states(self, expr: Expr, time: float, numbers: Integers | None = None) -> Array:
        """An expression of the states and the time, at these states or at all."""
        numbers = np.arange(self.states.size) if numbers is None else numbers
        if not expr.mentions("state"):
            return np.full(len(numbers), self.model.at({self.model.time.symbol: time})(expr))
        batches = np.array_split(numbers, 1 + len(numbers) // _SCANNED)
        points = (unflatten(self.model.x, self.states.values(batch)) for batch in batches)
        return np.concatenate([self.model.at({self.model.time.symbol: time, **p})(expr) for p in points])

    @cached_property
    def starts(self) -> Array:
        """For each value of the free starts, the states that can come and their chances."""
        model = self.model
        laws = {s.symbol: s.start for s in model.states if isinstance(s.start, Distribution)}
        drawn = Outcomes(laws, lambda e: float(model.value(e)))
        free = Space(model, [s for s in model.states if s.start is None])
        if drawn.size * free.size > MOST_STATES:
            raise Unfit(model.states[0].span, f"there are {drawn.size * free.size:.3g} starts")
        values, chances = drawn.decode(OUTCOME)
        point = (
            {s.symbol: s.start for s in model.states if isinstance(s.start, Expr)}
            | free.decode(PAIR)
            | values
        )
        number, inside = self.states.encode({s.symbol: confined(s, point[s.symbol]) for s in model.states})
        choice, outcome = np.divmod(np.arange(free.size * drawn.size), drawn.size)
        at = model.at({PAIR: choice, OUTCOME: outcome})
        return (
            np.stack([at(where(inside, number, -1)), at(joint(chances))])
            .reshape(2, free.size, -1)
            .swapaxes(0, 1)
        )

    @cached_property
    def _tests(self) -> list[Expr]:
        return [relaxed(c.condition, _SLACK) for c in self.model.constraints if not c.once]


@lru_cache(maxsize=8)
def stage(model: Model, *also: Feature) -> Stage:
    """Raises Unfit unless the states, the controls and the noises are finite, and few enough."""
    if not model.time.discrete:
        raise Unfit(model.time.span, Feature.CONTINUOUS_TIME.value)
    for unknown in model.unknowns:
        raise Unfit(unknown.span, Feature.UNKNOWN.value.format(unknown.symbol.name))
    states, controls = Space(model, model.states), Space(model, model.controls)
    admit(model, *_HONOURED, *also)
    assert model.objective is not None
    refuse_the_whole_path(model)
    pairs = states.size * controls.size
    if states.size > MOST_STATES or pairs > _MOST_PAIRS:
        need = max(states.size / 2e7, pairs / 5e7)
        reason = f"{states.size:.3g} states with {controls.size:.3g} controls need at least {need:.3g} GB"
        raise Unfit((model.states or model.controls)[0].span, reason)
    outcomes = outcomes_of(model, model.noises)
    if pairs * outcomes.size > _MOST_WORK:
        reason = f"{pairs:.3g} pairs of a state and a control have {outcomes.size:.3g} outcomes each"
        raise Unfit(model.noises[0].span, reason)
    terms = [split(term.value) for term in model.objective.terms]
    return Stage(model, states, controls, outcomes, terms, Requirements(model))


def steady(model: Model, *also: Feature) -> Stage:
    """With no end of time, and the same at every step but for a discount."""
    built, found = stage(model, *also), features(model)
    assert model.objective is not None
    if not model.endless:
        raise Unfit(model.time.span, "the horizon is finite")
    if built.discount is None:
        reason = "the problem changes with the time, otherwise than by one discount on all its costs"
        raise Unfit(model.objective.span, reason)
    if not 0 < built.discount <= 1:
        raise Unfit(model.objective.span, f"the discount factor is {built.discount:g}, not between 0 and 1")
    if built.required.waypoints or any(term.waypoints for term in built.terms):
        raise Unfit(model.objective.span, "there is an `at`, and no end of time")
    if Feature.AVERAGE in found and (
        model.stop or built.discount < 1 or any(t.running is not ZERO for t in built.terms)
    ):
        raise Unfit(found[Feature.AVERAGE][0], "an average stands beside a total, a discount or a stop")
    return built


def outcomes_of(model: Model, noises: Sequence[Random]) -> Outcomes:
    return Outcomes({noise.symbol: noise.law for noise in noises}, lambda e: _greatest(model, e))


def refuse_the_whole_path(model: Model) -> None:
    assert model.objective is not None
    for constraint in (c for c in model.constraints if not c.once and c.condition.whole):
        raise Unfit(constraint.span, "a constraint compares the path with its own past or future")
    for part, span in [
        (model.objective.value, model.objective.span),
        *((c.condition, c.span) for c in model.constraints),
    ]:
        for f in functionals(part):
            if f.op in ("initial", "final", "at") and f.mentions("control", "noise"):
                raise Unfit(
                    model.locate(f, span), "a cost or a constraint at one time holds a control or a noise"
                )


def _greatest(model: Model, expr: Expr) -> float:
    """Over all the states, controls and times that it holds."""
    time = model.time
    space = Space(model, [q for q in (*model.states, *model.controls) if q.symbol in expr.symbols])
    timed = time.symbol in expr.symbols
    if timed and model.endless:
        raise Unfit(time.span, "a noise's range changes with a time that has no end")
    times = range(int(model.value(time.start)), int(model.value(time.end))) if timed else [0]
    batches = np.array_split(np.arange(space.size), 1 + space.size // _SCANNED)
    points = (unflatten(space.symbols, space.values(batch)) for batch in batches)
    return max(float(np.nanmax(model.at({time.symbol: t, **p})(expr))) for p in points for t in times)
