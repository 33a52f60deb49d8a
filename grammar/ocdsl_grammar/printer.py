"""Prints a syntax tree as source, with no more parentheses than it needs to parse back the same."""

from collections.abc import Iterable
from enum import IntEnum, auto

from ocdsl_grammar import tree
from ocdsl_grammar.scanner import plain


class Level(IntEnum):
    """How tightly an expression binds."""

    CONDITIONAL = auto()
    OR = auto()
    AND = auto()
    NOT = auto()
    COMPARISON = auto()
    RANGE = auto()
    SUM = auto()
    PRODUCT = auto()
    SIGN = auto()
    POWER = auto()
    ATOM = auto()


_CHAINS = {"or": Level.OR, "and": Level.AND, "+": Level.SUM, "-": Level.SUM}

Piece = str | tree.Node


def unparse(nodes: tree.Node | Iterable[tree.Statement]) -> str:
    """The source of one node, or of statements, one a line."""
    if not isinstance(nodes, tree.Node):
        return "".join(f"{unparse(statement)}\n" for statement in nodes)
    output: list[str] = []
    pending: list[Piece] = [nodes]  # a stack, since a tree may be deeper than Python's own
    while pending:
        piece = pending.pop()
        if isinstance(piece, str):
            output.append(piece)
        else:
            pending += reversed(
                _statement(piece) if isinstance(piece, tree.Statement) else _expression(piece)
            )
    return "".join(output)


def level_of(node: tree.Node) -> Level:
    match node:
        case tree.Conditional():
            return Level.CONDITIONAL
        case tree.Chain():
            return _CHAINS.get(node.operators[0], Level.PRODUCT)
        case tree.Unary():
            return Level.NOT if node.operator == "not" else Level.SIGN
        case tree.Comparison():
            return Level.COMPARISON
        case tree.Range():
            return Level.RANGE
        case tree.Power():
            return Level.POWER
    return Level.ATOM


def _at(level: int, node: tree.Node) -> list[Piece]:
    """`node` where the grammar wants `level` or tighter."""
    return [node] if level_of(node) >= level else ["(", node, ")"]


def _commas(nodes: Iterable[tree.Node]) -> list[Piece]:
    pieces: list[Piece] = []
    for node in nodes:
        pieces += [", ", node]
    return pieces[1:]


def _loops(loops: tuple[tree.Loop, ...], condition: tree.Expression | None) -> list[Piece]:
    return [*([" for ", *_commas(loops)] if loops else []), *_optional(" if ", condition)]


def _optional(prefix: str, node: tree.Node | None, level: Level = Level.CONDITIONAL) -> list[Piece]:
    return [] if node is None else [prefix, *_at(level, node)]


def _indexed(name: tree.Name, indices: tuple[tree.Expression, ...]) -> list[Piece]:
    return [name, "[", *_commas(indices), "]"] if indices else [name]


def _clause(clause: tree.Clause) -> list[Piece]:
    phases = [" during ", *_commas(clause.phases)] if clause.phases else []
    return [*_loops(clause.loops, clause.condition), *phases]


