"""`interp`: monotone cubic interpolation (Fritsch and Butland 1984), in terms of simpler nodes."""

import itertools
from collections.abc import Sequence

from ocdsl.model.expr import Expr, node
from ocdsl.model.graph import ONE, ZERO, apply, between, get, indices, tabulate, where

# Coefficients, lowest power first, of the Hermite cubics that carry the (value, slope) at each end of a cell.
_HERMITE = {(0, 0): (1, 0, -3, 2), (0, 1): (0, 1, -2, 1), (1, 0): (0, 0, 3, -2), (1, 1): (0, 0, -1, 1)}


def interp(point: Sequence[Expr], axes: Sequence[Expr], values: Expr) -> Expr:
    return node("interp", (*point, *axes, values), (0,) * len(point))


def expanded(lookup: Expr) -> Expr:
    """An `interp` node as a binary search and a cubic. Every back end evaluates it this way."""
    rank, values = len(lookup.data), lookup.args[-1]
    point, axes = lookup.args[:rank], lookup.args[rank:-1]
    cells = [_cell(x, axis, order) for x, axis, order in zip(point, axes, lookup.data, strict=True)]
    # The twist is zero, so each corner carries its value and one slope an axis.
    carried = [(values, -1)] + [(_slopes(axes[k], values, k), k) for k in range(rank)]
    terms = []
    for (array, sloped), corner in itertools.product(carried, itertools.product((0, 1), repeat=rank)):
        term = get(array, *(start + side for (start, _), side in zip(cells, corner, strict=True)))
        for k, (_, basis) in enumerate(cells):
            term = term * basis[corner[k], int(k == sloped)]
        terms.append(term)
    return apply("add", *terms)


def _cell(x: Expr, axis: Expr, order: int) -> tuple[Expr, dict[tuple[int, int], Expr]]:
    """Where the cell that holds `x` starts, and that derivative of each Hermite cubic there."""
    cells = axis.shape[0] - 1
    start = ONE
    for bit in reversed(range((cells - 1).bit_length())):
        ahead = apply("min", start + 2**bit, cells)
        start = where(apply("le", get(axis, ahead), x), ahead, start)
    first, last = get(axis, 1), get(axis, cells + 1)
    width = get(axis, start + 1) - get(axis, start)
    s = (apply("min", apply("max", x, first), last) - get(axis, start)) / width
    basis = {}
    for (side, is_slope), cubic in _HERMITE.items():
        coefficients = list(cubic)
        for _ in range(order):
            coefficients = [power * c for power, c in enumerate(coefficients)][1:]
        value = ZERO
        for c in reversed(coefficients):
            value = value * s + c
        value = value * width ** (is_slope - order)
        basis[side, is_slope] = where(between(x, first, last), value, ZERO) if order else value
    return start, basis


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
