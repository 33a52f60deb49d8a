"""Distributions, and the checks on their arguments."""

from collections.abc import Callable

import numpy as np

from ocdsl.model.arrays import broadcast
from ocdsl.model.build.context import Context, Extent, Mistake, Scope, shape_words
from ocdsl.model.build.expressions import Reader
from ocdsl.model.errors import suggestion
from ocdsl.model.expr import Array, Expr, Kind, Shape
from ocdsl.model.graph import ONE, gathered, get, index, indices, tabulate
from ocdsl.model.model import Distribution
from ocdsl_grammar import tree

_Rule = tuple[Callable[[Array], np.typing.NDArray[np.bool_]], str]
_FINITE: _Rule = (np.isfinite, "finite")
_NOT_NEGATIVE: _Rule = (lambda a: (a >= 0) & np.isfinite(a), "zero or more")
_POSITIVE: _Rule = (lambda a: (a > 0) & np.isfinite(a), "positive")
_PROBABILITY: _Rule = (lambda a: (a >= 0) & (a <= 1), "between 0 and 1")
_COUNT: _Rule = (lambda a: (a >= 0) & (a == np.floor(a)) & np.isfinite(a), "a whole number, zero or more")

_LAWS: dict[str, dict[str, _Rule]] = {
    "normal": {"mean": _FINITE, "sd": _NOT_NEGATIVE},
    "uniform": {"a": _FINITE, "b": _FINITE},
    "bernoulli": {"p": _PROBABILITY},
    "binomial": {"n": _COUNT, "p": _PROBABILITY},
    "poisson": {"rate": _NOT_NEGATIVE},
    "beta": {"a": _POSITIVE, "b": _POSITIVE},
    "choice": {"values": _FINITE, "probabilities": _PROBABILITY},
    "wiener": {"variance": _NOT_NEGATIVE},
}


def read_law(
    read: Reader,
    node: tree.Expression,
    shape: Shape,
    kinds: tuple[Kind, ...],
    *,
    wiener: bool,
    scope: Scope = Scope(),
) -> Distribution:
    """The law of a quantity of this shape, whose arguments may hold symbols of these kinds."""
    call = _call(node, wiener)
    name, context = call.function.id, read.context
    arguments = [
        context.restrict(_argument(read, written, scope), written, f"'{name}' here", *kinds)
        for written in call.arguments
    ]
    if name == "choice":
        arguments = _outcomes(call, arguments, shape)
    elif name == "wiener" and arguments and len(shape) == 1 and arguments[0].shape == shape * 2:
        _check_covariance(context, call, arguments[0])
        return Distribution(name, tuple(arguments), node.span)
    else:
        arguments = [_fitted(w, a, shape) for w, a in zip(call.arguments, arguments, strict=True)]
        arguments = arguments or [broadcast(ONE, shape)]
    if not scope.uncertain:
        _check_values(context, call, arguments)
    return Distribution(name, tuple(arguments), node.span)


def extent(context: Context, law: Distribution) -> Extent | None:
    """The range of a law that gives only whole numbers."""
    if law.name == "choice":
        values = context.value(law.arguments[0]) if law.arguments[0].constant else None
        if values is None:
            return Extent(-np.inf, np.inf)
        return Extent(values.min(), values.max()) if (values == np.floor(values)).all() else None
    if law.name == "binomial" and law.arguments[0].constant:
        return Extent(0, context.value(law.arguments[0]).max())
    return {"bernoulli": Extent(0, 1), "binomial": Extent(0, np.inf), "poisson": Extent(0, np.inf)}.get(
        law.name
    )


