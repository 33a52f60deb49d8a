"""A program as a C99 file and its header. It needs only libm, allocates nothing and keeps no state."""

import math
from collections.abc import Iterator, Mapping
from typing import ClassVar

from ocdsl_codegen.kernel import Argument, Kernel
from ocdsl_codegen.targets.c import PRELUDE, braced, c_function, c_type, c_views
from ocdsl_codegen.targets.standalone.routine import Call, Data, Parameter, Program, Routine
from ocdsl_codegen.targets.standalone.scalar import (
    BOTH,
    CHOICE,
    EITHER,
    NOT,
    SIGN,
    SUM,
    Statements,
    Text,
    harmless,
    listed,
    wrapped,
)
from ocdsl_codegen.values import F32, F64, I32, Type

_MODEST = 2**14  # bytes of stack; a function that needs more also comes in a form that takes a workspace
_ALIGNED = """\
#ifdef __GNUC__
#define ALIGNED __attribute__((aligned(64)))
#else
#define ALIGNED
#endif"""
_OWN = {
    "min": "double own_min(double a, double b) { return a < b || a != a ? a : b; }",
    "max": "double own_max(double a, double b) { return a > b || a != a ? a : b; }",
    "sign": "double own_sign(double a) { return a > 0 ? 1 : a < 0 ? -1 : a; }",
    "mod": "double own_mod(double a, double b) {\n"
    "    a = fmod(a, b);\n    return a != 0 && (a < 0) != (b < 0) ? a + b : a;\n}",
    "place": "int32_t own_place(double at, double n) { return at > 1 ? (int32_t)(at < n ? at : n) - 1 : 0; }",
}


