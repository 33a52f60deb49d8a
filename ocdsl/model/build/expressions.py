"""From an expression's syntax to its graph, with shapes checked."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Generic, TypeVar

import numpy as np

from ocdsl.model.arrays import from_rows, row
from ocdsl.model.build import constants, operators
from ocdsl.model.build.context import (
    DT,
    AlreadyReported,
    Context,
    Mistake,
    NeedsConstant,
    Scope,
    check_size,
    following,
    shape_words,
)
from ocdsl.model.build.functions import BUILT_IN, REDUCERS, Call
from ocdsl.model.build.names import referent
from ocdsl.model.expr import REDUCTIONS, Expr
from ocdsl.model.graph import (
    INF,
    NAN,
    ONE,
    PI,
    SMALL,
    ZERO,
    apply,
    between,
    combine,
    const,
    gathered,
    get,
    index,
    indices,
    reduce,
    substitute,
    table,
    tabulate,
    where,
)
from ocdsl_grammar import tree

MAX_DEPTH = 1000  # of expressions and the functions that they call, together
MAX_EXPANSIONS = 50_000
Built = TypeVar("Built")


@dataclass(frozen=True)
class Family(Generic[Built]):
    """Something built once for all values of the indices `over` at which `guard` holds."""

    over: tuple[Expr, ...]
    guard: Expr
    item: Built


class Reader:
    def __init__(self, context: Context) -> None:
        self.context = context

    def __call__(self, node: tree.Expression, scope: Scope = Scope()) -> Expr:
        self.context.expansions += scope.expanding
        if (scope.expanding and self.context.expansions > MAX_EXPANSIONS) or scope.depth > MAX_DEPTH:
            raise Mistake(node, "this expands into too much to write out", "name the shared parts with 'let'")
        value = self._read(node, scope)
        if value.shape:
            check_size((*(i.data.length for i in value.free), *value.shape), node)
        if value.op != "const":
            self.context.places.setdefault(value, []).append(node.span)
        return value

    def condition(self, node: tree.Expression, scope: Scope = Scope()) -> Expr:
        return operators.truth(self(node, scope))

    def whole_number(self, node: tree.Expression, what: str, scope: Scope = Scope()) -> int:
        return constants.whole_number(self.context, self(node, scope), node, what)

    def _read(self, node: tree.Expression, scope: Scope) -> Expr:
        match node:
            case tree.Number():
                return _number(node)
            case tree.Name():
                return self._name(node, scope)
        scope = replace(scope, depth=scope.depth + 1)
        match node:
            case tree.Unary("-", operand):
                return -self(operand, scope)
            case tree.Unary(_, operand):
                return apply("not", self.condition(operand, scope))
            case tree.Chain(operators=("and" | "or", *_)):
                return self._logic(node, scope)
            case tree.Chain():
                operands = [self(operand, scope) for operand in node.operands]
                return operators.arithmetic(self.context, scope, node, operands)
            case tree.Power():
                base, exponent = self(node.base, scope), self(node.exponent, scope)
                return operators.power(self.context, scope, node, base, exponent)
            case tree.Comparison():
                return self._comparison(node, scope)
            case tree.Conditional():
                test = self.condition(node.condition, scope)
                then = self(node.then, scope.given(test))
                otherwise = self(node.otherwise, scope.given(apply("not", test)))
                operators.match_shapes(node, test, then, otherwise)
                return where(test, then, otherwise)
            case tree.Range():
                first, last = (
                    self.whole_number(end, "a range's end", scope) for end in (node.first, node.last)
                )
                counter = index(first, last)
                return gathered([counter], counter)
            case tree.Array():
                return self._array(node, scope)
            case tree.Comprehension():
                return self._comprehension(node, scope)
            case tree.Subscript():
                return self._subscript(node, scope)
            case tree.Call():
                return self._call(node, scope)
            case tree.Set():
                raise Mistake(node, "a set is not a value", "write it after 'in', or use […] for an array")
        raise Mistake(node, "text is not a value", 'it belongs in load("file.csv")')

    def _name(self, node: tree.Name, scope: Scope) -> Expr:
        context, name = self.context, node.id
        if name in scope.names:
            return scope.names[name]
        if name in context.enums:
            raise Mistake(
                node, f"the enum '{name}' is a set, not a value", f"use a label: {context.enums[name][0]}"
            )
        if name in context.functions:
            raise Mistake(node, f"'{name}' is a function", f"call it: {name}(…)")
        base = referent(context, name)
        if base is None:
            raise AlreadyReported
        if not base:
            return {"pi": PI, "π": PI, "inf": INF}.get(name, DT)
        value = context.lookup(base)
        if base != name:
            return following(value) if value.data.kind == "state" else value
        if context.keyword(name) == "noise" and not context.discrete:
            message = f"the Wiener noise '{name}' has no value of its own, only a differential"
            raise Mistake(node, message, f"write an SDE: dx = …*dt + …*d{name}")
        return value

    def _logic(self, node: tree.Chain, scope: Scope) -> Expr:
        op = node.operators[0]
        result = self.condition(node.operands[0], scope)
        for operand in node.operands[1:]:
            test = self.condition(operand, scope.given(result if op == "and" else apply("not", result)))
            operators.match_shapes(node, result, test)
            result = apply(op, result, test)
        return result

    def _comparison(self, node: tree.Comparison, scope: Scope) -> Expr:
        tests, left = [], self(node.operands[0], scope)
        for op, operand in zip(node.operators, node.operands[1:], strict=True):
            if op == "in":
                tests.append(
                    operators.contains(self.context, node, self.set(operand, left.shape, scope), left)
                )
            else:
                right = self(operand, scope)
                tests.append(operators.compare(self.context, node, op, left, right))
                left = right
        operators.match_shapes(node, *tests)
        return combine("and", tests)

    def set(self, node: tree.Expression, shape: tuple[int, ...], scope: Scope = Scope()) -> operators.Set:
        """A set for a quantity of this shape. Its ends may depend on anything."""
        match node:
            case tree.Name(name) if name in self.context.enums and name not in scope.names:
                return operators.enum_set(node, self.context.enums[name], shape)
            case tree.Range(first, last):
                return operators.interval(node, self(first, scope), self(last, scope), shape, integer=True)
            case tree.Array((lower, upper)):
                return operators.interval(node, self(lower, scope), self(upper, scope), shape, integer=False)
            case tree.Set(items) if items:
                values = [self(item, scope) for item in items]
                listed = len(values) == 1 and values[0].shape and not isinstance(items[0], tree.Array)
                return operators.finite_set(node, values[0] if listed else self._rows(node, values), shape)
        self(node, scope)
        text = self.context.quote(node)
        if isinstance(node, tree.Name):
            fix = f"write {{{text}}} for its entries, or [{text}[1], {text}[2]] for an interval"
            raise Mistake(node, f"'{text}' as a set could be read two ways", fix)
        raise Mistake(node, f"'{text}' is not a set", "write [a, b], a..b, {a, b, c} or an enum's name")

    def _array(self, node: tree.Array, scope: Scope) -> Expr:
        if len(node.items) > SMALL and None not in (numbers := [_literal(item) for item in node.items]):
            return table(np.array(numbers))
        return self._rows(node, [self(item, scope) for item in node.items])

    def _rows(self, node: tree.Node, rows: Sequence[Expr]) -> Expr:
        if not rows:
            raise Mistake(node, "this array is empty", "give it an entry")
        for other in rows:
            if other.shape != rows[0].shape:
                message = f"the entries differ: {shape_words(rows[0].shape)} and {shape_words(other.shape)}"
                raise Mistake(node, message, "give every row the same length")
        check_size((len(rows), *rows[0].shape), node)
        return from_rows(rows)

    def _comprehension(self, node: tree.Comprehension, scope: Scope) -> Expr:
        """One axis a loop; with a filter, one axis in all."""
        if not node.bracketed:
            raise Mistake(node, "only sum, prod, min, max, any and all take 'for'", "put it in brackets: […]")
        loops, term = node.loops, node.term
        if node.condition is None and loops[1:]:
            loops, term = loops[:1], replace(node, loops=loops[1:])
        families = self.families(loops, node.condition, scope, lambda inner: self(term, inner))
        if len(families) == 1 and len(families[0].over) == 1 and families[0].guard is ONE:
            rest = indices(families[0].item.shape)
            return gathered(families[0].over + rest, get(families[0].item, *rest))
        rows = []
        for family in families:
            self.context.restrict(family.guard, node.condition or node, "the filter of an array")
            if outer := tuple(i for i in family.guard.free if i not in family.over):
                raise NeedsConstant(node, outer)
            chosen = np.argwhere(self.context.value(gathered(family.over, family.guard)))
            if len(chosen) > MAX_EXPANSIONS:
                raise Mistake(node, "this expands into too much to write out", "use the filter inside sum(…)")
            for at in chosen.tolist():
                here = {i: const(i.data.first + k) for i, k in zip(family.over, at, strict=True)}
                rows.append(substitute(family.item, here))
        return self._rows(node, rows)

    def families(
        self,
        loops: Sequence[tree.Loop],
        condition: tree.Expression | None,
        scope: Scope,
        build: Callable[[Scope], Built],
    ) -> list[Family[Built]]:
        """One family, unless something in it needs the value of an index: that loop is then written out."""
        if not loops:
            guard = ONE if condition is None else self.condition(condition, scope)
            if condition is not None and guard.shape:
                raise Mistake(
                    condition, "a filter must be one condition, not an array", "use all(…) or any(…)"
                )
            return [Family((), guard, build(scope.given(guard)))]
        i, inside = self._counter(loops[0], scope)

        def nested(value: Expr, inner: Scope) -> list[Family[Built]]:
            test = substitute(inside, {i: value})
            inner = replace(inner.given(test), names={**scope.names, loops[0].name.id: value})
            found = (
                self.families(loops[1:], condition, inner, build) if value is i or test is not ZERO else []
            )
            return [Family((i,) * (value is i) + f.over, apply("and", test, f.guard), f.item) for f in found]

        try:
            return nested(i, replace(scope, loops=(*scope.loops, i.data.length)))
        except NeedsConstant as need:
            if i not in need.indices:
                raise
        values = map(const, range(i.data.first, i.data.last + 1))
        return [family for value in values for family in nested(value, replace(scope, expanding=True))]

    def _counter(self, loop: tree.Loop, scope: Scope) -> tuple[Expr, Expr]:
        """An index over every value that the loop may take, and the condition under which it does."""
        match loop.over:
            case tree.Name(name) if name in self.context.enums:
                ends = [ONE, const(len(self.context.enums[name]))]
            case tree.Range(first, last):
                what = "a range's end"
                ends = [
                    constants.whole_numbers(self.context, self(e, scope), e, what, scope)
                    for e in (first, last)
                ]
            case _:
                self(loop.over, scope)
                raise Mistake(
                    loop.over, "a loop runs over a range or an enum", f"write {loop.name.id} in 1..n"
                )
        lowest, highest = (np.nan_to_num(self.context.value(end)) for end in ends)
        i = index(int(lowest.min(initial=2**60)), int(highest.max(initial=-(2**60))), loop.name.id)
        check_size((*scope.loops, i.data.length), loop)
        return i, between(i, *ends) if i.data.length else ZERO

    def place(self, nodes: Sequence[tree.Expression], scope: Scope) -> list[tuple[Expr, tuple[Expr, ...]]]:
        """Each subscript as a scalar, with the new index that runs along it if it is a range or a vector."""
        found = []
        for node in nodes:
            value = self(node, scope)
            if len(value.shape) > 1:
                raise Mistake(
                    node, f"an index cannot be {shape_words(value.shape)}", "use a number or a range"
                )
            along = indices(value.shape)
            found.append((get(value, *along), along))
        return found

    def _subscript(self, node: tree.Subscript, scope: Scope) -> Expr:
        array = self(node.array, scope)
        if len(node.indices) > len(array.shape):
            message = f"'{self.context.quote(node.array)}' is {shape_words(array.shape)}"
            count = len(array.shape)
            raise Mistake(node, message, f"it takes {count or 'no'} {'index' if count < 2 else 'indices'}")
        at, valid = [], ONE
        over: list[Expr] = []
        for part, (value, along), length in zip(
            node.indices, self.place(node.indices, scope), array.shape, strict=False
        ):
            value, inside = constants.position(self.context, scope, part, value, length)
            at.append(value)
            over += along
            valid = apply("and", valid, inside)
        if not over:
            return where(valid, row(array, *at), NAN)
        rest = indices(array.shape[len(at) :])
        return tabulate([*over, *rest], where(valid, get(array, *at, *rest), NAN))

    def _call(self, node: tree.Call, scope: Scope) -> Expr:
        context, name = self.context, node.function.id
        if name in context.functions and name not in scope.names:
            return self._expand(node, context.functions[name], scope)
        if name in scope.names or referent(context, name) is not None:
            value = self._name(node.function, scope)
            fix = f"write {name} alone, {name}[i] for an element, or {name}*(…) for a product"
            if value.op == "symbol" and value.mentions("state"):  # a book's x(T)
                fix = f"for a time, write initial({name}), final({name}) or at(…, {name}); else {fix}"
            if name in BUILT_IN:
                fix = f"it hides the built-in {name}; rename it"
            raise Mistake(node.function, f"'{name}' is not a function", fix)
        if name not in BUILT_IN:
            raise AlreadyReported
        match node.arguments:
            case [tree.Comprehension() as terms] if name in REDUCERS and not terms.bracketed:
                return self._reduction(REDUCERS[name], terms, scope)
        if name in ("total", "initial", "final", "at"):
            scope = replace(scope, every_step=name == "total")
        values = [self(a, scope) for a in node.arguments] if name != "load" else []
        return Call(context, scope, node, values).result()

    def _expand(self, node: tree.Call, function: tree.Function, scope: Scope) -> Expr:
        names = [parameter.id for parameter in function.parameters]
        if len(node.arguments) != len(names):
            message = f"'{function.name.id}' takes {len(names)} argument{'s'[: len(names) != 1]}"
            raise Mistake(
                node, f"{message}, not {len(node.arguments)}", f"write {function.name.id}({', '.join(names)})"
            )
        values = [self(argument, scope) for argument in node.arguments]
        key = (function.name.id, *values, scope.guard, scope.uncertain)
        if key not in self.context.calls:
            inner = replace(scope, names=dict(zip(names, values, strict=True)), expanding=True)
            self.context.calls[key] = self(function.value, inner)
        return self.context.calls[key]

    def _reduction(self, op: str, terms: tree.Comprehension, scope: Scope) -> Expr:
        read = self.condition if op in ("all", "any") else self
        step, empty = REDUCTIONS[op]
        parts = [const(empty)]
        for family in self.families(
            terms.loops, terms.condition, scope, lambda inner: read(terms.term, inner)
        ):
            rest = indices(family.item.shape)
            parts.append(
                tabulate(rest, reduce(op, family.over, where(family.guard, get(family.item, *rest), empty)))
            )
        operators.match_shapes(terms, *parts)
        return combine(step, parts)


def _number(node: tree.Number) -> Expr:
    value = float(node.text)
    if math.isinf(value):
        raise Mistake(node, "this number overflows", "the largest is about 1.8e308; write inf for infinity")
    exact = len(node.text) < 40 and 1e-100 < value < 1e100
    return const(Fraction(node.text) if exact else value)


def _literal(node: tree.Expression) -> float | None:
    match node:
        case tree.Number(text) if math.isfinite(float(text)):
            return float(text)
        case tree.Unary("-", tree.Number(text)) if math.isfinite(float(text)):
            return -float(text)
    return None
