"""Adaptive Radau collocation for matrix equations whose stiff part is MX + XM', or MX for a column.

A step's values at the nodes are a polynomial, accurate throughout the step. Newton's iteration works in the
eigenvectors of M, so that it costs matrix products and never meets the n² by n² Jacobian.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.polynomial import chebyshev, legendre
from numpy.typing import NDArray

from ocdsl.methods.riccati.stage import speed, symmetric
from ocdsl.model.expr import Array
from ocdsl.results.policies import lagrange

STAGES = 9
_Complex = NDArray[np.complex128]
_Step = TypeVar("_Step")
Scale = Callable[[Array], Array]  # from the values at the nodes, what each entry's error is measured against


def integrals(nodes: Array, ends: Array) -> Array:
    """The weights, one row an end, that integrate from 0 the polynomial through values at the nodes."""
    points, weights = legendre.leggauss(len(nodes))
    return np.array([end * weights / 2 @ lagrange(nodes, end * (points + 1) / 2) for end in ends])


# The start, then the stages.
NODES = np.array([0, *(np.sort(legendre.legroots([0] * (STAGES - 1) + [-1, 1]).real)[:-1] + 1) / 2, 1])
_INTEGRALS = integrals(NODES[1:], NODES[1:])
WEIGHTS = np.append(0, _INTEGRALS[-1])
# Of each conjugate pair of the tableau's eigenvalues, one does the work of both.
_values, _vectors = np.linalg.eig(_INTEGRALS)
_KEPT = _values.imag >= 0
_POLES, _INTO = _values[_KEPT], np.linalg.inv(_vectors)[_KEPT]
_OUT_OF = (_vectors * np.where(_values.imag > 0, 2, 1))[:, _KEPT]


class Stalled(Exception):
    """No step is short enough, at this fraction of the way."""

    def __init__(self, position: float) -> None:
        self.position = position


def tail_weights(nodes: Array) -> Array:
    """They give the last two Chebyshev coefficients of the polynomial through values at the nodes."""
    weights = np.linalg.inv(chebyshev.chebvander(2 * nodes - 1, len(nodes) - 1))[-2:]
    return np.array([weights[0] / 10, weights[1]])  # the first counts only if the last vanishes by symmetry


TAIL = tail_weights(NODES)


def mixed(weights: NDArray[Any], values: NDArray[Any]) -> NDArray[Any]:
    """Linear combinations along the first axis."""
    result: NDArray[Any] = weights @ values.reshape(len(values), -1)
    return result.reshape(*weights.shape[:-1], *values.shape[1:])


def tail(weights: Array, values: Array) -> Array:
    """An estimate of the error of the polynomial through the values."""
    result: Array = abs(mixed(weights, values)).max(axis=0)
    return result


def march(attempt: Callable[[float, float], tuple[float, _Step | None]], first: float) -> Iterator[_Step]:
    """The steps from 0 to 1. `attempt(position, size)` gives an error, which may be at most 1, and the step.

    Sizes are powers of two, so positions are exact. `first` is a guess at the first size.
    """
    position, size = 0.0, 2.0 ** math.floor(math.log2(min(1, max(first, 1e-60))))
    while position < 1:
        error, step = attempt(position, size)
        if step is None or not error <= 1:
            size /= 2 if error < 2**STAGES else 4
            if size < max(position * 2**-44, 1e-80):
                raise Stalled(position)
            continue
        yield step
        position += size
        if error < 2.0 ** (1 - STAGES) and position % (2 * size) == 0:
            size *= 2


class Collocation:
    """Takes steps, and keeps the eigenvectors of M while they serve.

    The entries marked `apart` do not depend on the others, whose rounding is kept out of them.
    """

    def __init__(self, tolerance: float, apart: NDArray[np.bool_] | None = None) -> None:
        self.tolerance, self._apart = tolerance, apart
        self._modes: _Modes | None = None

    def step(
        self, start: Array, h: float, rate: Callable[[Array], Array], m: Array, scale: Scale, wary: bool
    ) -> Array | None:
        """The values at NODES, or None. `rate` takes a value at each of them.

        The stages leave out the start, so they would miss a coefficient's peak there, unless `wary`.
        """
        values = np.repeat(start[None], len(NODES), axis=0)
        solve, last = self._preconditioner(m, h, scale(values[:1])), math.inf
        for iteration in range(40):
            rates = rate(values)
            if not iteration:
                unseen = h * tail(TAIL, rates) if wary else 0
            change = solve(residual := start + h * mixed(_INTEGRALS, rates[1:]) - values[1:])
            if self._apart is not None:
                change = np.where(self._apart, solve(residual * self._apart), change)
            values[1:] += change
            size = (abs(change).max(axis=0) / scale(values)).max() / self.tolerance
            rounding = last / 2 < size < 0.1
            if size < 1e-3 or rounding:
                return None if wary and (unseen > self.tolerance * scale(values)).any() else values
            if not np.isfinite(size) or (iteration > 5 and size > last):
                break
            last = size
        return None

    def _preconditioner(self, m: Array, h: float, sizes: Array) -> Callable[[Array], Array]:
        """Solves Newton's equation with only the stiff part of the Jacobian."""
        square, small = sizes.shape[1] > 1, len(m) <= 20
        # A short step converges without it, in more iterations; for a large matrix that is cheaper.
        if h * speed(m) * (1 + square) < (0.1 if small else 4):
            return lambda residual: residual
        poles = h * _POLES[:, None, None]
        if not square:
            inverses = np.linalg.inv(np.eye(len(m)) - poles * m)
            return lambda residual: np.array(mixed(_OUT_OF, inverses @ mixed(_INTO, residual)).real)
        if self._modes is None or small or h * speed(m - self._modes.matrix) > 0.3:
            self._modes = _Modes.of(m, np.sqrt(sizes.diagonal()))
        solve = self._modes.solver(poles) if self._modes else _by_squaring(m, poles)
        return lambda residual: symmetric(mixed(_OUT_OF, solve(mixed(_INTO, residual))).real)


