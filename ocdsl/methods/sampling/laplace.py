"""`laplace`: at low noise, J is about the least cost of a path with no noise (Kappen 2005)."""

from dataclasses import replace

import numpy as np

from ocdsl.methods.method import Run
from ocdsl.methods.sampling import LaplaceOptions, Options
from ocdsl.methods.sampling.answer import terms
from ocdsl.methods.sampling.checks import checked, searched
from ocdsl.methods.sampling.diffusion import diffusion
from ocdsl.methods.sampling.guide.descent import Paths
from ocdsl.methods.sampling.guide.guide import Guide
from ocdsl.methods.sampling.guide.routes import Router, distinct, weighty
from ocdsl.methods.sampling.policy import with_policy
from ocdsl.methods.sampling.process import clock
from ocdsl.methods.sampling.samplers import starts
from ocdsl.methods.sampling.search import Search
from ocdsl.model.evaluate import Evaluator
from ocdsl.model.expr import Array
from ocdsl.model.flat import by_name, flatten, unflatten
from ocdsl.model.functionals import split
from ocdsl.model.graph import substitute
from ocdsl.model.model import Model
from ocdsl.results.solution import Solution, SolveError

_STEPS, _CHECK_SAMPLES = 512, 4096
_SOFTNESS = 2.0**-13  # at which a spring counts as a wall


def solve(model: Model, options: LaplaceOptions, run: Run) -> Solution:
    # The sampler shows how far the approximation is off. Its seed is fixed, so that the answer is too.
    check = Options(samples=_CHECK_SAMPLES, threads=options.threads)
    search = searched(diffusion(model), check, replace(run, seed=0))
    plain, setting, start = search.model, search.setting, starts(search.model, 0, 1)
    at = plain.at({plain.time.symbol: search.start, **unflatten(plain.x, start[0])})
    if plain.stop and at(plain.stop.condition):
        return checked(search)
    first = search.first_grid
    grid = first.finer(-(-(options.steps or _STEPS) // first.steps))
    scouting = Router(search.diffusion.terrain, setting.params, start[0], first.times, options.threads)
    router, halved = scouting.on(grid.times), scouting.on(grid.times[::2])
    soft = distinct(router.refined(scouting.search(), first.times))
    if not len(soft) or soft.figure("breach").min() > 0:
        raise SolveError("infeasible", "no path without noise was found that keeps to the constraints")
    routes = router.timed(router.sharpened(soft, _SOFTNESS))
    minima = (routes.figure("damping") == 0) | (weighty(routes) & (routes.figure("settled") == 0))
    routes = routes[minima] if minima.any() else routes
    # Halving the step halves its bias. A time of stopping has an error of its own, which does not halve.
    fine = routes.figure("action")
    coarse = halved.refined(routes, grid.times).figure("action")
    smooth = ~np.isnan(coarse) & (abs(fine - coarse) < 0.05 * abs(fine)) & (plain.stop is None)
    actions = np.where(smooth, 2 * fine - coarse, fine)
    best, odds = int(actions.argmin()), np.exp(actions.min() - actions)
    assert plain.objective is not None
    parts = split(plain.objective.value)
    costs = search.diffusion.temperature * actions + float(at(parts.constant + parts.initial))

    along = [_along(search, router, routes[[k]]) for k in range(len(routes))]
    controls = [flatten(path, search.diffusion.controls) for path in along]
    control = np.average([u[0] for u in controls], axis=0, weights=odds)
    guide = Guide.along(setting, start, grid, router, soft).tried()
    solution = with_policy(
        model,
        Solution(
            objective=costs[best],
            error=abs(costs[best] - search.value) + search.error,
            t=grid.times[: len(controls[best])],
            trajectory={x.name: along[best](x) for x in plain.x} | by_name(plain.u, controls[best]),
            control=by_name(plain.u, control),
            control_error=by_name(plain.u, abs(control - search.estimate["control"]) + search.control_error),
            terms=terms(search, _term_costs(search, along[best]), costs[best]),
            diagnostics={
                "lambda": search.diffusion.noisiness,
                "steps": grid.steps,
                "route_costs": costs[np.argsort(actions)],
                "route_shares": np.sort(odds)[::-1] / odds.sum(),
                "sampled_objective": search.value,
            },
            notes=("This is the best cost without noise. The error is its distance from a sampled value.",),
        ),
        search,
        guide,
    )
    if search.estimate.collapsed:
        raise SolveError("weights collapsed", "sampling around the routes cannot check them", solution)
    return solution


def _along(search: Search, router: Router, route: Paths) -> Evaluator:
    """At each time of one route, up to its end. The last has the control of the one before."""
    process, times = search.setting.process, router.times
    count = int(np.searchsorted(times, router.finish(route)[0] * (1 - 1e-12)))
    steps = np.arange(count + 1).clip(max=count - 1)
    point = clock(process.time, times[steps], times[steps + 1]) | {process.time: times[: count + 1]}
    point |= unflatten(process.states, route.centres[0, : count + 1])
    return Evaluator(
        {**search.setting.params, **point, **unflatten(process.normals, route.offsets[0, steps])}
    )


def _term_costs(search: Search, along: Evaluator) -> Array:
    model, costs = search.model, []
    assert model.objective is not None
    t = along(model.time.symbol)
    for term in model.objective.terms:
        parts = split(substitute(term.value, dict(zip(model.u, search.diffusion.passive, strict=True))))
        marks = [along(charge)[t == model.value(when)].sum() for when, charge in parts.waypoints.items()]
        ends = along(parts.initial + parts.constant)[0] + along(parts.terminal)[-1]
        costs.append(np.trapezoid(along(parts.running), t) + ends + sum(marks))
    return np.array(costs)
