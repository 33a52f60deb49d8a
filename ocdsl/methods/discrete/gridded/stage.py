"""A problem's steps as expressions of scalar states. Whatever has a formula is kept out of the tables."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np

from ocdsl.derive.structure import Feature, Unfit, admit, features
from ocdsl.methods.discrete.gridded.grid import clipped
from ocdsl.methods.discrete.gridded.program import scalars, unrolled, written_out
from ocdsl.methods.discrete.gridded.roots import switches
from ocdsl.methods.discrete.outcomes import Outcomes
from ocdsl.methods.discrete.space import Space
from ocdsl.methods.discrete.stage import refuse_the_whole_path
from ocdsl.methods.sampling.requirements import at_one_time, clauses
from ocdsl.methods.sampling.walls import confined
from ocdsl.model.arrays import entries
from ocdsl.model.conditions import relations, relaxed
from ocdsl.model.expr import Array, Expr, postorder
from ocdsl.model.flat import flatten, size
from ocdsl.model.functionals import discounted, split
from ocdsl.model.graph import (
    INF,
    NAN,
    ONE,
    ZERO,
    apply,
    between,
    combine,
    rebuild,
    substitute,
    substitute_all,
    symbol,
    where,
)
from ocdsl.model.model import REAL_LAWS, Distribution, Model, Quantity

MOST_STATES, MOST_ENTRIES = 4, 2e7  # real states; entries of a table, over all times
_MOST_CONTROLS, _MOST_EVALUATIONS, _MOST_COUNT = 6, 2e10, 1e4
_SLACK = 1e-10
_HONOURED = (
    *(Feature.DISCRETE_TIME, Feature.NO_CONTROL, Feature.NOISE, Feature.STOP, Feature.ENDLESS),
    *(Feature.FINITE_STATE, Feature.BOUNDED_STATE, Feature.PERIODIC, Feature.REFLECTING),
    *(Feature.FINITE_CONTROL, Feature.BOUNDED_CONTROL, Feature.FREE_START, Feature.RANDOM_START),
    *(Feature.PATH_CONSTRAINT, Feature.ONCE_CONSTRAINT, Feature.WAYPOINT_COST, Feature.AVERAGE),
)


@dataclass(frozen=True)
class Move:
    """Choosing and then drawing. The start is one too, of no duration."""

    controls: Sequence[Quantity]
    laws: Mapping[Expr, Distribution]
    duration: int
    raw: list[Expr]  # each state's next value, as the file has it
    successors: list[Expr]  # wrapped or turned back
    costs: list[Expr]  # by term
    cost: Expr  # their sum, without what the arrival has charged already
    tests: list[Expr]
    stops: Expr = ZERO  # whether the control ends the path
    ending: Expr = ZERO  # what that costs


@dataclass(frozen=True)
class Arrival:
    """At a state and a time: what must hold, what is charged, and whether a table has the rest."""

    tests: list[Expr]
    cost: Expr
    goes_on: Expr


class Stage:
    """`x` has a symbol for each flat state. Controls and noises keep their own."""

    def __init__(self, model: Model) -> None:
        assert model.objective is not None
        self.model, self.time, self.first = model, model.time.symbol, float(model.value(model.time.start))
        self.steps = 0 if model.endless else int(model.value(model.time.end) - self.first)
        self.space = Space(model, [s for s in model.states if not s.set.real])
        self.x = [element for name in model.x for element in scalars(name)]
        self.owners = [s for s in model.states for _ in range(s.symbol.size)]
        self.real = np.array([s.set.real for s in self.owners], bool)
        self.reals = [x for x, real in zip(self.x, self.real, strict=True) if real]
        self._opened = written_out(model.x)
        self.terms = [split(substitute(term.value, self._opened)) for term in model.objective.terms]
        self.average = Feature.AVERAGE in features(model)
        self.layer, self.known = self.space.encode({s: self._opened.get(s, s) for s in self.space.symbols})
        stop = self.scalar(model.stop.condition) if model.stop else ZERO
        reasons = [e for e in postorder(stop, children=lambda e: e.args * (e.op == "or")) if e.op != "or"]
        self.forced, self.chosen = (
            _any([e for e in reasons if e.mentions("control") == chosen]) for chosen in (False, True)
        )
        self._terminal = apply("add", ZERO, *(term.terminal for term in self.terms))
        self._running = apply("add", ZERO, *(term.running + term.average for term in self.terms))
        self._read_constraints()

    def scalar(self, e: Expr) -> Expr:
        return unrolled([substitute(e, self._opened)])[0]

    @cached_property
    def bounds(self) -> Array:
        """Of the flat states, as two rows."""
        sets = [s.set for s in self.model.states]
        return np.array(
            [flatten(self.model.value, [getattr(s, end) for s in sets]) for end in ("lower", "upper")]
        )

    def held(self, x: Sequence[Expr]) -> list[Expr]:
        """Within the bounds, which a state may have passed by rounding."""
        return [clipped(e, *ends) for e, ends in zip(x, self._ends, strict=True)]

    @cached_property
    def move(self) -> Move:
        model, costs = self.model, [term.running + term.average for term in self.terms]
        laws = {
            n.symbol: replace(n.law, arguments=tuple(substitute_all(n.law.arguments, self._opened)))
            for n in model.noises
        }
        raw = [substitute(s.dynamics[0].rate, self._opened) for s in model.states]
        ending = where(all_of(self._final), self._terminal, math.inf)
        return Move(
            model.controls, laws, 1, *self._flat(raw), costs, self._parts[1], self._acts, self.chosen, ending
        )

    @cached_property
    def opening(self) -> Move:
        controls, laws, raw = [], dict[Expr, Distribution](), []
        for s in self.model.states:
            name = symbol(f"{s.name} at first", "control" if s.start is None else "noise", s.shape)
            controls += [Quantity(name, s.set, s.span)] if s.start is None else []
            laws |= {name: s.start} if isinstance(s.start, Distribution) else {}
            raw.append(s.start if isinstance(s.start, Expr) else name)
        plain, successors = self._flat(raw)
        start = dict(zip(self.x, successors, strict=True))
        costs = substitute_all([term.initial + term.constant for term in self.terms], start)
        tests = substitute_all(self._initial, start)
        return Move(controls, laws, 0, plain, successors, costs, apply("add", ZERO, *costs), tests)

    def arrival(self, *, last: bool = False, fences: Sequence[Expr] = ()) -> Arrival:
        """A path that goes on must be within the fences."""
        ends = ONE if last else self.forced
        goes_on = apply("not", ends)
        tests = [*self.entry, *(apply("or", goes_on, test) for test in self._final)]
        tests += [apply("or", ends, fence) for fence in fences]
        return Arrival(tests, apply("add", *self.due, where(ends, self._terminal, self._parts[0])), goes_on)

    @cached_property
    def due(self) -> list[Expr]:
        """What each term charges for its `at`s."""
        return [
            apply(
                "add", ZERO, *(where(apply("eq", self.time, t), e, ZERO) for t, e in term.waypoints.items())
            )
            for term in self.terms
        ]

    @cached_property
    def discount(self) -> float:
        """The factor on each step's costs, or 1 if they share none."""
        return math.exp(-float(self.model.value(self._discounted[0])))

    def refuse_change(self) -> None:
        """With no end of time, every step must be the same but for a discount."""
        model, move = self.model, self.move
        assert model.objective is not None
        span, laws = model.objective.span, [a for law in move.laws.values() for a in law.arguments]
        if any(term.waypoints for term in self.terms) or self._waypoints:
            raise Unfit(span, "there is an `at`, and no end of time")
        parts = [self._discounted[1], *laws, *move.raw, *move.tests, *self.entry, self.forced, self.chosen]
        if any(self.time in e.symbols for e in (*parts, *self._final)):
            raise Unfit(
                span, "the problem changes with the time, otherwise than by one discount on all its costs"
            )
        if not 0 < self.discount <= 1:
            raise Unfit(span, f"the discount factor is {self.discount:g}, not between 0 and 1")
        if self.average and (
            model.stop or self.discount < 1 or any(t.running is not ZERO for t in self.terms)
        ):
            raise Unfit(span, "an average stands beside a total, a discount or a stop")

    def greatest(self, e: Expr) -> float:
        """Of an argument of a law, over a sample of the states, controls and times."""
        model, rng = self.model, np.random.default_rng(0)
        if e.constant:
            return float(model.value(e))
        point = {self.time: np.linspace(self.first, self.first + self.steps, 4096).round()}
        for q in (*model.states, *model.controls):
            ends = zip((q.set.lower, q.set.upper), model.domains.get(q.symbol, (NAN, NAN)), strict=True)
            pairs = ((model.value(bound), model.value(domain)) for bound, domain in ends)
            low, high = (np.where(np.isinf(a) & ~np.isnan(b), b, a).clip(-1e6, 1e6) for a, b in pairs)
            share = rng.uniform(-0.2, 1.2, (4096, *q.shape)).clip(0, 1)
            values = low + (high - low) * share
            point[q.symbol] = values.round() if q.set.integer else values
        flat = flatten(model.at(point), model.x)
        most = float(np.nanmax(model.at(point | dict(zip(self.x, flat.T, strict=True)))(e)))
        if not most < _MOST_COUNT:
            law = next(n.law for n in model.noises if n.law.name in ("poisson", "binomial"))
            raise Unfit(
                law.span, "its range grows without bound; bound what it depends on, or give that a domain"
            )
        return most

    def points(self, real: Array) -> Array:
        """Flat states as columns: these real parts, with each value of the finite ones in turn."""
        points = np.empty((len(self.x), self.space.size, real.shape[1]))
        points[self.real] = real[:, None]
        if self.space.symbols:
            points[~self.real] = self.space.values(np.arange(self.space.size)).T[:, :, None]
        return points.reshape(len(self.x), self.space.size * real.shape[1])

    @cached_property
    def _ends(self) -> list[tuple[Expr, Expr]]:
        ends = (
            pair
            for s in self.model.states
            for pair in zip(entries(s.set.lower), entries(s.set.upper), strict=True)
        )
        return [
            (low if real and np.isfinite(a) else -INF, high if real and np.isfinite(b) else INF)
            for (low, high), real, a, b in zip(ends, self.real, *self.bounds, strict=True)
        ]

    def _flat(self, raw: Sequence[Expr]) -> tuple[list[Expr], list[Expr]]:
        wrapped = map(confined, self.model.states, raw)
        return [e for array in raw for e in entries(array)], [e for array in wrapped for e in entries(array)]

    def _read_constraints(self) -> None:
        always = [self.scalar(c.condition) for c in self.model.constraints if not c.once]
        self._acts = [test for test in always if test.mentions("control", "noise")]
        self._initial: list[Expr] = []
        self._final: list[Expr] = []
        self._waypoints: list[Expr] = []
        for constraint in (c for c in self.model.constraints if c.once):
            if not at_one_time(constraint):
                raise Unfit(
                    constraint.span, "a constraint holds an integral, or ties different times together"
                )
            for parts in map(split, clauses(constraint)):
                timed = [
                    apply("or", apply("ne", self.time, t), self.scalar(e)) for t, e in parts.waypoints.items()
                ]
                self._waypoints += timed
                if parts.terminal is not ZERO:
                    self._final += [self.scalar(parts.terminal)] if self.steps or self.model.stop else []
                elif not timed:
                    self._initial.append(self.scalar(parts.initial + parts.constant))
            exact = [
                r
                for test in (*self._final, *self._waypoints[-1:])
                for r in relations(test)
                if r.test.op == "eq" and not r.test.symbols.isdisjoint(self.reals)
            ]
            if len(exact) > size([u.symbol for u in self.model.controls if u.set.real]):
                raise Unfit(
                    constraint.span, "one step cannot meet so many equalities, and a grid would miss them"
                )
        self.entry = [self.known, *(test for test in always if test not in self._acts), *self._waypoints]
        for x, (low, high) in zip(self.x, self._ends, strict=True):
            self.entry += [apply("le", low, x)] * (low is not -INF) + [apply("le", x, high)] * (
                high is not INF
            )

    @cached_property
    def _discounted(self) -> tuple[Expr, Expr]:
        charge = self._running + (self._terminal if self.model.stop else ZERO)
        return discounted(self.model, charge) or (ZERO, charge)

    @cached_property
    def _parts(self) -> tuple[Expr, Expr]:
        """The running cost's jumps and kinks in the state alone, which a table would blur; and the rest."""
        running = unrolled([self._running])[0]
        return (
            (ZERO, running) if self.average or self.chosen is not ZERO else _apart(running, set(self.reals))
        )


