"""Bellman's backups."""

from typing import Any

import numpy as np

from ocdsl.methods.discrete.loops import Integers
from ocdsl.model.expr import Array


def expect(
    begin: Integers, later: Integers, chance: Array, values: Array, out: Array, low: int, high: int
) -> None:
    """The mean of the values after each row."""
    for row in range(np.uint64(low), np.uint64(high)):
        ahead = 0.0
        for entry in range(np.uint64(begin[row]), np.uint64(begin[row + np.uint64(1)])):
            ahead += chance[entry] * values[np.uint32(later[entry])]
        out[row] = ahead


def choose(
    first: Integers,
    cost: Array,
    row: Integers | None,
    ahead: Array,
    slack: float,
    out: Array,
    policy: Integers,
    low: int,
    high: int,
) -> None:
    """Each state's least cost plus `ahead`. It changes its pair only for one that is better by the slack."""
    for state in range(low, high):
        least, best, held = np.inf, -1, np.inf
        for pair in range(first[state], first[state + 1]):
            value = cost[np.uint64(pair)] + ahead[np.uint64(pair if row is None else row[np.uint64(pair)])]
            held = value if pair == policy[state] else held
            least, best = (value, pair) if value < least else (least, best)
        if best >= 0:
            out[state] = least
            policy[state] = best if least < held - slack else policy[state]


def sweep(
    arrays: tuple[Any, ...],
    row: Integers | None,
    discount: float,
    slack: float,
    values: Array,
    policy: Integers,
    stride: int,
) -> None:
    """Backs each state up in place, forwards or backwards."""
    first, cost, begin, later, chance = arrays
    for k in range(len(policy)):
        state = k if stride > 0 else len(policy) - 1 - k
        least, best, held = np.inf, -1, np.inf
        for pair in range(first[state], first[state + 1]):
            ahead, own = 0.0, pair if row is None else row[pair]
            for entry in range(np.uint64(begin[own]), np.uint64(begin[own + 1])):
                ahead += chance[entry] * values[np.uint32(later[entry])]
            value = cost[pair] + discount * ahead
            held = value if pair == policy[state] else held
            least, best = (value, pair) if value < least else (least, best)
        if best >= 0:
            values[state] = least
            policy[state] = best if least < held - slack else policy[state]
