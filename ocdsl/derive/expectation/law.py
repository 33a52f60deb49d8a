"""A Gaussian under which the parts are independent, as expressions."""

from collections.abc import Mapping, Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from ocdsl.derive.expectation.terms import elements
from ocdsl.model.evaluate import Evaluator
from ocdsl.model.expr import Array, Expr
from ocdsl.model.graph import ONE, ZERO, apply, get, index, reduce, symbol, table, where

Ints = NDArray[np.intp]


class Gaussian:
    """Each part has `width` rows in `symbol`. Each is an element's mean, then its loads on the normals.

    `rows` has the row of each element of each state, from 0. `params` are read only where they are indices.
    """

    def __init__(
        self, rows: Mapping[Expr, Ints], parts: int, width: int, params: Mapping[Expr, Array]
    ) -> None:
        self.parts, self.width = parts, width
        self.symbol = symbol("end law", "auxiliary", (parts * width, 1 + width))
        self._rows = {x: table(found.astype(float) + 1) for x, found in rows.items()}
        self._at, self._normal = Evaluator(params), index(1, width, "k")
        self.support = cache(self._support)

    def mean(self, element: Expr) -> Expr:
        return get(self.symbol, self._row(element), 1)

    def covariance(self, a: Expr, b: Expr) -> Expr:
        shared = reduce("sum", [self._normal], self._load(a) * self._load(b))
        return where(ONE if a is b else apply("eq", self._part(a), self._part(b)), shared, ZERO)

    def drawn(self, element: Expr, normals: Expr, which: Expr) -> Expr:
        """`normals` has the axes (draw, part, normal)."""
        normal = get(normals, which, self._part(element), self._normal)
        return self.mean(element) + reduce("sum", [self._normal], self._load(element) * normal)

    def aligned(self, bodies: Sequence[Expr], over: Sequence[Expr]) -> bool:
        """Whether different values of the indices never reach the same part."""
        reached = [self._part(element) for body in bodies for element in elements(body)]
        if not all(i in part.free for part in reached for i in over):
            return False
        parts = np.concatenate([self._at(part).ravel() for part in reached]).astype(np.intp)
        for i in over:
            values = np.concatenate([np.indices(self._at(p).shape)[p.free.index(i)].ravel() for p in reached])
            last = np.empty(self.parts + 1, np.intp)
            last[parts] = values
            if (last[parts] != values).any():
                return False
        return True

    def _support(self, body: Expr) -> frozenset[float]:
        """The parts that it reads, over all values of its indices."""
        return frozenset(p for e in elements(body) for p in self._at(self._part(e)).ravel().tolist())

    def _row(self, element: Expr) -> Expr:
        x, *position = element.args or (element,)
        return get(self._rows[x], *position)

    def _part(self, element: Expr) -> Expr:
        return apply("ceil", self._row(element) / self.width)

    def _load(self, element: Expr) -> Expr:
        return get(self.symbol, self._row(element), self._normal + 1)
