"""`variational` as a controller: the end law is fitted again at each step, starting from the last."""

import math
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np

from ocdsl.derive.structure import Unfit, cost
from ocdsl.methods.agents.variational import PlanOptions
from ocdsl.methods.agents.variational.bound import Bound, Passive
from ocdsl.methods.agents.variational.motion import Motion, times
from ocdsl.methods.agents.variational.scope import scope
from ocdsl.methods.agents.variational.search import Minimum, descended, minima
from ocdsl.methods.method import Run
from ocdsl.model.errors import ProblemError
from ocdsl.model.expr import Array, Expr
from ocdsl.model.model import Model
from ocdsl.results.solution import Solution
from ocdsl_grammar import Diagnostic

_JUMP = 6  # standard deviations of the passive end law, beyond which the last fit is not trusted alone
_PROMPT, _LENIENCE = 5, 1000  # iterations from the last fit, and the factor on `tol` after them


class VariationalPlanner:
    bound: Bound
    motion: Motion
    model: Model

    def __init__(self, options: PlanOptions, run: Run) -> None:
        self._options, self._run = options, run
        self._bound_to: tuple[Model, float | None] | None = None
        self._shaping: set[Expr] = set()  # the params that more than the end cost depends on
        self._passive: tuple[tuple[float, float], Passive] | None = None
        self.reset()

    def reset(self) -> None:
        self.found: list[Minimum] = []  # the best first

    @property
    def diagnostics(self) -> dict[str, Any]:
        if not self.found:
            return {}
        best = self.found[0]
        return {"iterations": best.iterations, "converged": best.converged, "searched": self._searched}

    def step(self, model: Model, varied: Collection[str], x: Array, start: float, end: float | None) -> Array:
        assert end is not None
        last, self.found = self.found[:1], []
        ending = self.bound.moments(last[0].point.shape)[..., 0] if last else None
        rebuilt = self._adopt(model, end)
        self.bound.aim(self._passive_over(start, end), x)
        self.start, self.end, self.x = start, end, x
        found, self._searched = list[Minimum](), True
        if ending is not None and (not rebuilt or last[0].point.shape.shape == self.bound.zero.shape):
            found, self._searched = self._resumed(last[0], ending)
        if self._searched:
            found += minima(self.bound, self._options, self._run)
        self.found = sorted(found, key=lambda minimum: minimum.point.value)
        return self.control(self.found[0].point.shape[..., 0])

    def control(self, shift: Array) -> Array:
        return self.motion.control(self.start, self.x, self.bound.costate(shift))

    def plan(self) -> Solution | None:
        from ocdsl.methods.agents.variational.answer import planned

        return planned(self) if self.found else None

    def _resumed(self, last: Minimum, ending: Array) -> tuple[list[Minimum], bool]:
        """From the same mean end state; and whether other guesses should be tried too."""
        bound, shape = self.bound, last.point.shape.copy()
        away = ending - bound.centre
        if bound.scope.periods.any():
            periods = bound.scope.by_part(bound.scope.periods)[:, : bound.scope.width]
            slip = away - times(bound.passive.root, shape[..., 0])
            away -= periods * np.round(slip / np.where(periods, periods, 1))
        shape[..., 0] = times(bound.passive.inverse, away)
        tol, most = self._options.tol, self._options.iterations
        minimum = descended(bound, shape, tol, min(most, _PROMPT))
        if minimum and not minimum.converged and most > _PROMPT:
            # Now and then a part crosses to another valley. That is slow, and later calls can finish it.
            more = descended(bound, minimum.point.shape, _LENIENCE * tol, most - _PROMPT)
            minimum = more and replace(more, iterations=more.iterations + _PROMPT)
        if minimum is None:
            return [], True
        point, before = minimum.point, last.point
        far = _JUMP + abs(before.shape[..., 0]).max() / 2
        jumped = max(abs(new[..., 0] - before.shape[..., 0]).max() for new in (shape, point.shape)) > far
        return [minimum], bool(jumped or (point.saddle and minimum.iterations < 3 and not before.saddle))

    def _adopt(self, model: Model, end: float) -> bool:
        """Whether anything had to be derived again. New numbers in the end cost alone need nothing."""
        known = self._bound_to and self._bound_to[0]
        rebuilt = known is not model and (
            known is None
            or known.states is not model.states
            or not all(np.array_equal(known.param_values[s], model.param_values[s]) for s in self._shaping)
        )
        if rebuilt:
            self._derive(model)
        moment = end if model.time.symbol in self.bound.scope.terminal.symbols else None
        if self._bound_to != (model, moment):
            self.bound.bind({**model.param_values, model.time.symbol: np.array(end)})
        self.model, self._bound_to = model, (model, moment)
        return rebuilt

    def _derive(self, model: Model) -> None:
        try:
            found = scope(model)
        except Unfit as unfit:
            message = f"'variational' has no controller for these params: {unfit.reason}"
            raise ProblemError.at(model.source, Diagnostic(unfit.span, message, "")) from None
        self.bound, self.motion, self._passive = Bound(found), Motion(found), None
        used = [e for state in model.states for d in state.dynamics for e in (d.rate, d.diffusion)]
        used += [noise.law.arguments[0] for noise in model.noises] + [cost(model).running]
        used += [end for state in model.states for end in (state.set.lower, state.set.upper)]
        self._shaping = {s for e in used for s in e.symbols if s.constant} | found.exponents

    def _passive_over(self, start: float, end: float) -> Passive:
        window = (start, end) if self.motion.timed else (0.0, end - start)
        if not (self._passive and all(map(_same, window, self._passive[0]))):
            self._passive = window, Passive.of(self.motion.over(*window), self.motion.kind, self.bound.scope)
        return self._passive[1]


def _same(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=1e-13)
