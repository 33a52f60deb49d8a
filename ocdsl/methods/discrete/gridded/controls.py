"""The controls as functions of numbers that a search can vary freely, within limits that move with the state.

A finite control is decoded from CHOICE. A real one has a place from 0 to 1 between its limits, which may
hold the controls before it. A place of -k pins it to its k-th mark: a value at which a cost jumps or bends.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ocdsl.methods.discrete.gridded.grid import clipped
from ocdsl.methods.discrete.gridded.program import scalars, unrolled, written_out
from ocdsl.methods.discrete.gridded.roots import crossings, distinct, switches
from ocdsl.methods.discrete.space import Space
from ocdsl.model.arrays import entries
from ocdsl.model.conditions import relations
from ocdsl.model.expr import Expr
from ocdsl.model.graph import INF, ONE, ZERO, apply, combine, substitute, substitute_all, symbol, where
from ocdsl.model.model import Model, Quantity

CHOICE = symbol("choice number", "auxiliary")
_STRETCH = 7  # where it has no limit, a control is searched out to sinh(7) = 548 times its scale
_MOST_MARKS, _MOST_IMPLIED = 4, 32

_Guarded = tuple[Expr, Expr]  # a condition, and what counts where it holds


@dataclass(frozen=True)
class Real:
    """One element of a real control."""

    name: Expr
    declared: tuple[Expr, Expr]
    limits: tuple[Expr, Expr]
    firm: tuple[bool, bool]  # whether a limit is finite everywhere
    marks: list[Expr]
    rest: float  # the place to prefer where the control makes no difference
    place: Expr
    scale: Expr

    def held(self, value: Expr) -> Expr:
        return clipped(clipped(value, *self.limits), *self.declared)

    def at(self, z: Expr) -> Expr:
        low, high = self.limits
        value = (1 - z) * low + z * high
        if not all(self.firm):
            centre = clipped(ZERO, low, high)
            first, last = (_stretched(apply("abs", end - centre) / self.scale) for end in (low, high))
            spread = centre + self.scale * apply("sinh", z * last - (1 - z) * first)
            spread = where(apply("and", apply("le", z, 0), apply("lt", -INF, low)), low, spread)
            spread = where(apply("and", apply("le", 1, z), apply("lt", high, INF)), high, spread)
            value = where(apply("lt", high - low, INF), value, spread)
        for k, mark in enumerate(self.marks, 1):
            value = where(apply("eq", z, -k), mark, value)
        return self.held(value)


def _stretched(distance: Expr) -> Expr:
    asinh = apply("log", distance + apply("sqrt", 1 + distance**2))
    return ZERO if distance is ZERO else where(apply("lt", distance, INF), asinh, _STRETCH)


class Controls:
    """`necessary` are conditions that an allowed control meets. `watched` may have marks."""

    def __init__(
        self, model: Model, quantities: Sequence[Quantity], necessary: Sequence[Expr], watched: Sequence[Expr]
    ) -> None:
        self._model, self._quantities = model, quantities
        real = [q for q in quantities if q.set.real]
        self.space = Space(model, [q for q in quantities if not q.set.real])
        self._opened = self.space.decode(CHOICE) | written_out(q.symbol for q in real)
        conditions = unrolled(substitute_all(necessary, self._opened))
        # Each of these is at most 0.
        pending = [
            (r.guard, sign * (r.test.args[0] - r.test.args[1]))
            for r in (r for condition in conditions for r in relations(condition))
            if r.test.op in ("lt", "le", "eq") and not any(map(self._infinite, r.test.args))
            for sign in ((1, -1) if r.test.op == "eq" else (1,))
        ]
        bends = [
            e for e in switches(unrolled(substitute_all(watched, self._opened))) if not e.mentions("noise")
        ]
        elements = [
            element
            for q in real
            for element in zip(scalars(q.symbol), entries(q.set.lower), entries(q.set.upper), strict=True)
        ]
        self.reals: list[Real] = []
        for name, lower, upper in reversed(elements):
            declared = (-INF if self._infinite(lower) else lower, INF if self._infinite(upper) else upper)
            lows, highs = self._bounds(name, declared, pending)
            # Fourier and Motzkin: the earlier controls must leave this one some room.
            implied = [(apply("and", a, b), low - high) for a, low in lows for b, high in highs]
            pending = [(guard, e) for guard, e in pending if name not in guard.symbols | e.symbols]
            pending += implied[:_MOST_IMPLIED]
            marks = [c.place for e in bends for c in crossings(model, e, name)]
            bends = [e for e in bends if name not in e.symbols]
            firm = [any(guard is ONE for guard, _ in side) for side in (lows, highs)]
            real_one = Real(
                name,
                declared,
                (
                    combine("max", [-INF, *(where(guard, low, -INF) for guard, low in lows)]),
                    combine("min", [INF, *(where(guard, high, INF) for guard, high in highs)]),
                ),
                (firm[0], firm[1]),
                distinct(model, marks)[: _MOST_MARKS if len(elements) < 3 else 1],
                0 if model.value(lower) >= 0 else 1 if model.value(upper) <= 0 else 0.5,
                symbol(f"place of {name.name}", "auxiliary"),
                symbol(f"scale of {name.name}", "param"),
            )
            self.reals.insert(0, real_one)

    def decoded(self, values: Sequence[Expr] | None = None) -> dict[Expr, Expr]:
        """Each control. `values` replace those of the real elements, and may hold earlier ones' names."""
        known: dict[Expr, Expr] = {}
        for real, value in zip(self.reals, values or [r.at(r.place) for r in self.reals], strict=True):
            known[real.name] = substitute(value, known)
        return {q.symbol: substitute(self._opened.get(q.symbol, q.symbol), known) for q in self._quantities}

    def _infinite(self, e: Expr) -> bool:
        return e.constant and math.isinf(self._model.value(e))

    def _bounds(
        self, name: Expr, declared: tuple[Expr, Expr], conditions: Sequence[_Guarded]
    ) -> list[list[_Guarded]]:
        sides = [[] if self._infinite(end) else [(ONE, end)] for end in declared]
        for guard, e in (c for c in conditions if name not in c[0].symbols):
            for place, rise in crossings(self._model, e, name):
                for side, test in zip(sides, (apply("lt", rise, 0), apply("lt", 0, rise)), strict=True):
                    test = (ONE if np.all(self._model.value(test)) else ZERO) if test.constant else test
                    if test is not ZERO and (bound := (apply("and", guard, test), place)) not in side:
                        side.append(bound)
        return sides
