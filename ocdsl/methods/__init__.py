"""The registry."""

import math
from typing import Any

from ocdsl.methods.agents.coordination import COORDINATION
from ocdsl.methods.agents.variational import VARIATIONAL
from ocdsl.methods.discrete import DP, KL, POLICY_ITERATION, VALUE_ITERATION
from ocdsl.methods.grid.hjb import HJB
from ocdsl.methods.grid.linear import LINEAR_BELLMAN
from ocdsl.methods.learning import LEARNERS
from ocdsl.methods.method import Method
from ocdsl.methods.riccati import RICCATI
from ocdsl.methods.sampling import LAPLACE, PATH_INTEGRAL, SMOOTHER
from ocdsl.methods.sampling.mppi import MPPI
from ocdsl.methods.sampling.pice import PICE
from ocdsl.methods.trajectory import DIRECT
from ocdsl.methods.trajectory.indirect import PMP

_ALL: tuple[Method[Any], ...] = (
    *(RICCATI, DIRECT, PMP, LINEAR_BELLMAN, HJB),
    *(PATH_INTEGRAL, LAPLACE, PICE, MPPI, SMOOTHER),
    *(COORDINATION, VARIATIONAL),
    *(DP, VALUE_ITERATION, POLICY_ITERATION, KL),
    *LEARNERS,
)
METHODS = {method.name: method for method in _ALL}

# With no method named, the first of these runs that fits, with at most that many states.
AUTOMATIC: tuple[tuple[Method[Any], float], ...] = (
    (RICCATI, math.inf),
    (DIRECT, math.inf),  # it takes no finite states, and is more exact than a grid on real ones
    (DP, math.inf),
    (POLICY_ITERATION, math.inf),
    (KL, math.inf),
    (COORDINATION, math.inf),
    (LINEAR_BELLMAN, 2),
    (HJB, 2),
    (PATH_INTEGRAL, math.inf),
    (HJB, math.inf),
    (PICE, math.inf),  # only schedules get this far
    (VARIATIONAL, math.inf),
    (MPPI, math.inf),
    (SMOOTHER, math.inf),
)

# Those whose rollouts a cluster can share.
SPREAD: tuple[Method[Any], ...] = (PATH_INTEGRAL, PICE, SMOOTHER)