def _expression(node: tree.Node) -> list[Piece]:
    level = level_of(node)
    match node:
        case tree.Number(word) | tree.Name(word):
            return [word]
        case tree.Text(value):
            quote = "'" if '"' in plain(value) else '"'
            return [quote, value, quote]
        case tree.Unary(operator, operand):
            return ["not " if operator == "not" else "-", *_at(level, operand)]
        case tree.Chain(operands, operators) | tree.Comparison(operands, operators):
            pieces = _at(level + 1, operands[0])
            for symbol, operand in zip(operators, operands[1:], strict=True):
                pieces += [symbol if symbol in ("*", "/") else f" {symbol} ", *_at(level + 1, operand)]
            return pieces
        case tree.Power(base, exponent):
            return [*_at(Level.ATOM, base), "^", *_at(Level.SIGN, exponent)]
        case tree.Range(first, last):
            dots = ".." if _is_short(first) and _is_short(last) else " .. "
            return [*_at(Level.SUM, first), dots, *_at(Level.SUM, last)]
        case tree.Conditional(then, condition, otherwise):
            return [*_at(Level.OR, then), " if ", *_at(Level.OR, condition), " else ", otherwise]
        case tree.Array(items):
            return ["[", *_commas(items), "]"]
        case tree.Set(items):
            return ["{", *_commas(items), "}"]
        case tree.Subscript(array, indices):
            return [*_at(Level.ATOM, array), "[", *_commas(indices), "]"]
        case tree.Call(function, arguments):
            return [function, "(", *_commas(arguments), ")"]
        case tree.Loop(name, over):
            return [name, " in ", *_at(Level.RANGE, over)]
        case tree.Comprehension(term, loops, condition, bracketed):
            pieces = [term, *_loops(loops, condition)]
            return ["[", *pieces, "]"] if bracketed else pieces
    raise TypeError(f"cannot print a {type(node).__name__}")


def _is_short(node: tree.Expression) -> bool:
    """Whether `node` can touch a range's dots: `1.` and `.5` cannot, and `n - 1` would mislead."""
    if isinstance(node, tree.Unary):
        node = node.operand
    return isinstance(node, tree.Name) or (isinstance(node, tree.Number) and node.text.isdigit())


def _statement(node: tree.Statement) -> list[Piece]:
    match node:
        case tree.Param(name, value):
            return ["param ", name, " = ", value]
        case tree.Function(name, parameters, value):
            return ["let ", name, "(", *_commas(parameters), ") = ", value]
        case tree.Enum(name, labels):
            return ["enum ", name, " = {", *_commas(labels), "}"]
        case tree.Time(name, over):
            return ["time ", name, " in ", *_at(Level.RANGE, over)]
        case tree.Declaration():
            return _declaration(node)
        case tree.Assignment():
            return [*_assignment(node), *_clause(node.clause)]
        case tree.Require(condition, clause):
            return ["require ", condition, *_clause(clause)]
        case tree.Phase(name, until):
            return ["phase ", name, *_optional(" until ", until)]
        case tree.Jump(name, indices, value, after):
            return ["jump ", *_indexed(name, indices), " = ", value, " after ", after]
        case tree.Stop(condition):
            return ["stop when ", condition]
        case tree.Observe(data, law, times):
            return ["observe ", data, " ~ ", law, " at ", times]
        case tree.Objective(sense, value):
            return [f"{sense} ", value]
        case tree.SolveWith(method, options):
            pieces: list[Piece] = []
            for name, value in options:
                pieces += [", ", name, " = ", value]
            return ["solve with ", method, *(["(", *pieces[1:], ")"] if options else [])]
    return ["# a statement that did not parse"]


def _declaration(node: tree.Declaration) -> list[Piece]:
    return [
        f"{node.keyword} ",
        *_indexed(node.name, node.shape),
        *_optional(" in ", node.set, Level.RANGE),
        f" {node.boundary}" if node.boundary else "",
        *_start(" = ", node.value),
        *_start(" ~ ", node.law),
        *_clause(node.clause),
    ]


def _start(sign: str, node: tree.Expression | None) -> list[Piece]:
    """Without parentheses, `= a in S` would read as a misplaced set."""
    is_membership = isinstance(node, tree.Comparison) and node.operators == ("in",)
    return _optional(sign, node, Level.ATOM if is_membership else Level.CONDITIONAL)


def _assignment(node: tree.Assignment) -> list[Piece]:
    target = _indexed(node.name, node.indices)
    match node.kind:
        case "ode":
            return [*target, "' = ", node.value]
        case "sde":
            return [*target, " = ", node.value]
        case "step":
            return ["next(", *target, ") = ", node.value]
        case "domain":
            return ["domain ", *target, " in ", *_at(Level.RANGE, node.value)]
    return [f"{node.kind} ", *target, " = ", node.value]
