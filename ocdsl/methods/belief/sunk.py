"""The parts of an objective that depend on the unknowns alone, such as the `max(p)` of a regret."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ocdsl.derive.belief.counts import prior
from ocdsl.derive.belief.rewriting import Sunk
from ocdsl.derive.structure import Unfit
from ocdsl.model.expr import Expr
from ocdsl.model.flat import flatten, unflatten
from ocdsl.model.functionals import discounted
from ocdsl.model.model import Model
from ocdsl.results.solution import Solution, SolveError

_SCRAMBLES, _BITS = 8, 18  # the latter for the points over all the elements


def with_sunk(model: Model, parts: Sequence[Sunk], solution: Solution) -> Solution:
    for part in parts:
        weight, (mean, error) = _weight(model, part), _mean(model, part.value)
        if not math.isfinite(weight * mean):
            raise SolveError("infinite", f"the mean of '{part.label}' under the prior is not finite")
        solution = replace(
            solution,
            objective=solution.objective + weight * mean,
            error=solution.error + abs(weight) * error,
            terms={**solution.terms, part.label: solution.terms[part.label] + weight * mean},
        )
    note = "The value function leaves out the part of the objective that depends on the unknowns alone."
    return replace(solution, notes=(*solution.notes, note)) if parts else solution


def _weight(model: Model, part: Sunk) -> float:
    if not part.running:
        return float(model.value(part.weight))
    time, (first, last) = (
        model.time.symbol,
        (float(model.value(e)) for e in (model.time.start, model.time.end)),
    )
    if not model.endless:
        return float(model.at({time: np.arange(first, last)})(part.weight).sum())
    found = discounted(model, part.weight)
    if not found or not found[1].constant or not model.value(found[0]) > 0:
        raise Unfit(model.time.span, f"'{part.label}' goes on for ever with no plain discount")
    return float(model.at({time: first})(part.weight) / -np.expm1(-model.value(found[0])))


def _mean(model: Model, value: Expr) -> tuple[float, float]:
    """Under the prior, on scrambled Sobol points; and three standard errors."""
    from scipy.special import betaincinv
    from scipy.stats import qmc

    unknowns = [u for u in model.unknowns if u.symbol in value.symbols]
    a, b = (flatten(model.value, [prior(model, u)[k] for u in unknowns]) for k in (0, 1))
    rng, means = np.random.default_rng(0), []
    for _ in range(_SCRAMBLES):
        levels = qmc.Sobol(len(a), seed=rng).random_base2(_BITS - len(a).bit_length())
        points = levels ** (1 / a) if (b == 1).all() else betaincinv(a, b, levels)
        means.append(model.at(unflatten([u.symbol for u in unknowns], points))(value).mean())
    return float(np.mean(means)), 3 * float(np.std(means, ddof=1)) / math.sqrt(_SCRAMBLES)
