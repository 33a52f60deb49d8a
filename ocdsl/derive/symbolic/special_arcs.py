"""The minimum principle where the minimum of H does not decide the control: on constraints, and singular."""

from collections.abc import Iterator, Mapping
from functools import cached_property

import sympy as sp

from ocdsl.derive.arcs import MOST_DERIVATIVES, Boundary, Flow, Singular, is_large, placed, slope, zeroed
from ocdsl.derive.symbolic.algebra import combination, size
from ocdsl.derive.symbolic.lagrangian import Multiplier
from ocdsl.derive.symbolic.locus import Locus
from ocdsl.derive.symbolic.minimizer import has_steps, plain_bound
from ocdsl.derive.symbolic.notation import After, Before, equation
from ocdsl.derive.symbolic.page import Page, Words, joined
from ocdsl.derive.symbolic.pmp import Principle
from ocdsl.lowering.held import Sym
from ocdsl.model import flat
from ocdsl.model.arrays import entries
from ocdsl.model.calculus import derivative, partial
from ocdsl.model.conditions import relations
from ocdsl.model.expr import Expr
from ocdsl.model.graph import ZERO, instances

_MOST_STATES, _MOST_CONTROLS, _MOST_CONSTRAINTS = 16, 8, 12
_LONGEST = 160  # a longer formula is kept, and not printed
_JUMPS = (
    "Where the path meets or leaves a constraint on the states alone, its ends included, the "
    "costates may jump by a multiple of that constraint's gradient."
)


def write_special_arcs(page: Page, principle: Principle, phase: int) -> None:
    model = principle.model
    if principle.discrete:
        return
    hamiltonian = principle.hamiltonian(phase)
    small = 0 < flat.size(model.x) <= _MOST_STATES and 0 < flat.size(model.u) <= _MOST_CONTROLS
    if small and not is_large(hamiltonian) and not has_steps(hamiltonian, [*model.x, *model.u]):
        _Constrained(page, principle, phase).write()
        _Singular(page, principle, phase).write()
    elif any(not m.residual.mentions("control") for m in principle.multipliers(phase)):
        page.say(_JUMPS)


class _Arcs:
    def __init__(self, page: Page, principle: Principle, phase: int) -> None:
        self.page, self.principle, self.phase = page, principle, phase
        self.scope, self.model, self.lower = page.scope, principle.model, page.scope.lower
        self.hamiltonian = principle.hamiltonian(phase)
        self.flow = Flow(self.model, {s.symbol: s.dynamics[phase].rate for s in self.model.states})
        self.multipliers = principle.multipliers(phase)
        self.equalities = [m for m in self.multipliers if m.relation.test.op == "eq"]  # always active

    @cached_property
    def alike(self) -> list[int]:
        """The earlier phases that have the same dynamics."""
        rates = [[s.dynamics[k].rate for s in self.model.states] for k in range(self.phase + 1)]
        return [k for k in range(self.phase) if rates[k] == rates[-1]]

    def is_affine(self, expr: Expr, u: Expr) -> bool:
        gain = slope(expr, u)
        return not has_steps(gain, u.symbols) and self.flow.vanishes(slope(gain, u))

    @cached_property
    def controls(self) -> list[Expr]:
        """The elements of those that take real values."""
        return [u for control in self.model.controls if control.set.real for u in entries(control.symbol)]

    def locus(self) -> Locus:
        return Locus(self.scope, list(self.principle.costates.values()), self.principle.running is ZERO)

    def acting(self, expr: Expr) -> list[Expr]:
        return [u for u in self.controls if not self.flow.vanishes(slope(expr, u))]

    def extremals(self, hamiltonian: Expr, laws: Mapping[Expr, Expr]) -> Flow:
        """The flow of states and costates under these laws."""
        free = self.flow.with_costates(hamiltonian, self.principle.costates, self.principle.discount)
        return Flow(self.model, {s: placed(rate, laws) for s, rate in free.rates.items()})

    @cached_property
    def vertices(self) -> dict[Expr, Expr]:
        """The law of each control in which H is quadratic, apart from all the others."""
        found = {}
        for u in self.controls:
            gradient = slope(self.hamiltonian, u)
            if (
                self.acting(gradient) == [u]
                and not has_steps(gradient, u.symbols)
                and self.is_affine(gradient, u)
            ):
                found[u] = -zeroed(gradient, u) / zeroed(slope(gradient, u), u)
        return found

    def ends(self, u: Expr) -> list[float]:
        control = next(c for c in self.model.controls if c.symbol in u.symbols)
        at = entries(control.symbol).index(u)
        return [float(self.model.value(end).flat[at]) for end in (control.set.lower, control.set.upper)]

    def inside(self, controls: list[Expr]) -> Words:
        """The proviso for a result that needs ∂H/∂u = 0."""
        bounded = [self.lower(u) for u in controls if self.ends(u) != [-sp.oo, sp.oo]]
        return ("off the bounds of ", *joined(bounded)) if bounded else ()

    def show(self, statements: list[Sym], remark: Words = ()) -> None:
        """Short ones share a line."""
        if sum(map(size, statements)) <= 24 and statements:
            self.page.show(*statements, remark=remark)
            return
        for statement in statements:
            if size(statement) <= _LONGEST:
                self.page.show(statement, remark=remark)
            else:
                subject = statement.lhs if size(statement.lhs) == 1 else "One condition"
                self.page.say(subject, " has a formula too long to print; the results in Python hold it.")


