"""Checking arrays in either of QuantEcon's layouts. Messages count states and actions from 0, as they do."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array, issparse

from ocdsl.methods.discrete.mdp import Integers
from ocdsl.model.errors import ProblemError
from ocdsl.model.expr import Array


@dataclass(frozen=True, eq=False)
class Pairs:
    """The allowed pairs, in the order of state and then action."""

    state: Integers
    action: Integers
    payoff: Array
    moves: csr_array  # with no zeros stored

    @property
    def size(self) -> int:
        return int(self.moves.shape[1])

    def refuse(self, faulty: NDArray[np.bool_], message: str, figures: Any = None) -> None:
        """`{}` in the message is the first faulty pair's figure."""
        for k in np.flatnonzero(faulty)[:1]:
            fault = message if figures is None else message.format(figures[k])
            raise ProblemError(f"state {self.state[k]}, action {self.action[k]}: {fault}")


def numbers(name: str, given: Any) -> Any:
    """As floats; a sparse array stays so."""
    try:
        array: Any = given if issparse(given) else np.asarray(given)
        return array.astype(float, casting="same_kind", copy=False)
    except (TypeError, ValueError):
        raise ProblemError(f"{name} must hold real numbers, in rows of one length") from None


def room(given: Any) -> float:
    """How far from 1 these chances may add up to."""
    return 1e-5 if getattr(given, "dtype", None) == np.float32 else 1e-9


def checked(payoffs: Any, chances: Any, states: Any, actions: Any, forbidden: float) -> Pairs:
    """A pair whose payoff is `forbidden` is dropped, whatever its chances."""
    payoff, moves = numbers("R", payoffs), numbers("Q", chances)
    payoff = payoff if isinstance(payoff, np.ndarray) else payoff.toarray()
    state, action = _indices(payoff.shape, moves.shape, states, actions)
    moves = csr_array(moves.reshape(len(state), moves.shape[-1]))
    order = np.lexsort((action, state))
    order = order[payoff.ravel()[order] != forbidden]
    pairs = Pairs(state[order], action[order], payoff.ravel()[order], moves[order])
    pairs.refuse(~np.isfinite(pairs.payoff), f"R is {{}}; only {forbidden} forbids a pair", pairs.payoff)
    pairs.refuse((np.diff(pairs.state) == 0) & (np.diff(pairs.action) == 0), "this pair is listed twice")
    for lacking in np.flatnonzero(np.bincount(pairs.state, minlength=pairs.size) == 0)[:1]:
        raise ProblemError(f"state {lacking} has no allowed action; to end there, let it lead to itself")
    moves = pairs.moves
    moves.sum_duplicates()
    for entry in np.flatnonzero(~(moves.data >= -1e-12))[:1]:
        own = np.arange(len(order)) == np.searchsorted(moves.indptr, entry, "right") - 1
        pairs.refuse(own, f"the probability of state {moves.indices[entry]} is {moves.data[entry]:g}")
    moves.data.clip(0, out=moves.data)
    moves.eliminate_zeros()
    totals = moves.sum(axis=1)
    pairs.refuse(~(abs(totals - 1) <= room(chances)), "the probabilities add up to {:.12g}, not 1", totals)
    moves.data /= np.repeat(totals, np.diff(moves.indptr))
    return pairs


def _indices(r: tuple[int, ...], q: tuple[int, ...], states: Any, actions: Any) -> tuple[Integers, Integers]:
    if 0 in r or 0 in q:
        raise ProblemError("R and Q must not be empty")
    if len(r) == 2 and q in ((*r, r[0]), (r[0] * r[1], r[0])) and states is None and actions is None:
        return np.divmod(np.arange(r[0] * r[1]), r[1])
    if len(r) == 1 and len(q) == 2 and q[0] == r[0]:
        return _index("s_indices", states, r[0], q[1]), _index("a_indices", actions, r[0], 2**31)
    swapped = "; if Q has the action first, swap its first two axes" if q[:2] == r[::-1] and q[2:] else ""
    raise ProblemError(
        f"R has the shape {r} and Q {q}; give (states, actions) and (states, actions, states), "
        f"or (pairs,) and (pairs, states) with s_indices and a_indices{swapped}"
    )


def _index(name: str, given: Any, count: int, limit: int) -> Integers:
    if given is None or (values := numbers(name, given)).shape != (count,):
        raise ProblemError(f"{name} must have one entry for each of the {count:,} rows of R and Q")
    for k in np.flatnonzero(~((values >= 0) & (values < limit) & (values == np.floor(values))))[:1]:
        raise ProblemError(f"{name}[{k}] is {values[k]:g}; it must be a whole number from 0 to {limit - 1}")
    return np.asarray(values, np.int64)
