"""Smooth random pushes for the search to start from. Each is a table of normals, by step and by noise."""

import numpy as np

from ocdsl.model.expr import Array

_REACH = 3000  # the longest push that is tried, in standard deviations


def scouting_pushes(rng: np.random.Generator, times: Array, finish: Array, noises: int, each: int) -> Array:
    """In groups of `each`, of growing length. Each push ends at its `finish`."""
    count = len(finish)
    pairs = -(-count // (2 * each))
    mix = rng.standard_normal((count, 5, noises))
    mix[:, 1:] *= rng.choice([0, 0.5, 2], (count, 1, 1)) / np.arange(1, 5)[:, None]
    # Neighbouring groups push to opposite sides of a plane, so that neither side crowds the other out.
    planes = np.repeat(rng.standard_normal((pairs, noises)), 2 * each, axis=0)[:count]
    sides = np.sign((mix[:, 0] * planes).sum(axis=1)) * (-1.0) ** (np.arange(count) // each)
    levels = (np.arange(count) // (2 * each) + rng.random(count)) / pairs
    return np.asarray(_waves(times, finish, mix) * (0.7 * _REACH**levels * sides)[:, None, None])


def varied_pushes(rng: np.random.Generator, times: Array, parents: Array) -> Array:
    """At most about as long as the parents, with quicker waves in them. Some begin as their parents do."""
    count, steps, noises = parents.shape
    mix = (
        rng.standard_normal((count, 24, noises))
        * (np.arange(24) < rng.choice([3, 4, 6, 12, 24], (count, 1)))[..., None]
    )
    finish = times[0] + (times[-1] - times[0]) * np.minimum(rng.uniform(0.3, 2, count), 1)
    lengths = np.linalg.norm(parents, axis=(1, 2)).clip(1) * 2 ** rng.uniform(-2, 0.4, count)
    kept = np.arange(steps) < rng.uniform(-1.5, 0.5, (count, 1)) * steps
    return np.where(kept[..., None], parents, _waves(times, finish, mix) * lengths[:, None, None])


def _waves(times: Array, finish: Array, mix: Array) -> Array:
    """Sums of cosines, of length 1."""
    phases = ((times[1:] + times[:-1]) / 2 - times[0]) / (finish - times[0])[:, None]
    waves = np.cos(np.pi * phases[..., None] * np.arange(mix.shape[1])) * (phases < 1)[..., None]
    pushes = waves @ mix * np.sqrt(np.diff(times))[:, None]
    return np.asarray(pushes / np.linalg.norm(pushes, axis=(1, 2), keepdims=True).clip(1e-300))
