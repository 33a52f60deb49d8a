"""The likeliest noises that take an agent to a target: minima of the action on the surface of those that do.

A flight is cheap and has few inputs, so derivatives are differences.
"""

from dataclasses import dataclass, fields

import numpy as np
from numpy.typing import NDArray

from ocdsl.derive.parts.tracing import Ints
from ocdsl.methods.agents.coordination.flights import Flights, Trip
from ocdsl.model.expr import Array

_PROBE, _LANDED, _SETTLED = 3e-4, 1e-6, 1e-4
_LANDING, _RETURNING, _DESCENDING = 40, 10, 40  # iterations, at most
_LENGTHS = np.array([1, 0.4, 0.1, 0.02])
_FLATTEST = 0.1  # curvature; the noise alone has 1
_BATCH = 2**22  # numbers


@dataclass(frozen=True)
class Routes:
    """One a row."""

    pair: Ints  # the member times the number of targets, plus the target
    noise: Array
    action: Array
    normals: Array  # columns across the surface
    axes: Array  # columns along it
    curvature: Array  # of the action along each axis
    volume: Array  # the log determinant of the end's change across the surface

    def __getitem__(self, rows: Ints | NDArray[np.bool_]) -> "Routes":
        return Routes(*(getattr(self, field.name)[rows] for field in fields(self)))

    @property
    def log_weight(self) -> Array:
        """By Laplace's method."""
        spread = np.log(self.curvature).sum(axis=1) + self.normals.shape[2] * np.log(2 * np.pi)
        return np.asarray(-self.action - self.volume - spread / 2)


