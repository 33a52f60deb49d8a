"""What the grid methods share: finding the domain, refining and widening the grid, and the answer."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from ocdsl.derive.structure import Feature, Unfit, cost, features, risk
from ocdsl.methods.closed_loop import Runs, risk_shares, simulate, starts
from ocdsl.methods.grid.domain import (
    around,
    defined_part,
    far_boxes,
    far_places,
    hull,
    lattice_over,
    limits,
    reach,
)
from ocdsl.methods.grid.lattice import Lattice
from ocdsl.methods.grid.simulated import path_errors, reconciled_terms
from ocdsl.methods.method import Run, option
from ocdsl.model.errors import ProblemError
from ocdsl.model.expr import COMPARISONS, Array, Expr, postorder
from ocdsl.model.flat import by_name, size, unflatten
from ocdsl.model.functionals import discounted
from ocdsl.model.graph import ZERO
from ocdsl.model.model import Distribution, Model
from ocdsl.results.solution import Solution, SolveError
from ocdsl.results.tables import GridPolicy, GridValue

MOST_STATES = 4
USUAL_TOL = 1e-3
_FIRST_POINTS = {1: 65, 2: 25, 3: 13, 4: 7}
_SCOUTING = {1: 4, 2: 2, 3: 1, 4: 1}  # times as many cells, on a grid that looks for far routes
# The work cap, in points an axis. A `tol` that the user gave allows one more halving.
_MOST_POINTS = {1: 2100, 2: 210, 3: 55, 4: 26}
_MOST_BYTES, _MOST_WIDENED = 4e9, 2e6  # the latter in points
_SNAPSHOTS = 41
_RUNS, _STEPS = 1000, 200  # of the simulation that gives the terms and the path
_SCRAMBLES = 4  # of the points that stand for a random start


@dataclass(frozen=True)
class GridOptions:
    tol: float | None = option(
        None, "the error to aim for, relative to the objective; 0.001 if left out", above=0
    )
    points: int | None = option(None, "grid points an axis; if left out, as many as tol needs", least=17)
    threads: int | None = option(None, "how many threads; one for each core if left out", least=1)


@dataclass(frozen=True)
class Tables:
    """A solution on one lattice. The values leave out the objective's constant and `initial` terms."""

    times: Array
    values: Array  # at (time, *point), in the money of that time; inf where no path is feasible
    controls: Array  # at (time, *point, control)
    average: float | None = None


Solver = Callable[[Lattice, Array], Tables]  # keeps snapshots at those times


def fit_grid(model: Model) -> None:
    count = size(model.x)
    if not count:
        raise Unfit(model.time.span, "there is no state")
    if count > MOST_STATES:
        need = f"about 10^{math.log10(8 * _SNAPSHOTS) + count * math.log10(25) - 9:.0f} GB"
        other = "path_integral" if Feature.NOISE in features(model) else "direct"
        raise Unfit(
            model.states[0].span, f"a grid of 25 points for each of {count} states needs {need}; try {other}"
        )


@dataclass(frozen=True)
class _Level:
    lattice: Lattice
    value: GridValue
    policy: GridPolicy
    objective: float
    control: Array


def solve_on_grids(model: Model, options: GridOptions, run: Run, solver: Solver) -> Solution:
    with np.errstate(all="ignore"):
        return _Refinement(model, options, run, solver).answer()


