"""Methods that find one optimal path of a deterministic problem."""

from dataclasses import dataclass, replace

from ocdsl.methods.method import Method, Run, option
from ocdsl.methods.trajectory.fit import fit
from ocdsl.methods.trajectory.rewrites import solve_rewritten
from ocdsl.model.model import Model
from ocdsl.results.solution import Solution


@dataclass(frozen=True)
class DirectOptions:
    tol: float = option(1e-6, "the error to reach, relative to the objective", least=1e-12)
    steps: int = option(10, "intervals of the first mesh, which is then refined", least=1)
    iterations: int = option(1000, "the most IPOPT iterations on one mesh", least=1)


def _solve_direct(model: Model, options: DirectOptions, run: Run) -> Solution:
    from ocdsl.methods.trajectory.direct import solve

    def solve_plain(plain: Model, start: Solution | None) -> Solution:
        return solve(plain, options, replace(run, start=start or run.start))

    return solve_rewritten(model, solve_plain, options.tol)


DIRECT = Method(
    "direct", "deterministic problems, by collocation", DirectOptions, fit, _solve_direct, warm_starts=True
)
