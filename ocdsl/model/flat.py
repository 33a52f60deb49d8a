"""Several quantities as one flat vector: in their order, each row by row."""

import itertools
import operator
from collections.abc import Sequence
from typing import SupportsIndex

import numpy as np
from numpy.typing import ArrayLike

from ocdsl.model.calculus import derivative
from ocdsl.model.evaluate import Evaluator
from ocdsl.model.expr import Array, Expr


def size(exprs: Sequence[Expr]) -> int:
    return sum(e.size for e in exprs)


def flatten(at: Evaluator, exprs: Sequence[Expr]) -> Array:
    """The values along the last axis, after the batch if there is one."""
    parts = [at(e).reshape(*at.batch, e.size) for e in exprs]
    return np.concatenate([np.empty((*at.batch, 0)), *parts], axis=-1)


def unflatten(symbols: Sequence[Expr], flat: ArrayLike) -> dict[Expr, Array]:
    """The last axis cut into the symbols' shapes."""
    values = np.asarray(flat, dtype=float)
    ends = itertools.accumulate(s.size for s in symbols)
    return {
        s: values[..., end - s.size : end].reshape(values.shape[:-1] + s.shape)
        for s, end in zip(symbols, ends, strict=True)
    }


def element_name(symbols: Sequence[Expr], position: SupportsIndex) -> str:
    """Such as `x[2, 1]`, for a position from 0 in the flat vector."""
    rest = operator.index(position)
    for symbol in symbols:
        if rest < symbol.size:
            at = ", ".join(str(i + 1) for i in np.unravel_index(rest, symbol.shape))
            return f"{symbol.name}[{at}]" if at else symbol.name
        rest -= symbol.size
    raise IndexError(position)


class Jacobian:
    """Derived once; called with an evaluator for the dense matrix, after the batch if there is one."""

    def __init__(self, exprs: Sequence[Expr], symbols: Sequence[Expr]) -> None:
        self.shape = (size(exprs), size(symbols))
        columns = dict(zip(symbols, _slices(symbols), strict=True))
        self.blocks = [
            (rows, columns[s], derivative(e, s))
            for e, rows in zip(exprs, _slices(exprs), strict=True)
            for s in e.symbols & columns.keys()
        ]

    def __call__(self, at: Evaluator) -> Array:
        matrix = np.zeros(at.batch + self.shape)
        for rows, columns, block in self.blocks:
            target = matrix[..., rows, columns]
            target[...] = at(block).reshape(target.shape)
        return matrix


def _slices(exprs: Sequence[Expr]) -> list[slice]:
    ends = itertools.accumulate(e.size for e in exprs)
    return [slice(end - e.size, end) for e, end in zip(exprs, ends, strict=True)]


def by_name(symbols: Sequence[Expr], flat: Array) -> dict[str, Array]:
    """`unflatten`, under the symbols' names."""
    return {symbol.name: part for symbol, part in unflatten(symbols, flat).items()}
