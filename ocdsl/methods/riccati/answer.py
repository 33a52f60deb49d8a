"""What a solve finds, and the Solution made of it."""

from dataclasses import dataclass, replace

import numpy as np

from ocdsl.methods.riccati.backward import Policy
from ocdsl.methods.riccati.forward import Path
from ocdsl.methods.riccati.stage import Breakdown, certainty_equivalent
from ocdsl.methods.riccati.system import System
from ocdsl.model.expr import Array
from ocdsl.model.flat import by_name
from ocdsl.results.policies import AffineFeedback, QuadraticValue
from ocdsl.results.solution import Solution

ROUNDING = 8 * float(np.finfo(float).eps)


@dataclass(frozen=True)
class Answer:
    """The figures leave out the objective's constants."""

    system: System
    policy: Policy
    path: Path
    optimum: float  # from the Riccati equation
    policy_cost: float  # from the closed loop
    terms: Array | None  # None if they are infinite, though their sum is not
    error: float
    size: float  # what a tolerance is relative to
    rounding: float  # an error as small as this is the best that floating point can do
    poles: Array | None = None
    notes: tuple[str, ...] = ()

    def solution(self) -> Solution:
        system, path, (feedback, value) = self.system, self.path, self._functions()
        model, n, constant = system.model, system.states, float(system.constants.sum())
        mean, costate = path.mean, 2 * self.policy.value.applied(path.t, path.mean[:, : n + 1])[:, :n]
        if system.frame:
            mean, costate = mean @ system.frame.outward.T, costate @ system.frame.inward[:n, :n]
        mean = np.delete(mean, n, axis=1) + np.pad(system.centre, (0, system.controls))
        gain, y = feedback.matrices[0, 0], [*model.x, *model.u]
        diagnostics = {
            "policy_cost": self.policy_cost + constant,
            "gain": -gain[:, :n],
            "offset": gain[:, n] - gain[:, :n] @ system.centre,
            "riccati_matrix": 2 * value.matrices[0, 0, :n, :n],
        }
        if system.theta:
            diagnostics["expected_cost"] = float(path.terms.sum()) + constant
        return Solution(
            objective=self.optimum + constant,
            error=self.error + ROUNDING * abs(constant),
            t=path.t,
            trajectory=by_name(y, mean),
            control=by_name(model.u, mean[0, n:]),
            control_error=by_name(model.u, self._control_error()),
            terms=self._labelled_terms(),
            sd=by_name(y, np.delete(path.variance, n, axis=1) ** 0.5) if system.random else {},
            costate=by_name(model.x, costate * np.exp(-system.rate * (path.t - system.start))[:, None]),
            diagnostics=diagnostics | ({} if self.poles is None else {"poles": self.poles}),
            notes=self.notes,
            feedback=feedback,
            cost_to_go=value,
        )

    def _functions(self) -> tuple[AffineFeedback, QuadraticValue]:
        """In the user's coordinates and money."""
        feedback, value = self.policy.feedback, self.policy.value
        if frame := self.system.frame:
            feedback = replace(feedback, matrices=frame.gain(feedback.matrices))
            value = replace(value, matrices=frame.value(value.matrices))
        if (money := self.system.money) != 1:
            value = replace(value, matrices=value.matrices / money, step_cost=value.step_cost / money)
        return feedback, value

    def _control_error(self) -> Array:
        """The gain's own error, and as large a share of it as the value's error is of the value."""
        share = min(1, max(self.error - self.rounding, 0) / (self.size or 1)) + ROUNDING
        gain = self.policy.feedback.matrices[0, 0]
        error: Array = (self.policy.gain_error + share * abs(gain)) @ abs(self.system.initial[0])
        return error

    def _labelled_terms(self) -> dict[str, float]:
        objective, labelled = self.system.model.objective, dict[str, float]()
        if objective and self.terms is not None:
            for term, cost in zip(objective.terms, self.terms + self.system.constants, strict=True):
                labelled[term.label] = labelled.get(term.label, 0) + float(cost)
        return labelled


def expected(system: System, value: Array) -> float:
    """A quadratic form's mean at the start; under risk, its certainty equivalent."""
    mean, covariance = system.initial
    if system.theta:
        try:
            return float(mean @ certainty_equivalent(value, covariance, system.theta) @ mean)
        except Breakdown:
            raise system.breakdown(f"over the random start, at t = {system.start:g}") from None
    return float(mean @ value @ mean + (value * covariance).sum())


def gross(system: System, value: Array) -> float:
    """The size of the monomials in that mean."""
    mean, covariance = system.initial
    root = np.sqrt(mean**2 + covariance.diagonal())
    return float(root @ abs(value) @ root)
