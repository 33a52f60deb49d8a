"""The fixed point of Bellman's equation on a grid, for a discount, a stop or an average.

Between two searches the policy is held and followed for a random time, whose mean grows from one search to
the next (λ-policy iteration: Bertsekas and Ioffe, 1996). So a policy that never stops does no harm.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ocdsl.methods.discrete.gridded.grid import Flags
from ocdsl.methods.discrete.gridded.search import Chosen
from ocdsl.model.expr import Array

_WINDOW, _KRYLOV_STEPS, _MOST_SWEEPS = 24, 120, 400
_DAMPING = 0.7  # of sweeps under an average, which a periodic chain would otherwise defeat


@dataclass(frozen=True)
class Equation:
    searched: Callable[[Array], Chosen]  # the best controls, if these are the values after a step
    held: Callable[[Array, Chosen], Array]  # the cost of these controls, likewise
    distances: Array  # of the points from the start
    average: bool
    horizon: float  # about how many steps count


@dataclass(frozen=True)
class FixedPoint:
    chosen: Chosen  # under an average, its values are relative
    gain: float
    error: float
    iterations: int
    converged: bool


def fixed_point(equation: Equation, values: Array, tol: float, most: int, *, evaluates: bool) -> FixedPoint:
    """A policy is evaluated by Anderson's method, or else by sweeps."""
    chosen, count, reach = None, 0, 30.0 if values.any() else 1.0
    while True:
        chosen = _improved(equation, values, chosen)
        alive = np.isfinite(chosen.value)
        if not alive.any():
            return FixedPoint(chosen, np.inf, 0, count, True)
        if (alive != np.isfinite(values)).any():
            values = chosen.value
            continue
        count, start = count + 1, int(equation.distances[alive].argmin())
        now, residual = chosen.value[alive], (chosen.value - values)[alive]
        gain = float(residual[start]) * equation.average
        # Each residual is measured against its own value, since values can span many orders of magnitude.
        sizes = abs(gain) + abs(now - now[start]) / equation.horizon if equation.average else abs(now)
        near = np.sort(sizes[np.argsort(equation.distances[alive])[: max(8, len(sizes) // 8)]])
        sizes = sizes + max(sizes[start], near[len(near) // 2] / 10, 1e-100)
        lasting = 1 if equation.average else equation.horizon
        misfit = float(abs((residual - gain) / sizes).max())
        converged = misfit * lasting <= tol
        if converged or count >= most or not misfit < np.inf:
            relative = chosen._replace(value=chosen.value - now[start] * equation.average)
            return FixedPoint(relative, gain, misfit * lasting * float(sizes[start]), count, converged)
        reach = min(2 * reach, 20 * equation.horizon)
        mapped = _Following(equation, values, chosen, alive, sizes, start, 1 - 1 / reach)
        first, goal = (residual - gain) / sizes, max(misfit / 100, tol / lasting / 4)
        change = _accelerated(mapped, first, goal) if evaluates else None
        # A policy whose cost grows faster than it is discounted has a false fixed point, on the wrong side.
        if change is None or change @ first <= 0 or abs(change).max() > 4 * reach * misfit:
            change = _swept(mapped, first, goal, reach, _DAMPING if equation.average else 1)
        values = mapped.values(change)


@dataclass(frozen=True)
class _Following:
    """A backup under a held policy. It acts on changes of the finite values, in units of their sizes."""

    equation: Equation
    base: Array
    chosen: Chosen
    alive: Flags
    sizes: Array
    start: int
    going_on: float  # the chance of one more step

    def values(self, change: Array) -> Array:
        values = self.base.copy()
        values[self.alive] += change * self.sizes
        return values

    def __call__(self, change: Array) -> Array:
        once, held = self.chosen.value, self.equation.held(self.values(change), self.chosen)
        after = (once - self.base + self.going_on * (held - once))[self.alive]
        return np.asarray((after - after[self.start] * self.equation.average) / self.sizes)


def _improved(equation: Equation, values: Array, before: Chosen | None) -> Chosen:
    """A control stays unless the search finds a better one, and a point that is lost stays lost."""
    found = equation.searched(values)
    if before is not None:
        kept = before._replace(value=equation.held(values, before))
        found = Chosen(*(np.where(kept.value < found.value, a, b) for a, b in zip(kept, found, strict=True)))
    return found._replace(value=np.where(values < np.inf, found.value.clip(-1e70), np.inf))


def _swept(mapped: Callable[[Array], Array], x: Array, goal: float, reach: float, damping: float) -> Array:
    """Once the changes shrink by one factor everywhere, their series is summed."""
    before = np.zeros(len(x))
    for _ in range(int(min(reach, _MOST_SWEEPS))):
        change = damping * (mapped(x) - x)
        if not goal < (size := abs(change).max()) < 1e6:
            break
        ratio = change @ before / (before @ before or 1)
        geometric = 0 < ratio < 1 and abs(change - ratio * before).max() < (1 - ratio) * size / 10
        x, before = (x + change / (1 - ratio), 0 * change) if geometric else (x + change, change)
    return x


def _accelerated(mapped: Callable[[Array], Array], first: Array, goal: float) -> Array | None:
    """Anderson (1965), from x = 0, whose image is `first`. None if it gains too little."""
    images, residuals = np.zeros((2, _WINDOW, len(first)))
    gram, x, image, residual = np.zeros((_WINDOW, _WINDOW)), first, first, first
    best, least = None, first @ first / 4
    for count in range(_KRYLOV_STEPS):
        after = mapped(x)
        left, slot = after - x, count % _WINDOW
        if left @ left < least:
            best, least = after, left @ left
        length = np.linalg.norm(left - residual)
        if abs(left).max() <= goal or not 0 < length < np.inf:
            break
        images[slot], residuals[slot] = (after - image) / length, (left - residual) / length
        gram[slot] = gram[:, slot] = residuals @ residuals[slot]
        weights = np.linalg.solve(gram + 1e-11 * np.eye(_WINDOW), residuals @ left)
        x, image, residual = after - weights @ images, after, left
    return best
