"""Bounds on expressions, and from them the direction in which each argument moves its result."""

import math
from collections.abc import Sequence

import numpy as np

from ocdsl.model.expr import CONDITIONS, Expr, postorder
from ocdsl.model.model import Model

Range = tuple[float, float]
_ANY: Range = (-math.inf, math.inf)
_RISING = ("exp", "log", "sqrt", "atan", "sinh", "tanh")
_POSITIVE_SUMS = ("add", "sum", "initial", "final", "integral", "total", "min", "max", "least", "greatest")


class Ranges:
    """An `abs` or a `max` has no upper end here, nor a `min` a lower one: a slack in its place has none."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._sets = {q.symbol: q.set for q in (*model.states, *model.controls, *model.variables)}
        self._known: dict[Expr, Range] = {}

    def __call__(self, expr: Expr) -> Range:
        with np.errstate(all="ignore"):
            for e in postorder(expr, children=lambda e: () if e in self._known or e.constant else e.args):
                if e not in self._known:
                    low, high = self._range(e)
                    self._known[e] = _ANY if math.isnan(low) or math.isnan(high) else (low, high)
        return self._known[expr]

    def sign(self, expr: Expr) -> int:
        """1 if it is never negative, -1 if never positive, and 0 if it is either, or nothing but zero."""
        low, high = self(expr)
        return (low >= 0) - (high <= 0)

    def trends(self, e: Expr) -> Sequence[int]:
        """For each argument: 1 if `e` never falls as it rises, -1 if it never rises, and else 0."""
        if e.op in _POSITIVE_SUMS or e.op in _RISING:
            return [1] * len(e.args)
        if e.op in ("neg", "at"):
            return [-1] if e.op == "neg" else [0, 1]
        if e.op == "where":
            return [0, 1, 1]
        if e.op == "mul":
            return [self.sign(e.args[1]), self.sign(e.args[0])]
        if e.op == "div":
            return [self.sign(e.args[1]), -self.sign(e.args[0]) * abs(self.sign(e.args[1]))]
        if e.op == "pow":
            base, power = self.sign(e.args[0]), self(e.args[1])
            if power[0] == power[1] > 0 and power[0] % 1 == 0:
                return [1 if power[0] % 2 else base, 0]
            return [self.sign(e.args[1]) if base > 0 else 0, 0]
        return [0] * len(e.args)

    def _range(self, e: Expr) -> Range:
        model = self._model
        if e.constant:
            values = model.value(e)
            return float(values.min(initial=math.inf)), float(values.max(initial=-math.inf))
        if e in self._sets:
            return self(self._sets[e].lower)[0], self(self._sets[e].upper)[1]
        if e is model.time.symbol:
            return self(model.time.start)[0], self(model.time.end)[1]
        if e.op in CONDITIONS:
            return 0, 1
        return self._combined(e, [self._known[arg] for arg in e.args]) if e.args else _ANY

    def _combined(self, e: Expr, of: list[Range]) -> Range:
        lows, highs = zip(*of, strict=True)
        if e.op in ("get", "tabulate", "initial", "final", "at"):
            return of[e.op == "at"]
        if e.op in ("stack", "where"):
            return min(lows[e.op == "where" :]), max(highs[e.op == "where" :])
        if e.op == "interp":
            return _ANY if any(e.data) else of[-1]
        if e.op in ("add", "neg"):
            return (sum(lows), sum(highs)) if e.op == "add" else (-highs[0], -lows[0])
        if e.op in ("sum", "integral", "total"):
            return 0 if lows[0] >= 0 else -math.inf, 0 if highs[0] <= 0 else math.inf
        if e.op in ("max", "greatest", "abs"):
            return 0 if e.op == "abs" else max(lows), math.inf
        if e.op in ("min", "least"):
            return -math.inf, min(highs)
        if e.op in ("sin", "cos"):
            return -1, 1
        if e.op in _RISING:
            low, high = getattr(np, e.op)([max(lows[0], 0) if e.op in ("log", "sqrt") else lows[0], highs[0]])
            return float(low), float(high)
        if e.op == "pow":
            return (0, math.inf) if lows[0] >= 0 or (lows[1] == highs[1] and lows[1] % 2 == 0) else _ANY
        if e.op == "mul":
            return (0, math.inf) if e.args[0] is e.args[1] else _product(*of)
        if e.op == "div" and lows[1] >= 0 < highs[1]:
            return _product(of[0], (1 / highs[1], 1 / lows[1] if lows[1] else math.inf))
        return _ANY


def _product(a: Range, b: Range) -> Range:
    corners = [x * y if x and y else 0 for x in a for y in b]
    return min(corners), max(corners)
