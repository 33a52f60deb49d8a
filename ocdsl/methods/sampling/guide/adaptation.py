"""What weighted trial paths say about a guide.

Under the best guide, the weights say nothing about the noise that was drawn. So the weighted regression of
that noise on the state is what the guide lacks: one step of the cross-entropy method (Kappen and Ruiz, 2016).
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from ocdsl.model.expr import Array

_FEWEST = 8  # effective paths that say anything


@dataclass(frozen=True)
class Trial:
    """Paths on the first axis, and intervals of time on the second."""

    edges: Array  # of the intervals
    actions: Array  # relative to each one's start
    routes: NDArray[np.intp]  # -1 for none
    departures: Array  # from the path's route, at each edge
    noises: Array  # the Brownian increments as they were drawn
    hints: Array  # the sums of the hint times the normals as they were drawn, and of its square
    count: int  # of routes

    @cached_property
    def weights(self) -> Array:
        return np.exp(-self.actions)

    @cached_property
    def masses(self) -> Array:
        """The share of the weight that the unguided paths carry, and then that of each route."""
        sums = np.bincount(self.routes + 1, self.weights, self.count + 1)
        return np.asarray(sums / sums.sum() if sums.any() else np.full(self.count + 1, 1 / (self.count + 1)))

    @cached_property
    def fraction(self) -> float:
        """exp(-divergence) of the best guide from this one, were each route drawn as often as it deserves.

        It is like the effective fraction of the sample, but one heavy path disturbs it far less.
        """
        weighty = self.weights > 1e-200
        group, weights = self.routes[weighty] + 1, self.weights[weighty]
        means = np.bincount(group, weights, self.count + 1) / np.bincount(
            self.routes + 1, None, self.count + 1
        ).clip(1)
        return (
            float(np.exp(-np.average(np.log(weights / means[group]), weights=weights)))
            if len(weights)
            else 0.0
        )

    def correction(self, route: int) -> tuple[Array, Array, Array, float]:
        """A drift, a gain and a pull for each interval, and the variance of the action that they remove.

        The pull and the affine part may explain the same thing, so only the better of them is given.
        """
        own = (self.routes == route) & (self.actions < np.inf)
        departures, noises = self.departures[own, :-1].swapaxes(0, 1), self.noises[own].swapaxes(0, 1)
        # A path that has stopped draws no more noise.
        weights = tempered(self.actions[own]) * noises.any(axis=2)
        sizes, roots = effective(weights), np.sqrt(np.diff(self.edges))[:, None]
        weights = weights / np.maximum(weights.sum(axis=1, keepdims=True), 1e-300)
        mean, covariance = moments(weights, departures)
        whitening = whitener(covariance)
        standard = (weights[..., None] * noises).swapaxes(1, 2) / roots[..., None]
        drift = _shrunk(standard.sum(axis=2), sizes)
        gain = _shrunk(standard @ (departures - mean[:, None]) @ whitening, sizes)
        removed = float((drift**2).sum() + (gain**2).sum())
        gain = gain @ whitening.swapaxes(1, 2) / roots[..., None]
        score, square = (weights[:, None] @ np.nan_to_num(self.hints[own]).swapaxes(0, 1))[:, 0].T
        length = np.sqrt(square.clip(1e-300))
        pull = _shrunk(score / length, sizes)
        if pull @ pull > removed:
            return 0 * drift, 0 * gain, pull / length, float(pull @ pull)
        return drift / roots - (gain @ mean[..., None])[..., 0], gain, 0 * pull, removed

    def spread(self) -> tuple[Array, Array]:
        """At each edge, each route's mean departure and the covariance about those means."""
        means, pooled = [], np.zeros(())
        for route in range(self.count):
            own = (self.routes == route) & (self.actions < np.inf)
            weights = tempered(self.actions[own])
            mean, covariance = moments(
                weights[None] / (weights.sum() or 1), self.departures[own].swapaxes(0, 1)
            )
            means.append(mean)
            pooled = pooled + covariance * self.masses[route + 1] / (self.masses[1:].sum() or 1)
        return np.stack(means, axis=1), pooled


def effective(weights: Array) -> Array:
    """The effective sample size, along the last axis."""
    return np.asarray(weights.sum(axis=-1) ** 2 / np.maximum((weights**2).sum(axis=-1), 1e-300))


def tempered(actions: Array, fraction: float = 0.1) -> Array:
    """exp(-β·action), with β as near 1 as leaves this fraction of the paths effective."""
    excess = actions - actions.min(initial=np.inf)
    wanted = fraction * np.isfinite(excess).sum()
    low, high = -60.0, 0.0  # log₂ β
    if effective(np.exp(-excess)) >= wanted:
        return np.asarray(np.exp(-excess))
    for _ in range(10):
        middle = (low + high) / 2
        low, high = (middle, high) if effective(np.exp(-excess * 2**middle)) >= wanted else (low, middle)
    return np.asarray(np.exp(-excess * 2**low))


def moments(weights: Array, points: Array) -> tuple[Array, Array]:
    """The mean and covariance over the second axis, for weights that add up to 1."""
    mean = (weights[:, None] @ points)[:, 0]
    centred = points - mean[:, None]
    return mean, (weights[..., None] * centred).swapaxes(1, 2) @ centred


def whitener(covariances: Array) -> Array:
    """Matrices W such that x @ W has unit covariance, in the directions in which x varies at all."""
    variances = np.nan_to_num(np.diagonal(covariances, axis1=-2, axis2=-1))
    varies = variances > 1e-20 * variances.max(axis=0, initial=0)
    inverse = varies / np.sqrt(np.where(varies, variances, 1))
    correlations = np.nan_to_num(covariances * inverse[..., None] * inverse[..., None, :])
    values, vectors = np.linalg.eigh(correlations)
    return np.asarray(
        inverse[..., None] * vectors * ((values > 1e-8) / np.sqrt(values.clip(1e-8)))[..., None, :]
    )


def _shrunk(coefficients: Array, sizes: Array) -> Array:
    """Each interval's coefficients, less what their own noise explains (after James and Stein)."""
    flat = np.nan_to_num(coefficients).reshape(len(sizes), -1)
    noise = (flat.shape[1] + 2 * np.sqrt(flat.shape[1])) / np.maximum(sizes, 1)
    kept = (1 - noise / np.maximum((flat**2).sum(axis=1), 1e-300)).clip(0) * (sizes >= _FEWEST)
    return np.asarray((flat * kept[:, None]).reshape(coefficients.shape))
