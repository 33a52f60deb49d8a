"""An infinite horizon: implicit steps that grow until they are policy iteration.

The matrix is that of the first-order scheme, and the residual that of the full one (defect correction).
"""

import copy
import math

import numpy as np

from ocdsl.methods.grid.hjb.chain import Chain, Inverse
from ocdsl.methods.grid.hjb.scheme import Scheme
from ocdsl.methods.grid.refinement import Tables
from ocdsl.methods.method import Progress
from ocdsl.model.expr import Array
from ocdsl.results.solution import SolveError

_MOST_STEPS = 300
_UNDAMPED = 100  # steps, after which the policy is taken to be cycling
_PATIENCE = 12  # corrections that may pass without a smaller change
# Changes, as shares of the values.
_ROUGHLY, _SETTLED, _STALLED = 1e-3, 1e-6, 1e-3
_FILTERS = (1, 1e-1, 1e-2, 1e-3, 0)
_DAMPING = 0.6
_TRUSTED = 0.1  # the largest correction, as a share of the value
_TINY = 1e-150
_GROWTH = 4
_PROGRESS = 0.9  # a matrix is kept while each change is less than this share of the last
_LONGEST = 1e4  # step, as a multiple of the time to diffuse across the grid at the usual rate


def settle(scheme: Scheme, guess: Array | None, times: Array, progress: Progress) -> Tables:
    iteration = _Iteration(scheme, guess, progress)
    equation, shape = scheme.equation, (1, *scheme.counts)
    if (
        not (equation.discount or equation.average)
        and np.isinf(scheme.report(iteration.values, 0).obstacle).all()
    ):
        return Tables(times[:1], np.full(shape, np.inf), np.zeros((*shape, len(equation.controls))))
    scheme.filter(iteration.values, 0)
    if not any(iteration.step(correcting=False) < _ROUGHLY for _ in range(_MOST_STEPS)):
        raise _unsettled()
    # On a grid too coarse for its value, corrections can be unstable. A tighter filter ends that.
    for strength in _FILTERS:
        scheme.filter(iteration.values, strength)
        if _corrected(attempt := copy.copy(iteration)):
            iteration = attempt
            break
    values, average = iteration.values, iteration.average if equation.average else None
    controls = scheme.report(values, 0).controls.reshape(*shape, len(equation.controls))
    return Tables(times[:1], values.reshape(shape), controls, average)


def _corrected(iteration: "_Iteration") -> bool:
    changes: list[float] = []
    for count in range(_MOST_STEPS):
        changes.append(iteration.step(correcting=True))
        # The limiter can switch to and fro for ever at a kink.
        if changes[-1] < _SETTLED or count - np.argmin(changes) >= _PATIENCE:
            break
    return changes[-1] < _STALLED


class _Iteration:
    def __init__(self, scheme: Scheme, guess: Array | None, progress: Progress) -> None:
        self._scheme, self._progress, self._chain = scheme, progress, Chain(scheme)
        self.values, self.average = scheme.terminal(0) if guess is None else guess, 0.0
        rate = float(np.median(scheme.report(self.values, 0).jumps.sum((0, 1)))) + max(scheme.counts)
        self._length, self._longest = 1 / rate, _LONGEST * max(scheme.counts) ** 2 / rate
        if guess is not None:
            self._length *= max(scheme.counts)
        self._count, self._largest = 0, math.inf
        self._inverse: Inverse | None = None
        self._stops = np.zeros(scheme.size, bool)

    def step(self, correcting: bool) -> float:
        """Gives the mean change as a share of the values, or inf while the steps are still growing."""
        scheme, values, inertia = self._scheme, self.values, 1 / self._length
        self._count += 1
        self._progress("iterating on the policy", self._count, None)
        report, discount = scheme.report(values, 0), scheme.equation.discount
        residual = report.hamiltonian - discount * values - self.average
        stops = (report.obstacle - values) * (report.stiffness + discount + inertia) < residual
        right = np.where(stops, report.obstacle - values, residual)
        if not np.isfinite(right).all():
            raise _unsettled()
        change = (
            self._inverse(right) if correcting and self._inverse and (stops == self._stops).all() else None
        )
        if change is None or not _shares(change, values).max() < _PROGRESS * self._largest:
            self._inverse, self._stops = self._chain.inverse(report, stops, discount + inertia), stops
            change = self._inverse(right)
        self._largest = float(_shares(change, values).max())
        if scheme.equation.average:
            level = float((values + change).min())
            self.average, change = self.average + level * inertia, change - level
        if correcting or self._count > _UNDAMPED:
            change = _DAMPING * change / np.maximum(1, _shares(change, values) / _TRUSTED)
        self.values = values + change
        size, grown = float(_shares(change, self.values).mean()), self._length == self._longest
        self._length = min(self._longest, math.inf if size < _ROUGHLY else _GROWTH * self._length)
        return size if grown else math.inf


def _shares(change: Array, values: Array) -> Array:
    return np.asarray(np.abs(change) / (np.abs(values) + np.abs(values).mean() / 10 + _TINY))


def _unsettled() -> SolveError:
    return SolveError(
        "not converged",
        "the value does not settle: the cost may be infinite from some states of the grid. "
        "Discount it, end the horizon, or leave those states out with a `domain`",
    )
