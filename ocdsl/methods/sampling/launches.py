"""Launching the rollout kernel."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import lru_cache

import numpy as np

from ocdsl.methods.sampling.grid import Grid
from ocdsl.methods.sampling.process import DT, END, MIDDLE, TINY, Process
from ocdsl.methods.sampling.rollout import TRACKS, RolloutKernel
from ocdsl.methods.sampling.sums import Sums
from ocdsl.model.evaluate import Evaluator
from ocdsl.model.expr import Array, Expr
from ocdsl_codegen import Compiled, Type, compile_kernel, share

_NORMAL_WORK, _LOOP_WORK = 35, 10  # operations
_MOST_RECORDS, _MOST_RECORDED = 100, 2**13  # times along the mean path; numbers over all of them


@lru_cache(maxsize=8)
def _compiled(process: Process, real: Type) -> tuple[RolloutKernel, Compiled]:
    built = RolloutKernel(process, real)
    return built, compile_kernel(built.kernel)


def _clock(process: Process, starts: Array, ends: Array) -> dict[Expr, Array]:
    return {process.time: starts, MIDDLE: (starts + ends) / 2, END: ends, DT: ends - starts}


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
        records: int | None = None,
    ) -> None:
        built, self._kernel = _compiled(process, real)
        self._built, self.grid, self.layout = built, grid, built.layout
        if records is None:
            records = max(2, min(_MOST_RECORDS, _MOST_RECORDED // built.features))
        self.records = min(records, grid.steps)
        self.width = self.layout.records + 2 * self.records * built.features
        # The operations for one path and one fine step.
        self.step_work = _NORMAL_WORK * built.noises + (built.step_work + _LOOP_WORK) * (
            3 if tracks > 1 else 1
        )
        params = {**params, TINY: np.sqrt(np.finfo(real).eps)}
        fine, coarse = grid.times, grid.times[::2]
        rows = _clock(process, np.append(fine[:-1], coarse[:-1]), np.append(fine[1:], coarse[1:]))
        slots = np.arange(grid.steps) * self.records // grid.steps
        self.times = fine[np.searchsorted(slots, np.arange(self.records + 1))]
        ends = np.cumsum(2 * grid.pairs)
        chunks = [np.arange(end - 2 * n, end, built.chunk) for end, n in zip(ends, grid.pairs, strict=True)]
        self._arguments = built.lowering.arguments(Evaluator(params), Evaluator({**params, **rows})) | {
            "tracks": tracks,
            "steps": grid.steps,
            "records": self.records,
            "slots": slots.astype(np.int32),
            "chunks": np.concatenate([*chunks, ends[-1:]]).astype(np.int32),
            "history": self.records * built.features,
            "powers": np.ascontiguousarray(self.layout.powers),
            "paths": np.zeros(1, real),
        }
        self.undefined: tuple[int, Array] | None = None  # the number and start of a path that came to NaN

    def prepare(
        self, starts: Array, first: int, count: int, **more: object
    ) -> Callable[[int, int | None], Sums]:
        """`count` paths from each start, numbered on from `first`. The result takes a seed and threads."""
        lanes, work = self._built.kernel.lanes, self.step_work * self.grid.steps
        each, blocks = share(math.ceil(count / lanes), work * lanes)
        tasks = each * len(starts)
        start, part = np.divmod(np.arange(tasks), each)
        # The kernel adds the first of these to its own count, and stops at the second.
        shift = first + start * count + (part - np.arange(tasks)) * blocks * lanes
        ranges = np.column_stack([shift, first + (start + 1) * count])
        given = {"blocks": blocks, "ranges": ranges, "starts": starts[start]}
        kernel = self._kernel.given(self._arguments | given | more)

        def launch(seed: int, threads: int | None) -> Sums:
            rows, undefined = np.zeros((len(starts), each, self.width)), np.zeros(tasks, np.int64)
            kernel(tasks, {"seed": seed, "sums": rows, "undefined": undefined}, threads)
            counts = rows[:, :, self.layout.offsets["undefined"]]
            if np.count_nonzero(counts):
                task = int(np.argmax(counts))
                self.undefined = (int(undefined[task]), starts[start[task]])
            return Sums.merged(self.layout, rows)

        return launch

    def paths(self, start: Array, first: int, count: int, seed: int) -> Array:
        """What was recorded of these paths: by path, by interval, then observed values and integrals."""
        recorded = np.zeros((count, self.records, self._built.features), self._built.real)
        self.prepare(start[None], first, count, paths=recorded)(seed, 1)
        return recorded.astype(float)
