"""The model's graph as kernel IR. Small families are written out, and large ones become loops.

What depends only on params, or only on params and the clock, is never computed in a kernel: NumPy fills
two tables with it before the launch. So a new value of a param, or a new data file, compiles nothing.
"""

from __future__ import annotations

import math
import operator
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ocdsl.model.arrays import entries
from ocdsl.model.evaluate import Evaluator
from ocdsl.model.expr import CONDITIONS, REDUCTIONS, UNARY, Expr, postorder
from ocdsl.model.graph import combine, const, get, indices, instances, shifted_index
from ocdsl.model.lookup import expanded
from ocdsl_codegen import BOOL, I32, Argument, Kernel, Type, Value, clamp, maths, select

_WRITTEN_OUT = 320  # the most operations that a family may come to, if it is not to be a loop
_FUNCTION_COST = 20
_MOST_TABULATED = {"constants": 2**20, "schedule": 256}  # entries for one expression with free indices

_OPERATIONS: dict[str, Callable[..., Value]] = {
    **{name: getattr(maths, name) for name in (UNARY | {"atan2", "mod"}) - {"abs"}},
    **{name: getattr(operator, name) for name in ("neg", "abs", "mul", "lt", "le")},
    "add": lambda *terms: reduce(operator.add, terms),
    "div": operator.truediv,
    "pow": maths.power,
    "min": maths.minimum,
    "max": maths.maximum,
    "eq": Value.eq,
    "ne": Value.ne,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
}


@dataclass(frozen=True)
class Window:
    """Entries of a kernel's array, from `offset` on and `stride` apart."""

    array: Argument
    offset: Value | int = 0
    stride: Value | int = 1

    def __getitem__(self, position: Value | int) -> Value:
        return self.array[self.offset + position * self.stride]

    def __setitem__(self, position: Value | int, value: Value | float) -> None:
        self.array[self.offset + position * self.stride] = value

    def after(self, count: Value | int) -> Window:
        return replace(self, offset=self.offset + count * self.stride)


def laid_out(window: Window, exprs: Iterable[Expr]) -> Iterator[tuple[Window, Expr]]:
    """Each expression with its place, when they lie one after another."""
    offset = 0
    for expr in exprs:
        yield window.after(offset), expr
        offset += expr.size


class _Table:
    """Expressions whose values a launch supplies, one after another."""

    def __init__(self, array: Argument) -> None:
        self.array, self.size = array, 0
        self.offsets: dict[Expr, int] = {}

    def offset(self, expr: Expr) -> int:
        if expr not in self.offsets:
            self.offsets[expr] = self.size
            self.size += _extent(expr)
        return self.offsets[expr]

    def values(self, at: Evaluator) -> NDArray[Any]:
        """With the batch, if there is one, on the last axis."""
        table = np.empty((self.size, *at.batch), self.array.type)
        with np.errstate(over="ignore"):
            for expr, offset in self.offsets.items():
                table[offset : offset + _extent(expr)] = at(expr).reshape(*at.batch, -1).T
        return table


class Lowering:
    """Lowers into one kernel, in one precision. A row of the schedule fixes the symbols of `clock`."""

    def __init__(
        self, kernel: Kernel, real: Type, clock: Iterable[Expr] = (), *, exact: bool = False
    ) -> None:
        """Unless `exact`, dividing by what a table holds is multiplying by its reciprocal."""
        self.exact = exact
        self.kernel, self.real, self.clock = kernel, real, frozenset(clock)
        self.constants = _Table(kernel.input("constants", real))
        self.schedule = _Table(kernel.input("schedule", real))
        self.rows = kernel.scalar("rows", I32)
        self._temporaries = kernel.scratch("temporaries", real, 0)
        self._rewritten: dict[Expr, Expr] = {}

    def scope(self, bindings: Mapping[Expr, Value | Window], row: Value | None = None) -> Scope:
        """Where symbols have these values, and the clock stands at this row."""
        return Scope(self, ChainMap({}, dict(bindings)), row)

    def arguments(self, params: Evaluator, clock: Evaluator) -> dict[str, Any]:
        """The tables. `clock` has the params too, and a batch with one point for each row."""
        tables = {"constants": self.constants.values(params), "schedule": self.schedule.values(clock)}
        return tables | {"rows": math.prod(clock.batch)}

    def temporary(self, size: int) -> Window:
        offset = self._temporaries.length or 0
        self._temporaries.length = offset + size
        return Window(self._temporaries, offset)

    def rewritten(self, expr: Expr) -> Expr:
        """A look-up as its arithmetic, and a short reduction term by term."""
        if expr not in self._rewritten:
            if expr.op == "interp":
                self._rewritten[expr] = expanded(expr)
            elif expr.op in REDUCTIONS and _is_short(expr.bound, expr.args[0]):
                terms = instances(expr.bound, expr.args[0])
                self._rewritten[expr] = combine(REDUCTIONS[expr.op][0], terms)
        return self._rewritten.get(expr, expr)


