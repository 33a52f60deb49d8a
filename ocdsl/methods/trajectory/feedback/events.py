"""How the curvature of the cost-to-go starts at the end, and changes at waypoints, jumps and switches."""

from dataclasses import replace

import casadi as ca
import numpy as np

from ocdsl.lowering.casadi import Integers
from ocdsl.methods.trajectory.feedback.expansion import (
    PENALTY,
    Expansion,
    Local,
    binding,
    derivatives,
    penalty,
)
from ocdsl.model.expr import Array


class NoGain(Exception):
    """Before this point the optimal control has no derivative in the state, or none that is known."""


def minimised(form: Array, kept: int) -> tuple[Array, Array]:
    """A quadratic form at its least over all but the first arguments, and the gain that attains that."""
    try:
        np.linalg.cholesky(form[kept:, kept:])
        gain = -np.linalg.solve(form[kept:, kept:], form[kept:, :kept])
    except np.linalg.LinAlgError:
        raise NoGain("the optimum is not a strict one to second order") from None
    least = form[:kept, :kept] + form[:kept, kept:] @ gain
    if not np.isfinite(least).all():
        raise NoGain("the problem has no second derivatives along the path")
    return (least + least.T) / 2, np.asarray(gain, float)


def switched(curvature: Array, before: Local, after: Local) -> Array:
    """Across a jump of a control, whose time moves with the state."""
    return minimised(_in_state_and_time(curvature, before, after), len(curvature))[0]


def cornered(curvature: Array, before: Local, after: Local) -> Array:
    """Across the time at which one limit on a control takes over from another, if one does."""
    old, new = (np.append(side.binds, side.held) for side in (before, after))
    if (before.binds == after.binds).all() or not ((old & ~new).any() and (new & ~old).any()):
        return curvature
    form = _in_state_and_time(curvature, before, replace(after, rates=before.rates))
    if not form[-1, -1] < 0:  # the limits force this time, so the cost is at its greatest there
        raise NoGain("two limits on a control meet without crossing")
    return np.asarray(form[:-1, :-1] - np.outer(form[-1, :-1], form[-1, :-1]) / form[-1, -1])


def _in_state_and_time(curvature: Array, before: Local, after: Local) -> Array:
    """The second variation in the state, and in the time at which one arc gives way to the next."""
    n = len(curvature)
    rate, next_rate = before.rates[0], after.rates[0]
    slope, next_slope = before.gradient[0, :n], after.gradient[0, :n]
    carried = np.column_stack([np.eye(n), rate - next_rate])
    form = carried.T @ curvature @ carried
    form[:n, n] += slope - next_slope
    form[n, :n] += slope - next_slope
    form[n, n] += (
        (slope - 2 * next_slope) @ rate + next_slope @ next_rate + before.ageing[0] - after.ageing[0]
    )
    return np.asarray(form)


