"""Terms of a few parts each, listed at all their joint values."""

import numpy as np

from ocdsl.derive.factors.graph import Counts, Integers, Tables, Unfactored, limit
from ocdsl.derive.factors.summands import Summand
from ocdsl.derive.factors.tabulation import Skeleton, Tabulation, times
from ocdsl.model.expr import REDUCTIONS, Array, Expr
from ocdsl.model.graph import combine, instances

_LONGEST = 400  # of a reduction that is written out
_TOO_WIDE = "ties parts together otherwise than in pairs or by counts, and its table would have"


def tabled(summand: Summand, tabulation: Tabulation, *, pairs_only: bool = False) -> list[Tables | Counts]:
    owners, over = tabulation.owners, summand.over

    def written_out(e: Expr) -> Expr:
        if e.op not in REDUCTIONS:
            return e
        if e.data.data.length > _LONGEST or (pairs_only and owners.local(e.args[0])):
            raise Unfactored(f"{_TOO_WIDE} up to {tabulation.width}^{e.data.data.length} entries")
        return combine(REDUCTIONS[e.op][0], instances(e.bound, e.args[0]))

    skeleton = Skeleton(summand.body, owners.local, written_out)
    scales = tabulation.constants(summand.scale, over)
    holders = np.stack([owners.owner(leaf, over).ravel() for leaf in skeleton.leaves.values()], axis=1)
    holders = np.where(holders < 0, holders.max(axis=1, keepdims=True).clip(0), holders)
    axes = _ranks(holders)
    widest = int(axes[scales != 0].max(initial=0)) + 1
    if widest > (2 if pairs_only else 25):
        raise Unfactored(f"{_TOO_WIDE} up to {tabulation.width}^{widest} entries")
    # Instances that differ only in their parts and their scale share one evaluation.
    leaves = {name: _distinct(tabulation, leaf, over) for name, leaf in skeleton.leaves.items()}
    constants = {name: tabulation.constants(e, over) for name, e in skeleton.constants.items()}
    signatures = np.column_stack([*(kinds for _, kinds in leaves.values()), *constants.values()])
    found: list[Tables | Counts] = []
    for pattern in np.unique(axes[scales != 0], axis=0):
        rows, arity = np.flatnonzero((axes == pattern).all(axis=1) & (scales != 0)), int(pattern.max()) + 1
        _, first, kinds = np.unique(signatures[rows], axis=0, return_index=True, return_inverse=True)
        limit(len(first) * tabulation.width**arity, _TOO_WIDE)
        point = {name: values[rows[first]].reshape(-1, *[1] * arity) for name, values in constants.items()}
        for (name, (values, kind)), axis in zip(leaves.items(), pattern, strict=True):
            shape = (tabulation.width if k == axis else 1 for k in range(arity))
            point[name] = values[kind[rows[first]]].reshape(-1, *shape)
        shapes = skeleton(tabulation.known, point)
        parts = holders[rows][:, np.unique(pattern, return_index=True)[1]]
        if crowds := _as_crowds(parts, scales[rows], shapes, len(tabulation.valid)):
            found.append(crowds)
            continue
        limit(len(rows) * tabulation.width**arity, "has tables with")
        found.append(
            Tables(parts, times(scales[rows].reshape(-1, *[1] * arity), shapes[kinds.ravel()])[None])
        )
    return found


def _ranks(holders: Integers) -> Integers:
    """Of each entry among the distinct ones of its row."""
    order = holders.argsort(axis=1)
    rising = np.take_along_axis(holders, order, 1)
    ranks = np.empty_like(holders)
    np.put_along_axis(ranks, order, (np.diff(rising, axis=1, prepend=rising[:, :1]) > 0).cumsum(axis=1), 1)
    return ranks


def _distinct(tabulation: Tabulation, leaf: Expr, over: tuple[Expr, ...]) -> tuple[Array, Integers]:
    """The leaf's distinct rows of values, and which one each instance has."""
    rows, seen = tabulation.values(leaf, leaf.free), dict[bytes, int]()
    kinds = np.array([seen.setdefault(row.tobytes(), k) for k, row in enumerate(rows)])
    place = np.zeros(1, np.intp)
    for i in leaf.free:
        place = place * i.data.length + tabulation.constants(i, over).astype(np.intp) - i.data.first
    return rows, np.broadcast_to(kinds[place], tabulation.constants(leaf * 0, over).shape)


def _as_crowds(parts: Integers, scales: Array, shapes: Array, count: int) -> Counts | None:
    """If every two parts pay the same for meeting, k of them on one value make k(k - 1)/2 meetings."""
    members, width = np.unique(parts), shapes.shape[1]
    if shapes.ndim != 3 or len(shapes) > 1 or len(members) < 3 or shapes[0][~np.eye(width, dtype=bool)].any():
        return None
    paired = np.bincount(parts[:, 0] * count + parts[:, 1], scales, count**2).reshape(count, count)
    prices = paired[np.ix_(members, members)][np.triu_indices(len(members), 1)].astype(float)
    if (prices != prices[0]).any():
        return None
    limit(count * width**2, "has sums with")
    weights, k = np.zeros((width, count, width), np.int32), np.arange(len(members) + 1, dtype=float)
    weights[:, members] = np.eye(width, dtype=np.int32)[:, None]
    return Counts(weights, times(times(prices[:1], shapes[0].diagonal())[:, None], k * (k - 1) / 2)[None])
