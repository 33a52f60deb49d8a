"""Two lean kernels that step a Process through even stretches of time, on the noise of `RolloutKernel`.

They compute the clock as they go, so they need no memory that grows with the steps.
"""

import math
from collections.abc import Callable, Mapping
from enum import IntEnum
from typing import Any

from ocdsl.lowering.kernel import Lowering, Scope, Window, laid_out
from ocdsl.methods.export.plain import Plain
from ocdsl.methods.export.subject import Frame, Machine
from ocdsl.methods.sampling.process import DT, END, LUCK, MIDDLE, Process
from ocdsl.methods.sampling.stepping import advance, update
from ocdsl.methods.sampling.sums import NO_ACTION
from ocdsl.model.expr import Expr
from ocdsl.model.flat import size
from ocdsl.model.graph import ONE
from ocdsl_codegen import (
    BOOL,
    F64,
    I32,
    I64,
    U32,
    U64,
    Kernel,
    Noise,
    Value,
    any_lane,
    lane_min,
    lane_sum,
    maths,
    select,
    vector_lanes,
)
from ocdsl_codegen.noise import uniform


class Total(IntEnum):
    """A task's row. Weights are relative to its least action."""

    LEAST = 0
    WEIGHT = 1
    SQUARES = 2
    GOING = 3  # the weight of the paths that have not stopped


