"""`mppi`: model-predictive path-integral control (Williams, Aldrich and Theodorou, 2017)."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from ocdsl.methods.method import ControllerOptions, Method, Planner, Planning, Run, option
from ocdsl.methods.sampling.devices import Device, device_option

if TYPE_CHECKING:
    from ocdsl.model.model import Model
    from ocdsl.results.solution import Solution


@dataclass(frozen=True)
class PlanOptions(ControllerOptions):
    samples: int = option(1024, "paths for each update of the plan", least=2)
    steps: int | None = option(None, "time steps of a plan, in continuous time; 50 if left out", least=1)
    iterations: int = option(1, "updates of the plan at each step", least=1)
    warmup: int = option(60, "further updates when there is no plan to go on from", least=0)
    sigma: Any = option(None, "the noise on each control, or on all; it adapts if left out")  # noqa: RUF009
    temperature: float | None = option(None, "of the weights, as a cost; it adapts if left out", above=0)
    smoothing: float | None = option(None, "the time over which that noise is correlated", least=0)
    rate: float = option(1.0, "the share of each update that is taken", above=0)
    nominal: bool = option(False, "whether to plan as if the model's own noise were at its median")
    threads: int | None = option(None, "how many threads; one for each core if left out", least=1)
    precision: Literal["float64", "float32"] = option("float64", "float64 or float32, for the paths")
    device: Device = device_option()  # noqa: RUF009


@dataclass(frozen=True)
class Options(PlanOptions):
    iterations: int = option(4, "updates of the plan at each step", least=1)
    runs: int | None = option(None, "closed-loop runs; if left out, as many as a set effort allows", least=2)


def _fit(model: Model) -> None:
    from ocdsl.methods.sampling.mppi.scope import fit_whole

    fit_whole(model)


def _fit_window(model: Model) -> None:
    from ocdsl.methods.sampling.mppi.scope import fit_window

    fit_window(model)


def _solve(model: Model, options: Options, run: Run) -> Solution:
    from ocdsl.methods.sampling.mppi.solve import solve

    return solve(model, options, run)


def _planner(options: PlanOptions, run: Run) -> Planner:
    from ocdsl.methods.sampling.mppi.planner import SampledPlanner

    return SampledPlanner(options, run)


MPPI = Method(
    "mppi",
    "any size of problem, by sampling a plan anew at each step",
    Options,
    _fit,
    _solve,
    random=True,
    figure="policy's cost",
    planning=Planning(PlanOptions, _fit_window, _planner, refits=False),
)
