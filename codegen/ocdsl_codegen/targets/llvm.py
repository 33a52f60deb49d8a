"""A kernel's body as LLVM IR, for the numba target. A varying value is one vector of all the lanes.

So nothing rests on a vectoriser's judgement, and loops inside a path stay as wide as the rest.
"""

import numpy as np

from ocdsl_codegen.kernel import Argument, Kernel, Variable
from ocdsl_codegen.values import BOOL, COMPARISONS, F32, F64, I32, Region, Type, Value

# `contract` allows fused multiply-adds. Any stronger flag would delete the tests for inf and NaN.
_FLOAT = {"add": "fadd contract", "sub": "fsub contract", "mul": "fmul contract", "div": "fdiv"}
_FLOAT |= {"neg": "fneg", "lt": "fcmp olt", "le": "fcmp ole", "eq": "fcmp oeq", "ne": "fcmp une"}
_SIGNED = {"shr": "ashr", "lt": "icmp slt", "le": "icmp sle", "eq": "icmp eq", "ne": "icmp ne"}
_UNSIGNED = _SIGNED | {"shr": "lshr", "lt": "icmp ult", "le": "icmp ule"}
_INSTRUCTIONS = {"f": _FLOAT, "i": _SIGNED, "u": _UNSIGNED, "b": _UNSIGNED}
_INTRINSICS = {"abs": "fabs", "sqrt": "sqrt", "floor": "floor", "ceil": "ceil", "fma": "fma"}
_ALIGNMENT = 64


def print_llvm(kernel: Kernel, symbol: str) -> str:
    """A module that defines `void symbol(i32 task, ...)`. An array is a pointer and an i32 size."""
    return _Printer(kernel).module(symbol)


def _scalar(type: Type) -> str:
    return {BOOL: "i1", F32: "float", F64: "double"}.get(type, f"i{8 * type.itemsize}")


def _literal(value: Value) -> str:
    if value.type.kind == "f":
        return f"0x{int(np.float64(value.detail).view(np.uint64)):016X}"
    return str(int(value.detail))


def _conversion(source: Type, target: Type) -> str:
    widens, signed = target.itemsize > source.itemsize, "s" if source.kind == "i" else "u"
    if source.kind == "f":
        return ("fpext" if widens else "fptrunc") if target.kind == "f" else _float_to(target)
    if target.kind == "f":
        return f"{signed}itofp"
    if target.itemsize == source.itemsize:
        return "bitcast"
    return ("sext" if signed == "s" else "zext") if widens else "trunc"


def _float_to(target: Type) -> str:
    return "fptosi" if target.kind == "i" else "fptoui"


