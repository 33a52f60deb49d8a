"""Which limits are active when: read off a path, and edited."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ocdsl.methods.trajectory.indirect.system import Regime, System
from ocdsl.methods.trajectory.mesh import Flags
from ocdsl.methods.trajectory.nlp import Element
from ocdsl.methods.trajectory.path import Path
from ocdsl.model.expr import Array


@dataclass(frozen=True)
class Reading:
    """How to tell the arcs from the blur that a mesh leaves."""

    near: float  # a limit is active where the path is this near to it, relative to its scale
    smear: int  # up to this many nodes between the bounds are a switch, and no singular arc
    blur: float  # and so is this part of the stage
    force: float  # a limit on the states must push on the path with this multiplier, relative to its scale


@dataclass(frozen=True)
class Arc:
    stage: int
    start: float
    end: float
    regime: Regime
    first_touches: frozenset[int] = frozenset()  # limits on the states that bind at its start alone
    last_touches: frozenset[int] = frozenset()


def sample(path: Path, stage: int, times: Array) -> Array:
    """Rows of `z` at these times of a stage."""
    mesh, (start, end) = path.mesh, path.times[stage : stage + 2]
    along = np.clip((times - start) / ((end - start) or 1), 1e-14, 1 - 1e-14)
    places = mesh.locate(stage + along)
    return path.inputs(mesh.interpolate(path.x, *places), path.controls(*places), *places)


def read_arcs(system: System, path: Path, reading: Reading) -> list[Arc]:
    mesh, near, active = path.mesh, reading.near, _activity(system, path, reading)
    arcs: list[Arc] = []
    for stage in range(len(path.times) - 1):
        nodes = np.flatnonzero(mesh.stages[mesh.intervals] == stage)
        z, flags, t = path.z[nodes], active[nodes], path.time(mesh.positions[nodes])
        cuts = np.where(mesh.tau[nodes] == 1, t, (t + np.roll(t, -1)) / 2)
        touches = [*_take_touches(system, z, flags)]
        found = _stage_arcs(system, stage, z, flags, np.append(path.times[stage], cuts), reading)
        for limit, time in touches:
            corners = [
                arc.end for arc in found if system.order(limit, arc.regime.phase) == 1 and time < np.inf
            ]
            found = with_touch(
                found, stage, limit, min(corners, key=lambda end: abs(end - time), default=time)
            )
        if stage == 0 or mesh.phases[mesh.intervals[nodes[0] - 1]] != z[0, -1]:
            found[0] = replace(found[0], first_touches=_first_touches(system, path, found[0], near))
        arcs += found
    return merged(arcs)


def _activity(system: System, path: Path, reading: Reading) -> Flags:
    """Of each limit at each node. Along an arc, a mesh and a barrier let the path sag a little."""
    applies = system.applies(path.z)
    excess = np.where(applies, system.excess(path.z), -np.inf)
    active = excess > -reading.near
    for k, limit in enumerate(system.limits):
        if limit.equal:
            active[:, k] = applies[:, k]
        elif limit.pure and _force(system, path, k) < reading.force:
            active[:, k] = False
        sag = reading.near * (100 if limit.pure else 1000)
        for first, stop in runs(~active[:, k]):
            active[first:stop, k] = first > 0 and stop < len(active) and excess[first:stop, k].min() > -sag
    return active


def _force(system: System, path: Path, k: int) -> float:
    assert path.duals is not None
    limit, duals = system.limits[k], path.duals
    masses = (
        limit.side * duals.state_bounds[:, limit.column] if limit.row is None else duals.path[:, limit.row]
    )
    return float(masses.clip(min=0).sum() * limit.scale / system.price)


def _take_touches(system: System, z: Array, flags: Flags) -> Iterator[tuple[int, float]]:
    """Clear from `flags` the runs in which the path only touches a limit on the states, and yield those."""
    phase = round(z[0, -1])
    for k in np.flatnonzero(flags.any(axis=0)).tolist():
        if not system.limits[k].pure or system.limits[k].equal:
            continue
        order, excess = system.order(k, phase), system.excess(z)[:, k]
        rate = abs(Element(system.problem.z, system.chain(k, phase)[min(order, 2)])(z)[:, 0])
        for first, stop in runs(flags[:, k]):
            along = first + np.flatnonzero(rate[first:stop] <= 0.02 * rate.max())
            flags[first:stop, k] = False
            if len(along) > 2:
                flags[along[0] : along[-1] + 1, k] = True
            elif stop == len(z):
                yield k, np.inf
            elif first > 0 and (order > 1 or np.sort(rate[first - 1 : stop + 1])[1] > 0.2 * rate.max()):
                yield k, z[first + excess[first:stop].argmax(), -2]


def _stage_arcs(
    system: System, stage: int, z: Array, flags: Flags, cuts: Array, reading: Reading
) -> list[Arc]:
    changes = [0, *(1 + np.flatnonzero((flags[1:] != flags[:-1]).any(axis=1))).tolist(), len(z)]
    arcs, smeared = [], []
    for first, stop in itertools.pairwise(changes):
        wanted = sorted(np.flatnonzero(flags[first]).tolist(), key=lambda k: _rank(system, k))
        regime = system.regime_at(z[(first + stop) // 2], wanted)
        # A limit on the states that other limits already keep the path on needs to bind only once.
        idle = frozenset(k for k in wanted if system.limits[k].pure and k not in regime.active)
        arcs.append(Arc(stage, cuts[first], cuts[stop], regime, last_touches=idle))
        smeared.append(stop - first)
    for k in reversed(range(len(arcs))):
        beside = [len(arc.regime.singular) for arc in arcs[max(0, k - 1) : k + 2]]
        blur = reading.blur * np.ptp(cuts) / (1 if len(beside) == 3 else 10)
        length = arcs[k].end - arcs[k].start
        brief = smeared[k] <= reading.smear or length < blur
        own, outermost = len(arcs[k].regime.singular), len(beside) == 2
        if (brief and own > min(beside)) or (
            outermost and (smeared[k] == 1 or (length < blur and own < max(beside)))
        ):
            arcs = without(arcs, k)
    return _one_by_one(system, arcs, z)


def changed_controls(before: Regime, after: Regime) -> set[int]:
    """The columns of the controls that meet or leave a limit of their own; none if anything else changes."""
    limits = [before.system.limits[k] for k in {*before.active} ^ {*after.active}]
    columns = [limit.column for limit in limits if limit.column is not None and not limit.pure]
    return set(columns) if len(columns) == len(limits) else set()


def _one_by_one(system: System, arcs: list[Arc], z: Array) -> list[Arc]:
    """Controls that change between the same two nodes each get a junction, since their times may differ."""
    result = arcs[:1]
    for arc in arcs[1:]:
        point, step = z[abs(z[:, -2] - arc.start).argmin()], 1e-4 * (arc.end - arc.start)
        for column in sorted(changed_controls(result[-1].regime, arc.regime))[:-1]:
            wanted = [k for k in result[-1].regime.active if system.limits[k].column != column]
            wanted += [k for k in arc.regime.active if system.limits[k].column == column]
            result.append(Arc(arc.stage, arc.start, arc.start + step, system.regime_at(point, wanted)))
            arc = replace(arc, start=arc.start + step)
        result.append(arc)
    return result


def _rank(system: System, limit: int) -> tuple[bool, bool]:
    return not system.limits[limit].equal, system.limits[limit].pure


def _first_touches(system: System, path: Path, arc: Arc, near: float) -> frozenset[int]:
    if arc.stage == 0 and np.isfinite(path.problem.start).all():
        return frozenset()
    z = sample(path, arc.stage, np.array([arc.start]))
    close = np.flatnonzero((system.applies(z) & (system.excess(z) > -near))[0]).tolist()
    return frozenset(k for k in close if system.limits[k].pure and k not in arc.regime.active)


def runs(flags: Flags) -> list[tuple[int, int]]:
    """Where each run of true flags starts and stops."""
    changes = np.flatnonzero(np.diff(flags, prepend=False, append=False)).tolist()
    return list(zip(changes[::2], changes[1::2], strict=True))


def merged(arcs: Iterable[Arc]) -> list[Arc]:
    """With no junction at which nothing happens."""
    result: list[Arc] = []
    for arc in arcs:
        last = result[-1] if result else None
        if last and (last.stage, last.regime) == (arc.stage, arc.regime) and not last.last_touches:
            result[-1] = replace(last, end=arc.end, last_touches=arc.last_touches)
        else:
            result.append(arc)
    return result


def without(arcs: Sequence[Arc], k: int) -> list[Arc]:
    """Its neighbours in the stage close the gap. A limit on the states that only it held leaves a touch."""
    result, gone = list(arcs), arcs[k]
    before, after = (0 <= j < len(arcs) and arcs[j].stage == gone.stage for j in (k - 1, k + 1))
    time = (gone.start + gone.end) / 2 if before and after else gone.end if before else gone.start
    kept = {j for arc in (*arcs[max(0, k - 1) : k], *arcs[k + 1 : k + 2]) for j in arc.regime.active}
    held = {j for j in gone.regime.active if gone.regime.system.limits[j].pure} | gone.last_touches
    if before:
        result[k - 1] = replace(arcs[k - 1], end=time, last_touches=arcs[k - 1].last_touches | (held - kept))
    if after:
        result[k + 1] = replace(arcs[k + 1], start=time, first_touches=gone.first_touches)
    return result[:k] + result[k + 1 :]


def with_touch(arcs: Sequence[Arc], stage: int, limit: int, time: float) -> list[Arc]:
    """A time beyond the stage stands for its start or its end."""
    own = [k for k, arc in enumerate(arcs) if arc.stage == stage]
    k = next((k for k in own if time <= arcs[k].end), own[-1])
    arc = arcs[k]
    if time <= arc.start:
        parts = [replace(arc, first_touches=arc.first_touches | {limit})]
    elif time >= arc.end:
        parts = [replace(arc, last_touches=arc.last_touches | {limit})]
    else:
        first = replace(arc, end=time, last_touches=frozenset({limit}))
        parts = [first, replace(arc, start=time, first_touches=frozenset())]
    return [*arcs[:k], *parts, *arcs[k + 1 :]]


def with_regime(arcs: Sequence[Arc], k: int, start: float, end: float, regime: Regime) -> list[Arc]:
    """With another regime on a part of arc `k`."""
    arc = arcs[k]
    spans = ((arc.start, start, arc.regime), (start, end, regime), (end, arc.end, arc.regime))
    parts = [Arc(arc.stage, *span) for span in spans if span[1] > span[0]]
    parts[0] = replace(parts[0], first_touches=arc.first_touches - {*parts[0].regime.active})
    parts[-1] = replace(parts[-1], last_touches=arc.last_touches - {*parts[-1].regime.active})
    return [*arcs[:k], *parts, *arcs[k + 1 :]]
