"""`dp` on a problem with unknowns. Its beliefs are listed if they can be, and else put on a grid."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ocdsl.derive.belief import believing, countable
from ocdsl.derive.structure import Feature, Unfit

if TYPE_CHECKING:
    from ocdsl.methods.discrete import DpOptions
    from ocdsl.methods.method import Run
    from ocdsl.model.model import Model
    from ocdsl.results.solution import Solution


def fit(model: Model) -> object:
    if not model.time.discrete:
        raise Unfit(model.time.span, Feature.CONTINUOUS_TIME.value)
    if not countable(model):
        from ocdsl.methods.belief.on_grid import for_grid
        from ocdsl.methods.discrete import DP

        return DP.fit(for_grid(model))
    from ocdsl.methods.belief.listed import solver

    return solver(model)


def solve(model: Model, options: DpOptions, run: Run) -> Solution:
    from ocdsl.methods.belief.sunk import with_sunk

    if countable(model):
        from ocdsl.methods.belief import listed

        solution = listed.solve(model, options, run)
    else:
        from ocdsl.methods.belief.on_grid import for_grid
        from ocdsl.methods.discrete import DP

        solution = DP.solve(for_grid(model), options, run)
    return with_sunk(model, believing(model).sunk, solution)
