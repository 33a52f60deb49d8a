"""Refining the grid and the quadrature, each as far as it needs, and the error that is left."""

import math
from dataclasses import dataclass, replace

import numpy as np

from ocdsl.methods.discrete.gridded.domain import Domain, Placed
from ocdsl.methods.discrete.gridded.solver import Setting, Solved, Solver
from ocdsl.methods.discrete.gridded.stage import MOST_ENTRIES
from ocdsl.model.errors import ProblemError

_FINEST, _HIGHEST = 8, 12  # halvings of the spacing, and order of the quadrature


@dataclass(frozen=True)
class Refined:
    solved: Solved
    coarser: list[Solved]  # by one level of the grid, and of the quadrature if there is one
    errors: dict[str, float]
    scale: float

    @property
    def error(self) -> float:
        return sum(self.errors.values())


def refined(solver: Solver, domain: Domain, placed: Placed) -> Refined:
    """Each error comes from two coarser solves that differ in that alone, so the two cannot cancel."""
    base, points = placed.solved.setting, solver.options.points
    known = {(0, base.order): placed.solved}
    if points and solver.stage.reals:
        base, known = (
            replace(base, grid=replace(base.grid, cells=0 * base.grid.cells + points - 1), fineness=0),
            {},
        )
        _refuse_too_large(solver, base, points)

    def setting(halvings: int, order: int) -> Setting:
        return replace(base.refined(halvings), order=order)

    def solved(halvings: int, order: int) -> Solved:
        if (halvings, order) not in known:
            known[halvings, order] = solver.solved(setting(halvings, order))
        return known[halvings, order]

    level = np.array([max(0, -base.fineness), domain.order])
    knobs = {"grid_error": np.array([1, 0])} | (
        {"quadrature_error": np.array([0, 1])} if domain.drawn else {}
    )
    while True:
        fine = solved(*level.tolist())
        series = {
            name: [solved(*(level - k * knob).tolist()) for k in range(3)] for name, knob in knobs.items()
        }
        errors = {name: remaining([each.objective for each in found]) for name, found in series.items()}
        if math.isfinite(fine.objective) and any(np.isinf(chosen.value).any() for chosen in fine.plan):
            # Nested grids can all round an infeasible region's edge to one point. So round it inwards too.
            errors["grid_error"] += 2 * abs(
                solver.solved(replace(fine.setting, hopeful=True)).objective - fine.objective
            )
        scale = max(abs(fine.objective), placed.scale)
        errors |= {"domain_error": placed.error, "search_error": fine.error}
        result = Refined(fine, [found[1] for found in series.values()], errors, scale)
        if result.error <= solver.tol * scale or not fine.converged or math.isinf(fine.objective):
            return result
        stuck, before = placed.error + (errors["grid_error"] if points else 0), level
        for name in sorted(knobs, key=lambda name: -errors[name]):
            trial = level + knobs[name]
            matters = errors[name] > max(
                solver.tol * scale / 4, stuck / 2, max(errors[k] for k in knobs) / 4 * (level is not before)
            )
            allowed = not (points and name == "grid_error") and trial[0] <= _FINEST and trial[1] <= _HIGHEST
            if matters and allowed and domain.affordable(setting(*trial.tolist())):
                level = trial
            elif matters:
                stuck += errors[name]
        if level is before:
            return result
        known = {key: each for key, each in known.items() if (level - key).sum() <= 2}


def remaining(objectives: list[float]) -> float:
    """The error of the first, which is the finest. It takes no credit for more than second order."""
    last, earlier = objectives[0] - objectives[1], objectives[1] - objectives[2]
    if not math.isfinite(last):
        return math.inf
    if not math.isfinite(earlier):
        return 4 * abs(last)
    slowness = 1 / (min(2, max(1.25, earlier / last)) - 1) if last * earlier > 0 else 1
    # The last change may be small by luck, as where a kink falls on a point.
    return max(2 * slowness * abs(last), abs(earlier) / 4, 1e-13 * abs(objectives[0]))


def _refuse_too_large(solver: Solver, setting: Setting, points: int) -> None:
    if (entries := solver.entries(setting)) > MOST_ENTRIES:
        raise ProblemError(
            f"{points} points an axis make tables of {entries:.3g} entries, of {MOST_ENTRIES:.0e} allowed"
        )
