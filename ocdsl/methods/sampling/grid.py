"""The time steps. They come in equal pairs, so that every other one makes a grid of twice the step."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from ocdsl.model.calculus import degree, derivative
from ocdsl.model.expr import COMPARISONS, Array, Expr, postorder
from ocdsl.model.graph import ZERO, substitute
from ocdsl.model.model import Model

Counts = NDArray[np.int64]

_PAIRS = 32  # on the first grid, over a finite horizon
_PAIRS_A_DOUBLING = 8  # and for each doubling of an endless one
_MOST_SWITCHES = 1000


@dataclass(frozen=True, eq=False)
class Grid:
    breaks: Array
    pairs: Counts  # between each break and the next
    paired: bool = True  # in discrete time there is no coarser grid, and `pairs` counts single steps

    @property
    def counts(self) -> Counts:
        return self.pairs * (2 if self.paired else 1)

    @property
    def steps(self) -> int:
        return int(self.counts.sum())

    @cached_property
    def times(self) -> Array:
        spans = zip(self.breaks, self.breaks[1:], self.counts, strict=False)
        return np.concatenate(
            [*(np.linspace(a, b, n, endpoint=False) for a, b, n in spans), self.breaks[-1:]]
        )

    def finer(self, factor: int) -> "Grid":
        return Grid(self.breaks, self.pairs * factor, self.paired)

    def until(self, time: float) -> "Grid":
        """The same steps, as far as a break."""
        count = int(np.searchsorted(self.breaks, time))
        return Grid(self.breaks[: count + 1], self.pairs[:count], self.paired)


def finite_grid(start: float, end: float, marks: Array, steps: int | None) -> Grid:
    """Even steps, as far as putting one on each mark allows."""
    breaks = _between(start, end, marks)
    return Grid(breaks, _allot(np.diff(breaks) / (end - start) * _PAIRS, steps))


def discrete_grid(start: float, end: float, marks: Array | None = None) -> Grid:
    """Each step of discrete time."""
    breaks = _between(start, end, np.empty(0) if marks is None else np.floor(marks))
    return Grid(breaks, np.diff(breaks).astype(np.int64), paired=False)


def endless_grid(start: float, scale: float, doublings: int, marks: Array, steps: int | None) -> Grid:
    """Steps that grow with the time passed, to `scale` times 2^doublings: some exit times have long tails."""
    corners = start + np.append(0, scale * 2.0 ** np.arange(doublings + 1))
    breaks = _between(start, corners[-1], np.append(marks, corners))
    shares = np.diff(np.interp(breaks, corners, np.arange(len(corners))))
    return Grid(breaks, _allot(shares * _PAIRS_A_DOUBLING, steps))


def switches(model: Model, exprs: Iterable[Expr]) -> Array:
    """The times at which a test such as `t < 1` changes."""
    time, found = model.time.symbol, [np.empty(0)]
    for e in postorder(*exprs, children=lambda e: e.args if time in e.symbols else ()):
        if e.op in COMPARISONS and not e.whole and {s for s in e.symbols if not s.constant} == {time}:
            gap = e.args[1] - e.args[0]
            if degree(gap, [time]) == 1:
                found.append(model.value(-substitute(gap, {time: ZERO}) / derivative(gap, time)).ravel())
    return np.unique(np.concatenate(found))[:_MOST_SWITCHES]


def _between(start: float, end: float, marks: Array) -> Array:
    return np.unique([start, end, *marks[(marks > start) & (marks < end)]])


def _allot(shares: Array, steps: int | None) -> Counts:
    """At least one pair each, and `steps` in all where that leaves room."""
    if steps is None:
        return np.maximum(np.round(shares), 1).astype(np.int64)
    wanted = np.maximum(shares / shares.sum() * ((steps + 1) // 2) - 1, 1e-9)
    spare = max((steps + 1) // 2 - len(shares), 0)
    reached = np.round(np.cumsum(wanted) / wanted.sum() * spare)
    return np.array(1 + np.diff(reached, prepend=0), np.int64)
