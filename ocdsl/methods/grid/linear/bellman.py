"""The optimal cost-to-go as J = -λ log ψ, where ψ is the mean weight of the passive paths."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from scipy.ndimage import distance_transform_edt

from ocdsl.derive.structure import cost
from ocdsl.derive.temperature import linearly_solvable
from ocdsl.methods.grid.domain import far_places, hull, lattice_for, lattice_over, reach
from ocdsl.methods.grid.lattice import Lattice
from ocdsl.methods.grid.linear.diffusion import Diffusion, Mask
from ocdsl.methods.grid.linear.march import BLURS, March, extrapolated, snapshots
from ocdsl.methods.grid.linear.motion import slope
from ocdsl.methods.grid.linear.scope import LinearProblem, linear_problem
from ocdsl.methods.grid.linear.stationary import oversampling
from ocdsl.methods.grid.refinement import MOST_STATES, GridOptions, Solver, Tables, solve_on_grids
from ocdsl.methods.method import Run
from ocdsl.model.calculus import derivative
from ocdsl.model.expr import Array
from ocdsl.model.flat import Jacobian, flatten, size, unflatten
from ocdsl.model.graph import ZERO, table
from ocdsl.model.model import Model
from ocdsl.results.solution import Solution, SolveError
from ocdsl.results.tables import GridPolicy, GridValue

# By the number of states: the typical slope of log ψ, times the grid's width, that a chain can follow.
_STEEP = {1: 150, 2: 80, 3: 60, 4: 40}
_MOST_BYTES, _WORKSPACE = 8e9, 150  # the latter in numbers a point, beside the snapshots
_PILOT_POINTS = {1: 129, 2: 33, 3: 13, 4: 9}
_TARGET_NOTE = (
    "An exact target has no finite cost. The objective is -λ log of the uncontrolled density at the targets, "
    "weighted by the costs."
)


def solve(model: Model, options: GridOptions, run: Run) -> Solution:
    problem = linear_problem(model)
    diffusion = problem.mixture[-1][1]
    tick = partial(run.progress, "solving the linear Bellman equation", 0, None)
    if diffusion.coldness < 0:
        _refuse_breakdown(diffusion, tick)
    solution = _on_grids(model, problem, options, run, tick)
    diagnostics = {**solution.diagnostics, "lambda": linearly_solvable(problem.model).temperature}
    notes = (*solution.notes, _TARGET_NOTE) if diffusion.targets else solution.notes
    return replace(solution, diagnostics=diagnostics, notes=notes)


class _Steep(Exception):
    """ψ changes too quickly for a Markov chain on any grid that is affordable."""


def _on_grids(
    model: Model, problem: LinearProblem, options: GridOptions, run: Run, tick: Callable[[], None]
) -> Solution:
    """By a Markov chain if that resolves ψ, since it is quicker and better at walls; otherwise by leaps."""
    diffusion = problem.mixture[-1][1]
    steps: dict[str, int] = {}
    solved: list[Lattice] = []

    def solver(march: type[March], lattice: Lattice, times: Array) -> Tables:
        # A lattice that is only wider keeps the time step, so that what changes is the effect of the edges.
        pairs = steps.setdefault(f"{march} {lattice.spacing.prod():.9e}", march.pairs_for(lattice))
        if (len(lattice.counts) > 2 or march is not March) and not model.endless:
            times = np.union1d(snapshots(diffusion, pairs), list(diffusion.penalties))
        if (need := 8 * lattice.size * (len(times) * (3 + 2 * size(model.u)) + _WORKSPACE)) > _MOST_BYTES:
            shape = " × ".join(map(str, lattice.counts))
            raise SolveError(
                "unsupported",
                f"{shape} points need {need / 1e9:.3g} GB; give a `domain`, or use path_integral",
            )
        found = tables(problem, lattice, times, pairs, tick, march)
        # Only a lattice that is being refined counts: the search for a domain tries far wider ones.
        refined = any(
            each.size < lattice.size
            and np.array_equal([each.lower, each.upper], [lattice.lower, lattice.upper])
            for each in solved
        )
        if march is March and refined and _is_steep(diffusion, found.values[0]):
            raise _Steep
        solved.append(lattice)
        return found

    # With four states a widened grid is too large to refine, and with a domain widening is only a test.
    fixed = len(diffusion.start) == MOST_STATES
    usual = _within(model, hull(far_places(model), reach(model, None))) if fixed else model
    try:
        solution = solve_on_grids(usual, options, run, partial(solver, March))
        if _is_resolved(diffusion, solution):
            return solution
    except SolveError as error:
        if error.status != "not converged":
            raise
    except _Steep:
        pass
    from ocdsl.methods.grid.linear.leap import Leaps, edge_error  # only these need numba

    if diffusion.targets or (fixed and not model.endless):
        usual = _piloted(model, diffusion, partial(solver, Leaps))
    solution = solve_on_grids(usual, options, run, partial(solver, Leaps))
    assert solution.error is not None
    # Refining can leave an edge beside the same point, and so miss the error of placing it.
    shift = edge_error(diffusion, solved[-2], tick)
    if not shift:
        return solution
    solution = replace(solution, error=solution.error + shift)
    if options.tol and not solution.error <= options.tol * abs(solution.objective):
        raise SolveError(
            "not converged", "the finest grid places an edge less exactly than tol asks", solution
        )
    return solution


def _piloted(model: Model, diffusion: Diffusion, solver: Solver) -> Model:
    """With a domain. Under little noise, no pilot path comes near an exact target, so the usual search fails.

    A box that holds no target gives a far higher cost, so it is trebled until the cost stops falling.
    """
    points, times = _PILOT_POINTS[len(diffusion.start)], np.linspace(*diffusion.span, 21)
    box, last = reach(model, None), np.inf
    for _ in range(12):
        lattice = lattice_over(model, points, box)
        found = solver(lattice, times)
        frame = (found.times, lattice.lower, lattice.upper, lattice.periodic.astype(float))
        value = GridValue(*frame, found.values).interpolated(times[:1], diffusion.start[None], 2)[0]
        if value > last - abs(last) / 10:
            break
        box, last = box + np.outer([-1, 1], box[1] - box[0]), value
    policy = GridPolicy(*frame, np.nan_to_num(found.controls), np.array(1.0))
    return _within(model, reach(model, policy.unflagged))


def _within(model: Model, box: Array) -> Model:
    """With the box as the domain of each state that has none."""
    lattice = lattice_over(model, _PILOT_POINTS[box.shape[1]], box)
    lower, upper = (unflatten(model.x, end) for end in (lattice.lower, lattice.upper))
    return replace(
        model, domains={x: (table(lower[x]), table(upper[x])) for x in model.x} | dict(model.domains)
    )


def _is_steep(diffusion: Diffusion, values: Array) -> bool:
    logs = diffusion.coldness * values / oversampling(diffusion)
    changes = [abs(np.diff(logs, axis=k)) * count for k, count in enumerate(logs.shape)]
    finite = [change[np.isfinite(change)] for change in changes]
    return any(len(each) and np.quantile(each, 0.75) > _STEEP[logs.ndim] for each in finite)


@np.errstate(all="ignore")
def tables(
    problem: LinearProblem,
    lattice: Lattice,
    times: Array,
    pairs: int,
    tick: Callable[[], None],
    march: type[March] = March,
) -> Tables:
    values, average = np.zeros((len(times), lattice.size)), None
    for share, diffusion in problem.mixture:
        (fine, rate), (coarse, rough) = (
            march(diffusion, lattice, blur, tick, pairs).logs(times) for blur in BLURS
        )
        values -= share * extrapolated(fine, coarse) / diffusion.coldness
        average = None if rate is None or rough is None else (2 * rate - rough) / diffusion.coldness
    values = np.where(np.isnan(values), np.inf, values)
    law = _Law(diffusion, lattice)
    controls = np.array([law(t, row) for t, row in zip(times, values, strict=True)])
    # At a hard or very steep end, the last control holds for too short a time to be interpolated.
    if times[-1] in diffusion.penalties or (
        len(times) > 1 and abs(controls[-1]).sum() > 2 * abs(controls[-2]).sum()
    ):
        controls[-1] = controls[-2]
    shape = (len(times), *lattice.counts)
    return Tables(times, values.reshape(shape), controls.reshape(*shape, -1), average)


@np.errstate(all="ignore")
def _is_resolved(diffusion: Diffusion, solution: Solution) -> bool:
    """Grids that are all much too coarse for ψ can agree with each other."""
    value = solution.cost_to_go
    assert isinstance(value, GridValue)
    steps = np.diag((value.upper - value.lower) / solution.diagnostics["points"])
    x = diffusion.start + np.vstack([0 * steps[0], steps, -steps])
    logs = diffusion.coldness * value.interpolated(np.full(len(x), value.times[0]), x, 2)
    most = oversampling(diffusion) / 2 if len(steps) < 3 else 1.5
    return bool(abs(logs - logs[0])[np.isfinite(logs)].max(initial=0) <= most)


@np.errstate(all="ignore")
def _refuse_breakdown(diffusion: Diffusion, tick: Callable[[], None]) -> None:
    """ψ is infinite if its logarithm grows ever faster as the domain widens."""
    model = replace(diffusion.model, domains={})
    usual, found = lattice_for(model, 3), []
    for scale in (1, 2, 3):
        margin = (scale - 1) * (usual.upper - usual.lower) / 2
        lattice = lattice_over(model, 256 * scale + 1, np.array([usual.lower - margin, usual.upper + margin]))
        logs = March(diffusion, lattice, 1, tick).backward(np.array(diffusion.span))[0]
        found.append(np.interp(diffusion.start[0], lattice.axes[0], logs))
    if not found[2] - found[1] <= max(1, found[1] - found[0]):
        raise SolveError("infinite", "risk breaks down: at this θ the cost is infinite under every control")


class _Law:
    """u = passive − R⁻¹ Bᵀ ∇J. A point outside has the control of the nearest point inside."""

    def __init__(self, diffusion: Diffusion, lattice: Lattice) -> None:
        self.diffusion, self.lattice, model = diffusion, lattice, diffusion.model
        parts = cost(model)
        running = parts.running if parts.average is ZERO else parts.average
        self.gain = Jacobian([state.dynamics[0].rate for state in model.states], model.u)
        self.weight = Jacobian([derivative(running, u) for u in model.u], model.u)
        self.passive = [linearly_solvable(model).passive[u] for u in model.u]

    def __call__(self, t: float, values: Array) -> Array:
        lattice = self.lattice
        at = self.diffusion.at(t, lattice.points)
        known: Mask = (self.diffusion.inside(at) & np.isfinite(values)).reshape(lattice.counts)
        masked = np.where(known, values.reshape(lattice.counts), np.nan)
        gradient = np.stack([slope(masked, lattice, k).ravel() for k in range(known.ndim)], axis=-1)
        for end, kinds in zip((lattice.lower, lattice.upper), np.array(lattice.ends).T, strict=True):
            gradient[(lattice.points == end) & (kinds == "reflecting")] = 0
        pulled, weight = np.einsum("nij,ni->nj", self.gain(at), gradient), self.weight(at)
        weight[~(np.linalg.det(weight) > 0)] = np.nan
        controls: Array = flatten(at, self.passive) - np.linalg.solve(weight, pulled[..., None])[..., 0]
        nearest = distance_transform_edt(~known, return_distances=False, return_indices=True)
        held: Array = controls[np.ravel_multi_index(tuple(nearest), lattice.counts, "clip").ravel()]
        return held
