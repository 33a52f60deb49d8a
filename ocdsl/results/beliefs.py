"""A policy or a value on the beliefs that can be reached, of which those that are alike are stored once."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ocdsl.model.expr import Array
from ocdsl.results.solution import StateFunction

Integers = NDArray[np.integer]
_History = list[tuple[int, Integers]]  # each swap that was made, and its rows
_DROPPED = 16  # bits; states are one if they agree to about eleven digits
_NEAR = 1e-6  # relative; a belief that was typed in is found this far from its place


def _rounded(x: Array) -> Integers:
    return (np.ascontiguousarray(x + 0.0).view(np.int64) + (1 << _DROPPED - 1)) >> _DROPPED


def keys(x: Array) -> NDArray[np.uint64]:
    """A hash of each row, by the mixer of SplitMix64."""
    key = np.zeros(len(x), np.uint64)
    for column in _rounded(x).view(np.uint64).T:
        key += column + np.uint64(0x9E3779B97F4A7C15)
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            key ^= key >> np.uint64(shift)
            key *= np.uint64(factor)
        key ^= key >> np.uint64(31)
    return key


class Swaps(NamedTuple):
    """Each row exchanges two arms that are alike."""

    columns: Integers  # of the flat state
    labels: Integers  # a column that holds an arm's number, or -1; and the two numbers
    controls: Integers

    def sorted(self, x: Array) -> tuple[Array, _History]:
        """Of all the states that swaps lead to, the last in the order of a dictionary."""
        x, history, rows = x.copy(), _History(), np.arange(len(x))
        while len(rows) and len(self.columns):
            moved = np.zeros(len(rows), bool)
            for k, (columns, (label, a, b)) in enumerate(zip(self.columns, self.labels, strict=True)):
                every = np.arange(len(columns))
                places = np.flatnonzero((columns != every) | (every == label))
                own, other = x[rows[:, None], places], x[rows[:, None], columns[places]]
                other = np.where((places == label) & ((other == a) | (other == b)), a + b - other, other)
                new, old = _rounded(other), _rounded(own)
                better = np.take_along_axis(new > old, (new != old).argmax(axis=1)[:, None], 1)[:, 0]
                x[rows[better, None], places] = other[better]
                history.append((k, rows[better]))
                moved |= better
            rows = rows[moved] if len(self.columns) > 1 else rows[:0]
        return x, history

    def restored(self, controls: Integers, history: _History) -> Integers:
        """From the controls of the sorted states to those of the first ones. A -1 stays."""
        controls = controls.astype(np.int64)
        for k, rows in reversed(history):
            controls[rows] = np.append(self.controls[k], -1)[controls[rows]]
        return controls


@dataclass(frozen=True, eq=False)
class BeliefTable(StateFunction):
    """NaN at a state that it does not hold. The rows of each step are in the order of their keys."""

    kind: ClassVar[str] = "belief_table"
    first: float | None  # the time of the first step; None if one step holds at all times
    edges: Integers  # step k has the rows from edges[k] to edges[k + 1]
    rows: Array
    swaps: Sequence[Integers]
    entries: Array | Integers  # values, or the numbers of controls, with -1 for none
    controls: Array | None  # of a policy: the flat control for each number

    def __call__(self, t: Array, x: Array) -> Array:
        if self.controls is None:
            places = self._places(t, Swaps(*self.swaps).sorted(x)[0])
            return np.where(places < 0, np.nan, self.entries[places])
        return np.vstack([self.controls, np.full(self.controls.shape[1], np.nan)])[self.numbers(t, x)]

    def numbers(self, t: Array, x: Array) -> Integers:
        swaps = Swaps(*self.swaps)
        x, history = swaps.sorted(x)
        places = self._places(t, x)
        return swaps.restored(np.where(places < 0, -1, self.entries[places]), history)

    @cached_property
    def _keys(self) -> NDArray[np.uint64]:
        return keys(self.rows)

    def _places(self, t: Array, x: Array) -> Integers:
        steps, places = np.zeros(len(t)) if self.first is None else t - self.first, np.full(len(t), -1)
        for step in np.intersect1d(steps, np.flatnonzero(np.diff(self.edges))).astype(int):
            (low, high), asked = self.edges[step : step + 2], np.flatnonzero(steps == step)
            wanted = keys(x[asked])
            found = np.minimum(low + np.searchsorted(self._keys[low:high], wanted), high - 1)
            places[asked] = np.where(self._keys[found] == wanted, found, -1)
            for k in asked[places[asked] < 0]:
                gaps = (abs(self.rows[low:high] - x[k]) / (1 + abs(x[k]))).max(axis=1)
                places[k] = low + gaps.argmin() if gaps.min() <= _NEAR else -1
        return places


@dataclass(frozen=True, eq=False)
class CountTable(BeliefTable):
    """A row holds the trials of each arm, and stands for a block of entries: one for all their successes."""

    kind: ClassVar[str] = "count_table"
    offsets: Integers  # of each row's block
    trials: Integers  # the columns of the state that hold them, by arm
    successes: Integers

    def _places(self, t: Array, x: Array) -> Integers:
        trials, successes = x[:, self.trials], x[:, self.successes]
        possible = ((successes >= 0) & (successes <= trials) & (successes % 1 == 0)).all(axis=1)
        rows, within = super()._places(t, trials), np.zeros(len(x))
        for n, s in zip(trials.T, successes.T, strict=True):
            within = within * (n + 1) + s
        return np.where(possible & (rows >= 0), self.offsets[rows] + np.rint(within), -1).astype(np.int64)
