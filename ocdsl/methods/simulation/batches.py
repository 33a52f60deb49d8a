"""Launching the closed loop's kernel, on a batch of paths at a time."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from ocdsl.methods.sampling.devices import Device, compiled_for, lanes_on
from ocdsl.methods.sampling.grid import Grid, switches
from ocdsl.methods.sampling.process import TINY, clock
from ocdsl.methods.simulation.kernel import KEPT, LoopKernel
from ocdsl.methods.simulation.loop import Loop
from ocdsl.methods.simulation.scenario import LAST, SETTLED
from ocdsl.model.evaluate import Evaluator
from ocdsl.model.expr import Array, Expr
from ocdsl.model.flat import size
from ocdsl_codegen import F64, Compiled, OnGpu, Rows, Type

Decide = Callable[[float, Array], Array]  # from a time and (paths, states), to (paths, controls)

_MOST_RECORDS, _MOST_RECORDED = 256, 2**14  # times along a path; numbers over all of them
_MOST_SHOWN, _MOST_KEPT = 4096, 2**22  # paths whose records are kept; numbers over all of them
_NORMAL_WORK, _RECORD_WORK = 35, 20  # operations


@dataclass(frozen=True)
class Tally:
    """What some paths leave behind."""

    times: Array
    outcomes: Array  # by path; see LoopKernel
    sums: Array  # by time, feature, kept or all, and power
    paths: Array  # the first ones, by time and feature

    @classmethod
    def joined(cls, parts: Iterable["Tally"]) -> "Tally":
        """It keeps no more than it must, so the parts may come from a generator."""
        outcomes, paths, shown, sums = [], [], 0, np.zeros(())
        for part in parts:
            outcomes.append(part.outcomes)
            paths.append(part.paths[: max(_shown(part.sums[..., 0, 0].size) - shown, 0)].copy())
            shown, sums = shown + len(paths[-1]), sums + part.sums
        return cls(part.times, np.concatenate(outcomes), sums, np.concatenate(paths))

    @cached_property
    def kept(self) -> np.typing.NDArray[np.bool_]:
        return np.asarray(self.outcomes[:, 0] == KEPT)

    @property
    def running(self) -> float:
        """The fraction that had not stopped."""
        return float(self.outcomes[:, 1].mean())

    @property
    def quantities(self) -> Array:
        return self.outcomes[:, 2:]


def _shown(entries: int) -> int:
    return min(_MOST_SHOWN, _MOST_KEPT // max(entries, 1))


@lru_cache(maxsize=8)
def _compiled(loop: Loop, real: Type, device: Device) -> tuple[LoopKernel, Compiled | OnGpu]:
    built = LoopKernel(loop, real, lanes_on(device))
    return built, compiled_for(device, built.kernel)


class Engine:
    """A loop, compiled. `tables` are the params of its law."""

    def __init__(
        self,
        loop: Loop,
        seed: int,
        threads: int | None = None,
        real: Type = F64,
        tables: Mapping[Expr, Array] | None = None,
        device: Device = "cpu",
    ) -> None:
        self.loop, self.seed, self.threads = loop, seed, threads
        self.built, self.compiled = _compiled(loop, real, device)
        self.params = {**(tables or {}), **loop.plant.params}
        self.step_work = self.built.step_work + _NORMAL_WORK * self.built.noises + 10
        self.start = float(loop.model.value(loop.model.time.start))

    def settled(self, end: float) -> float:
        """An average leaves out the time before this, as the start's own transient."""
        time = self.start + (end - self.start) / 4
        return math.floor(time) if self.loop.model.time.discrete else time

    def marks(self, end: float) -> Array:
        """The times at which a step must end."""
        model = self.loop.model
        exprs = [e for e in model.expressions if SETTLED not in e.symbols]
        marks = [*map(model.value, self.loop.plant.waypoints), *switches(model, exprs)]
        return np.array(marks + [self.settled(end)] * (SETTLED in model.param_values), float)


