"""The kernel behind an environment: the simulator's plant, for one path and one action at a time."""

import math
from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import partial

import numpy as np

from ocdsl.lowering.kernel import Lowering, Scope, Window, laid_out
from ocdsl.methods.discrete.space import digits
from ocdsl.methods.discrete.stage import OUTCOME
from ocdsl.methods.exchange import rules
from ocdsl.methods.exchange.coding import Positions, Values
from ocdsl.methods.exchange.task import ELAPSED, Task
from ocdsl.methods.sampling.process import DT, END, LUCK, MIDDLE, TINY
from ocdsl.methods.sampling.stepping import advance, update
from ocdsl.methods.simulation.loop import closed
from ocdsl.model.arrays import entries
from ocdsl.model.evaluate import Evaluator
from ocdsl.model.flat import size
from ocdsl.model.graph import INF, ONE, ZERO, apply, combine, substitute, symbol, where
from ocdsl_codegen import BOOL, F64, I32, Kernel, Value, any_lane, compile_kernel, select
from ocdsl_codegen.targets.numpy import evaluate

RESET, MASK, FIRST, LATER = range(4)  # what a launch is for: the last two are steps
_ENDING, _PATIENCE, _CHOICE = (
    symbol(f"episode {name}", "auxiliary") for name in ("ends", "patience", "choice")
)


class Fate(IntEnum):
    GOES_ON = 0
    ENDED = 1
    BROKEN = 2
    UNDEFINED = 3
    LAWLESS = 4


