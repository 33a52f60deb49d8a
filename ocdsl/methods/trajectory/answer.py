"""A path in the user's terms."""

import math

import numpy as np

from ocdsl.methods.trajectory.hamiltonian import Hamiltonian
from ocdsl.methods.trajectory.path import Path
from ocdsl.model.expr import Array
from ocdsl.model.flat import by_name
from ocdsl.results.solution import Solution


def at_points(path: Path, values: Array) -> Array:
    """What is known at the nodes, at the points. At a phase's start it is the first polynomial's value."""
    mesh = path.mesh
    result = np.empty((len(path.x), values.shape[1]))
    result[mesh.start_points] = mesh.interpolate(values, np.arange(len(mesh)), np.zeros(len(mesh)))
    result[mesh.node_points] = values
    return result


def controls(path: Path) -> Array:
    """At the points. In discrete time a point has the control of the next step, and the last repeats."""
    problem, mesh = path.problem, path.mesh
    values = at_points(path, path.u)
    if problem.discrete:
        values[mesh.start_points] = path.u
    return np.clip(values, problem.lower[problem.u], problem.upper[problem.u])


def costates(path: Path, hamiltonian: Hamiltonian) -> Array:
    """At the points. A step's multiplier is the costate after it, so the first needs one step back."""
    assert path.duals is not None
    values = at_points(path, path.duals.costates)
    if path.problem.discrete:
        weights = hamiltonian.weights(path, path.duals.costates[:1], path.duals.path[:1])
        values[0] += hamiltonian.state_slopes(path.z[:1], weights)[0]
    return values


def last_iterate(path: Path) -> Solution:
    """The path with no claim of accuracy."""
    problem, model = path.problem, path.problem.model
    assert model.objective is not None
    t, u = path.time(path.mesh.point_positions), controls(path)
    terms: dict[str, float] = {}
    for term, value in zip(model.objective.terms, path.terms.tolist(), strict=True):
        terms[term.label] = terms.get(term.label, 0) + value
    return Solution(
        objective=path.objective,
        error=math.inf,
        t=np.round(t) if problem.discrete else t,
        trajectory=by_name(model.x, path.x) | by_name(model.u, u),
        control=by_name(model.u, u[0]),
        control_error=by_name(model.u, np.full(problem.nu, np.inf)),
        terms=terms,
        variables=by_name([variable.symbol for variable in model.variables], path.constants),
    )
