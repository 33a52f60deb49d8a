"""A diffusion whose paths carry a weight, as functions of time and of a batch of flat states."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from ocdsl.derive.probes import probes
from ocdsl.derive.structure import Feature, Unfit, features
from ocdsl.derive.temperature import covariance_times
from ocdsl.methods.closed_loop import Policy
from ocdsl.methods.grid.refinement import fit_grid
from ocdsl.methods.sampling.requirements import Target
from ocdsl.model.calculus import degree
from ocdsl.model.evaluate import Evaluator
from ocdsl.model.expr import Array, Expr, postorder
from ocdsl.model.flat import Jacobian, element_name, flatten, size, unflatten
from ocdsl.model.graph import INF, ZERO
from ocdsl.model.model import Model

Mask = NDArray[np.bool_]


@dataclass(frozen=True, eq=False)
class Diffusion:
    """A path's weight is exp(-coldness × its cost). A wall, or a cost of inf, makes it zero."""

    model: Model
    drifts: Sequence[Expr]  # of each state
    policy: Policy | None = None  # gives the controls that the expressions still hold; zero without one
    coldness: float = 0.0  # 1/λ
    running: Expr = ZERO
    terminal: Expr = ZERO  # also where a path stops
    # Minus the logarithm of a further factor, by time; with the equalities that it holds.
    penalties: Mapping[float, Expr] = field(default_factory=dict)
    targets: Sequence[Target] = ()

    def at(self, t: float, x: Array) -> Evaluator:
        model = self.model
        u = np.zeros((len(x), size(model.u))) if self.policy is None else self.policy(np.full(len(x), t), x)
        controls = unflatten(model.u, np.reshape(u, (len(x), size(model.u))))
        return model.at({model.time.symbol: t, **unflatten(model.x, x), **controls})

    def covariance(self, at: Evaluator) -> Array:
        """G ν Gᵀ at each point."""
        gains = self._gains(at)
        covariance: Array = gains @ self._variances(at) @ gains.swapaxes(-1, -2)
        return covariance

    def stopped(self, at: Evaluator) -> Mask:
        stopped: Mask = at(self.model.stop.condition if self.model.stop else ZERO) > 0
        return stopped

    def inside(self, at: Evaluator) -> Mask:
        """Where a path goes on."""
        inside: Mask = ~self.stopped(at) & (at(self.running) != np.inf)
        for wall in self._walls:
            inside &= at(wall) > 0
        for state in self.model.states:
            if not state.boundary:
                within = (at(state.set.lower) < at(state.symbol)) & (at(state.symbol) < at(state.set.upper))
                inside &= within.reshape(len(inside), -1).all(axis=1)
        return inside

    @cached_property
    def obstructed(self) -> bool:
        """Whether there can be points outside between two that are inside."""
        return bool(self._walls or self.model.stop) or INF in postorder(self.running)

    @cached_property
    def walls_move(self) -> bool:
        parts = [*self._walls, *([self.model.stop.condition] if self.model.stop else [])]
        parts += [self.running] if INF in postorder(self.running) else []
        return any(self.model.time.symbol in part.symbols for part in parts)

    def leaving(self, at: Evaluator) -> Array:
        """The logarithm of the weight with which a path ends at these points, which are not inside."""
        return np.where(self.stopped(at), -self.coldness * at(self.terminal), -np.inf)

    @cached_property
    def span(self) -> tuple[float, float]:
        return float(self.model.value(self.model.time.start)), float(self.model.value(self.model.time.end))

    @cached_property
    def start(self) -> Array:
        """A flat state at which paths can start."""
        starts = [state.start for state in self.model.states if state.start is not None]
        return flatten(self.model.value, [s if isinstance(s, Expr) else s.arguments[0] for s in starts])

    @cached_property
    def steady(self) -> bool:
        """Whether the generator stays the same between the switches."""
        reached = postorder(*self._coefficients, children=lambda e: () if self._is_switch(e) else e.args)
        return self.policy is None and not any(e is self.model.time.symbol for e in reached)

    @cached_property
    def switches(self) -> list[float]:
        """The times at which a comparison such as `t < 1` changes, so that no step straddles one."""
        at, found = self.model.at({self.model.time.symbol: [0.0, 1.0]}), []
        for e in filter(self._is_switch, postorder(*self._coefficients)):
            at_zero, at_one = at(e.args[0] - e.args[1])
            found += np.ravel(at_zero / (at_zero - at_one)).tolist()
        return [time for time in found if self.span[0] < time < self.span[1]]

    def _is_switch(self, e: Expr) -> bool:
        t = self.model.time.symbol
        if e.op not in ("lt", "le") or {s for s in e.symbols if s.data.kind != "param"} != {t}:
            return False
        return degree(e.args[0] - e.args[1], [t]) == 1

    def admit(self) -> None:
        """Raise Unfit for what the generator cannot discretise."""
        model, found = self.model, features(self.model)
        fit_grid(model)
        conditions = [(c.condition, c.span) for c in model.constraints if not c.once]
        for condition, span in conditions + ([(model.stop.condition, model.stop.span)] if model.stop else []):
            if any(e.op in ("eq", "ne") and not e.constant for e in postorder(condition)):
                raise Unfit(span, "an equality along the path has no inside; write it with <= or >=")
        covariance = np.nan_to_num(self.covariance(model.at(probes(model))))
        quiet = ~covariance.diagonal(axis1=1, axis2=2).any(axis=0)
        correlated = np.triu(covariance, 1).any()
        edges = [Feature.STOP, Feature.BOUNDED_STATE, Feature.PATH_CONSTRAINT]
        for feature in found.keys() & {*edges, Feature.REFLECTING}:
            span, name = found[feature]
            if correlated:
                raise Unfit(
                    span, f"{feature.value.format(name)}, and the noises of the states are correlated"
                )
            if quiet.any() and feature in edges:
                still = element_name(model.x, np.argmax(quiet))
                raise Unfit(span, f"{feature.value.format(name)}, and no noise drives '{still}'")

    @cached_property
    def _coefficients(self) -> list[Expr]:
        """All that the generator depends on."""
        model = self.model
        parts = [*self.drifts, self.running, *self._walls]
        parts += [noise.law.arguments[0] for noise in model.noises]
        parts += [state.dynamics[0].diffusion for state in model.states]
        return parts + ([model.stop.condition, self.terminal] if model.stop else [])

    @cached_property
    def _walls(self) -> list[Expr]:
        return [constraint.condition for constraint in self.model.constraints if not constraint.once]

    @cached_property
    def _gains(self) -> Jacobian:
        return Jacobian([state.dynamics[0].diffusion for state in self.model.states], self.model.w)

    @cached_property
    def _variances(self) -> Jacobian:
        noises = self.model.noises
        return Jacobian([covariance_times(n.law.arguments[0], n.symbol) for n in noises], self.model.w)
