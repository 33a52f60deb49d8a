"""Pontryagin's minimum principle, in continuous and in discrete time."""

from functools import cached_property

import sympy as sp

from ocdsl.derive.structure import Feature, admit
from ocdsl.derive.symbolic.algebra import tidy
from ocdsl.derive.symbolic.lagrangian import Lagrangian, Multiplier
from ocdsl.derive.symbolic.laws import Element
from ocdsl.derive.symbolic.minimizer import Minimizer, has_steps, stationary
from ocdsl.derive.symbolic.notation import Rate, equation
from ocdsl.derive.symbolic.page import Page, Words, joined
from ocdsl.derive.symbolic.scope import Scope
from ocdsl.lowering.held import Sym
from ocdsl.lowering.sympy import truth
from ocdsl.model.arrays import inner
from ocdsl.model.calculus import derivative
from ocdsl.model.expr import Expr
from ocdsl.model.functionals import discounted
from ocdsl.model.graph import ONE, ZERO, apply

_HONOURED = (
    Feature.CONTINUOUS_TIME,
    Feature.DISCRETE_TIME,
    Feature.NO_CONTROL,
    Feature.FINITE_VARIABLE,
    Feature.VARIABLE,
    Feature.ENDLESS,
    Feature.STOP,
    Feature.BOUNDED_CONTROL,
    Feature.BOUNDED_STATE,
    Feature.PERIODIC,
    Feature.FREE_START,
    Feature.PATH_CONSTRAINT,
    Feature.ONCE_CONSTRAINT,
    Feature.WAYPOINT_COST,
    Feature.NOT_ADDITIVE,
)


