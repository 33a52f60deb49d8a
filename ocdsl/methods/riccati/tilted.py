"""The risk-sensitive cost of a feedback, forward in time and apart from the value function.

Weigh each path by exp(θ × its cost so far). The weighted law of the state stays normal, and the logarithm
of its mass grows by θ times the cost's mean under that law. This is the past stress of Whittle (1981).
"""

import numpy as np

from ocdsl.methods.method import Progress
from ocdsl.methods.riccati.backward import Accuracy, Policy, chunks
from ocdsl.methods.riccati.forward import March, follow, packed, unpacked
from ocdsl.methods.riccati.stage import (
    Breakdown,
    Stage,
    certainty_equivalent,
    closed_form,
    closed_map,
    symmetric,
)
from ocdsl.methods.riccati.system import System
from ocdsl.model.expr import Array
from ocdsl.results.solution import SolveError


def risk_sensitive_cost(system: System, policy: Policy, accuracy: Accuracy, progress: Progress) -> float:
    end = float(policy.value.edges[-1])
    try:
        if system.discrete:
            return _recursion(system, policy, end)
        follow(march := _TiltedMarch(system, accuracy), policy, end, progress)
    except (Breakdown, SolveError):
        message = "the answer cannot be checked: the risk of the cost up to some time is too large to follow"
        raise SolveError("not converged", message) from None
    return float(march.ledger.totals[:-1].sum())


def _weighted(form: Array, theta: float, mean: Array, covariance: Array) -> tuple[float, Array, Array]:
    """The certainty equivalent of this cost, and the moments once it has weighted the paths."""
    felt = certainty_equivalent(form, covariance, theta)
    pull = 2 * theta * covariance @ felt
    return float(mean @ felt @ mean), mean + pull @ mean, symmetric(covariance + pull @ covariance)


def _instant(system: System, time: float) -> Array:
    """In the money of the start."""
    return sum(system.instants.get(time, {}).values(), np.zeros((system.states + 1 + system.controls,) * 2))


def _moments(state: Array) -> tuple[Array, Array]:
    mean, covariance = unpacked(state)
    assert covariance is not None
    return mean, covariance


class _TiltedMarch(March):
    def charge_instant(self, time: float) -> None:
        if time in self.system.instants:
            n = len(self.state)
            cost, *moments = _weighted(
                _instant(self.system, time)[:n, :n], self.system.theta, *_moments(self.state)
            )
            self.state = packed(*moments)
            self.ledger.totals[0] += cost

    def _step(self, stage: Stage, gains: Array, h: float, wary: bool) -> Array | None:
        assert stage.noise.risk is not None
        loops, weights = closed_map(stage.dynamics, gains), stage.noise.risk * closed_form(stage.cost, gains)

        def rate(states: Array) -> Array:
            mean, covariance = _moments(states)
            pull = covariance @ weights
            drift = (loops + 2 * pull) @ mean[..., None]
            return packed(drift[..., 0], 2 * symmetric((loops + pull) @ covariance) + stage.noise.covariance)

        stiff = (loops + 2 * _moments(self.state)[1] @ weights)[len(loops) // 2]
        stiff[:, -1] = 0
        return self.collocation.step(self.state, h, rate, stiff, self.scale, wary)


def _recursion(system: System, policy: Policy, end: float) -> float:
    (mean, covariance), feedback, total = system.initial, policy.feedback, 0.0
    for chunk in chunks(system, system.start, end):
        times = np.array(chunk, dtype=float)
        gains = feedback.matrices[np.searchsorted(feedback.edges[1:-1], times, side="right"), 0]
        loops = system.stage(times)[0].closed(gains)
        for k, time in enumerate(chunk):
            loop = loops[k]
            form = loop.cost * np.exp(-system.rate * (time - system.start))
            if time in system.instants:
                form = form + closed_form(_instant(system, time), gains[k])
            cost, mean, covariance = _weighted(form, system.theta, mean, covariance)
            total += cost
            mean = loop.dynamics @ mean
            covariance = loop.dynamics @ covariance @ loop.dynamics.T + loop.noise.covariance
    n = len(mean)
    return total + _weighted(_instant(system, end)[:n, :n], system.theta, mean, covariance)[0]
