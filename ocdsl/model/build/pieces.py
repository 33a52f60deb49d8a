"""An array that several statements give, such as `x[1]' = …` and `x[i]' = … for i in 2..n`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ocdsl.model.build import constants
from ocdsl.model.build.context import Context, Mistake, Scope, check_size, shape_words
from ocdsl.model.build.expressions import Reader
from ocdsl.model.expr import Expr, Shape
from ocdsl.model.graph import (
    ONE,
    apply,
    between,
    combine,
    gathered,
    get,
    indices,
    shifted_index,
    stack,
    substitute,
    table,
    tabulate,
    where,
)
from ocdsl_grammar import tree


@dataclass(frozen=True)
class Piece:
    """For all values of `over` at which `guard` holds, the element at `target` is each of the `values`."""

    over: tuple[Expr, ...]
    guard: Expr
    target: tuple[Expr, ...]
    values: tuple[Expr, ...]
    statement: tree.Statement


def read_pieces(
    read: Reader,
    statement: tree.Assignment | tree.Jump | tree.Declaration,
    shape: Shape | None,
    values: Callable[[Scope, Shape], Sequence[Expr]],
    scope: Scope = Scope(),
) -> list[Piece]:
    """`values` gives the right side, for the shape of the left. With no `shape`, the pieces decide it."""
    context, name = read.context, statement.name.id
    written = statement.shape if isinstance(statement, tree.Declaration) else statement.indices
    clause = tree.Clause() if isinstance(statement, tree.Jump) else statement.clause
    if shape is not None and len(written) > len(shape):
        fix = f"it takes {len(shape) or 'no'} {'index' if len(shape) < 2 else 'indices'}"
        raise Mistake(statement.name, f"'{name}' is {shape_words(shape)}", fix)

    def build(inner: Scope) -> Piece:
        target = []
        sliced: list[Expr] = []
        for k, (at, along) in enumerate(read.place(written, inner)):
            context.restrict(at, written[k], "an index on the left")
            target.append(constants.position(context, inner, written[k], at, shape[k] if shape else 10**8)[0])
            sliced += along
        lengths = tuple(i.data.length for i in sliced)
        right = values(inner, lengths + (shape or ())[len(written) :])
        rest = indices(right[0].shape[len(sliced) :] if shape is None else shape[len(written) :])
        left = lengths + tuple(i.data.length for i in rest)
        for value in right:
            if value.shape not in ((), left):
                fix = "pick an element, as in u[1]" if not left else "give both sides one shape"
                message = f"the left side is {shape_words(left)}, but the right is {shape_words(value.shape)}"
                raise Mistake(statement, message, fix)
        scalars = tuple(get(value, *sliced, *rest) if value.shape else value for value in right)
        return Piece((*sliced, *rest), ONE, (*target, *rest), scalars, statement)

    pieces = []
    for family in read.families(clause.loops, clause.condition, scope, build):
        context.restrict(family.guard, clause.condition or statement, "the 'if' of a statement")
        piece = family.item
        pieces.append(Piece(family.over + piece.over, family.guard, piece.target, piece.values, statement))
    return pieces


class Layout:
    """Which piece gives each element. An element that is given twice is a mistake."""

    def __init__(
        self, context: Context, name: str, what: str, pieces: Sequence[Piece], shape: Shape | None
    ) -> None:
        self._name = name
        found = [(piece, *_reach(context, piece)) for piece in pieces]
        self._found = [entry for entry in found if len(entry[1])]
        self.shape = _hull(name, self._found or found) if shape is None else shape
        self._owner = np.full(math.prod(self.shape), -1, dtype=np.int32)
        for number, (piece, _, targets) in enumerate(self._found):
            flat = self._flat(targets)
            repeated = (self._owner[flat] >= 0) | (np.bincount(flat)[flat] > 1 if len(flat) > 1 else False)
            for k in flat[repeated][:1]:
                first = self._found[self._owner[k]][0] if self._owner[k] >= 0 else piece
                if first.statement is piece.statement:
                    message, fix = (
                        f"this gives '{self._element(k)}' {what} more than once",
                        "index it by each loop",
                    )
                else:
                    message = f"'{self._element(k)}' already has {what}, on line {first.statement.span.line}"
                    fix = "remove one of them"
                raise Mistake(piece.statement, message, fix)
            self._owner[flat] = number

    @property
    def missing(self) -> str | None:
        """The first element that no piece gives."""
        return next((self._element(k) for k in np.flatnonzero(self._owner < 0)[:1]), None)

    def array(self, which: int = 0, default: Expr | None = None) -> Expr:
        """The pieces' values as one array; `default` is an array that fills the gaps."""
        if not self.missing and not any(piece.over for piece, _, _ in self._found):
            return stack([self._found[owner][0].values[which] for owner in self._owner], self.shape)
        at = indices(self.shape)
        cases = [self._case(number, at, which) for number in range(len(self._found))]
        element = get(default, *at) if default is not None and self.missing else cases.pop()[1]
        for test, value in reversed(cases):
            element = where(test, value, element)
        return tabulate(at, element)

    def _case(self, number: int, at: tuple[Expr, ...], which: int) -> tuple[Expr, Expr]:
        """Whether a piece gives the element `at`, and its value there."""
        piece, counters, targets = self._found[number]
        solved, test = inverted(at, piece.target)
        if len(solved) < len(piece.over):  # the target cannot be inverted by formula, so tables do it
            test = apply("eq", get(table(self._owner.reshape(self.shape).astype(float)), *at), number)
            for i, column in zip(piece.over, counters.T, strict=True):
                values = np.full(len(self._owner), float(column[0]))
                values[self._flat(targets)] = column
                solved[i] = get(table(values.reshape(self.shape)), *at)
        test = apply("and", test, piece.guard)
        return substitute(test, solved), substitute(piece.values[which], solved)

    def _flat(self, targets: NDArray[np.intp]) -> NDArray[np.intp]:
        strides = [math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape))]
        return (targets - 1) @ np.array(strides, dtype=np.intp)

    def _element(self, flat: int) -> str:
        at = ", ".join(str(i + 1) for i in np.unravel_index(flat, self.shape))
        return f"{self._name}[{at}]" if at else self._name


