"""A diffusion at one time on a lattice, as independent moves along the lattice's lines."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from ocdsl.methods.grid.lattice import Lattice
from ocdsl.methods.grid.linear.diffusion import Diffusion, Mask
from ocdsl.model.expr import Array, Expr, postorder
from ocdsl.model.flat import flatten
from ocdsl.results.solution import SolveError

_SECTIONS = {1: 64, 2: 8, 3: 4, 4: 4}  # of a step, in the search for a wall, by the number of states
_SHARPNESS = 1e-7  # of that search, as a share of the step
_STRIDES = np.array(sorted(((a, b) for a in range(1, 7) for b in range(1, 7) if np.gcd(a, b) == 1), key=sum))

Region = Callable[[Array], Mask]


@dataclass(frozen=True)
class Move:
    """Lengths are in steps. A leading axis of two is for the step down and the step up."""

    axis: int | None  # none for a slanted move, which carries a correlation
    neighbour: NDArray[np.intp]  # a step past an end stays there
    cut: Mask  # by a wall, or by where paths stop
    reach: Array  # of each step, up to there
    exits: Array  # the logarithm of the weight with which a path ends there
    drift: Array
    variance: Array


@dataclass(frozen=True)
class Motion:
    """Points that are not inside stay still."""

    lattice: Lattice
    moves: list[Move]
    inside: Mask
    killing: Array  # the rate at which weight is lost
    outside: Array  # the logarithm of the weight of a path that is at a point outside


def motion(diffusion: Diffusion, lattice: Lattice, t: float) -> Motion:
    at, h = diffusion.at(t, lattice.points), lattice.spacing
    inside = diffusion.inside(at)
    drift, covariance = flatten(at, diffusion.drifts), diffusion.covariance(at)
    running = (
        cell_mean(diffusion, lattice, diffusion.running, t) if diffusion.coldness else np.zeros(lattice.size)
    )
    if (faulty := inside & ~np.isfinite(drift.sum(axis=1) + covariance.sum(axis=(1, 2)) + running)).any():
        where = np.round(lattice.points[np.argmax(faulty)], 6).tolist()
        raise SolveError("undefined", f"the dynamics or the cost are undefined at {where}; give a `domain`")
    slanted, variances = _slanted(lattice, np.where(inside[:, None, None], covariance, 0) / np.outer(h, h))
    moves = []
    walls = _walls(diffusion, lattice, t if diffusion.walls_move else diffusion.span[0])
    for k, (neighbour, cut, reach, beyond) in enumerate(walls):
        exits = np.full(cut.shape, -np.inf)
        if cut.any() and diffusion.model.stop:
            exits[cut] = diffusion.leaving(diffusion.at(t, beyond))
        along = np.where(inside, drift[:, k], 0) / h[k]
        moves.append(Move(k, neighbour, cut, reach, exits, along, variances[:, k]))
    killing = np.where(inside, diffusion.coldness * running, 0)
    return Motion(lattice, moves + slanted, inside, killing, diffusion.leaving(at))


def _neighbours(lattice: Lattice, steps: dict[int, int]) -> NDArray[np.intp]:
    """The points that lie so many steps back, and on, along each of these axes."""
    found = []
    for sign in (-1, 1):
        index = np.arange(lattice.size).reshape(lattice.counts)
        for k, step in steps.items():
            along = np.arange(lattice.counts[k]) + sign * step
            index = index.take(along, axis=k, mode="wrap" if lattice.periodic[k] else "clip")
        found.append(index.ravel())
    return np.array(found)


def jumps(expr: Expr) -> bool:
    return any(e.op in ("lt", "le", "sign", "floor", "ceil") and e.mentions("state") for e in postorder(expr))


def cell_points(lattice: Lattice, budget: int = 0) -> Array:
    """Points spread evenly over the cell of each point in turn, and in no two of them at the same height."""
    count, lattice_rule = {
        1: (max(233, budget // lattice.size), [1]),
        2: (34, [1, 21]),
        3: (19, [1, 7, 11]),
        4: (16, [1, 3, 5, 7]),
    }[len(lattice.counts)]
    offsets = (np.arange(count)[:, None] * lattice_rule % count + 0.5) / count - 0.5
    return _onto(lattice, (lattice.points[:, None] + offsets * lattice.spacing).reshape(-1, offsets.shape[1]))


def cell_mean(diffusion: Diffusion, lattice: Lattice, expr: Expr, t: float) -> Array:
    """The value at each point, or the mean over its cell if the expression jumps."""
    value = diffusion.at(t, lattice.points)(expr)
    if not jumps(expr):
        return value
    mean = diffusion.at(t, cell_points(lattice))(expr).reshape(lattice.size, -1).mean(axis=1)
    return np.where(np.isfinite(mean), mean, value)


def slope(table: Array, lattice: Lattice, k: int) -> Array:
    """Along an axis: central differences, and one-sided ones beside a NaN or an end."""
    rows = np.moveaxis(table, k, 0)
    if lattice.periodic[k]:
        padded = np.concatenate([rows[-2:], rows, rows[:2]])
    else:
        padded = np.concatenate([rows[:2] * np.nan, rows, rows[:2] * np.nan])
    a, b, c, d, e = (padded[i : i + len(rows)] for i in range(5))
    found = np.zeros_like(rows)
    for better in (d - c, c - b, (4 * d - 3 * c - e) / 2, (3 * c - 4 * b + a) / 2, (d - b) / 2):
        found = np.where(np.isnan(better), found, better)
    return np.moveaxis(found, 0, k) / float(lattice.spacing[k])


def _onto(lattice: Lattice, x: Array) -> Array:
    """Wrapped round a periodic axis, and mirrored at the ends of any other."""
    lower, upper = lattice.lower, lattice.upper
    found = upper - abs(upper - lower - abs(x - lower))
    for k in np.flatnonzero(lattice.periodic):
        found[..., k] = lower[k] + (x[..., k] - lower[k]) % (upper[k] - lower[k])
    return found


def _slanted(lattice: Lattice, covariance: Array) -> tuple[list[Move], Array]:
    """Moves along two axes at once that carry the correlations, and the variances left to each axis."""
    variances, moves = covariance.diagonal(axis1=1, axis2=2).copy(), []
    pairs = [p for p in itertools.combinations(range(len(lattice.counts)), 2) if covariance[:, *p].any()]
    for i, j in pairs:
        shared, own = covariance[:, i, j], variances[:, [i, j]]
        # A longer move along the axis with more noise for its spacing keeps both remainders positive.
        taken = abs(shared)[:, None, None] * _STRIDES / _STRIDES[:, ::-1]
        fits = (taken <= own[:, None] * (1 + 1e-9)).all(axis=2)
        if not fits.any(axis=1).all():
            raise SolveError(
                "unsupported", "the noises of the states are too closely correlated for this grid"
            )
        chosen = fits.argmax(axis=1)
        variances[:, [i, j]] = np.maximum(own - taken[np.arange(lattice.size), chosen], 0)
        for choice, sign in itertools.product(np.unique(chosen), (1, -1)):
            a, b = _STRIDES[choice].tolist()
            variance = np.where(chosen == choice, np.maximum(sign * shared, 0), 0) / (a * b)
            if variance.any():
                neighbour = _neighbours(lattice, {i: a, j: sign * b})
                whole = np.ones(neighbour.shape)
                moves.append(Move(None, neighbour, whole < 0, whole, -np.inf * whole, 0 * variance, variance))
    return moves, variances


_Edges = tuple[NDArray[np.intp], Mask, Array, Array]


@lru_cache(maxsize=1)
def _walls(diffusion: Diffusion, lattice: Lattice, t: float) -> list[_Edges]:
    return edges(lambda x: diffusion.inside(diffusion.at(t, x)), lattice, diffusion.obstructed)


def edges(region: Region, lattice: Lattice, thin: bool = False) -> list[_Edges]:
    """By axis: the neighbours, the steps that leave the region, their reach, and where those end.

    With `thin`, a step between two points inside may leave it too.
    """
    x, count, found = lattice.points, _SECTIONS[len(lattice.counts)], []
    inside = region(x)
    for k, step in enumerate(np.diag(lattice.spacing)):
        neighbour = _neighbours(lattice, {k: 1})
        blocked = np.zeros(lattice.size, bool)
        if thin:
            tried = _onto(lattice, x + np.arange(1, count)[:, None, None] / count * step)
            blocked |= ~region(tried.reshape(-1, len(step))).reshape(-1, lattice.size).all(axis=0)
        cut = inside & (~inside[neighbour] | [blocked[neighbour[0]], blocked])
        cut &= neighbour != np.arange(lattice.size)
        reach, beyond = np.ones(cut.shape), x[neighbour[cut]]
        if cut.any():
            side, point = np.nonzero(cut)
            reach[cut], beyond = _crossings(region, lattice, x[point], beyond, np.outer(2 * side - 1, step))
        found.append((neighbour, cut, reach, beyond))
    return found


def _crossings(
    region: Region, lattice: Lattice, x: Array, beyond: Array, steps: Array
) -> tuple[Array, Array]:
    """The share of the step from each point that stays inside, and the first point outside."""
    share, rows, width, count = np.zeros(len(x)), np.arange(len(x)), 1.0, _SECTIONS[x.shape[1]]
    while width > _SHARPNESS:
        width /= count
        shares = share[:, None] + width * np.arange(1, count)
        tried = _onto(lattice, x[:, None] + shares[..., None] * steps[:, None])
        passed = region(tried.reshape(-1, x.shape[1])).reshape(shares.shape).cumprod(axis=1).sum(axis=1)
        share += width * passed
        beyond = np.concatenate([tried, beyond[:, None]], axis=1)[rows, passed]
    return share + width, beyond
