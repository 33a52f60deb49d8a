"""`variational`: a Gaussian over the end state, factorised over independent parts."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from ocdsl.methods.method import ControllerOptions, Method, Planner, Planning, Run, option

if TYPE_CHECKING:
    from ocdsl.model.model import Model
    from ocdsl.results.solution import Solution

_TOL = "how near the bound must come to its minimum, relative to its size"


@dataclass(frozen=True)
class PlanOptions(ControllerOptions):
    tol: float = option(1e-6, _TOL, above=0)
    starts: int | None = option(None, "first guesses; 3 to 24 if left out, by the work of each", least=1)
    iterations: int = option(2000, "the most steps from one guess", least=1)


@dataclass(frozen=True)
class Options(PlanOptions):
    tol: float = option(1e-12, _TOL, above=0)


def _fit(model: Model) -> None:
    from ocdsl.methods.agents.variational.scope import scope

    scope(model)


def _solve(model: Model, options: Options, run: Run) -> Solution:
    from ocdsl.methods.agents.variational.answer import solve

    return solve(model, options, run)


def _planner(options: PlanOptions, run: Run) -> Planner:
    from ocdsl.methods.agents.variational.planner import VariationalPlanner

    return VariationalPlanner(options, run)


VARIATIONAL = Method(
    "variational",
    "many linear parts with a λ, coupled only by the end cost; it gives a bound",
    Options,
    _fit,
    _solve,
    figure="bound",
    planning=Planning(PlanOptions, _fit, _planner, refits=False, noisy=True, shrinks=True),
)
