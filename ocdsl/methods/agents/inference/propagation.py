"""Damped belief propagation. A message from a counting factor takes time in proportion to its sums."""

from dataclasses import replace

import numpy as np

from ocdsl.derive.factors.graph import Integers
from ocdsl.methods.agents.inference.beliefs import Beliefs, Energies, exp, log_sum, normalised
from ocdsl.methods.agents.inference.chains import Chains
from ocdsl.model.expr import Array

_STEP, _LEAST_STEP = 0.7, 0.05  # the share of a new message
_PATIENCE = 40  # iterations without progress, after which the step is halved


class TableMessages:
    """Laws and messages are by factor, axis and value."""

    def __init__(self, parts: Integers, shape: tuple[int, ...]) -> None:
        self.parts, self._values, self.shape = parts, shape, (*parts.shape, shape[1])

    def by_value(self, messages: Array) -> Array:
        cells = self.parts[..., None] * self._values[1] + np.arange(self._values[1])
        sums = np.bincount(cells.ravel(), messages.ravel(), self._values[0] * self._values[1])
        return np.asarray(sums, float).reshape(self._values)

    def by_level(self, laws: Array) -> Array:
        return laws[self.parts]

    def spread(self, laws: Array, axis: int) -> Array:
        """One axis's law, to broadcast against the tables."""
        return np.expand_dims(laws[:, axis], tuple(1 + k for k in range(self.shape[1]) if k != axis))

    def joint(self, cavities: Array, energies: Array, without: int = -1) -> Array:
        return sum((self.spread(cavities, k) for k in range(self.shape[1]) if k != without), -energies)

    def messages(self, cavities: Array, energies: Array) -> Array:
        laws, axes = normalised(cavities), range(self.shape[1])
        found = [log_sum(self.joint(laws, energies, k), tuple(1 + j for j in axes if j != k)) for k in axes]
        return np.stack(found, axis=1)


class Propagation:
    def __init__(self, energies: Energies) -> None:
        graph, self.energies = energies.graph, energies
        self.groups: list[TableMessages | Chains] = [
            TableMessages(t.parts, graph.valid.shape) for t in graph.tables
        ]
        self.groups += map(Chains, graph.counts)
        self.reset()

    def reset(self) -> None:
        self.messages = [np.zeros(group.shape) for group in self.groups]

    def resume(self, earlier: "Propagation") -> None:
        if [m.shape for m in self.messages] == [m.shape for m in earlier.messages]:
            self.messages = list(earlier.messages)

    def __call__(self, fields: Array, tol: float, iterations: int) -> Beliefs:
        graph, energies = self.energies.graph, self.energies.finite(fields)
        step, best, waited, count, change = 1.0 if graph.loopless else _STEP, np.inf, 0, 0, np.inf
        while change > tol and count < iterations:
            count, change, updated = count + 1, 0.0, []
            laws = normalised(self._scores(fields, self.messages))
            for group, old, energy in zip(self.groups, self.messages, energies, strict=True):
                current, axis = group.by_level(laws), _axis(group)
                new = group.messages(current - old, energy)
                new -= np.take(new, [0], axis)
                # How far the factor's view of each part is from the part's own.
                change = max(change, abs(exp(normalised(current + new - old, axis)) - exp(current)).max())
                if graph.loopless:  # it settles wholly, even where a chance is too small to show
                    change = max(change, (abs(new - old) / (1 + abs(new))).max())
                updated.append(old + step * (new - old))
            self.messages = updated
            best, waited = (change, 0) if change < best else (best, waited + 1)
            if waited > _PATIENCE and not graph.loopless:
                step, best, waited = max(step / 2, _LEAST_STEP), np.inf, 0
        found = self._beliefs(fields, energies, count, bool(change <= tol))
        if not found.exact:
            return found
        error = found.rounding + tol * len(fields)
        return replace(found, error=error, marginal_error=error, cost_errors=error * abs(found.costs))

    def cavities(self, fields: Array, messages: list[Array]) -> list[Array]:
        """Each part's law as each factor sees it, without that factor."""
        laws = normalised(self._scores(fields, messages))
        return [
            normalised(g.by_level(laws) - m, _axis(g)) for g, m in zip(self.groups, messages, strict=True)
        ]

    def _scores(self, fields: Array, messages: list[Array]) -> Array:
        return sum((group.by_value(m) for group, m in zip(self.groups, messages, strict=True)), fields)

    def _beliefs(self, fields: Array, energies: list[Array], count: int, converged: bool) -> Beliefs:
        scores, cavities = self._scores(fields, self.messages), self.cavities(fields, self.messages)
        log_z, marginals, laws = log_sum(scores, 1).sum(), exp(normalised(scores)), []
        for group, cavity, message, energy in zip(
            self.groups, cavities, self.messages, energies, strict=True
        ):
            if isinstance(group, Chains):
                joint = group.law(cavity, energy)
            else:
                joint = group.joint(cavity, energy).reshape(len(energy), -1)
            log_z += log_sum(joint, 1).sum() - log_sum(cavity + message, _axis(group)).sum()
            laws.append(exp(normalised(joint)).reshape(energy.shape))
        costs, allowed = self.energies.outcome(marginals, laws)
        if not allowed and converged and self.energies.graph.loopless:
            return Beliefs.impossible(self.energies.graph)
        converged &= allowed
        return Beliefs(
            marginals, float(log_z), costs, converged and self.energies.graph.loopless, converged, count
        )


def _axis(group: TableMessages | Chains) -> int:
    """Of the levels or the values."""
    return 1 if isinstance(group, Chains) else 2
