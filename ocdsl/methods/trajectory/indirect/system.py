"""The state and costate equations, for each set of active constraints.

The state is X = (x, the integrals, the constants, t), so that every cost is an end cost and nothing depends
on time. Its costate is P, and y = (X, P). The costate of t is −H, so P·X′ is zero along an extremal.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property

import casadi as ca
import numpy as np

from ocdsl.lowering.casadi import take
from ocdsl.methods.trajectory.mesh import Flags
from ocdsl.methods.trajectory.nlp import Element
from ocdsl.methods.trajectory.path import Path
from ocdsl.methods.trajectory.scaling import Scales, measured
from ocdsl.model.expr import Array


@dataclass(frozen=True, eq=False)
class Limit:
    """A bound or a path constraint: `value` is at most zero, or zero if `equal`."""

    value: ca.SX
    scale: float
    words: str  # for an arc on which it is active
    equal: bool
    pure: bool  # whether it holds no control
    row: int | None = None  # among the path constraints
    column: int | None = None  # in `z`: what it bounds, or the one control that it holds
    side: int = 0  # whether it limits that from below (-1) or from above (1)


class System:
    def __init__(self, path: Path, scales: Scales) -> None:
        """The path, which is near the optimum, gives the costates their scales."""
        self.problem = problem = path.problem
        self.scales = scales
        z = problem.z
        self.u = z[problem.u, 0]
        self.X = ca.vertcat(z[problem.x, 0], ca.SX.sym("q", problem.nq), z[problem.c, 0], z[-2])
        self.n = self.X.numel()
        self.P = ca.SX.sym("P", self.n)
        self.q = slice(problem.nx, problem.nx + problem.nq)
        self.c = slice(self.q.stop, self.n - 1)
        self.names = [
            symbol.name + (str([k + 1 for k in place]) if place else "")
            for symbol in problem.symbols
            for place in np.ndindex(symbol.shape)
        ]
        self.limits = [*self._bounds(), *self._constraints()]
        values = ca.vertcat(ca.SX(0, 1), *(limit.value / limit.scale for limit in self.limits))
        self.excess = Element(z, values)
        self.rates, self.chain = cache(self._rates), cache(self._chain)
        self.regime, self._slopes = cache(self._regime), cache(self._slope_function)
        self._set_scales(path)

    def _set_scales(self, path: Path) -> None:
        """`price` is what it can cost to move a state by its size."""
        problem, scales = self.problem, self.scales
        assert path.duals is not None
        integrals = path.quadrature @ abs(path.integrands)
        effects = (abs(problem.integral_weights) / scales.ends[:, None]).max(axis=0)
        integrals = np.maximum(integrals, np.divide(1, effects, out=np.ones(problem.nq), where=effects > 0))
        self.sizes = np.concatenate([scales.z[problem.x], integrals, scales.z[problem.c], [scales.time]])
        worth = abs(path.duals.costates).max(axis=0) * scales.z[problem.x]
        sway = measured(path, scales.z, scales.first).objective
        self.price = max(float(worth.max(initial=0)), 1e-2 * scales.objective, 1e-4 * sway)
        self.y_scale = np.append(self.sizes, self.price / self.sizes)
        power = abs(path.duals.costates * path.outputs[:, problem.x]).max(initial=0)
        self.y_scale[-1] = max(self.y_scale[-1], power)

    def w_scale(self, regime: "Regime") -> Array:
        time = self.scales.time
        multipliers = [
            self.price / self.limits[k].scale * time ** (self.order(k, regime.phase) - 1)
            for k in regime.active
        ]
        return np.append(self.scales.reach[self.problem.u], multipliers)

    def _bounds(self) -> Iterator[Limit]:
        problem, scales = self.problem, self.scales
        for k in [*range(problem.nx, problem.u.stop), *range(problem.nx)]:
            pure, equal = k < problem.nx, problem.lower[k] == problem.upper[k]
            for side, bound in ((-1, problem.lower[k]), (1, problem.upper[k])):
                if np.isfinite(bound):
                    value, scale = side * (problem.z[k] - bound), (scales.z if pure else scales.reach)[k]
                    yield Limit(value, scale, f"{self.names[k]} = {bound:g}", equal, pure, None, k, side)

    def _constraints(self) -> Iterator[Limit]:
        """One that holds a single control, as `u^2 <= 1` does, is a limit from each side."""
        problem, rows = self.problem, self.problem.path_rows
        for row, span in enumerate(rows.spans):
            value, equal = rows.values[row], bool(rows.equal[row])
            held = np.flatnonzero(ca.which_depends(value, self.u, 1, False)).tolist()
            words = f"'{problem.model.source.excerpt(span)}' (line {span.line}) is active"
            for side in (-1, 1) if len(held) == 1 and not equal else (0,):
                column = problem.nx + held[0] if side else None
                yield Limit(value, self.scales.path[row], words, equal, not held, row, column, side)

    def applies(self, z: Array) -> Flags:
        """Which limits are in force at each row of `z`."""
        active, slopes = self.problem.active(z) != 0, self._sided_slopes(z)
        flags = np.ones((len(z), len(self.limits)), bool)
        for k, limit in enumerate(self.limits):
            if limit.row is not None:
                flags[:, k] = active[:, limit.row] & (limit.side * slopes[:, k] >= 0)
        return flags

    @cached_property
    def _sided_slopes(self) -> Element:
        z = self.problem.z
        slopes = [ca.jacobian(limit.value, z[limit.column or 0]) for limit in self.limits]
        return Element(z, ca.vertcat(ca.SX(0, 1), *slopes))

    def when(self, time: float) -> str:
        return f"{self.problem.model.time.symbol.name} = {time:.6g}"

    def in_phase(self, value: ca.SX, phase: int) -> ca.SX:
        return ca.substitute(value, self.problem.z[-1], ca.SX(phase))

    def _rates(self, phase: int) -> ca.SX:
        flows = self.in_phase(self.problem.point.outputs[: self.q.stop, 0], phase)
        return ca.vertcat(flows, ca.DM.zeros(self.c.stop - self.c.start), 1)

    def _chain(self, limit: int, phase: int) -> list[ca.SX]:
        """A limit and its time derivatives, up to the first that holds a control: the last is its order."""
        chain = [self.in_phase(self.limits[limit].value, phase)]
        while not ca.depends_on(chain[-1], self.u) and len(chain) <= self.problem.nx:
            chain.append(ca.jtimes(chain[-1], self.X, self.rates(phase)))
        return chain

    def order(self, limit: int, phase: int) -> int:
        return len(self.chain(limit, phase)) - 1

    def _slope_function(self, limit: int, phase: int) -> Element:
        return Element(self.problem.z, ca.gradient(self.chain(limit, phase)[-1], self.u))

    def regime_at(self, z: Array, wanted: Sequence[int]) -> "Regime":
        """With as many of these limits active, earlier ones first, as the controls can hold at this point."""
        phase, scale = round(z[-1]), self.scales.reach[self.problem.u]
        slopes = {k: self._slopes(k, phase)(z[None])[0] * scale for k in wanted}
        active = sorted(wanted[k] for k in _independent([slopes[k] for k in wanted]))
        held = ca.vertcat(ca.SX(0, 1), *(self.chain(k, phase)[-1] for k in active))
        linear = np.flatnonzero(_linear(ca.vertcat(self.rates(phase), held), self.u)).tolist()
        matrix = np.array([slopes[k] / np.linalg.norm(slopes[k]) for k in active]).reshape(
            -1, len(scale) or 1
        )
        decided = {linear[k] for k in _independent([matrix[:, j] for j in linear])}
        return self.regime(phase, tuple(active), tuple(j for j in linear if j not in decided))

    def _regime(self, phase: int, active: tuple[int, ...], singular: tuple[int, ...]) -> "Regime":
        return Regime(self, phase, active, singular)


class Regime:
    """The equations on an arc. Its algebraic unknowns w are the controls and the active limits' multipliers.

    A limit on the states alone is adjoined by the derivative that holds a control, and a singular control
    is fixed by the second derivative of its switching function, so that the equations decide w.
    """

    def __init__(
        self, system: System, phase: int, active: tuple[int, ...], singular: tuple[int, ...]
    ) -> None:
        self.system, self.phase, self.active, self.singular = system, phase, active, singular
        self.multipliers = ca.SX.sym("mu", len(active))
        self.y, self.w = ca.vertcat(system.X, system.P), ca.vertcat(system.u, self.multipliers)
        self.point = ca.vertcat(self.y, self.w)
        self.held = ca.vertcat(ca.SX(0, 1), *(system.chain(k, phase)[-1] for k in active))
        rates = system.rates(phase)
        self.hamiltonian = ca.dot(system.P, rates) + ca.dot(self.multipliers, self.held)
        self.flow = ca.vertcat(rates, -ca.gradient(self.hamiltonian, system.X))

    @cached_property
    def _stationarity(self) -> ca.SX:
        return ca.densify(ca.vertcat(ca.gradient(self.hamiltonian, self.system.u), self.held))

    def switching(self, derivatives: int) -> list[ca.SX]:
        """The singular controls' switching functions, and that many of their time derivatives."""
        regular = [k for k in range(self.w.numel()) if k not in self.singular]
        found = [take(self._stationarity, self.singular)]
        for _ in range(derivatives):
            found.append(self._rate(found[-1], take(self._stationarity, regular), take(self.w, regular)))
        return found

    @cached_property
    def equations(self) -> ca.SX:
        equations = ca.SX(self._stationarity)
        if self.singular:
            equations[list(self.singular)] = self.switching(2)[-1]
        return equations

    def _rate(self, value: ca.SX, equations: ca.SX, unknowns: ca.SX) -> ca.SX:
        """The time derivative, where these unknowns move so as to keep these equations."""
        rate = ca.jtimes(value, self.y, self.flow)
        if unknowns.numel() and ca.depends_on(value, unknowns):
            matrix = ca.jacobian(equations, unknowns)
            if ca.sprank(matrix.sparsity()) == unknowns.numel():
                rate -= ca.jtimes(value, unknowns, ca.solve(matrix, ca.jtimes(equations, self.y, self.flow)))
        return rate

    @cached_property
    def node(self) -> Element:
        """From (y, w) and an interval's length h, to h × y′, the algebraic equations and P·X′."""
        h = ca.SX.sym("h")
        return Element(ca.vertcat(self.point, h), ca.vertcat(h * self.flow, self.equations, self.hamiltonian))

    @cached_property
    def adjoined(self) -> Element:
        """From (y, w), to P and the multipliers as they are when every limit is adjoined directly."""
        system, costates, densities = self.system, self.system.P, []
        for k, limit in enumerate(self.active):
            multiplier = self.multipliers[k]
            for value in reversed(system.chain(limit, self.phase)[:-1]):
                costates = costates + multiplier * ca.gradient(value, system.X)
                multiplier = -self._rate(multiplier, self.equations, self.w)
            densities.append(multiplier)
        return Element(self.point, ca.vertcat(costates, *densities))

    @cached_property
    def curvature(self) -> Element:
        """From (y, w), to the slopes in the controls of the algebraic equations, a row after a row."""
        return Element(self.point, ca.vec(ca.jacobian(self.equations, self.system.u).T))

    @property
    def words(self) -> str:
        system = self.system
        parts = [system.limits[k].words for k in self.active]
        parts += [f"{system.names[system.problem.nx + j]} is singular" for j in self.singular]
        return " and ".join(dict.fromkeys(parts)) or "unconstrained"


def _linear(values: ca.SX, u: ca.SX) -> Flags:
    """The controls that all these values are straight lines in."""
    slopes = ca.gradient(ca.dot(ca.SX.sym("weights", values.numel()), values), u)
    rows, columns = np.array(ca.jacobian_sparsity(slopes, u).get_triplet(), np.intp)
    return np.logical_not(np.bincount(rows[rows == columns], minlength=u.numel()))


def _independent(vectors: Sequence[Array]) -> list[int]:
    """The positions of those that are no combination of earlier ones."""
    basis: dict[int, Array] = {}
    for k, vector in enumerate(vectors):
        rest = vector - sum(unit * (unit @ vector) for unit in basis.values())
        if np.linalg.norm(rest) > 1e-7 * np.linalg.norm(vector):
            basis[k] = rest / np.linalg.norm(rest)
    return list(basis)
