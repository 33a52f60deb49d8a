"""Time steps of a diffusion, on the logarithm of what they carry.

A step is of first order: callers march with a blur of 1 and of 2, which doubles the step and every added
diffusion, and extrapolate.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from scipy.special import logsumexp

from ocdsl.methods.grid.lattice import Lattice
from ocdsl.methods.grid.linear.chain import Step
from ocdsl.methods.grid.linear.diffusion import Diffusion
from ocdsl.methods.grid.linear.logarithms import without_underflow
from ocdsl.methods.grid.linear.motion import Motion, cell_points, jumps, motion
from ocdsl.methods.grid.linear.stationary import ergodic, first_exit, oversampling
from ocdsl.methods.sampling.process import DT
from ocdsl.model.expr import Array, Expr
from ocdsl.model.flat import Jacobian

BLURS = (1, 2)
_LEAST_SHARE = 1 / 40  # of the steps, for a stretch however brief


class March:
    """By implicit steps of a Markov chain."""

    def __init__(
        self, diffusion: Diffusion, lattice: Lattice, blur: int, tick: Callable[[], None], pairs: int = 0
    ) -> None:
        self.diffusion, self.lattice, self.blur, self.tick = diffusion, lattice, blur, tick
        self.start = int(np.argmin((abs(lattice.points - diffusion.start) / lattice.spacing).sum(axis=1)))
        self._pairs = pairs or self.pairs_for(lattice)
        self._last: Any = None

    @staticmethod
    def pairs_for(lattice: Lattice) -> int:
        """Of steps: refining the lattice refines time as well."""
        return int(lattice.cells.max())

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
            logs = self._across(late, early, logs)
            kept[early], logs = logs, logs + self._penalty(early)
        kept[stops[0]] = logs
        return np.array([kept[t] for t in times])

    def settled(self) -> tuple[Array, float | None]:
        """log ψ on an infinite horizon, and its rate of decay if the cost is an average."""
        diffusion, stride = self.diffusion, oversampling(self.diffusion)
        moving = motion(diffusion, self.lattice.with_cells(stride * self.lattice.cells), diffusion.span[0])
        if diffusion.model.stop:
            return first_exit(moving, self.blur, self.tick)[::stride], None
        logs, decay = ergodic(moving, self.blur, self.tick)
        return logs[::stride], decay

    def logs(self, times: Array) -> tuple[Array, float | None]:
        """As `backward` or as `settled`, by the horizon."""
        if not self.diffusion.model.endless:
            return self.backward(times), None
        logs, decay = self.settled()
        return logs[None], decay

    def _across(self, late: float, early: float, logs: Array) -> Array:
        for step in self._steps(late, early):
            logs = step.backward(logs)
        return logs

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
        lattice = self.lattice
        x = cell_points(lattice, 400_000) if jumps(penalty) else lattice.points
        logs = self._weights(penalty, t, x).reshape(lattice.size, -1)
        mean: Array = logsumexp(logs, axis=1) - math.log(logs.shape[1])
        return mean

    def _weights(self, penalty: Expr, t: float, x: Array) -> Array:
        """Minus the penalty at these states, with each exact target as a narrow Gaussian."""
        diffusion, lattice = self.diffusion, self.lattice
        at = diffusion.at(t, x)
        at.bind(DT, 1.0)
        for target in diffusion.targets:
            when = float(diffusion.model.value(target.time))
            slopes = Jacobian([target.residual], diffusion.model.x)(diffusion.at(when, lattice.points))
            cell = np.nanmedian(((slopes * lattice.spacing) ** 2).sum(axis=2), axis=0)
            variance = self.blur * cell * self._target_variance(when)
            at.bind(
                target.spread, np.sqrt(variance * (when - diffusion.span[0])).reshape(target.spread.shape)
            )
        return np.fmax(-at(without_underflow(penalty)), -np.inf)

    def _target_variance(self, t: float) -> float:
        """In cells."""
        return 1.0

    def _step(self, moving: Motion, dt: float) -> Any:
        return Step(moving, self.blur, dt, moving.killing[self.start])

    def _penalty(self, t: float) -> Array | float:
        return self.weight(self.diffusion.penalties[t], t) if t in self.diffusion.penalties else 0.0

    def _stops(self, times: Array) -> list[float]:
        return sorted(
            {*times.tolist(), *self.diffusion.penalties, *self.diffusion.switches, *self.diffusion.span}
        )

    def _steps(self, begin: float, end: float) -> Iterator[Any]:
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
                moving = known.motion if known else motion(self.diffusion, self.lattice, t)
                known = self._last = self._step(moving, dt)
            yield known


def extrapolated(fine: Array, coarse: Array) -> Array:
    """Of logarithms, to a blur of zero."""
    return np.where(np.isfinite(fine) & np.isfinite(coarse), 2 * fine - coarse, fine)


def snapshots(diffusion: Diffusion, pairs: int) -> Array:
    """So few that they do not shorten the steps, or refining would miss the error in time."""
    while pairs * _LEAST_SHARE > 1:
        pairs = -(-pairs // 2)
    return np.linspace(*diffusion.span, pairs + 1)
