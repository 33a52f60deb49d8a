"""Which problems `variational` takes, and how their states are laid out by part."""

from dataclasses import dataclass

import numpy as np

from ocdsl.derive.expectation.law import Ints
from ocdsl.derive.expectation.terms import inside, random
from ocdsl.derive.parts import independent_parts
from ocdsl.derive.probes import probes
from ocdsl.derive.structure import Feature, Unfit, admit, limit_degree
from ocdsl.derive.temperature import LinearlySolvable, linearly_solvable
from ocdsl.model.expr import Array, Expr, postorder
from ocdsl.model.flat import flatten, size, unflatten
from ocdsl.model.graph import const, substitute
from ocdsl.model.model import Model
from ocdsl.model.rewrites import settled

_LARGEST_PART, _MOST_ENTRIES = 32, 200_000  # states; and entries of all the parts' matrices


@dataclass(frozen=True, eq=False)
class Scope:
    model: Model
    solvable: LinearlySolvable
    terminal: Expr  # with numbers for its exponents
    exponents: frozenset[Expr]  # the params that were in those
    cells: Ints  # at (part, slot), a position in the flat state; the one past its end pads a small part
    width: int  # the end cost reads no later slot
    periods: Array  # of each flat state; 0 if it has none

    def by_part(self, flat: Array) -> Array:
        return np.concatenate([flat, np.zeros((*flat.shape[:-1], 1))], axis=-1)[..., self.cells]

    def flat(self, by_part: Array) -> Array:
        flat = np.empty((*by_part.shape[:-2], len(self.periods) + 1))
        flat[..., self.cells] = by_part
        return flat[..., :-1]

    def at_end(self, seen: Array) -> dict[Expr, Array]:
        """The states, from the slots that the end cost reads."""
        whole = np.zeros(seen.shape[:-2] + self.cells.shape)
        whole[..., : self.width] = seen
        return unflatten(self.model.x, self.flat(whole))


def scope(model: Model) -> Scope:
    """Raises Unfit."""
    admit(model, Feature.CONTINUOUS_TIME, Feature.NOISE, Feature.PERIODIC)
    solvable = linearly_solvable(model)
    assert model.objective is not None
    where, both = model.objective.span, [*model.x, *model.u]
    for d in (state.dynamics[0] for state in model.states):
        limit_degree(model, d.rate, both, 1, d.span, "makes the dynamics nonlinear")
        limit_degree(model, d.diffusion, model.x, 0, d.span, "makes the noise depend on the state")
    for noise in model.noises:
        limit_degree(
            model, noise.law.arguments[0], model.x, 0, noise.span, "makes the noise depend on the state"
        )
    limit_degree(model, solvable.cost.running, model.x, 2, where, "makes the running cost not quadratic")
    owner, terminal = independent_parts(model).state_owner, solvable.cost.terminal
    _check_end_cost(model, terminal)

    counts = np.bincount(owner)
    if (largest := int(counts.max())) > _LARGEST_PART or len(counts) * largest**2 > _MOST_ENTRIES:
        raise Unfit(
            model.states[0].span,
            f"there are {len(counts):,} parts of up to {largest} states; the limits are {_LARGEST_PART}, "
            f"and {_MOST_ENTRIES:,} for the parts times the square of that",
        )
    unread = np.concatenate([np.full(x.size, x not in terminal.symbols) for x in model.x])
    order = np.lexsort((unread, owner))
    cells = np.full((len(counts), largest), size(model.x))
    cells[owner[order], np.arange(len(order)) - (np.cumsum(counts) - counts)[owner[order]]] = order
    width = int(np.bincount(owner[~unread]).max(initial=1))

    powers = [e for e in postorder(terminal, children=inside) if e.op == "pow" and random(e)]
    named = [p for p in (e.args[1] for e in powers) if p.symbols and p.constant and not p.free]
    terminal = substitute(terminal, {p: const(float(model.value(p))) for p in named})
    exponents = frozenset(s for p in named for s in p.symbols)
    return Scope(model, solvable, terminal, exponents, cells, width, _periods(model, solvable))


def _check_end_cost(model: Model, terminal: Expr) -> None:
    assert model.objective is not None
    for e in filter(random, postorder(settled(model, terminal), children=inside)):
        span = model.locate(e, model.objective.span)
        if e.op in ("where", "add", "mul") and any(
            a.op == "const" and np.isinf(float(a.data)) for a in e.args
        ):
            raise Unfit(span, "the end cost can be infinite, and so its mean under any Gaussian is")
        if e.op == "interp" and any(random(arg) for arg in e.args if arg.shape):
            raise Unfit(span, "the end cost looks up a table of states")


def _periods(model: Model, solvable: LinearlySolvable) -> Array:
    """A periodic state is followed without wrapping, which is the same if nothing can tell."""
    found = []
    for state in model.states:
        x = state.symbol
        period = (
            flatten(model.value, [state.set.upper - state.set.lower]) if state.boundary else np.zeros(x.size)
        )
        found.append(period)
        if not state.boundary:
            continue
        before = [solvable.cost.running, *solvable.drifts, *solvable.passive.values()]
        if any(x in settled(model, e).symbols for e in before):
            raise Unfit(
                state.span, f"'{x.name}' is periodic, and the dynamics or the running cost depend on it"
            )
        point = probes(model)
        turns = np.random.default_rng(0).integers(-3, 4, point[x].shape) * period.reshape(x.shape)
        costs = (model.at(point | {x: at})(solvable.cost.terminal) for at in (point[x], point[x] + turns))
        if not np.allclose(next(costs), next(costs), rtol=1e-8, equal_nan=True):
            raise Unfit(state.span, f"'{x.name}' is periodic, and the end cost jumps where it wraps")
    return np.concatenate(found)
