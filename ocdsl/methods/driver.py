"""Choosing a method, running it, and putting its answer in the user's terms."""

import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ocdsl.derive.belief import informed
from ocdsl.derive.classify import problem_class
from ocdsl.derive.divergence import NOT_CHOSEN
from ocdsl.derive.structure import Feature, Unfit, features
from ocdsl.methods import AUTOMATIC, METHODS, SPREAD
from ocdsl.methods.discrete import DpOptions, on_grid
from ocdsl.methods.grid.refinement import GridOptions
from ocdsl.methods.method import Method, Progress, Run
from ocdsl.methods.options import BadOption, read_options, takes
from ocdsl.model.calculus import degree
from ocdsl.model.errors import ProblemError, suggestion
from ocdsl.model.expr import Array
from ocdsl.model.flat import size
from ocdsl.model.model import Model
from ocdsl.model.rewrites import minimizing
from ocdsl.results.origin import Origin
from ocdsl.results.plots.scenes import landmarks
from ocdsl.results.solution import Solution, SolveError
from ocdsl_grammar import Diagnostic, Span

# Diagnostics that have the objective's sign.
_COSTS = ("policy_cost", "route_costs", "sampled_objective", "optimum", "mean_objective", "estimate")
_FINDINGS = ("breakdown", "infinite", "unbounded")  # statuses about the problem, not about the method
_OBVIOUS = (
    Feature.CONTINUOUS_TIME.value,
    Feature.DISCRETE_TIME.value,
    NOT_CHOSEN,
)


@dataclass(frozen=True)
class Verdict:
    """Whether a method applies and, if not, the place in the file that prevents it."""

    method: str
    reason: str = ""
    span: Span | None = None

    @property
    def applies(self) -> bool:
        return self.span is None

    def __str__(self) -> str:
        return "applies" if self.span is None else f"no: {self.reason} (line {self.span.line})"


def verdict(model: Model, method: Method[Any]) -> Verdict:
    try:
        method.fit(minimizing(model))
    except Unfit as unfit:
        return Verdict(method.name, unfit.reason, unfit.span)
    return Verdict(method.name)


def check_preference(model: Model) -> None:
    """The grammar cannot know the methods, so `solve with` is checked here."""
    if (preference := model.preference) is None:
        return
    if preference.method not in METHODS:
        message = f"unknown method '{preference.method}'"
        raise ProblemError.at(
            model.source, Diagnostic(preference.span, message, _method_fix(preference.method))
        )
    try:
        read_options(METHODS[preference.method], {k: v for k, v in preference.options.items() if k != "seed"})
    except BadOption as bad:
        raise ProblemError.at(
            model.source, Diagnostic(preference.option_spans[bad.name], bad.message, bad.fix)
        ) from None


def solve(
    model: Model,
    name: str | None,
    options: Mapping[str, Any],
    seed: Any,
    start: Solution | None,
    progress: Progress | None,
    client: Any = None,
) -> Solution:
    if client is not None:
        from ocdsl.methods.cluster import connected, spreading

        method = choose(model, name)[0]
        if method not in SPREAD or options.get("device", "cpu") != "cpu":
            able = ", ".join(other.name for other in SPREAD)
            raise ProblemError(
                f"a cluster runs a sweep, or on its CPUs one of {able}; this is '{method.name}'"
            )
        with connected(client) as client, spreading(client):
            return solve(model, name, options, seed, start, progress)
    failed: list[Verdict] = []
    method, reason = choose(model, name)
    while True:
        settings, used = configured(model, method, options, seed)
        if start is not None and not method.warm_starts:
            warm = ", ".join(name for name, other in METHODS.items() if other.warm_starts)
            raise ProblemError(f"'{method.name}' cannot start from an earlier solution; these can: {warm}")
        try:
            return answer(model, method, reason, settings, Run(used, progress or Run().progress, start))
        except SolveError as error:
            # A grid cannot tell beforehand whether it will resolve a problem.
            picked = name is None and not model.preference and not options
            gridded = method.options is GridOptions or (
                issubclass(method.options, DpOptions) and on_grid(model)
            )
            if not (picked and gridded and error.status not in _FINDINGS):
                raise
            failed.append(Verdict(method.name, str(error), model.time.span))
            try:
                method, reason = choose(model, None, failed)
            except ProblemError:
                raise error from None


def configured(
    model: Model, method: Method[Any], options: Mapping[str, Any], seed: Any, picked: int | None = None
) -> tuple[Any, int]:
    """The method's options and its seed: those given, or else the file's, or else the one `picked` before."""
    if "device" in options and not takes(method, "device"):
        if options["device"] != "cpu":
            able = ", ".join(name for name, other in METHODS.items() if takes(other, "device"))
            raise ProblemError(f"'{method.name}' runs only on the CPU; these take a device: {able}")
        options = {name: value for name, value in options.items() if name != "device"}
    if model.preference and model.preference.method == method.name:
        own = {k: v for k, v in model.preference.options.items() if k == "seed" or takes(method, k)}
        options = {**own, **options}
    seed = options.get("seed") if seed is None else seed
    seed = chosen_seed(picked if seed is None and method.random else seed, random=method.random)
    try:
        return read_options(method, {key: value for key, value in options.items() if key != "seed"}), seed
    except BadOption as bad:
        raise ProblemError(str(bad)) from None


