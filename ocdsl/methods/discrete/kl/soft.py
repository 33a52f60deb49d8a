"""The backward message in the log domain: a soft minimum over the outcomes of each state and control."""

from dataclasses import dataclass, replace

import numpy as np

from ocdsl.methods.discrete.loops import Flags
from ocdsl.methods.discrete.mdp import Integers, Mdp
from ocdsl.model.expr import Array

_FREE = 1e-14  # of the price: a cost this small is the rounding of log 1


@dataclass(frozen=True)
class Softness:
    """For an Mdp whose last control is the outcome. A group is the pairs that differ only in that."""

    outcomes: int
    prices: Array  # by state

    def minima(self, mdp: Mdp, pair_values: Array) -> tuple[Array, Array]:
        """Each group's value at its first pair, inf at the others; and each pair's chance in its group."""
        heads = self._heads(mdp)
        if not len(heads):
            return pair_values, pair_values
        counts, prices = np.diff(heads, append=len(pair_values)), self.prices[mdp.state[heads]]
        least = np.minimum.reduceat(pair_values, heads)
        with np.errstate(invalid="ignore", over="ignore", divide="ignore"):
            above = pair_values - np.repeat(least, counts)
            weights = np.exp(-np.where(above > 0, above, 0) / np.repeat(prices, counts))
        sums, values = np.add.reduceat(weights, heads), np.full(len(pair_values), np.inf)
        values[heads] = least - prices * np.log(sums)
        return values, weights / np.repeat(sums, counts)

    def tilted(self, mdp: Mdp, values: Array, discount: float = 1) -> Mdp:
        """An ordinary Mdp, under the best laws for these values. A group's first pair stands for it."""
        heads, chances = self._heads(mdp), self.minima(mdp, mdp.pair_values(values, discount))[1]
        prices, costs = self.prices[mdp.state], np.full(len(chances), np.inf)
        if len(heads):
            paid = chances * (mdp.cost + prices * np.log(np.maximum(chances, 1e-300)))
            paid = np.add.reduceat(paid, heads)
            costs[heads] = np.where(abs(paid) < _FREE * prices[heads], 0, paid)
        begin = mdp.begin[np.append(heads, len(chances))[np.searchsorted(heads, np.arange(len(chances) + 1))]]
        return replace(
            mdp, cost=costs, begin=begin, chance=mdp.chance * np.repeat(chances, np.diff(mdp.begin))
        )

    def laws(self, mdp: Mdp, chances: Array, policy: Integers) -> Array:
        """By state and outcome, in the group of each state's pair; 0 where a state has none, or stops."""
        group, laws = self._groups(mdp), np.zeros((mdp.size, self.outcomes))
        taken = (group == np.append(group, -1)[policy][mdp.state]) & ~mdp.stops
        laws[mdp.state[taken], mdp.control[taken] % self.outcomes] = chances[taken]
        return laws

    def head_of(self, mdp: Mdp, pairs: Integers) -> Integers:
        """The first pair of each one's group."""
        heads = np.append(-1, self._heads(mdp))
        return heads[np.searchsorted(heads, pairs, "right") - 1]

    def _groups(self, mdp: Mdp) -> Integers:
        return np.asarray(self._opens(mdp).cumsum())

    def _heads(self, mdp: Mdp) -> Integers:
        return np.flatnonzero(self._opens(mdp))

    def _opens(self, mdp: Mdp) -> Flags:
        """Each stop is a group of its own."""
        opens = mdp.stops.copy()
        opens[1:] |= mdp.stops[:-1] | (np.diff(mdp.control // self.outcomes) != 0)
        opens[mdp.first[:-1][np.diff(mdp.first) > 0]] = True
        return opens
