"""An independent check of a path: CVODES integrates the dynamics under its controls.

Each interval starts afresh from the path's own state, so that an unstable system does not drift. What is
integrated is the departure from the path, which is small, and so is cheap to get to many places.
"""

import contextlib
from dataclasses import replace

import casadi as ca
import numpy as np
from numpy.polynomial import legendre

from ocdsl.lowering.casadi import take
from ocdsl.methods.trajectory.formulation import Formulation
from ocdsl.methods.trajectory.interrupts import quietly
from ocdsl.methods.trajectory.mesh import HIGHEST_DEGREE
from ocdsl.methods.trajectory.path import Path
from ocdsl.model.expr import Array

_MODES = HIGHEST_DEGREE + 1
_QUIET = {"disable_internal_warnings": True, "show_eval_warnings": False}


class Simulator:
    def __init__(self, problem: Formulation, tol: float) -> None:
        self._count = problem.nx + problem.nq
        self._precision = max(1e-4 * tol, 1e-14)
        self._equations = _departure_equations(problem)
        self._integrators: dict[int, ca.Function] = {}

    def departures(self, path: Path, scale: Array, samples: int) -> Array:
        """Of the states and the integrals, over their interval's `scale`: (interval, even times, quantity).

        An interval that cannot be integrated has inf.
        """
        departures = np.full((len(path.mesh), samples + 1, self._count), np.inf)
        if not self._count:
            return departures
        integrator = self._integrator(samples)
        for k, parameters in enumerate(_parameters(path, scale)):
            with contextlib.suppress(RuntimeError), quietly():
                departures[k] = integrator(p=parameters)["xf"].full().T
        return np.where(np.isnan(departures), np.inf, departures)

    def _integrator(self, samples: int) -> ca.Function:
        if samples not in self._integrators:
            options = {
                "abstol": self._precision,
                "reltol": 1e-4,
                "max_step_size": 2 / samples,
                "max_num_steps": 2000,
            } | _QUIET
            grid = np.linspace(0, 1, samples + 1)
            self._integrators[samples] = ca.integrator(
                "departure", "cvodes", self._equations, 0, grid, options
            )
        return self._integrators[samples]


def driven(path: Path) -> Path:
    """With the states that its controls lead to, held wherever that fails: a start, and no check."""
    problem, mesh = path.problem, path.mesh
    x, rest = problem.z[problem.x, 0], problem.node.inputs[problem.nx :, 0]
    change = problem.node.outputs[problem.x, 0]
    if problem.discrete or not problem.nx:
        step = ca.Function("step", [x, rest], [x + change], ["x0", "p"], ["xf"])
    else:
        step = ca.integrator("step", "cvodes", {"x": x, "p": rest, "ode": change}, 0, 1, _QUIET)
    states, lengths = path.x.copy(), np.diff(path.time(mesh.positions), prepend=path.times[0])
    state = states[0]
    for point, z, length in zip(mesh.node_points, path.z, lengths, strict=True):
        states[point - 1] = state
        with contextlib.suppress(RuntimeError), quietly():
            reached = step(x0=state, p=np.append(z[problem.nx :], length))["xf"].full().ravel()
            inside = (reached > problem.lower[problem.x]) & (reached < problem.upper[problem.x])
            state = np.where(inside, reached, state)
        states[point] = state
    return replace(path, x=states)


def _departure_equations(problem: Formulation) -> dict[str, ca.SX]:
    count = problem.nx + problem.nq
    tau, departure, scale = ca.SX.sym("tau"), ca.SX.sym("departure", count), ca.SX.sym("scale", count)
    first, last, length = (
        ca.SX.sym("first", problem.z.numel() - problem.u.stop),
        ca.SX.sym("last"),
        ca.SX.sym("h"),
    )
    modes = ca.SX.sym("modes", problem.u.stop + count, _MODES)
    basis = [ca.SX(1), 2 * tau - 1]
    for n in range(1, _MODES - 1):
        basis.append(((2 * n + 1) * basis[1] * basis[n] - n * basis[n - 1]) / (n + 1))
    values = ca.mtimes(modes, ca.vertcat(*basis))
    x = values[problem.x, 0] + (scale * departure)[problem.x, 0]
    u = ca.fmin(ca.fmax(values[problem.u, 0], problem.lower[problem.u]), problem.upper[problem.u])
    z = ca.vertcat(x, u, first)
    z[-2] += tau * (last - z[-2])
    rates = length * take(problem.point.value(z), np.arange(count))
    parameters = ca.vertcat(ca.vec(modes), first, last, length, scale)
    return {"t": tau, "x": departure, "p": parameters, "ode": (rates - values[problem.u.stop :, 0]) / scale}


def _parameters(path: Path, scale: Array) -> Array:
    """A row for each interval: its polynomials and their slopes, the rest of `z`, its end and its length."""
    mesh, count = path.mesh, len(path.mesh)
    states = mesh.modes(path.x)
    slopes = np.pad(legendre.legder(states, scl=2, axis=1), ((0, 0), (0, 1), (0, 0)))
    integrands = mesh.modes(path.integrands) * path.lengths[:, None, None]
    modes = np.concatenate([states, mesh.modes(path.u), slopes, integrands], axis=2)
    modes = np.pad(modes, ((0, 0), (0, _MODES - modes.shape[1]), (0, 0)))
    none = np.zeros((count, 0))
    first, last = (path.inputs(none, none, np.arange(count), np.full(count, tau)) for tau in (0.0, 1.0))
    return np.column_stack([modes.reshape(count, -1), first, last[:, -2], path.lengths, scale])
