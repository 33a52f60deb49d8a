"""From a finite model to `Arrays`."""

from dataclasses import replace

import numpy as np
from scipy.sparse import csr_array

from ocdsl.derive.structure import Feature, Unfit, features
from ocdsl.methods.discrete.induction import fit
from ocdsl.methods.discrete.mdp import Integers, Mdp
from ocdsl.methods.discrete.stage import Stage, steady
from ocdsl.methods.discrete.structure import Graph
from ocdsl.methods.discrete.tabulation import Tabulator
from ocdsl.methods.exchange.arrays import Arrays
from ocdsl.model.expr import Array
from ocdsl.model.graph import ZERO, apply
from ocdsl.model.model import Model
from ocdsl.model.rewrites import minimizing

_MOST_UNROLLED = 2 * 10**8  # pairs × outcomes × steps


def to_arrays(model: Model) -> Arrays:
    """Raises Unfit. States from which a constraint cannot surely be kept are left out."""
    sign = 1 if model.objective and model.objective.maximize else -1
    model = minimizing(model)
    built, first = steady(model) if model.endless else fit(model), float(model.value(model.time.start))
    steps = None if model.endless else int(model.value(model.time.end - model.time.start))
    mdp, beta, ends = _process(built, first, steps)
    mdp = mdp.only(np.flatnonzero(Graph(mdp).lasting(np.ones(len(mdp.cost), bool))))
    kept = np.flatnonzero(np.diff(mdp.first))
    if not len(kept):
        raise Unfit(model.time.span, "from every state, every policy may break a constraint")
    numbers, added = np.full(mdp.size + 1, -1), int(mdp.stops.any())
    numbers[kept] = np.arange(len(kept))
    step, state = np.divmod(kept, built.states.size)
    states = built.states.named(
        np.pad(built.states.values(state), ((0, added), (0, 0)), constant_values=np.nan)
    )
    if unrolled := mdp.size > built.states.size:
        states[model.time.symbol.name] = np.append(first + step, [np.nan] * added)
    start, offset = _start(built, first, numbers, len(kept) + added)
    return Arrays(
        R=np.append(0 - mdp.cost, [0] * added),
        Q=_matrix(mdp, numbers, len(kept), added),
        beta=beta,
        s_indices=np.append(numbers[mdp.state], np.full(added, len(kept))),
        a_indices=np.append(mdp.control.clip(0), np.zeros(added, int)),
        states=states,
        actions=built.controls.named(built.controls.values(np.arange(built.controls.size))),
        absorbing=len(kept) if added else None,
        start=start,
        horizon=None if steps is None else steps + unrolled,
        terminal=None if steps is None else np.append(0 - ends[kept], [0] * added),
        average=Feature.AVERAGE in features(model),
        sign=sign,
        offset=0 - sign * offset,
    )


def _process(built: Stage, first: float, steps: int | None) -> tuple[Mdp, float, Array]:
    """With its discount, and the costs at the horizon."""
    if steps is None:
        return Tabulator(built).mdp(first), built.discount or 1, np.empty(0)
    charges = apply("add", built.entry, built.required.terminal, *(term.terminal for term in built.terms))
    ends = np.where(
        built.at_states(built.entry, first + steps) > 0, np.inf, built.at_states(charges, first + steps)
    )
    timed = built.required.waypoints or any(term.waypoints for term in built.terms)
    if (
        built.discount
        and built.discount <= 1
        and built.discount**steps > 0
        and not timed
        and np.isfinite(ends).all()
    ):
        mdp = Tabulator(built).mdp(first)
        if np.diff(mdp.first).all():
            return mdp, built.discount, ends / built.discount**steps
    mdp = _unrolled(built, first, steps, ends)
    return mdp, 1, np.zeros(mdp.size)


def _unrolled(built: Stage, first: float, steps: int, ends: Array) -> Mdp:
    """With the time as a part of the state. At the horizon every state stops."""
    model, size, tabulator = built.model, built.states.size, Tabulator(built, steps=steps)
    if (work := tabulator.pairs * tabulator.outcomes * steps) > _MOST_UNROLLED:
        raise Unfit(model.time.span, f"with the time as a state, there are up to {work:.3g} transitions")
    nothing = np.zeros(size + 1, int)
    last = Mdp(np.arange(size + 1), np.full(size, -1), ends, nothing, nothing[:0], np.empty(0))
    waypoints = [pair for each in (built.required, *built.terms) for pair in each.waypoints.items()]  # type: ignore[attr-defined]
    layers = []
    for step in range(steps + 1):
        layer = tabulator.mdp(first + step) if step < steps else last
        due = apply("add", ZERO, *(charge for when, charge in waypoints if model.value(when) == first + step))
        layer = replace(layer, cost=layer.cost + built.at_states(due, first + step)[layer.state])
        if np.isnan(layer.cost).any():
            assert model.objective is not None
            where = built.states.shown(layer.state[np.isnan(layer.cost).argmax()])
            raise Unfit(model.objective.span, f"the cost is undefined at {where}")
        layers.append(layer.only(np.flatnonzero(layer.cost < np.inf)))
    return Mdp(
        np.append(0, np.concatenate([np.diff(layer.first) for layer in layers]).cumsum()),
        np.concatenate([layer.control for layer in layers]),
        np.concatenate([layer.cost for layer in layers]),
        np.append(0, np.concatenate([np.diff(layer.begin) for layer in layers]).cumsum()),
        np.concatenate([layer.next + size * (step + 1) for step, layer in enumerate(layers)]),
        np.concatenate([layer.chance for layer in layers]),
    )


def _matrix(mdp: Mdp, numbers: Integers, count: int, added: int) -> csr_array:
    """A pair that stops leads to the added state, and so does that state's own pair."""
    begin = np.append(mdp.begin, mdp.begin[-1:].repeat(added))
    stops = begin[1:] == begin[:-1]
    places = begin[:-1][stops]
    matrix = csr_array(
        (
            np.insert(mdp.chance, places, 1),
            np.insert(numbers[mdp.next], places, count),
            begin + np.append(0, stops.cumsum()),
        ),
        shape=(len(stops), count + added),
    )
    matrix.sum_duplicates()
    return matrix


def _start(built: Stage, first: float, numbers: Integers, count: int) -> tuple[Array | None, float]:
    """Each state's chance, and the cost that no step pays."""
    (states, chances), *free = built.starts
    states, chances = states[chances > 0].astype(int), chances[chances > 0]
    if free or (numbers[states] < 0).any():
        return None, float(built.model.value(apply("add", *(term.constant for term in built.terms))))
    paid = apply("add", built.required.initial, *(term.constant + term.initial for term in built.terms))
    return np.bincount(numbers[states], chances, count).astype(float), built.at_states(
        paid, first, states
    ) @ chances
