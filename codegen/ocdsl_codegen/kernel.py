"""A kernel under construction: its arguments, memory and control flow.

A kernel is written for one path, and runs on a block of `lanes` paths in step. Control flow is uniform.
A launch runs the body once for each of its tasks, on any thread and in any order.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from ocdsl_codegen.values import BOOL, I32, I64, Operand, Region, Type, Value, clamp

_DIVISION_WORK, _GATHER_WORK = 4, 16
_WRITTEN_OUT = 4


def identifier(name: str) -> str:
    """`name` cut down to characters that mean nothing in any target."""
    return re.sub(r"[^A-Za-z0-9]+", "_", name)[:40]


@dataclass(eq=False)
class Argument:
    """What a launch supplies. Arrays are flat and never overlap.

    An `input` is read at clamped indices. An `output` is too, and a store outside it is dropped.
    A `scratch` holds `length` entries for each lane, is not cleared, and is not checked at uniform indices.
    """

    kernel: Kernel
    name: str
    symbol: str
    kind: Literal["scalar", "input", "output", "scratch"]
    type: Type
    length: int | None = None
    least_size: int = 1  # a shorter input is padded with zeros

    @property
    def size(self) -> Value:
        return self.kernel.pure("size", I32, (), self)

    def __getitem__(self, index: Value | int) -> Value:
        index = self.kernel.value(index, I32)
        if self.kind != "scratch" or index.varying:
            index = clamp(index, 0, self.size - 1)
        if self.kind == "input":
            return self.kernel.pure("load", self.type, (index,), self)
        return self.kernel.emit("load", self.type, (index,), self, index.varying or self.kind == "scratch")

    def run(self, first: Value | int, count: int) -> list[Value]:
        """Neighbouring entries of an input. They are clamped as one, which saves most of a load's work."""
        if self.kind != "input":
            raise TypeError(f"the {self.kind} {self.name} is no input")
        self.least_size = max(self.least_size, count)
        first = clamp(self.kernel.value(first, I32), 0, self.size - count)
        return [self.kernel.pure("load", self.type, (first + n,), self) for n in range(count)]

    def __setitem__(self, index: Value | int, value: Operand) -> None:
        index, value = self.kernel.value(index, I32), self.kernel.value(value, self.type)
        if self.kind == "scratch" and not index.varying:
            self.kernel.emit("keep", self.type, (index, value), self, True)
        elif self.kind == "output" and (index.varying or not value.varying):
            inside = (index >= 0) & (index < self.size)
            self.kernel.emit("store", self.type, (index, value, inside), self, index.varying)
        else:
            raise TypeError(f"cannot store this value at this index of the {self.kind} {self.name}")

    def bind(self, arguments: Mapping[str, Any]) -> Any:
        """What a launch gave for this argument, as a number, a flat array, or the length of a scratch."""
        if self.kind == "scratch":
            return max(1, arguments[self.name] if self.length is None else self.length)
        given = arguments[self.name]
        if self.kind == "scalar":
            return self.type.type(given)
        if self.kind == "input":
            given = np.ascontiguousarray(given, self.type)
        elif given.dtype != self.type or not given.flags.carray:
            raise TypeError(f"the output {self.name} must be a contiguous, writable array of {self.type}")
        if given.size >= 2**31:
            raise ValueError(f"{self.name} has too many entries for a 32-bit index")
        # A clamped index needs an entry to land on.
        missing = self.least_size - given.size
        return given.ravel() if missing <= 0 else np.pad(given.ravel(), (0, missing))


@dataclass(eq=False)
class Variable:
    """A value that loops and branches carry."""

    kernel: Kernel
    type: Type
    varying: bool
    region: Region

    @property
    def value(self) -> Value:
        return self.kernel.emit("get", self.type, (), self, self.varying)

    @value.setter
    def value(self, value: Operand) -> None:
        value = self.kernel.value(value, self.type)
        if value.varying and not self.varying:
            raise TypeError("a uniform variable cannot hold a varying value")
        self.kernel.emit("set", self.type, (value,), self, self.varying)


