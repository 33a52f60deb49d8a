"""`smoother`: the posterior and the evidence, by guided importance sampling (Ruiz and Kappen 2017).

Where the guide leaves the weights uneven, as when each observation has two readings, particles are resampled.
"""

import math
from contextlib import suppress
from dataclasses import replace

import numpy as np

from ocdsl.methods.method import Run
from ocdsl.methods.sampling import Options, SmootherOptions
from ocdsl.methods.sampling.answer import mean_path
from ocdsl.methods.sampling.checks import checked, finished, prepared
from ocdsl.methods.sampling.evidence import Evidence, posterior
from ocdsl.methods.sampling.grid import Grid
from ocdsl.methods.sampling.guide.adaptation import effective
from ocdsl.methods.sampling.guide.guide import Guide
from ocdsl.methods.sampling.resampling import ISLANDS, Islands, most_particles, resample
from ocdsl.methods.sampling.samplers import recorded, starts
from ocdsl.methods.sampling.search import Search
from ocdsl.model.flat import flatten, unflatten
from ocdsl.model.model import Model
from ocdsl.results.solution import Solution, SolveError

_UNEVEN = 0.03  # a guide's effective fraction
_FIRST_PARTICLES, _FEWEST_ISLANDS = 1024, 8  # the latter effective


def solve(model: Model, options: SmootherOptions, run: Run) -> Solution:
    built = posterior(model)
    shared = Options(**{name: value for name, value in vars(options).items() if name != "resample"})
    plain = prepared(built, replace(shared, guide=None), run)
    if options.resample:
        return _resampled(built, plain)
    free = options.resample is None and not model.endless
    search = None if free and options.guide and _is_hopeless(plain) else prepared(built, shared, run)
    if free and (search is None or _is_uneven(search.guide, _UNEVEN)):
        with suppress(SolveError):
            return _resampled(built, plain)
    search = search or prepared(built, shared, run)
    solution = checked(finished(search))
    errors = {name: sd.max(axis=0) / math.sqrt(search.estimate.ess) for name, sd in solution.sd.items()}
    return replace(solution, diagnostics={**solution.diagnostics, "trajectory_error": errors})


def _is_hopeless(search: Search) -> bool:
    """At a glance: a long search of a posterior with countless modes would be wasted."""
    terrain, start = search.diffusion.terrain, starts(search.model, 0, 1)
    glance = Guide.found(search.setting, terrain, start, search.first_grid, thorough=False)
    return _is_uneven(glance.tried(), _UNEVEN / 10)


def _is_uneven(guide: Guide | None, fraction: float) -> bool:
    return bool(
        guide and guide.trial and effective(guide.trial.weights) < fraction * len(guide.trial.weights)
    )


def _resampled(built: Evidence, search: Search) -> Solution:
    setting, options, start = search.setting, search.options, starts(built.model, 0, 1)[0]
    if built.model.endless:
        raise SolveError("unsupported", "particles are resampled only over a finite horizon")

    def sampled(grid: Grid, count: int) -> Islands:
        return resample(
            built,
            setting,
            grid,
            recorded(search.grid, setting) * (grid.steps // search.grid.steps),
            start,
            count,
        )

    grid, most = search.grid, most_particles(built, len(recorded(search.grid, setting)))
    count = min(-(-options.samples // ISLANDS) if options.samples else _FIRST_PARTICLES, most)
    goal, coarse = search.tol * built.scales[1], None
    if grid.paired:
        coarse, grid = sampled(grid, count), grid.finer(2)
    fine = sampled(grid, count)
    while True:
        bias = abs(fine.action - coarse.action) if coarse else 0.0
        if fine.standard_error + bias <= goal or fine.work > search.budget / 3:
            break
        if coarse and not options.steps and bias > 2 * math.hypot(fine.standard_error, coarse.standard_error):
            coarse, grid = fine, grid.finer(2)
        elif options.samples or 2 * count > most:
            break
        else:
            wanted = np.nan_to_num(((fine.standard_error * (2 if coarse else 1)) / (0.8 * goal)) ** 2, nan=4)
            count = min(int(count * np.clip(min(wanted, search.budget / fine.work), 2, 16)), most)
            coarse = coarse and sampled(replace(grid, pairs=grid.pairs // 2), count)
        fine = sampled(grid, count)
    if not (fine.action < 1e200 and (fine.weights**2).sum() * _FEWEST_ISLANDS <= 1):
        raise SolveError(
            "weights collapsed", f"even {ISLANDS * count:,} resampled particles lose the observations"
        )

    moments = np.tensordot(fine.weights, fine.moments, 1)
    first = flatten(built.model.at(unflatten(built.model.x, start)), built.process.observed)
    times = search.grid.times[recorded(search.grid, setting)]
    t, mean, sd = mean_path(built, times, np.vstack([first, moments[0]]), np.vstack([first**2, moments[1]]))
    noise = np.sqrt(np.tensordot(fine.weights**2, (fine.moments[:, 0] - moments[0]) ** 2, 1)).max(axis=0)
    error = fine.standard_error + bias
    short = f"The error is {error:.2g} at the work cap, but tol = {search.tol:g} asks for {goal:.2g}."
    solution = Solution(
        objective=fine.action,
        error=error,
        t=t,
        trajectory=mean,
        sd=sd,
        control={},
        control_error={},
        diagnostics={
            "samples": ISLANDS * count,
            "steps": grid.steps,
            "resamplings": len(times) - 1,
            "ess_fraction": 1 / (ISLANDS * (fine.weights**2).sum()),
            "standard_error": fine.standard_error,
            "step_bias": bias,
            "trajectory_error": {x.name: e for x, e in unflatten(built.model.x, noise).items()},
        },
        notes=(short,) if error > goal and not options.samples else (),
    )
    if options.tol and error > goal:
        raise SolveError("not converged", short, solution)
    return solution
