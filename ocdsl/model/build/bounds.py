"""Moving plain bounds and starts out of the constraints, so that methods see one form of them."""

from dataclasses import replace
from typing import TypeVar, cast

from ocdsl.model.arrays import broadcast
from ocdsl.model.build.pieces import inverted
from ocdsl.model.conditions import Relation, relations
from ocdsl.model.expr import Expr
from ocdsl.model.graph import INF, NAN, apply, between, indices, substitute, tabulate, where
from ocdsl.model.model import Constraint, Model, Quantity, State

_Q = TypeVar("_Q", bound=Quantity)


def absorbed(model: Model) -> Model:
    quantities: dict[Expr, Quantity] = {
        q.symbol: q for q in (*model.states, *model.controls, *model.variables)
    }
    kept = []
    for constraint in model.constraints:
        changed = _as_bounds(model, constraint, quantities) or _as_start(model, constraint, quantities)
        quantities |= changed
        kept += [] if changed else [constraint]

    def updated(group: tuple[_Q, ...]) -> tuple[_Q, ...]:
        return tuple(cast(_Q, quantities[q.symbol]) for q in group)

    groups = updated(model.states), updated(model.controls), updated(model.variables)
    return replace(model, states=groups[0], controls=groups[1], variables=groups[2], constraints=tuple(kept))


def _as_bounds(
    model: Model, constraint: Constraint, quantities: dict[Expr, Quantity]
) -> dict[Expr, Quantity]:
    """The quantities with tighter sets, if bounds are all that the constraint says."""
    changed: dict[Expr, Quantity] = {}
    for relation in relations(constraint.condition) if constraint.phases is None else ():
        if relation.test.op not in ("le", "lt"):
            return {}
        is_upper = relation.test.args[1].constant
        element, limit = relation.test.args if is_upper else relation.test.args[::-1]
        if (found := _spread(relation, element, limit, INF if is_upper else -INF)) is None:
            return {}
        quantity = changed.get(found[0]) or quantities.get(found[0])
        if quantity is None or not quantity.set.real or getattr(quantity, "boundary", None):
            return {}
        lower = quantity.set.lower if is_upper else apply("max", quantity.set.lower, found[1])
        upper = apply("min", quantity.set.upper, found[1]) if is_upper else quantity.set.upper
        start = getattr(quantity, "start", None)
        inside = [between(start, lower, upper)] if isinstance(start, Expr) and start.constant else []
        if not all(model.value(test).all() for test in (apply("le", lower, upper), *inside)):
            return {}  # left for a method to report as infeasible, at the constraint's line
        span = quantity.set.span if model.bounded(quantity) else constraint.span
        changed[found[0]] = replace(quantity, set=replace(quantity.set, lower=lower, upper=upper, span=span))
    return changed


def _as_start(model: Model, constraint: Constraint, quantities: dict[Expr, Quantity]) -> dict[Expr, Quantity]:
    """The states with their starts, if the constraint fixes free ones completely and says no more."""
    starts: dict[Expr, Expr] = {}
    for relation in relations(constraint.condition):
        sides = sorted(relation.test.args, key=lambda side: side.constant)
        if relation.test.op != "eq" or sides[0].op != "initial":
            return {}
        if (found := _spread(relation, sides[0].args[0], sides[1], NAN)) is None:
            return {}
        state, earlier = quantities.get(found[0]), starts.get(found[0], broadcast(NAN, found[0].shape))
        if not isinstance(state, State) or state.start is not None:
            return {}
        given = apply("eq", found[1], found[1])
        if model.value(apply("and", given, apply("eq", earlier, earlier))).any():
            return {}
        starts[found[0]] = where(given, found[1], earlier) if found[0] in starts else found[1]
    if not all(
        model.value(between(s, quantities[x].set.lower, quantities[x].set.upper)).all()
        for x, s in starts.items()
    ):
        return {}
    return {x: replace(cast(State, quantities[x]), start=start) for x, start in starts.items()}


def _spread(relation: Relation, element: Expr, value: Expr, elsewhere: Expr) -> tuple[Expr, Expr] | None:
    """If `element` is simply of a symbol: that, and an array with `value` where the relation binds it."""
    symbol, *position = element.args if element.op == "get" else (element,)
    if symbol.op != "symbol" or not all(e.constant for e in (value, relation.guard, *position)):
        return None
    at = indices(symbol.shape)
    solved, test = inverted(at, position)
    if len(solved) < len(relation.over):
        return None
    return symbol, tabulate(
        at, substitute(where(apply("and", test, relation.guard), value, elsewhere), solved)
    )
