"""A grid over the real states, and interpolation on it as a graph. It knows nothing of noise or controls."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from ocdsl.methods.discrete.gridded.program import listed
from ocdsl.model.expr import Array, Expr
from ocdsl.model.graph import INF, ONE, ZERO, apply, get, symbol, where

Flags = NDArray[np.bool_]
Graded = tuple[tuple[bool, bool], ...]  # for each axis, whether it has a pole below, and one above

VALUES = listed("values")
_TINY, _FAR = 1e-300, 1e6  # the latter in cells
_FORBIDDEN, _LARGEST = 1e200, 1e80  # a table holds the first for inf, so that a weight of 0 can cancel it


@dataclass(frozen=True, eq=False)
class Chart:
    """Coordinates that spread out the states near a pole: the logarithm of the distance from it."""

    poles: Array  # those below and those above, as two rows; infinite where there is none

    @cached_property
    def graded(self) -> Graded:
        return tuple((bool(below), bool(above)) for below, above in np.isfinite(self.poles).T)

    def even(self, x: Array) -> Array:
        below, above = np.isfinite(self.poles)
        near, far = (np.log(gap.clip(_TINY)) for gap in (x - self.poles[0], self.poles[1] - x))
        return np.where(below | above, np.where(below, near, 0) - np.where(above, far, 0), x)

    def real(self, y: Array) -> Array:
        (low, high), (below, above) = self.poles, np.isfinite(self.poles)
        choices = [low + (high - low) / (1 + np.exp(-y)), low + np.exp(y), high - np.exp(-y)]
        return np.asarray(np.select([below & above, below, above], choices, y))


@dataclass(frozen=True, eq=False)
class Grid:
    """Points that are evenly spaced in a chart. A table has one layer of them after another."""

    chart: Chart
    box: Array  # the lower and the upper ends, as two rows
    open: Flags  # likewise: whether paths can pass an end
    cells: NDArray[np.intp]

    @cached_property
    def counts(self) -> tuple[int, ...]:
        return tuple((self.cells + 1).tolist())

    @property
    def size(self) -> int:
        return math.prod(self.counts)

    @cached_property
    def spacing(self) -> Array:
        return np.asarray(np.diff(self.chart.even(self.box), axis=0)[0] / self.cells)

    @cached_property
    def axes(self) -> list[Array]:
        steps = np.arange(max(self.counts, default=0))[:, None]
        places = self.chart.real(self.chart.even(self.box)[0] + steps * self.spacing)
        return [
            np.hstack([a, places[1:n, k], b])
            for k, (a, b, n) in enumerate(zip(*self.box, self.cells, strict=True))
        ]

    @cached_property
    def points(self) -> Array:
        """One column a point, with the last axis moving fastest."""
        return np.reshape(np.meshgrid(*self.axes, indexing="ij"), (len(self.counts), self.size))

    @cached_property
    def params(self) -> dict[Expr, float]:
        """Of the graphs that `Cell` makes."""
        strides = [math.prod(self.counts[k + 1 :]) for k in range(len(self.counts))]
        rows = {"origin": self.chart.even(self.box)[0], "density": 1 / self.spacing, "cells": self.cells}
        rows |= {"stride": np.array(strides), "below": self.chart.poles[0], "above": self.chart.poles[1]}
        known = {_param(name, k): float(v) for name, row in rows.items() for k, v in enumerate(row)}
        return known | {_param("size", 0): self.size}

    def scaled(self, factor: float) -> Self:
        return replace(self, cells=np.maximum(2, np.round(self.cells * factor)).astype(np.intp))

    def widened(self, limits: Array) -> Self:
        """With a quarter more cells at each open end, as far as the limits leave room."""
        ends, outwards = self.chart.even(self.box), np.array([[-1], [1]])
        room = np.floor(outwards * (self.chart.even(limits) - ends) / self.spacing - 1e-9)
        more = np.where(self.open, np.fmin(room, np.ceil(self.cells / 4)).clip(0), 0).astype(np.intp)
        box = np.where(more, self.chart.real(ends + outwards * more * self.spacing), self.box)
        return replace(self, box=box, cells=self.cells + more.sum(axis=0))

    def tables(self, values: Array) -> dict[Expr, Array]:
        """What `Cell.value` reads. Second differences are held to twice their neighbours', so none rings."""
        values = values.reshape(-1, *self.counts).clip(-_LARGEST)
        tables = {VALUES: np.where(values > _LARGEST, _FORBIDDEN, values).ravel()}
        finite = np.where(values > _LARGEST, np.nan, values)
        for k in range(len(self.counts)):
            along = finite.swapaxes(0, k + 1)
            second = along[2:] - 2 * along[1:-1] + along[:-2]
            twice = 2 * np.concatenate([second[:1], second, second[-1:]])
            bend = np.minimum(second, np.fmin(twice[:-2], twice[2:]).clip(0))
            bend = np.maximum(bend, np.fmax(twice[:-2], twice[2:]).clip(None, 0))
            bend = np.concatenate([bend[:1], bend, bend[-1:]])
            bend[np.isnan(bend)] = 0
            # A parabola that opened downwards would lure paths out of the grid.
            for end in np.array([slice(2), slice(-2, None)])[self.open[:, k]]:
                bend[end] = bend[end].clip(0)
            tables[listed(f"bends {k}")] = bend.swapaxes(0, k + 1).ravel()
        return tables

    def nearest(self, valid: Flags) -> NDArray[np.intp]:
        """For each entry of a table: itself if it is valid, or else one beside it that is, if any is."""
        valid = valid.reshape(-1, *self.counts).copy()
        source = np.arange(valid.size).reshape(valid.shape)
        for axis in range(1, valid.ndim):
            known, origin = valid.swapaxes(0, axis), source.swapaxes(0, axis)
            for own, other in itertools.permutations([slice(1, None), slice(-1)]):
                taken = known[other] & ~known[own]
                origin[own][taken], known[own][taken] = origin[other][taken], True
        return source.ravel()


