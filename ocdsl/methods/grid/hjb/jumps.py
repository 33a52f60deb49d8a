"""A jump in the final cost makes an unbounded control infinite, and the scheme settles on a wrong value."""

import numpy as np

from ocdsl.derive.structure import Unfit
from ocdsl.methods.grid.hjb.equation import Equation
from ocdsl.methods.grid.hjb.minimiser import unbounded
from ocdsl.methods.grid.lattice import Lattice
from ocdsl.methods.grid.refinement import switches
from ocdsl.model.expr import Array, Expr

_BISECTIONS = 40
_NEGLIGIBLE = 1e-4  # as a share of the cost's range


def refuse_jump(equation: Equation, lattice: Lattice) -> None:
    """Closes in on each switch between two points. A cost whose pieces meet there is let through."""
    strong = [control.of for control in equation.real if unbounded(equation, control)]
    if not strong or equation.model.stop or equation.model.endless:
        return
    time, points = equation.model.time, lattice.points
    end = {time.symbol: equation.model.value(time.end)}

    def at(expr: Expr, where: Array) -> Array:
        return np.asarray(equation.at(where, end)(expr))

    for switch in switches(equation.terminal):
        sides = at(switch, points).reshape(lattice.counts)
        costs = at(equation.terminal, points)
        least = _NEGLIGIBLE * np.ptp(np.nan_to_num(costs, posinf=0, neginf=0))
        for axis, step in enumerate(np.diag(lattice.spacing)):
            crossed = np.diff(sides, axis=axis, append=sides.take([-1], axis)) != 0
            if not len(near := points[crossed.ravel()]):
                continue
            far, side = near + step, at(switch, near)
            for _ in range(_BISECTIONS):
                middle = (near + far) / 2
                same = (at(switch, middle) == side)[:, None]
                near, far = np.where(same, middle, near), np.where(same, far, middle)
            if (abs(at(equation.terminal, far) - at(equation.terminal, near)) > least).any():
                reason = f"the final cost jumps, so '{strong[0].name}' would be infinite there; bound it"
                raise Unfit(strong[0].span, reason)
