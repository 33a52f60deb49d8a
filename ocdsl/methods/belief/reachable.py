"""Bellman's recursion on the states and beliefs that can be reached, which are listed step by step."""

import math
from dataclasses import dataclass
from itertools import count

import numpy as np

from ocdsl.derive.structure import Unfit
from ocdsl.methods.belief.plan import ROUNDING, Plan
from ocdsl.methods.belief.stepper import Stepper
from ocdsl.methods.discrete.mdp import Integers, Mdp, firsts
from ocdsl.methods.method import Progress
from ocdsl.model.expr import Array
from ocdsl.model.flat import unflatten
from ocdsl.results.beliefs import BeliefTable, Swaps, keys

_MOST_ENTRIES, _USUAL_ENTRIES = 4e7, 4e6  # transitions; the latter if time has no end and no tol was given
_MOST_DEPTH, _CHUNK, _MOST_TABLED = 5000, 2**19, 10**5  # steps; numbers in the next states; rows
_INEXACT = (
    1e-11  # of one step, where states that differ by rounding are merged or chances come from logarithms
)


@dataclass(frozen=True)
class _Layer:
    states: Array
    mdp: Mdp  # it leads to the states of the next layer


@dataclass(frozen=True)
class _Solved:
    values: Array  # in the objective's money
    controls: Integers
    ties: Integers


