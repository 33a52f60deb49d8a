"""Cost maps on even grids, whose cells are found by arithmetic instead of by a search through memory."""

from collections.abc import Iterable

import numpy as np

from ocdsl.model.expr import Expr, postorder
from ocdsl.model.graph import ONE, apply, get, substitute
from ocdsl.model.lookup import cell_of, expanded
from ocdsl.model.model import Model


def unsearched(model: Model, exprs: Iterable[Expr]) -> dict[Expr, Expr]:
    """A quicker form of each `interp` in these. It holds while the axes keep their values."""
    return {e: _direct(model, e) for e in postorder(*exprs) if e.op == "interp" and not e.constant}


def _direct(model: Model, lookup: Expr) -> Expr:
    rank, whole, shortcuts = len(lookup.data), expanded(lookup), {}
    for x, axis in zip(lookup.args[:rank], lookup.args[rank:-1], strict=True):
        gaps = np.diff(model.value(axis)) if axis.constant and not axis.free else None
        if gaps is None or not np.allclose(gaps, gaps.mean(), 1e-12, 0):
            continue
        searched, first, count = cell_of(x, axis), get(axis, 1), len(gaps)
        width = (get(axis, count + 1) - first) / count
        before = apply("min", apply("max", apply("floor", (x - first) / width), 0), count - 1)
        shortcuts[searched] = before + 1
        for e in postorder(whole):
            # The table of each cell's start and width.
            if e.op == "get" and e.args[0].shape == (count, 2) and e.args[1] is searched:
                shortcuts[e] = first + before * width if e.args[2] is ONE else width
    return substitute(whole, shortcuts)
