"""Sparse least squares, factorised once for several right-hand sides."""

from collections.abc import Callable

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from ocdsl.lowering.casadi import Integers
from ocdsl.model.expr import Array

Inverse = Callable[[Array], Array]

_RIDGE = 1e-10  # directions in which the scaled equations change by less than this are left alone
_GROWTH = 1e8  # an elimination that magnifies errors by more than this is not used


def least_squares(matrix: sparse.csr_array) -> Inverse:
    """By the augmented system, which unlike the normal equations does not square the condition number."""
    height, width = matrix.shape
    ridge = sparse.diags_array(np.repeat([_RIDGE, -_RIDGE], [height, width]))
    entries = matrix.tocoo()
    corner = sparse.csr_array((entries.data, (entries.row, entries.col + height)), shape=ridge.shape)
    factors = splu((ridge + corner + corner.T).tocsc(), permc_spec="MMD_ATA")
    return lambda right: factors.solve(np.append(right, np.zeros(width)))[height:]


def condensed(matrix: sparse.csr_array, rows: Integers, inner: Integers, causes: Integers) -> Inverse:
    """The same, but much faster where `rows` decide the `inner` unknowns, which are then eliminated.

    They do so in independent blocks. `causes` has, for each inner unknown, the others that its block holds.
    """
    height, width = matrix.shape
    others, outer = np.delete(np.arange(height), rows), np.delete(np.arange(width), inner)
    own, rest = matrix[rows], matrix[others]
    # A control that is not unique makes a block singular, and SuperLU must not meet a pivot of exactly zero.
    blocks = splu((own[:, inner] + 1e-14 * sparse.eye_array(len(inner))).tocsc())
    if not abs(blocks.solve(np.cos(np.arange(len(rows))))).max() < _GROWTH:
        return least_squares(matrix)
    slots = np.zeros((width, causes.shape[1]))
    slots[causes, np.arange(causes.shape[1])] = 1
    places = np.repeat(np.arange(len(inner)), causes.shape[1]), np.searchsorted(outer, causes).ravel()
    effects = sparse.csr_array((blocks.solve(own @ slots).ravel(), places), shape=(len(inner), len(outer)))
    coupling = rest[:, inner]
    reduced = least_squares(rest[:, outer] - coupling @ effects)

    def inverse(right: Array) -> Array:
        result, local = np.empty(width), blocks.solve(right[rows])
        result[outer] = reduced(right[others] - coupling @ local)
        result[inner] = local - effects @ result[outer]
        return result

    return inverse
