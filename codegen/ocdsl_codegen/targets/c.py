"""A kernel as C99 that needs only libm. Each run of varying operations becomes one loop over the lanes."""

import math
from collections.abc import Iterable

from ocdsl_codegen.kernel import Argument, Kernel, Variable
from ocdsl_codegen.values import BOOL, F32, F64, Region, Type, Value

_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"}
_OPERATORS |= {"shl": "<<", "shr": ">>", "lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_FUNCTIONS = {"abs": "fabs", "sqrt": "sqrt", "floor": "floor", "ceil": "ceil", "fma": "fma"}
_EACH_LANE = "for (int lane = 0; lane < {}; ++lane)"

_LONG = 20  # operations of a lane loop whose latency is worth hiding

PRELUDE = """\
#if defined(__GNUC__) && !defined(__clang__)
/* Lets gcc vectorise and fuse. Unlike fast maths, these keep inf and NaN. */
#pragma GCC optimize("no-math-errno", "no-trapping-math", "fp-contract=fast", "no-thread-jumps")
#if defined(__AVX512F__) && __GNUC__ >= 8
#pragma GCC target("prefer-vector-width=512")
#endif
#ifndef __cplusplus
double sqrt(double) __attribute__((const));
float sqrtf(float) __attribute__((const));
#endif
#define INDEPENDENT _Pragma("GCC ivdep")
/* A loop that also fills a narrow array runs several vectors side by side, which hides their latency. */
#define KEEP(narrow) __asm__("" : : "m"(narrow))
#else
#define INDEPENDENT
#define KEEP(narrow) (void)narrow
#endif

#include <math.h>
#include <stdint.h>

#ifdef __cplusplus
#define restrict __restrict
#endif
#define DEFINE_VIEW(From, To) \\
    static inline To view_##From##_##To(From x) { union { From from; To to; } u; u.from = x; return u.to; }
"""


def print_c(kernel: Kernel) -> str:
    """A file that defines `void NAME(int32_t task, ...)`. An array is a pointer and an `int32_t` size.

    The caller supplies scratch, with `size` entries for each lane.
    """
    return f"{PRELUDE}\n{c_views([kernel])}\n\n{c_function(kernel)}\n"


def c_function(kernel: Kernel) -> str:
    """The function alone, for a file that has the `PRELUDE` and its `c_views`."""
    return Printer(kernel).definition()


def c_views(kernels: Iterable[Kernel]) -> str:
    pairs = {(c_type(o.args[0].type), c_type(o.type)) for k in kernels for o in k.live() if o.op == "view"}
    return "\n".join(f"DEFINE_VIEW({source}, {target})" for source, target in sorted(pairs))


def c_type(type: Type) -> str:
    return {BOOL: "int32_t", F32: "float", F64: "double"}.get(type, f"{type}_t")


def _function(name: str, type: Type, args: list[str]) -> str:
    return f"{name}{'f' if type == F32 else ''}({', '.join(args)})"


def _literal(value: Value) -> str:
    number = value.detail.item()
    if value.type.kind != "f":
        text = f"{number + 1}LL - 1" if number < 0 else f"{int(number)}ULL"
    elif math.isfinite(number):
        text = number.hex()
    else:
        text = "NAN" if math.isnan(number) else "INFINITY" if number > 0 else "-INFINITY"
    return f"({c_type(value.type)})({text})"


def _parameter(argument: Argument) -> str:
    type, name = c_type(argument.type), argument.symbol
    if argument.kind == "scalar":
        return f"{type} {name}"
    return f"{'const ' if argument.kind == 'input' else ''}{type} *restrict {name}, int32_t n{name}"


def _in_lane_loop(o: Value) -> bool:
    return o.varying and o.op != "redo"


def _ends_lane_loop(o: Value) -> bool:
    """Whether an operation that is not in the lane loop must wait for it."""
    return o.op in ("reduce", "redo", "loop", "when", "exit", "store") or (
        o.op == "load" and o.detail.kind == "output"
    )


class Printer:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.live = kernel, kernel.live()
        self.each_lane = "INDEPENDENT " + _EACH_LANE.format(kernel.lanes)
        self.variables: dict[Variable, str] = {}
        self.users: dict[Value, set[Value]] = {o: set() for o in self.live}
        for operation in self.live:
            for arg in operation.args:
                self.users.get(arg, set()).add(operation)
            if operation.op == "set":
                self.variables.setdefault(operation.detail, f"w{len(self.variables)}")
        # The varying values that outlive their lane loop, and so are arrays.
        self.arrays: set[Value] = set()

    def definition(self) -> str:
        arguments = self.kernel.arguments
        unused = ["task", *(a.symbol for a in arguments)]
        unused += ["n" + a.symbol for a in arguments if a.kind != "scalar"]
        body = [" ".join(f"(void){name};" for name in unused)]
        body += [self.declaration(v.type, name, v.varying) for v, name in self.variables.items()]
        head = f"void {self.kernel.name}({', '.join(['int32_t task', *map(_parameter, arguments)])})"
        return "\n".join(braced(head, body + self.region(self.kernel.body)))

    def declaration(self, type: Type, name: str, varying: bool) -> str:
        return f"{c_type(type)} {name}{f'[{self.kernel.lanes}]' if varying else ''};"

    def name(self, value: Value) -> str:
        if value.op == "constant":
            return _literal(value)
        return f"v{self.live[value]}{'[lane]' if value in self.arrays else ''}"

    def array(self, value: Value) -> str:
        self.arrays.add(value)
        return self.declaration(value.type, f"v{self.live[value]}", True)

    def region(self, region: Region) -> list[str]:
        lines: list[str] = []
        waiting: list[Value] = []
        for operation in region.operations:
            if operation not in self.live or operation.op == "index":
                continue
            if _in_lane_loop(operation):
                waiting.append(operation)
                continue
            if _ends_lane_loop(operation):
                lines += self.lane_loop(waiting)
                waiting = []
            lines += self.statement(operation)
        return lines + self.lane_loop(waiting)

    def lane_loop(self, operations: list[Value]) -> list[str]:
        inside = set(operations)
        lines = [self.array(o) for o in operations if not self.users[o] <= inside]
        body = [line for operation in operations for line in self.statement(operation)]
        if len(body) < _LONG:
            return lines + braced(self.each_lane, body) if body else []
        narrow = f"int{16 if self.kernel.lanes <= 32 else 8}_t"
        loop = braced(self.each_lane, [*body, f"narrow[lane] = ({narrow})lane;"])
        return lines + braced("", [f"{narrow} narrow[{self.kernel.lanes}];", *loop, "KEEP(narrow);"])

    def statement(self, o: Value) -> list[str]:
        args = [self.name(arg) for arg in o.args]
        match o.op:
            case "loop":
                index = self.name(o.detail.operations[0])
                return braced(
                    f"for (int32_t {index} = 0; {index} < {args[0]}; ++{index})", self.region(o.detail)
                )
            case "when":
                return braced(f"if ({args[0]})", self.region(o.detail))
            case "exit":
                return [f"if ({args[0]}) break;"]
            case "set":
                return [f"{self.place(o, args)} = {args[0]};"]
            case "keep":
                return [f"{self.place(o, args)} = {args[1]};"]
            case "store":
                return [f"if ({args[2]}) {self.place(o, args)} = {args[1]};"]
            case "reduce":
                return self.reduction(o)
            case "redo" if o.varying:
                declaration, name = self.array(o), self.name(o)
                redone = f"if ({args[0]}) {self.each_lane} {name} = {self.expression(o, args)};"
                return [declaration, f"{self.each_lane} {name} = {args[2]};", redone]
        declared = "" if o in self.arrays else f"const {c_type(o.type)} "
        return [f"{declared}{self.name(o)} = {self.expression(o, args)};"]

    def place(self, o: Value, args: list[str]) -> str:
        if isinstance(o.detail, Variable):
            return self.variables[o.detail] + ("[lane]" if o.varying else "")
        index = f"(int64_t){args[0]} * {self.kernel.lanes} + lane" if o.detail.kind == "scratch" else args[0]
        return f"{o.detail.symbol}[{index}]"

    def expression(self, o: Value, args: list[str]) -> str:
        type = c_type(o.type)
        match o.op:
            case "task" | "lane":
                return o.op
            case "argument" | "size":
                return f"{'n' if o.op == 'size' else ''}{o.detail.symbol}"
            case "get" | "load":
                return self.place(o, args)
            case "select":
                return "{} ? {} : {}".format(*args)
            case "cast":
                return f"({type}){args[0]}"
            case "view":
                return f"view_{c_type(o.args[0].type)}_{type}({args[0]})"
            case "redo":
                return f"{args[1]} ? {_function(o.detail, o.type, args[3:])} : {args[2]}"
            case "neg":
                return f"-{args[0]}"
            case "add" | "sub" | "mul" | "shl" if o.type.kind == "i":
                # Integers wrap, which C defines only for unsigned ones.
                return f"({type})((u{type}){args[0]} {_OPERATORS[o.op]} (u{type}){args[1]})"
            case "lt" | "le" | "eq" | "ne" if o.args[0] is o.args[1] and o.args[0].type.kind != "f":
                return str(int(o.op in ("le", "eq")))  # compilers warn of comparing an integer with itself
        if o.op in _FUNCTIONS:
            return _function(_FUNCTIONS[o.op], o.type, args)
        return f"{args[0]} {_OPERATORS[o.op]} {args[1]}"

    def reduction(self, o: Value) -> list[str]:
        name, source = self.name(o), self.name(o.args[0])
        if o.type == BOOL:
            return [f"int32_t {name} = 0;", f"{_EACH_LANE.format(self.kernel.lanes)} {name} |= {source};"]
        body = [self.declaration(o.type, "rest", True), f"{self.each_lane} rest[lane] = {source};"]
        # Each half is written out, since gcc vectorises only loops of a known length well.
        for half in (self.kernel.lanes >> n for n in range(1, self.kernel.lanes.bit_length())):
            low, high = "rest[lane]", f"rest[lane + {half}]"
            both = f"{low} < {high} ? {low} : {high}" if o.detail == "min" else f"{low} + {high}"
            body.append(f"{_EACH_LANE.format(half)} {low} = {both};")
        return [self.declaration(o.type, name, False), *braced("", [*body, f"{name} = rest[0];"])]


def braced(head: str, body: list[str]) -> list[str]:
    return [f"{head} {{".strip(), *("    " + line for line in body), "}"]
