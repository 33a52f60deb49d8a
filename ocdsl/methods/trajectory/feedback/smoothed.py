"""The rewrites that give one smooth problem, which a controller can then keep."""

from dataclasses import replace

import numpy as np

from ocdsl.derive.structure import Unfit
from ocdsl.methods.trajectory.fit import fit_plain, path_statements
from ocdsl.methods.trajectory.rewrites import boundaries, kinks, walls
from ocdsl.methods.trajectory.rewrites.common import along, without
from ocdsl.methods.trajectory.rewrites.slacks import Relaxation
from ocdsl.model.expr import Array
from ocdsl.model.flat import flatten
from ocdsl.model.functionals import functionals
from ocdsl.model.model import Model
from ocdsl.results.solution import Solution


def fit_receding(model: Model) -> None:
    if model.phases:
        raise Unfit(model.phases[0].span, "a plan that moves in time would pass the ends of the phases")
    for expr, span in path_statements(model):
        for waypoint in (f for f in functionals(expr) if f.op == "at"):
            raise Unfit(model.locate(waypoint, span), "a plan that moves in time would pass the waypoint")
    fit_plain(_unbroken(model))


def _unbroken(model: Model) -> Model:
    """With periodic states that go on turning, and constraints for infinite costs."""
    turning = {state.symbol for state in model.states if state.boundary == "periodic"}
    if turning and not any(state.boundary == "reflecting" for state in model.states):
        for constraint in (c for c in model.constraints if c.once and c.condition.symbols & turning):
            raise Unfit(constraint.span, "a periodic state has a target; price it with a cosine instead")
        model = boundaries.unwrapped(model, {})
    return walls.constrained(model) if walls.applies(model) else model


class Smoothed:
    """`model` also has slacks for the kinks in costs and constraints."""

    def __init__(self, original: Model) -> None:
        self._original, self.model = original, _unbroken(original)
        self._relaxation = Relaxation(self.model, in_dynamics=False) if kinks.applies(self.model) else None
        if self._relaxation:
            self.model = self._relaxation.model
        widths = [(s.set.upper - s.set.lower) * int(s.boundary == "periodic") for s in original.states]
        self._periods = flatten(original.value, widths)

    def nearest(self, x: Array, expected: Array) -> Array:
        """The same state, on the turn that a plan has reached."""
        turns = np.divide(expected - x, self._periods, out=np.zeros(len(x)), where=self._periods > 0)
        return np.asarray(x + np.round(turns) * self._periods)

    def restored(self, plan: Solution) -> Solution:
        if self._relaxation:
            at = along(self.model, plan)
            joined = {
                control.name: np.array(at(value)) for control, value in self._relaxation.controls.items()
            }
            plan = without(plan, self._relaxation.helpers)
            first = {name: values[0] for name, values in joined.items()}
            plan = replace(plan, trajectory={**plan.trajectory, **joined}, control={**plan.control, **first})
        return boundaries.wrapped(self._original, plan)
