"""Horizons over which the gains change with time."""

import math
from dataclasses import replace

import numpy as np

from ocdsl.methods.method import Progress
from ocdsl.methods.riccati.answer import ROUNDING, Answer, expected, gross
from ocdsl.methods.riccati.backward import Accuracy, Policy, backward
from ocdsl.methods.riccati.breaks import last_event
from ocdsl.methods.riccati.forward import forward
from ocdsl.methods.riccati.stage import speed
from ocdsl.methods.riccati.system import System
from ocdsl.methods.riccati.tilted import risk_sensitive_cost
from ocdsl.results.solution import SolveError

_MOST_STEPS = 2**17  # of a discrete horizon that stands for one without end


def finite(system: System, steps: int | None, accuracy: Accuracy, progress: Progress) -> Answer:
    policy = backward(system, system.end, accuracy, progress)
    return _checked(system, policy, system.end, steps, accuracy, progress)


def truncated(system: System, steps: int | None, accuracy: Accuracy, progress: Progress) -> Answer:
    """A horizon without end: ever longer ones, until the first quarter of one no longer changes."""
    start, length = system.start, _first_length(system, steps)
    earlier, changes = backward(system, start + length, accuracy, progress), []
    while True:
        policy, shown = backward(system, start + 2 * length, accuracy, progress), start + length / 2
        optimum = expected(system, policy.start_value)
        tail = abs(optimum - expected(system, earlier.start_value))
        new, old = (p.value.until(shown).matrices[-1, -1] for p in (policy, earlier))
        size = max(abs(new).max(), abs(policy.start_value).max(), 1e-300)
        # There the longer horizon has three times as far to go, so its error is far below this difference.
        changes.append(
            max((abs(new - old).max() / size) ** 2, tail / (gross(system, policy.start_value) or 1))
        )
        if changes[-1] < accuracy.tolerance:
            break
        earlier, length = policy, 2 * length
        _check_settling(system, changes, length)
    answer = _checked(system, policy, shown, steps, accuracy, progress)
    policy = replace(
        policy,
        feedback=policy.feedback.until(shown),
        value=policy.value.until(shown),
        gain_error=policy.gain_error + abs(policy.feedback.matrices[0, 0] - earlier.feedback.matrices[0, 0]),
    )
    note = f"The problem changes with time, so the policy and the value are given up to t = {shown:.6g}."
    return replace(answer, policy=policy, error=answer.error + 2 * tail, notes=(note,))


def _first_length(system: System, steps: int | None) -> float:
    """A power of two, whose half holds every single event that a discount does not hide."""
    events = last_event(system) - system.start
    lengths = [time - system.start for time in system.instants]
    lengths.append(min(events, 40 / system.rate) if system.rate > 0 else events)
    if system.discrete:
        lengths.append(steps or 16)
    else:
        quickest = max(speed(system.stage(system.start)[0].dynamics[:-1, : system.states]), abs(system.rate))
        lengths.append(2 / (system.rate if system.rate > 0 else min(quickest, 1) or 1))
    return 2.0 ** math.ceil(math.log2(2 * max(lengths)))


def _check_settling(system: System, changes: list[float], length: float) -> None:
    stuck = len(changes) > 8 and changes[-1] > changes[-5] / 2 and not 0 < system.rate * length < 100
    if stuck or len(changes) > 40 or (system.discrete and length > _MOST_STEPS):
        raise SolveError(
            "not converged",
            f"the total still changes at t = {system.start + length:.3g}, and may be infinite; "
            "a cost that never dies out needs a discount, an end, or average(...)",
        )


def _checked(
    system: System, policy: Policy, shown: float, steps: int | None, accuracy: Accuracy, progress: Progress
) -> Answer:
    end = float(policy.value.edges[-1])
    optimum = expected(system, policy.start_value)
    path = forward(system, policy, end, shown, steps, accuracy, progress)
    terms, policy_cost = path.terms, float(path.terms.sum())
    if system.risk and system.theta:
        policy_cost = risk_sensitive_cost(system, policy, accuracy, progress)
        terms = optimum * np.array(system.risk.shares)
    if not math.isfinite(optimum + policy_cost):
        raise SolveError("overflow", "the objective is past the largest number")
    rounding = ROUNDING * (path.gross + gross(system, policy.start_value))
    shared = 0 if system.discrete else path.size * accuracy.tolerance * 1e-3  # by both passes, by chance
    error = 2 * abs(optimum - policy_cost) + shared + rounding
    peak = abs(path.mean).max(axis=0)
    peak[: system.states + 1] += np.sqrt(system.initial[1].diagonal())
    forms = [form for costs in system.instants.values() for form in costs.values()]
    floor = rounding + ROUNDING * sum(peak @ abs(form) @ peak for form in forms)
    return Answer(system, policy, path, optimum, policy_cost, terms, error, path.size, floor)
