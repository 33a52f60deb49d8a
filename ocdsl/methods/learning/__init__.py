"""Tabular learning from experience. The learner sees the model only through the steps that it samples."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from ocdsl.methods.method import Method, Run, option

if TYPE_CHECKING:
    from ocdsl.model.model import Model
    from ocdsl.results.solution import Solution


@dataclass(frozen=True)
class LearningOptions:
    episodes: int | None = option(None, "how many episodes from the start a run has", least=1)
    steps: int | None = option(
        None, "how many steps a run has; with neither, more until the policy is optimal", least=1
    )
    runs: int = option(8, "how many runs, each with a seed of its own", least=1)
    exploration: Literal["epsilon_greedy", "optimistic", "exploring_starts"] | None = option(
        None, "epsilon_greedy, optimistic or exploring_starts; the last, unless `episodes` is given"
    )
    epsilon: float | None = option(None, "the chance of a random control", least=0)
    length: int | None = option(None, "the steps after which an episode is cut off", least=1)
    discount: float | None = option(None, "the discount to learn with; the problem's if left out", above=0)
    checkpoints: int | None = option(None, "how often in a run the policy is evaluated exactly", least=1)
    threads: int | None = option(None, "how many threads; one for each core if left out", least=1)


@dataclass(frozen=True)
class StepOptions(LearningOptions):
    alpha: float | None = option(None, "the step size; it falls from 1 if left out", above=0)
    decay: float | None = option(None, "the step size is alpha*decay/(decay + earlier updates)", above=0)


@dataclass(frozen=True)
class TdOptions(StepOptions):
    lambda_: float = option(0.5, "how slowly the traces fade, from 0 to 1; `lambda_` in Python", least=0)


@dataclass(frozen=True)
class ActorCriticOptions(StepOptions):
    beta: float = option(0.2, "the actor's step size, for an error of the usual size", above=0)


@dataclass(frozen=True)
class DynaOptions(StepOptions):
    planning: int = option(10, "backups from the learned model after each step", least=0)


@dataclass(frozen=True)
class SweepingOptions(LearningOptions):
    planning: int = option(10, "after each step, backups go on until there have been this many", least=1)


def _fit(name: str, model: Model) -> object:
    from ocdsl.methods.learning.world import fit

    return fit(model, averages=name not in ("monte_carlo", "prioritized_sweeping"))


def _solve(name: str, model: Model, options: LearningOptions, run: Run) -> Solution:
    from ocdsl.methods.learning.solve import solve

    return solve(name, model, options, run)


def _learner(name: str, how: str, options: type[LearningOptions], *, predicts: bool = False) -> Method[Any]:
    return Method(
        name,
        f"finite problems, by learning {how}",
        options,
        partial(_fit, name),
        partial(_solve, name),
        warm_starts=predicts,
        random=True,
        figure="policy's cost",
    )


LEARNERS: tuple[Method[Any], ...] = (
    _learner("monte_carlo", "from the returns of whole episodes", StepOptions, predicts=True),
    _learner("td", "from temporal differences: TD(λ) and SARSA(λ)", TdOptions, predicts=True),
    _learner("actor_critic", "a random policy beside its values", ActorCriticOptions),
    _learner("q_learning", "the optimal values of controls", StepOptions),
    _learner("dyna", "a model, and replaying it at random", DynaOptions),
    _learner("prioritized_sweeping", "a model, and backing up the largest changes first", SweepingOptions),
)
