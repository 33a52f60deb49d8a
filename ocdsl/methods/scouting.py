"""The best constant control, out of many of all sizes: it finds rewards that a local search never sees."""

import numpy as np

from ocdsl.methods.closed_loop import Policy, control_bounds, simulate
from ocdsl.model.flat import size
from ocdsl.model.model import Model

_TRIALS, _ENTRIES = 2000, 20_000
_STEPS = 24


def best_constant(model: Model) -> Policy | None:
    """By its cost without the noise. None if no trial keeps to the constraints."""
    count = size(model.u)
    if not count or not all(control.set.real for control in model.controls):
        return None
    trials = int(np.clip(_ENTRIES // (size(model.x) + count), 16, _TRIALS))
    rng = np.random.default_rng(0)
    pushes = rng.standard_normal((trials, count)) * 10 ** rng.uniform(-3, 3, (trials, 1))
    pushes = np.clip(pushes, *control_bounds(model))
    costs = np.nan_to_num(
        simulate(model, lambda t, x: pushes, trials, _STEPS, 0, quiet=True, glance=True).costs,
        nan=np.inf,
        posinf=np.inf,
    )
    best = pushes[costs.argmin()]
    return (lambda t, x: np.tile(best, (len(t), 1))) if np.isfinite(costs.min()) else None
