"""The means and covariances under a feedback, forward in time, and what they cost.

This never looks at the value function, so its total checks the Riccati solution.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ocdsl.methods.method import Progress
from ocdsl.methods.riccati import radau
from ocdsl.methods.riccati.backward import MOST_PANELS, Accuracy, Policy, chunks, inside
from ocdsl.methods.riccati.breaks import resolution
from ocdsl.methods.riccati.flow import Equation
from ocdsl.methods.riccati.frame import Frame
from ocdsl.methods.riccati.stage import Stage, closed_map, diagonal, speed, symmetric
from ocdsl.methods.riccati.system import System
from ocdsl.model.expr import Array
from ocdsl.results.policies import Schedule, lagrange
from ocdsl.results.solution import SolveError

_LABEL = "Closed loop"


@dataclass(frozen=True)
class Path:
    t: Array
    mean: Array  # of y, time first
    variance: Array  # in the user's coordinates, where the mean is in the system's
    terms: Array  # each term's cost
    size: float  # of those costs, were none to cancel another along the way
    gross: float  # the same for their monomials: rounding is relative to this


class _Moments(NamedTuple):
    """Of y, at one time or several."""

    mean: Array
    covariance: Array | None
    gains: Array

    @classmethod
    def of(cls, gains: Array, mean: Array, covariance: Array | None) -> "_Moments":
        """From those of z."""
        if covariance is not None:
            covariance = np.concatenate([covariance, gains @ covariance], axis=-2)
            covariance = np.concatenate([covariance, covariance @ gains.mT], axis=-1)
        return cls(_with_controls(gains, mean), covariance, gains)

    def at(self, k: int) -> "_Moments":
        return _Moments(self.mean[k], None if self.covariance is None else self.covariance[k], self.gains[k])

    def variance(self, frame: Frame | None = None) -> Array:
        """In the user's coordinates, if these moments' frame is given."""
        if self.covariance is None:
            return np.zeros_like(self.mean)
        return frame.variance(self.covariance) if frame else diagonal(self.covariance).copy()

    def costs(self, forms: Sequence[Array]) -> Array:
        """One row a time: the mean of each form, then the size of what may have cancelled in them all."""
        n, sizes = self.gains.shape[-1], abs(self.gains)
        sd = _with_controls(sizes, np.sqrt(abs(self.variance()[..., :n])))
        small, large = abs(self.mean) + sd, _with_controls(sizes, abs(self.mean[..., :n])) + sd
        columns = [_bilinear(self.mean, form, self.mean) for form in forms]
        if self.covariance is not None:
            for k, form in enumerate(forms):
                columns[k] += np.einsum("...ij,...ij->...", form, self.covariance)
        return np.stack([*columns, sum(_bilinear(small, abs(form), large) for form in forms)], axis=-1)


def _with_controls(gains: Array, z: Array) -> Array:
    return np.concatenate([z, (gains @ z[..., None])[..., 0]], axis=-1)


def _bilinear(left: Array, form: Array, right: Array) -> Array:
    result: Array = ((form @ right[..., None])[..., 0] * left).sum(axis=-1)
    return result


class _Ledger:
    """Adds up costs, as rows from `_Moments.costs`."""

    def __init__(self, system: System) -> None:
        self.system = system
        self.totals, self.size = np.zeros(len(system.running) + 1), 0.0

    def add(self, weights: Array, costs: Array) -> None:
        self.totals += weights @ costs
        self.size += float(weights @ abs(costs[:, :-1]).sum(axis=1))

    def add_instant(self, time: float, moments: _Moments) -> None:
        if forms := self.system.instants.get(time):
            zero = np.zeros_like(next(iter(forms.values())))
            self.add(
                np.ones(1), moments.costs([forms.get(k, zero) for k in range(len(self.totals) - 1)])[None]
            )

    def discount(self, times: Array) -> Array:
        return np.exp(-self.system.rate * (times - self.system.start))

    def path(self, t: Array, mean: Array, variance: Array) -> Path:
        if not (finite := np.isfinite(mean + variance).all(axis=1)).all():
            raise _overflow(t[finite.argmin()])
        return Path(t, mean, variance.clip(0), self.totals[:-1], self.size, float(self.totals[-1]))


def _overflow(time: float) -> SolveError:
    return SolveError("overflow", f"the states grow past the largest number at t = {time:.6g}")


def forward(
    system: System,
    policy: Policy,
    end: float,
    shown: float,
    steps: int | None,
    accuracy: Accuracy,
    progress: Progress,
) -> Path:
    """The costs are counted as far as `end`, and the path is given as far as `shown`."""
    if system.discrete:
        path, count = _recursion(system, policy, end, progress), int(shown - system.start) + 1
        return replace(path, t=path.t[:count], mean=path.mean[:count], variance=path.variance[:count])
    march = March(system, accuracy)
    schedule = follow(march, policy, end, progress)
    t = _shown_times(np.append(schedule.edges[schedule.edges < shown], shown), steps)
    moments = np.empty((len(t), *schedule.matrices.shape[2:]))
    for panel, rows, weights in schedule.panels(t):
        moments[rows] = radau.mixed(weights, schedule.matrices[panel])
    return march.ledger.path(t, moments[:, 0], moments[:, 1])


def follow(march: "March", policy: Policy, end: float, progress: Progress) -> Schedule:
    """Take it through the feedback's panels. The result holds the mean and the variance of y."""
    system, edges = march.system, np.minimum(policy.feedback.edges, end)
    widths = np.minimum(policy.widths, end - system.start)
    lefts, outputs = [], []
    march.charge_instant(system.start)
    for k, (left, right) in enumerate(itertools.pairwise(edges)):
        width, gains = widths[k], policy.feedback.matrices[k]
        for time, output in march.across(left, right, width, policy.feedback.nodes, gains):
            lefts.append(time)
            outputs.append(output)
            progress(_LABEL, time - system.start, end - system.start)
            if len(lefts) > 2 * MOST_PANELS:
                raise SolveError("too large", f"the closed loop takes too many steps to reach t = {time:.6g}")
        # The edges of very thin panels can round to one number: the instant comes after the last of them.
        if right > system.start and (k + 2 == len(edges) or edges[k + 2] > right):
            march.charge_instant(right)
    return Schedule(np.array([*lefts, end]), radau.NODES, np.array(outputs), np.empty(0))


