"""`mppi`: the kernels of `sampling/mppi/`, driven as its planner drives them, from one array of the caller's.

That planner is run here up to its first plan, to settle the options and to try how widely to search.
"""

import math
from dataclasses import replace

import numpy as np

from ocdsl.derive.temperature import linearly_solvable
from ocdsl.lowering.kernel import Window
from ocdsl.methods.export.noisiness import FAILURE, noisiness
from ocdsl.methods.export.subject import Frame, LeftOut, Subject, places
from ocdsl.methods.method import Run
from ocdsl.methods.sampling.mppi import PlanOptions
from ocdsl.methods.sampling.mppi.memory import Dial, Mode, Sum
from ocdsl.methods.sampling.mppi.planner import MOST_GRACE, REPAIRS, SMOOTHING, TRIES, SampledPlanner
from ocdsl.methods.sampling.mppi.rollouts import RolloutsKernel
from ocdsl.methods.sampling.mppi.sampler import PILOTS, PROBES, ROUNDED, Sampler
from ocdsl.methods.sampling.mppi.scope import CLOSES, GRACE, NUMBER, OPENS, fit_window, summed_costs
from ocdsl.methods.sampling.mppi.update import LANES, NARROWEST, PARTS, UpdateKernel
from ocdsl.methods.sampling.process import DT, END, MIDDLE
from ocdsl.methods.sampling.samplers import starts
from ocdsl.model.arrays import broadcast
from ocdsl.model.errors import ProblemError
from ocdsl.model.expr import Expr, postorder
from ocdsl.model.flat import flatten, size
from ocdsl.model.graph import ONE, ZERO, apply, const
from ocdsl.model.model import Model, Quantity
from ocdsl.model.rewrites import minimizing
from ocdsl_codegen import BOOL, F64, I32, U64, Value, clamp, maths, select
from ocdsl_codegen.targets.standalone.routine import Data, Parameter, Routine

_DOC = (
    "One step of model-predictive path-integral control: {samples} paths of {steps} steps, {reach}. "
    "`memory` has MPPI_MEMORY entries and keeps the plan between calls; zeros start afresh. Time is absolute."
)
_MOVING = frozenset((OPENS, CLOSES, GRACE))


class _Rehearsal(SampledPlanner):
    def first_plan(self, model: Model) -> Sampler:
        start, end = (float(model.value(e)) for e in (model.time.start, model.time.end))
        self._adopt(model, end - start)
        sampler = self._sampler
        # The middle of its set stands in for a free start.
        ends = [
            flatten(model.value, [getattr(s.set, end) for s in model.states]) for end in ("lower", "upper")
        ]
        middle = flatten(model.value, [broadcast(ZERO, x.shape) for x in model.x]).clip(*ends)
        middle = np.where(
            np.isfinite(ends).all(axis=0), np.mean(np.nan_to_num(ends, posinf=0, neginf=0), axis=0), middle
        )
        free = any(state.start is None for state in model.states)
        sampler.state[:], sampler.memory[Dial.STEPS] = (
            middle if free else starts(model, 0, 1)[0],
            sampler.capacity,
        )
        self._pace((end - start) / sampler.capacity)
        sampler.open(start, end, self._dt)
        self._begin(start)
        return sampler


