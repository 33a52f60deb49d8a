"""Other fixed points of belief propagation. Parts that gain by agreeing have one for each choice."""

from dataclasses import dataclass

import numpy as np

from ocdsl.methods.agents.inference.beliefs import Beliefs, normalised
from ocdsl.methods.agents.inference.propagation import Propagation
from ocdsl.model.expr import Array

_AGREED, _RANDOM = 8, 4  # starts
_PUSH = 30.0  # in logarithms
_TOL, _ITERATIONS = 1e-4, 100
_APART = 0.1  # in some marginal
_NEGLIGIBLE = 12.0  # in log Z


@dataclass(frozen=True)
class Mode:
    beliefs: Beliefs
    messages: list[Array]


def modes(propagation: Propagation, fields: Array, tol: float, iterations: int) -> list[Mode]:
    """The one nearest to the present messages, and any others that matter, weightiest first.

    A start pushes all parts to one value, or each to a value of its own, and then lets go.
    """
    found = [Mode(propagation(fields, tol, iterations), propagation.messages)]
    if propagation.energies.graph.loopless:
        return found
    own, random, present = normalised(fields), np.random.default_rng(0), propagation.messages
    count, width = fields.shape
    agreed = [np.full(count, value) for value in range(width)]
    scores = np.maximum(own, -_PUSH).sum(axis=0)
    graph = propagation.energies.graph
    scores -= np.minimum(graph.costs(np.array(agreed)).sum(axis=0), 1e100) / propagation.energies.temperature
    starts = [agreed[value] for value in np.argsort(-scores, kind="stable")[:_AGREED]]
    starts += [(own + random.gumbel(size=own.shape)).argmax(axis=1) for _ in range(_RANDOM)]
    for start in starts:
        propagation.reset()
        propagation(
            np.where(np.arange(width) == start[:, None], _PUSH, own) + np.where(own > -np.inf, 0, own),
            _TOL,
            2,
        )
        other = propagation(fields, _TOL, _ITERATIONS)
        if other.converged and _new(other, found):
            other = propagation(fields, tol, iterations)
            found += [Mode(other, propagation.messages)] * (other.converged and _new(other, found))
    propagation.messages = present
    found.sort(key=lambda mode: (not mode.beliefs.converged, -mode.beliefs.log_z))
    return [mode for mode in found if not mode.beliefs.log_z < found[0].beliefs.log_z - _NEGLIGIBLE]


def _new(beliefs: Beliefs, found: list[Mode]) -> bool:
    settled = (mode.beliefs for mode in found if mode.beliefs.converged)
    return all(abs(beliefs.marginals - other.marginals).max() > _APART for other in settled)
