"""The matrices of a linear-quadratic problem, each shown once under a name."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import sympy as sp

from ocdsl.derive.linear_quadratic import linear_quadratic
from ocdsl.derive.structure import Unfit, cost
from ocdsl.derive.symbolic.algebra import tidy
from ocdsl.derive.symbolic.page import Page
from ocdsl.derive.symbolic.scope import Scope
from ocdsl.lowering.sympy import Sym
from ocdsl.model.arrays import broadcast, entries, inner, reduce_all, row
from ocdsl.model.calculus import degree, derivative, partial
from ocdsl.model.expr import Expr
from ocdsl.model.flat import size
from ocdsl.model.functionals import Cost
from ocdsl.model.graph import ONE, ZERO, get, indices, reduce, substitute, tabulate
from ocdsl.model.model import Distribution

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
    names = ("running", "average", "terminal")
    parts = replace(
        settled.cost, **{n: pick(getattr(written, n), getattr(settled.cost, n), 2) for n in names}
    )
    for noise in scope.noises:
        if any(argument.mentions("state", "control", "noise") for argument in noise.law.arguments):
            raise Unfit(noise.span, f"the law of '{noise.symbol.name}' depends on the path")
    if not model.time.discrete:
        return System(rates, diffusions, {n.symbol: n.law.arguments[0] for n in scope.noises}, parts)
    return _centred(scope, rates, parts)


def _centred(scope: Scope, rates: list[Expr], parts: Cost) -> System:
    model = scope.model
    assert model.objective is not None
    moments = {noise.symbol: _moments(noise.law) for noise in model.noises}
    means = {w: mean for w, (mean, _) in moments.items()}
    variances = {noise.symbol: moments[noise.symbol][1] for noise in scope.noises}
    for state, rate in zip(model.states, rates, strict=True):
        if degree(rate, variances) > 1:
            raise Unfit(state.dynamics[0].span, f"the step of '{state.name}' is not linear in the noise")

    def expected(e: Expr) -> Expr:
        if degree(e, variances) > 2:
            raise Unfit(model.objective.span, "the cost is not quadratic in the noise")  # type: ignore[union-attr]
        for w, variance in variances.items():
            at = indices(w.shape)
            e += reduce("sum", at, get(variance, *at) * partial(partial(e, w, at), w, at)) / 2
        return substitute(e, means)

    def linear(rate: Expr) -> Expr:
        at = indices(rate.shape)
        terms = []
        for w in variances:
            by = indices(w.shape)
            terms.append(reduce("sum", by, partial(get(rate, *at), w, by) * get(w, *by)))
        return tabulate(at, sum(terms, ZERO))

    parts = replace(parts, running=expected(parts.running), average=expected(parts.average))
    return System([substitute(rate, means) for rate in rates], list(map(linear, rates)), variances, parts)


def _moments(law: Distribution) -> tuple[Expr, Expr]:
    """The mean and the variance."""
    if law.name != "choice":
        return _MOMENTS[law.name](*law.arguments)
    values, chances = law.arguments
    at = indices(values.shape[:-1])
    mean = inner(row(values, *at), row(chances, *at))
    return tabulate(at, mean), tabulate(
        at, reduce_all("sum", row(chances, *at) * (row(values, *at) - mean) ** 2)
    )


_MOMENTS: dict[str, Callable[..., tuple[Expr, Expr]]] = {
    "normal": lambda mean, sd: (mean, sd**2),
    "uniform": lambda a, b: ((a + b) / 2, (b - a) ** 2 / 12),
    "bernoulli": lambda p: (p, p * (1 - p)),
    "binomial": lambda n, p: (n * p, n * p * (1 - p)),
    "poisson": lambda rate: (rate, rate),
    "beta": lambda a, b: (a / (a + b), a * b / ((a + b) ** 2 * (a + b + 1))),
}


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
        own = self._param(*blocks.values()) if len(rows) == len(columns) == 1 else None
        name = sp.MatrixSymbol(own or self.scope.names.fresh(wish), size(rows), size(columns))
        if max(name.shape) <= MOST_WRITTEN:
            self.written[name] = value = self._in_full(rows, columns, blocks)
            self.page.file("matrices", name, value)
            if not own:
                self.page.equate(name, value)
        elif not own:
            self._by_entries(name, blocks, plain=len(rows) == len(columns) == 1)
        return name

    def _param(self, block: Expr) -> str | None:
        alike = (s for s in block.symbols if s.constant and s.shape == block.shape)
        same = (s for s in alike if all(a == b for (a, b), _ in self.scope.elements(block, s)))
        return min((s.name for s in same), default=None)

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
