"""Agents that must end on targets, and whose choices are coupled: control by inference.

Wiegerinck, van den Broek and Kappen (2006); van den Broek, Wiegerinck and Kappen (2008).
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from ocdsl.derive.structure import Feature, features
from ocdsl.methods.method import ControllerOptions, Method, Planner, Planning, Run, option
from ocdsl.model.errors import ProblemError

if TYPE_CHECKING:
    from ocdsl.model.model import Model
    from ocdsl.results.solution import Solution


@dataclass(frozen=True)
class Options:
    inference: Literal["exact", "bp", "mean_field"] | None = option(
        None, "exact, bp or mean_field; if left out, exact where that is affordable, and else bp"
    )
    tol: float | None = option(None, "the relative error to aim for; 1e-6, or 0.01 with sampling", above=0)
    iterations: int | None = option(None, "the most sweeps of bp or mean_field", least=1)
    samples: int | None = option(None, "paths for each nonlinear agent and target", least=16)
    steps: int | None = option(None, "time steps, where there is no closed form", least=2)


@dataclass(frozen=True)
class PlanOptions(Options, ControllerOptions):
    pass


def _fit_agents(model: Model) -> object:
    from ocdsl.methods.agents.coordination.scope import fit

    return fit(model)


def _fit(model: Model) -> object:
    if model.time.discrete and Feature.KL in features(model):
        from ocdsl.methods.agents.factored.team import team

        return team(model)
    return _fit_agents(model)


def _solve(model: Model, options: Options, run: Run) -> Solution:
    if model.time.discrete:
        from ocdsl.methods.agents.factored import solve as factored
        from ocdsl.methods.discrete import KlOptions

        if options.samples or options.steps:
            raise ProblemError("the options 'samples' and 'steps' are for continuous time")
        given = KlOptions(inference=options.inference, tol=options.tol, iterations=options.iterations)
        return factored.solve(model, given, run)
    from ocdsl.methods.agents.coordination.solve import solve

    return solve(model, options, run)


def _planner(options: PlanOptions, run: Run) -> Planner:
    from ocdsl.methods.agents.coordination.planner import Replanner

    return Replanner(options, run)


COORDINATION = Method(
    "coordination",
    "independent agents that must each end on a target, coupled by the end cost",
    Options,
    _fit,
    _solve,
    random=True,
    planning=Planning(PlanOptions, _fit_agents, _planner, shrinks=True),
)
