"""The two kernels with all their arrays, ready to launch."""

import math
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ocdsl.methods.sampling.devices import Device, compiled_for, lanes_on
from ocdsl.methods.sampling.mppi.memory import Dial, Mode, Sum
from ocdsl.methods.sampling.mppi.rollouts import RolloutsKernel
from ocdsl.methods.sampling.mppi.scope import CLOSES, GRACE, NUMBER, OPENS, Task
from ocdsl.methods.sampling.mppi.tables import Tables
from ocdsl.methods.sampling.mppi.update import LANES, NARROWEST, PARTS, UpdateKernel
from ocdsl.methods.sampling.process import DT, END, MIDDLE, TINY, clock
from ocdsl.model.expr import Array, Expr
from ocdsl.model.flat import size
from ocdsl_codegen import Compiled, OnGpu, Type, chained

_NORMAL_WORK = 35  # operations
PILOTS = 40  # paths that count, among those that set the temperature
PROBES = 128  # pairs
ROUNDED = 0.4  # the narrowest noise that still changes a rounded lever often


@cache
def _update_kernel(real: Type, device: Device) -> Compiled | OnGpu:
    return compiled_for(device, UpdateKernel(real).kernel)


class Sampler:
    """`update` and `probe` each run both kernels once; the second draws only a few paths."""

    def __init__(
        self,
        task: Task,
        real: Type,
        samples: int,
        capacity: int,
        fraction: float,
        seed: int,
        threads: int | None,
        device: Device = "cpu",
    ) -> None:
        """Plans have at most `capacity` steps, and `fraction` of the paths are to count."""
        built = RolloutsKernel(task, real, lanes_on(device))
        layout, levers, states = built.layout, built.levers, size(task.model.x)
        self.task, self.capacity, self.paths = task, capacity, samples + samples % 2
        memory = self.memory = np.zeros(layout.plan + capacity * levers)
        self.state, self.plan = (
            memory[layout.state :][:states],
            memory[layout.plan :].reshape(capacity, levers),
        )
        self.base, self.reach = memory[layout.base :][:levers], memory[layout.reach :][:levers]
        memory[layout.low :][:levers], memory[layout.high :][:levers] = task.low, task.high
        self._trace = np.zeros((capacity, states), real)
        self.tables = Tables(built.lowering, capacity)
        self._timed = not self.tables.symbols.isdisjoint((task.model.time.symbol, MIDDLE, END))
        self._ended = not self.tables.symbols.isdisjoint((OPENS, CLOSES))
        self._window, self._ticks = (math.nan, math.nan), np.arange(capacity + 1.0)
        tiny = np.sqrt(np.finfo(real).eps)
        self.tables.set({**task.plant.params, TINY: tiny, NUMBER: self._ticks[:-1], **self._clock(0, 1)})

        rollouts, lanes = compiled_for(device, built.kernel), built.kernel.lanes
        step_work = _NORMAL_WORK * (levers + built.noises) + built.tracks * built.step_work
        self.work, self.grace = step_work * capacity * self.paths / 2, 0
        # A rounded lever must not be searched so finely that nothing changes.
        ranges = (task.high - task.low)[(task.whole > 0) & (task.high > task.low)]
        width = len(Sum) + 2 * capacity * levers
        fixed = self.tables.arguments | {
            "memory": memory,
            "seed": seed,
            "trace": self._trace,
            "kicks": (capacity + 1) * levers + 3,
            "normals": capacity * built.noises + 3,
            "levers": levers,
            "width": width,
            "narrowest": min(1, max([NARROWEST, *(2 * ROUNDED / ranges)])),
            **{part: getattr(layout, part) for part in PARTS},
        }
        launches, pilots = [], []
        for pairs, read in (
            (self.paths // 2, []),
            (min(self.paths // 2, PROBES), ["pilot"]),
            (1, ["trace"]),
        ):
            # The update joins the tasks one by one, so their best number grows as the root of the work.
            count = math.ceil(pairs / lanes)
            tasks, blocks = rollouts.share(count, step_work * capacity * lanes, 8 * math.isqrt(count))
            pilot = np.zeros(2 * min(pairs, math.ceil(PILOTS / fraction / 2)), real)
            arguments = fixed | {"pairs": pairs, "paths": 2 * pairs, "tasks": tasks, "blocks": blocks}
            arguments |= {"sums": np.zeros(tasks * width), "pilot": pilot}
            arguments |= {"costs": math.ceil(len(pilot) / LANES)}
            pilots.append(pilot)
            stages = [(rollouts, tasks), (_update_kernel(real, device), 1)]
            launches.append(chained(stages, arguments, ["memory", *read], self.tables.editions, threads))
        self.update, self._few, self._one = launches
        self._pilot = pilots[1]

    def probe(self) -> NDArray[Any]:
        """The costs of a few pairs of paths around the plan, which stays as it is."""
        rate, self.memory[Dial.RATE] = self.memory[Dial.RATE], 0
        self._few()
        self.memory[Dial.RATE] = rate
        return self._pilot.copy()

    def trace(self) -> tuple[Array, float]:
        """The states along the plan with no noise, and its cost. The memory stays as it is."""
        saved = self.memory.copy()
        self.memory[Dial.MODE] = Mode.TRACE
        self._one()
        cost = float(self.memory[Dial.LEAST]) if self.memory[Dial.SURVIVORS] else math.inf
        self.memory[:] = saved
        return np.vstack([self.state, self._trace[: int(saved[Dial.STEPS])]]), cost

    def forgive(self, steps: int) -> None:
        """Let paths be outside the states' limits for this many steps."""
        if steps != self.grace:
            self.grace = steps
            self.tables.set({GRACE: steps})

    def open(self, start: float, end: float, dt: float) -> None:
        """Move the window. A model that does not mention time costs nothing here."""
        moved, stretched = start != self._window[0], dt != self._window[1]
        self._window = start, dt
        if self._ended:
            self.tables.set({OPENS: start, CLOSES: end})
        if stretched or (moved and self._timed):
            self.tables.set(self._clock(start, dt))

    def _clock(self, start: float, dt: float) -> dict[Expr, Array]:
        times = start + dt * self._ticks
        return clock(self.task.model.time.symbol, times[:-1], times[1:]) | {DT: np.full(self.capacity, dt)}
