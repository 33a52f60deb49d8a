"""Quadrature rules for the standard normal, as fine as a budget of work allows."""

import functools
from dataclasses import dataclass

import numpy as np

from ocdsl.model.expr import Array

_MOST_PRODUCT, _MOST_SOBOL = 3, 21_201  # dimensions
_MOST_HERMITE, _REACH = 20, 8.0


@dataclass(frozen=True)
class Budget:
    """A Rule. Rules that differ only in `variant` err independently, which shows how large that error is."""

    work: int
    nodes: int  # at most, in three dimensions or more
    variant: int = 0

    def __call__(self, dimension: int, cost: int) -> tuple[Array, Array]:
        count = min(self.work // max(cost, 1), self.nodes // {1: 16, 2: 2}.get(dimension, 1))
        if dimension > _MOST_PRODUCT:
            return _sobol(dimension, 1 << max(count, 64).bit_length() - 1, self.variant)
        each = max(int(count ** (1 / dimension)), 4 if dimension > 1 else 12)
        nodes, weights = zip(*(self._line(each, axis) for axis in range(dimension)), strict=True)
        product = functools.reduce(np.multiply.outer, weights).ravel()
        kept = product > 1e-16
        grid = np.stack(np.meshgrid(*nodes, indexing="ij"), axis=-1).reshape(-1, dimension)
        return grid[kept], product[kept] / product[kept].sum()

    def _line(self, count: int, axis: int) -> tuple[Array, Array]:
        """Gauss-Hermite; or, with nodes to spare, even steps, which do better on kinks and narrow peaks."""
        rng = np.random.default_rng([self.variant, axis])
        if count <= _MOST_HERMITE:
            nodes, weights = np.polynomial.hermite_e.hermegauss(count + (self.variant + axis) % 4)
            return nodes, weights / weights.sum()
        nodes = _REACH * (2 * (np.arange(count) + (rng.random() if self.variant else 0.5)) / count - 1)
        weights = np.exp(-(nodes**2) / 2)
        return nodes, weights / weights.sum()


@functools.lru_cache(maxsize=2)
def _sobol(dimension: int, count: int, variant: int) -> tuple[Array, Array]:
    """Scrambled, and in opposite pairs so that every odd moment is exact."""
    from scipy.special import ndtri
    from scipy.stats import qmc

    rng = np.random.default_rng(variant)
    uniform = rng.random((count // 2, dimension))
    uniform[:, :_MOST_SOBOL] = qmc.Sobol(min(dimension, _MOST_SOBOL), seed=rng).random(count // 2) + 2.0**-31
    half = ndtri(uniform)
    return np.concatenate([half, -half]), np.full(count, 1 / count)


SEARCH = Budget(1_500_000, 2048)
CHECKS = tuple(Budget(12_000_000, 65_536, variant) for variant in range(1, 9))
