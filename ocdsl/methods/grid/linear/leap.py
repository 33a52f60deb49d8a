"""Backward steps that hold at any λ: Gaussian leaps of the paths, along one line after another."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy.ndimage import binary_dilation

from ocdsl.methods.grid.lattice import Lattice
from ocdsl.methods.grid.linear.diffusion import Diffusion, Mask
from ocdsl.methods.grid.linear.gaussian import averaged
from ocdsl.methods.grid.linear.march import March
from ocdsl.methods.grid.linear.motion import Motion, Move, edges, jumps, motion
from ocdsl.methods.grid.linear.stationary import escapes
from ocdsl.model.expr import Array, Expr
from ocdsl.model.graph import ZERO
from ocdsl.results.solution import SolveError

# A wall that is checked only after each step must come this many sd nearer: -ζ(1/2)/√(2π).
_OVERSHOOT = 0.5826
_MOST_CROSSINGS = 200  # of the lattice, on an infinite horizon
_SETTLED = 1e-6  # the relative change over one of them
_STILL = 1e-18  # the variance that stands for none
_TARGET = 0.01  # an exact target's variance, as a share of one step's


class Leap:
    def __init__(self, moving: Motion, dt: float) -> None:
        self.motion, self.dt = moving, dt
        self._farthest = 2 * max(moving.lattice.counts)
        self._moves = []
        for move in moving.moves:
            variance = np.maximum(dt * move.variance, _STILL) * moving.inside
            room, exits = _to_walls(move, _OVERSHOOT * np.sqrt(variance), self._farthest)
            self._moves.append((move, room, exits, dt * move.drift, variance))

    def backward(self, logs: Array, gate: Array | None = None) -> Array:
        """`gate` is how far past each point, at (axis, side), the region goes in which `logs` are finite."""
        moving, decay = self.motion, self.dt * self.motion.killing / 2
        logs = np.where(moving.inside, logs - decay, -np.inf)
        for move, room, exits, means, variances in self._moves:
            reach = ~move.cut * (0.5 if gate is None or move.axis is None else gate[move.axis])
            logs, origins = averaged(
                logs, move.neighbour, move.cut, reach, room, exits, means, variances, self._farthest
            )
            gate = None if gate is None else gate[..., origins]
        return np.where(moving.inside, logs - decay, moving.outside)


def _to_walls(move: Move, shift: Array, farthest: int) -> tuple[Array, Array]:
    """How far the first cut is from each point on either side, and the weight of ending there.

    It is never past the last point inside: that point would not feel it in a short step.
    """
    if not move.cut.any():
        return np.full(move.cut.shape, np.inf), move.exits
    last, gone = np.where(move.cut, np.arange(move.cut.shape[1]), move.neighbour), 1.0 * ~move.cut
    for _ in range(farthest.bit_length()):
        gone, last = gone + np.take_along_axis(gone, last, 1), np.take_along_axis(last, last, 1)
    reach = np.take_along_axis(np.where(move.cut, move.reach, np.inf), last, 1)
    room = np.where(np.isfinite(reach), gone + np.minimum(reach - shift, 0), np.inf)
    return room, np.take_along_axis(move.exits, last, 1)


class Leaps(March):
    @staticmethod
    def pairs_for(lattice: Lattice) -> int:
        """Fewer than a chain's: each leap interpolates, which blurs an edge that is still close."""
        return -(-int(lattice.cells.max()) // (4 if len(lattice.counts) < 3 else 2))

    def weight(self, penalty: Expr, t: float) -> Array:
        """At the points, since a leap finds the edges. A region that holds no point counts by its share."""
        logs = self._weights(penalty, t, self.lattice.points)
        if not jumps(penalty):
            return logs
        held = (logs > -np.inf).reshape(self.lattice.counts)
        near = binary_dilation(held, np.ones((3,) * held.ndim, bool)).ravel()
        return np.where(held.ravel(), logs, np.where(near, -np.inf, super().weight(penalty, t)))

    def settled(self) -> tuple[Array, float | None]:
        """By leaps of about one cell, until they change nothing but the level of an average cost."""
        moving, stops = (
            motion(self.diffusion, self.lattice, self.diffusion.span[0]),
            self.diffusion.model.stop,
        )
        inside, cells = moving.inside, int(self.lattice.cells.max())
        if not inside.any():
            return moving.outside, None if stops else np.inf
        urge = abs(moving.killing - (0 if stops else moving.killing[inside].min()))
        speed = sum(abs(m.drift) + np.sqrt(2 * m.variance * urge) + m.variance / cells for m in moving.moves)
        step = self._step(moving, self.blur / float(np.median(np.asarray(speed)[inside])))
        free = escapes(moving) & bool(stops)
        logs = np.where(free | (not stops), 0, -np.inf)
        for _ in range(_MOST_CROSSINGS * cells):
            self.tick()
            last, logs = logs, np.where(free, 0, step.backward(logs))
            changes = np.where(logs == last, 0, logs - last)[inside]
            drop = 0.0 if stops else -float(np.median(changes))
            if abs(changes + drop).max() <= _SETTLED * abs(np.median(logs[inside])) / cells < np.inf:
                return logs, None if stops else drop / step.dt
            logs += drop
        raise SolveError("not converged", "the cost over an infinite horizon does not settle")

    def _across(self, late: float, early: float, logs: Array) -> Array:
        gate = self._gate(late)
        for step in self._steps(late, early):
            logs, gate = step.backward(logs, gate), None
        return logs

    def _gate(self, t: float) -> Array | None:
        diffusion = self.diffusion
        penalty = diffusion.penalties.get(t, ZERO) + (diffusion.terminal if t == diffusion.span[1] else ZERO)
        if not jumps(penalty):
            return None

        def allowed(x: Array) -> Mask:
            return self._weights(penalty, t, x) > -np.inf

        return np.array([np.where(cut, reach, 0.5) for _, cut, reach, _ in edges(allowed, self.lattice)])

    def _target_variance(self, t: float) -> float:
        moving, (first, last) = motion(self.diffusion, self.lattice, t), self.diffusion.span
        rate = max(move.variance.mean() for move in moving.moves)
        return float(_TARGET * rate * (last - first) / self._pairs)

    def _step(self, moving: Motion, dt: float) -> Leap:
        return Leap(moving, dt)


class _Hemmed(Leaps):
    """With every wall one point nearer, which shows how much it matters that walls lie on points."""

    def _step(self, moving: Motion, dt: float) -> Leap:
        moves = []
        for move in moving.moves:
            cut, exits, reach = (
                np.take_along_axis(a, move.neighbour, 1) for a in (move.cut, move.exits, move.reach)
            )
            moves.append(
                replace(
                    move,
                    cut=np.logical_or(move.cut, cut),
                    exits=np.fmax(move.exits, exits),
                    reach=np.where(cut, reach, move.reach),
                )
            )
        return Leap(replace(moving, moves=moves), dt)


class _Opened(Leaps):
    """With half a step added to every region that is required at one time."""

    def _gate(self, t: float) -> Array | None:
        gate = super()._gate(t)
        return None if gate is None else gate + 0.5


@np.errstate(all="ignore")
def edge_error(diffusion: Diffusion, coarser: Lattice, tick: Callable[[], None]) -> float:
    """On a lattice twice as fine: the cost of moving walls by a step, and regions' edges by a quarter."""
    times = np.array(diffusion.span[: 1 if diffusion.model.endless else 2])
    shares: dict[type[Leaps], float] = {}
    if any(move.cut.any() for t in times for move in motion(diffusion, coarser, t).moves):
        shares[_Hemmed] = 1 / 2
    if any(map(jumps, [*diffusion.penalties.values(), diffusion.terminal])):
        shares[_Opened] = 1 / 4

    def cost(kind: type[Leaps]) -> float:
        march = kind(diffusion, coarser, 1, tick)
        logs, decay = march.logs(times)
        return float(logs[0, march.start] if decay is None else decay) / diffusion.coldness

    usual = cost(Leaps) if shares else 0.0
    return sum(share * abs(cost(kind) - usual) for kind, share in shares.items())
