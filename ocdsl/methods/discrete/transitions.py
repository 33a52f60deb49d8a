"""The kernels that run a Stage over its pairs. They are compiled only if the problem is large."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from ocdsl.lowering.kernel import Lowering
from ocdsl.methods.discrete.mdp import Integers
from ocdsl.methods.discrete.stage import OUTCOME, PAIR, Stage
from ocdsl.model.expr import Expr
from ocdsl.model.graph import INF, ONE, ZERO, apply, combine, substitute, where
from ocdsl_codegen import BOOL, F64, I32, I64, Kernel, Value, compile_kernel, select, vector_lanes
from ocdsl_codegen.targets.numpy import evaluate

_TASK, _MOST_LANES = 2**15, 4096  # the first in entries


class PairKernel:
    """With `columns`, it fills the output of that name, by pair and column. Without, it fills a `Rows`."""

    def __init__(self, stage: Stage, interpreted: bool, columns: Sequence[Expr] = ()) -> None:
        pairs, self._outcomes = stage.states.size * stage.controls.size, 1 if columns else stage.outcomes.size
        self.lanes = min(_MOST_LANES, 1 << (pairs - 1).bit_length()) if interpreted else 2 * vector_lanes(F64)
        k = Kernel("transitions", self.lanes)
        lowering, count, time = Lowering(k, F64, exact=True), k.scalar("count", I32), k.scalar("time", F64)
        numbers = k.input("pairs", I64)
        with k.paths(k.scalar("blocks", I32)) as path:
            place = select(path < count.astype(I64), path.astype(I32), -1)
            scope = lowering.scope({PAIR: numbers[place].astype(F64), stage.model.time.symbol: time})
            if columns:
                _store(k, "columns", place, [scope(column) for column in columns])
            else:
                _rows(k, stage, scope, place)
        self._tables = lowering.arguments(stage.model.value, stage.model.value)
        self._launch: Callable[..., None] = (
            (lambda tasks, given, threads: evaluate(k, tasks, given)) if interpreted else compile_kernel(k)
        )

    def __call__(self, pairs: Integers, time: float, outputs: Mapping[str, Any], threads: int | None) -> None:
        if count := len(pairs):
            blocks = math.ceil(min(_TASK / self._outcomes, count) / self.lanes)
            given = {
                **self._tables,
                **outputs,
                "pairs": pairs,
                "count": count,
                "time": time,
                "blocks": blocks,
            }
            self._launch(math.ceil(count / self.lanes / blocks), given, threads)


pair_kernel = lru_cache(maxsize=8)(PairKernel)


def _store(k: Kernel, name: str, place: Value, values: Sequence[Value]) -> None:
    output = k.output(name, F64)
    for column, value in enumerate(values):
        output[select(place < 0, -1, place * len(values) + column)] = value


def _rows(k: Kernel, stage: Stage, scope: Any, place: Value) -> None:
    model, outcomes = stage.model, stage.outcomes.size
    totals, later, chances = k.output("total", F64), k.output("next", I32), k.output("chance", F64)
    number, inside = stage.arrival
    # A next state that is NaN is a mistake of the file. One outside the set only forbids the step.
    undefined = apply("ne", number, number)
    acts = substitute(combine("and", [ONE, *stage.acts]), stage.point)
    charges = [*stage.charges, where(apply("and", acts, apply("or", undefined, inside)), ZERO, INF)]
    ends = [*(term.terminal for term in stage.terms), stage.required.terminal]
    ends = [substitute(e, stage.point) if model.stop else ZERO for e in ends]
    stops, total = scope(stage.stops, BOOL), k.variable(k.value(0, F64))
    sums, lost = [k.variable(k.value(0, F64)) for _ in charges], k.variable(k.value(False, BOOL))
    with k.loop(outcomes) as outcome:
        inner = scope.inside({OUTCOME: outcome.astype(F64)})
        chance = select(stops, 0, inner(stage.chance))
        entry = select(place < 0, -1, place * outcomes + outcome)
        total.value += chance
        for mean, charge in zip(sums, charges, strict=True):
            mean.value += select(chance > 0, chance * inner(charge), 0)
        lost.value |= (chance > 0) & inner(undefined, BOOL)
        later[entry], chances[entry] = inner(number).astype(I32), chance
    totals[place] = select(stops, 1, total.value)
    costs = [select(stops, scope(end), mean.value) for mean, end in zip(sums, ends, strict=True)]
    costs[-1] += scope(substitute(stage.entry, stage.point))
    costs[0] = select(lost.value, math.nan, costs[0])
    _store(k, "costs", place, costs)
