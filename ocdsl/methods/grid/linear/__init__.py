"""Linear equations on a grid: the Bellman equation in exp(-J/λ), and the densities of a diffusion."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ocdsl.methods.grid.refinement import GridOptions
from ocdsl.methods.method import Method, Run

if TYPE_CHECKING:
    from ocdsl.model.model import Model
    from ocdsl.results.solution import Solution


def _fit(model: Model) -> object:
    from ocdsl.methods.grid.linear.scope import linear_problem

    return linear_problem(model)


def _solve(model: Model, options: GridOptions, run: Run) -> Solution:
    from ocdsl.methods.grid.linear.bellman import solve

    return solve(model, options, run)


LINEAR_BELLMAN = Method(
    "linear_bellman",
    "noisy problems of 1 to 4 states whose Bellman equation is linear",
    GridOptions,
    _fit,
    _solve,
)
