"""Saying why no path survives."""

import numpy as np

from ocdsl.methods.sampling.faults import source_of_nan, statements
from ocdsl.model.expr import Array, Expr
from ocdsl.model.model import Model
from ocdsl.results.solution import SolveError


def no_survivor(model: Model, plan: dict[Expr, Array], paths: int, undefined: int) -> SolveError:
    """`plan` holds the time, the states and the controls at each step of the last plan that was tried."""
    message = (
        f"no path survives from t = {plan[model.time.symbol][0]:g}: of the last that were drawn, "
        f"{paths - undefined} broke a constraint or cost infinity, and {undefined} came to NaN"
    )
    if 2 * undefined <= paths:
        return SolveError("infeasible", message)
    return SolveError("undefined", message + _culprit(model, plan))


def _culprit(model: Model, plan: dict[Expr, Array]) -> str:
    """The first expression that is NaN where the states still are numbers."""
    steps = len(plan[model.time.symbol])
    finite = np.all([np.isfinite(plan[x]).reshape(steps, -1).all(axis=1) for x in model.x], axis=0)
    point = {s: values[finite] for s, values in plan.items()}
    point |= {w: np.ones((finite.sum(), *w.shape)) for w in model.w}
    for expr, statement, _ in statements(model):
        for row in np.argwhere(np.isnan(model.at(point)(expr)))[:1, 0]:
            span = model.locate(
                source_of_nan(expr, model.at({s: v[row] for s, v in point.items()})), statement
            )
            return f"; '{model.source.excerpt(span)}' (line {span.line}) is undefined"
    return ""
