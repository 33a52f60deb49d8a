"""The graph as the scalar code of a routine. Nothing is tabulated beforehand, and libm does the maths."""

import math
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache

from ocdsl.lowering.kernel import Lowering, Scope, Window
from ocdsl.model.expr import REDUCTIONS, UNARY, Expr
from ocdsl.model.graph import ZERO, apply, get, indices, instances, substitute
from ocdsl_codegen import F64, I32, Type, Value, select
from ocdsl_codegen.targets.standalone.routine import Data, Routine

_LIBRARY = (UNARY - {"abs"}) | {"atan2", "mod", "min", "max", "pow"}
_WRITTEN_OUT = 8  # entries


@lru_cache(maxsize=256)  # routines share a table's one copy in the file
def _data(table: Expr) -> Data:
    return Data("TABLE", table.data.values)


class PlainLowering(Lowering):
    """`resolve` is applied to each expression first, and `labels` name the parts of its result."""

    def __init__(self, routine: Routine, resolve: Callable[[Expr], Expr], labels: Mapping[Expr, str]) -> None:
        self.kernel = self.routine = routine
        self.real, self.resolve, self.labels = F64, resolve, labels
        self.exact, self._rewritten = True, {}

    def at(self, bindings: Mapping[Expr, Value | Window]) -> "Plain":
        return Plain(self, ChainMap({}, dict(bindings)), None)

    def temporary(self, size: int) -> Window:
        return Window(self.routine.local(f"array_{len(self.routine.parameters)}", size))

    def rewritten(self, expr: Expr) -> Expr:
        """One look-up in an array of constants, such as the cubics of an `interp`, computes one entry."""
        if expr.op == "get" and expr.args[0].op == "tabulate" and expr.args[0].constant and not expr.constant:
            array, *position = expr.args
            held = [
                apply("min", apply("max", apply("floor", at), 1), length)
                for at, length in zip(position, array.shape, strict=True)
            ]
            return substitute(array.args[0], dict(zip(array.bound, held, strict=True)))
        long = expr.op in REDUCTIONS and expr.data.data.length > _WRITTEN_OUT
        return expr if long else super().rewritten(expr)


class Plain(Scope):
    _lowering: PlainLowering

    def value(self, expr: Expr, type: Type | None = None) -> Value:
        return self(self._lowering.resolve(expr), type)

    def put(self, window: Window, exprs: Sequence[Expr]) -> None:
        """Stores them one after another, each over its free indices and then row by row."""
        for expr in exprs:
            own = indices(expr.shape)
            self.fill(window, (*expr.free, *own), get(expr, *own))
            window = window.after(math.prod(i.data.length for i in (*expr.free, *own)))

    def fill(self, window: Window, over: Sequence[Expr], element: Expr, strides: Sequence[int] = ()) -> None:
        """Stores the element at each value of the indices. With strides, zeros are taken to be there."""
        self._fill(window, over, self._lowering.resolve(element), strides)

    def _fill(self, window: Window, over: Sequence[Expr], element: Expr, strides: Sequence[int] = ()) -> None:
        lengths = [i.data.length for i in over]
        steps = strides or [math.prod(lengths[k + 1 :]) for k in range(len(over))]

        def store(scope: Plain, place: Window, axis: int, entry: Expr) -> None:
            if strides and entry is ZERO:
                return
            if axis == len(over):
                place[0] = scope(entry, place.array.type)
            elif over[axis] in entry.picks or math.prod(lengths) <= _WRITTEN_OUT:
                for n, instance in enumerate(instances([over[axis]], entry)):
                    store(scope, place.after(n * steps[axis]), axis + 1, instance)
            else:
                with scope.loop_over(over[axis], entry) as (inner, count):
                    store(inner, place.after(count * steps[axis]), axis + 1, entry)

        store(self, window, 0, element)

    def _place(self, at: Expr, length: int) -> Value:
        position = self._known[at]
        if position.type == I32:
            return super()._place(at, length)
        return self._lowering.routine.place(self._value(at), length)

    def _table(self, expr: Expr) -> None:
        return None

    def _value(self, expr: Expr, type: Type | None = None) -> Value:
        if label := self._lowering.labels.get(expr):
            self._lowering.routine.labels.setdefault(self._known[expr], label)
        return super()._value(expr, type)

    def _compute(self, expr: Expr) -> Value | Window:
        if expr.op == "table":
            return Window(self._lowering.routine.data(_data(expr)))
        if expr.op == "pi":
            return self._kernel.value(math.pi, F64)
        if expr.op in ("inv", "det"):
            return self._eliminated(expr.args[0])[expr.op == "det"]
        return super()._compute(expr)

    def _operation(self, expr: Expr) -> Value:
        small_power = expr.op == "pow" and expr.args[1].op == "const" and expr.args[1].data in range(-4, 5)
        if expr.op in _LIBRARY and not small_power:
            return self._lowering.routine.library(expr.op, *map(self._value, expr.args))
        return super()._operation(expr)

    def _eliminated(self, matrix: Expr) -> tuple[Window, Value]:
        """The inverse and the determinant, by Gauss-Jordan elimination with partial pivoting."""
        r, n, source = self._lowering.routine, matrix.shape[0], self.array(matrix)
        left, right = (self._lowering.temporary(n * n) for _ in range(2))
        with r.loop(n) as i, r.loop(n) as j:
            left[i * n + j], right[i * n + j] = source[i * n + j], i.eq(j).astype(F64)
        determinant = r.carried("determinant", 1)
        with r.loop(n) as column:
            best = r.carried("best", column, I32)
            with r.loop(n) as i:
                larger = abs(left[i * n + column]) > abs(left[best.value * n + column])
                best.value = select((i > column) & larger, i, best.value)
            row = best.value
            pivot = left[row * n + column]
            determinant.value = select(row.eq(column), pivot, -pivot) * determinant.value
            with r.loop(n) as j:
                for side in (left, right):
                    chosen = side[row * n + j]
                    side[row * n + j] = side[column * n + j]
                    side[column * n + j] = chosen / pivot
            with r.loop(n) as i, r.when(i.ne(column) & pivot.ne(0)):
                factor = left[i * n + column]
                with r.loop(n) as j:
                    for side in (left, right):
                        side[i * n + j] -= factor * side[column * n + j]
        return right, determinant.value
