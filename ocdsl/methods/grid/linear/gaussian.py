"""The mean of ψ over a Gaussian step along lines of points, from log ψ and as its logarithm.

Between points, log ψ is a parabola, and the integral over each is exact. So ψ itself need not be resolved: as
the noise vanishes this becomes the Hopf-Lax formula. Lengths are in steps of the lattice.
"""

import math

import numpy as np
from numpy.typing import NDArray

from ocdsl.methods.grid.linear.diffusion import Mask
from ocdsl.model.expr import Array
from ocdsl_codegen.compiler import compile_function

Index = NDArray[np.intp]
_NEGLIGIBLE = 16.0  # below the largest logarithm


@compile_function
def _erfcx(z: float) -> float:
    return math.exp(z * z) * math.erfc(z) if z < 25 else (1 - 0.5 / (z * z)) / (z * math.sqrt(math.pi))


@compile_function
def _piece(
    value: float,
    slope: float,
    bend: float,
    low: float,
    high: float,
    mean: float,
    variance: float,
    floor: float,
) -> tuple[float, float]:
    """∫ exp(value + slope·y + bend·y²/2) N(y; mean, variance) dy from low to high, as exponent and factor."""
    narrowing = 1 - bend * variance
    peak = (mean + slope * variance) / narrowing
    y = min(max(peak, low), high)
    top = value + y * (slope + bend * y / 2) - (y - mean) ** 2 / (2 * variance)
    if high <= low or not top > floor:
        return -math.inf, 0.0
    scale = math.sqrt(narrowing / (2 * variance))
    a, b = (low - peak) * scale, (high - peak) * scale
    if y == peak:
        share = math.erf(b) - math.erf(a)
    else:
        near, far = min(abs(a), abs(b)), max(abs(a), abs(b))
        share = _erfcx(near) - _erfcx(far) * math.exp((near - far) * (near + far))
    return top, max(share, 0.0) / (2 * math.sqrt(narrowing))


@compile_function
def _added(top: float, total: float, exponent: float, factor: float) -> tuple[float, float]:
    if factor == 0:
        return top, total
    if exponent > top:
        return exponent, factor + total * math.exp(top - exponent)
    return top, total + factor * math.exp(exponent - top)


@compile_function
def _parabolas(logs: Array, neighbour: Index, cut: Mask, reach: Array) -> Array:
    """At (point, side): the piece that starts there, as its length, chord, the chord's far end, and bend.

    The piece up from a point covers the whole step. At an edge, the parabola from behind goes on to it.
    """
    count = len(logs)
    rises, bends, pieces = np.full((count, 2), np.nan), np.empty(count), np.zeros((count, 2, 4))
    for i in range(count):
        for side in range(2):
            j = neighbour[side, i]
            if j != i and not cut[side, i] and math.isfinite(logs[j] - logs[i]):
                rises[i, side] = logs[j] - logs[i]
        bends[i] = rises[i, 0] + rises[i, 1]
    for i in range(count):
        for side in range(2):
            linked = not math.isnan(rises[i, side])
            if logs[i] == -math.inf or neighbour[side, i] == i or (linked and side == 0):
                continue
            along = side if linked else 1 - side
            j = neighbour[along, i]
            piece = pieces[i, side]
            piece[0], piece[2] = (1.0, 1.0) if linked else (reach[side, i], -1.0)
            if math.isnan(rises[i, along]):
                continue
            piece[1] = piece[2] * rises[i, along]
            a, b = bends[i], bends[j]
            if math.isnan(a + b):  # with one bend to go by, a kink cannot be told from a curve
                piece[3] = min(a, 0.0) if math.isfinite(a) else min(b, 0.0) if math.isfinite(b) else 0.0
            elif a * b > 0:  # about their mean where they agree, and near the lesser at a kink
                piece[3] = a * b * (a + b) / (a * a + b * b)
    return pieces


@compile_function
def averaged(
    logs: Array,
    neighbour: Index,
    cut: Mask,
    reach: Array,
    room: Array,
    exits: Array,
    means: Array,
    variances: Array,
    farthest: int,
) -> tuple[Array, Index]:
    """With the point that gave each the most. A step past `room` ends with the weight in `exits`.

    Points of no variance are left out. The ends of a line are mirrors.
    """
    pieces = _parabolas(logs, neighbour, cut, reach)
    lengths, chords, bends = pieces[:, :, 0], pieces[:, :, 1], pieces[:, :, 3]
    highs = np.empty(len(logs))  # no piece that starts at a point is higher
    for i in range(len(logs)):
        rise = max(0.0, chords[i, 0], chords[i, 1]) + max(abs(bends[i, 0]), abs(bends[i, 1]))
        highs[i] = logs[i] + rise
    ceiling = logs.max() - bends.min() / 8
    found, origins = np.full(len(logs), -np.inf), np.arange(len(logs))
    walkers = np.empty((2, 3), np.intp)  # down and up: the point (or -1), its heading, and the distance gone
    for i in range(len(logs)):
        if variances[i] == 0:
            continue
        mean, variance, top, total = means[i], variances[i], -math.inf, 0.0
        for way in range(2):
            walkers[way, 0], walkers[way, 1], walkers[way, 2] = i, way, 0
            if exits[way, i] > -math.inf:
                tail = _piece(
                    exits[way, i], 0, 0, room[way, i], math.inf, (2 * way - 1) * mean, variance, top
                )
                top, total = _added(top, total, *tail)
        for turn in range(2 * farthest):
            way = turn % 2
            j, heading, gone = walkers[way, 0], walkers[way, 1], walkers[way, 2]
            if j < 0:
                if walkers[1 - way, 0] < 0:
                    break
                continue
            ahead, fore, aft = (2 * way - 1) * mean - gone, room[way, i] - gone, room[1 - way, i] + gone
            gap = max(abs(ahead) - 1, 0.0)
            # Both walkers start on the same point.
            counts = turn != 1 and (highs[j] - top + _NEGLIGIBLE) * 2 * variance > gap * gap
            for side in range(2 if counts else 0):
                if lengths[j, side] == 0:
                    continue
                bend = min(bends[j, side], 0.5 / variance)
                centre, low, high = (ahead, -aft, fore) if side == heading else (-ahead, -fore, aft)
                slope = chords[j, side] - bend * pieces[j, side, 2] / 2
                low, high = max(low, 0.0), min(high, lengths[j, side])
                part = _piece(logs[j], slope, bend, low, high, centre, variance, top - _NEGLIGIBLE)
                if part[0] > top:
                    origins[i] = j
                top, total = _added(top, total, *part)
            if cut[heading, j] or (ahead < 0 and (ceiling - top + _NEGLIGIBLE) * 2 * variance < ahead**2):
                walkers[way, 0] = -1
            elif neighbour[heading, j] == j:
                walkers[way, 1] = 1 - heading
            else:
                walkers[way, 0], walkers[way, 2] = neighbour[heading, j], gone + 1
        if total > 0:
            found[i] = top + math.log(total)
    return found, origins
