"""Typed scalar values, and the pure operations on them.

A value is *uniform* (one for a whole block of paths) or *varying* (one a lane). Operators build new
values; both sides have one type, and a Python number takes the type of the other side.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

if TYPE_CHECKING:
    from ocdsl_codegen.kernel import Kernel

Type: TypeAlias = np.dtype[Any]
Operand: TypeAlias = "Value | float"

BOOL: Type = np.dtype(np.bool_)
I32: Type = np.dtype(np.int32)
I64: Type = np.dtype(np.int64)
U32: Type = np.dtype(np.uint32)
U64: Type = np.dtype(np.uint64)
F32: Type = np.dtype(np.float32)
F64: Type = np.dtype(np.float64)

# The kinds of type (NumPy's letters) that each operation takes.
_KINDS = {
    **dict.fromkeys(("add", "sub", "mul", "lt", "le", "eq", "ne"), "fiu"),
    **dict.fromkeys(("div", "neg", "abs", "sqrt", "floor", "ceil", "fma"), "f"),
    **dict.fromkeys(("and", "or", "xor"), "biu"),
    **dict.fromkeys(("shl", "shr"), "iu"),
}
COMPARISONS = ("lt", "le", "eq", "ne")


@dataclass(eq=False)
class Region:
    """A list of operations: a kernel's body, a loop's or a branch's."""

    depth: int
    conditional: bool = False
    independent: bool = False  # a loop whose passes may run side by side
    operations: list[Value] = field(default_factory=list)
    known: dict[tuple[Any, ...], Value] = field(default_factory=dict)


@dataclass(eq=False, repr=False, slots=True)
class Value:
    """One operation and its result. `detail` is whatever else it needs: a constant, an array, a body."""

    kernel: Kernel
    region: Region
    op: str
    type: Type
    args: tuple[Value, ...]
    detail: Any
    varying: bool

    # Makes `np.float64(2) * value` call `__rmul__`.
    __array_ufunc__ = None

    def __bool__(self) -> bool:
        raise TypeError("a kernel value is not known until the kernel runs: use select or Kernel.when")

    def like(self, other: Operand) -> Value:
        """`other` as a value of this one's type."""
        return self.kernel.value(other, self.type)

    def apply(self, op: str, *others: Operand) -> Value:
        if self.type.kind not in _KINDS[op]:
            raise TypeError(f"{op} does not take {self.type}")
        args = (self, *map(self.like, others))
        return self.kernel.pure(op, BOOL if op in COMPARISONS else self.type, args)

    def __add__(self, other: Operand) -> Value:
        return self.apply("add", other)

    def __sub__(self, other: Operand) -> Value:
        return self.apply("sub", other)

    def __rsub__(self, other: Operand) -> Value:
        return self.like(other) - self

    def __mul__(self, other: Operand) -> Value:
        return self.apply("mul", other)

    def __truediv__(self, other: Operand) -> Value:
        return self.apply("div", other)

    def __rtruediv__(self, other: Operand) -> Value:
        return self.like(other) / self

    def __and__(self, other: Operand) -> Value:
        return self.apply("and", other)

    def __or__(self, other: Operand) -> Value:
        return self.apply("or", other)

    def __xor__(self, other: Operand) -> Value:
        return self.apply("xor", other)

    __radd__, __rmul__, __rand__, __ror__ = __add__, __mul__, __and__, __or__

    def __lshift__(self, bits: int) -> Value:
        return self.apply("shl", bits)

    def __rshift__(self, bits: int) -> Value:
        return self.apply("shr", bits)

    def __neg__(self) -> Value:
        return self.apply("neg") if self.type.kind == "f" else 0 - self

    def __abs__(self) -> Value:
        return self.apply("abs") if self.type.kind == "f" else select(self < 0, -self, self)

    def __invert__(self) -> Value:
        return self ^ self.kernel.value(True, BOOL)

    def __lt__(self, other: Operand) -> Value:
        return self.apply("lt", other)

    def __le__(self, other: Operand) -> Value:
        return self.apply("le", other)

    def __gt__(self, other: Operand) -> Value:
        return self.like(other) < self

    def __ge__(self, other: Operand) -> Value:
        return self.like(other) <= self

    def eq(self, other: Operand) -> Value:
        return self.apply("eq", other)

    def ne(self, other: Operand) -> Value:
        return self.apply("ne", other)

    def astype(self, type: Type) -> Value:
        """Converts. Integers wrap; a float is truncated and saturates, and NaN gives the least integer."""
        if type == self.type:
            return self
        if type == BOOL:
            return self.ne(0)
        source = self
        if self.type.kind == "f" and type.kind != "f":
            least, beyond = np.iinfo(type).min, self.type.type(np.iinfo(type).max + 1)
            greatest = float(np.nextafter(beyond, self.type.type(0)))
            source = select(source > least, source, least)
            source = select(source < greatest, source, greatest)
        return self.kernel.pure("cast", type, (source,))

    def view(self, type: Type) -> Value:
        """The same bits as another type of the same size."""
        if type.itemsize != self.type.itemsize:
            raise TypeError(f"{self.type} and {type} differ in size")
        if "f" not in (type.kind, self.type.kind) or type == self.type:
            return self.astype(type)
        return self.kernel.pure("view", type, (self,))


def select(condition: Value, a: Operand, b: Operand) -> Value:
    """`a` where the condition holds, else `b`. A NaN in the one not chosen does no harm."""
    typed = a if isinstance(a, Value) else b
    if not isinstance(typed, Value):
        raise TypeError("select needs one choice that is a value, to know the type")
    args = (typed.kernel.value(condition, BOOL), typed.like(a), typed.like(b))
    return typed.kernel.pure("select", typed.type, args)


def fma(a: Value, b: Operand, c: Operand) -> Value:
    """a*b + c with one rounding. A target may also fuse a plain `a*b + c`."""
    return a.apply("fma", b, c)


def clamp(x: Value, low: Operand, high: Operand) -> Value:
    """`x` held between the bounds. A NaN in `x` stays."""
    x = select(x < low, low, x)
    return select(x > high, high, x)


def redo(flag: Value, function: str, args: tuple[Value, ...], fast: Value) -> Value:
    """`fast`, but in flagged lanes the C library's `function` (sin, cos or fmod) of `args`.

    The block is tested once and redone only if a lane is flagged, so the lanes hold no branch.
    """
    return fast.kernel.pure("redo", fast.type, (any_lane(flag), flag, fast, *args), function)


def any_lane(condition: Value) -> Value:
    return _reduce("or", condition) if condition.varying else condition


def lane_sum(x: Value) -> Value:
    """The sum over a block. Every target adds the upper half to the lower until one lane is left."""
    return _reduce("add", x) if x.varying else x * x.kernel.lanes


def lane_min(x: Value) -> Value:
    """The least value in a block, none of which may be NaN."""
    return _reduce("min", x) if x.varying else x


def _reduce(op: str, x: Value) -> Value:
    return x.kernel.pure("reduce", x.type, (x,), op, varying=False)
