"""Solving a problem by every method that applies, and judging whether the answers can all be right."""

import itertools
import math
import time
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from os import PathLike
from typing import Any, NamedTuple

from ocdsl.derive.classify import problem_class
from ocdsl.derive.structure import Feature, Unfit, features
from ocdsl.methods import METHODS, closed_loop, driver
from ocdsl.methods.method import Figure, Method, Progress, Run
from ocdsl.methods.options import takes
from ocdsl.methods.trajectory.convexity import is_convex
from ocdsl.model.errors import ProblemError
from ocdsl.model.expr import Array
from ocdsl.model.flat import size
from ocdsl.model.model import Model
from ocdsl.results.files import destination, plain, write_atomically, write_json
from ocdsl.results.report import Contents, Reported
from ocdsl.results.solution import Solution, SolveError
from ocdsl.results.summary import Summary, Table
from ocdsl.results.tables import OutsideGridWarning
from ocdsl.results.text import measured

BUDGET = 60.0  # seconds
_STANDARD_ERRORS = 4  # a right answer is further off once in 16,000 runs
_ESTIMATES = 2  # an error of discretisation is itself only estimated
_ROUNDING = 1e-10
_SOLVING = 0.85  # of the budget; the rest is kept for the simulations
_RUNS, _STEPS, _MOST_NUMBERS = 4000, 200, 10**7  # of a simulation
_FEWER_STEPS = (67, 41)  # to measure the effect of the time step


class Simulated(NamedTuple):
    """The objective that a policy earns in the closed loop."""

    objective: float
    error: float  # one standard error, and the time step's
    violation_fraction: float  # of paths that break a constraint
    conclusive: bool  # whether it bounds the optimum


@dataclass(frozen=True, eq=False)
class Result:
    """What one method made of the problem."""

    method: str
    figure: Figure
    seconds: float
    outcome: Solution | SolveError
    sampled: bool = False  # whether the error is a standard error
    simulated: Simulated | None = None

    @property
    def solution(self) -> Solution | None:
        return self.outcome if isinstance(self.outcome, Solution) else None

    def to_dict(self) -> dict[str, Any]:
        simulated = self.simulated and plain(self.simulated._asdict())
        return self.outcome.to_dict() | {
            "figure": self.figure,
            "seconds": self.seconds,
            "simulated": simulated,
        }


