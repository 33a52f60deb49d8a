"""Whether an extremal has the right arcs, and better ones if not."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import casadi as ca
import numpy as np
from scipy.linalg import null_space

from ocdsl.lowering.casadi import take
from ocdsl.methods.trajectory.indirect.boundary import end_limits
from ocdsl.methods.trajectory.indirect.extremal import NODES, Extremal, Piece
from ocdsl.methods.trajectory.indirect.structure import (
    Arc,
    changed_controls,
    runs,
    with_regime,
    with_touch,
    without,
)
from ocdsl.methods.trajectory.indirect.system import Regime
from ocdsl.methods.trajectory.nlp import Element
from ocdsl.methods.trajectory.path import Path
from ocdsl.model.expr import Array

_SAMPLES = np.linspace(0, 1, 49)  # in each interval
_SHORTEST = 1e-9  # arc, as a part of the horizon
_WRONG_SIGN = 1e-8  # of a multiplier, relative to its scale


@dataclass(frozen=True)
class Flaw:
    size: float
    words: str
    arcs: Sequence[Arc] | None  # with the flaw repaired, if it can be
    binding: Sequence[int]


def collapsed(extremal: Extremal) -> Flaw | None:
    """Arcs that have no length go, unless their junctions have only to trade places."""
    system, arcs, binding = extremal.boundary.system, list(extremal.boundary.arcs), extremal.boundary.binding
    durations = np.array([piece.duration for piece in extremal.pieces]) / system.scales.time
    if durations.min() > _SHORTEST:
        return None
    worst = int(durations.argmin())
    words = f"the arc near {system.when(arcs[worst].start)} shrinks to nothing"
    if durations[worst] < -_SHORTEST and (reordered := _reordered(extremal, arcs[worst].stage)):
        return Flaw(np.inf, words, reordered, binding)
    for k in (
        [worst] if durations[worst] < -_SHORTEST else np.flatnonzero(durations <= _SHORTEST)[::-1].tolist()
    ):
        if sum(arc.stage == arcs[k].stage for arc in arcs) == 1:
            return Flaw(np.inf, words, None, binding)
        arcs = without(arcs, k)
    return Flaw(np.inf, words, arcs, binding)


def _reordered(extremal: Extremal, stage: int) -> list[Arc] | None:
    """With a stage's junctions sorted by time, if only those of different controls have passed each other."""
    arcs, solved = list(extremal.boundary.arcs), extremal.arcs
    own = [k for k, arc in enumerate(arcs) if arc.stage == stage][1:]
    moved = {k: changed_controls(arcs[k - 1].regime, arcs[k].regime) for k in own}
    passed = [(j, k) for j, k in itertools.combinations(own, 2) if solved[j].start > solved[k].start]
    if not passed or not all(moved[j] and moved[k] and moved[j].isdisjoint(moved[k]) for j, k in passed):
        return None
    active = {*arcs[own[0] - 1].regime.active}
    for place, k in zip(own, sorted(own, key=lambda k: solved[k].start), strict=True):
        active ^= {*solved[k - 1].regime.active} ^ {*solved[k].regime.active}
        piece = extremal.pieces[k]
        regime = piece.regime.system.regime_at(_inputs(piece, piece.at(NODES))[0], sorted(active))
        arcs[place] = replace(arcs[place], regime=regime)
    return arcs


def worst_flaw(extremal: Extremal, path: Path, tol: float) -> Flaw | None:
    flaws = [
        *_at_ends(extremal, path, tol),
        *_at_touches(extremal),
        *_at_junctions(extremal),
        *_at_last(extremal),
    ]
    for k in range(len(extremal.pieces)):
        flaws += [*_violations(extremal, k, tol), *_wrong_signs(extremal, k)]
    flaws = [flaw for flaw in flaws if flaw.size >= tol]
    flaws = flaws or [flaw for k in range(len(extremal.pieces)) for flaw in _concavity(extremal, k)]
    return max(flaws, key=lambda flaw: flaw.size, default=None)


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
                words = f"the costates jump the wrong way at {system.when(arcs[k].end)}"
                yield Flaw(size, words, without(arcs, k + (j in after.active)), boundary.binding)


def _at_last(extremal: Extremal) -> Iterator[Flaw]:
    """The same holds at the end of the horizon, unless an end constraint can take over the jump."""
    boundary, system, arcs = extremal.boundary, extremal.boundary.system, extremal.arcs
    problem, piece, arc = system.problem, extremal.pieces[-1], arcs[-1]
    rows, columns = problem.ends.entries
    tapped = np.isin(rows - 1, boundary.binding) & (columns < len(problem.taps) * problem.u.stop)
    tied = take(problem.z, np.unique(columns[tapped] % max(1, problem.u.stop)))
    end = piece.at(np.ones(1))[-1:]
    for j, mass in zip(arc.regime.active, end[0, 2 * system.n + problem.nu :], strict=True):
        limit, order = system.limits[j], system.order(j, arc.regime.phase)
        if order != 1 or limit.equal or ca.depends_on(limit.value, tied):
            continue
        if (size := -mass * limit.scale / system.price) > _WRONG_SIGN:
            freed = system.regime_at(_inputs(piece, end)[0], [k for k in arc.regime.active if k != j])
            start = arc.end - min(size, 0.1) * piece.duration
            words = f"the path should leave the arc on which {limit.words} before the end"
            yield Flaw(size, words, with_regime(arcs, len(arcs) - 1, start, arc.end, freed), boundary.binding)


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
        if (
            limit.pure
            and abs(excess[:, j]).max() < tol
            and any(j in a.regime.active for a in arcs[max(0, k - 1) : k + 2])
        ):
            regime = system.regime_at(z[len(z) // 2], [*arc.regime.active, j])
            if j in regime.active:
                words = f"an arc on which {limit.words} is taken for a free one"
                yield Flaw(
                    tol, words, with_regime(arcs, k, arc.start, arc.end, regime), extremal.boundary.binding
                )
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
            words = f"the path passes the limit at which {limit.words}, near {system.when(z[peak, -2])}"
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
            words = f"the multiplier is negative where {limit.words}, near {system.when(z[peak, -2])}"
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
        # Kelley's sign is that of one slope only where no other unknown moves with the singular control.
        loose = np.count_nonzero(held, axis=0) == 0
        alone = [j for j in singular if loose[j] and np.count_nonzero(hessian[j] * loose) == 1]
        kelley = -np.diag(hessian)[alone] * system.scales.time**2
        held = held / np.linalg.norm(held, axis=1, keepdims=True).clip(min=1e-300)
        free = null_space(np.vstack([held, np.eye(nu)[singular], np.zeros(nu)]))
        curvatures = np.append(np.linalg.eigvalsh(free.T @ hessian @ free), kelley)
        if curvatures.min(initial=0) < -1e-6 * max(1, curvatures.max(initial=0)):
            words = f"the Legendre-Clebsch condition fails near {system.when(row[system.n - 1])}"
            yield Flaw(-curvatures.min(), words, None, extremal.boundary.binding)
            return
