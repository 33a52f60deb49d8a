"""One step of a Process, as every kernel takes it."""

from collections.abc import Callable, Iterable, Mapping

from ocdsl.lowering.kernel import Lowering, Scope, Window
from ocdsl.methods.sampling.process import DT, END, MIDDLE, Process, Updates
from ocdsl.model.expr import Expr
from ocdsl_codegen import BOOL, Kernel, Type, any_lane


def clocked(kernel: Kernel, real: Type, process: Process, *more: Expr) -> Lowering:
    """With what only the clock, and these, decide in a table."""
    return Lowering(kernel, real, (process.time, MIDDLE, END, DT, *more), exact=process.discrete)


def update(scope: Scope, places: Mapping[Expr, Window], updates: Updates) -> None:
    scope.assign((places[register], value) for register, value in updates.items())


def advance(
    kernel: Kernel, process: Process, places: Mapping[Expr, Window], scope: Callable[[], Scope]
) -> None:
    """`scope` makes a new one each time, since a scope remembers the registers that it has read."""
    update(scope(), places, process.step)
    react(kernel, process.events, places, scope)


def react(
    kernel: Kernel,
    events: Iterable[tuple[Expr, Updates]],
    places: Mapping[Expr, Window],
    scope: Callable[[], Scope],
) -> None:
    for condition, updates in events:
        after = scope()
        with kernel.when(any_lane(after(condition, BOOL))):
            update(after, places, updates)
