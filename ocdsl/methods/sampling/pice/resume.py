"""Going on from an earlier solution: from its weights if it has the same form, or else with it as teacher."""

import numpy as np

from ocdsl.methods.sampling.pice.form import Form, Params, parted
from ocdsl.methods.sampling.pice.schedule import Schedule
from ocdsl.model.arrays import entries
from ocdsl.model.errors import ProblemError
from ocdsl.model.expr import Array, Expr
from ocdsl.model.flat import size
from ocdsl.model.graph import stack
from ocdsl.model.model import Model
from ocdsl.results.formulas import Formula
from ocdsl.results.solution import Solution


def earlier_params(
    form: Form, params: Params, schedule: Schedule | None, start: Solution | None
) -> dict[Expr, Array] | None:
    if start is None:
        return None
    if schedule:
        for v in schedule.original.variables:
            if v.name not in start.variables or np.shape(start.variables[v.name]) != v.shape:
                raise ProblemError(f"the earlier solution has no '{v.name}' of this shape")
        flat = np.concatenate([np.ravel(start.variables[v.name]) for v in schedule.original.variables])
        return {form.weights[0]: schedule.clipped(flat[schedule.entries])}
    mine, theirs = form.policy(params), start.feedback
    if not isinstance(theirs, Formula) or list(map(list, theirs.nodes)) != list(map(list, mine.nodes)):
        return None
    places = {id(value): place for place, value in enumerate(mine.values)}
    own = [p for p in (*form.weights, *form.frame) if id(params[p]) in places]
    return {p: theirs.values[places[id(params[p])]] for p in own}


def teacher_of(model: Model, solution: Solution) -> tuple[list[Expr], Params]:
    """Its policy for each control, and the params in that."""
    theirs = [(name, solution.trajectory[name].shape[1:]) for name in (*solution.states, *solution.control)]
    if solution.states and theirs != [(q.name, q.shape) for q in (*model.x, *model.u)]:
        raise ProblemError("the earlier solution has other states or controls than this problem")
    if not (found := solution.feedback and solution.feedback.formula(model.time.symbol, model.x)):
        raise ProblemError(f"'{solution.method}' gives no policy that 'pice' can learn from")
    outputs, params = found
    if [e.shape for e in outputs] == [u.shape for u in model.u]:
        return outputs, params
    return parted(stack([entry for e in outputs for entry in entries(e)], (size(model.u),)), model.u), params
