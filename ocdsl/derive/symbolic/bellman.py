"""The Bellman equation, in discrete time."""

import sympy as sp

from ocdsl.derive.divergence import priced
from ocdsl.derive.structure import Feature, Unfit, cost
from ocdsl.derive.symbolic.algebra import size
from ocdsl.derive.symbolic.notation import Applied, Expectation, Minimum, Word
from ocdsl.derive.symbolic.page import Page, joined, written
from ocdsl.derive.symbolic.programme import Programme, admit_additive, certainty_equivalent, write_law
from ocdsl.derive.symbolic.scope import Scope
from ocdsl.lowering.held import Sym, Where
from ocdsl.lowering.sympy import FEW
from ocdsl.model.expr import Expr
from ocdsl.model.functionals import functionals
from ocdsl.model.graph import ZERO, apply, substitute

_LONG_STEP = 24  # a longer next state gets a line of its own


class NextState:
    """As a function's arguments, in which a long one stands by its name."""

    def __init__(self, scope: Scope, phase: int = 0) -> None:
        rates = {state.symbol: state.dynamics[phase].rate for state in scope.model.states}
        short = {x: written(scope, rate) for x, rate in rates.items() if x.size <= FEW}
        short = {x: step for x, step in short.items() if size(step) <= _LONG_STEP}
        self.values = [short[x] if x in short else Applied(Word("next"), scope.lower.array(x)) for x in rates]
        self._long = {x: rate for x, rate in rates.items() if x not in short}

    def write(self, page: Page) -> None:
        """What those names stand for."""
        for x, rate in self._long.items():
            for (element, step), ranges in page.scope.elements(x, rate):
                page.equate(Applied(Word("next"), element), step, ranges)


def bellman(page: Page) -> None:
    scope, model = page.scope, page.scope.model
    admit_additive(scope, Feature.CONTINUOUS_TIME, also=(Feature.KL,))
    programme = Programme(scope, cost(model))
    for phase in page.phases():
        page.section("Bellman equation")
        if phase == 0:
            programme.introduce(page)
        _write_equation(page, programme, phase)
        for noise in scope.noises:
            write_law(page, noise.symbol, noise.law)
        programme.write_limits(page, phase)
    programme.write_boundary(page, programme.cost_to_go())


def _write_equation(page: Page, programme: Programme, phase: int) -> None:
    scope, model, lower = page.scope, page.scope.model, page.scope.lower
    j = programme.cost_to_go().symbol
    step = NextState(scope, phase)
    running, price = _without_divergence(scope, programme.running)
    right = lower(running) + lower(apply("exp", -programme.discount)) * programme.applied(
        j, scope.t + 1, step.values
    )
    noises = [lower.array(noise.symbol) for noise in scope.noises]
    if price is not None:
        right = -price * sp.log(Expectation(sp.exp(-right / price), *noises))
    elif noises:
        right = certainty_equivalent(right, lower(programme.theta), noises)
    if model.stop and model.stop.condition.mentions("control"):
        right = Where(scope.condition(model.stop.condition), lower(programme.terminal), right)
    right = Minimum(right, *map(lower.array, model.u)) if model.controls else right
    page.keep(
        "bellman", page.equate(programme.applied(j) + (programme.mean if programme.average else 0), right)
    )
    step.write(page)
    if price is not None:
        page.say("The best law of ", *joined(noises), " is the one below, weighted by the exponential above.")


def _without_divergence(scope: Scope, running: Expr) -> tuple[Expr, Sym | None]:
    """The cost without its `kl` terms, and their one price."""
    if not functionals(running):
        return running, None
    found = priced(scope.model, running)
    if len(found.noises) < len(scope.noises):
        raise Unfit(found.span, "the law of one noise is chosen and that of another is not")
    return substitute(running, dict.fromkeys(found.terms, ZERO)), scope.lower(found.price)
