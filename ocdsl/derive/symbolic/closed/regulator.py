"""The Riccati equations solved: for one state, and for a few steps of discrete time."""

import math
from collections.abc import Iterator


import sympy as sp

from ocdsl.derive.symbolic.algebra import affine, combination, expanded, factored, is_small, neat, size
from ocdsl.derive.symbolic.closed.checks import agree, solves
from ocdsl.derive.symbolic.closed.flow import flow, waves
from ocdsl.derive.symbolic.notation import Applied, Optimal
from ocdsl.derive.symbolic.page import Page
from ocdsl.derive.symbolic.riccati import Quadratic, Regulator
from ocdsl.lowering.sympy import Sym

MOST_STATES = 2
_MOST_STEPS = 4
_LONGEST = 150


def write_cost_to_go(page: Page, regulator: Regulator) -> None:
    if regulator.n > MOST_STATES or regulator.m > 3 or regulator.waypoints:
        return
    solver = _Solver(page, regulator)
    if solver.rates is None:
        return
    if regulator.programme.stationary:
        solver.algebraic()
    elif not regulator.model.endless:
        solver.steps() if regulator.discrete else solver.differential()


class _Solver:
    """The unknowns are the entries of P, a and c, in that order."""

    def __init__(self, page: Page, regulator: Regulator) -> None:
        self.page, self.scope, self.regulator = page, page.scope, regulator
        self.programme, self.model = regulator.programme, regulator.model
        self.x, self.u = self.scope.flat(self.model.x), self.scope.flat(self.model.u)
        self.short: dict[Sym, Sym] = {}  # names that the formulas are shown with
        self.now, self.later = list(self._entries(regulator.now)), list(self._entries(regulator.later))
        self.rates: dict[Sym, Sym] | None = None
        x = {regulator.x: sp.Matrix(self.x)}
        value, feedback = (regulator.in_full(e, x) for e in (regulator.value, regulator.feedback))
        rates, ends = list(self._entries(regulator.rates)), list(self._entries(regulator.end))
        if value is None or feedback is None or None in (*rates, *ends):
            return
        self.value, self.feedback = value, [self.scope.lower.written_out(law) for law in feedback]
        self.rates = dict(zip(self.now, rates, strict=True))
        self.ends = dict(zip(self.now, ends, strict=True))

    def _entries(self, form: Quadratic) -> Iterator[Sym | None]:
        n = self.regulator.n
        places = ([(i, j) for i in range(n) for j in range(i, n)], list(range(n)), [None])
        for letter, part, wanted in zip(self.regulator.letters, form, places, strict=True):
            full = sp.zeros(n) if part is None else self.regulator.in_full(part)
            for at in wanted if letter else ():
                yield full if full is None else self.scope.lower.written_out(full if at is None else full[at])

    def _named(self, wish: str, value: Sym) -> Sym:
        if size(value) < 3:
            return value
        name = self.scope.lower(self.scope.letter(f"closed {wish}", wish))
        self.short[name] = value
        return name

    def _powers(self, e: Sym, unknown: Sym) -> list[Sym] | None:
        """The coefficients of 1, P and P², if it has no others and they are constant."""
        polynomial = expanded(factored(e)).as_poly(unknown) if is_small(e) else None
        if polynomial is None or polynomial.degree() > 2 or e.has(self.scope.t):
            return None
        return [factored(polynomial.nth(k)) for k in range(3)]

    def algebraic(self) -> None:
        assert self.rates is not None
        regulator, scope, (P, *others) = self.regulator, self.scope, self.now
        constant = self.now[-1] if regulator.letters[2] else None
        gaps = [sp.Add(*(k * side for k, side in zip((1, -1), regulator.sides(name, rate, name == constant), strict=True)))
                for name, rate in self.rates.items()]  # fmt: skip
        powers = self._powers(factored(gaps[0]).as_numer_denom()[0], P) if regulator.n == 1 else None
        # One root is positive and one negative where the state has a cost; the cost-to-go has the positive one.
        if powers is None or not scope.value(powers[0] * powers[2]) < 0:
            return
        middle = factored(-powers[1] / (2 * powers[2]))
        found = {P: middle + sp.sqrt(factored(middle**2 - powers[0] / powers[2]))}
        shown = dict(found)
        for name, gap in zip(others, gaps[1:], strict=True):
            if self.programme.average and name == constant:
                found[name], name = sp.S.Zero, self.programme.mean
            system = (
                affine([gap.xreplace({constant: 0} if name == self.programme.mean else {})], [name])
                if is_small(gap)
                else None
            )
            if system is None or system[0][0] == 0:
                return
            shown[name] = factored(-system[1][0] / system[0][0])
            found[name] = shown[name].xreplace(found)
        if agree(scope, [(gap.xreplace(found) + 1, 1) for gap in gaps]):
            self._write(shown, found, complete=True)

    def differential(self) -> None:
        assert self.rates is not None
        scope, P = self.scope, self.now[0]
        rho = scope.lower.written_out(scope.lower(self.programme.discount))
        rates = {name: rate - rho * name for name, rate in self.rates.items()}
        powers = self._powers(rates[P], P) if self.regulator.n == 1 else None
        if powers is None:
            return
        left = scope.lower(self.model.time.end) - scope.t
        tau = scope.lower(scope.letter("time left", "τ", "s"))
        found = self._linear(rates, tau) if powers[2] == 0 else self._quadratic(rates, powers, tau)
        span = scope.value(left, {scope.t: scope.value(scope.lower(self.model.time.start))})
        full = {name: value.xreplace(self.short) for name, value in found.items()}
        began = [(value.xreplace({tau: 0}) + 1, self.ends[name] + 1) for name, value in full.items()]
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
        found = {P: factored((end * even + factored(source + growth * end) * odd) / X)}
        a, pull = (self.now[1], self.ends[self.now[1]]) if letters[1] else (sp.Dummy(), sp.S.Zero)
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
        for u, law in zip(self.u, laws, strict=True):
            if not law.has(*self.now):
                page.equate(Optimal(u), law)
                page.file("policy", u, law.xreplace(self.short))
        if complete:
            page.keep("cost_to_go", self.value.xreplace(found).xreplace(self.short))

    def steps(self) -> None:
        """The recursion itself, with the part of the cost that the noise adds kept apart."""
        assert self.rates is not None
        scope, page, t = self.scope, self.page, self.scope.t
        start, end = (int(scope.value(scope.lower(e))) for e in (self.model.time.start, self.model.time.end))
        if end - start > _MOST_STEPS:
            return
        known = {name: self.ends[now] for name, now in zip(self.later, self.now, strict=True)}
        numbers = {name: sp.Float(scope.value(value)) for name, value in known.items()}
        lines = []
        for time in range(end - 1, start - 1, -1):
            at = {t: sp.Integer(time)}
            raw = [e.xreplace(known | at) for e in (*self.rates.values(), *self.feedback)]
            if not all(is_small(e, 4000) for e in raw):
                return
            now = dict(zip(self.now, (factored(e, 4000) for e in raw), strict=False))
            laws = [factored(e, 4000) for e in raw[len(self.now) :]]
            value = self._completed(self.value.xreplace(now))
            plain = {name: rate.xreplace(numbers | at) for name, rate in self.rates.items()}
            pairs = [
                (value, self.value.xreplace(plain)),
                *((law, e.xreplace(numbers | at)) for law, e in zip(laws, self.feedback, strict=True)),
            ]
            if any(size(e) > _LONGEST for e in (value, *laws)) or not agree(scope, pairs):
                return
            lines.append((at[t], laws, value))
            known = dict(zip(self.later, now.values(), strict=True))
            numbers = {
                name: sp.Float(scope.value(e)) for name, e in zip(self.later, plain.values(), strict=True)
            }
        page.section("Closed form of the cost-to-go")
        for time, laws, value in lines:
            for u, law in zip(self.u, laws, strict=True):
                page.equate(Applied(Optimal(u), time), law)
            page.equate(self.programme.applied(self.programme.cost_to_go().symbol, time), value)
            page.file("policy", time, dict(zip(self.u, laws, strict=True)))
            page.file("cost_to_go", time, value)

    def _completed(self, value: Sym) -> Sym:
        """A quadratic in one state as a square plus its least value, if that is shorter."""
        x = self.x[0]
        parts = combination(value, [x]) if self.regulator.n == 1 else {}
        square, linear = parts.get(x**2), parts.get(x, sp.S.Zero)
        if square is None:
            return value
        centre = factored(-linear / (2 * square), 4000)
        least = factored(parts.get(sp.S.One, 0) - square * centre**2, 4000)
        top, bottom = factored(x - centre).as_numer_denom()
        return min((factored(square / bottom**2) * top**2 + least, value), key=size)
