"""Launching a kernel on the GPU, by the same calls as on the CPU."""

import copy
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ocdsl_codegen.gpu.driver import driver
from ocdsl_codegen.gpu.memory import Mirror, Span, workspace
from ocdsl_codegen.kernel import Kernel
from ocdsl_codegen.rows import Rows, merging
from ocdsl_codegen.targets.cuda import WARP, parameters, print_cuda
from ocdsl_codegen.values import F64

# About twice the warps that an H100 holds. It is the same on every card, and so are the sums.
_TASKS_WANTED = 2**13
_MOST_SCRATCH = 2**30  # bytes; beyond this, fewer warps take the tasks in turn


class OnGpu:
    """`plain` has values of scalars that switch work off. A launch with one gets code without that work."""

    def __init__(self, kernel: Kernel, plain: Mapping[str, int] | None = None) -> None:
        self.kernel, self.lanes, self.arguments = kernel, kernel.lanes, parameters(kernel)
        self._plain, self._driver = plain or {}, driver()
        self._functions: dict[tuple[str, ...], Any] = {}
        self._given: dict[str, Any] = {}  # inputs are on the GPU already

    def share(self, blocks: int, work: float, most: int = _TASKS_WANTED, groups: int = 1) -> tuple[int, int]:
        """Splits each group's blocks into (tasks, blocks a task). A task costs little, whatever its work."""
        each = math.ceil(blocks / min(most, math.ceil(_TASKS_WANTED / groups)))
        return math.ceil(blocks / each), each

    def given(self, arguments: Mapping[str, Any]) -> "OnGpu":
        """The kernel with these arguments fixed. Its inputs are copied to the GPU now, and stay there."""
        fixed = copy.copy(self)
        fixed._given = self._given | {
            a.name: a.bind(arguments)
            for a in self.arguments
            if a.name in arguments and a.name not in self._given
        }
        if inputs := self._arrays(fixed._given, "input"):
            mirror = Mirror(inputs, {})
            mirror.send()
            self._driver.wait()
            fixed._given |= mirror.spans
        return fixed

    def __call__(
        self, tasks: int, arguments: Mapping[str, Any], threads: int | None = None, rows: Collection[str] = ()
    ) -> None:
        bound = self.bound(arguments)
        mirror = Mirror(self._arrays(bound, "input"), self._arrays(bound, "output"))
        launch = self.ready(tasks, bound | mirror.spans)
        mirror.send()
        launch()
        mirror.fetch()

    def summed(
        self,
        tasks: int,
        arguments: Mapping[str, Any],
        table: Rows,
        threads: int | None = None,
        rows: Collection[str] = (),
    ) -> NDArray[np.float64]:
        """As on the CPU, but the tasks' rows stay on the GPU, and one row a group comes back."""
        merged, each = np.zeros((table.groups, 1, table.width)), tasks // table.groups
        if each == 1 or not merged.size:
            self(tasks, {**arguments, table.name: merged})
            return merged
        sums = workspace(tasks * table.width, F64.itemsize, cleared=True)
        bound = self.bound({**arguments, table.name: sums})
        rates = table.rates.ravel() if table.rates.size else np.zeros(1)
        mirror = Mirror(
            self._arrays(bound, "input") | {"rows' rates": rates},
            self._arrays(bound, "output") | {"merged rows": merged.ravel()},
        )
        merger, spans = _merger(len(table.rates)), mirror.spans
        joining = {"rows": sums, "rates": spans["rows' rates"], "merged": spans["merged rows"]}
        launches = (
            self.ready(tasks, bound | spans),
            merger.ready(merged.size, merger.bound(joining | {"each": each, "width": table.width})),
        )
        mirror.send()
        for launch in launches:
            launch()
        mirror.fetch()
        return merged

    def bound(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Every parameter, as `Argument.bind` gives it or else as a span."""
        known = {name: span for name, span in arguments.items() if isinstance(span, Span)} | self._given
        return {a.name: known[a.name] if a.name in known else a.bind(arguments) for a in self.arguments}

    def ready(self, tasks: int, bound: Mapping[str, Any]) -> Callable[[], None]:
        """A launch that allocates nothing and does not wait. Its arrays must be spans."""
        scratches = [a for a in self.arguments if a.kind == "scratch"]
        needed = WARP * sum(bound[a.name] * a.type.itemsize for a in scratches)
        warps = max(1, min(tasks, _MOST_SCRATCH // max(needed, 1)))
        spans = {name: span for name, span in bound.items() if isinstance(span, Span)}
        spans |= {a.name: workspace(warps * WARP * bound[a.name], a.type.itemsize) for a in scratches}
        values: list[Any] = [np.int32(tasks)]
        for a in self.arguments:
            if a.kind == "scalar":
                values.append(bound[a.name])
            else:
                size = bound[a.name] if a.kind == "scratch" else spans[a.name].size
                values += [np.uint64(spans[a.name].address), np.int32(size)]
        return _Launch(self._function(bound), tuple(values), warps, spans)

    def _function(self, bound: Mapping[str, Any]) -> Any:
        fixed = {name: value for name, value in self._plain.items() if bound[name] == value}
        if (key := tuple(fixed)) not in self._functions:
            self._functions[key] = self._driver.function(self.kernel.name, print_cuda(self.kernel, fixed))
        return self._functions[key]

    def _arrays(self, bound: Mapping[str, Any], kind: str) -> dict[str, NDArray[Any]]:
        """Those that are still on the host."""
        names = (a.name for a in self.arguments if a.kind == kind)
        return {name: bound[name] for name in names if isinstance(bound.get(name), np.ndarray)}


@dataclass(frozen=True)
class _Launch:
    function: Any
    values: tuple[np.generic, ...]
    warps: int
    spans: Mapping[str, Span]  # the values hold only their addresses

    def __call__(self) -> None:
        driver().launch(self.function, self.values, self.warps)


@cache
def _merger(levels: int) -> OnGpu:
    return OnGpu(merging(levels, WARP))
