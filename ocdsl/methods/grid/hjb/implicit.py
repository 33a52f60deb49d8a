"""Steps back in time whose length is set by accuracy alone, for when stable explicit ones are too short."""

import math

import numpy as np

from ocdsl.methods.grid.hjb.chain import Chain
from ocdsl.methods.grid.hjb.scheme import Scheme
from ocdsl.model.expr import Array

_GAMMA = 1 + 0.5**0.5
_TOLERANCE = 4.0  # times 1/points², so that refining the grid shows this error too
_TINY = 1e-150


class Implicit:
    """The two-stage Rosenbrock method ROS2, which has second order with any matrix: here the chain's."""

    def __init__(self, scheme: Scheme) -> None:
        self._scheme, self._chain = scheme, Chain(scheme)
        self._tolerance = _TOLERANCE / max(scheme.counts) ** 2

    def __call__(self, values: Array, now: float, length: float) -> tuple[Array | None, float]:
        """The values one step earlier, or None if that was too long. Then the length to try next."""
        scheme, inertia = self._scheme, 1 / (_GAMMA * length)
        report = scheme.report(values, now)
        inverse = self._chain.inverse(report, np.zeros(scheme.size, bool), inertia)
        first = inverse(report.hamiltonian * inertia)
        slope = scheme.report(values + length * first, now - length).hamiltonian
        second = inverse((slope - 2 * first) * inertia)
        moved = values + length * (1.5 * first + 0.5 * second)
        size = np.abs(values) + np.abs(moved).mean() + _TINY
        error = float((abs(length * (first + second) / 2) / size).mean()) / self._tolerance
        if not math.isfinite(error):
            return None, length / 10
        return moved if error <= 1 else None, length * min(2, max(0.1, 0.9 / math.sqrt(error + _TINY)))
