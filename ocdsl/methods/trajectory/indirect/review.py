"""Whether an extremal has the right arcs, and better ones if not."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import casadi as ca
import numpy as np
from scipy.linalg import null_space

from ocdsl.methods.trajectory.indirect.boundary import end_limits
from ocdsl.methods.trajectory.indirect.extremal import NODES, Extremal, Piece
from ocdsl.methods.trajectory.indirect.structure import Arc, runs, with_regime, with_touch, without
from ocdsl.methods.trajectory.indirect.system import Regime, System
from ocdsl.methods.trajectory.nlp import Element
from ocdsl.methods.trajectory.path import Path
from ocdsl.model.expr import Array

_SAMPLES = np.linspace(0, 1, 49)  # in each interval
_WRONG_SIGN = 1e-8  # of a multiplier, relative to its scale


@dataclass(frozen=True)
class Flaw:
    size: float
    words: str
    arcs: Sequence[Arc] | None  # with the flaw repaired, if it can be
    binding: Sequence[int]


def collapsed(extremal: Extremal) -> Flaw | None:
    """The arc that is furthest from having a length."""
    arcs, boundary = extremal.arcs, extremal.boundary
    k = int(np.argmin([piece.duration for piece in extremal.pieces]))
    if extremal.pieces[k].duration > 1e-9 * boundary.system.scales.time:
        return None
    alone = sum(arc.stage == arcs[k].stage for arc in arcs) == 1
    words = f"the arc near {_when(boundary.system, arcs[k].start)} shrinks to nothing"
    return Flaw(np.inf, words, None if alone else without(boundary.arcs, k), boundary.binding)


def worst_flaw(extremal: Extremal, path: Path, tol: float) -> Flaw | None:
    flaws = [*_at_ends(extremal, path, tol), *_at_touches(extremal), *_at_junctions(extremal)]
    for k in range(len(extremal.pieces)):
        flaws += [*_violations(extremal, k, tol), *_wrong_signs(extremal, k)]
    flaws = flaws or [flaw for k in range(len(extremal.pieces)) for flaw in _concavity(extremal, k)]
    return max(flaws, key=lambda flaw: flaw.size, default=None)


def _when(system: System, time: float) -> str:
    return f"{system.problem.model.time.symbol.name} = {time:.6g}"


def _inputs(piece: Piece, values: Array) -> Array:
    """Rows of `z` from rows of (y, w). The time stays inside the arc, whatever jumps at its ends."""
    system, problem = piece.regime.system, piece.regime.system.problem
    t, inset = values[:, system.n - 1], 1e-11 * piece.duration
    start = piece.y[0, 0, system.n - 1]
    u, t = (
        values[:, 2 * system.n :][:, : problem.nu],
        np.clip(t, start + inset, start + piece.duration - inset),
    )
    return np.column_stack(
        [values[:, problem.x], u, values[:, system.c], t, np.full(len(t), piece.regime.phase)]
    )


def _at_ends(extremal: Extremal, path: Path, tol: float) -> Iterator[Flaw]:
    system, binding = extremal.boundary.system, extremal.boundary.binding
    excess, equal = end_limits(path, system)
    for row in np.flatnonzero((excess > tol) & ~equal).tolist():
        if row not in binding:
            yield Flaw(excess[row], "a constraint at an end is broken", extremal.arcs, [*binding, row])
    sizes = np.concatenate([system.scales.ends[1:], *[system.scales.z[system.problem.c]] * 2])
    for row, multiplier in zip(binding, extremal.multipliers, strict=False):
        if not equal[row] and (size := -multiplier * sizes[row] / system.price) > _WRONG_SIGN:
            words = "a constraint at an end has a negative multiplier"
            yield Flaw(size, words, extremal.arcs, [other for other in binding if other != row])


def _at_touches(extremal: Extremal) -> Iterator[Flaw]:
    boundary, system = extremal.boundary, extremal.boundary.system
    for (k, side, j), mass in zip(
        boundary.touches, extremal.multipliers[len(boundary.binding) :], strict=False
    ):
        limit, arcs = system.limits[j], extremal.arcs
        if not limit.equal and (size := -mass * limit.scale / system.price) > _WRONG_SIGN:
            arc = arcs[k]
            first, last = (arc.first_touches, arc.last_touches - {j})
            if not side:
                first, last = arc.first_touches - {j}, arc.last_touches
            arcs[k] = replace(arc, first_touches=first, last_touches=last)
            yield Flaw(size, f"the costates jump the wrong way where {limit.words}", arcs, boundary.binding)


def _at_junctions(extremal: Extremal) -> Iterator[Flaw]:
    """At each end of a boundary arc the costates may fall by a positive multiple of the limit's gradient."""
    boundary, system, arcs = extremal.boundary, extremal.boundary.system, extremal.arcs
    ends = [piece.at(np.array([0.0, 1.0]))[[0, -1]] for piece in extremal.pieces]
    costates = [p.regime.adjoined(at)[:, : system.n] for p, at in zip(extremal.pieces, ends, strict=True)]
    for k in range(len(arcs) - 1):
        before, after = arcs[k].regime, arcs[k + 1].regime
        for j in {*before.active} ^ {*after.active}:
            limit = system.limits[j]
            if not limit.pure or limit.equal or arcs[k].stage != arcs[k + 1].stage:
                continue
            gradient = Element(system.X, ca.gradient(system.chain(j, before.phase)[0], system.X))
            normal = gradient(ends[k][1:, : system.n])[0] * system.sizes
            mass = (costates[k][1] - costates[k + 1][0]) * system.sizes @ normal / (normal @ normal)
            if (size := -mass * limit.scale / system.price) > 100 * _WRONG_SIGN:
                words = f"the costates jump the wrong way at {_when(system, arcs[k].end)}"
                yield Flaw(size, words, without(arcs, k + (j in after.active)), boundary.binding)


