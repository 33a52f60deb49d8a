"""A program as one module that needs only NumPy and numba.

Routines become ordinary Python. Kernels keep their LLVM bodies, at the bottom of the file.
"""

import builtins
import hashlib
import keyword
import math
from collections.abc import Collection, Mapping
from typing import ClassVar

from ocdsl_codegen.kernel import Kernel
from ocdsl_codegen.targets.llvm import print_llvm
from ocdsl_codegen.targets.standalone.routine import Call, Data, Parameter, Program, Routine
from ocdsl_codegen.targets.standalone.scalar import (
    ATOM,
    BOTH,
    EITHER,
    Statements,
    Text,
    harmless,
    indented,
    listed,
    wrapped,
)
from ocdsl_codegen.values import BOOL, F64, Type

_FUNCTIONS = {"abs": "abs", "place": "_place", "min": "np.minimum", "max": "np.maximum", "pow": "np.power"}
_FUNCTIONS |= {name: f"np.{name}" for name in ("floor", "ceil", "rint", "sign", "mod")}

_IMPORTS = """\
import math

import numpy as np
from llvmlite import binding, ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic, overload, register_jitable

_compiled = njit(nogil=True, error_model="numpy")"""

_SUPPORT = '''\
def _floats(value):
    return np.ascontiguousarray(value, np.float64)


@overload(_floats)
def _floats_in_numba(value):
    return lambda value: np.ascontiguousarray(np.asarray(value, np.float64))


@register_jitable
def _is_plain(array):
    return array.dtype.kind == "f" and array.itemsize == 8 and array.flags.c_contiguous


def _vector(value, default, size, complaint):
    """A flat array of this size. Outside numba, a dict gives params by name."""
    if value is None:
        return default.copy()
    if isinstance(value, dict) and default is PARAMS:
        return with_params(**value)
    if np.size(value) != size:
        raise ValueError(complaint)
    return _floats(value).ravel()


@overload(_vector)
def _vector_in_numba(value, default, size, complaint):
    def missing(value, default, size, complaint):
        return default

    def given(value, default, size, complaint):
        vector = _floats(value).ravel()
        if len(vector) != size:
            raise ValueError(complaint)
        return vector

    return missing if value is None or isinstance(value, types.NoneType | types.Omitted) else given


def with_params(**values):
    """A copy of PARAMS with these changes. An array is given whole."""
    params, owners = PARAMS.copy(), np.array([name.split("[")[0] for name in PARAM_NAMES], str)
    for name, value in values.items():
        if name not in owners:
            raise ValueError(f"{name!r} is not among the params: {', '.join(dict.fromkeys(owners))}")
        params[owners == name] = np.ravel(value)
    return params


@_compiled
def _where(condition, then, otherwise):
    return then if condition else otherwise


@_compiled
def _place(position, length):
    return int(min(position, length)) - 1 if position > 1 else 0


@_compiled
def _aligned(size, dtype):
    array = np.empty(size + 16, dtype)
    first = (64 - np.int64(array.ctypes.data) % 64) % 64 // array.itemsize
    return array[first : first + size]


def _vector_code(symbol):
    """One of the bodies below, as a function of a tuple of its arguments."""

    @intrinsic
    def task(typing, arguments):
        def generate(context, builder, signature, args):
            module = binding.parse_assembly(_BODIES[symbol])
            module.triple, module.data_layout = builder.module.triple, builder.module.data_layout
            context.active_code_library.add_llvm_module(module)
            values = [
                context.make_array(kind)(context, builder, value).data
                if isinstance(kind, types.Array)
                else value
                for kind, value in zip(arguments, cgutils.unpack_tuple(builder, args[0]))
            ]
            shape = ir.FunctionType(ir.VoidType(), [value.type for value in values])
            builder.call(cgutils.get_or_insert_function(builder.module, shape, symbol), values)

        return types.void(arguments), generate

    return task'''


