"""The mean over noises as a weighted sum, in graph form. It knows nothing of grids or controls.

Each real element is a function of a standard variable z. Where a watched expression jumps or bends at a
z that has a formula, the range is cut there and each piece gets a Gauss rule. An order of k is 2^k + 1 nodes.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache

import numpy as np
from numpy.polynomial.hermite_e import hermegauss
from numpy.polynomial.legendre import leggauss

from ocdsl.methods.discrete.gridded.program import listed, scalars, unrolled, written_out
from ocdsl.methods.discrete.gridded.roots import crossings, distinct, sampled, switches
from ocdsl.methods.discrete.outcomes import Outcomes, joint
from ocdsl.model.arrays import entries
from ocdsl.model.expr import Array, Expr, postorder
from ocdsl.model.graph import (
    INF,
    ONE,
    ZERO,
    apply,
    combine,
    const,
    get,
    substitute,
    substitute_all,
    symbol,
    where,
)
from ocdsl.model.model import REAL_LAWS, Distribution, Model

_OUTCOME, _REACH = symbol("outcome number", "auxiliary"), symbol("quadrature reach", "param")
_SQUASH = 4  # a piece's nodes are spread in z/√(4² + z²), in which the normal density is a gentler bump
_MOST_CUTS, _PANEL = 40, 17


def reach(order: int) -> float:
    """The greatest z that counts. It grows with the order, so that refining shows what lies beyond."""
    return (1, 3**0.5, 2.857, 4.4)[order] if order < 4 else 3.2 + order / 2


@dataclass
class _Element:
    """One real number that is drawn."""

    name: Expr
    law: str
    a: Expr
    b: Expr
    cuts: list[Expr] = field(default_factory=list)

    def value(self, z: Expr) -> Expr:
        if self.law == "beta":
            return 1 / (1 + apply("exp", -self._logit(z)))
        return self.a + (self.b * z if self.law == "normal" else (self.b - self.a) * (1 + z) / 2)

    def density(self, z: Expr) -> Expr:
        """Up to a factor."""
        if self.law != "beta":
            return apply("exp", -(z**2) / 2) if self.law == "normal" else ONE
        a, b, odds = self.a, self.b, apply("exp", self._logit(z))
        exponent = a * apply("log", odds * b / a) - (a + b) * apply("log", (1 + odds) * b / (a + b))
        return apply("exp", exponent) * apply("cosh", z / 2)

    def standard(self, value: Expr) -> Expr:
        if self.law != "beta":
            return (value - self.a) / self.b if self.law == "normal" else _share(value, self.a, self.b)
        inner = apply("min", apply("max", value, 1e-100), 1 - 1e-16)
        s = apply("log", inner / (1 - inner) * self.b / self.a) / self._spread / 2
        return 2 * apply("sign", s) * apply("log", apply("abs", s) + apply("sqrt", 1 + s**2))

    def ends(self, far: Expr) -> tuple[Expr, Expr]:
        if self.law == "normal":
            return self.value(-far), self.value(far)
        return (self.a, self.b) if self.law == "uniform" else (ZERO, ONE)

    @property
    def _spread(self) -> Expr:
        """About that of a beta's logit."""
        return apply("sqrt", 1 / self.a + 1 / self.a**2 + 1 / self.b + 1 / self.b**2)

    def _logit(self, z: Expr) -> Expr:
        """The sinh reaches into its tails, which are exponential."""
        logit = apply("log", self.a / self.b) + 2 * self._spread * apply("sinh", z / 2)
        return apply("min", apply("max", logit, -600), 600)


