"""What a method is. Declaring one is cheap: its heavy imports wait until `solve` is called."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, Literal, Protocol, TypeVar

if TYPE_CHECKING:
    from ocdsl.model.expr import Array
    from ocdsl.model.model import Model
    from ocdsl.results.solution import Solution

Options = TypeVar("Options")
Progress = Callable[[str, float, float | None], None]
# What an objective is. All but an approximation are the optimum, or lie on its costly side.
Figure = Literal["optimum", "local optimum", "policy's cost", "bound", "approximation"]


def option(default: Any, help: str, *, least: float | None = None, above: float | None = None) -> Any:
    """A field of a method's options. Its type (int, float, bool, a Literal of words, or one of these
    or None) and these limits are checked before the method runs."""
    return field(default=default, metadata={"help": help, "least": least, "above": above})


def _silent(label: str, done: float, total: float | None) -> None:
    pass


@dataclass(frozen=True)
class Run:
    """What every method is given beside its own options."""

    seed: int = 0
    progress: Progress = _silent  # (what is going on, how much is done, out of how much); cheap to call
    start: "Solution | None" = None  # an earlier solution to start from


@dataclass(frozen=True)
class ControllerOptions:
    """What every controller takes. A method's own options extend these."""

    horizon: float | Literal["shrinking"] | None = option(
        None, "the length of each plan, or 'shrinking' to keep its end; by default, the problem's", above=0
    )


class Planner(Protocol):
    """A method's side of a controller. It keeps its last plan, to start the next from."""

    @property
    def diagnostics(self) -> dict[str, Any]: ...

    def step(
        self, model: "Model", varied: Collection[str], x: "Array", start: float, end: float | None
    ) -> "Array":
        """The flat control at `start`. An end of None is the model's free one. Raises SolveError.

        The models differ only in their params, and `varied` names those that the user has given so far.
        """

    def plan(self) -> "Solution | None": ...

    def reset(self) -> None: ...


@dataclass(frozen=True)
class Planning:
    """How a method controls over a receding horizon. Its models' horizons are never endless."""

    options: type[ControllerOptions]
    fit: "Callable[[Model], object]"
    planner: Callable[[Any, Run], Planner]  # from the options
    refits: bool = True  # whether new values of params can make a model unfit
    noisy: bool = False  # whether it plans for the model's noise even though it draws none
    shrinks: bool = False  # whether it aims at the end, so that `simulate` keeps that end by default


@dataclass(frozen=True)
class Method(Generic[Options]):
    """Its functions get a model that minimises: the driver turns a reward round, and the answer back."""

    name: str
    summary: str  # the problems that it is for; it completes "for …"
    options: type[Options]  # a frozen dataclass whose fields come from `option`
    fit: "Callable[[Model], object]"  # raises Unfit; it is quick, and imports no solver
    solve: "Callable[[Model, Options, Run], Solution]"  # raises SolveError
    warm_starts: bool = False  # whether it uses `Run.start`
    random: bool = False  # whether its answer depends on the seed, so that each run should get a new one
    figure: Figure = "optimum"  # what `verify` may conclude from its objective
    planning: Planning | None = None
    # From the names of the params that a sweep varies, a `solve` that carries work over between its calls.
    sweeper: "Callable[[Collection[str]], Callable[[Model, Options, Run], Solution]] | None" = None