def inverted(at: Sequence[Expr], target: Sequence[Expr]) -> tuple[dict[Expr, Expr], Expr]:
    """The loop indices that `at == target` decides, and the condition under which it holds."""
    solved: dict[Expr, Expr] = {}
    tests = [ONE]
    for k, position in zip(at, target, strict=True):
        if (shifted := shifted_index(position)) and shifted[0] not in solved:
            i, offset = shifted
            solved[i] = k - offset
            tests.append(between(k, i.data.first + offset, i.data.last + offset))
        else:
            tests.append(apply("eq", k, position))
    return solved, combine("and", tests)


_Reach = tuple[NDArray[np.intp], NDArray[np.intp]]


def _reach(context: Context, piece: Piece) -> _Reach:
    """One row for each element that a piece gives: the values of its indices, and the element's position."""
    chosen = context.value(gathered(piece.over, piece.guard)) != 0
    counters = np.argwhere(chosen) + np.array([i.data.first for i in piece.over], dtype=np.intp)
    columns = [context.value(gathered(piece.over, target))[chosen] for target in piece.target]
    return counters, np.array(columns, dtype=np.intp).reshape(len(columns), len(counters)).T


def _hull(name: str, found: Sequence[tuple[Piece, NDArray[np.intp], NDArray[np.intp]]]) -> Shape:
    for piece, _, targets in found:
        if targets.shape[1] != found[0][2].shape[1]:
            message = f"'{name}' has {found[0][2].shape[1]} axes on line {found[0][0].statement.span.line}"
            raise Mistake(piece.statement, f"{message}, but {targets.shape[1]} here", "give it one shape")
    shape = tuple(np.concatenate([targets for _, _, targets in found]).max(axis=0, initial=0).tolist())
    check_size(shape, found[0][0].statement)
    return shape
