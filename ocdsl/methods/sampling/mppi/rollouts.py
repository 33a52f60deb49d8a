"""The first kernel of an update: it shifts the plan, samples around it and keeps weighted sums.

Paths come in pairs, with opposite noise on the controls. That halves the drawing, and the update, which is
the difference of their weights times the noise, vanishes at an optimum instead of jittering around it.
If the model has noise of its own, a pair shares it with a third path that follows the plan, and costs count
from that path's: luck then earns no weight.
"""

import math

import numpy as np

from ocdsl.lowering.kernel import Scope, Window, laid_out
from ocdsl.methods.sampling.mppi.maps import unsearched
from ocdsl.methods.sampling.mppi.memory import Dial, Layout, Mode, Sum
from ocdsl.methods.sampling.mppi.scope import NUMBER, Task
from ocdsl.methods.sampling.process import LUCK
from ocdsl.methods.sampling.stepping import advance, clocked, update
from ocdsl.model.expr import Expr
from ocdsl.model.flat import size
from ocdsl.model.graph import NAN, ONE, ZERO, apply, substitute, where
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
    clamp,
    lane_min,
    lane_sum,
    maths,
    select,
    vector_lanes,
)
from ocdsl_codegen.noise import uniform

# One pair in eight searches at half of sigma, to show whether that would be better, and one scouts at the
# full reach, however narrow sigma has become.
_ROLES, _CAUTIOUS, _SCOUT = 8, 3, 7
_LEAN = 0.05  # of a pair towards its first path, or a plan would stay for ever on a symmetric ridge
_NEGLIGIBLE = 30  # a cost this many temperatures above the least has no weight
_RESCUE = 2.3  # temperatures gained by surviving where the plan does not; about what the best tenth gain


def weight(excess: Value, coldness: Value) -> Value:
    """exp(-excess·coldness), or 0 where that is negligible or not a number."""
    action = excess * coldness
    counts = action < _NEGLIGIBLE
    return select(counts, maths.exp(-select(counts, action, 0)), 0)


def coldness(mode: Value, temperature: Value, real: Type) -> Value:
    """The inverse temperature. A repair counts in steps lived."""
    inverse = maths.minimum(1 / temperature, float(np.finfo(real).max) / 2)
    return select(mode.eq(Mode.REPAIR), 2, inverse).astype(real)


def _role(pair: Value) -> Value:
    return pair & (_ROLES - 1)