class Controller:
    """Its memory is the sampler's, then the last call's time, step and params, and then the constants."""

    def __init__(self, subject: Subject, options: PlanOptions) -> None:
        self.subject, self.options = subject, options
        model = self.model = _bounded(minimizing(subject.model), options)
        fit_window(model)
        sampler = self.sampler = _Rehearsal(options, Run()).first_plan(model)
        self.task, self.capacity, self.real = sampler.task, sampler.capacity, subject.machine.real
        self.built = RolloutsKernel(self.task, self.real, subject.machine.lanes)
        self.update = UpdateKernel(self.real).kernel
        self.found = noisiness(summed_costs(model)) if self.task.natural else None
        self.kept = len(sampler.memory)
        self.size = self.kept + 3 + size(subject.params) + max(self.built.lowering.constants.size, 1)

    def routines(self) -> list[Routine]:
        ess = Routine("mppi_ess", "How many paths counted in the last update: its effective sample size.")
        memory = ess.updated("memory", self.size)
        ess.result("value")[0] = memory[Dial.ESS]
        return [_Step(self).routine, ess]

    def search(self, name: str, pairs: int) -> Routine:
        """Both kernels, once."""
        r, built, task, steps = Routine(name), self.built, self.task, self.capacity
        count = math.ceil(pairs / built.kernel.lanes)
        blocks = math.ceil(count / min(self.subject.machine.most_tasks, 8 * math.isqrt(count)))
        tasks, width = math.ceil(count / blocks), len(Sum) + 2 * steps * built.levers
        pilots = 2 * min(pairs, math.ceil(PILOTS / (self.sampler.memory[Dial.FRACTION] or 1) / 2))
        ranges = (task.high - task.low)[(task.whole > 0) & (task.high > task.low)]
        arguments = {
            "memory": r.updated("memory", self.kept),
            **self.tables(r),
            "seed": r.number("seed", U64),
            "sums": r.local("sums", tasks * width),
            "pilot": r.local("pilot", pilots, self.real),
            "trace": r.local("trace", 1, self.real),
            "kicks": (steps + 1) * built.levers + 3,
            "normals": steps * built.noises + 3,
            "costs": math.ceil(pilots / LANES),
            "narrowest": min(1, max([NARROWEST, *(2 * ROUNDED / ranges)])),
            "rows": steps,
            "levers": built.levers,
            "width": width,
            "tasks": tasks,
            "blocks": blocks,
            "pairs": pairs,
            "paths": 2 * pairs,
            **{part: getattr(built.layout, part) for part in PARTS},
        }
        r.call(built.kernel, arguments, tasks)
        r.call(self.update, arguments)
        return r

    def tables(self, r: Routine) -> dict[str, Parameter]:
        lowering = self.built.lowering
        sizes = {"constants": lowering.constants.size, "schedule": lowering.schedule.size * self.capacity}
        return {name: r.updated(name, length, self.real) for name, length in sizes.items()}

    def window(self) -> Routine:
        """Fills the entries of the tables that move with the plan."""
        r, lowering = Routine("mppi_window"), self.built.lowering
        frame, tables = self.subject.entry(r), self.tables(r)
        t, end, dt, grace = (r.number(name) for name in ("t", "end", "dt", "grace"))
        moving = {OPENS: t, CLOSES: end, GRACE: grace}
        self.constants(frame, moving, tables["constants"])
        with r.loop(self.capacity) as row:
            number = row.astype(F64)
            now, later = t + dt * number, t + dt * (number + 1)
            clock = {
                self.model.time.symbol: now,
                MIDDLE: (now + later) / 2,
                END: later,
                DT: dt,
                NUMBER: number,
            }
            frame.at(moving, clock).put(
                Window(tables["schedule"], row, self.capacity), list(lowering.schedule.offsets)
            )
        return r

    def constants(self, frame: Frame, moving: dict[Expr, Value], table: Parameter) -> None:
        """Those that move with the plan, or else the others."""
        scope = frame.at(moving)
        for expr, offset in self.built.lowering.constants.offsets.items():
            if _MOVING.isdisjoint(expr.symbols) != bool(moving):
                scope.put(Window(table, offset), [expr])


