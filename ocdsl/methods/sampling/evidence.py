"""A model with no control, as paths weighted by its requirements, its observations and exp(-objective).

Minus the logarithm of their mean weight is what `path_integral` finds for a problem with λ = 1.
"""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np

from ocdsl.derive.structure import Feature, Unfit, admit, features
from ocdsl.methods.sampling.diffusion import Diffusion
from ocdsl.methods.sampling.guide.terrain import Terrain, downhill, terrain
from ocdsl.methods.sampling.laws import log_density
from ocdsl.methods.sampling.opening import Opening
from ocdsl.methods.sampling.plant import Plant, plant
from ocdsl.methods.sampling.process import DT, END
from ocdsl.model.arrays import row
from ocdsl.model.expr import Array, Expr, node
from ocdsl.model.flat import flatten
from ocdsl.model.functionals import Cost, split
from ocdsl.model.graph import ZERO, apply, get, indices, reduce, substitute, symbol, table, where
from ocdsl.model.lookup import cell_of
from ocdsl.model.model import Model, Observation, Param

_BEYOND = (Feature.VARIABLE, Feature.FINITE_VARIABLE, Feature.FREE_START, Feature.NOT_ADDITIVE)


@dataclass(frozen=True, eq=False)
class Evidence(Diffusion):
    plant: Plant
    opening: Opening | None
    cost: Cost
    surprise: Expr  # minus the log likelihood of what is observed at this time, if anything is

    @cached_property
    def so_far(self) -> Expr:
        """After a step, the action up to its end."""
        return self.plant.ledger.so_far() + substitute(self.surprise, {self.process.time: END})

    @cached_property
    def terrain(self) -> Terrain:
        # A waypoint at the time itself falls due at every step.
        cost = replace(self.cost, waypoints={**self.cost.waypoints, self.model.time.symbol: self.surprise})
        plain = terrain(self.step, cost, {}).given(self.plant.given)
        return self.opening.terrain(plain) if self.opening else plain


def posterior(model: Model) -> Evidence:
    if model.objective:
        raise Unfit(model.objective.span, "there is an objective")
    # A long series has a large log evidence, but its error counts just as much.
    return evidence(model, (1, 3))


@lru_cache(maxsize=8)
def evidence(model: Model, scales: tuple[float, float]) -> Evidence:
    """Raises Unfit for whatever it cannot honour."""
    found = features(model)
    for control in model.controls:
        raise Unfit(control.span, f"'{control.name}' is a control")
    admit(model, *(feature for feature in Feature if feature not in _BEYOND))
    if model.endless and not model.stop:
        raise Unfit(model.time.span, Feature.ENDLESS.value)
    if model.observations and model.stop:
        raise Unfit(model.stop.span, "a process that can stop early is observed")
    if Feature.NOISE not in found and Feature.RANDOM_START not in found:
        raise Unfit(model.time.span, "nothing is random")

    tables: dict[Expr, Array] = {}
    surprise = apply("add", ZERO, *(_surprise(model, each, tables) for each in model.observations))
    params = (Param(name, value, name, model.time.span) for name, value in tables.items())
    model = replace(model, params=(*model.params, *params))
    value = model.objective.value if model.objective else ZERO
    observed = ZERO
    if surprise is not ZERO:
        along = node("total", (surprise,)) if model.time.discrete else node("integral", (surprise / DT,))
        observed = along + node("final", (surprise,))
    run = plant(model, quantities=[value + observed])
    process = (
        run.process if model.time.discrete else replace(run.process, hints=downhill(run.step, split(value)))
    )
    opening = Opening(model) if Feature.RANDOM_START in found else None
    times = [table(values) for name, values in tables.items() if name.name.startswith("observed times")]
    return Evidence(
        model=opening.model if opening else model,
        process=opening.process(process) if opening else process,
        step=run.step,
        noisiness=1,
        temperature=1,
        shares=None,
        params=run.params | (opening.params if opening else {}),
        passive=[],
        controls=[],
        constants=run.constants,
        waypoints=[*run.waypoints, *times, model.time.start],
        targets=run.targets,
        rough=run.rough,
        scales=scales,
        plant=run,
        opening=opening,
        cost=split(value),
        surprise=surprise,
    )


def _surprise(model: Model, observation: Observation, tables: dict[Expr, Array]) -> Expr:
    """The data go into `tables` in order of time, with those of one time side by side. NaN is no datum."""
    time, data = model.time.symbol, model.value(observation.data)
    times = np.clip(model.value(observation.times), *flatten(model.value, [model.time.start, model.time.end]))
    distinct, group, counts = np.unique(times, return_inverse=True, return_counts=True)
    order = np.argsort(group, kind="stable")
    grouped = np.full((len(distinct), counts.max(), *data.shape[1:]), np.nan)
    grouped[group[order], np.arange(len(order)) - np.repeat(counts.cumsum() - counts, counts)] = data[order]
    distinct = np.append(distinct, np.inf)
    when, what = (
        symbol(f"observed {name} {len(tables)}", "param", values.shape)
        for name, values in (("times", distinct), ("data", grouped))
    )
    tables |= {when: distinct, what: grouped}
    now = cell_of(time, when)
    repeat, *over = indices(grouped.shape[1:])
    datum = get(what, now, repeat, *over)
    law = replace(observation.law, arguments=tuple(row(a, *over) for a in observation.law.arguments))
    total = reduce("sum", [repeat, *over], where(apply("eq", datum, datum), -log_density(law, datum), ZERO))
    return where(apply("eq", get(when, now), time), total, ZERO)