class Quadrature:
    """`values` and `weight` hold the `axes`, which count from 0. The weights are not normalised.

    `greatest` gives the most that an argument of a law can be.
    """

    def __init__(
        self,
        model: Model,
        laws: Mapping[Expr, Distribution],
        watched: Sequence[Expr],
        greatest: Callable[[Expr], float],
    ) -> None:
        self._model, real = model, {name: law for name, law in laws.items() if law.name in REAL_LAWS}
        self._finite = {name: law for name, law in laws.items() if name not in real}
        self._outcomes = Outcomes(self._finite, greatest)
        finite, chances = self._outcomes.decode(_OUTCOME)
        drawn = finite | written_out(real)
        self._elements = [
            _Element(element, law.name, substitute(a, drawn), substitute(b, drawn))
            for name, law in real.items()
            for element, a, b in zip(scalars(name), *map(entries, law.arguments), strict=True)
        ]
        self._cut(unrolled(substitute_all(watched, drawn)))
        self.axes, weights = [_OUTCOME], [substitute(joint(chances), drawn)]
        placed: dict[Expr, Expr] = {}
        for k, element in enumerate(self._elements):
            z, width = self._rule(k, element)
            placed[element.name] = substitute(element.value(z), placed)
            weights.append(width * element.density(z))
        self.weight = substitute(combine("mul", weights), placed)
        self.values = {name: substitute(drawn.get(name, name), placed) for name in laws}
        self._real = list(real)

    def counts(self, order: int) -> list[int]:
        """Along the axes."""
        sizes = ((len(e.cuts) + 1, len(_nodes(e.law, len(e.cuts), order)[0])) for e in self._elements)
        return [self._outcomes.size, *itertools.chain(*sizes)]

    def tables(self, order: int) -> dict[Expr, Array]:
        return {
            listed(f"{name} {k}"): values
            for k, e in enumerate(self._elements)
            for name, values in zip(("nodes", "widths"), _nodes(e.law, len(e.cuts), order), strict=True)
        }

    @staticmethod
    def params(order: int) -> dict[Expr, float]:
        return {_REACH: reach(order)}

    def at_extremes(self, test: Expr) -> list[Expr]:
        """The test with its noises at the ends of their ranges; what always holds must hold there."""
        ends = {e.name: e.ends(_REACH) for e in self._elements}
        for name, law in self._finite.items():
            ends |= dict(zip(scalars(name), _finite_ends(law, name.size), strict=True))
        test = substitute(test, written_out([*self._finite, *self._real]))
        names = [name for name in ends if name in test.symbols]
        sides = itertools.product((0, 1), repeat=len(names)) if len(names) < 4 else ()
        found = (substitute(test, {n: ends[n][k] for n, k in zip(names, at, strict=True)}) for at in sides)
        return [e for e in found if not e.mentions("noise") and _OUTCOME not in e.symbols]

    def _cut(self, watched: Sequence[Expr]) -> None:
        """Each switch cuts the last element in it, at a place that may hold the earlier ones."""
        nodes = postorder(*watched, children=lambda e: () if e.constant or e.shape else e.args)
        pending = [(e, False) for e in switches(watched)]
        pending += [(e.args[0], True) for e in nodes if e.op in ("floor", "ceil") and e.mentions("noise")]
        for element in reversed(self._elements):
            places = [
                crossing.place
                for e, whole in pending
                if element.name in e.symbols
                for level in (self._whole_levels(e, element) if whole else [ZERO])
                for crossing in crossings(self._model, e, element.name, level)
            ]
            element.cuts = distinct(self._model, places)[:_MOST_CUTS]
            pending = [(e, whole) for e, whole in pending if element.name not in e.symbols]

    def _whole_levels(self, e: Expr, element: _Element) -> list[Expr]:
        """The whole numbers that `e` passes, unless its steps are so many that each is slight."""
        low, high = (substitute(e, {element.name: end}) for end in element.ends(const(6)))
        span = float(np.median(abs(sampled(self._model, [high - low])[0])))
        first = apply("floor", apply("min", low, high))
        return [first + k for k in range(1, math.ceil(span) + 1)] if span < _MOST_CUTS else []

    def _rule(self, k: int, element: _Element) -> tuple[Expr, Expr]:
        """The z of a node, and the length that it stands for."""
        piece, node = (symbol(f"{name} {k}", "auxiliary") for name in ("piece", "node"))
        self.axes += [piece, node]
        place, width = (get(listed(f"{name} {k}"), node + 1) for name in ("nodes", "widths"))
        if not element.cuts:
            return place, width
        flat = element.law == "uniform"

        def squashed(z: Expr) -> Expr:
            return z if flat else z / apply("sqrt", _SQUASH**2 + z**2)

        far, cuts = ONE if flat else _REACH, []
        for z in map(element.standard, element.cuts):
            cuts.append(squashed(where(apply("lt", -far, z), apply("min", z, far), -far)))
        low, high = -squashed(far), squashed(far)
        for n, cut in enumerate(cuts, 1):
            low = where(apply("eq", piece, n), cut, low)
        for n, cut in enumerate(cuts, 1):  # the next one up, with no need to sort them
            later = where(apply("lt", piece, n), apply("le", low, cut), apply("lt", low, cut))
            high = apply("min", high, where(later, cut, INF))
        s, width = low + (high - low) * (1 + place) / 2, width * (high - low)
        if flat:
            return s, width
        room = apply("sqrt", 1 - s**2)
        return _SQUASH * s / room, width / (room * room * room)


def _share(value: Expr, low: Expr, high: Expr) -> Expr:
    return 2 * (value - low) / (high - low) - 1


def _finite_ends(law: Distribution, size: int) -> list[tuple[Expr, Expr]]:
    """Of each element: the least and the greatest value that has a chance. A Poisson count gives 0 twice."""
    chances = entries(law.arguments[-1])
    if law.name == "choice":
        pairs = [(apply("lt", 0, p), v) for v, p in zip(entries(law.arguments[0]), chances, strict=True)]
        count = len(pairs) // size
        rows = [pairs[k : k + count] for k in range(0, len(pairs), count)]
        return [
            (
                combine("min", [where(possible, value, INF) for possible, value in row]),
                combine("max", [where(possible, value, -INF) for possible, value in row]),
            )
            for row in rows
        ]
    most = entries(law.arguments[0]) if law.name == "binomial" else [const(int(law.name != "poisson"))] * size
    return [(apply("le", 1, p) * n, apply("lt", 0, p) * n) for n, p in zip(most, chances, strict=True)]


@cache
def _nodes(law: str, cuts: int, order: int) -> tuple[Array, Array]:
    """Places and widths: over z if it is not cut, and else over one piece, as [-1, 1]."""
    count = max(order + 1, math.ceil(2**order * min(1, 2 / (cuts + 1))) + 1)
    if law != "uniform" and not cuts:
        if order > 2:  # unlike Hermite's, this rule wastes no nodes far out, and so copes with kinks
            return np.linspace(-reach(order), reach(order), count), np.ones(count)
        places, weights = hermegauss(count)
        return places, weights * np.exp(places**2 / 2)
    panels = math.ceil(count / _PANEL)
    places, widths = leggauss(math.ceil(count / panels))
    places = ((1 + places + 2 * np.arange(panels)[:, None]) / panels - 1).ravel()
    widths = np.tile(widths, panels)
    if law != "uniform":
        return places, widths
    # A constraint must hold out to the ends, where a Gauss rule has no node.
    return np.append(places, [1e-12 - 1, 1 - 1e-12]), np.append(widths, [1e-20, 1e-20])
