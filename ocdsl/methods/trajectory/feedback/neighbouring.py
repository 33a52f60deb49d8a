"""Neighbouring-optimal feedback: a Riccati sweep along the optimum (Bryson and Ho, chapter 6)."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.polynomial import chebyshev
from numpy.typing import ArrayLike

from ocdsl.methods.trajectory.feedback.events import Events, NoGain, cornered, minimised, switched
from ocdsl.methods.trajectory.feedback.expansion import PENALTY, Expansion, Local
from ocdsl.methods.trajectory.mesh import HIGHEST_DEGREE
from ocdsl.methods.trajectory.path import Path
from ocdsl.methods.trajectory.radau import Scheme, radau
from ocdsl.methods.trajectory.scaling import Scales
from ocdsl.model.expr import Array
from ocdsl.results.policies import PathFeedback
from ocdsl.results.solution import Deferred, StateFunction

if TYPE_CHECKING:
    from ocdsl.methods.trajectory.direct import Optimum

_NODES = (1 + chebyshev.chebpts2(HIGHEST_DEGREE + 1)) / 2  # of a panel; they hold the path exactly
_TAIL = np.linalg.inv(chebyshev.chebvander(2 * _NODES - 1, HIGHEST_DEGREE))[-2:]
_TOLERANCE, _WORST = 1e-6, 1e-3  # of a gain: what is aimed at, and what is borne once the work runs out
_NARROWEST, _BEFORE_A_TARGET = 1e-5, 2e-3  # panels, as parts of the horizon
_PATIENCE = 200  # halvings of a small problem, after which the narrowest panel doubles


class _Panel(NamedTuple):
    interval: int
    left: float
    right: float
    gains: Array  # at its nodes


def neighbouring_feedback(optimum: Optimum) -> StateFunction | None:
    """The work waits until the feedback is first used."""
    path = optimum.path
    if not (path.problem.nu and path.problem.nx and path.duration > 0):
        return None
    return Deferred(partial(_feedback, path, optimum.search.scales))


@np.errstate(all="ignore")
def _feedback(path: Path, scales: Scales) -> PathFeedback:
    expansion, problem, mesh = Expansion(path, scales), path.problem, path.mesh
    sweep = _Steps(expansion) if problem.discrete else _Flow(expansion)
    panels, obstacle = sweep.panels()
    intervals, left, right, gains = (np.array(column[::-1]) for column in zip(*panels, strict=True))
    edges = np.append(path.time(mesh.position(intervals, left)), path.times[-1])
    nodes = np.zeros(1) if problem.discrete else _NODES
    places = np.repeat(intervals, len(nodes)), (left[:, None] + np.outer(right - left, nodes)).ravel()
    x, u = (mesh.interpolate(v, *places).reshape(len(left), len(nodes), -1) for v in (path.x, path.u))
    return PathFeedback(
        edges=np.floor(edges + 0.5) if problem.discrete else edges,
        nodes=nodes,
        matrices=gains * expansion.units[problem.u, None] / expansion.units[problem.x],
        centre=np.zeros(problem.nx),
        path=np.concatenate([x, u], axis=2)[..., None],
        lower=problem.lower[problem.u],
        upper=problem.upper[problem.u],
        obstacle=obstacle,
    )


class _Sweep(ABC):
    """Backwards over the intervals, with `curvature` the Hessian of the cost-to-go."""

    def __init__(self, expansion: Expansion) -> None:
        self.expansion, self.problem, self.mesh = expansion, expansion.problem, expansion.path.mesh
        self.on_bounds = expansion.states_on_bounds()

    def panels(self) -> tuple[list[_Panel], str]:
        """The last first, and what stopped the sweep. Before that, only a control on its bound has a gain."""
        done: list[_Panel] = []
        obstacle, interval = "", len(self.mesh) - 1
        try:
            events = Events(self.expansion)
            self.curvature = events.at_end()
            for interval in reversed(range(len(self.mesh))):
                if interval + 1 in self.mesh.stage_starts[1:-1]:
                    self.curvature = events.across(int(self.mesh.stages[interval + 1]), self.curvature)
                done += list(self.through(interval))
        except NoGain as reason:
            time = self.expansion.path.time(self.mesh.edges[interval + 1 :][:1])[0]
            obstacle = f"there is no gain before {self.problem.model.time.symbol.name} = {time:.6g}: {reason}"
            done += map(self.unknown, reversed(range(interval + 1)))
        return done, obstacle

    @abstractmethod
    def through(self, interval: int) -> Iterator[_Panel]:
        """Move the curvature from the interval's end to its start."""

    @abstractmethod
    def unknown(self, interval: int) -> _Panel:
        """With no gain for a control on its bound, and NaN for the others."""

    def _blank(self, interval: int, held: ArrayLike, nodes: int) -> _Panel:
        gains = np.where(held, 0, np.nan)[:, None] * np.ones((nodes, 1, self.problem.nx))
        return _Panel(interval, 0, 1, gains)

    def _step(self, ahead: Array, cost: Array, held: Array, curvature: Array) -> tuple[Array, Array]:
        """The curvature and the gain one step earlier. `ahead` maps states and controls to states."""
        n, free = self.problem.nx, np.flatnonzero(np.logical_not(held))
        kept = np.append(np.arange(n), n + free)
        form = (cost + ahead.T @ curvature @ ahead)[np.ix_(kept, kept)]
        gain = np.zeros((len(held), n))
        curvature, gain[free] = minimised(form, n)
        return curvature, gain


