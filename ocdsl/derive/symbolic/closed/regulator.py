"""The Riccati equations solved: for one state, and for a few steps of discrete time."""

import math
from collections.abc import Iterator

import sympy as sp

from ocdsl.derive.symbolic.algebra import affine, combination, expanded, factored, is_small, neat, size, tidy
from ocdsl.derive.symbolic.closed.checks import agree, solves
from ocdsl.derive.symbolic.closed.flow import flow, waves
from ocdsl.derive.symbolic.linear_form import Quadratic
from ocdsl.derive.symbolic.notation import Applied, Optimal
from ocdsl.derive.symbolic.page import Page
from ocdsl.derive.symbolic.riccati import Regulator
from ocdsl.lowering.held import Sym

_MOST_STEPS = 4
_LONGEST = 150
_SHORT = 20  # a longer control law is shown in terms of P


def write_cost_to_go(page: Page, regulator: Regulator) -> None:
    parts = (regulator.value, regulator.feedback, *regulator.rates)
    if any(e is not None and regulator.in_full(e) is None for e in parts) or regulator.form.waypoints:
        return
    solver = _Solver(page, regulator)
    if regulator.programme.stationary:
        solver.algebraic()
    elif not regulator.model.endless:
        (solver.steps if regulator.discrete else solver.differential)()


