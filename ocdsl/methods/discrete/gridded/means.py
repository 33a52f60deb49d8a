"""A weighted mean over a quadrature, at many points: by NumPy, and in a kernel once that would pay."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cached_property

import numpy as np

from ocdsl.lowering.kernel import Lowering, Window
from ocdsl.methods.discrete.gridded.program import Program, Values, unrolled
from ocdsl.model.evaluate import Evaluator
from ocdsl.model.expr import Array, Expr
from ocdsl.model.graph import ZERO, apply, where
from ocdsl_codegen import F64, I32, I64, Compiled, Kernel, compile_kernel, select, vector_lanes

INTERPRETED = 2e9  # operations on entries; NumPy is through them in the time that compiling takes
_CHUNK, _TASK = 2**15, 2**14  # in entries


class Mean:
    """Each axis is a symbol that counts from 0. A value with no weight is left out, and NaN becomes inf."""

    def __init__(self, value: Expr, weight: Expr, axes: Sequence[Expr], threads: int | None) -> None:
        self._exprs = unrolled([where(apply("lt", 0, weight), weight * value, ZERO), weight])
        self._program, self._axes, self._threads, self._spent = Program(self._exprs), axes, threads, 0.0
        names = {s for e in self._exprs for s in e.symbols if not s.constant}.difference(axes)
        self._inputs = sorted(names, key=lambda s: s.name)
        self.operations = len(self._program)

    def given(self, params: Evaluator, counts: Sequence[int]) -> Callable[[Values, tuple[int, int]], Array]:
        """The result takes the other symbols' values, and the shape to which the scalars' broadcast."""
        program, nodes, inner = self._program.given(params), math.prod(counts), tuple(range(len(counts)))
        counters = {
            axis: np.arange(count, dtype=float).reshape(-1, *[1] * (len(counts) - k + 1))
            for k, (axis, count) in enumerate(zip(self._axes, counts, strict=True))
        }
        tables: dict[str, object] = {}

        def interpreted(inputs: Values, shape: tuple[int, int]) -> Array:
            across = min(shape[1], max(1, _CHUNK // nodes))
            down, result = max(1, _CHUNK // nodes // across), np.empty(shape)
            for row in range(0, shape[0], down):
                for column in range(0, shape[1], across):
                    part = slice(row, row + down), slice(column, column + across)
                    known = {s: inputs[s] if s.shape else _cut(inputs[s], *part) for s in self._inputs}
                    total, weight = (_summed(v, counts, inner) for v in program(known | counters))
                    result[part] = total / weight
            return result

        def compiled(inputs: Values, shape: tuple[int, int]) -> Array:
            launch, lowering, lanes = self._kernel
            tables.update(tables or lowering.arguments(params, params))
            result, blocks = np.empty(shape), math.ceil(_TASK / nodes / lanes)
            given = {
                f"input {k}": inputs[s] if s.shape else np.broadcast_to(inputs[s], shape)
                for k, s in enumerate(self._inputs)
            }
            sizes = {f"count {k}": count for k, count in enumerate(counts)}
            blocks = min(blocks, math.ceil(result.size / lanes))
            arguments = {**tables, **given, **sizes, "result": result, "blocks": blocks}
            launch(math.ceil(result.size / lanes / blocks), arguments, self._threads)
            return result

        def mean(inputs: Values, shape: tuple[int, int]) -> Array:
            self._spent += math.prod(shape) * nodes * self.operations
            result = (compiled if self._spent > INTERPRETED else interpreted)(inputs, shape)
            return np.fmin(result, np.inf, out=result)

        return mean

    @cached_property
    def _kernel(self) -> tuple[Compiled, Lowering, int]:
        k = Kernel("backup", 2 * vector_lanes(F64))
        lowering, result = Lowering(k, F64, exact=True), k.output("result", F64)
        arrays = {s: k.input(f"input {n}", F64) for n, s in enumerate(self._inputs)}
        with k.paths(k.scalar("blocks", I32)) as path:
            place = select(path < result.size.astype(I64), path.astype(I32), -1)
            scope = lowering.scope({s: Window(a) if s.shape else a[place] for s, a in arrays.items()})
            sums = [k.variable(k.value(0, F64)) for _ in self._exprs]
            with ExitStack() as loops:
                for n, axis in enumerate(self._axes):
                    counter = loops.enter_context(k.loop(k.scalar(f"count {n}", I32)))
                    scope = scope.inside({axis: counter.astype(F64)})
                for total, e in zip(sums, self._exprs, strict=True):
                    total.value += scope(e)
            result[place] = sums[0].value / sums[1].value
        return compile_kernel(k), lowering, k.lanes


def _cut(values: Array, rows: slice, columns: slice) -> Array:
    down, across = values.shape
    return values[rows if down > 1 else slice(None), columns if across > 1 else slice(None)]


def _summed(values: Array, counts: Sequence[int], axes: tuple[int, ...]) -> Array:
    values = np.reshape(values, (1,) * (len(axes) + 2 - np.ndim(values)) + np.shape(values))
    return np.asarray(values.sum(axis=axes) * (math.prod(counts) // math.prod(values.shape[:-2])))
