"""Model-predictive control: what is the same whichever method makes the plans."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ocdsl.derive.structure import Unfit
from ocdsl.methods import METHODS, driver
from ocdsl.methods.method import Method, Run
from ocdsl.model.errors import ProblemError
from ocdsl.model.expr import Array
from ocdsl.model.flat import size
from ocdsl.model.graph import const
from ocdsl.model.model import Model
from ocdsl.model.recipe import Recipe, as_numbers
from ocdsl.model.rewrites import minimizing
from ocdsl.results.solution import Solution, SolveError
from ocdsl_grammar import Diagnostic


class Controller:
    """`u = controller(x, t, params)`, from `Problem.controller`."""

    _model: Model

    def __init__(
        self, recipe: Recipe, model: Model, name: str | None, options: Mapping[str, Any], seed: Any
    ) -> None:
        self._method = method = _chosen(model, name)
        assert method.planning is not None
        settings, self.seed = driver.configured(
            model, replace(method, options=method.planning.options), options, seed
        )
        self._recipe, self._horizon, self._fit = recipe, settings.horizon, method.planning.fit
        self._refits = method.planning.refits
        self._own = self._bounded(model)
        self._adopt(self._own)
        self._given: dict[str, Any] = {}
        self._varied: set[str] = set()
        self._planner = method.planning.planner(settings, Run(self.seed))

    def __repr__(self) -> str:
        return f"<Controller by {self.method} for {self._own.source.name}>"

    def __call__(
        self, x: ArrayLike, t: float | None = None, params: Mapping[str, Any] | None = None
    ) -> Array:
        """The flat control for a flat state. What is left out of `t` and `params` is the problem's own.

        Raises SolveError if there is no plan; the next call may succeed.
        """
        if params or self._given:
            self._set_params(params or {})
        try:
            return self._planner.step(self._minimizing, self._varied, self._state(x), *self._window(t))
        except SolveError as error:
            error.method, error.seed = self.method, self.seed
            error.solution = error.solution and replace(self._finished(error.solution), status=error.status)
            raise

    @property
    def method(self) -> str:
        return self._method.name

    @property
    def diagnostics(self) -> dict[str, Any]:
        """Of the last call."""
        return dict(self._planner.diagnostics)

    @property
    def plan(self) -> Solution | None:
        """The last one that succeeded. It has no error estimate."""
        plan = self._planner.plan()
        return plan and self._finished(plan)

    def reset(self) -> None:
        """Forget the last plan, as after the plant has been moved."""
        self._planner.reset()

    def _finished(self, plan: Solution) -> Solution:
        return driver.finished(plan, self._model, self._method, "as a controller", self.seed)

    def _set_params(self, params: Mapping[str, Any]) -> None:
        given = {name: _fingerprint(value) for name, value in params.items()}
        if given == self._given:
            return
        if not params:
            self._adopt(self._own)
        elif model := self._recipe.revalued(self._own, params):
            self._adopt(self._bounded(model) if self._refits else model)
        else:
            self._adopt(self._bounded(self._recipe.with_params(params).model()))
        self._given = given
        self._varied.update(params)

    def _adopt(self, model: Model) -> None:
        """Work out here whatever need not be at each call."""
        time = model.time
        if model is self._own or time is not self._model.time:
            self._first, self._size = float(model.value(time.start)), size(model.x)
            self._last = float(model.value(time.end)) if time.end.constant else None
        self._model, self._minimizing = model, minimizing(model)

    def _bounded(self, model: Model) -> Model:
        """With the horizon of one plan, if the method can make it."""
        time, horizon = model.time, self._horizon
        try:
            if not time.start.constant:
                raise Unfit(time.span, "the start time is to be optimised")
            if isinstance(horizon, float):
                if not time.end.constant:
                    raise Unfit(time.span, "the end time is to be optimised, so 'horizon' cannot set it")
                if time.discrete and not horizon.is_integer():
                    raise ProblemError(f"in discrete time the horizon is a number of steps, not {horizon:g}")
                model = replace(model, time=replace(time, end=time.start + const(horizon)))
            elif model.endless:
                raise Unfit(time.span, "the horizon is endless; give a plan's length as the option 'horizon'")
            self._fit(minimizing(model))
        except Unfit as unfit:
            message = f"'{self.method}' has no controller for this problem: {unfit.reason}"
            raise ProblemError.at(model.source, Diagnostic(unfit.span, message, "")) from None
        return model

    def _window(self, t: Any) -> tuple[float, float | None]:
        first, last, discrete = self._first, self._last, self._model.time.discrete
        try:
            now = first if t is None else float(t)
        except (TypeError, ValueError):
            now = math.nan
        if not math.isfinite(now) or (discrete and not now.is_integer()):
            raise ProblemError(f"t must be a {'whole' if discrete else 'finite'} number, not {t!r}")
        if last is None:
            return now, None
        if self._horizon != "shrinking":
            return now, now + (last - first)
        if now >= last:
            raise ProblemError(f"t = {now:g} leaves nothing of a horizon that shrinks towards {last:g}")
        return now, last

    def _state(self, x: ArrayLike) -> Array:
        try:
            state = np.array(x, dtype=float).ravel()
        except (TypeError, ValueError):
            raise ProblemError(f"x must be a flat array of numbers ({self._names})") from None
        if len(state) != self._size:
            raise ProblemError(f"x must have {self._size} entries ({self._names}), not {len(state)}")
        if not all(map(math.isfinite, state.tolist())):
            raise ProblemError(f"x must be finite, but it is {state.tolist()}")
        return state

    @property
    def _names(self) -> str:
        return ", ".join(state.name for state in self._model.states)


def _fingerprint(value: Any) -> object:
    """Equal only for equal values, even if the caller changes an array in place."""
    if isinstance(value, str):
        return value
    numbers = as_numbers(value)
    return object() if numbers is None else (numbers.shape, numbers.tobytes())


def _chosen(model: Model, name: str | None) -> Method[Any]:
    able = [method for method in METHODS.values() if method.planning]
    if name is None:
        preferred = [method for method in able if model.preference and model.preference.method == method.name]
        fitting = [method for method in able if driver.verdict(model, method).applies]
        return (preferred or fitting or able)[0]
    if not driver.named(name).planning:
        names = " or ".join(method.name for method in able)
        raise ProblemError(f"'{name}' has no controller; use {names}, or a solution's policy")
    return METHODS[name]
