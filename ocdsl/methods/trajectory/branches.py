"""Where an expression changes from one formula to another."""

from collections.abc import Callable, Sequence

import numpy as np

from ocdsl.model.expr import COMPARISONS, Array, Expr, postorder
from ocdsl.model.flat import flatten
from ocdsl.model.graph import apply, gathered
from ocdsl.model.model import Model

_SAMPLES = 4096
_MOST_BREAKS = 2000


def selectors(exprs: Sequence[Expr], *, kinks: bool = False) -> dict[Expr, Expr]:
    """For each part that can jump, or with `kinks` bend, what is constant while it keeps to one formula."""
    found = {}
    for e in postorder(*exprs, children=lambda e: () if e.constant else e.args):
        if e.constant:
            continue
        if e.op in COMPARISONS or e.op in ("sign", "floor", "ceil"):
            found[e] = e
        elif e.op == "mod":
            found[e] = apply("floor", e.args[0] / e.args[1])
        elif kinks and e.op in ("abs", "min", "max"):
            found[e] = apply("lt", *e.args, 0) if e.op == "abs" else apply("lt", *e.args)
    return {e: gathered(selector.free, selector) for e, selector in found.items()}


def crossings(select: Callable[[Array], Array], before: Array, after: Array) -> tuple[Array, Array]:
    """Close in on a change of `select` along the line between each two rows."""
    reference = select(before)
    for _ in range(56):
        middle = (before + after) / 2
        same = (select(middle) == reference).all(axis=1, keepdims=True)
        before, after = np.where(same, middle, before), np.where(same, after, middle)
    return before, after


def time_breaks(model: Model, exprs: Sequence[Expr]) -> list[float]:
    """The times inside a fixed horizon at which a part that depends on time alone jumps or bends."""
    t = model.time.symbol
    start, end = float(model.value(model.time.start)), float(model.value(model.time.end))
    breaks: list[float] = []
    for selector in selectors([e for e in exprs if t in e.symbols], kinks=True).values():
        if all(symbol is t or symbol.data.kind == "param" for symbol in selector.symbols):

            def select(times: Array, selector: Expr = selector) -> Array:
                return np.nan_to_num(flatten(model.at({t: times[:, 0]}), [selector]))

            grid = np.linspace(start, end, _SAMPLES)[:, None]
            changes = np.flatnonzero(np.diff(select(grid), axis=0).any(axis=1))
            if len(changes):
                breaks += crossings(select, grid[changes], grid[changes + 1])[1].ravel().tolist()
    margin = 1e-9 * (end - start)
    return sorted({time for time in breaks if start + margin < time < end - margin})[:_MOST_BREAKS]
