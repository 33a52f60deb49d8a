"""Loops over an Mdp's arrays. They are plain Python, which numba compiles once a problem is large enough."""

from collections.abc import Callable
from functools import cache
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from ocdsl.methods.discrete.mdp import Integers
from ocdsl.model.expr import Array
from ocdsl_codegen.launch import available_threads, pool

_LEAST_PART = 20_000
Function = TypeVar("Function", bound=Callable[..., Any])
Flags = NDArray[np.bool_]


def quick(function: Function, small: bool) -> Function:
    return function if small else _compiled(function)


def in_parts(loop: Callable[..., None], count: int, *arguments: Any) -> None:
    """Runs a loop, whose last two arguments bound its range, on threads."""
    parts = min(available_threads(), 1 + count // _LEAST_PART)
    ends = [count * k // parts for k in range(parts + 1)]
    others = [pool().submit(_compiled(loop), *arguments, *pair) for pair in pairwise(ends[1:])]
    _compiled(loop)(*arguments, *ends[:2])
    for other in others:
        other.result()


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


def recognise(
    columns: Array,
    pairs: Integers,
    keys: Integers,
    examples: Integers,
    slots: Integers,
    count: int,
    rows: Integers,
) -> tuple[Integers, int]:
    """Numbers the distinct keys from 1, in a hash table that may grow. A stop or a barred pair gets 0."""
    known, bits, width = count, columns.view(np.int64), keys.shape[1]
    if len(slots) < 1.5 * (count + len(pairs)):
        slots, known = np.zeros(1 << int(np.log2(8 * (count + len(pairs)))), np.int32), 1
    mask = np.uint64(len(slots) - 1)
    for k in range(known - count, len(pairs)):  # the keys so far come first, if the table is new
        if k >= 0 and (columns[k, 0] == np.inf or columns[k, 1]):
            rows[k] = 0
            continue
        code = np.uint64(0)
        for j in range(width):
            code = (code ^ np.uint64(keys[count + k, j] if k < 0 else bits[k, j + 2])) * np.uint64(
                0x9E3779B97F4A7C15
            )
            code ^= code >> np.uint64(32)
        slot = (code * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(32)) & mask
        while slots[slot]:
            same = k >= 0
            for j in range(width if same else 0):
                same &= keys[slots[slot], j] == bits[k, j + 2]
            if same:
                break
            slot = (slot + np.uint64(1)) & mask
        if k < 0:
            slots[slot] = count + k
            continue
        if not slots[slot]:
            slots[slot], examples[count] = count, pairs[k]
            for j in range(width):
                keys[count, j] = bits[k, j + 2]
            count += 1
        rows[k] = slots[slot]
    return slots, count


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
