"""The learning kernel: it runs a block of paths under the controller, weighs them, and goes over them again.

The second pass sums w·∂log p/∂θ, with p the density of a path under the controller. Its plain mean is zero,
so the mean weight of the block's other paths is taken off w; then the noise vanishes as the weights even out.
If a teacher steers the paths, its mean takes the place of the noise: the controller is fitted to it.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate

from ocdsl.lowering.kernel import Scope, Window, laid_out
from ocdsl.methods.sampling.diffusion import Diffusion
from ocdsl.methods.sampling.pice.form import Form
from ocdsl.methods.sampling.pice.layers import add_products, multiply, shifted
from ocdsl.methods.sampling.pice.steered import score, shifts, steered
from ocdsl.methods.sampling.pice.sums import LADDER, Layout
from ocdsl.methods.sampling.process import DT, LUCK
from ocdsl.methods.sampling.stepping import clocked, react, update
from ocdsl.methods.sampling.sums import NO_ACTION
from ocdsl.model.arrays import reduce_all
from ocdsl.model.expr import Expr
from ocdsl.model.flat import size
from ocdsl.model.graph import INF, ONE, ZERO, apply, combine, symbol, where
from ocdsl_codegen import (
    BOOL,
    F64,
    I32,
    U32,
    U64,
    Kernel,
    Noise,
    Type,
    Value,
    any_lane,
    clamp,
    lane_min,
    lane_sum,
    maths,
    select,
    vector_lanes,
)
from ocdsl_codegen.noise import uniform

CHUNK = 16  # steps whose products are summed together; a chunk lies within one interval of time
_NEGLIGIBLE = 30  # tempered actions this far above the least have no weight
_SHAKE = 2.5  # times the noise, added to a network's teacher


class LearningKernel:
    """Builds the kernel. `Trials` supplies its arguments."""

    def __init__(
        self,
        built: Diffusion,
        form: Form,
        teacher: Sequence[Expr] | None,
        real: Type,
        lanes: int | None = None,
    ) -> None:
        self.form, self.real, self.layout, self.taught = form, real, Layout(form), teacher is not None
        self.controls = [symbol(f"learned {u.name}", "auxiliary", u.shape) for u in built.model.u]
        process = self.process = steered(built, _shaken(built, form, teacher) if teacher else self.controls)
        fresh, lesson = score(built, process.normals), []
        if teacher:
            means = zip(shifts(built, teacher), shifts(built, self.controls), strict=True)
            lesson = score(built, [taught - own for taught, own in means])
        finite = [reduce_all("all", apply("lt", apply("abs", e), INF)) for e in (*fresh, *lesson)]
        # A step's record: the inputs, the cell, the time that counts, and the derivatives.
        self.notes = [where(combine("and", [process.live, *finite]), DT, ZERO), *fresh, *lesson]
        self.inputs, self.noises = form.inputs.size, size(process.normals)
        self.record = self.inputs + 1 + size(self.notes)
        k = self.kernel = Kernel("pice", lanes or 2 * vector_lanes(real))
        self.lowering = clocked(k, real, process)
        self.chunks, self.intervals = k.input("chunks", I32), k.input("intervals", I32)
        self.normals = k.scratch("normals", real, CHUNK * self.noises)
        self.history, self.tempering = k.scratch("history", real), k.scalar("tempering", F64)
        registers = [*process.states, *process.start]
        self.memory = Window(k.scratch("memory", real, size(registers)))
        self.registers = {register: window for window, register in laid_out(self.memory, registers)}
        self.shapes = [weights.shape[1:] for weights in form.weights]
        self.weights = [k.input(f"weights {n}", real) for n in range(len(self.shapes))]
        self.transposes = [k.input(f"transpose {n}", real) for n in range(len(self.shapes))]
        # An odd stride spreads a vector over the sets of the cache.
        lengths = [*(n for shape in self.shapes for n in shape), self.noises]
        buffer = k.scratch("layers", real, (CHUNK + 1) * (sum(lengths) + 2))
        vectors = [Window(buffer, (CHUNK + 1) * n, CHUNK + 1) for n in accumulate([0, *lengths, 1])]
        *layers, self.fresh, shares, spans = vectors
        self.values, self.slopes = layers[::2], layers[1::2]
        self.shares, self.spans = Window(buffer, shares.offset), Window(buffer, spans.offset)
        self.row = Window(k.output("sums", F64), k.task * self.layout.width)
        self.row[0] = NO_ACTION
        with k.paths(k.scalar("blocks", I32)) as path:
            noise = Noise(k.scalar("seed", U64), k.scalar("stream", U32), path)
            chunks, action = self._simulate(noise)
            self._learn(chunks, *self._weigh(action))

    def _sums(self, name: str, slot: Value | int = 0) -> Window:
        return self.row.after(self.layout.offsets[name] + slot * math.prod(self.layout.shapes[name][1:]))

    @contextmanager
    def _chunks(self, count: Value) -> Iterator[tuple[Value, Value, Value]]:
        """Each one's number, first step and length."""
        with self.kernel.loop(count) as chunk:
            yield chunk, self.chunks[chunk], self.chunks[chunk + 1] - self.chunks[chunk]

    # The first pass

    def _simulate(self, noise: Noise) -> tuple[Value, Value]:
        """How many chunks the block took, and the actions."""
        k, states, starts = self.kernel, size(self.process.states), self.kernel.input("starts", self.real)
        with k.loop(states) as n:
            self.memory[n] = starts[k.task * states + n]
        luck = uniform(noise.words(k.value(-1, I32))[0], self.real)
        update(self._scope(k.value(0, I32)).inside({LUCK: luck}), self.registers, self.process.start)
        taken = k.variable(k.value(0, I32), varying=False)
        with self._chunks(self.chunks.size - 1) as (chunk, first, count):
            with k.loop((count * self.noises + 3) >> 2) as draw:
                for j, z in enumerate(noise.normals(chunk * (CHUNK * self.noises // 4) + draw, self.real)):
                    self.normals[4 * draw + j] = z
            with k.loop(count) as step:
                self._step(first + step, step, self.intervals[chunk])
            taken.value = chunk + 1
            if self.process.live is not ONE:
                k.exit_if(~any_lane(self._scope(first)(self.process.live, BOOL)))
        return taken.value, self._scope(self.lowering.rows - 1)(self.process.action).astype(F64)

    def _scope(self, row: Value, step: Value | int = 0) -> Scope:
        normals = laid_out(Window(self.normals, step * self.noises), self.process.normals)
        windows = (*normals, *laid_out(self.slopes[-1], self.controls))
        return self.lowering.scope({**self.registers, **{e: window for window, e in windows}}, row)

    def _step(self, row: Value, step: Value, interval: Value) -> None:
        k, record = self.kernel, Window(self.history, row * self.record)
        self._scope(row).assign(laid_out(record, [self.form.inputs, self.form.cell]))
        last = self._forward(record, 0)
        weights = Window(self.weights[-1], self._slot(record, interval) * math.prod(self.shapes[-1]))
        multiply(k, last, self.shapes[-1][0], weights, self.noises, self.slopes[-1])
        updates = [(self.registers[register], value) for register, value in self.process.step.items()]
        self._scope(row, step).assign([*laid_out(record.after(self.inputs + 1), self.notes), *updates])
        react(k, self.process.events, self.registers, lambda: self._scope(row, step))

    def _slot(self, record: Window, interval: Value) -> Value:
        cells = self.form.cells
        return (
            interval * cells + clamp(record[self.inputs].astype(I32), 0, cells - 1) if cells > 1 else interval
        )

    def _forward(self, values: Window, step: Value | int) -> Window:
        """Through the tanh layers, to the inputs of the last one."""
        for n, (inputs, outputs) in enumerate(self.shapes[:-1]):
            following = shifted(self.values[n + 1], step)
            multiply(self.kernel, values, inputs, Window(self.weights[n]), outputs, following.after(1))
            following[0], values = 1, following
            with self.kernel.loop(outputs) as j:
                values[j + 1] = maths.tanh(values[j + 1])
        return values

    def _weigh(self, action: Value) -> tuple[Value, Value]:
        """Each path's weight, and the mean of the others'."""
        k, rates, head = self.kernel, self.kernel.input("rates", F64), len(self.layout.rates)
        survives = action < NO_ACTION
        action = select(survives, maths.maximum(action, -NO_ACTION), NO_ACTION)
        before = self.row[0]
        least = self.row[0] = maths.minimum(lane_min(action), before)
        with k.when((least < before) & (before < NO_ACTION)):
            with k.spread(head) as column:
                self.row[column] *= maths.exp(rates[column] * (least - before))
            with k.spread(self.layout.width - head) as column:
                self.row[column + head] *= maths.exp(self.tempering * (least - before))

        def weight(rate: Value) -> Value:
            excess = rate * (action - least)
            return select(
                survives & (excess < _NEGLIGIBLE), maths.exp(-maths.minimum(excess, _NEGLIGIBLE)), 0
            )

        self._sums("paths")[0] += k.lanes
        self._sums("survivors")[0] += lane_sum(survives.astype(F64))
        self._sums("action")[0] += lane_sum(select(survives, action, 0))
        with k.loop(len(LADDER)) as rung:
            w = weight(rates[rung + self.layout.offsets["w"]])
            self._sums("w")[rung] += lane_sum(w)
            self._sums("ww")[rung] += lane_sum(w * w)
        w = weight(self.tempering)
        self._sums("weight")[0] += lane_sum(w)
        return w.astype(self.real), ((lane_sum(w) - w) / (k.lanes - 1)).astype(self.real)

    # The second pass

    def _learn(self, chunks: Value, weight: Value, baseline: Value) -> None:
        k, m = self.kernel, self.noises
        with self._chunks(chunks) as (chunk, first, count):
            interval, time = self.intervals[chunk], k.variable(k.value(0, self.real))
            with k.loop(count) as step:
                record = Window(self.history, (first + step) * self.record)
                self._recall(record, step, weight, baseline)
                time.value += self.spans[step]
                self._forward(shifted(self.values[0], step), step)
                self._backward(step)
                if self.form.cells > 1:
                    self._add_to_cell(self._slot(record, interval), step)
            self._sums("time", interval)[0] += lane_sum(time.value).astype(F64)
            # The metric changes slowly, and with many controls it is costly, so one step stands for a chunk.
            fresh, one = (self.fresh, m), k.value(1, I32)
            self._sums("metric time", interval)[0] += lane_sum(self.spans[0]).astype(F64)
            add_products(k, self._sums("metric", interval), fresh, fresh, one, weights=self.shares)
            if self.form.cells == 1:
                self._add_to_layers(interval, count)

    def _recall(self, record: Window, step: Value, weight: Value, baseline: Value) -> None:
        """Puts a step's inputs before the first layer, and its weighted derivative behind the last."""
        k, notes = self.kernel, record.after(self.inputs + 1)
        # On a path that runs away the baseline would add huge terms. Dropping it there leaves the mean zero.
        usual = k.variable(k.value(True, BOOL))
        reach = k.input("reach", self.real)
        for i in k.each(self.inputs):
            usual.value &= abs(record[i]) < reach[i]
        baseline = select(usual.value, baseline, 0)
        counts = (notes[0] > 0) & (weight + baseline > 0)
        # The curvature is the mean of that under the controller and that under the weights.
        share = select(counts, (weight + baseline) * 0.5, 0)
        self.shares[step], self.spans[step] = share, share * notes[0]
        for i in k.each(self.inputs):
            shifted(self.values[0], step)[i] = select(counts, record[i], 0)
        for j in k.each(self.noises):
            fresh = shifted(self.fresh, step)[j] = select(counts, notes[j + 1], 0)
            shifted(self.slopes[-1], step)[j] = (
                weight * select(counts, notes[j + (1 + self.noises)], 0)
                if self.taught
                else (weight - baseline) * fresh
            )

    def _backward(self, step: Value) -> None:
        for n, (inputs, outputs) in reversed(list(enumerate(self.shapes))[1:]):
            later, earlier = shifted(self.slopes[n], step), shifted(self.slopes[n - 1], step)
            multiply(self.kernel, later, outputs, Window(self.transposes[n]), inputs - 1, earlier)
            with self.kernel.loop(inputs - 1) as i:
                value = shifted(self.values[n], step)[i + 1]
                earlier[i] *= 1 - value * value

    def _add_to_layers(self, interval: Value, count: Value) -> None:
        k = self.kernel
        for n, (inputs, outputs) in enumerate(self.shapes):
            values, slopes = (self.values[n], inputs), (self.slopes[n], outputs)
            add_products(k, self._sums(f"slope {n}", interval), values, slopes, count)
            if not self.form.hidden:
                add_products(
                    k, self._sums(f"inputs {n}", interval), values, values, count, weights=self.spans
                )
                continue
            # A network's curvature is only a guide to the step, so a sample of it will do.
            with k.when(k.scalar("curved", I32).ne(0)):
                few, inner = (count + 3) >> 2, self._sums(f"inputs {n}")
                add_products(k, inner, values, values, few, weights=self.spans, stride=4)
                add_products(k, self._sums(f"outputs {n}"), slopes, slopes, few, stride=4)

    def _add_to_cell(self, slot: Value, step: Value) -> None:
        """Paths in one block may share a cell, so they take turns."""
        k, m, slopes = self.kernel, self.noises, shifted(self.slopes[-1], step)
        spill = Window(k.output("spill", F64), k.task * (k.lanes * (m + 2)))
        own = spill.after(k.lane * (m + 2))
        own[0], own[1] = slot.astype(F64), self.spans[step].astype(F64)
        for j in k.each(m):
            own[j + 2] = slopes[j].astype(F64)
        with k.loop(k.lanes) as lane:
            turn = spill.after(lane * (m + 2))
            place = turn[0].astype(I32)
            self._sums("inputs 0", place)[0] += turn[1]
            for j in k.each(m):
                self._sums("slope 0", place)[j] += turn[j + 2]


def _shaken(built: Diffusion, form: Form, teacher: Sequence[Expr]) -> Sequence[Expr]:
    """A network must also be shown the way back from its own mistakes."""
    if not form.hidden or built.model.constraints or built.process.live is not ONE:
        return teacher
    kicks = (control - passive for control, passive in zip(built.controls, built.passive, strict=True))
    return [control + _SHAKE * kick for control, kick in zip(teacher, kicks, strict=True)]
