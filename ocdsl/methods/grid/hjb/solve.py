"""The HJB equation on one lattice."""

from ocdsl.methods.grid.hjb.equation import equation
from ocdsl.methods.grid.hjb.marching import march
from ocdsl.methods.grid.hjb.scheme import Scheme
from ocdsl.methods.grid.lattice import Lattice
from ocdsl.methods.grid.refinement import Tables
from ocdsl.methods.method import Progress
from ocdsl.model.expr import Array
from ocdsl.model.model import Model


def solve_on(model: Model, threads: int | None, progress: Progress, lattice: Lattice, times: Array) -> Tables:
    if not model.endless:
        return march(Scheme(equation(model), lattice, lattice.ends, threads), times, progress)
    from ocdsl.methods.grid.hjb.stationary import settle  # SciPy is slow to import

    # With no end to the horizon, a path that could leave the grid might never pay again.
    ends = [[end if end == "periodic" else "reflecting" for end in pair] for pair in lattice.ends]
    return settle(Scheme(equation(model), lattice, ends, threads), times, progress)
