"""The values of one policy: the x of (1 - discount·P) x = right."""

import zlib
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from ocdsl.methods.discrete.loops import in_parts, quick
from ocdsl.methods.discrete.loops.linear import arrange, descend, relax
from ocdsl.methods.discrete.mdp import Integers, Mdp
from ocdsl.model.expr import Array

_STEPS, _ROUGH_STEPS = 40, 4


@dataclass
class Tactics:
    """What earlier policies of one problem have shown."""

    descends: bool = True
    thin: bool = False  # whether sweeps have stalled, and the factors were sparse
    orders: list[Integers] = field(default_factory=list)  # sorting is dear, so one order serves thrice
    policies: list[int] = field(default_factory=list)  # their hashes

    def cycles(self, policy: Integers) -> bool:
        """A policy comes back only if an inexact solve has misled the iteration."""
        mark = zlib.crc32(policy.tobytes())
        self.policies += [mark] * (self.policies[-1:] != [mark])
        return len(set(self.policies)) < len(self.policies)


class Evaluation:
    """`values` need only be roughly the policy's."""

    def __init__(self, mdp: Mdp, discount: float, policy: Integers, values: Array, tactics: Tactics) -> None:
        self._mdp, self._discount, self._policy = mdp, float(discount), policy.copy()
        self._values, self._tactics = values, tactics
        self._exact = not mdp.small and tactics.cycles(policy)

    def solve(self, right: Array, accuracy: float, *, rough: bool = False) -> Array:
        """To a residual relative to the right side. A `rough` answer may fall short of that."""
        if self._mdp.small:
            return np.asarray(np.linalg.solve(self._dense, right))
        if self._exact and not rough:
            return self._ordered.factored(right)
        size, x, tactics = abs(right).max() or 1, np.zeros(len(right)), self._tactics
        room = 1e-2 * accuracy * size
        if tactics.descends and quick(descend, False)(*self._rows, self._discount, right, x, room):
            return x
        tactics.descends = False
        # BiCGSTAB's tests for a breakdown are absolute.
        if not tactics.thin and (found := self._ordered.swept(right / size, accuracy, rough)) is not None:
            return size * found
        tactics.thin = self._ordered.thin
        return self._ordered.factored(right)

    @cached_property
    def _dense(self) -> Array:
        (begin, later, chance), dense = self._mdp.rows(self._policy), np.eye(self._mdp.size)
        np.subtract.at(
            dense, (np.repeat(np.arange(len(dense)), np.diff(begin)), later), self._discount * chance
        )
        return dense

    @cached_property
    def _rows(self) -> tuple[tuple[Integers, Integers, Array], Integers]:
        """The entries, and each state's row of them; -1 for none."""
        mdp, policy = self._mdp, self._policy
        rows = policy if mdp.row is None else np.where(policy < 0, -1, mdp.row[policy].astype(np.int64))
        return (mdp.begin, mdp.next, mdp.chance), rows

    @cached_property
    def _ordered(self) -> "_Ordered":
        orders = self._tactics.orders = self._tactics.orders or [_rising(self._values)] * 3
        return _Ordered(*self._rows, self._discount, orders.pop())


class _Ordered:
    """Paths mostly run down the values, or up. So sweeps in their order carry news along whole paths, and
    neighbours in it seldom wait for one another. BiCGSTAB speeds the sweeps up."""

    def __init__(
        self, entries: tuple[Integers, Integers, Array], rows: Integers, discount: float, order: Integers
    ) -> None:
        size, self._order = len(rows), order
        self._rank = np.empty(size, np.int32)
        self._rank[self._order] = np.arange(size, dtype=np.int32)
        begin = np.zeros(size + 1, np.int64)
        np.cumsum((entries[0][rows + 1] - entries[0][rows.clip(0)])[self._order], out=begin[1:])
        self._rows = begin, np.empty(begin[-1], np.int32), np.empty(begin[-1])
        self._scales, lean = np.empty(size), np.empty(size)
        in_parts(arrange, size, entries, rows, self._rank, discount, (*self._rows, self._scales, lean))
        way = 1 if lean.sum() > 0 else -1
        self._strides = way * np.array([1, 1, 1] if abs(lean.mean()) > 0.5 else [1, -1, 1])

    def swept(self, right: Array, accuracy: float, rough: bool) -> Array | None:
        """None if it stalls."""
        from scipy.sparse.linalg import LinearOperator, bicgstab

        scaled = right[self._order] * self._scales
        swept = self._relaxed(np.zeros(len(right)), scaled)
        system = LinearOperator((len(right),) * 2, lambda x: x - self._relaxed(x.copy(), None), dtype=float)
        x, failed = bicgstab(system, swept, rtol=accuracy, maxiter=_ROUGH_STEPS if rough else _STEPS)
        if failed or not rough:
            x, before = self._relaxed(x.copy(), scaled), x
            allowed = 1 if rough else max(10 * accuracy, 1e-6)
            if not np.linalg.norm(x - before) <= allowed * np.linalg.norm(swept):
                return swept[self._rank] if rough else None
        return np.asarray(x[self._rank])

    def factored(self, right: Array) -> Array:
        return np.asarray(self._factors.solve(right[self._order] * self._scales)[self._rank])

    @property
    def thin(self) -> bool:
        return bool(self._factors.nnz < 5 * (len(self._rows[1]) + len(self._order)))

    def _relaxed(self, x: Array, right: Array | None) -> Array:
        quick(relax, False)(self._rows, right, x, self._strides)
        return x

    @cached_property
    def _factors(self) -> Any:
        from scipy.sparse import csr_array, eye_array
        from scipy.sparse.linalg import splu

        size = len(self._order)
        return splu((eye_array(size) - csr_array(self._rows[::-1], (size, size))).tocsc())


def _rising(values: Array) -> Integers:
    """Nearly `argsort`, and quicker: each number carries its place in its last bits."""
    last = (1 << len(values).bit_length()) - 1
    tagged = (values.view(np.int64) & ~last | np.arange(len(values))).view(float)
    return np.sort(tagged).view(np.int64) & last