class _Solver:
    """The unknowns are the entries of P, a and c, in that order."""

    def __init__(self, page: Page, regulator: Regulator) -> None:
        self.page, self.scope, self.regulator = page, page.scope, regulator
        self.programme, self.model = regulator.programme, regulator.model
        self.x, self.u = self.scope.flat(self.model.x), self.scope.flat(self.model.u)
        self.short: dict[Sym, Sym] = {}  # names that the formulas are shown with
        self.now, self.later = self._entries(regulator.now), self._entries(regulator.later)
        self.rates = dict(zip(self.now, self._entries(regulator.rates), strict=True))
        self.ends = dict(zip(self.now, self._entries(regulator.form.end), strict=True))
        self.value = expanded(self._in_full(regulator.value))
        self.feedback = (
            [sp.S.Zero] * len(self.u)
            if regulator.feedback is None
            else list(self._in_full(regulator.feedback))
        )

    def _in_full(self, e: Sym) -> Sym:
        full = sp.zeros(self.regulator.n) if e is None else self.regulator.in_full(e)
        return self.scope.lower.written_out(full)

    def _entries(self, form: Quadratic) -> list[Sym]:
        n, (_, affine, fixed) = self.regulator.n, self.regulator.letters
        square, linear, constant = map(self._in_full, form)
        upper = [square[i, j] for i in range(n) for j in range(i, n)]
        return [*upper, *linear[: n if affine else 0], *[constant] * bool(fixed)]

    def _named(self, wish: str, value: Sym) -> Sym:
        if size(value) < 3:
            return value
        name = self.scope.lower(self.scope.letter(f"closed {wish}", wish))
        self.short[name] = value
        return name

    def _powers(self, e: Sym, unknown: Sym) -> list[Sym]:
        """The coefficients of 1, P and P², if it has no others and they are constant."""
        polynomial = expanded(factored(e)).as_poly(unknown) if is_small(e) else None
        if polynomial is None or polynomial.degree() > 2 or e.has(self.scope.t):
            return []
        return [factored(polynomial.nth(k)) for k in range(3)]

    def algebraic(self) -> None:
        regulator, scope, (P, *others) = self.regulator, self.scope, self.now
        c = self.now[-1] if regulator.letters[2] else None
        sides = [regulator.sides(name, rate, name == c) for name, rate in self.rates.items()]
        gaps = [scope.lower.written_out(left - right) for left, right in sides]
        powers = self._powers(factored(gaps[0]).as_numer_denom()[0], P) if regulator.n == 1 else []
        # Where the state has a cost, the roots differ in sign, and the cost-to-go has the positive one.
        if not powers or not scope.value(powers[0] * powers[2]) < 0:
            return
        middle = factored(-powers[1] / (2 * powers[2]))
        shown = {P: middle + sp.sqrt(factored(middle**2 - powers[0] / powers[2]))}
        found = dict(shown)
        for name, gap in zip(others, gaps[1:], strict=True):
            if self.programme.average and name == c:  # c is arbitrary, and its equation gives the mean
                found[c], name = sp.S.Zero, self.programme.mean
                self.value = self.value.xreplace({c: sp.S.Zero})
            system = affine([gap], [name])
            if system is None or system[0][0] == 0:
                return
            shown[name] = factored(-system[1][0] / system[0][0])
            found[name] = shown[name].xreplace(found)
        if agree(scope, [(left.xreplace(found) + 1, right.xreplace(found) + 1) for left, right in sides]):
            self._write(shown, found, complete=True)

    def differential(self) -> None:
        scope, P = self.scope, self.now[0]
        rho = scope.lower.written_out(scope.lower(self.programme.discount))
        rates = {name: rate - rho * name for name, rate in self.rates.items()}
        powers = self._powers(rates[P], P) if self.regulator.n == 1 else []
        if not powers:
            return
        left = scope.lower(self.model.time.end) - scope.t
        tau = scope.lower(scope.letter("time left", "τ", "s"))
        found = self._linear(rates, tau) if powers[2] == 0 else self._quadratic(rates, powers, tau)
        span = scope.value(left, {scope.t: scope.value(scope.lower(self.model.time.start))})
        full = {name: value.xreplace(self.short) for name, value in found.items()}
        began = [(value.xreplace({tau: sp.S.Zero}) + 1, self.ends[name] + 1) for name, value in full.items()]
        if found and solves(scope, full, rates, tau, min(span, 1) / 3) and agree(scope, began):
            self.short = {tau: left} | self.short
            self._write(found, found, complete=len(found) == len(self.now))

    def _linear(self, rates: dict[Sym, Sym], tau: Sym) -> dict[Sym, Sym]:
        """As many of the unknowns as obey linear equations."""
        for count in range(len(self.now), 0, -1):
            names = self.now[:count]
            system = affine([expanded(factored(rates[name])) for name in names], names)
            if system and not any(part.has(self.scope.t) for part in system):
                path = flow(self.scope, *system, sp.Matrix([self.ends[name] for name in names]), tau)
                return {} if path is None else dict(zip(names, map(neat, path), strict=True))
        return {}

    def _quadratic(self, rates: dict[Sym, Sym], powers: list[Sym], tau: Sym) -> dict[Sym, Sym]:
        """P = Y/X, where X and Y obey linear equations; a and the integral of P follow from X."""
        scope, letters, P = self.scope, self.regulator.letters, self.now[0]
        source, growth, sink, end = powers[0], powers[1] / 2, powers[2], self.ends[P]
        even, odd = waves(scope, growth**2 - source * sink, tau, lambda rate: self._named("γ", rate))
        X = even - factored(growth + sink * end) * odd
        if self._escapes(X.xreplace(self.short), tau):
            return {}
        ratio = (end * even + factored(source + growth * end) * odd) / X
        found = {P: factored(ratio.replace(sp.sinh, lambda z: sp.tanh(z) * sp.cosh(z)))}
        a: Sym = self.now[1] if letters[1] else sp.Dummy()
        pull = self.ends.get(a, sp.S.Zero)
        if letters[1]:
            if factored(rates[a] - (growth + sink * P) * a) != 0:
                return found
            found[a] = factored(pull / X)
        system = affine([expanded(rates[self.now[-1]]).xreplace({a**2: a})], [P, a]) if letters[2] else None
        if system and not any(part.has(scope.t, self.now[-1]) for part in system):
            (per_P, per_square), (steady,) = system
            area = factored(-per_P / sink) * (sp.log(X) + growth * tau)
            found[self.now[-1]] = (
                area + steady * tau + factored(self.ends[self.now[-1]] + per_square * pull**2 * odd / X)
            )
        return found

    def _escapes(self, X: Sym, tau: Sym) -> bool:
        """Whether P passes through infinity within the horizon; says so if it does."""
        span = self.scope.value(self.scope.lower(self.model.time.end - self.model.time.start))
        waving = any(self.scope.value(wave.args[0], {tau: span}) >= math.pi for wave in X.atoms(sp.cos))
        if waving or self.scope.value(X, {tau: span}) <= 0:
            self.page.say("At the params' values the solution escapes to infinity within the horizon.")
            return True
        return False

    def _write(self, shown: dict[Sym, Sym], found: dict[Sym, Sym], complete: bool) -> None:
        page = self.page
        laws = [neat(law.xreplace(found)) for law in self.feedback]
        if any(size(e) > _LONGEST for e in (*found.values(), *laws)):
            return
        page.section("Closed form of the cost-to-go")
        for name, value in self.short.items():
            page.equate(name, value)
        function = self.programme.applied(self.programme.cost_to_go().symbol)
        page.equate(function, self.value)
        for name, value in shown.items():
            page.equate(name, value)
            page.file("riccati_solution", name, found[name].xreplace(self.short))
        for u, law, plain in zip(self.u, laws, self.feedback, strict=True):
            if not law.has(*self.now):
                page.equate(Optimal(u), law if size(law) <= _SHORT else tidy(plain))
                page.file("policy", u, law.xreplace(self.short))
        if complete:
            page.keep("cost_to_go", self.value.xreplace(found).xreplace(self.short))

    def steps(self) -> None:
        scope, page, time = self.scope, self.page, self.model.time
        start, end = (int(scope.value(scope.lower(e))) for e in (time.start, time.end))
        stages = list(self._stages(range(end - 1, start - 1, -1))) if end - start <= _MOST_STEPS else []
        if len(stages) < end - start:
            return
        page.section("Closed form of the cost-to-go")
        for at, laws, value in stages:
            for u, law in zip(self.u, laws, strict=True):
                page.equate(Applied(Optimal(u), at), law)
            page.equate(self.programme.applied(self.programme.cost_to_go().symbol, at), value)
            page.file("policy", at, dict(zip(self.u, laws, strict=True)))
            page.file("cost_to_go", at, value)

    def _stages(self, times: range) -> Iterator[tuple[Sym, list[Sym], Sym]]:
        """The recursion in symbols, beside the same in numbers, for as long as it stays short."""
        scope, count = self.scope, len(self.now)
        formulas = [*self.rates.values(), *self.feedback]
        # A sum of params, such as 1 - a, reads better whole.
        sums = {e for f in formulas for e in f.atoms(sp.Add) if not e.has(scope.t, *self.x, *self.later)}
        whole = {e: sp.Dummy() for e in sorted(sums, key=str)}
        back = {stand_in: e for e, stand_in in whole.items()}
        known = numbers = list(self.ends.values())
        for at in map(sp.Integer, times):
            exact, plain = (dict(zip(self.later, v, strict=True)) | {scope.t: at} for v in (known, numbers))
            found = [factored(e.xreplace(whole).xreplace(exact)) for e in formulas]
            known, check = found[:count], [e.xreplace(plain) for e in formulas]
            numbers = [sp.Float(scope.value(e)) for e in check[:count]]
            value, rough = (
                self.value.xreplace(dict(zip(self.now, v, strict=True))) for v in (known, numbers)
            )
            shown = [e.xreplace(back) for e in (self._completed(value), *found[count:])]
            pairs = list(zip(shown, (rough, *check[count:]), strict=True))
            if any(size(e) > _LONGEST for e in shown) or not agree(scope, pairs):
                return
            yield at, shown[1:], shown[0]

    def _completed(self, value: Sym) -> Sym:
        """A quadratic in one state as a square plus its least value, if that is shorter."""
        x = self.x[0]
        parts = combination(value, [x]) if self.regulator.n == 1 else {}
        square, linear = parts.get(x**2), parts.get(x, sp.S.Zero)
        if square is None:
            return value
        centre = factored(-linear / (2 * square))
        least = factored(parts.get(sp.S.One, 0) - square * centre**2)
        top, bottom = factored(x - centre).as_numer_denom()
        return min((factored(square / bottom**2) * top**2 + least, value), key=size)
