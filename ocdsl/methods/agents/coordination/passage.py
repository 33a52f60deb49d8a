"""Gaussian transition kernels with killing, and how they join. States have a last entry of 1."""

import math
from typing import NamedTuple

import numpy as np

from ocdsl.model.expr import Array
from ocdsl.results.solution import SolveError

_ORDER = 15  # of the Taylor series, which is taken where the norm is below 1/2


class Passage(NamedTuple):
    """From x to y, the weight exp(-xᵀ·square·x/2 - level) N(y; flow·x, spread). Leading axes are a batch."""

    square: Array
    level: Array
    flow: Array
    spread: Array

    @classmethod
    def toll(cls, square: Array) -> "Passage":
        """A cost that is paid at once."""
        return cls(square, np.zeros(square.shape[:-2]), np.eye(square.shape[-1]) + 0 * square, 0 * square)

    @classmethod
    def of(cls, exponent: Array) -> "Passage":
        """From the logarithm of the Hamiltonian flow; for fixed coefficients, h·[[A, -D], [-Q, -Aᵀ]].

        Its exponential may overflow, so a short piece is doubled instead.
        """
        n = exponent.shape[-1] // 2
        a, d, q = (
            abs(exponent[..., i : i + n - 1, j : j + n - 1]).sum(-1).max()
            for i, j in ((0, 0), (0, n), (n, 0))
        )
        if not np.isfinite(exponent).all():
            raise SolveError("not converged", "an agent's dynamics or cost is not finite")
        doublings = max(0, math.frexp(2 * (a + math.sqrt(d * q)))[1])
        short, whole = exponent / 2**doublings, np.eye(2 * n)
        for k in range(_ORDER + 2 * n, 0, -1):  # a chain of integrators needs a term for each
            whole = np.eye(2 * n) + short @ whole / k
        back = np.asarray(np.linalg.inv(whole[..., n:, n:]), float)
        level = (np.trace(short[..., :n, :n], axis1=-2, axis2=-1) - np.linalg.slogdet(back)[1]) / 2
        passage = cls(-back @ whole[..., n:, :n], level, back.mT, -whole[..., :n, n:] @ back)
        for _ in range(doublings):
            passage = passage.then(passage)
        return passage

    def at(self, position: int | slice) -> "Passage":
        return Passage(*(part[position] for part in self))

    def damping(self, square: Array) -> Array:
        """What a cost at its end does to its flow and its spread."""
        stiffness = np.eye(square.shape[-1]) + self.spread @ square
        if (np.linalg.eigvals(stiffness).real <= 0).any():
            raise SolveError("not converged", "an agent that ignored its target could gain without limit")
        return np.asarray(np.linalg.inv(stiffness), float)

    def then(self, other: "Passage") -> "Passage":
        damping = self.damping(other.square)
        flow = damping @ self.flow
        return Passage(
            self.square + self.flow.mT @ other.square @ flow,
            self.level + other.level - np.linalg.slogdet(damping)[1] / 2,
            other.flow @ flow,
            other.spread + other.flow @ damping @ self.spread @ other.flow.mT,
        )

    def joined(self) -> "Passage":
        """Those along the first axis, two by two."""
        while (count := len(self.level)) > 1:
            pairs = self.at(slice(0, count - 1, 2)).then(self.at(slice(1, count, 2)))
            odd = self.at(slice(count - count % 2, count))
            self = Passage(*map(np.concatenate, zip(pairs, odd, strict=True)))
        return self.at(0)
