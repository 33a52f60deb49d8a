"""Making and rewriting nodes. Constants are folded and zeros dropped on the way, so structure shows."""

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from fractions import Fraction
from functools import reduce as fold
from typing import Any

import numpy as np

from ocdsl.model.expr import (
    COMPARISONS,
    CONDITIONS,
    HEAVY,
    REDUCTIONS,
    Array,
    Counter,
    Expr,
    Kind,
    Number,
    Shape,
    Symbol,
    Table,
    node,
    postorder,
)

SMALL = 64  # arrays up to this size are written out where that shows their structure
_EXACT_BITS = 512  # a longer fraction is rounded, so that repeated squaring stays cheap
_serials = itertools.count()


def const(value: Number) -> Expr:
    if isinstance(value, float):
        whole = value.is_integer() and abs(value) < 2**53
        value = int(value) if whole else math.nan if math.isnan(value) else float(value)
    elif max(value.numerator.bit_length(), value.denominator.bit_length()) > _EXACT_BITS:
        value = float(value)
    elif value.denominator == 1:
        value = int(value.numerator)
    return node("const", data=value)


ZERO, ONE, INF, NAN, PI = const(0), const(1), const(math.inf), const(math.nan), node("pi")


def symbol(name: str, kind: Kind, shape: Shape = ()) -> Expr:
    return node("symbol", data=Symbol(name, kind, shape), shape=shape)


def index(first: int, last: int, name: str = "i") -> Expr:
    """A new index, unlike every other."""
    return node("index", data=Counter(next(_serials), name, first, last))


def indices(shape: Shape) -> tuple[Expr, ...]:
    return tuple(index(1, length, "ijkl"[axis % 4]) for axis, length in enumerate(shape))


def table(values: Array) -> Expr:
    if not values.shape:
        return const(float(values))
    frozen = np.array(values, dtype=float)
    frozen.flags.writeable = False
    return node("table", data=Table(frozen), shape=frozen.shape)


def stack(entries: Iterable[Expr], shape: Shape) -> Expr:
    """The array of these scalars, row by row."""
    entries = tuple(entries)
    if not shape:
        return entries[0]
    if len(entries) > SMALL and all(entry.op == "const" for entry in entries):
        return table(np.array([float(entry.data) for entry in entries]).reshape(shape))
    return node("stack", entries, shape, shape)


def tabulate(over: Sequence[Expr], element: Expr) -> Expr:
    """The array whose entry at the indices `over` is `element`."""
    over = tuple(over)
    shape = tuple(i.data.length for i in over)
    if not over:
        return element
    if element.op == "get" and element.args[1:] == over:
        array = element.args[0]
        if array.shape == shape and not set(array.free) & set(over):
            return array
    if element.picks.intersection(over) and math.prod(shape) <= SMALL:
        return stack(instances(over, element), shape)
    return node("tabulate", (element,), over, shape)


def gathered(over: Sequence[Expr], element: Expr) -> Expr:
    """`tabulate` for indices that may start anywhere."""
    fresh = [index(1, i.data.length, i.name) for i in over]
    shifts = {i: k + (i.data.first - 1) for i, k in zip(over, fresh, strict=True)}
    return tabulate(fresh, substitute(element, shifts))


def instances(over: Sequence[Expr], term: Expr) -> list[Expr]:
    """`term` at each value of the indices, the last one moving fastest."""
    ranges = [map(const, range(i.data.first, i.data.last + 1)) for i in over]
    return [substitute(term, dict(zip(over, at, strict=True))) for at in itertools.product(*ranges)]


def get(array: Expr, *position: Expr | int) -> Expr:
    """One element of an array; with no position, the scalar itself."""
    at = [const(p) if isinstance(p, int) else p for p in position]
    if not at:
        return array
    if array.size == 0:
        return NAN
    for axis, (p, length) in enumerate(zip(at, array.shape, strict=True)):
        if p.op == "const":
            at[axis] = const(int(min(length, max(1, p.data))))
    fixed = all(p.op == "const" for p in at)
    if array.op == "tabulate":
        # Work that other elements share, or that a run-time look-up would repeat, stays in its array.
        element = array.args[0]
        costly = element.weight >= HEAVY or not all(p.constant for p in at)
        if fixed or array.free or array.whole or not element.free or not costly:
            return substitute(element, dict(zip(array.bound, at, strict=True)))
    elif fixed and array.op == "stack":
        return array.args[int(np.ravel_multi_index([p.data - 1 for p in at], array.shape))]
    elif array.op == "stack" and all(entry is array.args[0] for entry in array.args):
        return array.args[0]
    elif fixed and array.op == "table":
        return const(float(array.data.values[tuple(p.data - 1 for p in at)]))
    return node("get", (array, *at))


def opened(expr: Expr) -> Expr:
    """A look-up in an array by formula, as that formula. Anything else is returned as it is."""
    while expr.op == "get" and expr.args[0].op == "tabulate":
        array, *at = expr.args
        expr = substitute(array.args[0], dict(zip(array.bound, at, strict=True)))
    return expr


