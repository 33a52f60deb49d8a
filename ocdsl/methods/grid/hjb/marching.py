"""A finite horizon: explicit steps back from its end, each as long as is stable."""

import math
from collections.abc import Callable

import numpy as np

from ocdsl.derive.structure import cost
from ocdsl.methods.grid.hjb.equation import Equation
from ocdsl.methods.grid.hjb.jumps import averaged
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
_STIFF = 100  # explicit steps for each point of an axis, beyond which implicit ones are quicker
_IMPLICIT_WORK = 30  # of one implicit step, in explicit ones

# From the values, the time and a length: the earlier values, or None if it was too long; and the next length.
Stepper = Callable[[Array, float, float], tuple[Array | None, float]]


def march(scheme: Scheme, times: Array, progress: Progress) -> Tables:
    model = scheme.equation.model
    end = now = float(model.value(model.time.end))
    horizon = end - float(model.value(model.time.start))
    values = np.empty((len(times), *scheme.counts))
    controls = np.empty((*values.shape, len(scheme.equation.controls)))
    current = averaged(scheme.equation, scheme.lattice, end, scheme.terminal(end))
    if not np.isfinite(current).all():
        raise SolveError("not finite", "the final cost is not finite all over the grid; give it a `domain`")
    # Extrapolation alone can feed on itself, where a strong control leaves the grid.
    allowance = 4 * float(np.ptp(current)) / len(times)
    if scheme.equation.forbidding:
        allowance = -math.inf  # a toll's steep slope would be carried past the edge, as a reward
    step: Stepper = _Explicit(scheme)
    # Where nothing moves, the steps still shrink with the grid, so that refining it shows their error.
    longest = length = horizon / max(scheme.counts)
    steps, cost_of_step = 0, scheme.size + _LAUNCH
    for snapshot in reversed(range(len(times))):
        scheme.filter(current)
        scheme.floor(current.min() - allowance)
        while (left := now - times[snapshot]) > _SHORTEST * horizon:
            length = left / math.ceil(left / length)
            moved, following = step(current, now, length)
            if moved is not None:
                now, current = now - length, moved
            length = min(longest, following)
            if length < _SHORTEST * horizon:
                raise _unbounded(scheme, now)
            steps += 1
            if steps % _REVIEW == 0:
                needed = steps + (now - times[0]) / length
                if isinstance(step, _Explicit) and needed > _STIFF * max(scheme.counts) and _smooth(scheme):
                    from ocdsl.methods.grid.hjb.implicit import Implicit  # SciPy is slow to import

                    step, steps, cost_of_step = Implicit(scheme), 0, _IMPLICIT_WORK * cost_of_step
                elif (needed if isinstance(step, _Explicit) else steps) * cost_of_step > _MOST_WORK:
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


class _Explicit:
    """Kraaijevanger's (1991) third-order mix of four Euler steps, as long as is stable."""

    def __init__(self, scheme: Scheme) -> None:
        self._step, self._work = scheme.step, (np.empty(scheme.size), np.empty(scheme.size))

    def __call__(self, start: Array, now: float, length: float) -> tuple[Array | None, float]:
        (a, b), half = self._work, length / 2
        rate = max(
            self._step(start, now, half, a, start, 0),
            self._step(a, now - half, half, b, start, 0),
            self._step(b, now - length, half, a, start, 2 / 3),
            self._step(a, now - half, half, b, start, 0),
        )
        # The rate of an unstable step can be far too high.
        following = max(length / 10, 2 * _COURANT / rate if rate else math.inf)
        if not rate * half <= _UNSTABLE:
            return None, following
        self._work = a, start
        return b, following


def _smooth(scheme: Scheme) -> bool:
    """Whether implicit steps suit it: noise is what makes it stiff, and its matrix is cheap to factor."""
    equation = scheme.equation
    noisy = all(row[i] is not ZERO for i, row in enumerate(equation.covariance))
    return noisy and len(scheme.counts) <= 2 and equation.stop is ZERO and equation.theta is ZERO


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