@dataclass(frozen=True, eq=False, repr=False)
class Verification(Reported):
    """`verification["hjb"]` is that method's result. It is true when the answers agree."""

    problem_class: str
    seed: int
    results: Sequence[Result]
    skipped: Mapping[str, driver.Verdict]

    def __getitem__(self, method: str) -> Result:
        return {result.method: result for result in self.results}[method]

    def __bool__(self) -> bool:
        return self.agree

    def __repr__(self) -> str:
        return f"<Verification: {self.conclusion}>"

    @property
    def agree(self) -> bool:
        """Whether there is an answer, and nothing contradicts it."""
        return bool(self._answers) and not self.disagreements

    @property
    def confirmed(self) -> bool:
        """Whether, besides, a second method has found the best of the answers."""
        return self.agree and len(self._witnesses) > 1

    @property
    def disagreements(self) -> list[str]:
        """A cost that is attained cannot lie below the optimum. That covers two optima that differ, too."""
        optima = [claim for claim in self._answers if claim.figure == "optimum"]
        attained = [claim for claim in (*self._answers, *self._policies) if claim.figure != "approximation"]
        return [
            f"{better.who} ({better.shown}) beats the optimum of {optimum.who} ({optimum.shown}) "
            f"by {optimum.cost - better.cost:.2g}, "
            f"where their errors allow {optimum.margin + better.margin:.2g}."
            for optimum, better in itertools.product(optima, attained)
            if better.beats(optimum)
        ]

    @property
    def conclusion(self) -> str:
        if not self._answers:
            return "No method gave an answer."
        if self.disagreements:
            return "The methods disagree."
        best, *others = self._witnesses
        if not others:
            return f"Unconfirmed: only {best.who} finds {best.shown}."
        kinds = {claim.figure for claim in (best, *others)}
        doubt = "" if "optimum" in kinds else " None of them shows that it is the global optimum."
        return f"Confirmed: {_joined([c.who for c in (best, *others)])} agree on {best.shown}.{doubt}"

    @property
    def notes(self) -> list[str]:
        """Differences that contradict nothing, and why methods gave no answer."""
        notes = [f"{r.method}: {r.outcome}" for r in self.results if r.solution is None]
        if not self.agree:
            return notes
        best = self._witnesses[0]
        for claim in (*self._answers, *self._policies):
            if not claim.meets(best) and (claim.figure == "approximation" or best.beats(claim)):
                gap = f"{abs(claim.cost - best.cost):.2g}"
                notes.append(f"{claim.who} is off by {gap}, as {_EXCUSES[claim.figure]}.")
        return notes

    def __str__(self) -> str:
        return str(self._summary)

    def _repr_html_(self) -> str:
        return self._summary.html()

    def contents(self) -> Contents:
        """What its report shows."""
        solved = [result.solution for result in self.results if result.solution]
        return Contents(self._summary, solved, solved[0].origin if solved else {}, {}, self.seed)

    @property
    def _summary(self) -> Summary:
        header = ("method", "figure", "objective", "error", "time", "policy, simulated")
        columns = list(zip(header, *map(_cells, self.results), strict=True))
        seed = str(self.seed) if any(r.sampled or r.simulated for r in self.results) else ""
        return Summary(
            [("class", self.problem_class), ("seed", seed)],
            [Table(columns, words=True, narrowest=0)],
            [self.conclusion, *self.disagreements, *self.notes],
        )

    def save(self, path: str | PathLike[str]) -> None:
        """Write `to_dict` as `.json`."""
        write_atomically(destination(path, [".json"]), lambda file: write_json(self.to_dict(), file))

    def to_dict(self) -> dict[str, Any]:
        """What `ocdsl verify --json` prints."""
        keys = "agree confirmed conclusion disagreements notes problem_class seed"
        return {key: getattr(self, key) for key in keys.split()} | {
            "results": [result.to_dict() for result in self.results],
            "skipped": {name: str(verdict).removeprefix("no: ") for name, verdict in self.skipped.items()},
        }

    @property
    def _answers(self) -> list["_Claim"]:
        return [_Claim.of_answer(r, s) for r in self.results if (s := r.solution)]

    @property
    def _policies(self) -> list["_Claim"]:
        return [
            _Claim.of_policy(r, s, r.simulated)
            for r in self.results
            if (s := r.solution) and r.simulated and r.simulated.conclusive
        ]

    @property
    def _witnesses(self) -> list["_Claim"]:
        """The sharpest answer that no other beats, and then those that match it."""
        firm = [claim for claim in self._answers if claim.figure != "approximation"] or self._answers
        best = min((c for c in firm if not any(other.beats(c) for other in firm)), key=lambda c: c.margin)
        return [best, *(claim for claim in self._answers if claim.who != best.who and claim.meets(best))]


_EXCUSES = {
    "local optimum": "a local optimum may be",
    "policy's cost": "a policy that is not optimal may be",
    "bound": "a bound may be",
    "approximation": "an approximation may be",
    "optimum": "its error allows",
}


@dataclass(frozen=True)
class _Claim:
    """A figure as a cost, with how far from the truth it may be."""

    who: str
    figure: Figure
    cost: float
    margin: float
    shown: str

    @classmethod
    def of_answer(cls, result: Result, found: Solution) -> "_Claim":
        rounding = _ROUNDING * max(abs(found.objective), sum(map(abs, found.terms.values())))
        margin = (_STANDARD_ERRORS if result.sampled else _ESTIMATES) * found.error + rounding
        cost = -found.objective if found.maximize else found.objective
        return cls(result.method, result.figure, cost, margin, measured(found.objective, found.error))

    @classmethod
    def of_policy(cls, result: Result, found: Solution, runs: Simulated) -> "_Claim":
        """It is held to no finer a margin than the answer that it came with."""
        margin = max(_STANDARD_ERRORS * runs.error, cls.of_answer(result, found).margin)
        cost = -runs.objective if found.maximize else runs.objective
        shown = measured(runs.objective, runs.error)
        return cls(f"the policy of {result.method}", "policy's cost", cost, margin, shown)

    def beats(self, other: "_Claim") -> bool:
        return other.cost - self.cost > self.margin + other.margin

    def meets(self, other: "_Claim") -> bool:
        return not self.beats(other) and not other.beats(self)


