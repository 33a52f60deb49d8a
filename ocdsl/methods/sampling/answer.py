"""What a finished search has found, as a Solution."""

from typing import Any

import numpy as np

from ocdsl.derive.structure import Feature, features
from ocdsl.methods.sampling.diffusion import Diffusion
from ocdsl.methods.sampling.samplers import starts
from ocdsl.methods.sampling.search import Search
from ocdsl.model.expr import Array
from ocdsl.model.flat import by_name, size
from ocdsl.results.solution import Solution

_FAN, _MOST_FANNED = 64, 16  # paths that are kept to be drawn; states


def _meanings(search: Search) -> list[str]:
    notes = []
    if search.diffusion.targets and search.model.controls:
        notes.append(
            "An exact target has no finite cost under noise. The objective is -λ log of the sum, over the "
            "targets, of the uncontrolled density there times exp(-cost/λ)."
        )
    if search.guide and search.guide.router and search.guide.router.doubtful:
        notes.append(
            "The cost has many local minima. This is the best that many starts found; a better one may exist."
        )
    if Feature.RANDOM_START in features(search.model):
        notes.append("The start is random, so the control at the start is its mean over the starts.")
    return notes


def solution_of(search: Search, notes: list[str]) -> Solution:
    model, estimate, times = search.model, search.estimate, search.sampler.rollouts.times
    means, squares = estimate["records"].reshape(2, len(times) - 1, -1)
    observed = len(estimate["start"])
    t, mean, sd = mean_path(
        search.diffusion,
        times,
        np.vstack([estimate["start"], means[:, :observed]]),
        np.vstack([estimate["start squared"], squares[:, :observed]]),
    )
    controls = means[:, observed : observed + size(model.u)] / np.diff(times)[:, None]
    controls = np.vstack([estimate["control"], controls[1:], controls[-1]])
    return Solution(
        objective=search.value,
        error=search.error,
        t=t,
        trajectory=mean | by_name(model.u, controls),
        control=by_name(model.u, estimate["control"]),
        control_error=by_name(model.u, search.control_error),
        terms=terms(search, search.costs, search.value),
        sd=sd,
        diagnostics={
            **({"lambda": search.diffusion.noisiness} if model.controls else {}),
            "samples": estimate.paths,
            "steps": search.grid.steps,
            "routes": len(search.sampler.rollouts.mixture.shares) - 1,
            "ess_fraction": float(estimate["ess fraction"]),
            "standard_error": search.standard_error,
            "step_bias": search.bias,
            "nan_paths": estimate.undefined,
        },
        notes=(*notes, *_meanings(search)),
        sketch=_fan(search),
    )


def _fan(search: Search) -> dict[str, Any]:
    """A few of the paths, for the states that are single numbers, with each path's action."""
    model, rollouts, seed = search.diffusion.step.model, search.sampler.rollouts, search.setting.run.seed
    if all(x.shape for x in model.x) or size(model.x) > _MOST_FANNED:
        return {}
    points = starts(search.model, seed, _FAN if Feature.RANDOM_START in features(search.model) else 1)
    records, actions, _ = rollouts.traces(points, 0, _FAN // len(points), seed, 1)
    first = np.broadcast_to(points[:, : size(model.x)], (_FAN, size(model.x)))
    shown = rollouts.times >= model.value(model.time.start)
    flat = np.concatenate([first[None], records[:, :, : size(model.x)].swapaxes(0, 1)])[shown]
    paths = {name: values for name, values in by_name(model.x, flat).items() if values.ndim == 2}
    return {"t": rollouts.times[shown], "paths": paths, "actions": actions}


def mean_path(
    built: Diffusion, times: Array, means: Array, squares: Array
) -> tuple[Array, dict[str, Array], dict[str, Array]]:
    """The times, and each state's mean and standard deviation; those of a periodic one are circular."""
    model = built.step.model
    shown = times >= model.value(model.time.start)  # not the opening, in which an uncertain start is drawn
    means, squares = means[shown], squares[shown]
    count = size(model.x)
    mean = by_name(model.x, means[:, :count])
    sd = by_name(model.x, np.sqrt(np.maximum(squares - means**2, 0))[:, :count])
    for state in model.states:
        if state.boundary == "periodic":
            both = means[:, count : count + 2 * state.symbol.size].reshape(-1, 2, *state.shape)
            count += 2 * state.symbol.size
            low, high = model.value(state.set.lower), model.value(state.set.upper)
            radian, cosine, sine = (high - low) / (2 * np.pi), both[:, 0], both[:, 1]
            mean[state.name] = low + radian * (np.arctan2(sine, cosine) % (2 * np.pi))
            sd[state.name] = radian * np.sqrt(abs(np.log(np.minimum(cosine**2 + sine**2, 1))))
    return times[shown], mean, sd


def terms(search: Search, costs: Array, value: float) -> dict[str, float]:
    """`costs` leave out the control. Only its whole cost is known, so the terms that share it are joined."""
    if not search.model.controls:
        return {term.label: value for term in search.model.objective.terms} if search.model.objective else {}
    assert search.model.objective is not None
    plain: dict[str, float] = {}
    controlled = []
    if (shares := search.diffusion.shares) is not None:
        constants = search.diffusion.constants * (np.array(shares) == 0)
        costs = constants + np.array(shares) * (value - constants.sum())
    for term, cost in zip(search.model.objective.terms, costs, strict=True):
        if term.value.mentions("control"):
            controlled.append(term.label)
        else:
            plain[term.label] = plain.get(term.label, 0) + float(cost)
    return {" + ".join(controlled): value - sum(plain.values())} | plain
