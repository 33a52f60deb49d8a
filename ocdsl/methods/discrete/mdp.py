"""A Markov decision process as sparse arrays."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from ocdsl.methods.discrete.loops import Integers, in_parts
from ocdsl.methods.discrete.loops.backups import expect
from ocdsl.model.expr import Array

__all__ = ["Integers", "Mdp", "firsts"]
_SMALL_STATES, _SMALL_ENTRIES, _NUMPY_ENTRIES = 600, 50_000, 10**6
_TIE = 1e-11  # relative; controls this close are equally good


@dataclass(frozen=True, eq=False)
class Mdp:
    """State s has the allowed pairs `first[s]:first[s + 1]`; pair p has the entries `begin[p]:begin[p + 1]`.

    A pair with no entries stops. A state with no pairs has an infinite cost. Entries may repeat a state.
    """

    first: Integers
    control: Integers  # of each pair, by its number; -1 where the state stops whatever is chosen
    cost: Array  # of each pair: the mean over its outcomes
    begin: Integers
    next: Integers
    chance: Array  # above 0, and adding up to 1 over a pair
    row: Integers | None = None  # if pairs share their entries, the place of each in `begin`; row 0 has none

    @property
    def size(self) -> int:
        return len(self.first) - 1

    @property
    def small(self) -> bool:
        """Whether it is solved before a compiler could have started."""
        return self.size <= _SMALL_STATES and len(self.next) <= _SMALL_ENTRIES

    @cached_property
    def unshared(self) -> "Mdp":
        return (
            self
            if self.row is None
            else Mdp(self.first, self.control, self.cost, *self.rows(np.arange(len(self.cost))))
        )

    @cached_property
    def stops(self) -> NDArray[np.bool_]:
        """Of each pair."""
        return np.asarray(self.begin[1:] == self.begin[:-1] if self.row is None else self.row == 0)

    @cached_property
    def state(self) -> Integers:
        """Of each pair."""
        return np.repeat(np.arange(self.size, dtype=np.int32), np.diff(self.first))

    def means(self, values: Array) -> Array:
        """Of the values after each row."""
        if len(self.next) <= _NUMPY_ENTRIES:
            return _reduced(np.add, self.chance * values[self.next], self.begin, 0)
        out = np.empty(len(self.begin) - 1)
        in_parts(expect, len(out), self.begin, self.next, self.chance, np.ascontiguousarray(values), out)
        return out

    def pair_values(self, values: Array, discount: float = 1) -> Array:
        """Each pair's cost, if these are the values after it."""
        ahead = self.means(values)
        ahead = np.where(np.isinf(ahead), ahead, discount * ahead)
        return np.asarray(self.cost + (ahead if self.row is None else ahead[self.row]))

    def chosen(self, policy: Integers, values: Array, discount: float) -> Array:
        """`pair_values` of a policy's pairs; 0 for none."""
        return np.append(self.pair_values(values, discount), 0)[policy]

    def least(self, pair_values: Array) -> tuple[Array, Integers]:
        """Each state's least value, and the first pair that has it; -1 if it is infinite."""
        least = _reduced(np.minimum, pair_values, self.first, np.inf)
        return least, self.first_of((pair_values == least[self.state]) & (pair_values < np.inf))

    def first_of(self, flags: NDArray[np.bool_]) -> Integers:
        """Each state's first pair among these, or -1."""
        pairs, found = np.flatnonzero(flags), np.full(self.size, -1, np.int64)
        found[self.state[pairs[::-1]]] = pairs[::-1]
        return found

    def tied(self, pair_values: Array, least: Array, room: float = 0) -> NDArray[np.bool_]:
        """The pairs that are as good as the best, but for rounding or this much."""
        own = least[self.state]
        with np.errstate(invalid="ignore"):
            near = pair_values <= own + room + _TIE * (abs(own) + abs(self.cost))
        return np.asarray((near & (own < np.inf)) | (pair_values == -np.inf))

    def controls(self, pairs: Integers) -> Integers:
        """-1 for a pair of -1."""
        return np.where(pairs < 0, -1, self.control[pairs]) if len(self.control) else np.full(len(pairs), -1)

    def rows(self, pairs: Integers) -> tuple[Integers, Integers, Array]:
        """`begin`, `next` and `chance` for these pairs. A pair of -1 has no entries."""
        rows = pairs if self.row is None else self.row[pairs]
        counts = np.where(pairs < 0, 0, self.begin[rows + 1] - self.begin[rows])
        begin = np.append(0, counts.cumsum())
        entries = np.repeat(self.begin[rows] - begin[:-1], counts) + np.arange(begin[-1])
        return begin, self.next[entries], self.chance[entries]

    def scaled(self, factor: float) -> "Mdp":
        return self if factor == 1 else replace(self, cost=factor * self.cost)

    def only(self, pairs: Integers) -> "Mdp":
        """With just these pairs, which are in order."""
        if len(pairs) == len(self.cost):
            return self
        kept = firsts(self.state[pairs], self.size), self.control[pairs], self.cost[pairs]
        if self.row is None:
            return Mdp(*kept, *self.rows(pairs))
        return Mdp(*kept, self.begin, self.next, self.chance, self.row[pairs])

    def of_states(self, states: slice) -> "Mdp":
        """Just these, numbered from 0. The next states keep their numbers."""
        if states == slice(0, self.size):
            return self
        first = self.first[states.start : states.stop + 1]
        pairs = np.arange(first[0], first[-1])
        return Mdp(first - first[0], self.control[pairs], self.cost[pairs], *self.rows(pairs))

    def with_single_stops(self) -> "Mdp":
        """For states that stop whatever is chosen: each keeps one pair, with no control."""
        stops = np.flatnonzero(self.stops)
        spare = stops[self.control[stops] > 0]
        control = self.control.copy()
        control[stops] = -1
        return Mdp(
            self.first - np.searchsorted(spare, self.first),
            np.delete(control, spare),
            np.delete(self.cost, spare),
            np.delete(self.begin, spare) if self.row is None else self.begin,
            self.next,
            self.chance,
            None if self.row is None else np.delete(self.row, spare),
        )

    def with_stops(self, states: Integers, costs: Array, meaning: Integers) -> tuple["Mdp", Integers]:
        """With a pair that stops for each of these rising states; and the pair that each stands for."""
        if not len(states):
            return self, np.arange(len(self.cost))
        places = self.first[states]
        origin = np.insert(np.arange(len(self.cost)), places, meaning)
        longer = Mdp(
            firsts(self.state[origin], self.size),
            self.control[origin],
            np.insert(self.cost, places, costs),
            np.insert(self.begin, places, self.begin[places]) if self.row is None else self.begin,
            self.next,
            self.chance,
            None if self.row is None else np.insert(self.row, places, 0),
        )
        return longer, origin

    def stopping_at(self, states: NDArray[np.bool_], costs: Array) -> "Mdp":
        """With every pair of these states a stop, at the state's cost."""
        ends = states[self.state]
        begin, later, chance = self.rows(np.where(ends, -1, np.arange(len(ends))))
        return Mdp(
            self.first, self.control, np.where(ends, costs[self.state], self.cost), begin, later, chance
        )


def firsts(owners: Integers, size: int) -> Integers:
    """`Mdp.first`, from each pair's state."""
    return np.append(0, np.bincount(owners, minlength=size).cumsum())


def _reduced(operation: np.ufunc, values: Array, edges: Integers, empty: float) -> Array:
    """Over each stretch between two edges."""
    filled = edges[:-1] < edges[1:]
    result = np.full(len(filled), float(empty))
    result[filled] = operation.reduceat(values, edges[:-1][filled])
    return result