class Principle:
    """H = L + p·f, where the costate p is the gradient of the cost-to-go."""

    def __init__(self, scope: Scope) -> None:
        self.scope, self.model = scope, scope.model
        self.discrete = self.model.time.discrete
        # A random start is seen before any control is chosen, but not before a variable is.
        unseen = self.model.variables or scope.has(Feature.FREE_START)
        seen = () if unseen or scope.risk else (Feature.RANDOM_START,)
        admit(
            self.model,
            *_HONOURED,
            *seen,
            *(() if self.discrete else (Feature.FINITE_CONTROL, Feature.PHASES)),
        )
        head = scope.letter("costate", "p", "λ", "q")
        self.costates = {x: scope.member(head, x.name, x.shape) for x in self.model.x}
        self.symbol = scope.letter("hamiltonian", "H", "ℋ")
        self.lagrangian = Lagrangian(scope)
        running = self.lagrangian.running
        current = discounted(self.model, running) if self.model.endless and not self.model.stop else None
        if current and self.lagrangian.moments.keys() - {self.model.time.start}:
            current = None
        self.discount, self.running = current or (ZERO, running)

    @cached_property
    def following(self) -> dict[Expr, Expr]:
        """The costates as they stand in H."""
        later = self.scope.t + 1
        return {x: self.scope.at(p, later) if self.discrete else p for x, p in self.costates.items()}

    def hamiltonian(self, phase: int) -> Expr:
        factor = apply("exp", -self.discount) if self.discrete else ONE
        flows = (factor * inner(self.following[s.symbol], s.dynamics[phase].rate) for s in self.model.states)
        return apply("add", self.running, *flows)

    def multipliers(self, phase: int) -> list[Multiplier]:
        return [m for m in self.lagrangian.along if m.phases is None or phase in m.phases]

    def augmented(self, phase: int) -> Expr:
        return apply("add", self.hamiltonian(phase), *(m.term for m in self.multipliers(phase)))

    def augmented_symbol(self, phase: int) -> Sym:
        plain = not self.multipliers(phase)
        return self.scope.lower(self.symbol if plain else self.scope.letter("lagrangian", "L", "Λ"))

    def write_hamiltonian(self, page: Page, phase: int) -> Minimizer:
        scope, lower = self.scope, self.scope.lower
        page.section("Hamiltonian")
        if phase == 0:
            self._introduce(page)
        name, value = lower(self.symbol), lower(self.hamiltonian(phase))
        page.equate(name, value)
        page.keep("hamiltonian", value)
        if multipliers := self.multipliers(phase):
            page.say("Each constraint along the path joins it with a multiplier that varies in time.")
            terms = sp.Add(*(lower(m.term) for m in multipliers))
            page.equate(self.augmented_symbol(phase), name + terms)
            page.keep("lagrangian", value + terms)
            for multiplier in (m for m in multipliers if phase == min(m.phases or [0])):
                write_constraint(page, multiplier)
        held = [c.condition for c in self.model.constraints if not c.once and phase in (c.phases or [phase])]
        minimizer = Minimizer(scope, self.hamiltonian(phase), held, convex=self.discrete)
        if self.model.controls:
            page.section("Optimal control")
            minimizer.write(page, "control", name)
            self._write_mixed(page, phase)
        return minimizer

    def _introduce(self, page: Page) -> None:
        scope, lower = self.scope, self.scope.lower
        pairs = {lower.array(x): lower.array(p) for x, p in self.costates.items()}
        page.results["costates"] = pairs
        if pairs:
            names = list(pairs.values())
            shown = joined(names) if len(names) <= 8 else (names[0], ", ", names[1], ", …")
            words = ("The costates ", " are") if len(names) > 1 else ("The costate ", " is")
            page.say(words[0], *shown, words[1], " the gradient of the cost-to-go along the optimal path.")
        if self.discount is not ZERO:
            factor = lower(apply("exp", -self.discount * self.model.time.symbol))
            page.say("Costs and costates are current values: the factor ", factor, " is taken out.")
        for each in self.lagrangian.integrals:
            if each.meaning is not None:
                for (weight, meaning), ranges in scope.elements(each.weight, each.meaning):
                    page.equate(weight, meaning, ranges, ("(a constant: the weight of this integral)",))

    def _write_mixed(self, page: Page, phase: int) -> None:
        """The conditions that decide the multipliers of constraints on the controls."""
        scope = self.scope
        held = {s for m in self.multipliers(phase) for s in m.residual.symbols}
        controls = [c for c in self.model.controls if c.symbol in held and c.set.real]
        if controls:
            page.say("The multipliers of constraints on the controls follow from:")
        for c in controls:
            slope = derivative(self.augmented(phase), c.symbol)
            for values, ranges in scope.elements(c.symbol, slope, c.set.lower, c.set.upper):
                stationary(page, self.augmented_symbol(phase), Element(*values), ranges)

    def write_equations(self, page: Page, phase: int) -> None:
        scope, t = self.scope, self.scope.t
        page.section("State equations")
        for state in self.model.states:
            x = state.symbol
            after = scope.at(x, t + 1) if self.discrete else x
            for (now, new, rate), ranges in scope.elements(x, after, state.dynamics[phase].rate):
                page.equate(new if self.discrete else Rate(now, t), rate, ranges)
                page.file("state_equations", now, rate, ranges)
        page.section("Costate equations")
        augmented = self.augmented(phase)
        for x, p in self.costates.items():
            slope = derivative(augmented, x)
            change = slope if self.discrete else self.discount * p - slope
            for (now, dated, rate), ranges in scope.elements(
                p, scope.at(p, t) if self.discrete else p, change
            ):
                page.equate(dated if self.discrete else Rate(now, t), rate := tidy(rate), ranges)
                page.file("costate_equations", now, rate, ranges)
        self._write_remarks(page, phase)

    def _write_remarks(self, page: Page, phase: int) -> None:
        scope, hamiltonian = self.scope, self.hamiltonian(phase)
        name = scope.lower(self.symbol)
        if has_steps(hamiltonian, self.model.x):
            page.say(
                "Where ", name, " jumps as the state changes, these do not hold and the costates may jump."
            )
        if self.discrete:
            return
        held = [c.condition for c in self.model.constraints if not c.once]
        timeless = all(self.model.time.symbol not in e.symbols for e in (hamiltonian, *held))
        if timeless and self.discount is ZERO and not self.lagrangian.moments.keys() - self.ends:
            page.say(name, " does not depend on ", scope.t, ", so it is constant along an optimal path.")

    @property
    def ends(self) -> set[Expr]:
        return {self.model.time.start, self.lagrangian.end}


def write_constraint(page: Page, multiplier: Multiplier) -> None:
    """The constraint, with complementarity if it is an inequality."""
    relation = multiplier.relation
    parts = (multiplier.symbol, *relation.test.args, relation.guard)
    for (symbol, left, right, guard), ranges in page.scope.rows(relation.over, *parts):
        if guard == 0:
            continue
        remark: Words = () if guard == 1 else ("if ", truth(guard))
        if relation.test.op == "eq":
            statements = [equation(left, right)]
            remark = ("with multiplier ", symbol, *(", ",) * bool(remark), *remark)
        else:
            limit, sign = sp.Le(left, right, evaluate=False), sp.Ge(symbol, 0, evaluate=False)
            statements = [limit, sign, equation(symbol * (left - right), 0)]
        page.show(*statements, ranges=ranges, remark=remark)
        page.results.setdefault("multipliers", {})[symbol] = left - right
