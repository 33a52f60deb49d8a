"""The controls that minimise a Hamiltonian, and its least value."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import sympy as sp

from ocdsl.derive.symbolic.algebra import combination, size, tidy
from ocdsl.derive.symbolic.laws import Element, Law, law
from ocdsl.derive.symbolic.notation import ArgMin, Choice, Member, Optimal, Partial, equation
from ocdsl.derive.symbolic.page import Page, Words, listed
from ocdsl.derive.symbolic.scope import Scope
from ocdsl.lowering.held import Least, Sym, Where
from ocdsl.lowering.sympy import FEW, Range
from ocdsl.model.arrays import broadcast, entries, inner, matmul, solve
from ocdsl.model.calculus import degree, derivative
from ocdsl.model.conditions import Relation, relations
from ocdsl.model.expr import CONDITIONS, Expr, node, postorder
from ocdsl.model.graph import ONE, SMALL, ZERO, apply, get, indices, stack, substitute
from ocdsl.model.model import Quantity

_STEPS = CONDITIONS | {"sign", "floor", "ceil", "mod"}
_SHORT = 10
_MOST_MEMBERS = 6  # of a finite set, for H to be written out at each


@dataclass(frozen=True)
class Decision:
    """What is known of one element of a control, or of a range of them."""

    control: Quantity
    element: Element
    ranges: tuple[Range, ...]
    law: Law | None


def plain_bound(relation: Relation) -> tuple[Expr, Expr, Expr] | None:
    """`(u, low, high)`, if the relation only compares a scalar control with something that holds none."""
    test = relation.test
    if relation.guard is ONE and not relation.over and test.op in ("lt", "le", "eq"):
        for side, (u, other) in enumerate((test.args, test.args[::-1])):
            if u.op == "symbol" and u.mentions("control") and not other.mentions("control", "noise"):
                absent = [ZERO - math.inf, ZERO + math.inf]
                low, high = (other if test.op == "eq" or side != k else absent[k] for k in (0, 1))
                return u, low, high
    return None


class Minimizer:
    """`conditions` limit the controls. With `convex`, only laws that follow from convexity are given."""

    def __init__(
        self,
        scope: Scope,
        hamiltonian: Expr,
        conditions: Sequence[Expr] = (),
        convex: bool = False,
        without: Collection[Expr] = (),
    ) -> None:
        self.scope, self.hamiltonian, self.convex = scope, hamiltonian, convex
        model = scope.model
        self._controls = [scope.lower.array(u) for u in model.u]
        self._ends = {c.symbol: (c.set.lower, c.set.upper) for c in model.controls}
        self._ties: list[Relation] = []
        for relation in (r for condition in conditions for r in relations(condition)):
            bound = plain_bound(relation)
            if bound and all(c.set.real for c in model.controls if c.symbol is bound[0]):
                low, high = self._ends[bound[0]]
                fixed = bound[1] is bound[2]
                self._ends[bound[0]] = (
                    bound[1:] if fixed else (apply("max", low, bound[1]), apply("min", high, bound[2]))
                )
            elif relation.test.mentions("control") or relation.guard.mentions("control"):
                self._ties.append(relation)
        self._tied = {u for r in self._ties for u in r.test.symbols | r.guard.symbols}
        controls = [c for c in model.controls if c.symbol not in without]
        self.decisions = [decision for control in controls for decision in self._separately(control)]
        self._gain, self._solved = sp.S.Zero, set[Expr]()
        self._solve_together()
        self._solve_on_sphere()

    @property
    def explicit(self) -> bool:
        return all(c.law and not self._holds_control(c.law.value) for c in self.decisions)

    def _holds_control(self, e: Sym) -> bool:
        return bool(e.has(*self._controls))

    def _opened(self, e: Sym) -> Sym:
        """With the controls in sight."""
        return self.scope.lower.written_out(e, lambda source: source.mentions("control"))

    def _hides_control(self, e: Sym) -> bool:
        named = (self.scope.lower.definition(atom) for atom in e.atoms(sp.Symbol, sp.Indexed))
        return any(known and known.source.mentions("control") for known in named)

    def _separately(self, control: Quantity) -> Iterator[Decision]:
        u = control.symbol
        for (at, slope, *ends), ranges in self.scope.elements(
            u, derivative(self.hamiltonian, u), *self._ends[u]
        ):
            low, high = (sp.S(v) if math.isinf(v := self.scope.value(end)) else end for end in ends)
            element = Element(at, self._opened(slope), low, high)
            found = None
            if (
                u in self.hamiltonian.symbols
                and u not in self._tied
                and not self._hides_control(element.slope)
                and not _tangled(element)
            ):
                found = None if has_steps(self.hamiltonian, [u]) else law(self.scope, element)
                found = found if control.set.real else self._among(control, element, found, bool(ranges))
            yield Decision(
                control, element, ranges, found if found and (found.convex or not self.convex) else None
            )

    def _among(self, control: Quantity, e: Element, relaxed: Law | None, family: bool) -> Law | None:
        """The law over a finite set, given the law over the interval that holds it."""
        members = control.set.members
        if members is not None and len(members.shape) == 2:
            return None
        if relaxed and relaxed.switch is not None:
            return relaxed
        low, high = self.scope.value(e.low), self.scope.value(e.high)
        if members is not None:
            values = listed(self.scope, members).args if members.size <= _MOST_MEMBERS else ()
        else:
            values = [e.low + k for k in range(int(high - low) + 1)] if high - low < _MOST_MEMBERS else ()
        whole = self._opened(self.scope.lower(self.hamiltonian))
        if not values or family or self._hides_control(whole) or _tangled(replace(e, slope=whole)):
            return None
        part = sp.Add(*(c * part for part, c in combination(whole, [e.u]).items() if part != 1))
        costs = [tidy(part.xreplace({e.u: value})) for value in values]
        best = values[-1]
        for k in reversed(range(len(values) - 1)):
            rivals = costs[k + 1 :]
            best = Where(
                sp.Le(costs[k], Least(*rivals) if rivals[1:] else rivals[0], evaluate=False), values[k], best
            )
        shown = ArgMin(tidy(part), Member(e.u, Choice(*values)))
        return Law(best, least=Least(*costs), shown=shown, convex=False)

    def _solve_together(self) -> None:
        """Free controls that a quadratic H couples solve one linear system."""
        scope = self.scope
        coupled = [
            c for c in self.decisions if _tangled(c.element) or (c.law and self._holds_control(c.law.value))
        ]
        free = [c.control for c in coupled if not scope.model.bounded(c.control)]
        group = [u for u in dict.fromkeys(c.symbol for c in free) if u not in self._tied]
        group = [
            u
            for u in group
            if self._ends[u] == next((c.set.lower, c.set.upper) for c in free if c.symbol is u)
        ]
        count = sum(u.size for u in group)
        whole = len(group) == 1 and len(group[0].shape) == 1
        if count < 2 or (count > SMALL and not whole) or degree(self.hamiltonian, group) != 2:
            return
        if whole:
            slope = derivative(self.hamiltonian, group[0])
            weight = derivative(slope, group[0])
        else:
            slope = stack([e for u in group for e in entries(derivative(self.hamiltonian, u))], (count,))
            weight = stack(
                [e for g in slope.args for u in group for e in entries(derivative(g, u))], (count, count)
            )
        if weight.constant and not np.linalg.eigvalsh(scope.model.value(weight))[0] > 0:
            return
        slope = substitute(slope, {u: broadcast(ZERO, u.shape) for u in group})
        best, scale = (solve(weight, slope), sp.S.One) if count <= FEW else self._inverse_times(weight, slope)
        remark: Words = () if weight.constant else ("where H is convex in the controls",)
        flat = iter(() if whole else entries(best))
        for u in group:
            values = best if whole else stack([next(flat) for _ in range(u.size)], u.shape)
            old = next(c for c in self.decisions if c.control.symbol is u)
            new = [
                Decision(
                    old.control, Element(at, g, -sp.oo, sp.oo), ranges, Law(tidy(-value / scale), remark)
                )
                for (at, value, g), ranges in scope.elements(u, values, derivative(self.hamiltonian, u))
            ]
            self._replace(u, new)
        self._gain -= scope.lower(inner(slope, best)) / (2 * scale)
        self._solved.update(group)

    def _inverse_times(self, weight: Expr, slope: Expr) -> tuple[Expr, Sym]:
        """`weight⁻¹ slope` times a scale, by the user's own matrix if the weight is a multiple of that."""
        lower = self.scope.lower
        over = indices(weight.shape)
        letters = tuple(letter for letter, _, _ in lower.indices(over))
        entry, scale = lower(get(weight, *over), over), sp.S.One
        for matrix in (s for s in weight.symbols if s.shape == weight.shape):
            ratio = entry / lower.array(matrix)[letters]
            if not ratio.has(*letters):
                weight, scale = matrix, ratio
        lower.array(weight, "M")
        return matmul(node("inv", (weight,), shape=weight.shape), slope), scale

    def _solve_on_sphere(self) -> None:
        """Where H is linear in controls that share a limit on their length, they point against its slope."""
        scope = self.scope
        tied = [c for c in self.decisions if c.control.symbol in self._tied]
        if len(self._ties) != 1 or any(c.ranges or not c.control.set.real for c in tied):
            return
        tie = self._ties[0]
        if (
            tie.over
            or tie.guard is not ONE
            or tie.test.op not in ("le", "eq")
            or (self.convex and tie.test.op == "eq")
        ):
            return
        length, limit = (self._opened(scope.lower(side)) for side in tie.test.args)
        squares = sp.Add(*(c.element.u**2 for c in tied))
        radius = {squares: sp.sqrt(limit), sp.sqrt(squares): limit}.get(length)
        if radius is None or self._holds_control(limit) or degree(self.hamiltonian, scope.model.u) > 1:
            return
        if limit.is_Pow and limit.exp == 2 and length == squares and scope.sign(limit.base) == 1:
            radius = limit.base
        ends = [end for c in tied for end in (-c.element.low, c.element.high)]
        if not all(end == sp.oo or scope.value(end - radius) >= 0 for end in ends):
            return
        norm = sp.sqrt(sp.Add(*(c.element.slope**2 for c in tied)))
        if norm == 0:
            return
        new = {c.element.u: replace(c, law=Law(-radius * c.element.slope / norm)) for c in tied}
        self.decisions = [new.get(c.element.u, c) for c in self.decisions]
        self._gain -= radius * norm
        self._solved.update(c.control.symbol for c in tied)

    def _replace(self, u: Expr, new: list[Decision]) -> None:
        first = next(k for k, c in enumerate(self.decisions) if c.control.symbol is u)
        self.decisions = (
            self.decisions[:first] + new + [c for c in self.decisions[first:] if c.control.symbol is not u]
        )

    def least(self) -> Sym | None:
        """The least value of H, if there is a formula for it."""
        if not self.explicit:
            return None
        lower = self.scope.lower
        laws = [(c, c.law) for c in self.decisions if c.law and c.control.symbol not in self._solved]
        late = {c.control.symbol for c, found in laws if found.gain is None}
        zero = {u: broadcast(ZERO, u.shape) for u in self.scope.model.u if u not in late}
        total = self._opened(lower(substitute(self.hamiltonian, zero))) + self._gain
        for decision, found in laws:
            if decision.control.symbol not in late:
                total += lower.summed(found.gain, decision.ranges)
            elif decision.ranges or self._hides_control(total):
                return None
            elif found.least is None:
                total = total.xreplace({decision.element.u: found.value})
            else:
                total = combination(total, [decision.element.u]).get(sp.S.One, 0) + found.least
        return None if self._holds_control(total) else total

    def shortened(self, e: Sym) -> Sym:
        """With `u*` in place of a long law that stands in it more than once."""
        laws = [(c.element.u, c.law.value) for c in self.decisions if c.law and not c.ranges]
        return e.xreplace({law: Optimal(u) for u, law in laws if size(law) > _SHORT and e.count(law) > 1})

    def write(self, page: Page, name: str, hamiltonian: Sym) -> None:
        """Show each law or implicit condition. The laws are kept under this name."""
        laws = [c.law.value for c in self.decisions if c.law]
        if any(map(self._holds_control, laws)):
            page.say("The controls are coupled. Each is best given the others, so these hold together.")
        for decision in self.decisions:
            if decision.law:
                self._write_law(page, name, decision, decision.law)
        for control in dict.fromkeys(c.control for c in self.decisions if not c.law):
            self._write_condition(page, hamiltonian, control)
        if any(c.law and c.law.switch is not None for c in self.decisions):
            page.say(
                "The control is bang-bang: it changes where its switching function changes sign. Where that "
                "function stays at zero, the arc is singular and the minimum does not decide the control."
            )

    def _write_law(self, page: Page, name: str, decision: Decision, found: Law) -> None:
        scope, u, shown = self.scope, decision.element.u, found.value if found.shown is None else found.shown
        if found.switch is not None:
            head = scope.letter("switching function", "σ", "s")
            sigma = scope.lower.array(scope.member(head, decision.control.name, decision.control.shape))
            sigma = sigma[u.indices] if u.is_Indexed else sigma
            page.equate(sigma, found.switch, decision.ranges, ("(the switching function)",))
            page.file("switching", u, found.switch, decision.ranges)
            shown = decision.element.end(sigma)
        page.equate(Optimal(u), shown, decision.ranges, found.remark)
        page.file(name, u, found.value, decision.ranges)

    def _write_condition(self, page: Page, hamiltonian: Sym, control: Quantity) -> None:
        u = self.scope.lower.array(control.symbol)
        if control.symbol not in self.hamiltonian.symbols:
            page.say(hamiltonian, " does not depend on ", u, ", so any value that is allowed will do.")
            return
        if (
            control.symbol in self._tied
            or not control.set.real
            or has_steps(self.hamiltonian, [control.symbol])
        ):
            limits = " that the constraints allow" * (control.symbol in self._tied)
            page.equate(
                Optimal(u), ArgMin(hamiltonian, u), remark=(f"over the values{limits}",) if limits else ()
            )
            page.show_set(control)
            return
        decisions = [c for c in self.decisions if c.control is control and not c.law]
        for c in decisions:
            if c.element.slope == 0:
                page.say(hamiltonian, " does not depend on ", c.element.u, ", so any value will do.")
            else:
                stationary(page, hamiltonian, c.element, c.ranges)
        if any(c.element.slope.has(sp.sign, Where) for c in decisions):
            page.say("At a corner of ", hamiltonian, " the slope need only change sign.")
        if not self.convex and any(c.element.slope.has(u) for c in decisions):
            page.say(
                "Of the values of ",
                u,
                " that meet this, the optimum is the one with the least ",
                hamiltonian,
                ".",
            )


