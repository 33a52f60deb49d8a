"""An estimate in the user's terms."""

import math
from collections.abc import Sequence

import numpy as np

from ocdsl.methods.simulation.estimates import Estimate, standard_error, tail_warning
from ocdsl.methods.simulation.kernel import BROKEN, UNDEFINED
from ocdsl.methods.simulation.loop import Loop
from ocdsl.model.expr import Array
from ocdsl.model.flat import by_name, size
from ocdsl.model.model import Model
from ocdsl.results.simulation import LEVELS, Simulation

_EXAMPLES = 5  # whole runs that a result keeps


@np.errstate(all="ignore")
def summary(loop: Loop, found: Estimate, bias: float, steps: int, notes: Sequence[str] = ()) -> Simulation:
    model, tally, labels = loop.model, found.tally, loop.terms.labels
    runs, fates, any_kept = len(tally.outcomes), tally.outcomes[:, 0], bool(tally.kept.any())
    count, total, squares = np.moveaxis(tally.sums[:, :, 0 if any_kept else 1], -1, 0)
    mean, sd = spread(model, total / count, squares / count)
    chosen = tally.kept[: len(tally.paths)]
    paths = tally.paths[chosen] if chosen.any() else tally.paths
    paths = np.delete(paths, slice(size(model.x), paths.shape[2] - size(model.u)), axis=2)
    measured = tally.quantities[found.counted if found.counted.any() else slice(None)]
    misses = np.sqrt(measured[:, len(loop.terms.quantities) : -1].mean(axis=0))
    costs = np.full(runs, math.inf)
    costs[found.counted] = loop.terms.costs(measured[:, : len(loop.terms.quantities)])[: found.counted.sum()]
    noise = found.noise if runs > 1 or not loop.random else math.nan
    return Simulation(
        cost=loop.sign * found.cost + 0.0 if labels else math.nan,
        error=math.hypot(noise, bias) if labels else math.nan,
        terms=dict(zip(labels, (loop.sign * found.shares.mean(axis=0) + 0.0).tolist(), strict=True)),
        term_errors=dict(zip(labels, np.hypot(standard_error(found.shares), bias).tolist(), strict=True)),
        costs=loop.sign * costs if labels else np.empty(0),
        violation_fraction=float((fates == BROKEN).mean()),
        misses=dict(zip(loop.targets, misses.tolist(), strict=True)),
        t=tally.times,
        trajectory=mean,
        sd=sd,
        fan=_named(model, np.quantile(paths, LEVELS, axis=0).swapaxes(0, 1)),
        examples=_named(model, paths[:_EXAMPLES].swapaxes(0, 1)),
        runs=runs,
        states=tuple(state.name for state in model.states),
        discrete=model.time.discrete,
        diagnostics={
            "steps": steps,
            "nan_runs": int((fates == UNDEFINED).sum()),
        }
        | ({"standard_error": noise} if labels else {})
        | ({"step_bias": bias} if labels and bias else {})
        | ({"stopped_fraction": 1 - tally.running} if model.stop else {}),
        notes=tuple(
            filter(None, [*_remarks(fates, any_kept, loop.random), tail_warning(found.moments, runs), *notes])
        ),
    )


def _remarks(fates: Array, any_kept: bool, random: bool) -> list[str]:
    notes = []
    if lost := int((fates == UNDEFINED).sum()):
        notes.append(f"{lost:,} of {len(fates):,} runs came to NaN or overflowed, and are left out.")
    if (fates == BROKEN).any():
        notes.append(
            "A run that breaks a constraint costs infinity. The figures are those of the "
            + ("others, so the cost is no bound on the optimum." if any_kept else "runs as they went on.")
        )
    if random and len(fates) == 1:
        notes.append("One run shows nothing of the cost's spread.")
    return notes


def _named(model: Model, flat: Array) -> dict[str, Array]:
    return by_name([*model.x, *model.u], flat)


def spread(model: Model, means: Array, squares: Array) -> tuple[dict[str, Array], dict[str, Array]]:
    """Means and standard deviations from the moments of a record. Those of a periodic state are circular."""
    variances = squares - means**2
    sds = np.sqrt(np.where(variances > 1e-14 * squares, variances, 0))
    count = size(model.x)
    angles = slice(count, means.shape[1] - size(model.u))
    mean, sd = (_named(model, np.delete(values, angles, axis=1)) for values in (means, sds))
    for state in (state for state in model.states if state.boundary == "periodic"):
        both = means[:, count : count + 2 * state.symbol.size].reshape(-1, 2, *state.shape)
        count += 2 * state.symbol.size
        low, high = model.value(state.set.lower), model.value(state.set.upper)
        radian, cosine, sine = (high - low) / math.tau, both[:, 0], both[:, 1]
        mean[state.name] = low + radian * (np.arctan2(sine, cosine) % math.tau)
        sd[state.name] = radian * np.sqrt(abs(np.log(np.minimum(cosine**2 + sine**2 + 1e-14, 1))))
    return mean, sd