class Scope:
    """Computes each expression once. It remembers what it has read, so make a new one after a store."""

    def __init__(self, lowering: Lowering, known: ChainMap[Expr, Any], row: Value | None) -> None:
        self._lowering, self._known, self._row = lowering, known, row
        self._kernel, self._real = lowering.kernel, lowering.real

    def __call__(self, expr: Expr, type: Type | None = None) -> Value:
        """A scalar's value: a real number, unless another type is asked for."""
        self._lower(expr)
        return self._value(expr, type)

    def array(self, expr: Expr) -> Window:
        """An array's entries, row by row."""
        self._lower(expr)
        window: Window = self._known[expr]
        return window

    def assign(self, pairs: Iterable[tuple[Window, Expr]]) -> None:
        """Stores expressions of any shape. All are computed before any is stored."""
        ready: list[tuple[Window, list[Value] | Window, int]] = []
        for target, expr in pairs:
            over, element = _formula(expr)
            if expr.op == "stack" or _is_short(over, element):
                ready.append((target, [self(entry) for entry in entries(expr)], expr.size))
            else:
                ready.append(
                    (target, self._stored(expr) if expr.op == "symbol" else self.array(expr), expr.size)
                )
        for target, source, size in ready:
            if isinstance(source, Window):
                with self._kernel.loop(size) as position:
                    target[position] = source[position]
            else:
                for place, value in enumerate(source):
                    target[place] = value

    def inside(self, bindings: Mapping[Expr, Value | Window] | None = None) -> Self:
        """For use within a loop or a branch, whose values this scope must not remember."""
        return type(self)(self._lowering, self._known.new_child(dict(bindings or {})), self._row)

    def _value(self, expr: Expr, type: Type | None = None) -> Value:
        value: Value = self._known[expr]
        return value.astype(self._real if type is None else type)

    def _lower(self, root: Expr) -> None:
        for expr in postorder(root, children=self._needs):
            if expr not in self._known:
                self._known[expr] = self._compute(expr)
            elif not expr.shape and isinstance(self._known[expr], Window):
                self._known[expr] = self._known[expr][0]

    def _table(self, expr: Expr) -> _Table | None:
        """The table that holds this expression, if one does."""
        lowering = self._lowering
        if expr.constant:
            table = lowering.constants
        elif self._row is not None and all(s.constant or s in lowering.clock for s in expr.symbols):
            table = lowering.schedule
        else:
            return None
        whole = expr.constant and not expr.free
        return table if whole or _extent(expr) <= _MOST_TABULATED[table.array.name] else None

    def _reciprocal(self, expr: Expr) -> Expr | None:
        if expr.op != "div" or self._lowering.exact:
            return None
        return reciprocal if self._table(reciprocal := 1 / expr.args[1]) else None

    def _needs(self, expr: Expr) -> Sequence[Expr]:
        if expr in self._known or shifted_index(expr) or self._table(expr):
            return ()
        if (simpler := self._lowering.rewritten(expr)) is not expr:
            return (simpler,)
        if reciprocal := self._reciprocal(expr):
            return (expr.args[0], reciprocal)
        return () if expr.bound or expr.shape else expr.args

    def _compute(self, expr: Expr) -> Value | Window:
        if expr.op == "const":
            return self._kernel.value(float(expr.data), self._real)
        if shifted := shifted_index(expr):
            return self._value(shifted[0], I32) + shifted[1]
        if table := self._table(expr):
            return self._looked_up(expr, table)
        if (simpler := self._lowering.rewritten(expr)) is not expr:
            return self._value(simpler, BOOL if expr.op in CONDITIONS else None)
        if expr.op == "symbol":
            raise KeyError(f"no value was given for {expr!r}")
        if expr.shape:
            return self._stored(expr)
        if expr.op in REDUCTIONS:
            return self._reduction(expr)
        return self._element(*expr.args) if expr.op == "get" else self._operation(expr)

    def _operation(self, expr: Expr) -> Value:
        if expr.op == "where":
            return select(self._value(expr.args[0], BOOL), *map(self._value, expr.args[1:]))
        if reciprocal := self._reciprocal(expr):
            return self._value(expr.args[0]) * self._value(reciprocal)
        if expr.op == "pow" and expr.args[1].op == "const":
            return _fixed_power(self._value(expr.args[0]), float(expr.args[1].data))
        type = BOOL if expr.op in ("and", "or", "not") else None
        return _OPERATIONS[expr.op](*(self._value(arg, type) for arg in expr.args))

    def _looked_up(self, expr: Expr, table: _Table) -> Value | Window:
        window = Window(table.array)
        if table is self._lowering.schedule and self._row is not None:
            window = Window(table.array, self._row, self._lowering.rows)
        position: Value | int = 0
        for i in expr.free:
            position = position * i.data.length + (self._value(i, I32) - i.data.first)
        window = window.after(table.offset(expr) + position * expr.size)
        return window if expr.shape else window[0]

    def _element(self, array: Expr, *position: Expr) -> Value:
        flat: Value | int = 0
        for at, length in zip(position, array.shape, strict=True):
            if at.op == "const":
                place = at.data - 1
            elif at.op == "index" and at.data.first >= 1 and at.data.last <= length:
                place = self._value(at, I32) - 1
            else:
                place = self._place(at, length)
            flat = flat * length + place
        window: Window = self._known[array]
        return window[flat]

    def _place(self, at: Expr, length: int) -> Value:
        """From 0, for a position from 1 that may be out of range."""
        return clamp(self._value(at, I32), 1, length) - 1

    def _stored(self, array: Expr) -> Window:
        window = self._lowering.temporary(array.size)
        self._fill(window, *_formula(array))
        return window

    def _fill(self, window: Window, over: Sequence[Expr], element: Expr) -> None:
        if _is_short(over, element) or element.picks.intersection(over):
            for position, entry in enumerate(instances(over, element)):
                window[position] = self(entry)
            return
        with self.loop_over(over[0], element) as (scope, count):
            scope._fill(window.after(count * math.prod(i.data.length for i in over[1:])), over[1:], element)

    def _reduction(self, expr: Expr) -> Value:
        step, empty = REDUCTIONS[expr.op]
        type, term = BOOL if expr.op in CONDITIONS else self._real, expr.args[0]
        total = self._kernel.variable(self._kernel.value(float(empty), type))
        # A term that a `for … if` leaves out is skipped, not computed and dropped.
        guard = term.args[0] if term.op == "where" and term.args[2] is const(empty) else None
        with self.loop_over(expr.data, term) as (scope, _):
            skips = guard is not None and guard.constant and not scope(guard, BOOL).varying
            with self._kernel.when(scope(term.args[0], BOOL)) if skips else nullcontext():
                total.value = _OPERATIONS[step](total.value, scope(term.args[1] if skips else term, type))
        return total.value

    @contextmanager
    def loop_over(self, index: Expr, body: Expr) -> Iterator[tuple[Self, Value]]:
        """A loop over an index, once the parts of `body` that do not change in it are computed."""

        def invariant(expr: Expr) -> bool:
            return all(i in self._known for i in expr.free)

        def parts(expr: Expr) -> Sequence[Expr]:
            return () if invariant(expr) or self._table(expr) else self._needs(expr) or expr.args

        for part in postorder(body, children=parts):
            if invariant(part) and index not in part.free:
                self._lower(part)
        with self._kernel.loop(index.data.length) as count:
            yield self._without(index).inside({index: count + index.data.first}), count

    def _without(self, index: Expr) -> Self:
        """The same index may be bound again inside its own loop; what it meant outside is then forgotten."""
        if index not in self._known:
            return self
        known = {expr: value for expr, value in self._known.items() if index not in expr.free}
        return type(self)(self._lowering, ChainMap(known), self._row)


