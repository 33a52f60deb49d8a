"""`coordination` in closed loop. Each step starts from the last one's messages and routes."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from ocdsl.methods.agents.coordination import Options
from ocdsl.methods.agents.coordination.answer import solution_of
from ocdsl.methods.agents.coordination.fleet import Choice, Fleet
from ocdsl.methods.method import Run
from ocdsl.model.expr import Array
from ocdsl.model.functionals import functionals
from ocdsl.model.graph import const
from ocdsl.model.model import Model
from ocdsl.results.solution import Solution

_SETTLED = 1e-3
_LEAST_SWEEPS, _MOST_SWEEPS, _VISITS = 15, 100, 150_000  # the last, to an agent's targets in one step
_AFFORDABLE = 3e5  # entries of exact inference


class Replanner:
    def __init__(self, options: Options, run: Run) -> None:
        self._options, self._run = options, run
        self._fleet: Fleet | None = None
        self._model: Model | None = None
        self._timed = False
        self._last: tuple[Fleet, Choice, Array, float, float] | None = None

    @property
    def diagnostics(self) -> dict[str, Any]:
        return self._last[0].diagnostics(self._last[1].beliefs) if self._last else {}

    def step(self, model: Model, varied: Collection[str], x: Array, start: float, end: float | None) -> Array:
        assert end is not None
        fleet, options = self._fleet_for(model, end), self._options
        sweeps = min(max(_VISITS // fleet.agents.graph.valid.size, _LEAST_SWEEPS), _MOST_SWEEPS)
        choice = fleet.choice(
            fleet.weights(x, start, end), options.tol or _SETTLED, options.iterations or sweeps
        )
        self._last = fleet, choice, x, start, end
        return choice.control.copy()

    def plan(self) -> Solution | None:
        return solution_of(*self._last) if self._last else None

    def reset(self) -> None:
        self._last = None
        if self._fleet:
            self._fleet.reset()

    def _fleet_for(self, model: Model, end: float) -> Fleet:
        if model is not self._model:
            ends = [f for f in functionals(*model.expressions) if f.op == "final"]
            self._timed = any(model.time.symbol in f.symbols for f in ends)
        elif self._fleet and not (self._timed and self._fleet.model.value(self._fleet.model.time.end) != end):
            return self._fleet
        planned = replace(model, time=replace(model.time, end=const(end))) if self._timed else model
        fleet = Fleet(planned, self._options, self._options.samples or 0, self._run, affordable=_AFFORDABLE)
        if self._fleet:
            fleet.inference.resume(self._fleet.inference)
        self._model, self._fleet = model, fleet
        return fleet
