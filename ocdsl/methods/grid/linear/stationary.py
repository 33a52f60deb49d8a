"""log ψ on an infinite horizon."""

from collections.abc import Callable

import numpy as np
from scipy import sparse
from scipy.special import logsumexp

from ocdsl.methods.grid.lattice import Lattice
from ocdsl.methods.grid.linear.generator import Chain
from ocdsl.methods.grid.linear.march import Step, factorise
from ocdsl.model.expr import Array
from ocdsl.results.solution import SolveError

_TRUSTED = 1e-250
_MOST_SWEEPS = 2000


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
    """The principal eigenfunction and its rate of decay, by inverse iteration."""
    least = float(chain.killing[chain.inside].min())
    dt = 1e6 / abs(chain.generator.diagonal()).max()
    step, logs = Step(chain, dt, least), np.where(chain.inside, 0.0, -np.inf)
    for _ in range(_MOST_SWEEPS):
        tick()
        new = step.backward(logs + dt * least)
        growth = float(logsumexp(new) - logsumexp(logs))
        change, logs = np.nanmax(abs(new - growth - logs)), new - new.max()
        if change < 1e-7:
            return logs, least + float(np.expm1(-growth)) / dt
    raise SolveError("not converged", "the long-run cost does not settle: the process mixes too slowly")
