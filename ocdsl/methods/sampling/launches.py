"""Launching the rollout kernel."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from ocdsl.methods.method import Run
from ocdsl.methods.sampling.devices import Device, compiled_for, lanes_on
from ocdsl.methods.sampling.grid import Grid
from ocdsl.methods.sampling.process import TINY, Process, clock
from ocdsl.methods.sampling.rollout import TRACKS, RolloutKernel
from ocdsl.methods.sampling.steering import UNGUIDED, Mixture
from ocdsl.methods.sampling.sums import Sums
from ocdsl.model.evaluate import Evaluator
from ocdsl.model.expr import Array, Expr
from ocdsl.model.flat import flatten
from ocdsl_codegen import Compiled, OnGpu, Rows, Type

_ROWS = ("sums", "undefined")
_NORMAL_WORK, _LOOP_WORK = 35, 10  # operations


@lru_cache(maxsize=8)
def _compiled(process: Process, real: Type, device: Device) -> tuple[RolloutKernel, Compiled | OnGpu]:
    built = RolloutKernel(process, real, lanes_on(device))
    return built, compiled_for(device, built.kernel, {"tracks": 1, "routes": 0, "records": 0})


@dataclass(frozen=True)
class Setting:
    process: Process
    params: Mapping[Expr, Array]
    real: Type
    threads: int | None
    run: Run
    device: Device = "cpu"


class Rollouts:
    """A process on one grid, with one set of params. Path k is the same in any launch with the same seed."""

    def __init__(
        self,
        process: Process,
        params: Mapping[Expr, Array],
        grid: Grid,
        real: Type,
        *,
        tracks: int = TRACKS,
        records: int | NDArray[np.intp] = 100,
        mixture: Mixture = UNGUIDED,
        device: Device = "cpu",
    ) -> None:
        """`records` is a number of even intervals, or the steps at their edges."""
        built, kernel = _compiled(process, real, device)
        hinted, tracks = tracks == 1, tracks if grid.paired else 1
        self._built, self.grid, self.layout, self.mixture = built, grid, built.layout, mixture
        if isinstance(records, int):
            self.records = min(records, grid.steps)
            slots = np.arange(grid.steps) * self.records // grid.steps
        else:
            self.records, slots = (
                len(records) - 1,
                np.searchsorted(records, np.arange(grid.steps), "right") - 1,
            )
        self.features = built.features
        self.width = self.layout.records + 2 * self.records * built.features
        # The operations for one path and one fine step.
        track_work = built.step_work * (2 if mixture.pulls.any() else 1) + _LOOP_WORK + mixture.work
        self.step_work = _NORMAL_WORK * built.noises + track_work * (3 if tracks > 1 else 1)
        params = {**params, TINY: np.sqrt(np.finfo(real).eps)}
        fine, coarse = grid.times, grid.times[:: 2 if grid.paired else grid.steps + 1]
        rows = clock(process.time, np.append(fine[:-1], coarse[:-1]), np.append(fine[1:], coarse[1:]))
        self.times = fine[np.searchsorted(slots, np.arange(self.records + 1))]
        ends = np.cumsum(grid.counts)
        chunks = [np.arange(end - n, end, built.chunk) for end, n in zip(ends, grid.counts, strict=True)]
        arguments = built.lowering.arguments(Evaluator(params), Evaluator({**params, **rows}))
        arguments |= mixture.arguments(tracks, hinted=hinted) | {
            "periods": flatten(Evaluator(params), process.periods),
            "tracks": tracks,
            "steps": grid.steps,
            "records": self.records,
            "slots": slots.astype(np.int32),
            "chunks": np.concatenate([*chunks, ends[-1:]]).astype(np.int32),
            "history": self.records * built.features,
            "powers": np.ascontiguousarray(self.layout.powers),
        }
        self._kernel, self._unrecorded = (
            kernel.given(arguments),
            {"ends": np.zeros(1), "paths": np.zeros(1, real)},
        )
        self.undefined: tuple[int, Array] | None = None  # the number and start of a path that came to NaN

    def prepare(
        self, starts: Array, first: int, count: int, **more: object
    ) -> Callable[[int, int | None], Sums]:
        """`count` paths from each start, numbered on from `first`. The result takes a seed and threads."""
        lanes, work = self._built.kernel.lanes, self.step_work * self.grid.steps
        table = Rows("sums", len(starts), self.layout.rates(self.width))
        each, blocks = self._kernel.share(math.ceil(count / lanes), work * lanes, table.most, len(starts))
        tasks = each * len(starts)
        start, part = np.divmod(np.arange(tasks), each)
        # The kernel adds the first of these to its own count, and stops at the second.
        shift = first + start * count + (part - np.arange(tasks)) * blocks * lanes
        ranges = np.column_stack([shift, first + (start + 1) * count])
        given = {"blocks": blocks, "ranges": ranges, "starts": starts[start]}
        kernel = self._kernel.given(self._unrecorded | given | more)

        def launch(seed: int, threads: int | None) -> Sums:
            undefined = np.zeros(tasks, np.int64)
            arguments = {"seed": seed, "undefined": undefined}
            rows = kernel.summed(tasks, arguments, table, threads, () if more else _ROWS)
            counts = rows[:, :, self.layout.offsets["undefined"]]
            if np.count_nonzero(counts):
                row = int(np.argmax(counts))  # of one task, or of several that a GPU has merged
                path = undefined.reshape(counts.size, -1)[row].max()
                self.undefined = (int(path), starts[row // counts.shape[1]])
            return Sums.merged(self.layout, rows)

        return launch

    def paths(self, start: Array, first: int, count: int, seed: int) -> Array:
        """By path and by interval: the observed values, the integrals, and the sums of steering."""
        return self.traces(start[None], first, count, seed, 1)[0]

    def traces(
        self, starts: Array, first: int, count: int, seed: int, threads: int | None
    ) -> tuple[Array, Array, NDArray[np.intp]]:
        """What `paths` gives, start after start, with each path's action and route."""
        recorded = np.zeros((len(starts) * count, self.records, self.features), self._built.real)
        ends = np.zeros((len(recorded), 2))
        self.prepare(starts, first, count, paths=recorded, ends=ends)(seed, threads)
        return recorded.astype(float, copy=False), ends[:, 0], ends[:, 1].astype(np.intp)