class _Constrained(_Arcs):
    def write(self) -> None:
        page, known = self.page, [m for k in self.alike for m in self.principle.multipliers(k)]
        if not (multipliers := [m for m in self.multipliers if not any(m is other for other in known)]):
            return
        page.section("Arcs on a constraint")
        page.say("Each result is for an arc on which no other inequality is active.")
        if any(not m.residual.mentions("control") for m in multipliers):
            page.say(
                _JUMPS, " Such a time is ", self.junction, ", and a costate with no jump shown has none."
            )
        for m, mu, left, right in self._elements(multipliers):
            sides = self.lower(left), self.lower(right)
            limit = equation(*sides) if m in self.equalities else sp.Le(*sides, evaluate=False)
            boundary = None if has_steps(left - right, self.model.x) else self.flow.boundary(left - right)
            if boundary is None:
                page.say("No order was found for ", limit, ": its first derivatives hold no control.")
                continue
            page.file("constraint_order", self.lower(mu), sp.Integer(boundary.order))
            kind = f"a state constraint of order {boundary.order}" if boundary.order else "a mixed constraint"
            page.say(limit, f" is {kind}. Along it:")
            self._write_arc(mu, boundary, alone=all(other is m for other in self.equalities))
            if boundary.order and m not in self.equalities:
                self._write_junction(mu, left - right)

    @property
    def junction(self) -> Sym:
        return self.lower(self.scope.letter("junction time", "τ", "θ", "s"))

    def _elements(self, multipliers: list[Multiplier]) -> Iterator[tuple[Multiplier, Expr, Expr, Expr]]:
        """Each scalar constraint's multiplier and sides."""
        room = _MOST_CONSTRAINTS
        for m in multipliers:
            over = m.relation.over
            if (count := sp.prod(i.data.length for i in over)) > room:
                name = self.lower.array(next(iter(m.symbol.symbols)))
                self.page.say("The arcs of ", name, " are left out: there are too many constraints.")
                continue
            room -= count
            parts = (instances(over, e) for e in (m.symbol, *m.relation.test.args, m.relation.guard))
            for mu, left, right, guard in zip(*parts, strict=True):
                if not guard.constant or (
                    self.model.value(guard) and (left - right).mentions("state", "control")
                ):
                    yield m, mu, left, right

    def _write_arc(self, mu: Expr, boundary: Boundary, alone: bool) -> None:
        page, name, locus = self.page, self.lower(mu), self.locus()
        *tangency, last = boundary.derivatives
        for expr in tangency:
            locus.add(locus.opened(expr))
        if locus.empty:
            page.say("The path cannot stay on it.")
            return
        if tangency:
            page.file("tangency", name, locus.equations)
            self.show(locus.equations, ("(tangency)",))
        acting, laws = self.acting(last), {}
        if len(acting) == 1 and self.is_affine(last, u := acting[0]):
            laws = {u: -zeroed(last, u) / zeroed(slope(last, u), u)}
            value = locus.formula(locus.opened(laws[u]))
            page.file("boundary_control", name, {self.lower(u): value})
            self.show([equation(self.lower(u), value)], ("(the boundary control)",))
            if self.scope.value(value) in self.ends(u):
                page.say("That is a bound of ", self.lower(u), ", so the arc does not decide ", name, ".")
                return
        else:
            self._note(mu, [equation(locus.formula(locus.opened(last)), 0)], ("(for the controls to keep)",))
        if tangency and alone:
            self._write_state_multiplier(mu, boundary, laws, locus)
        elif acting and alone:
            u = min(acting, key=lambda u: bool(self.inside([u])))
            value = placed(-slope(self.hamiltonian, u) / slope(last, u), laws)
            self._write_multiplier(mu, locus.formula(locus.opened(value)), [u])

    def _note(self, mu: Expr, equations: list[Sym], remark: Words) -> None:
        self.page.entries("arc_conditions").setdefault(self.lower(mu), []).extend(equations)
        self.show(equations, remark)

    def _write_state_multiplier(
        self, mu: Expr, boundary: Boundary, laws: dict[Expr, Expr], locus: Locus
    ) -> None:
        """It shows after as many derivatives again: of ∂H/∂u, or of what several controls must keep."""
        zero = slope(self.hamiltonian, next(iter(laws))) if laws else boundary.derivatives[-1]
        laws = self.vertices | laws
        flow = self.extremals(self.hamiltonian + mu * boundary.derivatives[0], laws)
        known, zero = locus.equations, placed(zero, laws)
        for _ in range(boundary.order):
            if is_large(zero) or flow.controls_in(zero):
                return
            locus.add(locus.opened(zero))
            zero = flow.rate(zero)
        if is_large(zero) or flow.vanishes(gain := slope(zero, mu)):
            return
        if locus.empty:
            self.page.say("These contradict the costate equations ", *self.inside(list(laws)), ".")
            return
        self._note(mu, [e for e in locus.equations if e not in known], self.inside(list(laws)))
        self._write_multiplier(mu, locus.formula(locus.opened(-zeroed(zero, mu) / gain)), list(laws))

    def _write_multiplier(self, mu: Expr, value: Sym, free: list[Expr]) -> None:
        self.page.file("arc_multipliers", self.lower(mu), value)
        self.show([equation(self.lower(mu), value)], self.inside(free))

    def _write_junction(self, mu: Expr, residual: Expr) -> None:
        scope, principle, lower = self.scope, self.principle, self.lower
        (whole,) = mu.symbols
        sizes = scope.member(scope.letter("jump", "η", "κ", "ω"), whole.name.rpartition("_")[2], whole.shape)
        jump = entries(sizes)[entries(whole).index(mu)]
        gradients = [(p, derivative(residual, x)) for x, p in principle.costates.items()]
        gradients.append((principle.symbol, -partial(residual, self.model.time.symbol)))
        found = []
        for quantity, gradient in gradients:
            sides = (entries(scope.at(quantity, side(self.junction))) for side in (Before, After))
            for before, after, part in zip(*sides, entries(gradient), strict=True):
                if quantity is principle.symbol or lower(part) != 0:
                    found.append(equation(lower(before), lower(after + jump * part)))
        self.page.file("junction", lower(mu), found)
        self.show([*found, sp.Ge(lower(jump), 0, evaluate=False)])