def print_python(program: Program, usage: str) -> str:
    """The program needs the data PARAMS and the names PARAM_NAMES."""
    data, functions = program.data(), program.functions()
    reserved = {*keyword.kwlist, *dir(builtins), "np", "math", *data.values()}
    about = [line for paragraph in program.about for line in (*wrapped(harmless(paragraph)), "")]
    listing = [f"    {_head(entry)} -> {_results(entry)}" for entry in program.entries]
    parts = ['"""' + "\n".join([*about, *listing, "", usage]) + '\n"""\n\n' + _IMPORTS]
    constants = [f"{name} = {size}" for name, size in program.sizes.items()]
    for name, texts in program.names.items():
        constants += listed(f"{name} = (", map(repr, texts), ")")
    constants += [_data(name, d) for d, name in data.items() if d in program.public]
    parts.append("\n".join(constants))
    routines = [*program.entries, *(f for f in functions if isinstance(f, Routine) and not f.doc)]
    for routine in routines:
        parts += [_entry(routine, data)] if routine.doc else []
        parts.append(_Python(routine, reserved, data).definition())
    parts += [_SUPPORT, "_NOTHING = np.empty(0)\n_BODIES = {}"]
    parts += [_data(name, d) for d, name in data.items() if d not in program.public]
    parts += [_kernel(f) for f in functions if not isinstance(f, Routine)]
    return "\n\n\n".join(parts) + "\n"


def _data(name: str, data: Data) -> str:
    # Python reads a long string far faster than a long list.
    numbers = "\n".join(wrapped(" ".join(map(repr, data.values.ravel().tolist()))))
    text = f'"""\n{numbers}\n"""' if len(numbers) > 70 else f'"{numbers}"'
    return f"{name} = np.array({text}.split(), float)\n{name}.flags.writeable = False"


def _lengths(routine: Routine) -> list[str]:
    """The numbers that the shapes of the given arrays tell."""
    return [n for p in routine.of("given") for n in p.shape if isinstance(n, str)]


def _head(routine: Routine) -> str:
    def one(p: Parameter) -> str:
        if p.optional or isinstance(p.default, Data):
            return f"{p.name}=None"
        return p.name if p.default is None else f"{p.name}={p.default}"

    asked = [p for p in routine.of("number", "given", "updated") if p.name not in _lengths(routine)]
    return f"{routine.name}({', '.join(map(one, asked))})"


def _results(routine: Routine) -> str:
    return ", ".join(
        p.name + (str(list(p.shape)).replace("'", "") if p.shape else "") for p in routine.of("result")
    )


def _entry(routine: Routine, data: Mapping[Data, str]) -> str:
    """Python runs this as it stands, and numba compiles it into its callers."""
    doc = wrapped(f'"""{harmless(routine.doc)}')
    body = [doc[0] + '"""'] if len(doc) == 1 else [*doc, '"""']
    passed = []
    for p in routine.signature:
        name, shape = p.name, f"({', '.join(map(str, p.shape))}{',' * (len(p.shape) == 1)})"
        complaint = f'"{name} must have {p.length} {"entry" if p.length == 1 else "entries"}"'
        if p.role == "number":
            name = f"np.{p.type}({name})"
        elif p.role == "result":
            body.append(f"{name} = np.empty({shape if len(p.shape) > 1 else p.count})")
            name += ".reshape(-1)" * (len(p.shape) > 1)
        elif p.role == "updated":
            body += [f"if {name}.shape != {shape} or not _is_plain({name}):"]
            body += [f'    raise ValueError("{name} must be a contiguous array of {p.length} float64")']
        elif p.length is None:
            lengths = ", ".join(n if isinstance(n, str) else "_" for n in p.shape)
            body += [
                f"{name} = _floats({name})",
                f"if {name}.ndim != {len(p.shape)} or {name}.shape[-1] != {p.shape[-1]}:",
            ]
            body += [
                f'    raise ValueError("{name} must have the shape {shape}")',
                f"{lengths} = {name}.shape",
            ]
            name += ".reshape(-1)"
        elif p.optional or p.default is not None:
            default = data[p.default] if isinstance(p.default, Data) else "_NOTHING"
            body.append(f"{name} = _vector({name}, {default}, {p.length}, {complaint})")
        else:
            body.append(f"{name} = _vector(_floats({name}), _NOTHING, {p.length}, {complaint})")
        passed.append(name)
    body += wrapped(f"_{routine.name}({', '.join(passed)})", "", "    ")
    body.append("return " + ", ".join(p.name + ("" if p.shape else "[0]") for p in routine.of("result")))
    return "\n".join(["@register_jitable", f"def {_head(routine)}:", *indented(body)])