class Stepper:
    """Write `orders`, `action` and `normals`; call `launch`; read `report`, `observation` and `mask`.

    The orders are the purpose, the times from and to, the time since the start, whether the horizon is
    reached, and the episode's two uniform numbers. The report is the cost, the squared miss, and the fate.
    """

    def __init__(
        self,
        task: Task,
        seen: Positions | Values,
        given: Sequence[Positions | Values],
        substeps: int,
        compiled: bool,
    ) -> None:
        widths = [
            len(c.counts) if isinstance(c, Positions) else size([q.symbol for q in c.quantities])
            for c in given
        ]
        action = symbol("given action", "auxiliary", (sum(widths),))
        rest = iter(entries(action))
        controls = {
            u: v
            for c, n in zip(given, widths, strict=True)
            for u, v in c.decoded([next(rest) for _ in range(n)]).items()
        }
        loop = self._loop = closed(task.model, tuple(controls[u] for u in task.model.u))
        self._model, self._process, self._substeps = loop.model, loop.plant.process, substeps
        self._observed = seen.encoded()[0]
        carried = [*self._process.states, *self._process.start]
        registers = [*carried, *(name for group in loop.prelude for name in group)]

        k = self._kernel = Kernel("environment", 1)
        self._lowering, self._orders = Lowering(k, F64, exact=True), k.input("orders", F64)
        self._memory, self._normals = k.scratch("memory", F64, size(registers)), k.input("normals", F64)
        self._places = {name: window for window, name in laid_out(Window(self._memory), registers)}
        self._action = {action: Window(k.input("action", F64))}
        self._report, kept = k.output("report", F64), k.output("carried", F64)
        with k.paths(1) as path:
            self._lane, purpose = path.astype(I32), self._orders[0]
            with k.loop(size(carried)) as entry:
                self._memory[entry] = kept[self._lane + entry]
            with k.when(purpose.eq(RESET)):
                update(self._scope(), self._places, loop.starts)
            with k.when(purpose >= FIRST):
                self._step(purpose.eq(FIRST))
            with k.when(purpose.eq(MASK)):
                self.mask = self._mask(task, given)
            self._scope().assign(laid_out(Window(k.output("observation", F64), self._lane), self._observed))
            with k.loop(size(carried)) as entry:
                kept[self._lane + entry] = self._memory[entry]

        self.orders, self.action, self.report = np.zeros(7), np.zeros(action.size), np.zeros(3)
        self.carried, self.observation = np.zeros(size(carried) + 1), np.zeros(size(self._observed))
        counts = size(loop.start_normals), size(self._process.normals) * substeps
        self.normals = np.zeros(1 + max(counts))
        self.start_normals, self.step_normals = (self.normals[:count] for count in counts)
        params = Evaluator({**loop.plant.params, TINY: np.finfo(float).eps ** 0.5})
        arrays = {a.name: getattr(self, a.name) for a in k.arguments if hasattr(self, a.name)}
        arguments = self._lowering.arguments(params, params) | arrays
        self.launch: Callable[[], None] = (
            compile_kernel(k).prepared(1, arguments) if compiled else partial(evaluate, k, 1, arguments)
        )

    @property
    def marks(self) -> list[float]:
        """The times at which a launch must end."""
        return [float(self._model.value(time)) for time in self._loop.plant.waypoints]

    def _scope(self, part: Value | None = None) -> Scope:
        """In this part of the step, or at its end."""
        orders, loop = self._orders, self._loop
        length = (orders[2] - orders[1]) / self._substeps
        if part is None:
            now, end, offset = orders[2], orders[2] + length, self._kernel.value(0, I32)
        else:
            now, offset = orders[1] + part.astype(F64) * length, part * size(self._process.normals)
            end = select(part.eq(self._substeps - 1), orders[2], now + length)
        clock = {self._process.time: now, MIDDLE: (now + end) / 2, END: end, DT: length, ELAPSED: orders[3]}
        episode = {_ENDING: orders[4], LUCK: orders[5], _PATIENCE: orders[6]}
        groups = (self._process.normals, loop.start_normals)
        normals = {
            z: window for group in groups for window, z in laid_out(Window(self._normals, offset), group)
        }
        return self._lowering.scope({**self._places, **self._action, **normals, **clock, **episode})

    def _step(self, first: Value) -> None:
        k, process, discrete = self._kernel, self._process, self._model.time.discrete
        zero = k.value(0, I32)
        update(self._scope(zero), self._places, self._loop.prelude[0])
        with k.when(first):
            update(self._scope(zero), self._places, process.start)
        stops = self._model.stop.condition if self._model.stop else ZERO
        lawful = k.variable(self._scope(zero)(apply("or", stops, rules.lawful(self._model)), BOOL))
        # In discrete time the plant finds that it has stopped only as it tries a further step.
        again = rules.stopped(self._model) if discrete else ONE
        with k.loop(self._substeps + (discrete and again is not ZERO)) as part:
            for group in self._loop.prelude[1:]:
                update(self._scope(part), self._places, group)
            advance(k, process, self._places, lambda: self._scope(part))
            k.exit_if(~any_lane(self._scope()(apply("and", process.live, again), BOOL)))
        self._settle(first, lawful.value)

    def _settle(self, first: Value, lawful: Value) -> None:
        plant, scope = self._loop.plant, self._scope()
        ledger, (total, *misses, _, live) = plant.ledger, self._process.outcomes
        accounts = [a for a, own in ledger.accounts.items() if any(own is cost for cost in plant.costs)]
        unpaid = accounts[0] if accounts[0] in self._places else ZERO
        ended = apply("or", apply("lt", 0, _ENDING), apply("not", live))
        cost = where(ended, total, unpaid)
        penalty = where(ended, ledger.penalty(), substitute(ledger.so_far(), dict.fromkeys(accounts, ZERO)))
        # Between its steps a noisy path survives a wall with a probability, which luck decides.
        broken = [
            apply("le", -apply("log", _PATIENCE), substitute(penalty, plant.given)),
            apply("eq", cost, INF),
        ]
        if self._model.time.discrete:
            broken.append(apply("not", combine("and", [ONE, *rules.stays(self._model)])))
        defined = apply("and", ledger.finite(), apply("lt", apply("abs", cost), INF))
        fate = where(combine("or", broken), Fate.BROKEN.value, where(defined, ended, Fate.UNDEFINED.value))
        self._report[self._lane] = scope(cost) + select(first, scope(plant.costs[0].constant), 0)
        self._report[self._lane + 1] = scope(where(ended, apply("add", ZERO, *misses), ZERO))
        self._report[self._lane + 2] = select(
            lawful | scope(fate).eq(Fate.BROKEN.value), scope(fate), Fate.LAWLESS.value
        )
        if unpaid is not ZERO:
            update(scope, self._places, {unpaid: ZERO})

    def _mask(self, task: Task, given: Sequence[Positions | Values]) -> np.ndarray | None:
        k, (coding, *others) = self._kernel, given
        if others or isinstance(coding, Values) or (count := math.prod(coding.counts)) > rules.MOST_TRIED:
            return None
        test, outcomes = rules.allowed(self._model, task.hidden, count)
        test, mask = (
            substitute(test, coding.decoded(list(digits(_CHOICE, coding.counts)))),
            k.output("mask", I32),
        )
        with k.loop(count) as choice:
            safe = k.variable(k.value(True, BOOL))
            with k.loop(outcomes) as outcome:
                scope = self._scope().inside({_CHOICE: choice.astype(F64), OUTCOME: outcome.astype(F64)})
                safe.value &= scope(test, BOOL)
            mask[self._lane + choice] = safe.value.astype(I32)
        return np.zeros(count, np.int32)
