"""Routines: scalar code around the kernels, written once for every language.

A routine is a kernel of one lane that may also call the maths library, other routines and kernels. Its
arrays have known shapes, so their indices are not checked.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from numpy.typing import NDArray

from ocdsl_codegen.kernel import Argument, Kernel, Variable, walk
from ocdsl_codegen.values import BOOL, F64, I32, Operand, Type, Value, select

Shape = tuple[int | str, ...]
"""A length that is a string is an expression of the routine's whole numbers, in any language."""


@dataclass(frozen=True, eq=False)
class Data:
    """Numbers that are written into the file."""

    name: str
    values: NDArray[Any]


@dataclass(eq=False)
class Parameter(Argument):
    """A number or an array of a routine. The caller gives the first three roles, and gets the results."""

    role: Literal["number", "given", "updated", "result", "local", "data"] = "local"
    shape: Shape = ()
    default: Data | float | None = None
    optional: bool = False  # an array that may be missing, and has no default
    whole: Parameter | None = None  # of which this is a part
    offset: int = 0

    def __getitem__(self, index: Value | int) -> Value:
        place = (self.kernel.value(index, I32) + self.offset,)
        if self.kind == "input":
            return self.kernel.pure("load", self.type, place, self.whole or self)
        return self.kernel.emit("load", self.type, place, self.whole or self, False)

    def __setitem__(self, index: Value | int, value: Operand) -> None:
        args = (self.kernel.value(index, I32) + self.offset, self.kernel.value(value, self.type))
        self.kernel.emit("store", self.type, args, self.whole or self, False)

    def part(self, offset: int, length: int) -> Parameter:
        return replace(self, whole=self.whole or self, offset=self.offset + offset, length=length)

    @property
    def count(self) -> str:
        """Of its entries, as source."""
        if self.length is not None:
            return str(max(self.length, 1))
        return " * ".join(f"({n})" if " " in str(n) else str(n) for n in self.shape)


@dataclass(frozen=True, eq=False)
class Call:
    callee: Kernel
    arrays: Mapping[Argument, Parameter]


