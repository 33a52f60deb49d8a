"""A diffusion as a Markov chain on a lattice: central differences, with no negative rate.

Where the drift outweighs the noise over one cell, the rates stay positive only with some added diffusion.
`blur` multiplies that, so that two chains can be extrapolated to none.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from ocdsl.methods.grid.lattice import Lattice
from ocdsl.methods.grid.linear.diffusion import Diffusion, Mask
from ocdsl.model.expr import Array, Expr, postorder
from ocdsl.model.flat import flatten
from ocdsl.results.solution import SolveError

_SECTIONS, _ROUNDS = 64, 4  # of the search for a wall between two points


@dataclass(frozen=True)
class Chain:
    """Points that are not inside have no rates."""

    generator: sparse.csr_array  # between points inside; its diagonal counts the exits too
    inside: Mask
    killing: Array  # the rate at which weight is lost
    source: Array  # the logarithm of the rate of exits times their weight
    outside: Array  # the logarithm of the weight of a path that is at a point outside


def chain(diffusion: Diffusion, lattice: Lattice, t: float, blur: float) -> Chain:
    at = diffusion.at(t, lattice.points)
    inside = diffusion.inside(at)
    drift, covariance = flatten(at, diffusion.drifts), diffusion.covariance(at)
    running = (
        cell_mean(diffusion, lattice, diffusion.running, t) if diffusion.coldness else np.zeros(lattice.size)
    )
    if (faulty := inside & ~np.isfinite(drift.sum(axis=1) + covariance.sum(axis=(1, 2)) + running)).any():
        where = np.round(lattice.points[np.argmax(faulty)], 6).tolist()
        raise SolveError("undefined", f"the dynamics or the cost are undefined at {where}; give a `domain`")
    drift, covariance = np.where(inside[:, None], drift, 0), np.where(inside[:, None, None], covariance, 0)

    links, variances = _diagonal_links(lattice, covariance)
    source, leaks = np.full(lattice.size, -np.inf), np.zeros(lattice.size)
    for k, h in enumerate(lattice.spacing):
        down, up = _sides(diffusion, lattice, t if diffusion.walls_move else diffusion.span[0], k)
        variance = variances[:, k] + blur * np.maximum(abs(drift[:, k]) * h - variances[:, k], 0)
        rates = _rates(lattice, k, drift[:, k], variance, down.reach, up.reach)
        for side, rate in zip((down, up), rates, strict=True):
            links.append((side.neighbour, rate * ~side.cut))
            leaks += rate * side.cut
            if side.cut.any():
                flow = np.log(rate[side.cut]) + diffusion.leaving(diffusion.at(t, side.exits))
                source[side.cut] = np.logaddexp(source[side.cut], flow)
    killing = np.where(inside, diffusion.coldness * running, 0)
    return Chain(_assemble(links, leaks), inside, killing, source, diffusion.leaving(at))


def neighbours(lattice: Lattice, moves: dict[int, int]) -> NDArray[np.intp]:
    """The point that lies so many steps along each of these axes; a move past an end stays there."""
    index = np.arange(len(lattice.points)).reshape(lattice.counts)
    for k, move in moves.items():
        along = np.arange(lattice.counts[k]) + move
        index = index.take(along, axis=k, mode="wrap" if lattice.periodic[k] else "clip")
    return index.ravel()


def jumps(expr: Expr) -> bool:
    return any(e.op in ("lt", "le", "sign", "floor", "ceil") and e.mentions("state") for e in postorder(expr))


def cell_points(lattice: Lattice, budget: int = 0) -> Array:
    """Points spread evenly over the cell of each point in turn, and in no two of them at the same height."""
    count = max(233, budget // lattice.size) if len(lattice.counts) == 1 else 34
    offsets = (np.arange(count)[:, None] * [1, 21][: len(lattice.counts)] % count + 0.5) / count - 0.5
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
    mirrored = upper - abs(upper - lower - abs(x - lower))
    return np.where(lattice.periodic, lower + (x - lower) % (upper - lower), mirrored)


_Links = list[tuple[NDArray[np.intp], Array]]


def _diagonal_links(lattice: Lattice, covariance: Array) -> tuple[_Links, Array]:
    """Moves along both axes that carry the correlation, and the variances that they leave to each axis."""
    variances, links = covariance.diagonal(axis1=1, axis2=2), []
    if covariance.shape[1] == 1 or not (shared := covariance[:, 0, 1]).any():
        return [], variances
    h = lattice.spacing
    # A longer move along the axis with more noise for its spacing keeps both remainders positive.
    ratio = np.sqrt(np.nan_to_num(variances[:, 0] / variances[:, 1], nan=1).clip(1 / 64, 64)) * h[1] / h[0]
    strides = np.array([(a, b) for a in range(1, 7) for b in range(1, 7) if np.gcd(a, b) == 1])
    strides = strides[np.argsort(strides.sum(axis=1), kind="stable")]
    correlation = abs(shared) / np.sqrt(variances.prod(axis=1) + 1e-300)
    misfit = abs(np.log(strides[:, 0] / strides[:, 1] / ratio[:, None]))
    fits = correlation[:, None] * np.exp(misfit) <= 1 + 1e-9
    if not fits.any(axis=1).all():
        raise SolveError(
            "unsupported", "the noises of the two states are too closely correlated for this grid"
        )
    chosen = fits.argmax(axis=1)
    for choice in np.unique(chosen):
        a, b = strides[choice].tolist()
        rate = np.where(chosen == choice, shared, 0) / (2 * a * b * h.prod())
        for i, j in ((1, 1), (-1, -1), (1, -1), (-1, 1)):
            links.append((neighbours(lattice, {0: i * a, 1: j * b}), np.maximum(i * j * rate, 0)))
        variances = variances - 2 * abs(rate)[:, None] * (strides[choice] * h) ** 2
    return links, np.maximum(variances, 0)


@dataclass(frozen=True)
class _Side:
    """Each point's step one way along an axis."""

    neighbour: NDArray[np.intp]
    cut: Mask  # by a wall, or by where paths stop
    reach: Array  # its length, up to there
    exits: Array  # the first point outside, of each step that is cut


