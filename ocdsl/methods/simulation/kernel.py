"""The kernel that runs a closed loop.

Each path leaves its outcomes, and the first few their records too; of the rest only sums are kept. A launch
may cover some of the steps, and the next one takes up the paths' memory where it was left.
"""

import math

from ocdsl.lowering.kernel import Scope, Window, laid_out
from ocdsl.methods.sampling.process import LUCK, Updates
from ocdsl.methods.sampling.stepping import advance, clocked, update
from ocdsl.methods.simulation.loop import Loop, held
from ocdsl.model.expr import Expr
from ocdsl.model.flat import size
from ocdsl.model.graph import INF, ONE, ZERO, apply, combine, substitute, where
from ocdsl_codegen import (
    BOOL,
    F64,
    I32,
    I64,
    U32,
    U64,
    Argument,
    Kernel,
    Noise,
    Type,
    Value,
    any_lane,
    lane_sum,
    select,
    vector_lanes,
)
from ocdsl_codegen.noise import uniform

KEPT, BROKEN, UNDEFINED = range(3)  # a path's fate
_STEPS, _LUCK, _START = range(3)  # streams of noise


class LoopKernel:
    """A path's outcomes are its fate, whether it is live, and the plant's quantities."""

    def __init__(self, loop: Loop, real: Type, lanes: int | None = None) -> None:
        self.loop, self.real, self.process = loop, real, loop.plant.process
        process, model = self.process, loop.model
        computed = [symbol for group in loop.prelude for symbol in group]
        registers = [*process.states, *process.start, *computed]
        self.recorded = [*process.observed, *(where(process.live, u, ZERO) for u in model.u)]
        self.registers, self.features = size(registers), size(self.recorded)
        self.noises, self.outcomes = size(process.normals), 1 + size(process.outcomes)
        k = self.kernel = Kernel("closed loop", lanes or 2 * vector_lanes(real))
        self.lowering = clocked(k, real, process)
        self._seed, self._slots = k.scalar("seed", U64), k.input("slots", I32)
        self._records, self._count = k.scalar("records", I32), k.scalar("count", I32)
        self._memory = k.scratch("memory", real)  # the registers, and then the records
        self._places = {r: window for window, r in laid_out(Window(self._memory), registers)}
        self._normals = k.scratch("normals", real, 4 * max(self.noises, size(loop.start_normals)))
        self._held = k.input("held", real)
        self.step_work = 0
        self._task()

    def _task(self) -> None:
        k, carried = self.kernel, self.kernel.output("carried", self.real)
        first, last = k.scalar("first step", I32), k.scalar("last step", I32)
        length = self.registers + self._records * self.features
        with k.paths(k.scalar("blocks", I32)) as place:
            self._number, self._path = place.astype(I32), place + k.scalar("first path", I64)
            self._wanted = self._number < self._count
            k.exit_if(~any_lane(self._wanted))
            with k.when(first.eq(0)):
                self._begin()
            with k.when(first > 0), k.loop(length) as entry:
                self._memory[entry] = carried[self._number * length + entry]
            row = self._steps(first, last)
            with k.when(carried.size > 1), k.loop(length) as entry:
                self._store(carried, length, entry, self._memory[entry])
            self._finish(row, last.eq(self.lowering.rows))

    def _scope(self, row: Value, normals: Value | int = 0) -> Scope:
        control = held(self.loop.model)
        bindings: dict[Expr, Value | Window] = {
            **self._places,
            **{z: w for w, z in laid_out(Window(self._normals, normals), self.process.normals)},
            **{z: w for w, z in laid_out(Window(self._normals), self.loop.start_normals)},
            control: Window(self._held, self._number * control.size),
        }
        return self.lowering.scope(bindings, row)

    def _update(self, scope: Scope, updates: Updates) -> None:
        update(scope, self._places, updates)

    def _store(self, array: Argument, width: Value | int, position: Value | int, value: Value) -> None:
        array[select(self._wanted, self._number * width + position, -1)] = value

    def _noise(self, stream: int) -> Noise:
        return Noise(self._seed, self.kernel.value(stream, U32), self._path)

    def _luck(self, which: int) -> Value:
        return uniform(self._noise(_LUCK).words(self.kernel.value(0, I32))[which], self.real)

    def _draw(self, stream: int, first: Value | int, count: int) -> None:
        """Four normals for each of `count` draws."""
        if count:
            with self.kernel.loop(count) as draw:
                for n, z in enumerate(self._noise(stream).normals(draw + first, self.real)):
                    self._normals[4 * draw + n] = z

    def _begin(self) -> None:
        row = self.kernel.value(0, I32)
        self._draw(_START, 0, -(-size(self.loop.start_normals) // 4))
        self._update(self._scope(row), self.loop.starts)
        if any(value.mentions("control") for value in self.process.start.values()):
            self._update(self._scope(row), self.loop.prelude[0])
        self._update(self._scope(row).inside({LUCK: self._luck(0)}), self.process.start)

    def _steps(self, first: Value, last: Value) -> Value:
        """Gives the last row that was reached."""
        k, process = self.kernel, self.process
        doubled, reached = k.scalar("doubled", I32) > 0, k.variable(first, varying=False)
        with k.loop(last - first) as count:
            row = reached.value = first + count
            # Noise is drawn for four steps at a time. A doubled step takes that of the two it stands for.
            single = select(doubled, 2 * row, row)
            normals = (single & 3) * self.noises
            with k.when(count.eq(0) | (single & 3).eq(0)):
                self._draw(_STEPS, (single >> 2) * self.noises, self.noises)
            with k.when(doubled), k.loop(self.noises) as n:
                pair = self._normals[normals + n] + self._normals[normals + n + self.noises]
                self._normals[normals + n] = pair * math.sqrt(0.5)
            for group in self.loop.prelude:
                self._update(self._scope(row), group)
            with k.when(self._slots[row] < self._slots[row + 1]):
                self._record(row, self._slots[row])
            advance(k, process, self._places, lambda: self._scope(row, normals))
            self.step_work = k.work(count.region)
            if process.live is not ONE:
                k.exit_if(~any_lane(self._scope(row)(process.live, BOOL) & self._wanted))
        return reached.value

    def _record(self, row: Value, slot: Value) -> None:
        record = Window(self._memory, self.registers + slot * self.features)
        self._scope(row).assign(laid_out(record, self.recorded))

    def _finish(self, row: Value, ended: Value) -> None:
        k, plant, scope = self.kernel, self.loop.plant, self._scope(row)
        *quantities, live = self.process.outcomes
        penalty = substitute(plant.ledger.penalty(), plant.given)
        # An infinite cost forbids. Between its steps a path survives with a probability, which luck decides.
        costs = [apply("abs", q) for q in quantities[: len(self.loop.terms.quantities)]]
        broken = combine(
            "or", [apply("le", -apply("log", LUCK), penalty), *(apply("eq", c, INF) for c in costs)]
        )
        defined = combine("and", [plant.ledger.finite(), *(apply("lt", c, INF) for c in (*costs, penalty))])
        fate = scope.inside({LUCK: self._luck(1)})(where(broken, BROKEN, where(defined, KEPT, UNDEFINED)))
        outcomes = k.output("outcomes", self.real)
        for position, value in enumerate([fate, scope(live), *map(scope, quantities)]):
            self._store(outcomes, self.outcomes, position, value)
        with k.when(ended):
            # After an early exit, the paths stay where they are.
            with k.loop(self._records - self._slots[row + 1]) as later:
                self._record(row, self._slots[row + 1] + later)
            self._sum(fate.eq(KEPT) & self._wanted)

    def _sum(self, kept: Value) -> None:
        """The count, sum and sum of squares of each record: over the kept paths, and over all."""
        k, entries = self.kernel, self._records * self.features
        sums, paths = k.output("sums", F64), k.output("paths", self.real)
        with k.loop(entries) as entry:
            value = self._memory[self.registers + entry]
            with k.when(any_lane(self._number < k.scalar("shown", I32))):
                self._store(paths, entries, entry, value)
            row = Window(sums, 6 * (k.task * entries + entry))
            for group, chosen in enumerate((kept, self._wanted & (abs(value) < math.inf))):
                wide = select(chosen, value.astype(F64), 0)
                for power, term in enumerate((chosen.astype(F64), wide, wide * wide)):
                    row[3 * group + power] += lane_sum(term)
