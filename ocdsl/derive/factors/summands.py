"""A cost as a sum of families of terms, each of which ties together as few parts as it can."""

from dataclasses import dataclass, replace

from ocdsl.derive.factors.ownership import Ownership
from ocdsl.model.expr import Expr
from ocdsl.model.graph import INF, ONE, ZERO, apply, const, index, is_condition, reduce, substitute, where


@dataclass(frozen=True)
class Summand:
    """The sum of `scale * body` over the indices. The scale is constant, and 0 times anything is 0."""

    over: tuple[Expr, ...]
    scale: Expr
    body: Expr

    def renamed(self) -> "Summand":
        fresh = {i: index(i.data.first, i.data.last, i.name) for i in self.over}
        return Summand(tuple(fresh.values()), substitute(self.scale, fresh), substitute(self.body, fresh))


def summands(expr: Expr, owners: Ownership) -> list[Summand]:
    return split_up(Summand((), ONE, expr), owners)


def split_up(whole: Summand, owners: Ownership) -> list[Summand]:
    found, pending = [], [whole]
    while pending:
        item = pending.pop()
        if item.body is ZERO or item.scale is ZERO:
            continue
        if owners.local(item.body) or (pieces := _pieces(item, owners)) is None:
            found.append(item)
        else:
            pending += reversed(pieces)
    return found


def multiplied_out(item: Summand, owners: Ownership) -> list[Summand]:
    """A product or a square of sums, term by term; nothing if it is neither."""
    e = item.body
    square = e.op == "pow" and e.args[1].constant and bool((owners.constants(e.args[1]) == 2).all())
    if not square and e.op != "mul":
        return []
    left, right = ([s.renamed() for s in summands(side, owners)] for side in (e.args[0], e.args[not square]))
    if len(left) == len(right) == 1 and not left[0].over + right[0].over:
        return []
    return [
        Summand((*item.over, *a.over, *b.over), _times(item.scale, _times(a.scale, b.scale)), a.body * b.body)
        for a in left
        for b in right
    ]


def _times(outer: Expr, inner: Expr) -> Expr:
    return where(apply("ne", outer, 0), outer * inner, ZERO)


def _pieces(item: Summand, owners: Ownership) -> list[Summand] | None:
    e = item.body

    def piece(body: Expr, scale: Expr = ONE) -> Summand:
        return Summand(item.over, item.scale if scale is ONE else _times(item.scale, scale), body)

    def under(term: Expr, body: Expr) -> Summand:
        """With the index of the reduction `term`, which may be in use already."""
        inner = Summand((term.data,), ONE, body).renamed()
        return replace(item, over=item.over + inner.over, body=inner.body)

    if e.op == "add":
        return [piece(arg) for arg in e.args]
    if e.op == "neg":
        return [piece(e.args[0], const(-1))]
    if e.op == "sum":
        shared = _shared_factor(e, owners)
        return [piece(shared) if shared else under(e, e.args[0])]
    if e.op == "div" and e.args[1].constant:
        return [piece(e.args[0], 1 / e.args[1])]
    if e.op == "where" and e.args[0].constant:
        return [piece(e.args[1], e.args[0]), piece(e.args[2], apply("not", e.args[0]))]
    if e.op == "where" and INF in e.args[1:]:
        test, wanted = e.args[0], e.args[2] is INF
        rest = piece(e.args[1 if wanted else 2])

        def penalty(clause: Expr) -> Expr:
            return where(clause, ZERO, INF) if wanted else where(clause, INF, ZERO)

        if test.op == ("and" if wanted else "or"):
            return [rest, *(piece(penalty(arg)) for arg in test.args)]
        if test.op == ("all" if wanted else "any"):
            return [rest, under(test, penalty(test.args[0]))]
        if test.op == "not":
            return [piece(where(test.args[0], e.args[2], e.args[1]))]
        if test.op == "where" and test.args[0].constant:
            return [rest, piece(where(test.args[0], penalty(test.args[1]), penalty(test.args[2])))]
        if test.op in ("and", "or") and any(arg.constant for arg in test.args):
            guard, clause = test.args if test.args[0].constant else test.args[::-1]
            return [rest, piece(penalty(clause), apply("not", guard) if wanted else guard)]
    for factor, other in _factorings(e):
        if factor.constant:
            return [piece(other, factor)]
    for factor, other in _factorings(e):
        if owners.local(factor):
            inner = [s.renamed() for s in summands(other, owners)]
            if len(inner) > 1 or any(s.over for s in inner):
                return [replace(piece(factor * s.body, s.scale), over=item.over + s.over) for s in inner]
    return None


def _factorings(e: Expr) -> list[tuple[Expr, Expr]]:
    """Both ways round, if it is a product."""
    product = e.op in ("mul", "and") or (e.op == "where" and e.args[2] is ZERO and is_condition(e.args[0]))
    return [(e.args[0], e.args[1]), (e.args[1], e.args[0])] if product else []


def _shared_factor(total: Expr, owners: Ownership) -> Expr | None:
    """What each part pays for a crowd that it is in is one factor of the crowd, not one for each part."""
    for shared, other in _factorings(total.args[0]):
        if total.data not in shared.free and not owners.local(shared) and owners.local(other):
            amount = reduce("sum", [total.data], other)
            return where(apply("eq", amount, 0), ZERO, amount * shared)
    return None
