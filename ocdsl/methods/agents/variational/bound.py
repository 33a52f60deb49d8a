"""The bound λ·KL(q ‖ passive end law) + E_q(end cost), as a function of q.

q is held in the passive law's own units. A *shape* has the axes (part, slot, 1 + slot): a part's shift, and
then the triangular root of its covariance, with logarithms on the diagonal. Zero is the passive law.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ocdsl.derive.expectation import Expectation, Gaussian, work
from ocdsl.methods.agents.variational.motion import Leap, times, turned
from ocdsl.methods.agents.variational.program import Program
from ocdsl.methods.agents.variational.rules import SEARCH
from ocdsl.methods.agents.variational.scope import Scope
from ocdsl.model.calculus import partial
from ocdsl.model.expr import Array, Expr, postorder
from ocdsl.model.flat import unflatten
from ocdsl.model.graph import ZERO, substitute, substitute_all, symbol
from ocdsl.results.solution import SolveError

_MOST_SUMS, _MOST_WORK = 12, 3 * 10**8
_FLATTEST = 0.1  # of the passive law's own curvature


@dataclass(frozen=True, eq=False)
class Passive:
    """The end law of the slots that the end cost reads, without that cost."""

    leap: Leap  # by part
    root: Array  # symmetric, of the covariance
    inverse: Array  # of the root, where the noise reaches

    @classmethod
    def of(cls, leap: Leap, kind: np.typing.NDArray[np.intp], scope: Scope) -> "Passive":
        covariance = scope.solvable.temperature * leap.spread[:, : scope.width, : scope.width]
        if not np.isfinite(covariance).all():
            raise SolveError("not converged", "the passive motion overflows within the horizon")
        variances, axes = np.linalg.eigh(covariance)
        reached = variances > 1e-15 * variances[:, -1:]
        sds = np.sqrt(np.where(reached, variances, 1))
        root, inverse = ((axes * (reached * scale)[:, None]) @ turned(axes) for scale in (sds, 1 / sds))
        return cls(leap[kind], root[kind], inverse[kind])


@dataclass(frozen=True, eq=False)
class Point:
    """The bound at one shape. Its Hessian is about diag(`curvature`) + `stiff`ᵀ·`stiff`; vectors are flat."""

    shape: Array
    value: float
    divergence: float  # its share of the value
    gradient: Array
    curvature: Array
    stiff: Array
    sums: Array  # whose gradients, times `mixing`, are `stiff`
    mixing: Array
    saddle: bool


class Bound:
    """`aim` sets the start, and then it is called on a shape."""

    passive: Passive
    state: Array  # by part, with a last entry of 1
    centre: Array  # of the passive law

    def __init__(self, scope: Scope) -> None:
        self.scope, self.temperature = scope, scope.solvable.temperature
        parts, width = len(scope.cells), scope.width
        rows = np.zeros(scope.cells.shape)
        rows[:, :width] = np.arange(parts * width).reshape(parts, width)
        by_state = {x: r.astype(np.intp) for x, r in unflatten(scope.model.x, scope.flat(rows)).items()}
        self.law = Gaussian(by_state, parts, width, scope.model.param_values)
        expectation = Expectation(self.law, SEARCH)
        mean = expectation(scope.terminal, soft=True)
        self.exact, self.work = expectation.exact, work(mean)
        if self.work > _MOST_WORK:
            raise SolveError(
                "too large",
                f"the end cost's mean takes {self.work:.1e} operations; the limit is {_MOST_WORK:.0e}",
            )
        sums, bends = _outer_function(mean, self.law.symbol)
        self._program = Program(self.law.symbol, [mean, *sums, *bends], sloped=1 + len(sums))
        self._count, self._mixed = len(sums), (b"", np.empty((0, 0)))
        self._free = np.tri(width, width + 1, 1)
        self.zero = np.zeros((parts, width, width + 1))

    def bind(self, params: Mapping[Expr, Array]) -> None:
        self.params = params
        self._program.bind(params)

    def aim(self, passive: Passive, x: Array) -> None:
        self.passive, self.state = passive, np.ones(passive.leap.map.shape[:2])
        self.state[:, :-1] = self.scope.by_part(x)
        self.centre = times(passive.leap.map[:, : self.scope.width], self.state)

    def before_end(self) -> float:
        """The optimal cost if there were no end cost."""
        leap = self.passive.leap
        return float(
            np.vdot(self.state, times(leap.cost, self.state)) / 2 + self.temperature * leap.entropy.sum()
        )

    def end_costate(self, shift: Array) -> Array:
        """The mean gradient of the end cost, as far as a control can act on it."""
        return -self.temperature * times(self.passive.inverse, shift)

    def costate(self, shift: Array) -> Array:
        """At the start, flat."""
        leap = self.passive.leap
        pulled = times(turned(leap.map[:, : self.scope.width]), self.end_costate(shift))
        return self.scope.flat((times(leap.cost, self.state) + pulled)[:, :-1])

    def moments(self, shape: Array) -> Array:
        """The value of the law's symbol, by part."""
        return self._moments(unfolded(shape))

    def _moments(self, plain: Array) -> Array:
        moments = self._rooted(plain)
        moments[..., 0] += self.centre
        return moments

    def _rooted(self, columns: Array) -> Array:
        root = self.passive.root
        return root * columns if self.scope.width == 1 else root @ columns

    def __call__(self, shape: Array) -> Point | None:
        """None where it is not finite."""
        temperature, count, plain = self.temperature, self._count, unfolded(shape)
        outputs, gradients = self._program(self._moments(plain))
        divergence = temperature * ((np.vdot(plain, plain) - self.centre.size) / 2 - _diagonal(shape).sum())
        if not math.isfinite(divergence + outputs.sum() + gradients.sum()):
            return None
        gradients, scales = self._rooted(gradients), _diagonal(plain)
        # By Price's theorem, the gradient by the root is the Hessian by the mean, times that root.
        pulled, roots = gradients[0, ..., 1:], plain[..., 1:]
        own = temperature + (
            pulled[..., 0] / scales
            if self.scope.width == 1
            else np.linalg.solve(turned(roots), turned(pulled)).diagonal(axis1=1, axis2=2)
        )
        gradients[0] += temperature * plain
        gradients *= self._free
        _diagonal(gradients)[...] *= scales
        _diagonal(gradients[0])[...] -= temperature
        mixing = self._mixing(outputs[1 + count :])
        stiff = mixing @ gradients[1:].reshape(count, shape.size)
        curvature = np.empty_like(shape)
        curvature[...] = np.maximum(abs(own), temperature)[..., None]
        _diagonal(curvature)[...] = temperature + abs(own) * scales**2
        rest = own - (stiff**2).sum(axis=0).reshape(shape.shape)[..., 0]
        curvature[..., 0] = np.maximum(abs(rest), _FLATTEST * temperature)
        saddle = bool(np.count_nonzero(rest < 0) > count)
        value, sums = float(outputs[0] + divergence), outputs[1 : 1 + count]
        return Point(
            shape, value, divergence, gradients[0].ravel(), curvature.ravel(), stiff, sums, mixing, saddle
        )

    def _mixing(self, bends: Array) -> Array:
        """A root of the convex part of the outer function's Hessian."""
        if bends.tobytes() != self._mixed[0]:
            values, axes = np.linalg.eigh(bends.reshape(self._count, self._count))
            self._mixed = bends.tobytes(), np.sqrt(np.maximum(values, 0))[:, None] * axes.T
        return self._mixed[1]


