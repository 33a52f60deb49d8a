"""Coordinates in which the modes that cost nothing are states of their own.

If such a mode grows, so does any rounding in its value, until it seems worth steering. Here its
coefficients are exact zeros, and stay so.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ocdsl.methods.riccati.stage import cleaned, diagonal
from ocdsl.model.expr import Array

_CANCELLED = 1e-8  # looser than the test that finds the modes, whose own errors it must cover


@dataclass(frozen=True)
class Frame:
    """The user's y is `outward` times the frame's. It differs from the identity in the hidden columns."""

    hidden: NDArray[np.bool_]  # by entry of z
    outward: Array

    @classmethod
    def of(cls, modes: Array, gain: Array) -> "Frame":
        """Each of these columns replaces the state that is largest in it; `gain` keeps it free of cost."""
        modes, pivots = modes.copy(), []
        for k in range(modes.shape[1]):
            pivots.append(pivot := abs(modes[:, k]).argmax())
            mode = modes[:, k] / modes[pivot, k]
            modes -= np.outer(mode, modes[pivot])
            modes[:, k] = mode
        modes = np.pad(cleaned(modes, np.ones(1), 1e-14), ((0, 1), (0, 0)))
        outward = np.eye(len(modes) + len(gain))
        outward[:, pivots] = np.vstack([modes, cleaned(gain @ modes, abs(gain) @ abs(modes), _CANCELLED)])
        return cls(np.isin(np.arange(len(modes)), pivots), outward)

    @property
    def inward(self) -> Array:
        """From the user's z to the frame's."""
        n = len(self.hidden)
        return 2 * np.eye(n) - self.outward[:n, :n]

    def map(self, matrix: Array) -> Array:
        """One that takes y to a change of x."""
        inward = self.inward[:-1, :-1]
        return cleaned(
            inward @ matrix @ self.outward, abs(inward) @ abs(matrix) @ abs(self.outward), _CANCELLED
        )

    def form(self, form: Array) -> Array:
        outward = self.outward
        return cleaned(outward.T @ form @ outward, abs(outward.T) @ abs(form) @ abs(outward), _CANCELLED)

    def variance(self, covariance: Array) -> Array:
        """Of the user's y."""
        return diagonal(self.outward @ covariance @ self.outward.T)

    def gain(self, gain: Array) -> Array:
        """The user's."""
        n = len(self.hidden)
        return (gain + self.outward[n:, :n]) @ self.inward

    def value(self, value: Array) -> Array:
        """The user's."""
        return self.inward.T @ value @ self.inward
