"""An agent around its passive control, with its noise written in the directions of its controls.

Noise and control cost match, so dx = drift dt + B·lever dξ for a unit Wiener process ξ, where
lever·leverᵀ = λR⁻¹. To push ξ at the rate a takes the control passive + lever·a, and costs λ|a|²/2.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ocdsl.derive.parts.targets import Team
from ocdsl.derive.structure import cost
from ocdsl.model.arrays import entries, sum_of_products
from ocdsl.model.calculus import degree, derivative
from ocdsl.model.evaluate import Evaluator
from ocdsl.model.expr import Array, Expr
from ocdsl.model.flat import flatten, unflatten
from ocdsl.model.graph import ONE, ZERO, apply, stack, substitute, substitute_all, symbol
from ocdsl.model.rewrites import settled

TEMPERATURE = symbol("temperature of agents", "param")
Matrix = list[list[Expr]]


@dataclass(frozen=True)
class Weights:
    """Of each member (first axis) and target (second), with their standard errors if they are sampled."""

    log: Array  # of the uncontrolled density at the target, times the mean of exp(-own cost/λ) on the way
    control: Array  # that is best for this target alone
    log_error: Array | None = None
    control_error: Array | None = None


@dataclass(frozen=True)
class Paths:
    """Time is first, then the member."""

    t: Array
    mean: Array
    sd: Array
    control: Array


class Motion:
    """Costs are in units of λ."""

    def __init__(self, team: Team, temperature: float) -> None:
        self.team, self.model = team, team.kind.model
        model = self.model
        self.params = {**model.param_values, TEMPERATURE: np.array(temperature)}
        running = cost(model).running
        rates = [e for state in model.states for e in entries(state.dynamics[0].rate)]
        idle = {u: stack([ZERO] * u.size, u.shape) for u in model.u}
        slopes = gradient(running, model.u)
        root = _inverse_root([substitute_all(gradient(slope, model.u), idle) for slope in slopes])
        pulled = [sum_of_products(column, substitute_all(slopes, idle)) for column in zip(*root, strict=True)]
        self.passive = [-sum_of_products(row, pulled) for row in root]
        self.lever = [[apply("sqrt", TEMPERATURE) * e for e in row] for row in root]
        rest = iter(self.passive)
        passive = {u: stack([next(rest) for _ in range(u.size)], u.shape) for u in model.u}
        self.drift = substitute_all(rates, passive)
        inputs = [substitute_all(gradient(rate, model.u), idle) for rate in rates]
        self.gain = [
            [sum_of_products(row, column) for column in zip(*self.lever, strict=True)] for row in inputs
        ]
        self.potential = substitute(running, passive) / TEMPERATURE
        self.end_cost = team.end_cost / TEMPERATURE
        self.states, self.controls = len(rates), len(slopes)

    @property
    def expressions(self) -> list[Expr]:
        return [*self.drift, *(e for row in self.gain for e in row), self.potential, self.end_cost]

    @cached_property
    def linear(self) -> bool:
        limits = [(e, 0) for row in (*self.gain, *self.lever) for e in row]
        limits += [(e, 1) for e in (*self.drift, *self.passive)] + [(self.potential, 2), (self.end_cost, 2)]
        return all(degree(self._settled(e), self.model.x) <= limit for e, limit in limits)

    def _settled(self, e: Expr) -> Expr:
        """What differs between members may be zero for the first alone, so it is hidden."""
        hidden = {s: symbol(s.name, "auxiliary") for s in (*self.team.kind.varying, TEMPERATURE)}
        return settled(self.model, substitute(e, hidden))

    def at(self, members: np.typing.NDArray[np.intp], t: Array | float, x: Array) -> Evaluator:
        """A batch, with one member and one state a row."""
        own = {s: values[members] for s, values in self.team.kind.varying.items()}
        return Evaluator({**self.params, **own, self.model.time.symbol: t, **unflatten(self.model.x, x)})

    def control(
        self, members: np.typing.NDArray[np.intp], t: Array | float, x: Array, pushes: Array
    ) -> Array:
        """For each row, any number of pushes: (rows, any, controls)."""
        at, count = self.at(members, t, x), self.controls
        lever = flatten(at, [e for row in self.lever for e in row]).reshape(len(x), count, count)
        return flatten(at, self.passive)[:, None] + pushes @ lever.mT


def gradient(scalar: Expr, symbols: list[Expr]) -> list[Expr]:
    return [entry for s in symbols for entry in entries(derivative(scalar, s))]


def _inverse_root(weight: Matrix) -> Matrix:
    """Columns that are orthonormal under the weight, by Gram-Schmidt: root·rootᵀ is its inverse."""
    columns: Matrix = []
    for k in range(len(weight)):
        column = [ONE if i == k else ZERO for i in range(len(weight))]
        for earlier in columns:
            overlap = sum_of_products(weight[k], earlier)
            column = [c - overlap * e for c, e in zip(column, earlier, strict=True)]
        length = apply("sqrt", sum_of_products(weight[k], column))
        columns.append([c / length for c in column])
    return [list(row) for row in zip(*columns, strict=True)]
