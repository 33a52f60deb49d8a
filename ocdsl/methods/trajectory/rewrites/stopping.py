"""`stop when`: the best of ending by each alternative of the condition, and of never stopping."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from ocdsl.derive.structure import Unfit
from ocdsl.methods.trajectory.rewrites import endless
from ocdsl.methods.trajectory.rewrites.common import (
    Outcome,
    Solve,
    along,
    at_start,
    attempt,
    best,
    cost_of,
    ending,
    final,
    helper,
    without,
)
from ocdsl.methods.trajectory.rewrites.logic import alternatives
from ocdsl.methods.trajectory.rewrites.ranges import Ranges
from ocdsl.model import calculus
from ocdsl.model.expr import Array, Expr
from ocdsl.model.flat import flatten
from ocdsl.model.functionals import functionals, split
from ocdsl.model.graph import INF, ONE, ZERO, apply, combine, const, substitute, where
from ocdsl.model.model import Constraint, Model
from ocdsl.results.solution import Solution, SolveError

_MOST_STEPS = 200  # tried one by one
_PATIENCE = 8  # later steps that are tried beyond the best, on a horizon that is longer than `_MOST_STEPS`
_DEPTH = 1e-5  # how far, relative to its range, a path may dip into the condition without having stopped


def applies(model: Model) -> bool:
    return model.stop is not None


def ways(model: Model) -> list[list[Expr]]:
    """The alternatives of the condition, if the problem is one that can be stopped."""
    assert model.stop is not None
    condition, span = model.stop.condition, model.stop.span
    if condition.mentions("control") or condition.whole:
        raise Unfit(span, "when to stop depends on more than the states and the time")
    if model.phases or any(f.op == "at" for f in functionals(*model.expressions)):
        raise Unfit(span, "the process can stop before a phase or a waypoint")
    if not model.time.start.constant:
        raise Unfit(span, "the process can stop early, and the time at which it starts is free")
    return alternatives(model, condition, span)


def solve(model: Model, start: Solution | None, inner: Solve, tol: float) -> Solution:
    stopping = _Stopping(model, start, inner, tol)
    first = at_start(model)
    if any(all(first(test) for test in way) for way in stopping.ways):
        return _at_once(model)
    ends = stopping.steps() if model.time.discrete else map(stopping.by, stopping.ways)
    outcomes = list(ends)
    return best([*outcomes, *stopping.never(outcomes)])


class _Stopping:
    def __init__(self, model: Model, start: Solution | None, inner: Solve, tol: float) -> None:
        assert model.stop is not None and model.objective is not None
        self.ways, self._span = ways(model), model.stop.span
        self._model, self._start, self._inner, self._tol = replace(model, stop=None), start, inner, tol
        self._t0, self._cost = float(model.value(model.time.start)), split(model.objective.value)
        self._ranges = Ranges(model)

    def by(self, way: list[Expr]) -> Outcome:
        """A free end time at which these comparisons hold."""
        model, end = self._model, self._model.time.end
        label = f"the last {model.time.symbol.name}"
        time = helper(label, "variable", model.time.span, model.time.start, end if end.constant else INF)
        tests = [apply("eq" if len(way) == 1 else test.op, *map(final, test.args)) for test in way]
        if len(way) == 1 and not np.isfinite(at_start(model)(_excess(way[0]))):
            tests = [apply(way[0].op, *map(final, way[0].args))]  # a free start may lie within the condition
        tests += [apply("le", final(rate), 0) for rate in self._entries(way)]
        tests += [] if end.constant else [apply("le", time.symbol, end)]
        problem = replace(ending(model, time.symbol), variables=(*model.variables, time))
        outcome = self._not_before(self._with(problem, tests, once=True), ends=True)
        if isinstance(outcome, SolveError):
            outcome.solution = outcome.solution and without(outcome.solution, [time])
            return outcome
        return without(outcome, [time])

    def _entries(self, way: list[Expr]) -> Iterator[Expr]:
        """Of each edge that the path starts on, the rate of its excess, so that no time at all is no stop."""
        model = self._model
        motion = {state.symbol: state.dynamics[0].rate for state in model.states} | {model.time.symbol: ONE}
        for test in way:
            if test.op != "eq" and at_start(model)(_excess(test)) == 0:
                rate = calculus.along(_excess(test), motion)
                if not rate.constant and not rate.mentions("control"):
                    yield rate

    def steps(self) -> Iterator[Outcome]:
        """Each number of steps in turn, until more cannot help or have long ceased to."""
        model = self._model
        most = float(model.value(model.time.end)) - self._t0
        least, found = math.inf, 0
        for count in range(1, int(min(most, _MOST_STEPS)) + 1):
            long_past = most > _MOST_STEPS and found and count > 2 * found + _PATIENCE
            if long_past or self._floor(count, self._cost.terminal) >= least:
                return
            for way in self.ways:
                tests = [apply(test.op, *map(final, test.args)) for test in way]
                problem = self._with(ending(model, const(self._t0 + count)), tests, once=True)
                outcome = self._not_before(problem, ends=True)
                if cost_of(outcome) < least - self._tol * abs(cost_of(outcome)):
                    least, found = cost_of(outcome), count
                yield outcome
        if most > _MOST_STEPS:
            yield SolveError(
                "not converged", f"no stop later than {_MOST_STEPS} steps (line {self._span.line}) is tried"
            )

    def _floor(self, length: float, terminal: Expr) -> float:
        """No path that lasts this long or longer costs less."""
        cost, t = self._cost, self._model.time.symbol
        running = self._ranges(cost.running)[0]
        slope = calculus.partial(terminal, t)
        if running < 0 or cost.waypoints:
            return -math.inf
        if slope.constant and self._model.value(slope) > 0:
            running += float(self._model.value(slope))
            terminal = substitute(terminal, {t: self._model.time.start})
        others = sum(self._ranges(e)[0] for e in (terminal, cost.initial, cost.constant, cost.rest))
        return others + (running and running * length)

    def never(self, stops: Sequence[Outcome]) -> Iterator[Outcome]:
        """Going on to the end, unless that is sure to be no better."""
        model, least = self._model, min(map(cost_of, stops), default=math.inf)
        length = self._ranges(model.time.end)[0] - self._t0
        if not model.endless:
            if least == math.inf or self._floor(length, self._cost.terminal) < least:
                yield self._not_before(model, ends=False)
            return
        slope = calculus.partial(self._cost.terminal, model.time.symbol)
        timed = slope.constant and model.value(slope) > 0  # the end time of such a path is infinite
        aimed = any(f.op == "final" for f in functionals(*(c.condition for c in model.constraints)))
        if stops and (timed or aimed or self._floor(math.inf, ZERO) >= least):
            return
        longest = max((s.t[-1] - self._t0 for s in stops if isinstance(s, Solution)), default=0)

        def unstopped(problem: Model, start: Solution | None) -> Solution:
            return best([self._not_before(problem, ends=False, start=start)])

        def forever(problem: Model, start: Solution | None) -> Solution:
            return endless.solve(problem, start, unstopped, self._tol, shortest=4 * longest)

        yield attempt(forever, model, self._start)

    def _not_before(self, problem: Model, *, ends: bool, start: Solution | None = None) -> Outcome:
        """Keeping clear of the condition is demanded only if the path does not do so by itself."""
        start = start or self._start
        outcome = attempt(self._inner, problem, start)
        if isinstance(outcome, SolveError) and outcome.status == "infeasible":
            return outcome
        if isinstance(outcome, Solution) and not self._stops_early(problem, outcome):
            return outcome
        t, end = problem.time.symbol, problem.time.end
        before = apply("lt", t, end) if problem.time.discrete and ends else ONE
        clear = [where(before, test, ONE) for way in self.ways if (test := self._clear_of(way)) is not ONE]
        if clear:
            outcome = attempt(self._inner, self._with(problem, clear, once=False), start)
        if isinstance(outcome, Solution) and self._stops_early(problem, outcome):
            message = (
                f"the best path that was found meets the `stop when` (line {self._span.line}) before its end"
            )
            return SolveError("infeasible" if problem.time.discrete else "not converged", message, outcome)
        return outcome

    def _clear_of(self, way: list[Expr]) -> Expr:
        if all(test.op != "eq" for test in way):
            return apply("le", 0, combine("max", [_excess(test) for test in way]))
        side = np.sign(at_start(self._model)(_excess(way[0])))
        if len(way) > 1 or self._model.time.discrete or np.isnan(side):
            return ONE
        return apply("le", 0, float(side) * _excess(way[0]))

    def _stops_early(self, problem: Model, solution: Solution) -> bool:
        at, smooth = along(problem, solution), np.ones(len(solution.t) - 1, bool)
        for state in problem.states:
            if state.boundary == "periodic":
                jumps = abs(np.diff(at(state.symbol), axis=0)) > at(state.set.upper - state.set.lower)[1:] / 2
                smooth &= ~jumps.reshape(len(smooth), -1).any(axis=1)
        for way in self.ways:
            excess = flatten(at, [_excess(test) for test in way])
            excess = excess / np.maximum(abs(excess).max(axis=0), 1e-300)
            equal = np.array([test.op == "eq" for test in way], bool)
            if problem.time.discrete:
                met = np.where(equal, abs(excess) < _DEPTH**2, excess < -_DEPTH).all(axis=1)[:-1]
            else:
                met = _crosses(excess, equal) & smooth
            if met.any():
                return True
        return False

    def _with(self, problem: Model, tests: list[Expr], *, once: bool) -> Model:
        added = [Constraint(test, once, None, self._span) for test in tests]
        return replace(problem, constraints=(*problem.constraints, *added))


def _excess(test: Expr) -> Expr:
    return test.args[0] - test.args[1]


def _crosses(excess: Array, equal: NDArray[np.bool_]) -> Array:
    """Whether every comparison holds at once somewhere on the straight line between each two rows."""
    if equal.sum() > 1:  # a path misses a point by as little as it likes
        return np.zeros(len(excess) - 1, bool)
    last_clear = len(excess) - 1 - (abs(excess[::-1]) > _DEPTH).argmax(axis=0)
    approach = np.sign(excess[last_clear, np.arange(len(equal))])  # arriving at an equality is no crossing
    level = -_DEPTH * np.where(equal, approach, 1)
    a, b = excess[:-1] - level, excess[1:] - level
    with np.errstate(all="ignore"):
        root = a / (a - b)
    entered = np.where(equal | (a > 0), np.where(a * b < 0, root, np.inf), 0)
    left = np.where(equal | (b > 0), np.where(a * b < 0, root, -np.inf), 1)
    return np.asarray(entered.max(axis=1, initial=0) <= left.min(axis=1, initial=1))


def _at_once(model: Model) -> Solution:
    """The condition holds at the start, so nothing happens."""
    assert model.objective is not None and model.stop is not None
    at = at_start(model)

    def value(e: Expr) -> float:
        while found := [f for f in functionals(e) if not f.args[-1].whole]:
            e = substitute(e, {f: ZERO if f.op in ("integral", "total") else f.args[-1] for f in found})
        return float(at(e))

    if model.variables or np.isnan(flatten(at, model.x)).any():
        raise Unfit(model.stop.span, "the process stops at its start, with quantities still to be chosen")
    for constraint in model.constraints:
        if not constraint.condition.mentions("control") and not value(constraint.condition):
            message = (
                f"the process stops at its start, where the constraint on line {constraint.span.line} fails"
            )
            raise SolveError("infeasible", message)
    terms: dict[str, float] = {}
    for term in model.objective.terms:
        terms[term.label] = terms.get(term.label, 0) + value(term.value)
    idle = {u.name: np.clip(0, model.value(u.set.lower), model.value(u.set.upper)) for u in model.controls}
    return Solution(
        objective=sum(terms.values()),
        error=0,
        t=np.array([float(at(model.time.symbol))]),
        trajectory={x.name: np.array(at(x))[None] for x in model.x} | {k: u[None] for k, u in idle.items()},
        control=idle,
        control_error={name: np.zeros_like(u) for name, u in idle.items()},
        terms=terms,
        notes=("The condition for stopping holds at the start, so no control has any effect.",),
    )
