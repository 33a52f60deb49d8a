"""A KL problem as two ordinary ones: with the outcome as a control, and with the best law as a noise's."""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np

from ocdsl.derive.divergence import Divergence, divergence
from ocdsl.methods.discrete import induction
from ocdsl.methods.discrete.outcomes import Outcomes, joint
from ocdsl.methods.discrete.space import Space, looked_up
from ocdsl.methods.discrete.stage import Stage, outcomes_of, stage, steady
from ocdsl.model.expr import Array, Expr
from ocdsl.model.graph import ZERO, apply, const, index, substitute, symbol, tabulate
from ocdsl.model.model import Constraint, Distribution, Model, Param, Quantity, Random, Set
from ocdsl.model.rewrites import mapped, with_terms
from ocdsl_grammar.diagnostics import Span

_PICKED, _DRAWN = symbol("(outcome)", "control"), symbol("(outcome)", "noise")


@dataclass(frozen=True, eq=False)
class Choice:
    model: Model
    divergence: Divergence
    outcomes: Outcomes  # of the chosen noises together

    @cached_property
    def picked(self) -> Stage:
        """The last control is the outcome, and costs the price times its surprise, -log q.

        Its soft minimum is the best law's cost, and its hard minimum the best of the laws that are sure.
        """
        values = Set(ZERO, const(self.outcomes.size - 1), self._span, integer=True)
        model = self._with_outcome(_PICKED, -apply("log", self._declared(_PICKED)))
        possible = Constraint(apply("lt", ZERO, self._declared(_PICKED)), False, None, self._span)
        model = replace(
            model,
            controls=(*model.controls, Quantity(_PICKED, values, self._span)),
            constraints=(*model.constraints, possible),
        )
        return steady(model) if model.endless else induction.fit(model)

    def drawn(self, laws: Array) -> Stage:
        """Under these laws, by time, state and outcome."""
        model, table = self.model, symbol("best laws", "param", laws.shape)
        state = Space(model, model.states).encode({x: x for x in model.x})[0]
        k = index(1, self.outcomes.size)

        def chance(outcome: Expr) -> Expr:
            return looked_up(
                table, model.time.symbol - model.time.start if len(laws) > 1 else ZERO, state, outcome
            )

        law = Distribution("choice", (tabulate([k], k - 1), tabulate([k], chance(k - 1))), self._span)
        model = self._with_outcome(_DRAWN, apply("log", chance(_DRAWN) / self._declared(_DRAWN)))
        return stage(
            replace(
                model,
                params=(*model.params, Param(table, laws, table, self._span)),
                noises=(*model.noises, Random(_DRAWN, law, self._span)),
            )
        )

    @cached_property
    def unchecked(self) -> Stage | None:
        """Nothing but the laws, if they vary, so that a Tabulator can check that each adds up to 1."""
        model = self.model
        if all(a.constant for noise in self.divergence.noises for a in noise.law.arguments):
            return None
        still = [replace(s, dynamics=(replace(s.dynamics[0], rate=s.symbol),)) for s in model.states]
        limits = [c for c in model.constraints if not c.once and not c.condition.mentions("noise")]
        free = with_terms(model, lambda term: ZERO)
        return stage(replace(free, states=tuple(still), constraints=tuple(limits)))

    def values(self, point: dict[Expr, Array]) -> dict[str, Array]:
        """Of each chosen noise, by outcome, at one time, state and control."""
        at = self.model.at({**point, _PICKED: np.arange(self.outcomes.size)})
        return {
            w.name: np.broadcast_to(at(value), (self.outcomes.size, *w.shape))
            for w, value in self.outcomes.decode(_PICKED)[0].items()
        }

    @property
    def _span(self) -> Span:
        return self.divergence.noises[0].span

    def _declared(self, outcome: Expr) -> Expr:
        return joint(self.outcomes.decode(outcome)[1])

    def _with_outcome(self, outcome: Expr, log_ratio: Expr) -> Model:
        """The `kl` terms share the log ratio, since their noises have one joint law."""
        shares = dict.fromkeys(self.divergence.terms, log_ratio / len(self.divergence.terms))
        values = self.outcomes.decode(outcome)[0]
        model = mapped(self.model, lambda e: substitute(substitute(e, shares), values))
        return replace(model, noises=tuple(n for n in model.noises if n not in self.divergence.noises))


@lru_cache(maxsize=8)
def choice(model: Model) -> Choice:
    """Raises Unfit."""
    found = divergence(model)
    built = Choice(model, found, outcomes_of(model, found.noises))
    assert built.picked
    return built
