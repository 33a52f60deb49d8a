"""`pice`: learning a controller from its own weighted paths (Kappen and Ruiz 2016)."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from ocdsl.methods.method import Method, Run, option
from ocdsl.methods.sampling.devices import Device, device_option

if TYPE_CHECKING:
    from ocdsl.model.model import Model
    from ocdsl.results.solution import Solution


@dataclass(frozen=True)
class Options:
    controller: Literal["basis", "table", "network"] | None = option(
        None, "basis, table or network; if left out, the one whose options are given, or basis"
    )
    basis: Any = option(  # noqa: RUF009
        None, "functions of state and time, such as [1, x]; 1 and the states if left out"
    )
    points: int | None = option(None, "a table's cells an axis", least=1)
    layers: int | None = option(None, "a network's hidden layers; 2 if left out", least=1)
    width: int | None = option(None, "the units in each of them; 50 if left out", least=1)
    intervals: int | None = option(
        None, "the intervals of time with weights of their own; 1 is time-independent", least=1
    )
    iterations: int | None = option(None, "updates; if left out, until the cost stops falling", least=0)
    samples: int | None = option(None, "paths for each update", least=64)
    steps: int | None = option(None, "time steps; if left out, 200 to 1,000 to learn on", least=1)
    tol: float | None = option(
        None, "the error to aim for, relative to the objective; 0.01 if left out", above=0
    )
    guide: Literal["auto"] | None = option("auto", "auto, or none to learn without path_integral's help")
    threads: int | None = option(None, "how many threads; one for each core if left out", least=1)
    precision: Literal["float64", "float32"] = option("float64", "float64 or float32, for the paths")
    device: Device = device_option()  # noqa: RUF009


def _fit(model: Model) -> object:
    from ocdsl.methods.sampling.pice.schedule import fitted

    return fitted(model)


def _solve(model: Model, options: Options, run: Run) -> Solution:
    from ocdsl.methods.sampling.pice.solve import solve

    return solve(model, options, run)


PICE = Method(
    "pice",
    "the same problems, by learning a controller of a chosen form or an open-loop schedule",
    Options,
    _fit,
    _solve,
    warm_starts=True,
    random=True,
)
