"""Nonlinear model-predictive control: one program, solved again from the last plan moved forward."""

from __future__ import annotations

from collections.abc import Collection
from copy import copy
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ocdsl.methods.method import Run
from ocdsl.methods.trajectory import failures
from ocdsl.methods.trajectory.answer import controls, last_iterate
from ocdsl.methods.trajectory.feedback.expansion import Expansion
from ocdsl.methods.trajectory.feedback.leeway import LEEWAYS, loosen
from ocdsl.methods.trajectory.feedback.parametric import Parametric, Revaluable
from ocdsl.methods.trajectory.feedback.smoothed import Smoothed
from ocdsl.methods.trajectory.feedback.window import windowed
from ocdsl.methods.trajectory.formulation import Formulation
from ocdsl.methods.trajectory.guess import is_defined, starts
from ocdsl.methods.trajectory.interrupts import interruptible
from ocdsl.methods.trajectory.mesh import Mesh
from ocdsl.methods.trajectory.nlp import Effort, Solver
from ocdsl.methods.trajectory.opening import first_solution
from ocdsl.methods.trajectory.path import Duals, Path
from ocdsl.methods.trajectory.rewrites.common import answered, attempt
from ocdsl.methods.trajectory.scaling import Scales, measured
from ocdsl.methods.trajectory.search import TEPID, Search
from ocdsl.methods.trajectory.timeline import timeline
from ocdsl.methods.trajectory.transcription import Attempt, Transcription
from ocdsl.model.expr import Array
from ocdsl.model.flat import by_name
from ocdsl.model.model import Model
from ocdsl.results.solution import Solution, SolveError

if TYPE_CHECKING:
    from ocdsl.methods.trajectory import RecedingOptions

_MOST_HALVINGS = 8  # of the first interval
_DRIFT = 100  # the factor by which the objective's size may leave the scale that the solver was built with


class _Built(NamedTuple):
    transcription: Transcription
    solver: Solver


