"""Methods that find one optimal path of a deterministic problem."""

from dataclasses import dataclass

from ocdsl.methods.method import Method, Run, option
from ocdsl.methods.trajectory.fit import fit
from ocdsl.model.model import Model
from ocdsl.results.solution import Solution


@dataclass(frozen=True)
class DirectOptions:
    tol: float = option(1e-6, "the error to reach, relative to the objective", least=1e-12)
    steps: int = option(10, "intervals of the first mesh, which is then refined", least=1)
    iterations: int = option(1000, "the most IPOPT iterations on one mesh", least=1)


def _solve_direct(model: Model, options: DirectOptions, run: Run) -> Solution:
    from ocdsl.methods.trajectory.direct import solve

    return solve(model, options, run)


DIRECT = Method("direct", "deterministic problems, by collocation", DirectOptions, fit, _solve_direct)
