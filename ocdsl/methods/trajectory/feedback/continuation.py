"""The rows of a sweep by `direct`: one Formulation, each row from the last answer, and each fully checked."""

from __future__ import annotations

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from ocdsl.methods.method import Run
from ocdsl.methods.trajectory import direct
from ocdsl.methods.trajectory.evidence import locality
from ocdsl.methods.trajectory.feedback.parametric import Parametric, Revaluable
from ocdsl.methods.trajectory.rewrites import needs_rewriting
from ocdsl.model.model import Model
from ocdsl.results.solution import Solution, SolveError

if TYPE_CHECKING:
    from ocdsl.methods.trajectory import DirectOptions


class Continuation:
    def __init__(
        self, varied: Collection[str], solve: Callable[[Model, DirectOptions, Run], Solution]
    ) -> None:
        self._varied, self._solve, self._parametric = varied, solve, Parametric()

    def __call__(self, model: Model, options: DirectOptions, run: Run) -> Solution:
        """A row fails only if a plain solve of it does, and then with the same message."""
        with suppress(SolveError):
            # A weight of zero can take away a control's curvature, which the Formulation has to see.
            zeros = any(p.symbol.name in self._varied and not p.value.any() for p in model.params)
            if not (zeros or needs_rewriting(model)):
                return self._reusing(model, options, run)
            if run.start is not None:
                return self._solve(model, options, run)
        return self._solve(model, options, replace(run, start=None))

    def _reusing(self, model: Model, options: DirectOptions, run: Run) -> Solution:
        opened, new = self._parametric.opened(model, self._varied)
        self._problem: Revaluable = Revaluable(opened) if new else self._problem.revalued(opened)
        solution = self._parametric.closed(direct.optimum(self._problem, options, run).solution)
        notes = tuple(locality(model) if note == locality(opened) else note for note in solution.notes)
        return replace(solution, notes=notes)
