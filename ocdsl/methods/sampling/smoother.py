"""`smoother`: the posterior and the evidence, by guided importance sampling (Ruiz and Kappen 2017).

Where the guide leaves the weights uneven, as when each observation has two readings, particles are resampled.
"""

import math
from dataclasses import replace

import numpy as np

from ocdsl.methods.method import Run
from ocdsl.methods.sampling import Options, SmootherOptions
from ocdsl.methods.sampling.answer import mean_path
from ocdsl.methods.sampling.checks import checked, finished, prepared
from ocdsl.methods.sampling.evidence import Evidence, posterior
from ocdsl.methods.sampling.grid import Grid
from ocdsl.methods.sampling.guide.adaptation import effective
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
    search = prepared(built, replace(shared, guide=None) if options.resample else shared, run)
    trial = search.guide.trial if search.guide else None
    uneven = trial is not None and effective(trial.weights) < _UNEVEN * len(trial.weights)
    if options.resample or (options.resample is None and uneven and not model.endless):
        try:
            return _resampled(built, search)
        except SolveError:
            if options.resample:
                raise
    solution = checked(finished(search))
    errors = {name: sd.max(axis=0) / math.sqrt(search.estimate.ess) for name, sd in solution.sd.items()}
    return replace(solution, diagnostics={**solution.diagnostics, "trajectory_error": errors})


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
        elif options.samples or 3 * count > most:
            break
        else:
            count *= 3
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
