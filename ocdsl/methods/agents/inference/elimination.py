"""Exact inference: the parts are eliminated in turn.

What the earlier parts mean to the later ones is a frontier: the sum so far of each count that is still open,
and the values of the parts whose tables are. Only frontiers that can occur are listed, once for all weights.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ocdsl.derive.factors import FactorGraph
from ocdsl.derive.factors.graph import Integers
from ocdsl.methods.agents.inference.beliefs import Beliefs, drawn, exp, log_sum, mean_costs
from ocdsl.model.expr import Array


@dataclass(frozen=True)
class _Step:
    """Values that no factor tells apart are of one kind."""

    part: int
    kinds: Integers  # by value
    onward: Integers  # by frontier and kind
    costs: Array  # by term, frontier and kind: of the factors that close here


class Elimination:
    def __init__(self, graph: FactorGraph) -> None:
        self._graph, count = graph, len(graph.valid)
        self._tables = [(p, t.costs[:, k]) for t in graph.tables for k, p in enumerate(t.parts)]
        self._counts = [c.costs[:, k] for c in graph.counts for k in range(len(c.weights))]
        self._weights = np.concatenate(
            [np.zeros((0, *graph.valid.shape), np.int32), *(c.weights for c in graph.counts)]
        )
        self._members = np.asarray(self._weights.any(axis=2))
        self._caps = np.array([_last_change(costs) for costs in self._counts], np.intp)
        self._barred = np.array([np.isinf(costs[:, -1]).any() for costs in self._counts], bool)
        self._tied = np.zeros((count, count), bool)
        for tables in graph.tables:
            self._tied[tables.parts[:, :, None], tables.parts[:, None, :]] = True
        self._kinds = [self._kinds_of(part) for part in range(count)]
        self.work, self._order = min(
            (self._work(order), order) for order in (list(range(count)), self._search())
        )

    def __call__(self, fields: Array, temperature: float) -> Beliefs:
        log_z, moves = self._backwards(fields, temperature)
        if log_z == -np.inf:
            return Beliefs.impossible(self._graph)
        marginals, chances, costs = np.empty_like(fields), np.ones(1), np.zeros(len(self._graph.own))
        for step, (move, within) in zip(self._steps, moves, strict=True):
            flows = move * np.pad(chances, (0, len(move) - len(chances)))[:, None]
            flows /= flows.sum()
            marginals[step.part] = flows.sum(axis=0)[step.kinds] * within
            costs += mean_costs(step.costs, flows) if step.costs.size > len(costs) else step.costs.ravel()
            chances = np.bincount(step.onward.ravel(), flows.ravel()).astype(float)
        found = Beliefs(marginals, log_z, costs + mean_costs(self._graph.own, marginals), exact=True)
        error = found.rounding + 1e-15 * float(abs(found.costs).sum()) / temperature
        return replace(found, error=error, marginal_error=error, cost_errors=error * abs(found.costs))

    def draw(self, fields: Array, temperature: float, random: np.random.Generator) -> Integers:
        chosen, frontier = np.zeros(len(fields), np.intp), 0
        for step, (move, within) in zip(self._steps, self._backwards(fields, temperature)[1], strict=True):
            chosen[step.part] = drawn(move[frontier, step.kinds] * within, random)
            frontier = step.onward[frontier, step.kinds[chosen[step.part]]]
        return chosen

    def _backwards(self, fields: Array, temperature: float) -> tuple[float, list[tuple[Array, Array]]]:
        """For each step, the chance of each kind at each frontier, and of each value within its kind."""
        later, moves = np.zeros(1), []
        for step in reversed(self._steps):
            weights = np.full(step.onward.shape[1], -np.inf)
            np.logaddexp.at(weights, step.kinds, fields[step.part])
            scores = later[step.onward] + weights - step.costs.sum(axis=0) / temperature
            later = log_sum(scores, 1)
            within = exp(fields[step.part] - np.maximum(weights, -1e300)[step.kinds])
            moves.append((exp(scores - np.maximum(later, -1e300)[:, None]), within))
        return float(later[0]), moves[::-1]

    def _kinds_of(self, part: int) -> tuple[Integers, list[bytes]]:
        """Each value's kind, and what each kind adds to the counts."""
        adds = [row.tobytes() for row in self._weights[:, part].T]
        if self._tied[part].any():
            return np.arange(len(adds)) % self._graph.valid[part].sum(), list(set(adds))
        seen: dict[bytes, int] = {}
        return np.array([seen.setdefault(row, len(seen)) for row in adds]), list(seen)

    def _search(self) -> list[int]:
        """Next comes the part with most links to the latest ones, which follows chains and branches."""
        members = self._members.astype(np.float32)
        linked, order = self._tied | (members.T @ members > 0), list[int]()
        pull = -linked.sum(axis=1) / len(linked) ** 2
        for _ in range(len(linked)):
            order.append(int(pull.argmax()))
            pull = pull + linked[order[-1]] * (1 + len(order) / len(linked))
            pull[order[-1]] = -np.inf
        return order

    def _schedule(self, order: Sequence[int]) -> Iterator[tuple[int, Integers, Integers, Integers]]:
        """Each part, the counts that close with it, and the counts and the parts that are open after it."""
        place = np.argsort(order)
        first = np.where(self._members, place, len(place)).min(axis=1)
        last, needed = (np.where(links, place, -1).max(axis=1) for links in (self._members, self._tied))
        for k, part in enumerate(order):
            tests = (last == k, (first <= k) & (k < last), (place <= k) & (k < needed))
            closing, counts, parts = map(np.flatnonzero, tests)
            yield part, closing, counts, parts

    def _work(self, order: Sequence[int]) -> float:
        """A bound. The counts have no more joint values than the ways to share the parts among kinds."""
        work, size, kinds, widths = 0.0, 1.0, set[bytes](), self._graph.valid.sum(axis=1)
        groups = self._graph.counts
        group = np.repeat(np.arange(len(groups)), [len(g.weights) for g in groups])
        ceilings = [math.log(len(g.weights) + 1) if g.nested else np.inf for g in groups]
        sums, most = np.zeros(len(self._caps)), self._weights.max(axis=2)
        for k, (part, closing, counts, parts) in enumerate(self._schedule(order), 1):
            size *= int(self._kinds[part][0].max()) + 1
            work += size * (1 + (len(closing) + len(counts) + len(parts)) / 10)
            kinds.update(self._kinds[part][1])
            sums += most[:, part]
            each = np.log(np.minimum(sums + 1, self._caps + ~self._barred).clip(1)[counts])
            ranges = np.minimum(np.bincount(group[counts], each, len(groups)), ceilings).sum()
            shares = math.lgamma(k + len(kinds)) - math.lgamma(k + 1) - math.lgamma(len(kinds))
            size = min(size, math.exp(min(min(ranges, shares) + np.log(widths[parts]).sum(), 600)))
        return work

    @cached_property
    def _steps(self) -> list[_Step]:
        steps, size, place = [], 1, np.argsort(self._order)
        sums: dict[int, Integers] = {}
        values: dict[int, Integers] = {}
        due: dict[int, list[tuple[Integers, Array]]] = {}
        for scope, table in self._tables:
            due.setdefault(int(scope[place[scope].argmax()]), []).append((scope, table))
        for part, closing, counts, parts in self._schedule(self._order):
            kinds = self._kinds[part][0]
            examples = np.unique(kinds, return_index=True)[1]
            shape, costs = (size, len(examples)), np.zeros((len(self._graph.own), 1, 1))
            values[part] = examples[None]
            for f in np.flatnonzero(self._members[:, part]).tolist():
                added = np.minimum(sums.get(f, 0) + self._weights[f, part, examples][None], self._caps[f])
                sums[f] = added.astype(np.min_scalar_type(-2 * self._caps[f]))
            for f in closing:
                costs = costs + self._counts[f][:, sums[f]]
            for scope, table in due.get(part, ()):
                costs = costs + np.moveaxis(np.moveaxis(table, 0, -1)[tuple(values[k] for k in scope)], -1, 0)
            for f in counts[self._barred[counts]]:
                costs = costs + np.where(sums[f] == self._caps[f], np.inf, 0)
            alive = np.broadcast_to(costs.sum(axis=0) < np.inf, shape).copy()
            alive[0, 0] |= not alive.any()
            columns = [*(sums[f] for f in counts), *(values[other] for other in parts)]
            keys = _keys((np.broadcast_to(column, shape)[alive] for column in columns), int(alive.sum()))
            onward = np.zeros(shape, np.intp)
            _, first, onward[alive] = np.unique(keys, return_index=True, return_inverse=True)
            at, size = np.unravel_index(np.flatnonzero(alive)[first], shape), len(first)
            sums = {f: np.broadcast_to(sums[f], shape)[at][:, None] for f in counts.tolist()}
            values = {other: np.broadcast_to(values[other], shape)[at][:, None] for other in parts.tolist()}
            costs = np.broadcast_to(costs, (len(costs), *shape)) if costs.size > len(costs) else costs
            steps.append(_Step(part, kinds, onward, costs))
        return steps


def _last_change(costs: Array) -> int:
    """The sum from which the cost stays the same, or stays infinite."""
    allowed = np.asarray(np.isfinite(costs).all(axis=0))
    changes = (costs[:, 1:] != costs[:, :-1]).any(axis=0) & (allowed[1:] | allowed[:-1])
    return int(np.flatnonzero(changes).max(initial=0)) + 1


def _keys(columns: Iterable[Integers], count: int) -> Integers:
    """Equal just where the rows are."""
    keys, bound = np.zeros(count, np.intp), 1
    for column in columns:
        radix = int(column.max()) + 1
        if bound * radix >= 2**62:
            keys, bound = np.unique(keys, return_inverse=True)[1], count
        keys, bound = keys * radix + column, bound * radix
    return keys
