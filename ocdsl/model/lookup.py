"""`interp`: monotone cubic interpolation (Fritsch and Butland 1984), in terms of simpler nodes."""

import itertools
import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from ocdsl.model.expr import Expr, node
from ocdsl.model.graph import ONE, ZERO, apply, between, get, indices, table, tabulate, where

# Coefficients, lowest power first, of the Hermite cubics that carry the (value, slope) at each end of a cell.
_HERMITE = table(np.array([[[1, 0, -3, 2], [0, 1, -2, 1]], [[0, 0, 3, -2], [0, 0, -1, 1]]], dtype=float))
_SCANNED = 24  # up to this many cells, comparing with every knot is quicker than a binary search


def interp(point: Sequence[Expr], axes: Sequence[Expr], values: Expr) -> Expr:
    return node("interp", (*point, *axes, values), (0,) * len(point))


def expanded(lookup: Expr) -> Expr:
    """An `interp` node as a search and a cubic. Every back end evaluates it this way."""
    rank = len(lookup.data)
    point, (*axes, values) = lookup.args[:rank], map(_packed, lookup.args[rank:])
    cells = [cell_of(x, axis) for x, axis in zip(point, axes, strict=True)]
    cubics = _cubics(tuple(axes), values)
    terms = [get(cubics, *cells, *powers) for powers in itertools.product((1, 2, 3, 4), repeat=rank)]
    for x, axis, cell, order in reversed(list(zip(point, axes, cells, lookup.data, strict=True))):
        first, last, spans = get(axis, 1), get(axis, axis.size), _spans(axis)
        left, width = get(spans, cell, 1), get(spans, cell, 2)
        s = where(apply("lt", x, first), ZERO, where(apply("lt", last, x), ONE, (x - left) / width))
        terms = [_horner(terms[k : k + 4], s, order) / width**order for k in range(0, len(terms), 4)]
        terms = [where(between(x, first, last), term, ZERO) if order else term for term in terms]
    return terms[0]


@lru_cache(maxsize=64)
def _packed(array: Expr) -> Expr:
    """Written-out numbers as a table, so that the formulas over them are not written out too."""
    if array.op != "stack" or any(entry.op != "const" for entry in array.args):
        return array
    return table(np.array([float(entry.data) for entry in array.args]).reshape(array.shape))


def _horner(coefficients: Sequence[Expr], s: Expr, order: int) -> Expr:
    """That derivative of a polynomial."""
    value = ZERO
    for power in reversed(range(order, len(coefficients))):
        value = value * s + math.perm(power, order) * coefficients[power]
    return value


def cell_of(x: Expr, axis: Expr) -> Expr:
    """The interval between rising knots that holds x, from 1. The outer two reach on outwards."""
    count = axis.size - 1
    if count <= _SCANNED:
        return apply("add", ONE, *(apply("le", get(axis, k), x) for k in range(2, count + 1)))
    cell = ONE
    for bit in reversed(range((count - 1).bit_length())):
        ahead = apply("min", cell + 2**bit, count)
        cell = where(apply("le", get(axis, ahead), x), ahead, cell)
    return cell


@lru_cache(maxsize=64)  # look-ups in one table share its arrays
def _spans(axis: Expr) -> Expr:
    """A row for each cell: where it starts, and its width."""
    k, which = indices((axis.size - 1, 2))
    return tabulate([k, which], where(apply("eq", which, 1), get(axis, k), get(axis, k + 1) - get(axis, k)))


@lru_cache(maxsize=64)
def _cubics(axes: tuple[Expr, ...], values: Expr) -> Expr:
    """Each cell's coefficients, for coordinates that run from 0 to 1 across it."""
    rank = len(axes)
    cells, powers = indices(tuple(axis.size - 1 for axis in axes)), indices((4,) * rank)
    # The twist is zero, so each corner carries its value and one slope an axis.
    carried = [(values, -1)] + [(_slopes(axes[k], values, k), k) for k in range(rank)]
    terms = []
    for (array, sloped), corner in itertools.product(carried, itertools.product((0, 1), repeat=rank)):
        term = get(array, *(cell + side for cell, side in zip(cells, corner, strict=True)))
        term = term * get(_spans(axes[sloped]), cells[sloped], 2) if sloped >= 0 else term
        for k, side in enumerate(corner):
            term = term * get(_HERMITE, side + 1, 1 + (k == sloped), powers[k])
        terms.append(term)
    return tabulate(cells + powers, apply("add", *terms))


def _slopes(axis: Expr, values: Expr, along: int) -> Expr:
    """The slope at each knot, small enough that no cell overshoots."""
    over = indices(values.shape)
    k, count = over[along], axis.shape[0]

    def cell(start: Expr) -> tuple[Expr, Expr]:
        below, above = ([*over[:along], at, *over[along + 1 :]] for at in (start, start + 1))
        width = get(axis, start + 1) - get(axis, start)
        return width, (get(values, *above) - get(values, *below)) / width

    def limited(slope: Expr, secant: Expr) -> Expr:
        # In a cell of a surface, the two directions share the room that one has on a curve.
        most = apply("abs", secant) * 3 / len(over)
        return where(apply("lt", 0, slope * secant), apply("min", apply("max", slope, -most), most), ZERO)

    def end(near: Expr, far: Expr) -> Expr:
        (h0, d0), (h1, d1) = cell(near), cell(far)
        return limited(((2 * h0 + h1) * d0 - h0 * d1) / (h0 + h1), d0)

    if count == 2:
        return tabulate(over, cell(ONE)[1])
    (h0, d0), (h1, d1) = cell(k - 1), cell(k)
    harmonic = 3 * (h0 + h1) / ((2 * h1 + h0) / d0 + (h1 + 2 * h0) / d1)
    inside = where(apply("lt", 0, d0 * d1), limited(limited(harmonic, d0), d1), ZERO)
    last = where(apply("eq", k, count), end(k - 1, k - 2), inside)
    return tabulate(over, where(apply("eq", k, 1), end(k, k + 1), last))
