"""A linear-quadratic problem at one time, as matrices.

With z = (x, 1) and y = (z, u), affine terms need no equations of their own: the dynamics are linear in y,
the cost is y'Ly, the value is z'Pz and the control is Kz. Any array may have an axis of times in front.
"""

from dataclasses import dataclass, replace

import numpy as np

from ocdsl.model.expr import Array

# Relative to the size of the terms that make up a number:
FLAT = 1e-12  # a curvature this small is zero
_NEGATIVE = 1e-9  # one this far below zero is not rounding
_SLOPE = 1e-6  # nor is this slope along a flat direction


class NoMinimum(Exception):
    """Along some control the cost curves down, or is a line that is not level."""

    def __init__(self, control: int, concave: bool) -> None:
        self.control, self.concave = control, concave


class Breakdown(Exception):
    """The mean of an exponential is infinite."""


@dataclass(frozen=True)
class Noise:
    """An additive part, and terms that each move one state by a linear function of y times one source."""

    covariance: Array  # of the additive part
    moved: Array  # one row a term: 1 at its state
    slopes: Array  # one row a term
    correlation: Array  # the covariance of the terms' sources
    risk: Array | None = None  # θ as a 1 × 1 matrix, in the money of this time; the noise is then additive

    @property
    def multiplicative(self) -> bool:
        return len(self.moved) > 0

    def __getitem__(self, k: int) -> "Noise":
        risk = None if self.risk is None else _at(self.risk, k)
        return Noise(_at(self.covariance, k), self.moved, _at(self.slopes, k), _at(self.correlation, k), risk)

    def closed(self, gain: Array) -> "Noise":
        return replace(self, slopes=closed_map(self.slopes, gain))

    def curvature(self, value: Array) -> Array:
        """The form in y that the multiplicative terms add to the mean of z'Pz."""
        return self.slopes.mT @ (self.moved @ value @ self.moved.T * self.correlation) @ self.slopes

    def lean(self, value: Array) -> Array:
        """θNP. Under risk, paths count as if the noise had the drift 2θNPz."""
        return np.zeros_like(value) if self.risk is None else self.risk * self.covariance @ value

    def spread(self, second_moment: Array) -> Array:
        """The covariance that it adds to z, given E yy'."""
        if not self.multiplicative:
            return self.covariance
        terms = self.slopes @ second_moment @ self.slopes.mT * self.correlation
        return self.covariance + self.moved.T @ terms @ self.moved


@dataclass(frozen=True)
class Stage:
    discrete: bool
    dynamics: Array  # the mean of dz/dt, or of the next z
    cost: Array
    noise: Noise

    @property
    def size(self) -> int:
        """Of z."""
        return int(self.dynamics.shape[-2])

    def __getitem__(self, k: int) -> "Stage":
        """At one of its times."""
        return Stage(self.discrete, _at(self.dynamics, k), _at(self.cost, k), self.noise[k])

    def discounted(self, rate: float) -> "Stage":
        """The problem whose value is this one's in the money of each time."""
        if not rate:
            return self
        if not self.discrete:
            return replace(self, dynamics=self.dynamics - rate / 2 * np.eye(*self.dynamics.shape[-2:]))
        factor, noise = np.exp(-rate), self.noise
        noise = replace(noise, covariance=factor * noise.covariance, correlation=factor * noise.correlation)
        return replace(self, dynamics=np.sqrt(factor) * self.dynamics, noise=noise)

    def in_units(self, units: Array) -> "Stage":
        """With y measured in these."""
        z, noise = units[: self.size], self.noise
        slopes = noise.slopes * units / (noise.moved @ z)[:, None]
        noise = replace(noise, covariance=noise.covariance / z / z[:, None], slopes=slopes)
        return Stage(
            self.discrete, self.dynamics * units / z[:, None], self.cost * units * units[:, None], noise
        )

    def absolute(self) -> "Stage":
        """Its results are the sizes of the terms in this one's, and so tell rounding from substance."""
        noise = self.noise
        noise = Noise(abs(noise.covariance), noise.moved, abs(noise.slopes), abs(noise.correlation))
        return Stage(self.discrete, abs(self.dynamics), abs(self.cost), noise)

    def closed(self, gain: Array) -> "Stage":
        """Under the control Kz."""
        noise = self.noise.closed(gain)
        return Stage(self.discrete, closed_map(self.dynamics, gain), closed_form(self.cost, gain), noise)

    def hamiltonian(self, value: Array) -> Array:
        """The form in y of the cost, plus the mean of the value's rate of change or of its next value."""
        n, weighted = self.size, value @ self.dynamics
        if self.discrete:
            form = self.cost + self.dynamics.mT @ weighted
        else:
            form = self.cost + np.zeros((*weighted.shape[:-2], 1, 1))
            form[..., :n, :] += weighted
            form[..., :n] += weighted.mT
        if self.noise.multiplicative:
            form = form + self.noise.curvature(value)
        if self.noise.risk is not None and not self.discrete:
            feared = 2 * value @ self.noise.lean(value)
            form = form + np.zeros((*feared.shape[:-2], 1, 1))
            form[..., :n, :n] += feared
        traces = (value * self.noise.covariance).sum(axis=(-2, -1))
        if traces.ndim > form.ndim - 2:
            form = form + np.zeros((*traces.shape, 1, 1))
        form[..., n - 1 : n, n - 1 : n] += traces[..., None, None]
        return form

    def minimized(self, value: Array, strict: bool = True) -> tuple[Array, Array]:
        """The best gain, and with it -dP/dt or the value one step earlier. Raises NoMinimum."""
        if self.discrete and (theta := self.noise.risk) is not None:
            calm = replace(self.noise, covariance=0 * self.noise.covariance, risk=None)
            ahead = certainty_equivalent(
                value, self.noise.covariance, theta.item(), self.dynamics[-1, self.size - 1]
            )
            return replace(self, noise=calm).minimized(ahead, strict)
        n, form = self.size, self.hamiltonian(value)
        slope, sizes = form[..., n:, :n], None
        fixed = not (self.discrete or self.noise.multiplicative)
        weight = (self.cost if fixed else form)[..., n:, n:]
        if (inverse := definite_inverse(weight)) is None or (
            self.discrete and definite_inverse(self.cost[..., n:, n:]) is None
        ):
            sizes = self.absolute().hamiltonian(abs(value))
            inverse = pseudo_inverse(
                weight, sizes[..., n:, n:], (slope, sizes[..., n:, :n]) if strict else None
            )
        gain = -inverse @ slope
        if not self.discrete:
            return gain, symmetric(form[..., :n, :n] + slope.mT @ gain)
        # The closed loop's cost is a sum of squares, where the textbook form subtracts large numbers.
        earlier = symmetric(self.closed(gain).hamiltonian(value))
        if sizes is not None:  # what rounding leaves of a zero would be the next step's only weight
            earlier = cleaned(earlier, self.absolute().closed(abs(gain)).hamiltonian(abs(value)), 1e-14)
        return gain, earlier


