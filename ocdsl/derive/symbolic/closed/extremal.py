"""The minimum principle's equations solved, as far as they are linear with constant coefficients."""

import math

import sympy as sp

from ocdsl.derive.symbolic.algebra import affine, factored, inverse, neat, size
from ocdsl.derive.symbolic.closed.checks import agree, solves
from ocdsl.derive.symbolic.closed.flow import flow
from ocdsl.derive.symbolic.minimizer import has_steps
from ocdsl.derive.symbolic.notation import Applied, Optimal
from ocdsl.derive.symbolic.page import Page
from ocdsl.derive.symbolic.pmp import Principle
from ocdsl.lowering.held import Sym
from ocdsl.model import flat

_MOST_STATES = 8
_LONGEST = 150


def write_extremal(page: Page, principle: Principle) -> None:
    model = principle.model
    pieces = model.phases or principle.lagrangian.moments.keys() - principle.ends
    if model.time.discrete or model.endless or pieces or not 0 < flat.size(model.x) <= _MOST_STATES:
        return
    extremal = _Extremal(page, principle)
    found = extremal.whole() or extremal.costates()
    if not found or any(size(value) > _LONGEST for value in found.values()):
        return
    scope = page.scope
    page.section("Closed form of the extremal" if extremal.x[0] in found else "Closed form of the costates")
    laws = {u: law.xreplace(found) for u, law in extremal.laws.items() if law.has(*found)}
    laws = {u: neat(law) for u, law in laws.items() if not law.has(*extremal.p, *extremal.laws)}
    for name, value in (found | laws).items():
        varies = name in extremal.x or name in extremal.p
        page.equate(Applied(name, scope.t) if varies else Optimal(name) if name in laws else name, value)
        page.file("extremal", name, value)


class _Extremal:
    def __init__(self, page: Page, principle: Principle) -> None:
        self.scope = scope = page.scope
        self.principle = principle
        model, lagrangian, results = principle.model, principle.lagrangian, page.results
        written_out = scope.lower.written_out
        self.x, self.p = scope.flat(model.x), scope.flat(list(principle.costates.values()))
        self.laws = {u: written_out(law) for u, law in results.get("control", {}).items()}
        equations = results["state_equations"] | results["costate_equations"]
        self.rates = {name: written_out(rate) for name, rate in equations.items()}
        self.start, self.end = scope.lower(model.time.start), scope.lower(lagrangian.end)
        self.conditions = [
            written_out(e.lhs - e.rhs) for e in (*results.get("boundary", ()), *results["transversality"])
        ]
        self.ends = {e.lhs: written_out(e.rhs) for e in results["transversality"]}
        self.varying = [scope.t, *map(scope.lower.array, (*model.x, *model.u, *principle.costates.values()))]
        self.varying += [scope.lower.array(s) for m in lagrangian.along for s in m.symbol.symbols]

    def _at(self, time: Sym) -> dict[Sym, Sym]:
        symbols = [*self.principle.model.x, *self.principle.costates.values()]
        return dict(
            zip(self.x + self.p, self.scope.flat([self.scope.at(s, time) for s in symbols]), strict=True)
        )

    def _backwards(self, rates: dict[Sym, Sym], last: list[Sym]) -> dict[Sym, Sym] | None:
        """The solution with these values at the end."""
        system = affine(list(rates.values()), list(rates))
        if system is None or any(part.has(*self.varying) for part in system):
            return None
        path = flow(self.scope, -system[0], -system[1], sp.Matrix(last), self.end - self.scope.t)
        return None if path is None else dict(zip(rates, path, strict=True))

    def _holds(self, path: dict[Sym, Sym], rates: dict[Sym, Sym]) -> bool:
        start, end = self.scope.value(self.start), self.scope.value(self.end)
        return solves(
            self.scope,
            path,
            rates,
            self.scope.t,
            0.3 if math.isnan(end - start) else end - min(1, end - start) / 3,
        )

    def costates(self) -> dict[Sym, Sym] | None:
        """Those whose equations involve only each other."""
        last = self._at(self.end)
        chosen = [p for p in self.p if p in self.rates and last[p] in self.ends]
        while open_ := [
            p for p in chosen if self.rates[p].xreplace(dict.fromkeys(chosen, sp.Dummy())).has(*self.varying)
        ]:
            chosen = [p for p in chosen if p not in open_]
        rates = {p: self.rates[p] for p in chosen}
        # A costate can jump where its state meets a constraint, and then its rate holds a multiplier.
        path = self._backwards(rates, [self.ends[last[p]] for p in chosen]) if any(rates.values()) else None
        if path is None or has_steps(self.principle.hamiltonian(0), self.principle.model.x):
            return None
        path = {p: neat(value) for p, value in path.items()}
        return path if self._holds(path, rates) else None

    def whole(self) -> dict[Sym, Sym] | None:
        """States, costates and multipliers, if the controls and the boundary conditions are linear too."""
        scope, model, lagrangian = self.scope, self.principle.model, self.principle.lagrangian
        equalities = all(m.relation.test.op == "eq" and not m.relation.over for m in lagrangian.once)
        if model.variables or model.stop or not equalities or not self.rates.keys() >= {*self.x, *self.p}:
            return None
        if (
            lagrangian.along
            or any(s.boundary for s in model.states)
            or any(e.weight.symbols - set(model.param_values) for e in lagrangian.integrals)
        ):
            return None
        rates = {name: self.rates[name].xreplace(self.laws) for name in self.x + self.p}
        first, last = self._at(self.start), self._at(self.end)
        path = self._backwards(rates, list(last.values()))
        if path is None:
            return None
        multipliers = [scope.lower(m.symbol) for m in lagrangian.once]
        conditions = self.conditions + [
            scope.lower.written_out(scope.lower(m.residual)) for m in lagrangian.once
        ]
        started = {first[name]: value.xreplace({scope.t: self.start}) for name, value in path.items()}
        unknowns = [*last.values(), *multipliers]
        system = affine([c.xreplace(started) for c in conditions], unknowns)
        if system is None or not system[0].is_square or (inverted := inverse(system[0])) is None:
            return None
        solved = dict(zip(unknowns, (-inverted * system[1]).applyfunc(factored), strict=True))
        path = {name: neat(value.xreplace(solved)) for name, value in path.items()}
        reached = {
            ends[name]: value.xreplace({scope.t: time})
            for ends, time in ((first, self.start), (last, self.end))
            for name, value in path.items()
        }
        met = [(c.xreplace(solved | reached) + 1, 1) for c in conditions]
        return (
            path | {nu: solved[nu] for nu in multipliers}
            if self._holds(path, rates) and agree(scope, met)
            else None
        )
