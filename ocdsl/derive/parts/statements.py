"""What a model says along the path, as families of scalars. The elements in one scalar belong together."""

from collections.abc import Iterator
from dataclasses import dataclass

from ocdsl.derive.parts.summands import summands
from ocdsl.model.arrays import reduce_all
from ocdsl.model.conditions import relations
from ocdsl.model.expr import Expr
from ocdsl.model.functionals import functionals, split
from ocdsl.model.graph import ONE, apply, get, indices, reduce, where
from ocdsl.model.model import Constraint, Model
from ocdsl_grammar.diagnostics import Span


@dataclass(frozen=True)
class Family:
    over: tuple[Expr, ...]
    scalar: Expr
    span: Span
    what: str  # it completes "… ties the states together"
    # Of a cost: its functional, with the time of an `at`. Of a condition: its statement.
    source: tuple[str, Expr | None] | Constraint | None = None
    chosen: Expr | None = None  # the noise of a `kl` term, whose price is the scalar


def ending(constraint: Constraint) -> bool:
    """Whether it is a condition on the end state alone."""
    return constraint.once and all(f.op == "final" for f in functionals(constraint.condition))


def families(model: Model) -> Iterator[Family]:
    for state in model.states:
        at, (change,) = indices(state.shape), state.dynamics
        parts = (get(e, *at) for e in (state.symbol, change.rate, change.diffusion))
        yield Family(at, apply("add", *parts), change.span, f"the equation of '{state.name}'")
    for quantity in (*model.states, *model.controls):
        if quantity.set.members is not None and len(quantity.set.members.shape) > 1:
            yield Family((), reduce_all("sum", quantity.symbol), quantity.set.span, "a set of whole rows")
    for noise in model.noises:
        for argument in noise.law.arguments:
            at = indices(argument.shape)
            own, entry = get(noise.symbol, *at[: len(noise.symbol.shape)]), get(argument, *at)
            joint = noise.law.name == "wiener" and len(argument.shape) > len(noise.symbol.shape)
            scalar = entry * (own + get(noise.symbol, at[1])) if joint else own + entry
            if joint or not argument.constant:
                yield Family(at, scalar, noise.span, f"the law of '{noise.symbol.name}'")
    yield from _costs(model)
    for constraint in model.constraints:
        for relation in () if ending(constraint) else relations(constraint.condition):
            scalar = where(relation.guard, relation.test, ONE)
            yield Family(relation.over, scalar, constraint.span, "this constraint", constraint)


def _costs(model: Model) -> Iterator[Family]:
    along = "total" if model.time.discrete else "integral"
    for term in model.objective.terms if model.objective else ():
        cost = split(term.value)
        bodies: dict[tuple[str, Expr | None], Expr] = {
            (along, None): cost.running,
            ("initial", None): cost.initial,
            **{("at", time): body for time, body in cost.waypoints.items()},
        }
        for source, body in bodies.items():
            what = "the running cost" if source[0] == along else "a cost before the end"
            for summand in summands(body):
                if summand.core.op == "kl":  # the best joint law of independent parts' steps is found as one
                    price = reduce("sum", summand.over, summand.weight)
                    yield Family((), price, term.span, what, source, summand.core.args[0])
                else:
                    span = term.span if summand.core is ONE else model.locate(summand.core, term.span)
                    yield Family(summand.over, summand.term, span, what, source)
