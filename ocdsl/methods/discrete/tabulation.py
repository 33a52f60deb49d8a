"""Running a Stage over its pairs, in a kernel that is compiled only if the problem is large."""

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from ocdsl.lowering.kernel import Lowering
from ocdsl.methods.discrete.mdp import Integers, Mdp, firsts
from ocdsl.methods.discrete.stage import OUTCOME, PAIR, Stage
from ocdsl.methods.method import Run
from ocdsl.methods.sampling.faults import source_of_nan
from ocdsl.model.errors import ProblemError
from ocdsl.model.expr import Array
from ocdsl.model.graph import INF, ONE, ZERO, apply, combine, substitute, where
from ocdsl_codegen import BOOL, F64, I32, I64, Kernel, compile_kernel, select, vector_lanes
from ocdsl_codegen.targets.numpy import evaluate
from ocdsl_grammar import Diagnostic

_INTERPRETED = 1e6  # entries over all the steps; NumPy is through them before numba has been imported
_CHUNK, _TASK, _MOST_LANES = 2**21, 2**15, 4096  # the first two in entries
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
        self, stage: Stage, threads: int | None = None, run: Run | None = None, steps: int = 1
    ) -> None:
        self.stage, self.threads, self.progress = stage, threads, (run or Run()).progress
        self.pairs, self.outcomes = stage.states.size * stage.controls.size, stage.outcomes.size
        self.small = max(self.pairs, 500) * self.outcomes * steps <= _INTERPRETED
        lanes = min(_MOST_LANES, 1 << (self.pairs - 1).bit_length()) if self.small else 2 * vector_lanes(F64)
        self._lanes, (self._tables, self._launch) = lanes, _launcher(stage, lanes, self.small)

    def rows(self, pairs: Integers, time: float) -> Rows:
        count, blocks = len(pairs), math.ceil(_TASK / self.outcomes / self._lanes)
        rows = Rows(
            np.empty((count, len(self.stage.terms) + 1)),
            np.empty(count),
            np.empty((count, self.outcomes), np.int32),
            np.empty((count, self.outcomes)),
        )
        blocks = min(blocks, math.ceil(count / self._lanes))
        given = vars(rows) | {"pairs": pairs, "count": count, "time": time, "blocks": blocks}
        if count:
            self._launch(math.ceil(count / self._lanes / blocks), self._tables | given, self.threads)
        self._check(pairs, time, rows)
        return rows

    def mdp(self, time: float) -> Mdp:
        """Raises ProblemError if it is too large, or undefined anywhere."""
        controls, parts = self.stage.controls.size, []
        self._check_size(time)
        for start in range(0, self.pairs, max(1, _CHUNK // self.outcomes)):
            self.progress("building the model", start, self.pairs)
            pairs = np.arange(start, min(start + max(1, _CHUNK // self.outcomes), self.pairs))
            rows = self.rows(pairs, time)
            state, control = np.divmod(pairs, controls)
            cost = rows.costs @ np.ones(rows.costs.shape[1])
            kept, some = rows.costs[:, -1] == 0, rows.chance > 0
            kept &= cost < np.inf
            if self.stage.model.stop and not self.stage.model.stop.condition.mentions("control"):
                stopped = ~some.any(axis=1)
                kept &= ~stopped | (control == 0)
                control[stopped] = -1
            if not kept.all():
                some &= kept[:, None]
            counts = np.count_nonzero(some, axis=1)[kept]
            parts.append(
                (
                    state[kept],
                    control[kept].astype(np.int32),
                    cost[kept],
                    counts,
                    rows.next[some],
                    rows.chance[some],
                )
            )
        state, control, cost, counts, later, chance = map(np.concatenate, zip(*parts, strict=True))
        return Mdp(
            firsts(state, self.stage.states.size), control, cost, np.append(0, counts.cumsum()), later, chance
        )

    def _check_size(self, time: float) -> None:
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else 16e9
        if self.pairs * (_PAIR_BYTES + _ENTRY_BYTES * self.outcomes) < memory / 2:
            return
        rows = self.rows(
            np.random.default_rng(0).integers(self.pairs, size=max(16, _CHUNK // self.outcomes)), time
        )
        allowed = rows.costs[:, -1] == 0
        entries = self.pairs * np.mean((rows.chance > 0).sum(axis=1) * allowed)
        if (need := self.pairs * allowed.mean() * _PAIR_BYTES + entries * _ENTRY_BYTES) > memory:
            raise ProblemError(
                f"{self.stage.states.size:,} states with about {entries:.3g} transitions need "
                f"{need / 1e9:.3g} GB, and this machine has {memory / 1e9:.3g}"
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


@lru_cache(maxsize=8)
def _launcher(stage: Stage, lanes: int, interpreted: bool) -> tuple[dict[str, Any], Callable[..., None]]:
    kernel, lowering = _kernel(stage, lanes)

    def interpret(tasks: int, arguments: Mapping[str, Any], threads: int | None) -> None:
        evaluate(kernel, tasks, arguments)

    return lowering.arguments(
        stage.model.value, stage.model.value
    ), interpret if interpreted else compile_kernel(kernel)


def _kernel(stage: Stage, lanes: int) -> tuple[Kernel, Lowering]:
    k, model, outcomes = Kernel("transitions", lanes), stage.model, stage.outcomes.size
    lowering, count, time = Lowering(k, F64, exact=True), k.scalar("count", I32), k.scalar("time", F64)
    pairs, costs, totals = k.input("pairs", I64), k.output("costs", F64), k.output("total", F64)
    later, chances = k.output("next", I32), k.output("chance", F64)
    number, inside = stage.arrival
    # A next state that is NaN is a mistake of the file. One outside the set only forbids the step.
    undefined = apply("ne", number, number)
    acts = substitute(combine("and", [ONE, *stage.acts]), stage.point)
    charges = [*stage.charges, where(apply("and", acts, apply("or", undefined, inside)), ZERO, INF)]
    ends = [term.terminal if model.stop else ZERO for term in stage.terms]
    ends = [substitute(e, stage.point) for e in (*ends, stage.required.terminal if model.stop else ZERO)]
    with k.paths(k.scalar("blocks", I32)) as path:
        place = select(path < count.astype(I64), path.astype(I32), -1)
        scope = lowering.scope({PAIR: pairs[place].astype(F64), model.time.symbol: time})
        stops, total = scope(stage.stops, BOOL), k.variable(k.value(0, F64))
        sums, lost = [k.variable(k.value(0, F64)) for _ in charges], k.variable(k.value(False, BOOL))
        with k.loop(outcomes) as outcome:
            inner = scope.inside({OUTCOME: outcome.astype(F64)})
            chance, entry = (
                select(stops, 0, inner(stage.chance)),
                select(place < 0, -1, place * outcomes + outcome),
            )
            total.value += chance
            for mean, charge in zip(sums, charges, strict=True):
                mean.value += select(chance > 0, chance * inner(charge), 0)
            lost.value |= (chance > 0) & inner(undefined, BOOL)
            later[entry], chances[entry] = inner(number).astype(I32), chance
        totals[place] = select(stops, 1, total.value)
        for column, (mean, end) in enumerate(zip(sums, ends, strict=True)):
            value = select(stops, scope(end), mean.value)
            value = value + scope(substitute(stage.entry, stage.point)) if column == len(ends) - 1 else value
            value = select(lost.value, math.nan, value) if column == 0 else value
            costs[select(place < 0, -1, place * len(sums) + column)] = value
    return k, lowering
