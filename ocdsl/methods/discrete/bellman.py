"""The two steps of every iteration: backing values up, and solving for those of one policy."""

from collections.abc import Callable

import numpy as np

from ocdsl.methods.discrete.loops import choose, expect, in_parts, quick, relax, sweep
from ocdsl.methods.discrete.mdp import Integers, Mdp
from ocdsl.model.expr import Array

_KRYLOV_STEPS = 150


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


def solver(mdp: Mdp, discount: float, policy: Integers) -> Callable[[Array, float], Array]:
    """From a right side and a relative residual, to the x of (1 - discount·P) x = right under the policy."""
    begin, later, chance = mdp.rows(policy)
    if mdp.small:
        dense = np.eye(mdp.size)
        np.subtract.at(dense, (np.repeat(np.arange(mdp.size), np.diff(begin)), later), discount * chance)
        return lambda right, accuracy: np.asarray(np.linalg.solve(dense, right))
    from scipy.sparse import csr_array, eye_array
    from scipy.sparse.linalg import LinearOperator, bicgstab, splu

    shape = (mdp.size, mdp.size)
    moves = csr_array((chance, later, begin), shape)
    matrix = LinearOperator(shape, lambda x: x - discount * (moves @ x), dtype=float)
    rough = LinearOperator(
        shape, lambda x: quick(relax, False)((begin, later, chance), discount, x), dtype=float
    )

    def solve(right: Array, accuracy: float) -> Array:
        scale = abs(right).max() or 1  # BiCGSTAB's tests for a breakdown are absolute
        x = bicgstab(matrix, right / scale, rtol=accuracy, maxiter=_KRYLOV_STEPS, M=rough)[0] * scale
        if np.linalg.norm(matrix @ x - right) <= max(10 * accuracy, 1e-6) * np.linalg.norm(right):
            return np.asarray(x)
        # A chain that mixes slowly is thin, and so has sparse factors.
        return np.asarray(
            splu((eye_array(mdp.size) - csr_array((discount * chance, later, begin), shape)).tocsc()).solve(
                right
            )
        )

    return solve
