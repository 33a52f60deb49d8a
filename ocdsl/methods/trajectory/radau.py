"""Collocation at the Radau IIA points of [0, 1]: the last is 1, which suits stiff dynamics."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.polynomial import legendre

from ocdsl.model.expr import Array


@dataclass(frozen=True)
class Scheme:
    """A control has its values at the nodes; a state has one more, at 0, which comes first."""

    nodes: Array
    weights: Array
    differences: Array  # from a state's values to its slopes at the nodes
    node_modes: Array  # from a control's values to its Legendre coefficients
    state_modes: Array


def basis(tau: Array, count: int) -> Array:
    """The first Legendre polynomials of [0, 1], along a new last axis."""
    return np.asarray(legendre.legvander(2 * tau - 1, count - 1), dtype=float)


@cache
def radau(degree: int) -> Scheme:
    nodes = (np.sort(legendre.legroots([0] * (degree - 1) + [-1, 1]).real) + 1) / 2
    nodes[-1] = 1
    node_modes = np.linalg.inv(basis(nodes, degree))
    state_modes = np.linalg.inv(basis(np.append(0, nodes), degree + 1))
    differences = basis(nodes, degree) @ legendre.legder(state_modes, scl=2)
    return Scheme(nodes, node_modes[0], differences, node_modes.astype(float), state_modes.astype(float))