class CFiles:
    """Every name that is seen outside starts with `prefix`."""

    def __init__(self, program: Program, prefix: str) -> None:
        self.program, self.prefix = program, prefix
        self.data = {d: f"{prefix}_{name.lstrip('_')}" for d, name in program.data().items()}
        self.helpers: dict[str, None] = {}

    def header(self, usage: str) -> str:
        program, prefix = self.program, self.prefix
        about = [line for paragraph in program.about for line in (*wrapped(harmless(paragraph)), "")]
        lines = [*_comment([*about, *usage.splitlines()]), ""]
        lines += [f"#ifndef {prefix}_INCLUDED", f"#define {prefix}_INCLUDED", "", "#include <stdint.h>", ""]
        lines += ["#ifdef __cplusplus", 'extern "C" {', "#endif", ""]
        lines += [f"#define {prefix}_{name} {size}" for name, size in program.sizes.items()]
        lines += ["", "/* Each list of names ends with NULL. */"]
        lines += [f"extern const char *const {prefix}_{name}[];" for name in program.names]
        lines += [f"extern const double {self.data[d]}[];" for d in program.public]
        for entry in program.entries:
            for doc, head, _ in self._forms(entry):
                lines += ["", *doc, *wrapped(head + ";", "", "    ")]
        return "\n".join([*lines, "", "#ifdef __cplusplus", "}", "#endif", "", "#endif", ""])

    def source(self, header: str) -> str:
        """It starts with the header's text, so it does not depend on what that file is called."""
        program, functions = self.program, self.program.functions()
        kernels = [f for f in functions if not isinstance(f, Routine)]
        parts = [self.routine(f) if isinstance(f, Routine) else self.kernel(f) for f in functions]
        for entry in program.entries:
            parts += ["\n".join(braced(head, body)) for _, head, body in self._forms(entry)]
        top = [header + "\n" + self.prelude(kernels)]
        for name, texts in program.names.items():
            head = f"const char *const {self.prefix}_{name}[] = {{"
            top.append("\n".join(listed(head, [*map(_string, texts), "0"], "};")))
        for data, name in self.data.items():
            items = ", ".join(map(_number, data.values.ravel().tolist())) or "0"
            line = f"{'' if data in program.public else 'static '}const double {name}[] = {{{items}}};"
            top.append("\n".join(wrapped(line, "", "    ")))
        top += ["static " + _OWN[name] for name in self.helpers]
        return "\n\n".join(top + parts) + "\n"

    def prelude(self, kernels: list[Kernel]) -> str:
        return f"{PRELUDE}{c_views(kernels)}\n\n{_ALIGNED}"

    def kernel(self, kernel: Kernel) -> str:
        return "static " + c_function(kernel)

    def launch(self, call: Call, tasks: str, values: dict[Argument, list[str]]) -> list[str]:
        passed = ", ".join(["task", *(text for texts in values.values() for text in texts)])
        line = wrapped(f"{call.callee.name}({passed});", "", "    ")
        return braced(f"for (int32_t task = 0; task < {tasks}; ++task)", line)

    def routine(self, routine: Routine) -> str:
        """Its arrays, and those of all that it calls, lie in one struct."""
        lines, parameters = [], [_declared(p) for p in routine.signature]
        if fields := self._fields(routine):
            lines = [*braced(f"struct {routine.name}_work", fields)[:-1], "};", ""]
            parameters.append(f"struct {routine.name}_work *work")
        body = [" ".join(f"(void){p.name};" for p in routine.signature) + " (void)work;" * bool(fields)]
        body += [*_C(routine, self).lines(), "return 0;"]
        return "\n".join(lines + braced(f"static int {routine.name}_body({', '.join(parameters)})", body))

    def locals(self, routine: Routine) -> list[Parameter]:
        return routine.of("local")

    def _fields(self, routine: Routine) -> list[str]:
        fields = [f"ALIGNED {c_type(p.type)} {p.name}[{p.count}];" for p in self.locals(routine)]
        below = [f for f in routine.callees if isinstance(f, Routine) and self.work(f)]
        return fields + [f"struct {f.name}_work {f.name}_work;" for f in below]

    def work(self, routine: Routine) -> int:
        """At least the bytes of its struct."""
        own = sum(64 * math.ceil(int(p.count) * p.type.itemsize / 64) for p in self.locals(routine))
        return own + sum(self.work(f) for f in routine.callees if isinstance(f, Routine))

    def run(self, routine: Routine, arguments: list[str]) -> list[str]:
        """Statements that find the routine its memory, and return its status."""
        if not self.work(routine):
            return [f"return {routine.name}_body({', '.join(arguments)});"]
        return [
            f"struct {routine.name}_work work;",
            f"return {routine.name}_body({', '.join(arguments)}, &work);",
        ]

    def _forms(self, routine: Routine) -> Iterator[tuple[list[str], str, list[str]]]:
        """Each form in which the header offers it: its comment, its head and its body."""
        name, results, work = f"{self.prefix}_{routine.name}", routine.of("result"), self.work(routine)
        declared = [_declared(p) for p in routine.signature]
        passed = [
            f"{p.name} ? {p.name} : {self.data[p.default]}" if isinstance(p.default, Data) else p.name
            for p in routine.signature
        ]
        doc = [
            *wrapped(harmless(routine.doc)),
            *wrapped(", ".join(filter(None, map(_described, routine.signature)))),
        ]
        doc += [
            line
            for n, text in enumerate(routine.failures, 1)
            for line in wrapped(f"Status {n}: {text}.", "", "  ")
        ]
        doc += [f"It needs {work:,} bytes of memory."] * (work > _MODEST)
        scalar = not results[0].shape
        yield _comment(doc), f"int {name}{'_all' * scalar}({', '.join(declared)})", self.run(routine, passed)
        if scalar:
            asked = routine.signature[: -len(results)]
            call = f"{name}_all({', '.join([p.name for p in asked] + ['&' + p.name for p in results])})"
            body = [
                f"double {', '.join(p.name + ' = 0' for p in results)};",
                f"return {call} ? NAN : {results[0].name};",
            ]
            head = f"double {name}({', '.join(map(_declared, asked))})"
            yield _comment([f"Returns only the {results[0].name}, or NaN on failure."]), head, body
        if work > _MODEST:
            size, struct = f"{name}_WORK", f"struct {routine.name}_work"
            doc = _comment([f"The same, in {size} bytes of the caller's."])
            body = [f"{struct} *aligned = ({struct} *)((char *)work + (0 - (uintptr_t)work) % 64);"]
            body += [f"return {routine.name}_body({', '.join(passed)}, aligned);"]
            yield (
                [*doc, f"#define {size} {work + 64}"],
                f"int {name}_in({', '.join(declared)}, void *work)",
                body,
            )