def _stretches(arc: Arc, t: Array, excess: Array, allowed: float) -> Iterator[tuple[float, float, int]]:
    """From when to when `excess` is positive, and where it peaks, wherever that is above `allowed`."""
    for first, stop in runs(excess > 0):
        peak = first + int(excess[first:stop].argmax())
        if excess[peak] > allowed:
            start = np.interp(0, excess[[first - 1, first]], t[[first - 1, first]]) if first else arc.start
            end = np.interp(0, excess[[stop, stop - 1]], t[[stop, stop - 1]]) if stop < len(t) else arc.end
            yield float(start), float(end), peak


def _violations(extremal: Extremal, k: int, tol: float) -> Iterator[Flaw]:
    system, arcs, piece = extremal.boundary.system, extremal.arcs, extremal.pieces[k]
    arc, z = arcs[k], _inputs(piece, piece.at(_SAMPLES))
    excess = np.where(system.applies(z), system.excess(z), -1)
    for j, limit in enumerate(system.limits):
        if j in arc.regime.active:
            continue
        for start, end, peak in _stretches(arc, z[:, -2], excess[:, j], tol if limit.pure else 100 * tol):
            regime = system.regime_at(z[peak], [j, *arc.regime.active])
            at_event = _event_side(arcs, k, peak, len(z))
            beside = (end == arc.end or start - arc.start < end - start) and _touched(arcs, k, j)
            if limit.pure and at_event:
                repaired = with_touch(arcs, arc.stage, j, at_event * np.inf)
            elif limit.pure and beside:
                repaired = _spread(arcs, k, j, start, end, regime)
            elif limit.pure and (system.order(j, regime.phase) > 1 or j not in regime.active):
                repaired = with_touch(arcs, arc.stage, j, z[peak, -2])
            else:
                repaired = with_regime(arcs, k, start, end, regime)
            words = f"the path passes the limit at which {limit.words}, near {_when(system, z[peak, -2])}"
            yield Flaw(excess[peak, j], words, repaired, extremal.boundary.binding)


