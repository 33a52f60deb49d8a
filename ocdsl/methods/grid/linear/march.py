"""Time steps of a chain, on the logarithm of what they carry.

An implicit Euler step inverts an M-matrix, so each entry of the result is positive and has a small relative
error, however small it is. The step is of first order: callers march with a blur of 1 and of 2, which doubles
the step and every added diffusion, and extrapolate.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu
from scipy.special import logsumexp

from ocdsl.methods.grid.lattice import Lattice
from ocdsl.methods.grid.linear.diffusion import Diffusion, Mask
from ocdsl.methods.grid.linear.generator import Chain, cell_points, chain, jumps
from ocdsl.methods.sampling.process import DT
from ocdsl.model.expr import Array, Expr
from ocdsl.model.flat import Jacobian

BLURS = (1, 2)
_LEAST_SHARE = 1 / 40  # of the steps, for a stretch however brief
_BAND = 300.0  # of logarithms: what one floating-point vector holds, with as much to spare for decay


def factorise(matrix: Any) -> Any:
    """Without pivoting, which an M-matrix does not need and which would spoil its small entries."""
    return splu(sparse.csc_array(matrix), "MMD_AT_PLUS_A", 0.0, options={"SymmetricMode": True})


def solve_logs(lu: Any, inside: Mask, logs: Array, transpose: str = "N") -> Array:
    """Each band of magnitudes is a right-hand side of its own, so that none underflows."""
    present = np.flatnonzero(inside & (logs > -np.inf))
    if not len(present):
        return np.full_like(logs, -np.inf)
    top = logs[present].max()
    bands, column = np.unique((top - logs[present]) // _BAND, return_inverse=True)
    scales = top - _BAND * bands
    right = np.zeros((len(logs), len(bands)), order="F")
    right[present, column] = np.exp(np.minimum(logs[present] - scales[column], 0))
    total: Array = np.logaddexp.reduce(np.log(lu.solve(right, transpose)) + scales, axis=1)
    return total


class Step:
    """Killing up to the rate at the start is applied exactly, and the rest in the matrix."""

    def __init__(self, chain: Chain, dt: float, usual: float) -> None:
        self.chain, self.dt = chain, dt
        self._decay = dt * np.minimum(chain.killing, usual)
        self._lu = factorise(sparse.diags_array(1 + dt * chain.killing - self._decay) - dt * chain.generator)

    def backward(self, logs: Array) -> Array:
        solved = solve_logs(
            self._lu,
            self.chain.inside,
            np.logaddexp(logs - self._decay, self.chain.source + math.log(self.dt)),
        )
        return np.where(self.chain.inside, solved, self.chain.outside)

    def forward(self, logs: Array) -> Array:
        if not self.chain.killing.any():  # nothing can then make a negligible share matter
            logs = np.where(logs > logs.max() - _BAND, logs, -np.inf)
        return solve_logs(self._lu, self.chain.inside, logs, "T") - self._decay


class March:
    def __init__(
        self, diffusion: Diffusion, lattice: Lattice, blur: int, tick: Callable[[], None], pairs: int = 0
    ) -> None:
        self.diffusion, self.lattice, self.blur, self.tick = diffusion, lattice, blur, tick
        self._start = int(np.argmin((abs(lattice.points - diffusion.start) / lattice.spacing).sum(axis=1)))
        self._pairs = pairs or lattice.cells.max()  # of steps: refining the lattice refines time as well
        self._last: Step | None = None

    def backward(self, times: Array, final: Array | None = None) -> Array:
        """log ψ at these times, from the end cost or from `final`. It leaves out a penalty at that very time,
        except at the ends."""
        diffusion, stops = self.diffusion, self._stops(times)
        if final is None:
            at = diffusion.at(stops[-1], self.lattice.points)
            final = self.weight(diffusion.coldness * diffusion.terminal, stops[-1])
            final = np.where(diffusion.inside(at), final, diffusion.leaving(at))
        logs = final + self._penalty(stops[-1])
        kept = {stops[-1]: logs}
        for late, early in itertools.pairwise(stops[::-1]):
            for step in self._steps(late, early):
                logs = step.backward(logs)
            kept[early], logs = logs, logs + self._penalty(early)
        kept[stops[0]] = logs
        return np.array([kept[t] for t in times])

    def forward(self, times: Array, logs: Array) -> Array:
        """The logarithm of the weight at each point at these times, from that at the first."""
        stops = self._stops(times)
        kept = {stops[0]: logs + self._penalty(stops[0])}
        for early, late in itertools.pairwise(stops):
            logs = kept[early]
            for step in self._steps(early, late):
                logs = step.forward(logs)
            kept[late] = logs + self._penalty(late) if late < stops[-1] else logs
        return np.array([kept[t] for t in times])

    def weight(self, penalty: Expr, t: float) -> Array:
        """Minus the penalty. One that jumps is averaged over each cell, to place its edges between points."""
        diffusion, lattice = self.diffusion, self.lattice
        at = diffusion.at(t, cell_points(lattice, 400_000) if jumps(penalty) else lattice.points)
        at.bind(DT, 1.0)
        for target in diffusion.targets:  # each is a Gaussian about one cell wide
            when = float(diffusion.model.value(target.time))
            slopes = Jacobian([target.residual], diffusion.model.x)(diffusion.at(when, lattice.points))
            variance = self.blur * np.nanmedian(((slopes * lattice.spacing) ** 2).sum(axis=2), axis=0)
            at.bind(
                target.spread, np.sqrt(variance * (when - diffusion.span[0])).reshape(target.spread.shape)
            )
        logs = -at(penalty).reshape(len(lattice.points), -1)
        mean: Array = logsumexp(np.where(np.isnan(logs), -np.inf, logs), axis=1) - math.log(logs.shape[1])
        return mean

    def _penalty(self, t: float) -> Array | float:
        return self.weight(self.diffusion.penalties[t], t) if t in self.diffusion.penalties else 0.0

    def _stops(self, times: Array) -> list[float]:
        return sorted(
            {*times.tolist(), *self.diffusion.penalties, *self.diffusion.switches, *self.diffusion.span}
        )

    def _steps(self, begin: float, end: float) -> Iterator[Step]:
        first, last = self.diffusion.span
        share = max(abs(end - begin) / (last - first), _LEAST_SHARE)
        pairs = math.ceil(self._pairs * share * (1 - 1e-9))
        count = 2 * pairs // self.blur
        dt = abs(end - begin) / count
        if begin in self.diffusion.switches:
            self._last = None
        for t in begin + (end - begin) * (np.arange(count) + 0.5) / count:
            self.tick()
            known = self._last if self.diffusion.steady else None
            if known is None or not math.isclose(known.dt, dt, rel_tol=1e-9):
                rates = known.chain if known else chain(self.diffusion, self.lattice, t, self.blur)
                known = self._last = Step(rates, dt, rates.killing[self._start])
            yield known


def extrapolated(fine: Array, coarse: Array) -> Array:
    """Of logarithms, to a blur of zero."""
    return np.where(np.isfinite(fine) & np.isfinite(coarse), 2 * fine - coarse, fine)
