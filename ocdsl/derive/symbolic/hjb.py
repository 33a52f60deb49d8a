"""The Hamilton-Jacobi-Bellman equation, and the linear equation that it becomes when there is a λ."""

import math

import numpy as np
import sympy as sp

from ocdsl.derive.structure import Feature, Unfit, cost
from ocdsl.derive.symbolic.algebra import factored, tidy
from ocdsl.derive.symbolic.generator import Covariance, generator
from ocdsl.derive.symbolic.minimizer import Minimizer
from ocdsl.derive.symbolic.notation import Minimum, equation
from ocdsl.derive.symbolic.page import Page
from ocdsl.derive.symbolic.programme import Programme, Unknown, admit_additive
from ocdsl.derive.symbolic.scope import Scope
from ocdsl.derive.temperature import LinearlySolvable, linearly_solvable
from ocdsl.lowering.held import Least, Sym
from ocdsl.model.arrays import inner
from ocdsl.model.calculus import partial
from ocdsl.model.expr import Expr
from ocdsl.model.graph import ZERO, apply, get, substitute, symbol

_SUBSCRIPTS = " Its subscripts are partial derivatives."
_MOST_COMPARED = 6  # states whose own expressions for λ are shown


class Hjb:
    def __init__(self, scope: Scope) -> None:
        admit_additive(scope, Feature.DISCRETE_TIME, Feature.FINITE_STATE)
        self.scope, self.model = scope, scope.model
        self.programme = Programme(scope, cost(self.model))
        self.unknown = self.programme.cost_to_go()
        self.symbol = scope.lower(scope.letter("hamiltonian", "H", "ℋ"))
        stop = self.model.stop
        self.choice = stop.condition if stop and stop.condition.mentions("control") else None

    def _minimizer(self, phase: int) -> Minimizer:
        drifts = [state.dynamics[phase].rate for state in self.model.states]
        hamiltonian = self.programme.running + generator(self.scope, self.unknown.symbol, drifts)
        if self.programme.theta is not ZERO:
            hamiltonian += (
                self.programme.theta * Covariance.of(self.scope).spread(self.scope, self.unknown.symbol) / 2
            )
        conditions = self.programme.conditions(phase)
        used = {s for e in (hamiltonian, *conditions) for s in e.symbols}
        stopping = {u for u in self.model.u if self.choice and u in self.choice.symbols}
        if self.choice and stopping & used:
            return Minimizer(self.scope, hamiltonian, [*conditions, apply("not", self.choice)])
        return Minimizer(self.scope, hamiltonian, conditions, without=stopping)  # they decide nothing else

    def write_hamiltonian(self, page: Page) -> None:
        """Under noise it holds the cost-to-go's second derivatives too."""
        page.section("Hamiltonian")
        self.programme.introduce(page, _SUBSCRIPTS)
        minimizer = self._minimizer(0)
        page.keep("hamiltonian", page.equate(self.symbol, self.scope.lower(minimizer.hamiltonian)).rhs)
        if self.model.controls:
            page.section("Optimal control")
            minimizer.write(page, "control", self.symbol)

    def write(self, page: Page) -> None:
        for phase in page.phases():
            self._write_phase(page, phase)
        self.programme.write_boundary(page, self.unknown)
        if self.scope.noises:
            page.results["control"] = page.results.get("feedback", {})

    def _write_phase(self, page: Page, phase: int) -> None:
        lower = self.scope.lower
        page.section("Hamilton-Jacobi-Bellman equation")
        if phase == 0:
            self.programme.introduce(page, _SUBSCRIPTS)
        minimizer = self._minimizer(phase)
        hamiltonian = lower(minimizer.hamiltonian)
        controls = [lower.array(u) for u in dict.fromkeys(d.control.symbol for d in minimizer.decisions)]
        page.show(before := self._equation(Minimum(hamiltonian, *controls) if controls else hamiltonian))
        page.keep("hjb", before)
        if self.scope.noises:
            page.keep("hamiltonian", hamiltonian)
        if controls:
            self.programme.write_limits(page, phase)
        if self.choice:
            words = "The first entry is for stopping, and counts where a control can meet "
            page.say(words, self.scope.condition(self.choice), "; the second is for going on.")
        if not controls:
            return
        page.say("The optimal control minimises the bracket, ", self.symbol, ":")
        minimizer.write(page, "feedback", self.symbol)
        if (least := minimizer.least()) is not None:
            page.say("After minimising:")
            least = tidy(least)
            page.show(self._equation(minimizer.shortened(least)))
            page.keep("hjb_minimized", self._equation(least))

    def _equation(self, right: Sym) -> Sym:
        scope, programme, j = self.scope, self.programme, self.unknown.symbol
        left = scope.lower(programme.discount * j) + (programme.mean if programme.average else 0)
        left -= 0 if programme.stationary else scope.lower(scope.slope(j, programme.t))
        if self.choice:
            return equation(0, Least(scope.lower(programme.terminal - j), right - left))
        return equation(left, right)


