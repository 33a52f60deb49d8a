"""Makes the syntax tree while lark parses: one function for each rule of oc.lark.

Each takes what its rule matched, in order. What parses but could be read two ways is refused here.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

from ocdsl_grammar import tree
from ocdsl_grammar.diagnostics import Diagnostic, Span, shorten
from ocdsl_grammar.limits import MAX_NESTING, MAX_TREE_DEPTH, too_deep
from ocdsl_grammar.printer import unparse
from ocdsl_grammar.scanner import Token

Parts = list[Any]


class Mistake(Exception):
    def __init__(self, diagnostic: Diagnostic) -> None:
        self.diagnostic = diagnostic


class Operand(NamedTuple):
    """An expression, with what its parent must know and the tree does not keep."""

    node: tree.Expression
    span: Span  # with its parentheses
    nesting: int = 0
    depth: int = 1
    grouped: bool = False
    loose_sign: Token | None = None  # the `-` of `a -b`


class Indices(NamedTuple):
    operands: list[Operand]
    span: Span


class Target(NamedTuple):
    name: tree.Name
    indices: tuple[tree.Expression, ...]
    span: Span


class Loops(NamedTuple):
    loops: tuple[tree.Loop, ...]
    condition: tree.Expression | None
    operands: list[Operand]
    span: Span


class Ending(NamedTuple):
    clause: tree.Clause
    span: Span


def _span(parts: Parts) -> Span:
    first, last = parts[0].span, parts[-1].span
    return Span(first.line, first.column, last.end_line, last.end_column)


def _name(token: Token) -> tree.Name:
    return tree.Name(token.text, span=token.span)


def _names(parts: Parts) -> tuple[tree.Name, ...]:
    return tuple(_name(part) for part in parts if isinstance(part, Token) and part.kind == "NAME")


def _nodes(operands: Sequence[Operand]) -> tuple[tree.Expression, ...]:
    return tuple([operand.node for operand in operands])


def _quote(node: tree.Node) -> str:
    return shorten(unparse(node))


def _touch(left: Span, right: Span) -> bool:
    return left[2:] == right[:2]


# Expressions


def _operand(node: tree.Expression, children: Sequence[Operand], nesting: int) -> Operand:
    depth = 1 + max((child.depth for child in children), default=0)
    if nesting > MAX_NESTING or depth > MAX_TREE_DEPTH:
        raise Mistake(too_deep(node.span))
    return Operand(node, node.span, nesting, depth)


def _flat(node: tree.Expression, children: Sequence[Operand]) -> Operand:
    return _operand(node, children, max(child.nesting for child in children))


def _nested(node: tree.Expression, children: Sequence[Operand]) -> Operand:
    """One level deeper. A child's parentheses are that same level: `-(x)` is one."""
    return _operand(
        node, children, max((child.nesting + (not child.grouped) for child in children), default=1)
    )


def number(parts: Parts) -> Operand:
    (token,) = parts
    return Operand(tree.Number(token.text, span=token.span), token.span)


def text(parts: Parts) -> Operand:
    (token,) = parts
    return Operand(tree.Text(token.text[1:-1], span=token.span), token.span)


def name(parts: Parts) -> Operand:
    (token,) = parts
    return Operand(_name(token), token.span)


def group(parts: Parts) -> Operand:
    inner = parts[1]
    if inner.nesting >= MAX_NESTING:
        raise Mistake(too_deep(_span(parts)))
    return Operand(inner.node, _span(parts), inner.nesting + 1, inner.depth, grouped=True)


def unary(parts: Parts) -> Operand:
    operator, operand = parts
    if operator.kind == "+":
        return Operand(operand.node, _span(parts), operand.nesting, operand.depth)
    return _nested(tree.Unary(operator.kind, operand.node, span=_span(parts)), [operand])


def chain(parts: Parts) -> Operand:
    operands, operators = parts[::2], parts[1::2]
    node = tree.Chain(_nodes(operands), tuple([token.kind for token in operators]), span=_span(parts))
    result = _flat(node, operands)
    for token, (left, right) in zip(operators, pairwise(operands), strict=True):
        if token.kind in ("+", "-") and _touch(token.span, right.span) and not _touch(left.span, token.span):
            return result._replace(loose_sign=token)
    return result


def comparison(parts: Parts) -> Operand:
    operands, operators = parts[::2], tuple(token.kind for token in parts[1::2])
    return _flat(tree.Comparison(_nodes(operands), operators, span=_span(parts)), operands)


