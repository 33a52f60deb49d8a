"""The rollout kernel: it runs a Process on blocks of paths, and keeps only weighted sums.

Each path's noise drives up to four tracks. Track 0 is the path. Track 1 is its twin, whose first increment
has the other sign: their difference gives the control with a variance that does not grow as the step
shrinks. Tracks 2 and 3 are the same pair with steps twice as long, and show the bias.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from ocdsl.lowering.kernel import Scope, Window, laid_out
from ocdsl.methods.sampling.process import DT, LUCK, Process
from ocdsl.methods.sampling.steering import Steering
from ocdsl.methods.sampling.stepping import advance, clocked, update
from ocdsl.methods.sampling.sums import NO_ACTION, Layout
from ocdsl.model.expr import Expr
from ocdsl.model.flat import size
from ocdsl.model.graph import ONE, apply, symbol
from ocdsl_codegen import (
    BOOL,
    F64,
    I32,
    I64,
    U32,
    U64,
    Kernel,
    Noise,
    Type,
    Value,
    any_lane,
    lane_min,
    lane_sum,
    maths,
    select,
    vector_lanes,
)
from ocdsl_codegen.noise import uniform

TRACKS = 4


class RolloutKernel:
    """Builds the kernel. `Rollouts` supplies its arguments."""

    def __init__(self, process: Process, real: Type, lanes: int | None = None) -> None:
        self.process, self.real = process, real
        self.registers = [*process.states, *process.start]
        self.noises, self.controls = size(process.normals), size(process.kick)
        # A record ends with sums for a guide to learn from: hint·fresh, hint·hint, and fresh·√dt.
        self.features = size([*process.observed, *process.integrands]) + 2 + self.noises
        self.layout = Layout(self.controls, size(process.outcomes))
        # Noise is drawn for a chunk of steps at a time: no normal is wasted, and all stay in the first cache.
        self.chunk = 16 if self.noises <= 2 else 8 if self.noises <= 4 else 4
        # A step is one long chain of dependent operations. Several vectors side by side hide its latency.
        vectors = 4 if size(process.states) <= 8 else 2
        k = self.kernel = Kernel("rollout", lanes or vectors * vector_lanes(real))
        self.lowering = clocked(k, real, process)
        self.tracks, self.steps, self.records = (
            k.scalar(name, I32) for name in ("tracks", "steps", "records")
        )
        self.seed, self.slots = k.scalar("seed", U64), k.input("slots", I32)
        self.starts, self.chunks = k.input("starts", real), k.input("chunks", I32)
        self.ranges = k.input("ranges", I64)
        # One more step's worth holds the normals after steering.
        self.normals = k.scratch("normals", real, (self.chunk + 1) * self.noises)
        self.steering = Steering(k, real, process)
        self.memory = k.scratch("memory", real, TRACKS * size(self.registers))
        self.kicks = k.scratch("kicks", real, TRACKS * self.controls)
        self.history = k.scratch("history", real)
        self.weights = k.scratch("weights", F64, TRACKS)
        self.row = Window(
            k.output("sums", F64), k.task * (self.layout.records + 2 * self.records * self.features)
        )
        self.step_work = 0
        self._task()

    def _task(self) -> None:
        k = self.kernel
        ranges = Window(self.ranges, 2 * k.task)
        self.row[0] = self.row[1] = NO_ACTION
        with k.paths(k.scalar("blocks", I32)) as number:
            path = number + ranges[0]
            wanted = path < ranges[1]
            k.exit_if(~any_lane(wanted))
            self._simulate(path, wanted)
            self._finish(path, wanted)
            self._weigh()
            with k.when(self.tracks > 1):
                self._add_pairs()
            self._add_records(path, wanted)

    # Simulating

    def _scope(self, track: Value | int, row: Value, normals: Value | int = 0) -> Scope:
        noise = laid_out(Window(self.normals, normals * self.noises), self.process.normals)
        bindings: dict[Expr, Value | Window] = {
            **self._registers(track),
            **{z: window for window, z in noise},
        }
        return self.lowering.scope(bindings, row)

    def _registers(self, track: Value | int) -> dict[Expr, Window]:
        return {
            r: window
            for window, r in laid_out(Window(self.memory, track * size(self.registers)), self.registers)
        }

    def _row(self, track: Value, fine_steps: Value) -> Value:
        """The schedule holds the fine steps, then the coarse ones."""
        return select(track < 2, fine_steps, self.steps + (fine_steps >> 1))

    def _simulate(self, path: Value, wanted: Value) -> None:
        k, noise = self.kernel, Noise(self.seed, self.kernel.value(0, U32), path)
        with k.loop(self.records * self.features) as entry:
            self.history[entry] = 0
        self.taken = k.variable(k.value(0, I32), varying=False)
        words = Noise(self.seed, k.value(1, U32), path).words(k.value(0, I32))
        self.steering.draw(uniform(words[1], F64), self.tracks)
        with k.loop(self.chunks.size - 1) as chunk:
            first, count = self.chunks[chunk], self.chunks[chunk + 1] - self.chunks[chunk]
            with k.loop((count * self.noises + 3) >> 2) as draw:
                for n, z in enumerate(
                    noise.normals(chunk * (self.chunk * self.noises // 4) + draw, self.real)
                ):
                    self.normals[4 * draw + n] = z
            going = k.variable(k.value(False, BOOL), varying=False)
            with k.loop(self.tracks) as track:
                row = self._row(track, first)
                with k.when(track.eq(2)):
                    self._pair_normals(count >> 1)
                with k.when(chunk.eq(0)):
                    self._begin(track, row, uniform(words[0], self.real))
                with k.loop(select(track < 2, count, count >> 1)) as step:
                    self._step(track, row + step, step, (chunk + step).eq(0))
                with k.when(chunk.eq(0)), k.loop(self.noises) as entry:  # for the twin, and back
                    self.normals[entry] = -self.normals[entry]
                going.value |= any_lane(self._scope(track, row)(self.process.live, BOOL) & wanted)
            self.taken.value = first + count
            if self.process.live is not ONE:
                k.exit_if(~going.value)

    def _pair_normals(self, pairs: Value) -> None:
        with self.kernel.loop(pairs) as pair, self.kernel.loop(self.noises) as n:
            a, b = (self.normals[(2 * pair + half) * self.noises + n] for half in (0, 1))
            self.normals[pair * self.noises + n] = (a + b) * math.sqrt(0.5)

    def _begin(self, track: Value, row: Value, luck: Value) -> None:
        k, states = self.kernel, size(self.process.states)
        with k.loop(states) as n:
            self.memory[track * size(self.registers) + n] = self.starts[k.task * states + n]
        update(self._scope(track, row).inside({LUCK: luck}), self._registers(track), self.process.start)

    def _step(self, track: Value, row: Value, step: Value, first: Value) -> None:
        k, process, steered = self.kernel, self.process, self.steering.routes > 0
        region, drawn = step.region, Window(self.normals, step * self.noises)
        with k.when(steered):
            x, pushed = (
                self._registers(track)[process.states[0]],
                Window(self.normals, self.chunk * self.noises),
            )
            self.steering.steer(track, row, self._scope(track, row), x, drawn, pushed)
        step = select(steered, self.chunk, step)
        with k.when(first):
            kicks = laid_out(Window(self.kicks, track * self.controls), process.kick)
            self._scope(track, row, step).assign(kicks)
        with self._recording(track, row) as record:
            with k.when(steered):
                self._record_steering(self._scope(track, row), record.after(self.features - self.noises - 2))
            pairs = list(laid_out(record.after(size(process.observed)), process.integrands))
            so_far = {symbol(f"sum {n}", "auxiliary", e.shape): window for n, (window, e) in enumerate(pairs)}
            scope = self._scope(track, row, step).inside(so_far)
            scope.assign((window, total + e) for total, (window, e) in zip(so_far, pairs, strict=True))
        advance(k, process, self._registers(track), lambda: self._scope(track, row, step))
        with self._recording(track, row) as record:
            self._scope(track, row).assign(laid_out(record, process.observed))
        self.step_work = k.work(region)

    def _record_steering(self, scope: Scope, record: Window) -> None:
        root, steering = scope(self.process.live * apply("sqrt", DT)), self.steering
        for j in self.kernel.each(self.noises):
            fresh, hint = steering.fresh[j], steering.hint[j]
            record[0] += hint * fresh
            record[1] += hint * hint
            record[j + 2] += root * fresh

    @contextmanager
    def _recording(self, track: Value, row: Value) -> Iterator[Window]:
        with self.kernel.when(track.eq(0) & (self.records > 0)):
            yield Window(self.history, self.slots[row] * self.features)

    # Summing

    def _add(self, name: str, values: Value, position: Value | int = 0) -> None:
        self.row[self.layout.offsets[name] + position] += lane_sum(values)

    def _finish(self, path: Value, wanted: Value) -> None:
        """Leaves each track's action in `weights`, and the outcomes of the path in `outcomes`."""
        k = self.kernel
        undefined, ends = k.output("undefined", I64), k.output("ends", F64)
        self.outcomes = self.lowering.temporary(size(self.process.outcomes))
        with k.loop(self.tracks) as track:
            scope = self._scope(track, self._row(track, self.steps - 1))
            steered = k.variable(scope(self.process.action).astype(F64))
            with k.when(self.steering.routes > 0):
                steered.value += self.steering.log_density(track)
            action = steered.value
            lost = wanted & maths.isnan(action)
            self.weights[track] = select(
                wanted & (action < NO_ACTION), maths.maximum(action, -NO_ACTION), math.inf
            )
            with k.when(track.eq(0)):
                scope.assign(laid_out(self.outcomes, self.process.outcomes))
                with k.when(ends.size > 1):
                    place = select(wanted, 2 * (path - self.ranges[0]).astype(I32), -2)
                    ends[place], ends[place + 1] = self.weights[0], self.steering.route.astype(F64)
                with k.when(any_lane(lost)):
                    self._add("undefined", lost.astype(F64))
                    undefined[k.task] = lane_min(select(lost, path, 2**62))
        self._add("paths", wanted.astype(F64))
        self._add("steps", select(wanted, self.taken.value.astype(F64), 0))

    def _weigh(self) -> None:
        """Turns the actions into weights, and rescales the sums if one is the least so far."""
        k, before = self.kernel, (self.row[0], self.row[1])
        with k.loop(self.tracks) as track:
            least = lane_min(self.weights[track])
            self.row[track >> 1] = maths.minimum(least, self.row[track >> 1])
        fine, coarse = (self.row[level] - before[level] for level in (0, 1))
        with k.when((fine < 0) | (coarse < 0)):
            powers, factors = k.input("powers", F64), (maths.exp(fine), maths.exp(coarse))
            with k.spread(self.layout.records - 2) as column:
                a, b = powers[column], powers[column + (self.layout.records - 2)]
                self.row[column + 2] *= _small_power(factors[0], a) * _small_power(factors[1], b)
            with k.spread(2 * self.records * self.features) as column:
                self.row[column + self.layout.records] *= factors[0]
        with k.loop(self.tracks) as track:
            excess = self.weights[track] - self.row[track >> 1]
            # Smaller weights change no sum, and their squares would be subnormal, which is slow.
            self.weights[track] = select(excess < 300, maths.exp(-maths.minimum(excess, 300)), 0)
        own = self.weights[0]
        self._add("own", own)
        self._add("own squared", own * own)
        with k.loop(size(self.process.outcomes)) as n:
            self._add("outcomes", _weighted(own, self.outcomes[n]), n)

    def _add_pairs(self) -> None:
        means = []
        for track, (w, g) in ((0, "wg"), (2, "vh")):
            path, twin = self.weights[track], self.weights[track + 1]
            means.append((path + twin) * 0.5)
            self._add(w, means[-1])
            self._add(w + w, means[-1] * means[-1])
            with self.kernel.loop(self.controls) as n:
                kicks = (self.kicks[(track + side) * self.controls + n] for side in (0, 1))
                odd = (_weighted(path, next(kicks)) + _weighted(twin, next(kicks))) * 0.5
                for name, value in ((g, odd), (g + g, odd * odd), (g + w, odd * means[-1])):
                    self._add(name, value, n)
        self._add("wv", means[0] * means[1])

    def _add_records(self, path: Value, wanted: Value) -> None:
        k, own, entries = self.kernel, self.weights[0], self.records * self.features
        # After an early exit, the paths stay where they are.
        last = self.slots[self.taken.value - 1]
        with k.loop(self.records - 1 - last) as later, k.loop(size(self.process.observed)) as n:
            self.history[(last + 1 + later) * self.features + n] = self.history[last * self.features + n]
        with k.loop(entries) as entry:
            value = select(own > 0, self.history[entry].astype(F64), 0)
            self.row[self.layout.records + entry] += lane_sum(own * value)
            self.row[self.layout.records + entries + entry] += lane_sum(own * value * value)
        paths, first = k.output("paths", self.real), self.ranges[0]
        with k.loop(select(paths.size > 1, entries, 0)) as entry:
            paths[select(wanted, (path - first).astype(I32) * entries + entry, -1)] = self.history[entry]


def _weighted(weight: Value, value: Value) -> Value:
    """Zero for a path of no weight, whatever became of it."""
    return select(weight.eq(0), 0, weight * value.astype(F64))


def _small_power(x: Value, power: Value) -> Value:
    return select(power > 0, x, 1) * select(power > 1, x, 1)
