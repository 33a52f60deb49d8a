"""Loops over an Mdp's arrays. They are plain Python, which numba compiles once a problem is large enough."""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from ocdsl.methods.discrete.mdp import Integers
from ocdsl.model.expr import Array

Function = TypeVar("Function", bound=Callable[..., Any])
Flags = NDArray[np.bool_]


def quick(function: Function, small: bool) -> Function:
    return function if small else _compiled(function)


@cache
def _compiled(function: Callable[..., Any]) -> Any:
    from numba import njit

    return njit(function, nogil=True, cache=True, error_model="numpy", fastmath={"contract", "reassoc"})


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


def sweep(
    arrays: tuple[Any, ...],
    discount: float,
    slack: float,
    values: Array,
    out: Array,
    policy: Integers,
    stride: int,
) -> None:
    """Bellman's backup of each state in turn, forwards or backwards; in place, if `out` is `values`.

    A state changes its pair only for one that is better by the slack.
    """
    first, cost, begin, later, chance = arrays
    for k in range(len(policy)):
        state = k if stride > 0 else len(policy) - 1 - k
        least, best, held = np.inf, -1, np.inf
        for pair in range(first[state], first[state + 1]):
            ahead = 0.0
            for entry in range(np.uint64(begin[pair]), np.uint64(begin[pair + 1])):
                ahead += chance[entry] * values[np.uint32(later[entry])]
            value = cost[pair] + discount * ahead
            held = value if pair == policy[state] else held
            least, best = (value, pair) if value < least else (least, best)
        if best >= 0:
            out[state] = least
            policy[state] = best if least < held - slack else policy[state]


def relax(arrays: tuple[Any, ...], discount: float, right: Array) -> Array:
    """A forward and a backward Gauss-Seidel sweep for (1 - discount·P) x = right, from x = 0."""
    begin, later, chance = arrays
    x = np.zeros(len(right))
    for k in range(2 * len(x)):
        state = k if k < len(x) else 2 * len(x) - 1 - k
        ahead, own = 0.0, 0.0
        for entry in range(np.uint64(begin[state]), np.uint64(begin[state + 1])):
            own += chance[entry] if later[entry] == state else 0.0
            ahead += 0.0 if later[entry] == state else chance[entry] * x[np.uint32(later[entry])]
        x[state] = (right[state] + discount * ahead) / (1 - discount * own)
    return x
