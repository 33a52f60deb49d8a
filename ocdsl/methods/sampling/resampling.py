"""A particle smoother, for posteriors with more modes than a guide can hold (Gordon, Salmond and Smith 1993).

A task is an island of particles that moves under the prior, is resampled at each recorded time, and at the
end is traced back through its ancestors. Islands are independent, so their spread gives the errors.
"""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from ocdsl.lowering.kernel import Scope, Window, laid_out
from ocdsl.methods.sampling.evidence import Evidence
from ocdsl.methods.sampling.grid import Grid
from ocdsl.methods.sampling.launches import Setting
from ocdsl.methods.sampling.process import LUCK, TINY, clock
from ocdsl.methods.sampling.stepping import advance, clocked, update
from ocdsl.model.evaluate import Evaluator
from ocdsl.model.expr import Array
from ocdsl.model.flat import size
from ocdsl_codegen import (
    F64,
    I32,
    I64,
    U32,
    U64,
    Compiled,
    Kernel,
    Noise,
    Type,
    Value,
    compile_kernel,
    lane_min,
    lane_sum,
    maths,
    select,
    vector_lanes,
)
from ocdsl_codegen.launch import available_threads
from ocdsl_codegen.noise import uniform

ISLANDS = 32
_MOST_BYTES = 2**30  # of the islands that run together
_NEVER = 1e300
_RESAMPLING_WORK, _NORMAL_WORK = 600, 35  # operations on one lane


@dataclass(frozen=True)
class Islands:
    actions: Array  # minus each one's log evidence
    moments: Array  # by island: the means of what is observed at each edge, and then of its square
    work: float

    @property
    def weights(self) -> Array:
        weights = np.exp(self.actions.min() - self.actions)
        return np.asarray(weights / weights.sum())

    @property
    def action(self) -> float:
        return float(self.actions.min() - np.log(np.exp(self.actions.min() - self.actions).mean()))

    @property
    def standard_error(self) -> float:
        return float(self.weights.std(ddof=1) * math.sqrt(ISLANDS))


def most_particles(built: Evidence, records: int) -> int:
    return _MOST_BYTES // (8 * (records + 4) * (size(built.process.observed) + 2))


