"""Marginals and the normaliser of p(values) ∝ Π weight(part, value) · exp(−cost/λ), on a factor graph."""

from dataclasses import replace
from functools import cached_property
from typing import Literal

import numpy as np

from ocdsl.derive.factors import FactorGraph
from ocdsl.derive.factors.graph import Integers
from ocdsl.methods.agents.inference.beliefs import Beliefs, Energies, Witnesses
from ocdsl.methods.agents.inference.elimination import Elimination
from ocdsl.methods.agents.inference.mean_field import mean_field
from ocdsl.methods.agents.inference.modes import Mode, modes
from ocdsl.methods.agents.inference.particles import checked
from ocdsl.methods.agents.inference.propagation import Propagation
from ocdsl.model.errors import ProblemError
from ocdsl.model.expr import Array

__all__ = ["Beliefs", "Inference", "Kind"]

Kind = Literal["exact", "bp", "mean_field"]
AFFORDABLE, MOST_WORK = 3e6, 4e7  # entries that elimination visits


class Inference:
    """One graph at one temperature, for any weights. Each call of `bp` starts from the last one's messages.

    With no `kind`, it is exact up to `affordable` entries, and `bp` beyond.
    """

    def __init__(
        self, graph: FactorGraph, temperature: float, kind: Kind | None = None, affordable: float = AFFORDABLE
    ) -> None:
        self.graph, self.temperature = graph, temperature
        self._searched: tuple[Array, float, list[Mode]] | None = None
        work = self._elimination.work if kind in (None, "exact") else np.inf
        if kind == "exact" and work > MOST_WORK:
            raise ProblemError(
                f"exact inference over these {len(graph.valid)} parts needs up to {work:.3g} entries, "
                f"and the limit is {MOST_WORK:.0e}; use inference = bp"
            )
        self.kind: Kind = kind or ("exact" if work <= affordable else "bp")

    def __call__(self, log_weights: Array, tol: float = 1e-9, iterations: int = 2000) -> Beliefs:
        """The weights are by part and value, and may be -inf. `tol` bounds a step's change in a marginal.

        An approximate answer has NaN for its errors until it is `checked`.
        """
        fields = self._fields(log_weights)
        if (fields.max(axis=1) == -np.inf).any():
            return Beliefs.impossible(self.graph)
        if self.kind == "exact":
            return self._elimination(fields, self.temperature)
        if self.kind == "bp":
            return self._propagation(fields, tol, iterations)
        return mean_field(self._energies, fields, tol, iterations)

    def searched(self, log_weights: Array, tol: float = 1e-9, iterations: int = 2000) -> Beliefs:
        """Afresh; and `bp` from several starts, for its weightiest fixed point."""
        self.reset()
        fields = self._fields(log_weights)
        if self.kind != "bp" or (fields.max(axis=1) == -np.inf).any():
            return self(log_weights, tol, iterations)
        return self._modes(fields, tol, iterations)[0].beliefs

    def checked(self, log_weights: Array, found: Beliefs, seed: int = 0) -> tuple[Beliefs, Integers]:
        """With its errors, and one joint draw of the values. It takes far longer than a call."""
        fields, random = self._fields(log_weights), np.random.default_rng(seed)
        if found.log_z == -np.inf:
            return found, np.zeros(len(fields), np.intp)
        if self.kind == "exact":
            return found, self._elimination.draw(fields, self.temperature, random)
        if self._elimination.work > AFFORDABLE:
            guides = [mode.messages for mode in self._modes(fields, 1e-4, 200)]
            errors, draw = checked(self._propagation, guides, fields, found, random)
            return found if found.exact else errors, draw
        truth = self._elimination(fields, self.temperature)
        if truth.log_z == -np.inf:
            return truth, np.zeros(len(fields), np.intp)
        errors = replace(
            found,
            error=abs(found.log_z - truth.log_z) + found.rounding + truth.error,
            marginal_error=float(abs(found.marginals - truth.marginals).max()) + truth.error,
            cost_errors=abs(found.costs - truth.costs) + truth.cost_errors,
            witnesses=Witnesses(truth.marginals[None], np.ones(1)),
        )
        return errors, self._elimination.draw(fields, self.temperature, random)

    def resume(self, earlier: "Inference") -> None:
        """Start from the messages of another graph, where they have the same form."""
        if self.kind == earlier.kind == "bp":
            self._propagation.resume(earlier._propagation)

    def reset(self) -> None:
        if self.kind == "bp":
            self._propagation.reset()

    def _modes(self, fields: Array, tol: float, iterations: int) -> list[Mode]:
        """The check of an answer reuses its search."""
        if self._searched is None or self._searched[1] > tol or not np.array_equal(self._searched[0], fields):
            self._searched = fields, tol, modes(self._propagation, fields, tol, iterations)
        return self._searched[2]

    def _fields(self, log_weights: Array) -> Array:
        return np.where(self.graph.valid, log_weights - self._own, -np.inf)

    @cached_property
    def _own(self) -> Array:
        return np.asarray(self.graph.own.sum(axis=0) / self.temperature)

    @cached_property
    def _elimination(self) -> Elimination:
        return Elimination(self.graph)

    @cached_property
    def _energies(self) -> Energies:
        return Energies(self.graph, self.temperature)

    @cached_property
    def _propagation(self) -> Propagation:
        return Propagation(self._energies)
