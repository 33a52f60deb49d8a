"""Where an expression jumps or bends, and where it passes a level, as formulas for one of its symbols."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ocdsl.model.calculus import degree, partial
from ocdsl.model.expr import COMPARISONS, Array, Expr, postorder
from ocdsl.model.graph import ONE, ZERO, apply, substitute
from ocdsl.model.model import Model

_PROBES, _DEEPEST = 24, 40


class Crossing(NamedTuple):
    place: Expr
    rise: Expr  # positive if the expression is above the level everywhere past it; negative if before it


def crossings(model: Model, e: Expr, name: Expr, level: Expr = ZERO) -> list[Crossing]:
    """Found by undoing one operation after another, so `name` must stand in one linear part of `e`."""
    return list(_undone(model, e, name, level, ONE, _DEEPEST)) if name in e.symbols else []


def _undone(model: Model, e: Expr, name: Expr, level: Expr, rise: Expr, depth: int) -> Iterator[Crossing]:
    if degree(e, [name]) == 1:
        slope = partial(e, name)
        if slope is not ZERO:
            yield Crossing((level - substitute(e, {name: ZERO})) / slope, rise * slope)
        return
    holders = [arg for arg in e.args if name in arg.symbols]
    if len(holders) == 1 and depth:
        for inner, sense in _inverses(model, e, holders[0], level, rise):
            yield from _undone(model, holders[0], name, inner, sense, depth - 1)


def _inverses(model: Model, e: Expr, part: Expr, level: Expr, rise: Expr) -> list[tuple[Expr, Expr]]:
    """The values of the part at which `e` has this level, each with its `rise`."""
    others, convex = [arg for arg in e.args if arg is not part], apply("max", rise, 0)
    power = others[0] if e.op == "pow" and part is e.args[0] and others[0].constant else None
    match e.op:
        case "add":
            return [(level - apply("add", *others), rise)]
        case "neg":
            return [(-level, -rise)]
        case "mul":
            return [(level / others[0], rise * others[0])]
        case "div":
            return [(level * others[0], rise * others[0]) if part is e.args[0] else (others[0] / level, ZERO)]
        case "exp":
            return [(apply("log", apply("max", level, 1e-300)), rise)]
        case "log":
            return [(apply("exp", level), rise)]
        case "sqrt":
            return [(level * apply("abs", level), rise)]
        case "abs":
            return [(level, convex), (-level, -convex)]
        case "max" | "min":
            return [(level, apply(e.op, rise, 0))]
        case "pow" if power is not None and (exponent := float(model.value(power))):
            root = apply("sign", level) * apply("abs", level) ** (1 / power)
            if exponent > 0 and exponent % 2 == 0:
                return [(root, convex), (-root, -convex)]
            return [(root, rise if exponent > 0 else ZERO)]
    return []


def switches(exprs: Sequence[Expr]) -> list[Expr]:
    """What is zero where one of these jumps or bends, but for `floor` and `ceil`."""
    nodes = postorder(*exprs, children=lambda e: () if e.constant or e.shape else e.args)
    return [
        e.args[0] - e.args[1] if e.args[1:] else e.args[0]
        for e in nodes
        if (e.op in COMPARISONS or e.op in ("min", "max", "abs", "sign")) and not e.constant
    ]


def sampled(model: Model, exprs: Sequence[Expr]) -> list[Array]:
    """At some whole and some real values of their symbols."""
    rng, names = np.random.default_rng(0), {s for e in exprs for s in e.symbols if not s.constant}
    point = {s: rng.uniform(-1, 6, (_PROBES, *s.shape)) for s in sorted(names, key=lambda s: s.name)}
    for values in point.values():
        values[::2] = values[::2].round()
    at = model.at(point)
    return [at(e) for e in exprs]


def distinct(model: Model, places: Sequence[Expr]) -> list[Expr]:
    """Without those that are nowhere, or another one differently written."""
    kept: dict[Expr, Array] = {}
    for place, values in zip(places, sampled(model, places) if places else (), strict=True):
        repeated = any(np.allclose(values, other, 1e-11, 0, equal_nan=True) for other in kept.values())
        if np.isfinite(values).any() and not repeated:
            kept[place] = values
    return list(kept)