class _Singular(_Arcs):
    def write(self) -> None:
        linear = self._linear(self.phase)
        if not linear or any(self._linear(k) == linear for k in self.alike):
            return
        self.page.section("Singular arcs")
        if self.multipliers:
            self.page.say("Each result is for an arc on which no constraint is active.")
        smooth = {u: law for u, law in self.vertices.items() if not self.inside([u])}
        flow = self.extremals(self.hamiltonian, smooth)
        for u in linear:
            switching = slope(self.hamiltonian, u)
            arc = flow.singular(switching, u)
            held = [w for e in (arc.surface if arc else [switching]) for w in self.acting(e)]
            name = self.lower(u)
            if moving := [self.lower(w) for w in dict.fromkeys(held) if w not in linear]:
                self.page.say("A singular ", name, " depends on how fast ", *joined(moving), " changes.")
            elif arc is None:
                self._write_undecided(u, flow, switching, smooth)
            else:
                self._write_arc(u, arc, list(dict.fromkeys(held)), smooth)

    def _linear(self, phase: int) -> list[Expr]:
        """The controls that may be singular: H is linear in them, and no equality decides them."""
        if any(m.relation.test.op == "eq" for m in self.principle.multipliers(phase)):
            return []
        held = [c for c in self.model.constraints if not c.once and phase in (c.phases or [phase])]
        bounds = [plain_bound(relation) for c in held for relation in relations(c.condition)]
        fixed = [bound[0] for bound in bounds if bound and bound[1] is bound[2]]
        free = [u for u in self.acting(self.hamiltonian) if u not in fixed and len(set(self.ends(u))) > 1]
        return [u for u in free if self.is_affine(self.hamiltonian, u)]

    def _write_undecided(self, u: Expr, flow: Flow, zero: Expr, smooth: Mapping[Expr, Expr]) -> None:
        locus, name = self.locus(), self.lower(u)
        for _ in range(min(MOST_DERIVATIVES, 2 * len(locus.states))):
            if is_large(zero) or self.acting(zero):
                break
            locus.add(locus.opened(zero := zeroed(zero, u)))
            zero = flow.rate(zero)
        self._add_level(locus, u, smooth)
        if locus.empty:
            self.page.say(name, " has no singular arc: its switching function cannot stay at zero.")
            return
        self.page.say(
            "No derivative of its switching function was found to hold ", name, ". It stays at zero only if:"
        )
        self.page.file("singular_surface", name, locus.equations)
        self.show(locus.equations)

    def _write_arc(self, u: Expr, arc: Singular, held: list[Expr], smooth: Mapping[Expr, Expr]) -> None:
        page, name, locus = self.page, self.lower(u), self.locus()
        for zero in arc.surface:
            locus.add(locus.opened(zero))
        level = self._add_level(locus, u, smooth)
        others = (", with ", *joined(map(self.lower, held)), " at a bound") if held else ()
        if locus.empty:
            page.say(name, " has no singular arc", *others, ": its switching function cannot stay at zero.")
            return
        page.say(
            name,
            f" first appears in derivative {len(arc.surface)} of its switching function, so a singular arc ",
            f"is of order {arc.order}. On it",
            *others,
            *level,
            ":",
        )
        page.file("singular_order", name, sp.Integer(arc.order))
        page.file("singular_surface", name, locus.equations)
        self.show(locus.equations)
        if locus.is_zero(locus.reduced(locus.opened(arc.gain))):
            page.say(
                "There the coefficient of ", name, " vanishes too, so that derivative does not decide it."
            )
            return
        control = locus.formula(locus.opened(arc.control), *self._keeping(locus, u, smooth))
        page.file("singular_control", name, control)
        self.show([equation(name, control)], ("(the singular control)",))
        self._write_optimality(name, arc, locus.formula(locus.opened(arc.convexity)))

    def _write_optimality(self, name: Sym, arc: Singular, convexity: Sym) -> None:
        self.page.file("legendre_clebsch", name, convexity)
        sign = self.scope.sign(convexity)
        if sign in (1, -1):
            verdict = "holds" if sign == 1 else "fails, so the arc is not optimal"
            self.page.say(f"The generalised Legendre-Clebsch condition {verdict}.")
        else:
            remark = ("(the generalised Legendre-Clebsch condition)",)
            self.show([sp.Ge(convexity, 0, evaluate=False)], remark)
        if arc.order % 2 == 0 and sign != -1:
            self.page.say(
                "The control cannot jump from a bound onto an arc of even order. It usually chatters: it "
                "switches infinitely often in a finite time."
            )

    def _keeping(self, locus: Locus, u: Expr, smooth: Mapping[Expr, Expr]) -> Iterator[Sym]:
        """The control that keeps the state on a surface, which is often the shorter formula."""
        rates = [locus.opened(e) for rate in self.flow.rates.values() for e in entries(placed(rate, smooth))]
        name = self.lower(u)
        for surface in locus.surfaces[-1:]:
            change = sp.Add(
                surface.diff(self.scope.t),
                *(surface.diff(x) * f for x, f in zip(locus.states, rates, strict=True)),
            )
            parts = combination(change, [name])
            plain = locus.is_workable(change) and not change.has(sp.Derivative, sp.Subs)
            if (
                plain
                and name in parts
                and parts.keys() <= {name, sp.S.One}
                and not locus.is_zero(locus.reduced(parts[name]))
            ):
                yield -parts.get(sp.S.One, sp.S.Zero) / parts[name]

    def _add_level(self, locus: Locus, u: Expr, smooth: Mapping[Expr, Expr]) -> Words:
        """A free end time fixes H throughout, if nothing else depends on time."""
        model, lagrangian, end = self.model, self.principle.lagrangian, self.principle.lagrangian.end
        free = any(v.symbol is end and v.set.real for v in model.variables) or (model.stop and model.endless)
        starts = [model.time.start, *(s.start for s in model.states if isinstance(s.start, Expr))]
        guards = [c.condition for c in model.constraints if not c.once]
        timed = any({model.time.symbol, end} & e.symbols for e in (self.hamiltonian, *starts, *guards))
        if not free or timed or model.phases or lagrangian.moments.keys() - self.principle.ends:
            return ()
        level, value = -derivative(lagrangian.value, end), zeroed(placed(self.hamiltonian, smooth), u)
        if not level.constant or self.flow.controls_in(value):
            return ()
        locus.add(locus.opened(value - level))
        known = equation(self.lower(self.principle.symbol), self.lower(level))
        return (", since ", known, " while ", self.lower(end), " is free")
