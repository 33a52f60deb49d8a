"""The Hamilton-Jacobi-Bellman equation on a grid: the global optimum and its feedback, for a few states."""

from dataclasses import replace
from typing import TYPE_CHECKING

from ocdsl.derive.belief import informed
from ocdsl.methods.grid.refinement import GridOptions
from ocdsl.methods.method import Method, Run

if TYPE_CHECKING:
    from ocdsl.model.model import Model
    from ocdsl.results.solution import Solution


def _fit(model: "Model") -> None:
    from ocdsl.methods.grid.hjb.breaches import refuse_noisy_walls
    from ocdsl.methods.grid.hjb.equation import equation
    from ocdsl.methods.grid.hjb.minimiser import minimiser
    from ocdsl.methods.grid.refinement import fit_grid

    model = model if model.time.discrete else informed(model)
    fit_grid(model)
    minimiser(equation(model))
    refuse_noisy_walls(equation(model))


def _solve(model: "Model", options: GridOptions, run: Run) -> "Solution":
    from ocdsl.methods.grid.hjb.breaches import check_seen, check_start
    from ocdsl.methods.grid.hjb.equation import equation
    from ocdsl.methods.grid.hjb.solve import Solver
    from ocdsl.methods.grid.refinement import solve_on_grids
    from ocdsl.results.solution import SolveError

    model = informed(model)
    check_start(equation(model))
    solver = Solver(model, options.threads, run.progress)
    solution = solve_on_grids(model, options, run, solver)
    check_seen(equation(model), solution)
    if snapping := solver.obstacle_error():
        solution = replace(solution, error=solution.error + snapping)
        if options.tol and solution.error > options.tol * sum(map(abs, solution.terms.values())):
            raise SolveError("not converged", "a constraint's edge leaves an error above tol", solution)
    return solution


HJB = Method("hjb", "continuous time with up to four states", GridOptions, _fit, _solve)
