"""The belief state, and how each step changes it."""

import itertools

import sympy as sp

from ocdsl.derive.belief import believing
from ocdsl.derive.belief.counts import BETA_BINOMIAL
from ocdsl.derive.structure import Unfit
from ocdsl.derive.symbolic.algebra import tidy
from ocdsl.derive.symbolic.notation import Applied, Notation, Word
from ocdsl.derive.symbolic.page import Page
from ocdsl.derive.symbolic.programme import write_law
from ocdsl.model.calculus import derivative
from ocdsl.model.expr import Expr
from ocdsl.model.graph import get, indices
from ocdsl.model.model import State


class Differential(Notation):
    text, latex = "d{0}", "d{0}"


def write_belief(page: Page) -> None:
    scope, model, original = page.scope, page.scope.model, page.scope.written
    if not original.unknowns:
        raise Unfit(original.time.span, "there is no unknown")
    belief = believing(original)
    states = [state for state in model.states if state.symbol in belief.meanings]
    page.section("Belief")
    for state in states:
        page.say("The new state ", scope.lower.array(state.symbol), f" {belief.meanings[state.symbol]}.")
    if not states:
        page.say("There is nothing to learn, so the prior is the belief throughout.")
        return
    page.say("At the start:")
    for state in states:
        assert isinstance(state.start, Expr)
        page.assign(state.symbol, state.start)
    if model.time.discrete:
        page.say("Given the belief, each step draws:")
        for noise in (noise for noise in model.noises if noise not in original.noises):
            write_law(page, noise.symbol, noise.law)
            if noise.law.name == BETA_BINOMIAL:
                page.say("Its arguments are the trials, those of the beta law, and that law's mean.")
        page.say("By Bayes' rule:")
    else:
        page.say("The noise now stands for the innovation: what the belief did not predict of each move.")
    for state in states if model.time.discrete else model.states:
        _write_update(page, state)
    if belief.sunk:
        page.say("The cost leaves out what depends on the unknowns alone, since no choice changes its mean.")


def _write_update(page: Page, state: State) -> None:
    scope, model, change = page.scope, page.scope.model, state.dynamics[0]
    over = indices(state.shape)
    noises = [w for w in model.w if w in change.diffusion.symbols]
    increments = [(w, at) for w in noises for at in itertools.product(*(range(1, n + 1) for n in w.shape))]
    gains = [get(derivative(change.diffusion, w), *over, *at) for w, at in increments]
    for (name, rate, *sizes), ranges in scope.rows(
        over, get(state.symbol, *over), get(change.rate, *over), *gains
    ):
        if model.time.discrete:
            page.equate(Applied(Word("next"), name), tidy(rate), ranges)
        else:
            moves = [scope.t, *(scope.lower(get(w, *at)) for w, at in increments)]
            terms = [
                tidy(size) * Differential(move) for size, move in zip([rate, *sizes], moves, strict=True)
            ]
            page.equate(Differential(name), sp.Add(*terms), ranges)
        page.file("belief_update", name, tidy(rate), ranges)
