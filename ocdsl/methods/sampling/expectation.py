"""A problem with nothing to choose: its objective's mean over plain paths."""

import math

import numpy as np

from ocdsl.derive.structure import Feature, Unfit
from ocdsl.methods.method import Run
from ocdsl.methods.sampling import Options
from ocdsl.methods.sampling.grid import Grid
from ocdsl.methods.simulation.batches import Engine
from ocdsl.methods.simulation.estimates import (
    MOST_STEPS,
    PILOT,
    Estimate,
    Estimator,
    first_duration,
    tail_warning,
)
from ocdsl.methods.simulation.kernel import BROKEN, UNDEFINED
from ocdsl.methods.simulation.loop import Loop, closed
from ocdsl.methods.simulation.summary import summary
from ocdsl.model.errors import ProblemError
from ocdsl.model.model import Model
from ocdsl.results.solution import Solution, SolveError

_TOL = 0.01
_FIRST, _BATCH = 2**14, 2**20  # paths: whose records give the trajectory; that are held in memory together
_MOST_WORK = 4e11  # operations


def fit(model: Model) -> Loop:
    """Raises Unfit for whatever it cannot honour."""
    if model.controls:
        raise Unfit(model.controls[0].span, f"the control '{model.controls[0].name}' is to be chosen")
    if model.objective is None:
        raise Unfit(model.time.span, Feature.NO_OBJECTIVE.value)
    loop = closed(model)
    for constraint in (c for c in model.constraints if model.source.excerpt(c.span) in loop.targets):
        raise Unfit(constraint.span, "no control is there to steer the paths to an exact target")
    return loop


class _Pool:
    """Batches of paths on one grid. Each counts by its size."""

    def __init__(self, estimator: Estimator, grid: Grid) -> None:
        self.estimator, self.grid = estimator, grid
        self.paths, self._change, self.moments = 0, 0.0, np.zeros(2)
        self._terms = np.zeros(len(self.estimator.loop.terms.labels))

    def add(self, count: int) -> Estimate:
        found = self.estimator.run(self.grid, self.paths, count)
        _check(found)
        if self.grid.paired:
            coarse = self.estimator.run(self.grid, self.paths, count, doubled=True)
            self._change += count * math.copysign(
                self.estimator.bias(found, coarse), found.cost - coarse.cost
            )
        self._terms += count * found.shares.mean(axis=0)
        self.moments += found.moments
        self.paths += count
        return found

    @property
    def terms(self) -> list[float]:
        return [float(term) for term in self._terms / self.paths]

    @property
    def noise(self) -> float:
        return math.sqrt(self.moments[0] / self.paths / max(self.paths - 1, 1))

    @property
    def bias(self) -> float:
        return abs(self._change) / self.paths


def mean(model: Model, options: Options, run: Run) -> Solution:
    loop, tol = fit(model), options.tol or _TOL
    steps = first_duration(model) if model.time.discrete else options.steps or 0
    if steps > 16 * MOST_STEPS:
        raise ProblemError(f"a path has at most {16 * MOST_STEPS:,} steps, not {steps:g}")
    if options.steps and model.time.discrete:
        raise ProblemError("the option 'steps' is for continuous time")
    engine = Engine(loop, run.seed, options.threads, np.dtype(options.precision), device=options.device)

    def goal(pilot: Estimate) -> float:
        if options.samples and not options.tol:
            return pilot.noise * math.sqrt(len(pilot.counted) / options.samples) / 2
        return _aim(tol, pilot.scale, pilot.noise * math.sqrt(len(pilot.counted))) / 3 * loop.random

    estimator = Estimator(engine, PILOT if loop.random else 1, goal, run.progress, np.empty(0))
    plan = estimator.plan(None, options.steps)
    grid, refinable = plan.grid, plan.grid.paired and loop.random and not options.steps
    while True:
        pool = _Pool(estimator, grid)
        first = pool.add(min(options.samples or _FIRST, _FIRST) if loop.random else 1)
        most = options.samples or int(_MOST_WORK / (engine.step_work * grid.steps * (1 + grid.paired / 2)))
        while True:
            aim = _aim(tol, sum(map(abs, pool.terms)), pool.noise * math.sqrt(pool.paths))
            enough = pool.noise <= 0.8 * aim and not tail_warning(pool.moments, pool.paths)
            if not loop.random or pool.paths >= most or (enough and not options.samples):
                break
            wanted = pool.paths * max((pool.noise / (0.75 * aim or math.inf)) ** 2 - 1, 0.5)
            pool.add(int(min(most if options.samples else wanted, most - pool.paths, _BATCH)))
        error = math.hypot(pool.noise, pool.bias + plan.tail)
        # The pilot has few paths, so a small bias shows only now.
        biased = error > aim and pool.bias > pool.noise and (options.tol or not options.samples)
        if not (biased and refinable and 2 * pool.paths <= most and 2 * grid.steps <= MOST_STEPS):
            break
        grid = grid.finer(4 if pool.bias > 1.2 * aim else 2)

    notes = []
    if error > aim and (options.tol or not options.samples):
        notes.append(f"The error is {error:.2g}, but tol = {tol:g} asks for {aim:.2g}.")
    if warning := tail_warning(pool.moments, pool.paths):
        notes.append(warning)
    paths = summary(loop, first, pool.bias, grid.steps)
    solution = Solution(
        objective=sum(pool.terms),
        error=error,
        t=paths.t,
        trajectory=paths.trajectory,
        control={},
        control_error={},
        terms=dict(zip(loop.terms.labels, pool.terms, strict=True)),
        sd=paths.sd if loop.random else {},
        diagnostics={
            "samples": pool.paths,
            "steps": grid.steps,
            "standard_error": pool.noise,
            "step_bias": pool.bias,
        },
        notes=tuple(notes),
    )
    if not plan.settled:
        raise SolveError("not converged", "the cost still changes as the horizon grows", solution)
    if not math.isfinite(error) or (notes and options.tol):
        raise SolveError(
            "not converged", notes[0] if notes else "the paths' costs have no finite spread", solution
        )
    return solution


def _aim(tol: float, scale: float, spread: float) -> float:
    """A mean near zero is measured against a tenth of the paths' spread."""
    return tol * max(scale, spread / 10)


def _check(found: Estimate) -> None:
    fates = found.tally.outcomes[:, 0]
    if broken := int((fates == BROKEN).sum()):
        raise SolveError(
            "infinite", f"{broken:,} of {len(fates):,} paths break a constraint or cost infinity"
        )
    if lost := int((fates == UNDEFINED).sum()):
        raise SolveError("undefined", f"{lost:,} of {len(fates):,} paths came to NaN or overflowed")
