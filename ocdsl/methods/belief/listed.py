"""Finite controls and noises: choosing how to list the beliefs, and merging the arms that are alike."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from ocdsl.derive.belief import Belief, believing
from ocdsl.derive.belief.counts import betas_of, prior, without_sunk
from ocdsl.derive.belief.evidence import seen_noises
from ocdsl.derive.belief.rewriting import mentions
from ocdsl.derive.belief.symmetry import MOST_CASES, Exchange, exchanges
from ocdsl.derive.structure import cost
from ocdsl.methods.belief.answer import solution
from ocdsl.methods.belief.bandit import MOST_ARMS, Arms, Bandit
from ocdsl.methods.belief.reachable import Reachable
from ocdsl.methods.belief.stepper import Stepper
from ocdsl.methods.belief.tail import tail
from ocdsl.methods.discrete import DpOptions
from ocdsl.methods.method import Run
from ocdsl.model.calculus import degree
from ocdsl.model.expr import Expr
from ocdsl.model.flat import flatten, size, unflatten
from ocdsl.model.graph import ZERO
from ocdsl.model.model import Model
from ocdsl.results.beliefs import Integers, Swaps
from ocdsl.results.solution import Solution

_USUAL_TOL = 1e-6
_FEW = 20_000  # beliefs; so few are listed one by one, which gives a table of them


@lru_cache(maxsize=8)
def solver(model: Model) -> tuple[Stepper, Swaps, Bandit | Reachable]:
    belief, model = believing(model), without_sunk(model)[0]
    stepper = Stepper(belief.model, belief.premises)
    apart = bool(model.unknowns) and belief.held.keys() == {u.symbol for u in model.unknowns}
    alike = exchanges(model, stepper.controls) if apart else []
    swaps = _swaps(belief, alike, len(stepper.controls))
    if arms := _arms(model, belief, stepper, swaps):
        bandit = Bandit(stepper, swaps, arms)
        if bandit.beliefs > _FEW:
            return stepper, swaps, bandit
    return stepper, swaps, Reachable(stepper, swaps, tail(model) if model.endless else (0, 0))


def solve(model: Model, options: DpOptions, run: Run) -> Solution:
    (stepper, swaps, found), tol = solver(model), options.tol or _USUAL_TOL
    plan = found(tol, options.tol is not None, run.progress)
    counted = {"beliefs": plan.beliefs, "merged_arms": len(swaps.columns)}
    figures = counted if model.unknowns else {"states": plan.beliefs}
    return solution(stepper, plan, tol, figures, strict=options.tol is not None)


def _columns(belief: Belief) -> dict[Expr, Integers]:
    """Where each state's elements lie in the flat state."""
    places = unflatten(belief.model.x, np.arange(size(belief.model.x)))
    return {name: columns.astype(np.int64) for name, columns in places.items()}


def _swaps(belief: Belief, alike: Sequence[Exchange], controls: int) -> Swaps:
    places, width = _columns(belief), size(belief.model.x)
    columns, labels = np.tile(np.arange(width), (len(alike), 1)), np.full((len(alike), 3), -1)
    for k, exchange in enumerate(alike):
        for (first, *here), (second, *there) in exchange.parts:
            for a, b in zip(belief.held.get(first, [first]), belief.held.get(second, [second]), strict=True):
                if a in places:
                    ours, theirs = places[a][*here], places[b][*there]
                    columns[k, ours], columns[k, theirs] = theirs, ours
        if exchange.label:
            labels[k] = places[exchange.label], *(arm + 1 for arm in exchange.arms)
    return Swaps(columns, labels, np.array([e.controls for e in alike], np.int64).reshape(-1, controls))


def _arms(model: Model, belief: Belief, stepper: Stepper, swaps: Swaps) -> Arms | None:
    """If counts are the only states, a step tries at most one arm, and its cost is linear in the means."""
    names, parts, width = [u.symbol for u in model.unknowns], cost(model), len(stepper.controls)
    if model.states or model.stop or len(betas_of(model)) < len(names):
        return None
    seen, running = seen_noises(model, names), cost(belief.model).running
    laws = [a for noise in model.noises if noise not in seen for a in noise.law.arguments]
    kept = running.symbols & {*belief.model.x}  # the counts, if the cost holds an unknown
    if (
        [(noise.law.name in ("bernoulli", "choice"), noise.symbol.size) for noise in seen] != [(True, 1)]
        or mentions([seen[0].symbol], *laws)
        or (kept and degree(parts.running, [*names, seen[0].symbol]) > 1)
        or cost(belief.model).terminal is not ZERO
        or parts.waypoints
        or any(constraint.once for constraint in model.constraints)
        or stepper.stage.entry is not ZERO
        or size(names) > MOST_ARMS
        or width > MOST_CASES
        or not stepper.steps
        or (model.endless and stepper.stage.discount == 1)
    ):
        return None
    places, count = _columns(belief), size(names)
    trials, successes = (np.concatenate([places[belief.held[p][k]].ravel() for p in names]) for k in (0, 1))
    priors = np.column_stack(
        [flatten(model.value, [prior(model, u)[k] for u in model.unknowns]) for k in (0, 1)]
    )
    # The start, and each arm after so many successes that its mean is half way to 1.
    x, rise = np.zeros((count + 1, 2 * count)), priors[:, 1] / priors.sum(axis=1) / 2
    x[1:, trials] = x[1:, successes] = np.diag(priors.sum(axis=1))
    costs, pulled = [], np.full(width, -2)
    for time in stepper.first + np.arange(1 if stepper.steady else stepper.steps):
        step = stepper(x.repeat(width, axis=0), np.tile(np.arange(width), count + 1), time)
        allowed, own = step.allowed[:width], step.pair < width
        tried = np.where(step.next[own][:, trials].any(axis=1), step.next[own][:, trials].argmax(axis=1), -1)
        pulled[step.pair[own]] = np.where(pulled[step.pair[own]] == -2, tried, pulled[step.pair[own]])
        if (
            (pulled[step.pair[own]] != tried).any()
            or not allowed.any()
            or np.isinf(step.costs[step.allowed]).any()
        ):
            return None
        means = np.where(allowed, step.costs.sum(axis=1).reshape(-1, width), 0)
        slopes = (means[1:] - means[0]).T / rise
        rest = means[0] - slopes @ (1 - 2 * rise)
        costs.append(np.column_stack([np.where(allowed, rest, np.inf), slopes]))
    earlier = [-1] * count
    for columns in swaps.columns:
        moved = np.flatnonzero(columns[trials] != trials)
        if len(moved) != 2:
            return None
        earlier[moved[1]] = int(moved[0])
    return Arms(priors, trials, successes, pulled.clip(-1), np.array(costs), earlier)
