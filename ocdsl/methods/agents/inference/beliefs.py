"""What inference gives, and what its approximate forms share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from ocdsl.derive.factors import FactorGraph
from ocdsl.model.expr import Array

_FORBIDDEN = 100.0  # how far, in logarithms, a forbidden value lies below all that is allowed
_SPREADS = 4  # standard errors, which come from few runs


@dataclass(frozen=True)
class Witnesses:
    """Independent estimates of the marginals, or the exact ones alone."""

    marginals: Array  # by run, part and value
    shares: Array  # of each run in their mean

    def error(self, value: Array, estimates: Array) -> Array:
        """Of a value, given each run's estimate of it."""
        return np.asarray(
            abs(np.tensordot(self.shares, estimates, 1) - value) + spread(estimates, self.shares)
        )


def spread(estimates: Array, shares: Array) -> Array:
    """How far their weighted mean may be off."""
    deviation = estimates.std(axis=0, ddof=int(len(estimates) > 1))
    return np.asarray(_SPREADS * deviation * np.linalg.norm(shares))


@dataclass(frozen=True)
class Beliefs:
    marginals: Array  # by part and value
    log_z: float  # Bethe's estimate for `bp`, a lower bound for `mean_field`; -inf if nothing is allowed
    costs: Array  # the mean of each term of the cost, where it is finite
    exact: bool
    converged: bool = True
    iterations: int = 0
    error: float = np.nan  # of log Z
    marginal_error: float = np.nan
    cost_errors: Array = field(default_factory=lambda: np.array(np.nan))
    witnesses: Witnesses | None = None  # of an approximate answer that has been checked

    def error_of(self, function: Callable[[Array], Array]) -> Array:
        """Of a linear function of the marginals."""
        value = function(self.marginals)
        if self.witnesses is None:
            return self.marginal_error * abs(value)
        return self.witnesses.error(value, np.array([function(m) for m in self.witnesses.marginals]))

    @classmethod
    def impossible(cls, graph: FactorGraph) -> "Beliefs":
        return cls(
            np.full(graph.valid.shape, np.nan), -np.inf, np.full(len(graph.own), np.nan), True, error=0
        )

    @property
    def rounding(self) -> float:
        return 1e-15 * (abs(self.log_z) + 1) * (len(self.marginals) + 10)


def log_sum(values: Array, axis: int | tuple[int, ...]) -> Array:
    top = np.maximum(values.max(axis=axis, keepdims=True), -1e300)
    with np.errstate(divide="ignore"):
        return np.asarray(np.log(exp(values - top).sum(axis=axis)) + top.squeeze(axis))


def exp(values: Array) -> Array:
    """Zero in place of the tiniest results, which are slow to compute and to multiply."""
    return np.asarray(np.exp(np.maximum(values, -700)) * (values > -700))


def normalised(values: Array, axis: int = -1) -> Array:
    """Logarithms of chances."""
    return np.asarray(values - np.expand_dims(np.maximum(log_sum(values, axis), -1e300), axis))


def mean_costs(costs: Array, chances: Array) -> Array:
    """By term, leaving out what is forbidden."""
    return np.asarray(np.where(costs < np.inf, costs, 0).reshape(len(costs), -1) @ chances.ravel())


def drawn(chances: Array, random: np.random.Generator) -> np.typing.NDArray[np.intp]:
    """One position along the last axis."""
    sums = chances.cumsum(axis=-1)
    return np.asarray((sums < (1 - random.random((*sums.shape[:-1], 1))) * sums[..., -1:]).sum(axis=-1))


class Energies:
    """The factors' costs over λ: the tables, and then the counts."""

    def __init__(self, graph: FactorGraph, temperature: float) -> None:
        self.graph, self.temperature = graph, temperature
        self._costs = [group.costs for group in graph.tables] + [group.costs for group in graph.counts]
        self._plain = [costs.sum(axis=0) / temperature for costs in self._costs]
        self._forbids = any(np.isinf(energies).any() for energies in self._plain)

    def finite(self, fields: Array) -> list[Array]:
        """With a wall in place of infinity, higher than all that could be gained by crossing it."""
        if not self._forbids:
            return self._plain
        wall = (
            _FORBIDDEN
            + self._reach
            + 2 * _greatest(normalised(fields))
            + np.log(fields.shape[1]) * len(fields)
        )
        return [np.minimum(energies, wall) for energies in self._plain]

    def outcome(self, marginals: Array, laws: Sequence[Array]) -> tuple[Array, bool]:
        """The terms' means under these laws of the factors, and whether the laws keep off the walls."""
        means = mean_costs(self.graph.own, marginals) + sum(map(mean_costs, self._costs, laws))
        return means, all(law[np.isinf(e)].sum() < 1e-9 for e, law in zip(self._plain, laws, strict=True))

    @cached_property
    def _reach(self) -> float:
        return 2 * sum(map(_greatest, self._plain))


def _greatest(values: Array) -> float:
    """The sum over the first axis of the greatest finite size."""
    return float(np.where(np.isfinite(values), abs(values), 0).reshape(len(values), -1).max(axis=1).sum())
