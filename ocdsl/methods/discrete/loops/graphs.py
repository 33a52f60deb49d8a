"""Searches on the graph of transitions."""

import numpy as np

from ocdsl.methods.discrete.loops import Flags, Integers


def arrivals(begin: Integers, later: Integers, size: int) -> tuple[Integers, Integers]:
    """The pairs that can lead to state s are `pairs[edges[s]:edges[s + 1]]`."""
    edges, pairs = np.zeros(size + 2, np.int64), np.empty(len(later), np.int32)
    for state in later:
        edges[state + 2] += 1
    edges = np.cumsum(edges)
    for pair in range(len(begin) - 1):
        for entry in range(begin[pair], begin[pair + 1]):
            pairs[edges[later[entry] + 1]] = pair
            edges[later[entry] + 1] += 1
    return edges[:-1], pairs


def prune(kept: Flags, left: Integers, owner: Integers, edges: Integers, pairs: Integers) -> None:
    """Drops each pair that can lead to a state with none `left`, until there is no such pair."""
    queue, count = np.empty(len(left), np.int64), 0
    for state in np.flatnonzero(left == 0):
        queue[count], count = state, count + 1
    while count:
        count -= 1
        for pair in pairs[edges[queue[count]] : edges[queue[count] + 1]]:
            if kept[pair]:
                kept[pair] = False
                left[owner[pair]] -= 1
                if left[owner[pair]] == 0:
                    queue[count], count = owner[pair], count + 1


def attract(policy: Integers, kept: Flags, owner: Integers, edges: Integers, pairs: Integers) -> None:
    """Breadth first, gives each state that has no pair (-1) one that can lead towards those that have."""
    queue, count, done = np.empty(len(policy), np.int64), 0, 0
    for state in np.flatnonzero(policy >= 0):
        queue[count], count = state, count + 1
    while done < count:
        for pair in pairs[edges[queue[done]] : edges[queue[done] + 1]]:
            if kept[pair] and policy[owner[pair]] < 0:
                policy[owner[pair]] = pair
                queue[count], count = owner[pair], count + 1
        done += 1
