"""Intervals and their degrees. Stage k, between two events, has the positions from k to k + 1."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from ocdsl.lowering.casadi import Integers
from ocdsl.methods.trajectory.radau import Scheme, basis, radau
from ocdsl.model.expr import Array

Flags = NDArray[np.bool_]

USUAL_DEGREE, HIGHEST_DEGREE = 4, 11
NARROWEST = 1e-10  # of an interval, as a part of its stage
_INSET = 1e-11  # keeps a time inside its stage, on the right side of a test such as `t < 1`


@dataclass(frozen=True, eq=False)
class Mesh:
    """Controls live at the nodes. States live at the points: the nodes, and the start of each phase."""

    edges: Array
    # One entry an interval:
    degrees: Integers
    stages: Integers
    phases: Integers
    pins: Integers  # a column for each control: held on its lower bound (-1), on its upper one (1), or free

    @classmethod
    def even(cls, counts: Integers, phases: Integers, degree: int, controls: int) -> "Mesh":
        """For each stage, that many equal intervals."""
        edges = [stage + np.arange(count) / count for stage, count in enumerate(counts)]
        stages = np.repeat(np.arange(len(counts)), counts)
        pins = np.zeros((len(stages), controls), np.intp)
        degrees = np.full(len(stages), degree)
        return cls(np.concatenate([*edges, [len(counts)]]), degrees, stages, phases[stages], pins)

    def __len__(self) -> int:
        return len(self.degrees)

    @cached_property
    def widths(self) -> Array:
        return np.diff(self.edges)

    @cached_property
    def first_nodes(self) -> Integers:
        return np.cumsum(self.degrees) - self.degrees

    @property
    def last_nodes(self) -> Integers:
        return self.first_nodes + self.degrees - 1

    @cached_property
    def intervals(self) -> Integers:
        """Of each node."""
        return np.repeat(np.arange(len(self)), self.degrees)

    @cached_property
    def tau(self) -> Array:
        """Where each node lies in its interval, from 0 to 1."""
        return np.concatenate([radau(degree).nodes for degree in self.degrees.tolist()])

    @cached_property
    def weights(self) -> Array:
        """The part of its interval that each node stands for."""
        return np.concatenate([radau(degree).weights for degree in self.degrees.tolist()])

    @cached_property
    def positions(self) -> Array:
        """Of the nodes."""
        return self.position(self.intervals, self.tau)

    @cached_property
    def node_points(self) -> Integers:
        return np.arange(len(self.intervals)) + 1 + self.phases[self.intervals]

    @cached_property
    def start_points(self) -> Integers:
        """Of each interval."""
        return self.first_nodes + self.phases

    @cached_property
    def point_positions(self) -> Array:
        positions = np.empty(self.node_points[-1] + 1)
        positions[self.start_points], positions[self.node_points] = self.edges[:-1], self.positions
        return positions

    @cached_property
    def stage_starts(self) -> Integers:
        """The first interval of each stage, and then the number of intervals."""
        return np.searchsorted(self.stages, np.arange(self.stages[-1] + 2))

    @cached_property
    def anchors(self) -> Integers:
        """The edges that have times of their own: the events, and wherever a pin changes."""
        changes = np.diff(np.column_stack([self.stages, self.pins]), axis=0).any(axis=1)
        return np.flatnonzero(np.pad(changes, 1, constant_values=True))

    def position(self, intervals: Integers, tau: Array) -> Array:
        return self.edges[intervals + 1] - (1 - tau) * self.widths[intervals]

    def inner_position(self, intervals: Integers, tau: Array) -> Array:
        stages = self.stages[intervals]
        return np.clip(self.position(intervals, tau), stages + _INSET, stages + 1 - _INSET)

    def groups(self) -> Iterator[tuple[Scheme, Integers, Integers, Integers]]:
        """For each degree: the scheme, its intervals, and a row of nodes and of points for each of those."""
        for degree in set(self.degrees.tolist()):
            intervals = np.flatnonzero(self.degrees == degree)
            nodes = self.first_nodes[intervals, None] + np.arange(degree)
            points = self.start_points[intervals, None] + np.arange(degree + 1)
            yield radau(degree), intervals, nodes, points

    def modes(self, values: Array) -> Array:
        """Legendre coefficients (interval, mode, column) of columns given at the nodes, or at the points."""
        at_nodes = len(values) == len(self.intervals)
        modes = np.zeros((len(self), self.degrees.max() + 1, values.shape[1]))
        for scheme, intervals, nodes, points in self.groups():
            matrix, rows = (scheme.node_modes, nodes) if at_nodes else (scheme.state_modes, points)
            modes[intervals, : len(matrix)] = matrix @ values[rows]
        return modes

    def interpolate(self, values: Array, intervals: Integers, tau: Array) -> Array:
        modes = self.modes(values)
        result: Array = np.einsum("nm,nmc->nc", basis(tau, modes.shape[1]), modes[intervals])
        return result

    def locate(self, positions: Array, *, after: bool = False) -> tuple[Integers, Array]:
        """Intervals, and places within them. An edge counts to the interval before it, unless `after`."""
        found = np.searchsorted(self.edges, positions, "right" if after else "left")
        intervals = np.clip(found - 1, 0, len(self) - 1)
        return intervals, (positions - self.edges[intervals]) / np.maximum(self.widths[intervals], 1e-300)

    def by_interval(self, values: Array) -> Array:
        """The sum over each interval's nodes."""
        return np.add.reduceat(values, self.first_nodes)

    def with_edges(self, edges: Array) -> "Mesh":
        """A new interval is like the old one that holds its middle. Events stay, and slivers go."""
        edges = np.sort(edges[abs(edges - np.round(edges)) > NARROWEST])
        edges = edges[np.diff(edges, prepend=-1) > NARROWEST]
        edges = np.sort(np.append(edges, np.arange(self.stages[-1] + 2)))
        old, _ = self.locate((edges[:-1] + edges[1:]) / 2)
        return Mesh(edges, self.degrees[old], self.stages[old], self.phases[old], self.pins[old])

    def divided(self, pieces: Integers, degrees: Integers) -> "Mesh":
        """Each interval in that many equal pieces, of that degree."""
        intervals = np.repeat(np.arange(len(self)), pieces)
        counts = np.arange(len(intervals)) - np.repeat(np.cumsum(pieces) - pieces, pieces)
        edges = self.edges[intervals] + self.widths[intervals] * counts / pieces[intervals]
        return replace(self, degrees=degrees).with_edges(edges)

    def unpinned(self) -> "Mesh":
        return replace(self, pins=np.zeros_like(self.pins))
