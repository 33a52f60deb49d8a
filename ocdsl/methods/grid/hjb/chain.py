"""The first-order scheme as the sparse matrix of a Markov chain, for implicit steps."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse import linalg

from ocdsl.methods.grid.hjb.scheme import Report, Scheme
from ocdsl.model.expr import Array

Inverse = Callable[[Array], Array]


class Chain:
    def __init__(self, scheme: Scheme) -> None:
        self._scheme = scheme
        numbers, found = np.arange(scheme.size).reshape(scheme.counts), []
        for axis, (count, ends) in enumerate(zip(scheme.counts, scheme.lattice.ends, strict=True)):
            padded = np.pad(np.arange(count), 1, "wrap" if ends[0] == "periodic" else "reflect")
            found.append([numbers.take(beside, axis).ravel() for beside in (padded[:-2], padded[2:])])
        self._neighbours = np.array(found)  # (axes, 2, points), with the ends joined or mirrored

    def inverse(self, report: Report, stops: NDArray[np.bool_], decay: float) -> Inverse:
        """Of `decay` less the generator, with the identity's rows where it stops. NaN if that is singular."""
        scheme = self._scheme
        rates = np.where(stops | (scheme.cuts > 0), 0, report.jumps)
        rows, used = np.broadcast_to(np.arange(scheme.size), rates.shape), rates > 0
        moves = sparse.csc_array((rates[used], (rows[used], self._neighbours[used])), (scheme.size,) * 2)
        diagonal = np.where(stops, 1, report.stiffness + decay)
        return _inverse(sparse.csc_array(sparse.diags_array(diagonal) - moves), len(scheme.counts))


def _inverse(matrix: sparse.csc_array, dimensions: int) -> Inverse:
    if dimensions <= 2:
        # The matrix is diagonally dominant, so it needs no pivots.
        try:
            factors = linalg.splu(
                matrix, "MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True}
            )
        except RuntimeError:
            return lambda right: right * np.nan
        return lambda right: factors.solve(right)
    scale = sparse.diags_array(1 / matrix.diagonal())
    scaled, most = (scale @ matrix).tocsr(), 20 * math.ceil(matrix.shape[0] ** (1 / dimensions))
    return lambda right: linalg.bicgstab(scaled, scale @ right, rtol=1e-3, maxiter=most)[0]
