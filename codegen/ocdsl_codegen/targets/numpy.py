"""Runs a kernel as it stands, a block at a time, with a NumPy array for each varying value."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ocdsl_codegen.kernel import Argument, Kernel, Variable
from ocdsl_codegen.values import F32, F64, I32, Region, Value


def _fma(a: Any, b: Any, c: Any) -> Any:
    """a*b + c, from Dekker's exact product and Knuth's exact sum."""
    if a.dtype == F32:
        return (a.astype(F64) * b + c).astype(F32)

    def halves(x: Any) -> tuple[Any, Any]:
        mantissa, exponent = np.frexp(x)
        high = np.ldexp(np.round(mantissa * 2.0**26), exponent - 26)
        return high, x - high

    (a_high, a_low), (b_high, b_low), product = halves(a), halves(b), a * b
    error = a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low
    total = product + c
    part = total - product
    error += (product - (total - part)) + (c - part)
    return np.where(np.isfinite(error) & (error != 0), total + error, total)


_OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "abs": np.abs,
    "sqrt": np.sqrt,
    "floor": np.floor,
    "ceil": np.ceil,
    "fma": _fma,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "min": np.minimum,
    "select": np.where,
}


def evaluate(kernel: Kernel, tasks: int, arguments: Mapping[str, Any]) -> None:
    """Does what a compiled kernel's launch does, with nothing compiled."""
    evaluator = _Evaluator(kernel, arguments)
    with np.errstate(all="ignore"):
        for evaluator.task in range(tasks):
            evaluator.run(kernel.body)


class _Evaluator:
    def __init__(self, kernel: Kernel, arguments: Mapping[str, Any]) -> None:
        self.live = kernel.live()
        self.lanes = np.arange(kernel.lanes, dtype=I32)
        self.memory = {argument: self.bind(argument, arguments) for argument in kernel.arguments}
        self.values: dict[Value | Variable, Any] = {}
        self.task = 0

    def bind(self, argument: Argument, arguments: Mapping[str, Any]) -> Any:
        given = argument.bind(arguments)
        if argument.kind != "scratch":
            return given
        # Rubbish, so that a result that reads scratch before writing it shows.
        return np.full((given, len(self.lanes)), np.nan if argument.type.kind == "f" else 77, argument.type)

    def run(self, region: Region) -> bool:
        """Runs a region, and says whether it met an exit."""
        for operation in region.operations:
            if operation not in self.live or operation.op == "index":
                continue
            args = [arg.detail if arg.op == "constant" else self.values[arg] for arg in operation.args]
            if operation.op == "loop":
                self.loop(operation.detail, int(args[0]))
            elif operation.op in ("when", "exit"):
                if args[0] and (operation.op == "exit" or self.run(operation.detail)):
                    return True
            else:
                self.values[operation] = self.result(operation, args)
        return False

    def loop(self, body: Region, count: int) -> None:
        for index in range(count):
            self.values[body.operations[0]] = np.int32(index)
            if self.run(body):
                return

    def result(self, operation: Value, args: list[Any]) -> Any:
        detail = operation.detail
        match operation.op:
            case "task":
                return np.int32(self.task)
            case "lane":
                return self.lanes
            case "argument":
                return self.memory[detail]
            case "size":
                return np.int32(len(self.memory[detail]))
            case "cast":
                return args[0].astype(operation.type)
            case "view":
                return args[0].view(operation.type)
            case "get":
                return self.values[detail]
            case "set":
                self.values[detail] = (
                    np.broadcast_to(args[0], self.lanes.shape) if detail.varying else args[0]
                )
            case "load":
                return self.memory[detail][(args[0], self.lanes) if detail.kind == "scratch" else args[0]]
            case "keep":
                self.memory[detail][args[0]] = args[1]
            case "store":
                index, value, inside = np.broadcast_arrays(*args)
                self.memory[detail][index[inside]] = value[inside]
            case "reduce":
                rest = args[0]
                while len(rest) > 1:
                    rest = _OPERATIONS[detail](*np.split(rest, 2))
                return rest[0]
            case "redo":
                return np.where(args[1], getattr(np, detail)(*args[3:]), args[2])
            case _:
                return _OPERATIONS[operation.op](*args)
        return None
