"""The Riccati equation from a last time back to the start."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ocdsl.methods.method import Progress
from ocdsl.methods.riccati import radau
from ocdsl.methods.riccati.breaks import breaks, resolution
from ocdsl.methods.riccati.flow import Equation, Flow, without_cross_terms
from ocdsl.methods.riccati.scope import MOST_ENTRIES
from ocdsl.methods.riccati.stage import (
    Breakdown,
    NoMinimum,
    Stage,
    closed_map,
    definite,
    definite_inverse,
    diagonal,
    semidefinite,
    speed,
)
from ocdsl.methods.riccati.system import System
from ocdsl.model.expr import Array
from ocdsl.results.policies import AffineFeedback, QuadraticValue, lagrange
from ocdsl.results.solution import SolveError

MOST_PANELS = 200_000
_LABEL = "Riccati equation"


@dataclass(frozen=True)
class Accuracy:
    tolerance: float  # of a step, relative
    units: Array  # typical sizes of the entries of z
    exact: bool  # whether constant coefficients may be solved by their exact flow


@dataclass(frozen=True)
class Policy:
    """The value is in the money of each time, counting the start's as 1."""

    feedback: AffineFeedback
    value: QuadraticValue
    widths: Array  # of the feedback's panels; a thin layer needs more digits than its edges have
    start_value: Array  # with the costs of the first instant
    gain_error: Array  # at the start


class _Panel(NamedTuple):
    """Its nodes run backward in time."""

    left: float
    width: float
    gains: Array
    values: Array


def backward(system: System, end: float, accuracy: Accuracy, progress: Progress) -> Policy:
    """Nothing after `end` is counted."""
    if system.discrete:
        return _recursion(system, end, progress)
    n, panels, entries = system.states + 1, [], 0
    value = np.zeros((n, n))
    kind = _Exact if accuracy.exact and _has_exact_flow(system) else _Collocated
    stepper = kind(system, accuracy)
    for right, left in itertools.pairwise(breaks(system, end)[::-1]):
        for panel in stepper.across(left, right, value + system.instant(right)[:n, :n]):
            panels.append(panel)
            value, entries = panel.values[-1], entries + panel.values.size + panel.gains.size
            _check_room(len(panels) > MOST_PANELS or entries > MOST_ENTRIES, panel.left)
            progress(_LABEL, end - panel.left, end - system.start)
    gain_error = radau.tail(stepper.tail, panels[-1].gains)
    lefts, widths, gains, values = (list(column) for column in zip(*panels, strict=True))
    panels.clear()
    edges, nodes = np.array([*lefts[::-1], end]), 1 - stepper.nodes[::-1]
    return Policy(
        AffineFeedback(edges, nodes, _forward_in_time(gains), system.centre),
        QuadraticValue(edges, nodes, _forward_in_time(values), system.centre, np.array(0.0)),
        np.array(widths[::-1]),
        value + system.instant(system.start)[:n, :n],
        gain_error,
    )


def inside(times: Array, left: float, right: float, close: float) -> Array:
    """Moved off the ends of a panel, so that a coefficient that jumps there is read on this side."""
    margin = min(20 * close, (right - left) / 4)
    return times.clip(left + margin, right - margin)


def _forward_in_time(panels: list[Array]) -> Array:
    """It empties the list as it goes, so that memory does not double."""
    result = np.empty((len(panels), *panels[0].shape))
    for slot in result:
        slot[...] = panels.pop()[::-1]
    return result


def _check_room(exceeded: bool, time: float) -> None:
    if exceeded:
        message = (
            f"the gains need too much memory or too many steps, and have only come back to t = {time:.6g}"
        )
        raise SolveError("too large", message)


def _overflow(time: float) -> SolveError:
    return SolveError("overflow", f"the cost-to-go grows past the largest number at t = {time:.6g}")


def _has_exact_flow(system: System) -> bool:
    if system.varying or system.frame or system.theta:
        return False
    stage = system.stage(system.start)[0]
    return not stage.noise.multiplicative and definite(stage.cost[stage.size :, stage.size :])


