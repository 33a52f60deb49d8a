"""How far the bound is from the optimum, by importance sampling around the fitted laws."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ocdsl.derive.expectation import work
from ocdsl.methods.agents.variational.bound import Bound, unfolded
from ocdsl.methods.agents.variational.motion import times
from ocdsl.model.evaluate import Evaluator
from ocdsl.model.expr import Array

_MOST_SAMPLES, _LEAST_SAMPLES, _LEAST_EFFECTIVE = 2**15, 2**10, 100
_MOST_NUMBERS, _MOST_WORK, _MOST_MINIMA = 2**18, 2**24, 4
_WIDENINGS = (0, 0.25, 0.6, 1)  # from a fitted law's spread to the passive one's; a fit is always too narrow


@dataclass(frozen=True, eq=False)
class Sampled:
    value: float  # to compare with the bound's
    error: float
    shift: Array  # the mean one
    shift_error: Array
    effective: float  # samples


def sampled(bound: Bound, shapes: Sequence[Array], seed: int) -> Sampled | None:
    """None if that is not cheap, or if the weights are too uneven to trust."""
    terminal, (parts, width) = bound.scope.terminal, bound.centre.shape
    count = min(_MOST_SAMPLES, _MOST_NUMBERS // (parts * width), _MOST_WORK // max(work(terminal), 1))
    if count < _LEAST_SAMPLES:
        return None
    laws = [
        (plain[..., 0], (1 - share) * plain[..., 1:] + share * np.eye(width))
        for plain in map(unfolded, shapes[:_MOST_MINIMA])
        for share in _WIDENINGS
    ]
    normals = np.random.default_rng(seed).standard_normal((len(laws), count // len(laws), parts, width))
    draws = np.concatenate([shift + times(root, z) for (shift, root), z in zip(laws, normals, strict=True)])
    densities = [
        -(times(np.linalg.inv(root), draws - shift) ** 2).sum(axis=(1, 2)) / 2
        - np.linalg.slogdet(root)[1].sum()
        for shift, root in laws
    ]
    ends = bound.scope.at_end(bound.centre + times(bound.passive.root, draws))
    logs = (
        -Evaluator({**bound.params, **ends})(terminal) / bound.temperature - (draws**2).sum(axis=(1, 2)) / 2
    )
    logs -= np.logaddexp.reduce(densities) - math.log(len(laws))
    if not math.isfinite(top := logs.max()):
        return None
    weights = np.exp(logs - top)
    shares = weights / weights.sum()
    if (effective := 1 / (shares @ shares)) < _LEAST_EFFECTIVE:
        return None
    shift = np.tensordot(shares, draws, 1)
    return Sampled(
        -bound.temperature * (top + math.log(weights.mean())),
        bound.temperature * math.sqrt(max(1 / effective - 1 / len(draws), 0)),
        shift,
        np.sqrt(np.tensordot(shares**2, (draws - shift) ** 2, 1)),
        effective,
    )
