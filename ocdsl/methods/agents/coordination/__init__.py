"""Agents that must end on targets, and whose choices are coupled: control by inference.

Wiegerinck, van den Broek and Kappen (2006); van den Broek, Wiegerinck and Kappen (2008).
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from ocdsl.methods.method import ControllerOptions, Method, Planner, Planning, Run, option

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


def _solve(model: Model, options: Options, run: Run) -> Solution:
    from ocdsl.methods.agents.coordination.solve import solve

    return solve(model, options, run)


def _planner(options: PlanOptions, run: Run) -> Planner:
    from ocdsl.methods.agents.coordination.planner import Replanner

    return Replanner(options, run)


COORDINATION = Method(
    "coordination",
    "independent agents that must each end on a target, coupled by the end cost",
    Options,
    _fit_agents,
    _solve,
    random=True,
    planning=Planning(PlanOptions, _fit_agents, _planner),
)