class Events:
    """`form` is the second variation of all that binds once, in the inputs of `Formulation.ends`."""

    def __init__(self, expansion: Expansion) -> None:
        self.expansion, path, problem, scales = expansion, expansion.path, expansion.problem, expansion.scales
        self.problem, multipliers, rows = problem, expansion.duals.ends, problem.end_rows
        self.binds = rows.equal | binding(
            multipliers * scales.ends / scales.objective, -path.ends / scales.ends
        )
        self.binds[0] = False
        if (lasting := np.flatnonzero(self.binds & problem.integral_weights.any(axis=1))).size:
            line = rows.spans[lasting[-1]].line
            raise NoGain(f"the control depends on an integral so far (line {line}); make that a state")
        if problem.held_rows.stop > problem.held_rows.start:
            raise NoGain("the problem uses a value of the whole path along that path")
        self.binds[problem.first_link :] = False

        times = np.full(len(path.times), scales.time)
        units = np.concatenate([np.tile(expansion.units, len(problem.taps)), scales.reach[problem.c], times])
        inputs, weights = path.end_inputs[None], multipliers[None] / scales.objective
        jacobian, hessian = derivatives(problem.ends, inputs, weights, np.arange(len(units)))
        self.jacobian = jacobian[0] * units
        self.form = hessian[0] * np.outer(units, units) + penalty(self.jacobian[self.binds])
        self.later = np.zeros(0, np.intp)  # the inputs that the sweep has passed

    def at_end(self) -> Array:
        """A free end time is chosen anew, as are the variables that only the ends hold."""
        problem, n = self.problem, self.problem.nx
        last, size = len(problem.timeline.events) - 1, len(self.form)
        tap, chosen = self._tap(last, False)[:n], self._free_variables()
        moves = [size - 1] if not problem.timeline.fixed[last] else []
        self.later = np.concatenate([tap, chosen, moves]).astype(np.intp)
        count = n + len(chosen) + len(moves)
        form, own = np.zeros((count, count)), np.arange(n - len(tap), count)
        form[np.ix_(own, own)] = self.form[np.ix_(self.later, self.later)]
        form[:n, :n] += self._limits_at_end()
        if moves:
            end, time = (
                self.expansion.within(len(self.expansion.path.mesh) - 1, np.ones(1)),
                self.expansion.scales.time,
            )
            rate, slope = end.rates[0] * time, end.gradient[0, :n] * time
            carried = np.eye(count)
            carried[:n, -1] = rate
            form = carried.T @ form @ carried
            form[:n, -1] += slope
            form[-1, :n] += slope
            form[-1, -1] += slope @ rate + end.ageing[0] * time**2
        form[n:, n:] += np.eye(count - n) / PENALTY  # a variable may have no effect
        return minimised(form, n)[0]

    def across(self, event: int, curvature: Array) -> Array:
        """From just after an event to just before it."""
        problem, n = self.problem, self.problem.nx
        if not problem.timeline.fixed[event]:
            raise NoGain("a phase's end or a waypoint has a free time")
        tap = self._tap(event, False)
        if not len(tap):
            return curvature
        if self.form[np.ix_(tap, self.later)].any() or self.form[tap[n:]].any():
            raise NoGain("a waypoint is tied to a control or to a later time")
        self.later = np.append(self.later, tap)
        for link in np.flatnonzero(problem.timeline.phase_ends == event):
            rows = problem.first_link + link * n + np.arange(n)
            jump = self.jacobian[np.ix_(rows, tap[:n])] / self.expansion.units[:n, None]
            curvature = jump.T @ curvature @ jump
        return np.asarray(curvature + self.form[np.ix_(tap[:n], tap[:n])])

    def _tap(self, event: int, after: bool) -> Integers:
        taps, width = self.problem.taps, self.problem.u.stop
        if (event, after) not in taps:
            return np.zeros(0, np.intp)
        return taps.index((event, after)) * width + np.arange(width)

    def _free_variables(self) -> Integers:
        problem, constants = self.problem, self.expansion.path.constants
        room = np.minimum(constants - problem.lower[problem.c], problem.upper[problem.c] - constants)
        free = room > 1e-6 * self.expansion.scales.reach[problem.c]
        on_path = np.array(ca.which_depends(problem.point.outputs, problem.z, 1, False), bool)[problem.c]
        first = len(problem.taps) * problem.u.stop
        timing = self.jacobian[self.binds & (self.jacobian[:, -1] != 0), first : first + len(free)].any(
            axis=0
        )
        if (free & on_path & timing).any():
            raise NoGain("the free end time is used along the path")
        return first + np.flatnonzero(free & ~on_path)

    def _limits_at_end(self) -> Array:
        """A limit on the states that is reached only at the end is an end constraint."""
        expansion, problem, path = self.expansion, self.problem, self.expansion.path
        n, pure, last = problem.nx, ~problem.mixed, np.array([len(path.mesh) - 1])
        form = PENALTY * np.diag(expansion.states_on_bounds()[-1])
        z = path.inputs(path.x[-1:], path.u[-1:], last, np.ones(1))
        values = problem.point(z)[:, n + problem.nq :]
        if problem.discrete:
            if (pure & (problem.active(z) != 0) & (values > -1e-6 * expansion.scales.path)).any():
                raise NoGain("a constraint on the states binds at the last step")
            return np.asarray(form)
        multipliers = expansion.duals.path[-1:] * pure
        binds = (expansion.binds(multipliers, values) & pure)[0]
        weights = np.pad(multipliers, ((0, 0), (n + problem.nq, 0))) / expansion.scales.objective
        jacobian, hessian = derivatives(problem.point, z, weights, np.arange(n))
        units = expansion.units[:n]
        normals = jacobian[0, n + problem.nq :][binds] * units
        return np.asarray(form + np.nan_to_num(hessian[0]) * np.outer(units, units) + penalty(normals))
