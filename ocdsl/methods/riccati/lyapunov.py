"""What a constant feedback costs for ever, counting only the modes that the cost can see."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np

from ocdsl.methods.riccati.observability import observed
from ocdsl.methods.riccati.stage import Noise, Stage, cleaned, definite, speed, symmetric
from ocdsl.model.expr import Array

MOST_DOUBLINGS = 48  # a mode that has not decayed by then is at rest, to rounding
_MOST_GROWTH = 100  # of a mode before it decays; rounding in a cost grows by the square


class Diverges(Exception):
    """A mode that the cost sees does not decay. `state` takes a large part in it."""

    def __init__(self, state: int | None = None) -> None:
        self.state = state


class Drifts(Diverges):
    """The same, for a term of the cost that is linear in the states."""


def _slowest(matrix: Array, basis: Array, discrete: bool) -> int:
    """The state that takes the largest part in the mode that decays least."""
    rates, modes = np.linalg.eig(matrix)
    return int(abs(modes[:, (abs(rates) if discrete else rates.real).argmax()] @ basis).argmax())


def quadratic_part(stage: Stage) -> Stage:
    """Without the affine terms. Its z is x alone, and it has no additive noise."""
    n, noise = stage.size - 1, stage.noise
    kept = np.arange(stage.cost.shape[-1]) != n
    noise = Noise(np.zeros((n, n)), noise.moved[:, :n], noise.slopes[:, kept], noise.correlation)
    return Stage(stage.discrete, stage.dynamics[:n, kept], stage.cost[np.ix_(kept, kept)], noise)


class _Lyapunov:
    """Solves A'X + XA + W = 0 or X = A'XA + W for a stable A, by repeated squaring (Smith 1968)."""

    def __init__(self, matrix: Array, discrete: bool, most: float = np.inf) -> None:
        self._entry: Array | None = None
        if not discrete and len(matrix):  # the Cayley transform
            shift, one = _cayley_shift(matrix), np.eye(len(matrix))
            inverse = np.linalg.inv(shift * one - matrix)
            self._entry, matrix = np.sqrt(2 * shift) * inverse, 2 * shift * inverse - one
        self._powers: list[Array] = []
        while not abs(matrix).max(initial=0) < 1e-9 or speed(matrix) > 1e-9:
            if len(self._powers) == MOST_DOUBLINGS or not abs(matrix).max() < most:
                raise Diverges
            self._powers.append(matrix)
            matrix = matrix @ matrix
        self._powers.append(matrix)

    def __call__(self, weight: Array) -> Array:
        total = weight if self._entry is None else self._entry.T @ weight @ self._entry
        for power in self._powers:
            total = total + power.T @ total @ power
        return symmetric(total)


def _cayley_shift(matrix: Array) -> float:
    """Among the eigenvalues' moduli, and unlikely to be one of them."""
    if not (fastest := speed(matrix)):
        raise Diverges
    return fastest / np.pi


