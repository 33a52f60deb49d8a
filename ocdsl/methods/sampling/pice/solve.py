"""Learning a controller, and then sampling under it for the objective."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from ocdsl.methods.method import Run
from ocdsl.methods.sampling import Options as Sampling
from ocdsl.methods.sampling import path_integral
from ocdsl.methods.sampling.checks import checked, searched
from ocdsl.methods.sampling.diffusion import Diffusion
from ocdsl.methods.sampling.grid import endless_grid
from ocdsl.methods.sampling.launches import Rollouts
from ocdsl.methods.sampling.pice import Options
from ocdsl.methods.sampling.pice.choice import chosen
from ocdsl.methods.sampling.pice.form import Form, Params
from ocdsl.methods.sampling.pice.learning import IMITATION, PACES, Learner
from ocdsl.methods.sampling.pice.resume import earlier_params, teacher_of
from ocdsl.methods.sampling.pice.schedule import Schedule, fitted
from ocdsl.methods.sampling.pice.steered import NOISINESS, steered
from ocdsl.methods.sampling.pice.trials import Trials
from ocdsl.methods.sampling.samplers import starts
from ocdsl.methods.sampling.search import Search
from ocdsl.methods.simulation.policies import simulate
from ocdsl.model.errors import ProblemError
from ocdsl.model.expr import Array, Expr
from ocdsl.model.flat import size
from ocdsl.model.graph import ONE, symbol, table
from ocdsl.model.model import Model
from ocdsl.results.solution import Solution, SolveError

_MOST_STEPS, _MOST_SAMPLES = 10**5, 10**8
_FINENESS, _LONGER = 3, 4  # the grid to learn on, beside the search's first: its steps and its doublings
_PILOT_PATHS, _FIRST_PILOT_PATH, _GLANCE = 512, 2**49, 2**13
_RUNS = 2000  # of the closed loop
_FEW = 0.02  # an effective fraction that is too small to learn from unaided, or to estimate with
_SLIGHTNESS = symbol("slightness", "param")


def solve(model: Model, options: Options, run: Run) -> Solution:
    for name, most in (("steps", _MOST_STEPS), ("samples", _MOST_SAMPLES)):
        if (given := getattr(options, name) or 0) > most:
            raise ProblemError(f"the option '{name}' cannot be {given:g}; give at most {most:g}")
    built, schedule = fitted(model)
    training = _Training(model, built, schedule, options, run)
    training.learn()
    return training.pulses(schedule) if schedule else training.feedback()


class _Training:
    def __init__(
        self, model: Model, built: Diffusion, schedule: Schedule | None, options: Options, run: Run
    ) -> None:
        self.model, self.built, self.options, self.run = model, built, options, run
        form = self.form = _held(schedule, options) if schedule else chosen(built.model, options)
        self.sampling = Sampling(
            tol=options.tol,
            steps=options.steps,
            guide=None,
            threads=options.threads,
            precision=options.precision,
        )
        self.steered = replace(
            built,
            process=steered(built, form.controls, weighted=not schedule),
            params={**built.params, **form.blank(), NOISINESS: np.array(built.noisiness)},
        )
        if schedule:
            self.steered = _averaging(self.steered, schedule)
        # A search that is not run settles the grid, and the widths of exact targets.
        search = Search(self.steered, self.sampling, run)
        self.setting, self.grid = search.setting, search.grid
        if built.model.endless:
            doublings = search.doublings + _LONGER
            self.grid = endless_grid(search.start, search.scale, doublings, search.marks, options.steps)
        if not options.steps:
            self.grid = self.grid.finer(max(1, round(64 * _FINENESS / self.grid.steps)))
        places = np.linspace(0, self.grid.steps, form.intervals + 1).round().astype(int)
        edges = schedule.edges if schedule else self.grid.times[places]
        if not np.all(np.diff(edges) > 0):
            raise ProblemError(
                f"there are more intervals than the {self.grid.steps} steps; give more 'steps'"
            )
        self.params = {**self.setting.params, form.edges: edges}
        self.guided: Solution | None = None
        self.learner = Learner(form, [], schedule)

    def learn(self) -> None:
        form, options, learner = self.form, self.options, self.learner
        earlier = earlier_params(form, self.params, learner.schedule, self.run.start)
        teacher = None
        if earlier is None and learner.schedule:
            self.params[form.weights[0]] = learner.schedule.guess[learner.schedule.entries]
        elif earlier is None:
            teacher = self._scout()
        self.params |= earlier or {}
        learner.weights = [self.params[weights] for weights in form.weights]
        if teacher:
            controls, tables = teacher_of(form.model, teacher)
            learner.learn(self._trials(controls, tables), IMITATION[form.name], "imitating", patient=False)
            learner.curves.clear()  # those were the teacher's costs
        pace = PACES[form.name]
        pace = replace(pace, samples=options.samples or pace.samples)
        if options.iterations is not None:
            pace = replace(pace, iterations=options.iterations)
        if pace.iterations:
            learner.learn(self._trials(None, {}), pace, "learning", patient=options.iterations is None)
        self.params |= dict(zip(form.weights, learner.weights, strict=True))

    def _trials(self, teacher: Sequence[Expr] | None, tables: Params) -> Trials:
        return Trials(
            self.built, self.form, self.setting, {**self.params, **tables}, self.grid.times, teacher
        )

    def _scout(self) -> Solution | None:
        """Sets the first params by where paths go, and finds a teacher if too few go where they should."""
        setting, model, seed = self.setting, self.form.model, self.run.seed
        rollouts = Rollouts(setting.process, self.params, self.grid, setting.real, tracks=1, records=32)
        records, actions, _ = rollouts.traces(
            starts(model, seed, 8), _FIRST_PILOT_PATH, _PILOT_PATHS // 8, seed, setting.threads
        )
        states, times = records[..., : size(model.x)], np.broadcast_to(rollouts.times[1:], records.shape[:2])
        teacher, rng = self.run.start, np.random.default_rng(seed)
        if teacher is None and self.options.guide:
            with suppress(SolveError):
                self.guided = self._guided(_GLANCE)
            teacher = self.guided if self.guided and self._is_lost(actions, self.guided) else None
        if teacher:
            teacher_of(model, teacher)
            mean, sd = (
                np.hstack(
                    [
                        np.reshape(group.get(x.name, 0 * teacher[x.name]), (len(teacher.t), -1))
                        for x in model.x
                    ]
                )
                for group in (teacher.trajectory, teacher.sd)
            )
            states = mean + sd * rng.standard_normal((64, *mean.shape))
            times = np.broadcast_to(teacher.t, states.shape[:2])
        self.params |= self.form.initial(times.ravel(), states.reshape(times.size, -1), rng)
        return teacher

    def _is_lost(self, actions: Array, guided: Solution) -> bool:
        """Whether plain paths have few effective ones among them, or miss what the guided ones have found."""
        if not np.isfinite(least := actions.min()):
            return True
        weights = np.exp(least - actions)
        found = (guided.objective - self.built.constants.sum()) / self.built.temperature
        few = weights.sum() ** 2 < _FEW * len(weights) * (weights**2).sum()
        return bool(few or least - math.log(weights.mean()) > found + 1)

    def _guided(self, samples: int | None) -> Solution:
        tol = None if samples else self.options.tol
        sampling = replace(self.sampling, guide="auto", samples=samples, tol=tol)
        return path_integral.solve(self.model, sampling, replace(self.run, start=None))

    def feedback(self) -> Solution:
        """The optimum, with the policy and what that costs."""
        policy, steps = self.form.policy(self.params), None if self.model.endless else self.grid.steps
        runs = simulate(self.model, policy, _RUNS, self.run.seed, steps=steps, threads=self.options.threads)
        paths: dict[str, Any] = {
            "t": runs.t,
            "trajectory": runs.trajectory,
            "sd": {x.name: runs.sd[x.name] for x in self.model.x},
        }
        try:
            solution = self._optimum()
        except SolveError as error:
            # What has been learned is kept, to resume from.
            first = {u.name: runs.trajectory[u.name][0] for u in self.model.u}
            last = error.solution or Solution(math.nan, math.nan, control=first, control_error={}, **paths)
            told = self._told(replace(last, feedback=policy), runs.figures)
            raise SolveError(error.status, str(error), told) from None
        if self.built.shares is not None:
            # Under a risk, the weighted paths are those that the controller fears, not those it gets.
            solution = replace(solution, **paths)
        return self._told(replace(solution, feedback=policy), runs.figures)

    def _optimum(self) -> Solution:
        """From paths under the controller, unless those are too unlike the optimal ones."""
        fractions = [fraction for _, _, fraction, _ in self.learner.curves[-10:]]
        if not self.options.guide or (fractions and np.median(fractions) > _FEW):
            own = checked(searched(replace(self.steered, params=self.params), self.sampling, self.run))
            guided, sign = self.guided or own, np.sign(self.built.temperature)
            if sign * (own.objective - guided.objective) <= 5 * (own.error + guided.error):
                return own
        solution = self._guided(None)
        note = "The learned controller's paths miss the optimal ones, so the objective is path_integral's."
        return replace(solution, notes=(*solution.notes, note))

    def pulses(self, schedule: Schedule) -> Solution:
        """The schedule and its mean cost."""
        slightness = self._slightness()
        built = replace(
            self.steered,
            temperature=self.built.temperature / slightness,
            params={**self.params, _SLIGHTNESS: np.array(slightness)},
        )
        variables = schedule.variables(self.learner.weights[0])
        found = checked(searched(built, replace(self.sampling, precision="float64"), self.run))
        gap = self.built.temperature * self.learner.gap
        kept = {name: found.diagnostics[name] for name in ("samples", "steps", "standard_error", "step_bias")}
        solution = replace(
            found,
            error=found.error + gap,
            trajectory={x.name: found.trajectory[x.name] for x in self.model.x},
            control={},
            control_error={},
            variables=variables,
            diagnostics={"lambda": self.built.noisiness, **kept, "gap": gap},
        )
        return self._told(solution, {"policy_cost": found.objective, "violation_fraction": 0.0})

    def _slightness(self) -> float:
        """So small that -log E exp(-slightness·action)/slightness is the mean action."""
        setting = self.setting
        rollouts = Rollouts(setting.process, self.params, self.grid, np.dtype(float), tracks=1, records=1)
        points = starts(self.form.model, self.run.seed, 1)
        actions = rollouts.traces(points, _FIRST_PILOT_PATH, _PILOT_PATHS, self.run.seed, 1)[1]
        if not np.isfinite(actions).all():
            raise SolveError("infeasible", "under the learned schedule some paths have no finite cost")
        return 1e-4 / max(float(actions.std()), 1e-4)

    def _told(self, solution: Solution, figures: Mapping[str, float]) -> Solution:
        """With the learning curves, after those of the solution that this one goes on from."""
        mean, free, fraction, tempering = np.reshape(self.learner.curves, (-1, 4)).T
        cost, objective = (self.built.temperature * a + self.built.constants.sum() for a in (mean, free))
        curves = {"cost": cost, "objective": objective, "ess_fraction": fraction, "tempering": tempering}
        if (start := self.run.start) and "learning" in start.diagnostics:
            before = start.diagnostics["learning"]
            before = before | {name: -before[name] for name in ("cost", "objective") if start.maximize}
            curves = {name: np.append(before[name], curve) for name, curve in curves.items()}
        diagnostics = {name: value for name, value in solution.diagnostics.items() if name != "routes"}
        diagnostics |= {"controller": self.form.name, "iterations": len(curves["cost"]), "learning": curves}
        notes = (
            [] if self.learner.settled else ["The cost was still falling at the work cap; resume to go on."]
        )
        return replace(solution, diagnostics=diagnostics | figures, notes=(*solution.notes, *notes))


def _held(schedule: Schedule, options: Options) -> Form:
    for name in ("controller", "basis", "points", "layers", "width", "intervals"):
        if getattr(options, name) is not None:
            raise ProblemError(f"the option '{name}' is not for a schedule of variables; leave it out")
    return Form(schedule.model, "schedule", [ONE], len(schedule.edges) - 1)


def _averaging(built: Diffusion, schedule: Schedule) -> Diffusion:
    """With steps that fall on the schedule's edges, no control to estimate, and an action that is scaled."""
    process = built.process
    return replace(
        built,
        process=replace(process, action=process.action * _SLIGHTNESS, kick=[0 * k for k in process.kick]),
        params={**built.params, _SLIGHTNESS: np.array(1.0)},
        waypoints=[*built.waypoints, table(schedule.edges)],
    )
