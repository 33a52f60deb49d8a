"""Exact methods for discrete time. A file becomes a sparse `Mdp`, with no matrix written by hand."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any, Literal, cast

from ocdsl.methods.method import Method, Run, option
from ocdsl.model.model import REAL_LAWS, Distribution, Model

if TYPE_CHECKING:
    from ocdsl.results.solution import Solution


@dataclass(frozen=True)
class DpOptions:
    tol: float | None = option(
        None, "the error to reach, relative to the objective; 1e-6, or 1e-3 on a grid, if left out", above=0
    )
    points: int | None = option(
        None, "of each real state's grid; refined until tol is met if left out", least=3
    )
    threads: int | None = option(None, "how many threads; one for each core if left out", least=1)


def on_grid(model: Model) -> bool:
    """Whether a discrete-time problem has anything that takes real values."""
    laws = [*(noise.law for noise in model.noises), *(state.start for state in model.states)]
    return model.time.discrete and (
        any(quantity.set.real for quantity in (*model.states, *model.controls))
        or any(isinstance(law, Distribution) and law.name in REAL_LAWS for law in laws)
    )


def _backwards(model: Model) -> Any:
    """The module that does the induction."""
    # A count with no upper end has no table, but what it reaches can be listed, as beliefs are.
    ends = [model.value(end) for s in model.states if s.set.integer for end in (s.set.lower, s.set.upper)]
    listed = model.unknowns or (not on_grid(model) and any(math.isinf(abs(end).max()) for end in ends))
    name = "belief" if listed else "discrete.gridded" if on_grid(model) else "discrete.induction"
    return import_module(f"ocdsl.methods.{name}")


def _fit(model: Model) -> object:
    return _backwards(model).fit(model)


def _solve(model: Model, options: DpOptions, run: Run) -> Solution:
    return cast("Solution", _backwards(model).solve(model, options, run))


DP = Method("dp", "discrete time with a finite horizon, by backward induction", DpOptions, _fit, _solve)


@dataclass(frozen=True)
class IterationOptions(DpOptions):
    iterations: int | None = option(None, "the most iterations", least=1)


def _fit_steady(model: Model) -> object:
    if on_grid(model):
        from ocdsl.methods.discrete.gridded import fit_endless

        return fit_endless(model)
    from ocdsl.methods.discrete.stage import steady

    return steady(model)


def _iterate(model: Model, options: IterationOptions, run: Run, *, evaluates: bool) -> Solution:
    if on_grid(model):
        from ocdsl.methods.discrete.gridded import solve_endless

        return solve_endless(model, options, run, evaluates=evaluates)
    from ocdsl.methods.discrete.iteration import solve

    return solve(model, options, run, evaluates=evaluates)


POLICY_ITERATION = Method(
    "policy_iteration",
    "discrete time with no end",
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


@dataclass(frozen=True)
class KlOptions(IterationOptions):
    inference: Literal["exact", "bp", "mean_field"] | None = option(
        None, "over independent parts: exact, bp or mean_field; exact where that is affordable if left out"
    )


def _fit_kl(model: Model) -> object:
    from ocdsl.methods.discrete.kl.route import route

    return route(model)


def _solve_kl(model: Model, options: KlOptions, run: Run) -> Solution:
    from ocdsl.methods.discrete.kl.choice import Choice

    jointly = options.inference is None and isinstance(_fit_kl(model), Choice)
    module = import_module(f"ocdsl.methods.{'discrete.kl' if jointly else 'agents.factored'}.solve")
    return cast("Solution", module.solve(model, options, run))


KL = Method("kl", "choosing the law of a noise, at a price", KlOptions, _fit_kl, _solve_kl)