def _joined(names: list[str]) -> str:
    return f"{', '.join(names[:-1])} and {names[-1]}"


def _cells(result: Result) -> tuple[str, ...]:
    seconds = f"{result.seconds:.2f} s"
    if (solution := result.solution) is None:
        return result.method, result.outcome.status, "", "", seconds, ""
    objective = measured(solution.objective, solution.error, with_error=False)
    simulated = ""
    if runs := result.simulated:
        who = "misses" if runs.violation_fraction == 1 else f"{100 * runs.violation_fraction:.3g}% miss"
        broken = f" ({who} a constraint)" if runs.violation_fraction else ""
        simulated = measured(runs.objective, runs.error) + broken
    return result.method, result.figure, objective, f"{solution.error:.2g}", seconds, simulated


def verify(
    model: Model,
    names: Sequence[str],
    options: Mapping[str, Any],
    seed: Any,
    budget: float,
    progress: Progress | None,
) -> Verification:
    if isinstance(budget, bool) or not isinstance(budget, Real) or not budget > 0:
        raise ProblemError(f"the budget must be a number of seconds above 0, not {budget!r}")
    verdicts = {name: driver.verdict(model, method) for name, method in METHODS.items()}
    if "kl" in verdicts and verdicts["kl"].applies:  # `coordination` would only repeat it
        verdicts["coordination"] = driver.Verdict("coordination", "it is `kl` here", model.time.span)
    if names:
        chosen = [driver.choose(model, name)[0].name for name in names]
        verdicts = {name: verdicts[name] for name in chosen}
    methods = {name: METHODS[name] for name, verdict in verdicts.items() if verdict.applies}
    if not methods:
        raise driver.no_method(model, verdicts.values())
    if seed is None and model.preference:
        seed = model.preference.options.get("seed")
    run = Run(driver.chosen_seed(seed, random=True), progress or Run().progress)
    for option in (o for o in options if not any(takes(method, o) for method in methods.values())):
        raise ProblemError(f"none of {', '.join(methods)} has the option '{option}'")
    settings = {
        name: driver.configured(
            model, method, {k: v for k, v in options.items() if takes(method, k)}, run.seed
        )[0]
        for name, method in methods.items()
    }
    began = time.monotonic()
    results = _attempts(model, methods, settings, run, began + _SOLVING * budget)
    policies = {r.method: r.solution for r in results if r.solution and r.solution.feedback}
    for name, share in _shares(policies, began + budget):
        simulated = _simulated(model, methods[name], policies[name], _within(share, run, name))
        results = [replace(r, simulated=simulated) if r.method == name else r for r in results]
    skipped = {name: verdict for name, verdict in verdicts.items() if not verdict.applies}
    return Verification(problem_class(model), run.seed, results, skipped)


def _attempts(
    model: Model, methods: Mapping[str, Method[Any]], settings: Mapping[str, Any], run: Run, deadline: float
) -> list[Result]:
    """A method that ran out of time starts again if the others have left it clearly more."""
    results = {
        name: _attempt(model, methods[name], settings[name], _within(share, run, name))
        for name, share in _shares(methods, deadline)
    }
    for name, result in results.items():
        left = deadline - time.monotonic()
        if result.outcome.status == "out of time" and left > 1.5 * result.seconds:
            results[name] = _attempt(model, methods[name], settings[name], _within(left, run, name))
    return list(results.values())


def _shares(names: Collection[str], deadline: float) -> Iterator[tuple[str, float]]:
    """Equal parts of the time that is left, so what one does not use goes to those after it."""
    for done, name in enumerate(names):
        yield name, (deadline - time.monotonic()) / (len(names) - done)


