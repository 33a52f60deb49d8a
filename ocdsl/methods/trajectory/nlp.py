"""A nonlinear program made of small functions, each used many times between two sparse linear maps.

The small functions are differentiated once. A new mesh then changes only the linear maps, so that its
program is ready in milliseconds.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

import casadi as ca
import numpy as np
from numpy.typing import ArrayLike

from ocdsl.lowering.casadi import Integers, sparse, take
from ocdsl.methods.trajectory.interrupts import quietly
from ocdsl.model.expr import Array

_CONVERGED = ("Solve_Succeeded", "Solved_To_Acceptable_Level", "Feasible_Point_Found")
_STALLED = ("Search_Direction_Becomes_Too_Small", "Restoration_Failed", "Error_In_Step_Computation")


@lru_cache(maxsize=64)
def _mapped(function: ca.Function, count: int) -> ca.Function:
    return function.map(count)


def at_rows(function: ca.Function, *arguments: Array) -> list[Array]:
    """The nonzeros of each output, for each row of the arguments."""
    count = len(arguments[0])
    inputs = [np.ascontiguousarray(argument, dtype=float) for argument in arguments]
    outputs = [np.zeros((count, function.nnz_out(k))) for k in range(function.n_out())]
    if count:
        buffer, call = _mapped(function, count).buffer()
        for arrays, attach in ((inputs, buffer.set_arg), (outputs, buffer.set_res)):
            for k, array in enumerate(arrays):
                attach(k, array.data)
        call()
    return outputs


class Element:
    """A function from one column to another, with its derivatives."""

    def __init__(self, inputs: ca.SX, outputs: ca.SX) -> None:
        self.inputs, self.outputs = inputs, ca.densify(outputs)
        self.value = ca.Function("value", [inputs], [self.outputs])

    def __call__(self, inputs: Array) -> Array:
        return at_rows(self.value, inputs)[0]

    @cached_property
    def jacobian(self) -> ca.Function:
        return ca.Function("jacobian", [self.inputs], [ca.jacobian(self.outputs, self.inputs)])

    @cached_property
    def hessian(self) -> ca.Function:
        """Of a weighted sum of the outputs."""
        weights = ca.SX.sym("weights", self.outputs.numel())
        # `ca.hessian` colours for symmetry, which takes seconds on a few hundred coupled inputs.
        matrix = ca.jacobian(ca.gradient(ca.dot(weights, self.outputs), self.inputs), self.inputs)
        return ca.Function("hessian", [self.inputs, weights], [matrix])

    @cached_property
    def entries(self) -> tuple[Integers, Integers]:
        """The output and the input of each nonzero of the Jacobian."""
        rows, columns = self.jacobian.sparsity_out(0).get_triplet()
        return np.array(rows, np.intp), np.array(columns, np.intp)


class Entries:
    """A sparse matrix in the making."""

    def __init__(self) -> None:
        self._parts: list[Sequence[Any]] = [(np.zeros(0, np.intp), np.zeros(0, np.intp), np.zeros(0))]

    def add(self, rows: ArrayLike, columns: ArrayLike, values: ArrayLike = 1.0) -> "Entries":
        self._parts.append([part.ravel() for part in np.broadcast_arrays(rows, columns, values)])
        return self

    def arrays(self) -> tuple[Integers, Integers, Array]:
        rows, columns, values = map(np.concatenate, zip(*self._parts, strict=True))
        return rows, columns, values


class Block:
    """`count` uses of an element: `gather` makes their inputs, and `scatter` adds their outputs to rows."""

    def __init__(self, element: Element, count: int) -> None:
        self.element = element
        self.inputs = np.arange(count * element.inputs.numel()).reshape(count, element.inputs.numel())
        self.outputs = np.arange(count * element.outputs.numel()).reshape(count, element.outputs.numel())
        self.gather, self.scatter = Entries(), Entries()


@dataclass
class Axis:
    """The unknowns, or the rows: their bounds, their usual sizes, and starting values or multipliers."""

    lower: Array = field(default_factory=lambda: np.zeros(0))
    upper: Array = field(default_factory=lambda: np.zeros(0))
    scale: Array = field(default_factory=lambda: np.zeros(0))
    start: Array = field(default_factory=lambda: np.zeros(0))

    def add(self, start: ArrayLike, lower: ArrayLike, upper: ArrayLike, scale: ArrayLike) -> Integers:
        """The positions of new entries, in the shape of `start`."""
        shape, first = np.shape(start), len(self.start)
        for name, values in (("start", start), ("lower", lower), ("upper", upper), ("scale", scale)):
            setattr(self, name, np.append(getattr(self, name), np.broadcast_to(values, shape)))
        return np.arange(first, len(self.start)).reshape(shape)


@dataclass(frozen=True)
class Effort:
    tolerance: float
    iterations: int
    barrier: float | None  # the first barrier parameter, for a start near the solution, multipliers too
    bold: bool  # whether to take whole steps, with no line search
    cautious: bool  # whether to lower the barrier slowly, which suits some starts that are far off
    strict: bool  # whether to keep exactly within the bounds, which is harder if they leave no room


@dataclass(frozen=True)
class Result:
    """In the problem's own units. A multiplier is positive at an upper bound."""

    status: str  # IPOPT's, or "" if it converged
    iterations: int
    values: Array
    multipliers: Array
    bound_multipliers: Array
    violations: Array  # of the rows, relative to their scales
    gap: float  # how far the objective may be from that of the program's exact solution