class Cell:
    """The cell of a grid that holds a point, or that is nearest to it."""

    def __init__(self, graded: Graded, x: Sequence[Expr], layer: Expr) -> None:
        self.below: list[Expr] = []  # along each axis, from 0
        self.fractions: list[Expr] = []  # outside the grid, they leave [0, 1]
        self.first = layer * _param("size", 0) + 1  # the place in a table of the lowest corner
        for k, (y, poles) in enumerate(zip(x, graded, strict=True)):
            if any(poles):
                gaps = (y - _param("below", k), _param("above", k) - y)
                near, far = (apply("log", apply("max", gap, _TINY)) for gap in gaps)
                y = (near if poles[0] else ZERO) - (far if poles[1] else ZERO)
            # A point that misses a node by rounding must give no weight to a forbidden neighbour.
            fine = (y - _param("origin", k)) * (_param("density", k) * 2**30) + 0.5
            place = clipped(apply("floor", fine) * 2.0**-30, -_FAR, _FAR)
            self.below.append(clipped(apply("floor", place), 0, _param("cells", k) - 1))
            self.fractions.append(place - self.below[-1])
            self.first += self.below[-1] * (_param("stride", k) if k + 1 < len(x) else ONE)

    def corner(self, sides: Sequence[Expr | int]) -> Expr:
        """Its place in a table."""
        return self.first + apply("add", ZERO, *(side * _param("stride", k) for k, side in enumerate(sides)))

    def blend(self, table: Expr, fractions: Sequence[Expr]) -> Expr:
        """Linear along each axis."""
        values = [
            get(table, self.corner(sides)) for sides in itertools.product((0, 1), repeat=len(fractions))
        ]
        for s in reversed(fractions):
            values = [(1 - s) * low + s * high for low, high in zip(values[::2], values[1::2], strict=True)]
        return values[0]

    @cached_property
    def value(self) -> Expr:
        """Cubic along each axis, and exact for a quadratic, also outside. It is inf beside an inf."""
        inside = [clipped(s, 0, 1) for s in self.fractions]
        total = self.blend(VALUES, self.fractions)
        forbidden = apply("lt", 1e40 * _LARGEST, apply("abs", total))
        for k, s in enumerate(self.fractions):
            thirds = [*inside[:k], (1 + inside[k]) / 3, *inside[k + 1 :]]
            total -= s * (1 - s) / 2 * self.blend(listed(f"bends {k}"), thirds)
        return where(forbidden, INF, total)


def clipped(x: Expr, low: Expr | float, high: Expr | float) -> Expr:
    return apply("min", apply("max", x, low), high)


def _param(name: str, axis: int) -> Expr:
    return symbol(f"grid {name} {axis}", "param")
