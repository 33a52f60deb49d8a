"""Bandits whose only states are counts. The beliefs with the same trials form a dense block, with an axis
for each arm's successes, so a backup is a few operations on slices and nothing needs to be looked up."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np

from ocdsl.derive.structure import Unfit
from ocdsl.methods.belief.plan import ROUNDING, Plan
from ocdsl.methods.belief.stepper import Stepper
from ocdsl.methods.discrete.mdp import Integers
from ocdsl.methods.method import Progress
from ocdsl.model.expr import Array
from ocdsl.results.beliefs import CountTable, Swaps, keys
from ocdsl.results.solution import Deferred

MOST_ARMS = 32
_MOST_WORK, _USUAL_WORK = 10**9, 10**8  # in beliefs; the latter if time has no end and no tol was given
_BLOCK_WORK, _MOST_DEPTH = 1000, 5000  # beliefs that take as long as starting on a block; steps
_MOST_VALUES = 2**26

_Block = tuple[int, ...]  # the trials of each arm


@dataclass(frozen=True)
class Arms:
    """At step t control c costs `costs[t, c] @ (1, *means)`, where the means are those of the beliefs."""

    prior: Array  # by arm: the two arguments of its beta law
    trials: Integers  # by arm: its columns of the state
    successes: Integers
    pulled: Integers  # by control: the arm that it tries, or -1
    costs: Array  # with one step if the others differ only by a discount; inf first if it is not allowed
    earlier: Sequence[int]  # by arm: the one before it that is alike, or -1


class Bandit:
    def __init__(self, stepper: Stepper, swaps: Swaps, arms: Arms) -> None:
        self._stepper, self._swaps, self._arms = stepper, swaps, arms
        self._endless, self._discount = stepper.model.endless, stepper.stage.discount or 1
        # With no end of time, whoever learns nothing from a step will take that step for ever.
        self._waits = bool((arms.pulled < 0).any()) and not self._endless
        self._tried = sorted(set(arms.pulled.tolist()) - {-1})
        depth = _MOST_DEPTH if self._endless else int(stepper.steps)
        beliefs, blocks = (self._counted(depth, weight) for weight in (lambda n: n + 1, lambda n: 1))
        self.beliefs, self._work = float(beliefs[-1]), beliefs + _BLOCK_WORK * blocks
        if not self._endless and self._work[-1] > _MOST_WORK:
            reason = f"there are {self.beliefs:.3g} beliefs after merging, in {blocks[-1]:.3g} blocks"
            raise Unfit(
                stepper.model.time.span, f"{reason}; the limit is 1e+09, with 1000 more for each block"
            )

    def _counted(self, depth: int, weight: Callable[[int], int]) -> Array:
        """Up to each step, the sum over the blocks of the product of their arms' weights."""
        heads = [self._head(arm, lambda _: True) for arm in self._tried]
        total = np.eye(1, depth + 1)[0]
        for alike in np.unique(heads, return_counts=True)[1]:
            by_tried = np.eye(1, (alike + 1) * (depth + 1)).reshape(alike + 1, -1)
            for n, tried in ((n, tried) for n in range(1, depth + 1) for tried in range(1, alike + 1)):
                by_tried[tried, n:] += weight(n) * by_tried[tried - 1, :-n]
            total = np.convolve(total, by_tried.sum(axis=0))[: depth + 1]
        return np.asarray((total.cumsum() if self._waits else total).cumsum())

    def _head(self, arm: int, same: Callable[[int], bool]) -> int:
        """The first of the arms before it that are alike, and the same by this test."""
        while (before := self._arms.earlier[arm]) >= 0 and same(before):
            arm = before
        return arm

    def _after(self, block: _Block, arm: int) -> tuple[_Block, int]:
        """Arms that are alike keep their trials in falling order, so the arm may take another's axis."""
        axis = self._head(arm, lambda other: block[other] == block[arm])
        return (*block[:axis], block[axis] + 1, *block[axis + 1 :]), axis

    def _layers(self, depth: int) -> list[list[_Block]]:
        layers = [[(0,) * len(self._arms.prior)]]
        for _ in range(depth):
            later = {self._after(block, arm)[0] for block in layers[-1] for arm in self._tried}
            layers.append(list(later.union(layers[-1] if self._waits else ())))
        return layers

    def __call__(self, tol: float, patient: bool, progress: Progress) -> Plan:
        depth, gap = int(min(self._stepper.steps, 16)) if self._endless else int(self._stepper.steps), 0.0
        most = max(1, int(np.searchsorted(self._work, _MOST_WORK if patient else _USUAL_WORK)) - 1)
        while True:
            depth = min(depth, most) if self._endless else depth
            layers = self._layers(depth)
            policy = self._table(layers, np.int8 if len(self._arms.pulled) < 128 else np.int32)
            choices = self._swept(layers, self._committed, progress, policy)
            if not self._endless:
                break
            gap = max(0.0, choices.min() - self._swept(layers, self._clairvoyant, progress).min())
            goal = tol * abs(choices.min())
            if gap <= goal or depth == most:
                break
            depth += math.ceil(math.log(max(goal / gap, 1e-16)) / math.log(self._discount))
        least, costs = float(choices.min()), abs(np.nan_to_num(self._arms.costs, posinf=0)).sum(axis=2).max()
        return Plan(
            policy,
            Deferred(partial(self._values, layers)),
            least,
            gap + ROUNDING * depth * (abs(least) + costs),
            depth,
            len(policy.entries),
            np.flatnonzero(choices <= least + 1e-11 * abs(least)).tolist(),
        )

    def _values(self, layers: list[list[_Block]]) -> CountTable:
        """Worked out again when they are wanted, since they take eight times the policy's memory."""
        sizes = np.cumsum([sum(math.prod(n + 1 for n in block) for block in layer) for layer in layers])
        table = self._table(layers[: np.searchsorted(sizes, _MOST_VALUES)], np.float64)
        self._swept(layers, self._committed, lambda *_: None, table)
        return table

    def _table(self, layers: list[list[_Block]], kind: type[np.number]) -> CountTable:
        """Empty. Its entries are in the order of the layers and their blocks."""
        layers, arms = layers[:-1] if self._endless else layers, self._arms
        rows = np.array([block for layer in layers for block in layer], float)
        ends = np.cumsum((rows + 1).prod(axis=1)).astype(np.int64)
        edges = np.array([0, len(rows)]) if self._endless else np.cumsum([0, *map(len, layers)])
        order = np.lexsort([keys(rows), np.repeat(np.arange(len(edges) - 1), np.diff(edges))])
        values = kind is np.float64
        return CountTable(
            *(None if self._endless else self._stepper.first, edges, rows[order], self._swaps),
            *(np.full(ends[-1], 0 if values else -1, kind), None if values else self._stepper.controls),
            *(np.append(0, ends)[order], arms.trials, arms.successes),
        )

    def _swept(
        self,
        layers: list[list[_Block]],
        last: Callable[[_Block, int], Array],
        progress: Progress,
        table: CountTable | None = None,
    ) -> Array:
        """What each control costs at the start. It holds two layers of values, and fills in the table."""
        depth, choices = len(layers) - 1, [np.zeros(1)]
        places = np.cumsum(
            [0, *(sum(math.prod(n + 1 for n in block) for block in layer) for layer in layers)]
        )
        later = {block: last(block, depth) for block in layers[-1]}
        for step in reversed(range(depth)):
            progress("going backwards", depth - step, depth)
            values, place, money = {}, places[step], self._stepper.stage.money(self._stepper.first + step)
            for block in layers[step]:
                choices = list(self._choices(block, step, later))
                values[block] = least = reduce(np.minimum, choices)
                if table and place < len(table.entries):
                    entries = table.entries[place : place + least.size].reshape(least.shape)
                    if table.controls is None:
                        entries[...] = least / money
                    else:
                        entries[...] = len(choices) - 1
                        for control in reversed(range(len(choices) - 1)):
                            np.copyto(entries, control, where=choices[control] == least)
                place += least.size
            later = values
        return np.array([choice.item() for choice in choices])

    def _choices(self, block: _Block, step: int, later: dict[_Block, Array]) -> Iterator[Array]:
        means, shape = self._means(block), tuple(n + 1 for n in block)
        for arm, cost in zip(self._arms.pulled.tolist(), self._costs(means, step), strict=True):
            if arm < 0:
                yield (
                    np.broadcast_to(cost / (1 - self._discount), shape)
                    if self._endless
                    else later[block] + cost
                )
                continue
            after, axis = self._after(block, arm)
            values, before = later[after].swapaxes(axis, arm), (slice(None),) * arm
            lost = values[(*before, slice(-1))]
            choice = values[(*before, slice(1, None))] - lost
            choice *= means[arm]
            choice += lost
            choice += cost
            yield choice

    def _means(self, block: _Block) -> list[Array]:
        """Each along its arm's axis."""
        return [
            (np.arange(a, a + n + 0.5) / (a + b + n)).reshape(-1, *[1] * (len(block) - 1 - arm))
            for arm, (n, (a, b)) in enumerate(zip(block, self._arms.prior.tolist(), strict=True))
        ]

    def _costs(self, means: Sequence[Array], step: int) -> list[Array]:
        """Of each control."""
        costs = self._arms.costs
        rows = (costs[step] if len(costs) > 1 else costs[0] * max(self._discount**step, 1e-300)).tolist()
        return [sum((s * mean for s, mean in zip(row[1:], means, strict=True) if s), row[0]) for row in rows]

    def _committed(self, block: _Block, step: int) -> Array:
        """At the last step: nothing more, or the cost of keeping for ever to the control that looks best."""
        least = (
            reduce(np.minimum, self._costs(self._means(block), step)) / (1 - self._discount)
            if self._endless
            else 0.0
        )
        return np.broadcast_to(least, [n + 1 for n in block])

    def _clairvoyant(self, block: _Block, step: int) -> Array:
        """No more than the cost for one who is told the unknowns.

        Scarf's (1958) bound limits what each other control can gain, from the gap in means and the spreads.
        """
        means, shape = self._means(block), [n + 1 for n in block]
        sds = [
            np.sqrt(m * (1 - m) / (n + 1 + sum(p)))
            for m, n, p in zip(means, block, self._arms.prior, strict=True)
        ]
        allowed = np.flatnonzero(self._arms.costs[0, :, 0] < np.inf)
        costs = np.array([np.broadcast_to(cost, shape) for cost in self._costs(means, 0)])[allowed]
        slopes = abs(self._arms.costs[0, allowed, 1:])
        spreads = np.array(
            [sum((s * sd for s, sd in zip(row, sds, strict=True)), np.zeros(shape)) for row in slopes]
        )
        best, gaps = costs.argmin(axis=0)[None], costs - costs.min(axis=0)
        gains = (np.hypot(spreads + np.take_along_axis(spreads, best, 0), gaps) - gaps) / 2
        np.put_along_axis(gains, best, 0, 0)
        return np.asarray(
            (costs.min(axis=0) - gains.sum(axis=0)) * self._discount**step / (1 - self._discount)
        )