class Loop:
    """A stage under a constant feedback, with its discount taken into the dynamics."""

    def __init__(self, stage: Stage, gain: Array) -> None:
        self.stage, self.sizes = stage.closed(gain), stage.absolute().closed(abs(gain))
        self._part, self._part_sizes = quadratic_part(self.stage), quadratic_part(self.sizes)

    def residual(self, cost: Array, value: Array) -> Array:
        """Zero if `value` is what `cost` adds up to."""
        return replace(self.stage, cost=cost).hamiltonian(value) - self.stage.discrete * value

    def _residual_sizes(self, sizes: Array, value: Array) -> Array:
        return replace(self.sizes, cost=sizes).hamiltonian(abs(value)) + self.stage.discrete * abs(value)

    @cached_property
    def _whole(self) -> Callable[[Array], Array] | None:
        """None if a mode lasts, or swells so much that it is safer to leave it out where it is unseen."""
        try:
            return self._solver(None)
        except Diverges:
            return None

    def solver(self, cost: Array, sizes: Array) -> Callable[[Array], Array]:
        """For the quadratic parts of costs that see no more than this one does. Raises Diverges."""
        if self._whole:
            return self._whole
        basis = self.seen(cost[:-1, :-1], sizes[:-1, :-1])
        solve = self._solver(basis)
        return lambda weight: basis.T @ solve(basis @ weight @ basis.T) @ basis

    def seen(self, rows: Array, sizes: Array) -> Array:
        """The `observed` directions; a state is also seen if it feeds the noise of one that is."""
        part, part_sizes, count = self._part, self._part_sizes, 0
        basis = observed(rows, sizes, part.dynamics, part_sizes.dynamics)
        while part.noise.multiplicative and len(basis) > count:
            count, seen = len(basis), cleaned(basis.T @ basis, np.ones(1), 1e-14)
            more = np.vstack([rows, part.noise.curvature(seen)])
            more_sizes = np.vstack([sizes, part_sizes.noise.curvature(abs(seen))])
            basis = observed(more, more_sizes, part.dynamics, part_sizes.dynamics)
        return basis

    def _solver(self, basis: Array | None) -> Callable[[Array], Array]:
        part = self._part
        matrix = part.dynamics if basis is None else basis @ part.dynamics @ basis.T
        try:
            plain = _Lyapunov(matrix, part.discrete, _MOST_GROWTH if basis is None else np.inf)
        except Diverges:
            raise Diverges(None if basis is None else _slowest(matrix, basis, part.discrete)) from None
        if not part.noise.multiplicative or not len(matrix):
            return plain
        noise = part.noise
        if basis is not None:
            noise = replace(noise, moved=noise.moved @ basis.T, slopes=noise.slopes @ basis.T)

        def solve(weight: Array) -> Array:
            return _fixed_point(lambda value: plain(noise.curvature(value)), plain(weight))

        # The mean square decays if and only if a definite cost adds up to a definite value.
        if not definite(solve(np.eye(len(matrix))), 0):
            raise Diverges
        return solve

    def completed(self, cost: Array, sizes: Array, quadratic: Array) -> tuple[Array, float]:
        """The value with this quadratic part, and the cost per unit time that no constant can account for.

        Without a discount, the constant makes the value's mean zero in the long run.
        """
        value, rate = self._with_linear_part(cost, sizes, quadratic)
        corner = self.stage.dynamics[-1, -1]
        if discount := 1 - corner**2 if self.stage.discrete else -2 * corner:
            value[-1, -1] = rate / discount
            return value, 0.0
        moves = self.stage.dynamics[:-1, -1].any() or self.stage.noise.slopes[:, -1].any()
        if moves or self.stage.noise.covariance.any():
            twice = self.solver(value, abs(value))(quadratic)
            value[-1, -1] = -self._with_linear_part(value, abs(value), twice)[1]
        return value, rate

    def _with_linear_part(self, cost: Array, sizes: Array, quadratic: Array) -> tuple[Array, float]:
        value = np.pad(quadratic, (0, 1))
        if (forcing := self.residual(cost, value)[:-1, -1]).any():
            value[:-1, -1] = value[-1, :-1] = self._linear(
                forcing, self._residual_sizes(sizes, value)[:-1, -1]
            )
        return value, float(self.residual(cost, value)[-1, -1])

    def _linear(self, forcing: Array, sizes: Array) -> Array:
        """A linear cost may have a finite total along a mode that is too fast for a quadratic one."""
        discrete, corner, matrix = self.stage.discrete, self.stage.dynamics[-1, -1], self._part.dynamics
        basis = np.eye(len(forcing))
        if not self._whole:
            basis = observed(forcing[None], sizes[None], matrix, self._part_sizes.dynamics)
        matrix, one = basis @ matrix @ basis.T, np.eye(len(basis))
        matrix = corner * matrix if discrete else matrix + corner * one
        if not self._whole:
            try:
                _Lyapunov(matrix, discrete)
            except Diverges:
                raise Drifts(_slowest(matrix, basis, discrete)) from None
        result: Array = np.linalg.solve(discrete * one - matrix.T, basis @ forcing) @ basis
        return result

    def rate_size(self, sizes: Array, value: Array) -> float:
        """Of the terms that make up the cost per unit time."""
        value = value.copy()
        value[-1, -1] = 0
        return float(self._residual_sizes(sizes, value)[-1, -1])


def _fixed_point(linear: Callable[[Array], Array], offset: Array) -> Array:
    """X = offset + linear(X), by GMRES (Saad and Schultz 1986), in units that make X's diagonal alike."""
    if not offset.any():
        return offset
    roots = np.sqrt(abs(offset).diagonal() + abs(linear(offset)).diagonal())
    roots = np.where(roots > 1e-12 * roots.max(), roots, roots.max() or 1)
    units = roots * roots[:, None]
    most = min(len(offset) * (len(offset) + 1) // 2, 200, 30_000_000 // offset.size)
    length = np.linalg.norm(offset / units)
    basis, hessenberg = np.zeros((most + 1, offset.size)), np.zeros((most + 1, most))
    basis[0] = (offset / units).ravel() / length
    for k in range(1, most + 1):
        new = basis[k - 1] - (linear(basis[k - 1].reshape(offset.shape) * units) / units).ravel()
        for _ in range(2):
            hessenberg[:k, k - 1] += (shares := basis[:k] @ new)
            new = new - shares @ basis[:k]
        hessenberg[k, k - 1] = np.linalg.norm(new)
        if not np.isfinite(hessenberg).all():
            raise Diverges
        target = np.eye(k + 1)[0]
        weights = np.linalg.lstsq(hessenberg[: k + 1, :k], target)[0]
        missed = np.linalg.norm(hessenberg[: k + 1, :k] @ weights - target)
        if missed < 1e-14 * abs(weights).max() or hessenberg[k, k - 1] < 1e-15:
            break
        basis[k] = new / hessenberg[k, k - 1]
    if missed > 1e-4 or abs(weights).max() > 1e12:
        raise Diverges
    return symmetric((length * weights @ basis[:k]).reshape(offset.shape) * units)
