"""The node of the expression graph. `graph` has the functions that make nodes.

Equal expressions are one object, so `is` compares them and a `let` used twice is computed once.
Arithmetic is scalar. An array is a formula for its element, so a family of any size is a few nodes.
Indices count from 1, as in the user's file.

| op                      | args               | data     | meaning                                        |
|-------------------------|--------------------|----------|------------------------------------------------|
| const                   |                    | a number | exact (int, Fraction) where possible; inf, NaN |
| pi                      |                    |          |                                                |
| symbol                  |                    | Symbol   | a scalar or an array                           |
| index                   |                    | Counter  | bound by a reduction or by `tabulate`          |
| table                   |                    | Table    | a constant array                               |
| stack                   | entries, row-major | shape    | an array written out                           |
| tabulate                | element            | indices  | an array by formula; each index starts at 1    |
| get                     | array, *position   |          | one element; the position is clamped           |
| REDUCTIONS              | term               | index    |                                                |
| add                     | two or more        |          |                                                |
| neg mul div pow         |                    |          |                                                |
| UNARY atan2 mod min max |                    |          | `mod` has the sign of its divisor              |
| CONDITIONS              |                    |          | 0 or 1; `and`, `or`, `not` take conditions     |
| where                   | test, then, else   |          | only the chosen branch counts                  |
| interp                  | *point, *axes, ys  | orders   | a derivative of the look-up; see `lookup`      |
| inv det                 | matrix             |          | only of constant matrices; `inv` is an array   |
| FUNCTIONALS             | see `functionals`  |          | a number that depends on the whole path        |
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Literal, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

Number = int | Fraction | float
Shape = tuple[int, ...]
Array = NDArray[np.float64]

# An `increment` is the dW of a Wiener process; a `noise` is a discrete-time draw. `auxiliary` symbols are
# made by later stages: costates, multipliers, stand-ins.
Kind = Literal[
    "param", "time", "state", "control", "variable", "noise", "increment", "unknown", "dt", "auxiliary"
]

UNARY = frozenset("sin cos tan asin acos atan sinh cosh tanh exp log sqrt abs sign floor ceil".split())
COMPARISONS = frozenset({"lt", "le", "eq", "ne"})
CONDITIONS = COMPARISONS | {"and", "or", "not", "all", "any"}
FUNCTIONALS = frozenset("initial final at integral total average variance risk_sensitive kl".split())
# Each reduction, with the operation that it repeats and its value over no terms.
REDUCTIONS: dict[str, tuple[str, Number]] = {
    "sum": ("add", 0),
    "product": ("mul", 1),
    "least": ("min", math.inf),
    "greatest": ("max", -math.inf),
    "all": ("and", 1),
    "any": ("or", 0),
}


class Symbol(NamedTuple):
    name: str
    kind: Kind
    shape: Shape


class Counter(NamedTuple):
    serial: int
    name: str
    first: int
    last: int

    @property
    def length(self) -> int:
        return max(0, self.last - self.first + 1)


@dataclass(frozen=True, eq=False)
class Table:
    values: Array


class Expr:
    """An immutable node. The operators work on numbers, scalars and arrays of one shape."""

    __slots__ = ("__weakref__", "args", "data", "free", "op", "picks", "shape", "symbols", "weight", "whole")
    __array_ufunc__ = None

    op: str
    args: tuple[Expr, ...]
    data: Any
    shape: Shape
    free: tuple[Expr, ...]  # unbound indices, oldest first
    symbols: frozenset[Expr]
    picks: frozenset[Expr]  # the free indices that choose among the entries of a `stack`
    weight: int  # roughly the work to compute it again for other values of the free indices
    whole: bool  # whether it holds a functional

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def name(self) -> str:
        """Of a symbol or an index."""
        return str(self.data.name)

    @property
    def bound(self) -> tuple[Expr, ...]:
        """The indices that this node binds."""
        return self.data if self.op == "tabulate" else (self.data,) if self.op in REDUCTIONS else ()

    @property
    def constant(self) -> bool:
        """Whether params and indices alone decide it."""
        return not self.whole and all(symbol.data.kind == "param" for symbol in self.symbols)

    def mentions(self, *kinds: Kind) -> bool:
        return any(symbol.data.kind in kinds for symbol in self.symbols)

    def __repr__(self) -> str:
        if self.op in ("symbol", "index"):
            return self.name
        return str(self.data) if self.op == "const" else f"<{self.op} of {len(self.args)}>"

    def __neg__(self) -> Expr:
        return _operate("neg", self)

    def __add__(self, other: Expr | Number) -> Expr:
        return _operate("add", self, other)

    def __radd__(self, other: Number) -> Expr:
        return _operate("add", other, self)

    def __sub__(self, other: Expr | Number) -> Expr:
        return _operate("add", self, -other)

    def __rsub__(self, other: Number) -> Expr:
        return _operate("add", other, -self)

    def __mul__(self, other: Expr | Number) -> Expr:
        return _operate("mul", self, other)

    def __rmul__(self, other: Number) -> Expr:
        return _operate("mul", other, self)

    def __truediv__(self, other: Expr | Number) -> Expr:
        return _operate("div", self, other)

    def __rtruediv__(self, other: Number) -> Expr:
        return _operate("div", other, self)

    def __pow__(self, other: Expr | Number) -> Expr:
        return _operate("pow", self, other)


def _operate(op: str, *operands: Expr | Number) -> Expr:
    from ocdsl.model.graph import apply  # graph is built on this module

    return apply(op, *operands)


_NODES: WeakValueDictionary[tuple[str, tuple[Expr, ...], Any, type], Expr] = WeakValueDictionary()
_NONE: frozenset[Expr] = frozenset()
HEAVY = 40


def node(op: str, args: tuple[Expr, ...] = (), data: Any = None, shape: Shape = ()) -> Expr:
    """The one node with these parts, as it is: nothing is simplified."""
    key = (op, args, data, type(data))  # 0.5 equals the fraction 1/2, but prints otherwise
    if (known := _NODES.get(key)) is not None:
        return known
    new = Expr()
    new.op, new.args, new.data, new.shape = op, args, data, shape
    # A leaf holds itself, a cycle that the garbage collector frees.
    new.symbols = frozenset([new]) if op == "symbol" else _union(arg.symbols for arg in args)
    free = {new} if op == "index" else {i for arg in args for i in arg.free}.difference(new.bound)
    new.free = tuple(sorted(free, key=lambda i: i.data.serial))
    new.picks, new.weight = _NONE, 1
    new.whole = op in FUNCTIONALS or any(arg.whole for arg in args)
    if free:
        position = args[1:] if op == "get" and args[0].op == "stack" else ()
        new.picks = _union([*(arg.picks for arg in args), *(frozenset(p.free) for p in position)]) & free
        new.weight = HEAVY if op in REDUCTIONS else min(HEAVY, 1 + sum(arg.weight for arg in args))
    return _NODES.setdefault(key, new)


def _union(sets: Iterable[frozenset[Expr]]) -> frozenset[Expr]:
    distinct = [members for members in sets if members]
    largest = max(distinct, key=len, default=_NONE)
    return largest if all(members <= largest for members in distinct) else largest.union(*distinct)


def postorder(*roots: Expr, children: Callable[[Expr], Iterable[Expr]] = lambda e: e.args) -> Iterator[Expr]:
    """Each node once, after its children. It does not recurse, so a graph may be of any depth."""
    seen: set[Expr] = set()
    pending: list[tuple[Expr | None, Iterator[Expr]]] = [(None, iter(roots))]
    while pending:
        parent, rest = pending[-1]
        for child in rest:
            if child not in seen:
                seen.add(child)
                pending.append((child, iter(children(child))))
                break
        else:
            pending.pop()
            if parent is not None:
                yield parent