class _Printer:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.lanes, self.live = kernel, kernel.lanes, kernel.live()
        self.names: dict[Value | Variable | Argument, str] = {}
        self.entry: list[str] = []
        self.lines: list[str] = []
        self.definitions: dict[str, str] = {}
        self.exits: list[str] = []
        self.count = 0

    def module(self, symbol: str) -> str:
        parameters = ["i32 %task", *map(self.parameter, self.kernel.arguments)]
        self.region(self.kernel.body)
        head = f"define void @{symbol}({', '.join(parameters)}) noinline nounwind {{"
        rarely = '!0 = !{!"branch_weights", i32 1, i32 100000}'
        rolled = '!1 = !{!"llvm.loop.unroll.disable"}'
        return "\n".join(
            [head, *self.entry, *self.lines, "  ret void", "}", *self.definitions.values(), rarely, rolled]
        )

    def parameter(self, argument: Argument) -> str:
        name = self.names[argument] = f"%{argument.symbol}"
        if argument.kind == "scalar":
            return f"{_scalar(argument.type)} {name}"
        aligned = f" align {_ALIGNMENT}" if argument.kind == "scratch" else ""
        return f"ptr noalias{aligned} {name}, i32 {name}.size"

    def fresh(self) -> str:
        self.count += 1
        return f"v{self.count}"

    def let(self, instruction: str) -> str:
        name = "%" + self.fresh()
        self.lines.append(f"  {name} = {instruction}")
        return name

    def slot(self, type: str) -> str:
        name = "%" + self.fresh()
        self.entry.append(f"  {name} = alloca {type}")
        return name

    def type(self, type: Type, varying: bool) -> str:
        return f"<{self.lanes} x {_scalar(type)}>" if varying else _scalar(type)

    def suffix(self, type: Type, varying: bool) -> str:
        return f"{f'v{self.lanes}' if varying else ''}{'f' if type.kind == 'f' else 'i'}{8 * type.itemsize}"

    def name(self, value: Value, varying: bool = False) -> str:
        """An operand, spread over the lanes if it is uniform and `varying` is asked for."""
        spread, scalar = varying and not value.varying, _scalar(value.type)
        if value.op == "constant":
            return f"splat ({scalar} {_literal(value)})" if spread else _literal(value)
        if not spread:
            return self.names[value]
        vector = self.type(value.type, True)
        first = self.let(f"insertelement {vector} poison, {scalar} {self.names[value]}, i32 0")
        return self.let(
            f"shufflevector {vector} {first}, {vector} poison, {self.type(I32, True)} zeroinitializer"
        )

    def typed(self, value: Value, varying: bool = False) -> str:
        return f"{self.type(value.type, varying or value.varying)} {self.name(value, varying)}"

    def call(self, result: str, function: str, args: list[tuple[str, str]]) -> str:
        types = ", ".join(type for type, _ in args)
        self.definitions.setdefault(function, f"declare {result} @{function}({types})")
        return f"call {result} @{function}({', '.join(f'{type} {name}' for type, name in args)})"

    def region(self, region: Region) -> None:
        for operation in region.operations:
            if operation in self.live and operation.op != "index":
                self.names[operation] = getattr(self, "on_" + operation.op, self.arithmetic)(operation)

    def arithmetic(self, o: Value) -> str:
        type, args = self.type(o.args[0].type, o.varying), [self.name(arg, o.varying) for arg in o.args]
        if o.op in _INTRINSICS:
            function = f"llvm.{_INTRINSICS[o.op]}.{self.suffix(o.type, o.varying)}"
            return self.let(self.call(type, function, [(type, arg) for arg in args]))
        kind = (o.args[0] if o.op in COMPARISONS else o).type.kind
        return self.let(f"{_INSTRUCTIONS[kind].get(o.op, o.op)} {type} {', '.join(args)}")

    def on_task(self, o: Value) -> str:
        return "%task"

    def on_lane(self, o: Value) -> str:
        return _indices(0, self.lanes)

    def on_argument(self, o: Value) -> str:
        return self.names[o.detail]

    def on_size(self, o: Value) -> str:
        return self.names[o.detail] + ".size"

    def on_select(self, o: Value) -> str:
        return self.let(f"select {', '.join(self.typed(arg, o.varying) for arg in o.args)}")

    def on_cast(self, o: Value) -> str:
        conversion = _conversion(o.args[0].type, o.type)
        return self.let(f"{conversion} {self.typed(o.args[0])} to {self.type(o.type, o.varying)}")

    def on_view(self, o: Value) -> str:
        return self.let(f"bitcast {self.typed(o.args[0])} to {self.type(o.type, o.varying)}")

    def on_get(self, o: Value) -> str:
        return self.let(f"load {self.type(o.type, o.varying)}, ptr {self.names[o.detail]}")

    def on_set(self, o: Value) -> None:
        if o.detail not in self.names:
            self.names[o.detail] = self.slot(self.type(o.type, o.varying))
        self.lines.append(f"  store {self.typed(o.args[0], o.varying)}, ptr {self.names[o.detail]}")

    def address(self, array: Argument, index: Value) -> str:
        if array.kind != "scratch":
            return self.let(
                f"getelementptr {_scalar(array.type)}, ptr {self.names[array]}, {self.typed(index)}"
            )
        lane = f", {self.type(I32, True)} {_indices(0, self.lanes)}" if index.varying else ""
        row = f"[{self.lanes} x {_scalar(array.type)}]"
        return self.let(f"getelementptr {row}, ptr {self.names[array]}, {self.typed(index)}{lane}")

    def alignment(self, o: Value) -> int:
        return min(_ALIGNMENT, o.type.itemsize * (self.lanes if o.varying else 1))

    def on_load(self, o: Value) -> str:
        type, address = self.type(o.type, o.varying), self.address(o.detail, o.args[0])
        if not o.args[0].varying:
            return self.let(f"load {type}, ptr {address}, align {self.alignment(o)}")
        args = [(f"<{self.lanes} x ptr>", address), ("i32", str(o.type.itemsize))]
        args += [(self.type(BOOL, True), "splat (i1 true)"), (type, "poison")]
        return self.let(
            self.call(type, f"llvm.masked.gather.{self.suffix(o.type, True)}.v{self.lanes}p0", args)
        )

    def on_keep(self, o: Value) -> None:
        value, address = self.typed(o.args[1], True), self.address(o.detail, o.args[0])
        self.lines.append(f"  store {value}, ptr {address}, align {self.alignment(o)}")

    def on_store(self, o: Value) -> None:
        index, value, inside = o.args
        address = self.address(o.detail, index)
        if o.varying:
            args = [(self.type(o.type, True), self.name(value, True)), (f"<{self.lanes} x ptr>", address)]
            args += [("i32", str(o.type.itemsize)), (self.type(BOOL, True), self.name(inside))]
            function = f"llvm.masked.scatter.{self.suffix(o.type, True)}.v{self.lanes}p0"
            self.lines.append("  " + self.call("void", function, args))
        else:
            after = self.branch(self.name(inside))
            self.lines.append(f"  store {self.typed(value)}, ptr {address}")
            self.join(after)

    def on_reduce(self, o: Value) -> str:
        rest, width, scalar = self.name(o.args[0]), self.lanes, _scalar(o.type)
        if o.type == BOOL:
            return self.let(f"icmp ne i{width} {self.let(f'bitcast <{width} x i1> {rest} to i{width}')}, 0")
        instructions = _INSTRUCTIONS[o.type.kind]
        while width > 1:
            whole, width = f"<{width} x {scalar}>", width // 2
            shuffle, half = f"shufflevector {whole} {rest}, {whole} poison", f"<{width} x {scalar}>"
            a, b = (self.let(f"{shuffle}, <{width} x i32> {_indices(first, width)}") for first in (0, width))
            if o.detail == "add":
                rest = self.let(f"{'fadd' if o.type.kind == 'f' else 'add'} {half} {a}, {b}")
            else:
                less = self.let(f"{instructions['lt']} {half} {a}, {b}")
                rest = self.let(f"select <{width} x i1> {less}, {half} {a}, {half} {b}")
        return self.let(f"extractelement <1 x {scalar}> {rest}, i32 0")

    def on_redo(self, o: Value) -> str:
        flagged, flag, fast, *args = o.args
        type = self.type(o.type, o.varying)
        result = self.slot(type)
        self.lines.append(f"  store {self.typed(fast)}, ptr {result}")
        after = self.branch(self.name(flagged), ", !prof !0")
        function = self.library_function(o)
        slow = self.let(f"call {type} @{function}({', '.join(self.typed(arg, o.varying) for arg in args)})")
        merged = self.let(f"select {self.typed(flag, o.varying)}, {type} {slow}, {self.typed(fast)}")
        self.lines.append(f"  store {type} {merged}, ptr {result}")
        self.join(after)
        return self.let(f"load {type}, ptr {result}")

    def library_function(self, o: Value) -> str:
        """A function that calls the C library lane by lane, kept out of the hot code."""
        type, suffix = self.type(o.type, o.varying), self.suffix(o.type, o.varying)
        name = f"redo.{o.detail}.{suffix}"
        if o.detail == "fmod":
            parameters, body = f"{type} %x, {type} %y", f"frem {type} %x, %y"
        else:
            parameters, body = f"{type} %x", self.call(type, f"llvm.{o.detail}.{suffix}", [(type, "%x")])
        head = f"define internal {type} @{name}({parameters}) cold noinline nounwind"
        self.definitions[name] = f"{head} {{\n  %result = {body}\n  ret {type} %result\n}}"
        return name

    def branch(self, condition: str, weights: str = "", otherwise: str | None = None) -> str:
        """Goes on only if the condition holds, and gives the label of where to go if not."""
        then, otherwise = self.fresh(), otherwise or self.fresh()
        self.lines += [f"  br i1 {condition}, label %{then}, label %{otherwise}{weights}", f"{then}:"]
        return otherwise

    def join(self, label: str) -> None:
        self.lines += [f"  br label %{label}", f"{label}:"]

    def on_when(self, o: Value) -> None:
        after = self.branch(self.name(o.args[0]))
        self.region(o.detail)
        self.join(after)

    def on_exit(self, o: Value) -> None:
        self.branch(self.let(f"xor i1 {self.name(o.args[0])}, true"), otherwise=self.exits[-1])

    def on_loop(self, o: Value) -> None:
        counter, head = self.slot("i32"), self.fresh()
        self.lines.append(f"  store i32 0, ptr {counter}")
        self.join(head)
        index = self.names[o.detail.operations[0]] = self.let(f"load i32, ptr {counter}")
        self.exits.append(self.branch(self.let(f"icmp slt i32 {index}, {self.name(o.args[0])}")))
        self.region(o.detail)
        self.lines.append(f"  store i32 {self.let(f'add nsw i32 {index}, 1')}, ptr {counter}")
        # Unrolling would only add compile time: a block already holds several vectors.
        self.definitions[head] = f"!{self.count} = distinct !{{!{self.count}, !1}}"
        self.lines += [f"  br label %{head}, !llvm.loop !{self.count}", f"{self.exits.pop()}:"]


def _indices(first: int, count: int) -> str:
    return f"<{', '.join(f'i32 {first + k}' for k in range(count))}>"