class Routine(Kernel):
    """One with a `doc` is an entry point. Only those may `require`."""

    def __init__(self, name: str, doc: str = "") -> None:
        self.labels: dict[Value | Variable, str] = {}  # any text; printers make names of it
        super().__init__(name, 1)
        self.name, self.doc = name, doc
        self.parameters: list[Parameter] = []
        self.failures: list[str] = []
        self._kept: dict[Any, Parameter] = {}

    def number(self, name: str, type: Type = F64, default: float | None = None) -> Value:
        return self.pure("argument", type, (), self._add(name, "scalar", type, "number", (), default=default))

    def given(self, name: str, *shape: int | str, default: Data | None = None) -> Parameter:
        return self._add(name, "input", F64, "given", shape, default=default)

    def optional(self, name: str, length: int) -> tuple[Parameter, Value]:
        """An array, and whether it was given."""
        array = self._add(name, "input", F64, "given", (length,), optional=True)
        return array, self.pure("present", BOOL, (), array)

    def updated(self, name: str, length: int, type: Type = F64) -> Parameter:
        return self._add(name, "output", type, "updated", (length,))

    def result(self, name: str, *shape: int | str) -> Parameter:
        return self._add(name, "output", F64, "result", shape)

    def local(self, name: str, length: int, type: Type = F64) -> Parameter:
        return self._add(name, "output", type, "local", (length,))

    def data(self, data: Data) -> Parameter:
        if data not in self._kept:
            self._kept[data] = self._add(data.name, "input", F64, "data", (data.values.size,), default=data)
        return self._kept[data]

    def _add(self, name: str, kind: Any, type: Type, role: Any, shape: Shape, **more: Any) -> Parameter:
        fixed = [n for n in shape if isinstance(n, int)]
        length = math.prod(fixed) if len(fixed) == len(shape) else None
        self.parameters.append(
            Parameter(self, name, name, kind, type, length, role=role, shape=shape, **more)
        )
        return self.parameters[-1]

    def of(self, *roles: str) -> list[Parameter]:
        return [p for p in self.parameters if p.role in roles]

    @property
    def signature(self) -> list[Parameter]:
        return self.of("number", "given", "updated") + self.of("result")

    def library(self, function: str, *args: Value) -> Value:
        """One of C's, by its name there; or `min`, `max`, `mod` or `sign`, as NumPy has them."""
        return self.pure("library", F64, args, function)

    def place(self, position: Value, length: int) -> Value:
        """The index from 0 for a real position from 1, held within this length. NaN gives the first."""
        return self.pure("library", I32, (position, self.value(length, F64)), "place")

    def require(self, condition: Value, failure: str) -> None:
        """Otherwise the routine ends, and reports this."""
        if failure not in self.failures:
            self.failures.append(failure)
        self.emit("require", BOOL, (condition,), failure, False)

    def call(self, callee: Kernel, arguments: Mapping[str, Any], tasks: Value | int = 1) -> None:
        """Arguments go by name, as to a launch. A kernel's scratch is allotted here."""
        numbers, arrays = [self.value(tasks, I32)], {}
        for a in callee.signature if isinstance(callee, Routine) else callee.arguments:
            if a.kind == "scalar":
                numbers.append(self.value(arguments[a.name], a.type))
            elif a.kind == "scratch":
                if a not in self._kept:
                    length = a.bind(arguments) * callee.lanes
                    self._kept[a] = self._add(
                        f"{a.name}{len(self._kept)}", "scratch", a.type, "local", (length,)
                    )
                arrays[a] = self._kept[a]
            else:
                arrays[a] = arguments[a.name]
                if arrays[a].type != a.type:
                    raise TypeError(f"{a.name} must be of type {a.type}")
        self.emit("call", BOOL, tuple(numbers), Call(callee, arrays), False)

    def copy(self, target: Parameter, source: Parameter | float) -> None:
        for n in self.each(target.length or 0):
            target[n] = source[n].astype(target.type) if isinstance(source, Parameter) else source

    def variable(self, start: Value, *, varying: bool = False) -> Variable:
        return super().variable(start, varying=False)

    def carried(self, label: str, start: Operand, type: Type = F64) -> Variable:
        variable = self.variable(self.value(start, type))
        self.labels[variable] = label
        return variable

    def pure(
        self, op: str, type: Type, args: tuple[Value, ...], detail: Any = None, varying: bool | None = None
    ) -> Value:
        """With the tidying that a reader expects."""
        numbers = [a.detail.item() if a.op == "constant" else None for a in args]
        if op == "cast" and numbers[0] is not None:
            return self.value(type.type(numbers[0]), type)
        if op == "cast" and args[0].type == BOOL:
            return select(args[0], self.value(1, type), 0)
        if type == I32 and op in ("add", "sub", "mul"):
            a, b = numbers
            if a is not None and b is not None:
                return self.value(a * b if op == "mul" else a + b if op == "add" else a - b, type)
            if b == int(op == "mul"):
                return args[0]
            if op != "mul" and b is not None and args[0].op == "add" and args[0].args[1].op == "constant":
                return args[0].args[0] + int(args[0].args[1].detail.item() + (b if op == "add" else -b))
        if op == "add" and args[1].op == "neg":
            return args[0] - args[1].args[0]
        return super().pure(op, type, args, detail, False)

    def live(self) -> dict[Value, int]:
        operations = list(walk(self.body))
        needed = {o for o in operations if o.op in EFFECTS or o.op == "index"}
        for operation in reversed(operations):
            if operation in needed:
                needed.update(operation.args)
        return {o: number for number, o in enumerate(o for o in operations if o in needed)}

    @property
    def callees(self) -> list[Kernel]:
        return list(dict.fromkeys(o.detail.callee for o in walk(self.body) if o.op == "call"))


EFFECTS = ("store", "set", "loop", "when", "exit", "call", "require")


@dataclass(frozen=True)
class Program:
    """What a file holds. Of its text, only `about` and `names` may come from outside."""

    about: Sequence[str]  # paragraphs
    sizes: Mapping[str, int]
    names: Mapping[str, Sequence[str]]
    entries: Sequence[Routine]
    public: Sequence[Data] = field(default_factory=list)

    def functions(self) -> list[Kernel]:
        """Each once, after those that it calls."""

        def below(function: Kernel) -> Iterator[Kernel]:
            for callee in function.callees if isinstance(function, Routine) else ():
                yield from below(callee)
            yield function

        return list(dict.fromkeys(f for entry in self.entries for f in below(entry)))

    def data(self) -> dict[Data, str]:
        """Each with a name of its own. Those that are not public start with an underscore."""
        routines = [f for f in self.functions() if isinstance(f, Routine)]
        used = [p.default for r in routines for p in r.of("given")]
        used += [o.detail.default for r in routines for o in r.live() if o.op == "load"]
        private = dict.fromkeys(d for d in used if isinstance(d, Data) and d not in self.public)
        return {d: d.name for d in self.public} | {d: f"_{d.name}{n}" for n, d in enumerate(private)}