def _kernel(kernel: Kernel) -> str:
    body = print_llvm(kernel, "BODY")
    # Every module of a process shares one table of symbols.
    symbol = f"{kernel.name}_{hashlib.sha256(body.encode()).hexdigest()[:16]}"
    values = ["np.int32(task)"]
    for a in kernel.arguments:
        size = f"len({a.symbol})" + (f" // {kernel.lanes}" if a.kind == "scratch" else "")
        values += [f"np.{a.type}({a.symbol})"] if a.kind == "scalar" else [a.symbol, f"np.int32({size})"]
    names = ", ".join(a.symbol for a in kernel.arguments)
    lines = ["@_compiled", *wrapped(f"def _{kernel.name}(tasks, {names}):", "", "        ")]
    lines += ["    for task in range(tasks):"]
    lines += wrapped(f"_{kernel.name}_task(({', '.join(values)}))", " " * 8, "    ")
    lines += ["", "", f'_{kernel.name}_task = _vector_code("{symbol}")', f'_BODIES["{symbol}"] = r"""']
    return "\n".join([*lines, body.replace("@BODY(", f"@{symbol}("), '"""'])


class _Python(Statements):
    WORDS: ClassVar[Mapping[str, str]] = {
        "not": "not ",
        "break": "break",
        "present": "len({}) > 0",
        "after a label": "",
    }

    def __init__(self, routine: Routine, reserved: Collection[str], data: Mapping[Data, str]) -> None:
        super().__init__(routine, reserved)
        self._data = data

    def definition(self) -> str:
        routine = self.routine
        body = [
            f"{p.name} = {'_aligned' if p.kind == 'scratch' else 'np.empty'}({p.count}, np.{p.type})"
            for p in routine.of("local")
        ]
        head = f"def _{routine.name}({', '.join(p.name for p in routine.signature)}):"
        return "\n".join(["@_compiled", head, *indented(body + self.lines() or ["pass"])])

    def literal(self, number: float, type: Type) -> str:
        return (
            repr(number)
            if math.isfinite(number)
            else repr(number).replace("inf", "np.inf").replace("nan", "np.nan")
        )

    def array(self, array: Parameter) -> str:
        if array.whole:
            return f"{self.array(array.whole)}[{array.offset} : {array.offset + int(array.count)}]"
        return (
            self._data[array.default]
            if array.role == "data" and isinstance(array.default, Data)
            else array.name
        )

    # Neither of these branches, since numba's compile time grows as the square of a function's branches.

    def choice(self, *args: Text) -> Text:
        return Text(f"_where({', '.join(arg.code for arg in args)})")

    def logic(self, op: str, *args: Text) -> Text:
        rank, sign = (BOTH, " & ") if op == "and" else (EITHER, " | ")
        return Text(sign.join(arg.code if arg.rank == rank else arg.within(ATOM) for arg in args), rank)

    def cast(self, value: Text, type: Type) -> Text:
        function = {F64: "float", BOOL: "bool"}.get(type, "int" if type.kind == "i" else f"np.{type}")
        return Text(f"{function}({value.code})")

    def function(self, name: str) -> str:
        return _FUNCTIONS.get(name, f"math.{name}")

    def assignment(self, target: str, code: str, declared: Type | None) -> str:
        return f"{target} = {code}"

    def loop(self, index: str, count: Text, body: list[str]) -> list[str]:
        return [f"for {index} in range({count.code}):", *indented(body or ["pass"])]

    def branch(self, condition: str, body: list[str]) -> list[str]:
        return [f"if {condition}:", *indented(body or ["pass"])]

    def failure(self, message: str) -> str:
        return f"raise ValueError({message!r})"

    def call(self, call: Call, numbers: list[str]) -> list[str]:
        callee, (tasks, *rest) = call.callee, numbers
        wanted, values = (
            (callee.signature, []) if isinstance(callee, Routine) else (callee.arguments, [tasks])
        )
        values += [rest.pop(0) if a.kind == "scalar" else self.array(call.arrays[a]) for a in wanted]
        return wrapped(f"_{callee.name}({', '.join(values)})", "", "    ")
