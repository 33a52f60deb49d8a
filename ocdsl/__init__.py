"""Optimal control from one declarative file."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ocdsl.bundled import examples
    from ocdsl.derive.symbolic import Derivation
    from ocdsl.methods.controller import Controller
    from ocdsl.methods.verification import Verification
    from ocdsl.model.errors import ProblemError
    from ocdsl.problem import Check, Problem, from_arrays, list_methods, load, parse
    from ocdsl.results.density import Density
    from ocdsl.results.files import load_solution
    from ocdsl.results.simulation import Simulation
    from ocdsl.results.solution import Solution, SolveError
    from ocdsl.results.sweep import Sweep

__version__ = "0.1.0"
__all__ = [
    "Check",
    "Controller",
    "Density",
    "Derivation",
    "Problem",
    "ProblemError",
    "Simulation",
    "Solution",
    "SolveError",
    "Sweep",
    "Verification",
    "examples",
    "from_arrays",
    "list_methods",
    "load",
    "load_solution",
    "parse",
]

# Imported on first use, so that `ocdsl --help` does not wait for NumPy.
_HOMES = {
    "list_methods": "problem",
    "Derivation": "derive.symbolic",
    "Density": "results.density",
    "Check": "problem",
    "examples": "bundled",
    "ProblemError": "model.errors",
    "Problem": "problem",
    "from_arrays": "problem",
    "load": "problem",
    "parse": "problem",
    "load_solution": "results.files",
    "Simulation": "results.simulation",
    "Solution": "results.solution",
    "SolveError": "results.solution",
    "Sweep": "results.sweep",
    "Verification": "methods.verification",
    "Controller": "methods.controller",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'ocdsl' has no attribute '{name}'")
    return getattr(import_module(f"ocdsl.{_HOMES[name]}"), name)


def load_ipython_extension(shell: Any) -> None:
    """What `%load_ext ocdsl` calls."""
    from ocdsl.magic import register

    register(shell)


def __dir__() -> list[str]:
    return __all__
