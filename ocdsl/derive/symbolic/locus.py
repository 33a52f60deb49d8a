"""The set on which some expressions vanish, and formulas made shorter by knowing that they do.

An equation is solved only for a name that it is linear in, so every step has a bounded cost.
"""

import math
import random
from collections.abc import Sequence

import sympy as sp

from ocdsl.derive.symbolic.algebra import combination, expanded, factored, neat, size, unrolled
from ocdsl.derive.symbolic.notation import equation
from ocdsl.derive.symbolic.scope import Scope
from ocdsl.lowering.held import Sym
from ocdsl.model.expr import Expr

_LONGEST = 900  # a longer expression is left as it is


class Locus:
    """With `scalable`, the costates obey linear equations with no source, so they never vanish together."""

    def __init__(self, scope: Scope, costates: Sequence[Expr], scalable: bool) -> None:
        self.scope, self.scalable = scope, scalable
        self.states, self.costates = scope.flat(scope.model.x), scope.flat(costates)
        self._start(daring=True)

    def _start(self, daring: bool) -> None:
        self.solved: dict[Sym, Sym] = {}  # no value holds a name that is solved for
        self.unsolved: list[Sym] = []
        self.surfaces: list[Sym] = []  # what vanishes and holds no costate, in the order of finding
        self.empty = False
        self._given: list[Sym] = []
        self._daring, self._dared = daring, False  # to divide by what may vanish

    @property
    def equations(self) -> list[Sym]:
        """Those of the states alone come first."""
        found = [equation(name, self.shortest(value)) for name, value in self.solved.items()]
        found += [equation(self.shortest(e), 0) for e in self.unsolved]
        return sorted(found, key=lambda e: e.has(*self.costates))

    def opened(self, expr: Expr) -> Sym:
        """With no name in it but the problem's own, if it is short enough for that."""
        named = self.scope.lower(expr)
        plain = unrolled(self.scope.lower.written_out(named))
        return plain if self.is_workable(plain) else named

    def add(self, zero: Sym) -> None:
        self._given.append(zero)
        zero = self.reduced(zero)
        if not self.is_workable(zero):
            self.unsolved.append(zero)
        elif self.is_zero(zero):
            return
        elif (zero := self._essential(zero)) != 1:
            self.surfaces += [] if zero.has(*self.costates) else [zero]
            self.unsolved += [] if zero in self.unsolved or self._solve(zero) else [zero]
        elif self._dared:  # the locus may lie just where a divisor vanishes
            given = self._given
            self._start(daring=False)
            for each in given:
                self.add(each)
        else:
            self.empty = True

    def reduced(self, e: Sym, names: Sequence[Sym] | None = None) -> Sym:
        """With what is known of these names, or of all, put in."""
        if not self.is_workable(e):
            return e
        known = {name: value for name, value in self.solved.items() if names is None or name in names}
        found = _cancelled(_cancelled(e).xreplace(known))
        return e if found.has(sp.zoo, sp.nan, sp.oo, -sp.oo) else found

    def formula(self, *forms: Sym) -> Sym:
        """The best of some expressions that agree on the locus: one without costates, then the shortest."""
        found = [self.reduced(e, names) for e in forms for names in (None, self.costates)]
        return min(map(self.shortest, found), key=lambda e: (e.has(*self.costates), size(e)))

    def shortest(self, e: Sym) -> Sym:
        """A `let` that is a multiple of an exponential gets its name back, if that is shorter."""
        if not self.is_workable(e):
            return e
        best, lower = e, self.scope.lower
        for name, known in list(lower.definitions.items()):
            if name.name in self.scope.model.lets and name.is_Symbol and e.has(sp.exp):
                value = lower.written_out(known.value)
                for growth in (f for f in sp.Mul.make_args(value) if isinstance(f, sp.exp)):
                    best = min(best, _cancelled(_in_powers(best, growth, name * growth / value)), key=size)
        return neat(best)

    def is_zero(self, e: Sym) -> bool:
        """By value, since algebra alone misses sin² + cos² - 1, and a param that is zero."""
        rng = random.Random(0)
        point = {name: rng.uniform(0.9, 1.1) for name in sorted(self._varying(e), key=str)}
        terms = [self.scope.value(term, point) for term in sp.Add.make_args(expanded(sp.fraction(e)[0]))]
        return abs(sum(terms)) <= 1e-12 * sum(map(abs, terms)) < math.inf

    def _varying(self, e: Sym) -> set[Sym]:
        names = e.atoms(sp.Indexed) | (e.atoms(sp.Symbol) - {base.label for base in e.atoms(sp.IndexedBase)})
        return {name for name in names if math.isnan(self.scope.value(name))}

    def is_workable(self, e: Sym) -> bool:
        return size(e) <= _LONGEST and not any(
            map(self.scope.lower.definition, e.atoms(sp.Symbol, sp.Indexed))
        )

    def _essential(self, zero: Sym) -> Sym:
        """The product of those of its factors that may vanish."""
        powers = (factor.as_base_exp() for factor in sp.Mul.make_args(sp.fraction(zero)[0]))
        factors = [
            base if power.is_positive else base**power
            for base, power in powers
            if self._varying(base) and self.scope.sign(base) not in (1, -1)
        ]
        rest = [f for f in factors if not self._scales_costates(f)]
        return sp.Mul(*(rest or factors))

    def _scales_costates(self, factor: Sym) -> bool:
        values = [self.solved.get(p, p) for p in self.costates]
        multiples = all(combination(value, self.costates).keys() <= {factor} for value in values)
        return self.scalable and multiples

    def _solve(self, zero: Sym) -> bool:
        """For a costate; or, if it holds none, for a state whose coefficient is constant."""
        adjoint = zero.has(*self.costates)
        options = []
        for name in self.costates if adjoint else self.states:
            parts = combination(zero, [name])
            if name in parts and parts.keys() <= {name, sp.S.One} and not self.is_zero(parts[name]):
                sure = not self._varying(parts[name]) or self.scope.sign(parts[name]) in (1, -1)
                if sure or (
                    self._daring and adjoint and sp.S.One in parts and not parts[name].has(*self.costates)
                ):
                    options.append((not sure, size(parts[name]), name, parts))
        if not options:
            return False
        dared, _, name, parts = min(options, key=lambda option: option[:2])
        value = _cancelled(-parts.get(sp.S.One, sp.S.Zero) / parts[name])
        solved = {old: _cancelled(e.xreplace({name: value})) for old, e in self.solved.items()}
        if any(e.has(sp.zoo, sp.nan) for e in solved.values()):
            return False
        self.solved, self._dared = solved | {name: value}, self._dared or dared
        return True