def stationary(page: Page, hamiltonian: Sym, e: Element, ranges: tuple[Range, ...]) -> None:
    slope = tidy(e.slope)
    page.show(
        equation(Partial(hamiltonian, e.u), equation(slope, 0)),
        ranges=ranges,
        remark=at_bounds(e.u, e.low, e.high),
    )
    page.file("stationarity", e.u, slope, ranges)


def at_bounds(quantity: Sym, low: Sym, high: Sym) -> Words:
    """What becomes of `derivative = 0` where the quantity is at a bound."""
    sides = [(word, end) for word, end in (("positive", low), ("negative", high)) if not end.is_infinite]
    words = [w for word, end in sides for w in (", or ", f"{word} with ", equation(quantity, end))]
    return ("or ", *words[1:]) if sides else ()


def _tangled(e: Element) -> bool:
    """Whether the slope holds elements of the same array that may or may not be this one."""
    if not e.u.is_Indexed:
        return False
    others = [a for a in e.slope.atoms(sp.Indexed) if a.base == e.u.base and a != e.u]
    return any(not i.is_Integer for other in others for i in (*other.indices, *e.u.indices))


def has_steps(expr: Expr, symbols: Collection[Expr]) -> bool:
    """Whether it may jump as these symbols change, which its derivatives would not show."""

    def varies(e: Expr) -> bool:
        return not e.symbols.isdisjoint(symbols)

    parts = postorder(expr, children=lambda e: e.args if varies(e) else ())
    return any(
        varies(e) and (e.op in _STEPS or (e.op == "get" and any(map(varies, e.args[1:])))) for e in parts
    )