class _Modes(NamedTuple):
    matrix: Array
    rates: _Complex
    vectors: _Complex
    inverse: _Complex

    @classmethod
    def of(cls, m: Array, sizes: Array) -> "_Modes | None":
        """None if vectors of these sizes would lose their digits in the eigenvectors."""
        try:
            rates, vectors = np.linalg.eig(m)
            inverse = np.linalg.inv(vectors)
        except np.linalg.LinAlgError:
            return None
        if not (abs(vectors) @ (abs(inverse) @ sizes) < 1e6 * sizes).all():
            return None
        return cls(m, rates.astype(complex), vectors.astype(complex), inverse.astype(complex))

    def solver(self, poles: _Complex) -> Callable[[_Complex], _Complex]:
        """Of X - pole*(MX + XM') = R, for each pole."""
        factors = 1 / (1 - poles * (self.rates[:, None] + self.rates))
        return lambda r: self.vectors @ (self.inverse @ r @ self.inverse.T * factors) @ self.vectors.T


def _by_squaring(m: Array, poles: _Complex) -> Callable[[_Complex], _Complex]:
    """The same without eigenvectors: a Cayley transform, then Smith's series."""
    one, slowest = np.eye(len(m)), 1 / abs(2 * poles)
    shift = np.sqrt(slowest * (slowest + speed(m)))
    inverse = np.linalg.inv((shift + 1 / (2 * poles)) * one - m)
    powers = [2 * shift * inverse - one]
    for _ in range(3 + math.ceil(math.log2((shift / slowest).max()))):
        powers.append(powers[-1] @ powers[-1])

    def solve(r: _Complex) -> _Complex:
        total: _Complex = 2 * shift / poles * (inverse @ r @ inverse.mT)
        for power in powers:
            total = total + power @ total @ power.mT
        return total

    return solve