def _apart(cost: Expr, reals: set[Expr]) -> tuple[Expr, Expr]:
    def linear(e: Expr) -> Sequence[Expr]:
        moving = [arg for arg in e.args if arg.mentions("state", "control", "noise")]
        scaled = len(moving) == 1 and (e.op == "mul" or (e.op == "div" and moving[0] is e.args[0]))
        return e.args if e.op in ("add", "neg") else moving if scaled else ()

    parts: dict[Expr, list[Expr]] = {}
    for e in postorder(cost, children=linear):
        if inner := linear(e):
            parts[e] = [rebuild(e, [parts[a][k] if a in inner else a for a in e.args]) for k in (0, 1)]
        else:
            sharp = any(not reals.isdisjoint(each.symbols) for each in switches([e]))
            parts[e] = [e, ZERO] if sharp and not e.mentions("control", "noise") else [ZERO, e]
    return parts[cost][0], parts[cost][1]


def _any(tests: Sequence[Expr]) -> Expr:
    return combine("or", [ZERO, *tests])


def all_of(tests: Sequence[Expr]) -> Expr:
    """With room for rounding, so that a path may ride a constraint."""
    whole = combine("and", [ONE, *tests])
    nodes = postorder(whole, children=lambda e: e.args * (e.op in ("and", "or")))
    exact = {e: between(e.args[0], e.args[1], e.args[1]) for e in nodes if e.op == "eq"}
    return relaxed(substitute(whole, exact), _SLACK)