def resample(
    built: Evidence, setting: Setting, grid: Grid, edges: NDArray[np.intp], start: Array, count: int
) -> Islands:
    """With at least `count` particles an island."""
    shape, kernel = _compiled(built, setting.real)
    count = -(-count // shape.kernel.lanes) * shape.kernel.lanes
    records, params = len(edges) - 1, {**setting.params, TINY: np.sqrt(np.finfo(setting.real).eps)}
    rows = Evaluator({**params, **clock(built.process.time, grid.times[:-1], grid.times[1:])})
    together = min(setting.threads or available_threads(), max(1, most_particles(built, records) // count))
    kernel = kernel.given(
        shape.lowering.arguments(Evaluator(params), rows)
        | {"edges": edges, "start": start, "count": count, "seed": setting.run.seed}
        | {"cloud": np.empty((together, 2, shape.registers + 1, count))}
        | {"history": np.empty((together, records, shape.features, count), setting.real)}
        | {"parents": np.empty((together, records, count), np.int32), "weights": np.empty((together, count))}
    )
    results = np.zeros((ISLANDS, 1 + 2 * records * shape.features))
    for first in range(0, ISLANDS, together):
        setting.run.progress(f"resampling {count:,} particles", first, ISLANDS)
        batch = results[first : first + together]
        # Other grids and sizes get other noise, so that their answers are independent.
        kernel(
            len(batch), {"first": ISLANDS * (grid.steps + count) + first, "results": batch}, setting.threads
        )
    step_work = shape.step_work + _NORMAL_WORK * size(built.process.normals)
    work = ISLANDS * count * (grid.steps * step_work + records * _RESAMPLING_WORK)
    return Islands(results[:, 0], results[:, 1:].reshape(ISLANDS, 2, records, -1) / count, work)


@lru_cache(maxsize=8)
def _compiled(built: Evidence, real: Type) -> tuple["_IslandKernel", Compiled]:
    shape = _IslandKernel(built, real)
    return shape, compile_kernel(shape.kernel)


class _IslandKernel:
    def __init__(self, built: Evidence, real: Type) -> None:
        self.built, self.process, self.real = built, built.process, real
        process, k = self.process, Kernel("island", 2 * vector_lanes(real))
        self.kernel, self.lowering = k, clocked(k, real, process)
        registers, self.noises = [*process.states, *process.start], size(process.normals)
        self.registers, self.features, self.step_work = size(registers), size(process.observed), 0
        self.memory, self.normals = (
            k.scratch("memory", real, self.registers),
            k.scratch("normals", real, 4 * self.noises),
        )
        self.places = {r: window for window, r in laid_out(Window(self.memory), registers)}
        self.count, self.edges = k.scalar("count", I32), k.input("edges", I32)
        self.blocks, self.records = self.count >> (k.lanes.bit_length() - 1), self.edges.size - 1
        self.seed, self.island = k.scalar("seed", U64), k.scalar("first", I64) + k.task.astype(I64)

        def own(name: str, type: Type, rows: Value | int) -> Window:
            return Window(k.output(name, type), k.task * rows * self.count)

        # Two generations of registers, each with the action that its particle has been weighed by.
        self.cloud, self.weights = own("cloud", F64, 2 * (self.registers + 1)), own("weights", F64, 1)
        self.history, self.parents = (
            own("history", real, self.records * self.features),
            own("parents", I32, self.records),
        )
        self.results = Window(k.output("results", F64), k.task * (1 + 2 * self.records * self.features))
        self.start = k.input("start", real)
        with k.loop(self.records) as record:
            self._choose(record, self._weigh(self._move(record)))
        self._trace()

    def _scope(self, row: Value, normals: Value | int = 0) -> Scope:
        drawn = {z: window for window, z in laid_out(Window(self.normals, normals), self.process.normals)}
        return self.lowering.scope({**self.places, **drawn}, row)

    def _generation(self, record: Value, particle: Value) -> Window:
        first = self.cloud.after((record & 1) * (self.registers + 1) * self.count + particle)
        return Window(first.array, first.offset, self.count)

    def _move(self, record: Value) -> Value:
        """Each particle goes on from its parent. Gives the least of the actions that they gain."""
        k, process, first, last = self.kernel, self.process, self.edges[record], self.edges[record + 1]
        least = k.variable(k.value(_NEVER, F64), varying=False)
        with k.loop(self.blocks) as block:
            particle = block * k.lanes + k.lane
            noise = Noise(self.seed, record.astype(U32), (self.island << 32) + particle.astype(I64))
            before = k.variable(k.value(0, F64))
            with k.when(record.eq(0)):
                for i in k.each(size(process.states)):
                    self.memory[i] = self.start[i]
                luck = uniform(noise.words(k.value(-1, I32))[0], self.real)
                update(self._scope(first).inside({LUCK: luck}), self.places, process.start)
            with k.when(record > 0):
                parent = self._generation(record - 1, self.parents[(record - 1) * self.count + particle])
                for i in k.each(self.registers):
                    self.memory[i] = parent[i].astype(self.real)
                before.value = parent[self.registers]
            with k.loop(last - first) as step:
                with (
                    k.when((step & 3).eq(0)),
                    k.loop((maths.minimum(last - first - step, 4) * self.noises + 3) >> 2) as draw,
                ):
                    for n, z in enumerate(noise.normals((step >> 2) * self.noises + draw, self.real)):
                        self.normals[4 * draw + n] = z
                advance(k, process, self.places, lambda: self._scope(first + step, (step & 3) * self.noises))
                self.step_work = k.work(step.region)
            scope, child = self._scope(last - 1), self._generation(record, particle)
            action = select(
                record.eq(self.records - 1), scope(process.action), scope(self.built.so_far)
            ).astype(F64)
            for i in k.each(self.registers):
                child[i] = self.memory[i].astype(F64)
            child[self.registers] = action
            observed = self.history.after(record * self.features * self.count + particle)
            scope.assign(laid_out(Window(observed.array, observed.offset, self.count), process.observed))
            gain = self.weights[particle] = select(
                action - before.value < _NEVER, action - before.value, _NEVER
            )
            least.value = maths.minimum(lane_min(gain), least.value)
        return least.value

    def _weigh(self, least: Value) -> Value:
        """Gives the sum of the weights."""
        k = self.kernel
        total = k.variable(k.value(0, F64), varying=False)
        with k.loop(self.blocks) as block:
            particle = block * k.lanes + k.lane
            weight = self.weights[particle] = maths.exp(least - self.weights[particle])
            total.value += lane_sum(weight)
        self.results[0] += least - maths.log(total.value / self.count.astype(F64))
        return total.value

    def _choose(self, record: Value, total: Value) -> None:
        """Systematic resampling. Each particle marks its first child, and the later ones copy that mark."""
        k, parents = self.kernel, self.parents.after(record * self.count)
        word = Noise(self.seed, record.astype(U32), self.island << 32).words(k.value(-2, I32))[0]
        reached, scale = k.variable(uniform(word, F64), varying=False), self.count.astype(F64) / total
        with k.loop(self.count) as particle:
            parents[particle] = 0
        with k.loop(self.count) as particle:
            child = reached.value.astype(I32)
            parents.array[select(child < self.count, parents.offset + child, -1)] = particle
            reached.value += self.weights[particle] * scale
        latest = k.variable(k.value(0, I32), varying=False)
        with k.loop(self.count) as child:
            latest.value = parents[child] = select(
                parents[child] > latest.value, parents[child], latest.value
            )

    def _trace(self) -> None:
        k, entries = self.kernel, self.records * self.features
        with k.loop(self.blocks) as block:
            particle = k.variable(block * k.lanes + k.lane)
            with k.loop(self.records) as back:
                record = self.records - 1 - back
                particle.value = self.parents[record * self.count + particle.value]
                for i in k.each(self.features):
                    entry = record * self.features + i
                    value = self.history[entry * self.count + particle.value].astype(F64)
                    self.results[1 + entry] += lane_sum(value)
                    self.results[1 + entries + entry] += lane_sum(value * value)
