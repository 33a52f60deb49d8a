"""A diffusion as a Markov chain on a lattice: central differences, with no negative rate.

Where the drift outweighs the noise over one cell, the rates stay positive only with some added diffusion.
`blur` multiplies that, so that two chains can be extrapolated to none. An implicit Euler step inverts an
M-matrix, so each entry of the result is positive and has a small relative error, however small it is.
"""

import math
from typing import Any

import numpy as np
from scipy import sparse
from scipy.linalg.lapack import dgttrf, dgttrs
from scipy.sparse.linalg import splu

from ocdsl.methods.grid.linear.diffusion import Mask
from ocdsl.methods.grid.linear.motion import Motion, Move
from ocdsl.model.expr import Array

_BAND = 300.0  # of logarithms: what one floating-point vector holds, with as much to spare for decay


class Links:
    """The rates of one move, down and up, for unequal steps (Shortley and Weller)."""

    def __init__(self, move: Move, blur: int) -> None:
        self._neighbour, reach = move.neighbour, move.reach
        variance = move.variance + blur * np.maximum(abs(move.drift) - move.variance, 0)
        rates = np.maximum(variance + np.array([[-1], [1]]) * move.drift * reach[::-1], 0) / (
            reach * reach.sum(axis=0)
        )
        ends = move.neighbour == np.arange(len(variance))
        rates *= ~ends * (1 + ends[::-1] * (move.axis is not None))  # an end's cell is half as wide
        self.total, self.rates = rates.sum(axis=0), rates * ~move.cut
        # The logarithm of the rate of exits times their weight.
        self.source = move.exits[0]
        if np.isfinite(move.exits).any():
            self.source = np.logaddexp(*(np.log(rates) + move.exits))

    @property
    def generator(self) -> sparse.csr_array:
        """Its diagonal counts the exits too."""
        here = np.arange(len(self.total))
        entries = np.append(self.rates, -self.total), (np.tile(here, 3), np.append(self._neighbour, here))
        return sparse.csr_array(entries, shape=(len(here), len(here)))


def factorise(matrix: Any) -> Any:
    """Without pivoting, which an M-matrix does not need and which would spoil its small entries."""
    return splu(sparse.csc_array(matrix), "MMD_AT_PLUS_A", 0.0, options={"SymmetricMode": True})


class _Tridiagonal:
    """Factors of the lines along one axis, laid end to end."""

    def __init__(self, diagonal: Array, beside: Array, counts: tuple[int, ...], axis: int) -> None:
        self._order = np.moveaxis(np.arange(len(diagonal)).reshape(counts), axis, -1).ravel()
        self._back = np.empty_like(self._order)
        self._back[self._order] = np.arange(len(diagonal))
        down, up = beside[:, self._order]
        # Of the transpose, whose columns are dominant, so that LAPACK does not pivot.
        self._factors = dgttrf(up[:-1], diagonal[self._order], down[1:])[:-1]

    def solve(self, right: Array, transpose: str) -> Array:
        solved: Array = dgttrs(*self._factors, right[self._order], "T" if transpose == "N" else "N")[0]
        return solved[self._back]


def solve_logs(lu: Any, inside: Mask, logs: Array, transpose: str = "N") -> Array:
    """Each band of magnitudes is a right-hand side of its own, so that none underflows."""
    left, total = np.where(inside, logs, -np.inf), None
    while (top := np.fmax.reduce(left)) > -np.inf:
        band = left >= top - _BAND
        right = np.exp(left - top, where=band, out=np.zeros(len(logs)))
        part = np.log(lu.solve(right, transpose)) + top
        total = part if total is None else np.logaddexp(total, part)
        left[band] = -np.inf
    return left if total is None else total


class Step:
    """One move after another, so that the work is in proportion to the points in any dimension.

    Killing up to the rate at the start is applied exactly, and the rest in the matrices.
    """

    def __init__(self, motion: Motion, blur: int, dt: float, usual: float) -> None:
        self.motion, self.dt, lattice = motion, dt, motion.lattice
        self._decay = dt * np.minimum(motion.killing, usual)
        diagonal = 1 + (dt * motion.killing - self._decay) / len(motion.moves)
        self._parts: list[tuple[Any, Array | None]] = []
        for move in motion.moves:
            links = Links(move, blur)
            if move.axis is None or lattice.periodic[move.axis]:
                lu = factorise(sparse.diags_array(diagonal) - dt * links.generator)
            else:
                lu = _Tridiagonal(diagonal + dt * links.total, -dt * links.rates, lattice.counts, move.axis)
            self._parts.append((lu, links.source + math.log(dt) if np.isfinite(links.source).any() else None))

    def backward(self, logs: Array) -> Array:
        logs = logs - self._decay
        for lu, source in self._parts:
            logs = solve_logs(lu, self.motion.inside, logs if source is None else np.logaddexp(logs, source))
        return np.where(self.motion.inside, logs, self.motion.outside)

    def forward(self, logs: Array) -> Array:
        if not self.motion.killing.any():  # nothing can then make a negligible share matter
            logs = np.where(logs > logs.max() - _BAND, logs, -np.inf)
        for lu, _ in reversed(self._parts):
            logs = solve_logs(lu, self.motion.inside, logs, "T")
        return logs - self._decay
