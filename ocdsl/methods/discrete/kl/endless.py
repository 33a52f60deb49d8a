"""KL control with no end of time, by Newton's method, which is policy iteration over laws."""

from dataclasses import replace

import numpy as np

from ocdsl.methods.discrete import criteria
from ocdsl.methods.discrete.bellman import backed_up
from ocdsl.methods.discrete.criteria import ROUNDING, Answer, Iteration
from ocdsl.methods.discrete.evaluation import Evaluation, Tactics
from ocdsl.methods.discrete.kl.soft import Softness
from ocdsl.methods.discrete.mdp import Mdp
from ocdsl.methods.discrete.structure import Graph

_MOST_STEPS = 200  # far from the answer, each step gains about a factor e in the length of the paths


def discounted(mdp: Mdp, soft: Softness, discount: float, how: Iteration) -> Answer:
    return _newton(mdp, soft, discount, criteria.discounted(mdp, discount, how), how)


def average(mdp: Mdp, soft: Softness, how: Iteration) -> Answer:
    return criteria.average(mdp, how, soft.tilted, lambda way, how: _until_stopped(way, soft, how))


def total(mdp: Mdp, soft: Softness, how: Iteration) -> Answer:
    """A path that can go on for ever at no cost may do so. One that can gain for ever has no least cost."""
    untouched = soft.tilted(mdp, np.zeros(mdp.size))
    lost = np.zeros(mdp.size, bool)
    if (untouched.cost[~untouched.stops] < 0).any():
        rates = average(mdp.only(np.flatnonzero(~mdp.stops)), soft, replace(how, goal=lambda values: 0))
        gaining = rates.values + rates.error < 0
        lost = Graph(mdp).towards(gaining[mdp.state], np.ones(len(mdp.cost), bool)) >= 0
    longer, origin = criteria.with_rests(mdp, untouched)
    pairs = np.flatnonzero(~lost[longer.state])
    found = _until_stopped(longer.only(pairs), soft, how).within(origin[pairs])
    return replace(found, values=np.where(lost, -np.inf, found.values))


def _until_stopped(mdp: Mdp, soft: Softness, how: Iteration) -> Answer:
    return _newton(mdp, soft, 1, criteria.until_stopped(mdp, how), how)


def _newton(whole: Mdp, soft: Softness, discount: float, sure: Answer, how: Iteration) -> Answer:
    """From the best sure outcomes. Their values are too high, so each step lowers them, and no path loops."""
    alive = np.isfinite(sure.values)
    pairs = np.flatnonzero(np.isfinite(whole.pair_values(sure.values)) & alive[whole.state])
    mdp, values, error = whole.only(pairs), np.where(alive, sure.values, 0), np.inf
    policy = np.where(alive, soft.head_of(mdp, np.searchsorted(pairs, sure.policy)), -1)
    tactics = Tactics()
    for count in range(1, min(how.most, _MOST_STEPS) + 1):
        how.report(count)
        tilted, noise = soft.tilted(mdp, values, discount), 4 * ROUNDING * (abs(values) + soft.prices).max()
        change = backed_up(tilted, discount, values, policy, 16 * noise) - values
        solve, gap = Evaluation(tilted, discount, policy, values, tactics).solve, abs(change).max()
        values = values + solve(change, 1e-6)
        # The laws' error goes as the root of the values', so both are taken as far as they go.
        if gap <= 64 * noise or gap < 1e-9 * soft.prices.min():
            steps = 1 / (1 - discount) if discount < 1 else 1.01 * solve(alive.astype(float), 1e-3).max()
            error = (gap + noise) * steps
            if error <= how.goal(np.where(alive, values, np.inf)) or gap <= 64 * noise:
                break
    return Answer(np.where(alive, values, sure.values), policy, error, count).within(pairs)
