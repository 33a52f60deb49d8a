"""Checks that need only the params' values: faults in constants, and indices out of range."""

import math
from collections.abc import Sequence

import numpy as np

from ocdsl.model.arrays import reduce_all
from ocdsl.model.build.context import Context, Extent, Mistake, NeedsConstant, Scope, shape_words
from ocdsl.model.expr import CONDITIONS, REDUCTIONS, Expr, postorder
from ocdsl.model.graph import INF, NAN, ONE, ZERO, apply, between, combine, const, index, substitute
from ocdsl_grammar import tree


def happens(context: Context, scope: Scope, fault: Expr) -> bool:
    """Whether a constant condition holds anywhere that is sure to be evaluated."""
    return not scope.uncertain and bool(
        context.value(apply("and", scope.guard, reduce_all("any", fault))).any()
    )


def checked(context: Context, scope: Scope, at: tree.Node, op: str, result: Expr, *args: Expr) -> Expr:
    """The result of an operation, unless it divides by zero, overflows or is undefined."""
    if op == "div" and args[1].constant and happens(context, scope, apply("eq", args[1], 0)):
        raise Mistake(at, "division by zero", "the divisor is 0 with these params")
    if not result.constant or (result.op == "const" and result.data == result.data):
        return result
    if np.isfinite(context.value(result)).all():
        return result

    def all_arguments(test: str, limit: Expr) -> Expr:
        return combine("and", [ONE, *(reduce_all("all", apply(test, apply("abs", a), limit)) for a in args)])

    if happens(context, scope, apply("and", apply("ne", result, result), all_arguments("le", INF))):
        raise Mistake(at, f"'{context.quote(at)}' is undefined", "it is not a real number with these params")
    infinite = apply("and", apply("eq", apply("abs", result), INF), all_arguments("lt", INF))
    if op not in ("log", "load") and happens(context, scope, infinite):
        if op == "pow" and not context.value(args[0]).all():
            raise Mistake(at, "division by zero", "0 is raised to a negative power")
        raise Mistake(at, f"'{context.quote(at)}' overflows", "the largest number is about 1.8e308")
    return result


def whole_number(context: Context, value: Expr, at: tree.Node, what: str) -> int:
    whole = whole_numbers(context, value, at, what)
    if whole.op != "const":
        raise NeedsConstant(at, whole.free)
    return int(whole.data)


def whole_numbers(context: Context, value: Expr, at: tree.Node, what: str, scope: Scope = Scope()) -> Expr:
    """An integer that params and loop indices decide, with the scalar params put in."""
    context.restrict(value, at, what)
    if value.shape:
        raise Mistake(at, f"{what} must be one number, not {shape_words(value.shape)}", "pick one element")
    if value.free:
        scalars = {s: const(float(context.value(s))) for s in value.symbols if not s.shape}
        value = substitute(value, scalars) if scalars else value
        if not happens(context, scope, apply("ne", value, apply("floor", value))):
            return value
        raise Mistake(at, f"{what} must be a whole number", "use floor(…)")
    number = float(context.value(value))
    if not math.isfinite(number) or abs(number - round(number)) > 1e-12 * max(1, abs(number)):
        fix = "use floor(…)" if math.isfinite(number) else "give a finite one"
        raise Mistake(at, f"{what} must be a whole number, but it is {number:g}", fix)
    return const(round(number))


def position(context: Context, scope: Scope, at: tree.Node, value: Expr, length: int) -> tuple[Expr, Expr]:
    """An index, and the condition under which it is in range, where that has to wait for the path."""
    if value.constant:
        value = whole_numbers(context, value, at, "an index", scope)
        inside = between(value, 1, length)
        if inside is not ONE and not context.value(inside).all():
            _refuse_outside(context, scope, at, value, length)
            return value, inside if scope.uncertain else ONE
        return value, ONE
    extent = _extent(context, value)
    if extent is None:
        raise Mistake(at, f"the index '{context.quote(at)}' is not a whole number", "use floor(…), or interp")
    if extent.least >= 1 and extent.greatest <= length:
        return value, ONE
    t = context.horizon.symbol if context.horizon else ZERO
    steps = context.extents.get(t)
    if scope.every_step and steps and steps.greatest - steps.least < 1e6:
        at_each_step = substitute(value, {t: index(int(steps.least), int(steps.greatest) - 1)})
        if at_each_step.constant:
            _refuse_outside(context, scope, at, at_each_step, length)
    return value, between(value, 1, length)


def _refuse_outside(context: Context, scope: Scope, at: tree.Node, value: Expr, length: int) -> None:
    outside = apply("and", scope.guard, apply("not", between(value, 1, length)))
    if happens(context, scope, outside):
        culprit = context.value(apply("where", outside, value, math.nan))
        number = culprit[~np.isnan(culprit)][0]
        fix = "indices start at 1" if number < 1 else f"the last index is {length}"
        subject = "index" if value.op == "const" else f"'{context.quote(at)}' reaches {number:g}, and index"
        raise Mistake(at, f"{subject} {number:g} is out of range 1..{length}", fix)


def _extent(context: Context, value: Expr) -> Extent | None:
    """Bounds on an expression that is sure to be a whole number."""
    known: dict[Expr, Extent | None] = {}
    for e in postorder(value, children=lambda e: () if e.constant else e.args):
        if e.constant:
            numbers = context.value(e)
            whole = numbers.size and (numbers == np.floor(numbers)).all()
            known[e] = Extent(numbers.min(), numbers.max()) if whole else None
        elif e.op == "symbol":
            known[e] = context.extents.get(e)
        else:
            values = [arg for arg in e.args[1:] if arg is not NAN] if e.op == "where" else e.args
            known[e] = _combined(e.op, [known[arg] for arg in values])
    return known[value]


_ANY = Extent(-math.inf, math.inf)


def _combined(op: str, args: Sequence[Extent | None]) -> Extent | None:
    if op in CONDITIONS or op == "sign":
        return Extent(-1 if op == "sign" else 0, 1)
    if op in ("floor", "ceil"):
        return args[0] or _ANY
    if op == "get":
        return args[0]
    whole = [arg for arg in args if arg]
    if len(whole) < len(args):
        return None
    least, greatest = [e.least for e in whole], [e.greatest for e in whole]
    if op in ("where", "stack", "tabulate", "least", "greatest"):
        return Extent(min(least), max(greatest))
    if op in ("add", "min", "max"):
        fold = math.fsum if op == "add" else min if op == "min" else max
        return Extent(fold(least), fold(greatest))
    if op == "neg":
        return Extent(-greatest[0], -least[0])
    if op == "mod" and least[1] > 0:
        return Extent(0, greatest[1] - 1)
    if op == "mul" and all(map(math.isfinite, least + greatest)):
        corners = [a * b for a in (least[0], greatest[0]) for b in (least[1], greatest[1])]
        return Extent(min(corners), max(corners))
    return _ANY if op in ("mul", "mod", "abs", *REDUCTIONS) or (op == "pow" and least[1] >= 0) else None
