"""A model whose start and horizon are params, so that a controller can move them."""

from dataclasses import replace

import numpy as np

from ocdsl.model.expr import Array
from ocdsl.model.flat import unflatten
from ocdsl.model.functionals import bare, functionals
from ocdsl.model.graph import symbol, table
from ocdsl.model.model import Constraint, Model, Param

_START, _END = symbol("the plan's start", "param"), symbol("the plan's end", "param")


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
    condition = constraint.condition
    if not (constraint.once and condition.whole) or any(s.data.kind == "variable" for s in bare(condition)):
        return False
    return all(f.op == "initial" for f in functionals(condition))
