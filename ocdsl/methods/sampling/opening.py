"""An uncertain start that is weighed with the rest of the path, as the posterior and a probability need.

The path gains an opening stretch of time. In it, each uncertain state is a Brownian motion that ends with
unit variance, and is then turned into a draw from the start's law. A guide can so steer the start too.
"""

from dataclasses import replace

import numpy as np

from ocdsl.methods.sampling.guide.terrain import SUMS, Terrain
from ocdsl.methods.sampling.laws import drawn
from ocdsl.methods.sampling.process import DT, END, LUCK, MIDDLE, Process
from ocdsl.methods.sampling.walls import confined
from ocdsl.model.arrays import broadcast
from ocdsl.model.expr import Array, Expr
from ocdsl.model.graph import ZERO, apply, get, indices, symbol, tabulate, where
from ocdsl.model.model import Distribution, Model, State

_LENGTH = symbol("opening length", "param")
_REACH, _CELLS = 6, 2400  # of a table of quantiles, in standard deviations


class Opening:
    def __init__(self, model: Model) -> None:
        self._first = model.time.start
        self._within, self._last = apply("lt", MIDDLE, self._first), apply("eq", END, self._first)
        span = 1 if model.time.discrete or model.endless else model.value(model.time.end - self._first) / 64
        self.params: dict[Expr, Array] = {_LENGTH: np.array(float(span))}
        self.normals: list[Expr] = []
        self._after = {x: x for x in model.x}
        for state in model.states:
            if isinstance(state.start, Distribution):
                self.normals.append(symbol(f"opening {state.name}", "auxiliary", state.shape))
                moved = state.symbol + self.normals[-1] * apply("sqrt", DT / _LENGTH)
                draw = confined(state, self._draw(model, state, state.start, moved))
                self._after[state.symbol] = where(self._last, draw, moved)
        states = [
            replace(s, start=broadcast(ZERO, s.shape)) if isinstance(s.start, Distribution) else s
            for s in model.states
        ]
        time = replace(model.time, start=self._first - float(span))
        self.model = replace(model, states=tuple(states), time=time)

    def process(self, process: Process) -> Process:
        """What the path owes from its start is charged when the opening ends."""
        due = {register: value for register, value in process.start.items() if LUCK not in value.symbols}
        later = apply("not", self._within)
        return replace(
            process,
            normals=[*process.normals, *self.normals],
            step={r: where(self._within, self._after.get(r, r), value) for r, value in process.step.items()},
            events=[
                *((apply("and", later, test), updates) for test, updates in process.events),
                (self._last, due),
            ],
            hints=[where(self._within, ZERO, hint) for hint in process.hints],
        )

    def terrain(self, terrain: Terrain) -> Terrain:
        sums = {name: getattr(terrain, name) for name in SUMS}
        return replace(
            terrain,
            normals=[*terrain.normals, *self.normals],
            step=[
                where(self._within, self._after[x], e)
                for x, e in zip(terrain.states, terrain.step, strict=True)
            ],
            **{name: (where(self._within, ZERO, running), end) for name, (running, end) in sums.items()},  # type: ignore[arg-type]
        )

    def _draw(self, model: Model, state: State, law: Distribution, normals: Expr) -> Expr:
        if law.name != "beta":
            return drawn(model, law, normals)
        # A beta is otherwise drawn by rejection, from several normals.
        from scipy.special import betaincinv, ndtr

        a, b = (model.value(argument)[..., None] for argument in law.arguments)
        quantiles = symbol(f"quantiles {state.name}", "param", (*state.shape, _CELLS + 1))
        self.params[quantiles] = np.asarray(
            betaincinv(a, b, ndtr(np.linspace(-_REACH, _REACH, _CELLS + 1))), float
        )
        over = indices(state.shape)
        place = 1 + (get(normals, *over) + _REACH) * (_CELLS / (2 * _REACH))
        cell = apply("floor", place)
        low, high = (get(quantiles, *over, cell + k) for k in (0, 1))
        return tabulate(over, low + (high - low) * (place - cell))
