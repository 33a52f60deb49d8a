"""Which parts an expression depends on, at each value of its free indices."""

import itertools
import math
from collections.abc import Sequence
from functools import reduce as fold

import numpy as np
from numpy.typing import NDArray

from ocdsl.derive.factors.graph import Integers, limit
from ocdsl.model.arrays import entries
from ocdsl.model.evaluate import Evaluator
from ocdsl.model.expr import REDUCTIONS, Expr, postorder
from ocdsl.model.flat import size, unflatten
from ocdsl.model.graph import ONE, ZERO, apply, combine, opened, rebuild, where

_NOBODY = -(2**30)


def inlined(expr: Expr) -> Expr:
    """With every array that varies opened, so that all look-ups are in constant arrays or in symbols."""
    done: dict[Expr, Expr] = {}
    plain: dict[Expr, Expr] = {}

    def children(e: Expr) -> Sequence[Expr]:
        if e.constant or e.shape:
            return ()
        plain[e] = _looked_up(e) if e.op == "get" else e
        return e.args if plain[e] is e else (plain[e],)

    for e in postorder(expr, children=children):
        if e not in plain:
            done[e] = e
        else:
            done[e] = rebuild(e, [done[arg] for arg in e.args]) if plain[e] is e else done[plain[e]]
    return done[expr]


def _looked_up(e: Expr) -> Expr:
    array, *position = e.args
    if (array.constant and not array.free) or (array.op == "symbol" and all(p.constant for p in position)):
        return e
    if array.op == "tabulate":
        return opened(e)
    held = [apply("min", apply("max", p, 1), n) for p, n in zip(position, array.shape, strict=True)]
    places = itertools.product(*(range(1, n + 1) for n in array.shape))
    tests = (
        combine("and", [ONE, *(apply("eq", p, k) for p, k in zip(held, at, strict=True))]) for at in places
    )
    return apply(
        "add", *(where(test, entry, ZERO) for test, entry in zip(tests, entries(array), strict=True))
    )


def aligned(values: NDArray[np.generic], free: Sequence[Expr], axes: Sequence[Expr]) -> NDArray[np.generic]:
    """The first axes, which belong to `free`, rearranged to broadcast along `axes`."""
    order = [free.index(i) for i in axes if i in free]
    moved = values.transpose(*order, *range(len(free), values.ndim))
    return moved[(*(slice(None) if i in free else None for i in axes), ...)]


def lengths(axes: Sequence[Expr]) -> tuple[int, ...]:
    return tuple(i.data.length for i in axes)


class Ownership:
    """For expressions that are `inlined`. `parts` has each part's positions among the flat `symbols`."""

    def __init__(self, constants: Evaluator, symbols: Sequence[Expr], parts: Sequence[Integers]) -> None:
        self.constants, self.symbols, self.parts = constants, symbols, parts
        flat = np.zeros(size(symbols))
        for number, positions in enumerate(parts):
            flat[positions] = number
        self._holders = {name: held.astype(np.intp) for name, held in unflatten(symbols, flat).items()}
        self._known: dict[Expr, Integers] = {}

    def local(self, expr: Expr) -> bool:
        """Whether no instance of it depends on more than one part."""
        return bool((self._extremes(expr).sum(axis=-1) <= 0).all())

    def owner(self, expr: Expr, axes: Sequence[Expr]) -> Integers:
        """Of a local expression, along these indices; negative where it has none."""
        return np.broadcast_to(self._along(expr, axes)[..., 0], lengths(axes))

    def _along(self, e: Expr, axes: Sequence[Expr]) -> Integers:
        return np.asarray(aligned(self._extremes(e), e.free, axes), np.intp)

    def _constant(self, e: Expr, axes: Sequence[Expr]) -> NDArray[np.float64]:
        return np.asarray(aligned(self.constants(e), e.free, axes), float)

    def _extremes(self, expr: Expr) -> Integers:
        """Along the last axis, the greatest part and minus the least."""
        if expr not in self._known:
            for e in postorder(expr, children=lambda e: () if e.constant or e in self._known else e.args):
                if e not in self._known and (e.constant or not e.shape):
                    self._known[e] = self._found(e)
        return self._known[expr]

    def _found(self, e: Expr) -> Integers:
        if self._holders.keys().isdisjoint(e.symbols):
            return np.full((*[1] * len(e.free), 2), _NOBODY)
        limit(math.prod(lengths(e.free)), "has a family of terms with")
        array, *position = e.args if e.op == "get" else (e,)
        if array in self._holders:
            places = (np.nan_to_num(self._constant(p, e.free)) for p in position)
            at = (p.clip(1, n).astype(np.intp) - 1 for p, n in zip(places, array.shape, strict=True))
            return np.asarray(self._holders[array][tuple(at)][..., None] * np.array([1, -1]))
        if e.op in REDUCTIONS:
            return np.asarray(self._extremes(e.args[0]).max(axis=e.args[0].free.index(e.data)))
        args = [self._along(arg, e.free) for arg in e.args]
        if e.op == "where" and e.args[0].constant:
            return np.where(self._constant(e.args[0], e.free)[..., None] != 0, args[1], args[2])
        found: Integers = fold(np.maximum, args)
        for factor in (arg for arg in e.args if e.op in ("mul", "and") and arg.constant):
            found = np.where(self._constant(factor, e.free)[..., None] != 0, found, _NOBODY)
        return found
