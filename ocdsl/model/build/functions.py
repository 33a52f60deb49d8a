"""The built-in functions: what each takes, and the graph that it stands for."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ocdsl.model import arrays, lookup
from ocdsl.model.build.constants import checked, whole_number
from ocdsl.model.build.context import (
    Context,
    Extent,
    Mistake,
    NeedsConstant,
    Scope,
    check_size,
    following,
    shape_words,
)
from ocdsl.model.build.data.errors import BadData
from ocdsl.model.build.operators import match_shapes, truth
from ocdsl.model.expr import UNARY, Expr, Shape, node
from ocdsl.model.functionals import functionals
from ocdsl.model.graph import ONE, PI, ZERO, apply, combine, elementwise, index, substitute, tabulate
from ocdsl_grammar import tree

REDUCERS = {"sum": "sum", "prod": "product", "min": "least", "max": "greatest", "all": "all", "any": "any"}
_MOST_WRITTEN_OUT = {"det": 10, "inv": 20, "solve": 30}  # the order of a matrix that is not constant


@dataclass(frozen=True)
class Call:
    context: Context
    scope: Scope
    node: tree.Call
    args: list[Expr]

    @property
    def name(self) -> str:
        return self.node.function.id

    def result(self) -> Expr:
        usage, counts, build = BUILT_IN[self.name]
        if len(self.node.arguments) not in counts:
            given = len(self.node.arguments)
            raise self.mistake(
                f"cannot take {given} argument{'s'[: given != 1]}", f"write {usage.format(self.name)}"
            )
        value = build(self)
        check_size(value.shape, self.node)
        return checked(self.context, self.scope, self.node, self.name, value, *self.args)

    def mistake(self, complaint: str, fix: str) -> Mistake:
        return Mistake(self.node, f"'{self.name}' {complaint}", fix)

    def need(self, k: int, holds: bool, wanted: str) -> Expr:
        if not holds:
            message = f"'{self.name}' needs {wanted} here, not {shape_words(self.args[k].shape)}"
            raise Mistake(
                self.node.arguments[k], message, f"write {BUILT_IN[self.name][0].format(self.name)}"
            )
        return self.args[k]

    def of_rank(self, k: int, *ranks: int) -> Expr:
        wanted = " or ".join(("a scalar", "a vector", "a matrix")[rank] for rank in ranks)
        return self.need(k, len(self.args[k].shape) in ranks, wanted)

    def square(self) -> Expr:
        shape = self.args[0].shape
        matrix = self.need(0, len(shape) == 2 and shape[0] == shape[1] > 0, "a square matrix")
        if not arrays.is_deferred(matrix) and shape[0] > (most := _MOST_WRITTEN_OUT.get(self.name, shape[0])):
            raise self.mistake(f"takes at most {most} rows, unless the matrix is constant", "make it smaller")
        return matrix

    def length(self, k: int) -> int:
        length = whole_number(self.context, self.args[k], self.node.arguments[k], "a length")
        if length < 0:
            raise Mistake(self.node.arguments[k], f"a length cannot be {length}", "give a positive one")
        return length


def _elementwise(function: Callable[..., Expr]) -> Callable[[Call], Expr]:
    def build(call: Call) -> Expr:
        match_shapes(call.node, *call.args)
        return function(*call.args)

    return build


def _plain(call: Call) -> Expr:
    match_shapes(call.node, *call.args)
    return apply(call.name, *call.args)


def _reduced(call: Call) -> Expr:
    if len(call.args) > 1:
        match_shapes(call.node, *call.args)
        return combine(call.name, call.args)
    value = call.args[0]
    if not value.shape and call.name not in ("any", "all"):
        over_time = "total(…)" if call.context.discrete else "integral(…)"
        fix = (
            f"write {over_time} to add over time"
            if call.name == "sum"
            else "give it an array, or several values"
        )
        raise call.mistake("runs over the entries of an array, and this is a scalar", fix)
    return arrays.reduce_all(REDUCERS[call.name], truth(value) if call.name in ("any", "all") else value)


def _dot(call: Call) -> Expr:
    match_shapes(call.node, call.of_rank(0, 1), call.of_rank(1, 1))
    return arrays.inner(*call.args)


def _cross(call: Call) -> Expr:
    a = call.need(0, call.args[0].shape in ((2,), (3,)), "a vector of 2 or 3")
    return arrays.cross(a, call.need(1, call.args[1].shape == a.shape, shape_words(a.shape)))


def _transpose(call: Call) -> Expr:
    value = call.of_rank(0, 1, 2)
    return arrays.transpose(value) if value.shape[1:] else value


def _filled(value: Expr) -> Callable[[Call], Expr]:
    return lambda call: arrays.broadcast(value, tuple(call.length(k) for k in range(len(call.args))))


def _solve(call: Call) -> Expr:
    matrix, right = call.square(), call.of_rank(1, 1, 2)
    return arrays.solve(matrix, call.need(1, right.shape[0] == matrix.shape[0], f"{matrix.shape[0]} rows"))


def _length(call: Call) -> Expr:
    return ZERO + call.need(0, bool(call.args[0].shape), "an array").shape[0]


def _linspace(call: Call) -> Expr:
    first, last, count = call.of_rank(0, 0), call.of_rank(1, 0), call.length(2)
    k = index(1, count)
    return tabulate([k], first + (last - first) * ((k - 1) / max(1, count - 1)))


def _load(call: Call) -> Expr:
    words = [argument.value for argument in call.node.arguments if isinstance(argument, tree.Text)]
    if len(words) < len(call.node.arguments):
        raise call.mistake("takes text in quotes", 'write load("air.csv", "density")')
    try:
        return call.context.files.load(words[0], words[1] if words[1:] else None)
    except BadData as bad:
        raise Mistake(call.node, bad.message, bad.fix) from None


def _interp(call: Call) -> Expr:
    rank = len(call.args) // 2
    for k in range(rank, 2 * rank + 1):
        if call.context.restrict(call.args[k], call.node.arguments[k], "a table").free:
            raise NeedsConstant(call.node.arguments[k], call.args[k].free)
        if not np.isfinite(call.context.value(call.args[k])).all():
            raise Mistake(
                call.node.arguments[k], "a table's entries must be finite", "use a large number for inf"
            )
    axes = [call.of_rank(k, 1) for k in range(rank, 2 * rank)]
    for axis, written in zip(axes, call.node.arguments[rank:], strict=False):
        if axis.size < 2 or not (np.diff(call.context.value(axis)) > 0).all():
            raise Mistake(written, "a table's axis must have two or more increasing values", "sort the table")
    shape: Shape = tuple(axis.size for axis in axes)
    values = call.need(2 * rank, call.args[-1].shape == shape, shape_words(shape))
    match_shapes(call.node, *call.args[:rank])
    return elementwise(lambda *point: lookup.interp(point, axes, values), *call.args[:rank])


def _next(call: Call) -> Expr:
    if not call.context.discrete:
        raise call.mistake("belongs to discrete time", "write time t in 0..T, or an ODE: x' = …")
    value = call.context.restrict(call.args[0], call.node, "next(…)", "state", "time", "variable", "unknown")
    later = {
        s: following(s) if s.data.kind == "state" else s + 1
        for s in value.symbols
        if s.mentions("state", "time")
    }
    # The next value of a whole number is one too, though a step that is not allowed can leave its set.
    for state in later.keys() & call.context.extents.keys():
        call.context.extents[following(state)] = Extent(-np.inf, np.inf)
    return substitute(value, later)


def _over_time(call: Call) -> Expr:
    context, right = call.context, "total" if call.context.discrete else "integral"
    if call.name not in (right, "average"):
        raise call.mistake(f"does not belong in {context.time_kind} time", f"write {right}(…)")
    if call.name == "average" and not context.endless:
        raise call.mistake(
            "is a long-run cost, and the horizon is finite", f"end the horizon at inf, or write {right}(…)"
        )
    _forbid_differentials(call)
    return apply(call.name, call.args[0])


def _instant(call: Call) -> Expr:
    context, value = call.context, call.args[-1]
    if call.name == "final" and context.endless and not context.stops:
        raise call.mistake(
            "has no meaning: the horizon is infinite and nothing stops it", "leave it out, or add 'stop when'"
        )
    if call.name == "at":
        _check_time(call)
    if call.name == "final" and context.discrete and not context.stops:
        fix = "no control or noise is drawn at the end; move '{}' into total(…)"
        context.forbid(
            value, call.node, "final(…) cannot hold {}", fix, "time", "state", "variable", "unknown"
        )
    _forbid_differentials(call)
    return apply(call.name, *call.args)


def _forbid_differentials(call: Call) -> None:
    message = f"{call.name}(…) cannot hold {{}}"
    call.context.forbid(call.args[-1], call.node, message, "leave out '{}'", *call.context.along_path)


def _check_time(call: Call) -> None:
    written = call.node.arguments[0]
    time = call.context.restrict(call.of_rank(0, 0), written, "the time of at(…)", "variable")
    if time.free:
        raise NeedsConstant(written, time.free)
    if not call.scope.uncertain and call.context.value(call.scope.guard).any():
        call.context.check_times(time, written)


def _over_paths(call: Call) -> Expr:
    if call.name == "risk_sensitive":
        call.context.restrict(call.of_rank(0, 0), call.node.arguments[0], "the risk parameter")
        call.of_rank(1, 0)
    for inner in functionals(call.args[-1]):
        if inner.op in ("variance", "risk_sensitive"):
            raise call.mistake(f"cannot hold '{inner.op}(…)'", "that is a number for all paths together")
    call.context.forbid(
        call.args[-1],
        call.node,
        f"{call.name}(…) holds {{}} at no set time",
        "write final({})",
        "variable",
        "unknown",
    )
    return apply(call.name, *call.args)


def _kl(call: Call) -> Expr:
    if call.args[0].op != "symbol" or call.args[0].data.kind != "noise":
        raise call.mistake("takes the name of a discrete-time noise", "write kl(w), for a 'noise w ~ …'")
    return node("kl", (call.args[0],))


_ONE, _TWO, _MANY = (1,), (2,), range(1, 10**9)
BUILT_IN: dict[str, tuple[str, range | tuple[int, ...], Callable[[Call], Expr]]] = {
    **dict.fromkeys(sorted(UNARY), ("{}(x)", _ONE, _plain)),
    "atan2": ("atan2(y, x)", _TWO, _plain),
    "mod": ("mod(x, period)", _TWO, _plain),
    "clip": (
        "clip(x, lower, upper)",
        (3,),
        _elementwise(lambda x, a, b: apply("min", apply("max", x, a), b)),
    ),
    "wrap": ("wrap(angle)", _ONE, _elementwise(lambda x: apply("mod", x + PI, 2 * PI) - PI)),
    **dict.fromkeys(("min", "max"), ("{}(a, b)", _MANY, _reduced)),
    **dict.fromkeys(("sum", "prod", "any", "all"), ("{}([a, b])", _ONE, _reduced)),
    "norm": ("norm(x)", _ONE, lambda call: apply("sqrt", arrays.reduce_all("sum", call.args[0] ** 2))),
    "dot": ("dot(a, b)", _TWO, _dot),
    "cross": ("cross(a, b)", _TWO, _cross),
    "transpose": ("transpose(A)", _ONE, _transpose),
    "diag": ("diag([a, b])", _ONE, lambda call: arrays.diag(call.of_rank(0, 1, 2))),
    "eye": ("eye(n)", _ONE, lambda call: arrays.eye(call.length(0))),
    "zeros": ("zeros(n) or zeros(n, m)", _MANY, _filled(ZERO)),
    "ones": ("ones(n) or ones(n, m)", _MANY, _filled(ONE)),
    "trace": ("trace(A)", _ONE, lambda call: arrays.reduce_all("sum", arrays.diag(call.square()))),
    "det": ("det(A)", _ONE, lambda call: arrays.det(call.square())),
    "inv": ("inv(A)", _ONE, lambda call: arrays.inv(call.square())),
    "solve": ("solve(A, b)", _TWO, _solve),
    "length": ("length(x)", _ONE, _length),
    "linspace": ("linspace(first, last, count)", (3,), _linspace),
    "load": ('load("file.csv") or load("file.csv", "column")', (1, 2), _load),
    "interp": ("interp(x, xs, ys) or interp(x, y, xs, ys, Z)", (3, 5), _interp),
    "next": ("next(x)", _ONE, _next),
    **dict.fromkeys(("integral", "total", "average"), ("{}(cost)", _ONE, _over_time)),
    **dict.fromkeys(("initial", "final"), ("{}(x)", _ONE, _instant)),
    "at": ("at(time, x)", _TWO, _instant),
    "variance": ("variance(final(x))", _ONE, _over_paths),
    "risk_sensitive": ("risk_sensitive(theta, cost)", _TWO, _over_paths),
    "kl": ("kl(w)", _ONE, _kl),
}
