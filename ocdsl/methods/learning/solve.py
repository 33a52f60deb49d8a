"""Learning in several runs, and the best run's policy as a Solution."""

from dataclasses import replace
from typing import Any

import numpy as np

from ocdsl.methods.discrete import DP, POLICY_ITERATION
from ocdsl.methods.discrete.answer import best_start, solution
from ocdsl.methods.discrete.tabulation import Tabulator
from ocdsl.methods.learning import LearningOptions, settings
from ocdsl.methods.learning.judge import Judge
from ocdsl.methods.learning.rules import Rule
from ocdsl.methods.learning.runs import Learned, Trainer, bins, marks
from ocdsl.methods.learning.world import World, fit, times_of
from ocdsl.methods.method import Method, Run
from ocdsl.model.errors import ProblemError
from ocdsl.model.expr import Array
from ocdsl.model.model import Model
from ocdsl.results.solution import Solution, SolveError

_MOST_CHECKPOINTS, _JUDGED, _OVERHEAD = 20, 50_000, 250  # the last two in states: of all evaluations, of one
_MOST_KEPT = 10**8  # entries of all the policies


def solve(name: str, model: Model, options: LearningOptions, run: Run) -> Solution:
    settings.check(options)
    built = fit(model)
    tabulator = Tabulator(built, options.threads, run, 1 if built.discount else len(times_of(model)))
    world = World.of(tabulator)
    if world.mdp.cost.min(initial=0) == -np.inf:
        raise SolveError("unbounded", "some step has an infinite gain, which cannot be learned")
    judge = Judge(world, run)
    if not np.isfinite(optimum := judge.optimum):
        exact: Method[Any] = POLICY_ITERATION if model.endless else DP
        exact.solve(model, exact.options(), run)  # raises, with the reason
    if run.start is not None:
        world = _following(world, run.start)
        if (judge := Judge(world, run)).optimum == np.inf:
            raise SolveError("infinite", "the given policy may never stop, so its total has no limit")
    trainer, settled = Trainer(world, optimistic=options.exploration == "optimistic"), 0
    checkpoints = _checkpoints(world, options)
    for rule in settings.attempts(name, world, options):
        runs = trainer.train(rule, options.runs, checkpoints, options.threads, run)
        gaps = [judge.gaps(each.policies[-1]) for each in runs]
        best, optimal = min(range(len(runs)), key=gaps.__getitem__), sum(gap == 0 for gap, _ in gaps)
        # States that the best path avoids get one more attempt.
        settled = settled + 1 if 2 * optimal > len(runs) else 0
        if settled >= (2 if gaps[best][1] else 1):
            break
    chosen = runs[best]
    if judge.objective(judge(chosen.policies[-1]).values) == np.inf:
        message = "no run has learned a policy that surely stops; give more `steps` or `episodes`"
        raise SolveError("not converged", message)
    curves = _curves(world, judge, rule, runs)
    estimates = np.array([judge.objective(each.estimates) for each in runs])
    figures = {
        "optimum": optimum,
        "mean_objective": float(curves["objective"][:, -1].mean()),
        "estimate": float(estimates.mean()),
        **({"estimate_error": float(estimates.std(ddof=1) / len(runs) ** 0.5)} if runs[1:] else {}),
        "runs": len(runs),
        **({"optimal_runs": optimal} if settings.has_choice(world) else {}),
        **{count: int(chosen.clocks[count][-1]) for count in ("episodes", "steps", "backups")},
        "learning": curves,
    }
    answer = solution(tabulator, replace(judge.plan(chosen.policies[-1], tabulator), diagnostics=figures))
    table = {column: values for column, values in answer.table.items() if column != "(ties)"}
    if table:
        table["(estimate)"] = judge.by_time(chosen.estimates).ravel()[: len(table["(value)"])]
    return replace(answer, table=table, notes=(_verdict(world, gaps[best][0]), *answer.notes))


def _following(world: World, given: Solution) -> World:
    if given.states != (names := tuple(state.name for state in world.stage.model.states)):
        raise ProblemError(
            f"the given policy is for the states {', '.join(given.states)}, not {', '.join(names)}"
        )
    world = world.following(given)
    if best_start(world.stage, np.where(np.diff(world.mdp.first), 0, np.inf))[2] == np.inf:
        raise SolveError(
            "infeasible", "from the start, the given policy may take a control that is not allowed"
        )
    return world


def _checkpoints(world: World, options: LearningOptions) -> int:
    affordable = _JUDGED // (options.runs * (world.mdp.size + _OVERHEAD))
    count = options.checkpoints or min(max(affordable, 1), _MOST_CHECKPOINTS)
    if (entries := count * options.runs * world.mdp.size) > _MOST_KEPT:
        raise ProblemError(
            f"the policies of all runs and checkpoints would need {entries / 6e7:.3g} GB; give fewer of them"
        )
    return count


def _curves(world: World, judge: Judge, rule: Rule, runs: list[Learned]) -> dict[str, Array]:
    """A row a run."""
    logs, clocks = np.stack([each.bins for each in runs]), np.stack([each.clocks for each in runs])
    with np.errstate(invalid="ignore"):
        cost = logs["cost"] / logs["steps" if world.averages else "episodes"]
        length = logs["steps"] / logs["episodes"]
    return {
        "episode" if rule.episodes else "step": np.array(bins(rule), float),
        "cost": cost + world.constant * world.averages,
        "length": length,
        "checkpoint": np.array(marks(rule, clocks.shape[1]), float),
        "objective": np.array([[judge.objective(judge(p).values) for p in each.policies] for each in runs]),
        **{count: clocks[count].astype(float) for count in ("steps", "backups")},
    }


def _verdict(world: World, gap: float) -> str:
    if not settings.has_choice(world):
        return "There is nothing to choose. The objective is exact, and `estimate` is what was learned."
    how = f"misses the optimum by {gap:.3g}; more `steps` may close that" if gap else "is optimal"
    return f"The objective is the exact value of the best run's policy, which {how}."
