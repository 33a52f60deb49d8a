"""The two arrays through which the kernels and their caller talk."""

from enum import IntEnum


class Dial(IntEnum):
    """The first entries of the memory."""

    # Set by the caller.
    STEPS = 0
    SHIFT = 1  # where the plan's first step lies among those of the last plan
    STRETCH = 2  # the length of its steps in theirs
    CORRELATION = 3  # of the search's noise from step to step
    RATE = 4
    LAMBDA = 5  # 0 if the search's noise is not the model's own
    FRACTION = 6  # of the paths that are to count; 0 keeps the temperature
    ADAPTS = 7  # whether sigma does
    MODE = 8
    SPARED = 9  # the steps before this one get no noise
    # Kept by the update.
    HELD = 10  # steps in the last plan
    ROUND = 11  # updates so far, which numbers the noise
    TEMPERATURE = 12
    FOCUS = 13  # sigma as a share of the reach
    # Reported by the update.
    ESS = 14
    SURVIVORS = 15
    UNDEFINED = 16
    LEAST = 17


class Mode(IntEnum):
    SEARCH = 0
    REPAIR = 1  # a path is better the longer it lives, whatever it costs
    TRACE = 2  # with no noise at all; the first path's states are recorded


class Layout:
    """Where the rest of the memory starts. Each part but `state` and `plan` has one entry a lever."""

    def __init__(self, states: int, levers: int) -> None:
        self.state = len(Dial)
        starts = range(self.state + states, self.state + states + 5 * levers, levers)
        # `reach` is the widest noise. It follows the size of the plan, but is at least `base`.
        self.low, self.high, self.base, self.reach, self.plan = starts


class Sum(IntEnum):
    """The first entries of a task's row. The weighted noise follows, and then the plan that it was added to.

    Weights are relative to the row's least cost.
    """

    LEAST = 0
    WEIGHT = 1
    SQUARES = 2
    CAUTIOUS = 3  # the weight of the paths that search at half of sigma
    SURVIVORS = 4
    UNDEFINED = 5
