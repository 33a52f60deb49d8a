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
from ocdsl.model.recipe import Recipe
from ocdsl.model.rewrites import minimizing
from ocdsl.results.solution import Solution, SolveError
from ocdsl_grammar import Diagnostic


class Controller:
    """`u = controller(x, t, params)`, from `Problem.controller`."""

    def __init__(
        self, recipe: Recipe, model: Model, name: str | None, options: Mapping[str, Any], seed: Any
    ) -> None:
        self._method = method = _chosen(model, name)
        assert method.planning is not None
        settings, self.seed = driver.configured(
            model, replace(method, options=method.planning.options), options, seed
        )
        self._recipe, self._horizon, self._fit = recipe, settings.horizon, method.planning.fit
        self._own = self._model = self._bounded(model)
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
        model = self._with_params(params or {})
        try:
            return self._planner.step(
                minimizing(model), self._varied, _state(model, x), *self._window(model, t)
            )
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

    def _with_params(self, params: Mapping[str, Any]) -> Model:
        if params.keys() != self._given.keys() or not all(
            np.array_equal(value, self._given[name]) for name, value in params.items()
        ):
            self._model = self._bounded(self._recipe.with_params(params).model()) if params else self._own
            self._given = {name: np.array(value) for name, value in params.items()}
            self._varied.update(params)
        return self._model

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

    def _window(self, model: Model, t: Any) -> tuple[float, float | None]:
        first = float(model.value(model.time.start))
        try:
            now = first if t is None else float(t)
        except (TypeError, ValueError):
            now = math.nan
        if not math.isfinite(now) or (model.time.discrete and not now.is_integer()):
            raise ProblemError(
                f"t must be a {'whole' if model.time.discrete else 'finite'} number, not {t!r}"
            )
        if not model.time.end.constant:
            return now, None
        last = float(model.value(model.time.end))
        if self._horizon != "shrinking":
            return now, now + (last - first)
        if now >= last:
            raise ProblemError(f"t = {now:g} leaves nothing of a horizon that shrinks towards {last:g}")
        return now, last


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


def _state(model: Model, x: ArrayLike) -> Array:
    names = ", ".join(state.name for state in model.states)
    try:
        state = np.array(x, dtype=float).ravel()
    except (TypeError, ValueError):
        raise ProblemError(f"x must be a flat array of numbers ({names})") from None
    if len(state) != size(model.x):
        raise ProblemError(f"x must have {size(model.x)} entries ({names}), not {len(state)}")
    if not np.isfinite(state).all():
        raise ProblemError(f"x must be finite, but it is {state.tolist()}")
    return state
