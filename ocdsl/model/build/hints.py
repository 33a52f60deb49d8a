"""Statements that guide the methods and do not change the problem: `guess`, `domain`, `solve with`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ocdsl.model.arrays import broadcast
from ocdsl.model.build.context import Mistake, Scope
from ocdsl.model.build.dynamics import named
from ocdsl.model.build.expressions import Reader
from ocdsl.model.build.phases import Phasing
from ocdsl.model.build.pieces import Layout, Piece, read_pieces
from ocdsl.model.expr import Expr, Shape
from ocdsl.model.graph import NAN
from ocdsl.model.model import Preference
from ocdsl_grammar import tree


def guesses(read: Reader, phasing: Phasing, statements: Sequence[tree.Statement]) -> dict[Expr, Expr]:
    context = read.context

    def guess(statement: tree.Assignment, scope: Scope, _: Shape) -> list[Expr]:
        value = read(statement.value, scope)
        if context.keyword(statement.name.id) == "variable":
            return [context.restrict(value, statement.value, "the guess for a variable")]
        return [context.restrict(value, statement.value, "a guess", "time", "variable")]

    found = {}
    for symbol, pieces in _by_symbol(read, statements, "guess", guess).items():
        with context.reporting():
            layouts = [
                Layout(context, symbol.name, "a guess", p, symbol.shape) for p in phasing.pieces(pieces)
            ]
            found[symbol] = phasing.by_time(
                [layout.array(default=broadcast(NAN, symbol.shape)) for layout in layouts]
            )
    return found


def domains(read: Reader, statements: Sequence[tree.Statement]) -> dict[Expr, tuple[Expr, Expr]]:
    context = read.context

    def ends(statement: tree.Assignment, scope: Scope, shape: Shape) -> list[Expr]:
        if statement.clause.phases:
            raise Mistake(
                statement.clause.phases[0], "a domain holds over the whole horizon", "leave out 'during'"
            )
        values = read.set(statement.value, shape, scope)
        lower, upper = (
            context.restrict(end, statement.value, "a domain") for end in (values.lower, values.upper)
        )
        width = context.value(upper - lower)
        if not ((width > 0) & (width < float("inf"))).all():
            raise Mistake(
                statement.value, "a domain must have a finite, positive width", "write [lower, upper]"
            )
        return [lower, upper]

    found = {}
    for symbol, pieces in _by_symbol(read, statements, "domain", ends).items():
        with context.reporting():
            layout, unset = (
                Layout(context, symbol.name, "a domain", pieces, symbol.shape),
                broadcast(NAN, symbol.shape),
            )
            found[symbol] = (layout.array(0, unset), layout.array(1, unset))
    return found


def _by_symbol(
    read: Reader,
    statements: Sequence[tree.Statement],
    kind: str,
    values: Callable[[tree.Assignment, Scope, Shape], list[Expr]],
) -> dict[Expr, list[Piece]]:
    found: dict[Expr, list[Piece]] = {}
    for statement in statements:
        if isinstance(statement, tree.Assignment) and statement.kind == kind:
            with read.context.reporting():
                symbol = named(read.context, statement.name, kind, "state", "control", "variable")
                pieces = read_pieces(read, statement, symbol.shape, partial(values, statement))
                found.setdefault(symbol, []).extend(pieces)
    return found


def _option(read: Reader, written: tree.Expression) -> Any:
    """The entries of a list are read apart, so that they may differ in shape, as in `[1, x]`."""
    if isinstance(written, tree.Array):
        return [_option(read, item) for item in written.items]
    value = read(written)
    return read.context.value(value).tolist() if value.constant else value


def preference(read: Reader, statement: tree.SolveWith) -> Preference:
    options: dict[str, Any] = {}
    for name, written in statement.options:
        if name.id in options:
            raise Mistake(name, f"the option '{name.id}' is given twice", "remove one")
        if isinstance(written, tree.Text):
            options[name.id] = written.value
        elif isinstance(written, tree.Name) and written.id not in read.context.declared:
            options[name.id] = written.id
        else:
            options[name.id] = _option(read, written)
    spans = {name.id: name.span for name, _ in statement.options}
    return Preference(statement.method.id, options, statement.method.span, spans)
