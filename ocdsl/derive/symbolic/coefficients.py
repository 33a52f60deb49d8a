"""The matrices of a linear-quadratic problem, each shown once under a name."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import sympy as sp

from ocdsl.derive.linear_quadratic import linear_quadratic
from ocdsl.derive.noise_moments import draws
from ocdsl.derive.structure import cost
from ocdsl.derive.symbolic.algebra import tidy
from ocdsl.derive.symbolic.page import Page
from ocdsl.derive.symbolic.scope import Scope
from ocdsl.lowering.held import Sym
from ocdsl.model.arrays import broadcast, entries
from ocdsl.model.calculus import degree, derivative
from ocdsl.model.expr import Expr
from ocdsl.model.flat import size
from ocdsl.model.functionals import Cost
from ocdsl.model.graph import ONE, ZERO, get, indices, substitute

MOST_WRITTEN = 10  # rows or columns of a matrix that is shown in full
_Blocks = Callable[[Expr, Expr], Expr]


@dataclass(frozen=True)
class System:
    """Either kind of time as a mean and a part that is linear in noises of mean zero."""

    rates: list[Expr]
    diffusions: list[Expr]
    variances: dict[Expr, Expr]  # by noise; a covariance matrix if it has one more axis
    cost: Cost


def system(scope: Scope) -> System:
    model = scope.model
    settled, written = linear_quadratic(model), cost(model)
    symbols = [*model.x, *model.u]

    def pick(original: Expr, plain: Expr, limit: int) -> Expr:
        """A param that is zero now stays in sight, unless the class rests on it."""
        return original if degree(original, symbols) <= limit else plain

    dynamics = [state.dynamics[0] for state in model.states]
    rates = [pick(d.rate, plain, 1) for d, plain in zip(dynamics, settled.rates, strict=True)]
    diffusions = [pick(d.diffusion, plain, 1) for d, plain in zip(dynamics, settled.diffusions, strict=True)]
    parts = replace(
        settled.cost,
        running=pick(written.running, settled.cost.running, 2),
        average=pick(written.average, settled.cost.average, 2),
        terminal=pick(written.terminal, settled.cost.terminal, 2),
    )
    if not model.time.discrete:
        return System(rates, diffusions, {n.symbol: n.law.arguments[0] for n in scope.noises}, parts)
    assert model.objective is not None
    uses = [(rate, 1, d.span) for rate, d in zip(rates, dynamics, strict=True)]
    noise = draws(model, uses + [(part, 2, model.objective.span) for part in (parts.running, parts.average)])
    parts = replace(parts, running=noise.mean(parts.running), average=noise.mean(parts.average))
    units = {source: broadcast(ONE, source.shape) for source in noise.sources}
    return System(list(map(noise.mean, rates)), list(map(noise.deviation, rates)), units, parts)


class Coefficients:
    """Names matrices and shows them. One that is zero is None; one that is a param keeps that name."""

    def __init__(self, page: Page) -> None:
        self.page, self.scope = page, page.scope
        model = self.scope.model
        self.origin = {s: broadcast(ZERO, s.shape) for s in (*model.x, *model.u)}
        self.written: dict[Sym, Sym] = {}  # the small matrices, in full

    def vector(self, wish: str, rows: Sequence[Expr], part: Callable[[Expr], Expr]) -> Sym | None:
        return self.matrix(wish, rows, [ONE], lambda a, _: part(a))

    def jacobian(
        self, wish: str, rows: Sequence[Expr], part: Callable[[Expr], Expr], by: Sequence[Expr]
    ) -> Sym | None:
        parts = {a: part(a) for a in rows}
        return self.matrix(
            wish, rows, by, lambda a, b: derivative(parts[a], b) if b in parts[a].symbols else ZERO
        )

    def scalar(self, expr: Expr) -> Sym:
        return tidy(self.scope.lower(substitute(expr, self.origin)))

    def matrix(self, wish: str, rows: Sequence[Expr], columns: Sequence[Expr], block: _Blocks) -> Sym | None:
        found = {(a, b): block(a, b) for a in rows for b in columns}
        blocks = {at: substitute(e, self.origin) for at, e in found.items() if e is not ZERO}
        blocks = {at: e for at, e in blocks.items() if any(v[0] != 0 for v, _ in self.scope.elements(e))}
        if not blocks:
            return None
        own = self._param(wish, *blocks.values()) if len(rows) == len(columns) == 1 else None
        name = sp.MatrixSymbol(own or self.scope.names.fresh(wish), size(rows), size(columns))
        if max(name.shape) <= MOST_WRITTEN:
            self.written[name] = value = self._in_full(rows, columns, blocks)
            self.page.file("matrices", name, value)
            if not own:
                self.page.equate(name, value)
        elif not own:
            self._by_entries(name, blocks, plain=len(rows) == len(columns) == 1)
        return name

    def _param(self, wish: str, block: Expr) -> str | None:
        alike = (s for s in block.symbols if s.constant and s.shape == block.shape)
        same = (s for s in alike if all(a == b for (a, b), _ in self.scope.elements(block, s)))
        return min((s.name for s in same if len(s.shape) == 2 or s.name == wish.rstrip("1")), default=None)

    def _in_full(
        self, rows: Sequence[Expr], columns: Sequence[Expr], blocks: dict[tuple[Expr, Expr], Expr]
    ) -> Sym:
        def part(a: Expr, b: Expr) -> Sym:
            values = [tidy(self.scope.lower(e)) for e in entries(blocks[a, b])] if (a, b) in blocks else None
            return sp.Matrix(a.size, b.size, values) if values else sp.zeros(a.size, b.size)

        return sp.ImmutableMatrix(
            sp.Matrix.vstack(*(sp.Matrix.hstack(*(part(a, b) for b in columns)) for a in rows))
        )

    def _by_entries(self, name: Sym, blocks: dict[tuple[Expr, Expr], Expr], plain: bool) -> None:
        """With several states or controls, an entry is named by those of its row and its column."""
        for (a, b), block in blocks.items():
            down, across = indices(a.shape), indices(b.shape)
            places = [get(a, *down), *([] if b is ONE else [get(b, *across)])]
            places = [*down, *across] if plain and len(a.shape) == 1 and len(b.shape) <= 1 else places
            for (value, *at), ranges in self.scope.rows(down + across, get(block, *down, *across), *places):
                if value != 0:
                    entry = sp.IndexedBase(name.name)[tuple(at)]
                    self.page.equate(entry, value := tidy(value), ranges)
                    self.page.file("matrices", entry, value, ranges)
