"""The best control at each of many states: a scan, and then Newton's method in each hopeful dip."""

import itertools
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from ocdsl.methods.discrete.gridded.controls import Controls
from ocdsl.methods.discrete.gridded.grid import Flags
from ocdsl.model.expr import Array

# From points (rows, 1, n), choices (k, n) and places (controls, k, n), to costs (k, n). They broadcast.
Cost = Callable[[Array, Array, Array], Array]

_BATCH = 2**21  # candidates over all points
_MOST_ROUNDS, _TRUST, _TIE = 60, 4, 1e-11


class Chosen(NamedTuple):
    """By point."""

    value: Array
    choice: Array
    places: Array  # one row a real control


class Search:
    """`cells` divide the range of each real control, and `accuracy` is relative to the cost."""

    def __init__(self, controls: Controls, cells: int, accuracy: float) -> None:
        self._spacing, self._accuracy, reals = 1 / cells, accuracy, controls.reals
        axes = [np.append(np.linspace(0, 1, cells + 1), -1 - np.arange(len(r.marks))) for r in reals]
        table = np.array(np.meshgrid(np.arange(controls.space.size, dtype=float), *axes, indexing="ij"))
        numbers, neighbours = np.arange(table[0].size).reshape(table[0].shape), []
        for axis, step in itertools.product(range(len(reals)), (-1, 1)):
            own = np.arange(len(axes[axis]))
            neighbours.append(numbers.take(np.where(own > cells, own, (own + step).clip(0, cells)), axis + 1))
        # Of equally good candidates the first wins, so they are in order of preference.
        table = table.reshape(len(table), -1)
        rests = np.array([r.rest for r in reals])[:, None]
        order = np.lexsort((np.where(table[1:] < 0, 0, abs(table[1:] - rests)).sum(axis=0), table[0]))
        self._choices, self._places = table[0, order], table[1:, order]
        self._neighbours = [np.argsort(order)[each.ravel()[order]] for each in neighbours]

    @property
    def evaluations(self) -> int:
        """About how many a point takes."""
        count = len(self._places)
        return len(self._choices) + 3 * (len(_stencil(count)[0]) + 1) * bool(count)

    def __call__(self, cost: Cost, points: Array) -> Chosen:
        batches = np.array_split(points, -(-points.shape[1] * len(self._choices) // _BATCH), axis=1)
        found = [self._best(cost, batch) for batch in batches if batch.size]
        return Chosen(*(np.concatenate(parts, axis=-1) for parts in zip(*found, strict=True)))

    def _best(self, cost: Cost, points: Array) -> Chosen:
        values = cost(points[:, None], self._choices[:, None], self._places[:, :, None])
        least, numbers = values.min(axis=0), np.arange(len(values))
        dips, highest = values < np.inf, values
        for neighbour in self._neighbours:
            beside = values[neighbour]
            dips &= (values < beside) | ((values == beside) & (numbers <= neighbour)[:, None])
            highest = np.maximum(highest, beside)
        # A convex dip goes no deeper below its lowest candidate than its neighbours rise above it.
        dips &= ~(3 * values - 2 * highest > least + _TIE * abs(least))
        candidate, point = np.nonzero(dips)
        starts = Chosen(values[dips], self._choices[candidate], self._places[:, candidate])
        found = self.refined(cost, points[:, point], starts, highest[dips] - starts.value)
        np.minimum.at(least, point, found.value)
        best = np.flatnonzero(~(found.value > (least + _TIE * abs(least))[point]))[::-1]
        chosen = Chosen(least, np.zeros(len(least)), np.repeat(self._places[:, :1], len(least), axis=1))
        for whole, part in zip(chosen, found, strict=True):
            whole[..., point[best]] = part[..., best]
        return chosen

    def refined(self, cost: Cost, points: Array, start: Chosen, rise: Array | float = 0) -> Chosen:
        """A pattern search, which kinks and walls cannot mislead, with a Newton step from each pattern."""
        value, places = start.value.copy(), start.places.copy()
        enough = self._accuracy * (abs(value) + 1e-4 * np.nan_to_num(rise, posinf=0))
        live = np.flatnonzero((places >= 0).any(axis=0) & np.isfinite(value))
        offsets, h = _stencil(len(places))[0].T[:, :, None], np.full(len(live), self._spacing / 2)
        for _ in range(_MOST_ROUNDS):
            if not len(live):
                break
            z, x, choice = places[:, live], points[:, None, live], start.choice[None, live]
            steps = h * (z >= 0)
            centre = np.where(z >= 0, np.clip(z, h, 1 - h), z)
            tried = centre[:, None] + offsets * steps[:, None]
            costs = cost(x, choice, tried)
            move, expected = _newton(costs, (z - centre) / h, -centre / h, (1 - centre) / h, z >= 0)
            proposal = np.where(z >= 0, (centre + move * h).clip(0, 1), z)[:, None]
            costs = np.vstack([value[live], cost(x, choice, proposal), costs])
            best, rows = costs.argmin(axis=0), np.arange(len(live))
            value[live] = costs[best, rows]
            places[:, live] = np.concatenate([z[:, None], proposal, tried], axis=1)[:, best, rows]
            moved, room = abs(places[:, live] - z).max(axis=0) / h, enough[live]
            above = np.where(costs < np.inf, costs, -np.inf).max(axis=0) - value[live]
            level = (above <= room) & ((above > 0) | (costs < np.inf).all(axis=0))
            smooth = (abs(costs[1] - expected) <= room) & (moved < 0.9) & (costs[1] <= value[live] + room)
            done = ((level | smooth) & (h < self._spacing / 15)) | (h < 1e-13) | (value[live] == -np.inf)
            shrink = np.where(best == 1, moved.clip(1 / 16, 1 / 3), np.where(level | smooth, 1 / 16, 1 / 4))
            h = np.minimum(h * np.where(moved > 2, 2, np.where(moved > 0.9, 0.9, shrink)), self._spacing)
            live, h = live[~done], h[~done]
        return Chosen(value, start.choice, places)


@cache
def _stencil(count: int) -> tuple[Array, Array, Array]:
    """Offsets round a centre, which is the first; and what takes costs there to a gradient and a Hessian."""
    offsets = np.array([o for o in itertools.product((0.0, -1, 1), repeat=count) if np.count_nonzero(o) < 3])
    moving = np.count_nonzero(offsets, axis=1)
    gradient = offsets.T * (moving == 1) / 2
    hessian = np.einsum("si,sj,s->ijs", offsets, offsets, (moving == 2) / 4)
    hessian[np.diag_indices(count)] = 2 * abs(gradient) - 2 * (moving == 0)
    return offsets, gradient, hessian


def _newton(costs: Array, now: Array, low: Array, high: Array, free: Flags) -> tuple[Array, Array]:
    """The step to the least of the stencil's quadratic, and the cost expected there; all from its centre."""
    count, known = len(now), np.isfinite(costs).all(axis=0)
    rises = np.where(known, costs - costs[0], 0)
    g, hessian = (rule @ rises for rule in _stencil(count)[1:])
    slope = g + (hessian * now).sum(axis=1)
    moving = free & ~((now <= low) & (slope > 0)) & ~((now >= high) & (slope < 0))
    slope, reduced = slope * moving, hessian * (moving & moving[:, None])
    if count == 1:
        step = -slope / np.maximum(reduced[0], abs(slope) / _TRUST + 1e-300)
    else:
        bends, axes = np.linalg.eigh(reduced.T)
        along = np.einsum("nij,in->nj", axes, slope)
        step = np.einsum("nij,nj->in", axes, -along / np.maximum(bends, abs(along) / _TRUST + 1e-300))
    move = np.where(moving, np.clip(now + step, low, high), now)
    expected = costs[0] + (move * (g + (hessian * move).sum(axis=1) / 2)).sum(axis=0)
    return move, np.where(known, expected, np.nan)