def reduce(op: str, over: Sequence[Expr], term: Expr) -> Expr:
    """One of REDUCTIONS, over each of the indices."""
    step, empty = REDUCTIONS[op]
    for i in reversed(over):
        if i.data.length == 0 or term is const(empty):
            term = const(empty)
        elif i.data.length == 1 or (i in term.picks and i.data.length <= SMALL):
            term = combine(step, instances([i], term))
        elif i in term.free:
            term = node(op, (term,), i)
        elif op in ("sum", "product"):
            term = apply("mul" if op == "sum" else "pow", term, i.data.length)
    return term


def combine(op: str, operands: Sequence[Expr]) -> Expr:
    """A binary operation repeated from left to right."""
    return apply("add", *operands) if op == "add" else fold(lambda a, b: apply(op, a, b), operands)


def elementwise(function: Callable[..., Expr], *operands: Expr) -> Expr:
    """A scalar function of arrays of one shape, and of scalars."""
    shape = next((operand.shape for operand in operands if operand.shape), ())
    if not shape:
        return function(*operands)
    over = indices(shape)
    return tabulate(over, function(*(get(a, *over) if a.shape else a for a in operands)))


def apply(op: str, *operands: Expr | Number) -> Expr:
    """Any operation that takes only arguments, element by element."""
    args = [a if isinstance(a, Expr) else const(a) for a in operands]
    if any(a.shape for a in args):
        return elementwise(lambda *scalars: apply(op, *scalars), *args)
    if op in _EXACT and all(a.op == "const" for a in args):
        try:
            value = _EXACT[op](*(a.data for a in args))
            if math.isfinite(value) or not all(math.isfinite(a.data) for a in args):
                return const(value)
        except (ArithmeticError, ValueError):
            pass  # left as written, for whoever evaluates it to report
        return node(op, tuple(args))
    simpler = _compare(op, *args) if op in COMPARISONS else _RULES[op](*args) if op in _RULES else None
    return node(op, tuple(args)) if simpler is None else simpler


def where(test: Expr, then: Expr | Number, otherwise: Expr | Number) -> Expr:
    return apply("where", test, then, otherwise)


def between(value: Expr, lower: Expr | Number, upper: Expr | Number) -> Expr:
    return apply("and", apply("le", lower, value), apply("le", value, upper))


def is_condition(expr: Expr) -> bool:
    return expr.op in CONDITIONS or expr is ZERO or expr is ONE


def shifted_index(expr: Expr) -> tuple[Expr, int] | None:
    """`(i, c)` if the expression is the index `i` plus the integer `c`."""
    if expr.op == "index":
        return expr, 0
    if expr.op == "add" and [a.op for a in expr.args] == ["index", "const"]:
        i, offset = expr.args
        return (i, offset.data) if isinstance(offset.data, int) else None
    return None


def rebuild(expr: Expr, args: Sequence[Expr]) -> Expr:
    """The same operation on other arguments."""
    if tuple(args) == expr.args:
        return expr
    if expr.op == "get":
        return get(*args)
    if expr.op == "stack":
        return stack(args, expr.shape)
    if expr.op == "tabulate":
        return tabulate(expr.bound, args[0])
    if expr.op in REDUCTIONS:
        return reduce(expr.op, expr.bound, args[0])
    if expr.op in ("interp", "inv", "det", "kl"):
        return node(expr.op, tuple(args), expr.data, expr.shape)
    return apply(expr.op, *args)


def substitute(expr: Expr, replacements: Mapping[Expr, Expr]) -> Expr:
    """Replace nodes, all at once, by others of the same shape."""
    return substitute_all([expr], replacements)[0]


def substitute_all(exprs: Sequence[Expr], replacements: Mapping[Expr, Expr]) -> list[Expr]:
    only_indices = all(old.op == "index" for old in replacements)
    # An index that the old node holds too is meant to stay bound where it was.
    brought = {i for old, new in replacements.items() for i in new.free if i not in old.free}
    exposed = brought.union(replacements)

    def untouched(e: Expr) -> bool:
        return only_indices and replacements.keys().isdisjoint(e.free)

    def children(e: Expr) -> Sequence[Expr]:
        return () if e in replacements or untouched(e) or exposed.intersection(e.bound) else e.args

    done: dict[Expr, Expr] = {}
    for e in postorder(*exprs, children=children):
        if e in replacements or untouched(e):
            done[e] = replacements.get(e, e)
        elif exposed.intersection(e.bound):  # it would capture an index, so it gets new ones
            fresh = {i: index(i.data.first, i.data.last, i.name) for i in e.bound}
            body, over = substitute(e.args[0], {**replacements, **fresh}), list(fresh.values())
            done[e] = tabulate(over, body) if e.op == "tabulate" else reduce(e.op, over, body)
        else:
            done[e] = rebuild(e, [done[arg] for arg in e.args])
    return [done[expr] for expr in exprs]