class Program:
    """Minimise row 0, with the unknowns and the other rows within their bounds."""

    def __init__(self) -> None:
        self.unknowns, self.rows = Axis(), Axis()
        self.linear = Entries()
        self.blocks: list[Block] = []

    def use(self, element: Element, count: int) -> Block:
        self.blocks.append(Block(element, count))
        return self.blocks[-1]

    def prepared(self, effort: Effort) -> "Solver":
        return Solver(self, effort)


def _options(effort: Effort, jacobian: ca.Sparsity, widest: int) -> dict[str, Any]:
    tolerance, barrier = effort.tolerance, effort.barrier
    fullest = max(np.diff(jacobian.colind()).max(initial=0), np.bincount(jacobian.row(), minlength=1).max())
    options = {
        "print_level": 0,
        "sb": "yes",
        "option_file_name": "",
        "max_iter": effort.iterations,
        "accept_every_trial_step": "yes" if effort.bold else "no",
        "tol": tolerance,
        "constr_viol_tol": 10 * tolerance,
        "compl_inf_tol": tolerance,
        # In a flat valley the objective settles long before the gradient does.
        "acceptable_tol": min(1e4 * tolerance, 1e-6),
        "acceptable_obj_change_tol": 10 * tolerance,
        "acceptable_compl_inf_tol": 100 * tolerance,
        "acceptable_constr_viol_tol": 100 * tolerance,
        "acceptable_iter": 5,
        "bound_relax_factor": 0 if effort.strict else min(tolerance, 1e-10),
        "mu_strategy": "monotone" if effort.cautious else "adaptive",
        "mu_max": 1e-2 if barrier is None else 1e3 * barrier,
        "mu_min": tolerance / 1000,
        "diverging_iterates_tol": 1e15,
        "mumps_pivot_order": 6,  # QAMD, which sets dense rows aside: a free time touches every row
        # Pairing unknowns with rows makes many states several times quicker. But it defeats QAMD, and on
        # few states it can only do harm.
        "mumps_permuting_scaling": 7 if widest > 30 and fullest < 1000 else 0,
        "mumps_mem_percent": 100,
    }
    if barrier is not None:
        pushes = ("bound_push", "bound_frac", "slack_bound_push", "slack_bound_frac", "mult_bound_push")
        options |= {f"warm_start_{name}": barrier for name in pushes}
        options |= {"warm_start_init_point": "yes", "mu_init": barrier}
    return options


