"""Paths under a policy, with true draws. They show where the grid must lie, and give the terms and means."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ocdsl.methods.closed_loop import draw
from ocdsl.methods.discrete.gridded.grid import Flags
from ocdsl.methods.discrete.gridded.program import Program, scalars, written_out
from ocdsl.methods.discrete.gridded.stage import Move, Stage, all_of
from ocdsl.model.errors import ProblemError
from ocdsl.model.expr import Array, Expr
from ocdsl.model.flat import size, unflatten
from ocdsl.model.graph import apply, substitute_all
from ocdsl.model.model import Distribution
from ocdsl_grammar import Diagnostic

Law = Callable[[float, Array], Array]  # from the time and flat states as columns, to flat controls likewise


@dataclass(frozen=True)
class Paths:
    """A path that has stopped, or broken a constraint, stays where it was."""

    x: Array  # at (time, state, run)
    u: Array  # at (time, control, run); NaN where the path does not act
    acting: Flags  # at (time, run): whether it is asked for a control
    terms: Array  # at (term, run)
    broken: Flags
    magnitude: float  # the mean of a path's charges, without their signs
    running: float  # the share of the paths that were cut short

    @property
    def costs(self) -> Array:
        return np.where(self.broken, np.inf, self.terms.sum(axis=0))


class _Mover:
    """A move, on many paths."""

    def __init__(self, stage: Stage, move: Move) -> None:
        self._stage, self._move, self._controls = stage, move, [u.symbol for u in move.controls]
        names, opened = [*self._controls, *move.laws], written_out([*self._controls, *move.laws])
        self._names = [stage.time, *stage.x, *(element for name in names for element in scalars(name))]
        inside = substitute_all(
            [all_of(stage.entry)],
            {**dict(zip(stage.x, move.successors, strict=True)), stage.time: stage.time + move.duration},
        )
        allowed = apply("and", all_of(move.tests), inside[0])
        sure = all_of([test for test in move.tests if not test.mentions("noise")])
        self._before, self._after = (
            Program(substitute_all(exprs, opened)).given(stage.model.value)
            for exprs in ([move.stops, sure], [allowed, *stage.held(move.successors), *move.costs])
        )

    def before(self, time: float, x: Array, u: Array) -> Flags:
        """Whether each path stops, and whether it may take its control."""
        found = self._before(dict(zip(self._names, [time, *x, *u], strict=False)))
        return _rows(found, x.shape[1]).astype(bool)

    def __call__(self, time: float, x: Array, u: Array, rng: np.random.Generator) -> list[Array]:
        """Whether each path is allowed, its next state, and each term's charge."""
        stage, runs, drawn = self._stage, x.shape[1], []
        known = {stage.time: time, **dict(zip(stage.x, x, strict=True)), **unflatten(self._controls, u.T)}
        at = stage.model.at(known) if self._move.laws else stage.model.value
        for name, law in self._move.laws.items():
            self._check(law, [at(argument) for argument in law.arguments], time, x, u)
            at.bind(name, value := draw(law, at, rng, (runs, *name.shape)))
            drawn += list(value.reshape(runs, -1).T)
        found = _rows(self._after(dict(zip(self._names, [time, *x, *u, *drawn], strict=True))), runs)
        return np.split(found, [1, 1 + len(x)])

    def _check(self, law: Distribution, arguments: list[Array], time: float, x: Array, u: Array) -> None:
        if all(argument.constant for argument in law.arguments):
            return
        fault, test = _PROPER[law.name]
        for run in np.flatnonzero(~test(*arguments).reshape(x.shape[1], -1).all(axis=1))[:1]:
            values = zip(self._names, [time, *x[:, run], *u[:, run]], strict=False)
            place = ", ".join(f"{_shown(name)} = {value:.4g}" for name, value in values)
            raise ProblemError.at(
                self._stage.model.source,
                Diagnostic(law.span, f"{fault} at {place}", "rule that out with a `require`"),
            )