def _power(base: Number, exponent: Number) -> Number:
    if not isinstance(exponent, int):
        raise ValueError("roots stay symbolic")
    exact = abs(exponent) <= _EXACT_BITS and not isinstance(base, float)
    return Fraction(base) ** exponent if exact else math.pow(base, exponent)


_EXACT: dict[str, Callable[..., Any]] = {
    "add": lambda *terms: sum(terms),
    "neg": operator.neg,
    "mul": lambda a, b: a * b if a and b else 0,
    "div": lambda a, b: a / b if isinstance(a, float) else Fraction(a) / b,
    "pow": _power,
    "mod": operator.mod,
    "abs": abs,
    "floor": math.floor,
    "ceil": math.ceil,
    "lt": operator.lt,
    "le": operator.le,
    "eq": operator.eq,
    "ne": operator.ne,
}


def _add(*args: Expr) -> Expr:
    if len(args) == 2 and args[1].op == "const" and shifted_index(args[0]):
        args = (*(args[0].args or args[:1]), args[1])
    numbers = [a for a in args if a.op == "const"]
    offset = apply("add", *numbers) if len(numbers) > 1 else numbers[0] if numbers else ZERO
    terms = [a for a in args if a.op != "const"] + ([] if offset is ZERO else [offset])
    return terms[0] if len(terms) == 1 else node("add", tuple(terms))


def _mul(a: Expr, b: Expr) -> Expr | None:
    if a is ZERO or b is ZERO:
        return ZERO
    for factor, other in ((a, b), (b, a)):
        if factor is ONE:
            return other
        if factor.op == "const" and factor.data == -1:
            return -other
    for factor, other in ((a, b), (b, a)):
        if factor.op in CONDITIONS:  # so that `inf * (x > 1)` is 0, not NaN, where x <= 1
            return where(factor, other, ZERO)
    return None


def _pow(base: Expr, exponent: Expr) -> Expr | None:
    if exponent is ZERO or exponent is ONE:
        return base if exponent is ONE else ONE
    if exponent.op == "const" and exponent.data % 2 == 0:
        if base.op == "abs":
            return base.args[0] ** exponent
        if base.op == "sqrt" and _is_sum_of_squares(base.args[0]):
            return base.args[0] ** (exponent / 2)
    return None


def _is_sum_of_squares(expr: Expr) -> bool:
    terms = postorder(expr, children=lambda e: e.args if e.op in ("add", "sum") else ())
    return all(
        e.op in ("add", "sum")
        or (e.op == "pow" and e.args[1] is const(2))
        or (e.op == "mul" and e.args[0] is e.args[1])
        or (e.op == "const" and e.data >= 0)
        for e in terms
    )


def _compare(op: str, a: Expr, b: Expr) -> Expr | None:
    """Decide comparisons of indices by their ranges."""
    extents = []
    for side in (a, b):
        if shifted := shifted_index(side):
            extents.append((shifted[0].data.first + shifted[1], shifted[0].data.last + shifted[1]))
        elif side.op == "const":
            extents.append((side.data, side.data))
        else:
            return None
    (a_low, a_high), (b_low, b_high) = extents
    if a is b or (op in ("eq", "ne") and (a_high < b_low or b_high < a_low)):
        return const(int(_EXACT[op](a_low, b_low)))
    if op in ("lt", "le") and _EXACT[op](a_high, b_low) == _EXACT[op](a_low, b_high):
        return const(int(_EXACT[op](a_high, b_low)))
    return None


def _absorbing(zero: Expr, unit: Expr) -> Callable[[Expr, Expr], Expr | None]:
    return lambda a, b: zero if zero in (a, b) else b if a is unit else a if b in (unit, a) else None


def _extreme(choose: Callable[..., Number], unit: Expr) -> Callable[[Expr, Expr], Expr | None]:
    def rule(a: Expr, b: Expr) -> Expr | None:
        if a.op == b.op == "const":
            return NAN if NAN in (a, b) else const(choose(a.data, b.data))
        return b if a is unit else a if b in (unit, a) else None

    return rule


_RULES: dict[str, Callable[..., Expr | None]] = {
    "add": _add,
    "mul": _mul,
    "pow": _pow,
    "neg": lambda a: a.args[0] if a.op == "neg" else None,
    "div": lambda a, b: a if b is ONE or a is ZERO else None,
    "and": _absorbing(ZERO, ONE),
    "or": _absorbing(ONE, ZERO),
    "not": lambda a: ONE - a if a.op == "const" else a.args[0] if a.op == "not" else None,
    "where": lambda test, a, b: a if test is ONE or a is b else b if test is ZERO else None,
    "min": _extreme(min, INF),
    "max": _extreme(max, const(-math.inf)),
    "exp": lambda a: ONE if a is ZERO else None,
    "cos": lambda a: ONE if a is ZERO else None,
    "sin": lambda a: ZERO if a is ZERO else None,
    "log": lambda a: ZERO if a is ONE else None,
    "sqrt": lambda a: a if a is ZERO or a is ONE else None,
}