class Receding:
    def __init__(self, options: RecedingOptions, run: Run) -> None:
        self._options, self._run, self._parametric = options, run, Parametric()
        self._given: tuple[Model, int] | None = None
        self._problem: Revaluable | None = None
        self._built: _Built | None = None
        self._last: Path | None = None
        self._plan: Solution | None = None
        self.diagnostics: dict[str, Any] = {}

    def plan(self) -> Solution | None:
        return self._plan

    def reset(self) -> None:
        self._last, self._plan, self.diagnostics = None, None, {}

    def step(self, model: Model, varied: Collection[str], x: Array, start: float, end: float | None) -> Array:
        self.diagnostics = {"status": "solved", "iterations": 0, "leeway": 0.0, "built": False, "warm": True}

        def solve(*_: object) -> Solution:
            self._last = self._planned(self._formulated(model, varied, x, start, end))
            first = by_name(self._last.problem.model.u, _first_control(self._last))
            return replace(last_iterate(self._last), control=first)

        with interruptible(), np.errstate(all="ignore"):
            outcome = attempt(
                solve, model, None, lambda plan: self._smoothed.restored(self._parametric.closed(plan))
            )
        self.diagnostics["status"] = outcome.status
        self._plan = answered(outcome)
        return np.concatenate([np.zeros(0), *(np.ravel(self._plan.control[u.name]) for u in model.u)])

    def _formulated(
        self, model: Model, varied: Collection[str], x: Array, start: float, end: float | None
    ) -> Revaluable:
        self._revalued = self._given != (model, len(varied))
        if self._revalued:
            smoothed = Smoothed(model)
            self._model, new = self._parametric.opened(smoothed.model, varied)
            self._given = model, len(varied)
            if new:
                self._problem, self._smoothed = None, smoothed
        if self._problem is None:
            # Over no time at all, so that a break in time does not become an event that every plan has.
            self._problem = Revaluable(windowed(self._model, x, start, None if end is None else start))
        if self._last is not None and _sizes(self._last.problem) != _sizes(self._problem):
            self._last = None
        if self._last is not None:
            x = self._smoothed.nearest(x, self._last.x[0])
        problem = self._problem.revalued(windowed(self._model, x, start, end))
        problem.timeline = timeline(problem.model, [], [])
        return problem

    def _planned(self, problem: Revaluable) -> Path:
        built = self._built
        if self._last is not None and built is not None:
            guess = _moved(self._last, problem, built.transcription.mesh)
            if is_defined(guess) and (warm := self._solved(guess, built.transcription.scales)).converged:
                return replace(warm.path, problem=problem)
        self.diagnostics["warm"] = False
        try:
            return self._afresh(problem)
        except BaseException:
            self._built = built  # it is the one that suits the last plan
            raise

    def _afresh(self, problem: Revaluable) -> Path:
        """As a solve begins, from the nearest state within the bounds."""
        options, inside = self._options, copy(problem)
        inside.start = np.clip(problem.start, problem.lower[problem.x], problem.upper[problem.x])
        search, failure = Search(inside, options.tol, options.iterations, self._run.progress), None
        try:
            first, _ = search.improved(first_solution(search, options.steps, None))
            path, scales = first.path, measured(first.path, search.scales.reach, search.scales.first)
        except SolveError as error:  # some leeway may yet save it
            failure, (path, scales) = error, next(starts(inside, options.steps))
        self.diagnostics["iterations"] += search.counts["iterations"]
        self._strict = search.strict
        guess = _moved(path, problem, _mesh(path, scales, options.steps))
        if not is_defined(guess):
            raise failures.undefined(guess)
        found = self._solved(guess, scales)
        if not found.converged:
            raise failure or failures.failure(found)
        return replace(found.path, problem=problem)

    def _solved(self, guess: Path, scales: Scales) -> Attempt:
        if self._revalued or guess.problem.varies_in_time:  # a discount soon leaves nothing of the objective
            now = measured(guess, scales.z, scales.first)
            scales = scales if 1 / _DRIFT < now.objective / scales.objective < _DRIFT else now
        for leeway in LEEWAYS:
            fresh = Transcription(guess, scales)
            allowed = loosen(fresh, leeway)
            kept, solver = self._loaded(fresh)
            found = kept.attempt(solver.solve())
            self.diagnostics["iterations"] += found.result.iterations
            self.diagnostics["leeway"] = allowed or 0.0
            if found.converged or allowed is None:
                break
        return found

    def _loaded(self, fresh: Transcription) -> _Built:
        """The kept program with the starts and bounds of this one, or this one if it has another form."""
        if self._built is not None and _alike(self._built.transcription, fresh):
            for name in ("unknowns", "rows"):
                old, new = getattr(self._built.transcription.program, name), getattr(fresh.program, name)
                old.start, old.lower, old.upper = new.start, new.lower, new.upper
        else:
            tolerance, most = float(np.clip(self._options.tol / 100, 1e-13, 1e-4)), self._options.iterations
            effort = Effort(tolerance, most, TEPID, bold=False, cautious=False, strict=self._strict)
            self._built = _Built(fresh, fresh.program.prepared(effort))
            self.diagnostics["built"] = True
        return self._built


def _first_control(plan: Path) -> Array:
    """The first polynomial at the start, unless the first node is on a limit, which that would miss."""
    problem, u, node = plan.problem, np.array(controls(plan)[0]), plan.u[0]
    room = np.minimum(node - problem.lower[problem.u], problem.upper[problem.u] - node)
    u = np.where(room <= 1e-6 * abs(plan.u).max(axis=0), node, u)
    first = np.zeros(1, np.intp)
    z = plan.inputs(np.tile(plan.x[0], (2, 1)), np.array([u, node]), first.repeat(2), np.zeros(2))
    limits = problem.point(z)[:, problem.nx + problem.nq :]
    broken = np.where(problem.path_rows.equal, abs(limits), np.maximum(0, limits))[:, problem.mixed].sum(
        axis=1
    )
    return u if broken[0] <= broken[1] else node


def _sizes(problem: Formulation) -> tuple[int, ...]:
    return problem.nx, problem.nu, problem.c.stop, len(problem.mixed), len(problem.end_rows.equal)


def _alike(a: Transcription, b: Transcription) -> bool:
    fixed = [p.unknowns.lower == p.unknowns.upper for p in (a.program, b.program)]
    same_rows = a.constraint_of_row == b.constraint_of_row and np.array_equal(a.active, b.active)
    return a.problem.node is b.problem.node and a.scales is b.scales and same_rows and np.array_equal(*fixed)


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
