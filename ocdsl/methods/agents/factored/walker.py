"""One part's paths, weighted by their declared chance and by exp(−own cost/λ). All weights are logarithms."""

from dataclasses import dataclass

import numpy as np

from ocdsl.derive.factors.graph import Integers
from ocdsl.methods.agents.inference.beliefs import drawn, exp, log_sum, normalised
from ocdsl.model.expr import Array


@dataclass(frozen=True, eq=False)
class Moves:
    """One step, by state and outcome."""

    onward: Integers
    weights: Array
    costs: Array  # with a first axis for the objective's terms; 0 where the move cannot be made


@dataclass(frozen=True)
class Course:
    """Under the best law."""

    states: Array  # the chances, by time and state
    opening: Array  # the chance of each outcome of the first step
    costs: Array  # the mean of each term


@dataclass(frozen=True, eq=False)
class Walker:
    states: Array  # by number
    moves: list[Moves]  # by step
    dues: list[Array]  # by time, term and state: what it costs to be there
    price: float

    def number(self, state: Array) -> int:
        """-1 if there is no such state."""
        near = abs(self.states - state) <= 1e-9 * abs(self.states).max(initial=1)
        return int(next(iter(np.flatnonzero(near.all(axis=1))), -1))

    def reach(self, step: int, start: int) -> Array:
        """The weight of all the paths to each state, by time from this step on."""
        weights = np.full((len(self.dues) - step, len(self.states)), -np.inf)
        weights[0, start] = self._toll(step)[start]
        for k, moves in enumerate(self.moves[step:]):
            live = weights[k] > -np.inf
            flows = weights[k, live, None] + moves.weights[live]
            np.logaddexp.at(weights[k + 1], moves.onward[live].ravel(), flows.ravel())
            weights[k + 1] += self._toll(step + k + 1)
        return weights

    def course(self, reach: Array, end: Array) -> Course:
        """Given the law of the end, each move takes its share of the weight that arrives where it does."""
        step, states = len(self.dues) - len(reach), np.zeros_like(reach)
        states[-1], costs, flows = (
            end[: len(self.states)],
            np.zeros(len(self.dues[0])),
            np.full((1, 1), np.nan),
        )
        for k in reversed(range(len(reach) - 1)):
            moves = self.moves[step + k]
            flows = self._shares(reach, k) * states[k + 1, moves.onward]
            states[k] = flows.sum(axis=1)
            costs += np.tensordot(moves.costs, flows, 2)
        for due, chances in zip(self.dues[step:], states, strict=True):
            costs += np.where(due < np.inf, due, 0) @ chances
        return Course(states, flows.sum(axis=0), costs)

    def path(self, reach: Array, end: int, random: np.random.Generator) -> Array:
        """One that leads to this end, by time."""
        numbers = [end]
        for k in reversed(range(len(reach) - 1)):
            moves = self.moves[len(self.dues) - len(reach) + k]
            arriving = log_sum(np.where(moves.onward == numbers[-1], moves.weights, -np.inf), 1)
            numbers.append(int(drawn(exp(normalised(reach[k] + arriving)), random)))
        return self.states[numbers[::-1]]

    def _toll(self, step: int) -> Array:
        return np.asarray(-self.dues[step].sum(axis=0) / self.price)

    def _shares(self, reach: Array, k: int) -> Array:
        step = len(self.dues) - len(reach) + k
        moves = self.moves[step]
        arriving = reach[k][:, None] + moves.weights + self._toll(step + 1)[moves.onward]
        return exp(arriving - np.maximum(reach[k + 1], -1e300)[moves.onward])
