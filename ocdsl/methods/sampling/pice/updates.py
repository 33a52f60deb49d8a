"""From weighted sums to a change of the weights: the gradient, over the curvature of the divergence.

A layer's curvature is taken as the covariance of its inputs times that of the derivatives at its outputs
(Martens and Grosse 2015). For a single linear layer this is the regression of the noise on the basis.
"""

import math
from collections.abc import Sequence

import numpy as np

from ocdsl.methods.sampling.pice.form import Form
from ocdsl.methods.sampling.pice.sums import Sums
from ocdsl.model.expr import Array

_REACH = 8  # an input beyond this many times its usual size has run away
_PRIOR = 0.25  # a slot is held back as if by this many more paths, so that a rare visit moves it little
_MEMORY = 0.7  # of the running mean of the curvature
_INPUT_DAMPING, _OUTPUT_DAMPING = 1e-4, 1e-2  # of a network


class Curvature:
    """A running mean over the batches."""

    def __init__(self, form: Form, rounding: float) -> None:
        self.form, self.layers = form, range(len(form.weights))
        self.damping = _INPUT_DAMPING if form.hidden else 100 * rounding ** (3 / 4)
        self.means: dict[str, Array] = {}
        self.reach = np.full(len(form.basis), math.inf)

    def add(self, sums: Sums) -> None:
        found = {name: sums[name] for name in ("time", "metric time", "metric")}
        for n in self.layers:
            found[f"inputs {n}"] = sums[f"inputs {n}"]
        if self.form.hidden:  # these were sampled, and the derivatives had weights of their own
            last = np.trace(sums[f"outputs {self.layers[-1]}"])
            for n in self.layers:
                found[f"inputs {n}"] = found[f"inputs {n}"] * (sums["time"] / sums[f"inputs {n}"][0, 0, 0])
                found[f"outputs {n}"] = sums[f"outputs {n}"] / (last or math.inf)
        if all(np.isfinite(value).all() for value in found.values()) and found["time"].any():
            self.means = {k: _MEMORY * self.means.get(k, v) + (1 - _MEMORY) * v for k, v in found.items()}
            squares = np.einsum("sii->i", self.means["inputs 0"]) / self.means["time"].sum()
            self.reach = _REACH * np.sqrt(squares) + 1e-30

    @property
    def metric(self) -> Array:
        """For each slot, the curvature by the controls in a unit of time."""
        time, metric = self.means["metric time"], self.means["metric"]
        metric = (metric + 1e-6 * metric.sum(axis=0)) / (time + 1e-6 * time.sum())[:, None, None]
        return np.repeat(metric, self.form.cells, axis=0)

    def steps(self, slopes: Sequence[Array], ess: float) -> list[Array]:
        """For each layer."""
        steps = []
        for n in self.layers:
            inputs, outputs = self.means[f"inputs {n}"], self.metric
            if len(inputs) > 1:
                inputs = inputs + inputs.sum(axis=0) * (_PRIOR / ess)
            if n < self.layers[-1]:
                outputs = self.means[f"outputs {n}"] * np.trace(outputs[0])
                outputs = (outputs + np.eye(len(outputs)) * _OUTPUT_DAMPING * outputs.diagonal().mean())[None]
            step = _solved(inputs, slopes[n], self.damping)
            steps.append(_solved(outputs, step.swapaxes(1, 2), 1e-9).swapaxes(1, 2))
        return steps

    def held(self, changes: Sequence[Array], most: float) -> list[Array]:
        """A tanh layer is only nearly linear in its weights for small changes of its arguments."""
        held = list(changes)
        for n in self.layers[:-1]:
            (inputs,), (change,) = self.means[f"inputs {n}"], changes[n]
            turn = math.sqrt(abs(np.mean(((inputs @ change) * change).sum(axis=0))) / inputs[0, 0])
            held[n] = changes[n] * (most / max(turn, most))
        return held


def _solved(matrices: Array, right: Array, damping: float) -> Array:
    """Damped in proportion to the diagonal, so that units do not matter."""
    diagonal = np.einsum("sii->si", matrices)
    scales = np.where(diagonal > 0, diagonal, math.inf)[..., None] ** -0.5
    scaled = matrices * scales * scales.swapaxes(1, 2) + damping * np.eye(diagonal.shape[1])
    return np.asarray(scales * np.linalg.solve(scaled, scales * right))