@lru_cache(maxsize=8)
def stage(model: Model) -> Stage:
    """Raises Unfit for what a grid cannot honour, or hold."""
    admit(model, *_HONOURED)
    refuse_the_whole_path(model)
    reals = size([s.symbol for s in model.states if s.set.real])
    if reals > MOST_STATES:
        need = f"10^{reals * math.log10(13):.0f} points"
        raise Unfit(model.states[0].span, f"a grid of 13 points for each of {reals} real states has {need}")
    searched = max(
        size([u.symbol for u in model.controls if u.set.real]),
        size([s.symbol for s in model.states if s.start is None and s.set.real]),
    )
    if searched > _MOST_CONTROLS:
        raise Unfit(
            model.controls[0].span,
            f"{searched} real controls are too many to search; {_MOST_CONTROLS} can be",
        )
    if model.stop and model.stop.condition.mentions("noise"):
        raise Unfit(model.stop.span, "the stop depends on a noise that is yet to be drawn")
    built = Stage(model)
    if model.endless:
        built.refuse_change()
    elif built.average:
        span = features(model)[Feature.AVERAGE][0]
        raise Unfit(span, "the average is over a finite horizon; write it as a total")
    elif not built.steps:
        raise Unfit(model.time.span, "the horizon has no step")
    _refuse_too_large(built, searched)
    return built


def _refuse_too_large(built: Stage, searched: int) -> None:
    model, laws = built.model, built.move.laws
    points = built.space.size * 9.0 ** len(built.reals)
    if (entries := points * (built.steps or 1)) > MOST_ENTRIES:
        raise Unfit(model.time.span, f"the tables of the coarsest grid have {entries:.3g} entries")
    drawn = [name for name, law in laws.items() if law.name in REAL_LAWS]
    nodes = Outcomes({name: law for name, law in laws.items() if name not in drawn}, built.greatest).size
    choices = Space(model, [u for u in model.controls if not u.set.real]).size * 5.0**searched
    if (
        work := points * choices * nodes * 5.0 ** min(size(drawn), 99) * (built.steps or 20)
    ) > _MOST_EVALUATIONS:
        reason = f"the coarsest grid takes {work:.3g} evaluations over its states, controls and noises"
        raise Unfit((model.noises or model.controls or model.states)[0].span, reason)
