"""`stop when`: the best of ending by each alternative of the condition, and of never stopping."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from ocdsl.derive.structure import Unfit
from ocdsl.methods.trajectory.rewrites import endless
from ocdsl.methods.trajectory.rewrites.arrival import DEPTH, at_once, crosses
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
    local,
    without,
)
from ocdsl.methods.trajectory.rewrites.logic import alternatives
from ocdsl.methods.trajectory.rewrites.ranges import Ranges
from ocdsl.model import calculus
from ocdsl.model.expr import Expr
from ocdsl.model.flat import flatten
from ocdsl.model.functionals import functionals, split
from ocdsl.model.graph import INF, ONE, ZERO, apply, combine, const, substitute, where
from ocdsl.model.model import Constraint, Model
from ocdsl.results.solution import Solution, SolveError

_MOST_STEPS = 200  # tried one by one
_DOUBT = 32  # steps without a stop, after which longer horizons are sampled first
_PATIENCE = 8  # later steps that are tried beyond the best, on a horizon that is longer than `_MOST_STEPS`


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
        return at_once(model)
    ends = stopping.steps() if model.time.discrete else map(stopping.by, stopping.ways)
    outcomes = list(ends)
    solution = best([*outcomes, *stopping.never(outcomes)])
    return local(solution) if model.endless else solution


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
        start = self._start and replace(
            self._start, variables={**self._start.variables, time.name: np.array(self._start.t[-1])}
        )
        problem = self._with(problem, tests, once=True)
        if len(way) > 1 and self._floor(math.inf, self._cost.terminal) == -math.inf:
            problem = self._kept_clear(problem, {})  # or the path would run on, deep into the condition
        outcome = self._not_before(problem, way, start)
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
            if count == _DOUBT and not found and self._out_of_reach(int(min(most, _MOST_STEPS))):
                break
            for way in self.ways:
                outcome = self._not_before(self._after(count, way), way)
                if cost_of(outcome) < least - self._tol * abs(cost_of(outcome)):
                    least, found = cost_of(outcome), count
                yield outcome
        if most > _MOST_STEPS:
            yield SolveError(
                "not converged", f"no stop later than {_MOST_STEPS} steps (line {self._span.line}) is tried"
            )

    def _after(self, count: int, way: list[Expr]) -> Model:
        tests = [apply(test.op, *map(final, test.args)) for test in way]
        return self._with(ending(self._model, const(self._t0 + count)), tests, once=True)

    def _out_of_reach(self, most: int) -> bool:
        """Whether no stop is found on a few longer horizons either."""
        counts = np.unique(np.geomspace(_DOUBT, most, 6).round().astype(int)).tolist()
        probes = (attempt(self._inner, self._after(n, way), None) for n in counts for way in self.ways)
        return bool(self._model.controls) and all(
            isinstance(probe, SolveError) and probe.status == "infeasible" for probe in probes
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
                yield self._not_before(model, None)
            return
        slope = calculus.partial(self._cost.terminal, model.time.symbol)
        timed = slope.constant and model.value(slope) > 0  # the end time of such a path is infinite
        aimed = any(f.op == "final" for f in functionals(*(c.condition for c in model.constraints)))
        if stops and (timed or aimed or self._floor(math.inf, ZERO) >= least):
            return
        longest = max((s.t[-1] - self._t0 for s in stops if isinstance(s, Solution)), default=0)

        def unstopped(problem: Model, start: Solution | None) -> Solution:
            return best([self._not_before(problem, None, start=start)])

        def forever(problem: Model, start: Solution | None) -> Solution:
            return endless.solve(problem, start, unstopped, self._tol, shortest=4 * longest)

        yield attempt(forever, model, self._start)

    def _not_before(self, problem: Model, way: list[Expr] | None, start: Solution | None = None) -> Outcome:
        """The best path that does not stop until it ends, which it does by `way` or with the horizon.

        Keeping clear of the condition is demanded only if the path does not do so by itself.
        """
        start = start or self._start
        outcome = attempt(self._inner, problem, start)
        if isinstance(outcome, SolveError) and outcome.status == "infeasible":
            return outcome
        if isinstance(outcome, SolveError) or self._stops_early(problem, outcome):
            kept = self._kept_clear(problem, {})
            outcome = (
                outcome if kept.constraints == problem.constraints else attempt(self._inner, kept, start)
            )
        if isinstance(outcome, SolveError):
            return outcome
        if self._stops_early(problem, outcome):
            message = f"the best path found meets the `stop when` (line {self._span.line}) before its end"
            return SolveError("infeasible" if problem.time.discrete else "not converged", message, outcome)
        return self._strictly(problem, way or [], outcome) if problem.time.discrete else outcome

    def _strictly(self, problem: Model, way: list[Expr], solution: Solution) -> Outcome:
        """A step that lands on an edge counts as on the wanted side only if it can be moved there."""
        at, margins = along(problem, solution), {}
        for test in dict.fromkeys(test for tests in self.ways for test in tests):
            distances = abs(at(_excess(test)))
            margin = DEPTH * float(distances.max() or 1)
            deciding = distances[:-1] if test.op == "le" else distances[-1:] if test in way else distances[:0]
            if test.op != "eq" and (deciding < margin).any():
                margins[test] = margin
        if not margins:
            return solution
        beyond = [apply("le", final(_excess(e)), -margins[e]) for e in way if e.op == "lt" and e in margins]
        moved = attempt(
            self._inner, self._with(self._kept_clear(problem, margins), beyond, once=True), solution
        )
        return moved if isinstance(moved, SolveError) else solution

    def _kept_clear(self, problem: Model, margins: dict[Expr, float]) -> Model:
        before = apply("lt", problem.time.symbol, problem.time.end) if problem.time.discrete else ONE
        tests = [self._clear_of(way, margins) for way in self.ways]
        return self._with(
            problem, [where(before, test, ONE) for test in tests if test is not ONE], once=False
        )

    def _clear_of(self, way: list[Expr], margins: dict[Expr, float]) -> Expr:
        if all(test.op != "eq" for test in way):
            rooms = [_excess(test) - (margins.get(test, 0) if test.op == "le" else 0) for test in way]
            return apply("le", 0, combine("max", rooms))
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
                met = np.where(equal, abs(excess) < DEPTH**2, excess < -DEPTH).all(axis=1)[:-1]
            else:
                met = crosses(excess, equal) & smooth
            if met.any():
                return True
        return False

    def _with(self, problem: Model, tests: list[Expr], *, once: bool) -> Model:
        added = [Constraint(test, once, None, self._span) for test in tests]
        return replace(problem, constraints=tuple(dict.fromkeys((*problem.constraints, *added))))


def _excess(test: Expr) -> Expr:
    return test.args[0] - test.args[1]
