"""The rules of shape for arithmetic, comparisons and sets."""

from collections.abc import Sequence

from ocdsl.model.arrays import broadcast, matmul, reduce_all
from ocdsl.model.build.constants import checked
from ocdsl.model.build.context import Context, Mistake, Scope, check_size, shape_words
from ocdsl.model.calculus import degree
from ocdsl.model.expr import Expr, Shape, postorder
from ocdsl.model.graph import (
    ONE,
    apply,
    between,
    const,
    elementwise,
    get,
    index,
    indices,
    is_condition,
    reduce,
    tabulate,
)
from ocdsl.model.model import Set as Set
from ocdsl_grammar import tree
from ocdsl_grammar.diagnostics import Span


def truth(value: Expr) -> Expr:
    """A number as a condition."""
    return elementwise(lambda e: e if is_test(e) else apply("ne", e, 0), value)


def is_test(scalar: Expr) -> bool:
    """Whether it is made of conditions, and so is 0 or 1."""

    def alternatives(e: Expr) -> Sequence[Expr]:
        if e.op in ("get", "tabulate", "initial", "final", "at"):
            return e.args[:1] if e.op == "get" else e.args[-1:]
        return e.args[1:] if e.op == "where" else e.args if e.op == "stack" else ()

    return all(alternatives(e) or is_condition(e) for e in postorder(scalar, children=alternatives))


def match_shapes(at: tree.Node | Span, *values: Expr, fix: str = "") -> None:
    shapes = list(dict.fromkeys(value.shape for value in values if value.shape))
    if len(shapes) > 1:
        message = f"cannot combine {shape_words(shapes[0])} with {shape_words(shapes[1])}"
        raise Mistake(at, message, fix or "arrays combine element by element, so their shapes must match")


def arithmetic(context: Context, scope: Scope, node: tree.Chain, operands: Sequence[Expr]) -> Expr:
    if node.operators[0] in "+-":
        match_shapes(node, *operands)
        terms = [
            -term if sign == "-" else term
            for sign, term in zip(("+", *node.operators), operands, strict=True)
        ]
        return checked(context, scope, node, "add", apply("add", *terms), *terms)
    result = operands[0]
    for sign, right, part in zip(node.operators, operands[1:], node.operands[1:], strict=True):
        if sign == "@":
            product = matrix_product(node, result, right)
        else:
            if sign == "*" and _could_be_product(result, right):
                fix = (
                    "write '@' for the matrix product; for each element, [A[i, j]*B[i, j] for i in …, j in …]"
                )
                raise Mistake(node, "'*' with a matrix could be meant as '@'", fix)
            match_shapes(node, result, right)
            product = result * right if sign == "*" else result / right
        result = checked(context, scope, part if sign == "/" else node, _OPS[sign], product, result, right)
    return result


_OPS = {"*": "mul", "/": "div", "@": "matmul"}


def _could_be_product(a: Expr, b: Expr) -> bool:
    return bool(a.shape and b.shape) and max(len(a.shape), len(b.shape)) == 2 and a.shape[-1] == b.shape[0]


def matrix_product(at: tree.Node, a: Expr, b: Expr) -> Expr:
    if not a.shape or not b.shape:
        raise Mistake(at, "'@' needs two arrays, and one of these is a scalar", "write '*'")
    if a.shape[-1] != b.shape[0]:
        message = f"cannot multiply {shape_words(a.shape)} by {shape_words(b.shape)}"
        raise Mistake(at, message, f"the inner lengths, {a.shape[-1]} and {b.shape[0]}, must match")
    check_size(a.shape[:-1] + b.shape[1:], at)
    return matmul(a, b)


def power(context: Context, scope: Scope, node: tree.Power, base: Expr, exponent: Expr) -> Expr:
    if _could_be_product(base, base):
        fix = "write A @ A or inv(A); for each element, [A[i, j]^2 for i in …, j in …]"
        raise Mistake(node, "'^' on a square matrix could be meant as a power of '@'", fix)
    match_shapes(node, base, exponent)
    return checked(context, scope, node, "pow", base**exponent, base, exponent)


def compare(context: Context, at: tree.Node, sign: str, left: Expr, right: Expr) -> Expr:
    match_shapes(at, left, right)
    if sign in ("==", "!="):
        _refuse_instant(context, at, left - right)
        return reduce_all(
            "all" if sign == "==" else "any", apply("eq" if sign == "==" else "ne", left, right)
        )
    ordered = (left, right) if sign[0] == "<" else (right, left)
    return apply("le" if sign[-1] == "=" else "lt", *ordered)


def _refuse_instant(context: Context, at: tree.Node, difference: Expr) -> None:
    if context.discrete or context.horizon is None or difference.whole:
        return
    t = context.horizon.symbol
    if not difference.mentions("state", "control") and degree(difference, [t]) == 1:
        message = "in continuous time, one instant has no length, so this would have no effect"
        raise Mistake(at, message, f"write at(1, …) for a cost or a constraint at {t.name} = 1")


def enum_set(at: tree.Node, labels: tuple[str, ...], shape: Shape) -> Set:
    return Set(broadcast(ONE, shape), broadcast(const(len(labels)), shape), at.span, True, None, labels)


def interval(at: tree.Expression, lower: Expr, upper: Expr, shape: Shape, integer: bool) -> Set:
    for end in (lower, upper):
        if end.shape not in ((), shape):
            message = f"this bound is {shape_words(end.shape)}, but the quantity is {shape_words(shape)}"
            raise Mistake(at, message, "write [lower, upper], each a scalar or of the quantity's shape")
    if shape == (2,) and isinstance(at, tree.Array) and all(isinstance(end, tree.Array) for end in at.items):
        fix = "name the ends: param lower = […], upper = […], and write [lower, upper]"
        raise Mistake(at, "these could be the two ends, or one interval for each element", fix)
    return Set(broadcast(lower, shape), broadcast(upper, shape), at.span, integer)


def finite_set(at: tree.Node, members: Expr, shape: Shape) -> Set:
    if members.shape[1:] not in ((), shape):
        message = f"each member is {shape_words(members.shape[1:])}, but the quantity is {shape_words(shape)}"
        raise Mistake(at, message, "list scalars, or arrays of the quantity's shape")
    k, rest = index(1, members.shape[0]), indices(members.shape[1:])
    lower, upper = (tabulate(rest, reduce(op, [k], get(members, k, *rest))) for op in ("least", "greatest"))
    return Set(broadcast(lower, shape), broadcast(upper, shape), at.span, members=members)


def contains(context: Context, at: tree.Node, values: Set, value: Expr) -> Expr:
    """Element by element, except in a set of rows."""
    if values.members is None:
        inside = between(value, values.lower, values.upper)
        return apply("and", inside, apply("eq", value, apply("floor", value))) if values.integer else inside
    _refuse_instant(context, at, value)
    members, k, rest = values.members, index(1, values.members.shape[0]), indices(value.shape)
    if len(members.shape) == 1:
        return tabulate(rest, reduce("any", [k], apply("eq", get(value, *rest), get(members, k))))
    return reduce("any", [k], reduce("all", rest, apply("eq", get(value, *rest), get(members, k, *rest))))