def linear_bellman(page: Page) -> None:
    scope, model, lower = page.scope, page.scope.model, page.scope.lower
    solvable = linearly_solvable(model)
    admit_additive(scope)
    programme = Programme(scope, solvable.cost, discounting=False)  # a discount would make λ vary
    j = programme.cost_to_go().symbol
    temperature, psi = scope.letter("temperature", "λ", "θ", "κ"), scope.letter("desirability", "ψ", "Ψ", "χ")
    page.section("Linear Bellman equation")
    page.say("The noise and the control cost match: they act in the same directions, with the one ratio")
    _write_temperature(page, solvable, lower(temperature))
    temperature = _under_risk(page, temperature, solvable.temperature)
    lam = lower(temperature)
    unknown = Unknown(psi, lambda value: sp.exp(-value / lam), sp.S.Zero, lambda value: -lam * sp.log(value))
    page.say(
        "So the Hamilton-Jacobi-Bellman equation is linear in ",
        equation(lower(psi), unknown.of_cost(lower(j))),
        ":",
    )
    left = -programme.mean * lower(psi) / lam if programme.average else sp.S.Zero
    left -= 0 if programme.stationary else lower(scope.slope(psi, programme.t))
    right = lower(generator(scope, psi, solvable.drifts) - programme.running * psi / temperature)
    page.keep("linear_bellman", page.equate(left, right))
    if programme.average:
        page.say(
            "This is an eigenvalue problem, with one positive solution; ",
            programme.mean,
            " is the least cost per unit time.",
        )
    flows = (inner(s.dynamics[0].rate, -temperature * scope.slope(psi, s.symbol) / psi) for s in model.states)
    parts = cost(model)
    page.say("The optimal control is:")
    Minimizer(scope, apply("add", parts.running, parts.average, *flows)).write(
        page, "linear_feedback", lower(j)
    )
    programme.write_boundary(page, unknown)


def _under_risk(page: Page, temperature: Expr, value: float) -> Expr:
    """The temperature of the logarithm: 1/λ_θ = 1/λ - θ."""
    scope, risk = page.scope, page.scope.risk
    if risk is None:
        return temperature
    if math.isclose(risk.theta * value, 1, rel_tol=1e-12):
        raise Unfit(risk.span, "θ is 1/λ, so the HJB equation is linear as it stands")
    walled = scope.has(Feature.BOUNDED_STATE, Feature.PATH_CONSTRAINT, Feature.ONCE_CONSTRAINT)
    if walled and risk.theta * value > 1:
        raise Unfit(risk.span, "θ is above 1/λ, so ψ would be infinite where a constraint fails")
    felt, lam, theta = scope.member(temperature, "θ"), scope.lower(temperature), scope.lower(risk.exact)
    page.say("Risk changes that temperature to")
    page.equate(scope.lower(felt), formula := lam / (1 - theta * lam))
    page.keep("risk_temperature", formula)
    return felt


def _write_temperature(page: Page, solvable: LinearlySolvable, lam: Sym) -> None:
    scope, model = page.scope, page.scope.model
    few = sum(x.size for x in model.x) <= _MOST_COMPARED
    positions = [solvable.witness, *range(sum(x.size for x in model.x) * few)]
    ratios = [
        r for k in dict.fromkeys(positions) if (r := _ratio(scope, k, solvable.temperature)) is not None
    ]
    ratios = list(dict.fromkeys(ratios)) or [sp.Float(solvable.temperature)]
    page.keep("temperature", ratios[0])
    shown = [
        *ratios,
        *[sp.Float(f"{solvable.temperature:.10g}", 15)] * (not any(r.is_Number for r in ratios)),
    ]
    chain = shown.pop()
    for ratio in reversed(shown):
        chain = equation(ratio, chain)
    page.equate(
        lam, chain, remark=("(other values of the params must keep these equal)",) * (len(ratios) > 1)
    )


def _ratio(scope: Scope, position: int, expected: float) -> Sym | None:
    """D[k, k] over (B R⁻¹ Bᵀ)[k, k] for one element of the state, in terms of the params alone."""
    model = scope.model
    for state in model.states:
        if position < state.symbol.size:
            break
        position -= state.symbol.size
    at = [int(k) + 1 for k in np.unravel_index(position, state.shape)]
    noise = get(Covariance.of(scope).block(state.symbol, state.symbol), *at, *at)
    if noise is ZERO:
        return None
    # The least value of uᵀR u/2 + B[k]·u is -(B R⁻¹ Bᵀ)[k, k]/2.
    parts, s = cost(model), symbol("scale", "auxiliary")
    scaled = {u: s * u for u in model.u}
    quadratic = partial(partial(substitute(parts.running + parts.average, scaled), s), s) / 2
    push = partial(substitute(get(state.dynamics[0].rate, *at), scaled), s)
    least = Minimizer(scope, substitute(quadratic + push, {s: ZERO})).least()
    if least is None or least == 0:
        return None
    ratio = factored(scope.lower.written_out(scope.lower(noise) / (-2 * least)))
    moving = {scope.t, *map(scope.lower.array, model.x)}
    varying = [a for a in ratio.atoms(sp.Symbol, sp.Indexed) if (a.base if a.is_Indexed else a) in moving]
    for point in (0, 1, sp.Rational(1, 3)):  # the ratio is constant, so any point where it is defined will do
        candidate = factored(ratio.xreplace(dict.fromkeys(varying, sp.S(point))))
        if math.isclose(scope.value(candidate), expected, rel_tol=1e-8):
            return candidate
    return None
