"""How widely to search each control, found by trying: the file need not give any scale.

Each lever is shaken alone, at every width of a ladder. The most that any of them gains sets a scale of cost,
and a lever's reach is the width at which the cost curves by that much. So all levers weigh alike in the
search, whether or not they start near their best.
"""

import itertools

import numpy as np

from ocdsl.methods.sampling.mppi.memory import Dial
from ocdsl.methods.sampling.mppi.sampler import Sampler
from ocdsl.model.expr import Array

_RUNGS = 16  # each way from the plain width: half that of the bounds, or else 1
_LADDER = 4.0 ** np.arange(-_RUNGS, _RUNGS + 1)
_MOST_APART = 12  # levers; if there are more, the elements of one control share a reach
_MARGIN = 2  # since what pays only later takes more than what pays at once
_ROUNDING = 64  # units in the last place of the cost


@np.errstate(all="ignore")
def natural_reach(sampler: Sampler) -> Array:
    task = sampler.task
    half = (task.high - task.low) / 2
    plain = np.where(np.isfinite(half), half, 1.0)
    sizes = [1] * len(half) if len(half) <= _MOST_APART else [lever.size for lever in task.levers]
    groups = [slice(*ends) for ends in itertools.pairwise(np.cumsum([0, *sizes])) if not task.whole[ends[0]]]
    sampler.memory[Dial.FOCUS], sampler.reach[:] = 1, 0
    still = sampler.probe()
    if not groups or not np.isfinite(usual := np.median(still)):
        return plain
    ladders = [_LADDER[: _RUNGS + 1 if np.isfinite(half[group]).all() else None] for group in groups]
    trials = [
        _shaken(sampler, g, ladder[:, None] * plain[g]) for g, ladder in zip(groups, ladders, strict=True)
    ]
    bends = [np.median(abs((c[:, ::2] + c[:, 1::2]) / 2 - usual), axis=1) for c in trials]
    rounding = _ROUNDING * np.finfo(still.dtype).eps * abs(usual)
    scale = usual - min(costs.min() for costs in trials)
    if not scale > rounding:  # the plan is at its best already
        scale = min((bend[_RUNGS] for bend in bends if bend[_RUNGS] > rounding), default=np.inf)
    found = plain.copy()
    for group, ladder, costs, bend in zip(groups, ladders, trials, bends, strict=True):
        if (rung := int(np.argmax(bend >= scale))) > 0:
            found[group] *= _MARGIN * ladder[rung] * max(np.sqrt(scale / bend[rung]), 1 / 4)
        elif not np.isfinite(half[group]).all() and costs.min() < usual - rounding:
            found[group] *= _MARGIN * ladder[np.argmin(costs.min(axis=1))]
    return np.minimum(np.where(np.isnan(found), plain, found), half)


def _shaken(sampler: Sampler, group: slice, widths: Array) -> Array:
    """Costs by width and by path."""
    costs = []
    for width in widths:
        sampler.reach[group] = width
        costs.append(sampler.probe())
    sampler.reach[group] = 0
    return np.array(costs, float)
