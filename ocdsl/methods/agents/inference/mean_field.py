"""The best law under which the parts are independent, found one part at a time. It bounds log Z below."""

import numpy as np

from ocdsl.methods.agents.inference.beliefs import Beliefs, Energies, exp, normalised
from ocdsl.methods.agents.inference.chains import PLAIN, Chains
from ocdsl.methods.agents.inference.propagation import TableMessages
from ocdsl.model.expr import Array


def mean_field(energies: Energies, fields: Array, tol: float, iterations: int) -> Beliefs:
    graph, finite = energies.graph, energies.finite(fields)
    tables = [(TableMessages(t.parts, fields.shape), e) for t, e in zip(graph.tables, finite, strict=False)]
    chains = list(zip(map(Chains, graph.counts), finite[len(tables) :], strict=True))
    logs, count, change = normalised(fields), 0, np.inf
    while change > tol and count < iterations:
        before, count = exp(logs), count + 1
        ahead = [group.backwards(exp(group.by_level(logs)), energy.T, PLAIN) for group, energy in chains]
        sums = [np.eye(energy.shape[1], 1).repeat(len(energy), 1) for _, energy in chains]
        for part in range(len(fields)):
            score = fields[part] - sum(_mean_energy(group, energy, logs, part) for group, energy in tables)
            for (group, _), law, means in zip(chains, sums, ahead, strict=True):
                level, factor, value = group.entries(part)
                mean = np.stack([(law * means[part + 1, w : w + len(law)]).sum(axis=0) for w in group.levels])
                score = score - np.bincount(value, (mean - mean[0])[level, factor], len(score))
            logs[part] = normalised(score)
            sums = [
                group.advance(law, part, _by_level(group, part, exp(logs[part])), PLAIN)
                for (group, _), law in zip(chains, sums, strict=True)
            ]
        change = abs(exp(logs) - before).max()
    marginals = exp(logs)
    laws = [exp(group.joint(logs[group.parts], np.zeros_like(energy))) for group, energy in tables]
    laws += [law.T for law in sums]
    costs, allowed = energies.outcome(marginals, laws)
    bound = marginals[marginals > 0] @ (fields[marginals > 0] - logs[marginals > 0])
    bound -= sum((law * energy).sum() for law, energy in zip(laws, finite, strict=True))
    return Beliefs(marginals, float(bound), costs, False, allowed and bool(change <= tol), count)


def _mean_energy(group: TableMessages, energy: Array, logs: Array, part: int) -> Array:
    """Of the part's tables, at each of its values."""
    total, axes = np.zeros(logs.shape[1]), range(group.shape[1])
    for axis in axes:
        rows = group.parts[:, axis] == part
        others = exp(group.joint(logs[group.parts[rows]], np.zeros(()), axis))
        total += (others * energy[rows]).sum(axis=(0, *(1 + k for k in axes if k != axis)))
    return total


def _by_level(group: Chains, part: int, chances: Array) -> Array:
    level, factor, value = group.entries(part)
    law = np.zeros(group.shape[1:])
    np.add.at(law, (level, factor), chances[value])
    law[0] = (group.weights[:, part] == 0) @ chances
    return law