def _in_powers(e: Sym, growth: Sym, stand_in: Sym) -> Sym:
    """With each whole power of an exponential as that power of the stand-in."""
    ratios = {other: factored(other.args[0] / growth.args[0]) for other in e.atoms(sp.exp)}
    return e.xreplace({other: stand_in**n for other, n in ratios.items() if n.is_Integer})


def _cancelled(e: Sym) -> Sym:
    """In lowest terms. sympy writes exp(a)² as exp(2a), which would pass for something unrelated."""
    if size(e) > _LONGEST:
        return e
    hidden = {}
    for growth in sorted(e.atoms(sp.exp), key=lambda g: (abs(g.args[0].as_content_primitive()[0]), str(g))):
        if e.has(growth):
            hidden[stand_in := sp.Dummy()] = growth
            e = _in_powers(e, growth, stand_in)
    roots: dict[Sym, Sym] = {}
    for power in sorted((p for p in e.atoms(sp.Pow) if not p.exp.is_Integer), key=str):
        number, rest = power.exp.as_coeff_Add()
        whole = sp.floor(number)
        times, unit = rest.as_coeff_Mul() if number == whole else (sp.S.One, power.exp - whole)
        if times.is_Integer and whole.is_Integer:  # k^(2a - 1) is (k^a)²/k
            root = roots.setdefault(power.base**unit, sp.Dummy())
            e = e.xreplace({power: root**times * power.base**whole})
    e = factored(e).xreplace({stand_in: root for root, stand_in in roots.items()})
    for stand_in, growth in hidden.items():
        e = e.xreplace({stand_in: growth})
    return e