class _ValueScale:
    """Each entry of a value is as accurate as its own size, or its diagonal's, unless that is negligible."""

    def __init__(self, units: Array) -> None:
        self._squares, self._least = units * units[:, None], 1e-250

    def __call__(self, values: Array) -> Array:
        sizes = abs(values).max(axis=0)
        negligible = max(1e-6 * (sizes * self._squares).max(), self._least)
        roots = np.sqrt(sizes.diagonal() + negligible / self._squares.diagonal())
        result: Array = sizes + roots * roots[:, None]
        return result

    def remember(self, value: Array) -> None:
        """So that a decay towards zero is not followed for ever."""
        self._least = max(self._least, 1e-30 * abs(value * self._squares).max())


class _Stepper:
    """Covers a smooth stretch of time with panels. A subclass says how one is computed."""

    nodes: Array

    def __init__(self, system: System, accuracy: Accuracy) -> None:
        self.system, self.tolerance = system, accuracy.tolerance
        self.scale = _ValueScale(accuracy.units)
        self.tail = radau.tail_weights(self.nodes)
        self.fault: NoMinimum | None = None

    def first_width(self, stage: Stage, value: Array) -> float:
        raise NotImplementedError

    def solve(self, stage: Stage, value: Array, width: float, opening: bool) -> tuple[Array, Array] | None:
        """The gains and the values at the nodes. `opening` marks the first panel of a stretch."""
        raise NotImplementedError

    def across(self, left: float, right: float, value: Array) -> Iterator[_Panel]:
        system, length, close = self.system, right - left, resolution(left, right)

        def stage_at(fractions: Array) -> Stage:
            stage, _ = system.stage(inside(right - length * fractions, left, right, close))
            return stage.discounted(system.rate)

        def attempt(position: float, size: float) -> tuple[float, _Panel | None]:
            stage, width = stage_at(position + size * self.nodes), size * length
            try:
                solved = self.solve(stage, value, width, position == 0)
            except NoMinimum as fault:
                solved, self.fault = None, fault
            if solved is None:
                return np.inf, None
            panel = _Panel(left + length * (1 - position - size), width, *solved)
            return self._error(stage, panel), panel

        try:
            first = self.first_width(stage_at(np.zeros(1))[0], value) / length
            for panel in radau.march(attempt, first):
                _check_escape(system, panel, left, right)
                value, self.fault = panel.values[-1], None
                self.scale.remember(value)
                yield panel
        except NoMinimum as fault:
            raise system.no_minimum(fault, f"at t = {right:.6g}") from None
        except radau.Stalled as stalled:
            raise self._failure(right - length * stalled.position, value) from None

    def _error(self, stage: Stage, panel: _Panel) -> float:
        scale, n = self.scale(panel.values), stage.size
        weights = diagonal(stage.cost[..., n:, n:] + stage.noise.curvature(panel.values)[..., n:, n:])
        # A gain is negligible if using it throughout the panel would hardly change the value.
        harmless = np.sqrt(scale.diagonal() / (panel.width * abs(weights).max(axis=0)[:, None]))
        gains = radau.tail(self.tail, panel.gains) / (abs(panel.gains).max(axis=0) + harmless)
        values = radau.tail(self.tail, panel.values) / scale
        return float(np.maximum(values.max(), gains.max(initial=0))) / self.tolerance

    def _failure(self, time: float, value: Array) -> SolveError:
        if abs(value).max() > 1e280:
            return _overflow(time)
        if self.fault:
            return self.system.no_minimum(self.fault, f"before t = {time:.6g}")
        return SolveError(
            "not converged", f"the Riccati equation cannot be followed back past t = {time:.6g}"
        )


