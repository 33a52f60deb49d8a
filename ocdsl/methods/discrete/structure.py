"""What an Mdp's graph alone decides: where a path can stay, and from where it can surely stop."""

from functools import cached_property

import numpy as np

from ocdsl.methods.discrete.loops import Flags, quick
from ocdsl.methods.discrete.loops.graphs import arrivals, attract, prune
from ocdsl.methods.discrete.mdp import Integers, Mdp


class Graph:
    """Sets of pairs are flags. A policy has a pair for each state, or -1."""

    def __init__(self, mdp: Mdp) -> None:
        self.mdp = mdp

    def lasting(self, kept: Flags) -> Flags:
        """Those of these pairs with which a path can keep to these pairs for ever, or stop."""
        left = (
            np.diff(self.mdp.first)
            if kept.all()
            else np.bincount(self.mdp.state[kept], minlength=self.mdp.size)
        )
        kept = kept.copy()
        if kept.any() and not left.all():
            quick(prune, self.mdp.small)(kept, left, self.mdp.state, *self._arrivals)
        return kept

    def towards(self, ends: Flags, kept: Flags) -> Integers:
        """A policy of kept pairs that can reach one of the `ends`, wherever there is one."""
        policy = np.full(self.mdp.size, -1, np.int64)
        policy[self.mdp.state[ends & kept]] = np.flatnonzero(ends & kept)
        quick(attract, self.mdp.small)(policy, kept, self.mdp.state, *self._arrivals)
        return policy

    def stopping(self) -> Flags:
        """The pairs after which some policy surely stops."""
        kept = np.ones(len(self.mdp.cost), bool)
        while True:
            hopeful = kept & (self.towards(self.mdp.stops, kept) >= 0)[self.mdp.state]
            if np.array_equal(kept, kept := self.lasting(hopeful)):
                return kept

    def end_components(self) -> tuple[Flags, Integers]:
        """The pairs that a path can take again and again, and a number for each set that these connect."""
        from scipy.sparse import coo_array
        from scipy.sparse.csgraph import connected_components

        mdp, kept = self.mdp.unshared, ~self.mdp.stops
        pair = np.repeat(np.arange(len(kept)), np.diff(mdp.begin))
        source = mdp.state[pair]
        while True:
            links = coo_array(
                (np.ones(kept[pair].sum(), bool), (source[kept[pair]], mdp.next[kept[pair]])), (mdp.size,) * 2
            )
            labels = connected_components(links, connection="strong")[1]
            inner = kept.copy()
            inner[pair[labels[source] != labels[mdp.next]]] = False
            if np.array_equal(kept, kept := self.lasting(inner)):
                return kept, labels

    @cached_property
    def _arrivals(self) -> tuple[Integers, Integers]:
        mdp = self.mdp.unshared
        return quick(arrivals, mdp.small)(mdp.begin, mdp.next, mdp.size)