def _shown_times(edges: Array, steps: int | None) -> Array:
    """Even ones; and by default more where things change too quickly for those to show."""
    even = np.linspace(edges[0], edges[-1], (steps or 200) + 1)
    if steps:
        return even
    widths = np.diff(edges)
    quick = widths < 4 * (even[1] - even[0])
    more = (edges[:-1][quick, None] + widths[quick, None] * np.arange(4) / 4).ravel()
    apart = abs(more - even[np.rint((more - even[0]) / (even[1] - even[0])).astype(int)])
    more = more[apart > np.repeat(widths[quick], 4) / 16]
    return np.array(sorted({*even, *more[:: 1 + len(more) // 2000]}))


class _MomentScale:
    """Each moment is as accurate as its own size, unless that is negligible beside the states so far."""

    def __init__(self, units: Array, hidden: NDArray[np.bool_]) -> None:
        self._units, self._hidden = units, hidden
        self._peak: Array = np.full(len(units), 1e-120)

    def _sizes(self, states: Array) -> tuple[Array, Array, Array]:
        """Of each mean, each sd, and the largest state that either may be compared with."""
        mean, covariance = unpacked(abs(states).max(axis=0))
        sd = 0 * mean if covariance is None else np.sqrt(covariance.diagonal())
        shares = np.append(((mean + sd) / self._units)[:-1], 0)
        peak = np.where(self._hidden, shares.max(), shares[~self._hidden].max())
        return mean, sd, np.maximum(self._peak, peak * self._units)

    def __call__(self, states: Array) -> Array:
        mean, sd, peak = self._sizes(states)
        mean, sd = mean + sd + 1e-6 * peak, sd + 1e-3 * peak
        return packed(mean, sd * sd[:, None]) if states.shape[-1] > 1 else mean[:, None]

    def remember(self, states: Array) -> None:
        self._peak = self._sizes(states)[2]


class March:
    """Its state is the mean of z as a column; with any randomness, the last column of the covariance of x."""

    def __init__(self, system: System, accuracy: Accuracy) -> None:
        self.system, self.tolerance, self.ledger = system, accuracy.tolerance, _Ledger(system)
        hidden = system.frame.hidden if system.frame else np.zeros(system.states + 1, dtype=bool)
        self.scale = _MomentScale(accuracy.units, hidden)
        mean, covariance = system.initial
        self.state = packed(mean, covariance) if system.random else mean[:, None]
        seen = ~hidden[:, None] & (~hidden if system.random else True)
        self.collocation = radau.Collocation(self.tolerance, seen if system.frame else None)

    def charge_instant(self, time: float) -> None:
        idle = np.zeros((self.system.controls, len(self.state)))
        self.ledger.add_instant(time, _Moments.of(idle, *unpacked(self.state)))

    def across(
        self, left: float, right: float, width: float, nodes: Array, gains: Array
    ) -> Iterator[tuple[float, Array]]:
        """Each step's first time, and the mean and variance of y at its nodes."""
        close = resolution(left, right)

        def attempt(position: float, size: float) -> tuple[float, tuple[Array, Array, Array, Array] | None]:
            fractions, h = position + size * radau.NODES, size * width
            times = left + width * fractions
            stage, forms = self.system.stage(inside(times, left, right, close))
            here = radau.mixed(lagrange(nodes, fractions), gains)
            if (states := self._step(stage, here, h, self.system.varying and not position)) is None:
                return np.inf, None
            moments = _Moments.of(here, *unpacked(states))
            costs = h * self.ledger.discount(times)[:, None] * moments.costs(forms)
            output = np.stack([moments.mean, moments.variance(self.system.frame)], axis=1)
            return self._error(states, costs), (times, states, costs, output)

        # A first step much longer than the loop's time constant would only be refused.
        quick = speed(closed_map(self.system.stage(left + width / 2)[0].dynamics, gains[0]))
        try:
            for times, states, costs, output in radau.march(attempt, 1e3 / (1 + quick * width)):
                self.state = states[-1]
                self.scale.remember(states)
                self.ledger.add(radau.WEIGHTS, costs)
                yield min(times[0], right), output
        except radau.Stalled as stalled:
            time = left + width * stalled.position
            if abs(self.state).max() > 1e140:
                raise _overflow(time) from None
            raise SolveError(
                "not converged", f"the closed loop cannot be followed past t = {time:.6g}"
            ) from None

    def _step(self, stage: Stage, gains: Array, h: float, wary: bool) -> Array | None:
        loops = closed_map(stage.dynamics, gains)
        noise = stage.noise.closed(gains)

        def rate(states: Array) -> Array:
            mean, covariance = unpacked(states)
            drift = loops @ mean[..., None]
            if covariance is None:
                return drift
            second = covariance + mean[..., None] * mean[:, None] if noise.multiplicative else covariance
            return packed(drift[..., 0], 2 * symmetric(loops @ covariance) + noise.spread(second))

        stiff = loops[len(loops) // 2].copy()
        stiff[:, -1] = 0
        return self.collocation.step(self.state, h, rate, stiff, self.scale, wary)

    def _error(self, states: Array, costs: Array) -> float:
        error = (radau.tail(radau.TAIL, states) / self.scale(states)).max() / self.tolerance
        # The quadrature has twice the order of the polynomial, and cannot resolve what has cancelled.
        size = abs(costs[:, :-1]).max() + self.ledger.size
        allowed = size * self.tolerance**0.75 + 1e-14 * costs[:, -1].max() + 1e-300
        return float(np.maximum(error, radau.tail(radau.TAIL, costs[:, :-1]).max() / allowed))


def packed(mean: Array, covariance: Array) -> Array:
    """The last entry of z is certain, which leaves the last row and column free."""
    state = covariance.copy()
    state[..., -1], state[..., -1, :] = mean, mean
    return state


def unpacked(state: Array) -> tuple[Array, Array | None]:
    if state.shape[-1] == 1:
        return state[..., 0], None
    covariance = state.copy()
    covariance[..., -1], covariance[..., -1, :] = 0, 0
    return state[..., -1], covariance


def _recursion(system: System, policy: Policy, end: float, progress: Progress) -> Path:
    ledger, feedback = _Ledger(system), policy.feedback
    mean, covariance = system.initial[0], system.initial[1] if system.random else None
    means, variances = [], []
    for chunk in chunks(system, system.start, end):
        times = np.array(chunk, dtype=float)
        stage, forms = system.stage(times)
        gains = feedback.matrices[np.searchsorted(feedback.edges[1:-1], times, side="right"), 0]
        mean_path, covariance_path = _propagated(stage, gains, mean, covariance)
        mean, covariance = mean_path[-1], None if covariance_path is None else covariance_path[-1]
        moments = _Moments.of(
            gains, mean_path[:-1], None if covariance_path is None else covariance_path[:-1]
        )
        ledger.add(ledger.discount(times), moments.costs(forms))
        for time in (time for time in system.instants if chunk.start <= time < chunk.stop):
            ledger.add_instant(time, moments.at(int(time) - chunk.start))
        means.append(moments.mean)
        variances.append(moments.variance(system.frame))
        progress(_LABEL, chunk.stop - system.start, end - system.start)
    last = _Moments.of(gains[-1], mean, covariance)
    ledger.add_instant(end, last)
    mean, variance = np.vstack([*means, last.mean]), np.vstack([*variances, last.variance(system.frame)])
    if np.isfinite(system.end):  # no control is chosen at the end; the last one is shown again
        n = system.states + 1
        mean[-1, n:], variance[-1, n:] = mean[-2, n:], variance[-2, n:]
    return ledger.path(np.arange(system.start, end + 1), mean, variance)


def _propagated(
    stage: Stage, gains: Array, mean: Array, covariance: Array | None
) -> tuple[Array, Array | None]:
    """The moments of z before each step, and after the last."""
    loops, means = closed_map(stage.dynamics, gains), [mean]
    for loop in loops:
        means.append(loop @ means[-1])
    if covariance is None:
        return np.array(means), None
    covariances = [covariance]
    noise = stage.noise.closed(gains)
    additive = np.broadcast_to(noise.covariance, loops.shape)
    for k, loop in enumerate(loops):
        now = covariances[-1]
        added = noise[k].spread(now + means[k] * means[k][:, None]) if noise.multiplicative else additive[k]
        covariances.append(loop @ now @ loop.T + added)
    return np.array(means), np.array(covariances)


def sampled(system: System, gain: Array, end: float, steps: int) -> Path:
    """For a constant loop in continuous time with additive noise: by exact steps, and without costs."""
    stage = system.stage(system.start)[0]
    loop, zero = closed_map(stage.dynamics, gain), np.zeros_like(stage.noise.covariance)
    step = Equation(loop.T, zero, stage.noise.covariance).over((end - system.start) / steps)
    (mean, covariance), means, variances = system.initial, [], []
    for _ in range(steps + 1):
        means.append(mean)
        mean = step.transition.T @ mean
        if system.random:
            variances.append(np.append(covariance.diagonal(), (gain @ covariance * gain).sum(axis=1)))
            covariance = step.transition.T @ covariance @ step.transition + step.cost
    mean = _with_controls(gain, np.array(means))
    t = np.linspace(system.start, end, steps + 1)
    return _Ledger(system).path(t, mean, np.array(variances) if variances else np.zeros_like(mean))