def certainty_equivalent(form: Array, covariance: Array, theta: float, last: float = 1.0) -> Array:
    """(1/θ) log E exp(θ z'Pz) as a form in the mean of a normal z, whose last entry is `last`."""
    variances, axes = np.linalg.eigh(covariance / (units := _units(covariance)) / units.T)
    root = units * axes * np.sqrt(cleaned(variances, np.ones(1), 1e-14).clip(0))
    curvatures, vectors = np.linalg.eigh(root.T @ form @ root)
    if (loads := 2 * theta * curvatures).max() >= 1 - FLAT:
        raise Breakdown
    pulls = form @ root @ vectors
    result = symmetric(form + 2 * theta * pulls / (1 - loads) @ pulls.T)
    result[-1, -1] += (curvatures * np.where(loads == 0, 1, -np.log1p(-loads) / loads)).sum() / last**2
    return result


def _units(sizes: Array) -> Array:
    """A column of the roots of the diagonal, with 1 for a zero."""
    units = np.sqrt(diagonal(sizes).clip(0))
    return np.where(units > 0, units, 1)[..., None]


def _at(matrices: Array, k: int) -> Array:
    return matrices[k] if matrices.ndim == 3 else matrices


def closed_map(matrix: Array, gain: Array) -> Array:
    n = gain.shape[-1]
    return matrix[..., :n] + matrix[..., n:] @ gain


def closed_form(form: Array, gain: Array) -> Array:
    return closed_map(closed_map(form, gain).mT, gain)


def symmetric(matrix: Array) -> Array:
    return (matrix + matrix.mT) / 2


def diagonal(matrix: Array) -> Array:
    return matrix.diagonal(axis1=-2, axis2=-1)


def cleaned(values: Array, sizes: Array, tolerance: float = FLAT) -> Array:
    """With zeros where terms of these sizes have cancelled."""
    return np.where(abs(values) <= tolerance * sizes, 0, values)


def definite(matrix: Array, margin: float = FLAT) -> bool:
    """Whether it is positive definite by this share of its diagonal; a negative margin asks for less."""
    try:
        np.linalg.cholesky(matrix * (1 - margin * np.eye(matrix.shape[-1])))
    except np.linalg.LinAlgError:
        return False
    return True


def semidefinite(matrix: Array) -> bool:
    used = matrix.any(axis=0)
    return definite(matrix[np.ix_(used, used)], -_NEGATIVE)


def definite_inverse(matrix: Array) -> Array | None:
    if matrix.shape[-1] == 1:
        return 1 / matrix if matrix.min() > 0 else None
    return np.asarray(np.linalg.inv(matrix), float) if definite(matrix) else None


def directions(weight: Array, sizes: Array) -> tuple[Array, Array]:
    """Curvatures, and their directions as columns, in units that make the sizes' diagonal 1."""
    units = _units(sizes)
    curvatures, vectors = np.linalg.eigh(weight / units / units.mT)
    return curvatures, vectors / units


def pseudo_inverse(weight: Array, sizes: Array, slope: tuple[Array, Array] | None = None) -> Array:
    """It leaves at zero a control that changes nothing. `slope` has the cross terms and their sizes."""
    curvatures, vectors = directions(weight, sizes)
    flat, concave = curvatures <= FLAT, curvatures < -_NEGATIVE
    faulty = concave
    if slope is not None and not concave.any():
        faulty = flat & (abs(vectors.mT @ slope[0]) > _SLOPE * abs(vectors.mT) @ slope[1]).any(axis=-1)
    if faulty.any():
        vectors = np.broadcast_to(vectors, (*faulty.shape, faulty.shape[-1]))
        raise NoMinimum(int(abs(vectors.mT[faulty][0]).argmax()), bool(concave.any()))
    return vectors / np.where(flat, np.inf, curvatures)[..., None, :] @ vectors.mT


def speed(matrix: Array) -> float:
    """About the largest modulus of an eigenvalue: the growth of a high power, which units hardly change."""
    vector, logarithm = np.cos(np.arange(1, len(matrix) + 1) ** 2), 0.0
    for _ in range(16):
        vector = matrix @ vector
        if not (length := abs(vector).max(initial=0)):
            return 0.0
        vector, logarithm = vector / length, logarithm + np.log(length)
    return float(np.exp(logarithm / 16))
