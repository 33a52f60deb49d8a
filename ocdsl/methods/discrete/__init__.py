"""Exact methods for discrete time. A file becomes a sparse `Mdp`, with no matrix written by hand."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from ocdsl.methods.method import Method, Run, option

if TYPE_CHECKING:
    from ocdsl.model.model import Model
    from ocdsl.results.solution import Solution


@dataclass(frozen=True)
class DpOptions:
    threads: int | None = option(None, "how many threads; one for each core if left out", least=1)


def _fit(model: Model) -> object:
    from ocdsl.methods.discrete.induction import fit

    return fit(model)


def _solve(model: Model, options: DpOptions, run: Run) -> Solution:
    from ocdsl.methods.discrete.induction import solve

    return solve(model, options, run)


DP = Method("dp", "discrete time with a finite horizon, by backward induction", DpOptions, _fit, _solve)


@dataclass(frozen=True)
class IterationOptions:
    tol: float | None = option(
        None, "the bound to reach, relative to the objective; 1e-6 if left out", above=0
    )
    iterations: int | None = option(None, "the most iterations", least=1)
    threads: int | None = option(
        None, "how many threads build the model; one for each core if left out", least=1
    )


def _fit_steady(model: Model) -> object:
    from ocdsl.methods.discrete.stage import steady

    return steady(model)


def _iterate(model: Model, options: IterationOptions, run: Run, *, evaluates: bool) -> Solution:
    from ocdsl.methods.discrete.iteration import solve

    return solve(model, options, run, evaluates=evaluates)


POLICY_ITERATION = Method(
    "policy_iteration",
    "finite problems with no end of time",
    IterationOptions,
    _fit_steady,
    partial(_iterate, evaluates=True),
)
VALUE_ITERATION = replace(
    POLICY_ITERATION,
    name="value_iteration",
    summary="the same, by sweeps",
    solve=partial(_iterate, evaluates=False),
)
