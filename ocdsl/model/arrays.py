"""Array algebra, written out as formulas for an element. Callers have checked the shapes."""

import itertools
from collections.abc import Sequence
from functools import cache

import numpy as np

from ocdsl.model.expr import REDUCTIONS, Expr, Shape, node
from ocdsl.model.graph import (
    ONE,
    SMALL,
    ZERO,
    apply,
    combine,
    const,
    get,
    index,
    indices,
    reduce,
    stack,
    table,
    tabulate,
    where,
)

_CRAMER = 3  # up to this order, inverses are closed forms that read well in a derivation


def entries(array: Expr) -> list[Expr]:
    """Every element, row by row."""
    if array.op == "stack":
        return list(array.args)
    return [get(array, *at) for at in itertools.product(*(range(1, n + 1) for n in array.shape))]


def broadcast(value: Expr, shape: Shape) -> Expr:
    """A scalar repeated to fill `shape`; an array as it is."""
    return value if value.shape else tabulate(indices(shape), value)


def from_rows(rows: Sequence[Expr]) -> Expr:
    """Scalars, or arrays of one shape, along a new first axis."""
    shape = (len(rows), *rows[0].shape)
    if all(row.op == "table" for row in rows):
        return table(np.stack([row.data.values for row in rows]))
    if len(shape) == 1 or (all(row.op == "stack" for row in rows) and rows[0].size <= SMALL):
        return stack([entry for row in rows for entry in entries(row)], shape)
    k, *rest = indices(shape)
    return tabulate([k, *rest], get(stack([get(row, *rest) for row in rows], shape[:1]), k))


def row(array: Expr, *position: Expr | int) -> Expr:
    """`array[position]`, where the position may leave axes over."""
    rest = indices(array.shape[len(position) :])
    return tabulate(rest, get(array, *position, *rest))


def reduce_all(op: str, array: Expr) -> Expr:
    """One of REDUCTIONS over every element."""
    if array.op == "stack" and array.args:
        return combine(REDUCTIONS[op][0], array.args)
    over = indices(array.shape)
    return reduce(op, over, get(array, *over))


def inner(a: Expr, b: Expr) -> Expr:
    """The sum of the products of matching elements, for any one shape."""
    return reduce_all("sum", a * b)


def matmul(a: Expr, b: Expr) -> Expr:
    """Contract the last axis of `a` with the first of `b`."""
    outer = indices(a.shape[:-1] + b.shape[1:])
    left, right = outer[: len(a.shape) - 1], outer[len(a.shape) - 1 :]
    k = index(1, a.shape[-1], "k")
    return tabulate(outer, reduce("sum", [k], get(a, *left, k) * get(b, k, *right)))


def transpose(matrix: Expr) -> Expr:
    i, j = indices(matrix.shape[::-1])
    return tabulate([i, j], get(matrix, j, i))


def diag(array: Expr) -> Expr:
    """The matrix with this diagonal, or the diagonal of this matrix."""
    i, j = indices((min(array.shape),) * 2)
    if len(array.shape) == 2:
        return tabulate([i], get(array, i, i))
    return tabulate([i, j], where(apply("eq", i, j), get(array, i), ZERO))


def eye(order: int) -> Expr:
    return diag(broadcast(ONE, (order,)))


def cross(a: Expr, b: Expr) -> Expr:
    """In three dimensions a vector; in two, its one component."""

    def minor(i: int, j: int) -> Expr:
        return get(a, i) * get(b, j) - get(a, j) * get(b, i)

    return minor(1, 2) if a.shape == (2,) else stack([minor(2, 3), minor(3, 1), minor(1, 2)], (3,))


def is_deferred(matrix: Expr) -> bool:
    """Whether its inverse and determinant are left to NumPy, not written out."""
    return matrix.shape[0] > _CRAMER and matrix.constant and not matrix.free


def det(matrix: Expr) -> Expr:
    return node("det", (matrix,)) if is_deferred(matrix) else _laplace(_columns(matrix))


def inv(matrix: Expr) -> Expr:
    if is_deferred(matrix):
        return node("inv", (matrix,), shape=matrix.shape)
    return solve(matrix, eye(matrix.shape[0]))


def solve(matrix: Expr, right: Expr) -> Expr:
    """`x` with `matrix @ x == right`, for a vector or a matrix on the right."""
    if is_deferred(matrix):
        return matmul(inv(matrix), right)
    columns = _columns(matrix)
    method = _cramer if len(columns) <= _CRAMER else _gram_schmidt
    solutions = method(columns, _columns(right) if len(right.shape) == 2 else [entries(right)])
    return stack([entry for line in zip(*solutions, strict=True) for entry in line], right.shape)


_Columns = list[list[Expr]]


def _columns(matrix: Expr) -> _Columns:
    flat, width = entries(matrix), matrix.shape[1]
    return [flat[j::width] for j in range(width)]


def _laplace(columns: _Columns) -> Expr:
    @cache
    def minor(rows: tuple[int, ...]) -> Expr:
        if not rows:
            return ONE
        column = columns[-len(rows)]
        terms = [
            const((-1) ** k) * column[i] * minor(rows[:k] + rows[k + 1 :])
            for k, i in enumerate(rows)
            if column[i] is not ZERO
        ]
        return apply("add", ZERO, *terms)

    return minor(tuple(range(len(columns))))


def _cramer(columns: _Columns, rights: _Columns) -> _Columns:
    whole = _laplace(columns)
    return [
        [_laplace([*columns[:k], right, *columns[k + 1 :]]) / whole for k in range(len(columns))]
        for right in rights
    ]


def _gram_schmidt(columns: _Columns, rights: _Columns) -> _Columns:
    """Modified Gram-Schmidt needs no pivots, so the result is smooth and free of branches."""

    def dot(a: list[Expr], b: list[Expr]) -> Expr:
        return apply("add", ZERO, *(x * y for x, y in zip(a, b, strict=True)))

    order, work = len(columns), columns + rights
    share: dict[tuple[int, int], Expr] = {}
    for k in range(order):
        length = dot(work[k], work[k])
        for j in range(k + 1, len(work)):
            share[k, j] = dot(work[k], work[j]) / length
            work[j] = [x - share[k, j] * q for x, q in zip(work[j], work[k], strict=True)]
    solutions = []
    for j in range(order, len(work)):
        x: list[Expr] = []
        for k in reversed(range(order)):
            x.insert(0, share[k, j] - dot([share[k, m] for m in range(k + 1, order)], x))
        solutions.append(x)
    return solutions


def sum_of_products(a: Sequence[Expr], b: Sequence[Expr]) -> Expr:
    """Of two lists of scalars."""
    return apply("add", ZERO, *(x * y for x, y in zip(a, b, strict=True)))
