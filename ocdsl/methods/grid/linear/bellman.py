"""The optimal cost-to-go as J = -λ log ψ, where ψ is the mean weight of the passive paths."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from scipy.ndimage import distance_transform_edt

from ocdsl.derive.structure import cost
from ocdsl.derive.temperature import linearly_solvable
from ocdsl.methods.grid.domain import lattice_for, lattice_over
from ocdsl.methods.grid.lattice import Lattice
from ocdsl.methods.grid.linear.diffusion import Diffusion, Mask
from ocdsl.methods.grid.linear.generator import chain, slope
from ocdsl.methods.grid.linear.march import BLURS, March, extrapolated
from ocdsl.methods.grid.linear.scope import LinearProblem, linear_problem
from ocdsl.methods.grid.linear.stationary import ergodic, first_exit
from ocdsl.methods.grid.refinement import GridOptions, Tables, solve_on_grids
from ocdsl.methods.method import Run
from ocdsl.model.calculus import derivative
from ocdsl.model.expr import Array
from ocdsl.model.flat import Jacobian, flatten
from ocdsl.model.graph import ZERO
from ocdsl.model.model import Model
from ocdsl.results.solution import Solution, SolveError
from ocdsl.results.tables import GridValue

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
    steps: dict[str, int] = {}

    def solver(lattice: Lattice, times: Array) -> Tables:
        # A lattice that is only wider keeps the time step, so that what changes is the effect of the edges.
        pairs = steps.setdefault(f"{lattice.spacing.prod():.9e}", int(lattice.cells.max()))
        return tables(problem, lattice, times, pairs, tick)

    solution = solve_on_grids(model, options, run, solver)
    _require_resolved(diffusion, solution)
    diagnostics = {**solution.diagnostics, "lambda": linearly_solvable(problem.model).temperature}
    notes = (*solution.notes, _TARGET_NOTE) if diffusion.targets else solution.notes
    return replace(solution, diagnostics=diagnostics, notes=notes)


@np.errstate(all="ignore")
def tables(
    problem: LinearProblem, lattice: Lattice, times: Array, pairs: int, tick: Callable[[], None]
) -> Tables:
    values, average = np.zeros((len(times), lattice.size)), None
    for share, diffusion in problem.mixture:
        (fine, rate), (coarse, rough) = (
            _logs(diffusion, lattice, times, pairs, blur, tick) for blur in BLURS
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


def _logs(
    diffusion: Diffusion, lattice: Lattice, times: Array, pairs: int, blur: int, tick: Callable[[], None]
) -> tuple[Array, float | None]:
    """log ψ at each time, and its rate of decay if the cost is an average."""
    if not diffusion.model.endless:
        return March(diffusion, lattice, blur, tick, pairs).backward(times), None
    stride = _oversampling(diffusion)
    lattice = lattice.with_cells(stride * lattice.cells)
    rates = chain(diffusion, lattice, times[0], blur)
    logs, decay = (first_exit(rates, lattice, tick), None) if diffusion.model.stop else ergodic(rates, tick)
    return logs[None, ::stride], decay


def _oversampling(diffusion: Diffusion) -> int:
    """With one state and no time, a finer grid costs little. It keeps the first, wide ones honest."""
    return 16 if diffusion.model.endless and len(diffusion.start) == 1 else 1


@np.errstate(all="ignore")
def _require_resolved(diffusion: Diffusion, solution: Solution) -> None:
    """Grids that are all much too coarse for ψ can agree with each other."""
    value = solution.cost_to_go
    assert isinstance(value, GridValue)
    steps = np.diag((value.upper - value.lower) / solution.diagnostics["points"])
    x = diffusion.start + np.vstack([0 * steps[0], steps, -steps])
    logs = diffusion.coldness * value.interpolated(np.full(len(x), value.times[0]), x, 2)
    if abs(logs - logs[0])[np.isfinite(logs)].max(initial=0) > _oversampling(diffusion) / 2:
        raise SolveError(
            "not converged", "λ is too small for the finest grid to resolve ψ; try hjb", solution
        )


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
        table = np.where(known, values.reshape(lattice.counts), np.nan)
        gradient = np.stack([slope(table, lattice, k).ravel() for k in range(table.ndim)], axis=-1)
        for end, kinds in zip((lattice.lower, lattice.upper), np.array(lattice.ends).T, strict=True):
            gradient[(lattice.points == end) & (kinds == "reflecting")] = 0
        pulled, weight = np.einsum("nij,ni->nj", self.gain(at), gradient), self.weight(at)
        weight[~(np.linalg.det(weight) > 0)] = np.nan
        controls: Array = flatten(at, self.passive) - np.linalg.solve(weight, pulled[..., None])[..., 0]
        nearest = distance_transform_edt(~known, return_distances=False, return_indices=True)
        held: Array = controls[np.ravel_multi_index(tuple(nearest), lattice.counts, "clip").ravel()]
        return held
