"""The figures that a grid does not hold, from simulating its policy: the terms and the path, with errors."""

import math

import numpy as np

from ocdsl.methods.closed_loop import Runs
from ocdsl.model.expr import Array


def reconciled_terms(
    fine: Runs, rough: Runs, objective: float, error: float
) -> tuple[dict[str, float], dict[str, float]]:
    """Terms that add up to the objective, and their errors. `rough` has a coarser policy and time step."""
    values, others, sampling = (np.array([*v.values()]) for v in (fine.terms, rough.terms, fine.term_errors))
    return reconciled(list(fine.terms), values, np.hypot(sampling, values - others), objective, error)


def reconciled(
    labels: list[str], values: Array, errors: Array, objective: float, error: float
) -> tuple[dict[str, float], dict[str, float]]:
    """Likewise, from simulated terms and their errors."""
    if len(labels) == 1:
        return dict.fromkeys(labels, objective), dict.fromkeys(labels, error)
    # The least certain terms take most of what the simulation's total misses. A constant takes none.
    weights = errors**2 if errors.any() else abs(values) if values.any() else np.ones(len(values))
    shares, gap = weights / weights.sum(), objective - values.sum()
    if math.isfinite(gap):
        values, errors = values + shares * gap, errors + np.sqrt(shares) * (abs(gap) + error)
    return dict(zip(labels, values.tolist(), strict=True)), dict(zip(labels, errors.tolist(), strict=True))


def path_errors(fine: Runs, rough: Runs) -> Array:
    """Of the mean of each flat state and then each control, as a root mean square over time."""
    means, others = (np.hstack([runs.x, runs.u]) for runs in (fine, rough))
    change = means - np.array([np.interp(fine.t, rough.t, column) for column in others.T]).T
    sampling = np.hstack([fine.x_sd, fine.u_sd]) ** 2 / len(fine.costs)
    return np.asarray(np.sqrt((change**2 + sampling).mean(axis=0)))
