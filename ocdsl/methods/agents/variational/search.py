"""Minimising the bound: L-BFGS around the curvature that the bound itself gives, from several guesses."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ocdsl.methods.agents.variational import PlanOptions
from ocdsl.methods.agents.variational.bound import Bound, Point
from ocdsl.methods.method import Run
from ocdsl.model.expr import Array
from ocdsl.results.solution import SolveError

_MEMORY, _PATIENCE, _HALVINGS = 12, 8, 30
_SCOUTING_TOL, _ROUGH_TOL = (
    1e-6,
    1e-8,
)  # to rank the guesses; and the least that is worth asking of a quadrature
_FARTHEST = 1e12  # standard deviations


@dataclass(frozen=True, eq=False)
class Minimum:
    point: Point
    step: Array  # the next one, which shows how far the shape may be off
    decrement: float  # what that step should gain
    iterations: int
    converged: bool


def minima(bound: Bound, options: PlanOptions, run: Run) -> list[Minimum]:
    """The distinct ones, the best first. The passive law is often a saddle, so no guess is quite that."""
    count = options.starts or (24 if bound.work < 2000 else 8 if bound.work < 200_000 else 3)
    rng, found = np.random.default_rng(run.seed), list[Minimum]()
    for k in range(count):

        def tick(done: int = k) -> None:
            run.progress("fitting the end law", done, count)

        shape, shifts = (
            bound.zero.copy(),
            min(found, key=_value).point.shape[..., 0] if found else np.zeros(1),
        )
        size = max(1, math.sqrt(np.mean(shifts**2))) * (1, 0.5, 2, 1)[k % 4] if k else 0.1
        shape[..., 0] = size * rng.standard_normal(shape.shape[:2])
        if k % 4 == 3:  # neighbours that bend alike
            shape[..., 0] = shape[..., 0].cumsum(axis=0) / math.sqrt(len(shape))
        if minimum := descended(bound, shape, max(options.tol, _SCOUTING_TOL), options.iterations, tick):
            found.append(minimum)
    if not found:
        raise SolveError(
            "not finite", "the end cost is undefined or infinite on part of every Gaussian tried"
        )
    best, *others = sorted(found, key=_value)
    distinct = [descended(bound, best.point.shape, options.tol, options.iterations, tick) or best]
    for other in others:
        if all(abs(other.point.shape - known.point.shape).max() > 0.1 for known in distinct):
            distinct.append(other)
    return distinct


def _value(minimum: Minimum) -> float:
    return minimum.point.value


@np.errstate(all="ignore")
def descended(
    bound: Bound, shape: Array, tol: float, iterations: int, tick: Callable[[], None] = lambda: None
) -> Minimum | None:
    """None if the bound is not finite at the start."""
    if (point := bound(shape)) is None:
        return None
    tol = tol if bound.exact else max(tol, _ROUGH_TOL)
    pairs: deque[tuple[Array, Array, float]] = deque(maxlen=_MEMORY)
    values = deque([math.inf], maxlen=_PATIENCE)
    trust = 2 + abs(shape[..., 0]).max() / 4  # the longest move of a shift that is worth trying
    for iteration in range(iterations + 1):
        tick()
        inverse = _inverse(point)
        step = _direction(point.gradient, inverse, pairs)
        decrement = -float(point.gradient @ step) / 2
        goal = tol * (point.divergence + abs(point.value - point.divergence) + bound.temperature)
        converged = decrement <= goal or values[0] - point.value <= goal
        if converged or iteration == iterations:
            break
        if (reach := abs(point.shape[..., 0]).max()) > _FARTHEST or point.value < -1e200:
            raise SolveError("unbounded", "the bound falls without limit, so the problem has no optimum")
        values.append(point.value)
        longest = abs(step.reshape(shape.shape)).max(axis=(0, 1))
        allowed = min(1, min(trust, 2 + reach) / longest[0], 2 / longest[1:].max())
        if (new := _lower(bound, point, allowed * step, inverse)) is None:
            if converged := not pairs:  # at a kink, or at the limit of rounding
                break
            pairs.clear()
            continue
        moved, turned = (new.shape - point.shape).ravel(), new.gradient - point.gradient
        went = abs(new.shape[..., 0] - point.shape[..., 0]).max()
        trust = max(went, trust / 8) if went < 0.5 * allowed * longest[0] else max(trust, 1.5 * went)
        if (product := float(moved @ turned)) > 0:
            pairs.append((moved, turned, product))
        else:
            pairs.clear()
        point = new
    return Minimum(point, step.reshape(shape.shape), decrement, iteration, converged)


def _inverse(point: Point) -> Callable[[Array], Array]:
    """Of the approximate Hessian, by Woodbury's identity."""
    scaled = point.stiff / point.curvature
    core = np.linalg.inv(np.eye(len(scaled)) + scaled @ point.stiff.T)
    return lambda v: v / point.curvature - (core @ (scaled @ v)) @ scaled


def _direction(
    gradient: Array, inverse: Callable[[Array], Array], pairs: deque[tuple[Array, Array, float]]
) -> Array:
    step, shares = -gradient, []
    for moved, turned, product in reversed(pairs):
        shares.append(moved @ step / product)
        step -= shares[-1] * turned
    step = inverse(step)
    if pairs:
        _, turned, product = pairs[-1]
        step *= product / (turned @ inverse(turned))
    for (moved, turned, product), share in zip(pairs, reversed(shares), strict=True):
        step += (share - turned @ step / product) * moved
    return step


def _lower(bound: Bound, point: Point, step: Array, inverse: Callable[[Array], Array]) -> Point | None:
    """A straight step leaves a curved valley, so one that fails is first bent back towards it."""
    slope, length, bend = float(point.gradient @ step), 1.0, None
    for _ in range(_HALVINGS):
        move = length * step if bend is None else length * step + length**2 * bend
        new = bound(point.shape + move.reshape(point.shape.shape))
        if new and new.value <= point.value + 1e-4 * length * slope and new.value < point.value:
            return new
        if new and bend is None and len(point.sums):
            strayed = point.mixing @ (new.sums - point.sums) - point.stiff @ move
            bend = -inverse(strayed @ point.stiff) / length**2
        else:
            length *= 0.4
    return None
