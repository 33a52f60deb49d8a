"""The exact solution of a Riccati equation with constant coefficients, over a span that can be doubled.

This is the structure-preserving doubling of Anderson (1978) and of Chu, Fan and Lin (2005). Stiffness
costs it only a doubling for each factor of two.
"""

import math
from dataclasses import dataclass

import numpy as np

from ocdsl.methods.riccati.stage import speed, symmetric
from ocdsl.model.expr import Array

_PADE = (1, 1 / 2, 5 / 44, 1 / 66, 1 / 792, 1 / 15840, 1 / 665280)
_REACH = 0.5  # the span times the speed, up to which that approximant is exact to rounding


@dataclass(frozen=True)
class Flow:
    """The map from a later value P to `cost + transition' P (I + reach P)^-1 transition`."""

    transition: Array
    reach: Array
    cost: Array

    def __call__(self, value: Array) -> Array:
        through = np.linalg.solve(np.eye(len(value)) + self.reach @ value, self.transition)
        return symmetric(self.cost + self.transition.T @ value @ through)

    def bounded(self, value: Array) -> bool:
        """Whether the cost over the span has a minimum, given that it has one for a later value of zero."""
        return bool(np.linalg.eigvals(self.reach @ value).real.min(initial=0) > -1)

    def doubled(self) -> "Flow":
        a, g, q = self.transition, self.reach, self.cost
        inverse = np.linalg.inv(np.eye(len(a)) + g @ q)
        through = inverse @ a
        return Flow(a @ through, symmetric(g + a @ (inverse @ g) @ a.T), symmetric(q + a.T @ q @ through))


@dataclass(frozen=True)
class Equation:
    """-dP/dt = A'P + PA - PGP + Q."""

    a: Array
    g: Array
    q: Array

    @property
    def hamiltonian(self) -> Array:
        return np.block([[self.a, -self.g], [-self.q, -self.a.T]])

    @property
    def short(self) -> float:
        """The longest span for `flow`."""
        return _REACH / rate if (rate := speed(self.hamiltonian)) else math.inf

    def flow(self, span: float) -> Flow:
        n, step = len(self.a), self.hamiltonian * span
        square = step @ step
        fourth, one = square @ square, np.eye(2 * n)
        even = one + _PADE[2] * square + fourth @ (_PADE[4] * one + _PADE[6] * square)
        odd = step @ (_PADE[1] * one + _PADE[3] * square + _PADE[5] * fourth)
        # (even - odd) (z, p) later = (even + odd) (z, p) earlier, solved for the later z and the earlier p.
        later, earlier = even - odd, even + odd
        ends = np.linalg.solve(
            np.hstack([later[:, :n], -earlier[:, n:]]), np.hstack([earlier[:, :n], -later[:, n:]])
        )
        return Flow(ends[:n, :n], symmetric(-ends[:n, n:]), symmetric(ends[n:, :n]))

    def over(self, span: float) -> Flow:
        """For any span, if the cost is convex."""
        halvings = max(0, math.ceil(math.log2(max(span / self.short, 1))))
        flow = self.flow(span / 2**halvings)
        for _ in range(halvings):
            flow = flow.doubled()
        return flow


def without_cross_terms(dynamics: Array, cost: Array, inverse_weight: Array) -> tuple[Array, Array, Array]:
    """A, G and Q once the square in the control is completed."""
    n = len(dynamics)
    b, gain = dynamics[:, n:], inverse_weight @ cost[n:, :n]
    return dynamics[:, :n] - b @ gain, b @ inverse_weight @ b.T, symmetric(cost[:n, :n] - cost[:n, n:] @ gain)
