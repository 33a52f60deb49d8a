"""The policy and the value, inferred afresh at each state. They are pickled as their problem's text."""

from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ocdsl.model.errors import ProblemError
from ocdsl.model.expr import Array
from ocdsl.model.model import Model
from ocdsl.model.recipe import Recipe
from ocdsl.model.rewrites import minimizing
from ocdsl.results.solution import StateFunction

if TYPE_CHECKING:
    from ocdsl.methods.agents.coordination import Options
    from ocdsl.methods.agents.coordination.fleet import Fleet

_SETTLED, _SWEEPS = 1e-9, 2000


@dataclass(frozen=True, eq=False)
class Coordinated(StateFunction):
    text: str
    params: dict[str, Array]
    options: dict[str, Any]
    gives: str

    @classmethod
    def of(cls, model: Model, options: "Options", gives: str = "control") -> "Coordinated":
        made = cls(model.source.text, {p.symbol.name: p.value for p in model.params}, asdict(options), gives)
        vars(made)["_model"] = model
        return made

    def __reduce__(self) -> tuple[Any, ...]:
        return Coordinated, (self.text, self.params, self.options, self.gives)

    def __call__(self, t: Array, x: Array) -> Array:
        fleet, end = self._fleet, float(self._model.value(self._model.time.end))
        if (t >= end).any():
            raise ProblemError(f"the agents are on their targets at t = {end:g}; give an earlier time")
        found: list[Array | float] = []
        for now, state in zip(t.tolist(), x, strict=True):
            fleet.reset()
            choice = fleet.choice(
                fleet.weights(state, now, end), _SETTLED, self.options["iterations"] or _SWEEPS
            )
            found.append(choice.control if self.gives == "control" else fleet.value(choice.beliefs, now, end))
        return np.array(found)

    @cached_property
    def _model(self) -> Model:
        return minimizing(Recipe.from_text(self.text, "<saved>", Path()).with_params(self.params).model())

    @cached_property
    def _fleet(self) -> "Fleet":
        from ocdsl.methods.agents.coordination import Options
        from ocdsl.methods.agents.coordination.fleet import Fleet
        from ocdsl.methods.method import Run

        options = Options(**self.options)
        return Fleet(self._model, options, options.samples or 0, Run())
