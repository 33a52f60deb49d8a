"""What a form writes: sections of sentences and formulas, and the objects that it hands to the user."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy as sp

from ocdsl.derive.symbolic.algebra import tidy
from ocdsl.derive.symbolic.notation import Choice, Integers, Interval, Member, Row, Word, equation
from ocdsl.derive.symbolic.scope import Scope
from ocdsl.lowering.held import Sym, Where
from ocdsl.lowering.sympy import Range, truth
from ocdsl.model.arrays import entries
from ocdsl.model.conditions import relations
from ocdsl.model.expr import Expr
from ocdsl.model.graph import SMALL
from ocdsl.model.model import Quantity

_MOST_LINES = 8
Words = tuple[str | Sym, ...]  # text, with expressions between


@dataclass(frozen=True)
class Formula:
    statements: tuple[Sym, ...]
    ranges: tuple[Range, ...] = ()
    remark: Words = ()


@dataclass
class Section:
    title: str
    blocks: list[Words | Formula] = field(default_factory=list)


class Page:
    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.sections: list[Section] = []
        self.results: dict[str, Any] = {}
        self.phase: str | None = None  # what is kept meanwhile is filed under this phase

    def section(self, title: str) -> None:
        self.sections.append(Section(title if self.phase is None else f"{title}, during {self.phase}"))

    def say(self, *words: str | Sym) -> None:
        """A remark that an earlier phase has made is not made again."""
        said = self.phase and str(words[-1]).endswith(".")
        if not (said and any(words in section.blocks for section in self.sections)):
            self.sections[-1].blocks.append(words)

    def show(self, *statements: Sym, ranges: Iterable[Range] = (), remark: Words = ()) -> None:
        self.sections[-1].blocks.append(Formula(statements, tuple(ranges), remark))

    def equate(self, left: Sym, right: Sym, ranges: Iterable[Range] = (), remark: Words = ()) -> Sym:
        self.show(result := equation(left, right), ranges=ranges, remark=remark)
        return result

    def assign(self, array: Expr, value: Expr, remark: Words = ()) -> list[Sym]:
        """Element by element, but a list of many different values is shown on one line."""
        scope = self.scope
        rows = [(equation(a, tidy(b)), ranges) for (a, b), ranges in scope.elements(array, value)]
        if len(rows) > _MOST_LINES and value.constant:
            self.equate(scope.lower.array(array), written(scope, value), remark=remark)
        else:
            for each, ranges in rows:
                self.show(each, ranges=ranges, remark=remark)
        return [each for each, _ in rows]

    def keep(self, name: str, value: Sym) -> None:
        holder, key = self._slot(name)
        holder[key] = value

    def append(self, name: str, value: Sym) -> None:
        holder, key = self._slot(name)
        holder.setdefault(key, []).append(value)

    def file(self, name: str, under: Sym, value: Sym, ranges: Sequence[Range] = ()) -> None:
        """Keep one entry of a dictionary. Ranges of one family with different formulas share an entry."""
        found = self.entries(name)
        if under in found:
            value = Where(
                sp.And(*((first <= k) & (k <= last) for k, first, last in ranges)), value, found[under]
            )
        found[under] = value

    def entries(self, name: str) -> dict[Sym, Any]:
        """A result that is a dictionary."""
        holder, key = self._slot(name)
        found: dict[Sym, Any] = holder.setdefault(key, {})
        return found

    def _slot(self, name: str) -> tuple[dict[str, Any], str]:
        return (self.results, name) if self.phase is None else (self.results.setdefault(name, {}), self.phase)

    def phases(self) -> Iterator[int]:
        """Each phase's position in turn, with `phase` set; just 0 if the problem has none."""
        for number, name in enumerate([phase.name for phase in self.scope.model.phases] or [None]):
            self.phase = name
            yield number
        self.phase = None

    def show_condition(self, condition: Expr, remark: Words = ()) -> None:
        for relation in relations(condition):
            for (test, guard), ranges in self.scope.rows(relation.over, relation.test, relation.guard):
                if guard != 0 and test != 1:
                    when = () if guard == 1 else ("if ", truth(guard), *(", ",) * bool(remark))
                    self.show(truth(test), ranges=ranges, remark=when + remark)

    def show_set(self, quantity: Quantity, remark: Words = ()) -> None:
        scope, within = self.scope, quantity.set
        if within.members is not None and len(within.members.shape) == 2:
            self.show(
                Member(scope.lower.array(quantity.symbol), listed(scope, within.members)), remark=remark
            )
            return
        for (element, low, high), ranges in scope.elements(quantity.symbol, within.lower, within.upper):
            if within.labels:
                values = Choice(*(equation(Word(label), k + 1) for k, label in enumerate(within.labels)))
            elif within.members is not None:
                values = listed(scope, within.members)
            else:
                values = (Integers if within.integer else Interval)(low, high)
            if values != Interval(-sp.oo, sp.oo):
                self.show(Member(element, values), ranges=ranges, remark=remark)


def listed(scope: Scope, members: Expr) -> Sym:
    """A vector's entries or a matrix's rows, as a set."""
    return (
        Choice(*written(scope, members).args) if members.size <= SMALL else Choice(scope.lower.array(members))
    )


def written(scope: Scope, array: Expr) -> Sym:
    """A scalar; a small array, row by row; or a name for a large one."""
    if not array.shape:
        return scope.lower(array)
    if array.size > SMALL:
        return scope.lower.array(array)
    values = [scope.lower(entry) for entry in entries(array)]
    for length in reversed(array.shape):
        values = [Row(*values[k : k + length]) for k in range(0, len(values), length)]
    return values[0]


def joined(items: Iterable[str | Sym]) -> Words:
    """`a, b and c`."""
    *others, last = items
    words = [word for item in others for word in (item, ", ")]
    return (*words[:-1], " and ", last) if others else (last,)
