"""`path_integral`: J = -λ log E exp(-S/λ) over uncontrolled paths (Kappen 2005), drawn under a guide."""

from ocdsl.methods.closed_loop import simulate
from ocdsl.methods.method import Run
from ocdsl.methods.sampling import Options
from ocdsl.methods.sampling.checks import checked, searched
from ocdsl.methods.sampling.diffusion import diffusion, has_tests
from ocdsl.methods.sampling.policy import with_policy
from ocdsl.methods.sampling.rare import as_mean, weighted_by_objective
from ocdsl.methods.scouting import best_constant
from ocdsl.model.errors import ProblemError
from ocdsl.model.flat import size
from ocdsl.model.model import Model
from ocdsl.results.solution import Solution, SolveError

_MOST_SCOUTED = 1000  # states


def solve(model: Model, options: Options, run: Run) -> Solution:
    if options.walk:
        from ocdsl.methods.sampling import walk

        return walk.solve(model, options, run)
    if options.points:
        raise ProblemError("the option 'points' goes with 'walk'")
    if not model.controls:
        return _mean(model, options, run)
    search = searched(diffusion(model), options, run)
    solution = checked(search)
    if not (search.guide and search.guide.router):
        _check_against_a_constant(model, solution, search.temperature)
    return with_policy(model, solution, search, search.guide) if search.guide else solution


def _mean(model: Model, options: Options, run: Run) -> Solution:
    if options.guide and (weighted := weighted_by_objective(model)):
        try:
            return as_mean(checked(searched(weighted[0], options, run)), weighted[1])
        except SolveError as error:
            if error.solution is not None:
                raise SolveError(error.status, str(error), as_mean(error.solution, weighted[1])) from None
            # The event may well be impossible, and plain paths can at least bound its chance.
    from ocdsl.methods.sampling.expectation import mean

    solution = mean(model, options, run)
    count = solution.diagnostics["samples"]
    if count > 1 and not solution.error and model.objective and has_tests(model.objective.value):
        raise SolveError(
            "not converged",
            f"all {count:,} paths give {abs(solution.objective):g}, so the chance of anything else is below "
            f"{3 / count:.1g}, but it was not measured",
        )
    return solution


def _check_against_a_constant(model: Model, solution: Solution, temperature: float) -> None:
    """No policy costs less than the optimum. If one does, the paths have missed a far region that matters."""
    if model.endless or size(model.x) > _MOST_SCOUTED or (policy := best_constant(model)) is None:
        return
    ceiling = solution.objective - 5 * solution.error - 0.05 * (abs(solution.objective) + temperature)
    for runs, steps in ((16, 24), (1000, 400)):  # a glance, and then a proper look
        found = simulate(model, policy, runs, steps, seed=0)
        if found.violation_fraction or not found.cost + 5 * found.error * (runs > 16) < ceiling:
            return
    raise SolveError(
        "weights collapsed",
        "a constant control does better than the estimate, so the uncontrolled paths never reach the region "
        "that matters",
        solution,
    )
