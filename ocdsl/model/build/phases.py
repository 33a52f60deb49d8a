"""The phases of the horizon, and what `during` selects."""

from collections.abc import Sequence
from functools import cached_property

from ocdsl.model.build.context import AlreadyReported, Mistake
from ocdsl.model.build.expressions import Reader
from ocdsl.model.build.pieces import Piece
from ocdsl.model.errors import suggestion
from ocdsl.model.expr import Expr
from ocdsl.model.graph import ONE, ZERO, apply, substitute, where
from ocdsl_grammar import tree


class Phasing:
    """A problem with no `phase` statement has one phase, without a name."""

    def __init__(self, read: Reader, statements: Sequence[tree.Statement]) -> None:
        self.read = read
        self.statements = [s for s in statements if isinstance(s, tree.Phase)]
        self.names = [phase.name.id for phase in self.statements]
        self._broken = any(isinstance(s, tree.Broken) and s.keyword == "phase" for s in statements)

    def number(self, name: tree.Name) -> int:
        if self._broken:
            raise AlreadyReported
        if name.id not in self.names:
            fix = suggestion(name.id, self.names, f"declare it: phase {name.id} until t1, rest")
            raise Mistake(name, f"unknown phase '{name.id}'", fix)
        return self.names.index(name.id)

    def numbers(self, clause: tree.Clause) -> tuple[int, ...] | None:
        return tuple(sorted({self.number(name) for name in clause.phases})) or None

    def pieces(self, pieces: Sequence[Piece]) -> list[list[Piece]]:
        """Those that hold in each phase."""
        held = [
            self.numbers(p.statement.clause) if isinstance(p.statement, tree.Assignment) else None
            for p in pieces
        ]
        return [
            [piece for piece, numbers in zip(pieces, held, strict=True) if numbers is None or k in numbers]
            for k in range(max(1, len(self.names)))
        ]

    def during(self, number: int, pieces: Sequence[Piece]) -> str:
        """Words for a message about one phase, if the pieces differ between phases."""
        return (
            f" during '{self.names[number]}'"
            if any(len(p) < len(pieces) for p in self.pieces(pieces))
            else ""
        )

    @cached_property
    def ends(self) -> list[Expr]:
        context, time = self.read.context, self.read.context.time
        ends: list[Expr] = []
        for k, phase in enumerate(self.statements):
            last = k == len(self.names) - 1
            if phase.name.id in self.names[:k]:
                raise Mistake(phase.name, f"there is already a phase '{phase.name.id}'", "rename one")
            if phase.until is None and not last:
                raise Mistake(phase, f"phase '{phase.name.id}' has no end", f"write {phase.name.id} until t1")
            end = time.end if phase.until is None else self.read(phase.until)
            context.restrict(end, phase, "a phase's end", "variable")
            if end.shape:
                raise Mistake(phase, "a phase's end must be one time", "pick an element")
            if (
                last
                and end is not time.end
                and not ((end - time.end).constant and not context.value(end - time.end))
            ):
                raise Mistake(
                    phase, "the last phase ends with the horizon", "leave out 'until', or add a phase"
                )
            if not last:
                context.check_times(end, phase)
            if any(end.constant and e.constant and context.value(end) < context.value(e) for e in ends):
                raise Mistake(
                    phase, f"phase '{phase.name.id}' ends before an earlier one", "list the phases in order"
                )
            ends.append(time.end if last else end)
        return ends

    def _over(self, number: int) -> Expr:
        """The condition that a phase has ended."""
        context = self.read.context
        return apply("le" if context.discrete else "lt", self.ends[number], context.time.symbol)

    def by_time(self, values: Sequence[Expr]) -> Expr:
        """One expression of time, from one for each phase."""
        result = values[0]
        for k, value in enumerate(values[1:]):
            result = result if value is values[k] else where(self._over(k), value, result)
        return result

    def within(self, number: int, expr: Expr) -> Expr:
        """An expression as it is in one phase: what `by_time` joined is taken apart again."""
        known = {self._over(k): ONE if k < number else ZERO for k in range(len(self.names) - 1)}
        return substitute(expr, known) if known else expr
