"""Runs a compiled kernel's tasks on threads. A task writes only its own results, so their order is free."""

import copy
import math
import os
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ocdsl_codegen.kernel import Argument
from ocdsl_codegen.rows import Rows

# In operations on one lane. Below the first, waking a thread costs more than it saves; the second takes
# some milliseconds, which is how long Ctrl-C may wait.
_LEAST_TASK, _GREATEST_TASK = 1.2e7, 4e8
_TASKS_WANTED = 128
_MOST_THREADS = 256
_ALIGNMENT = 64


def share(blocks: int, work: float) -> tuple[int, int]:
    """Splits blocks of about `work` operations each into (tasks, blocks a task), whatever the threads."""
    wanted = min(max(blocks / _TASKS_WANTED, _LEAST_TASK / work), _GREATEST_TASK / work)
    tasks = math.ceil(blocks / math.ceil(wanted))
    return tasks, math.ceil(blocks / tasks)


def available_threads() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@cache
def pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_MOST_THREADS, "ocdsl")


if hasattr(os, "register_at_fork"):
    # A forked child has the pool but none of its threads.
    os.register_at_fork(after_in_child=pool.cache_clear)


class Crew(NamedTuple):
    """Other machines. `launch` gets the tasks, every argument, and the places of the outputs to fill."""

    launch: Callable[["Compiled", int, list[Any], list[int]], None]
    slots: int


crew: ContextVar[Crew | None] = ContextVar("crew", default=None)


class Compiled:
    """A kernel's machine code. Several threads may launch it at once."""

    def __init__(
        self, arguments: Sequence[Argument], lanes: int, entry: Callable[..., bool], source: str
    ) -> None:
        self.arguments, self.lanes, self._entry, self.source = arguments, lanes, entry, source
        self._bound: list[Any] = [None] * len(arguments)
        self._open = list(enumerate(arguments))
        self._scratch = [place for place, argument in enumerate(arguments) if argument.kind == "scratch"]
        self._workspace = threading.local()

    def share(self, blocks: int, work: float, most: int = 0, groups: int = 1) -> tuple[int, int]:
        """A CPU's tasks are few, so the limits that a GPU needs do not matter here."""
        return share(blocks, work)

    def given(self, arguments: Mapping[str, Any]) -> "Compiled":
        """The kernel with these arguments fixed, so that a launch spends no time on them."""
        fixed = copy.copy(self)
        fixed._bound, fixed._open = self._bound.copy(), []
        for place, argument in self._open:
            if argument.name in arguments or argument.length is not None:
                fixed._bound[place] = argument.bind(arguments)
            else:
                fixed._open.append((place, argument))
        return fixed

    def __call__(
        self, tasks: int, arguments: Mapping[str, Any], threads: int | None = None, rows: Collection[str] = ()
    ) -> None:
        """Runs tasks 0 to `tasks` - 1, which fill the outputs among `arguments`.

        If the only outputs that matter have one row a task, naming them in `rows` lets a crew do the work.
        """
        bound = self._bound.copy()
        for place, argument in self._open:
            bound[place] = argument.bind(arguments)
        if rows and tasks > 1 and (others := crew.get()):
            others.launch(
                self, tasks, bound, [place for place, a in enumerate(self.arguments) if a.name in rows]
            )
        else:
            self.launch(tasks, bound, threads)

    def summed(
        self,
        tasks: int,
        arguments: Mapping[str, Any],
        table: Rows,
        threads: int | None = None,
        rows: Collection[str] = (),
    ) -> NDArray[np.float64]:
        """A launch that supplies the output `table`, zeroed, and returns its rows by group and task."""
        sums = np.zeros((table.groups, tasks // table.groups, table.width))
        self(tasks, {**arguments, table.name: sums}, threads, rows)
        return sums

    def prepared(
        self, tasks: int, arguments: Mapping[str, Any], threads: int | None = None
    ) -> Callable[[], None]:
        """A launch to repeat, by one thread at a time. It sees changes made in place to its arrays."""
        bound = self.given(arguments)._bound
        if tasks > 1:
            return lambda: self.launch(tasks, bound, threads)
        queue, entry = np.zeros(1, np.int64), self._entry
        for place in self._scratch:
            bound[place] = _aligned(bound[place] * self.lanes, self.arguments[place].type)
        ready = (queue, 1, True, *bound)

        def launch() -> None:
            queue[0] = 0
            entry(*ready)

        return launch

    def launch(self, tasks: int, bound: list[Any], threads: int | None, first: int = 0) -> None:
        queue = np.full(1, first, np.int64)
        if tasks == 1:
            self._work(queue, tasks, True, bound)
            return
        count = min(tasks, threads or available_threads(), _MOST_THREADS) - 1
        helpers: list[Future[None]] = []
        try:
            helpers += (pool().submit(self._work, queue, tasks, False, bound) for _ in range(count))
            # This thread comes back to Python after each task, and so hears Ctrl-C.
            self._work(queue, tasks, True, bound)
        finally:
            queue[0] = tasks
            for helper in helpers:
                if not helper.cancel():
                    helper.result()

    def _work(self, queue: NDArray[np.int64], tasks: int, once: bool, bound: list[Any]) -> None:
        arguments = bound.copy()
        for place in self._scratch:
            arguments[place] = self._memory(place, bound[place] * self.lanes)
        while self._entry(queue, tasks, once, *arguments):
            pass

    def _memory(self, place: int, size: int) -> NDArray[Any]:
        """This thread's scratch, kept from one launch to the next."""
        kept: dict[Any, NDArray[Any]] = self._workspace.__dict__
        if place not in kept or len(kept[place]) != size:
            kept[place] = _aligned(size, self.arguments[place].type)
        return kept[place]


def _aligned(size: int, type: np.dtype[Any]) -> NDArray[Any]:
    raw = np.empty(size * type.itemsize + _ALIGNMENT, np.uint8)
    return raw[-raw.ctypes.data % _ALIGNMENT :][: size * type.itemsize].view(type)