class Paths:
    """Stretch k runs from `breaks[k]` to `breaks[k + 1]` in `counts[k]` steps. `held` are more registers."""

    def __init__(self, name: str, process: Process, machine: Machine, held: list[Expr]) -> None:
        self.process, self.real, self.noises = process, machine.real, size(process.normals)
        self.chunk = 16 if self.noises <= 2 else 8 if self.noises <= 4 else 4
        vectors = 4 if size(process.states) <= 8 else 2
        k = self.kernel = Kernel(name, machine.lanes or vectors * vector_lanes(self.real))
        self.lowering = Lowering(k, self.real, exact=process.discrete)
        self.seed, self.samples = k.scalar("seed", U64), k.scalar("samples", I64)
        self.breaks, self.counts = k.input("breaks", F64), k.input("counts", I32)
        self.stretches, self.start = k.scalar("stretches", I32), k.input("start", self.real)
        registers = [*process.states, *process.start, *held]
        self.values = Window(k.scratch("values", self.real, size(registers)))
        self.places = {register: window for window, register in laid_out(self.values, registers)}
        self.normals = k.scratch("normals", self.real, self.chunk * self.noises)

    def run(
        self, path: Value, step: Callable[[Value, Callable[[], None]], None], wanted: Value | None
    ) -> Scope:
        """`step` gets a step's number in its stretch, and what takes it. Gives the scope of the end.

        The block ends early once none of the `wanted` paths is live.
        """
        k, process = self.kernel, self.process
        zero, noise = k.value(0, I32), Noise(self.seed, k.value(0, U32), path)
        for n in k.each(size(process.states)):
            self.values[n] = self.start[n]
        luck = uniform(Noise(self.seed, k.value(1, U32), path).words(zero)[0], self.real)
        update(self._scope(zero, zero, {LUCK: luck}), self.places, process.start)
        chunks, over = k.variable(zero, varying=False), k.variable(k.value(False, BOOL), varying=False)
        with k.loop(self.stretches) as stretch:
            count = self.counts[stretch]
            with k.loop(((count - 1) >> int(math.log2(self.chunk))) + 1) as chunk:
                first = chunk * self.chunk
                steps = select(count - first < self.chunk, count - first, self.chunk)
                self._draw(noise, chunks.value, steps)
                chunks.value += 1
                with k.loop(steps) as n:
                    drawn = laid_out(Window(self.normals, n * self.noises), process.normals)
                    normals = {z: window for window, z in drawn}

                    def take() -> None:
                        advance(k, process, self.places, lambda: self._scope(stretch, first + n, normals))

                    step(first + n, take)
                if wanted is not None and process.live is not ONE:
                    over.value = ~any_lane(self._scope(stretch, first, {})(process.live, BOOL) & wanted)
                    k.exit_if(over.value)
            k.exit_if(over.value)
        return self._scope(self.stretches - 1, self.counts[self.stretches - 1] - 1, {})

    def _draw(self, noise: Noise, chunk: Value, steps: Value) -> None:
        if self.noises:
            with self.kernel.loop((steps * self.noises + 3) >> 2) as draw:
                number = chunk * (self.chunk * self.noises // 4) + draw
                for n, z in enumerate(noise.normals(number, self.real)):
                    self.normals[4 * draw + n] = z

    def _scope(self, stretch: Value, step: Value, more: Mapping[Expr, Value | Window]) -> Scope:
        first, last, count = self.breaks[stretch], self.breaks[stretch + 1], self.counts[stretch]
        dt = (last - first) / count.astype(F64)
        now = first + step.astype(F64) * dt
        # An `at` term finds its time by equality.
        end = select(step + 1 < count, first + (step + 1).astype(F64) * dt, last)
        clock = {self.process.time: now, MIDDLE: (now + end) * 0.5, END: end, DT: dt}
        return self.lowering.scope(
            {**self.places, **{s: v.astype(self.real) for s, v in clock.items()}, **more}
        )


def weighing(process: Process, machine: Machine) -> Paths:
    """Leaves each task's `Total` in `sums`. A path that comes to NaN has no weight."""
    paths = Paths("weigh", process, machine, [])
    k = paths.kernel
    row = Window(k.output("sums", F64), k.task * len(Total))
    for name in Total:
        row[name] = NO_ACTION if name == Total.LEAST else 0
    with k.paths(k.scalar("blocks", I32)) as path:
        wanted = path < paths.samples
        k.exit_if(~any_lane(wanted))
        end = paths.run(path, lambda _, take: take(), wanted)
        action = end(process.action).astype(F64)
        action = select(wanted & (action < NO_ACTION), maths.maximum(action, -NO_ACTION), math.inf)
        least = maths.minimum(lane_min(action), row[Total.LEAST])
        fade = maths.exp(least - row[Total.LEAST])
        # Smaller weights change no sum, and their squares would be subnormal, which is slow.
        weight = select(action - least < 300, maths.exp(-maths.minimum(action - least, 300)), 0)
        totals = {
            Total.WEIGHT: (fade, lane_sum(weight)),
            Total.SQUARES: (fade * fade, lane_sum(weight * weight)),
            Total.GOING: (fade, lane_sum(select(end(process.live, BOOL), weight, 0))),
        }
        row[Total.LEAST] = least
        for name, (factor, more) in totals.items():
            row[name] = row[name] * factor + more
    return paths


def replaying(process: Process, controls: list[Expr], cost: Expr, machine: Machine) -> Paths:
    """Runs each path under its own `controls`, in one stretch, and leaves its `states` and `costs`."""
    paths = Paths("replay", process, machine, controls)
    k, width, steps = paths.kernel, size(process.states), paths.counts[0]
    given, states, costs = k.input("controls", F64), k.output("states", F64), k.output("costs", F64)
    with k.paths(k.scalar("blocks", I32)) as path:
        wanted, number = path < paths.samples, path.astype(I32)
        k.exit_if(~any_lane(wanted))

        def record(row: Value) -> None:
            with k.loop(width) as n:
                states[select(wanted, (number * (steps + 1) + row) * width + n, -1)] = paths.values[n].astype(
                    F64
                )

        def step(row: Value, take: Callable[[], None]) -> None:
            record(row)
            if controls:
                with k.loop(size(controls)) as j:
                    control = given[(number * steps + row) * size(controls) + j]
                    paths.places[controls[0]][j] = control.astype(machine.real)
            take()

        costs[select(wanted, number, -1)] = paths.run(path, step, None)(cost).astype(F64)
        record(steps)
    return paths


def launch(frame: Frame, scope: Plain, paths: Paths, samples: Value, arguments: Mapping[str, Any]) -> Value:
    """Shares the samples out, and gives the number of tasks."""
    r, count = frame.routine, maths.ceil(samples.astype(F64) / paths.kernel.lanes)
    blocks = maths.ceil(count / frame.subject.machine.most_tasks)
    tasks = maths.ceil(count / blocks).astype(I32)
    tables = {"constants": frame.constants(scope, paths.lowering), "rows": 0}
    tables["schedule"] = r.local("schedule", 1, paths.real)
    shares = {"samples": samples.astype(I64), "blocks": blocks.astype(I32)}
    r.call(paths.kernel, {**arguments, **tables, **shares}, tasks)
    return tasks