def _call(node: tree.Expression, wiener: bool) -> tree.Call:
    call = tree.Call(node, (), span=node.span) if isinstance(node, tree.Name) else node
    known = [name for name in _LAWS if name != "wiener"]
    if not isinstance(call, tree.Call):
        raise Mistake(node, "this is not a distribution", "write, for example, normal(0, 1)")
    name = call.function.id
    if name not in _LAWS:
        known = ["wiener"] if wiener else known
        fix = "write normal(mean, sd)" if name.lower() in ("n", "gauss", "gaussian") and not wiener else ""
        raise Mistake(
            call.function,
            f"unknown distribution '{name}'",
            fix or suggestion(name, known, "use " + ", ".join(known)),
        )
    if wiener and name != "wiener":
        raise Mistake(
            node, "noise in continuous time is a Wiener process", "write wiener(variance per unit time)"
        )
    if name == "wiener" and not wiener:
        raise Mistake(node, "only noise in continuous time is a Wiener process", "write normal(mean, sd)")
    count = len(_LAWS[name])
    if len(call.arguments) not in ((count - 1, count) if name in ("choice", "wiener") else (count,)):
        given = len(call.arguments)
        message = f"'{name}' cannot take {given} argument{'s'[: given != 1]}"
        raise Mistake(call, message, f"write {name}({', '.join(_LAWS[name])})")
    return call


def _argument(read: Reader, node: tree.Expression, scope: Scope) -> Expr:
    """The outcomes of a choice may also be written as a set or an enum."""
    if isinstance(node, tree.Set):
        return read(tree.Array(node.items, span=node.span), scope)
    if isinstance(node, tree.Name) and node.id in read.context.enums:
        label = index(1, len(read.context.enums[node.id]))
        return gathered([label], label)
    return read(node, scope)


def _fitted(written: tree.Node, argument: Expr, shape: Shape) -> Expr:
    if argument.shape not in ((), shape):
        message = f"this is {shape_words(argument.shape)}, but the quantity is {shape_words(shape)}"
        raise Mistake(written, message, "give a scalar, or one entry an element")
    return broadcast(argument, shape)


def _outcomes(call: tree.Call, arguments: list[Expr], shape: Shape) -> list[Expr]:
    count = arguments[0].shape[-1] if arguments[0].shape else 0
    for written, argument in zip(call.arguments, arguments, strict=True):
        if not count or argument.shape not in ((count,), (*shape, count)):
            fix = f"give {count} entries, one an outcome" if count else "list the outcomes: [1, 2, 3]"
            raise Mistake(written, f"'choice' cannot take {shape_words(argument.shape)} here", fix)
    arguments = arguments if arguments[1:] else [*arguments, broadcast(ONE / count, (count,))]
    at = indices((*shape, count))
    return [tabulate(at, get(argument, *at[-len(argument.shape) :])) for argument in arguments]


def _check_values(context: Context, call: tree.Call, arguments: list[Expr]) -> None:
    name = call.function.id
    for written, argument, (role, (holds, wanted)) in zip(
        call.arguments, arguments, _LAWS[name].items(), strict=False
    ):
        values = context.value(argument) if argument.constant else np.empty(0)
        for value in values[~holds(values)][:1]:
            raise Mistake(written, f"the {role} of '{name}' cannot be {value:g}", f"it must be {wanted}")
        if role == "probabilities" and argument.constant:
            totals = np.ravel(values.sum(axis=-1))
            for total in totals[abs(totals - 1) > 1e-9][:1]:
                raise Mistake(written, f"these probabilities add up to {total:.12g}", "they must add up to 1")
    if (
        name == "uniform"
        and (width := arguments[1] - arguments[0]).constant
        and (context.value(width) < 0).any()
    ):
        raise Mistake(call, "the ends of 'uniform' are the wrong way round", "write the lower one first")


def _check_covariance(context: Context, call: tree.Call, matrix: Expr) -> None:
    if not matrix.constant:
        return
    values = context.value(matrix)
    if not np.isfinite(values).all() or abs(values - values.T).max() > 1e-12 * abs(values).max():
        raise Mistake(
            call, "a covariance matrix must be finite and symmetric", "for a gain G, write G @ dW in the SDE"
        )
    eigenvalues = np.linalg.eigvalsh(values)
    if eigenvalues[0] < -1e-12 * eigenvalues[-1]:
        message = f"this covariance matrix has the negative eigenvalue {eigenvalues[0]:.3g}"
        raise Mistake(call, message, "it must be positive semidefinite")
