"""A problem on one mesh, as a nonlinear program."""

from dataclasses import dataclass, replace
from functools import cache, cached_property

import casadi as ca
import numpy as np

from ocdsl.lowering.casadi import Integers
from ocdsl.methods.trajectory import chatter, fences
from ocdsl.methods.trajectory.nlp import Block, Effort, Element, Program, Result
from ocdsl.methods.trajectory.path import Duals, Path, node_places, tap_places
from ocdsl.methods.trajectory.scaling import Scales
from ocdsl.model.expr import Array


@dataclass(frozen=True)
class Attempt:
    path: Path
    result: Result
    program: "Transcription"
    gap: float  # how far the objective may be from the best on this mesh

    @property
    def converged(self) -> bool:
        return not self.result.status

    @property
    def usable(self) -> bool:
        """Whether it will do as a step towards a finer mesh: IPOPT can crawl for long in a flat valley."""
        crawling = self.result.status == "Maximum_Iterations_Exceeded" and self.result.violations.max() < 1e-2
        return self.converged or (crawling and self.gap < 1e-2 * self.program.scales.objective)


class Transcription:
    """The attributes that are arrays hold positions among the program's unknowns, or among its rows."""

    def __init__(
        self, start: Path, scales: Scales, *, steadied: bool = False, unhurried: bool = False
    ) -> None:
        self.start, self.scales = start, scales
        self.problem, self.mesh = start.problem, start.mesh
        self.program = Program()
        # These rows come first, because the first of them is the objective.
        multipliers = start.duals.ends if start.duals else np.zeros(len(scales.ends))
        self.end_rows = self.program.rows.add(multipliers, self.problem.end_rows.lower, 0, scales.ends)
        self._add_unknowns()
        self._add_times(unhurried)
        self._add_ends()
        nodes = self.program.use(self.problem.node, len(self.mesh.intervals))
        points, tau = node_places(self.problem, self.mesh)
        self._gather(nodes, points, np.arange(len(points)), self.mesh.intervals, tau)
        self._add_dynamics(nodes)
        self._add_path_constraints(nodes)
        self._add_edge_constraints()
        self._add_smoothing(steadied)

    def solve(self, effort: Effort) -> Attempt:
        return self.attempt(self.program.prepared(effort).solve())

    def attempt(self, result: Result) -> Attempt:
        rows, columns, values = self.roughness.gather.arrays()
        smoothing = np.sum(np.bincount(rows, values * result.values[columns]) ** 2) * self.scales.objective
        return Attempt(self._path(result), result, self, result.gap + float(smoothing))

    def _add_unknowns(self) -> None:
        problem, start, mesh, add = self.problem, self.start, self.mesh, self.program.unknowns.add
        lower, upper, scale = problem.lower, problem.upper, self.scales.z
        self.x = add(start.x, lower[problem.x], upper[problem.x], self._state_scales)
        given = np.isfinite(problem.start)
        for bound in (self.program.unknowns.lower, self.program.unknowns.upper):
            bound[self.x[0, given]] = problem.start[given]
        pins, low, high = mesh.pins[mesh.intervals], lower[problem.u], upper[problem.u]
        self.u = add(start.u, np.where(pins > 0, high, low), np.where(pins < 0, low, high), scale[problem.u])
        self.constants = add(start.constants, lower[problem.c], upper[problem.c], scale[problem.c])
        self.one = add(1.0, 1.0, 1.0, 1.0)

    @cached_property
    def _state_scales(self) -> Array:
        """At each point. A state that leaves a singular zero, as under a root, goes by its own size."""
        problem, x = self.problem, abs(self.start.x)
        usual = self.scales.z[problem.x]
        leaving = (problem.start == 0) & fences.singular_at_zero(problem)[problem.x]
        return np.where(
            leaving & (x > 0), np.clip(100 * np.maximum.accumulate(x), 1e-18 * usual, usual), usual
        )

    def _add_times(self, unhurried: bool) -> None:
        """The anchors' times, and the durations between them, which with `unhurried` may not shrink.

        A duration is an unknown of its own because IPOPT always keeps to bounds, but not to rows.
        """
        mesh, program, scale = self.mesh, self.program, self.scales.time
        self.event_anchors = np.searchsorted(mesh.anchors, mesh.stage_starts)
        times = self.start.time(mesh.edges[mesh.anchors])
        freedom = np.full(len(times), np.inf)
        freedom[self.event_anchors[self.problem.timeline.fixed]] = 0
        self.anchors = program.unknowns.add(times, times - freedom, times + freedom, scale)
        durations, play = np.diff(times), freedom[:-1] + freedom[1:]
        least = np.where((play == 0) | unhurried, durations, 0)
        self.durations = program.unknowns.add(durations, least, durations + play, scale / len(durations))
        rows = program.rows.add(np.zeros(len(durations)), 0, 0, scale)
        program.linear.add(rows, self.durations).add(rows, self.anchors[:-1]).add(
            rows, self.anchors[1:], -1.0
        )

    def _gather(
        self, block: Block, points: Integers, nodes: Integers, intervals: Integers, tau: Array
    ) -> None:
        """`z`, and the interval's length if the block takes it. Times are linear between the anchors'."""
        problem, mesh, gather = self.problem, self.mesh, block.gather
        gather.add(block.inputs[:, problem.x], self.x[points])
        gather.add(block.inputs[:, problem.u], self.u[nodes])
        gather.add(block.inputs[:, problem.c], self.constants)
        time, phase, *length = block.inputs[:, problem.c.stop :].T
        gather.add(phase, self.one, mesh.phases[intervals])
        edges = mesh.edges[mesh.anchors]
        k = np.searchsorted(mesh.anchors, intervals, "right") - 1
        width = edges[k + 1] - edges[k]
        along = (mesh.inner_position(intervals, tau) - edges[k]) / width
        gather.add(time, self.anchors[k], 1 - along).add(time, self.anchors[k + 1], along)
        for h in length:
            gather.add(h, self.durations[k], mesh.widths[intervals] / width)

    def _add_ends(self) -> None:
        problem = self.problem
        points, nodes = tap_places(problem, self.mesh)
        taps = np.hstack([self.x[points], self.u[nodes]]).ravel()
        block = self.program.use(problem.ends, 1)
        block.gather.add(
            block.inputs, np.concatenate([taps, self.constants, self.anchors[self.event_anchors]])
        )
        block.scatter.add(self.end_rows, block.outputs)

    def _add_dynamics(self, nodes: Block) -> None:
        problem, mesh, duals = self.problem, self.mesh, self.start.duals
        weights = mesh.weights[:, None]
        multipliers = -weights * duals.costates if duals else np.zeros((len(weights), problem.nx))
        self.defects = self.program.rows.add(multipliers, 0, 0, self._state_scales[mesh.node_points])
        nodes.scatter.add(self.defects, nodes.outputs[:, problem.x], -1.0)
        for scheme, _, group, points in mesh.groups():
            rows, columns = self.defects[group][:, :, None], self.x[points][:, None]
            self.program.linear.add(rows, columns, scheme.differences[:, :, None])
        ends, integrals = np.nonzero(problem.integral_weights)
        factors = weights * problem.integral_weights[ends, integrals]
        nodes.scatter.add(self.end_rows[ends], nodes.outputs[:, problem.nx + integrals], factors)

    def _add_path_constraints(self, nodes: Block) -> None:
        problem, duals = self.problem, self.start.duals
        self.active = problem.active(self.start.z) != 0
        at, which = np.nonzero(self.active)
        multipliers = duals.path[at, which] if duals else np.zeros(len(at))
        self.path_rows = self._path_rows(multipliers, which)
        nodes.scatter.add(self.path_rows, nodes.outputs[at, problem.nx + problem.nq + which])
        self.constraint_of_row = dict(zip(self.path_rows.tolist(), which.tolist(), strict=True))

    def _path_rows(self, multipliers: Array, which: Integers) -> Integers:
        return self.program.rows.add(
            multipliers, self.problem.path_rows.lower[which], 0, self.scales.path[which]
        )

    def _add_edge_constraints(self) -> None:
        """A constraint on the states alone also holds at the end of a stage that has no node."""
        problem, mesh, start = self.problem, self.mesh, self.start
        pure = np.flatnonzero(~problem.mixed)
        if not len(pure):
            return
        inner = mesh.stage_starts[1:-1]
        jumps = np.array([bool(phase.jumps) for phase in problem.model.phases] or [False])
        unbroken = ~(jumps[mesh.phases[inner - 1]] & (mesh.phases[inner - 1] < mesh.phases[inner]))[:, None]
        if problem.discrete:
            intervals, tau = mesh.stage_starts[1:] - 1, np.ones(len(inner) + 1)
            points, covered = mesh.node_points[intervals], np.pad(unbroken, ((0, 1), (0, 0)))
        else:
            intervals, tau = mesh.stage_starts[:-1], np.zeros(len(inner) + 1)
            covered = np.pad(unbroken & self.active[mesh.last_nodes[inner - 1]][:, pure], ((1, 0), (0, 0)))
            points = mesh.start_points[intervals]
        nodes = mesh.first_nodes[intervals]
        z = start.inputs(start.x[points], start.u[nodes], intervals, tau)
        at, which = np.nonzero((problem.active(z)[:, pure] != 0) & ~covered)
        block = self.program.use(problem.edge, len(intervals))
        self._gather(block, points, nodes, intervals, tau)
        rows = self._path_rows(np.zeros(len(at)), pure[which])
        block.scatter.add(rows, block.outputs[at, which])
        self.constraint_of_row |= dict(zip(rows.tolist(), pure[which].tolist(), strict=True))

    def _add_smoothing(self, steadied: bool) -> None:
        prices = chatter.prices(self.start, self.scales, steadied)
        self.roughness = block = self.program.use(_square(), 2 * int(np.count_nonzero(prices)))
        block.scatter.add(self.end_rows[0], block.outputs, self.scales.objective)
        inputs = block.inputs.reshape(-1, 2, 1)
        for scheme, intervals, nodes, _ in self.mesh.groups():
            k, control = np.nonzero(prices[intervals])
            factors = np.sqrt(prices[intervals[k], control])[:, None, None] * scheme.node_modes[-2:]
            block.gather.add(inputs[: len(k)], self.u[nodes[k], control[:, None]][:, None], factors)
            inputs = inputs[len(k) :]

    def _path(self, result: Result) -> Path:
        mesh, values, multipliers = self.mesh, result.values, result.multipliers
        anchor_times = np.maximum.accumulate(values[self.anchors])
        times = anchor_times[self.event_anchors]
        if len(anchor_times) > len(times):
            reached = np.interp(mesh.edges[:-1], mesh.edges[mesh.anchors], anchor_times) - times[mesh.stages]
            durations = np.diff(times)[mesh.stages]
            along = np.divide(reached, durations, out=mesh.edges[:-1] - mesh.stages, where=durations > 0)
            mesh = replace(mesh, edges=np.append(mesh.stages + along, mesh.edges[-1]))
        path = np.zeros(self.active.shape)
        path[self.active] = multipliers[self.path_rows]
        duals = Duals(
            -multipliers[self.defects] / mesh.weights[:, None],
            path,
            result.bound_multipliers[self.x[mesh.node_points]],
            multipliers[self.end_rows],
        )
        return Path(self.problem, mesh, times, values[self.x], values[self.u], values[self.constants], duals)


@cache
def _square() -> Element:
    value = ca.SX.sym("value")
    return Element(value, value**2)