def _check_escape(system: System, panel: _Panel, left: float, right: float) -> None:
    if panel.width >= 1e-8 * (right - panel.left):
        return
    room = panel.left - left + bool(system.theta) * 1e-9 * (right - left)  # a breakdown at the start counts
    reach = min(30 * panel.width, room)
    if system.theta and (distance := _to_pole(panel, np.sign(system.theta))) < reach:
        time = panel.left - distance
        raise system.breakdown(f"at t = {time if time > left + 1e-9 * (right - left) else left:.6g}")
    if (distance := _to_pole(panel, -1)) < reach:
        raise SolveError(
            "unbounded",
            f"the objective has no bound: the Riccati solution escapes to infinity at t = "
            f"{panel.left - distance:.6g}, so from any earlier time the control can gain without limit",
        )


def _to_pole(panel: _Panel, sign: float) -> float:
    """How much earlier the value reaches this infinity. Near a pole, an entry's reciprocal is a line."""
    before, after = (sign * diagonal(panel.values[k])[:-1] for k in (0, -1))
    ahead = np.where((after > before) & (before > 0), panel.width * before / (after - before), np.inf)
    return float(ahead.min(initial=np.inf))


class _Collocated(_Stepper):
    nodes = radau.NODES
    _TO_START = lagrange(radau.NODES[1:], np.zeros(1))[0]

    def __init__(self, system: System, accuracy: Accuracy) -> None:
        super().__init__(system, accuracy)
        frame = system.frame
        self._collocation = radau.Collocation(
            self.tolerance, frame.hidden | frame.hidden[:, None] if frame else None
        )

    def first_width(self, stage: Stage, value: Array) -> float:
        gain, _ = stage.minimized(value, strict=False)
        rate = speed(closed_map(stage.dynamics, gain) + 2 * stage.noise.lean(value))
        return 1 / rate if rate else np.inf

    def solve(self, stage: Stage, value: Array, width: float, opening: bool) -> tuple[Array, Array] | None:
        first, n = stage[0], stage.size
        gain, _ = first.minimized(value, strict=False)
        loop = closed_map(first.dynamics, gain) + 2 * first.noise.lean(value)
        loop[:-1, -1] = 0  # the affine terms follow the others, and are not stiff themselves
        wary = opening and self.system.varying
        values = self._collocation.step(
            value, width, lambda p: stage.minimized(p)[1], loop.T, self.scale, wary
        )
        if values is None:
            return None
        gains, _ = stage.minimized(values)
        if not definite(first.hamiltonian(value)[n:, n:]):  # then the gain is only a limit
            gains[0] = radau.mixed(self._TO_START, gains[1:])
        return gains, values


class _Exact(_Stepper):
    nodes = np.linspace(0, 1, 11)

    def __init__(self, system: System, accuracy: Accuracy) -> None:
        super().__init__(system, accuracy)
        stage = system.stage(system.start)[0].discounted(system.rate)
        n = stage.size
        inverse = definite_inverse(stage.cost[n:, n:])
        assert inverse is not None
        self._equation = Equation(*without_cross_terms(stage.dynamics, stage.cost, inverse))
        self._short = self._equation.short
        self._gain = -inverse @ stage.cost[n:, :n], -inverse @ stage.dynamics[:, n:].T
        self._flows: dict[float, Flow | None] = {}
        self._convex = False

    def first_width(self, stage: Stage, value: Array) -> float:
        self._flows.clear()
        self._convex = semidefinite(self._equation.q[:-1, :-1]) and semidefinite(value[:-1, :-1])
        return 3 * self._short

    def solve(self, stage: Stage, value: Array, width: float, opening: bool) -> tuple[Array, Array] | None:
        flow, values = self._flow(width / 10), np.empty((11, *value.shape))
        values[0] = value
        for k in range(10):
            if flow is None or not (self._convex or flow.bounded(values[k])):
                return None
            values[k + 1] = flow(values[k])
            if not np.isfinite(values[k + 1]).all():
                return None
        if stage.noise.covariance.any():  # it adds to the constant alone, by an integral over the panel
            values[:, -1, -1] += self._noise_cost(width, (values * stage.noise.covariance).sum(axis=(1, 2)))
        return self._gain[0] + self._gain[1] @ values, values

    def _noise_cost(self, width: float, rates: Array) -> Array:
        """c' = rates - discount*c from c = 0: exactly for the first rate, and by collocation for the rest."""
        discount, spans = self.system.rate, width * self.nodes
        rest = np.linalg.solve(
            np.eye(11) + width * discount * _RUNNING, width * _RUNNING @ (rates - rates[0])
        )
        result: Array = rest + rates[0] * (-np.expm1(-discount * spans) / discount if discount else spans)
        return result

    def _flow(self, span: float) -> Flow | None:
        """None if the cost over so long a span has no minimum, or an unstable mode would swamp the rest."""
        if span not in self._flows:
            if span <= self._short:
                self._flows[span] = self._equation.flow(span)
            elif (half := self._flow(span / 2)) and (self._convex or half.bounded(half.cost)):
                whole = half.doubled()
                self._flows[span] = whole if speed(whole.transition) < 1e3 else None
            else:
                self._flows[span] = None
        return self._flows[span]