def exclusion(parts: Parts) -> Operand:
    member, _, relation, collection = parts
    inclusion = comparison([member, relation, collection])
    return _flat(tree.Unary("not", inclusion.node, span=inclusion.span), [inclusion])


def integer_range(parts: Parts) -> Operand:
    return _flat(tree.Range(*_nodes(parts[::2]), span=_span(parts)), parts[::2])


def power(parts: Parts) -> Operand:
    return _nested(tree.Power(*_nodes(parts[::2]), span=_span(parts)), parts[::2])


def conditional(parts: Parts) -> Operand:
    return _nested(tree.Conditional(*_nodes(parts[::2]), span=_span(parts)), parts[::2])


def array(parts: Parts) -> Operand:
    items = parts[1:-1:2]
    for item in items:
        if sign := item.loose_sign:
            fix = f"put a comma before '{sign.kind}' for two entries, or a space after it for one"
            raise Mistake(Diagnostic(sign.span, "this could be one entry or two", fix))
    return _nested(tree.Array(_nodes(items), span=_span(parts)), items)


def set_of(parts: Parts) -> Operand:
    items = parts[1:-1:2]
    return _nested(tree.Set(_nodes(items), span=_span(parts)), items)


def indices(parts: Parts) -> Indices:
    return Indices(parts[1:-1:2], _span(parts))


def subscript(parts: Parts) -> Operand:
    base, (operands, span) = parts
    if isinstance(base.node, tree.Array) and not _touch(base.span, span):
        fix = "put a comma before it for a row, or no space for an index"
        raise Mistake(Diagnostic(span, "this could be another row or an index", fix))
    return _nested(tree.Subscript(base.node, _nodes(operands), span=_span(parts)), [base, *operands])


def call(parts: Parts) -> Operand:
    arguments = parts[2:-1:2]
    return _nested(tree.Call(_name(parts[0]), _nodes(arguments), span=_span(parts)), arguments)


def loop(parts: Parts) -> tuple[tree.Loop, Operand]:
    token, _, over = parts
    return tree.Loop(_name(token), over.node, span=_span(parts)), over


def loops(parts: Parts) -> Loops:
    condition = parts[-1] if parts[-2].kind == "if" else None
    pairs = parts[1 : -2 if condition else None : 2]
    operands = [over for _, over in pairs] + ([condition] if condition else [])
    nodes = tuple(node for node, _ in pairs)
    return Loops(nodes, condition.node if condition else None, operands, _span([parts[0], operands[-1]]))


def comprehension(parts: Parts) -> Operand:
    _, term, ranges, _ = parts
    node = tree.Comprehension(term.node, ranges.loops, ranges.condition, True, span=_span(parts))
    return _nested(node, [term, *ranges.operands])


def reduction(parts: Parts) -> Operand:
    token, _, term, ranges, _ = parts
    node = tree.Comprehension(term.node, ranges.loops, ranges.condition, False, span=_span([term, ranges]))
    argument = _flat(node, [term, *ranges.operands])
    return _nested(tree.Call(_name(token), (node,), span=_span(parts)), [argument])


# The items of statements


def target(parts: Parts) -> Target:
    """The first name among `parts`, and its indices wherever they stand."""
    operands = next((part.operands for part in parts if isinstance(part, Indices)), [])
    return Target(_names(parts)[0], _nodes(operands), _span(parts))


def _assignment(kind: Any, left: Target, parts: Parts) -> tree.Assignment:
    return tree.Assignment(kind, left.name, left.indices, parts[-1].node, span=_span(parts))


def let(parts: Parts) -> tree.Assignment:
    return _assignment("let", parts[0], parts)


def guess(parts: Parts) -> tree.Assignment:
    return _assignment("guess", parts[0], parts)


def domain(parts: Parts) -> tree.Assignment:
    return _assignment("domain", parts[0], parts)


def sde(parts: Parts) -> tree.Assignment:
    return _assignment("sde", parts[0], parts)


def ode(parts: Parts) -> tree.Assignment:
    return _assignment("ode", target(parts), parts)


def step(parts: Parts) -> tree.Assignment:
    return _assignment("step", target(parts), parts)


def param(parts: Parts) -> tree.Param:
    return tree.Param(_name(parts[0]), parts[2].node, span=_span(parts))


def function(parts: Parts) -> tree.Function:
    return tree.Function(_name(parts[0]), _names(parts[1:]), parts[-1].node, span=_span(parts))


