"""What a solver of listed beliefs hands back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ocdsl.model.expr import Array
from ocdsl.results.beliefs import BeliefTable
from ocdsl.results.solution import StateFunction

ROUNDING = 1e-15  # of one step, relative to the values


@dataclass(frozen=True)
class Plan:
    policy: BeliefTable
    value: StateFunction
    objective: float  # without the `initial` terms and the constants
    error: float
    steps: int  # that were solved
    beliefs: int
    ties: Sequence[int]  # the best controls at the start
    table: Mapping[str, Array] = field(default_factory=dict)
