"""Backing values up: all at once, or in place."""

import numpy as np

from ocdsl.methods.discrete.loops import in_parts, quick
from ocdsl.methods.discrete.loops.backups import choose, expect, sweep
from ocdsl.methods.discrete.mdp import Integers, Mdp
from ocdsl.model.expr import Array


def backed_up(mdp: Mdp, discount: float, values: Array, policy: Integers, slack: float) -> Array:
    """Improves the policy in place. A state with no pair keeps its value."""
    if mdp.small:
        pair_values = mdp.pair_values(values, discount)
        least, best = mdp.least(pair_values)
        better = least < np.append(pair_values, np.inf)[policy] - slack
        policy[better] = best[better]
        return np.where(best >= 0, least, values)
    out, ahead = values.copy(), np.empty(len(mdp.begin) - 1)
    in_parts(expect, len(ahead), mdp.begin, mdp.next, mdp.chance, discount * values, ahead)
    in_parts(choose, mdp.size, mdp.first, mdp.cost, mdp.row, ahead, float(slack), out, policy)
    return out


def swept(mdp: Mdp, discount: float, values: Array, policy: Integers, slack: float, sweeps: int) -> Array:
    """To and fro in place, which carries news of a stop across many states at once."""
    values = values.copy()
    for k in range(sweeps):
        if mdp.small:
            values = backed_up(mdp, discount, values, policy, slack)
        else:
            arrays = mdp.first, mdp.cost, mdp.begin, mdp.next, mdp.chance
            quick(sweep, False)(arrays, mdp.row, float(discount), float(slack), values, policy, (-1) ** k)
    return values
