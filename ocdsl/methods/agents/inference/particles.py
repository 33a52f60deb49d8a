"""A check of approximate beliefs by sequential Monte Carlo, whose estimate of Z has no bias.

Particles take a value for one part after another. Belief propagation tells them what lies ahead (Lindsten,
Helske and Vihola 2018), which changes their variance and not their mean.
"""

from dataclasses import dataclass, replace

import numpy as np

from ocdsl.derive.factors.graph import Integers
from ocdsl.methods.agents.inference.beliefs import Beliefs, Witnesses, drawn, exp, log_sum, normalised, spread
from ocdsl.methods.agents.inference.chains import LOGARITHMS, Chains
from ocdsl.methods.agents.inference.propagation import Propagation, TableMessages
from ocdsl.model.expr import Array

_RUNS, _WORK = 8, 2e6  # the last in particles × entries that each visits


@dataclass(frozen=True)
class _Runs:
    log_z: Array  # of each
    chosen: Integers  # by run, particle and part

    @property
    def shares(self) -> Array:
        return exp(normalised(self.log_z))

    @property
    def mean(self) -> float:
        """Of one mode's runs; the sum of such means, where several modes are joined."""
        return float(log_sum(self.log_z, 0) - np.log(_RUNS))


def checked(
    guide: Propagation, modes: list[list[Array]], fields: Array, found: Beliefs, random: np.random.Generator
) -> tuple[Beliefs, Integers]:
    """Runs that one mode guides may see that mode alone or all of them, so the error allows for both."""
    blind = _run(guide, fields, [np.zeros_like(message) for message in guide.messages], random)
    each = [_run(guide, fields, messages, random) for messages in modes]
    best = max(each, key=lambda runs: runs.mean)
    if np.median(blind.log_z) > best.mean + best.log_z.std():
        each.append(best := blind)
    runs = _Runs(np.concatenate([r.log_z for r in each]), np.concatenate([r.chosen for r in each]))
    gap = max(abs(best.mean - found.log_z), abs(runs.mean - found.log_z))
    graph, width = guide.energies.graph, fields.shape[1]
    marginals = np.array([[np.bincount(part, minlength=width) for part in run.T] for run in runs.chosen])
    costs = np.array([graph.costs(run).mean(axis=1) for run in runs.chosen])

    witnesses = Witnesses(marginals / runs.chosen.shape[1], runs.shares)
    with np.errstate(invalid="ignore"):
        errors = replace(
            found,
            error=float(gap + spread(best.log_z, best.shares) + found.rounding),
            marginal_error=min(1.0, float(witnesses.error(found.marginals, witnesses.marginals).max())),
            cost_errors=witnesses.error(found.costs, costs),
            witnesses=witnesses,
        )
    if not np.isfinite(costs).all():  # some particles found nothing that is allowed
        errors = replace(errors, error=np.inf)
    return errors, runs.chosen[drawn(runs.shares, random), random.integers(runs.chosen.shape[1])]


def _run(guide: Propagation, fields: Array, messages: list[Array], random: np.random.Generator) -> _Runs:
    each = fields.size + sum(m.size for m in messages) / 2
    count = int(np.clip(_WORK / each / _RUNS, 32, 1024))
    chosen, log_z = np.zeros((_RUNS * count, len(fields)), np.intp), np.zeros(_RUNS)
    views: list[_TableView | _CountView] = [
        _CountView(group, cavity, energy, len(chosen))
        if isinstance(group, Chains)
        else _TableView(group, cavity, energy)
        for group, cavity, energy in zip(
            guide.groups, guide.cavities(fields, messages), guide.energies.finite(fields), strict=True
        )
    ]
    log_z += sum(view.start for view in views)
    for part, own in enumerate(fields):
        scores = sum((view.gains(part, chosen) for view in views), np.tile(own, (len(chosen), 1)))
        weights = log_sum(scores, 1).reshape(_RUNS, count)
        log_z += log_sum(weights, 1) - np.log(count)
        marks = (np.arange(count) + random.random((_RUNS, 1))) / count + np.arange(_RUNS)[:, None]
        picks = np.searchsorted(exp(normalised(weights)).cumsum(), marks.ravel()).reshape(_RUNS, count)
        first = count * np.arange(_RUNS)[:, None]
        parents = picks.clip(first, first + count - 1).ravel()
        chosen = chosen[parents]
        chosen[:, part] = drawn(exp(normalised(scores[parents])), random)
        for view in views:
            if isinstance(view, _CountView):
                view.advance(part, parents, chosen[:, part])
    return _Runs(log_z, chosen.reshape(_RUNS, count, -1))


class _TableView:
    """Each factor's mean over its later parts, given its earlier ones."""

    def __init__(self, group: TableMessages, cavities: Array, energies: Array) -> None:
        self._parts, self._means = group.parts, [-energies]
        for axis in reversed(range(group.shape[1])):
            law = np.expand_dims(cavities[:, axis], tuple(range(1, axis + 1)))
            self._means.insert(0, log_sum(self._means[0] + law, -1))
        self.start = self._means[0].sum()

    def gains(self, part: int, chosen: Integers) -> Array:
        """By particle and value: how the logarithms of those means change."""
        total = np.zeros((1, 1))
        for factor, axis in np.argwhere(self._parts == part):
            at = (factor, *chosen[:, self._parts[factor, :axis]].T)
            total = total + self._means[axis + 1][at] - self._means[axis][at][..., None]
        return total


class _CountView:
    def __init__(self, group: Chains, cavities: Array, energies: Array, particles: int) -> None:
        self._group, self._last = group, energies.shape[1] - 1
        self._means = group.backwards(cavities, -energies.T, LOGARITHMS)
        self._sums = np.zeros((particles, len(energies)), np.intp)
        self.start = self._means[0, 0].sum()

    def gains(self, part: int, chosen: Integers) -> Array:
        (level, factor, value), every = self._group.entries(part), np.arange(self._sums.shape[1])
        now, later, width = self._means[part], self._means[part + 1], self._group.width
        staying = later[self._sums, every]
        moves = (
            later[self._sums[:, factor] + np.array(self._group.levels)[level], factor] - staying[:, factor]
        )
        cells = width * np.arange(len(chosen))[:, None] + value
        gains = np.bincount(cells.ravel(), moves.ravel(), width * len(chosen)).reshape(-1, width)
        return np.asarray(gains + (staying - now[self._sums, every]).sum(axis=1, keepdims=True))

    def advance(self, part: int, parents: Integers, values: Integers) -> None:
        self._sums = np.minimum(self._sums[parents] + self._group.weights[:, part, values].T, self._last)