def _diagonal(shapes: Array) -> Array:
    """A view of the roots' diagonals."""
    width = shapes.shape[-2]
    return shapes.reshape(*shapes.shape[:-2], width * (width + 1))[..., 1 :: width + 2]


def unfolded(shape: Array) -> Array:
    """Without the logarithms."""
    plain = shape.copy()
    np.exp(_diagonal(shape), out=_diagonal(plain))
    return plain


def _outer_function(mean: Expr, law: Expr) -> tuple[list[Expr], list[Expr]]:
    """The sums over parts that the mean bends with, and its Hessian by those, row by row.

    They tie all the parts together, and give the bound its few stiff directions.
    """
    squared = {e.args[0] for e in postorder(mean) if e.op == "mul" and e.args[0] is e.args[1]}

    def is_sum(e: Expr) -> bool:
        return e.op == "sum" or (e.op == "add" and len(e.args) > 2 and e in squared)  # or one written out

    reached = postorder(mean, children=lambda e: () if is_sum(e) else e.args)
    sums = [e for e in reached if is_sum(e) and not e.free and law in e.symbols]
    names = {symbol(f"sum {k}", "auxiliary"): e for k, e in enumerate(sums[: 16 * _MOST_SUMS])}
    outer = substitute(mean, {e: name for name, e in names.items()})
    slopes = {name: partial(outer, name) for name in names}
    bent = [name for name, slope in slopes.items() if partial(slope, name) is not ZERO]
    bent = bent if len(bent) <= _MOST_SUMS else []
    return [names[name] for name in bent], substitute_all(
        [partial(slopes[a], b) for a in bent for b in bent], names
    )
