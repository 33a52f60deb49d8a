"""What a method is. Declaring one is cheap: its heavy imports wait until `solve` is called."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, TypeVar

if TYPE_CHECKING:
    from ocdsl.model.model import Model
    from ocdsl.results.solution import Solution

Options = TypeVar("Options")
Progress = Callable[[str, float, float | None], None]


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
class Method(Generic[Options]):
    """Both functions get a model that minimises: the driver turns a reward round, and the answer back."""

    name: str
    summary: str  # the problems that it is for; it completes "for …"
    options: type[Options]  # a frozen dataclass whose fields come from `option`
    fit: "Callable[[Model], object]"  # raises Unfit; it is quick, and imports no solver
    solve: "Callable[[Model, Options, Run], Solution]"  # raises SolveError
    warm_starts: bool = False  # whether it uses `Run.start`
    random: bool = False  # whether its answer depends on the seed, so that each run should get a new one
