"""Solving one policy's equations."""

from typing import Any

import numpy as np

from ocdsl.methods.discrete.loops import Integers
from ocdsl.model.expr import Array

_WINDOW = 2**14  # states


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