class Kernel:
    """Collects operations. A pure one is made once, and in the outermost loop that has its operands."""

    def __init__(self, name: str, lanes: int) -> None:
        if lanes < 1 or lanes & (lanes - 1):
            raise ValueError(f"the number of lanes must be a power of two, not {lanes}")
        self.name = "kernel_" + identifier(name)
        self.lanes = lanes
        self.arguments: list[Argument] = []
        self.body = Region(0)
        self._open = [self.body]
        self.task = self.pure("task", I32, ())
        self.lane = self.pure("lane", I32, (), varying=True)

    def scalar(self, name: str, type: Type) -> Value:
        return self.pure("argument", type, (), self._argument(name, "scalar", type))

    def input(self, name: str, type: Type) -> Argument:
        return self._argument(name, "input", type)

    def output(self, name: str, type: Type) -> Argument:
        return self._argument(name, "output", type)

    def scratch(self, name: str, type: Type, length: int | None = None) -> Argument:
        """Memory of each path's own. Without a `length`, the launch gives one under this name."""
        return self._argument(name, "scratch", type, length)

    def _argument(self, name: str, kind: Any, type: Type, length: int | None = None) -> Argument:
        if type == BOOL:
            raise TypeError("pass a condition as a number")
        symbol = f"a{len(self.arguments)}_{identifier(name)}"
        self.arguments.append(Argument(self, name, symbol, kind, type, length))
        return self.arguments[-1]

    def variable(self, start: Value, *, varying: bool = True) -> Variable:
        variable = Variable(self, start.type, varying, self._open[-1])
        variable.value = start
        return variable

    def value(self, x: Operand, type: Type) -> Value:
        """A number as a constant; a value as it is, if it has this type."""
        if isinstance(x, Value):
            if x.type != type:
                raise TypeError(f"expected {type}, not {x.type}")
            return x
        if type.kind != "f" and x != int(x):
            raise TypeError(f"{x} is not of type {type}")
        with np.errstate(over="ignore"):
            number = type.type(x)
        # Keyed by its bytes, which tell the two zeros apart and make NaN equal itself.
        key = (type, number.tobytes())
        if key not in self.body.known:
            self.body.known[key] = Value(self, self.body, "constant", type, (), number, False)
        return self.body.known[key]

    @contextmanager
    def loop(self, count: Value | int) -> Iterator[Value]:
        """Runs the body for each index from 0 to `count` - 1."""
        with self._nested("loop", self.value(count, I32)):
            yield self.emit("index", I32, (), None, False)

    @contextmanager
    def spread(self, count: Value | int) -> Iterator[Value]:
        """A loop on uniform values, whose passes a GPU deals out to the lanes.

        No pass may read or write an entry that another writes, or leave anything in a variable.
        """
        with self.loop(count) as index:
            yield index
            inside = list(walk(index.region))
            changed = {o.detail for o in inside if o.op == "set"}
            leaks = any(variable.region.depth < index.region.depth for variable in changed)
            if leaks or any(o.varying or o.op == "exit" for o in inside):
                raise TypeError("the passes of a spread loop must be uniform and independent")
            index.region.independent = True

    def each(self, count: int) -> Iterator[Value | int]:
        """For a `for` statement: a short loop written out, or the one index of a long one."""
        if count <= _WRITTEN_OUT:
            yield from range(count)
        else:
            with self.loop(count) as index:
                yield index

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        with self._nested("when", self.value(condition, BOOL)):
            yield

    def exit_if(self, condition: Value) -> None:
        """Leaves the innermost loop."""
        if condition.varying or all(region.conditional for region in self._open[1:]):
            raise TypeError("an exit needs a uniform condition, inside a loop")
        self.emit("exit", BOOL, (self.value(condition, BOOL),), None, False)

    @contextmanager
    def paths(self, blocks: Value | int) -> Iterator[Value]:
        """Runs the body on this task's `blocks` blocks, and gives each path's number in the launch."""
        blocks = self.value(blocks, I32)
        with self.loop(blocks) as block:
            first = (self.task.astype(I64) * blocks.astype(I64) + block.astype(I64)) * self.lanes
            yield first + self.lane.astype(I64)

    @contextmanager
    def _nested(self, op: str, control: Value) -> Iterator[None]:
        if control.varying:
            raise TypeError("control flow must be the same in every lane")
        body = Region(len(self._open), conditional=op == "when")
        self._open.append(body)
        yield
        self._open.pop()
        self.emit(op, BOOL, (control,), body, False)

    def emit(self, op: str, type: Type, args: tuple[Value, ...], detail: Any, varying: bool) -> Value:
        """Adds an operation that must stay where it is written."""
        self._depth(args)
        return self._append(self._open[-1], op, type, args, detail, varying)

    def pure(
        self, op: str, type: Type, args: tuple[Value, ...], detail: Any = None, varying: bool | None = None
    ) -> Value:
        key = (op, type, args, detail)
        candidates = self._open[self._depth(args) :]
        for region in candidates:
            if key in region.known:
                return region.known[key]
        # Work leaves loops, but not a branch: that may be there to save it.
        home = next((r for r in reversed(candidates) if r.conditional and args), candidates[0])
        varying = any(arg.varying for arg in args) if varying is None else varying
        home.known[key] = self._append(home, op, type, args, detail, varying)
        return home.known[key]

    def _append(
        self, region: Region, op: str, type: Type, args: tuple[Value, ...], detail: Any, varying: bool
    ) -> Value:
        region.operations.append(Value(self, region, op, type, args, detail, varying))
        return region.operations[-1]

    def _depth(self, args: tuple[Value, ...]) -> int:
        if any(arg.region not in self._open for arg in args):
            raise ValueError("a value is used outside its loop, branch or kernel: carry it in a variable")
        return max((arg.region.depth for arg in args), default=0)

    def work(self, region: Region) -> int:
        """Roughly the operations a lane in one pass through a region, leaving out its branches."""
        total = 0
        for o in region.operations:
            if o.op == "loop" and o.args[0].op == "constant":
                total += int(o.args[0].detail) * self.work(o.detail)
            gathers = o.op == "load" and o.args[0].varying
            total += o.varying * (
                _GATHER_WORK if gathers else _DIVISION_WORK if o.op in ("div", "sqrt") else 1
            )
        return total

    def live(self) -> dict[Value, int]:
        """The operations that a result depends on, numbered in order. Targets translate only these."""
        operations = list(walk(self.body))
        assignments: dict[Variable, list[Value]] = {}
        for operation in operations:
            if operation.op == "set":
                assignments.setdefault(operation.detail, []).append(operation)
        pending = [o for o in operations if o.op in ("store", "keep", "loop", "when", "exit", "index")]
        needed: set[Value] = set()
        while pending:
            operation = pending.pop()
            if operation not in needed:
                needed.add(operation)
                pending += operation.args
                if operation.op == "get":
                    pending += assignments.pop(operation.detail, [])
        return {o: number for number, o in enumerate(o for o in operations if o in needed)}


def walk(region: Region) -> Iterator[Value]:
    """Every operation of a region and of those inside it, in order."""
    for operation in region.operations:
        yield operation
        if isinstance(operation.detail, Region):
            yield from walk(operation.detail)
