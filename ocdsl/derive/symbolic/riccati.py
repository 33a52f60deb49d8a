"""The Riccati equations for J = xᵀP x/2 + aᵀx + c, in either kind of time."""

import itertools
from collections.abc import Callable
from functools import partial

import sympy as sp

from ocdsl.derive.structure import Unfit
from ocdsl.derive.symbolic.algebra import size, tidy
from ocdsl.derive.symbolic.linear_form import LinearForm, Quadratic
from ocdsl.derive.symbolic.matrices import in_full, minus, plus, times, trace, turned
from ocdsl.derive.symbolic.notation import After, Applied, Before, Optimal, Rate, equation
from ocdsl.derive.symbolic.page import Page
from ocdsl.lowering.held import Sym
from ocdsl.model import flat
from ocdsl.model.expr import Expr
from ocdsl.model.graph import ZERO, apply

MOST_ENTRYWISE = 2  # states, for the equations to be found entry by entry too
_SHORT = 40


class Regulator:
    """Making one writes the equations on the page. It keeps them for closed forms to be found from."""

    def __init__(self, page: Page) -> None:
        self.page, self.scope, self.model = page, page.scope, page.scope.model
        self.form = form = LinearForm(page)
        self.programme, self.discrete = form.programme, form.discrete
        if self.scope.risk and self.programme.theta is not ZERO and (self.discrete or form.pairs):
            cause = "time is discrete" if self.discrete else "the noise depends on the path"
            raise Unfit(self.scope.risk.span, f"the objective is risk-sensitive, and {cause}")
        self.n = flat.size(self.model.x)
        self.letters = self._letters()
        stepping = self.discrete and not self.programme.stationary
        later = [self.scope.at(s, self.scope.t + 1) if s and stepping else s for s in self.letters]
        self.now, self.later = self._unknowns(self.letters), self._unknowns(later)
        self.abbreviations: dict[Sym, Sym] = {}
        self.value = form.value_of(self.now)
        self.weight, self.feedback, self.rates = self._minimised()
        page.section("Riccati equations")
        self._write_equations()
        self._write_entries()
        self._write_boundary()

    def _letters(self) -> list[Expr | None]:
        """For P, a and c; None for one that is always zero."""
        form = self.form
        costs = (form.stage, form.end, *form.waypoints.values())
        offsets = [form.b, form.r, *(cost.linear for cost in costs), *(j.s for _, j, _ in form.pairs)]
        affine = any(offset is not None for offset in offsets)
        fixed = affine or form.N is not None or any(cost.constant != 0 for cost in costs)
        wanted = {"PΠ": True, "avy": affine, "ce": fixed}  # each with other letters to fall back on
        return [self.scope.letter(wishes, *wishes) if used else None for wishes, used in wanted.items()]

    def _unknowns(self, letters: list[Expr | None]) -> Quadratic:
        P, a, c = letters
        square, linear = (s and sp.MatrixSymbol(s.name, self.n, width) for s, width in ((P, self.n), (a, 1)))
        return Quadratic(square, linear, self.scope.lower(c) if c else sp.S.Zero)

    def _noise(self, left: str, right: str) -> Sym:
        """Such as the sum of Dᵀ P C over the noises."""
        P, pairs = self.later.square, self.form.pairs
        return plus(*(times(nu, turned(getattr(j, left)), P, getattr(k, right)) for nu, j, k in pairs))

    def _abbreviated(self, wish: str, value: Sym) -> Sym:
        if not (isinstance(value, sp.MatAdd) or (self.discrete and isinstance(value, sp.MatMul))):
            return value
        name = sp.MatrixSymbol(self.scope.names.fresh(wish), *value.shape)
        self.abbreviations[name] = value
        return name

    def _minimised(self) -> tuple[Sym, Sym, Quadratic]:
        """The control's weight, the control, and the right sides for P, a and c."""
        form, (P, a, c) = self.form, self.later
        A, B, b, stage = form.A, form.B, form.b, form.stage
        step = sp.S.One if self.discrete else None  # a factor of the terms that only discrete time has
        gamma = self.scope.lower(apply("exp", -self.programme.discount)) if self.discrete else sp.S.One
        slope = plus(times(step, P, b), a)  # of the cost-to-go, where x = 0 and u = 0 lead

        def ahead(now: Sym, *later: Sym) -> Sym:
            return plus(now, times(gamma, plus(*later)))

        weight = self._abbreviated("M", ahead(form.R, times(step, turned(B), P, B), self._noise("D", "D")))
        if weight is None and self.model.controls:
            raise Unfit(self.model.controls[0].span, "the control has no quadratic cost")
        pull = times(turned(B), P, *[A] * self.discrete)
        cross = self._abbreviated("L", ahead(form.S, pull, self._noise("D", "C")))
        offset = self._abbreviated("h", ahead(form.r, times(turned(B), slope), self._noise("D", "s")))
        gain, shift = (times(weight and sp.Inverse(weight), term) for term in (cross, offset))
        back = times(P, B) if cross == times(turned(B), P) else turned(cross)
        flow = [times(turned(A), P, A)] if self.discrete else [times(turned(A), P), times(P, A)]
        carried = [times(turned(A), slope)] + [times(P, b)] * (not self.discrete)
        spread = trace(self._noise("s", "s")) + trace(P, form.N) + trace(step, turned(b), P, b)
        theta = None if self.programme.theta is ZERO else self.scope.lower(self.programme.theta)
        flow.append(times(theta, P, form.N, P))
        carried.append(times(theta, P, form.N, a))
        spread += (theta or 0) * trace(turned(a), form.N, a)
        future = trace(turned(a), b) + spread / 2 + (c if self.discrete else 0)
        rates = Quadratic(
            plus(ahead(stage.square, *flow, self._noise("C", "C")), minus(back, gain)),
            plus(ahead(stage.linear, *carried, self._noise("C", "s")), minus(back, shift)),
            stage.constant + gamma * future - trace(turned(offset), shift) / 2,
        )
        return weight, plus(minus(gain, form.x), minus(shift)), rates

    def sides(self, unknown: Sym, rate: Sym, constant: bool = False) -> tuple[Sym, Sym]:
        """Of the equation for one of the unknowns; `constant` says that it is c."""
        programme = self.programme
        mean = programme.mean if programme.average and constant else sp.S.Zero
        rho = self.scope.lower(programme.discount)
        if self.discrete:
            left = unknown + mean if constant else unknown
        elif programme.stationary:
            left = rho * unknown if rho != 0 else mean
        else:
            left = mean - Rate(unknown, self.scope.t)
            if rho != 0:
                rate = plus(rate, minus(rho, unknown)) if unknown.is_Matrix else rate - rho * unknown
        return left, sp.S.Zero if rate is None else rate

    def _write_equations(self) -> None:
        page, programme, form = self.page, self.programme, self.form
        programme.introduce(page)
        page.equate(programme.applied(programme.cost_to_go().symbol, state=[form.x]), self.value)
        proviso = ("while ", self.weight, " is positive definite")
        if self.model.controls:
            page.keep(
                "riccati_feedback", page.equate(Optimal(form.u), self.feedback or 0, remark=proviso).rhs
            )
        for name, value in self.abbreviations.items():
            page.append("riccati", page.equate(name, value))
        for k, (letter, unknown, rate) in enumerate(zip(self.letters, self.now, self.rates, strict=True)):
            if letter:
                page.append("riccati", page.equate(*self.sides(unknown, rate, constant=k == 2)))

    def _write_entries(self) -> None:
        rate, unknowns = self.in_full(self.rates.square), self.in_full(self.now.square)
        if rate is None or unknowns is None:
            return
        places = itertools.combinations_with_replacement(range(self.n), 2)
        found = [equation(*self.sides(unknowns[at], tidy(rate[at]))) for at in places]
        self.page.keep("riccati_entries", found)
        if all(size(each) <= _SHORT for each in found):
            self.page.say("With the matrices put in:")
            for each in found:
                self.page.show(each)

    def _write_boundary(self) -> None:
        lower = self.scope.lower
        if self.model.endless:
            self.page.say("With no end, ", self.now.square, " is the limit for ever longer horizons.")
        else:
            self._write_values(self.form.end, lambda name: Applied(name, lower(self.model.time.end)))
        for time, cost in self.form.waypoints.items():
            self._write_values(cost, partial(_jump, lower(time)))
        self.programme.write_optimum(self.page, self.programme.cost_to_go())

    def _write_values(self, cost: Quadratic, left: Callable[[Sym], Sym]) -> None:
        given = ((letter, value) for letter, value in zip(self.letters, cost, strict=True) if letter)
        statements = [equation(left(self.scope.lower(letter)), value or 0) for letter, value in given]
        self.page.show(*statements)
        for statement in statements:
            self.page.append("riccati_boundary", statement)

    def in_full(self, e: Sym) -> Sym | None:
        """With the matrices put in, if they are small."""
        if e is None or self.n > MOST_ENTRYWISE:
            return None
        unknowns = (m for m in (*self.now[:2], *self.later[:2]) if m is not None)
        known = {m: _entries(m) for m in unknowns} | {self.form.x: sp.Matrix(self.scope.flat(self.model.x))}
        return in_full(e, known | self.abbreviations | self.form.named.written)


def _jump(time: Sym, name: Sym) -> Sym:
    return Applied(name, Before(time)) - Applied(name, After(time))


def _entries(unknown: Sym) -> Sym:
    """Of a vector, or of a symmetric matrix."""
    if unknown.rows == 1:
        return sp.Matrix([sp.Symbol(unknown.name)])
    base = sp.IndexedBase(unknown.name)
    if unknown.cols == 1:
        return sp.Matrix(unknown.rows, 1, lambda i, _: base[i + 1])
    return sp.Matrix(*unknown.shape, lambda i, j: base[min(i, j) + 1, max(i, j) + 1])
