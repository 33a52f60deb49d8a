"""The graph's values, by NumPy."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ocdsl.model.expr import REDUCTIONS, UNARY, Array, Expr, postorder
from ocdsl.model.lookup import expanded

UFUNCS: dict[str, Any] = {name: getattr(np, name) for name in UNARY | {"atan2", "mod", "where"}} | {
    "add": np.add,
    "neg": np.negative,
    "mul": np.multiply,
    "div": np.divide,
    "pow": np.power,
    "min": np.minimum,
    "max": np.maximum,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "and": np.logical_and,
    "or": np.logical_or,
    "not": np.logical_not,
}


class Evaluator:
    """Evaluates expressions at given values of their symbols, and remembers what it has computed.

    A value has its symbol's shape, or one more axis in front: a batch of points. A result has the axes
    (batch, if any value has one; the expression's free indices; its shape). Faults give NaN or inf.
    """

    def __init__(self, values: Mapping[Expr, ArrayLike]) -> None:
        self.batch: tuple[int, ...] = ()
        # Every stored value has the batch axis, and length 1 on any axis along which it is constant.
        self._known: dict[Expr, Array] = {}
        self._expansions: dict[Expr, Expr] = {}
        for symbol, value in values.items():
            self.bind(symbol, value)

    def bind(self, symbol: Expr, value: ArrayLike) -> None:
        array = np.asarray(value, dtype=float)
        if array.ndim > len(symbol.shape):
            self.batch = array.shape[:1]
        self._known[symbol] = array if array.ndim > len(symbol.shape) else array[None]

    def __call__(self, expr: Expr) -> Array:
        if expr not in self._known:
            with np.errstate(all="ignore"):
                for e in postorder(expr, children=self._needs):
                    if e not in self._known:
                        self._known[e] = np.asarray(self._compute(e), dtype=float)
        value = self._known[expr]
        shape = (*self.batch, *(i.data.length for i in expr.free), *expr.shape)
        return np.broadcast_to(value if self.batch else value[0], shape)

    def _needs(self, e: Expr) -> Sequence[Expr]:
        if e in self._known:
            return ()
        if e.op == "interp":
            if e not in self._expansions:
                self._expansions[e] = expanded(e)
            return (self._expansions[e],)
        return e.args[0].args if is_contraction(e) else e.args

    def _along(self, e: Expr, axes: Sequence[Expr]) -> Array:
        """The value of `e` with one axis for each of these indices, which are in order of age."""
        if len(axes) == len(e.free):
            return self._known[e]
        return self._known[e][(slice(None), *(slice(None) if i in e.free else None for i in axes))]

    def _compute(self, e: Expr) -> ArrayLike:
        if e.op in UFUNCS:
            args = [self._along(arg, e.free) for arg in e.args]
            result: Array = functools.reduce(np.add, args) if e.op == "add" else UFUNCS[e.op](*args)
            return result
        if e.op in REDUCTIONS:
            return self._contract(e) if is_contraction(e) else self._reduce(e)
        if e.op in _LEAVES:
            return _LEAVES[e.op](e.data)[None]
        if e.op == "get":
            return self._get(e)
        if e.op == "tabulate":
            return self._tabulate(e)
        if e.op == "stack":
            flat = np.stack(np.broadcast_arrays(*(self._along(arg, e.free) for arg in e.args)), axis=-1)
            return flat.reshape(flat.shape[:-1] + e.shape)
        if e.op == "interp":
            return self._along(self._expansions[e], e.free)
        if e.op in ("inv", "det"):
            return _linear_algebra(e.op, self._full(e.args[0], ()))
        raise KeyError(f"no value was given for {e!r}")

    def _full(self, e: Expr, axes: Sequence[Expr]) -> Array:
        value = self._along(e, axes)
        return np.broadcast_to(value, (len(value), *(i.data.length for i in axes), *e.shape))

    def _get(self, e: Expr) -> Array:
        array, *position = e.args
        source = self._full(array, array.free)
        batch = np.arange(len(source)).reshape(-1, *[1] * len(e.free))
        outer = [
            np.arange(i.data.length).reshape(1, *(-1 if i is j else 1 for j in e.free)) for i in array.free
        ]
        inner = [
            np.fmin(np.fmax(self._along(p, e.free), 1), length).astype(np.intp) - 1
            for p, length in zip(position, array.shape, strict=True)
        ]
        chosen: Array = source[(batch, *outer, *inner)]
        return chosen

    def _tabulate(self, e: Expr) -> Array:
        axes = sorted((*e.free, *e.bound), key=lambda i: i.data.serial)
        order = [1 + axes.index(i) for i in (*e.free, *e.bound)]
        return self._along(e.args[0], axes).transpose(0, *order)

    def _reduce(self, e: Expr) -> Array:
        term = e.args[0]
        ufunc = UFUNCS[REDUCTIONS[e.op][0]]
        result: Array = ufunc.reduce(self._full(term, term.free), axis=1 + term.free.index(e.data))
        return result

    def _contract(self, e: Expr) -> Array:
        """A sum of products, without the array of all the products."""
        label = {i: k for k, i in enumerate(e.args[0].free)}
        operands: list[Any] = []
        for factor in e.args[0].args:
            operands += [self._full(factor, factor.free), [..., *(label[i] for i in factor.free)]]
        large = math.prod(i.data.length for i in label) > 10_000
        result: Array = np.einsum(*operands, [..., *(label[i] for i in e.free)], optimize=large)
        return result


_LEAVES: dict[str, Callable[[Any], Array]] = {
    "const": lambda number: np.array(float(number)),
    "pi": lambda _: np.array(math.pi),
    "index": lambda counter: np.arange(counter.first, counter.last + 1, dtype=float),
    "table": lambda table: table.values,
}


def is_contraction(e: Expr) -> bool:
    return e.op == "sum" and e.args[0].op == "mul"


def _linear_algebra(op: str, matrix: Array) -> ArrayLike:
    if op == "det":
        determinant: Array = np.linalg.det(matrix)
        return determinant
    try:
        return np.linalg.inv(matrix)
    except np.linalg.LinAlgError:
        return np.full_like(matrix, math.nan)
