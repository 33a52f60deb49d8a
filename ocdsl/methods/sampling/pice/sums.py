"""What a task of paths leaves for learning: one row, whose length does not depend on their number.

Weights are exp(-β·(action - least)), so a sum is carried over to another least action by one factor.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ocdsl.methods.sampling.pice.form import Form
from ocdsl.model.expr import Array, Shape

LADDER = 0.5 ** np.arange(32)  # the values of β at which the effective sample size is measured


class Layout:
    """The least action, and then each field."""

    def __init__(self, form: Form) -> None:
        controls = form.weights[-1].shape[2]
        self.shapes: dict[str, Shape] = {"least": (), "paths": (), "survivors": (), "action": ()}
        self.shapes |= {"w": LADDER.shape, "ww": LADDER.shape}
        # The rest have the weight at the launch's own β.
        self.shapes |= {
            "weight": (),
            "time": (form.intervals,),
            "metric time": (form.intervals,),
            "metric": (form.intervals, controls, controls),
        }
        for n, (slots, inputs, outputs) in enumerate(weights.shape for weights in form.weights):
            self.shapes |= {f"inputs {n}": (slots, inputs, inputs), f"slope {n}": (slots, inputs, outputs)}
            self.shapes |= {f"outputs {n}": (outputs, outputs)} if form.hidden else {}
        ends = np.cumsum([math.prod(shape) for shape in self.shapes.values()]).tolist()
        self.offsets, self.width = dict(zip(self.shapes, [0, *ends], strict=False)), ends[-1]
        self.rates = np.concatenate([np.zeros(self.offsets["w"]), LADDER, 2 * LADDER])

    def merged(self, rows: Array, tempering: float) -> "Sums":
        """From rows by start and task, in order. Each start's weights are normalised on their own."""
        least, head = rows[:, :, 0].min(axis=1), len(self.rates)
        shifts = least[:, None] - rows[:, :, 0]
        heads = (rows[:, :, :head] * np.exp(shifts[:, :, None] * self.rates)).sum(axis=1)
        heads[:, 0] = least
        factors = np.exp(tempering * shifts)
        totals = (factors * rows[:, :, head]).sum(axis=1)
        factors /= np.where(totals > 0, totals, np.inf)[:, None] * max(1, np.count_nonzero(totals))
        row = np.append(np.zeros(head), np.einsum("st,stc->c", factors, rows[:, :, head:]))
        fields = {
            name: (heads if offset < head else row)[..., offset : offset + math.prod(shape)].reshape(
                (len(rows), *shape) if offset < head else shape
            )
            for (name, shape), offset in zip(self.shapes.items(), self.offsets.values(), strict=True)
        }
        return Sums(fields)


@dataclass(frozen=True)
class Sums:
    """Up to "ww", a field has a row for each start. The rest are weighted means."""

    fields: Mapping[str, Array]

    def __getitem__(self, name: str) -> Array:
        return self.fields[name]

    @property
    def survivors(self) -> float:
        return float(self["survivors"].sum())

    @property
    def ess(self) -> Array:
        """At each β of the ladder."""
        return np.asarray((self["w"] ** 2 / np.maximum(self["ww"], 1e-300)).sum(axis=0))

    @property
    def mean_action(self) -> float:
        return float(self["action"].sum()) / self.survivors if self.survivors else math.inf

    @property
    def free_action(self) -> float:
        """Minus the logarithm of the mean weight."""
        with np.errstate(divide="ignore"):
            return float(np.mean(self["least"] - np.log(self["w"][:, 0] / self["paths"])))

    def tempering(self, fraction: float) -> float:
        """The largest β, up to 1, at which the survivors count for this fraction of themselves."""
        ess = np.maximum.accumulate(self.ess)
        return float(np.exp(np.interp(fraction * self.survivors, ess, np.log(LADDER)))) if ess[0] else 1.0
