"""The model's own functions, their Jacobians, and a policy."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ocdsl.derive.structure import risk
from ocdsl.lowering.kernel import Window
from ocdsl.methods.export.plain import Plain
from ocdsl.methods.export.subject import LeftOut, Subject, places
from ocdsl.methods.sampling.laws import drawn, normals_for
from ocdsl.methods.sampling.plant import plant_step
from ocdsl.methods.sampling.process import DT, END
from ocdsl.methods.simulation.loop import applied_controls
from ocdsl.model.arrays import broadcast
from ocdsl.model.calculus import partial
from ocdsl.model.expr import Expr, Shape
from ocdsl.model.flat import size
from ocdsl.model.functionals import Cost, split
from ocdsl.model.graph import ONE, ZERO, apply, get, indices, substitute_all, table, where
from ocdsl.results.policies import PathFeedback
from ocdsl.results.solution import Deferred, Solution
from ocdsl_codegen.targets.standalone.routine import Data, Parameter, Routine

Maker = Callable[[], list[Routine]]
Axes = Sequence[Sequence[Expr]]  # to differentiate along, each a flat vector


class Functions:
    def __init__(self, subject: Subject) -> None:
        model = self.model = subject.model
        self.subject, self.time = subject, model.time.symbol
        self.normals = [normals_for(noise.symbol, noise.law) for noise in model.noises]
        self.draws = {
            n.symbol: drawn(model, n.law, z) for n, z in zip(model.noises, self.normals, strict=True)
        }
        self.both = {"state": model.x, "control": model.u}

    def makers(self, solution: Solution | None) -> Iterator[tuple[str, Maker]]:
        yield "initial_state", self.initial_state
        yield "drift", self.drift
        yield "noise_matrix", self.noise_matrix
        yield "step", self.step
        yield "running_cost, terminal_cost", self.costs
        yield "policy", lambda: self.policy(solution)

    def initial_state(self) -> list[Routine]:
        r = Routine("initial_state", "The problem's own start; NaN where that is random or free.")
        self.subject.entry(r).at().put(Window(r.result("state", size(self.model.x))), self.subject.starts)
        return [r]

    def drift(self) -> list[Routine]:
        if self.model.time.discrete:
            raise LeftOut("time is discrete; use step")
        return self._with_jacobians(
            "drift", "The state's rate of change, without noise.", self._by_phase("rate")
        )

    def noise_matrix(self) -> list[Routine]:
        if self.model.time.discrete or not self.normals:
            raise LeftOut("there is no Wiener noise")
        gains = self._by_phase("diffusion")
        doc = "G in d(state) = drift dt + G dB, where B is a standard Brownian motion."
        zero = {z: broadcast(ZERO, z.shape) for z in self.normals}
        return self._with_jacobians("noise_matrix", doc, gains, [self.normals], zero)

    def step(self) -> list[Routine]:
        model = self.model
        if model.phases:
            raise LeftOut("the horizon has phases")
        doc = "The next state." if model.time.discrete else "The state after one Euler step of length dt."
        doc += " Periodic and reflecting states stay in their sets; no wall or stop is tested."
        doc += " The noise is a function of `normals`, which are standard and by default zero." * bool(
            self.normals
        )
        end = plant_step(model, self.draws, self.normals, ()).end
        clock = {END: self.time + DT} | ({DT: ONE} if model.time.discrete else {})
        return self._with_jacobians("step", doc, [end[x] for x in model.x], definitions=clock)

    def costs(self) -> list[Routine]:
        parts, word = self._cost(), "reward" if self.subject.sign < 0 else "cost"
        doc = f"The {word} of a {'step' if self.model.time.discrete else 'unit of time'}."
        routines = self._with_jacobians("running_cost", doc, parts.running + parts.average)
        routines += self._with_jacobians("terminal_cost", f"The {word} of ending here.", parts.terminal)
        if parts.waypoints:
            due = [where(apply("eq", self.time, t), charge, ZERO) for t, charge in parts.waypoints.items()]
            doc = f"The {word} of the `at` terms whose time is exactly t."
            routines += self._with_jacobians("waypoint_cost", doc, apply("add", *due))
        return routines

    def policy(self, solution: Solution | None) -> list[Routine]:
        if solution is None:
            raise LeftOut("no solution was given")
        model, policy = self.model, solution.feedback
        policy = policy.function if isinstance(policy, Deferred) else policy
        doc = f"The control that '{solution.method}' found, for the params that it was solved with."
        if isinstance(policy, PathFeedback) and np.isnan(policy.matrices).any():
            doc += " Where the plan has no gain, its control is followed blindly."
            policy = replace(policy, matrices=np.nan_to_num(policy.matrices))
        if not (law := policy and policy.formula(self.time, model.x)):
            raise LeftOut("the solution's policy is no formula")
        known = {s: table(value) for s, value in {**model.param_values, **law[1]}.items()}
        r = Routine("policy", doc + " Beyond the times and states that it covers, it is not to be trusted.")
        bindings = {self.time: r.number("t"), **places(r.given("state", size(model.x)), model.x)}
        frame = self.subject.entry(r, known)
        r.parameters.remove(frame.params)
        frame.at(bindings).put(
            Window(r.result("control", size(model.u))), list(applied_controls(model, law[0]).values())
        )
        return [r]

    def _by_phase(self, part: str) -> list[Expr]:
        found = []
        for state in self.model.states:
            *earlier, value = (getattr(equation, part) for equation in state.dynamics)
            for phase, own in reversed(list(zip(self.model.phases, earlier, strict=False))):
                value = where(apply("lt", self.time, phase.end), own, value)
            found.append(broadcast(value, state.shape))
        return found

    def _cost(self) -> Cost:
        if self.model.objective is None:
            raise LeftOut("there is no objective")
        attitude = risk(self.model)
        objective = attitude.model.objective if attitude else None
        parts = split(self.subject.sign * objective.value if objective else self.model.objective.value)
        if parts.rest is not ZERO or parts.running.whole:
            raise LeftOut("the objective is not a sum of running and end costs")
        return parts

    def _with_jacobians(
        self,
        name: str,
        doc: str,
        value: Expr | Sequence[Expr],
        axes: Axes = (),
        definitions: Mapping[Expr, Expr] | None = None,
    ) -> list[Routine]:
        """A scalar, or a flat vector. The function itself is its derivative along `axes`."""
        scalar = isinstance(value, Expr)
        exprs = [value] if isinstance(value, Expr) else value
        exprs = substitute_all(exprs, self.draws)
        shape = (() if scalar else (size(exprs),)) + tuple(map(size, axes))
        r, scope = self._opened(name, doc, exprs, definitions)
        _differentiate(r, scope, r.result("value", *shape), exprs, axes)
        doc = f"The derivatives of {name}. The last axis is that of the state, or of the control."
        slopes, scope = self._opened(
            f"{name}_{'gradient' if scalar else 'jacobians'}", doc, exprs, definitions
        )
        for argument in (p.name for p in slopes.of("given") if p.name in self.both):
            symbols = self.both[argument]
            result = slopes.result(f"by_{argument}", *shape, size(symbols))
            _differentiate(slopes, scope, result, exprs, [*axes, symbols])
        return [r, slopes]

    def _opened(
        self, name: str, doc: str, exprs: Sequence[Expr], definitions: Mapping[Expr, Expr] | None
    ) -> tuple[Routine, Plain]:
        """With its arguments."""
        model, r = self.model, Routine(name, doc)
        used = {s for e in exprs for s in self.subject.resolved(e, definitions).symbols if not s.constant}
        bindings = {self.time: r.number("t"), **places(r.given("state", size(model.x)), model.x)}
        if not name.startswith("terminal") or used & {*model.u}:
            bindings |= places(r.given("control", size(model.u)), model.u)
        if name.startswith("step") and not model.time.discrete:
            bindings[DT] = r.number("dt")
        if used & {*self.normals} or (name.startswith("step") and self.normals):
            still = Data("STILL", np.zeros(size(self.normals)))
            bindings |= places(r.given("normals", size(self.normals), default=still), self.normals)
        if unknown := sorted(s.name for s in used - bindings.keys()):
            raise LeftOut(f"'{unknown[0]}' has no value outside a path")
        return r, self.subject.entry(r, definitions).at(bindings)


def _differentiate(r: Routine, scope: Plain, result: Parameter, exprs: Sequence[Expr], axes: Axes) -> None:
    if not axes:
        scope.put(Window(result), exprs)
        return
    r.copy(result, 0)
    widths = [math.prod(map(size, axes[k:])) for k in range(len(axes) + 1)]

    def blocks(element: Expr, over: tuple[Expr, ...], strides: list[int], offset: int, depth: int) -> None:
        if depth == len(axes):
            scope.fill(Window(result, offset), over, element, strides or [1])
            return
        for s in axes[depth]:
            at, unit = indices(s.shape), widths[depth + 1]
            blocks(partial(element, s, at), over + at, strides + _strides(s.shape, unit), offset, depth + 1)
            offset += s.size * unit

    row = 0
    for expr in exprs:
        own = indices(expr.shape)
        blocks(get(expr, *own), own, _strides(expr.shape, widths[0]), row * widths[0], 0)
        row += expr.size


def _strides(shape: Shape, unit: int) -> list[int]:
    return [unit * math.prod(shape[k + 1 :]) for k in range(len(shape))]
