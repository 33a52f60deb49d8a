"""The expression graph as CasADi's scalar expressions. A node costs a few calls, however large its family."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import casadi as ca
import numpy as np
from numpy.typing import ArrayLike, NDArray

from ocdsl.model.evaluate import Evaluator
from ocdsl.model.expr import REDUCTIONS, UNARY, Expr, postorder
from ocdsl.model.graph import ZERO, rebuild, substitute, where
from ocdsl.model.lookup import expanded

Integers = NDArray[np.intp]

_SHORT = 6  # up to this many rows, a look-up in a table is a chain of tests
_WHOLE = 2.0**500  # a number from 1e-134 to 1e150, times this, is a whole number
_PARTIAL = frozenset("div pow sqrt log exp sinh cosh asin acos atan2 inv".split())  # they can give NaN or inf
_OPERATIONS: dict[str, Callable[..., Any]] = {name: getattr(ca, name) for name in UNARY - {"abs"}} | {
    "abs": ca.fabs,
    "atan2": ca.atan2,
    "add": lambda *terms: functools.reduce(ca.plus, terms),
    "neg": lambda a: -a,
    "mul": ca.times,
    "div": ca.rdivide,
    "pow": ca.power,
    "mod": lambda a, b: a - b * ca.floor(a / b),
    "min": ca.fmin,
    "max": ca.fmax,
    "lt": ca.lt,
    "le": ca.le,
    "eq": ca.eq,
    "ne": ca.ne,
    "and": ca.logic_and,
    "or": ca.logic_or,
    "not": ca.logic_not,
    "where": ca.if_else,
}


def sparse(rows: ArrayLike, columns: ArrayLike, values: ArrayLike, shape: tuple[int, int]) -> ca.DM:
    """The matrix with these entries, which broadcast. Repeats add up, and zeros are left out."""
    rows, columns, values = (part.ravel() for part in np.broadcast_arrays(rows, columns, values))
    kept = values != 0
    height = max(1, shape[0])
    places, which = np.unique(columns[kept].astype(np.int64) * height + rows[kept], return_inverse=True)
    starts = np.searchsorted(places, np.arange(shape[1] + 1) * height)
    pattern = ca.Sparsity(*shape, starts.tolist(), (places % height).tolist())
    return ca.DM(pattern, ca.DM(np.bincount(which, values[kept], len(places)).tolist()))


def take(column: Any, positions: ArrayLike) -> Any:
    """These entries of a CasADi column, as a column."""
    return column[np.ravel(positions).tolist(), 0]


class Lowering:
    """Lowers expressions, given each of their symbols as numbers or as a CasADi column, row by row.

    A result is a dense column that runs over the expression's free indices and then over its shape.
    Whatever the numbers alone decide is computed by NumPy.
    """

    def __init__(self, numbers: Mapping[Expr, ArrayLike], symbols: Mapping[Expr, ca.SX]) -> None:
        self._numbers = Evaluator(numbers)
        self._symbolic = frozenset(symbols)
        self._known: dict[Expr, ca.SX] = dict(symbols)
        self._expanded = functools.cache(expanded)
        self._tables, self._rows = functools.cache(self._table), functools.cache(self._look_up)

    def bind(self, symbol: Expr, value: ca.SX) -> None:
        """Give a further symbol, before any expression that holds it is lowered."""
        self._symbolic |= {symbol}
        self._known[symbol] = value

    def __call__(self, *exprs: Expr) -> ca.SX:
        """The expressions, one below the other."""
        exprs = self._guarded(exprs)
        for e in postorder(*exprs, children=self._needs):
            if e not in self._known and not self._is_number(e):
                self._known[e] = self._lower(e)
        return ca.vertcat(ca.SX(0, 1), *(self._along(e, e.free) for e in exprs))

    def _guarded(self, exprs: Sequence[Expr]) -> tuple[Expr, ...]:
        """Cut a branch off from its symbols where it is not chosen, or 0 × NaN would reach the gradient."""
        done: dict[Expr, Expr] = {}
        partial: set[Expr] = set()
        for e in postorder(*exprs, children=lambda e: () if self._is_number(e) else e.args):
            if self._is_number(e):
                done[e] = e
                continue
            args = [done[arg] for arg in e.args]
            if e.op == "where" and not self._is_number(test := args[0]):
                for k in (k for k in (1, 2) if e.args[k] in partial):
                    inputs = args[k].symbols & self._symbolic
                    cut = {s: where(test, s, ZERO) if k == 1 else where(test, ZERO, s) for s in inputs}
                    args[k] = substitute(args[k], cut)
            if e.op in _PARTIAL or not partial.isdisjoint(e.args):
                partial.add(e)
            done[e] = rebuild(e, args)
        return tuple(done[e] for e in exprs)

    def _is_number(self, e: Expr) -> bool:
        return self._symbolic.isdisjoint(e.symbols)

    def _needs(self, e: Expr) -> Sequence[Expr]:
        if e in self._known or self._is_number(e):
            return ()
        if e.op == "interp":
            return (self._expanded(e),)
        return self._weighted(e) or e.args

    def _weighted(self, e: Expr) -> tuple[Expr, Expr] | None:
        """The two factors of a sum of products, if one is numbers; that one comes first."""
        if e.op != "sum" or e.args[0].op != "mul":
            return None
        a, b = e.args[0].args
        return (a, b) if self._is_number(a) else (b, a) if self._is_number(b) else None

    def _along(self, e: Expr, axes: Sequence[Expr]) -> ca.SX:
        """The column of `e` over these indices, which include its own."""
        if self._is_number(e):
            values = self._numbers(e).ravel()
            spread = values[_positions(e, axes)].ravel()
            return ca.SX(ca.DM(spread.tolist()))
        return self._known[e] if tuple(axes) == e.free else take(self._known[e], _positions(e, axes))

    def _lower(self, e: Expr) -> ca.SX:
        if 0 in _lengths(e.free) + e.shape:
            return ca.SX(0, 1)
        if e.op in _OPERATIONS:
            return _OPERATIONS[e.op](*(self._along(arg, e.free) for arg in e.args))
        if e.op in REDUCTIONS:
            factors = self._weighted(e)
            return self._contract(e, *factors) if factors else self._reduce(e)
        if e.op == "get":
            return self._get(e)
        if e.op == "tabulate":
            return self._along(e.args[0], (*e.free, *e.bound))
        if e.op == "stack":
            return ca.vec(ca.horzcat(*(self._along(arg, e.free) for arg in e.args)).T)
        if e.op == "interp":
            return self._along(self._expanded(e), e.free)
        if e.op in ("inv", "det"):
            transposed = ca.reshape(self._known[e.args[0]], *e.args[0].shape)
            if e.op == "inv":
                return ca.vec(ca.densify(ca.inv(transposed)))
            return ca.det(transposed)
        raise KeyError(f"no value was given for {e!r}")

    def _reduce(self, e: Expr) -> ca.SX:
        terms = ca.reshape(self._along(e.args[0], (e.data, *e.free)), -1, e.data.data.length)
        step = _OPERATIONS[REDUCTIONS[e.op][0]]
        while (count := terms.size2()) > 1:
            half = count // 2
            terms = ca.horzcat(step(terms[:, :half], terms[:, half : 2 * half]), terms[:, 2 * half :])
        return terms

    def _contract(self, e: Expr, weights: Expr, factor: Expr) -> ca.SX:
        """A matrix product that costs nothing where a weight is zero."""
        axes, column = (*e.free, e.data), self._known[factor]
        values = self._numbers(weights).ravel()[_positions(weights, axes)]
        shape = (math.prod(_lengths(e.free)), column.numel())
        matrix = sparse(_positions(e, axes), _positions(factor, axes), values, shape)
        return ca.densify(ca.mtimes(matrix, column))

    def _get(self, e: Expr) -> ca.SX:
        array, *position = e.args
        leading = len(position)
        while position[leading - 1].op == "const" and leading > 1:
            leading -= 1
        is_table = self._is_number(array) and not array.free and (abs(self._numbers(array)) < _WHOLE).all()
        if is_table and math.prod(array.shape[:leading]) > _SHORT:
            column = np.ravel_multi_index([p.data - 1 for p in position[leading:]], array.shape[leading:])
            return self._rows(array, tuple(position[:leading]), e.free)[int(column), :].T
        place = _positions(array, e.free).reshape(-1, array.size)[:, 0] if array.free else np.intp(0)
        offsets = np.zeros(1, np.intp)  # all that the positions known only at run time can add
        offset = ca.SX(0)
        for axis, (p, length) in enumerate(zip(position, array.shape, strict=True)):
            stride = math.prod(array.shape[axis + 1 :])
            if self._is_number(p):
                values = self._numbers(p).ravel()[_positions(p, e.free).ravel()]
                place = place + (np.fmin(np.fmax(values, 1), length).astype(np.intp) - 1) * stride
            else:
                offset = offset + self._clamped(p, length, e.free) * stride
                offsets = np.add.outer(offsets, np.arange(length) * stride).ravel()
        place = np.broadcast_to(place, math.prod(_lengths(e.free)))
        return _select(self._along(array, array.free), place, offsets, offset)

    def _clamped(self, position: Expr, length: int, axes: Sequence[Expr]) -> ca.SX:
        """From 0."""
        return ca.floor(ca.fmin(ca.fmax(self._along(position, axes), 1), length)) - 1

    def _look_up(self, array: Expr, leading: tuple[Expr, ...], axes: tuple[Expr, ...]) -> ca.SX:
        """All the entries behind these leading positions, in one call: a column a value of the axes."""
        row = ca.SX(0)
        for p, length in zip(leading, array.shape, strict=False):
            row = row * length + self._clamped(p, length, axes)
        # The floor changes no digit. It tells CasADi that the slope is zero, which saves a call a direction.
        return ca.floor(self._tables(array, len(leading))(row.T) * _WHOLE) / _WHOLE

    def _table(self, array: Expr, leading: int) -> ca.Function:
        """An interpolant that is asked only at its knots takes the same time for a table of any size."""
        knots = np.arange(math.prod(array.shape[:leading]), dtype=float).tolist()
        values = self._numbers(array).ravel().tolist()
        return ca.interpolant("table", "linear", [knots], values, {"lookup_mode": ["exact"]})


def _select(source: ca.SX, place: Integers, offsets: Integers, offset: ca.SX) -> ca.SX:
    """`source[place + offset]`, where the offset is one of `offsets`."""
    if len(offsets) == 1:
        return take(source, place)
    shape = (len(place), len(offsets))
    candidates = ca.reshape(take(source, np.add.outer(offsets, place)), *shape)
    chosen = ca.eq(ca.repmat(offset, 1, shape[1]), ca.repmat(ca.DM(offsets).T, offset.numel(), 1))
    return ca.sum2(ca.if_else(ca.repmat(chosen, shape[0] // offset.numel(), 1), candidates, 0))


def _lengths(axes: Sequence[Expr]) -> tuple[int, ...]:
    return tuple(i.data.length for i in axes)


def _positions(e: Expr, axes: Sequence[Expr]) -> Integers:
    """Where each entry stands in the column of `e`, in an array with these axes and then its shape."""
    own = np.arange(math.prod(_lengths(e.free)) * e.size).reshape(*_lengths(e.free), e.size)
    ordered = own.transpose(*(e.free.index(i) for i in axes if i in e.free), -1)
    lengths = [i.data.length if i in e.free else 1 for i in axes]
    return np.broadcast_to(ordered.reshape((*lengths, *e.shape)), _lengths(axes) + e.shape)