class _Steps(_Sweep):
    def __init__(self, expansion: Expansion) -> None:
        super().__init__(expansion)
        self.local = expansion.at_steps()

    def through(self, interval: int) -> Iterator[_Panel]:
        local = self.local
        ahead = local.slopes[interval] + np.eye(*local.slopes.shape[1:])
        curvature = self.curvature + PENALTY * np.diag(self.on_bounds[interval])
        self.curvature, gain = self._step(ahead, local.hessian[interval], local.held[interval], curvature)
        yield _Panel(interval, 0, 1, gain[None])

    def unknown(self, interval: int) -> _Panel:
        return self._blank(interval, self.local.held[interval], 1)


class _Flow(_Sweep):
    """Each interval is halved into panels until a polynomial holds the gain on each."""

    def __init__(self, expansion: Expansion) -> None:
        super().__init__(expansion)
        self.work = 0
        self.later: Local | None = None  # at the last edge where it was clear which limits bind
        self.scheme = radau(7 if self.problem.nx <= 12 else 3)  # for the step from one node to the next

    def through(self, interval: int) -> Iterator[_Panel]:
        self._refuse_state_limits(interval)
        self._cross_switch(interval)
        share = self.expansion.path.lengths[interval] / self.expansion.path.duration
        pending = [(0.0, 1.0)]
        while pending:
            left, right = pending.pop()
            width, aiming = (right - left) * share, abs(self.curvature).max() > PENALTY / 10
            affordable = _NARROWEST * 2 ** (self.work // _PATIENCE)
            narrowest = max(affordable, min(_BEFORE_A_TARGET, share / 20) * aiming)
            curvature, gains, tail, step_error = self._panel(interval, left, right)
            if max(tail, step_error) > _TOLERANCE and width > narrowest:
                self.work += 1 + self.problem.nx**2 // 250
                pending += [(left, (left + right) / 2), ((left + right) / 2, right)]
                continue
            if step_error > _WORST and not aiming:
                raise NoGain("the closed loop is too fast to follow over so long a horizon")
            if tail > _WORST or (aiming and tail > _TOLERANCE):  # a jump or a pole, which no polynomial holds
                gains[:] = gains[0]
            self.curvature = curvature
            yield _Panel(interval, left, right, gains)

    def unknown(self, interval: int) -> _Panel:
        return self._blank(interval, self.expansion.within(interval, _NODES).held.all(axis=0), len(_NODES))

    def _refuse_state_limits(self, interval: int) -> None:
        problem, path = self.problem, self.expansion.path
        nodes = np.flatnonzero(self.mesh.intervals[:-1] == interval)
        binds = self.expansion.binds(self.expansion.duals.path[nodes], path.constraints[nodes])
        spans = [problem.path_rows.spans[k] for k in np.flatnonzero(binds.any(axis=0) & ~problem.mixed)]
        owners = [state.set.span for state in problem.model.states for _ in range(state.symbol.size)]
        spans += [owners[k] for k in np.flatnonzero(self.on_bounds[nodes].any(axis=0))]
        if spans:
            raise NoGain(f"a limit on the states (line {spans[0].line}) binds")
        lasting = path.lengths[interval] > _BEFORE_A_TARGET * path.duration
        if lasting and self.expansion.within(interval, _NODES).crowded.all():
            raise NoGain("constraints bind together that leave no control free, so they limit the states")

    def _cross_switch(self, interval: int) -> None:
        """At the interval's end."""
        expansion = self.expansion
        before, later = expansion.within(interval, np.ones(1)), self.later
        if interval + 1 in self.mesh.stage_starts:
            self.later = before
            return
        u = expansion.path.controls(np.array([interval, interval + 1]), np.array([1.0, 0.0]))
        jumps = abs(u[1] - u[0]) > 0.05 * expansion.units[self.problem.u]
        after = expansion.within(interval + 1, np.zeros(1))
        if jumps.any() and not np.allclose(before.rates, after.rates, 1e-3, 1e-9):
            self.curvature, self.later = switched(self.curvature, before, after), before
        elif later is not None and not before.crowded.any():
            self.curvature, self.later = cornered(self.curvature, before, later), before

    def _panel(self, interval: int, left: float, right: float) -> tuple[Array, Array, float, float]:
        """The curvature at its start, the gains at its nodes, and the errors of its polynomial and steps."""
        tau, count, middle = left + (right - left) * _NODES, len(_NODES) - 1, len(_NODES) // 2 - 1
        # The longest step is also taken in two halves, to show its error.
        half = (tau[middle + 1] - tau[middle]) / 2
        starts = np.append(tau[:-1], [tau[middle], tau[middle] + half])
        widths = np.append(np.diff(tau), [half, half])
        stages = self.expansion.within(interval, (starts + np.outer(self.scheme.nodes, widths)).T.ravel())
        aheads, costs = _condensed(self.scheme, stages, widths * self.expansion.path.lengths[interval])
        local, held = self.expansion.within(interval, tau), stages.held.reshape(len(starts), -1)

        def before(k: int, curvature: Array) -> Array:
            return self._step(aheads[k], costs[k], held[k], curvature)[0]

        gains, curvatures = [self._gain(local, count, self.curvature)], [self.curvature]
        for k in reversed(range(count)):
            curvatures.insert(0, before(k, curvatures[0]))
            gains.insert(0, self._gain(local, k, curvatures[0]))
        finer = before(count, before(count + 1, curvatures[middle + 1]))
        errors = np.maximum(
            _errors(np.array(curvatures), finer - curvatures[middle]),
            _errors(np.array(gains), self._gain(local, middle, finer) - gains[middle]),
        )
        return curvatures[0], np.array(gains), errors[0], errors[1]

    def _gain(self, local: Local, k: int, curvature: Array) -> Array:
        n, free = self.problem.nx, np.flatnonzero(~local.held[k])
        in_controls = local.hessian[k][np.ix_(n + free, n + free)]
        if not (np.linalg.eigvalsh(np.nan_to_num(in_controls)) * self.expansion.span > 1e-12).all():
            raise NoGain("the Hamiltonian has no curvature in a control, as on a singular arc")
        gain = np.zeros((self.problem.nu, n))
        coupling = local.hessian[k][n + free, :n] + local.slopes[k][:, n + free].T @ curvature
        gain[free] = -np.linalg.solve(in_controls, coupling)
        return gain


def _condensed(scheme: Scheme, stages: Local, lengths: Array) -> tuple[Array, Array]:
    """Radau steps as a discrete-time problem, in a step's first state and the controls at its stages."""
    count, (_, n, width) = len(scheme.nodes), stages.slopes.shape
    steps, m = len(lengths), width - n
    slopes = stages.slopes.reshape(steps, count, n, width) * lengths[:, None, None, None]
    system = np.tile(np.kron(scheme.differences[:, 1:], np.eye(n)), (steps, 1, 1))
    causes = np.zeros((steps, count * n, n + count * m))
    causes[:, :, :n] = -np.kron(scheme.differences[:, :1], np.eye(n))
    spread = np.zeros((steps, count, width, n + count * m))  # to each stage's states and controls
    for k in range(count):
        x, u = slice(k * n, (k + 1) * n), slice(n + k * m, n + (k + 1) * m)
        system[:, x, x] -= slopes[:, k, :, :n]
        causes[:, x, u] = slopes[:, k, :, n:]
        spread[:, k, n:, u] = np.eye(m)
    spread[:, :, :n] = np.linalg.solve(system, causes).reshape(steps, count, n, -1)
    weights = np.outer(lengths, scheme.weights)[..., None, None]
    costs = (
        np.swapaxes(spread, 2, 3) @ (weights * stages.hessian.reshape(steps, count, width, width)) @ spread
    )
    return spread[:, -1, :n], costs.sum(axis=1)


def _errors(values: Array, step_error: Array) -> Array:
    errors = np.array([abs(np.tensordot(_TAIL, values, 1)).max(), abs(step_error).max()])
    return np.asarray(errors / max(1, abs(values).max()))
