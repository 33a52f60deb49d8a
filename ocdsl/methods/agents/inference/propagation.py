"""Damped belief propagation. A message from a counting factor takes time in proportion to its sums."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial

import numpy as np

from ocdsl.derive.factors.graph import Integers
from ocdsl.methods.agents.inference.beliefs import Beliefs, Energies, exp, log_sum, normalised
from ocdsl.methods.agents.inference.chains import Chains
from ocdsl.methods.agents.inference.mixing import Mixer
from ocdsl.model.expr import Array

_SHARE, _LEAST_SHARE = 0.9, 0.05  # of a new message
_PATIENCE = 40  # iterations with no progress; then the share is halved and mixing is turned off, or on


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
        energies, loopless = self.energies.finite(fields), self.energies.graph.loopless
        share, mixer = (1.0, None) if loopless else (_SHARE, Mixer())
        best, waited, count, change = np.inf, 0, 0, np.inf if self.groups else 0
        while change > tol and count < iterations:
            count, laws = count + 1, normalised(self._scores(fields, self.messages))
            steps, residuals, weights, gaps = zip(
                *map(partial(_step, laws), self.groups, self.messages, energies), strict=True
            )
            point, step = _flat(self.messages), share * _flat(steps)
            # With no loops the messages settle wholly, even where a chance is too small to show.
            change = float((abs(step) / (1 + abs(point))).max()) if loopless else max(gaps)
            point = mixer(point, step, _flat(residuals), _flat(weights)) if mixer else point + step
            pieces = np.split(point, np.cumsum([message.size for message in self.messages])[:-1])
            self.messages = [piece.reshape(g.shape) for piece, g in zip(pieces, self.groups, strict=True)]
            best, waited = (change, 0) if change < best else (best, waited + 1)
            if waited > _PATIENCE and not loopless:
                share, best, waited = max(share / 2, _LEAST_SHARE), np.inf, 0
                mixer = None if mixer else Mixer()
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


def _step(
    laws: Array, group: TableMessages | Chains, old: Array, energy: Array
) -> tuple[Array, Array, Array, float]:
    """The messages' change; the same about its mean; how much each entry matters; and the marginals' gap."""
    current, axis = group.by_level(laws), _axis(group)
    step, chances = group.messages(current - old, energy) - old, exp(current)
    residual = step - (chances * step).sum(axis=axis, keepdims=True)
    gap = abs(exp(normalised(current + step, axis)) - chances).max()
    # A count's messages stay 0 at level 0, and a table's stay level on average.
    return step - step[:, :1] if axis == 1 else residual, residual, np.sqrt(chances + 1e-6), float(gap)


def _flat(arrays: Iterable[Array]) -> Array:
    return np.concatenate([array.ravel() for array in arrays])


def _axis(group: TableMessages | Chains) -> int:
    """Of the levels or the values."""
    return 1 if isinstance(group, Chains) else 2
