"""Weights and controls of nonlinear agents: by Laplace's method, or by sampling around its routes.

A sample is drawn along the surface of the noises that hit the target, and is then brought back onto it
(implicit sampling: Chorin and Tu 2009). So no target needs a width.
"""

import math

import numpy as np

from ocdsl.derive.parts.tracing import Ints
from ocdsl.methods.agents.coordination.flights import Flights, Trip
from ocdsl.methods.agents.coordination.motion import Motion, Paths, Weights
from ocdsl.methods.agents.coordination.routes import Routes, Surface, distinct
from ocdsl.methods.method import Run
from ocdsl.model.expr import Array

_SCOUTING_STEPS, _FIRST_STEPS, _MOST_NOISES, _MOST_SUBSTEPS = 4, 16, 64, 256
_GUESSES, _MOST_ROUTES, _DEPTH = 16, 6, 9.0  # for each pair
_PATH_SAMPLES = 256


class NonlinearAgents:
    """It keeps its routes, to start the next search from. With no samples, the weights are Laplace's."""

    def __init__(self, motion: Motion, steps: int | None, samples: int, run: Run) -> None:
        self.motion, self.flights, self.samples, self._run = motion, Flights(motion), samples, run
        self._least = max(2, -(-2 * len(motion.team.fixed) // max(1, motion.controls)))
        self.steps = max(steps or _FIRST_STEPS // (1 if samples else 2), 2 * self._least)
        self._refines = steps is None
        self._rng = np.random.default_rng(run.seed)
        self._last: tuple[Trip, Routes] | None = None
        self._fineness = 0  # how many steps the dynamics need

    def reset(self) -> None:
        self._last, self._rng = None, np.random.default_rng(self._run.seed)

    def refine(self) -> bool:
        """Doubles the steps, if that may help."""
        if refines := self._refines and 2 * self.steps * self.motion.controls <= _MOST_NOISES:
            self.steps *= 2
        return refines

    @np.errstate(all="ignore")
    def weights(self, x: Array, start: float, end: float, halvings: int = 0) -> Weights:
        surface, routes = self._found(
            x, start, end, max(self._least, self.steps >> halvings), keep=not halvings
        )
        shape, m = self.motion.team.allowed.shape, self.motion.controls
        log, log_error = np.full(math.prod(shape), -np.inf), np.zeros(math.prod(shape))
        push, push_error = np.zeros((2, len(log), m))
        for pair in np.unique(routes.pair):
            self._run.progress("weighing the targets", pair, len(log))
            noise, logs, lost = self._drawn(surface, routes[routes.pair == pair], self.samples)
            if np.isfinite(total := np.logaddexp.reduce(logs, axis=None)):
                shares, pushes = np.exp(logs - total), _pushes(noise, surface.trip)[..., 0, :]
                log[pair], push[pair] = total, np.einsum("rs,rsm->m", shares, pushes)
                if self.samples:
                    # A lost draw hints at a fold of the surface, whose far side is not seen.
                    log_error[pair] = math.hypot(_noisiness(shares[..., None])[0], lost / 2)
                    push_error[pair] = _noisiness(shares[..., None] * (pushes - push[pair]))
                    push_error[pair] += lost / 2 / math.sqrt(end - start)
        everyone = np.arange(shape[0])
        control = self.motion.control(everyone, start, x, push.reshape(*shape, m))
        if not self.samples:
            return Weights(log.reshape(shape), control)
        moved = self.motion.control(everyone, start, x, (push + push_error).reshape(*shape, m))
        return Weights(log.reshape(shape), control, log_error.reshape(shape), abs(moved - control))

    @np.errstate(all="ignore")
    def paths(self, x: Array, start: float, end: float, shares: Array) -> Paths:
        surface, routes = self._found(x, start, end, self.steps, keep=True)
        trip, motion = surface.trip, self.motion
        times = np.linspace(start, end, trip.steps + 1)
        mean, square = np.zeros((2, len(times), *x.shape))
        control, total = np.zeros((len(times), len(x), motion.controls)), np.zeros((len(x), 1))
        for pair in np.intersect1d(routes.pair, np.flatnonzero(shares > 1e-9)):
            member = np.array([pair // shares.shape[1]])
            noise, logs, _ = self._drawn(
                surface, routes[routes.pair == pair], min(self.samples, _PATH_SAMPLES)
            )
            noise, logs = noise[logs > -np.inf], logs[logs > -np.inf]
            weights = shares.flat[pair] * np.exp(logs - np.logaddexp.reduce(logs))
            later = self.flights(trip, member, noise[None], whole=True)[:, 0, :, :-1]
            states = np.concatenate([np.broadcast_to(x[member], later[:1].shape), later])
            pushes = _pushes(noise, trip).swapaxes(0, 1).reshape(len(times) * len(noise), 1, motion.controls)
            controls = motion.control(
                member.repeat(len(pushes)),
                times.repeat(len(noise)),
                states.reshape(-1, motion.states),
                pushes,
            ).reshape(len(times), len(noise), motion.controls)
            for sums, values in ((mean, states), (square, states**2), (control, controls)):
                sums[:, member[0]] += weights @ values
            total[member] += weights.sum()
        return Paths(
            times, mean / total, np.sqrt((square / total - (mean / total) ** 2).clip(0)), control / total
        )

    def _found(self, x: Array, start: float, end: float, steps: int, *, keep: bool) -> tuple[Surface, Routes]:
        """From the last routes; a pair that has none is searched for from many guesses."""
        wanted = np.flatnonzero(self.motion.team.allowed)
        self._fineness = self._fineness or self._needed_steps(x, start, end)
        surface = self._surface(x, start, end, steps)
        routes = self._followed(surface, *self._last) if self._last else None
        if len(missing := wanted if routes is None else np.setdiff1d(wanted, routes.pair)):
            self._run.progress("searching for routes", 0, None)
            rough = self._surface(x, start, end, min(steps, max(_SCOUTING_STEPS, self._least)))
            scouted = distinct(rough.routes(*self._guesses(rough, missing)), _MOST_ROUTES, 2 * _DEPTH)
            pair, noise = scouted.pair, _moved(scouted.noise, rough.trip, surface.trip)
            if routes is not None:
                pair, noise = np.append(pair, routes.pair), np.concatenate([noise, routes.noise])
            routes = distinct(surface.routes(pair, noise), _MOST_ROUTES, _DEPTH)
        assert routes is not None
        self._last = (surface.trip, routes) if keep else self._last
        return surface, routes

    def _surface(self, x: Array, start: float, end: float, steps: int) -> Surface:
        return Surface(self.flights, Trip(x, start, end, steps, -(-self._fineness // steps)))

    def _followed(self, surface: Surface, before: Trip, routes: Routes) -> Routes:
        found = surface.routes(routes.pair, _moved(routes.noise, before, surface.trip))
        return distinct(found, _MOST_ROUTES, _DEPTH)

    def _guesses(self, surface: Surface, pairs: Ints) -> tuple[Ints, Array]:
        """Steady pushes and ramps of many sizes, each with its opposite."""
        ramp = np.linspace(-1, 1, surface.trip.steps)[:, None]
        level, slope = self._rng.standard_normal((2, len(pairs), _GUESSES // 2, 1, self.motion.controls))
        noise = (level + slope * ramp) * np.geomspace(0.3, 10, _GUESSES // 2)[:, None, None]
        return pairs.repeat(_GUESSES), np.concatenate([noise, -noise], axis=1).reshape(
            len(pairs) * _GUESSES, -1
        )

    def _needed_steps(self, x: Array, start: float, end: float) -> int:
        """Until twice as many change nothing much, under a strong noise."""
        noise = 2 * self._rng.standard_normal((len(x), 8, _SCOUTING_STEPS * self.motion.controls))
        timed = any(e.mentions("time") for e in self.motion.expressions)
        substeps, before = 16 if timed else 1, np.array(np.nan)
        while substeps < _MOST_SUBSTEPS:
            ends = self.flights(Trip(x, start, end, _SCOUTING_STEPS, substeps), np.arange(len(x)), noise)
            close = abs(ends - before) <= 1e-3 * ends.std(axis=1, keepdims=True) + 1e-9 * abs(ends)
            if close.mean() > 0.95:
                break
            substeps, before = 2 * substeps, ends
        return _SCOUTING_STEPS * substeps

    def _drawn(self, surface: Surface, routes: Routes, samples: int) -> tuple[Array, Array, float]:
        """For one pair: noises by route and sample, their log weights, and the share of draws that are lost.

        A noise's density under all the routes divides its weight, so nothing is counted twice.
        """
        if not samples:
            return routes.noise[:, None], routes.log_weight[:, None], 0.0
        shares = np.exp(routes.log_weight - np.logaddexp.reduce(routes.log_weight))
        half = max(8, samples // (2 * len(shares)))
        widths = np.sqrt((1 + np.minimum(abs(np.log(routes.curvature)), 1) / 2) / routes.curvature)
        normals = self._rng.standard_normal((len(shares), half, widths.shape[1])) * widths[:, None]
        drawn = routes.noise[:, None] + np.concatenate([normals, -normals], axis=1) @ routes.axes.mT
        noise, action, volume = surface.returned(routes.pair, drawn, routes.normals)
        density = np.full(action.shape, -np.inf)
        for k, width in enumerate(widths):
            along = (noise - routes.noise[k]) @ routes.axes[k]
            mine = volume - ((along / width) ** 2).sum(axis=-1) / 2 - np.log(width).sum()
            rival = np.isfinite(action) & (np.arange(len(shares)) != k)[:, None]
            rival &= ((along / width) ** 2).sum(axis=-1) < len(width) + 12 * math.sqrt(len(width)) + 20
            again = routes.noise[k] + along[rival] @ routes.axes[k].T
            back, there, across = surface.returned(routes.pair[[k]], again[None], routes.normals[[k]])
            same = np.isfinite(there[0]) & (((back[0] - noise[rival]) ** 2).sum(axis=1) < 1e-4)
            mine[rival] += np.where(same, across[0] - volume[rival], -np.inf)
            rival[k] = True
            density = np.logaddexp(density, np.where(rival, mine, -np.inf))
        logs = -action - density - surface.fixed * math.log(2 * math.pi) / 2 - math.log(2 * half)
        return (
            noise,
            np.where(np.isfinite(logs), logs, -np.inf),
            float(shares @ np.isinf(action).mean(axis=1)),
        )


def _noisiness(terms: Array) -> Array:
    """The standard error of a sum over routes and samples, whose second half mirrors the first."""
    twins = np.add(*np.split(np.nan_to_num(terms), 2, axis=1))
    return np.asarray(np.sqrt(twins.var(axis=1).sum(axis=0) * twins.shape[1]))


def _pushes(noise: Array, trip: Trip) -> Array:
    """The noise's rate at each end of each step: (…, steps + 1, controls)."""
    rates = np.nan_to_num(noise).reshape(*noise.shape[:-1], trip.steps, noise.shape[-1] // trip.steps)
    padded = np.pad(rates, [(0, 0)] * (rates.ndim - 2) + [(1, 1), (0, 0)], mode="reflect", reflect_type="odd")
    return np.asarray((padded[..., 1:, :] + padded[..., :-1, :]) / (2 * math.sqrt(trip.step)))


def _moved(noise: Array, before: Trip, after: Trip) -> Array:
    """The same pushes on other steps."""
    if not before.start <= after.start < before.end or after.end != before.end:
        before = before._replace(start=after.start, end=after.end)
    old, new = (trip.start + trip.step * (np.arange(trip.steps) + 0.5) for trip in (before, after))
    mix = np.array([np.interp(new, old, unit) for unit in np.eye(before.steps)]).T
    controls = noise.shape[1] // before.steps
    moved = mix @ noise.reshape(len(noise), before.steps, controls) * math.sqrt(after.step / before.step)
    return moved.reshape(len(noise), after.steps * controls)