class Reachable:
    """`tail` bounds the cost of all that follows a step, in the money of the start, if time has no end."""

    def __init__(self, stepper: Stepper, swaps: Swaps, tail: tuple[float, float]) -> None:
        self._stepper, self._swaps, self._tail = stepper, swaps, tail

    def __call__(self, tol: float, patient: bool, progress: Progress) -> Plan:
        stepper, (starts, chances) = self._stepper, self._stepper.starts()
        ordered = self._swaps.sorted(starts)[0]
        _, kept, places = np.unique(keys(ordered), return_index=True, return_inverse=True)
        front, layers, entries, gap, due = ordered[kept], list[_Layer](), 0, 0.0, 4
        for step in count():
            progress("listing the beliefs", step, None if stepper.model.endless else stepper.steps)
            if step == stepper.steps:
                solved = self._solved(layers, stepper.due(front, stepper.first + step).sum(axis=1))
                break
            layer, front = self._layer(front, stepper.first + step)
            layers.append(layer)
            entries += len(layer.mdp.next) + len(layer.mdp.cost)
            if not stepper.model.endless:
                self._refuse_too_many(layers, entries)
                continue
            spent = entries > (_MOST_ENTRIES if patient else _USUAL_ENTRIES) or step == _MOST_DEPTH
            if spent or step >= due or not len(front):
                later = (stepper.stage.discount or 1) ** (step + 1)
                best, solved = (self._solved(layers, np.full(len(front), later * end)) for end in self._tail)
                low, high = (float(each[0].values[places] @ chances) for each in (best, solved))
                gap, due = 0.0 if low == high else high - low, 1 + int(1.25 * step)
                if spent or not gap or gap <= tol * min(abs(low), abs(high)):
                    break
        objective = float(solved[0].values[places] @ chances)
        return self._plan(layers, front, solved, objective, gap, starts)

    def _layer(self, states: Array, time: float) -> tuple[_Layer, Array]:
        stepper, width = self._stepper, len(self._stepper.controls)
        forced = stepper.model.stop and not stepper.model.stop.condition.mentions("control")
        parts, done, chunk = list[tuple[Array | Integers, ...]](), 0, 64
        while done < len(states) * width or not parts:
            state, control = np.divmod(np.arange(done, min(done + chunk, len(states) * width)), width)
            step = stepper(states[state], control, time)
            done, chunk = done + chunk, max(16, int(_CHUNK * min(1, len(state) / (step.next.size + 1))))
            ended = step.stops & bool(forced)
            kept = step.allowed & ~(ended & (control > 0))
            own = kept[step.pair]
            later = self._swaps.sorted(step.next[own])[0]
            found, firsts_found, places = np.unique(keys(later), return_index=True, return_inverse=True)
            pairs = (
                state[kept],
                np.where(ended, -1, control)[kept].astype(np.int32),
                step.costs[kept].sum(axis=1),
            )
            counts = np.bincount(step.pair, minlength=len(state))[kept]
            parts.append((*pairs, counts, step.chance[own], found[places], found, later[firsts_found]))
        state, control, cost, counts, chance, goals, found, later = map(
            np.concatenate, zip(*parts, strict=True)
        )
        found, places = np.unique(found, return_index=True)
        following = np.searchsorted(found, goals).astype(np.int32)
        cost += stepper.due(states, time).sum(axis=1)[state]
        mdp = Mdp(firsts(state, len(states)), control, cost, np.append(0, counts.cumsum()), following, chance)
        return _Layer(states, mdp), later[places]

    def _refuse_too_many(self, layers: list[_Layer], entries: int) -> None:
        """As soon as the growth so far, taken as a power of the time, shows that the list will not fit."""
        done, steps, last = (
            len(layers),
            self._stepper.steps,
            len(layers[-1].mdp.next) + len(layers[-1].mdp.cost),
        )
        half, expected = (done + 1) // 2, float(entries)
        if last > 50_000 and half < done:
            growth = math.log(len(layers[-1].states) / len(layers[half - 1].states)) / math.log(done / half)
            expected += last * float(((np.arange(done, steps) / done) ** growth).sum())
        if entries > _MOST_ENTRIES or expected > 4 * _MOST_ENTRIES:
            reason = (
                f"step {done} of {steps:g} has {len(layers[-1].states):,} states and beliefs already, "
                f"and all would need about {expected / 4e7:.3g} GB"
            )
            raise Unfit(self._stepper.model.time.span, reason)

    @staticmethod
    def _solved(layers: list[_Layer], values: Array) -> list[_Solved]:
        solved = [_Solved(values, np.full(len(values), -1), np.zeros(len(values), int))]
        for mdp in (layer.mdp for layer in reversed(layers)):
            pair_values = mdp.pair_values(solved[-1].values)
            least = mdp.least(pair_values)[0]
            best = mdp.tied(pair_values, least)
            ties = np.bincount(mdp.state[best], minlength=mdp.size)
            solved.append(_Solved(least, mdp.controls(mdp.first_of(best)), ties))
        return solved[::-1]

    def _plan(
        self,
        layers: list[_Layer],
        front: Array,
        solved: list[_Solved],
        objective: float,
        gap: float,
        starts: Array,
    ) -> Plan:
        stepper, model, swaps = self._stepper, self._stepper.model, self._swaps
        lists = [layer.states for layer in layers] + [front] * (not model.endless)
        states, step = np.concatenate(lists), np.repeat(np.arange(len(lists)), list(map(len, lists)))
        values, controls, ties = (
            np.concatenate([getattr(each, name) for each in solved])[: len(states)]
            for name in vars(solved[0])
        )
        rounding = ROUNDING if _exact(stepper, states) else _INEXACT
        error = gap + rounding * len(lists) * abs(values[np.isfinite(values)]).max(initial=0)
        with np.errstate(all="ignore"):
            values = values / stepper.stage.money(stepper.first + step.astype(float))
        # With no end of time, a belief's answer is that of its first step, from which it looked furthest.
        rows = np.unique(keys(states), return_index=True)[1] if model.endless else np.arange(len(states))
        edges = np.array([0, len(rows)]) if model.endless else firsts(step, len(lists))
        common = None if model.endless else stepper.first, edges, states[rows], swaps
        shown = (
            np.flatnonzero(step < len(layers))
            if not model.endless
            else np.sort(rows[step[rows] <= len(layers) // 2])
        )
        shown = shown[step[shown] < (np.inf if len(shown) <= _MOST_TABLED else step[shown[_MOST_TABLED]])]
        times = stepper.first + step[shown].astype(float)
        table: dict[str, Array] = {} if model.endless else {model.time.symbol.name: times}
        table |= {name.name: column for name, column in unflatten(model.x, states[shown]).items()}
        chosen = np.where(controls[shown, None] < 0, np.nan, stepper.controls[controls[shown]])
        table |= stepper.stage.controls.named(chosen) | {
            "(value)": values[shown],
            "(ties)": ties[shown] * 1.0,
        }
        return Plan(
            BeliefTable(*common, controls[rows], stepper.controls),
            BeliefTable(*common, values[rows], None),
            objective,
            error,
            len(layers),
            len(rows),
            self._ties(layers[0].mdp, solved, starts) if layers and len(starts) == 1 else [],
            table,
        )

    def _ties(self, mdp: Mdp, solved: list[_Solved], start: Array) -> list[int]:
        tied = mdp.control[mdp.tied(mdp.pair_values(solved[1].values), solved[0].values)]
        return sorted(
            self._swaps.restored(tied, self._swaps.sorted(start.repeat(len(tied), axis=0))[1]).tolist()
        )


def _exact(stepper: Stepper, states: Array) -> bool:
    return (
        all(noise.law.name in ("bernoulli", "choice") for noise in stepper.model.noises)
        and not (states % 1).any()
    )
