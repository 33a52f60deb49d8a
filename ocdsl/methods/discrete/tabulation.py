"""Building an Mdp from a Stage, and finding the file's mistakes on the way."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ocdsl.methods.discrete.afterstates import Halves, halves
from ocdsl.methods.discrete.loops import Flags, quick
from ocdsl.methods.discrete.loops.keys import recognise
from ocdsl.methods.discrete.mdp import Integers, Mdp
from ocdsl.methods.discrete.stage import OUTCOME, PAIR, Stage
from ocdsl.methods.discrete.transitions import pair_kernel
from ocdsl.methods.method import Run
from ocdsl.methods.sampling.faults import source_of_nan
from ocdsl.model.errors import ProblemError
from ocdsl.model.expr import UNARY, Array, postorder
from ocdsl_grammar import Diagnostic

_INTERPRETED = 1e6  # entries over all the steps; NumPy is through them before numba has been imported
_SERIES = 500  # calls of NumPy in one `exp` or the like
_CHUNK, _GREATEST_CHUNK = 2**20, 2**25  # in entries
_PAIR_BYTES, _ENTRY_BYTES = 60, 30  # with what a solver keeps beside them


@dataclass(frozen=True)
class Rows:
    """For some pairs. A pair that stops has no outcome with a chance."""

    costs: Array  # by pair: the mean of each term, and then 0 if it is allowed and inf if not
    total: Array  # of the chances
    next: Integers  # by pair and outcome
    chance: Array


class Tabulator:
    """`steps` is how many times all the pairs will be run."""

    def __init__(
        self, stage: Stage, threads: int | None = None, run: Run | None = None, steps: float = 1
    ) -> None:
        self.stage, self.threads, self.progress = stage, threads, (run or Run()).progress
        self.pairs, self.outcomes = stage.states.size * stage.controls.size, stage.outcomes.size
        passes = self.outcomes * steps
        calls = _operations(stage) * passes * min(steps, 3)  # following the paths runs each step twice more
        self.small = self.pairs * passes <= _INTERPRETED and calls <= _INTERPRETED / 5
        self._first = float(stage.model.value(stage.model.time.start))
        self._steady: tuple[Flags, Mdp] | None = (
            None  # the allowed pairs and the Mdp, if they hold at all times
        )

    def rows(self, pairs: Integers, time: float) -> Rows:
        if self.small and self.stage.discount:
            rows = Rows(*(column[pairs] for column in vars(self._every_row).values()))
            rows.costs[:, :-1] *= self.stage.discount ** (time - self._first)
        else:
            rows = self._run(pairs, time)
        self._check(pairs, time, rows)
        return rows

    def mdp(self, time: float, *, shared: bool = False) -> Mdp:
        """Raises ProblemError if it is too large, or undefined anywhere. `shared` lets pairs share rows."""
        count, stop = self.stage.controls.size, self.stage.model.stop
        parts = halves(self.stage) if not self.small else None
        kept, mdp = self._shared(parts, time) if parts else self._packed(range(self.pairs), time)
        allowed = kept.reshape(-1, count)
        first = np.append(0, np.count_nonzero(allowed, axis=1).cumsum())
        mdp = replace(
            mdp,
            first=first,
            control=np.broadcast_to(np.arange(count, dtype=np.int32), allowed.shape)[allowed],
        )
        mdp = mdp.with_single_stops() if stop and not stop.condition.mentions("control") else mdp
        self._steady = (allowed, mdp) if self.stage.discount else None
        return mdp if shared else mdp.unshared

    def moves(self, states: Integers, controls: Integers, time: float) -> tuple[Integers, Integers, Array]:
        """`Mdp.rows` of pairs that are allowed. A control of -1 is that of a state that stops."""
        if self._steady is None:
            table = self._packed(states * self.stage.controls.size + controls.clip(0), time)[1]
            return table.begin, table.next, table.chance
        allowed, mdp = self._steady
        earlier = allowed[states] & (np.arange(allowed.shape[1]) < controls[:, None])
        return mdp.rows(mdp.first[states] + np.count_nonzero(earlier, axis=1))

    def term_costs(self, states: Integers, controls: Integers, time: float) -> Array:
        """By pair and term."""
        chunks = self._chunks(states * self.stage.controls.size + controls.clip(0), self.outcomes)
        costs = [self.rows(pairs, time).costs[:, :-1] for _, pairs in chunks]
        return np.concatenate([np.zeros((0, len(self.stage.terms))), *costs])

    @cached_property
    def _every_row(self) -> Rows:
        return self._run(np.arange(self.pairs), self._first)

    def _run(self, pairs: Integers, time: float) -> Rows:
        count, by_outcome = len(pairs), (len(pairs), self.outcomes)
        costs = np.empty((count, len(self.stage.terms) + 1))
        rows = Rows(costs, np.empty(count), np.empty(by_outcome, np.int32), np.empty(by_outcome))
        pair_kernel(self.stage, self.small)(pairs, time, vars(rows), self.threads)
        return rows

    def _chunks(self, pairs: range | Integers, width: int) -> Iterator[tuple[slice, Integers]]:
        size = max(_CHUNK // width, min(64, _GREATEST_CHUNK // width), 1)
        for start in range(0, len(pairs), size):
            self.progress("building the model", start, len(pairs))
            some = pairs[start : start + size]
            yield (
                slice(start, start + size),
                np.arange(some.start, some.stop) if isinstance(some, range) else some,
            )

    def _packed(self, pairs: range | Integers, time: float) -> tuple[Flags, Mdp]:
        """Which of these pairs are allowed, and an Mdp of those that lacks its `first` and `control`."""
        room = self._room(pairs, time)
        kept, cost, begin = (
            np.empty(len(pairs), bool),
            np.empty(len(pairs)),
            np.zeros(len(pairs) + 1, np.int64),
        )
        later, chance, done = np.empty(room, np.int32), np.empty(room), 0
        for place, some in self._chunks(pairs, self.outcomes):
            kept[place], costs, counts, nexts, chances = self._entries(some, time)
            if (end := begin[done] + len(nexts)) > len(later):
                later, chance = np.resize(later, end * 3 // 2), np.resize(chance, end * 3 // 2)
            later[begin[done] : end], chance[begin[done] : end] = nexts, chances
            begin[done + 1 :][: len(costs)], cost[done:][: len(costs)] = begin[done] + counts.cumsum(), costs
            done += len(costs)
        end = begin[done]
        return kept, Mdp(begin[:0], begin[:0], cost[:done], begin[: done + 1], later[:end], chance[:end])

    def _entries(self, pairs: Integers, time: float) -> tuple[Flags, Array, Integers, Integers, Array]:
        """Which are allowed; and of those the costs, the numbers of entries, and the entries."""
        rows, size = self.rows(pairs, time), self.stage.states.size
        cost, later, chance = rows.costs @ np.ones(rows.costs.shape[1]), rows.next, rows.chance
        kept = (rows.costs[:, -1] == 0) & (cost < np.inf)
        if not kept.all():
            cost, later, chance = cost[kept], later[kept], chance[kept]
        if size < self.outcomes:  # outcomes with one next state are merged
            places = later.clip(0, size - 1) + size * np.arange(len(cost))[:, None]
            sums = np.bincount(places.ravel(), chance.ravel(), len(cost) * size)
            chance = np.asarray(sums, float).reshape(-1, size)
            later = np.broadcast_to(np.arange(size, dtype=np.int32), chance.shape)
        if (some := chance > 0).all():
            return kept, cost, np.full(len(cost), chance.shape[1]), later.ravel(), chance.ravel()
        return kept, cost, np.einsum("ij->i", some, dtype=np.int64), later[some], chance[some]

    def _shared(self, parts: Halves, time: float) -> tuple[Flags, Mdp]:
        """Like `_packed`, but the noise is run only on the first pair of each afterstate."""
        self._refuse_beyond_memory(self.pairs, 0)
        width, kernel = len(parts.before), pair_kernel(self.stage, False, tuple(parts.before))
        cost, row = np.empty(self.pairs), np.empty(self.pairs, np.int32)
        # Row 0 is that of stops. Only the part of these that is used takes memory.
        keys, examples = np.empty((self.pairs + 1, width - 2), np.int64), np.empty(self.pairs + 1, np.int64)
        slots: Integers = np.zeros(0, np.int32)
        count = 1
        for place, some in self._chunks(range(self.pairs), 8):
            columns = np.empty((len(some), width))
            kernel(some, time, {"columns": columns}, self.threads)
            cost[place] = columns[:, 0]
            slots, count = quick(recognise, False)(columns, some, keys, examples, slots, count, row[place])
        possible, table = Tabulator(parts.after, self.threads, Run(progress=self.progress), math.inf)._packed(
            examples[1:count], time
        )
        noisy = np.append(0.0, np.full(count - 1, np.inf))
        noisy[1:][possible] = table.cost
        with np.errstate(invalid="ignore"):
            kept = (cost != np.inf) & (noisy != np.inf)[row]
            cost, row = cost[kept], row[kept]
            cost += noisy[row]
        if np.isnan(cost).any():
            raise self._undefined(int(np.flatnonzero(kept)[np.isnan(cost)][0]), time)
        row = np.append(0, possible.cumsum()).astype(np.int32)[row]
        return kept, replace(table, cost=cost, begin=np.append(0, table.begin), row=row)

    def _room(self, pairs: range | Integers, time: float) -> int:
        """For the entries. If they might not fit, a sample says how many there are."""
        most = len(pairs) * min(self.outcomes, self.stage.states.size)
        if len(pairs) * _PAIR_BYTES + most * _ENTRY_BYTES < _memory() / 2:
            return most
        places = np.random.default_rng(0).integers(len(pairs), size=max(16, _CHUNK // self.outcomes))
        kept, _, counts, _, _ = self._entries(np.array([pairs[place] for place in places.tolist()]), time)
        entries = len(pairs) * counts.sum() / len(kept)
        self._refuse_beyond_memory(len(pairs) * kept.mean(), entries)
        return int(min(most, 1.2 * entries))

    def _refuse_beyond_memory(self, pairs: float, entries: float) -> None:
        if (need := pairs * _PAIR_BYTES + entries * _ENTRY_BYTES) > _memory():
            raise ProblemError(
                f"{self.stage.states.size:,} states with about {max(pairs, entries):.3g} transitions need "
                f"{need / 1e9:.3g} GB, and this machine has {_memory() / 1e9:.3g}"
            )

    def _check(self, pairs: Integers, time: float, rows: Rows) -> None:
        allowed, model = rows.costs[:, -1] != np.inf, self.stage.model
        for k in np.flatnonzero(allowed & ~(abs(rows.total - 1) <= 1e-9))[:1]:
            fault = (
                "are not all between 0 and 1"
                if np.isnan(rows.total[k])
                else f"add up to {rows.total[k]:.12g}"
            )
            law = next(
                n.law for n in sorted(model.noises, key=lambda n: all(a.constant for a in n.law.arguments))
            )
            message = f"the probabilities {fault} {self._place(pairs[k], time)}"
            raise ProblemError.at(model.source, Diagnostic(law.span, message, "they must add up to 1"))
        if np.isnan(rows.costs).any():
            for k in np.flatnonzero(allowed & np.isnan(rows.costs).any(axis=1))[:1]:
                raise self._undefined(int(pairs[k]), time)

    def _place(self, pair: int, time: float) -> str:
        stage = self.stage
        state, control = divmod(int(pair), stage.controls.size)
        when = "" if stage.discount is not None else f"{stage.model.time.symbol.name} = {time:g}"
        return "at " + ", ".join(
            filter(None, [when, stage.states.shown(state), stage.controls.shown(control)])
        )

    def _undefined(self, pair: int, time: float) -> ProblemError:
        stage, model = self.stage, self.stage.model
        assert model.objective is not None
        at = model.at({PAIR: pair, OUTCOME: np.arange(self.outcomes), model.time.symbol: time})
        parts = [(s.dynamics[0].rate, s.dynamics[0].span) for s in model.states]
        for cost, term in zip(stage.terms, model.objective.terms, strict=True):
            parts += [(e, term.span) for e in (cost.running, cost.average, cost.terminal)]
        span = model.objective.span
        for outcome in np.flatnonzero(at(stage.chance) > 0):
            here = model.at({model.time.symbol: time, **{s: at(e)[outcome] for s, e in stage.point.items()}})
            if found := [(e, statement) for e, statement in parts if np.isnan(here(e)).any()]:
                span = model.locate(source_of_nan(found[0][0], here), found[0][1])
                break
        message = f"this is undefined {self._place(pair, time)}"
        return ProblemError.at(model.source, Diagnostic(span, message, "rule that out with a `require`"))


def _operations(stage: Stage) -> int:
    """Calls of NumPy for one outcome, roughly. What holds neither its number nor the pair's is in a table."""
    nodes = postorder(stage.chance, *stage.arrival, *stage.charges)
    dear = UNARY - {"abs", "sign", "floor", "ceil", "sqrt"}
    return sum(_SERIES if e.op in dear else 2 for e in nodes if e.mentions("auxiliary"))


def _memory() -> float:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else 16e9