_RUNNING = radau.integrals(_Exact.nodes, _Exact.nodes)


def _recursion(system: System, end: float, progress: Progress) -> Policy:
    n, step_cost = system.states + 1, 0.0
    value = system.instant(end)[:n, :n]
    times, gains, values = [end], [], [value[None]]
    unchanging_before = system.start if system.varying else min(system.instants, default=end)
    for time, stage in _stages_backward(system, end):
        try:
            gain, earlier = stage.minimized(value)
        except NoMinimum as fault:
            raise system.no_minimum(fault, f"at t = {time:g}") from None
        except Breakdown:
            raise system.breakdown(f"at t = {time:g}") from None
        if not np.isfinite(earlier).all():
            raise _overflow(time)
        later, value = value, earlier
        times.append(time)
        gains.append(gain[None])
        values.append(value[None])
        if len(times) % 16:
            continue
        _check_room(len(times) * (gain.size + value.size) > MOST_ENTRIES, time)
        progress(_LABEL, end - time, end - system.start)
        if time < unchanging_before and _steady(later, value, system.rate):
            step_cost = 0.0 if system.rate else value[-1, -1] - later[-1, -1]
            value = value + step_cost * (time - system.start) * np.diag(np.arange(n) == n - 1)
            times[-1] = system.start
            break
    edges, node = np.array(times[::-1]), np.zeros(1)
    return Policy(
        AffineFeedback(np.append(edges[:-1], end - 1), node, _forward_in_time(gains), system.centre),
        QuadraticValue(
            np.append(edges, end), node, _forward_in_time(values), system.centre, np.array(step_cost)
        ),
        np.diff(edges),
        value,
        np.zeros_like(gain),
    )


def _steady(later: Array, value: Array, rate: float) -> bool:
    """Whether one more step changes nothing beyond rounding but, without a discount, the constant."""
    roots = np.sqrt(abs(value.diagonal()))
    change = abs(value - later) - 2e-15 * (abs(value) + roots * roots[:, None])
    change[-1, -1] *= bool(rate)
    return bool(change.max() <= 0)


def _stages_backward(system: System, end: float) -> Iterator[tuple[float, Stage]]:
    for times in chunks(system, system.start, end)[::-1]:
        stages = system.stage(np.array(times, dtype=float))[0].discounted(system.rate)
        for k in reversed(range(len(times))):
            stage = stages[k] if system.varying else stages
            if times[k] in system.instants:
                stage = Stage(True, stage.dynamics, stage.cost + system.instant(times[k]), stage.noise)
            yield times[k], stage


def chunks(system: System, start: float, end: float) -> list[range]:
    """Discrete times, in batches whose matrices are small together."""
    count = max(1, min(4096, 1_000_000 // (system.states + 1 + system.controls) ** 2))
    return [range(first, min(first + count, int(end))) for first in range(int(start), int(end), count)]