class RolloutsKernel:
    def __init__(self, task: Task, real: Type, lanes: int | None = None) -> None:
        self.task, self.real = task, real
        plain = task.plant.process
        process = self.process = plain.rewritten(task.timing() | unsearched(task.model, plain.step.values()))
        self.registers = [*process.states, *process.start]
        self.levers, self.noises = size(task.levers), size(process.normals)
        self.layout = Layout(size(process.states), self.levers)
        self.tracks = 3 if self.noises else 2
        # Several vectors side by side hide the latency of a step.
        k = self.kernel = Kernel(
            "mppi_rollouts", lanes or (4 if size(process.states) <= 8 else 2) * vector_lanes(real)
        )
        self.lowering = clocked(k, real, process, NUMBER)
        self.memory, self.seed = k.input("memory", F64), k.scalar("seed", U64)
        self.row = Window(k.output("sums", F64), k.task * k.scalar("width", I32))
        self.pilot, self.trace = k.output("pilot", real), k.output("trace", real)
        # One step of zeros goes before the search's noise, for its filter to start from.
        self.kicks, self.normals = k.scratch("kicks", real), k.scratch("normals", real)
        self.values = k.scratch("values", real, size(self.registers) + self.levers)
        self.results = k.scratch("results", real, 3 * self.tracks)  # cost, penalty and steps lived
        self.steps, self.mode = self.memory[Dial.STEPS].astype(I32), self.memory[Dial.MODE]
        self.entries = self.steps * self.levers
        self.noise_sums, self.plan = self.row.after(len(Sum)), self.row.after(len(Sum) + self.entries)
        self.step_work = 0
        self._task()

    def _task(self) -> None:
        k, pairs = self.kernel, self.kernel.scalar("pairs", I64)
        self._shift()
        with k.spread(len(Sum) + self.entries) as entry:
            self.row[entry] = 0
        self.row[Sum.LEAST] = float(np.finfo(self.real).max)
        for j in k.each(self.levers):
            self.kicks[j] = 0
        with k.paths(k.scalar("blocks", I32)) as pair:
            wanted = pair < pairs
            k.exit_if(~any_lane(wanted))
            first = 3 * self.memory[Dial.ROUND].astype(I64)
            streams = [Noise(self.seed, (first + n).astype(U32), pair) for n in range(3)]
            energy = self._draw_kicks(streams[0], _role(pair))
            self._draw_normals(streams[1])
            luck = select(
                self.mode.eq(Mode.TRACE), 0.5, uniform(streams[2].words(k.value(0, I32))[0], self.real)
            )
            with k.loop(self.tracks) as track:
                self._simulate(track, luck, pair)
            self._add(pair, wanted, self._costs(energy))

    def _shift(self) -> None:
        """The last plan at the times of this one. Its last control is held."""
        k, last = self.kernel, self.memory[Dial.HELD] - 1
        held = Window(self.memory, self.layout.plan)
        with k.spread(self.steps) as step:
            place = clamp(self.memory[Dial.SHIFT] + step.astype(F64) * self.memory[Dial.STRETCH], 0, last)
            before, after = (f(place).astype(I32) * self.levers for f in (maths.floor, maths.ceil))
            for j in k.each(self.levers):
                change = (held[after + j] - held[before + j]) * (place - maths.floor(place))
                self.plan[step * self.levers + j] = held[before + j] + change

    def _draw_kicks(self, noise: Noise, role: Value) -> Value:
        """The search's noise in units of the reach, and half the sum of its squares."""
        k, correlation = self.kernel, self._real(Dial.CORRELATION)
        width = self._real(Dial.FOCUS)
        varied = select(role.eq(_SCOUT), 1, select(role.eq(_CAUTIOUS), width * 0.5, width))
        width = select(self.mode.eq(Mode.TRACE), 0, select(self.memory[Dial.ADAPTS] > 0, varied, width))
        fresh = maths.sqrt(1 - correlation * correlation)
        spared = self.memory[Dial.SPARED].astype(I32) * self.levers
        squares = k.variable(k.value(0, self.real))
        with k.loop((self.entries + 3) >> 2) as draw:
            for n, z in enumerate(noise.normals(draw, self.real)):
                entry = 4 * draw + n
                gain = select(entry < spared, 0, select(entry < spared + self.levers, 1, fresh))
                kick = correlation * self.kicks[entry] + gain * (width * z)
                self.kicks[entry + self.levers] = kick
                if self.task.natural:
                    squares.value += select(entry < self.entries, kick * kick, 0)
        return squares.value * 0.5

    def _draw_normals(self, noise: Noise) -> None:
        if self.noises:
            with self.kernel.loop((self.steps * self.noises + 3) >> 2) as draw:
                for n, z in enumerate(noise.normals(draw, self.real)):
                    self.normals[4 * draw + n] = select(self.mode.eq(Mode.TRACE), 0, z)

    def _real(self, place: Value | int) -> Value:
        return self.memory[place].astype(self.real)

    def _windows(self) -> dict[Expr, Window]:
        return {r: w for w, r in laid_out(Window(self.values), [*self.registers, *self.task.levers])}

    def _scope(self, step: Value) -> Scope:
        normals = laid_out(Window(self.normals, step * self.noises), self.process.normals)
        return self.lowering.scope(self._windows() | {z: window for window, z in normals}, step)

    def _simulate(self, track: Value, luck: Value, pair: Value) -> None:
        k, process, layout, plant = self.kernel, self.process, self.layout, self.task.plant
        for n in k.each(size(process.states)):
            self.values[n] = self._real(layout.state + n)
        update(self._scope(k.value(0, I32)).inside({LUCK: luck}), self._windows(), process.start)
        sign = select(track.eq(0), 1, select(track.eq(1), k.value(-1, self.real), 0))
        lived = k.variable(k.value(0, self.real))
        with k.loop(self.steps) as step:
            for j in k.each(self.levers):
                entry = step * self.levers + j
                kick = sign * self._real(layout.reach + j) * self.kicks[entry + self.levers]
                bounds = self._real(layout.low + j), self._real(layout.high + j)
                self.values[size(self.registers) + j] = clamp(
                    self.plan[entry].astype(self.real) + kick, *bounds
                )
            advance(k, process, self._windows(), lambda: self._scope(step))
            with k.when(self.mode.eq(Mode.TRACE)), k.loop(size(process.states)) as n:
                self.trace[select(pair.eq(0), step * size(process.states) + n, -1)] = self.values[n]
            if process.live is not ONE:
                live = self._scope(step)(process.live, BOOL)
                lived.value += live.astype(self.real)
                k.exit_if(~any_lane(live) & self.mode.ne(Mode.TRACE))
            self.step_work = k.work(step.region)
        scope = self._scope(self.steps - 1)
        total = where(plant.ledger.finite(), apply("add", ZERO, *process.outcomes[:-1]), NAN)
        results = scope(total), scope(substitute(plant.ledger.penalty(), plant.given)), lived.value
        for n, result in enumerate(results):
            self.results[3 * track + n] = result

    def _costs(self, energy: Value) -> list[Value]:
        """Of the pair: inf for a path that broke a requirement, and NaN for one that left the numbers."""
        temperature = self._real(Dial.LAMBDA if self.task.natural else Dial.TEMPERATURE)
        costs = []
        for track in range(self.tracks):
            cost, penalty = self.results[3 * track], self.results[3 * track + 1]
            # The model's own noise costs nothing, so what the cost has charged for it is given back.
            cost = select(penalty < math.inf, cost + temperature * (penalty - energy), math.inf)
            costs.append(maths.maximum(cost, -float(np.finfo(self.real).max) / 2))
        if self.noises:
            rescued = select(costs[0] < costs[1], costs[0], costs[1]) + _RESCUE * temperature
            rescued = select(rescued < math.inf, rescued, select(costs[0] < math.inf, costs[0], 0))
            usual = select(self.mode.eq(Mode.TRACE), 0, select(costs[2] < math.inf, costs[2], rescued))
            costs = [cost - usual for cost in costs[:2]]
        return costs

    def _add(self, pair: Value, wanted: Value, costs: list[Value]) -> None:
        k, row = self.kernel, self.row
        alive = [wanted & (cost < math.inf) for cost in costs]
        row[Sum.SURVIVORS] += lane_sum(alive[0].astype(F64) + alive[1].astype(F64))
        lost = [(wanted & maths.isnan(cost)).astype(F64) for cost in costs]
        row[Sum.UNDEFINED] += lane_sum(lost[0] + lost[1])
        for track in (0, 1):
            life = select(
                alive[track], self.steps.astype(self.real) + _NEGLIGIBLE, self.results[3 * track + 2]
            )
            cost = select(self.mode.eq(Mode.REPAIR), -life, select(alive[track], costs[track], math.inf))
            costs[track] = select(wanted, cost, math.inf)
        with k.when(any_lane(2 * pair < self.pilot.size.astype(I64))):
            for track, cost in enumerate(costs):
                self.pilot[2 * pair.astype(I32) + track] = cost
        cold, before = coldness(self.mode, self.memory[Dial.TEMPERATURE], self.real), row[Sum.LEAST]
        least = maths.minimum(lane_min(maths.minimum(*costs)), before.astype(self.real))
        fade = weight(before.astype(self.real) - least, cold).astype(F64)
        plus, minus = (weight(cost - least, cold) for cost in costs)
        both, cautious = plus + minus, _role(pair).eq(_CAUTIOUS)
        row[Sum.LEAST] = least.astype(F64)
        for name, factor, value in (
            (Sum.WEIGHT, fade, both),
            (Sum.CAUTIOUS, fade, select(cautious, both, 0)),
            (Sum.SQUARES, fade * fade, plus * plus + minus * minus),
        ):
            row[name] = row[name] * factor + lane_sum(value).astype(F64)
        odd = plus - minus if self.task.natural else plus - minus + _LEAN * both
        with k.when(any_lane(odd.ne(0)) | (fade < 1)), k.loop(self.entries) as entry:
            pull = lane_sum(odd * self.kicks[entry + self.levers]).astype(F64)
            self.noise_sums[entry] = self.noise_sums[entry] * fade + pull
