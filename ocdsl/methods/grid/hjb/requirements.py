"""The `require`s along the path: those on the states alone, and those that limit the real controls."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ocdsl.derive.structure import Unfit
from ocdsl.model.expr import Expr, postorder
from ocdsl.model.graph import apply, combine, instances, opened
from ocdsl.model.model import Model
from ocdsl_grammar.diagnostics import Span

_JOINS = {"and": ("and", "or"), "all": ("and", "or"), "or": ("or", "and"), "any": ("or", "and")}


@dataclass(frozen=True)
class Requirement:
    test: Expr  # of `and`, `or`, `le` and `lt` alone, and of anything that is free of the states
    span: Span

    @property
    def gaps(self) -> list[Expr]:
        """Of its comparisons: left minus right, which is positive where they fail."""
        parts = postorder(self.test, children=lambda e: e.args if e.op in _JOINS else ())
        return [e.args[0] - e.args[1] for e in parts if e.op in ("le", "lt")]


def requirements(model: Model, scalar: Callable[[Expr], Expr], real: Sequence[Expr]) -> list[Requirement]:
    """Each `and` is split. Raises Unfit for a set that a grid or a search cannot see."""
    found = []
    for constraint in model.constraints:
        span, condition = constraint.span, constraint.condition
        if condition.whole:
            raise Unfit(span, "a constraint compares the path with its own past or future")
        pending = [_plain(scalar(condition), False)]
        while pending:
            if (test := pending.pop()).op == "and":
                pending += test.args
                continue
            for part in postorder(test, children=lambda e: e.args if e.op in _JOINS else ()):
                if part.op == "eq" and (part.mentions("state") or not part.symbols.isdisjoint(real)):
                    raise Unfit(span, "a grid cannot keep to an equality, which has no width; use <= or >=")
            found.append(Requirement(test, span))
    return found


def _plain(test: Expr, negated: bool) -> Expr:
    """With families written out, and each `not` taken into its comparison."""
    test = opened(test)
    if test.op == "not":
        return _plain(test.args[0], not negated)
    if test.op == "where":
        when, then, otherwise = test.args
        cases = apply("or", apply("not", when), then), apply("or", when, otherwise)
        return _plain(apply("and", *cases), negated)
    if test.op in _JOINS:
        parts = instances(test.bound, test.args[0]) if test.bound else test.args
        return combine(_JOINS[test.op][negated], [_plain(part, negated) for part in parts])
    opposite = {"le": "lt", "lt": "le", "eq": "ne", "ne": "eq"}
    if negated and test.op in opposite:
        return apply(opposite[test.op], *reversed(test.args))
    return apply("not", test) if negated else test
