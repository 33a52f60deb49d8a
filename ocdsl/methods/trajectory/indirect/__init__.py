"""The method `pmp`: the boundary-value problem of the minimum principle, started from `direct`'s optimum."""

from dataclasses import dataclass, replace

from ocdsl.derive.structure import Unfit
from ocdsl.methods.method import Method, Run, option
from ocdsl.methods.trajectory.fit import fit_plain
from ocdsl.methods.trajectory.rewrites import solve_rewritten
from ocdsl.model.model import Model
from ocdsl.results.solution import Solution


@dataclass(frozen=True)
class PmpOptions:
    tol: float = option(1e-10, "the error to reach, relative to the objective", least=1e-12)
    steps: int = option(10, "intervals of the first mesh of `direct`, which gives the start", least=1)
    iterations: int = option(40, "the most Newton steps on one mesh", least=1)


def _fit(model: Model) -> None:
    if model.time.discrete:
        raise Unfit(model.time.span, "time is discrete")
    fit_plain(model)


def _solve(model: Model, options: PmpOptions, run: Run) -> Solution:
    from ocdsl.methods.trajectory.indirect.solve import solve

    def solve_plain(plain: Model, start: Solution | None) -> Solution:
        return solve(plain, options, replace(run, start=start or run.start))

    return solve_rewritten(model, solve_plain, options.tol)


PMP = Method(
    "pmp",
    "deterministic problems, by the minimum principle",
    PmpOptions,
    _fit,
    _solve,
    warm_starts=True,
    figure="local optimum",
)
