"""Setting up a controller, and learning its weights."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from ocdsl.methods.method import Run
from ocdsl.methods.sampling import Options as Sampling
from ocdsl.methods.sampling import path_integral
from ocdsl.methods.sampling.diffusion import Diffusion
from ocdsl.methods.sampling.grid import endless_grid
from ocdsl.methods.sampling.launches import Rollouts
from ocdsl.methods.sampling.pice import Options
from ocdsl.methods.sampling.pice.choice import chosen
from ocdsl.methods.sampling.pice.form import Form, Params
from ocdsl.methods.sampling.pice.learning import IMITATION, PACES, Learner
from ocdsl.methods.sampling.pice.resume import earlier_params, teacher_of
from ocdsl.methods.sampling.pice.schedule import Schedule
from ocdsl.methods.sampling.pice.steered import NOISINESS, guarded, steered
from ocdsl.methods.sampling.pice.trials import Trials
from ocdsl.methods.sampling.samplers import starts
from ocdsl.methods.sampling.search import Search
from ocdsl.model.errors import ProblemError
from ocdsl.model.expr import Array, Expr
from ocdsl.model.flat import size
from ocdsl.model.graph import ONE, symbol, table
from ocdsl.model.model import Model
from ocdsl.results.solution import Solution, SolveError
from ocdsl_codegen import Type

_FEW = 0.02  # an effective fraction that is too small to learn from unaided
SLIGHTNESS = symbol("slightness", "param")  # a factor on a schedule's action
_FINENESS, _LONGER = 3, 4  # the grid to learn on, beside the search's first: its steps and its doublings
_PILOT_STARTS, _PILOT_PATHS, _FIRST_PILOT_PATH = 8, 64, 2**49
_MOST_DEFAULT_STEPS = 1024
_GLANCE = 2**13  # guided paths


class Training:
    """After `learn`, `params` has the weights with which `steered` is the process under the controller."""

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
            device=options.device,
        )
        self.steered = replace(
            built,
            process=steered(built, form.controls, weighted=False)
            if schedule
            else guarded(built, form.controls),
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
        if options.guide and not learner.schedule:
            self._glance()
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

    def pilot(self, real: Type) -> tuple[Array, Array, Array]:
        """The times, states and actions of a few paths under the controller as it stands."""
        setting, model, seed = self.setting, self.form.model, self.run.seed
        rollouts = Rollouts(
            setting.process, self.params, self.grid, real, tracks=1, records=32, device=setting.device
        )
        records, actions, _ = rollouts.traces(
            starts(model, seed, _PILOT_STARTS), _FIRST_PILOT_PATH, _PILOT_PATHS, seed, setting.threads
        )
        return np.broadcast_to(rollouts.times[1:], records.shape[:2]), records[..., : size(model.x)], actions

    def _trials(self, teacher: Sequence[Expr] | None, tables: Params) -> Trials:
        return Trials(
            self.built, self.form, self.setting, {**self.params, **tables}, self.grid.times, teacher
        )

    def _glance(self) -> None:
        """A short run of `path_integral`, as a referee, a teacher, and a sign of what steps are needed."""
        for samples in (_GLANCE, None):  # only a full run can rescue weights that have collapsed
            with suppress(SolveError):
                self.guided = self.guided or self.path_integral(samples)
        if self.guided and not self.options.steps:
            needed = min(self.guided.diagnostics["steps"], _MOST_DEFAULT_STEPS)
            self.grid = self.grid.finer(max(1, needed // self.grid.steps))

    def _scout(self) -> Solution | None:
        """Sets the first params by where paths go, and finds a teacher if too few go where they should."""
        model, seed = self.form.model, self.run.seed
        times, states, actions = self.pilot(self.setting.real)
        teacher, rng = self.run.start, np.random.default_rng(seed)
        if teacher is None and self.guided and self._is_lost(actions, self.guided):
            teacher = self.guided
        if teacher:
            teacher_of(model, teacher)  # it refuses one that does not fit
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

    def path_integral(self, samples: int | None) -> Solution:
        tol = None if samples else self.options.tol
        sampling = replace(self.sampling, guide="auto", samples=samples, tol=tol)
        return path_integral.solve(self.model, sampling, replace(self.run, start=None))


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
        process=replace(process, action=process.action * SLIGHTNESS, kick=[0 * k for k in process.kick]),
        params={**built.params, SLIGHTNESS: np.array(1.0)},
        waypoints=[*built.waypoints, table(schedule.edges)],
    )
