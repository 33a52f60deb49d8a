"""From a solver to a checked Solution."""

import math

import numpy as np

from ocdsl.methods.closed_loop import standard_error
from ocdsl.methods.discrete.gridded.domain import Domain, infeasible
from ocdsl.methods.discrete.gridded.paths import Paths
from ocdsl.methods.discrete.gridded.policy import Policy
from ocdsl.methods.discrete.gridded.quadrature import reach
from ocdsl.methods.discrete.gridded.refinement import Refined, refined
from ocdsl.methods.discrete.gridded.solver import Solved, Solver
from ocdsl.methods.grid.refinement import judged
from ocdsl.methods.grid.simulated import reconciled
from ocdsl.model.expr import Array
from ocdsl.model.flat import by_name
from ocdsl.results.solution import Deferred, Solution, SolveError

_SIMULATED, _LONGEST, _SHOWN_STEPS = 2e5, 3000, 100  # the first in steps over all the runs


def answer(solver: Solver) -> Solution:
    with np.errstate(all="ignore"):
        domain = Domain(solver)
        found = refined(solver, domain, domain.placed())
        if found.solved.objective == np.inf:
            raise infeasible(solver.stage)
        solution = _solution(solver, domain, found)
    if not found.solved.converged:
        stage = solver.stage
        hint = "; the total may have no end, so discount it, or use `average`"
        message = f"after {found.solved.iterations:,} iterations the values on the grid still change"
        raise SolveError(
            "not converged", message + hint * (stage.discount == 1 and not stage.average), solution
        )
    return judged(solution, solver.options.tol, found.scale)


def _solution(solver: Solver, domain: Domain, found: Refined) -> Solution:
    stage, model, solved = solver.stage, solver.stage.model, found.solved
    assert model.objective is not None
    policy, steps = Policy(solver, solved), domain.steps(_LONGEST)
    runs = (
        int(np.clip(_SIMULATED / min(steps, 4 * solved.setting.horizon), 400, 20_000))
        if domain.walker.random
        else 1
    )
    solver.run.progress("simulating the policy", 0, None)
    paths = domain.walker(policy, solved.free, runs, steps, solver.run.seed)
    kept = ~paths.broken if not paths.broken.all() else paths.broken
    shown = slice(None if stage.steps else _SHOWN_STEPS + 1)
    x, u = paths.x[shown, :, kept], paths.u[shown, :, kept]
    controls = np.nansum(u, axis=2) / (~np.isnan(u)).sum(axis=2)
    if solved.first is None:
        control, control_error = controls[0], _mean_error(paths, solver, found)
    else:
        control = controls[0] = _first_control(solver, solved, solved)
        changes = [abs(control - _first_control(solver, other, solved)) for other in found.coarser]
        control_error = 2 * np.sum(changes, axis=0) + 1e-6 * abs(control) * _real(solver)
    labels = [term.label for term in model.objective.terms]
    shares = {label: paths.terms[[own == label for own in labels]].sum(axis=0)[kept] for label in labels}
    means, errors = (np.array([f(share) for share in shares.values()]) for f in (np.mean, standard_error))
    terms, term_errors = reconciled(list(shares), means, errors, solved.objective, found.error)
    grid, costs = solved.setting.grid, paths.terms.sum(axis=0)[kept]
    return Solution(
        objective=solved.objective,
        error=found.error,
        t=np.arange(len(x), dtype=float) + stage.first,
        trajectory=by_name(model.x, x.mean(axis=2)) | by_name(model.u, controls),
        sd=by_name(model.x, x.std(axis=2)) if runs > 1 else {},
        control=_labelled(solver, control) if solved.first else by_name(model.u, control),
        control_error=by_name(model.u, control_error),
        terms=terms,
        diagnostics={
            "points": list(grid.counts),
            "lower": grid.box[0],
            "upper": grid.box[1],
            "nodes": math.prod(solver.first_step(grid).quadrature.counts(solved.setting.order)),
            **({} if stage.steps else {"iterations": solved.iterations}),
            **found.errors,
            "policy_cost": float(costs.mean()),
            "policy_cost_error": standard_error(costs),
            "terms_error": term_errors,
            "violation_fraction": float(paths.broken.mean()),
        },
        notes=_notes(solver, solved, runs, len(terms)),
        feedback=Deferred(policy.feedback) if model.controls else None,
        cost_to_go=Deferred(policy.cost_to_go),
    )


def _first_control(solver: Solver, solved: Solved, fine: Solved) -> Array:
    """In the dip that the fine solve chose, so that a tie between two optima does not pass for an error."""
    assert solver.start is not None and fine.first is not None
    step, chosen = solver.first_step(solved.setting.grid), fine.first
    if solved is not fine:
        value = solved.cost(solver.start[:, None], chosen.choice[None], chosen.places[:, None])[0]
        search = solver.search(step, solved.setting, lone=True)
        chosen = search.refined(solved.cost, solver.start, chosen._replace(value=value))
    return step.values(solver.params(step, solved.setting), solver.start, chosen)[:, 0]


def _mean_error(paths: Paths, solver: Solver, found: Refined) -> Array:
    """Of the mean control over the starts."""
    own, other = paths.u[0], Policy(solver, found.coarser[0])(solver.stage.first, paths.x[0])
    asked = paths.acting[0] if paths.acting[0].any() else ~paths.acting[0]
    sampling = own[:, asked].std(axis=1) / math.sqrt(asked.sum())
    return np.asarray(sampling + 2 * abs((own - other)[:, asked].mean(axis=1)))


def _real(solver: Solver) -> Array:
    return np.array([u.set.real for u in solver.stage.model.controls for _ in range(u.symbol.size)], float)


def _labelled(solver: Solver, control: Array) -> dict[str, Array]:
    controls, named = solver.stage.model.controls, by_name(solver.stage.model.u, control)
    return named | {
        u.name: np.array(u.set.labels)[named[u.name].astype(int) - 1] for u in controls if u.set.labels
    }


def _notes(solver: Solver, solved: Solved, runs: int, terms: int) -> tuple[str, ...]:
    stage = solver.stage
    what = "The path comes" if terms < 2 else "The terms and the path come"
    notes = [f"{what} from {f'{runs:,} simulated runs' if runs > 1 else 'a simulated run'} of the policy."]
    if stage.opening.laws and stage.model.controls:
        notes.append("The start is random, so the control at the start is its mean over the starts.")
    normal = {name for name, law in stage.move.laws.items() if law.name == "normal"}
    shaken = {x for x, later in zip(stage.x, stage.move.successors, strict=True) if later.symbols & normal}
    limited = any(test.symbols & shaken for test in stage.arrival(last=True).tests[1:])
    limited |= any(test.symbols & normal for test in stage.move.tests)
    if limited and any(s.set.real and not s.boundary for s in stage.owners):
        notes.append(
            f"Constraints hold out to {reach(solved.setting.order):g} standard deviations of a normal noise."
        )
    return tuple(notes)
