"""A model whose start and horizon are params, so that a controller can move them."""

from dataclasses import replace

import numpy as np

from ocdsl.derive.structure import Unfit
from ocdsl.methods.trajectory.branches import selectors
from ocdsl.methods.trajectory.fit import fit_plain, path_statements
from ocdsl.methods.trajectory.rewrites import needs_rewriting
from ocdsl.model.expr import Array, Expr
from ocdsl.model.flat import unflatten
from ocdsl.model.functionals import bare, functionals
from ocdsl.model.graph import symbol, table
from ocdsl.model.model import Constraint, Model, Param

_START, _END = symbol("the plan's start", "param"), symbol("the plan's end", "param")


def fit_receding(model: Model) -> None:
    fit_plain(model)
    if model.phases:
        raise Unfit(model.phases[0].span, "a plan that moves in time would pass the ends of the phases")
    for expr, span in path_statements(model):
        for waypoint in (f for f in functionals(expr) if f.op == "at"):
            raise Unfit(model.locate(waypoint, span), "a plan that moves in time would pass the waypoint")
    if needs_rewriting(model):
        kinks = selectors(model.expressions, kinks=True)
        places = [model.places[e][0] for e in kinks if e.op in ("abs", "min", "max") and e in model.places]
        raise Unfit(min(places, default=model.time.span), "it has a kink; write a smooth form of it")


def windowed(model: Model, x: Array, start: float, end: float | None) -> Model:
    """From this state and time. What the file requires of the start alone no longer applies."""
    starts = {s: symbol(f"the measured {s.name}", "param", s.shape) for s in model.x}
    values = {starts[s]: value for s, value in unflatten(model.x, x).items()}
    values |= {_START: np.array(start), _END: np.array(start if end is None else end)}
    return replace(
        model,
        params=(
            *model.params,
            *(Param(s, value, table(value), model.time.span) for s, value in values.items()),
        ),
        time=replace(model.time, start=_START, end=model.time.end if end is None else _END),
        states=tuple(replace(state, start=starts[state.symbol]) for state in model.states),
        constraints=tuple(c for c in model.constraints if not _is_of_the_start(c)),
    )


def _is_of_the_start(constraint: Constraint) -> bool:
    condition: Expr = constraint.condition
    if not (constraint.once and condition.whole) or any(s.data.kind == "variable" for s in bare(condition)):
        return False
    return all(f.op == "initial" for f in functionals(condition))
