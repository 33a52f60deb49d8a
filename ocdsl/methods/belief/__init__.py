"""`dp` with unknowns, or with unbounded counts. What can be reached is listed, or else put on a grid."""

from ocdsl.derive.belief import believing, countable
from ocdsl.derive.structure import Feature, Unfit
from ocdsl.methods.belief import listed
from ocdsl.methods.belief.on_grid import for_grid
from ocdsl.methods.belief.sunk import with_sunk
from ocdsl.methods.discrete import DP, POLICY_ITERATION, DpOptions, IterationOptions
from ocdsl.methods.method import Run
from ocdsl.model.model import Model
from ocdsl.results.solution import Solution


def fit(model: Model) -> object:
    if not model.time.discrete:
        raise Unfit(model.time.span, Feature.CONTINUOUS_TIME.value)
    if countable(model):
        return listed.solver(model)
    return (POLICY_ITERATION if model.endless else DP).fit(for_grid(model))


def solve(model: Model, options: DpOptions, run: Run) -> Solution:
    if countable(model):
        solution = listed.solve(model, options, run)
    elif model.endless:
        solution = POLICY_ITERATION.solve(for_grid(model), IterationOptions(**vars(options)), run)
    else:
        solution = DP.solve(for_grid(model), options, run)
    return with_sunk(model, believing(model).sunk, solution)
