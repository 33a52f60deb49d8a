"""The arms in an end cost, for a picture: two or three sums over the same parts that turn with them."""

from typing import Any

import numpy as np

from ocdsl.derive.expectation.terms import inside, is_family, linear_arguments, random, scalarised, summands
from ocdsl.methods.agents.variational.bound import Bound
from ocdsl.methods.agents.variational.bridge import Bridge
from ocdsl.methods.agents.variational.motion import times
from ocdsl.model.evaluate import Evaluator
from ocdsl.model.expr import Array, Expr, postorder
from ocdsl.model.flat import unflatten
from ocdsl.model.graph import ONE, ZERO, apply, substitute

_POSES, _DRAWS, _MOST_LINKS = 6, 8, 5000


def chains(bound: Bound, path: Bridge) -> list[dict[str, Any]]:
    """For each arm: its joints in the mean poses at the times `t`, and in some draws of the end state; the
    path of its tip; and its target, if it has a fixed one."""
    scope = bound.scope
    terminal = scalarised(scope.terminal)
    if scope.cells.size > _MOST_LINKS or not (arms := _arms(bound, terminal)):
        return []
    moments = np.unique(
        abs(path.t - np.linspace(path.t[0], path.t[-1], 8 * _POSES - 7)[:, None]).argmin(axis=1)
    )
    poses = np.unique(np.linspace(0, len(moments) - 1, _POSES).round().astype(int))
    normals = np.random.default_rng(0).standard_normal((_DRAWS, *path.means.shape[1:]))
    states = np.concatenate([path.means[moments], path.means[-1] + times(path.roots[-1], normals)])
    points = [Evaluator({**bound.params, **unflatten(scope.model.x, x)}) for x in scope.flat(states)]
    found, totals = [], {total for sums in arms for total in sums}
    for sums in arms:
        ends = [_anchors(terminal, total, totals, Evaluator(bound.params)) for total in sums]
        scale, base, target = (np.stack(each, axis=-1) for each in zip(*ends, strict=True))
        links = np.array([np.stack([_links(at, total) for total in sums], axis=-1) for at in points])
        joints = (
            np.pad(links.cumsum(axis=2), [(0, 0), (0, 0), (1, 0), (0, 0)]) * scale[:, None] + base[:, None]
        )
        for arm, goal in zip(joints.swapaxes(0, 1), target, strict=True):
            means, draws = arm[:-_DRAWS], arm[-_DRAWS:]
            found.append(
                {"t": path.t[moments[poses]], "joints": means[poses], "draws": draws, "tip": means[:, -1]}
            )
            found[-1] |= {"target": goal} if np.isfinite(goal).all() else {}
    return found


def _arms(bound: Bound, terminal: Expr) -> list[list[Expr]]:
    groups: list[list[Expr]] = []
    for e in postorder(terminal, children=inside):
        if random(e) and is_family(e) and len(e.free) < 2 and all(map(_turns, inside(e))):
            for group in groups:
                alike = _length(e) == _length(group[0]) and e.free == group[0].free
                if alike and bound.law.support(e) & bound.law.support(group[0]):
                    group.append(e)
                    break
            else:
                groups.append([e])
    # A further sum, such as a cost of bending, stands outside every square.
    linear = set(postorder(terminal, children=linear_arguments))
    groups = [group if len(group) == 2 else [e for e in group if e not in linear] for group in groups]
    arms = [group for group in groups if len(group) in (2, 3)]
    return [arm for arm in arms if not arm[0].free] or arms  # beside a whole arm, a family is its joints


def _length(total: Expr) -> int:
    return int(total.data.data.length) if total.bound else len(inside(total))


def _turns(term: Expr) -> bool:
    """Whether it is a product of sines, cosines and perhaps lengths."""

    def product(e: Expr) -> list[Expr]:
        return list(inside(e)) if e.op in ("mul", "div", "neg", "where") else []

    return any(e.op in ("sin", "cos") and random(e) for e in postorder(term, children=product))


def _links(at: Evaluator, total: Expr) -> Array:
    """At (arm, link)."""
    if not total.bound:
        return np.stack(np.broadcast_arrays(*map(at, inside(total))), axis=-1).reshape(-1, _length(total))
    term = total.args[0]
    return np.moveaxis(at(term), term.free.index(total.data), -1).reshape(-1, total.data.data.length)


def _anchors(terminal: Expr, total: Expr, totals: set[Expr], at: Evaluator) -> tuple[Array, Array, Array]:
    """One coordinate's scale, base and target, for each arm: the miss that it stands in is zero there."""
    count = total.free[0].data.length if total.free else 1
    parents: dict[Expr, Expr] = {}
    for e in postorder(terminal, children=inside):
        parents |= {arg: e for arg in inside(e) if arg not in parents}
    miss = total
    while miss in parents and miss in linear_arguments(parents[miss]) and parents[miss].free == total.free:
        if miss.op == "add" and parents[miss].op not in ("add", "neg"):
            break  # a factor from here on is a weight, not a length
        miss = parents[miss]
    others = [e for e in postorder(miss, children=lambda e: () if e in totals else inside(e)) if e in totals]
    scale, offset = (
        np.ones(count),
        apply("add", ZERO, *(s.summed(ONE) for s in summands(miss) if s.body is ONE)),
    )
    unit = substitute(miss, {e: ONE if e is total else ZERO for e in others})
    if random(unit):
        return scale, 0 * scale, np.nan * scale
    slope = at(unit) - at(substitute(miss, dict.fromkeys(others, ZERO)))
    scale, root = abs(slope) * scale, 0 - at(offset) * np.sign(slope) * scale
    if len(others) > 1:  # two tips that are to meet
        return scale, -root * (total is not others[0]), np.nan * scale
    return scale, 0 * scale, root