def _comment(lines: list[str]) -> list[str]:
    if len(lines) == 1:
        return [f"/* {lines[0]} */"]
    return [f"/* {lines[0]}", *(f" * {line}".rstrip() for line in lines[1:]), " */"]


def _declared(p: Parameter) -> str:
    if p.role == "number":
        return f"{'int' if p.type == I32 else c_type(p.type)} {p.name}"
    return f"{'const ' * (p.kind == 'input')}{c_type(p.type)} *{p.name}"


def _described(p: Parameter) -> str:
    if not p.shape:
        return ""
    missing = p.optional or p.default is not None
    return p.name + "".join(f"[{n}]" for n in p.shape) + " or NULL" * missing


def _number(number: float) -> str:
    return repr(number).replace("inf", "INFINITY").replace("nan", "NAN")


def _string(text: str) -> str:
    plain = (
        chr(b) if b < 128 and (chr(b).isalnum() or chr(b) in "_[], ") else f"\\{b:03o}" for b in text.encode()
    )
    return '"' + "".join(plain) + '"'


class _C(Statements):
    # No keyword, and no macro that a header may define, ends with one underscore.
    WORDS: ClassVar[Mapping[str, str]] = {
        "not": "!",
        "break": "break;",
        "present": "{} != 0",
        "after a label": "_",
    }

    def __init__(self, routine: Routine, files: CFiles) -> None:
        super().__init__(routine, ())
        self._files = files

    def literal(self, number: float, type: Type) -> str:
        return _number(number) if type in (F32, F64) else str(int(number))

    def array(self, array: Parameter) -> str:
        if array.whole:
            return f"{self.array(array.whole)} + {array.offset}"
        if array.role == "data" and isinstance(array.default, Data):
            return self._files.data[array.default]
        return f"work->{array.name}" if array.role == "local" else array.name

    def choice(self, *args: Text) -> Text:
        return Text("{} ? {} : {}".format(*(arg.within(EITHER) for arg in args)), CHOICE)

    def logic(self, op: str, *args: Text) -> Text:
        rank, sign = (BOTH, " && ") if op == "and" else (EITHER, " || ")
        return Text(sign.join(arg.code if arg.rank == rank else arg.within(NOT) for arg in args), rank)

    def cast(self, value: Text, type: Type) -> Text:
        return Text(f"({c_type(type)}){value.within(SIGN)}", SIGN)

    def function(self, name: str) -> str:
        if name in _OWN:
            self._files.helpers[name] = None
        return f"own_{name}" if name in _OWN else "fabs" if name == "abs" else name

    def assignment(self, target: str, code: str, declared: Type | None) -> str:
        return f"{'' if declared is None else c_type(declared) + ' '}{target} = {code};"

    def loop(self, index: str, count: Text, body: list[str]) -> list[str]:
        return braced(f"for (int32_t {index} = 0; {index} < {count.within(SUM)}; ++{index})", body)

    def branch(self, condition: str, body: list[str]) -> list[str]:
        return braced(f"if ({condition})", body)

    def failure(self, message: str) -> str:
        return f"return {self.routine.failures.index(message) + 1};"

    def call(self, call: Call, numbers: list[str]) -> list[str]:
        callee, (tasks, *rest) = call.callee, numbers
        if isinstance(callee, Routine):
            values = [
                rest.pop(0) if a.kind == "scalar" else self.array(call.arrays[a]) for a in callee.signature
            ]
            values += [f"&work->{callee.name}_work"] * bool(self._files.work(callee))
            return wrapped(f"if ({callee.name}_body({', '.join(values)})) return -1;", "", "    ")
        passed = {a: [rest.pop(0)] for a in callee.arguments if a.kind == "scalar"}
        for a, array in call.arrays.items():
            size = str(int(array.count) // callee.lanes) if a.kind == "scratch" else array.count
            passed[a] = [self.array(array), size]
        return self._files.launch(call, tasks, {a: passed[a] for a in callee.arguments})
