"""The policy that comes with a sampled answer, and what it costs in the closed loop."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from ocdsl.methods.sampling.guide.feedback import route_feedback
from ocdsl.methods.sampling.guide.guide import Guide
from ocdsl.methods.sampling.guide.routes import Unbounded
from ocdsl.methods.sampling.search import Search
from ocdsl.methods.simulation.policies import simulate
from ocdsl.model.model import Model
from ocdsl.results.simulation import Simulation
from ocdsl.results.solution import Solution

_RUNS, _MOST_STEPS = 2000, 1024
_CAUTION = (4, 16, 64)  # times the noise
_TOLERATED = 0.1  # of the objective's scale


def with_policy(model: Model, solution: Solution, search: Search, guide: Guide) -> Solution:
    """A guide may graze a wall, because weights undo its mistakes. Nothing undoes a policy's.

    So while the policy loses much, one that is made for more noise, and keeps further off, is tried too.
    """
    scale = max(search.goal / search.tol, search.temperature)

    def loss(runs: Simulation) -> float:
        lost = runs.violation_fraction + max(runs.cost - search.value, 0) / scale / 2
        return lost if lost >= 0 else float("inf")

    best, setting = None, search.setting
    steps = None if model.endless else min(2 * guide.grid.steps, _MOST_STEPS)
    for candidate in _guides(search, guide):
        feedback = route_feedback(candidate, search.diffusion.controls)
        runs = simulate(
            model,
            feedback,
            _RUNS,
            setting.run.seed,
            steps=steps,
            threads=setting.threads,
            device=setting.device,
        )
        if best and loss(runs) > loss(best[1]) - 0.01 and loss(best[1]) < 0.5:
            break
        best = (feedback, runs) if not best or loss(runs) < loss(best[1]) else best
        if loss(runs) < _TOLERATED or search.diffusion.targets:
            break
    assert best is not None
    feedback, runs = best
    solution = replace(solution, feedback=feedback, diagnostics={**solution.diagnostics, **runs.figures})
    if search.diffusion.shares is None or not solution.sd:
        return solution
    # Under a risk, the weighted paths are those that the controller fears or hopes for, not those it gets.
    return replace(
        solution, t=runs.t, trajectory=runs.trajectory, sd={name: runs.sd[name] for name in solution.sd}
    )


def _guides(search: Search, guide: Guide) -> Iterator[Guide]:
    yield guide
    for factor in _CAUTION if search.diffusion.edged else ():
        setting = replace(guide.setting, params={**guide.setting.params, **search.diffusion.noisier(factor)})
        with suppress(Unbounded):
            yield Guide.found(setting, search.diffusion.terrain, guide.starts, search.first_grid).adapted()
