"""The answer to a problem."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property
from os import PathLike
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from ocdsl.model.errors import ProblemError, suggestion
from ocdsl.model.expr import Array, Expr
from ocdsl.results.report import Reported

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class StateFunction(ABC):
    """A policy or a cost-to-go. A subclass is a dataclass of arrays, saved under its `kind`."""

    kind: ClassVar[str]

    @abstractmethod
    def __call__(self, t: Array, x: Array) -> Array:
        """At a batch of times, of shape (n,), and of flat states, of shape (n, states)."""

    def formula(self, time: Expr, states: Sequence[Expr]) -> tuple[list[Expr], dict[Expr, Array]] | None:
        """For kernels: expressions that join to the flat result, and their params' values."""
        return None


class Deferred(StateFunction):
    """One that is worked out when it is first called, saved or copied."""

    def __init__(self, make: Callable[[], StateFunction]) -> None:
        self._make = make

    @cached_property
    def function(self) -> StateFunction:
        return self._make()

    def __call__(self, t: Array, x: Array) -> Array:
        return self.function(t, x)

    def formula(self, time: Expr, states: Sequence[Expr]) -> tuple[list[Expr], dict[Expr, Array]] | None:
        return self.function.formula(time, states)

    def __reduce__(self) -> tuple[Any, ...]:
        return copy, (self.function,)


@dataclass(frozen=True, eq=False, repr=False)
class Solution(Reported):
    """Mappings are by the user's names. Arrays along the path have time first, then the quantity's shape."""

    objective: float
    error: float  # absolute: discretisation and one standard error of sampling together
    t: Array
    trajectory: Mapping[str, Array]  # each state and control; means, under noise
    control: Mapping[str, Array]  # at the start
    control_error: Mapping[str, Array]
    terms: Mapping[str, float] = field(default_factory=dict)  # by each term's label
    variables: Mapping[str, Array] = field(default_factory=dict)
    sd: Mapping[str, Array] = field(default_factory=dict)
    costate: Mapping[str, Array] = field(default_factory=dict)  # the gradient of the cost that is minimised
    diagnostics: Mapping[str, Any] = field(default_factory=dict)  # numbers, text, lists and arrays
    # Of a finite problem, by column: the time, each state and control, "(value)" and "(ties)".
    table: Mapping[str, Array] = field(default_factory=dict)
    notes: tuple[str, ...] = ()  # sentences that the user should read beside the figures
    feedback: StateFunction | None = None
    cost_to_go: StateFunction | None = None  # of the cost that is minimised
    chosen_law: StateFunction | None = None  # of KL control
    # What only plots need: a few weighted paths, one run, or the policy's mean step from each state.
    sketch: Mapping[str, Any] = field(default_factory=dict)

    # A method leaves these to the driver.
    status: str = "solved"
    method: str = ""
    reason: str = ""  # why this method ran
    problem_class: str = ""
    maximize: bool = False
    discrete: bool = False
    seed: int | None = None
    states: tuple[str, ...] = ()
    labels: Mapping[str, Sequence[str]] = field(default_factory=dict)  # of each enum quantity's 1, 2, …
    lets: Mapping[str, Array] = field(default_factory=dict)
    origin: Mapping[str, Any] = field(default_factory=dict)  # what it keeps of its problem

    def __getitem__(self, name: str) -> Array:
        """A state, a control or a `let` along the path, or a variable."""
        sources = (self.trajectory, self.variables, self.lets)
        for source in sources:
            if name in source:
                return source[name]
        names = [known for source in sources for known in source]
        raise KeyError(f"this solution has no '{name}'; " + suggestion(name, names, f"it has {names}"))

    def __repr__(self) -> str:
        return (
            f"<Solution by {self.method}: {self.status}, objective {self.objective:.9g} ± {self.error:.2g}>"
        )

    def __str__(self) -> str:
        from ocdsl.results.text import describe

        return describe(self)

    def _repr_html_(self) -> str:
        from ocdsl.results.notebook import display

        return display(self)

    def policy(self, t: ArrayLike, x: ArrayLike) -> Array:
        """The flat control at a flat state, in the order of the file; either may be a batch."""
        return self._call(self.feedback, "feedback policy", t, x)

    def value(self, t: ArrayLike, x: ArrayLike) -> Array:
        """The optimal objective from here on, in the user's sense and in the money of time t."""
        return self._call(self.cost_to_go, "value function", t, x) * (-1 if self.maximize else 1)

    def law(self, t: ArrayLike, x: ArrayLike) -> Array:
        """In KL control, the best chance of each of `diagnostics["outcomes"]`."""
        return self._call(self.chosen_law, "transition law", t, x)

    def _call(self, function: StateFunction | None, what: str, t: ArrayLike, x: ArrayLike) -> Array:
        if function is None:
            raise ProblemError(f"the method '{self.method}' gives no {what}")
        count = sum(self.trajectory[name][0].size for name in self.states)
        times, states = np.asarray(t, dtype=float), np.atleast_1d(np.asarray(x, dtype=float))
        if count == 1 and states.shape[-1] != 1:
            states = states[..., None]
        if states.shape[-1] != count:
            raise ProblemError(
                f"x must have {count} entries ({', '.join(self.states)}), not {states.shape[-1]}"
            )
        batch = np.broadcast_shapes(times.shape, states.shape[:-1])
        result = function(
            np.broadcast_to(times, batch).ravel(), np.broadcast_to(states, (*batch, count)).reshape(-1, count)
        )
        return result.reshape(batch + result.shape[1:])

    def to_dict(self) -> dict[str, Any]:
        """What `ocdsl solve --json` prints."""
        from ocdsl.results.files import summary

        return summary(self)

    def save(self, path: str | PathLike[str]) -> None:
        """Write `.npz` (everything, for `load_solution`), `.json` or `.csv` (the trajectory)."""
        from ocdsl.results.files import save

        save(self, path)

    def plot(self, path: str | PathLike[str] | None = None) -> Figure:
        """Draw the path, and any maps and learning curves; write it to `path` if one is given."""
        from ocdsl.results.plots.solutions import plot

        return plot(self, path)


class SolveError(Exception):
    """There is no trustworthy answer. `status` is a word or two, such as "infeasible"."""

    def __init__(self, status: str, message: str, solution: Solution | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.solution = solution  # the last iterate
        self.method = ""
        self.seed: int | None = None

    def _render_traceback_(self) -> list[str]:
        """IPython shows these lines in place of a traceback."""
        return f"no answer{self.method and f' from {self.method}'} ({self.status}): {self}".splitlines()

    def to_dict(self) -> dict[str, Any]:
        """What `ocdsl solve --json` prints: the last iterate, or the same keys with nothing in them."""
        nothing = Solution(
            np.nan, np.nan, np.empty(0), {}, {}, {}, status=self.status, method=self.method, seed=self.seed
        )
        return (self.solution or nothing).to_dict() | {"message": str(self)}
