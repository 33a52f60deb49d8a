"""Sums over all the joint values of a counting factor, part by part, for many factors at once."""

from dataclasses import dataclass

import numpy as np

from ocdsl.derive.factors import Counts
from ocdsl.derive.factors.graph import Integers
from ocdsl.methods.agents.inference.beliefs import exp, log_sum, normalised
from ocdsl.model.expr import Array

_MARGIN = 25.0  # in logarithms: what is this far below a result is left out of it
_DEEPEST = 650.0  # below this, products of chances underflow


@dataclass(frozen=True)
class Arithmetic:
    plus: np.ufunc
    times: np.ufunc
    zero: float
    one: float


PLAIN, LOGARITHMS = Arithmetic(np.add, np.multiply, 0, 1), Arithmetic(np.logaddexp, np.add, -np.inf, 0)


class Chains:
    """A level is one of the weights that occur. Laws and messages are by part, level and factor."""

    def __init__(self, counts: Counts) -> None:
        self.weights = np.minimum(counts.weights, counts.costs.shape[2] - 1)
        factors, parts, self.width = self.weights.shape
        factor, part, value = np.nonzero(self.weights)
        added = self.weights[factor, part, value]
        self.levels: list[int] = [0, *np.unique(added).tolist()]
        self.shape = (parts, len(self.levels), factors)
        slots = np.ravel_multi_index((part, np.searchsorted(self.levels, added), factor), self.shape)
        order = slots.argsort(kind="stable")
        # Each weight other than 0: its place among the messages, and among the values of all parts.
        self._slots, self._cells = slots[order], (part * self.width + value)[order]
        self._filled, self._starts = np.unique(self._slots, return_index=True)
        self._spans = np.searchsorted(self._slots, np.arange(parts + 1) * len(self.levels) * factors)
        self.used = np.zeros(self.shape, bool)
        self.used.flat[self._filled], self.used[:, 0] = True, True
        self._steps = [
            [(k, self.levels[k]) for k in np.flatnonzero(row)[1:].tolist()]
            for row in np.asarray(self.used.any(axis=2))
        ]
        self._depth = 2 * _MARGIN

    def entries(self, part: int) -> tuple[Integers, Integers, Integers]:
        """The level, the factor and the value of each of a part's weights other than 0."""
        own = slice(self._spans[part], self._spans[part + 1])
        level, factor = np.divmod(self._slots[own] % self.used[0].size, self.shape[2])
        return level, factor, self._cells[own] % self.width

    def by_value(self, messages: Array) -> Array:
        """The sum of the factors' messages, each of which is 0 at level 0."""
        sums = np.bincount(self._cells, messages.ravel()[self._slots], self.shape[0] * self.width)
        return np.asarray(sums, float).reshape(-1, self.width)

    def by_level(self, laws: Array) -> Array:
        """From laws by part and value; all in logarithms."""
        found = np.full(self.shape, -np.inf)
        found.ravel()[self._filled] = np.logaddexp.reduceat(laws.ravel()[self._cells], self._starts)
        others = exp(found[:, 1:]).sum(axis=1)
        found[:, 0] = np.log1p(-np.minimum(others, 0.99))
        part, factor = np.nonzero(others > 0.99)  # where the difference from 1 would lose digits
        found[part, 0, factor] = log_sum(np.where(self.weights[factor, part] == 0, laws[part], -np.inf), 1)
        return found

    def advance(self, sums: Array, part: int, law: Array, how: Arithmetic, out: Array | None = None) -> Array:
        """The law of the sum, by sum and factor, after one more part. The last sum takes all greater ones."""
        later: Array = how.times(sums, law[0], out=out)
        for level, weight in self._steps[part]:
            moved, kept = how.times(sums, law[level]), max(len(sums) - weight, 1) - 1
            if kept:
                how.plus(later[weight:-1], moved[:kept], out=later[weight:-1])
            how.plus(later[-1], how.plus.reduce(moved[kept:]), out=later[-1])
        return later

    def forwards(self, laws: Array, size: int, how: Arithmetic) -> Array:
        """The law of the sum before each part, and after the last."""
        sums = np.full((len(laws) + 1, size, self.shape[2]), how.zero, float)
        sums[0, 0] = how.one
        for part, law in enumerate(laws):
            self.advance(sums[part], part, law, how, sums[part + 1])
        return sums

    def backwards(self, laws: Array, end: Array, how: Arithmetic) -> Array:
        """The mean of `end` given the sum before each part. It runs on past the last sum."""
        size = len(end)
        means = np.empty((len(laws) + 1, size + self.levels[-1], self.shape[2]))
        means[-1, :size], means[:, size:] = end, end[-1]
        for part in reversed(range(len(laws))):
            later, now, law = means[part + 1], means[part, :size], laws[part]
            how.times(later[:size], law[0], out=now)
            for level, weight in self._steps[part]:
                how.plus(now, how.times(later[weight : weight + size], law[level]), out=now)
        return means

    def messages(self, cavities: Array, energies: Array) -> Array:
        """The logarithms of the mean of exp(-energy) given each part's level, up to a constant.

        Great sums whose energy is far above the least are left out, as far as the results allow.
        """
        end, laws = energies.min(axis=1) - energies.T, normalised(cavities, 1)
        while True:
            size, plain = self._size(end), self._depth <= _DEEPEST
            found = self._sums(laws, end[:size], plain)
            needed = _MARGIN - found.min(where=self.used, initial=0)
            if needed <= self._depth or (size >= len(end) and (not plain or needed <= _DEEPEST)):
                self._depth = needed + _MARGIN
                return np.where(self.used, found, found[:, :1])
            self._depth = min(needed + _MARGIN, 4 * self._depth)

    def law(self, cavities: Array, energies: Array) -> Array:
        """The logarithm of the weight of each sum, by factor, at cavities near those of the last messages."""
        size = min(self._size(energies.min(axis=1) - energies.T), energies.shape[1])
        found = np.full(energies.shape, -np.inf)
        found[:, :size] = self.forwards(cavities, size, LOGARITHMS)[-1].T - energies[:, :size]
        return found

    def _size(self, end: Array) -> int:
        return int(np.flatnonzero((end > -self._depth).any(axis=1))[-1]) + 2

    def _sums(self, laws: Array, end: Array, plain: bool) -> Array:
        how, size = PLAIN if plain else LOGARITHMS, len(end)
        laws, end = (exp(laws), exp(end)) if plain else (laws, end)
        before, after = self.forwards(laws, size, how)[:-1], self.backwards(laws, end, how)[1:]
        shifted = (after[:, weight : weight + size] for weight in self.levels)
        if not plain:
            return np.stack([log_sum(before + means, 1) for means in shifted], axis=1)
        logs: Array = np.log(
            np.maximum(np.stack([np.einsum("pkf,pkf->pf", before, m) for m in shifted], axis=1), 1e-305)
        )
        return logs
