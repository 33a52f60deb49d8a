"""Linear dynamics and a quadratic cost: the Riccati equation backward, checked by the moments forward."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from ocdsl.methods.method import Method, Run, option

if TYPE_CHECKING:
    from ocdsl.model.model import Model
    from ocdsl.results.solution import Solution


@dataclass(frozen=True)
class RiccatiOptions:
    tol: float = option(1e-6, "the error allowed, relative to the objective", above=0)
    steps: int | None = option(None, "time steps of the trajectory shown; the answer is the same", least=1)


def _fit(model: "Model") -> None:
    from ocdsl.methods.riccati.scope import fit

    fit(model)


def _solve(model: "Model", options: RiccatiOptions, run: Run) -> "Solution":
    from ocdsl.methods.riccati.solve import solve

    return solve(model, options.tol, options.steps, run.progress)


RICCATI = Method("riccati", "linear dynamics with a quadratic cost", RiccatiOptions, _fit, _solve)