class Batches:
    """An engine on one grid. Path k is the same in any batch; `doubled` takes every other time of it."""

    def __init__(self, engine: Engine, grid: Grid, *, doubled: bool = False, records: bool = True) -> None:
        self._engine, self._built, built = engine, engine.built, engine.built
        self._times = grid.times[:: 1 + doubled]
        most = min(_MOST_RECORDS, max(2, _MOST_RECORDED // max(built.features, 1))) if records else 1
        stride = 2 if grid.paired else 1  # so that both grids have the recorded times
        even = np.searchsorted(
            grid.times[::stride], np.linspace(grid.times[0], grid.times[-1], most + 1) - 1e-12
        )
        self.times = grid.times[::stride][np.unique(even.clip(max=grid.steps // stride))]
        self._entries = len(self.times) * built.features
        self.work = engine.step_work * (len(self._times) - 1) + _RECORD_WORK * self._entries
        end = self._times[-1]
        params = {**engine.params, SETTLED: engine.settled(end), LAST: end}
        params[TINY] = np.sqrt(np.finfo(built.real).eps)
        rows = clock(built.process.time, self._times[:-1], self._times[1:])
        self._kernel = engine.compiled.given(
            built.lowering.arguments(Evaluator(params), Evaluator({**params, **rows}))
            | {
                "seed": engine.seed,
                "doubled": doubled,
                "records": len(self.times),
                "slots": np.searchsorted(self.times, self._times),  # how many come before each step
                "memory": built.registers + self._entries,
            }
        )

    def run(self, first: int, count: int) -> Tally:
        nothing = np.zeros(1, self._built.real)
        shown = min(count, _shown(self._entries)) if first == 0 else 0
        return self._launch(first, count, shown, range(len(self._times) - 1), nothing, nothing)

    def stepped(self, first: int, count: int, moments: Sequence[float], decide: Decide) -> Tally:
        """The control is asked for at each of these times of the grid, and held in between."""
        built, model = self._built, self._engine.loop.model
        carried = np.zeros((count, built.registers + self._entries), built.real)
        held, steps = np.zeros((count, size(model.u))), len(self._times) - 1
        self._launch(first, count, 0, range(0), carried, held)
        edges = [*np.searchsorted(self._times, moments).tolist(), steps]
        for row, later in itertools.pairwise(edges):
            states = carried[:, : size(model.x)]
            if (sound := np.isfinite(states).all(axis=1)).any():
                held[sound] = decide(float(self._times[row]), states[sound])
            tally = self._launch(first, count, count * (later == steps), range(row, later), carried, held)
            if later < steps and not tally.running:
                return self._launch(first, count, count, range(later, steps), carried, held)
        return tally

    def _launch(self, first: int, count: int, shown: int, steps: range, carried: Array, held: Array) -> Tally:
        built, shape = self._built, (len(self.times), self._built.features)
        lanes, table = built.kernel.lanes, Rows("sums", 1, np.empty((0, 6 * self._entries)))
        tasks, blocks = self._kernel.share(math.ceil(count / lanes), self.work * lanes, table.most)
        outcomes, paths = np.zeros((count, built.outcomes), built.real), np.zeros((shown, *shape), built.real)
        arguments = {"first step": steps.start, "last step": steps.stop, "first path": first, "count": count}
        arrays = {"outcomes": outcomes, "paths": paths, "carried": carried, "held": held}
        given = {**arguments, **arrays, "blocks": blocks, "shown": shown}
        sums = self._kernel.summed(tasks, given, table, self._engine.threads)[0].sum(axis=0)
        quantities = outcomes.astype(float, copy=False)
        quantities[:, 2:] += self._engine.loop.plant.constants
        return Tally(self.times, quantities, sums.reshape(*shape, 2, 3), paths.astype(float, copy=False))
