"""Loops over an Mdp's arrays. They are plain Python, which numba compiles once a problem is large enough."""

from collections.abc import Callable
from functools import cache
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from ocdsl.model.expr import Array
from ocdsl_codegen.compiler import compile_function
from ocdsl_codegen.launch import available_threads, pool

_LEAST_PART, _WINDOW = 20_000, 2**14  # in states
Function = TypeVar("Function", bound=Callable[..., Any])
Integers = NDArray[np.integer]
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
    return compile_function(function, fastmath={"contract", "reassoc"})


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


def descend(
    arrays: tuple[Any, ...], rows: Integers, discount: float, right: Array, x: Array, room: float
) -> bool:
    """Solves for each strong component as Tarjan's search finishes it, and so after all that it leads to.

    Gives up on large components, and on those that do not settle soon.
    """
    begin, later, chance = arrays
    size, done = len(x), np.int32(len(x) + 1)
    low, waiting = np.zeros(size, np.int32), np.empty(size, np.int32)  # low counts places among the waiting
    path, entries, own = np.empty(size, np.int32), np.empty(size, np.int64), np.empty(size, np.int32)
    budget, count = 1e7 + len(later), 0
    for root in range(size):
        depth, new = -1, -1 if low[root] else root
        while new >= 0 or depth >= 0:
            if new >= 0:
                depth, waiting[count], count = depth + 1, new, count + 1
                path[depth], entries[depth], own[depth], low[new] = (
                    new,
                    begin[max(rows[new], 0)],
                    count,
                    count,
                )
            state, new, entry = path[depth], -1, np.uint64(entries[depth])
            least, end = low[state], np.uint64(begin[rows[state] + 1])
            while entry < end and low[np.uint32(later[entry])]:
                least, entry = min(least, low[np.uint32(later[entry])]), entry + np.uint64(1)
            low[state], entries[depth] = least, entry
            if entry < end:
                new = later[entry]
                continue
            if count - depth > 3000:
                return False
            depth, first, moved = depth - 1, own[depth] - 1, np.inf
            while least > first and moved > room:
                moved = 0.0
                for place in range(count - 1, first - 1, -1):
                    member, ahead, stays = waiting[place], 0.0, 0.0
                    start, end = np.uint64(begin[max(rows[member], 0)]), np.uint64(begin[rows[member] + 1])
                    while start < end:
                        same = later[start] == member
                        stays += chance[start] if same else 0.0
                        ahead += 0.0 if same else chance[start] * x[np.uint32(later[start])]
                        start += np.uint64(1)
                    value = (right[member] + discount * ahead) / (1 - discount * stays)
                    if count - first > 1:
                        moved = max(moved, abs(value - x[member]))
                        budget -= 4 + begin[rows[member] + 1] - begin[max(rows[member], 0)]
                    x[member], low[member] = value, done
                if budget < 0:
                    return False
            count = first if least > first else count
    return True


def arrange(
    arrays: tuple[Any, ...],
    rows: Integers,
    rank: Integers,
    discount: float,
    out: tuple[Any, ...],
    low: int,
    high: int,
) -> None:
    """Copies each state's row to the place of its rank, solved for its own value."""
    begin, later, chance = arrays
    edges, columns, weights, scales, lean = out
    for state in range(low, high):
        place, own, forward = np.uint64(rank[state]), 0.0, 0.0
        to, shift = np.uint64(edges[place]), np.uint64(begin[max(rows[state], 0)])
        count = np.uint64(edges[place + np.uint64(1)]) - to
        for k in range(count):
            own += chance[shift + k] if later[shift + k] == state else 0.0
        scales[place] = scale = 1 / (1 - discount * own)
        for k in range(count):
            target = np.uint32(later[shift + k])
            weight = 0.0 if target == state else discount * scale * chance[shift + k]
            columns[to + k], weights[to + k] = rank[target], weight
            forward += weight if rank[target] < rank[state] else -weight
        lean[state] = forward


def relax(arrays: tuple[Any, ...], right: Array | None, x: Array, strides: Integers) -> None:
    """Gauss-Seidel sweeps for x = right + weights·x, on a window that slides the way of the first stride.

    The window stays in the cache, and each state is in it twice.
    """
    begin, later, weight = arrays
    for start in range(-_WINDOW // 2 if len(x) > _WINDOW else 0, len(x), _WINDOW // 2):
        low, high = max(start, 0), min(start + _WINDOW, len(x))
        low, high = (low, high) if strides[0] > 0 else (len(x) - high, len(x) - low)
        for stride in strides:
            for k in range(high - low):
                state = np.uint64(low + k if stride > 0 else high - 1 - k)
                ahead = 0.0 if right is None else right[state]
                entry, end = np.uint64(begin[state]), np.uint64(begin[state + np.uint64(1)])
                while entry < end:
                    ahead += weight[entry] * x[np.uint32(later[entry])]
                    entry += np.uint64(1)
                x[state] = ahead