def _event_side(arcs: Sequence[Arc], k: int, sample: int, count: int) -> int:
    """Whether this sample of arc `k` is its stage's start (-1), its end (1), or neither."""
    own = [j for j, arc in enumerate(arcs) if arc.stage == arcs[k].stage]
    return ((k, sample) == (own[-1], count - 1)) - ((k, sample) == (own[0], 0))


def _touched(arcs: Sequence[Arc], k: int, limit: int) -> bool:
    return any(limit in arc.last_touches for arc in arcs[max(0, k - 1) : k + 1])


def _spread(arcs: Sequence[Arc], k: int, limit: int, start: float, end: float, regime: Regime) -> list[Arc]:
    """A touch with a violation beside it is a boundary arc."""
    cleared = [
        replace(arc, last_touches=arc.last_touches - {limit}) if j in (k - 1, k) else arc
        for j, arc in enumerate(arcs)
    ]
    return with_regime(cleared, k, start, end, regime)


def _wrong_signs(extremal: Extremal, k: int) -> Iterator[Flaw]:
    system, arcs, piece = extremal.boundary.system, extremal.arcs, extremal.pieces[k]
    regime, values = piece.regime, piece.at(_SAMPLES)
    z, multipliers = _inputs(piece, values), regime.adjoined(values)[:, system.n :]
    for j, column in zip(regime.active, multipliers.T, strict=True):
        limit = system.limits[j]
        if limit.equal:
            continue
        excess = -column / max(abs(column).max(), system.price / (limit.scale * system.scales.time))
        for start, end, peak in _stretches(
            arcs[k], z[:, -2], excess, _WRONG_SIGN * (100 if limit.pure else 1)
        ):
            rest = [other for other in regime.active if other != j]
            freed = system.regime_at(z[peak], rest)
            if len(freed.singular) > len(regime.singular) and not limit.pure:
                opposite = [
                    i
                    for i, o in enumerate(system.limits)
                    if (o.column, -o.side) == (limit.column, limit.side)
                ]
                freed = system.regime_at(z[peak], rest + opposite[:1])
            words = f"the multiplier is negative where {limit.words}, near {_when(system, z[peak, -2])}"
            yield Flaw(
                excess[peak], words, with_regime(arcs, k, start, end, freed), extremal.boundary.binding
            )


def _concavity(extremal: Extremal, k: int) -> Iterator[Flaw]:
    """The condition of Legendre and Clebsch, in Kelley's form for a singular control."""
    system, piece = extremal.boundary.system, extremal.pieces[k]
    regime, nu, values = piece.regime, system.problem.nu, piece.at(NODES[::4])
    if not nu:
        return
    scale, singular = system.scales.reach[system.problem.u], list(regime.singular)
    size = system.price / system.scales.time
    for row, slopes in zip(values, regime.curvature(values).reshape(len(values), -1, nu), strict=True):
        slopes = np.nan_to_num(slopes) * scale
        hessian, held = slopes[:nu] * scale[:, None] / size, slopes[nu:]
        kelley = -np.diag(hessian)[singular] * system.scales.time**2 * (len(singular) + len(held) == nu == 1)
        held = held / np.linalg.norm(held, axis=1, keepdims=True).clip(min=1e-300)
        free = null_space(np.vstack([held, np.eye(nu)[singular], np.zeros(nu)]))
        curvatures = np.append(np.linalg.eigvalsh(free.T @ hessian @ free), kelley)
        if curvatures.min(initial=0) < -1e-6 * max(1, curvatures.max(initial=0)):
            words = f"the Legendre-Clebsch condition fails near {_when(system, row[system.n - 1])}"
            yield Flaw(-curvatures.min(), words, None, extremal.boundary.binding)
            return
