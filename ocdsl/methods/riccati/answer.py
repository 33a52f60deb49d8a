"""What a solve finds, and the Solution made of it."""

from dataclasses import dataclass, replace

import numpy as np

from ocdsl.methods.riccati.backward import Policy
from ocdsl.methods.riccati.forward import Path
from ocdsl.methods.riccati.system import System
from ocdsl.model.expr import Array
from ocdsl.model.flat import unflatten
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
        system, path, policy = self.system, self.path, self.policy
        model, n, constant = system.model, system.states, float(system.constants.sum())
        assert model.objective is not None

        def named(y: Array) -> dict[str, Array]:
            flat = np.delete(y, n, axis=-1)
            return {s.name: value for s, value in unflatten([*model.x, *model.u], flat).items()}

        mean = path.mean + np.pad(system.centre, (0, 1 + system.controls))
        gradient = policy.value.gradient(path.t, mean[:, :n])
        costate = gradient * np.exp(-system.rate * (path.t - system.start))[:, None]
        gain, z = policy.feedback.matrices[0, 0], abs(system.initial[0])
        relative = (
            ROUNDING + (self.error - self.rounding) / self.size
            if self.error > self.rounding and self.size
            else ROUNDING
        )
        control_error = (policy.gain_error + min(relative, 1) * abs(gain)) @ z
        terms: dict[str, float] = {}
        if self.terms is not None:
            for term, cost in zip(model.objective.terms, self.terms + system.constants, strict=True):
                terms[term.label] = terms.get(term.label, 0) + float(cost)
        value, money = policy.value, system.money
        if money != 1:
            value = replace(value, matrices=value.matrices / money, step_cost=value.step_cost / money)
        diagnostics = {
            "policy_cost": self.policy_cost + constant,
            "gain": -gain[:, :n],
            "offset": gain[:, n] - gain[:, :n] @ system.centre,
            "riccati_matrix": 2 * value.matrices[0, 0, :n, :n],
        }
        if self.poles is not None:
            diagnostics["poles"] = self.poles
        return Solution(
            objective=self.optimum + constant,
            error=self.error + ROUNDING * abs(constant),
            t=path.t,
            trajectory=named(mean),
            control={u.name: value for u, value in unflatten(model.u, mean[0, n + 1 :]).items()},
            control_error={u.name: value for u, value in unflatten(model.u, control_error).items()},
            terms=terms,
            sd=named(np.sqrt(path.variance)) if system.random else {},
            costate={x.name: value for x, value in unflatten(model.x, costate).items()},
            diagnostics=diagnostics,
            notes=self.notes,
            feedback=policy.feedback,
            cost_to_go=value,
        )


def expected(system: System, value: Array) -> float:
    """A quadratic form's mean at the start."""
    mean, covariance = system.initial
    return float(mean @ value @ mean + (value * covariance).sum())


def gross(system: System, value: Array) -> float:
    """The size of the monomials in that mean."""
    mean, covariance = system.initial
    root = np.sqrt(mean**2 + covariance.diagonal())
    return float(root @ abs(value) @ root)
