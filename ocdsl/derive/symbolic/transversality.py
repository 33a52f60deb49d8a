"""The minimum principle's conditions at the ends, at waypoints and between phases, and on the variables.

All come from one function: the objective with its constraints, plus each costate times the state that it
starts from. Its gradient by a state at some time is the costate just before that time.
"""

import math

import sympy as sp

from ocdsl.derive.structure import Feature
from ocdsl.derive.symbolic.algebra import tidy
from ocdsl.derive.symbolic.minimizer import at_bounds
from ocdsl.derive.symbolic.notation import After, Before, Integral, Limit, Partial, Total, equation
from ocdsl.derive.symbolic.page import Page, joined
from ocdsl.derive.symbolic.pmp import Principle, write_constraint
from ocdsl.lowering.held import Sym
from ocdsl.model.arrays import broadcast, inner
from ocdsl.model.calculus import derivative
from ocdsl.model.expr import Expr
from ocdsl.model.graph import ZERO, apply, substitute
from ocdsl.model.model import Quantity


class Transversality:
    def __init__(self, principle: Principle) -> None:
        self.principle, self.scope, self.model = principle, principle.scope, principle.model
        self.lagrangian = lagrangian = principle.lagrangian
        self.start, self.end = self.model.time.start, lagrangian.end
        self.jumps = {phase.end: phase.jumps for phase in self.model.phases[:-1]}
        self.between = [
            t for t in dict.fromkeys([*self.jumps, *lagrangian.moments]) if t not in principle.ends
        ]
        self.fixed = {s.symbol: s.start for s in self.model.states if isinstance(s.start, Expr)}
        first = lagrangian.at(self.start)
        terms = [substitute(lagrangian.value, {first[x]: value for x, value in self.fixed.items()})]
        terms += [inner(self._costate(x, self.start), value) for x, value in self.fixed.items()]
        terms += [
            inner(
                self._costate(x, time, After),
                substitute(self.jumps.get(time, {}).get(x, x), lagrangian.at(time)),
            )
            for time in self.between
            for x in self.model.x
        ]
        self.whole = apply("add", *terms)

    def _costate(self, x: Expr, time: Expr, side: type[Before | After] | None = None) -> Expr:
        shown = self.scope.lower(time)
        return self.scope.at(self.principle.costates[x], side(shown) if side else shown)

    def write(self, page: Page) -> None:
        self._write_constraints(page)
        page.section("Transversality")
        first = self.lagrangian.at(self.start)
        for x in (s.symbol for s in self.model.states if s.start is None):
            self._equate(page, self._costate(x, self.start), -derivative(self.whole, first[x]))
        for time in self.between:
            self._write_between(page, time)
        if self.model.endless and not self.model.stop:
            self._write_endless(page)
        else:
            last = self.lagrangian.at(self.end)
            for x in self.model.x:
                self._equate(page, self._costate(x, self.end), derivative(self.whole, last[x]))
        for variable in self.model.variables:
            self._write_variable(page, variable)
        if self.model.stop:
            self._write_stop(page)
        if self.lagrangian.once:
            page.say(
                "The multipliers here are constants, found by meeting their constraints. This is the normal "
                "case, in which the cost has weight 1."
            )

    def _equate(self, page: Page, left: Expr, right: Expr, name: str = "transversality") -> None:
        for each in page.assign(left, right):
            page.append(name, each)

    def _write_constraints(self, page: Page) -> None:
        scope, lagrangian = self.scope, self.lagrangian
        page.section("Boundary conditions")
        for x, value in self.fixed.items():
            self._equate(page, lagrangian.at(self.start)[x], value, "boundary")
        if scope.has(Feature.RANDOM_START):
            page.say("The start is random and is seen, so the conditions hold for each of its values.")
        for time, jumps in self.jumps.items():
            for x, value in jumps.items():
                after = scope.at(x, After(scope.lower(time)))
                self._equate(page, after, substitute(value, lagrangian.at(time)), "boundary")
        for multiplier in lagrangian.once:
            write_constraint(page, multiplier)
        used = [m.residual for m in lagrangian.once] + [e.meaning for e in lagrangian.integrals if e.meaning]
        for each in lagrangian.integrals:
            if any(each.symbol in e.symbols for e in used) or each.meaning:
                for (name, body), ranges in scope.elements(each.symbol, each.body):
                    page.equate(name, self._accumulated(body, self.start, self.end), ranges)
        if periodic := [scope.lower.array(s.symbol) for s in self.model.states if s.boundary]:
            page.say(
                "Whole turns may be added to ", *joined(periodic), "; each number of turns is a candidate."
            )

    def _accumulated(self, body: Sym, start: Expr, end: Expr) -> Sym:
        first, last = self.scope.lower(start), self.scope.lower(end)
        if self.model.time.discrete:
            return Total(body, self.scope.t, first, last - 1)
        return Integral(body, self.scope.t, first, last)

    def _write_between(self, page: Page, time: Expr) -> None:
        scope, here = self.scope, self.lagrangian.at(time)
        changed = 0
        for x in self.model.x:
            slope, after = derivative(self.whole, here[x]), self._costate(x, time, After)
            if slope is after:
                continue
            changed += 1
            if not self.model.time.discrete:
                self._equate(page, self._costate(x, time, Before), slope)
                continue
            extra = substitute(slope, {after: broadcast(ZERO, x.shape)})
            for (at, p, more), ranges in scope.elements(x, self._costate(x, time), extra):
                usual = Partial(self.principle.augmented_symbol(0), at)
                page.append("transversality", page.equate(p, usual + more, ranges))
        if changed < len(self.model.x) and not self.model.time.discrete:
            page.say(f"The {'other ' * bool(changed)}costates are continuous at ", scope.lower(time), ".")

    def _write_endless(self, page: Page) -> None:
        scope, principle = self.scope, self.principle
        worth = apply("add", ZERO, *(inner(p, x) for x, p in principle.costates.items()))
        limit = Limit(
            scope.lower(apply("exp", -principle.discount * self.model.time.symbol) * worth), scope.t
        )
        remark = ("(the usual condition; some problems without an end break it)",)
        page.append("transversality", page.equate(limit, 0, remark=remark))

    def _hamiltonian_at(self, time: Expr, side: type[Before | After] | None = None) -> Expr:
        shown = self.scope.lower(time)
        return self.scope.at(self.principle.symbol, side(shown) if side else shown)

    def _worth_of_time(self, v: Expr) -> Expr:
        """The derivative by a variable of everything but the integrands."""
        gains = [self._hamiltonian_at(self.end) * self.end, -self._hamiltonian_at(self.start) * self.start]
        gains += [
            (self._hamiltonian_at(t, Before) - self._hamiltonian_at(t, After)) * t for t in self.between
        ]
        return derivative(apply("add", self.whole, *gains), v)

    def _write_variable(self, page: Page, variable: Quantity) -> None:
        scope, v = self.scope, variable.symbol
        times = (self.start, self.end, *self.between)
        if not variable.set.real or (self.model.time.discrete and any(v in t.symbols for t in times)):
            page.say(
                "The conditions hold for each value of ", scope.lower.array(v), "; the least cost decides."
            )
            page.show_set(variable)
            return
        edges = [self.start, *(phase.end for phase in self.model.phases[:-1]), self.end]
        slopes = [derivative(self.principle.augmented(k), v) for k in range(len(edges) - 1)]
        factor = apply("exp", -self.principle.discount * self.model.time.symbol)
        parts = (
            v,
            self._worth_of_time(v),
            variable.set.lower,
            variable.set.upper,
            *(factor * s for s in slopes),
        )
        for (at, total, low, high, *bodies), ranges in scope.elements(*parts):
            for body, start, end in zip(bodies, edges, edges[1:], strict=False):
                total += self._accumulated(tidy(body), start, end) if body != 0 else 0
            low, high = (sp.S(n) if math.isinf(n := scope.value(end)) else end for end in (low, high))
            limits = at_bounds(at, low, high)
            remark = ("(for ", at, *("; ",) * bool(limits), *limits, ")")
            page.append("transversality", page.equate(total, 0, ranges, remark))
        if any(v in t.symbols for t in self.between) and self.model.phases:
            page.say(
                "This holds while the phases on both sides of ", scope.lower.array(v), " have some length."
            )

    def _write_stop(self, page: Page) -> None:
        lower = self.scope.lower
        remark = ("(for the time ", lower(self.end), " at which the process stops)")
        page.append("transversality", page.equate(lower(self._worth_of_time(self.end)), 0, remark=remark))
        if not self.model.endless:
            ends = equation(lower(self.end), lower(self.model.time.end))
            free = equation(lower(self.lagrangian.once[-1].symbol), 0)
            page.say(
                "If it does not stop early, ",
                ends,
                " and ",
                free,
                " replace this and the stopping condition.",
            )
