"""The syntax tree. Nodes compare by structure, whatever their place in the file."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from ocdsl_grammar.diagnostics import Span


@dataclass(frozen=True, slots=True)
class Node:
    span: Span = field(compare=False, repr=False, kw_only=True)


@dataclass(frozen=True, slots=True)
class Expression(Node):
    """Parentheses and a unary `+` leave no node."""


@dataclass(frozen=True, slots=True)
class Number(Expression):
    text: str  # as typed, without a sign


@dataclass(frozen=True, slots=True)
class Text(Expression):
    value: str  # without its quotes


@dataclass(frozen=True, slots=True)
class Name(Expression):
    id: str


@dataclass(frozen=True, slots=True)
class Unary(Expression):
    operator: Literal["-", "not"]
    operand: Expression


@dataclass(frozen=True, slots=True)
class Chain(Expression):
    """Operands joined left to right at one precedence: `or`; `and`; `+ -`; `* / @`.

    It is flat, so that a long sum is not a deep tree.
    """

    operands: tuple[Expression, ...]
    operators: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Comparison(Expression):
    """`a < b <= c`, with any of `== != < <= > >= in`."""

    operands: tuple[Expression, ...]
    operators: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Power(Expression):
    base: Expression
    exponent: Expression


@dataclass(frozen=True, slots=True)
class Range(Expression):
    first: Expression
    last: Expression


@dataclass(frozen=True, slots=True)
class Conditional(Expression):
    then: Expression
    condition: Expression
    otherwise: Expression


@dataclass(frozen=True, slots=True)
class Array(Expression):
    """`[a, b]`; where a set is expected, an interval."""

    items: tuple[Expression, ...]


@dataclass(frozen=True, slots=True)
class Set(Expression):
    items: tuple[Expression, ...]


@dataclass(frozen=True, slots=True)
class Subscript(Expression):
    array: Expression
    indices: tuple[Expression, ...]


@dataclass(frozen=True, slots=True)
class Call(Expression):
    function: Name
    arguments: tuple[Expression, ...]


@dataclass(frozen=True, slots=True)
class Loop(Node):
    name: Name
    over: Expression


@dataclass(frozen=True, slots=True)
class Comprehension(Expression):
    """`[term for … if …]`, or, without the brackets, the only argument of a call."""

    term: Expression
    loops: tuple[Loop, ...]
    condition: Expression | None
    bracketed: bool


@dataclass(frozen=True, slots=True)
class Clause:
    """The `for … if … during …` that ends a statement."""

    loops: tuple[Loop, ...] = ()
    condition: Expression | None = None
    phases: tuple[Name, ...] = ()


@dataclass(frozen=True, slots=True)
class Statement(Node):
    """A line with several items gives one statement an item, each with the line's clause.

    The span is the item's, without the keyword or the clause.
    """


@dataclass(frozen=True, slots=True)
class Param(Statement):
    name: Name
    value: Expression


@dataclass(frozen=True, slots=True)
class Function(Statement):
    """`let f(a, b) = …`"""

    name: Name
    parameters: tuple[Name, ...]
    value: Expression


@dataclass(frozen=True, slots=True)
class Enum(Statement):
    name: Name
    labels: tuple[Name, ...]


@dataclass(frozen=True, slots=True)
class Time(Statement):
    name: Name
    over: Expression


@dataclass(frozen=True, slots=True)
class Declaration(Statement):
    """`KEYWORD name[shape] in set BOUNDARY = value`, or `~ law`. A free start is the value `free`."""

    keyword: Literal["state", "control", "variable", "noise", "unknown"]
    name: Name
    shape: tuple[Expression, ...] = ()
    set: Expression | None = None
    boundary: Literal["periodic", "reflecting"] | None = None
    value: Expression | None = None
    law: Expression | None = None
    clause: Clause = Clause()


@dataclass(frozen=True, slots=True)
class Assignment(Statement):
    """Gives `name[indices]` a value: `let`, `guess`, `domain` (a set), or dynamics.

    An `sde` keeps the `d` in its name: `dx`.
    """

    kind: Literal["let", "guess", "domain", "ode", "sde", "step"]
    name: Name
    indices: tuple[Expression, ...]
    value: Expression
    clause: Clause = Clause()


@dataclass(frozen=True, slots=True)
class Require(Statement):
    condition: Expression
    clause: Clause = Clause()


@dataclass(frozen=True, slots=True)
class Phase(Statement):
    name: Name
    until: Expression | None


@dataclass(frozen=True, slots=True)
class Jump(Statement):
    name: Name
    indices: tuple[Expression, ...]
    value: Expression
    after: Name


@dataclass(frozen=True, slots=True)
class Stop(Statement):
    condition: Expression


@dataclass(frozen=True, slots=True)
class Observe(Statement):
    data: Expression
    law: Expression
    times: Expression


@dataclass(frozen=True, slots=True)
class Objective(Statement):
    sense: Literal["minimize", "maximize"]
    value: Expression


@dataclass(frozen=True, slots=True)
class SolveWith(Statement):
    method: Name
    options: tuple[tuple[Name, Expression], ...]


@dataclass(frozen=True, slots=True)
class Broken(Statement):
    """A line that did not parse. What it seems to define is kept, so that no second error follows."""

    keyword: str  # its first word if that is a keyword, or "" for what may be dynamics
    names: tuple[str, ...]
