"""Methods that find one optimal path of a deterministic problem."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from ocdsl.methods.method import ControllerOptions, Method, Planner, Planning, Run, option
from ocdsl.methods.trajectory.feedback.smoothed import fit_receding
from ocdsl.methods.trajectory.fit import fit
from ocdsl.methods.trajectory.rewrites import solve_rewritten
from ocdsl.model.model import Model
from ocdsl.results.solution import Solution


@dataclass(frozen=True)
class DirectOptions:
    tol: float = option(1e-6, "the error to reach, relative to the objective", least=1e-12)
    steps: int = option(10, "intervals of the first mesh, which is then refined", least=1)
    iterations: int = option(1000, "the most IPOPT iterations on one mesh", least=1)


@dataclass(frozen=True)
class RecedingOptions(ControllerOptions):
    tol: float = option(1e-6, "how closely each plan solves its program; the mesh stays", least=1e-12)
    steps: int = option(20, "intervals of the mesh, in continuous time", least=1)
    iterations: int = option(200, "the most IPOPT iterations on one program", least=1)


def _solve_direct(model: Model, options: DirectOptions, run: Run) -> Solution:
    from ocdsl.methods.trajectory.direct import solve

    def solve_plain(plain: Model, start: Solution | None) -> Solution:
        return solve(plain, options, replace(run, start=start or run.start))

    return solve_rewritten(model, solve_plain, options.tol, run.start)


def _planner(options: RecedingOptions, run: Run) -> Planner:
    from ocdsl.methods.trajectory.feedback.receding import Receding

    return Receding(options, run)


def _sweeper(varied: Collection[str]) -> Callable[[Model, DirectOptions, Run], Solution]:
    from ocdsl.methods.trajectory.feedback.continuation import Continuation

    return Continuation(varied, _solve_direct)


DIRECT = Method(
    "direct",
    "deterministic problems, by collocation",
    DirectOptions,
    fit,
    _solve_direct,
    warm_starts=True,
    planning=Planning(RecedingOptions, fit_receding, _planner),
    sweeper=_sweeper,
    figure="local optimum",
)