class _Refinement:
    def __init__(self, model: Model, options: GridOptions, run: Run, solver: Solver) -> None:
        self.model, self.options, self.run, self.solver = model, options, run, solver
        self.dimension, self.tol = size(model.x), options.tol or USUAL_TOL
        attitude = risk(model)
        self.theta, self.parts = (
            attitude.theta if attitude else 0.0,
            cost(attitude.model if attitude else model),
        )
        random = Feature.RANDOM_START in features(model)
        self.starts = _even_starts(model) if random else starts(model, 1, np.random.default_rng(0))
        self.t0 = float(model.value(model.time.start))
        end = self.t0 if model.endless else float(model.value(model.time.end))
        marks = [float(model.value(time)) for time in self.parts.waypoints]
        self.times = np.union1d(np.linspace(self.t0, end, _SNAPSHOTS), [t for t in marks if t <= end])
        self.sampling_error = 0.0
        self.runs = 1 if not random and Feature.NOISE not in features(model) else _RUNS
        # Without noise to smooth it, the value is steep at the edge of a target or of a bound.
        found = features(model)
        fenced = any(not (c.once or c.condition.mentions("control")) for c in model.constraints)
        sharp = Feature.NOISE not in found and (
            fenced or Feature.STOP in found or Feature.BOUNDED_STATE in found
        )
        self.rough = sharp or any(
            map(switches, (self.parts.running, self.parts.average, self.parts.terminal))
        )
        if options.points:
            self._refuse_too_large(options.points)

    def _refuse_too_large(self, points: int) -> None:
        need = 8 * len(self.times) * (1 + size(self.model.u)) * float(points) ** self.dimension
        if need > _MOST_BYTES:
            raise ProblemError(
                f"{points} points an axis need {need / 1e9:.3g} GB, of {_MOST_BYTES / 1e9:.0f} allowed; "
                "give fewer, or use path_integral or direct"
            )

    def answer(self) -> Solution:
        points = self.options.points
        first = _FIRST_POINTS[self.dimension] if points is None else (points - 1) // 4 + 1
        level, edge = self._widened(self._explored(first))
        levels = [level, self._solved(level.lattice.refined())]
        rough = self._simulated(levels[-1], _STEPS // 2)
        most = _MOST_POINTS[self.dimension] * (1 if self.options.tol is None else 2)
        while True:
            levels.append(self._solved(levels[-1].lattice.refined()))
            scale = max(
                abs(levels[-1].objective), sum(abs(v) for v in rough.terms.values() if math.isfinite(v))
            )
            scale = scale if len(rough.terms) > 1 else abs(levels[-1].objective)
            scale = min(scale, 100 * abs(levels[-1].objective)) or scale
            # An objective of zero is measured against how much the value varies nearby.
            scale = max(scale, 1e-6 * self._spread(levels[-1]))
            error = _remaining([each.objective for each in levels], self.rough)
            finer = levels[-1].lattice.refined().size ** (1 / self.dimension)
            if points or error <= max(self.tol * scale - edge, edge) or finer > most:
                break
        fine, error = levels[-1], error + edge + self.sampling_error
        rough = rough if len(levels) == 3 else self._simulated(levels[-2], _STEPS // 2)
        runs = self._simulated(fine, _STEPS)
        solution = self._solution(levels, runs, rough, error, edge)
        if not math.isfinite(fine.objective):
            raise SolveError("infeasible", "on the grid, no path from the start has a finite cost", solution)
        unseen = (np.ptp(runs.x, axis=0) + 6 * runs.x_sd.max(axis=0) < fine.lattice.spacing).any()
        if unseen and abs(runs.cost - fine.objective) > 5 * (error + runs.error) + scale / 2:
            message = f"the paths stay within one cell of the grid, and cost {runs.cost:.3g}; give a `domain`"
            raise SolveError("not converged", message, solution)
        return judged(solution, self.options.tol, scale)

    def _simulated(self, level: _Level, steps: int) -> Runs:
        self.run.progress("simulating the policy", 0, None)
        return simulate(self.model, level.policy.unflagged, self.runs, steps, self.run.seed)

    def _spread(self, level: _Level) -> float:
        values = level.value.entries[0]
        return float(np.median(abs(values[np.isfinite(values)]))) if np.isfinite(values).any() else 0.0

    def _explored(self, points: int) -> _Level:
        """Placed so that it also holds any better route that grids over far larger boxes find."""
        model = self.model
        level = self._placed(points, far_places(model))
        held = np.array([level.lattice.lower, level.lattice.upper])

        def followed(level: _Level, glance: bool = False) -> Runs:
            return simulate(model, level.policy.unflagged, min(self.runs, 200), 100, seed=0, glance=glance)

        def leave(runs: Runs) -> bool:
            return bool((runs.least < held[0]).any() or (runs.greatest > held[1]).any())

        incumbent, routes = cache(lambda: followed(level).cost), []
        bar = level.objective + abs(level.objective) / 2  # a coarse grid may well make a route seem worse
        for box in far_boxes(model, held):
            try:
                scout = self._solved(lattice_over(model, (points - 1) * _SCOUTING[self.dimension] + 1, box))
            except SolveError:  # so far out the problem need not be well posed; widening judges the edges
                continue
            if scout.objective < bar and leave(followed(scout, glance=True)):
                # So coarse a value proves nothing, but what its policy earns does.
                runs = followed(scout)
                if leave(runs) and not runs.violation_fraction and runs.cost < min(bar, incumbent()):
                    routes.append(runs)
        if not routes:
            return level
        return self._placed(points, hull(held, around(min(routes, key=lambda runs: runs.cost))))

    def _placed(self, points: int, landmarks: Array) -> _Level:
        """On a coarse grid that holds the landmarks and its own policy's paths, and is not much larger."""
        box = hull(landmarks, *([] if self.model.endless and self.model.stop else [reach(self.model, None)]))
        for _ in range(8):
            level = self._solved(lattice_over(self.model, points, box))
            lattice = level.lattice
            held, wanted = np.array([lattice.lower, lattice.upper]), reach(self.model, level.policy.unflagged)
            width = held[1] - held[0]
            wanted = np.clip(wanted, held[0] - 2 * width, held[1] + 2 * width)
            wanted = wanted if math.isfinite(level.objective) else held + np.outer([-1, 1], width / 2)
            # It shrinks slowly, since a policy that a coarse grid has misled says little of where to look.
            box = np.array(
                [np.minimum(wanted[0], held[0] + width / 4), np.maximum(wanted[1], held[1] - width / 4)]
            )
            box = hull(box, landmarks)
            moved = lattice_over(self.model, points, box)
            if (abs(np.array([moved.lower, moved.upper]) - held) <= width / 8).all():
                break
        return level

    def _widened(self, level: _Level) -> tuple[_Level, float]:
        """Wider until that no longer matters, and by how much it last did."""
        change = 0.0
        for _ in range(1 if self.model.domains else 4):
            held = np.array([level.lattice.lower, level.lattice.upper])
            room = np.clip(held + np.outer([-1, 1], held[1] - held[0]), *limits(self.model))
            lattice = level.lattice.widened(*defined_part(self.model, room))
            if lattice.counts == level.lattice.counts:
                return level, change
            wider = self._solved(lattice)
            change = abs(wider.objective - level.objective) if wider.objective != level.objective else 0.0
            if (
                change <= self.tol * max(abs(wider.objective), 1e-6 * self._spread(wider)) / 4
                or self.model.domains
            ):
                break
            # Two refinements are still to come, so a lattice that has grown too large for them is thinned.
            crowded = lattice.refined().refined().size > _MOST_WIDENED
            points, box = min(level.lattice.counts), np.array([lattice.lower, lattice.upper])
            level = self._solved(lattice_over(self.model, points, box)) if crowded else wider
        return level, 2 * change

    def _solved(self, lattice: Lattice) -> _Level:
        model = self.model
        self.run.progress(f"solving on {' × '.join(map(str, lattice.counts))} points", 0, None)
        tables = self.solver(lattice, self.times)
        box = (tables.times, lattice.lower, lattice.upper, lattice.periodic.astype(float))
        blends = np.array(float(all(control.set.real for control in model.controls)))
        value, policy = (
            GridValue(*box, tables.values),
            GridPolicy(*box, np.nan_to_num(tables.controls), blends),
        )
        t, parts = np.full(len(self.starts), self.t0), self.parts
        discount = discounted(
            model, parts.terminal if model.endless and parts.running is ZERO else parts.running
        )
        money = math.exp(-self.t0 * float(model.value(discount[0]))) if discount else 1
        costs = (
            money * value.interpolated(t, self.starts, 4)
            if tables.average is None
            else t * 0 + tables.average
        )
        costs = costs + model.at({model.time.symbol: t, **unflatten(model.x, self.starts)})(
            parts.initial + parts.constant
        )
        if self.theta and len(costs) > 1:  # each start's share in (1/θ) log E exp(θ·cost)
            costs = risk_shares(self.theta, costs)
        self.sampling_error = (
            2 * float(costs.reshape(_SCRAMBLES, -1).mean(axis=1).std()) if costs.size > 1 else 0.0
        )
        return _Level(
            lattice, value, policy, float(costs.mean()), policy.unflagged(t, self.starts).mean(axis=0)
        )

    def _solution(self, levels: list[_Level], runs: Runs, rough: Runs, error: float, edge: float) -> Solution:
        model, fine = self.model, levels[-1]

        terms, terms_error = reconciled_terms(runs, rough, fine.objective, error)
        what = "The path comes" if len(terms) < 2 else "The terms and the path come"
        how = f"{self.runs:,} simulated runs" if self.runs > 1 else "a simulated run"
        return Solution(
            objective=fine.objective,
            error=error,
            t=runs.t,
            trajectory=by_name(model.x, runs.x) | by_name(model.u, runs.u),
            sd=by_name(model.x, runs.x_sd),
            control=by_name(model.u, fine.control),
            control_error=by_name(model.u, 2 * abs(fine.control - levels[-2].control)),
            terms=terms,
            diagnostics={
                "points": list(fine.lattice.counts),
                "lower": fine.lattice.lower,
                "upper": fine.lattice.upper,
                "refinement_change": abs(fine.objective - levels[-2].objective),
                "domain_error": edge,
                "policy_cost": runs.cost,
                "policy_cost_error": math.hypot(runs.error, runs.cost - rough.cost),
                "terms_error": terms_error,
                "trajectory_error": by_name([*model.x, *model.u], path_errors(runs, rough)),
                "violation_fraction": runs.violation_fraction,
            },
            notes=(f"{what} from {how} of the policy.",),
            feedback=fine.policy,
            cost_to_go=fine.value,
        )


def judged(solution: Solution, tol: float | None, scale: float) -> Solution:
    """Short of the usual tol it gets a note. Short of the user's, or far short, it is no answer."""
    if solution.error <= (tol or USUAL_TOL) * scale:
        return solution
    short = (
        f"The finest grid leaves an error of {solution.error / (scale or 1):.1g} of the objective, above tol."
    )
    if tol is not None or not solution.error < 0.2 * scale:
        raise SolveError("not converged", short[0].lower() + short[1:-1], solution)
    return replace(solution, notes=(*solution.notes, short))


def _even_starts(model: Model) -> Array:
    """Sobol points of the start's law where it is normal or uniform, in a few independent scrambles."""
    from scipy.special import ndtri
    from scipy.stats import qmc

    rng = np.random.default_rng(0)
    levels = np.vstack([qmc.Sobol(size(model.x), seed=rng).random_base2(14) for _ in range(_SCRAMBLES)])
    points = starts(model, len(levels), rng)
    columns = unflatten(model.x, np.arange(size(model.x)))
    for state in model.states:
        if isinstance(law := state.start, Distribution) and law.name in ("normal", "uniform"):
            a, b = (model.value(argument).ravel() for argument in law.arguments)
            own = columns[state.symbol].ravel().astype(np.intp)
            level = levels[:, own].clip(1e-12)
            points[:, own] = a + (b * ndtri(level) if law.name == "normal" else (b - a) * level)
    return points


def switches(expr: Expr) -> list[Expr]:
    """The parts of it that jump as the state changes."""
    stepping = COMPARISONS | {"sign", "floor", "ceil"}
    return [e for e in postorder(expr) if e.op in stepping and e.mentions("state")]


def _remaining(objectives: list[float], rough: bool) -> float:
    """The error of the last, from how the changes shrink. It takes no credit for more than first order."""
    earlier, last = objectives[-2] - objectives[-3], objectives[-1] - objectives[-2]
    if not math.isfinite(last):
        return math.inf
    ratio = earlier / last if last and math.isfinite(earlier) else math.inf
    error = abs(last) / (min(2, max(1.2, abs(ratio))) - 1)
    if not 2.5 < ratio < 6 and math.isfinite(earlier):
        # No steady order shows, as at a jump in a cost, so the last change may be small by luck.
        error = max(2 * error, 4 * abs(last), abs(earlier) / 3)
    if rough and math.isfinite(earlier):  # even a steady order can be luck here
        error = max(error, 2 * abs(last), abs(earlier))
    return max(error, 1e-12 * abs(objectives[-1]))
