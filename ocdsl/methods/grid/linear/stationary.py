"""log ψ on an infinite horizon."""

from collections.abc import Callable
from functools import reduce
from operator import add

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import bicgstab

from ocdsl.methods.grid.linear.chain import Links, factorise, solve_logs
from ocdsl.methods.grid.linear.diffusion import Diffusion, Mask
from ocdsl.methods.grid.linear.motion import Motion
from ocdsl.model.expr import Array
from ocdsl.results.solution import SolveError

_MOST_SWEEPS = 200


def oversampling(diffusion: Diffusion) -> int:
    """With one state and no time, a finer grid costs little. It keeps the first, wide ones honest."""
    return 16 if diffusion.model.endless and len(diffusion.start) == 1 else 1


def _generator(motion: Motion, blur: int) -> tuple[sparse.csr_array, Array]:
    """With the logarithm of the rate of exits times their weight."""
    links = [Links(move, blur) for move in motion.moves]
    generator = reduce(add, (each.generator for each in links))
    return generator, np.logaddexp.reduce([each.source for each in links])


def _filling(motion: Motion) -> bool:
    """Whether LU factors would take far more memory than the lattice."""
    return len(motion.lattice.counts) > 2


def _iterated(matrix: sparse.csr_array, right: Array, guess: Array) -> Array:
    scale = 1 / matrix.diagonal()  # a step that a wall cuts short has a rate that would swamp the residual
    matrix, right = sparse.diags_array(scale) @ matrix, scale * right
    top = right.max()
    found, failed = bicgstab(matrix, right / top, guess / top, rtol=1e-11, maxiter=5000)
    if failed:
        raise SolveError("not converged", "the equation for an infinite horizon does not settle")
    return np.asarray(found * top)


def escapes(motion: Motion) -> Mask:
    """A path that leaves the lattice where nothing is charged need never stop, and has no final term."""
    lattice = motion.lattice
    below, above = np.array(lattice.ends).T == "open"
    at_edge = ((lattice.points == lattice.lower) & below) | ((lattice.points == lattice.upper) & above)
    escaped: Mask = motion.inside & at_edge.any(axis=1) & (abs(motion.killing) < 1e-9)
    return escaped


def first_exit(motion: Motion, blur: int, tick: Callable[[], None]) -> Array:
    """Points too small to trust are solved for again, with their neighbours as the boundary."""
    generator, exits = _generator(motion, blur)
    matrix = sparse.csr_array(sparse.diags_array(motion.killing) - generator)
    matrix.setdiag(matrix.diagonal() * (1 + 1e-15) + 1e-300)  # a part with no way out would be singular
    escaped = escapes(motion)
    logs = np.select([escaped, motion.inside], [0, -np.inf], motion.outside)
    source = np.logaddexp(exits, np.log(abs(matrix @ escaped.astype(float))))
    pending = np.flatnonzero(motion.inside & ~escaped)
    while len(pending) and np.isfinite(top := source[pending].max()):
        tick()
        block = matrix[pending][:, pending]
        right = np.exp(source[pending] - top)
        if _filling(motion):
            psi = _iterated(block, right, np.full(len(right), (right / block.diagonal()).max()))
            trusted = 1e-5 * abs(psi).max()
        else:
            psi, trusted = factorise(block).solve(right), 1e-250
        if not (psi >= -trusted).all():
            raise SolveError(
                "unbounded", "paths gain more by going on than by stopping: the cost has no floor"
            )
        known = psi > trusted
        logs[pending[known]] = np.log(psi[known]) + top
        inflow = np.log(abs(block[~known][:, known] @ psi[known])) + top
        pending = pending[~known]
        source[pending] = np.logaddexp(source[pending], inflow)
    return logs


def ergodic(motion: Motion, blur: int, tick: Callable[[], None]) -> tuple[Array, float]:
    """The principal eigenfunction and its rate of decay, by Noda's inverse iteration.

    The shift climbs towards that rate from below, so the matrix stays an M-matrix.
    """
    if not motion.inside.any():
        return motion.outside, np.inf
    generator = _generator(motion, blur)[0]
    fastest = abs(generator.diagonal()).max()
    shift, logs = motion.killing[motion.inside].min() - 1e-6 * fastest, np.where(motion.inside, 0.0, -np.inf)
    close = 1e-7 if _filling(motion) else 1e-12
    for _ in range(_MOST_SWEEPS):
        tick()
        matrix = sparse.diags_array(np.where(motion.inside, motion.killing - shift, 1)) - generator
        if _filling(motion):
            new = _relative(matrix, motion.inside, logs)
        else:
            new = solve_logs(factorise(matrix), motion.inside, logs)
        gaps = np.exp(logs - new)[motion.inside]
        least, logs = np.nanmin(gaps), new - new.max()
        if least < close * fastest or np.nanmax(gaps) - least < 100 * close * least:
            return logs, float(shift + least)
        shift += 0.9 * least
    raise SolveError("not converged", "the long-run cost does not settle")


def _relative(matrix: sparse.csr_array, inside: Mask, logs: Array) -> Array:
    """Iterates on the ratio of the solution to the right side, so that small entries are accurate too."""
    block, own, found = matrix[inside][:, inside].tocoo(), logs[inside], logs.copy()
    block.data *= np.exp(own[block.col] - own[block.row])
    ones = np.ones(len(own))
    found[inside] += np.log(_iterated(block.tocsr(), ones, 0 * ones))
    return found