class Surface:
    """Noise has the shape (rows, any, size), and each row has its pair."""

    def __init__(self, flights: Flights, trip: Trip) -> None:
        self.flights, self.trip, self.team = flights, trip, flights.motion.team
        self.size, self.fixed = trip.steps * flights.motion.controls, len(self.team.fixed)

    def outcome(self, pair: Ints, noise: Array) -> Array:
        """The misses, and last the cost."""
        motion, fixed = self.flights.motion, self.team.fixed
        members, targets = np.divmod(pair, self.team.targets.shape[1])
        ends, aims = self.flights(self.trip, members, noise), self.team.targets[members, targets][:, None]
        found = ends[..., [*fixed, -1]]
        found[..., :-1] -= aims
        if self.team.end_cost.symbols:
            ends[..., fixed] = aims
            at = motion.at(
                members.repeat(noise.shape[1]), self.trip.end, ends[..., :-1].reshape(-1, motion.states)
            )
            found[..., -1] += at(motion.end_cost).reshape(noise.shape[:2])
        return found

    def landed(self, pair: Ints, noise: Array) -> Array:
        """The nearest points on the surface, roughly; NaN where none is found."""
        noise, active = noise.copy(), np.arange(len(noise) if self.fixed else 0)
        for _ in range(_LANDING):
            if not len(active):
                break
            values, slopes = self._slopes(pair[active], noise[active], np.eye(self.size))
            misses, slopes = values[:, :-1, None], slopes[..., :-1]
            step = (slopes @ _solved(slopes.mT @ slopes, misses))[..., 0]
            length, reach = np.linalg.norm(step, axis=1), 1 + np.linalg.norm(noise[active], axis=1) / 3
            noise[active] -= step * np.minimum(1, reach / length.clip(1e-300))[:, None]
            active = active[length > 1e-4 * reach]
        noise[active] = np.nan
        return noise

    def returned(self, pair: Ints, noise: Array, normals: Array) -> tuple[Array, Array, Array]:
        """Points brought back along their row's normals: the noise, its action (or inf), and the volume."""
        shape = noise.shape[:2]
        row = np.arange(shape[0]).repeat(shape[1])
        noise, active = noise.reshape(len(row), self.size).copy(), np.arange(len(row))
        action, volume = np.full(len(row), np.inf), np.zeros(len(row))
        for _ in range(_RETURNING):
            across = normals[row[active]]
            values, slopes = self._slopes(pair[row[active]], noise[active], across.mT)
            step = _solved(slopes[..., :-1].mT, values[:, :-1, None])
            length, reach = np.linalg.norm(step, axis=(1, 2)), 1 + np.linalg.norm(noise[active], axis=1) / 3
            done = length * reach < _LANDED * reach**2
            action[active[done]] = (noise[active[done]] ** 2).sum(axis=1) / 2 + values[done, -1]
            volume[active[done]] = np.linalg.slogdet(slopes[done, :, :-1])[1]
            noise[active] -= (across @ step)[..., 0] * np.minimum(1, reach / length.clip(1e-300))[:, None]
            if not len(active := active[~done & np.isfinite(length)]):
                break
        action[~np.isfinite(action + volume)] = np.inf
        return noise.reshape(*shape, self.size), action.reshape(shape), volume.reshape(shape)

    def routes(self, pair: Ints, noise: Array) -> Routes:
        """By Newton's method from these guesses. Those that find nothing are left out."""
        each = max(1, 2 * _BATCH // (1 + self.size) ** 3)
        found = [
            self._descended(pair[k : k + each], noise[k : k + each]) for k in range(0, len(pair) or 1, each)
        ]
        return Routes(*(np.concatenate([getattr(r, field.name) for r in found]) for field in fields(Routes)))

    def _descended(self, pair: Ints, noise: Array) -> Routes:
        noise = self.landed(pair, noise)
        pair, noise = pair[found := np.isfinite(noise).all(axis=1)], noise[found]
        routes, steps = self._expanded(pair, noise)
        active = np.flatnonzero(np.isfinite(routes.action))
        for _ in range(_DESCENDING):
            if not len(active := active[(steps[active] ** 2).sum(axis=1) > _SETTLED]):
                break
            here = routes[active]
            trials = here.noise[:, None] + _LENGTHS[:, None] * steps[active, None]
            trials, actions, _ = self.returned(here.pair, trials, here.normals)
            better = actions.min(axis=1) < here.action - 1e-9
            active, best = active[better], trials[better, actions[better].argmin(axis=1)]
            there, steps[active] = self._expanded(pair[active], best)
            for field in fields(Routes):
                getattr(routes, field.name)[active] = getattr(there, field.name)
        return routes[np.isfinite(routes.log_weight)]

    def _slopes(self, pair: Ints, noise: Array, directions: Array) -> tuple[Array, Array]:
        h = 1e-7 * (1 + np.linalg.norm(noise, axis=1))[:, None, None]
        here = noise[:, None]
        found = self.outcome(pair, np.concatenate([here, here + h * directions], axis=1))
        return found[:, 0], (found[:, 1:] - found[:, :1]) / h

    def _expanded(self, pair: Ints, noise: Array) -> tuple[Routes, Array]:
        """To second order at these points; and Newton's steps along the surface."""
        size, fixed, unit = self.size, self.fixed, np.eye(self.size)
        i, j = np.triu_indices(size, 1)
        h = _PROBE * (1 + np.linalg.norm(noise, axis=1) / 4)[:, None, None]
        probes = np.concatenate([np.zeros((1, size)), unit, -unit, unit[i] + unit[j]])
        found = self.outcome(pair, noise[:, None] + h * probes)
        sound = np.asarray(np.isfinite(found).all(axis=(1, 2)))
        found[~sound] = 0
        here, up, down, across = np.split(found, [1, 1 + size, 1 + 2 * size], axis=1)
        slopes = (up - down) / (2 * h)
        gradient = (noise + slopes[..., -1])[..., None]
        basis, triangle = np.linalg.qr(slopes[..., :-1], mode="complete")
        normals, tangents, triangle = basis[..., :fixed], basis[..., fixed:], triangle[:, :fixed]
        mix = np.concatenate([-_solved(triangle, normals.mT @ gradient), np.ones((len(pair), 1, 1))], axis=1)
        hessian = np.empty((len(pair), size, size))
        hessian[:, i, j] = hessian[:, j, i] = ((across - up[:, i] - up[:, j] + here) @ mix / h**2)[..., 0]
        hessian[:, range(size), range(size)] = ((up + down - 2 * here) @ mix / h**2)[..., 0] + 1
        sound &= np.isfinite(hessian).all(axis=(1, 2))
        curvature, axes = np.linalg.eigh(tangents.mT @ np.where(sound[:, None, None], hessian, 0) @ tangents)
        axes, bent = tangents @ axes, abs(curvature).clip(_FLATTEST)
        downhill = -(axes.mT @ gradient)[..., 0] / bent
        downhill += np.copysign(curvature < -1e-3, downhill)  # off a saddle
        action = np.where(sound, (noise**2).sum(axis=1) / 2 + here[:, 0, -1], np.inf)
        routes = Routes(pair, noise, action, normals, axes, bent, np.linalg.slogdet(triangle)[1])
        return routes, (axes @ downhill[..., None])[..., 0]


def _solved(matrices: Array, right: Array) -> Array:
    """NaN where a matrix is singular."""
    sound = np.isfinite(np.linalg.slogdet(matrices)[1])[:, None, None]
    return np.where(
        sound, np.linalg.solve(np.where(sound, matrices, np.eye(matrices.shape[1])), right), np.nan
    )


def distinct(routes: Routes, most: int, depth: float) -> Routes:
    """For each pair, at most so many that lie apart, and within this depth of its best."""
    kept: dict[int, list[int]] = {}
    weights = routes.log_weight
    for k in np.argsort(routes.action).tolist():
        others = kept.setdefault(int(routes.pair[k]), [])
        apart = (((routes.noise[others] - routes.noise[k]) ** 2).sum(axis=1) > 0.25).all()
        if apart and len(others) < most and (weights[k] > weights[others] - depth).all():
            others.append(k)
    return routes[np.array([k for pair in sorted(kept) for k in kept[pair]], dtype=np.intp)]
