"""What a rollout runs: registers, and the expressions that update them. All of it is graph, none kernel."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ocdsl.model.expr import Array, Expr
from ocdsl.model.graph import substitute, substitute_all, symbol

Updates = Mapping[Expr, Expr]
"""New values by register, all computed from the old ones."""

# With the model's time, which is the step's start, these make up the clock. No name in a file has a space.
MIDDLE, END, DT = (symbol(f"step {name}", "time") for name in ("middle", "end", "length"))
LUCK = symbol("path luck", "auxiliary")  # one uniform number a path
TINY = symbol("tiny number", "param")  # the square root of the precision's rounding unit
TEMPERATURE = symbol("the temperature", "param")  # a cost over this is an action
MOST_FED_BACK = 160  # states and normals together; a larger process is steered without feedback


def clock(time: Expr, starts: Array, ends: Array) -> dict[Expr, Array]:
    return {time: starts, MIDDLE: (starts + ends) / 2, END: ends, DT: ends - starts}


@dataclass(frozen=True, eq=False)
class Process:
    time: Expr
    states: Sequence[Expr]  # the registers that a launch gives a start
    periods: Sequence[Expr]  # of each state; zeros if it is not periodic
    normals: Sequence[Expr]  # standard, and drawn anew each step
    start: Updates  # of the other registers
    step: Updates
    events: Sequence[tuple[Expr, Updates]]  # after a step, each is applied if its condition holds on any path
    live: Expr  # whether further steps can change anything
    action: Expr  # at the end; the path's weight is exp(-action)
    # The weighted means that are wanted:
    kick: Sequence[Expr]  # on the first step
    outcomes: Sequence[Expr]  # at the end
    observed: Sequence[Expr]  # at the end of each recorded interval
    integrands: Sequence[Expr]  # summed over the steps of each recorded interval
    hints: Sequence[Expr] = ()  # for each array of normals, a direction in which a guide may want to push it
    discrete: bool = False  # in time; states may then be whole numbers, whose quotients must be exact

    def rewritten(self, replacements: Mapping[Expr, Expr]) -> "Process":
        """With these in all that updates a register."""

        def within(updates: Updates) -> Updates:
            return dict(zip(updates, substitute_all(list(updates.values()), replacements), strict=True))

        events = [(substitute(test, replacements), within(updates)) for test, updates in self.events]
        return replace(self, start=within(self.start), step=within(self.step), events=events)
