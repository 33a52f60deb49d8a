"""The mean of any function of the states, when the parts are independent Gaussians, as an expression.

A product of sums is taken through the joint cumulants of its factors. They are linear in each factor and
vanish between independent terms, so the square of a sum over n parts needs n terms, not n².
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from ocdsl.derive.expectation.closed import closed_form, is_closed
from ocdsl.derive.expectation.jumps import softened
from ocdsl.derive.expectation.law import Gaussian
from ocdsl.derive.expectation.terms import (
    Summand,
    elements,
    extent,
    factors,
    inside,
    is_affine,
    is_element,
    linear_arguments,
    linear_image,
    random,
    scalarised,
    summands,
)
from ocdsl.model.expr import Array, Expr, postorder
from ocdsl.model.graph import ZERO, apply, combine, get, index, reduce, substitute, table

__all__ = ["Expectation", "Gaussian", "Rule", "work"]

# From a dimension and the work for one node: nodes of the standard normal, one a row, and their weights.
Rule = Callable[[int, int], tuple[Array, Array]]

_FEW = 6  # forms, that get a rule of their own
_MOST_FACTORS, _MOST_EFFORT, _MOST_WORK = 12, 6000, 5 * 10**7


class _TooLong(Exception):
    pass


class Expectation:
    """Call it on a scalar. `exact` says whether every mean so far had a closed form."""

    def __init__(self, law: Gaussian, rule: Rule) -> None:
        self.law, self.exact, self._rule = law, True, rule
        self._moments: dict[tuple[Expr, ...], Expr] = {}
        self._cumulants: dict[tuple[Expr, ...], Expr] = {}
        self._ranks: dict[Expr, int] = {}
        self._indices: dict[tuple[int, int], list[Expr]] = {}
        self._effort = 0.0

    def __call__(self, expr: Expr, *, soft: bool = False) -> Expr:
        """With `soft`, jumps are rounded off."""
        plain = scalarised(expr)
        if soft:
            plain = softened(plain, lambda gap: self._mean(gap * gap) - self._mean(gap) ** 2)
        return self._mean(plain)

    def _mean(self, expr: Expr) -> Expr:
        total = []
        for summand in summands(expr):
            (term,), _ = self._placed([summand], expr.free)
            self._effort, value = 0, None
            with suppress(_TooLong, RecursionError):
                value = self._moment(term.body)
            if value is None or work(value) > _MOST_WORK:
                self._effort = -math.inf
                value = min(filter(None, [value, self._quadrature(term.body)]), key=work)
            total.append(term.summed(value))
        return apply("add", ZERO, *total)

    def _moment(self, *exprs: Expr) -> Expr:
        """The mean of their product."""
        constant, found = factors(*exprs)
        if (key := self._sorted(found)) not in self._moments:
            self._moments[key] = self._new_moment(key)
        return constant * self._moments[key]

    def _new_moment(self, found: tuple[Expr, ...]) -> Expr:
        self._spend(len(found))
        if len(found) <= _MOST_FACTORS and all(map(is_closed, found)):
            self._spend(2 ** sum(f.op in ("sin", "cos") for f in found))
            return closed_form(found, self._centre, self._cumulant)
        compound = any(linear_arguments(f) and not is_affine(f) for f in found)
        if not compound or any(map(_needs_all, found)):
            return self._quadrature(combine("mul", found))
        blocks = (itertools.starmap(self._cumulant, blocks) for blocks in self._partitions(found))
        return apply("add", *(combine("mul", list(cumulants)) for cumulants in blocks))

    def _centre(self, form: Expr) -> Expr:
        return linear_image(form, self.law.mean)

    def _cumulant(self, *exprs: Expr) -> Expr:
        if (key := self._sorted(exprs)) not in self._cumulants:
            total = []
            for chosen in itertools.product(*map(summands, key)):
                self._spend(0.05)
                if len(chosen) == 1 or self._connected([s.body for s in chosen]):
                    placed, over = self._placed(chosen, [i for e in key for i in e.free])
                    value = self._joint([s.body for s in placed])
                    for s in placed:
                        value = s.weighted(value)
                    total.append(reduce("sum", over, value))
            self._cumulants[key] = apply("add", ZERO, *total)
        return self._cumulants[key]

    def _joint(self, bodies: Sequence[Expr]) -> Expr:
        """The cumulant of terms that are not sums, from their moments."""
        if len(bodies) > 1 and all(map(is_element, bodies)):
            return self.law.covariance(*bodies) if len(bodies) == 2 else ZERO
        total = []
        for blocks in self._partitions(bodies):
            count = (-1) ** (len(blocks) - 1) * math.factorial(len(blocks) - 1)
            total.append(count * combine("mul", [self._moment(*block) for block in blocks]))
        return apply("add", *total)

    def _connected(self, bodies: Sequence[Expr]) -> bool:
        reached, *rest = map(self.law.support, bodies)
        while near := [parts for parts in rest if not reached.isdisjoint(parts)]:
            reached, rest = reached.union(*near), [parts for parts in rest if parts not in near]
        return not rest

    def _placed(self, chosen: Sequence[Summand], taken: Sequence[Expr]) -> tuple[list[Summand], list[Expr]]:
        """With indices to sum over: the same ones for all, if only equal indices share a part.

        Indices are used again wherever they can be, so that equal work is one node.
        """
        if len({tuple(i.data[2:] for i in s.over) for s in chosen}) == 1:
            over = self._unused(chosen[0].over, taken)
            placed = [s.renamed(dict(zip(s.over, over, strict=True))) for s in chosen]
            if len(chosen) == 1 or not over or self.law.aligned([s.body for s in placed], over):
                return placed, over
        over = self._unused([i for s in chosen for i in s.over], taken)
        names = iter(over)
        return [s.renamed({i: next(names) for i in s.over}) for s in chosen], over

    def _unused(self, like: Sequence[Expr], taken: Sequence[Expr]) -> list[Expr]:
        found: list[Expr] = []
        for first, last in (i.data[2:] for i in like):
            known = self._indices.setdefault((first, last), [])
            if all(i in taken or i in found for i in known):
                known.append(index(first, last))
            found.append(next(i for i in known if i not in taken and i not in found))
        return found

    def _quadrature(self, expr: Expr) -> Expr:
        self.exact = False
        forms = _few_forms(expr)
        if forms is None:
            law = self.law
            nodes, weights = self._rule(law.parts * law.width, max(work(expr), law.symbol.size))
            which, normals = index(1, len(weights), "q"), table(nodes.reshape(-1, law.parts, law.width))
            draws = {f: linear_image(f, lambda e: law.drawn(e, normals, which)) for f in _forms(expr)}
        else:
            nodes, weights = self._rule(len(forms), work(expr))
            which, normals = index(1, len(weights), "q"), table(nodes)
            draws = {
                form: apply(
                    "add", self._centre(form), *(c * get(normals, which, k) for k, c in enumerate(row, 1))
                )
                for form, row in zip(forms, self._cholesky(forms), strict=True)
            }
        return reduce("sum", [which], get(table(weights), which) * substitute(expr, draws))

    def _cholesky(self, forms: Sequence[Expr]) -> list[list[Expr]]:
        rows: list[list[Expr]] = []
        for form in forms:
            rows.append(row := list[Expr]())
            for other, above in zip(forms, rows, strict=False):
                whole = self._cumulant(form, other)
                left = whole - apply("add", ZERO, *(a * b for a, b in zip(row, above, strict=False)))
                # The floor keeps forms that depend on each other from dividing by zero.
                floor = 1e-13 * whole + 1e-200
                row.append(apply("sqrt", apply("max", left, floor)) if other is form else left / above[-1])
        return rows

    def _partitions(self, items: Sequence[Expr]) -> Iterator[list[list[Expr]]]:
        self._spend(0.25)
        if not items:
            yield []
            return
        for blocks in self._partitions(items[1:]):
            self._spend(0.25 * len(blocks))
            yield [[items[0]], *blocks]
            for k, block in enumerate(blocks):
                yield [*blocks[:k], [items[0], *block], *blocks[k + 1 :]]

    def _sorted(self, exprs: Sequence[Expr]) -> tuple[Expr, ...]:
        return tuple(sorted(exprs, key=lambda e: self._ranks.setdefault(e, len(self._ranks))))

    def _spend(self, effort: float) -> None:
        self._effort += effort
        if self._effort > _MOST_EFFORT:
            raise _TooLong


def work(expr: Expr) -> int:
    """Roughly the numbers that evaluating it makes. Those inside a matrix product are cheap."""
    nodes = [e for e in postorder(expr) if not e.constant]
    fused = {e.args[0] for e in nodes if e.op == "sum" and e.args[0].op in ("mul", "where")}
    return sum(extent(e.free) // (100 if e in fused and len(e.free) > 2 else 1) for e in nodes)


def _forms(expr: Expr) -> list[Expr]:
    """The largest affine forms in it."""
    reached = postorder(expr, children=lambda e: () if is_affine(e) else inside(e))
    return [e for e in reached if random(e) and is_affine(e)]


def _few_forms(expr: Expr) -> list[Expr] | None:
    """The fewest normal numbers that decide it, if they are few."""
    choices = [
        found
        for found in (elements(expr), _forms(expr))
        if len(found) <= _FEW and all(i in expr.free for form in found for i in form.free)
    ]
    return min(choices, key=len, default=None)


def _needs_all(expr: Expr) -> bool:
    """Whether it has a part with no closed form that reads more than a few numbers."""

    def polynomial(e: Expr) -> Sequence[Expr]:
        return linear_arguments(e) or ([] if (found := factors(e)[1]) == [e] else found)

    atoms = (e for e in postorder(expr, children=polynomial) if random(e) and not polynomial(e))
    return any(not is_closed(e) and _few_forms(e) is None for e in atoms)