class _OutOfTime(BaseException):
    """Not an Exception, so that no method takes it for a failure that it can recover from."""


def _within(seconds: float, run: Run, name: str) -> Run:
    deadline = time.monotonic() + seconds

    def progress(label: str, done: float, total: float | None) -> None:
        if time.monotonic() > deadline:
            raise _OutOfTime(f"stopped while {label}; a larger budget lets it go on")
        run.progress(f"{name}: {label}", done, total)

    return replace(run, progress=progress)


def _attempt(model: Model, method: Method[Any], settings: Any, run: Run) -> Result:
    began = time.monotonic()
    outcome: Solution | SolveError
    try:
        run.progress("starting", 0, None)
        outcome = driver.answer(model, method, "to verify", settings, run)
        if not math.isfinite(outcome.objective + outcome.error):
            outcome = SolveError("not converged", "its objective or its error is not finite")
    except SolveError as error:
        outcome = error
    except _OutOfTime as stop:
        outcome = SolveError("out of time", str(stop))
    except ProblemError as error:
        outcome = SolveError("refused", error.diagnostics[0].message if error.diagnostics else str(error))
    except MemoryError:
        outcome = SolveError("out of memory", "it needs more memory than there is")
    except Exception as fault:  # the other methods' answers are still worth having
        outcome = SolveError("crashed", f"a fault in ocdsl, which `ocdsl solve` shows in full: {fault!r}")
    if isinstance(outcome, SolveError):
        outcome.method, outcome.seed = method.name, run.seed
    figure = "optimum" if method.figure == "local optimum" and is_convex(model) else method.figure
    if figure == "optimum" and isinstance(outcome, Solution) and outcome.diagnostics.get("exact") is False:
        figure = "approximation"
    return Result(method.name, figure, time.monotonic() - began, outcome, method.random)


def _simulated(model: Model, method: Method[Any], solution: Solution, run: Run) -> Simulated | None:
    """None if the policy cannot be run, or not in the time that is left."""
    if not (runs := _run_count(model)):
        return None
    planning = method.planning
    if (
        planning
        and planning.shrinks
        and not model.time.discrete
        and Feature.ONCE_CONSTRAINT in features(model)
    ):
        return None  # it plans anew at each step, for exact targets, whose cost in closed loop is not finite

    def policy(t: Array, x: Array) -> Array:
        run.progress("simulating its policy", 0, None)
        # Beyond its grid a policy holds its edge value, and what that earns is still a policy's cost.
        with warnings.catch_warnings(action="ignore", category=OutsideGridWarning):
            return solution.policy(t, x)

    # One path meets an event on a whole step, so two step sizes may well agree by chance.
    fewer = () if model.time.discrete else _FEWER_STEPS if runs == 1 else _FEWER_STEPS[:1]
    try:
        fine, *coarse = (closed_loop.simulate(model, policy, runs, n, run.seed) for n in (_STEPS, *fewer))
    except (Unfit, ProblemError, _OutOfTime):
        return None
    error = math.hypot(fine.error, *(fine.cost - other.cost for other in coarse))
    if not math.isfinite(error):
        return None
    # Each of these flatters a policy: paths left out, a tail cut off, and rare costs that dominate a risk.
    flattered = (
        fine.violation_fraction
        or (model.endless and fine.running_fraction)
        or Feature.RISK in features(model)
    )
    return Simulated(fine.cost, error, fine.violation_fraction, not flattered)


def _run_count(model: Model) -> int:
    """As many paths as are worth keeping in memory; 0 if that is too few to give an error."""
    finite = model.time.discrete and not model.endless and model.time.end.constant
    steps = float(model.value(model.time.end - model.time.start)) + 1 if finite else _STEPS
    room = int(_MOST_NUMBERS / (steps * size([*model.x, *model.u])))
    if features(model).keys().isdisjoint((Feature.NOISE, Feature.RANDOM_START)):
        return min(1, room)
    return min(_RUNS, room) if room >= 100 else 0