@lru_cache(maxsize=4)
def _sides(diffusion: Diffusion, lattice: Lattice, t: float, k: int) -> list[_Side]:
    """Down and up an axis."""
    x, sides = lattice.points, []
    inside, thin = diffusion.inside(diffusion.at(t, x)), _thin_walls(diffusion, lattice, t, k)
    for sign in (-1, 1):
        there = neighbours(lattice, {k: sign})
        cut = inside & (~inside[there] | (thin if sign > 0 else thin[there])) & (there != np.arange(len(x)))
        share, exits = np.ones(len(x)), x[there[cut]]
        if cut.any():
            move = sign * np.diag(lattice.spacing)[k]
            share[cut], exits = _crossings(diffusion, lattice, t, x[cut], exits, move)
        sides.append(_Side(there, cut, share * lattice.spacing[k], exits))
    return sides


def _thin_walls(diffusion: Diffusion, lattice: Lattice, t: float, k: int) -> Mask:
    """Whether each point's step up an axis passes through somewhere outside."""
    if not diffusion.obstructed:
        return np.zeros(lattice.size, bool)
    count = _SECTIONS // len(lattice.counts) ** 3
    moves = np.outer(np.arange(1, count) / count, np.diag(lattice.spacing)[k])
    tried = _onto(lattice, lattice.points[:, None] + moves).reshape(-1, moves.shape[1])
    return np.asarray(~diffusion.inside(diffusion.at(t, tried)).reshape(lattice.size, -1).all(axis=1))


def _crossings(
    diffusion: Diffusion, lattice: Lattice, t: float, x: Array, beyond: Array, move: Array
) -> tuple[Array, Array]:
    """The share of a move from each point that stays inside, and the first point outside."""
    share, rows = np.zeros(len(x)), np.arange(len(x))
    for width in float(_SECTIONS) ** -np.arange(1, _ROUNDS + 1):
        shares = share[:, None] + width * np.arange(1, _SECTIONS)
        tried = _onto(lattice, x[:, None] + shares[..., None] * move)
        within = diffusion.inside(diffusion.at(t, tried.reshape(-1, len(move)))).reshape(shares.shape)
        passed = within.cumprod(axis=1).sum(axis=1)
        share += width * passed
        beyond = np.concatenate([tried, beyond[:, None]], axis=1)[rows, passed]
    return share + width, beyond


def _rates(lattice: Lattice, k: int, drift: Array, variance: Array, left: Array, right: Array) -> list[Array]:
    """Down and up an axis, for unequal steps (Shortley and Weller). An end's cell is half as wide."""
    down = np.maximum(variance - drift * right, 0) / (left * (left + right))
    up = np.maximum(variance + drift * left, 0) / (right * (left + right))
    if not lattice.periodic[k]:
        first, last = (lattice.points[:, k] == lattice.axes[k][end] for end in (0, -1))
        down, up = np.where(first, 0, down) * (1 + last), np.where(last, 0, up) * (1 + first)
    return [down, up]


def _assemble(links: _Links, leaks: Array) -> sparse.csr_array:
    here = np.arange(len(leaks))
    rates = [rate for _, rate in links]
    rates.append(-leaks - np.sum(rates, axis=0))
    columns = np.concatenate([there for there, _ in links] + [here])
    entries = (np.concatenate(rates), (np.tile(here, len(rates)), columns))
    return sparse.csr_array(entries, shape=(len(here), len(here)))
