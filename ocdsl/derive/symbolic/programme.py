"""What the equations for a cost-to-go share: costs in the money of time t, and boundary conditions."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import sympy as sp

from ocdsl.derive.structure import Feature, Unfit, admit
from ocdsl.derive.symbolic.notation import After, Applied, Before, Drawn, Expectation, Minimum, Word, equation
from ocdsl.derive.symbolic.page import Page, Words, joined, written
from ocdsl.derive.symbolic.scope import Scope
from ocdsl.lowering.held import Sym
from ocdsl.model.calculus import degree, partial
from ocdsl.model.expr import Expr, postorder
from ocdsl.model.functionals import INSTANTS, Cost, discounted, functionals
from ocdsl.model.graph import ZERO, apply, substitute
from ocdsl.model.model import Constraint, Distribution, State

_REFUSED = (
    Feature.NO_OBJECTIVE,
    Feature.UNKNOWN,
    Feature.OBSERVATIONS,
    Feature.KL,
    Feature.VARIANCE,
    Feature.RISK,
    Feature.NOT_ADDITIVE,
)


def admit_additive(scope: Scope, *refused: Feature, also: tuple[Feature, ...] = ()) -> None:
    """Refuse these, and whatever has no cost-to-go of time and state alone."""
    admit(scope.model, *also, *(f for f in Feature if f not in (*_REFUSED, *refused)))


@dataclass(frozen=True)
class Unknown:
    """The function that an equation is for, and its value where the cost-to-go is given."""

    symbol: Expr
    of_cost: Callable[[Sym], Sym]
    forbidden: Sym  # where the cost-to-go is infinite
    cost: Callable[[Sym], Sym]  # the way back


class Programme:
    def __init__(self, scope: Scope, parts: Cost, discounting: bool = True) -> None:
        self.scope, self.parts = scope, parts
        self.model = model = scope.model
        self.t = model.time.symbol
        self.path = [c for c in model.constraints if not c.once]
        self.walls: dict[Expr, list[Expr]] = {}  # by time: conditions on the state then
        self.outer: list[Expr] = []  # conditions on the start and on the variables
        self._admit()
        self.average = parts.average is not ZERO
        running = parts.average if self.average else parts.running
        self.constant = parts.constant
        self.untimed = self._ends_freely()  # whether the end time is traded for a running cost
        if self.untimed:
            running += partial(self.constant, model.time.end)
            self.constant = substitute(self.constant, {model.time.end: model.time.start})
        leading = parts.terminal if running is ZERO and model.stop else running
        found = discounted(model, leading) if discounting and not self.average else None
        self.discount = found[0] if found else ZERO
        self.running, self.terminal = self.current(running), self.current(parts.terminal)
        # θ in the money of time t, where there is noise ahead for it to act on.
        self.theta = (
            scope.risk.exact * apply("exp", -self.discount * self.t) if scope.risk and scope.noises else ZERO
        )
        self.stationary = self.untimed or (model.endless and not self._mentions(self.t) and not self._timed())

    def current(self, cost: Expr) -> Expr:
        """A cost in the money of the time at which it falls."""
        if self.discount is ZERO or cost is ZERO:
            return cost
        rate, plain = discounted(self.model, cost) or (ZERO, cost)
        same = np.isclose(self.model.value(rate), self.model.value(self.discount), rtol=1e-14, atol=0)
        return plain if same else cost * apply("exp", self.discount * self.t)

    def _admit(self) -> None:
        model, parts = self.model, self.parts
        assert model.objective is not None
        where = model.objective.span
        others = (parts.running, parts.terminal, *parts.waypoints.values())
        if parts.average is not ZERO and (
            any(e is not ZERO for e in others) or model.stop or not model.endless
        ):
            raise Unfit(where, "a long-run average is mixed with costs that end")
        if self.scope.risk and (parts.average is not ZERO or self.scope.has(Feature.KL)):
            raise Unfit(self.scope.risk.span, "the risk is that of a long-run average, or of a 'kl' cost")
        if any(e.mentions("control") for e in (parts.initial, *parts.waypoints.values())) or (
            parts.terminal.mentions("control") and not model.stop
        ):
            raise Unfit(where, "a cost at one time depends on a control")
        for constraint in model.constraints:
            if not constraint.once and constraint.condition.whole:
                raise Unfit(constraint.span, "a constraint along the path depends on another time as well")
            if constraint.once:
                self._place(constraint)
        if model.endless and not model.stop and (parts.terminal is not ZERO or model.time.end in self.walls):
            raise Unfit(model.time.span, "the horizon has no end for 'final' to be taken at")

    def _place(self, constraint: Constraint) -> None:
        time = self.model.time
        conjuncts = postorder(constraint.condition, children=lambda e: e.args if e.op == "and" else ())
        for condition in (e for e in conjuncts if e.op != "and"):
            found = functionals(condition)
            times = {{"initial": time.start, "final": time.end}.get(f.op, f.args[0]) for f in found}
            if len(times) > 1 or any(f.op not in INSTANTS or f.args[-1].whole for f in found):
                reason = "the constraint spans several times, so time and state do not decide the cost-to-go"
                raise Unfit(constraint.span, reason)
            if any(t.free for t in times) or condition.mentions("control"):
                raise Unfit(constraint.span, "the constraint is not on the state at one time")
            plain = substitute(condition, {f: f.args[-1] for f in found})
            at = next(iter(times), time.start)
            (self.outer if at is time.start else self.walls.setdefault(at, [])).append(plain)

    def _uses(self) -> Iterator[Expr]:
        model = self.model
        yield from (e for state in model.states for d in state.dynamics for e in (d.rate, d.diffusion))
        yield from (argument for noise in self.scope.noises for argument in noise.law.arguments)
        yield from (c.condition for c in self.path)
        yield from (condition for conditions in self.walls.values() for condition in conditions)
        yield from [model.stop.condition] if model.stop else []

    def _mentions(self, symbol: Expr) -> bool:
        return any(symbol in e.symbols for e in (self.running, self.terminal, self.theta, *self._uses()))

    def _timed(self) -> bool:
        return bool(self.model.phases or self.parts.waypoints or self.walls.keys() - {self.model.time.end})

    def _ends_freely(self) -> bool:
        """Whether the problem is to reach a target whenever that is cheapest, and nothing depends on time."""
        model, parts, end = self.model, self.parts, self.model.time.end
        free = any(v.symbol is end and v.set.real for v in model.variables) and model.time.start.constant
        if not free or model.time.discrete or model.stop or self.scope.noises or self._timed():
            return False
        starts = [state.start for state in model.states if isinstance(state.start, Expr)]
        uses = (parts.running, parts.terminal, parts.initial, *self.outer, *starts, *self._uses())
        timeless = all(e.symbols.isdisjoint({end, self.t}) for e in uses)
        return timeless and end in self.walls and degree(parts.constant, [end]) <= 1

    def applied(self, function: Expr, time: Sym | None = None, state: list[Sym] | None = None) -> Sym:
        """`J(t, x)`, or the same at another time or state."""
        lower = self.scope.lower
        state = [lower.array(x) for x in self.model.x] if state is None else state
        when = [] if self.stationary else [self.scope.t if time is None else time]
        return Applied(lower(function), *when, *state) if when or state else lower(function)

    def cost_to_go(self) -> Unknown:
        return Unknown(self.scope.letter("cost-to-go", "J", "V", "W"), lambda j: j, sp.oo, lambda j: j)

    @property
    def mean(self) -> Sym:
        """The long-run cost per unit time."""
        return self.scope.lower(self.scope.letter("average cost", "g", "η", "κ"))

    def introduce(self, page: Page, *more: str | Sym) -> None:
        lower = self.scope.lower
        function = self.applied(self.cost_to_go().symbol)
        expected = ("expected " if self.theta is ZERO else "risk-sensitive ") * bool(self.scope.noises)
        least = f" is the least {expected}cost"
        if self.average:
            relative = " is the cost-to-go relative to it, which is fixed up to a constant."
            page.say(self.mean, f"{least} per unit time, and ", function, relative, *more)
        elif self.discount is ZERO:
            page.say(function, f"{least}-to-go.", *more)
        else:
            factor = lower(apply("exp", -self.discount * self.t))
            page.say(function, f"{least}-to-go, with the factor ", factor, " taken out.", *more)

    def conditions(self, phase: int) -> list[Expr]:
        return [c.condition for c in self.path if phase in (c.phases or [phase])]

    def write_limits(self, page: Page, phase: int) -> None:
        """What the minimum ranges over."""
        bounded = [control for control in self.model.controls if self.model.bounded(control)]
        mixed = [c for c in self.conditions(phase) if c.mentions("control", "noise")]
        if bounded or mixed:
            page.say("The minimum is over:")
        for control in bounded:
            page.show_set(control)
        for condition in mixed:
            page.show_condition(condition, ("whatever the noise",) * condition.mentions("noise"))

    def write_boundary(self, page: Page, unknown: Unknown) -> None:
        page.section(f"Boundary conditions on {unknown.symbol.name}")
        self._write_end(page, unknown)
        self._write_between(page, unknown)
        self._write_region(page, unknown)
        if self.model.endless and not self.model.stop and not self.average:
            page.say(
                "With no end, ", self.scope.lower(unknown.symbol), " is the limit for ever longer horizons."
            )
            if self.scope.noises and self.discount is ZERO:
                page.say(
                    "With noise and no discount that cost is usually infinite; 'average' gives its rate."
                )
        self.write_optimum(page, unknown)

    def _write_end(self, page: Page, unknown: Unknown) -> None:
        model, lower = self.model, self.scope.lower
        walls = self.walls.get(model.time.end, [])
        end = lower(model.time.end)
        if self.untimed:
            page.say("On the target the path may end, so there")
            page.append(
                "value_boundary",
                limit := sp.Le(self.applied(unknown.symbol), lower(self.terminal), evaluate=False),
            )
            page.show(limit, remark=("with equality where ending is best. The target is:",))
            for condition in walls:
                page.show_condition(condition)
            return
        if not model.endless:
            self._given(page, unknown, end, substitute(self.terminal, {self.t: model.time.end}))
        if model.stop and not model.stop.condition.mentions("control"):
            self._given(
                page, unknown, None, self.terminal, ("if ", self.scope.condition(model.stop.condition))
            )
        self._write_walls(page, unknown, walls, ("At the end",))

    def _given(self, page: Page, unknown: Unknown, time: Sym | None, cost: Expr, remark: Words = ()) -> None:
        value = unknown.of_cost(self.scope.lower(cost))
        self._keep(page, unknown, page.equate(self.applied(unknown.symbol, time), value, remark=remark))

    def _keep(self, page: Page, unknown: Unknown, condition: Sym) -> None:
        page.append("desirability_boundary" if unknown.forbidden == 0 else "value_boundary", condition)

    def _write_walls(self, page: Page, unknown: Unknown, walls: list[Expr], when: Words) -> None:
        if walls:
            page.say(*when, ", ", equation(self.scope.lower(unknown.symbol), unknown.forbidden), " unless:")
        for condition in walls:
            page.show_condition(condition)
        exact = any(e.op == "eq" for e in postorder(*walls))
        if exact and self.scope.noises and not self.model.time.discrete:
            page.say(
                "Under noise an exact target has no finite cost. It is the limit of ever narrower targets, "
                "in which the cost-to-go grows by a constant and the control settles."
            )

    def _write_between(self, page: Page, unknown: Unknown) -> None:
        model, lower = self.model, self.scope.lower
        jumps = {phase.end: phase.jumps for phase in model.phases[:-1]}
        for time in dict.fromkeys([*jumps, *self.parts.waypoints, *self.walls]):
            if time is model.time.end and time not in self.parts.waypoints:
                continue
            shown, to = lower(time), {self.t: time}
            moved = jumps.get(time, {})
            state = [
                written(self.scope, substitute(moved[x], to)) if x in moved else lower.array(x)
                for x in model.x
            ]
            cost = unknown.of_cost(lower(substitute(self.current(self.parts.waypoints.get(time, ZERO)), to)))
            after = self.applied(unknown.symbol, After(shown), state)
            joint = cost * after if unknown.forbidden == 0 else cost + after
            if time in jumps or time in self.parts.waypoints:
                page.say("Across ", equation(self.scope.t, shown), ":")
                self._keep(page, unknown, page.equate(self.applied(unknown.symbol, Before(shown)), joint))
            if time is not model.time.end:
                self._write_walls(
                    page, unknown, self.walls.get(time, []), ("At ", equation(self.scope.t, shown))
                )

    def _write_region(self, page: Page, unknown: Unknown) -> None:
        model = self.model
        walled = [s for s in model.states if model.bounded(s) and not s.boundary]
        pure = [c for c in self.path if not c.condition.mentions("control", "noise")]
        if walled or pure:
            page.say(
                "At every time, ", equation(self.scope.lower(unknown.symbol), unknown.forbidden), " unless:"
            )
        for state in walled:
            page.show_set(state)
        for constraint in pure:
            names = [model.phases[k].name for k in constraint.phases or ()]
            page.show_condition(constraint.condition, ("during ", *joined(names)) if names else ())
        for state in model.states:
            write_seam(page, state, unknown.symbol)

    def write_optimum(self, page: Page, unknown: Unknown) -> None:
        scope, model, lower = self.scope, self.model, self.scope.lower
        start = model.time.start
        known = {s.symbol: s.start for s in model.states if isinstance(s.start, Expr) and s.start.size <= 4}
        state = [written(scope, known[x]) if x in known else lower.array(x) for x in model.x]
        to = {**known, self.t: start}
        value = self.mean if self.average else unknown.cost(self.applied(unknown.symbol, lower(start), state))
        value = value * lower(apply("exp", -self.discount * start))
        value += lower(substitute(self.parts.initial + self.constant, to))
        drawn = [s for s in model.states if isinstance(s.start, Distribution)]
        if drawn and not self.average:
            theta = lower(scope.risk.exact if scope.risk else ZERO)
            value = certainty_equivalent(value, theta, [lower.array(s.symbol) for s in drawn])
        chosen = [v for v in model.variables if not (self.untimed and v.symbol is model.time.end)]
        chosen += [s for s in model.states if s.start is None]
        value = Minimum(value, *(lower.array(q.symbol) for q in chosen)) if chosen else value
        page.say(
            "The optimal cost, which is minus the objective, is:"
            if scope.maximize
            else "The optimal cost is:"
        )
        page.show(value)
        page.results["optimum"] = value
        for s in model.states:
            if s.symbol not in known:
                write_start(page, s)
        for quantity in (q for q in chosen if not isinstance(q, State)):
            page.show_set(quantity)
        for condition in self.outer:
            page.show_condition(substitute(condition, to))
        if self.untimed:
            page.say(
                "This holds while the best end time lies within the bounds of ", lower(model.time.end), "."
            )


def certainty_equivalent(cost: Sym, theta: Sym, drawn: list[Sym]) -> Sym:
    """Over these random quantities. For θ = 0 it is the mean."""
    if theta == 0:
        return Expectation(cost, *drawn)
    return sp.log(Expectation(sp.exp(theta * cost), *drawn)) / theta


def write_start(page: Page, state: State) -> None:
    if isinstance(state.start, Distribution):
        write_law(page, state.symbol, state.start)
    elif state.start is not None:
        page.assign(state.symbol, state.start, ("at the start",))


def write_law(page: Page, quantity: Expr, law: Distribution, remark: Words = ()) -> None:
    scope = page.scope
    if law.name == "choice":
        name = scope.lower.array(quantity)
        page.show(
            Drawn(name, Applied(Word(law.name), *(written(scope, a) for a in law.arguments))), remark=remark
        )
        return
    for (name, *arguments), ranges in scope.elements(quantity, *law.arguments):
        page.show(Drawn(name, Applied(Word(law.name), *arguments)), ranges=ranges, remark=remark)


def write_seam(page: Page, state: State, function: Expr) -> None:
    """What holds at the ends of a state that is periodic or reflecting."""
    scope = page.scope
    if state.boundary == "periodic":
        page.say(scope.lower(function), " is periodic over:")
        page.show_set(state)
    elif state.boundary and scope.model.time.discrete:
        page.say("A step beyond an end is turned back into:")
        page.show_set(state)
    elif state.boundary:
        page.say("Since ", scope.lower.array(state.symbol), " is reflecting:")
        parts = (scope.slope(function, state.symbol), state.symbol, state.set.lower, state.set.upper)
        for (slope, x, *ends), ranges in scope.elements(*parts):
            walls = [equation(x, end) for end in ends if not end.is_infinite]
            if walls:
                page.equate(slope, 0, ranges, ("at ", *joined(walls)))
