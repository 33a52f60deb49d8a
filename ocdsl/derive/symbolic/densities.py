"""The law of the state under noise: the Fokker-Planck and Kolmogorov equations, and the backward drift."""

from functools import cached_property

import sympy as sp

from ocdsl.derive.structure import Feature, Unfit, admit
from ocdsl.derive.symbolic.algebra import tidy
from ocdsl.derive.symbolic.bellman import NextState
from ocdsl.derive.symbolic.generator import Covariance, generator
from ocdsl.derive.symbolic.notation import Applied, Expectation, Partial, equation
from ocdsl.derive.symbolic.page import Page, joined, written
from ocdsl.derive.symbolic.programme import write_law, write_seam, write_start
from ocdsl.derive.symbolic.scope import Scope
from ocdsl.lowering.held import Sym
from ocdsl.model.expr import Expr
from ocdsl.model.functionals import INSTANTS, functionals
from ocdsl.model.graph import get, indices, substitute

_REFUSED = (Feature.DISCRETE_TIME, Feature.UNKNOWN, Feature.FINITE_STATE, Feature.PHASES)


class Diffusion:
    def __init__(self, scope: Scope, *also: Feature) -> None:
        self.scope, self.model = scope, scope.model
        model = self.model
        admit(model, *also, *(feature for feature in Feature if feature not in _REFUSED))
        if not model.states or not scope.has(Feature.NOISE, Feature.RANDOM_START):
            raise Unfit(
                model.states[0].dynamics[0].span if model.states else model.time.span, "there is no noise"
            )
        for c in model.constraints:
            found = functionals(c.condition)
            if found and (
                not c.once or len({(f.op, f.args[:-1]) for f in found}) > 1 or found[0].op not in INSTANTS
            ):
                raise Unfit(c.span, "the constraint spans several times, so the state alone does not show it")
        self.drifts = [state.dynamics[0].rate for state in model.states]
        self.density = scope.letter("density", "ρ", "q", "n")

    @cached_property
    def covariance(self) -> Covariance:
        return Covariance.of(self.scope)

    def _of_state(self, function: Expr) -> Sym:
        return Applied(self.scope.lower(function), self.scope.t, *map(self.scope.lower.array, self.model.x))

    def _given(self) -> tuple[str | Sym, ...]:
        """What the objective decides, and these equations take as given."""
        lower = self.scope.lower
        controls, variables = (
            [lower.array(u) for u in self.model.u],
            [lower.array(v.symbol) for v in self.model.variables],
        )
        words = [", under any feedback law for ", *joined(controls)] if controls else []
        return (*words, *([", for any value of ", *joined(variables)] if variables else []), ".")

    def fokker_planck(self, page: Page) -> None:
        scope, lower = self.scope, self.scope.lower
        rho = lower(self.density)
        page.section("Fokker-Planck equation")
        page.say(self._of_state(self.density), " is the density of the state", *self._given())
        left = lower(scope.slope(self.density, self.model.time.symbol))
        right = sp.S.Zero
        for x, drift in zip(self.model.x, self.drifts, strict=True):
            for (at, f), ranges in scope.elements(x, drift):
                right -= lower.summed(_partial(f * rho, at), ranges)
        page.keep("fokker_planck", page.equate(left, right + self._spreading()))
        if any(isinstance(state.start, Expr) for state in self.model.states):
            page.say("It starts from the following, with a point mass where the start is certain:")
        for state in self.model.states:
            write_start(page, state)
        for state in self.model.states:
            if state.boundary == "reflecting":
                page.say("No probability flows through the ends of:")
                page.show_set(state)
            else:
                write_seam(page, state, self.density)
        self._write_losses(page, rho)

    def _spreading(self) -> Sym:
        scope, lower = self.scope, self.scope.lower
        if not self.covariance.mentions([*self.model.x, *self.model.u]):
            return lower(self.covariance.curvature(scope, self.density))
        total = sp.S.Zero
        for a, b in self.covariance.pairs():
            rows, columns = indices(a.shape), indices(b.shape)
            parts = (get(a, *rows), get(b, *columns), get(self.covariance.block(a, b), *rows, *columns))
            for (*by, d), ranges in scope.rows(rows + columns, *parts):
                total += lower.summed(
                    _partial(tidy(d) * lower(self.density), *sorted(by, key=str)) / 2, ranges
                )
        return total

    def kolmogorov(self, page: Page) -> None:
        scope, lower = self.scope, self.scope.lower
        psi = scope.letter("expectation", "ψ", "φ", "χ")
        page.section("Kolmogorov backward equation")
        meaning = " is the mean of any function of the state at a later time, given the state now"
        page.say(self._of_state(psi), meaning, *self._given(), " At that later time it equals the function.")
        if self.model.time.discrete:
            step, noises = NextState(scope), [lower.array(noise.symbol) for noise in scope.noises]
            later = Applied(lower(psi), scope.t + 1, *step.values)
            page.keep(
                "kolmogorov",
                page.equate(self._of_state(psi), Expectation(later, *noises) if noises else later),
            )
            step.write(page)
            for noise in scope.noises:
                write_law(page, noise.symbol, noise.law)
        else:
            left = -lower(scope.slope(psi, self.model.time.symbol))
            page.keep("kolmogorov", page.equate(left, lower(generator(scope, psi, self.drifts))))
        for state in self.model.states:
            write_seam(page, state, psi)
        self._write_losses(page, lower(psi))

    def backward_drift(self, page: Page) -> None:
        scope, rho = self.scope, self.density
        page.section("Backward drift")
        head = scope.letter("backward drift", "b", "β", "a")
        meaning = "The mean rate of change over the instant before a state is reached, where "
        page.say(meaning, self._of_state(rho), " solves the Fokker-Planck equation", *self._given())
        slopes = {x: scope.slope(rho, x) / rho for x in self.model.x}
        # Noise that depends on a control depends on the state through its feedback law.
        steering = [u for u in self.model.u if self.covariance.mentions([u])]
        laws = {(u, x): scope.slope(u, x) for u in steering for x in self.model.x}
        for x, drift in zip(self.model.x, self.drifts, strict=True):
            value = drift - self.covariance.times(x, slopes) - self.covariance.divergence(x, laws)
            for (at, left, right), ranges in scope.elements(x, scope.member(head, x.name, x.shape), value):
                page.equate(left, right := tidy(right), ranges)
                page.file("backward_drift", at, right, ranges)

    def _write_losses(self, page: Page, function: Sym) -> None:
        """Where paths leave the ensemble, or are reweighted."""
        model, scope = self.model, self.scope
        walled = [s for s in model.states if model.bounded(s) and not s.boundary]
        along = [c for c in model.constraints if not c.once]
        if walled or along:
            page.say("Paths that break a constraint are left out, so ", equation(function, 0), " unless:")
        for state in walled:
            page.show_set(state)
        for constraint in along:
            page.show_condition(constraint.condition)
        if model.stop:
            stop = scope.condition(model.stop.condition)
            page.say("Paths that have stopped are left out, so ", equation(function, 0), " if ", stop, ".")
        for constraint in (c for c in model.constraints if c.once):
            found = functionals(constraint.condition)
            times = {"initial": model.time.start, "final": model.time.end}
            when = [
                equation(scope.t, scope.lower(times.get(f.op, f.args[0]))) for f in found[:1] if not f.free
            ]
            page.say(
                *(("At ", *when, ", ") if when else ("At its time, ",)), equation(function, 0), " unless:"
            )
            page.show_condition(substitute(constraint.condition, {f: f.args[-1] for f in found}))
        for seen in model.observations:
            data = scope.new(seen.data, lambda: scope.names.fresh("y", "data"), seen.data.shape[1:])
            times, entry, whole = written(scope, seen.times), *map(scope.lower.array, (data, seen.data))
            likelihood = " is multiplied by the likelihood of that time's entry "
            page.say("At each of the times ", times, ", ", function, likelihood, entry, " of ", whole, ":")
            write_law(page, data, seen.law)


def kolmogorov(page: Page) -> None:
    """In discrete time too, if there is no objective. With one, the Bellman equation says it all."""
    stepwise = (Feature.DISCRETE_TIME, Feature.FINITE_STATE) if page.scope.model.time.discrete else ()
    Diffusion(page.scope, *(() if page.scope.model.objective else stepwise)).kolmogorov(page)


def _partial(term: Sym, *by: Sym) -> Sym:
    """With numbers and Kronecker deltas outside."""
    outside, inside = sp.sift(
        sp.Mul.make_args(term), lambda f: f.is_Number or isinstance(f, sp.KroneckerDelta), binary=True
    )
    return sp.Mul(*outside, Partial(sp.Mul(*inside), *by)) if term != 0 else term
