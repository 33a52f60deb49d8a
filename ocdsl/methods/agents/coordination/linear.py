"""Weights and controls in closed form, for agents with linear dynamics and quadratic costs."""

import math

import numpy as np

from ocdsl.methods.agents.coordination.motion import Motion, Paths, Weights, gradient
from ocdsl.methods.agents.coordination.passage import Passage
from ocdsl.methods.agents.coordination.timetable import edges
from ocdsl.model.expr import Array, Expr
from ocdsl.model.flat import flatten
from ocdsl.model.model import Model
from ocdsl.results.solution import SolveError

_GAUSS = 0.5 + np.array([-1, 1]) * math.sqrt(3) / 6
_SHOWN = 64  # steps of a mean path
_FIRST_STEPS, _MOST_STEPS, _MOST_PIECES = 16, 4096, 2**16  # for coefficients that change with time


class LinearAgents:
    def __init__(self, motion: Motion, whole: Model, steps: int | None) -> None:
        self._whole, self._work = whole, 0
        self.motion, self.fixed = motion, motion.team.fixed
        x, time = motion.model.x, motion.model.time.symbol
        self._rates = [e for rate in motion.drift for e in (*gradient(rate, x), rate)]
        self._gains = [e for row in motion.gain for e in row]
        self._running, self._ending = self._form(motion.potential), self._form(motion.end_cost)
        along = [*self._rates, *self._gains, *self._running]
        self._timed = any(time in e.symbols for e in along)
        differ = any(e.symbols & motion.team.kind.varying.keys() for e in (*along, *self._ending))
        self._everyone = np.arange(len(motion.team.targets))
        self._unlike = self._everyone if differ else self._everyone[:1]
        self._toll = Passage.toll(self._values(self._ending, np.zeros(1), motion.states + 1)[0])
        self._still = None if self._timed else self._hamiltonian(np.zeros(1))
        self.steps = max(4, steps or _FIRST_STEPS) if self._timed else 1
        self._refines = self._timed and steps is None

    def refine(self) -> bool:
        """Doubles the steps, if that may help."""
        if refines := self._refines and self.steps < _MOST_STEPS and self._work < _MOST_PIECES:
            self.steps *= 2
        return refines

    def weights(self, x: Array, start: float, end: float, halvings: int = 0) -> Weights:
        steps = max(1, self.steps >> halvings)
        whole = self._pieces(start, end, steps)[1].joined().then(self._toll)
        state = np.column_stack([x, np.ones(len(x))])[..., None]
        white = self._whitening(whole)
        misses = (self.motion.team.targets - (whole.flow[:, self.fixed] @ state).mT) @ white.mT
        pull = whole.square @ state
        scale = np.linalg.slogdet(white)[1] - len(self.fixed) * math.log(2 * math.pi) / 2
        log = (scale - whole.level - (state.mT @ pull)[:, 0, 0] / 2)[:, None] - (misses**2).sum(-1) / 2
        slopes = misses @ (white @ whole.flow[:, self.fixed]) - pull.mT
        return Weights(np.where(self.motion.team.allowed, log, -np.inf), self._controls(start, x, slopes))

    def paths(self, x: Array, start: float, end: float, shares: Array) -> Paths:
        """A mixture of bridges, one for each target."""
        times, pieces = self._pieces(start, end, max(_SHOWN, self.steps))
        steps, fixed, targets = len(times) - 1, self.fixed, self.motion.team.targets
        ahead = [self._toll]
        for k in reversed(range(steps)):
            ahead.insert(0, pieces.at(k % len(pieces.level)).then(ahead[0]))
        mean = np.column_stack([x, np.ones(len(x))])[..., None]
        white = self._whitening(ahead[0])
        misses = (targets - (ahead[0].flow[:, fixed] @ mean).mT) @ white.mT
        miss = shares[:, None] @ misses
        excess = (misses - miss).mT @ (shares[..., None] * (misses - miss)) - np.eye(len(fixed))
        spread, rows = 0 * ahead[0].spread, []
        for k, t in enumerate(times):
            reach = white @ ahead[k].flow[:, fixed]
            regression = spread @ reach.mT
            centre = mean + regression @ miss.mT
            variance = np.diagonal(spread + regression @ excess @ regression.mT, axis1=1, axis2=2)
            control = self._controls(t, centre[:, :-1, 0], miss @ reach - (ahead[k].square @ centre).mT)
            rows.append((centre[:, :-1, 0], np.sqrt(variance[:, :-1].clip(0)), control[:, 0]))
            if k < steps:
                piece = pieces.at(k % len(pieces.level))
                damping = piece.damping(ahead[k + 1].square)
                flow = damping @ piece.flow
                mean, spread = flow @ mean, flow @ spread @ flow.mT + damping @ piece.spread
        return Paths(times, *map(np.array, zip(*rows, strict=True)))

    def _form(self, cost: Expr) -> list[Expr]:
        """The entries of Q, where the cost is [x, 1]·Q·[x, 1]/2, to be evaluated at x = 0."""
        slopes = gradient(cost, x := self.motion.model.x)
        return [*(e for slope in slopes for e in (*gradient(slope, x), slope)), *slopes, 2 * cost]

    def _values(self, exprs: list[Expr], times: Array, rows: int) -> Array:
        """Matrices by time and member."""
        members = np.tile(self._unlike, len(times))
        at = self.motion.at(
            members, times.repeat(len(self._unlike)), np.zeros((len(members), self.motion.states))
        )
        return flatten(at, exprs).reshape(len(times), len(self._unlike), rows, len(exprs) // rows)

    def _hamiltonian(self, times: Array) -> Array:
        n = self.motion.states
        rates, gains = (
            np.pad(self._values(e, times, n), [(0, 0), (0, 0), (0, 1), (0, 0)])
            for e in (self._rates, self._gains)
        )
        return np.block([[rates, -gains @ gains.mT], [-self._values(self._running, times, n + 1), -rates.mT]])

    def _pieces(self, start: float, end: float, steps: int) -> tuple[Array, Passage]:
        """The steps' edges and passages. Unless these are all one, they are Magnus's of order four."""
        if self._still is not None:
            return np.linspace(start, end, steps + 1), Passage.of((end - start) / steps * self._still)
        times = edges(self._whole, start, end, steps)
        self._work, h = len(times) * len(self._unlike), np.diff(times)
        early, late = (h[:, None, None, None] * self._hamiltonian(times[:-1] + h * node) for node in _GAUSS)
        return times, Passage.of((early + late) / 2 + math.sqrt(3) / 12 * (late @ early - early @ late))

    def _whitening(self, whole: Passage) -> Array:
        try:
            return np.linalg.inv(np.linalg.cholesky(whole.spread[:, self.fixed][:, :, self.fixed]))
        except np.linalg.LinAlgError:
            raise SolveError(
                "infeasible", "an agent cannot steer each of the states that its targets fix"
            ) from None

    def _controls(self, t: float, x: Array, slopes: Array) -> Array:
        """From gradients of log ψ."""
        gains = self._values(self._gains, np.array([t]), self.motion.states)[0]
        return self.motion.control(self._everyone, t, x, slopes[..., :-1] @ gains)
