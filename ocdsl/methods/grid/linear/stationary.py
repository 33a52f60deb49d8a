"""log ψ on an infinite horizon."""

from collections.abc import Callable

import numpy as np
from scipy import sparse

from ocdsl.methods.grid.lattice import Lattice
from ocdsl.methods.grid.linear.generator import Chain
from ocdsl.methods.grid.linear.march import factorise, solve_logs
from ocdsl.model.expr import Array
from ocdsl.results.solution import SolveError

_TRUSTED = 1e-250
_MOST_SWEEPS = 200


def first_exit(chain: Chain, lattice: Lattice, tick: Callable[[], None]) -> Array:
    """Points that underflow are solved for again, with their neighbours as the boundary."""
    matrix = sparse.csr_array(sparse.diags_array(chain.killing) - chain.generator)
    matrix.setdiag(matrix.diagonal() * (1 + 1e-15) + 1e-300)  # a part with no way out would be singular
    # A path that leaves the lattice where nothing is charged need never stop, and has no final term.
    below, above = np.array(lattice.ends).T == "open"
    at_edge = ((lattice.points == lattice.lower) & below) | ((lattice.points == lattice.upper) & above)
    escaped = chain.inside & at_edge.any(axis=1) & (abs(chain.killing) < 1e-9)
    logs = np.select([escaped, chain.inside], [0, -np.inf], chain.outside)
    source = np.logaddexp(chain.source, np.log(abs(matrix @ escaped.astype(float))))
    pending = np.flatnonzero(chain.inside & ~escaped)
    while len(pending) and np.isfinite(top := source[pending].max()):
        tick()
        block = matrix[pending][:, pending]
        psi = factorise(block).solve(np.exp(source[pending] - top))
        if not (psi >= 0).all():
            raise SolveError(
                "unbounded", "paths gain more by going on than by stopping: the cost has no floor"
            )
        known = psi > _TRUSTED
        logs[pending[known]] = np.log(psi[known]) + top
        inflow = np.log(abs(block[~known][:, known] @ psi[known])) + top
        pending = pending[~known]
        source[pending] = np.logaddexp(source[pending], inflow)
    return logs


def ergodic(chain: Chain, tick: Callable[[], None]) -> tuple[Array, float]:
    """The principal eigenfunction and its rate of decay, by Noda's inverse iteration.

    The shift climbs towards that rate from below, so the matrix stays an M-matrix.
    """
    if not chain.inside.any():
        return chain.outside, np.inf
    fastest = abs(chain.generator.diagonal()).max()
    shift, logs = chain.killing[chain.inside].min() - 1e-6 * fastest, np.where(chain.inside, 0.0, -np.inf)
    for _ in range(_MOST_SWEEPS):
        tick()
        lu = factorise(sparse.diags_array(np.where(chain.inside, chain.killing - shift, 1)) - chain.generator)
        new = solve_logs(lu, chain.inside, logs)
        gaps = np.exp(logs - new)[chain.inside]
        least, logs = np.nanmin(gaps), new - new.max()
        if least < 1e-12 * fastest or np.nanmax(gaps) - least < 1e-10 * least:
            return logs, float(shift + least)
        shift += 0.9 * least
    raise SolveError("not converged", "the long-run cost does not settle")