_PROPER: dict[str, tuple[str, Callable[..., Flags]]] = {
    "normal": ("the standard deviation is not at least 0", lambda mean, sd: sd >= 0),
    "uniform": ("the ends are not in order", lambda low, high: np.isfinite(high - low) & (low <= high)),
    "beta": ("the arguments are not positive", lambda a, b: (a > 0) & (b > 0)),
    "bernoulli": ("the probability is not between 0 and 1", lambda p: (p >= 0) & (p <= 1)),
    "binomial": ("the arguments are out of range", lambda n, p: (n >= 0) & (p >= 0) & (p <= 1)),
    "poisson": ("the rate is not at least 0", lambda rate: rate >= 0),
    "choice": (
        "the probabilities are not shares of 1",
        lambda values, p: (p >= -1e-12).all(axis=-1) & (abs(p.sum(axis=-1) - 1) < 1e-9),
    ),
}


def _shown(name: Expr) -> str:
    own, _, number = name.name.partition(" ")
    return f"{own}[{int(number) + 1}]" if number.isdigit() else own


def _rows(found: list[Array], runs: int) -> Array:
    rows = np.empty((len(found), runs))
    for row, values in zip(rows, found, strict=True):
        row[:] = values
    return rows


class Walker:
    def __init__(self, stage: Stage) -> None:
        self._stage, self._move, self._opening = (
            stage,
            _Mover(stage, stage.move),
            _Mover(stage, stage.opening),
        )
        ends = [
            all_of(stage.arrival(last=True).tests),
            stage.forced,
            *stage.due,
            *(t.terminal for t in stage.terms),
        ]
        self._arrive = Program(ends).given(stage.model.value)
        self.random = bool(stage.move.laws or stage.opening.laws)

    def starts(self, free: Array, runs: int, rng: np.random.Generator) -> list[Array]:
        """Whether each is allowed, the starts, and each term's charge."""
        nowhere = np.zeros((len(self._stage.x), runs))
        return self._opening(self._stage.first, nowhere, np.repeat(free[:, None], runs, axis=1), rng)

    def __call__(self, law: Law, free: Array, runs: int, steps: int, seed: int = 0) -> Paths:
        """Under an average, the terms are means over the second half of the steps."""
        stage, rng = self._stage, np.random.default_rng(seed)
        allowed, x, terms = self.starts(free, runs, rng)
        broken, magnitudes = allowed[0] == 0, abs(terms).sum(axis=0)
        live, xs, us, acting = np.flatnonzero(~broken), [], [], []
        for step in range(steps + 1):
            time, last, here = stage.first + step, step == stage.steps > 0, x[:, live]
            found = _rows(
                self._arrive({stage.time: time, **dict(zip(stage.x, here, strict=True))}), len(live)
            )
            (may_end, forced), due, ending = np.split(found, [2, 2 + len(terms)])
            u = law(time, here)
            chosen, may_act = self._move.before(time, here, u)
            asked = (forced == 0) & (not last)
            ends = ~asked | chosen
            xs.append(x.copy())
            us.append(np.full((size(stage.model.u), runs), np.nan))
            acting.append(np.zeros(runs, bool))
            us[-1][:, live[asked]], acting[-1][live[asked]] = u[:, asked], True
            charges, fine = due + np.where(ends, ending, 0), np.where(ends, may_end != 0, may_act)
            if (moving := ~ends & fine & (step < steps)).any():
                allowed, later, costs = self._move(time, here[:, moving], u[:, moving], rng)
                charges[:, moving] += costs * (
                    (step >= steps // 2) / (steps - steps // 2) if stage.average else 1
                )
                fine[moving] = (allowed[0] != 0) & np.isfinite(later).all(axis=0)
                x[:, live[moving & fine]] = later[:, fine[moving]]
            fine &= charges.sum(axis=0) < np.inf
            terms[:, live] += charges
            magnitudes[live] += abs(charges).sum(axis=0)
            broken[live], live = ~fine, live[fine & ~ends]
            if not len(live):
                break
        magnitude = float(magnitudes[~broken].mean()) if not broken.all() else 0
        return Paths(np.array(xs), np.array(us), np.array(acting), terms, broken, magnitude, len(live) / runs)