class Solver:
    """The program as IPOPT sees it: no fixed unknown, all starting from 0, and everything of order 1.

    It can solve again from other starts and within other bounds, as long as the same unknowns are fixed.
    """

    def __init__(self, program: Program, effort: Effort) -> None:
        self.unknowns, self.rows, self.effort = program.unknowns, program.rows, effort
        self.free = np.flatnonzero(self.unknowns.lower < self.unknowns.upper)
        height, width = len(self.rows.start), len(self.free)
        self.y, self.origin = ca.MX.sym("y", width), ca.MX.sym("origin", len(self.unknowns.start))
        self.weights = ca.MX.sym("weights", height)
        self._widest = max((b.inputs.shape[1] for b in program.blocks if len(b.inputs) > 1), default=0)
        shape = (len(self.unknowns.start), width)
        self._spread = sparse(self.free, np.arange(width), self.unknowns.scale[self.free], shape)
        self._values = self.origin + ca.mtimes(self._spread, self.y)

        self.value, linear = self._affine(program.linear, height, 1 / self.rows.scale)
        self.jacobian, self.hessian = ca.MX(linear), ca.MX(width, width)
        # IPOPT asks for row 0 by itself, and most blocks often have no part in it.
        self.objective, self.gradient = self.value[0], self.jacobian[0, :]
        for block in program.blocks:
            if block.inputs.size and block.outputs.size:
                self._include(block)

        # A row that no unknown moves would make the Jacobian singular, so it is checked here and left out.
        self.moved = np.bincount(self.jacobian.sparsity().row(), minlength=height) > 0
        self.kept = 1 + np.flatnonzero(self.moved[1:])
        outputs = [ca.densify(self.value), ca.densify(ca.mtimes(self.weights.T, self.jacobian))]
        self._evaluate = ca.Function("evaluate", [self.y, self.origin, self.weights], outputs)

    def _affine(self, entries: Entries, height: int, factors: Array) -> tuple[ca.MX, ca.DM]:
        """A map of the unknowns with its rows multiplied by `factors`: its value, and its Jacobian in y."""
        rows, columns, values = entries.arrays()
        matrix = sparse(rows, columns, values * factors[rows], (height, len(self.unknowns.start)))
        return ca.densify(ca.mtimes(matrix, self._values)), ca.mtimes(matrix, self._spread)

    def _include(self, block: Block) -> None:
        element, count = block.element, len(block.inputs)
        gathered, gather = self._affine(block.gather, block.inputs.size, np.ones(block.inputs.size))
        rows, columns, values = block.scatter.arrays()
        shape = (len(self.rows.start), block.outputs.size)
        scatter = sparse(rows, columns, values / self.rows.scale[rows], shape)
        inputs = ca.reshape(gathered, -1, count)
        weights = ca.reshape(ca.densify(ca.mtimes(scatter.T, self.weights)), -1, count)

        def diagonal(function: ca.Function, *arguments: ca.MX) -> ca.MX:
            mapped, pattern = _mapped(function, count), function.sparsity_out(0)
            entries = ca.project(mapped(*arguments), mapped.sparsity_out(0))  # a call drops constant zeros
            return ca.sparsity_cast(entries, ca.kron(ca.Sparsity.diag(count), pattern))

        outputs = ca.vec(_mapped(element.value, count)(inputs))
        slopes = ca.mtimes(diagonal(element.jacobian, inputs), gather)
        self.value += ca.mtimes(scatter, outputs)
        self.jacobian += ca.mtimes(scatter, slopes)
        if not rows.all():
            first = scatter[0, :]
            self.objective += ca.mtimes(first, outputs)
            self.gradient += ca.mtimes(first, slopes)
        self.hessian += ca.mtimes(gather.T, ca.mtimes(diagonal(element.hessian, inputs, weights), gather))

    @cached_property
    def _ipopt(self) -> ca.Function:
        inputs, count = [self.y, self.origin], len(self.kept)
        factor, multipliers = ca.MX.sym("factor"), ca.MX.sym("multipliers", count)
        spread = sparse(np.append(0, self.kept), np.arange(count + 1), 1.0, (len(self.rows.start), count + 1))
        weights = ca.densify(ca.mtimes(spread, ca.vertcat(factor, multipliers)))
        (hessian,) = ca.substitute([ca.triu(self.hessian)], [self.weights], [weights])
        gradient, jacobian = ca.densify(self.gradient.T), self.jacobian[self.kept.tolist(), :]
        settings = {
            # IPOPT does not read the values that come with the derivatives.
            "grad_f": ca.Function("gradient", inputs, [ca.MX(1, 1), gradient]),
            "jac_g": ca.Function("jacobian", inputs, [ca.MX(count, 1), jacobian]),
            "hess_lag": ca.Function("hessian", [*inputs, factor, multipliers], [hessian]),
            "no_nlp_grad": True,
            "calc_lam_p": False,
            "print_time": False,
            "show_eval_warnings": False,
            "ipopt": _options(self.effort, jacobian.sparsity(), self._widest),
        }
        objective, rows = ca.densify(self.objective), ca.densify(take(self.value, self.kept))
        problem = {"x": self.y, "p": self.origin, "f": objective, "g": rows}
        return ca.nlpsol("program", "ipopt", problem, settings)

    def solve(self) -> Result:
        """From the starts, and within the bounds, that the program has now."""
        unknowns, rows = self.unknowns, self.rows
        origin = np.clip(unknowns.start, unknowns.lower, unknowns.upper)
        weights = rows.start * rows.scale / rows.scale[0]
        here = np.zeros((1, len(self.free))), origin[None], weights[None]
        levels, slopes = (part[0] for part in at_rows(self._evaluate, *here))
        broken = ~self.moved & ~(self._violations(levels) <= 1e-9)
        if broken.any() or not len(self.free):
            status = "Infeasible_Problem_Detected" if broken.any() else ""
            violations = np.where(broken, np.nan_to_num(self._violations(levels), nan=np.inf), 0)
            return Result(status, 0, origin, np.zeros(len(levels)), np.zeros(len(origin)), violations, 0.0)

        given = self._bounds(origin)
        if self.effort.barrier is not None:
            # A bound that is reached takes up what the rows' multipliers leave of the gradient.
            reached = np.where(slopes < 0, given["ubx"], -given["lbx"]) < 1e-3
            given |= {"lam_g0": weights[self.kept], "lam_x0": np.where(reached, -np.nan_to_num(slopes), 0)}
        with quietly():
            found = self._ipopt(p=origin, **given)
        return self._result(
            origin, levels, given, {key: value.full().ravel() for key, value in found.items()}
        )

    def _bounds(self, origin: Array) -> dict[str, Array]:
        unknowns, rows = self.unknowns, self.rows
        bounds = {
            "lbx": ((unknowns.lower - origin) / unknowns.scale)[self.free],
            "ubx": ((unknowns.upper - origin) / unknowns.scale)[self.free],
            "lbg": (rows.lower / rows.scale)[self.kept],
            "ubg": (rows.upper / rows.scale)[self.kept],
        }
        equal = bounds["lbg"] == bounds["ubg"]
        if equal.sum() > len(self.free):  # IPOPT would not even try, though the equations may agree
            bounds["ubg"][equal] += 1e-12
        return bounds

    def _violations(self, levels: Array) -> Array:
        rows = self.rows
        outside = np.maximum(rows.lower / rows.scale - levels, levels - rows.upper / rows.scale)
        return np.append(0, np.maximum(0, outside[1:]))

    def _result(
        self, origin: Array, levels: Array, bounds: dict[str, Array], found: dict[str, Array]
    ) -> Result:
        unknowns, rows, unit = self.unknowns, self.rows, self.rows.scale[0]
        values, bound_multipliers = origin.copy(), np.zeros(len(origin))
        values[self.free] += found["x"] * unknowns.scale[self.free]
        bound_multipliers[self.free] = found["lam_x"] * unit / unknowns.scale[self.free]
        weights = np.zeros(len(levels))
        levels[self.kept], weights[self.kept], weights[0] = found["g"], found["lam_g"], 1
        gap = 0.0
        for name in "xg":
            weight = found["lam_" + name]
            bound = np.where(weight > 0, bounds["ub" + name], bounds["lb" + name])
            gap += float(abs(weight) @ abs(np.where(np.isfinite(bound), bound - found[name], 0)))
        values = np.clip(values, unknowns.lower, unknowns.upper)
        multipliers, violations = weights * unit / rows.scale, self._violations(levels)
        return Result(*self._outcome(), values, multipliers, bound_multipliers, violations, gap * unit)

    def _outcome(self) -> tuple[str, int]:
        stats = self._ipopt.stats()
        status, history = stats["return_status"], stats.get("iterations", {})
        residual = max((history.get(key) or [np.inf])[-1] for key in ("inf_pr", "inf_du"))
        converged = status in _CONVERGED or (status in _STALLED and residual < 100 * self.effort.tolerance)
        return "" if converged else status, max(0, len(history.get("mu", ())) - 1)