def answer(model: Model, method: Method[Any], reason: str, settings: Any, run: Run) -> Solution:
    seed = run.seed
    try:
        return finished(method.solve(minimizing(model), settings, run), model, method, reason, seed, settings)
    except Unfit as unfit:
        raise _refusal(model, Verdict(method.name, unfit.reason, unfit.span)) from None
    except SolveError as error:
        error.method, error.seed = method.name, seed
        if error.solution is not None:
            error.solution = replace(
                finished(error.solution, model, method, reason, seed, settings), status=error.status
            )
        raise


def named(name: str) -> Method[Any]:
    if name not in METHODS:
        raise ProblemError(f"unknown method '{name}'; {_method_fix(name)}")
    return METHODS[name]


def choose(model: Model, name: str | None, failed: Sequence[Verdict] = ()) -> tuple[Method[Any], str]:
    if name is not None or model.preference:
        reason = "as asked" if name is not None else "as the file asks"
        name = model.preference.method if name is None and model.preference else str(name)
        if not (found := verdict(model, named(name))).applies:
            raise _refusal(model, found)
        return METHODS[name], reason
    refused = list(failed)
    for method, most in AUTOMATIC:
        if size(model.x) > most or any(earlier.method == method.name for earlier in refused):
            continue
        if (found := verdict(model, method)).applies:
            reasons: dict[str, list[str]] = {}
            for v in (v for v in refused if v.reason not in _OBVIOUS):
                reasons.setdefault(str(v).removeprefix("no: "), []).append(v.method)
            passed_over = "".join(f"; {', '.join(names)}: {reason}" for reason, names in reasons.items())
            return method, f"the first that fits, for {method.summary}{passed_over}"
        refused.append(found)
    raise no_method(model, refused)


def no_method(model: Model, refused: Iterable[Verdict]) -> ProblemError:
    lines = "".join(f"\n  {v.method}: {str(v).removeprefix('no: ')}" for v in refused)
    return ProblemError(f"no method applies to {model.source.name} ({problem_class(model)}):{lines}")


def _refusal(model: Model, found: Verdict) -> ProblemError:
    others = [
        name for name, method in METHODS.items() if name != found.method and verdict(model, method).applies
    ]
    fix = f"use {' or '.join(others)}" if others else "no other method applies either"
    assert found.span is not None
    return ProblemError.at(
        model.source, Diagnostic(found.span, f"'{found.method}' does not apply: {found.reason}", fix)
    )


def _method_fix(name: str) -> str:
    return suggestion(name, METHODS, f"the methods are {', '.join(METHODS)}")


def chosen_seed(given: Any, *, random: bool) -> int:
    if given is None:
        return secrets.randbits(32) if random else 0
    if not isinstance(given, int | float | np.integer) or not 0 <= given < 2**64 or given != int(given):
        raise ProblemError(f"the seed must be a whole number from 0 to 2^64 - 1, not {given!r}")
    return int(given)


def finished(
    solution: Solution, model: Model, method: Method[Any], reason: str, seed: int, settings: Any = None
) -> Solution:
    maximize = model.objective is not None and model.objective.maximize
    sign = -1 if maximize else 1
    whole = replace(
        solution,
        objective=float(sign * solution.objective) + 0.0,
        error=float(solution.error),
        terms={label: float(sign * value) + 0.0 for label, value in solution.terms.items()},
        diagnostics=_signed(solution.diagnostics, sign),
        table={
            name: sign * column + 0.0 if name in ("(value)", "(estimate)") else column
            for name, column in solution.table.items()
        },
        method=method.name,
        reason=reason,
        problem_class=problem_class(model),
        maximize=maximize,
        discrete=model.time.discrete,
        seed=seed,
        states=tuple(state.name for state in informed(model).states),
        labels={q.name: list(q.set.labels) for q in (*model.states, *model.controls) if q.set.labels},
        lets=_Lets(model, solution),
        origin=Origin(model, solution, settings),
    )
    return replace(whole, diagnostics={**whole.diagnostics, **landmarks(model, whole)})


def _signed(figures: Mapping[str, Any], sign: int) -> dict[str, Any]:
    """With the costs among them in the user's sense."""
    signed = {name: sign * value if name in _COSTS else value for name, value in figures.items()}
    if curves := figures.get("learning"):
        signed["learning"] = {**curves, **{name: sign * curves[name] for name in ("cost", "objective")}}
    return signed


class _Lets(Mapping[str, Array]):
    """The `let`s along the path, computed when asked for. Under noise only a linear one has a known mean."""

    def __init__(self, model: Model, solution: Solution) -> None:
        self._model, self._solution = model, solution
        named = {**solution.trajectory, **solution.variables}
        quantities = (*model.states, *model.controls, *model.variables)
        self._point = {q.symbol: named[q.name] for q in quantities if q.name in named}
        self._point[model.time.symbol] = solution.t
        noisy = not features(model).keys().isdisjoint((Feature.NOISE, Feature.RANDOM_START, Feature.UNKNOWN))
        self._names = [
            name
            for name, expr in model.lets.items()
            if not expr.whole
            and all(s.constant or s in self._point for s in expr.symbols)
            and (not noisy or degree(expr, [*model.x, *model.u]) <= 1)
        ]

    def __getitem__(self, name: str) -> Array:
        if name in self._solution.lets:
            return self._solution.lets[name]
        if name not in self._names:
            raise KeyError(name)
        return np.array(self._model.at(self._point)(self._model.lets[name]))

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys([*self._solution.lets, *self._names]))

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    def __len__(self) -> int:
        return sum(1 for _ in self)