class _Step:
    def __init__(self, controller: Controller) -> None:
        self.controller, self.options = controller, controller.options
        model, built, subject = controller.model, controller.built, controller.subject
        r = self.routine = Routine("mppi", self._doc())
        whole, self.t, state = (
            r.updated("memory", controller.size),
            r.number("t"),
            r.given("state", size(model.x)),
        )
        self.frame = subject.entry(r, controller.found.definitions if controller.found else None)
        seed, control = r.number("seed", U64, 0), r.result("control", size(model.u))
        memory = self.memory = whole.part(0, controller.kept)
        self.last = whole.part(controller.kept, 3)  # time, step, and whether the params are known
        self.parts = {name: memory.part(getattr(built.layout, name), built.levers) for name in PARTS}
        self.plan = memory.part(built.layout.plan, controller.capacity * built.levers)
        schedule = r.local("schedule", built.lowering.schedule.size * controller.capacity, controller.real)
        self.arguments = {
            "constants": self._adopt(whole),
            "schedule": schedule,
            "memory": memory,
            "seed": seed,
        }
        self.window, self.search = (
            controller.window(),
            controller.search("mppi_search", controller.sampler.paths // 2),
        )

        warm = self._move(state)
        with r.when(~warm):
            self._begin()
        with r.loop(self.options.iterations + select(warm, 0, r.value(self.options.warmup, I32))):
            r.call(self.search, self.arguments)
            with r.when(memory[Dial.SURVIVORS].eq(0)):
                self._repair(warm)
        task = controller.task
        self.frame.at(places(self.plan, task.levers)).put(Window(control), list(task.controls.values()))

    def _doc(self) -> str:
        controller, time = self.controller, self.controller.model.time
        length = controller.model.value(time.end - time.start)
        reach = (
            "up to the problem's end" if self.options.horizon == "shrinking" else f"looking {length:g} ahead"
        )
        return _DOC.format(samples=controller.sampler.paths, steps=controller.capacity, reach=reach)

    def _adopt(self, whole: Parameter) -> Parameter:
        """Redoes what depends on the params alone, if they are new. Gives the table of constants."""
        r, controller, frame = self.routine, self.controller, self.frame
        model, count, length = (
            controller.model,
            size(controller.subject.params),
            controller.built.lowering.constants.size,
        )
        known, kept = whole.part(controller.kept + 3, count), whole.part(controller.kept + 3 + count, length)
        new = r.carried("new", self.last[2].eq(0), BOOL)
        for n in r.each(count):
            new.value |= known[n].ne(frame.params[n])
        with r.when(new.value):
            scope, found = frame.at(), controller.found
            lookups = [e for e in postorder(*model.expressions) if e.op == "interp" and not e.constant]
            settled = [axis for e in lookups for axis in e.args[len(e.data) : -1]]
            settled += [
                e for c in model.controls if not c.set.real for e in (c.set.members or ZERO, c.set.upper)
            ]
            frame.require(
                scope,
                controller.subject.unchanged(settled),
                "a param that decides the kernel's form has changed",
            )
            frame.require(scope, found.holds if found else ONE, FAILURE)
            controller.constants(frame, {}, kept)
            ends = [_ends(model, control) for control in model.controls]
            for side, name in enumerate(("low", "high")):
                scope.put(Window(self.parts[name]), [pair[side] for pair in ends])
            if found:
                weights = linearly_solvable(summed_costs(model)).weights or []
                self.memory[Dial.LAMBDA] = scope.value(found.value)
                scope.put(Window(self.parts["base"]), [apply("sqrt", found.value / w) for w in weights])
            r.copy(known, frame.params)
            self.last[2] = 1
        if controller.real == F64:
            return kept
        narrow = r.local("constants", length, controller.real)
        r.copy(narrow, kept)
        return narrow

    def _move(self, state: Parameter) -> Value:
        """Opens the new window, and says whether the last plan reaches into it."""
        r, controller, memory, t = self.routine, self.controller, self.memory, self.t
        time, capacity, scope = controller.model.time, controller.capacity, self.frame.at()
        length = whole = scope.value(time.end - time.start)
        steps = r.value(capacity, F64)
        if self.options.horizon == "shrinking":
            length = scope.value(time.end) - t
            steps = clamp(r.library("rint", length / (whole / capacity)), 1, capacity)
        before = memory.part(controller.built.layout.state, size(controller.model.x))
        finite, moved = r.carried("finite", abs(t) < math.inf, BOOL), r.carried("moved", False, BOOL)
        for n in r.each(before.length or 0):
            finite.value &= abs(state[n]) < math.inf
            moved.value |= state[n].ne(before[n])
        r.require(finite.value, "the time and the state must be finite")
        r.require(length > 0, "nothing is left of the horizon")
        self.dt, self.end = length / steps, t + length
        shift = (t - self.last[0]) / self.last[1]
        shift = select(shift.eq(0), moved.value.astype(F64), shift)
        warm = (shift >= 0) & (shift < memory[Dial.STEPS] + 0.5)
        r.copy(before, state)
        memory[Dial.STEPS], memory[Dial.SHIFT], memory[Dial.STRETCH] = steps, shift, self.dt / self.last[1]
        self.last[0], self.last[1] = t, self.dt
        smoothing = self.options.smoothing
        if controller.found:
            for j in r.each(controller.built.levers):
                self.parts["reach"][j] = self.parts["base"][j] / maths.sqrt(self.dt)
        elif smoothing is None:
            memory[Dial.CORRELATION] = math.exp(-1 / (SMOOTHING * capacity))
        elif smoothing:
            memory[Dial.CORRELATION] = r.library("exp", -self.dt / smoothing)
        self.grace = r.carried("grace", 0)
        self._open()
        return warm

    def _open(self) -> None:
        clock = {"t": self.t, "end": self.end, "dt": self.dt, "grace": self.grace.value}
        self.routine.call(self.window, {**self.arguments, **clock, "params": self.frame.params})

    def _begin(self) -> None:
        """From the file's guess, or else from the control nearest to zero."""
        r, controller, memory, parts = self.routine, self.controller, self.memory, self.parts
        model, sampler, levers = controller.model, controller.sampler, controller.built.levers
        with r.loop(controller.capacity) as step:
            row = Window(self.plan, step * levers)
            guesses = [broadcast(model.guesses.get(u, ZERO), u.shape) for u in model.u]
            self.frame.at({model.time.symbol: self.t + self.dt * step.astype(F64)}).put(row, guesses)
            for j in r.each(levers):
                guess = row[j]
                row[j] = clamp(select(abs(guess) < math.inf, guess, 0), parts["low"][j], parts["high"][j])
        if not controller.found:
            widths = r.data(
                Data("WIDTHS", (sampler.base if sampler.memory[Dial.ADAPTS] else sampler.reach).copy())
            )
            r.copy(parts["base"], widths)
            r.copy(parts["reach"], widths)
        memory[Dial.SHIFT], memory[Dial.STRETCH], memory[Dial.HELD] = 0, 1, memory[Dial.STEPS]
        memory[Dial.FRACTION], memory[Dial.ADAPTS] = sampler.memory[[Dial.FRACTION, Dial.ADAPTS]]
        memory[Dial.TEMPERATURE] = (
            memory[Dial.LAMBDA] if controller.found else self.options.temperature or 1e-30
        )
        # The rehearsal's trials used up these rounds of the noise.
        memory[Dial.ROUND] += sampler.memory[Dial.ROUND] - 1
        memory[Dial.FOCUS], memory[Dial.RATE] = 1, 0
        r.call(controller.search("mppi_probe", min(sampler.paths // 2, PROBES)), self.arguments)
        memory[Dial.RATE] = self.options.rate

    def _repair(self, warm: Value) -> None:
        """Moves the plan towards the paths that live longest, until one survives."""
        r, memory, best = self.routine, self.memory, self.routine.local("best", self.plan.length or 0)
        turns = [(2**rounds // 2, *turn) for rounds in range(REPAIRS) for turn in TRIES]
        tries = r.data(Data("TRIES", np.array(turns, float)))
        focus, most = memory[Dial.FOCUS], select(warm, maths.ceil(MOST_GRACE * memory[Dial.STEPS]), 0)
        lived, failures = r.carried("lived", -1), r.carried("failures", 0, I32)
        r.copy(best, self.plan)
        with r.loop(len(turns) * (self.controller.capacity + 2)):
            grace, width, back = (tries[3 * failures.value + n] for n in range(3))
            self.grace.value = r.library("max", self.grace.value, r.library("min", grace, most))
            self._open()
            memory[Dial.FOCUS], memory[Dial.MODE] = width, Mode.REPAIR
            memory[Dial.SPARED] = r.library("max", lived.value - back, r.value(0, F64))
            r.call(self.search, self.arguments)
            memory[Dial.FOCUS], memory[Dial.SPARED], memory[Dial.MODE] = focus, 0, Mode.SEARCH
            r.exit_if(memory[Dial.SURVIVORS] > 0)
            longest = -memory[Dial.LEAST]
            failures.value = select(longest > lived.value, 0, failures.value + 1)
            with r.when(longest >= lived.value):
                lived.value = longest
                r.copy(best, self.plan)
            r.copy(self.plan, best)
            r.exit_if(failures.value.eq(len(turns)))
        self.last[0] = select(memory[Dial.SURVIVORS] > 0, self.t, math.inf)
        r.require(memory[Dial.SURVIVORS] > 0, "no sampled path keeps the constraints")


def _ends(model: Model, control: Quantity) -> tuple[Expr, Expr]:
    """Of its lever. That of a control from a list is a position in the list."""
    if control.set.members is None:
        return control.set.lower, control.set.upper
    count = len(np.unique(model.value(control.set.members)))
    return broadcast(ONE, control.shape), broadcast(const(count), control.shape)


def _bounded(model: Model, options: PlanOptions) -> Model:
    """With the horizon of one plan."""
    time = model.time
    if not (time.start.constant and time.end.constant):
        raise LeftOut("an end of the horizon is to be optimised")
    if isinstance(options.horizon, float):
        if time.discrete and not options.horizon.is_integer():
            raise ProblemError(f"in discrete time the horizon is a number of steps, not {options.horizon:g}")
        return replace(model, time=replace(time, end=time.start + const(options.horizon)))
    if model.endless:
        raise LeftOut("the horizon is endless; give a plan's length as the option 'horizon'")
    return model
