"""The linear-quadratic part of the problem, for all the parts at once. A state has a last entry of 1."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from ocdsl.derive.structure import cost
from ocdsl.methods.agents.variational.scope import Scope
from ocdsl.model.arrays import broadcast, entries, inner, solve
from ocdsl.model.calculus import along_all, derivative
from ocdsl.model.expr import Array, Expr
from ocdsl.model.flat import flatten, unflatten
from ocdsl.model.graph import ZERO, apply, stack, substitute_all, symbol
from ocdsl.model.model import Model
from ocdsl.results.solution import SolveError

_ORDER, _ROUGH, _DEEPEST, _MOST_ENTRIES = 13, 1e-10, 34, 3 * 10**7
_FIRST_STEPS = 16  # when the coefficients depend on time


@dataclass(frozen=True, eq=False)
class Leap:
    """The passive motion over a stretch of time, weighted by exp(-running cost/λ).

    From x it ends at a normal of mean `map @ x` and covariance λ·`spread`. The weight is that of a cost
    xᵀ·`cost`·x/2 + λ·`entropy`. The last axes are (part, …), with one part for all that are alike.
    """

    map: Array
    spread: Array
    cost: Array
    entropy: Array

    def __getitem__(self, at: int | slice | NDArray[np.intp]) -> "Leap":
        return Leap(*(array[at] for array in vars(self).values()))

    def then(self, later: "Leap") -> "Leap":
        coupling = np.eye(self.map.shape[-1]) + self.spread @ later.cost
        # The eigenvalues are real, and one of them passes zero where the cost escapes to -∞.
        if not np.isfinite(coupling).all():
            raise SolveError("not converged", "the passive motion overflows within the horizon")
        if not (roots := np.linalg.eigvals(coupling[..., :-1, :-1]).real).min() > 0:
            raise SolveError("breakdown", "without the end cost, the running cost has no lower limit")
        inverse = np.linalg.inv(coupling)
        through = inverse @ self.map
        return Leap(
            later.map @ through,
            later.map @ inverse @ self.spread @ turned(later.map) + later.spread,
            turned(self.map) @ later.cost @ through + self.cost,
            self.entropy + later.entropy + np.log(roots).sum(axis=-1) / 2,
        )


def turned(matrices: Array) -> Array:
    return matrices.swapaxes(-1, -2)


def times(matrices: NDArray[np.floating], vectors: Array) -> Array:
    product: Array = np.einsum("...ij,...j->...i", matrices, vectors)
    return product


class Motion:
    """`controls` are the best ones for the gradient `costates` of the cost-to-go."""

    def __init__(self, scope: Scope) -> None:
        model, solvable = scope.model, scope.solvable
        self.scope = scope
        self.costates = [symbol(f"costate {x.name}", "auxiliary", x.shape) for x in model.x]
        rates = [state.dynamics[0].rate for state in model.states]
        power = apply("add", ZERO, *map(inner, self.costates, rates))
        pulls = substitute_all([derivative(power, u) for u in model.u], _zeros(model))
        pushes = _divided(scope, pulls)
        self.controls = [solvable.passive[u] - push for u, push in zip(model.u, pushes, strict=True)]
        self._pushed = substitute_all(
            along_all(rates, dict(zip(model.u, pushes, strict=True))), _zeros(model)
        )
        self._slopes = [derivative(solvable.cost.running, x) for x in model.x]
        used = (*self._pushed, *solvable.drifts, solvable.cost.running)
        self.timed = any(model.time.symbol in e.symbols for e in used)
        self.kind = np.arange(len(scope.cells))  # of each part
        if not self.timed:
            matrices = self._hamiltonians(np.zeros(1))[0]
            self._fixed, kind = np.unique(matrices, axis=0, return_inverse=True)
            self.kind = kind.ravel()

    def control(self, t: Array | float, x: Array, costate: Array) -> Array:
        """All three are flat."""
        model = self.scope.model
        point = {model.time.symbol: t, **unflatten(model.x, x), **unflatten(self.costates, costate)}
        return flatten(model.at(point), self.controls)

    def over(self, start: float, end: float) -> Leap:
        edges = np.linspace(start, end, 1 + (_FIRST_STEPS if self.timed else 1))
        leaps = self.across(edges[:-1], edges[1:])
        while len(leaps.map) > 1:
            leaps = leaps[::2].then(leaps[1::2])
        return leaps[0]

    def across(self, starts: Array, ends: Array, depth: int = 0) -> Leap:
        """Over each of these stretches."""
        if not self.timed:
            return _exponential((ends - starts)[:, None, None, None] * self._fixed)
        if 20 * len(starts) * self.scope.cells.size * (self.scope.cells.shape[1] + 1) > _MOST_ENTRIES:
            raise SolveError("too large", "the dynamics or the running cost change too fast with time")
        middles, length = (starts + ends) / 2, (ends - starts)[:, None, None, None]
        moments = np.linspace(starts, ends, 5)
        at = self._hamiltonians(moments.ravel())
        at = at.reshape(*moments.shape, *at.shape[1:])
        first, second = _magnus(at[:3], length / 2), _magnus(at[2:], length / 2)
        exponent = first + second + (second @ first - first @ second) / 2
        size = 1 + abs(exponent).max(axis=(1, 2, 3))
        change = abs(exponent - _magnus(at[::2], length)).max(axis=(1, 2, 3))
        rough = np.flatnonzero((change > _ROUGH * size) & (depth < _DEEPEST))
        exponent[rough] = 0
        leaps = _exponential(exponent)
        if len(rough):
            edges = np.stack([starts, middles, ends])[:, rough]
            halves = self.across(edges[:2].ravel(), edges[1:].ravel(), depth + 1)
            for name, array in vars(halves[: len(rough)].then(halves[len(rough) :])).items():
                getattr(leaps, name)[rough] = array
        return leaps

    def fastest_rate(self, start: float, end: float) -> float:
        matrices = self._hamiltonians(np.linspace(start, end, 5)) if self.timed else self._fixed
        return float(abs(np.linalg.eigvals(matrices)).max())

    @cached_property
    def _units(self) -> Array:
        """Flat states: each slot of every part in turn, and then zero."""
        parts, slots = self.scope.cells.shape
        return self.scope.flat(np.repeat(np.eye(slots + 1, slots)[:, None], parts, axis=1))

    def _hamiltonians(self, t: Array) -> Array:
        """[[A, -B R⁻¹ Bᵀ], [-Q, -Aᵀ]] at (time, part)."""
        scope, model = self.scope, self.scope.model
        parts, slots = scope.cells.shape
        units = np.tile(self._units, (len(t), 1))
        point = {model.time.symbol: np.repeat(t, slots + 1), **unflatten(model.x, units)}
        at = model.at(point | unflatten(self.costates, units))

        def matrix(exprs: list[Expr]) -> Array:
            columns = scope.by_part(flatten(at, exprs)).reshape(len(t), slots + 1, parts, slots)
            columns[:, :-1] -= columns[:, -1:]
            return np.pad(columns.transpose(0, 2, 3, 1), [(0, 0), (0, 0), (0, 1), (0, 0)])

        drift, spread, weight = map(matrix, (list(scope.solvable.drifts), self._pushed, self._slopes))
        weight[..., -1, :] = weight[..., -1]
        weight[..., -1, -1] = 2 / parts * at(scope.solvable.cost.running)[slots :: slots + 1, None]
        if not np.isfinite(whole := np.block([[drift, -spread], [-weight, -turned(drift)]])).all():
            raise SolveError("not finite", "the dynamics or the running cost are undefined at some time")
        return whole


def _zeros(model: Model) -> dict[Expr, Expr]:
    return {u: broadcast(ZERO, u.shape) for u in model.u}


def _divided(scope: Scope, vectors: list[Expr]) -> list[Expr]:
    """R⁻¹ times a vector of controls."""
    model = scope.model
    if (weights := scope.solvable.weights) is not None:
        return [vector / weight for vector, weight in zip(vectors, weights, strict=True)]
    slopes = [derivative(cost(model).running, u) for u in model.u]
    if len(model.u) == 1 and len(model.u[0].shape) == 1:
        return [solve(derivative(slopes[0], model.u[0]), vectors[0])]
    rows = [entry for slope in slopes for entry in entries(slope)]
    weight = stack(
        [e for row in rows for u in model.u for e in entries(derivative(row, u))], (len(rows),) * 2
    )
    found = iter(
        entries(solve(weight, stack([e for vector in vectors for e in entries(vector)], (len(rows),))))
    )
    return [stack([next(found) for _ in range(u.size)], u.shape) for u in model.u]


def _magnus(at: Array, length: Array) -> Array:
    """The exponent of the flow, to fourth order, from the matrices at its ends and its middle."""
    a, middle, b = at
    exponent: Array = length / 6 * (a + 4 * middle + b) + length**2 / 12 * (b @ a - a @ b)
    return exponent


def _exponential(exponent: Array) -> Leap:
    """A short flow by its series, then doubled as a Leap: a long flow would lose its decaying half."""
    halvings = max(0, math.frexp(2 * abs(exponent).sum(axis=-1).max())[1])
    short, half = exponent / 2**halvings, exponent.shape[-1] // 2
    flow, term = np.eye(2 * half) + short, short
    for order in range(2, _ORDER + 1):
        if not (term := term @ short / order).any():
            break
        flow += term
    back = np.linalg.inv(flow[..., half:, half:])
    entropy = np.trace(short[..., :half, :half], axis1=-2, axis2=-1) - np.log(np.linalg.det(back))
    leap = Leap(turned(back), -flow[..., :half, half:] @ back, -back @ flow[..., half:, :half], entropy / 2)
    with np.errstate(over="ignore", invalid="ignore"):
        for _ in range(halvings):
            leap = leap.then(leap)
    return leap
