"""The weighted sums that a task of paths leaves behind. They are all that is kept of the paths.

Weights are held relative to the least action seen, one for the fine grid and one for the coarse.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ocdsl.model.expr import Array

NO_ACTION = 1e300  # the least action, before any path has survived


@dataclass(frozen=True)
class Field:
    size: int
    fine: int = 0  # the power of the fine weight in it
    coarse: int = 0


class Layout:
    """A row: the two least actions, then each field."""

    def __init__(self, controls: int, outcomes: int) -> None:
        # w and v are a pair's mean weights on the two grids; g and h are its odd parts, times the kick.
        self.fields = dict.fromkeys(("paths", "undefined", "steps"), Field(1))
        self.fields |= {"w": Field(1, 1), "ww": Field(1, 2), "wv": Field(1, 1, 1)}
        self.fields |= {"v": Field(1, 0, 1), "vv": Field(1, 0, 2)}
        self.fields |= {"g": Field(controls, 1), "gg": Field(controls, 2), "gw": Field(controls, 2)}
        self.fields |= {"h": Field(controls, 0, 1), "hh": Field(controls, 0, 2), "hv": Field(controls, 0, 2)}
        # These have the path's own weight, without its twin's.
        self.fields |= {"own": Field(1, 1), "own squared": Field(1, 2), "outcomes": Field(outcomes, 1)}
        ends = 2 + np.cumsum([field.size for field in self.fields.values()])
        self.offsets = {
            name: int(end) - f.size for (name, f), end in zip(self.fields.items(), ends, strict=True)
        }
        # The records fill the rest of a row, with the fine weight: a sum and a sum of squares for each entry.
        self.records = int(ends[-1])

    @cached_property
    def powers(self) -> Array:
        fields = self.fields.values()
        return np.repeat([(f.fine, f.coarse) for f in fields], [f.size for f in fields], axis=0).T.astype(
            float
        )

    def rates(self, width: int) -> Array:
        """The powers of the two weights in each entry of a whole row."""
        rates = np.zeros((2, width))
        rates[:, 2 : self.records], rates[0, self.records :] = self.powers, 1
        return rates


@dataclass(frozen=True)
class Sums:
    """One row for each start."""

    layout: Layout
    rows: Array

    @classmethod
    def merged(cls, layout: Layout, rows: Array) -> "Sums":
        """From several rows a start, on the second axis. They are added in order."""
        if rows.shape[1] == 1:
            return cls(layout, rows[:, 0])
        least = rows[:, :, :2].min(axis=1)
        shifts = least[:, None] - rows[:, :, :2]
        fields = rows[:, :, 2 : layout.records] * np.exp(shifts @ layout.powers)
        records = np.einsum("st,stc->sc", np.exp(shifts[:, :, 0]), rows[:, :, layout.records :])
        return cls(layout, np.concatenate([least, fields.sum(axis=1), records], axis=1))

    def __add__(self, other: "Sums") -> "Sums":
        return Sums.merged(self.layout, np.stack([self.rows, other.rows], axis=1))

    def __getitem__(self, name: str) -> Array:
        offset = self.layout.offsets[name]
        return self.rows[:, offset : offset + self.layout.fields[name].size]

    @property
    def ess(self) -> Array:
        return self["own"][:, 0] ** 2 / np.maximum(self["own squared"][:, 0], 1e-300)

    def action(self, weight: str) -> Array:
        """Minus the logarithm of the mean weight: "own", "w" or "v"."""
        level = self.layout.fields[weight].coarse
        return self.rows[:, level] - np.log(self[weight] / self["paths"])[:, 0]

    def _alone(self) -> "Sums":
        """A path that was run with no twin and no coarse steps stands in for them."""
        sums = Sums(self.layout, self.rows.copy())
        sums.rows[:, 1] = sums.rows[:, 0]
        for name in ("w", "v", "ww", "wv", "vv"):
            sums[name][:] = self["own" if len(name) == 1 else "own squared"]
        return sums

    @np.errstate(all="ignore")
    def statistics(self) -> Mapping[str, Array]:
        """For each start. The variances are those of these estimates, by the delta method."""
        if self["own"].any() and not self["w"].any():
            return self._alone().statistics()
        w, v = self["w"], self["v"]
        kick, coarse_kick = self["g"] / w, self["h"] / v
        variance = (self["gg"] - 2 * kick * self["gw"] + kick**2 * self["ww"]) / w**2
        coarse_variance = (self["hh"] - 2 * coarse_kick * self["hv"] + coarse_kick**2 * self["vv"]) / v**2
        return {
            "action": self.action("w"),
            "action variance": (self["ww"] / w**2 - 1 / self["paths"])[:, 0],
            "bias": self.action("v") - self.action("w"),
            "bias variance": (self["ww"] / w**2 - 2 * self["wv"] / (w * v) + self["vv"] / v**2)[:, 0],
            "control": kick,
            "control variance": variance,
            "control bias": coarse_kick - kick,
            "control bias variance": variance + coarse_variance,
            "outcomes": self["outcomes"] / self["own"],
            "records": self.rows[:, self.layout.records :] / self["own"],
            "ess fraction": self.ess / self["paths"][:, 0],
        }
