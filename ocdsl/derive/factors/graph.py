"""A factor graph, as arrays. Each array of costs has a first axis for the terms of the whole cost."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ocdsl.model.expr import Array

Integers = NDArray[np.intp]
Flags = NDArray[np.bool_]
MOST_ENTRIES = 4 * 10**7  # of any one array


class Unfactored(Exception):
    """Its text completes "the end cost …"."""


def limit(entries: float, what: str) -> None:
    if entries > MOST_ENTRIES:
        raise Unfactored(f"{what} {entries:.3g} entries; the limit is {MOST_ENTRIES:.0e}")


@dataclass(frozen=True, eq=False)
class Tables:
    """Factors that list their cost at every joint value of a few parts."""

    parts: Integers  # by factor and axis, rising
    costs: Array  # by term, factor, and the value of each of those parts


@dataclass(frozen=True, eq=False)
class Counts:
    """Factors whose cost depends on a sum, over the parts, of whole numbers from 0."""

    weights: NDArray[np.int32]  # by factor, part and value
    costs: Array  # by term, factor and sum; the last holds for all greater sums

    @cached_property
    def members(self) -> Flags:
        """By factor and part."""
        return np.asarray(self.weights.any(axis=2))

    @cached_property
    def nested(self) -> bool:
        """Whether each factor only asks if any part passes a level, on one scale for all."""
        if self.costs.shape[2] > 2:
            return False
        passes = self.weights.reshape(len(self.weights), -1) > 0
        passes = passes[passes.sum(axis=1).argsort()]
        return bool((passes[:-1] <= passes[1:]).all())


@dataclass(frozen=True, eq=False)
class FactorGraph:
    """Every part has as many values as the one with most; those that it lacks are not `valid`."""

    valid: Flags  # by part and value
    own: Array  # by term, part and value; the constants are in here too
    tables: tuple[Tables, ...]  # one for each number of axes
    counts: tuple[Counts, ...]

    def costs(self, chosen: Integers) -> Array:
        """By term, for each row of one value a part."""
        parts = np.arange(len(self.valid))
        total: Array = self.own[:, parts, chosen].sum(axis=2)
        for tables in self.tables:
            at: tuple[Any, ...] = (
                slice(None),
                np.arange(len(tables.parts)),
                *(chosen[:, k] for k in tables.parts.T),
            )
            total = total + tables.costs[at].sum(axis=2)
        for counts in self.counts:
            sums = sum(counts.weights[:, part, chosen[:, part]] for part in parts)
            sums = np.minimum(sums, counts.costs.shape[2] - 1)
            total = total + np.take_along_axis(counts.costs, sums[None], 2).sum(axis=1)
        return total

    @cached_property
    def scopes(self) -> list[Integers]:
        """The parts of each factor: the tables first."""
        scopes = [row for tables in self.tables for row in tables.parts]
        return scopes + [np.flatnonzero(row) for counts in self.counts for row in counts.members]

    @cached_property
    def loopless(self) -> bool:
        island = np.arange(len(self.valid))
        for scope in self.scopes:
            if len(set(island[scope].tolist())) < len(scope):
                return False
            island[np.isin(island, island[scope])] = island[scope[0]]
        return True


def joined(valid: Flags, terms: Sequence[Sequence[Tables | Counts]]) -> FactorGraph:
    """Factors of the same parts, or of the same sum, become one: apart, they would make needless loops."""
    own = np.zeros((len(terms), *valid.shape))
    tables: dict[int, list[tuple[int, Tables]]] = {}
    counts: list[Counts] = []
    for term, factors in enumerate(terms):
        for factor in factors:
            if isinstance(factor, Tables):
                tables.setdefault(factor.parts.shape[1], []).append((term, factor))
                continue
            alike = (c for c in counts if c.costs.shape[1:] == factor.costs.shape[1:])
            if (same := next((c for c in alike if np.array_equal(c.weights, factor.weights)), None)) is None:
                counts.append(same := Counts(factor.weights, np.zeros((len(terms), *factor.costs.shape[1:]))))
            same.costs[term] += factor.costs[0]
    merged = {axes: _merged(found, valid, len(terms)) for axes, found in tables.items()}
    if single := merged.pop(1, None):
        own[:, single.parts[:, 0]] = single.costs
    counts = [_trimmed(group, own) for group in counts]
    for costs in (own, *(t.costs for t in merged.values()), *(c.costs for c in counts)):
        if not (costs > -np.inf).all():
            raise Unfactored("is not a number, or is minus infinity, at some end states")
    return FactorGraph(
        valid,
        own,
        tuple(t for t in merged.values() if len(t.parts)),
        tuple(c for c in counts if len(c.weights)),
    )


def _merged(found: Sequence[tuple[int, Tables]], valid: Flags, terms: int) -> Tables:
    scopes, places = np.unique(np.concatenate([t.parts for _, t in found]), axis=0, return_inverse=True)
    costs, first = np.zeros((terms, len(scopes), *found[0][1].costs.shape[2:])), 0
    for term, tables in found:
        for place, cost in zip(places.ravel()[first:], tables.costs[0], strict=False):
            costs[term, place] += cost
        first += len(tables.parts)
    for axis, parts in enumerate(scopes.T):
        np.moveaxis(costs, (1, 2 + axis), (0, 1))[~valid[parts]] = 0
    kept = costs.any(axis=(0, *range(2, costs.ndim)))
    return Tables(scopes[kept], costs[:, kept])


def _trimmed(counts: Counts, own: Array) -> Counts:
    """Without the sums past which nothing changes. A factor that never changes goes to `own`."""
    changes = (counts.costs[..., 1:] != counts.costs[..., :-1]).any(axis=0)
    live = changes.any(axis=1) & counts.members.any(axis=1)
    own[:, 0] += counts.costs[:, ~live, 0].sum(axis=1)[:, None]
    last = np.flatnonzero(changes[live].any(axis=0)).max(initial=0) + 1
    return replace(counts, weights=counts.weights[live], costs=counts.costs[:, live, : last + 1])
