"""Dynamic programming in discrete time, where some state, control, start or noise takes real values."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ocdsl.derive.structure import Feature, Unfit
from ocdsl.methods.discrete.gridded.stage import Stage, stage

if TYPE_CHECKING:
    from ocdsl.methods.discrete import DpOptions, IterationOptions
    from ocdsl.methods.method import Run
    from ocdsl.model.model import Model
    from ocdsl.results.solution import Solution


def fit(model: Model) -> Stage:
    if model.time.discrete and model.endless:
        raise Unfit(model.time.span, Feature.ENDLESS.value)
    return stage(model)


def fit_endless(model: Model) -> Stage:
    if model.time.discrete and not model.endless:
        raise Unfit(model.time.span, "the horizon is finite")
    return stage(model)


def solve(model: Model, options: DpOptions, run: Run) -> Solution:
    from ocdsl.methods.discrete.gridded.answer import answer
    from ocdsl.methods.discrete.gridded.solver import Solver

    return answer(Solver(fit(model), options, run))


def solve_endless(model: Model, options: IterationOptions, run: Run, *, evaluates: bool) -> Solution:
    from ocdsl.methods.discrete.gridded.answer import answer
    from ocdsl.methods.discrete.gridded.solver import Solver

    return answer(Solver(fit_endless(model), options, run, evaluates, options.iterations))
