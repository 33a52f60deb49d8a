"""Giving each declared name its value: params, lets, enums, time and the quantities' symbols."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from ocdsl.model.arrays import broadcast
from ocdsl.model.build import laws
from ocdsl.model.build.constants import whole_number
from ocdsl.model.build.context import Extent, Mistake, Scope, check_size, shape_words
from ocdsl.model.build.expressions import Reader
from ocdsl.model.build.phases import Phasing
from ocdsl.model.build.pieces import Layout, read_pieces
from ocdsl.model.expr import Array, Expr, Kind, Shape
from ocdsl.model.graph import NAN, ONE, const, symbol, table
from ocdsl.model.model import Distribution, Horizon, Param, Random, Set
from ocdsl_grammar import tree

MAX_QUANTITIES = 10**6


@dataclass
class Definitions:
    read: Reader
    phasing: Phasing
    overrides: Mapping[str, Array]
    params: dict[str, Param] = field(default_factory=dict)
    lets: dict[str, Expr] = field(default_factory=dict)
    randoms: dict[str, Random] = field(default_factory=dict)
    finite_sets: dict[str, Set] = field(default_factory=dict)
    _counts: dict[str, int] = field(default_factory=dict)

    def define(self, name: str) -> None:
        context = self.read.context
        statements = context.declared[name]
        match statements[0]:
            case tree.Param() as param:
                context.values[name] = self._param(param)
            case tree.Function() as function:
                _refuse_repeats(function.parameters)
                context.functions[name] = function
            case tree.Enum() as enum if name == enum.name.id:
                context.enums[name] = tuple(label.id for label in enum.labels)
            case tree.Enum() as enum:
                context.values[name] = const([label.id for label in enum.labels].index(name) + 1)
            case tree.Time() as time:
                context.values[name] = self._time(time)
            case tree.Assignment():
                lets = [s for s in statements if isinstance(s, tree.Assignment)]
                context.values[name] = self.lets[name] = self._let(lets)
            case tree.Declaration(keyword="noise" | "unknown"):
                self.randoms[name] = self._random([s for s in statements if isinstance(s, tree.Declaration)])
                context.values[name] = self.randoms[name].symbol
            case tree.Declaration() as declaration:
                context.values[name] = self._quantity(declaration)

    def _param(self, param: tree.Param) -> Expr:
        context, name = self.read.context, param.name.id
        definition = table(self.overrides[name]) if name in self.overrides else self.read(param.value)
        check_size(definition.shape, param)
        context.restrict(
            definition, param.value, "a param", fix=f"write 'let {name} = …' for what is not constant"
        )
        value = context.value(definition)
        if np.isnan(value).any():
            raise Mistake(param, f"'{name}' is not a number", "give it a real value")
        result = symbol(name, "param", definition.shape)
        context.value.bind(result, value)
        self.params[name] = Param(result, value, definition, param.span)
        return result

    def _time(self, time: tree.Time) -> Expr:
        context = self.read.context
        match time.over:
            case tree.Range(first, last) | tree.Array((first, last)):
                start, end = (
                    context.restrict(self.read(e), e, "the horizon", "variable") for e in (first, last)
                )
            case _:
                raise Mistake(
                    time.over, "this is not a horizon", "write [0, T] for continuous time, 0..T for discrete"
                )
        if start.shape or end.shape:
            raise Mistake(time.over, "the horizon's ends must be scalars", "pick an element")
        lower, upper = (float(context.value(e)) if e.constant else math.nan for e in (start, end))
        if lower >= upper or math.isinf(lower):
            message = f"the horizon runs from {lower:g} to {upper:g}"
            raise Mistake(time.over, message, "it must start at a finite time and end later")
        result = symbol(time.name.id, "time")
        if context.discrete:
            lower = whole_number(context, start, first, "a discrete time")
            upper = upper if upper == math.inf else whole_number(context, end, last, "a discrete time")
            start, end = (e if context.value(e) == v else const(v) for e, v in ((start, lower), (end, upper)))
            context.extents[result] = Extent(lower, upper)
        context.horizon = Horizon(result, context.discrete, start, end, time.span)
        return result

    def _let(self, statements: Sequence[tree.Assignment]) -> Expr:
        first = statements[0]
        if not first.indices and first.clause == tree.Clause():
            return self.read(first.value)
        pieces = [
            piece
            for s in statements
            for piece in read_pieces(self.read, s, None, lambda scope, _, s=s: [self.read(s.value, scope)])  # type: ignore[misc]
        ]
        shape = Layout(
            self.read.context, first.name.id, "a value", self.phasing.pieces(pieces)[0] or pieces, None
        ).shape
        arrays = []
        for number, chosen in enumerate(self.phasing.pieces(pieces)):
            layout = Layout(self.read.context, first.name.id, "a value", chosen, shape)
            if layout.missing and len(shape) < 2:
                message = f"'{layout.missing}' is given no value{self.phasing.during(number, pieces)}"
                raise Mistake(first, message, "cover every element, from 1 on")
            arrays.append(layout.array(default=broadcast(NAN, shape)))  # a table over pairs may be triangular
        return self.phasing.by_time(arrays)

    def _shape(self, declaration: tree.Declaration) -> Shape:
        shape = tuple(self.read.whole_number(length, "a length") for length in declaration.shape)
        for length, written in zip(shape, declaration.shape, strict=True):
            if length < 1:
                raise Mistake(written, f"a length cannot be {length}", "give 1 or more")
        keyword = declaration.keyword
        total = self._counts.get(keyword, 0) + math.prod(shape)
        if total > MAX_QUANTITIES:
            raise Mistake(declaration, f"there are more than 10^6 {keyword}s, the limit", "make it smaller")
        check_size(shape, declaration)
        self._counts[keyword] = total
        return shape

    def _quantity(self, declaration: tree.Declaration) -> Expr:
        context, name = self.read.context, declaration.name.id
        result = symbol(name, declaration.keyword, self._shape(declaration))
        if declaration.set is not None and not isinstance(declaration.set, tree.Array):
            values = self.finite_sets[name] = self.read.set(declaration.set, result.shape)
            fix = f"give a fixed set, and add: require {name} <= …"
            for part in (values.lower, values.upper):
                context.restrict(part, declaration.set, "a set of separate values", fix=fix)
            numbers = [context.value(e) for e in (values.lower, values.upper, values.members or ONE)]
            if all((n == np.floor(n)).all() for n in numbers):
                context.extents[result] = Extent(numbers[0].min(), numbers[1].max())
            elif values.integer:
                raise Mistake(
                    declaration.set,
                    "the ends of a range must be whole numbers",
                    "write [a, b] for an interval",
                )
        return result

    def _random(self, statements: Sequence[tree.Declaration]) -> Random:
        context, first = self.read.context, statements[0]
        wiener = first.keyword == "noise" and not context.discrete
        for statement in statements:
            for part in (statement.set, statement.value):
                if part is not None:
                    raise Mistake(
                        part,
                        f"a {first.keyword} is given by its distribution alone",
                        f"write {first.name.id} ~ …",
                    )
            if statement.law is None and not wiener:
                raise Mistake(statement, f"'{first.name.id}' has no distribution", "add one: ~ normal(0, 1)")
            if statement.clause.phases:
                raise Mistake(
                    statement.clause.phases[0],
                    "phases are for problems without noise",
                    "use 'if' on the time",
                )
        if first.clause.loops:
            shape, law = self._elementwise_law(statements, wiener)
        else:
            shape = self._shape(first)
            law = self._law(first, shape, wiener, Scope())
        result = symbol(first.name.id, "increment" if wiener else first.keyword, shape)
        if extent := laws.extent(context, law):
            context.extents[result] = extent
        return Random(result, law, first.span)

    def _law(self, declaration: tree.Declaration, shape: Shape, wiener: bool, scope: Scope) -> Distribution:
        kinds: tuple[Kind, ...] = ("time", "state", "control", "variable", "unknown")
        written = declaration.law or tree.Name("wiener", span=declaration.span)
        kinds = () if declaration.keyword == "unknown" else kinds if wiener else (*kinds, "noise")
        return laws.read_law(self.read, written, shape, kinds, wiener=wiener, scope=scope)

    def _elementwise_law(
        self, statements: Sequence[tree.Declaration], wiener: bool
    ) -> tuple[Shape, Distribution]:
        """`noise w[i] ~ normal(0, sd[i]) for i in 1..n`"""
        found: list[Distribution] = []
        pieces = []
        for statement in statements:

            def arguments(scope: Scope, _: Shape, statement: tree.Declaration = statement) -> Sequence[Expr]:
                found.append(self._law(statement, (), wiener, scope))
                if (
                    found[-1].name != found[0].name
                    or found[-1].arguments[0].shape != found[0].arguments[0].shape
                ):
                    raise Mistake(
                        statement, "the elements of a noise must have one kind of law", "declare two noises"
                    )
                return found[-1].arguments

            pieces += read_pieces(self.read, statement, None, arguments)
        layout = Layout(self.read.context, statements[0].name.id, "a distribution", pieces, None)
        shape = layout.shape[: len(statements[0].shape)]
        if layout.missing or not 0 < math.prod(shape) <= MAX_QUANTITIES:
            subject = (
                f"'{layout.missing}' has no distribution"
                if layout.missing
                else f"this is {shape_words(shape)}"
            )
            raise Mistake(statements[0], subject, "cover every element, from 1 on, and at most 10^6")
        arrays = tuple(layout.array(k) for k in range(len(found[0].arguments)))
        return shape, Distribution(found[0].name, arrays, found[0].span)


def _refuse_repeats(parameters: Sequence[tree.Name]) -> None:
    for k, parameter in enumerate(parameters):
        if parameter in parameters[:k]:
            raise Mistake(parameter, f"'{parameter.id}' is named twice", "rename one")
