"""Nonlinear model-predictive control: one program, solved again from the last plan moved forward."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ocdsl.methods.method import Run
from ocdsl.methods.trajectory import failures
from ocdsl.methods.trajectory.answer import controls, last_iterate
from ocdsl.methods.trajectory.feedback.expansion import Expansion
from ocdsl.methods.trajectory.feedback.leeway import LEEWAYS, loosen
from ocdsl.methods.trajectory.feedback.parametric import Parametric, Revaluable
from ocdsl.methods.trajectory.feedback.window import windowed
from ocdsl.methods.trajectory.guess import is_defined, starts
from ocdsl.methods.trajectory.interrupts import interruptible
from ocdsl.methods.trajectory.mesh import Mesh
from ocdsl.methods.trajectory.nlp import Effort
from ocdsl.methods.trajectory.opening import first_solution
from ocdsl.methods.trajectory.path import Duals, Path
from ocdsl.methods.trajectory.scaling import Scales, measured
from ocdsl.methods.trajectory.search import TEPID, Search
from ocdsl.methods.trajectory.timeline import timeline
from ocdsl.methods.trajectory.transcription import Attempt, Transcription
from ocdsl.model.expr import Array
from ocdsl.model.model import Model
from ocdsl.results.solution import Solution, SolveError

if TYPE_CHECKING:
    from ocdsl.methods.trajectory import RecedingOptions

_MOST_HALVINGS = 8  # of the first interval
_DRIFT = 100  # the factor by which the objective's size may leave the scale that the solver was built with


class Receding:
    def __init__(self, options: RecedingOptions, run: Run) -> None:
        self._options, self._run, self._parametric = options, run, Parametric()
        self._given: tuple[Model, int] | None = None
        self._problem: Revaluable | None = None
        self._kept: Transcription | None = None
        self._last: Path | None = None
        self.diagnostics: dict[str, Any] = {}

    def plan(self) -> Solution | None:
        return self._last and self._parametric.closed(last_iterate(self._last))

    def reset(self) -> None:
        self._last, self.diagnostics = None, {}

    def step(self, model: Model, varied: Collection[str], x: Array, start: float, end: float | None) -> Array:
        self.diagnostics = {"status": "solved", "iterations": 0, "leeway": 0.0, "built": False, "warm": True}
        try:
            with interruptible(), np.errstate(all="ignore"):
                self._last = self._planned(self._formulated(model, varied, x, start, end))
        except SolveError as error:
            self.diagnostics["status"] = error.status
            error.solution = error.solution and self._parametric.closed(error.solution)
            raise
        return np.array(controls(self._last)[0])

    def _formulated(
        self, model: Model, varied: Collection[str], x: Array, start: float, end: float | None
    ) -> Revaluable:
        self._revalued = self._given != (model, len(varied))
        if self._revalued:
            self._model, new = self._parametric.opened(model, varied)
            self._given = model, len(varied)
            if new:
                self._problem = self._kept = self._last = None
        if self._problem is None:
            # Over no time at all, so that a break in time does not become an event that every plan has.
            self._problem = Revaluable(windowed(self._model, x, start, None if end is None else start))
        problem = self._problem.revalued(windowed(self._model, x, start, end))
        problem.timeline = timeline(problem.model, [], [])
        return problem

    def _planned(self, problem: Revaluable) -> Path:
        if self._last is not None and self._kept is not None:
            guess = _moved(self._last, problem, self._kept.mesh)
            if is_defined(guess) and (attempt := self._solved(guess, self._kept.scales)).converged:
                return replace(attempt.path, problem=problem)
        self.diagnostics["warm"] = False
        return self._afresh(problem)

    def _afresh(self, problem: Revaluable) -> Path:
        """As a solve begins, from the nearest state within the bounds."""
        options, inside = self._options, problem.revalued(problem.model)
        inside.start = np.clip(problem.start, problem.lower[problem.x], problem.upper[problem.x])
        search, failure = Search(inside, options.tol, options.iterations, self._run.progress), None
        try:
            first, _ = search.improved(first_solution(search, options.steps, None))
            path, scales = first.path, measured(first.path, search.scales.reach, search.scales.first)
        except SolveError as error:  # some leeway may yet save it
            failure, (path, scales) = error, next(starts(inside, options.steps))
        self.diagnostics["iterations"] += search.counts["iterations"]
        self._strict, self._kept = search.strict, None
        guess = _moved(path, problem, _mesh(path, scales, options.steps))
        if not is_defined(guess):
            raise failures.undefined(guess)
        attempt = self._solved(guess, scales)
        if not attempt.converged:
            raise failure or failures.failure(attempt)
        return replace(attempt.path, problem=problem)

    def _solved(self, guess: Path, scales: Scales) -> Attempt:
        if self._revalued or guess.problem.varies_in_time:  # a discount soon leaves nothing of the objective
            now = measured(guess, scales.z, scales.first)
            scales = scales if 1 / _DRIFT < now.objective / scales.objective < _DRIFT else now
        for leeway in LEEWAYS:
            fresh = Transcription(guess, scales)
            allowed = loosen(fresh, leeway)
            kept = self._loaded(fresh)
            attempt = kept.attempt(self._solver.solve())
            self.diagnostics["iterations"] += attempt.result.iterations
            self.diagnostics["leeway"] = allowed or 0.0
            if attempt.converged or allowed is None:
                break
        return attempt

    def _loaded(self, fresh: Transcription) -> Transcription:
        """The kept program with the starts and bounds of this one, or this one if it has another form."""
        kept, options = self._kept, self._options
        if kept is None or kept.scales is not fresh.scales or not _alike(kept, fresh):
            tolerance = float(np.clip(options.tol / 100, 1e-13, 1e-4))
            effort = Effort(
                tolerance, options.iterations, TEPID, bold=False, cautious=False, strict=self._strict
            )
            self._kept, self._solver = fresh, fresh.program.prepared(effort)
            self.diagnostics["built"] = True
            return fresh
        for name in ("unknowns", "rows"):
            old, new = getattr(kept.program, name), getattr(fresh.program, name)
            old.start, old.lower, old.upper = new.start, new.lower, new.upper
        return kept


def _alike(a: Transcription, b: Transcription) -> bool:
    fixed = [p.unknowns.lower == p.unknowns.upper for p in (a.program, b.program)]
    same_rows = a.constraint_of_row == b.constraint_of_row and np.array_equal(a.active, b.active)
    return same_rows and np.array_equal(*fixed)


def _mesh(path: Path, scales: Scales, steps: int) -> Mesh:
    """Even, but for a start that is fine enough for the fastest motion of the closed loop."""
    problem = path.problem
    if problem.discrete:
        return path.mesh
    even = Mesh.even(np.array([steps]), np.zeros(1, np.intp), int(path.mesh.degrees[0]), problem.nu)
    turn = _fastest_rate(path, scales) * path.duration / steps if path.duals else 0
    halvings = np.arange(1, 1 + min(_MOST_HALVINGS, np.ceil(np.log2(max(1, 2 * turn)))))
    return even.with_edges(np.append(even.edges, even.edges[1] / 2**halvings))


def _fastest_rate(path: Path, scales: Scales) -> float:
    """Of the states and costates, linearised at the start."""
    n, local = path.problem.nx, Expansion(path, scales).within(0, np.zeros(1))
    (a, b), hessian = np.hsplit(np.nan_to_num(local.slopes[0]), [n]), np.nan_to_num(local.hessian[0])
    inverse, cross = np.linalg.pinv(hessian[n:, n:]), hessian[n:, :n]
    a = a - b @ inverse @ cross
    matrix = np.block([[a, -b @ inverse @ b.T], [cross.T @ inverse @ cross - hessian[:n, :n], -a.T]])
    return float(abs(np.linalg.eigvals(matrix)).max(initial=0)) if np.isfinite(matrix).all() else 0.0


def _moved(plan: Path, problem: Revaluable, mesh: Mesh) -> Path:
    """A plan over the problem's horizon, with its last values held beyond its end."""
    line, old = problem.timeline, plan.mesh
    times = line.guess.copy()
    if not line.fixed[-1] and plan.times[-1] > times[0]:
        times[-1] = plan.times[-1]
    if problem.discrete and len(mesh) != (steps := round(times[-1] - times[0])):
        mesh = Mesh.even(np.array([steps]), line.phases, 1, problem.nu)
    # A plan that has been left behind, or is asked for an earlier time, still has the right shape.
    delay = times[0] - plan.times[0] if plan.times[0] <= times[0] < plan.times[-1] else 0.0

    def read(values: Array, at: Array, wanted: Array) -> Array:
        later = (delay + wanted * (times[-1] - times[0])) / (plan.duration or 1)
        columns = [np.interp(later, at, column) for column in values.T]
        return np.reshape(columns, (values.shape[1], len(wanted))).T

    x = read(plan.x, old.point_positions, mesh.point_positions)
    x[0] = problem.start
    parts = (plan.duals.costates, plan.duals.path, plan.duals.state_bounds) if plan.duals else ()
    u, *multipliers = (read(values, old.positions, mesh.positions) for values in (plan.u, *parts))
    duals = plan.duals and Duals(multipliers[0], multipliers[1], multipliers[2], plan.duals.ends)
    constants = np.clip(plan.constants, problem.lower[problem.c], problem.upper[problem.c])
    return Path(problem, mesh, times, x, u, constants, duals)