def enum(parts: Parts) -> tree.Enum:
    return tree.Enum(_name(parts[0]), _names(parts[1:]), span=_span(parts))


def time(parts: Parts) -> tree.Time:
    return tree.Time(_name(parts[0]), parts[2].node, span=_span(parts))


def require(parts: Parts) -> tree.Require:
    return tree.Require(parts[0].node, span=_span(parts))


def phase(parts: Parts) -> tree.Phase:
    return tree.Phase(_name(parts[0]), parts[2].node if parts[1:] else None, span=_span(parts))


def stop(parts: Parts) -> tree.Stop:
    return tree.Stop(parts[0].node, span=_span(parts))


def observe(parts: Parts) -> tree.Observe:
    return tree.Observe(*_nodes(parts[::2]), span=_span(parts))


def objective(parts: Parts) -> tree.Objective:
    return tree.Objective(parts[0].kind, parts[1].node, span=parts[1].span)


def solve_with(parts: Parts) -> tree.SolveWith:
    options = tuple((option.name, option.value) for option in parts[2:-1:2])
    return tree.SolveWith(_name(parts[0]), options, span=_span(parts))


# These wait for the keyword or the `after` of their line.
jump = declaration = within = boundary = start = list


# Whole lines


def clause(parts: Parts) -> Ending | None:
    if not parts:
        return None
    ranges = parts[0][:2] if isinstance(parts[0], Loops) else ((), None)
    return Ending(tree.Clause(ranges[0], ranges[1], _names(parts)), _span(parts))


def statement(parts: Parts) -> list[tree.Statement]:
    items: Parts = [part for part in parts if isinstance(part, tree.Statement)]
    if not isinstance(ending := parts[-1], Ending):
        return items
    for item in items:
        if isinstance(item, tree.Function):
            fix = "make the index one of its arguments"
            raise Mistake(Diagnostic(ending.span, "a function takes no 'for' or 'during'", fix))
    return [replace(item, clause=ending.clause) for item in items]


def jumps(parts: Parts) -> list[tree.Statement]:
    """An item without its own `after` takes the next one on the line."""
    items: list[tree.Statement] = []
    after = None
    for item in reversed(parts[1::2]):
        left, _, value, *ending = item
        after = _name(ending[1]) if ending else after
        if after is None:
            fix = "end it with 'after' and the name of a phase"
            raise Mistake(Diagnostic(_span(item), "this jump does not say when it happens", fix))
        items.append(tree.Jump(left.name, left.indices, value.node, after, span=_span(item)))
    return items[::-1]


def declarations(parts: Parts) -> list[tree.Statement]:
    keyword, ending = parts[0].kind, parts[-1]
    items = [_declaration(keyword, *item) for item in parts[1:-1:2]]
    for bare, item in pairwise(items):
        if not _attributes(bare) and (shared := _attributes(item)):
            message = f"it is unclear whether '{shared}' also applies to '{shorten(bare.name.id)}'"
            written = _quote(bare).removeprefix(f"{keyword} ")
            fix = f"write '{written} {shared}' if so; if not, declare it on a line of its own"
            raise Mistake(Diagnostic(bare.span, message, fix))
    if ending and keyword != "noise":
        fix = f"declare the whole array at once: {keyword} {shorten(items[0].name.id)}[n]"
        raise Mistake(Diagnostic(ending.span, f"'{keyword}' takes no 'for' or 'during'", fix))
    return statement([*items, ending])


def _declaration(
    keyword: Any, left: Target, within: Parts, boundary: Parts, start: Parts
) -> tree.Declaration:
    sign, value = (start[0].kind, start[1].node) if start else ("", None)
    if isinstance(value, tree.Comparison) and value.operators == ("in",) and not start[1].grouped:
        first, collection = map(_quote, value.operands)
        fix = f"write '{shorten(left.name.id)} in {collection} {sign} {first}'"
        raise Mistake(Diagnostic(value.span, f"the set comes before the '{sign}'", fix))
    return tree.Declaration(
        keyword,
        left.name,
        left.indices,
        set=within[1].node if within else None,
        boundary=boundary[0].kind if boundary else None,
        value=value if sign == "=" else None,
        law=value if sign == "~" else None,
        span=_span([left, *within, *boundary, *start]),
    )


def _attributes(item: tree.Declaration) -> str:
    """What a declaration says after its name and shape."""
    if (item.set, item.boundary, item.value, item.law) == (None,) * 4:
        return ""
    return shorten(unparse(replace(item, shape=())).split(" ", 2)[2])
