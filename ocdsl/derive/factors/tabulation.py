"""The values of local expressions. One evaluation gives every part each of its values at once."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from ocdsl.derive.factors.graph import limit
from ocdsl.derive.factors.ownership import Ownership, aligned, lengths
from ocdsl.derive.factors.summands import Summand
from ocdsl.model.evaluate import Evaluator
from ocdsl.model.expr import Array, Expr, postorder
from ocdsl.model.flat import size, unflatten
from ocdsl.model.graph import rebuild, symbol


def times(scale: Array, values: Array) -> Array:
    """Zero times infinity is zero."""
    if np.isfinite(scale).all() and scale.all():
        return scale * values
    return np.where((scale == 0) | (values == 0), 0, scale * values)


class Tabulation:
    def __init__(self, owners: Ownership, known: Mapping[Expr, Array], values: Sequence[Array]) -> None:
        self.owners, self.known = owners, known
        self.width = max(map(len, values))
        self.valid = np.arange(self.width) < np.array([len(rows) for rows in values])[:, None]
        flat = np.zeros((self.width, size(owners.symbols)))
        for positions, rows in zip(owners.parts, values, strict=True):
            flat[:, positions] = np.reshape(rows, (len(rows), -1))[np.arange(self.width) % len(rows)]
        self._at = Evaluator({**known, **unflatten(owners.symbols, flat)})

    def constants(self, expr: Expr, axes: Sequence[Expr]) -> Array:
        """At each instance of the indices, as a vector."""
        limit(math.prod(lengths(axes)), "has a family of terms with")
        found = aligned(self.owners.constants(expr), expr.free, axes)
        return np.asarray(np.broadcast_to(found, lengths(axes)), float).ravel()

    def values(self, expr: Expr, axes: Sequence[Expr]) -> Array:
        """By instance of the indices, and value of its owner."""
        limit(math.prod(lengths(axes)) * self.width, "has a family of terms with")
        found = aligned(np.moveaxis(self._at(expr), 0, -1), expr.free, axes)
        return np.asarray(np.broadcast_to(found, (*lengths(axes), self.width)), float).reshape(-1, self.width)

    def by_part(self, terms: Sequence[Summand], outer: Sequence[Expr]) -> Array:
        """The sum of local terms, by instance of the outer indices, part and value."""
        count, parts = math.prod(lengths(outer)), len(self.valid)
        limit(count * self.valid.size, "has sums with")
        total = np.zeros((count * parts, self.width))
        for term in terms:
            axes = (*outer, *term.over)
            values = self.values(term.body, axes)
            values = times(self.constants(term.scale, axes)[:, None], values)
            rows = self.owners.owner(term.body, axes).reshape(count, -1).clip(0)
            rows = (rows + parts * np.arange(count)[:, None]).ravel()
            if np.array_equal(rows, np.arange(len(total))):
                total += values
            else:
                np.add.at(total, rows, values)
        return total.reshape(count, parts, self.width)


class Skeleton:
    """An expression with symbols in place of its `leaves`, and of the constants that hold an index.

    `leaf` says which nodes are leaves, and `rewritten` may give another node to go on with.
    """

    def __init__(self, expr: Expr, leaf: Callable[[Expr], bool], rewritten: Callable[[Expr], Expr]) -> None:
        self.constants: dict[Expr, Expr] = {}
        self.leaves: dict[Expr, Expr] = {}
        done: dict[Expr, Expr] = {}
        others: dict[Expr, Expr] = {}

        def children(e: Expr) -> Sequence[Expr]:
            if e.constant or leaf(e):
                return ()
            others[e] = rewritten(e)
            return e.args if others[e] is e else (others[e],)

        for e in postorder(expr, children=children):
            if e in others:
                done[e] = rebuild(e, [done[arg] for arg in e.args]) if others[e] is e else done[others[e]]
            elif e.constant and not e.free:
                done[e] = e
            else:
                done[e] = symbol(f"leaf {len(done)}", "auxiliary")
                (self.constants if e.constant else self.leaves)[done[e]] = e
        self._expr = done[expr]

    def __call__(self, known: Mapping[Expr, Array], values: Mapping[Expr, Array]) -> Array:
        """The values broadcast against each other."""
        arrays = np.broadcast_arrays(*values.values())
        at = Evaluator({**known, **{name: a.ravel() for name, a in zip(values, arrays, strict=True)}})
        return at(self._expr).reshape(arrays[0].shape)
