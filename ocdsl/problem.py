"""The public Problem: a thin front on a Model."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ocdsl.derive.belief import informed
from ocdsl.derive.classify import problem_class
from ocdsl.derive.structure import Unfit
from ocdsl.derive.warnings import warnings
from ocdsl.methods import METHODS, driver
from ocdsl.methods.controller import Controller
from ocdsl.methods.method import Progress, Run
from ocdsl.methods.options import describe
from ocdsl.methods.sweep import sweep
from ocdsl.methods.verification import BUDGET, Verification, verify
from ocdsl.model.errors import ProblemError, as_dict
from ocdsl.model.expr import Array
from ocdsl.model.model import Model
from ocdsl.model.recipe import Recipe
from ocdsl.results.files import load_solution
from ocdsl.results.solution import Solution
from ocdsl.results.summary import Summary
from ocdsl.results.sweep import Sweep
from ocdsl_grammar import Diagnostic

if TYPE_CHECKING:
    from ocdsl.derive.symbolic import Derivation
    from ocdsl.methods.casadi_model import CasadiModel
    from ocdsl.methods.exchange.arrays import Arrays
    from ocdsl.methods.exchange.environment import Environment
    from ocdsl.results.density import Density
    from ocdsl.results.simulation import Simulation


def load(path: str | PathLike[str], /, **params: Any) -> Problem:
    """Read a `.oc` file, or arrays in an `.npz`. Raises ProblemError with all of its mistakes."""
    if Path(path).suffix.lower() == ".npz":
        from ocdsl.methods.exchange import arrays, imported

        return Problem(imported.recipe(str(path), **arrays.stored_arguments(path)).with_params(params))
    return Problem(Recipe.from_file(Path(path)).with_params(params))


def parse(text: str, /, **params: Any) -> Problem:
    """Read a problem from text. Its `load(…)` looks in the current folder."""
    if not isinstance(text, str):
        raise ProblemError(f"parse takes a problem's text, not {text!r:.60}; to read a file, use load")
    return Problem(Recipe.from_text(text, "<problem>", Path()).with_params(params))


def from_arrays(
    R: Any,
    Q: Any,
    beta: float,
    s_indices: Any = None,
    a_indices: Any = None,
    *,
    start: Any = 0,
    horizon: int | None = None,
    terminal: Any = None,
    average: bool = False,
    minimize: bool = False,
) -> Problem:
    """The problem of QuantEcon's `DiscreteDP`. Its state `s` and its control `a` count from 0.

    `start` is a state, or each state's chance. `terminal` is paid at the `horizon`. With `minimize`, these
    are costs.
    """
    from ocdsl.methods.exchange.imported import recipe

    goal: dict[str, Any] = {
        "horizon": horizon,
        "terminal": terminal,
        "average": average,
        "minimize": minimize,
    }
    return Problem(recipe("<arrays>", R, Q, beta, s_indices, a_indices, start=start, **goal))


def list_methods() -> dict[str, str]:
    """What each method is for, and its options, by its name."""
    return {name: describe(method) for name, method in METHODS.items()}


@dataclass(frozen=True, repr=False)
class Check:
    """What `ocdsl check` says of a file that has no mistakes."""

    problem_class: str
    methods: Mapping[str, driver.Verdict]
    warnings: tuple[Diagnostic, ...]

    def __repr__(self) -> str:
        rows = self._rows
        return "\n".join(f"{name:<{max(map(len, rows)) + 2}}{text}" for name, text in rows.items())

    def _repr_html_(self) -> str:
        remarks = [f"Warning, line {warning.span.line}: {warning.message}" for warning in self.warnings]
        return Summary(list(self._rows.items()), remarks=remarks).html()

    @property
    def _rows(self) -> dict[str, str]:
        return {"class": self.problem_class} | {name: str(verdict) for name, verdict in self.methods.items()}

    def to_dict(self) -> dict[str, Any]:
        """What `ocdsl check --json` prints."""
        methods = {
            name: {
                "applies": verdict.applies,
                "reason": verdict.reason,
                "line": verdict.span and verdict.span.line,
            }
            for name, verdict in self.methods.items()
        }
        diagnostics = list(map(as_dict, self.warnings))
        return {
            "ok": True,
            "problem_class": self.problem_class,
            "methods": methods,
            "diagnostics": diagnostics,
        }


class Problem:
    """An immutable optimal-control problem, from `load` or `parse`."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe, self._model = recipe, recipe.model()
        driver.check_preference(self._model)

    def __repr__(self) -> str:
        return f"<Problem {self.model.source.name}: {problem_class(self.model)}>"

    def _repr_latex_(self) -> str:
        return f"$${self.latex()}$$"

    def __reduce__(self) -> tuple[Any, ...]:
        return Problem, (self._recipe,)

    @property
    def model(self) -> Model:
        """The internal form, which may change between releases."""
        return self._model

    @property
    def params(self) -> dict[str, Array]:
        return {param.symbol.name: param.value.copy()[()] for param in self.model.params}

    @property
    def states(self) -> tuple[str, ...]:
        """The names, in the order in which a flat state vector joins them. Beliefs come last."""
        return tuple(state.name for state in self._informed.states)

    @property
    def _informed(self) -> Model:
        try:
            return informed(self.model)
        except Unfit:  # no belief was derived, so no method has states for one
            return self.model

    @property
    def controls(self) -> tuple[str, ...]:
        return tuple(control.name for control in self.model.controls)

    @property
    def warnings(self) -> tuple[Diagnostic, ...]:
        """What is legal but seldom meant."""
        return tuple(warnings(self.model))

    def with_params(self, values: Mapping[str, Any] | None = None, /, **params: Any) -> Problem:
        """A copy with other values: numbers, arrays, or expressions as text. Params that use them follow."""
        return Problem(self._recipe.with_params(dict({} if values is None else values, **params)))

    def latex(self) -> str:
        """The problem as a paper would state it: a formula for amsmath and amssymb."""
        from ocdsl.results.statement import statement

        return statement(self._recipe, self.model)

    def check(self) -> Check:
        """The problem's class, and whether each method applies."""
        verdicts = {name: driver.verdict(self.model, method) for name, method in METHODS.items()}
        return Check(problem_class(self.model), verdicts, self.warnings)

    def derive(self, form: str | None = None) -> Derivation:
        """The optimality conditions: one form, such as "pmp" or "hjb", or all that apply."""
        from ocdsl.derive.symbolic import derive

        try:
            return derive(self.model, form)
        except Unfit as unfit:
            message = f"there is no {form} form: {unfit.reason}" if form else unfit.reason
            fix = "leave out the form to see those that apply"
            raise ProblemError.at(self.model.source, Diagnostic(unfit.span, message, fix)) from None

    def solve(
        self,
        method: str | None = None,
        *,
        seed: int | None = None,
        start: Solution | str | PathLike[str] | None = None,
        progress: Progress | None = None,
        client: Any = None,
        **options: Any,
    ) -> Solution:
        """Solve by this method, or by the file's, or by the first that fits.

        `progress(label, done, total)` is called during long work. `client` is a Dask client, or a scheduler's
        address. Raises SolveError if there is no trustworthy answer.
        """
        return driver.solve(self.model, method, options, seed, _earlier(start), progress, client)

    def sweep(
        self,
        over: Mapping[str, Any],
        method: str | None = None,
        *,
        seed: int | None = None,
        start: Solution | str | PathLike[str] | None = None,
        progress: Progress | None = None,
        independent: bool = False,
        client: Any = None,
        **options: Any,
    ) -> Sweep:
        """Solve for each value of a param, as in `{"mu": [1, 3, 10]}`, or on the grid of several.

        The values may be text, such as "linspace(0, 1, 5)". A row that fails keeps its status.
        `independent` rows do not start from each other's answers. `client` is as for `solve`.
        """
        run = partial(
            sweep,
            self._recipe,
            over,
            method,
            options,
            seed,
            _earlier(start),
            progress,
            independent=independent,
        )
        if client is None:
            return run()
        from ocdsl.methods.cluster import connected

        with connected(client) as client:
            return run(client=client)

    def verify(
        self,
        *methods: str,
        seed: int | None = None,
        budget: float = BUDGET,
        progress: Progress | None = None,
        **options: Any,
    ) -> Verification:
        """Solve by these methods, or all that apply, within about `budget` seconds, and compare the answers.

        Each option goes to the methods that have it.
        """
        return verify(self.model, methods, options, seed, budget, progress)

    def density(
        self,
        *,
        backward: bool = False,
        killed: bool = False,
        start: Solution | str | PathLike[str] | None = None,
        points: int | None = None,
        progress: Progress | None = None,
    ) -> Density:
        """The state's density over time: with no control, killed at V/λ, or under the policy of `start`.

        `backward` solves the Kolmogorov equation instead. `points` is for each axis of the grid.
        """
        from ocdsl.methods.grid.linear.density import density

        if points is not None and not isinstance(points, Integral):
            raise ProblemError(f"the option 'points' cannot be {points!r}; give a whole number")
        if solution := _earlier(start):
            self._check_policy(solution)
        with self._refusing("the density cannot be computed"):
            return density(
                self.model,
                backward=backward,
                killed=killed,
                policy=solution.policy if solution else None,
                points=points,
                progress=progress or Run().progress,
            )

    def simulate(
        self,
        method: str | None = None,
        *,
        runs: int | None = None,
        duration: float | None = None,
        plant: Mapping[str, Any] | None = None,
        steps: int | None = None,
        period: float | None = None,
        seed: int | None = None,
        start: Solution | str | PathLike[str] | None = None,
        progress: Progress | None = None,
        options: Mapping[str, Any] | None = None,
        **more: Any,
    ) -> Simulation:
        """Run the closed loop: under the policy of `start`, or of a new solve, or under a named controller.

        `plant` gives params other values in the plant alone. `steps` are the plant's, and `period` is the
        time between a controller's calls. The method's options are further keywords, or are in `options`.
        """
        from ocdsl.methods.simulation.command import Request, simulate

        if not isinstance(plant or {}, Mapping):
            raise ProblemError(f"'plant' cannot be {plant!r}; give params by name, such as {{'mass': 2}}")
        if solution := _earlier(start):
            self._check_policy(solution)
        seed = driver.chosen_seed(seed, random=True)
        request = Request(runs, duration, steps, period, seed, progress or Run().progress)
        given = {**(options or {}), **more}
        return simulate(self._recipe, self.model, method, given, solution, plant or {}, request)

    def generate(
        self,
        target: str,
        path: str | PathLike[str],
        *,
        start: Solution | str | PathLike[str] | None = None,
        **options: Any,
    ) -> list[Path]:
        """Write stand-alone code for "numba", "c" or "cuda", with the policy of `start`. Gives the files."""
        from ocdsl.methods.export import generate

        if solution := _earlier(start):
            self._check_policy(solution)
        return generate(self.model, target, Path(path), solution, options)

    def to_casadi(self) -> CasadiModel:
        """The dynamics, costs and constraints as CasADi functions, with their bounds."""
        from ocdsl.methods.casadi_model import casadi_model

        with self._refusing("there is no CasADi form"):
            return casadi_model(self._recipe, self.model)

    def to_arrays(self) -> Arrays:
        """A finite problem as sparse arrays in QuantEcon's state-action layout, with what they mean."""
        from ocdsl.methods.exchange.exported import to_arrays

        with self._refusing("there are no arrays for this"):
            return to_arrays(self.model)

    def to_gymnasium(
        self,
        *,
        dt: float | None = None,
        substeps: int | None = None,
        max_steps: int | None = None,
        penalty: float = 1e6,
        miss_cost: float = 100,
        flat: bool = False,
        start: Solution | str | PathLike[str] | None = None,
        compiled: bool = True,
    ) -> Environment:
        """A Gymnasium environment. In continuous time an action is held for `dt`, over `substeps`.

        An episode is truncated after `max_steps`. One that breaks a constraint ends with the reward
        `-penalty`, and one that misses an exact target pays `miss_cost` times the squared distance. `flat`
        numbers finite observations and actions by one integer each. Variables and free starts are those
        of `start`, or of a new solve. Unless `compiled`, it is ready at once and steps slowly.
        """
        if find_spec("gymnasium") is None:
            raise ProblemError("this needs Gymnasium; install ocdsl with its extra 'gym'")
        from ocdsl.methods.exchange.environment import Environment, Settings
        from ocdsl.methods.exchange.task import refuse_meaningless

        settings = Settings(dt, substeps, max_steps, penalty, miss_cost, flat, compiled)
        undecided = self.model.variables or any(state.start is None for state in self.model.states)
        with self._refusing("this cannot be an environment"):
            refuse_meaningless(self.model)
            solution = (_earlier(start) or self.solve(seed=0)) if undecided else None
            return Environment(self._recipe, solution, settings)

    @contextmanager
    def _refusing(self, what: str) -> Iterator[None]:
        try:
            yield
        except Unfit as unfit:
            message = f"{what}: {unfit.reason}"
            raise ProblemError.at(self.model.source, Diagnostic(unfit.span, message, "")) from None

    def _check_policy(self, solution: Solution) -> None:
        """A policy takes and gives flat vectors, so the order of the names matters."""
        if solution.feedback is None and solution.control:
            raise ProblemError(f"the method '{solution.method}' gives no feedback policy")
        mine = [(q.name, q.shape) for q in (*self._informed.states, *self.model.controls)]
        theirs = [(name, solution.trajectory[name].shape[1:]) for name in solution.states]
        theirs += [(name, solution.trajectory[name].shape[1:]) for name in solution.control]
        if mine != theirs:
            here, there = (
                ", ".join(f"{name}{list(shape) or ''}" for name, shape in side) for side in (mine, theirs)
            )
            raise ProblemError(f"the policy is for {there}, but this problem has {here}")

    def controller(self, method: str | None = None, *, seed: int | None = None, **options: Any) -> Controller:
        """Model-predictive control: `u = controller(x, t)` plans from there, starting from its last plan."""
        return Controller(self._recipe, self.model, method, options, seed)


def _earlier(start: Solution | str | PathLike[str] | None) -> Solution | None:
    return start if start is None or isinstance(start, Solution) else load_solution(start)
