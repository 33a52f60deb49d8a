"""A finite horizon: explicit steps back from its end, each as long as is stable."""

import math

import numpy as np

from ocdsl.derive.structure import cost
from ocdsl.methods.grid.hjb.equation import Equation
from ocdsl.methods.grid.hjb.scheme import Scheme
from ocdsl.methods.grid.refinement import Tables
from ocdsl.methods.method import Progress
from ocdsl.model.expr import Array
from ocdsl.model.functionals import discounted
from ocdsl.model.graph import ZERO
from ocdsl.results.solution import SolveError

_COURANT, _UNSTABLE = 0.9, 1.1
# Work is counted in steps of one point.
_MOST_WORK, _LAUNCH, _REVIEW = 2e9, 15_000, 5000
_SHORTEST = 1e-13  # as a share of the horizon


def march(scheme: Scheme, times: Array, progress: Progress) -> Tables:
    model = scheme.equation.model
    end = now = float(model.value(model.time.end))
    horizon = end - float(model.value(model.time.start))
    values = np.empty((len(times), *scheme.counts))
    controls = np.empty((*values.shape, len(scheme.equation.controls)))
    current = scheme.terminal(end)
    if not np.isfinite(current).all():
        raise SolveError("not finite", "the final cost is not finite all over the grid; give it a `domain`")
    # Extrapolation alone can feed on itself, where a strong control leaves the grid.
    allowance = 4 * np.ptp(current) / len(times)
    work = [np.empty_like(current) for _ in range(2)]
    # Where nothing moves, the steps still shrink with the grid, so that refining it shows their error.
    longest = length = horizon / max(scheme.counts)
    steps, cost_of_step = 0, scheme.size + _LAUNCH
    for snapshot in reversed(range(len(times))):
        scheme.filter(current)
        scheme.floor(current.min() - allowance)
        while (left := now - times[snapshot]) > _SHORTEST * horizon:
            length = left / math.ceil(left / length)
            rate = _runge_kutta(scheme, current, now, length / 2, work)
            if rate * length / 2 <= _UNSTABLE:
                now, current, work[1] = now - length, work[1], current
            # The rate of an unstable step can be far too high.
            length = max(length / 10, min(longest, 2 * _COURANT / rate) if rate else longest)
            if length < _SHORTEST * horizon:
                raise _unbounded(scheme, now)
            steps += 1
            if steps % _REVIEW == 0 and (steps + (now - times[0]) / length) * cost_of_step > _MOST_WORK:
                raise _stiff(scheme, now, length)
            progress("stepping back", end - now, horizon)
        if not np.isfinite(current).all():
            raise _unbounded(scheme, now)
        values[snapshot] = current.reshape(scheme.counts)
        controls[snapshot] = scheme.report(current, now).controls.reshape(controls.shape[1:])
    _trim_last(controls, scheme.equation)
    if discount := discounted(model, cost(model).running):
        values.T[...] *= np.exp(model.value(discount[0]) * times)
    return Tables(times, values, controls)


def _trim_last(controls: Array, equation: Equation) -> None:
    """A step in the final cost makes a spike of control that lasts an instant. Interpolation would stretch
    it back to the snapshot before."""
    for control in equation.real:
        table = controls[..., equation.controls.index(control.symbol)]
        low, high = table[-2].min(), table[-2].max()
        table[-1] = np.clip(table[-1], 2 * low - high, 2 * high - low)


def _runge_kutta(scheme: Scheme, start: Array, now: float, half: float, work: list[Array]) -> float:
    """Into work[1], by Kraaijevanger's (1991) third-order mix of four Euler steps. Gives their top rate."""
    a, b = work
    return max(
        scheme.step(start, now, half, a, start, 0),
        scheme.step(a, now - half, half, b, start, 0),
        scheme.step(b, now - 2 * half, half, a, start, 2 / 3),
        scheme.step(a, now - half, half, b, start, 0),
    )


def _unbounded(scheme: Scheme, now: float) -> SolveError:
    if scheme.equation.theta is not ZERO:
        return SolveError("infinite", f"the risk-sensitive cost becomes infinite near time {now:.4g}")
    return SolveError(
        "not finite",
        f"the value is not finite near time {now:.4g}: the cost has no lower bound, or the model is "
        "undefined on part of the grid, which a `domain` can leave out",
    )


def _stiff(scheme: Scheme, now: float, length: float) -> SolveError:
    shape = " × ".join(map(str, scheme.counts))
    return SolveError(
        "not converged",
        f"near time {now:.4g}, a grid of {shape} points is stable only with steps of {length:.1e}; "
        "give fewer `points`, bound the controls, or shorten the horizon",
    )