def _extent(expr: Expr) -> int:
    return expr.size * math.prod(i.data.length for i in expr.free)


def _formula(array: Expr) -> tuple[Sequence[Expr], Expr]:
    """Indices, and the element at them."""
    if array.op == "tabulate":
        return array.bound, array.args[0]
    over = indices(array.shape)
    return over, get(array, *over)


def _is_short(over: Sequence[Expr], element: Expr) -> bool:
    return not over or math.prod(i.data.length for i in over) * _cost(element, set(over)) <= _WRITTEN_OUT


def _cost(element: Expr, over: set[Expr]) -> int:
    """Roughly the operations that are repeated for each value of these indices."""

    def repeated(expr: Expr) -> bool:
        return not over.isdisjoint(expr.free) and not expr.constant

    def own(expr: Expr) -> int:
        if expr.bound:
            return math.prod(i.data.length for i in expr.bound) * _cost(expr.args[0], {*over, *expr.bound})
        if expr.op == "get" and expr.args[0].op == "tabulate":  # written out, it becomes the whole element
            return expr.args[0].args[0].weight
        return _FUNCTION_COST if expr.op in UNARY or expr.op in ("atan2", "mod", "interp") else 1

    nodes = postorder(element, children=lambda e: e.args if repeated(e) and not e.bound else ())
    return 1 + sum(own(expr) for expr in nodes if repeated(expr))


def _fixed_power(base: Value, exponent: float) -> Value:
    """Whole and half powers by multiplying, while that loses only a few units in the last place."""
    if not (2 * exponent).is_integer() or abs(exponent) > 16:
        return maths.power(base, exponent)
    if exponent < 0:
        return 1 / _fixed_power(base, -exponent)
    if exponent <= 1:
        return base if exponent == 1 else maths.sqrt(base)
    if rest := exponent % 1 or exponent % 2:
        return _fixed_power(base, exponent - rest) * _fixed_power(base, rest)
    half = _fixed_power(base, exponent / 2)
    return half * half
